"""What the hooks ask the guard, and the count of its answers."""

from dataclasses import dataclass, field
from typing import Any, Literal

from fetchsafe.core.model import RepoId

Message = dict[str, Any]
Fate = Literal["proven", "fetched", "healed", "unproven", "failed"]


@dataclass(frozen=True)
class Question:
    """One file that the library is about to hand out."""

    repo: str
    type: str
    name: str
    revision: str
    endpoint: str
    token: str | None = field(repr=False)
    offline: bool
    cache_dir: str
    folder: str | None
    """The caller's `local_dir`."""
    path: str | None = None
    """Where the library has it. Without this, it has only asked the Hub about it so far."""
    commit: str | None = None
    etag: str | None = None
    """The digest that the Hub has just given, unless a mirror made it up."""
    force: bool = False
    is_peek: bool = False
    """The caller only looks into the cache, and will download what is not there."""

    @property
    def repo_id(self) -> RepoId:
        return RepoId(self.repo, self.type)


class Ledger:
    """What became of each file in one run."""

    def __init__(self) -> None:
        self._fates: dict[str, Fate] = {}
        self.places: dict[str, None] = {}
        """The snapshots and folders of those files, the latest last."""
        self.tokens: dict[str, str | None] = {}
        """The endpoints that the program was free to ask, each with the last token that it sent there."""

    def add(self, question: Question, path: str, place: str, fate: Fate) -> None:
        if not question.offline:
            endpoint = question.endpoint.rstrip("/")
            self.tokens[endpoint] = question.token or self.tokens.get(endpoint)
        if fate != "proven" or self._fates.get(path) not in ("fetched", "healed"):
            self._fates[path] = fate
        self.places.pop(place, None)
        self.places[place] = None

    def count(self, fate: Fate) -> int:
        return list(self._fates.values()).count(fate)

    def failed(self) -> list[str]:
        return [path for path, fate in self._fates.items() if fate == "failed"]

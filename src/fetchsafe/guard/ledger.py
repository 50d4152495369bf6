"""The requests that the hooks make, and the record of what became of each."""

import os
import threading
from dataclasses import dataclass, field
from typing import Any, Literal

from fetchsafe.core.model import RepoId

Message = dict[str, Any]
Handover = Literal["proven", "fetched", "repaired", "edited", "unproven", "failed"]
"""How a file reached the program: `edited` as the user's own version, and `failed` not at all."""


@dataclass(frozen=True)
class FileRequest:
    """One file that huggingface_hub is about to hand to the program."""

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
    """Where huggingface_hub has the file. None while it has only asked the Hub about it."""
    commit: str | None = None
    etag: str | None = None
    """The digest that the Hub has just given, unless a mirror made it up."""
    size: int | None = None
    """The size that the Hub gave with `etag`."""
    is_redirected: bool = False
    """Whether the Hub points to a CDN for the bytes. Only then is `etag` sure to be the Hub's and not a CDN's."""
    force: bool = False
    is_peek: bool = False
    """The caller only looks into the cache, and may download what is not there."""
    will_download: bool = False
    """A peek that a download is known to follow. That download can compare a differing file with the original."""

    @property
    def repo_id(self) -> RepoId:
        return RepoId(self.repo, self.type)


class Ledger:
    """What became of each file in one run. Any thread may add to it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._handovers: dict[str, Handover] = {}
        self._undelivered: dict[tuple[str, str], str] = {}
        self.folders: dict[str, None] = {}
        """The snapshots and folders that files were taken from, the latest last."""
        self.tokens: dict[str, str | None] = {}
        """The endpoints that the program was free to ask, each with the last token that it sent there."""

    def note_undelivered(self, request: FileRequest) -> None:
        """Note a download that has begun or has failed. Handing the file over takes the note back."""
        with self._lock:
            self._undelivered[str(request.repo_id), request.name] = f"{request.name} of {request.repo_id}"

    def add(self, request: FileRequest, path: str, folder: str, handover: Handover) -> None:
        with self._lock:
            if not request.offline:
                endpoint = request.endpoint.rstrip("/")
                self.tokens[endpoint] = request.token or self.tokens.get(endpoint)
            if handover != "proven" or self._handovers.get(path) not in ("fetched", "repaired"):
                self._handovers[path] = handover
            if handover != "failed" and os.path.exists(path):
                self._undelivered.pop((str(request.repo_id), request.name), None)
            self.folders.pop(folder, None)
            self.folders[folder] = None

    def count(self, handover: Handover) -> int:
        return list(self._handovers.values()).count(handover)

    def failed_paths(self) -> list[str]:
        """The files that we withheld, or could not fetch."""
        return [path for path, handover in list(self._handovers.items()) if handover == "failed"]

    def undelivered(self, repo: RepoId | None = None) -> list[str]:
        """The files, of one repo or of all, that the program asked for and never got, as `NAME of REPO`."""
        items = list(self._undelivered.items())
        return [label for (owner, _), label in items if repo is None or owner == str(repo)]

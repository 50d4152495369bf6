"""What the user has asked a checking command about."""

from dataclasses import dataclass

from fetchsafe.runtime.settings import StrPath


@dataclass(frozen=True)
class Query:
    """The arguments as they were given, so that a hint can repeat them."""

    names: tuple[str, ...] = ()
    repo: str | None = None
    revision: str | None = None
    repo_type: str | None = None
    lock: StrPath | None = None
    cache_dir: StrPath | None = None
    endpoint: str | None = None
    quick: bool = False

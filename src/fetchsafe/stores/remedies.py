"""What would put a fault right, as data. Only `repair` acts on these."""

from dataclasses import dataclass

from fetchsafe.core.model import Manifest, RepoId
from fetchsafe.core.report import Severity
from fetchsafe.formats.base import Problem
from fetchsafe.stores.disk import Stat


@dataclass(frozen=True)
class Fetch:
    """Send the file through the download path."""

    is_tested: bool = False
    """The file that is there is replaced only if it proves to be a damaged copy of the right one."""


@dataclass(frozen=True)
class RemoveLink:
    """Remove a link that leads nowhere."""

    path: str


@dataclass(frozen=True)
class WriteNote:
    """Give a bookkeeping file these contents, or with None remove it."""

    path: str
    contents: bytes | None


@dataclass(frozen=True)
class WriteHead:
    """Write into a ref the commit that the endpoint names for it, if that is one of `cached`."""

    path: str
    repo: RepoId
    revision: str
    cached: tuple[str, ...]


@dataclass(frozen=True)
class SaveListing:
    """Replace a saved listing with the true one."""

    listing: Manifest


@dataclass(frozen=True)
class SetAside:
    """Move a file that nothing needs out of loaders' reach, unless it has changed since."""

    path: str
    name: str
    stat: Stat
    repo: RepoId
    commit: str
    link: str | None = None
    """A link that would be left dangling."""


Remedy = Fetch | RemoveLink | WriteNote | WriteHead | SaveListing | SetAside


@dataclass(frozen=True)
class StoreFault:
    """Something about a store's own layout, rather than about a file's contents."""

    name: str
    problem: Problem
    severity: Severity
    remedy: Remedy | None = None
    size: int | None = None
    repo: RepoId | None = None
    """Where the store has no one repo."""

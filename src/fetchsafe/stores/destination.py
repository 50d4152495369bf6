"""What the download path needs from a place that receives a repo's files."""

from collections.abc import Iterable
from typing import Protocol

from fetchsafe.core.model import Entry, Manifest, RepoId
from fetchsafe.stores.aside import Aside
from fetchsafe.stores.disk import Stat
from fetchsafe.stores.gate import Proof
from fetchsafe.stores.state.stamps import Stamps


class Destination(Protocol):
    """Receives one repo at one commit. Creating one writes nothing."""

    repo: RepoId
    commit: str
    root: str
    """Nothing is written outside this folder, except in a cache's cross-repo store."""
    folder: str
    """What a loader is pointed at."""
    state: str
    """Our `.fetchsafe/`."""
    partials: str
    stamps: Stamps
    aside: Aside
    holds_one_commit: bool
    """Whether a new commit takes the place of the old one, as in a plain folder."""
    keeps_records: bool
    """Whether a download is recorded as a selection of the repo's files."""

    def visible(self, entry: Entry) -> str:
        """The name that a loader opens."""

    def home(self, entry: Entry) -> str:
        """The name that receives the verified bytes."""

    def is_unchanged(self, entry: Entry, path: str, stat: Stat) -> bool:
        """Whether this very file was found to match the entry before."""

    def stamp(self, entry: Entry, path: str, stat: Stat) -> None:
        """Remember that this very file matches the entry."""

    def noted_version(self, entry: Entry) -> tuple[str, str] | None:
        """The commit and digest that another tool has noted for the file under this name. It may be any repo's."""

    def hf_lock_path(self, entry: Entry) -> str: ...

    def incomplete_files(self, entry: Entry, *, fresh: bool = False) -> list[str]:
        """Other downloaders' partial copies of this file."""

    def is_in_use(self, entry: Entry, partial: str) -> bool:
        """Whether its downloader holds one of those open, or a lock on it."""

    def remove_leftovers(self, entry: Entry) -> None:
        """Remove those partial copies that are not in use, once the file is verified."""

    def free_space(self) -> int: ...

    def folds_case(self) -> bool: ...

    def prepare(self) -> None:
        """Create the folders. Call this before anything below."""

    def prepare_state(self) -> None:
        """Create `.fetchsafe/` alone, for a record."""

    def require_inside(self, folder: str) -> None:
        """Raise DiskError if a link leads this folder out of the destination."""

    def save_listing(self, manifest: Manifest) -> None: ...

    def put(self, verified: str, entry: Entry, home: str, proof: Proof | None) -> str | None:
        """Rename a verified file to `home`. What was in the way, with no proof, is set aside: returns where."""

    def link(self, entry: Entry, *, in_place: bool) -> None:
        """Make the verified file known. `in_place`: the visible name leads to it already."""

    def aside_path(self, name: str) -> str:
        """An unused name for a file that is set aside."""

    def set_aside(self, path: str, name: str) -> str | None:
        """Returns where the file went, or None if it has gone."""

    def finish(self, revisions: Iterable[str]) -> None:
        """The last step of a download in which every file was verified."""

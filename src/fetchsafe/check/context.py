"""What the steps of one check share."""

from dataclasses import dataclass
from typing import Protocol

from fetchsafe.check.hashes import Hashes, Wanted
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import Entry, FileList, RepoId
from fetchsafe.runtime.monitor import Monitor
from fetchsafe.runtime.settings import Settings
from fetchsafe.stores.disk import Stat
from fetchsafe.stores.scan import Scan


class FileLists(Protocol):
    """The part of the catalog that a check uses. Each call blocks."""

    @property
    def unavailable(self) -> Fault | None: ...

    def unavailable_for(self, repo: RepoId | None) -> Fault | None: ...

    def note_origin(self, file_list: FileList) -> None:
        """Tell the catalog where a saved file list came from, so that it keeps a private name from other servers."""

    def file_list(
        self, repo: RepoId, revision: str, *, patient: bool = False, branch: str | None = None
    ) -> FileList: ...

    def head(self, repo: RepoId, revision: str) -> str | None: ...

    def has_commit(self, repo: RepoId, commit: str) -> bool | None: ...

    def history(self, repo: RepoId, branch: str) -> list[str]:
        """The commits of the repo's tags, and the branch's latest ones. Empty where the endpoint does not tell."""


@dataclass(frozen=True)
class Context:
    """With `quick`, a check goes by sizes and structure, and hashes only the odd file whose structure is broken."""

    settings: Settings
    catalog: FileLists
    hashes: Hashes
    monitor: Monitor
    quick: bool = False

    def fits(self, scan: Scan, name: str, entry: Entry) -> bool:
        """Whether a file of the scan is the entry, as far as this check looks."""
        stat = scan.files[name]
        return stat.size == entry.size and (self.quick or self.hashes.matches(Wanted(scan.path(name), stat, entry)))

    def fitting(self, scan: Scan, entries: dict[str, Entry]) -> set[str]:
        """The names that fit their entries. The files are hashed side by side."""
        sized = {name: entry for name, entry in entries.items() if scan.files[name].size == entry.size}
        if not self.quick:
            self.hashes.compute(Wanted(scan.path(name), scan.files[name], entry) for name, entry in sized.items())
        return {name for name, entry in sized.items() if self.fits(scan, name, entry)}

    def is_corrupt(self, path: str, stat: Stat, entry: Entry) -> bool:
        """Whether a file could be read, and is not the entry."""
        if stat.size != entry.size or self.quick:
            return stat.size != entry.size
        wanted = Wanted(path, stat, entry)
        return not (self.hashes.matches(wanted) or self.hashes.of(wanted).error)

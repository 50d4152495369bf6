"""What the steps of one check share."""

from dataclasses import dataclass

from fetchsafe.catalog import Catalog
from fetchsafe.check.hashes import Hashes, Wanted
from fetchsafe.core.model import Entry
from fetchsafe.runtime.monitor import Monitor
from fetchsafe.runtime.settings import Settings
from fetchsafe.stores.disk import Stat
from fetchsafe.stores.scan import Scan


@dataclass(frozen=True)
class Context:
    """With `quick`, a check goes by sizes and structure, and hashes only the odd file whose structure is broken."""

    settings: Settings
    catalog: Catalog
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

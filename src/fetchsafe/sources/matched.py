"""A repo at another registry as a mirror. Its commits are its own, so its files are matched by digest."""

from fetchsafe.core.model import Entry, Manifest
from fetchsafe.sources.protocols import ByteSource, FileHandle


class Matched:
    """Offers the files that `listing` has under any name. That is only its word: the digest decides, as always."""

    def __init__(self, source: ByteSource, listing: Manifest) -> None:
        self.name, self._source, self._entries = source.name, source, listing.entries
        self._paths = {entry.digest: path for path, entry in listing.entries.items()}

    @property
    def has_answered(self) -> bool:
        return self._source.has_answered

    def file(self, entry: Entry) -> FileHandle | None:
        theirs = self._entries[self._paths[entry.digest]] if entry.digest in self._paths else None
        return self._source.file(theirs) if theirs and theirs.size == entry.size else None

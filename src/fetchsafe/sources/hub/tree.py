"""Reading the entries of the Hub's listings."""

from typing import Any

from fetchsafe.core.errors import ListingError
from fetchsafe.core.model import Digest, Entry, RepoId, is_hash
from fetchsafe.core.packed_entries import PackedEntries
from fetchsafe.core.units import counted
from fetchsafe.names.paths import is_reserved, refuse_unsafe
from fetchsafe.runtime.monitor import Monitor

LARGEST_FILE = 2**50
_MOST_NAMED = 3
# hf takes `unknown`, which is what a git submodule gets, for a folder too.
_NOT_FILES = ("directory", "unknown")


def incomplete(repo: RepoId, why: str) -> ListingError:
    hint = "use another --endpoint; this one can still supply the files, as a --mirror"
    return ListingError(f"the file list of {repo} is unusable or incomplete: {why}", hint)


class Tree:
    """The entries that have been read so far."""

    def __init__(self, repo: RepoId) -> None:
        self.repo = repo
        self.entries = PackedEntries()
        self.masked: dict[str, int] = {}
        self.folders: set[str] = set()

    def __contains__(self, path: str) -> bool:
        return path in self.entries or path in self.masked or path in self.folders

    def merge(self, other: "Tree") -> None:
        self.entries.update(other.entries)
        self.masked.update(other.masked)
        self.folders.update(other.folders)

    def copy(self) -> "Tree":
        copy = Tree(self.repo)
        copy.merge(self)
        return copy

    def add(self, items: list[Any], *, may_repeat: bool = False) -> None:
        for item in items:
            if not isinstance(item, dict) or not isinstance(path := item.get("path"), str):
                raise incomplete(self.repo, "an entry has no name")
            if path in self and not may_repeat:
                raise incomplete(self.repo, f"the endpoint repeats a page of it, or lists {path!r} twice")
            if item.get("type") in _NOT_FILES:
                self.folders.add(path)
            else:
                self._add_file(path, item)

    def leave_out_reserved(self, monitor: Monitor) -> bool:
        reserved = sorted(path for paths in (self.entries, self.masked) for path in paths if is_reserved(path))
        for path in reserved:
            self.entries.pop(path, None)
            self.masked.pop(path, None)
        if reserved:
            more = f" and {counted(len(reserved) - _MOST_NAMED, 'more file')}" if reserved[_MOST_NAMED:] else ""
            why = "fetchsafe and hf keep their records and metadata under .fetchsafe/ and .cache/huggingface/"
            named = ", ".join(reserved[:_MOST_NAMED])
            monitor.say_once("warning", f"{self.repo}: leaving out {named}{more}: {why}")
        return bool(reserved)

    def _add_file(self, path: str, item: dict[str, Any]) -> None:
        refuse_unsafe([path])
        lfs = item.get("lfs")
        facts = lfs if isinstance(lfs, dict) else item
        size, digest = facts.get("size", item.get("size")), facts.get("oid")
        if item.get("type") != "file" or type(size) is not int or not 0 <= size <= LARGEST_FILE:
            raise incomplete(self.repo, f"the entry {path!r} has no valid type or size")
        if isinstance(digest, str) and digest and not digest.strip("*"):
            self.masked[path] = size
            return
        try:
            parsed = Digest.of(digest, lfs=facts is lfs)
        except ValueError:
            raise incomplete(self.repo, f"it has no digest for {path!r}") from None
        pointer_id, xet_hash = (item.get("oid"), item.get("xetHash")) if parsed.is_lfs else (None, None)
        self.entries[path] = Entry(path, size, parsed, _hash_or_none(pointer_id), _hash_or_none(xet_hash))


def _hash_or_none(value: Any) -> str | None:
    return value if is_hash(value) else None

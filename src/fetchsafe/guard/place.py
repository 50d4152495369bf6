"""A snapshot or `local_dir` that a program takes files from, and what the disk alone tells about those files."""

import contextlib
import os
from functools import cached_property
from typing import Literal

from fetchsafe.check.hashes import Wanted
from fetchsafe.core.errors import DiskError
from fetchsafe.core.model import Digest, Entry, FileList, RepoId, is_hash
from fetchsafe.guard.ledger import FileRequest
from fetchsafe.names.roles import is_payload
from fetchsafe.stores import disk
from fetchsafe.stores.destination import Destination
from fetchsafe.stores.folder import FolderDestination
from fetchsafe.stores.hf_cache.destination import CacheDestination
from fetchsafe.stores.hf_cache.layout import blob_linked_by, snapshot_name
from fetchsafe.stores.saved_file_lists import saved_file_list


def entry_with_etag(name: str, size: int, etag: str | None) -> Entry | None:
    """None unless the ETag has the form of a digest: an LFS file's SHA-256, or any other's git hash."""
    return Entry(name, size, Digest.of(etag, lfs=len(etag) == 64)) if etag and is_hash(etag) else None


class Place:
    """One repo at one commit, in the cache or in a `local_dir`."""

    def __init__(self, cache_dir: str, folder: str | None, repo: RepoId, commit: str) -> None:
        self._cache_dir, self._is_local_dir = cache_dir, folder is not None
        self.destination: Destination = (
            FolderDestination(folder, repo, commit) if folder else CacheDestination(cache_dir, repo, commit)
        )
        self.folder = self.destination.folder
        self._proven: dict[str, Wanted] = {}
        self._edited: dict[str, disk.Stat] = {}

    def path_of(self, name: str) -> str:
        return disk.under(self.folder, name)

    def stat_of(self, name: str) -> disk.Stat | None:
        with contextlib.suppress(OSError):
            return disk.stat_of(self.path_of(name))
        return None

    def known_state(self, request: FileRequest) -> Literal["proven", "edited"] | None:
        """What an earlier reading found, if the file has not changed since."""
        destination, name = self.destination, request.name
        if (stat := self.stat_of(name)) is None:
            return None
        if self._edited.get(name) == stat:
            return "edited"
        destination.stamps.refresh()
        if entry := self.expected_entry(request, stat):
            if destination.is_unchanged(entry, self.path_of(name), stat):
                self.note_proven(entry, stat)
            return "proven" if self._proven.get(name) == Wanted(self.path_of(name), stat, entry) else None
        # In a cache without links, only the stamp of a snapshot's file has its digest.
        key = f"{snapshot_name(destination.commit)}/{name}"
        return "proven" if not self._is_local_dir and destination.stamps.digest_of(key, stat) else None

    def note_proven(self, entry: Entry, stat: disk.Stat) -> None:
        self._proven[entry.path] = Wanted(self.path_of(entry.path), stat, entry)

    def note_edited(self, name: str, stat: disk.Stat) -> None:
        self._edited[name] = stat

    def proven_files(self) -> list[Wanted]:
        return list(self._proven.values())

    def save_stamp(self, entry: Entry, stat: disk.Stat, block_sums: bytes) -> None:
        """Spare later runs the hashing of a proven file, unless the disk cannot be written."""
        with contextlib.suppress(OSError, DiskError):
            self.destination.prepare()
            self.destination.stamp(entry, self.path_of(entry.path), stat)
            self.destination.stamps.add_block_sums(entry.digest, block_sums)

    def write_hf_metadata(self, name: str) -> None:
        """In a `local_dir`, write the commit and digest of a proven file, as huggingface_hub would have."""
        if self._is_local_dir and name in self._proven:
            with contextlib.suppress(DiskError):
                self.destination.link(self._proven[name].entry, in_place=True)

    def expected_entry(self, request: FileRequest, stat: disk.Stat) -> Entry | None:
        """The digest by a saved file list, the Hub's last answer, a blob's name or hf's metadata, in that order.

        Only a file list has the right size. Otherwise the size on disk stands in.
        """
        name = request.name
        if self._saved_file_list and name in self._saved_file_list.entries:
            return self._saved_file_list.entries[name]
        return entry_with_etag(name, stat.size, request.etag if is_hash(request.etag) else self._digest_on_disk(name))

    def has_full_length(self, request: FileRequest) -> bool:
        """Whether the file is here, and is known to be at least as long as the repo's."""
        listed = self._saved_file_list.entries.get(request.name) if self._saved_file_list else None
        size, stat = listed.size if listed else request.size, self.stat_of(request.name)
        return stat is not None and size is not None and stat.size >= size

    def may_hold_users_version(self, entry: Entry) -> bool:
        """Whether a differing file at this name may be an edit or a fine-tune of this very entry, which is to stay.

        The cache's weights never are. Nor is a file in a `local_dir` that came from another repo or version.
        """
        if not self._is_local_dir:
            return not is_payload(entry.path)
        _, etag = self.destination.noted_version(entry) or (None, None)
        return etag == entry.digest.hex

    def is_known_to_lack(self, name: str) -> bool:
        """Whether a saved file list shows that the repo has no such file."""
        file_list = self._saved_file_list
        return file_list is not None and file_list.whole and name not in file_list.entries

    def _digest_on_disk(self, name: str) -> str | None:
        if self._is_local_dir:
            commit, etag = self.destination.noted_version(Entry(name, 0, Digest("sha256", ""))) or (None, None)
            return etag if commit == self.destination.commit else None
        return blob_linked_by(self.path_of(name)) if os.path.islink(self.path_of(name)) else None

    @cached_property
    def _saved_file_list(self) -> FileList | None:
        destination = self.destination
        if not is_hash(destination.commit):
            return None
        state = destination.state if self._is_local_dir else None
        record = saved_file_list(self._cache_dir, state, destination.repo, destination.commit, lambda _: True)
        return record.file_list if record else None

"""A snapshot or folder that a program takes files from, and what the disk alone tells about them."""

import contextlib
import os
from collections.abc import Mapping
from functools import cached_property

from fetchsafe.check.hashes import Wanted
from fetchsafe.core.errors import DiskError
from fetchsafe.core.model import Digest, Entry, RepoId, is_hash
from fetchsafe.guard.questions import Question
from fetchsafe.stores import disk
from fetchsafe.stores.disk_destination import DiskDestination
from fetchsafe.stores.folder.destination import FolderDestination
from fetchsafe.stores.hf_cache.destination import CacheDestination
from fetchsafe.stores.hf_cache.layout import blob_linked_by, snapshot_name
from fetchsafe.stores.saved_listings import saved_listing


class Place:
    """One repo at one commit, in the cache or in a folder."""

    def __init__(self, cache_dir: str, folder: str | None, repo: RepoId, commit: str) -> None:
        self._cache_dir, self._is_plain = cache_dir, folder is not None
        self.destination: DiskDestination = (
            FolderDestination(folder, repo, commit) if folder else CacheDestination(cache_dir, repo, commit)
        )
        self.folder = self.destination.folder
        self._proven: dict[str, Wanted] = {}

    def path_of(self, name: str) -> str:
        return disk.under(self.folder, name)

    def stat_of(self, name: str) -> disk.Stat | None:
        with contextlib.suppress(OSError):
            return disk.stat_of(self.path_of(name))
        return None

    def is_unchanged(self, question: Question) -> bool:
        """Whether this very file has been proven before."""
        destination, name = self.destination, question.name
        if (stat := self.stat_of(name)) is None:
            return False
        destination.stamps.refresh()
        if entry := self.noted_entry(question, stat):
            if destination.is_unchanged(entry, self.path_of(name), stat):
                self.note_proven(entry, stat)
            return self._proven.get(name) == Wanted(self.path_of(name), stat, entry)
        # In a cache without links, the stamp of a snapshot's file is the only note of its digest.
        key = f"{snapshot_name(destination.commit)}/{name}"
        return not self._is_plain and destination.stamps.digest_of(key, stat) is not None

    def note_proven(self, entry: Entry, stat: disk.Stat) -> None:
        self._proven[entry.path] = Wanted(self.path_of(entry.path), stat, entry)

    def proven_files(self) -> list[Wanted]:
        return list(self._proven.values())

    def remember(self, entry: Entry, stat: disk.Stat, block_sums: bytes) -> None:
        """On a disk that cannot be written, it lasts for this run."""
        self.note_proven(entry, stat)
        with contextlib.suppress(OSError, DiskError):
            self.destination.prepare()
            self.destination.stamp(entry, self.path_of(entry.path), stat)
            self.destination.stamps.add_block_sums(entry.digest, block_sums)

    def note_for_hf(self, name: str) -> None:
        """In a plain folder, the note of commit and digest that the library would have written of a proven file."""
        if self._is_plain and name in self._proven:
            with contextlib.suppress(DiskError):
                self.destination.link(self._proven[name].entry, in_place=True)

    def noted_entry(self, question: Question, stat: disk.Stat) -> Entry | None:
        """By a saved listing, the Hub's last answer, a blob's name or hf's note. Only the first knows the size."""
        name = question.name
        if name in self._listed:
            return self._listed[name]
        noted = question.etag if is_hash(question.etag) else self._noted_digest(name)
        return Entry(name, stat.size, Digest.of(noted, lfs=len(str(noted)) == 64)) if is_hash(noted) else None

    def _noted_digest(self, name: str) -> str | None:
        if self._is_plain:
            commit, etag = self.destination.noted_version(Entry(name, 0, Digest("sha256", ""))) or (None, None)
            return etag if commit == self.destination.commit else None
        return blob_linked_by(self.path_of(name)) if os.path.islink(self.path_of(name)) else None

    @cached_property
    def _listed(self) -> Mapping[str, Entry]:
        destination = self.destination
        if not is_hash(destination.commit):
            return {}
        state = destination.state if self._is_plain else None
        record = saved_listing(self._cache_dir, state, destination.repo, destination.commit, lambda _: True)
        return record.manifest.entries if record else {}

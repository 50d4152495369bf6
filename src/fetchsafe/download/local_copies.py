"""Copies of a file elsewhere in the cache and in other apps' stores, which spare the network."""

import os
from collections import defaultdict
from functools import cached_property
from typing import TYPE_CHECKING

from fetchsafe.core.model import Digest, Entry, RepoId
from fetchsafe.runtime.settings import Settings
from fetchsafe.stores import disk
from fetchsafe.stores.hf_cache.layout import blobs_folder, repo_folder, shared_blob_path, snapshots_folder

if TYPE_CHECKING:
    from fetchsafe.stores.copies import Copies


class LocalCopies:
    """Finds files in the cache that may have the bytes of another."""

    def __init__(self, settings: Settings, cache_dir: str | None = None) -> None:
        self._settings, self._cache = settings, disk.long_path(cache_dir or settings.cache_dir)
        self._snapshots: dict[RepoId, list[str]] = {}
        self._arrived: dict[Digest, str] = {}

    def add(self, digest: Digest, path: str) -> None:
        """A file that has been written since the cache was listed."""
        self._arrived[digest] = path

    def blobs_named(self, name: str) -> list[str]:
        return [disk.under(folder, name) for folder in self._blob_folders.get(name, [])]

    def in_snapshots(self, repo: RepoId, entry: Entry) -> list[str]:
        """The entry's path at each commit that the cache has, whether or not a file is there."""
        if repo not in self._snapshots:
            snapshots = snapshots_folder(repo_folder(self._cache, repo))
            self._snapshots[repo] = [disk.under(snapshots, commit) for commit in disk.readable_names_in(snapshots)]
        return [disk.under(snapshot, entry.path) for snapshot in self._snapshots[repo]]

    def candidates(self, repo: RepoId, entry: Entry) -> list[str]:
        """Places that may hold the entry's bytes. The caller hashes them."""
        places = self.blobs_named(entry.digest.hex)
        if entry.digest in self._arrived:
            places.insert(0, self._arrived[entry.digest])
        if entry.xet_hash:
            places.append(shared_blob_path(self._cache, entry.xet_hash))
        # A cache without symlinks keeps its files in the snapshots.
        copies = self.in_snapshots(repo, entry)
        places += [copy for copy in copies if not os.path.islink(copy)]
        return places + (self._in_other_stores.of(repo, entry) if entry.digest.is_lfs else [])

    @cached_property
    def _in_other_stores(self) -> "Copies":
        from fetchsafe.stores.copies import Copies  # late, because it imports every kind of store

        return Copies(self._settings, besides=disk.plain_path(self._cache))

    @cached_property
    def _blob_folders(self) -> dict[str, list[str]]:
        folders = defaultdict(list)
        for name in disk.readable_names_in(self._cache):
            if RepoId.from_cache_folder(name):
                blobs = blobs_folder(disk.under(self._cache, name))
                for blob in disk.readable_names_in(blobs):
                    folders[blob].append(blobs)
        return folders

"""Copies of a file elsewhere in the cache, which spare the network."""

import os
from collections import defaultdict
from functools import cached_property

from fetchsafe.core.model import Digest, Entry, RepoId
from fetchsafe.stores import disk
from fetchsafe.stores.hf_cache.layout import repo_folder


class LocalCopies:
    """Finds files in the cache that may have the bytes of another."""

    def __init__(self, cache_dir: str) -> None:
        self._cache = disk.long_path(cache_dir)
        self._snapshots: dict[RepoId, list[str]] = {}
        self._arrived: dict[Digest, str] = {}

    def add(self, digest: Digest, path: str) -> None:
        """A file that has been written since the cache was listed."""
        self._arrived[digest] = path

    def blobs_named(self, name: str) -> list[str]:
        return [disk.under(folder, name) for folder in self._blob_folders.get(name, [])]

    def candidates(self, repo: RepoId, entry: Entry) -> list[str]:
        """Places that may hold the entry's bytes. The caller hashes them."""
        if repo not in self._snapshots:
            snapshots = disk.under(repo_folder(self._cache, repo), "snapshots")
            self._snapshots[repo] = [disk.under(snapshots, commit) for commit in disk.readable_names_in(snapshots)]
        places = self.blobs_named(entry.digest.hex)
        if entry.digest in self._arrived:
            places.insert(0, self._arrived[entry.digest])
        if entry.xet_hash:
            places.append(disk.under(self._cache, f"blobs/{entry.xet_hash[:2]}/{entry.xet_hash}"))
        # A cache without symlinks keeps its files in the snapshots.
        copies = (disk.under(snapshot, entry.path) for snapshot in self._snapshots[repo])
        return places + [copy for copy in copies if not os.path.islink(copy)]

    @cached_property
    def _blob_folders(self) -> dict[str, list[str]]:
        folders = defaultdict(list)
        for name in disk.readable_names_in(self._cache):
            if RepoId.from_cache_folder(name):
                blobs = disk.under(self._cache, f"{name}/blobs")
                for blob in disk.readable_names_in(blobs):
                    folders[blob].append(blobs)
        return folders

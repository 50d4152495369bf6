"""Files in the cache's cross-repo store that no snapshot reaches. hf would link one on its size alone."""

import contextlib
import os
from collections.abc import Iterator, Sequence

from fetchsafe.core.model import Entry, RepoId, is_hash
from fetchsafe.core.units import human_size
from fetchsafe.formats.base import Problem
from fetchsafe.names.paths import STATE_FOLDER
from fetchsafe.stores import disk, hf_files
from fetchsafe.stores.hf_cache import layout
from fetchsafe.stores.hf_cache.destination import CacheDestination
from fetchsafe.stores.remedies import SetAside, StoreFault
from fetchsafe.stores.scan import Scan
from fetchsafe.stores.state.records import usable_record
from fetchsafe.stores.store import IsCorrupt, Label, Listed


class SharedBlobs:
    """A `Store` with faults and no files of its own: those that are in use are checked through their snapshots."""

    def __init__(self, cache_dir: str, repos: list[RepoId]) -> None:
        self.path, self._repos, self.is_named = cache_dir, repos, False
        self.cache_dir: str | None = cache_dir
        self.label: Label | None = None
        self.repo: RepoId | None = None

    def scan(self) -> list[Scan]:
        return []

    def faults(self, listed: Sequence[Listed], is_corrupt: IsCorrupt) -> list[StoreFault]:
        found, unreached = [], self._unreached()
        entries = self._listed_entries() if unreached else ()
        known = {
            entry.xet_hash: (repo, commit, entry) for repo, commit, entry in entries if entry.xet_hash in unreached
        }
        for key, (name, path, stat) in unreached.items():
            if key in known and is_corrupt(path, stat, known[key][2]):
                repo, commit, entry = known[key]
                detail = f"the shared copy of {entry.path} is corrupt, and hf would link it again"
                link = layout.blob_path(layout.repo_folder(self.path, repo), entry.digest.hex)
                remedy = SetAside(path, entry.path, stat, repo, commit, link)
                found.append(StoreFault(name, Problem("bad-shared-blob", detail), "damage", remedy, repo=repo))
            else:
                orphan = Problem("orphan-blob", f"{human_size(stat.size)} that no snapshot uses")
                found.append(StoreFault(name, orphan, "note", size=stat.size))
        return found

    def bytes_at_hand(self, entry: Entry) -> int:
        return 0

    def destination(self, repo: RepoId, commit: str) -> CacheDestination:
        return CacheDestination(self.path, repo, commit)

    def _unreached(self) -> dict[str, tuple[str, str, disk.Stat]]:
        found = {}
        for name, item in disk.walk(disk.under(disk.long_path(self.path), "blobs")):
            if is_hash(item.name) and (stat := disk.stat_of(item.path)):
                found[item.name] = f"blobs/{name}", item.path, stat
        keys = {stat: key for key, (_, _, stat) in found.items()}
        for repo in self._repos if found else []:
            with contextlib.suppress(OSError):  # the repo's own store reports that
                for _, item in disk.walk(disk.under(layout.repo_folder(self.path, repo), "snapshots")):
                    if stat := disk.stat_of(item.path):
                        found.pop(keys.get(stat, ""), None)
        return found

    def _listed_entries(self) -> Iterator[tuple[RepoId, str, Entry]]:
        for repo in self._repos:
            root = layout.repo_folder(self.path, repo)
            for commit in filter(is_hash, disk.readable_names_in(os.path.join(root, "snapshots"))):
                record = usable_record(disk.under(root, STATE_FOLDER), commit)
                entries = hf_files.usable_tree(root, commit) or (record.manifest.entries if record else {})
                yield from ((repo, commit, entry) for entry in entries.values())

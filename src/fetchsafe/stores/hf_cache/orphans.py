"""Blobs that no snapshot uses. Where that may be an accident, or may be about to change, they are to be kept."""

import os
from collections.abc import Iterator
from dataclasses import replace

from fetchsafe.core.model import Entry, is_hash
from fetchsafe.names.paths import STATE_FOLDER
from fetchsafe.stores import disk, foreign_partials, hf_files, hf_lock, writers
from fetchsafe.stores.hf_cache import layout
from fetchsafe.stores.hf_cache.paths import cache_at
from fetchsafe.stores.leftovers import ORPHAN, Leftover, is_downloading, space_taken
from fetchsafe.stores.links import place_of, way_from
from fetchsafe.stores.state.records import read_record, recorded_commits

_RUNNING = "a download may be running"
LISTED = "a cached commit or an unfinished download lists it"
_MAY_BE_LISTED = "a cached commit may list it, and its file list cannot be had"


def orphans_in(folder: str) -> list[Leftover]:
    """Of a cache or one repo in it. Raises OSError unless the whole cache can be read: any repo may link to a blob."""
    is_one_repo = layout.is_cached_repo(folder)
    if not (cache := os.path.dirname(folder) if is_one_repo else cache_at(folder)):
        return []
    cache = disk.long_path(cache)
    repos = [_Repo(layout.repo_folder(cache, repo)) for repo in layout.cached_repos(cache)]
    reached = {place for repo in repos for path in repo.links for place in way_from(path)}
    found = [each for repo in repos for each in repo.orphans(reached)]
    if is_one_repo:
        found = [each for each in found if os.path.basename(each.root) == os.path.basename(folder)]
    else:
        leaving = {disk.under(each.root, each.name) for each in found if not each.kept_because}
        staying = (path for repo in repos for path in repo.blobs.values() if path not in leaving)
        found += _in_shared_store(cache, repos, reached.union(*map(way_from, staying)))
    if any(each.kept_because == _RUNNING for each in found) or any(is_downloading(r.root, cache) for r in repos):
        return [replace(each, kept_because=_RUNNING, unlisted_commits=()) for each in found]
    return found


class _Repo:
    """What one repo's snapshots and file lists ask of the blobs.

    A blob can be in use without a link from a snapshot: an older hf linked to it from a `local_dir`, and only there.
    """

    def __init__(self, root: str) -> None:
        self.root = root
        self.blobs = {n: layout.blob_path(root, n) for n in disk.names_in(disk.under(root, "blobs")) if is_hash(n)}
        items = dict(disk.walk(disk.under(root, "snapshots")))
        self.links = [item.path for item in items.values() if item.is_symlink()]
        self._sizes_of_copies = {item.stat().st_size for item in items.values() if not item.is_symlink()}
        self.needed: set[str | None] = set()
        self.doubt: str | None = None
        commits, refs = layout.snapshot_names(root), layout.ref_names(root)
        # A copy that skips or rewrites symlinks leaves the blobs as all that there is of a model.
        is_bare = set(commits) - {name.partition("/")[0] for name in items} or (refs and not commits)
        if is_bare or not all(map(os.path.isfile, self.links)):
            self.doubt = "a snapshot may have lost its links, which repair restores"
        self._unlisted = {
            c for c in (*commits, *(layout.commit_in_ref(root, name) for name in refs)) if c and is_hash(c)
        }
        """The cached commits for which no whole file list has been found."""
        try:
            for entry in self._listed(set(self._unlisted)):
                self.needed |= {entry.digest.hex, entry.xet_hash}
        except ValueError:
            self.doubt = "a record of this repo cannot be read"

    def orphans(self, reached: set[str]) -> Iterator[Leftover]:
        for name, path in self.blobs.items():
            stat = disk.stat_of(path)
            if stat and place_of(path) not in reached and stat.size not in self._sizes_of_copies:
                is_busy = _is_busy(stat, foreign_partials.locks_in_cache(self.root, name))
                why = _RUNNING if is_busy else LISTED if name in self.needed else self.doubt
                unlisted = () if why else tuple(sorted(self._unlisted))
                why = _MAY_BE_LISTED if unlisted else why
                orphan = Leftover(self.root, f"blobs/{name}", ORPHAN, space_taken(path), stat=stat)
                yield replace(orphan, kept_because=why, unlisted_commits=unlisted)

    def _listed(self, cached: set[str]) -> Iterator[Entry]:
        state = disk.under(self.root, STATE_FOLDER)
        for commit in recorded_commits(state):
            if (record := read_record(state, commit)) and (record.pending or commit in cached):
                yield from record.manifest.entries.values()
                if record.manifest.whole:
                    self._unlisted.discard(commit)
        for commit in sorted(self._unlisted):
            if (entries := hf_files.usable_tree(self.root, commit)) is not None:
                yield from entries.values()
                self._unlisted.discard(commit)


def _in_shared_store(cache: str, repos: list[_Repo], reached: set[str]) -> Iterator[Leftover]:
    needed = {key for repo in repos for key in repo.needed}
    for name, item in disk.walk(disk.under(cache, "blobs")):
        is_payload = is_hash(item.name) and name == f"{item.name[:2]}/{item.name}"
        if is_payload and place_of(item.path) not in reached and (stat := disk.stat_of(item.path)):
            doubt = next((repo.doubt for repo in repos if repo.doubt), None)
            why = _RUNNING if _is_busy(stat, [item.path + ".lock"]) else LISTED if item.name in needed else doubt
            size, referrers = space_taken(item.path), (item.path + ".refs",)
            yield Leftover(cache, f"blobs/{name}", ORPHAN, size, None, referrers, stat, kept_because=why)


def _is_busy(stat: disk.Stat, locks: list[str]) -> bool:
    """A blob is written first and linked afterwards."""
    return not writers.is_at_rest(stat) or any(map(hf_lock.is_held, locks))

"""Finds copies of a file on this machine: in the cache, in other apps' stores, and in the mirror folders."""

import contextlib
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

from fetchsafe.check.hashes import Wanted
from fetchsafe.core.model import Digest, Entry, RepoId
from fetchsafe.download.mirror_folders import MirrorFolders, Offer, refusal_to_write
from fetchsafe.download.task import Task, newest_file, readable_stat
from fetchsafe.names.roles import base_name, suffix_of
from fetchsafe.runtime.settings import Settings
from fetchsafe.session import Session
from fetchsafe.stores import disk
from fetchsafe.stores.destination import Destination
from fetchsafe.stores.hf_cache.layout import blobs_folder, repo_folder, shared_blob_path, snapshots_folder

_MOST_NAMES = 20_000
"""How many files are looked at in one app's folder, which may hold a dataset of millions."""


class LocalCopies:
    """The one finder of local copies. Each place is listed once, when it is first needed."""

    def __init__(self, session: Session, cache_dir: str | None = None) -> None:
        self._session, self._cache = session, disk.long_path(cache_dir or session.settings.cache_dir)
        self._mirror_folders = MirrorFolders(session)
        self._snapshots: dict[RepoId, list[str]] = {}
        self._added: dict[Digest, str] = {}

    def add(self, digest: Digest, path: str) -> None:
        """Tell of a file that may have this digest, and that the listings would not show."""
        self._added[digest] = path

    def whole_copies(self, repo: RepoId, tasks: Iterable[Task]) -> dict[Digest, str]:
        """Files in the cache and in other apps' stores that match the tasks' digests."""
        groups = [group for task in tasks if task.entry.size and (group := self._of_the_right_size(repo, task))]
        self._session.hashes.compute(group[0] for group in groups)
        matches = (next(filter(self._session.hashes.matches, group), None) for group in groups)
        return {match.entry.digest: match.path for match in matches if match}

    def in_mirror_folders(self, destination: Destination, entry: Entry) -> Offer:
        return self._mirror_folders.offer(destination, entry)

    def earlier_version(self, repo: RepoId, task: Task) -> str | None:
        """The newest file that the cache has under the task's name, apart from those that the task is to replace."""
        return newest_file(self._in_snapshots(repo, task.entry), besides=[need.home for need in task.needs])

    def blobs_named(self, name: str) -> list[str]:
        """In every repo of the cache. They are not hashed."""
        return [disk.under(folder, name) for folder in self._blob_folders.get(name, [])]

    def refuse_writing_to(self, path: str) -> None:
        """Raises if `path` is inside a mirror folder."""
        if refusal := refusal_to_write(self._session, path):
            raise refusal

    def _of_the_right_size(self, repo: RepoId, task: Task) -> list[Wanted]:
        entry, own = task.entry, {need.home for need in task.needs}
        paths = [self._added[entry.digest]] if entry.digest in self._added else []
        paths += self.blobs_named(entry.digest.hex)
        if entry.xet_hash:
            paths.append(shared_blob_path(self._cache, entry.xet_hash))
        # A cache without symlinks keeps its files in the snapshots.
        paths += [path for path in self._in_snapshots(repo, entry) if not os.path.islink(path)]
        if entry.digest.is_lfs:
            paths += self._other_apps.candidates(repo, entry)
        stats = ((path, readable_stat(path)) for path in paths if path not in own)
        return [Wanted(path, stat, entry) for path, stat in stats if stat and stat.size == entry.size]

    def _in_snapshots(self, repo: RepoId, entry: Entry) -> list[str]:
        """The entry's path at each commit that the cache has, whether or not a file is there."""
        if repo not in self._snapshots:
            snapshots = snapshots_folder(repo_folder(self._cache, repo))
            self._snapshots[repo] = [disk.under(snapshots, commit) for commit in disk.readable_names_in(snapshots)]
        return [disk.under(snapshot, entry.path) for snapshot in self._snapshots[repo]]

    @cached_property
    def _other_apps(self) -> "_OtherApps":
        return _OtherApps(self._session.settings, besides=disk.plain_path(self._cache))

    @cached_property
    def _blob_folders(self) -> dict[str, list[str]]:
        folders = defaultdict(list)
        for name in disk.readable_names_in(self._cache):
            if RepoId.from_cache_folder(name):
                blobs = blobs_folder(disk.under(self._cache, name))
                for blob in disk.readable_names_in(blobs):
                    folders[blob].append(blobs)
        return folders


class _OtherApps:
    """The files in every known store but one, by digest where the store names it, and otherwise by name."""

    def __init__(self, settings: Settings, besides: str) -> None:
        from fetchsafe.stores import kinds  # late, because it imports every kind of store

        self._by_digest: dict[str, list[str]] = defaultdict(list)
        self._by_name: dict[str, list[str]] = defaultdict(list)
        for place, kind in kinds.places(settings).items():
            if place == besides:
                continue
            with contextlib.suppress(OSError):
                if kind and kind.files_by_digest:
                    for digest, path in kind.files_by_digest(place):
                        self._by_digest[digest].append(path)
                else:
                    names = disk.walk(disk.long_path(place), skip=lambda name: base_name(name).startswith("."))
                    for name, item in itertools.islice(names, _MOST_NAMES):
                        self._by_name[base_name(name)].append(item.path)

    def candidates(self, repo: RepoId, entry: Entry) -> list[str]:
        """Fine-tunes share their shards' names and sizes, so a namesake counts only below the repo's name.

        A GGUF is named after its model already.
        """
        model = "" if suffix_of(entry.path) == "gguf" else _letters(repo.id.rpartition("/")[2])
        namesakes = (path for path in self._by_name.get(base_name(entry.path), []) if model in _letters(path))
        return [*self._by_digest.get(entry.digest.hex, []), *namesakes]


def _letters(text: str) -> str:
    return re.sub(r"[\W_]", "", text.lower())

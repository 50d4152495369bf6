"""The files of a folder that was given as a mirror, by name and by size. It is only ever read."""

import contextlib
import os
from collections import defaultdict
from functools import cached_property

from fetchsafe.core.model import Entry, RepoId
from fetchsafe.names.paths import STATE_FOLDER
from fetchsafe.runtime.monitor import Monitor
from fetchsafe.stores import disk
from fetchsafe.stores.hf_cache.layout import repo_folder


class MirrorFolder:
    """A model's folder, a tree or a cache. It is walked once at most, and only if the obvious places fail."""

    def __init__(self, path: str, monitor: Monitor) -> None:
        self.path, self._monitor = disk.long_path(path), monitor
        self._by_ending: dict[str, dict[int, dict[str, list[str]]]] = defaultdict(dict)
        self._snapshots: dict[RepoId, list[str]] = {}

    def obvious_places(self, repo: RepoId, commit: str, entry: Entry) -> list[str]:
        cached = repo_folder(self.path, repo)
        in_cache = [disk.under(cached, name) for name in _names_in_a_cache(commit, entry)]
        return [*in_cache, disk.under(self.path, f"{repo.id}/{entry.path}"), disk.under(self.path, entry.path)]

    def namesakes(self, repo: RepoId, commit: str, entry: Entry) -> list[str]:
        """At any depth, the files whose place suggests that they are this one."""
        names = [*_names_in_a_cache(commit, entry), f"{repo.id.rpartition('/')[2]}/{entry.path}"]
        return [path for name in names for path in self._ending_in(name)]

    def in_snapshots(self, repo: RepoId, entry: Entry) -> list[str]:
        """Where a cache would have this path, at each of its commits."""
        if repo not in self._snapshots:
            snapshots = disk.under(repo_folder(self.path, repo), "snapshots")
            self._snapshots[repo] = [disk.under(snapshots, commit) for commit in disk.readable_names_in(snapshots)]
        return [disk.under(snapshot, entry.path) for snapshot in self._snapshots[repo]]

    def of_size(self, size: int) -> list[str]:
        return self._files[1].get(size, [])

    def _ending_in(self, name: str) -> list[str]:
        """Indexed, since a dataset may have one name in each of thousands of folders."""
        parts = name.split("/")
        if not (paths := self._files[0].get(parts[-1])):
            return []
        indexes, depth = self._by_ending[parts[-1]], len(parts)
        if depth not in indexes:
            indexes[depth] = defaultdict(list)
            for path in paths:
                indexes[depth]["/".join(path.split(os.sep)[-depth:])].append(path)
        return indexes[depth].get(name, [])

    @cached_property
    def _files(self) -> tuple[dict[str, list[str]], dict[int, list[str]]]:
        by_name, by_size, waiting = defaultdict(list), defaultdict(list), [self.path]
        while waiting:
            self._monitor.check()
            folder = waiting.pop()
            try:
                with os.scandir(folder) as items:
                    for item in items:
                        with contextlib.suppress(OSError):
                            if item.is_dir(follow_symlinks=False):
                                waiting += [item.path] if item.name != STATE_FOLDER else []
                            elif stat := disk.stat_of(item.path):
                                by_name[item.name].append(item.path)
                                by_size[stat.size].append(item.path)
            except OSError as error:
                if folder == self.path:
                    what = f"the mirror {disk.plain_path(folder)} cannot be read: {error.strerror}"
                    self._monitor.say_once("warning", what)
        return by_name, by_size


def is_named_as(path: str, commit: str, entry: Entry) -> bool:
    """Whether the place leaves no doubt about what the file should hold."""
    return any(_is_at(path, name) for name in _names_in_a_cache(commit, entry))


def _names_in_a_cache(commit: str, entry: Entry) -> tuple[str, str]:
    return f"snapshots/{commit}/{entry.path}", f"blobs/{entry.digest.hex}"


def _is_at(path: str, name: str) -> bool:
    return path.endswith(disk.under(os.sep, name))

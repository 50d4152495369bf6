"""Finds copies of a file on this machine: in its own folder, the cache, other apps' stores and the mirror folders."""

import contextlib
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from fetchsafe.check.diagnosis import diagnose
from fetchsafe.check.hashes import Wanted
from fetchsafe.core.errors import UsageError
from fetchsafe.core.model import Digest, Entry, RepoId
from fetchsafe.core.units import counted
from fetchsafe.download.task import Seed, Task, newest_file, readable_stat
from fetchsafe.names.paths import STATE_FOLDER
from fetchsafe.names.roles import base_name, suffix_of
from fetchsafe.runtime.monitor import Monitor
from fetchsafe.runtime.settings import Settings
from fetchsafe.session import Session
from fetchsafe.stores import disk
from fetchsafe.stores.destination import Destination
from fetchsafe.stores.hf_cache.layout import blobs_folder, repo_folder, shared_blob_path, snapshots_folder
from fetchsafe.stores.scan import look_at
from fetchsafe.stores.state.stamps import Stamps

_MOST_NAMES = 20_000
"""How many files are looked at in one app's folder, which may hold a dataset of millions."""
_MOST_ALIKE = 3


@dataclass
class Offer:
    """A verified whole copy of a file, or else what may spare a part of its download."""

    whole: str | None = None
    parts: list[Seed] = field(default_factory=list)
    other_version: str | None = None


class LocalCopies:
    """The one finder of local copies. Each place is listed once, when it is first needed."""

    def __init__(self, session: Session, cache_dir: str | None = None, *, within_repo: bool = False) -> None:
        """With `within_repo`, other repos and other apps' stores are not searched."""
        self._session, self._cache = session, disk.long_path(cache_dir or session.settings.cache_dir)
        self._within_repo = within_repo
        self._mirror_folders = _MirrorFolders(session)
        self._snapshots = _Snapshots(self._cache)
        self._added: dict[Digest, str] = {}

    def add(self, digest: Digest, path: str) -> None:
        """Tell of a file that may have this digest, and that the listings would not show."""
        self._added[digest] = path

    def whole_copies(self, repo: RepoId, tasks: Iterable[Task]) -> dict[Digest, str]:
        """Files in the cache and in other apps' stores that match the tasks' digests."""
        return self._first_matches([self._of_the_right_size(repo, task) for task in tasks if task.entry.size])

    def moved_within(self, destination: Destination, tasks: list[Task]) -> dict[Digest, str]:
        """Files that were verified in the destination before, and are in it under other names now."""
        stamps = destination.stamps.by_digest()
        sought = {task.entry: stamp for task in tasks if (stamp := stamps.get(str(task.entry.digest))) and stamp.size}
        if not sought:
            return {}
        homes = {need.home for task in tasks for need in task.needs}
        strays = _Strays(destination, {entry.size for entry in sought}, homes, most=_MOST_NAMES + 2 * len(stamps))
        found = self._first_matches([strays.like(entry, stamp) for entry, stamp in sought.items()])
        # In a cache without symlinks, the others are the files of earlier snapshots.
        if moved := [path for path in found.values() if disk.is_inside(path, destination.folder)]:
            example = disk.plain_path(moved[0])
            what = f"found {counted(len(moved), 'file')} under another name{', such as' if len(moved) > 1 else ':'}"
            why = "its old name is needed, and gets a copy; you can then delete the one that you do not use"
            self._session.monitor.say_once("info", f"{what} {example}; {why}")
        return found

    def _first_matches(self, groups: list[list[Wanted]]) -> dict[Digest, str]:
        self._session.hashes.compute(group[0] for group in groups if group)
        matches = (next(filter(self._session.hashes.matches, group), None) for group in groups)
        return {match.entry.digest: match.path for match in matches if match}

    def in_mirror_folders(self, destination: Destination, entry: Entry) -> Offer:
        return self._mirror_folders.offer(destination, entry)

    def earlier_version(self, repo: RepoId, task: Task) -> str | None:
        """The newest file that the cache has under the task's name, apart from those that the task is to replace."""
        return newest_file(self._snapshots.paths_of(repo, task.entry), besides=[need.home for need in task.needs])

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
        if not self._within_repo:
            paths += self.blobs_named(entry.digest.hex)
        if entry.xet_hash and not self._within_repo:
            paths.append(shared_blob_path(self._cache, entry.xet_hash))
        # A cache without symlinks keeps its files in the snapshots.
        paths += [path for path in self._snapshots.paths_of(repo, entry) if not os.path.islink(path)]
        if entry.digest.is_lfs and not self._within_repo:
            paths += self._other_apps.candidates(repo, entry)
        stats = ((path, readable_stat(path)) for path in paths if path not in own)
        return [Wanted(path, stat, entry) for path, stat in stats if stat and stat.size == entry.size]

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


class _Strays:
    """The files of some sizes in a destination, apart from those at `homes`."""

    def __init__(self, destination: Destination, sizes: set[int], homes: set[str], most: int) -> None:
        self._by_likeness: dict[tuple[object, ...], list[tuple[str, disk.Stat]]] = defaultdict(list)
        names = disk.walk(destination.root, skip=lambda name: base_name(name).startswith("."))
        with contextlib.suppress(OSError):
            for name, item in itertools.islice(names, most):
                stat = None if item.is_symlink() or item.path in homes else readable_stat(item.path)
                if stat and stat.size in sizes:
                    # A file that is verified under its own name is no candidate by its size alone.
                    is_known = destination.stamps.digest_of(name, stat) is not None
                    for key in self._likenesses(stat)[: -1 if is_known else None]:
                        self._by_likeness[key].append((item.path, stat))

    def like(self, entry: Entry, stamp: disk.Stat) -> list[Wanted]:
        """The few that are most like the stamped file. A folder may hold dozens of fine-tunes of just one size."""
        alike = (each for key in self._likenesses(stamp) for each in self._by_likeness.get(key, [])[:_MOST_ALIKE])
        return [Wanted(path, stat, entry) for path, stat in dict.fromkeys(alike)]

    @staticmethod
    def _likenesses(stat: disk.Stat) -> list[tuple[object, ...]]:
        """A rename keeps the inode, and a move to another disk mostly keeps the time."""
        return [(stat.size, "inode", stat.inode), (stat.size, "time", stat.mtime_ns), (stat.size,)]


class _Snapshots:
    """The snapshots in a folder that is laid out as hf's cache."""

    def __init__(self, cache: str) -> None:
        self._cache = cache
        self._folders: dict[RepoId, list[str]] = {}

    def paths_of(self, repo: RepoId, entry: Entry) -> list[str]:
        """The entry's path at each commit that the cache has, whether or not a file is there."""
        if repo not in self._folders:
            snapshots = snapshots_folder(repo_folder(self._cache, repo))
            self._folders[repo] = [disk.under(snapshots, commit) for commit in disk.readable_names_in(snapshots)]
        return [disk.under(snapshot, entry.path) for snapshot in self._folders[repo]]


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


def refusal_to_write(session: Session, path: str) -> UsageError | None:
    """The error for a destination that is inside a mirror folder."""
    for mirror in session.settings.mirror_folders:
        if disk.is_inside(path, mirror):
            return UsageError(
                f"{disk.plain_path(path)} is inside the mirror {mirror}, and a mirror is never written to",
                "choose another destination, or another --mirror",
            )
    return None


class _MirrorFolders:
    """Searches all the mirror folders, first by name and then by size. They are only ever read."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._folders = [_Index(path, session.monitor) for path in session.settings.mirror_folders]
        self._searches: dict[tuple[int, str], tuple[dict[str | None, str], Iterator[str]]] = {}

    def offer(self, destination: Destination, entry: Entry) -> Offer:
        if not (self._folders and entry.size):
            return Offer()
        offer, differing = Offer(), []
        for wanted in self._namesakes(destination, entry):
            if self._session.hashes.matches(wanted):
                offer.whole = wanted.path
                break
            differing.append(wanted)
        offer.whole = offer.whole or self._under_any_name(entry)
        for wanted in differing:
            self._salvage(destination, wanted, offer)
        if not (offer.whole or offer.other_version) and self._can_update(entry):
            offer.other_version = self._at_another_commit(destination, entry, differing)
        return offer

    def _can_update(self, entry: Entry) -> bool:
        settings = self._session.settings
        return entry.size >= settings.tuning.worth_updating and not settings.offline

    def _at_another_commit(self, destination: Destination, entry: Entry, differing: list[Wanted]) -> str | None:
        """The newest file of this name in a mirrored cache's snapshots, apart from the `differing` ones."""
        paths = (path for folder in self._folders for path in folder.snapshots.paths_of(destination.repo, entry))
        return newest_file(paths, besides=[wanted.path for wanted in differing])

    def _namesakes(self, destination: Destination, entry: Entry) -> Iterator[Wanted]:
        what, seen = (destination.repo, destination.commit, entry), set()

        def places() -> Iterator[str]:
            for folder in self._folders:
                yield from folder.obvious_places(*what)
            for folder in self._folders:
                yield from folder.namesakes(*what)

        for path in places():
            if isinstance(stat := look_at(path), disk.Stat) and (real := disk.real_path(path)) not in seen:
                seen.add(real)
                yield Wanted(path, stat, entry)

    def _under_any_name(self, entry: Entry) -> str | None:
        """Hash files of the right size until one matches. The next search for that size goes on from there."""
        sized = (path for folder in self._folders for path in folder.of_size(entry.size))
        found, rest = self._searches.setdefault((entry.size, entry.digest.algorithm), ({}, sized))
        while entry.digest.hex not in found and (path := next(rest, None)):
            if isinstance(stat := look_at(path), disk.Stat):
                found[self._session.hashes.of(Wanted(path, stat, entry)).hex] = path
        return found.get(entry.digest.hex)

    def _salvage(self, destination: Destination, wanted: Wanted, offer: Offer) -> None:
        """Warn about a file that differs, and add it to the offer as good parts or as another version."""
        session, (path, _, entry) = self._session, wanted
        shown, stamps = disk.plain_path(path), _stamps_beside(path)
        try:
            diagnosis = diagnose(wanted, stamps or destination.stamps, session.hashes, session.monitor)
        except OSError as error:
            session.monitor.say_once("warning", f"{shown} in the mirror cannot be read: {error.strerror}")
            return
        is_named = _is_named_as(path, destination.commit, entry)
        # Block sums outlive an update of the folder, so having them does not show that this is the file they are of.
        has_sums = bool(stamps and diagnosis.keep and stamps.block_sums(entry.digest, entry.size))
        was_this_file = has_sums and not (diagnosis.may_be_another_version or self._was_verified(wanted, stamps))
        is_damaged = is_named or diagnosis.is_broken or was_this_file
        if is_damaged:
            session.monitor.say_once("warning", f"{shown} in the mirror is damaged: {diagnosis.problem.detail}")
        elif not offer.whole:
            what = f"{shown} in the mirror is damaged, or is another file: {diagnosis.problem.detail}"
            session.monitor.say_once("warning", what)
        # A version of the same size shows only as other contents, perhaps with zeros that are its own.
        is_unexplained = not is_damaged and (diagnosis.is_long_shot or diagnosis.problem.kind == "zeroed")
        if (diagnosis.may_be_another_version and not is_named) or (is_unexplained and self._can_update(entry)):
            offer.other_version = offer.other_version or path
        elif diagnosis.keep:
            offer.parts.append(Seed(path, diagnosis.keep))

    def _was_verified(self, wanted: Wanted, stamps: Stamps | None) -> bool:
        """Whether the file's present contents were once verified, as block sums under their digest show."""
        found = self._session.hashes.of(wanted).hex
        digest = found and Digest.of(found, lfs=wanted.entry.digest.is_lfs)
        return bool(stamps and digest and stamps.block_sums(digest, wanted.stat.size))


def _stamps_beside(path: str) -> Stamps | None:
    """The stamps of the download that a file belongs to, whose block sums can locate its damage."""
    while (parent := os.path.dirname(path)) != path:
        if os.path.isdir(state := disk.under(parent, STATE_FOLDER)):
            return Stamps(state)
        path = parent
    return None


class _Index:
    """One mirror folder's files by name and by size. It is walked once at most, if the obvious places fail."""

    def __init__(self, path: str, monitor: Monitor) -> None:
        self._path, self._monitor = disk.long_path(path), monitor
        self._by_ending: dict[str, dict[int, dict[str, list[str]]]] = defaultdict(dict)
        self.snapshots = _Snapshots(self._path)

    def obvious_places(self, repo: RepoId, commit: str, entry: Entry) -> list[str]:
        cached = repo_folder(self._path, repo)
        in_cache = [disk.under(cached, name) for name in _names_in_a_cache(commit, entry)]
        return [*in_cache, disk.under(self._path, f"{repo.id}/{entry.path}"), disk.under(self._path, entry.path)]

    def namesakes(self, repo: RepoId, commit: str, entry: Entry) -> list[str]:
        """At any depth, the files whose place suggests that they are this one."""
        names = [*_names_in_a_cache(commit, entry), f"{repo.id.rpartition('/')[2]}/{entry.path}"]
        return [path for name in names for path in self._ending_in(name)]

    def of_size(self, size: int) -> list[str]:
        return self._files[1].get(size, [])

    def _ending_in(self, name: str) -> list[str]:
        """The paths that end in `name`. They are indexed, since a dataset may repeat a name in thousands of folders."""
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
        by_name, by_size, waiting = defaultdict(list), defaultdict(list), [self._path]
        while waiting:
            self._monitor.check()
            folder = waiting.pop()
            try:
                with os.scandir(folder) as items:
                    for item in items:
                        with contextlib.suppress(OSError):
                            if disk.is_real_folder(item):
                                waiting += [item.path] if item.name != STATE_FOLDER else []
                            elif stat := disk.stat_of(item.path):
                                by_name[item.name].append(item.path)
                                by_size[stat.size].append(item.path)
            except OSError as error:
                if folder == self._path:
                    what = f"the mirror {disk.plain_path(folder)} cannot be read: {error.strerror}"
                    self._monitor.say_once("warning", what)
        return by_name, by_size


def _is_named_as(path: str, commit: str, entry: Entry) -> bool:
    """Whether the place leaves no doubt about what the file should hold."""
    return any(path.endswith(disk.under(os.sep, name)) for name in _names_in_a_cache(commit, entry))


def _names_in_a_cache(commit: str, entry: Entry) -> tuple[str, str]:
    return f"snapshots/{commit}/{entry.path}", f"blobs/{entry.digest.hex}"

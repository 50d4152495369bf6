"""What the folders that were given as mirrors have of a file: all of it, good parts, or another version."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from fetchsafe.check.diagnosis import diagnose
from fetchsafe.check.hashes import Wanted
from fetchsafe.core.errors import UsageError
from fetchsafe.core.model import Digest, Entry, RepoId
from fetchsafe.download.task import Seed, newest_file
from fetchsafe.names.paths import STATE_FOLDER
from fetchsafe.runtime.monitor import Monitor
from fetchsafe.session import Session
from fetchsafe.stores import disk
from fetchsafe.stores.destination import Destination
from fetchsafe.stores.hf_cache.layout import repo_folder
from fetchsafe.stores.scan import look_at
from fetchsafe.stores.state.stamps import Stamps


@dataclass
class Offer:
    """A verified whole copy of a file, or else what may spare a part of its download."""

    whole: str | None = None
    parts: list[Seed] = field(default_factory=list)
    other_version: str | None = None


def refusal_to_write(session: Session, path: str) -> UsageError | None:
    """The error for a destination that is inside a mirror folder."""
    for mirror in session.settings.mirror_folders:
        if disk.is_inside(path, disk.long_path(mirror)):
            return UsageError(
                f"{disk.plain_path(path)} is inside the mirror {mirror}, and a mirror is never written to",
                "choose another destination, or another --mirror",
            )
    return None


class MirrorFolders:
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
        paths = (path for folder in self._folders for path in folder.in_snapshots(destination.repo, entry))
        return newest_file(paths, besides=[wanted.path for wanted in differing])

    def _namesakes(self, destination: Destination, entry: Entry) -> Iterator[Wanted]:
        what, seen = (destination.repo, destination.commit, entry), set()

        def places() -> Iterator[str]:
            for folder in self._folders:
                yield from folder.obvious_places(*what)
            for folder in self._folders:
                yield from folder.namesakes(*what)

        for path in places():
            if isinstance(stat := look_at(path), disk.Stat) and (real := os.path.realpath(path)) not in seen:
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
        self._snapshots: dict[RepoId, list[str]] = {}

    def obvious_places(self, repo: RepoId, commit: str, entry: Entry) -> list[str]:
        cached = repo_folder(self._path, repo)
        in_cache = [disk.under(cached, name) for name in _names_in_a_cache(commit, entry)]
        return [*in_cache, disk.under(self._path, f"{repo.id}/{entry.path}"), disk.under(self._path, entry.path)]

    def namesakes(self, repo: RepoId, commit: str, entry: Entry) -> list[str]:
        """At any depth, the files whose place suggests that they are this one."""
        names = [*_names_in_a_cache(commit, entry), f"{repo.id.rpartition('/')[2]}/{entry.path}"]
        return [path for name in names for path in self._ending_in(name)]

    def in_snapshots(self, repo: RepoId, entry: Entry) -> list[str]:
        """Where a cache would have this path, at each of its commits."""
        if repo not in self._snapshots:
            snapshots = disk.under(repo_folder(self._path, repo), "snapshots")
            self._snapshots[repo] = [disk.under(snapshots, commit) for commit in disk.readable_names_in(snapshots)]
        return [disk.under(snapshot, entry.path) for snapshot in self._snapshots[repo]]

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
                            if item.is_dir(follow_symlinks=False):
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
    return any(_is_at(path, name) for name in _names_in_a_cache(commit, entry))


def _names_in_a_cache(commit: str, entry: Entry) -> tuple[str, str]:
    return f"snapshots/{commit}/{entry.path}", f"blobs/{entry.digest.hex}"


def _is_at(path: str, name: str) -> bool:
    return path.endswith(disk.under(os.sep, name))

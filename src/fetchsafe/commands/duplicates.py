"""`clean --duplicates`: finds verified files with the same bytes, and has them take the space of one.

A copy in hf's cache that was a link becomes one again. Any other shares its blocks, or on request becomes a hard link.
"""

import contextlib
import errno
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple, TypeVar

from fetchsafe.check.examine import Resolved
from fetchsafe.check.findings import Location
from fetchsafe.check.hashes import Wanted
from fetchsafe.check.results import STORED_TWICE
from fetchsafe.commands.chores import KEPT_COPY, NO_REFLINKS, Chore
from fetchsafe.commands.everywhere import everywhere
from fetchsafe.commands.query import Query, targets_of
from fetchsafe.core.model import Entry
from fetchsafe.core.report import Finding
from fetchsafe.core.units import KIB, human_size
from fetchsafe.formats.base import Problem
from fetchsafe.runtime import portable
from fetchsafe.runtime.settings import env_flag
from fetchsafe.session import Session
from fetchsafe.stores import disk, gate, kinds
from fetchsafe.stores.hf_cache.copies import lost_links
from fetchsafe.stores.scan import unreadable

T = TypeVar("T")

_SMALLEST = 256 * KIB
_SAMPLES, _SAMPLE = 8, 4 * KIB
_OTHER_NAMES = "it has other names, so a link would free nothing"


@dataclass(eq=False)
class _File:
    """A regular file, the name that a report gives it, and what it should be, if that is known."""

    path: str
    stat: disk.Stat
    location: Location
    name: str
    entry: Entry | None

    @cached_property
    def facts(self) -> os.stat_result:
        return os.stat(self.path)

    @property
    def write_bits(self) -> int:
        return self.facts.st_mode & 0o222

    @cached_property
    def sample(self) -> int:
        """Tells apart, without hashing them whole, the many shards that have one size."""
        offsets = (max(self.stat.size - _SAMPLE, 0) * number // (_SAMPLES - 1) for number in range(_SAMPLES))
        with disk.File(self.path) as file:
            return hash(tuple(file.read_at(offset, _SAMPLE) for offset in offsets))

    @cached_property
    def storage(self) -> Hashable:
        return disk.storage_of(self.path)

    def finding(self, kind: str, detail: str, size: int) -> Finding:
        return self.location.finding(self.name, Problem(kind, f"{human_size(size)}, {detail}"), "note", size=size)


class _Relink(NamedTuple):
    """A copy that may become a link with the text `target`, if it and the blob prove to be `entry`."""

    copy: _File
    blob: _File
    entry: Entry
    target: str
    scratch: str
    date: float

    def make(self, path: str) -> None:
        """The link gets its snapshot's date, by which `--old-revisions` tells the later snapshot from the earlier."""
        os.symlink(self.target, path)
        with contextlib.suppress(OSError, NotImplementedError):
            os.utime(path, (self.date, self.date), follow_symlinks=False)


class Duplicates:
    """Compares the files in `folder` and in every app's store. Only those in `folder` change, if one is named."""

    def __init__(self, session: Session, folder: str | None, *, hard_links: bool) -> None:
        self._session, self._folder, self._hard_links = session, folder, hard_links
        self._scope = [folder] if folder else list(kinds.places(session.settings))
        self._files: dict[str, _File] = {}
        self._unread: list[Finding] = []

    def chores(self, leaving: Collection[str]) -> list[Chore]:
        """`leaving` has the files that are about to be removed."""
        stores, gone = self._stores(), set(map(disk.real_path, leaving))
        for resolved in stores:
            self._add_files(resolved)
        links = (link for each in stores for link in self._lost_links(each))
        relinks = self._relinks([link for link in links if gone.isdisjoint((link.copy.path, link.blob.path))])
        gone.update(path for chore in relinks for path in chore.paths)
        sets = self._identical([file for file in self._files.values() if file.path not in gone])
        return [*relinks, *(chore for files in sets for chore in self._sharing(files)), *map(Chore, self._unread)]

    def _stores(self) -> list[Resolved]:
        targets = targets_of(self._session, Query(quick=True, all=True))
        readings, unread = everywhere(targets)
        stores = targets.read(self._folder) if self._folder else []
        others = [each for reading in readings for each in reading()]
        for each in stores if self._folder else others:
            faults = () if each.is_readable else each.faults
            self._unread += [Location(each.store.path).finding(f.name, f.problem, f.severity) for f in faults]
        self._unread += [] if self._folder else unread
        return [each for each in (*stores, *others) if not any(model.scan.is_downloading for model in each.models)]

    def _add_files(self, resolved: Resolved) -> None:
        for model in resolved.models:
            location = model.location() if resolved.store.cache_dir else Location(model.scan.folder)
            for name, stat in model.scan.files.items():
                if stat.size >= _SMALLEST:
                    entry = expected.entry if (expected := model.expected.get(name)) else None
                    self._file_at(model.scan.path(name), stat, location, name, entry)

    def _file_at(self, path: str, stat: disk.Stat, location: Location, name: str, entry: Entry | None) -> _File:
        """One object for each real file, however many links lead to it."""
        file = self._files.setdefault(real := disk.real_path(path), _File(real, stat, location, name, None))
        file.entry = file.entry or (entry if entry and entry.size == stat.size else None)
        return file

    def _may_change(self, file: _File) -> bool:
        return any(disk.is_inside(file.path, folder) for folder in self._scope)

    def _lost_links(self, resolved: Resolved) -> Iterator[_Relink]:
        store = resolved.store
        if not (store.cache_dir and store.repo and resolved.is_readable) or env_flag("HF_HUB_DISABLE_SYMLINKS"):
            return
        location = Location(store.path, store.repo)
        for path, target, entry, date in lost_links(store.cache_dir, store.repo):
            stat, blob_stat = disk.stat_of(path), disk.stat_of(target)
            if stat and blob_stat and 0 < stat.size == blob_stat.size == entry.size:
                name = os.path.relpath(disk.plain_path(path), store.path).replace(os.sep, "/")
                copy = self._file_at(path, stat, location, name, None)
                copy.location, copy.name = location, name  # the path tells which snapshot it is in
                blob = self._file_at(target, blob_stat, location, f"blobs/{entry.digest.hex}", entry)
                # A relative link would lead astray from a folder that is itself a link to another disk.
                text = os.path.relpath(target, os.path.dirname(path))
                if (
                    self._may_change(copy)
                    and disk.real_path(os.path.join(os.path.dirname(copy.path), text)) == blob.path
                ):
                    yield _Relink(copy, blob, entry, text, disk.long_path(store.path), date)

    def _relinks(self, links: list[_Relink]) -> list[Chore]:
        hashes, chores = self._session.hashes, {}
        wanted = {link: [Wanted(file.path, file.stat, link.entry) for file in (link.copy, link.blob)] for link in links}
        hashes.compute(each for pair in wanted.values() for each in pair)
        for link in links:
            copy, blob = link.copy, link.blob
            if copy not in chores and all(map(hashes.matches, wanted[link])) and not _why_not_linked(copy, blob):
                run = partial(_replace, copy, blob, link.make, link.scratch, "hold links")
                finding = copy.finding(STORED_TWICE, "a copy in place of a link", copy.stat.size)
                chores[copy] = Chore(finding, run, copy, (copy.path,))
        return list(chores.values())

    def _identical(self, files: list[_File]) -> Iterator[list[_File]]:
        """The sets of files on one disk that match the same known digest, and do not yet take the space of one."""
        sized = _groups((file for file in files if file.stat.size >= _SMALLEST), lambda file: file.stat.size)
        alike = (each for group in sized for each in _groups(group, self._likeness))
        wanted = [
            {file: Wanted(file.path, file.stat, entry) for file in group}
            for group in alike
            if len({file.storage for file in group}) > 1
            and (entry := next((file.entry for file in group if file.entry), None))
        ]
        self._session.hashes.compute(each for group in wanted for each in group.values())
        for group in wanted:
            known = {file.entry.digest.hex for file in group if file.entry}
            digests = {file: self._session.hashes.of(each).hex for file, each in group.items()}
            yield from _groups((file for file in group if digests[file] in known), digests.get)

    def _likeness(self, file: _File) -> Hashable:
        """Equal for files of one size that may be identical, and are on one disk."""
        try:
            return file.facts.st_dev, file.sample, bool(file.storage)
        except OSError as error:
            if self._may_change(file):
                self._unread.append(file.location.finding(file.name, unreadable(error), "unchecked"))
            return file

    def _sharing(self, files: list[_File]) -> Iterator[Chore]:
        """One file stays as it is: one that may not change, or has most names, or fewest writers, or is the oldest."""
        first, *rest = sorted(
            files, key=lambda f: (self._may_change(f), -f.facts.st_nlink, f.write_bits, f.stat.mtime_ns, f.path)
        )
        with disk.File(first.path) as opened:
            has_reflinks = opened.may_share_blocks()
        counted, same_as = set[Hashable](), f"the same as {disk.plain_path(first.path)}"
        for file in (each for each in rest if each.storage != first.storage and self._may_change(each)):
            size = 0 if file.storage in counted else file.stat.size
            counted.add(file.storage)
            why = None if has_reflinks else _why_not_linked(file, first) if self._hard_links else NO_REFLINKS
            if why:
                yield Chore(file.finding(KEPT_COPY, f"{same_as}; {why}", size))
            else:
                how = same_as if has_reflinks else f"{same_as}; for a hard link"
                yield Chore(file.finding(STORED_TWICE, how, size), partial(self._share, file, first, size), file)

    def _share(self, file: _File, first: _File, size: int) -> int:
        """A disk may turn out to have no reflinks only now, as XFS does if it was made without them."""
        try:
            _reflink(file, first, self._session.monitor.check)
        except gate.Refused as refusal:
            if not (self._hard_links and refusal.strerror == NO_REFLINKS):
                raise
            if why := _why_not_linked(file, first):
                raise gate.Refused(errno.EPERM, why, file.path) from None
            _replace(file, first, partial(os.link, first.path), os.path.dirname(file.path), "hold hard links")
        return size


def _reflink(file: _File, first: _File, check: Callable[[], None]) -> None:
    def clone(new: str) -> None:
        portable.clone(first.path, new)
        gate.take_owner_and_mode(new, file.path)
        os.utime(new, ns=(file.facts.st_atime_ns, file.facts.st_mtime_ns))

    if disk.CLONES_WHOLE_FILES:
        if file.facts.st_nlink > 1:
            raise gate.Refused(errno.EMLINK, _OTHER_NAMES, file.path)
        _replace(file, first, clone, os.path.dirname(file.path), "share blocks")
    else:
        with _refused_if_disk_cannot("share blocks", (*disk.UNSUPPORTED, errno.EINVAL, errno.ENOTTY)):
            gate.share_blocks(file.path, first.path, check)


def _replace(file: _File, twin: _File, make: Callable[[str], None], scratch: str, ability: str) -> int:
    with _refused_if_disk_cannot(ability, (*disk.UNSUPPORTED, errno.EPERM)):
        twin.stat = gate.replace_by_twin(file.path, file.stat, twin.path, twin.stat, make, scratch)
    return file.stat.size


@contextlib.contextmanager
def _refused_if_disk_cannot(ability: str, codes: Collection[int]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in codes:
            raise gate.Refused(error.errno, f"this disk cannot {ability}", error.filename) from None
        raise


def _why_not_linked(file: _File, twin: _File) -> str | None:
    """A link of either kind has the owner and the permissions of what it leads to."""
    mine, theirs = ((facts.st_uid, facts.st_gid, facts.st_mode & 0o555) for facts in (file.facts, twin.facts))
    if file.facts.st_nlink > 1:
        return _OTHER_NAMES
    if twin.write_bits & ~file.write_bits:
        return "a link would lift its write protection"
    return None if mine == theirs else "a link would change who owns it, or may read or run it"


def _groups(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """The groups of two or more that have one key."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return [group for group in groups.values() if group[1:]]

"""`clean`: list what takes space for nothing, ask, and free it. What downloads left behind is found here too."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from fetchsafe.check.findings import Location
from fetchsafe.check.results import STORED_TWICE
from fetchsafe.commands import hints
from fetchsafe.commands.chores import KEPT_BLOB, KEPT_COPY, KEPT_REVISION, NO_REFLINKS, OLD_REVISION, Chore
from fetchsafe.commands.old_revisions import old_revision_chores
from fetchsafe.commands.query import Query
from fetchsafe.core.errors import NotFoundError, UsageError
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import RepoId
from fetchsafe.core.report import Cleaning, Finding
from fetchsafe.core.units import human_size
from fetchsafe.formats.base import Problem
from fetchsafe.names.paths import STATE_FOLDER
from fetchsafe.runtime.settings import Settings, absolute
from fetchsafe.session import Session
from fetchsafe.stores import disk, gate, hf_files, kinds
from fetchsafe.stores.folder import hf_metadata
from fetchsafe.stores.hf_cache.kind import LISTED, repos_in
from fetchsafe.stores.hf_cache.layout import blob_path, is_cached_repo, snapshots_folder
from fetchsafe.stores.hf_cache.old_revisions import old_revisions
from fetchsafe.stores.hf_cache.snapshots import Removal, sizes_of
from fetchsafe.stores.leftovers import ORPHAN, PARTIAL, SET_ASIDE, Leftover, leftovers_in, links_in, place_of, way_from
from fetchsafe.stores.lockfile import Lock, read_lock
from fetchsafe.stores.scan import unreadable
from fetchsafe.stores.state.records import usable_records

# Locks may lie, so a partial is removed only once it has been still for this many seconds.
_STILL_FOR = 2.0
_WHEN_KEPT = {ORPHAN: KEPT_BLOB, OLD_REVISION: KEPT_REVISION, STORED_TWICE: KEPT_COPY}


@dataclass(frozen=True)
class Order:
    """The arguments as they were given, so that a hint can repeat them. No folder stands for the usual places."""

    folder: str | None = None
    set_aside: bool = False
    orphans: bool = False
    old_revisions: bool = False
    duplicates: bool = False
    hard_links: bool = False
    locks: tuple[str, ...] = ()
    endpoint: str | None = None
    offline: bool = False

    @property
    def takes_partials(self) -> bool:
        """Someone who makes room for a download wants to go on from its partial."""
        return not (self.old_revisions or self.duplicates)

    def command(self, *more: str) -> str:
        switches = ("set_aside", "orphans", "old_revisions", "duplicates", "hard_links", "offline")
        words = [hints.as_argument(self.folder)] if self.folder else []
        words += ["--" + name.replace("_", "-") for name in switches if getattr(self, name)]
        words += [word for lock in self.locks for word in ("--lock", hints.as_argument(lock))]
        return hints.command("clean", [*words, *hints.as_words(Query(endpoint=self.endpoint)), *more])


def clean(session: Session, order: Order, go_ahead: Callable[[Cleaning, list[Finding]], bool]) -> Cleaning:
    """`go_ahead` is given the whole list, and the part of it that would go."""
    _refuse_conflicts(order)
    folder = absolute(order.folder) if order.folder else session.settings.cache_dir
    if order.folder and not os.path.isdir(folder):
        raise NotFoundError(f"there is no folder at {folder}", "name a download folder or a cache")
    look = partial(_removals, session, order, folder, [read_lock(absolute(path)) for path in order.locks])
    removals = look()
    copies = _copies(session, order, folder, removals) if order.duplicates else []
    chores = [*removals, *copies]
    report = Cleaning(findings=[chore.finding for chore in chores], _success="listed")
    if (chosen := [chore for chore in chores if chore.run]) and go_ahead(report, [each.finding for each in chosen]):
        time.sleep(min(max(max(each.last_write for each in chosen) + _STILL_FOR - time.time(), 0), _STILL_FOR))
        agreed = {chore.key for chore in chosen}
        report = Cleaning(_success="cleaned")
        for chore in (*look(), *copies):  # what may be removed is decided afresh, after the wait for an answer
            session.monitor.check()
            _carry_out(chore if chore.key in agreed else replace(chore, run=None), report)
    report.hint = _hint(report, order, folder)
    return report


def _refuse_conflicts(order: Order) -> None:
    if order.locks and not order.old_revisions:
        raise UsageError("--lock says which old revisions to keep", "add --old-revisions, or drop --lock")
    if order.hard_links and not order.duplicates:
        raise UsageError("--hard-links says how duplicates may share space", "add --duplicates, or drop --hard-links")


def _removals(session: Session, order: Order, folder: str, locks: list[Lock]) -> list[Chore]:
    if not os.path.isdir(folder):
        return []
    wants_leftovers = order.takes_partials or order.set_aside or order.orphans
    chores = _leftover_chores(session, order, folder) if wants_leftovers else []
    return chores + (old_revision_chores(session, folder, locks) if order.old_revisions else [])


def _copies(session: Session, order: Order, folder: str, removals: list[Chore]) -> list[Chore]:
    from fetchsafe.commands.duplicates import Duplicates  # late, since it loads all that a check needs

    duplicates = Duplicates(session, folder if order.folder else None, hard_links=order.hard_links)
    return duplicates.chores(leaving=[path for chore in removals for path in chore.paths])


def _carry_out(chore: Chore, report: Cleaning) -> None:
    """One that fails stops no other."""
    finding = chore.finding
    try:
        freed = chore.run() if chore.run else None
    except gate.Refused as refusal:
        kept = replace(finding, kind=_WHEN_KEPT.get(finding.kind, finding.kind), detail=str(refusal.strerror))
        report.findings.append(kept)
    except OSError as error:
        why = f"cannot be {'shared' if finding.kind == STORED_TWICE else 'removed'}: {error.strerror}"
        report.findings.append(replace(finding, kind="not-removed", detail=why, severity="unchecked"))
    else:
        done = report.shared if finding.kind == STORED_TWICE else report.removed
        (report.findings if freed is None else done).append(finding)
        report.bytes_freed += freed or 0


def _hint(report: Cleaning, order: Order, folder: str) -> str | None:
    notes = [finding for finding in report.findings if finding.severity == "note"]
    if kinds_left := {finding.kind for finding in notes} - set(_WHEN_KEPT.values()):
        again = replace(order, set_aside=order.set_aside or kinds_left == {SET_ASIDE})
        return f"to {'free that space' if STORED_TWICE in kinds_left else 'remove them'}: {again.command('--yes')}"
    plain = Order(order.folder, endpoint=order.endpoint, offline=order.offline)
    if size := sum(finding.size or 0 for finding in notes if finding.detail.endswith(NO_REFLINKS)):
        linking = replace(plain, duplicates=True, hard_links=True).command()
        return f"hard links would free {human_size(size)}, but a write through one name then changes all: {linking}"
    if not order.old_revisions and (size := _size_of_old_revisions(folder)):
        return f"old revisions take up to {human_size(size)}: {replace(plain, old_revisions=True).command()}"
    return None


class Freeable(NamedTuple):
    """The most bytes that `clean` and `clean --old-revisions` could free."""

    leftovers: int
    old_revisions: int


def freeable(folder: str) -> Freeable:
    """For a cache, a cached repo or a folder. It hashes and writes nothing, and passes over what cannot be read."""
    partials = list[Leftover]()
    with contextlib.suppress(OSError):
        for place in _destinations(folder):
            with contextlib.suppress(OSError):
                partials += _unused(disk.long_path(place.folder), os.path.dirname(place.folder) if place.repo else None)
        partials += [each for kind in kinds.all_kinds() for each in kind.partials(folder)]
    return Freeable(sum(each.size for each in partials if each.kind == PARTIAL), _size_of_old_revisions(folder))


def _size_of_old_revisions(folder: str) -> int:
    removals = list[Removal]()
    with contextlib.suppress(OSError):
        for cache_dir, repo in repos_in(folder):
            with contextlib.suppress(OSError):
                removals += old_revisions(cache_dir, repo)
    return sum(sizes_of(removals).values())


def _leftover_chores(session: Session, order: Order, folder: str) -> list[Chore]:
    def chore(leftover: Leftover, finding: Finding) -> Chore:
        if leftover.kept_because or (leftover.kind == SET_ASIDE and not order.set_aside):
            return Chore(finding)
        written, path = leftover.stat.mtime_ns / 1e9 if leftover.stat else 0, disk.under(leftover.root, leftover.name)
        return Chore(finding, leftover.remove, leftover, (path,), written)

    found, unread = _leftovers(session, folder, order.orphans)
    listed = (chore(each, finding) for each, finding in found.items() if order.takes_partials or each.kind != PARTIAL)
    return [*listed, *map(Chore, unread)]


def _leftovers(session: Session, folder: str, orphans: bool) -> tuple[dict[Leftover, Finding], list[Finding]]:
    """What was left, and the places that could not be read."""
    found, unread = {}, []
    for place in _destinations(folder):
        try:
            for each in _unused(disk.long_path(place.folder), os.path.dirname(place.folder) if place.repo else None):
                found[each] = _finding(each)
        except OSError as error:
            unread.append(place.finding(".", unreadable(error), "unchecked"))
    for find in [kind.partials for kind in kinds.all_kinds()] + [kind.orphans for kind in kinds.all_kinds() if orphans]:
        try:
            unused = _by_file_lists(session, find(folder))
            found |= {each: _finding(each) for each in _with_linked_kept(unused, folder, session.settings)}
        except OSError as error:
            unread.append(Location(folder).finding(".", unreadable(error), "unchecked"))
    return found, unread


def _by_file_lists(session: Session, found: list[Leftover]) -> list[Leftover]:
    """Settles the blobs that a cached commit may list. Where its file list cannot be had, they stay."""
    doubted = {each.root: each.unlisted_commits for each in found if each.unlisted_commits}
    listed = {root: _digests_listed(session, root, commits) for root, commits in doubted.items()}
    return [
        replace(each, kept_because=LISTED if os.path.basename(each.name) in digests else None)
        if each.unlisted_commits and (digests := listed[each.root]) is not None
        else each
        for each in found
    ]


def _digests_listed(session: Session, root: str, commits: tuple[str, ...]) -> set[str] | None:
    """The digests that the endpoint lists for these commits of the cached repo at `root`. None if any is lacking."""
    repo = RepoId.from_cache_folder(os.path.basename(root))
    assert repo
    for record in usable_records(disk.under(root, STATE_FOLDER)):
        session.catalog.note_origin(record.file_list)
    try:
        file_lists = [session.catalog.file_list(repo, commit) for commit in commits]
    except Fault:
        return None
    if not all(file_list.whole and not file_list.undigested for file_list in file_lists):
        return None
    return {entry.digest.hex for file_list in file_lists for entry in file_list.entries.values()}


def _with_linked_kept(found: list[Leftover], folder: str, settings: Settings) -> list[Leftover]:
    """Apps share a model by linking to another's blob, which is then its only copy."""
    unused = {place_of(disk.under(each.root, each.name)): each for each in found if each.kind == ORPHAN}
    if all(each.kept_because for each in unused.values()):
        return found
    linked_from = {
        unused[place]: disk.plain_path(link)
        for link in links_in([folder, *kinds.places(settings)])
        if place_of(link) not in unused  # an unused blob may itself be a link, into the cache's shared store
        for place in way_from(link)
        if place in unused
    }
    return [
        replace(each, kept_because=f"{linked_from[each]} links to it") if each in linked_from else each
        for each in found
    ]


def _finding(leftover: Leftover) -> Finding:
    place = Location(leftover.root, RepoId.from_cache_folder(os.path.basename(leftover.root)))
    problem = Problem(leftover.kind, human_size(leftover.size))
    if leftover.stretches_of:
        problem = Problem(leftover.kind, f"{problem.detail}, for undoing the repair of {leftover.stretches_of}")
    if leftover.kept_because:
        problem = Problem(KEPT_BLOB, leftover.kept_because)
    finding = place.finding(leftover.name, problem, "note", size=leftover.size)
    return replace(finding, resumable=leftover.is_resumable if leftover.kind == PARTIAL else None)


def _destinations(top: str) -> Iterator[Location]:
    """The folder, and every download folder and cached repo below it. Only a cached repo is reached by a link."""
    if is_cached_repo(top):
        yield Location(top, RepoId.from_cache_folder(os.path.basename(top)))
        return
    yield Location(top)
    for folder, names in disk.walk_folders(start := disk.long_path(top)):
        path = disk.plain_path(folder)
        if folder != start and (STATE_FOLDER in names or os.path.isdir(disk.under(folder, hf_files.NOTES_FOLDER))):
            yield Location(path)
        repos = {name: repo for name in sorted(names) if (repo := RepoId.from_cache_folder(name))}
        yield from (Location(os.path.join(path, name), repo) for name, repo in repos.items())
        names[:] = sorted(name for name in names if name not in repos and name not in (STATE_FOLDER, ".git"))


def _unused(root: str, cache_dir: str | None) -> list[Leftover]:
    leftovers = leftovers_in(root, cache_dir)
    snapshots = disk.walk(snapshots_folder(root)) if cache_dir and leftovers else ()
    in_use = {disk.real_path(item.path) for _, item in snapshots}
    unused = [each for each in leftovers if disk.real_path(disk.under(root, each.name)) not in in_use]
    noted = hf_metadata(root) if unused and not cache_dir else {}
    homes = {metadata.etag: disk.under(root, name) for name, metadata in noted.items()}
    return [
        replace(each, is_resumable=_is_resumable(each, blob_path(root, each.key) if cache_dir else homes.get(each.key)))
        if each.key
        else each
        for each in unused
    ]


def _is_resumable(leftover: Leftover, home: str | None) -> bool:
    """Whether a leftover holds part of a file that is still unfinished. `home` is where that file would be."""
    finished = disk.stat_of(home) if home else None
    return bool(leftover.stat and leftover.size) and not (
        finished and leftover.stat and finished.mtime_ns >= leftover.stat.mtime_ns
    )

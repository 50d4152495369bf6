"""`clean`: list what downloads left behind, and remove it."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from fetchsafe.check.findings import Location
from fetchsafe.core.errors import NotFoundError
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import RepoId
from fetchsafe.core.report import Cleaning, Finding
from fetchsafe.core.units import human_size
from fetchsafe.formats.base import Problem
from fetchsafe.names.paths import STATE_FOLDER
from fetchsafe.runtime.settings import Settings
from fetchsafe.session import Session, open_session
from fetchsafe.stores import disk, gate, hf_files, kinds
from fetchsafe.stores.folder import hf_metadata
from fetchsafe.stores.hf_cache.kind import LISTED, repos_in
from fetchsafe.stores.hf_cache.layout import blob_path, is_cached_repo, snapshots_folder
from fetchsafe.stores.hf_cache.old_revisions import old_revisions
from fetchsafe.stores.hf_cache.snapshots import Removal, sizes_of
from fetchsafe.stores.leftovers import ORPHAN, PARTIAL, SET_ASIDE, Leftover, leftovers_in, links_in, place_of, way_from
from fetchsafe.stores.scan import unreadable
from fetchsafe.stores.state.records import usable_records

# Locks may lie, so a partial is removed only once it has been still for this many seconds.
_STILL_FOR = 2.0


def clean(
    folder: str, *, set_aside: bool, orphans: bool = False, go_ahead: Callable[[Cleaning, list[Finding]], bool]
) -> Cleaning:
    if not os.path.isdir(folder):
        raise NotFoundError(f"there is no folder at {folder}", "name a download folder or a cache")
    with open_session(Settings.load(), None) as session:
        return _clean(partial(_leftovers, session, folder, orphans), set_aside, go_ahead)


class Freeable(NamedTuple):
    """The most bytes that `clean` and `clean --old-revisions` could free."""

    leftovers: int
    old_revisions: int


def freeable(folder: str) -> Freeable:
    """For a cache, a cached repo or a folder. It hashes and writes nothing, and passes over what cannot be read."""
    partials, removals = list[Leftover](), list[Removal]()
    with contextlib.suppress(OSError):
        for place in _destinations(folder):
            with contextlib.suppress(OSError):
                partials += _unused(disk.long_path(place.folder), os.path.dirname(place.folder) if place.repo else None)
        partials += [each for kind in kinds.all_kinds() for each in kind.partials(folder)]
        for cache_dir, repo in repos_in(folder):
            with contextlib.suppress(OSError):
                removals += old_revisions(cache_dir, repo)
    return Freeable(sum(each.size for each in partials if each.kind == PARTIAL), sum(sizes_of(removals).values()))


def _clean(
    look: Callable[[], tuple[dict[Leftover, Finding], list[Finding]]],
    set_aside: bool,
    go_ahead: Callable[[Cleaning, list[Finding]], bool],
) -> Cleaning:
    listed, unread = look()
    report = Cleaning(findings=[*listed.values(), *unread], _success="listed")
    doomed = [
        leftover for leftover in listed if not leftover.kept_because and (set_aside or leftover.kind != SET_ASIDE)
    ]
    if not doomed or not go_ahead(report, [listed[leftover] for leftover in doomed]):
        return report
    last_write = max((leftover.stat.mtime_ns / 1e9 for leftover in doomed if leftover.stat), default=0)
    time.sleep(min(max(last_write + _STILL_FOR - time.time(), 0), _STILL_FOR))
    still_abandoned, _ = look()
    for leftover in doomed:
        finding = listed.pop(leftover)
        if leftover in still_abandoned:
            try:
                leftover.remove()
            except gate.Refused:
                continue  # a program has opened it since
            except OSError as error:
                why = f"cannot be removed: {error.strerror}"
                unread.append(replace(finding, kind="not-removed", detail=why, severity="unchecked"))
                continue
            report.removed.append(finding)
            report.bytes_freed += leftover.size
    report.findings, report._success = [*listed.values(), *unread], "cleaned"
    return report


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
        problem = Problem("kept-blob", leftover.kept_because)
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
    in_use = {os.path.realpath(item.path) for _, item in snapshots}
    unused = [each for each in leftovers if os.path.realpath(disk.under(root, each.name)) not in in_use]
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

"""`clean --old-revisions`: the cache's superseded snapshots, once their files have proved to be no one's work."""

from collections.abc import Sequence
from functools import partial

from fetchsafe.check.findings import Location
from fetchsafe.check.hashes import Wanted
from fetchsafe.commands.chores import KEPT_REVISION, OLD_REVISION, Chore
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import FileList
from fetchsafe.core.units import human_size
from fetchsafe.formats.base import Problem
from fetchsafe.names.paths import STATE_FOLDER
from fetchsafe.session import Session
from fetchsafe.stores import disk, kinds
from fetchsafe.stores.hf_cache.kind import repos_in
from fetchsafe.stores.hf_cache.layout import repo_folder, snapshot_name
from fetchsafe.stores.hf_cache.old_revisions import old_revisions
from fetchsafe.stores.hf_cache.snapshots import Removal, Snapshot, sizes_of, with_links_from
from fetchsafe.stores.lockfile import Lock
from fetchsafe.stores.scan import unreadable
from fetchsafe.stores.state.records import usable_records
from fetchsafe.stores.state.stamps import Stamps


def old_revision_chores(session: Session, folder: str, locks: Sequence[Lock]) -> list[Chore]:
    repos, removals, unread = repos_in(folder), list[Removal](), []
    for cache_dir, repo in repos:
        try:
            removals += old_revisions(cache_dir, repo, locks, partial(_file_list, session))
        except OSError as error:
            place = Location(repo_folder(cache_dir, repo), repo)
            unread.append(Chore(place.finding(".", unreadable(error), "unchecked")))
    with_links_from({*(cache_dir for cache_dir, _ in repos), *kinds.places(session.settings)}, removals)
    for removal in removals if unread else ():
        if removal.shares_with_other_repos:
            removal.kept_because = removal.kept_because or "a repo that cannot be read may use its files"
    _keep_changed(session, [removal for removal in removals if not removal.kept_because])
    return [*(_chore(removal, size) for removal, size in sizes_of(removals).items()), *unread]


def _file_list(session: Session, snapshot: Snapshot) -> FileList | None:
    """The saved file list, or else the endpoint's. Only a file list can tell whose a file is that is no link."""
    if snapshot.file_list:
        return snapshot.file_list
    for record in usable_records(disk.under(snapshot.root, STATE_FOLDER)):
        session.catalog.note_origin(record.file_list)
    try:
        return session.catalog.file_list(snapshot.repo, snapshot.commit)
    except Fault:
        return None


def _keep_changed(session: Session, removals: list[Removal]) -> None:
    """Keeps each snapshot that would take changed bytes with it. A digest cannot tell an edit from damage."""
    unproven = {removal: _not_stamped(removal) for removal in removals}
    session.hashes.compute(each for files in unproven.values() for each in files if each.stat.size == each.entry.size)
    for removal, files in unproven.items():
        if changed := next((each for each in files if not session.hashes.matches(each)), None):
            removal.kept_because = f"{changed.entry.path} does not match its digest, and may be someone's work"


def _not_stamped(removal: Removal) -> list[Wanted]:
    """The files that may have been written to since we verified them."""
    stamps = Stamps(disk.under(removal.snapshot.root, STATE_FOLDER))
    stamps.refresh()
    return [
        Wanted(path, stat, entry)
        for path, stat, entry in removal.contents
        if stamps.digest_of(f"blobs/{entry.digest.hex}", stat) != str(entry.digest)
    ]


def _chore(removal: Removal, size: int) -> Chore:
    snapshot = removal.snapshot
    finding = partial(Location(snapshot.root, snapshot.repo, snapshot.commit).finding, snapshot_name(snapshot.commit))
    if removal.kept_because:
        return Chore(finding(Problem(KEPT_REVISION, removal.kept_because), "note"))
    paths = (*(each.path for each in removal.contents), *(blob.path for blob in removal.blobs))
    listed = finding(Problem(OLD_REVISION, human_size(size)), "note", size=size)
    return Chore(listed, removal.carry_out, snapshot.folder, paths)

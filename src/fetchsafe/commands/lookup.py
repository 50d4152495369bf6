"""Which commit a revision means and what it holds: from the endpoint, or failing that from what is on disk."""

from dataclasses import dataclass, field

from fetchsafe.commands.execute import Access
from fetchsafe.commands.session import BRIEF_PATIENCE, Session
from fetchsafe.core.errors import AccessError, NotFoundError
from fetchsafe.core.faults import PATIENCE, Fault
from fetchsafe.core.model import Manifest, RepoId, is_hash
from fetchsafe.names.paths import STATE_FOLDER
from fetchsafe.stores import disk, hf_files
from fetchsafe.stores.hf_cache.destination import read_ref, repo_folder
from fetchsafe.stores.state.records import Record, recorded_commits, usable_record, usable_records


@dataclass
class Found:
    manifest: Manifest
    access: Access
    endpoint: str | None = None
    masked: dict[str, int] = field(default_factory=dict)
    record: Record | None = None
    """The destination's own record of this commit, if it has been read."""


def look_up(session: Session, repo: RepoId, revision: str, folder: str | None, *, afresh: bool = False) -> Found:
    root = disk.long_path(folder) if folder else repo_folder(session.settings.cache_dir, repo)
    state = disk.under(root, STATE_FOLDER)
    fault = session.unavailable
    if fault is None:
        # With a copy that may be whole, a Hub that is down is not worth a long wait.
        is_brief = not afresh and bool(recorded_commits(state))
        try:
            return _from_hub(
                session, repo, revision, None if afresh else state, BRIEF_PATIENCE if is_brief else PATIENCE
            )
        except Fault as caught:
            if caught.error in (AccessError, NotFoundError) or afresh:
                raise
            fault = caught
        found = _from_disk(session, repo, revision, state if folder else None, fault)
        if is_brief and not fault.final and not (found and _was_finished(state, found.manifest.commit)):
            try:
                return _from_hub(session, repo, revision, state, PATIENCE - BRIEF_PATIENCE)
            except Fault as caught:
                if caught.error in (AccessError, NotFoundError):
                    raise
                fault = caught
    if found := _from_disk(session, repo, revision, state if folder else None, fault):
        return found
    if session.settings.offline:
        raise NotFoundError(f"working offline, and no listing of {repo} at {revision!r} is on disk", fault.hint)
    raise fault


def _from_hub(session: Session, repo: RepoId, revision: str, state: str | None, patience: float) -> Found:
    hub = session.hub
    pin = hub.pin(repo, revision, patience)
    access = Access(pin.commit, pin.restricted)
    # A commit never changes, so the listing that this endpoint gave before still holds.
    record = usable_record(state, pin.commit) if state else None
    if record and record.endpoint == hub.site.base and record.manifest.whole:
        return Found(Manifest(repo, pin.commit, record.manifest.entries), access, hub.site.base, record=record)
    try:
        listing = hub.listing(repo, pin, patience=PATIENCE)
    except Fault as fault:
        if fault.error is not NotFoundError or is_hash(revision):
            raise
        # The commit has just been rewritten, or this endpoint knows branches only.
        pin = hub.pin(repo, revision, PATIENCE)
        listing = hub.listing(repo, pin, revision, PATIENCE)
        if hub.pin(repo, revision, PATIENCE).commit != pin.commit:
            raise
        access = Access(pin.commit, pin.restricted)
    return Found(listing.manifest, access, hub.site.base, listing.masked, record)


def _from_disk(session: Session, repo: RepoId, revision: str, folder_state: str | None, fault: Fault) -> Found | None:
    def fits(record: Record) -> bool:
        manifest = record.manifest
        return repo.is_same(manifest.repo) and manifest.whole and revision in (manifest.commit, *record.revisions)

    def found(manifest: Manifest, record: Record | None) -> Found:
        endpoint = record.endpoint if record else None
        return Found(manifest, Access(manifest.commit, unavailable=fault), endpoint)

    if folder_state and (record := next(filter(fits, usable_records(folder_state)), None)):
        return found(record.manifest, record)
    root = repo_folder(session.settings.cache_dir, repo)
    state = disk.under(root, STATE_FOLDER)
    commit = revision if is_hash(revision) else (read_ref(root, revision) or b"").decode("utf-8-sig", "replace").strip()
    if is_hash(commit):
        if (record := usable_record(state, commit)) and record.manifest.whole:
            return found(record.manifest, record)
        if (entries := hf_files.usable_tree(root, commit)) is not None:
            return found(Manifest(repo, commit, entries), None)
    record = next(filter(fits, usable_records(state)), None)
    return found(record.manifest, record) if record else None


def _was_finished(state: str, commit: str) -> bool:
    record = usable_record(state, commit)
    return record is not None and not record.pending

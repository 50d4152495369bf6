"""Writing and updating a lock file, from file lists alone."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path

from fetchsafe.core.errors import UsageError
from fetchsafe.core.model import FileList, RepoId, is_file_list_pin
from fetchsafe.core.report import LockChange, Locking
from fetchsafe.download.request import choose
from fetchsafe.names.selection import Selection
from fetchsafe.session import Session
from fetchsafe.sources.protocols import subset_for
from fetchsafe.stores.lockfile import Lock, LockedRepo, read_lock, update_lock

Wish = tuple[RepoId, str | None, Selection]
"""A repo as the user named it, with the revision and the selection, if any."""


def lock_repos(
    session: Session, path: str, wishes: list[Wish], *, update: bool, dry_run: bool = False, check: bool = False
) -> Locking:
    """Lock the repos in `wishes`, or with none and `update`, every repo in the lock file.

    `check` is a dry run of an update, which fails if any pin would move.
    """
    update, dry_run = update or check, dry_run or check
    lock = read_lock(path) if os.path.lexists(path) or not wishes else Lock(path)
    if not wishes and not update:
        raise UsageError("name a repo to lock", "add a repo's id, or --update to update every repo in the lock file")
    if update and session.catalog.unavailable:
        raise session.catalog.unavailable  # what is on disk may be older than the pins
    report = Locking(path=Path(path), _success="current" if check else "planned" if dry_run else "locked")
    pins = []
    for wish in _distinct(wishes) or [(pin.file_list.repo, None, Selection()) for pin in lock.repos]:
        old = next((pin for pin in lock.repos if wish[0].is_same(pin.file_list.repo)), None)
        pins.append(new := _pin_for(session, wish, old, update=update, is_named=bool(wishes)))
        report.repos.append(_change(old.file_list if old else None, new.file_list))
    report._is_behind = check and any(change.moves for change in report.repos)
    if report._is_behind:
        report.hint = "to move the pins, run it again with --update in place of --check"
    if not dry_run:
        update_lock(path, pins)
    return report


def _pin_for(session: Session, wish: Wish, old: LockedRepo | None, *, update: bool, is_named: bool) -> LockedRepo:
    """A repo that is locked already keeps its revision and selection unless given others, and its commit too."""
    repo, revision, selection = wish
    if old:
        session.catalog.note_origin(old.file_list)
        repo = old.file_list.repo  # another letter case would be another folder in the cache
        revision = revision or old.revision
        selection = old.selection if selection == Selection() else selection
    revision = revision or repo.default_branch
    refusal = session.catalog.unavailable_for(repo)
    if refusal and not is_named:
        raise refusal
    if old is None or update or revision != old.revision:
        return _listed(session, repo, revision, selection, commit=None)
    if selection != old.selection:
        return _listed(session, repo, revision, selection, old.file_list.commit)
    # Naming a repo renews an origin that is unknown, or that would keep it from this endpoint or from mirrors.
    is_stale = (old.file_list.private and repo.is_on_hub) or refusal
    return _with_new_origin(session, old) if is_stale and not session.settings.offline else old


def _listed(session: Session, repo: RepoId, revision: str, selection: Selection, commit: str | None) -> LockedRepo:
    """Pin the selected files at `commit`, or without one, wherever the revision is now."""
    wanted = commit if commit and not is_file_list_pin(commit) else revision  # such a pin cannot be asked for again
    subset, afresh = subset_for(selection), not session.settings.offline
    found = session.loop.call(partial(session.catalog.look_up, repo, wanted, None, subset, afresh=afresh))
    if commit and found.file_list.commit != commit:
        raise UsageError(
            f"{repo} has changed, and the file list that was locked is no longer available", "add --update"
        )
    entries = {name: found.file_list.entries[name] for name in choose(session, found.listed, selection)}
    return LockedRepo(replace(found.file_list, repo=repo, entries=entries, whole=False), revision, selection)


def _with_new_origin(session: Session, pin: LockedRepo) -> LockedRepo:
    file_list = pin.file_list
    endpoint, private = session.catalog.ask_origin(file_list.repo, pin.revision)
    return replace(pin, file_list=replace(file_list, endpoint=endpoint, private=private))


def _distinct(wishes: list[Wish]) -> list[Wish]:
    """A lock holds one pin for each repo, so a second wish would silently replace the first."""
    by_repo: dict[str, Wish] = {}
    for wish in wishes:
        if by_repo.setdefault(str(wish[0]).lower(), wish)[1:] != wish[1:]:
            hint = "name it once, and choose its files with --include"
            raise UsageError(f"{wish[0]} is named twice, with different revisions or files", hint)
    return list(by_repo.values())


def _change(old: FileList | None, new: FileList) -> LockChange:
    before, after = old.entries if old else {}, new.entries
    return LockChange(
        new.repo.full_id,
        new.repo.type,
        new.commit,
        old.commit if old else None,
        len(after),
        sum(entry.size for entry in after.values()),
        added=tuple(sorted(after.keys() - before.keys())),
        removed=tuple(sorted(before.keys() - after.keys())),
        changed=tuple(sorted(path for path in after.keys() & before.keys() if after[path][:3] != before[path][:3])),
    )

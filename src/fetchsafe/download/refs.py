"""Moves a cached repo's ref, such as `refs/main`, only to a snapshot that loads as the old one did."""

import os
from collections.abc import Collection
from functools import partial

from fetchsafe.catalog import Found
from fetchsafe.core.model import Entry
from fetchsafe.core.units import counted
from fetchsafe.download.local_copies import LocalCopies
from fetchsafe.download.plan import Plan, make_plan
from fetchsafe.download.transfer import download
from fetchsafe.formats.base import Problem
from fetchsafe.names.successors import awaited_successors, is_replaceable
from fetchsafe.runtime.loop import in_thread
from fetchsafe.session import Session
from fetchsafe.stores import disk
from fetchsafe.stores.destination import Destination
from fetchsafe.stores.hf_cache.destination import CacheDestination
from fetchsafe.stores.hf_cache.layout import blob_linked_by, write_ref
from fetchsafe.stores.saved_file_lists import files_at_ref, saved_file_list


async def prepare_to_move(
    session: Session, cache: CacheDestination, found: Found, revision: str, copies: LocalCopies, *, is_whole_model: bool
) -> Problem | None:
    """Link the files that have not changed since the ref's commit. Returns why the ref must stay, if it must.

    `is_whole_model` says that the download took a whole model, and not just some files of it.
    """
    old_files = await in_thread(partial(files_at_ref, cache.root, revision, cache.commit))
    if not old_files:
        return None
    plan = await in_thread(partial(_plan_unchanged_files, session, cache, found, old_files, copies))
    await download(session, cache, plan, found.access, check_space=False)
    lacking = await in_thread(partial(_lacking_to_load, cache, found, revision, old_files, is_whole_model))
    if not lacking:
        return None
    what = f"{counted(len(lacking), 'file')}{', such as' if len(lacking) > 1 else ':'} {min(lacking)}"
    detail = f"{revision} stays at its earlier commit for loading offline, since this snapshot lacks {what}"
    return Problem("ref-kept", detail)


def move(destination: Destination, revision: str) -> None:
    """The very last step of a download in which every file was verified. Only a cache has refs."""
    if isinstance(destination, CacheDestination):
        write_ref(destination.root, revision, destination.commit, destination.state)


def _plan_unchanged_files(
    session: Session, cache: CacheDestination, found: Found, old_files: dict[str, str], copies: LocalCopies
) -> Plan:
    """The files are verified like any other, and nothing is fetched for them."""
    entries = found.file_list.entries
    absent = [
        entries[name] for name in old_files if name in entries and not os.path.isfile(cache.visible(entries[name]))
    ]
    unchanged = [entry for entry in absent if _may_hold(old_files[entry.path], entry)]
    plan = make_plan(session, cache, found.file_list, unchanged, copies)
    plan.tasks = [task for task in plan.tasks if not task.entry.size or any(seed.is_proven for seed in task.seeds)]
    return plan


def _may_hold(path: str, entry: Entry) -> bool:
    if os.path.islink(path):
        return blob_linked_by(path) == entry.digest.hex
    return (stat := disk.stat_of(path)) is not None and stat.size == entry.size


def _lacking_to_load(
    cache: CacheDestination, found: Found, revision: str, old_files: Collection[str], is_whole_model: bool
) -> set[str]:
    """The files without which the new snapshot may not load as the old one did."""
    listed = found.file_list.entries.keys() | found.listed.masked.keys()
    here = {name for name, item in disk.walk(cache.folder) if os.path.isfile(item.path)}
    wanted, dropped = listed.intersection(old_files), set(old_files) - listed
    if found.file_list.whole and dropped:
        before = _listed_at_ref(cache, revision) or old_files
        wanted |= awaited_successors(dropped, found.file_list.sizes(), before, here, is_whole_model=is_whole_model)
    elif not is_whole_model:  # a part of a file list cannot show what has replaced a file
        wanted |= set(filter(is_replaceable, dropped))
    return wanted - here


def _listed_at_ref(cache: CacheDestination, revision: str) -> Collection[str] | None:
    """All the names of the ref's commit, if its file list was saved."""
    record = saved_file_list(cache.cache_dir, None, cache.repo, revision, lambda record: record.file_list.whole)
    return record.file_list.entries if record else None

"""Keeps a cached model loadable by name when a download brings only a part of a newer commit."""

import os
from functools import partial

from fetchsafe.catalog import Found
from fetchsafe.core.model import Entry
from fetchsafe.core.units import counted
from fetchsafe.download.execute import carry_out
from fetchsafe.download.local_copies import LocalCopies
from fetchsafe.download.plan import Plan, Planner
from fetchsafe.formats.base import Problem
from fetchsafe.names.roles import role_of
from fetchsafe.runtime.loop import in_thread
from fetchsafe.session import Session
from fetchsafe.stores import disk
from fetchsafe.stores.hf_cache.destination import CacheDestination
from fetchsafe.stores.hf_cache.layout import blob_linked_by
from fetchsafe.stores.saved_listings import files_at_ref


async def carry_over(session: Session, destination: CacheDestination, found: Found, revision: str) -> Problem | None:
    """Link what has not changed since the ref's commit. Returns why the ref must stay where it is, if it must."""
    old_files = await in_thread(partial(files_at_ref, destination.root, revision, destination.commit))
    if not old_files:
        return None
    plan = await in_thread(partial(_plan_unchanged, session, destination, found, old_files))
    await carry_out(session, destination, found.manifest, plan, found.access, True)
    return await in_thread(partial(_obstacle, destination, found, revision, old_files))


def _plan_unchanged(session: Session, destination: CacheDestination, found: Found, old_files: dict[str, str]) -> Plan:
    """The files are verified like any other, and nothing is fetched for them."""
    entries = found.manifest.entries
    absent = [entries[name] for name in old_files if name in entries and not _is_here(destination, name)]
    unchanged = [entry for entry in absent if _may_be(entry, old_files[entry.path])]
    plan = Planner(session, destination, [], LocalCopies(session.settings)).plan(
        unchanged, trust_stamps=True, force=False
    )
    plan.tasks = [task for task in plan.tasks if not task.entry.size or any(seed.is_proven for seed in task.seeds)]
    return plan


def _may_be(entry: Entry, old_path: str) -> bool:
    if os.path.islink(old_path):
        return blob_linked_by(old_path) == entry.digest.hex
    return (stat := disk.stat_of(old_path)) is not None and stat.size == entry.size


def _obstacle(destination: CacheDestination, found: Found, revision: str, old_files: dict[str, str]) -> Problem | None:
    manifest = found.manifest
    listed = manifest.entries.keys() | found.listing.masked.keys()
    lacking = {name for name in old_files.keys() & listed if not _is_here(destination, name)}
    if any(map(_is_weights, old_files)) and not any(_is_weights(name) for name, _ in disk.walk(destination.folder)):
        # The weights may have been renamed, and a partial file list cannot show that the repo has none.
        lacking |= set(filter(_is_weights, listed if manifest.whole else old_files))
    if not lacking:
        return None
    what = f"{counted(len(lacking), 'file')}{', such as' if len(lacking) > 1 else ':'} {min(lacking)}"
    detail = f"{revision} stays at its earlier commit for loading offline, since this snapshot lacks {what}"
    return Problem("ref-kept", detail)


def _is_weights(name: str) -> bool:
    return role_of(name) == "weights"


def _is_here(destination: CacheDestination, name: str) -> bool:
    return os.path.isfile(disk.under(destination.folder, name))

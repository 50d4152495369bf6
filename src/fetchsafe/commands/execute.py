"""Carrying out a plan. `get`, `hfd` and `repair` all end here."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from fetchsafe.catalog import Access
from fetchsafe.check.findings import Location
from fetchsafe.check.hashes import Wanted
from fetchsafe.commands.plan import Plan
from fetchsafe.commands.session import Session
from fetchsafe.core.errors import DiskError
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import Entry, Manifest
from fetchsafe.core.report import FileResult, FileState, Finding
from fetchsafe.core.units import human_size
from fetchsafe.formats.base import Problem
from fetchsafe.names.paths import refuse_unwritable
from fetchsafe.stores import disk, gate
from fetchsafe.stores.destination import Destination
from fetchsafe.stores.folder.destination import ARIA2_SUFFIX
from fetchsafe.stores.state.runs import running
from fetchsafe.transfer.task import Task


@dataclass
class Outcome:
    """What became of a plan."""

    files: list[FileResult] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    bytes_fetched: int = 0
    bytes_kept: int = 0
    bytes_to_fetch: int = 0


def require_space(plan: Plan, destination: Destination) -> None:
    free = destination.free_space() if plan.space > 0 else 0
    if plan.space > free:
        place = disk.plain_path(destination.root)
        detail = f"not enough disk space at {place}: {human_size(plan.space)} needed, {human_size(free)} free"
        raise DiskError(detail, "free some, or choose fewer files; --no-space-check goes ahead anyway")


def mend(
    session: Session,
    destination: Destination,
    manifest: Manifest,
    plan: Plan,
    *,
    obstacle: Fault | None,
    branch: str | None,
    is_locked: bool,
    check_space: bool,
    begin: Callable[[], None],
) -> Outcome:
    """Carry out a repair's plan.

    `obstacle` is why the endpoint gave no listing, and `branch` the revision that the copy was fetched by. `begin` is
    called once the destination is prepared, before any file is touched.
    """
    catalog, unavailable = session.catalog, obstacle or session.catalog.unavailable
    if not catalog.can_fetch(obstacle):
        plan.tasks = [task for task in plan.tasks if not task.to_fetch]
        plan.space = sum(task.entry.size for task in plan.tasks)
    if not (plan.tasks or plan.present):
        return Outcome()
    names = (entry.path for task in plan.tasks for need in task.needs for entry in need.entries)
    refuse_unwritable(names, folds_case=destination.folds_case(), windows=disk.WINDOWS)
    if check_space:
        require_space(plan, destination)
    uses_mirrors = bool(session.settings.mirrors) and any(task.to_fetch for task in plan.tasks)
    is_listed_by_hub = not (unavailable or is_locked)
    restricted = uses_mirrors and is_listed_by_hub and catalog.hub.pin(manifest.repo, manifest.commit).restricted
    destination.prepare()
    with running(destination.partials):
        begin()
        outcome = carry_out(session, destination, manifest, plan, Access(manifest.commit, restricted, unavailable))
    destination.finish([])
    return outcome


def carry_out(session: Session, destination: Destination, manifest: Manifest, plan: Plan, access: Access) -> Outcome:
    for present in plan.present:
        if present.state == "hashed":
            sums = session.hashes.of(Wanted(present.path, present.stat, present.entry)).block_sums
            destination.stamp(present.entry, present.path, present.stat)
            destination.stamps.add_block_sums(present.entry.digest, sums)
        destination.link(present.entry, in_place=present.in_place)
        _remove_control_file(destination, manifest, present.entry)

    liars = _transfer(session, destination, plan.tasks, access) if plan.tasks else {}
    for task in plan.tasks:
        for need in task.needs:
            if need.met:
                for entry in need.entries:
                    _remove_control_file(destination, manifest, entry)
        if not task.failure:
            destination.remove_leftovers(task.entry)
    outcome = describe(destination, manifest, plan, done=True)
    location = Location(destination.folder, manifest.repo, manifest.commit)
    for source, name in liars.items():
        outcome.findings.append(location.finding(name, Problem("bad-source", f"{source} sent wrong bytes"), "note"))
    return outcome


def describe(destination: Destination, manifest: Manifest, plan: Plan, *, done: bool) -> Outcome:
    location = Location(destination.folder, manifest.repo, manifest.commit)
    outcome = Outcome([_result(present.entry, present.state) for present in plan.present])
    outcome.bytes_kept = sum(present.entry.size for present in plan.present)
    for task in plan.tasks:
        fetched, to_fetch = task.fetched, task.to_fetch if task.failure or not done else 0
        to_fetch = max(to_fetch - fetched, 0)
        outcome.bytes_fetched += fetched
        outcome.bytes_to_fetch += to_fetch
        outcome.bytes_kept += max(task.entry.size - max(fetched, task.to_fetch), 0)
        if task.failure:
            outcome.faults.append(task.failure)
        for need in task.needs:
            for entry in need.entries:
                problem = plan.problems.get(entry.path)
                state: FileState = "fetched" if task.fetched or not entry.size else "copied"
                if need.shared:
                    state = "shared"
                elif not need.met:
                    state = "failed" if done else "to-fetch"
                outcome.files.append(_result(entry, "repaired" if problem and need.met else state, fetched, to_fetch))
                fetched = to_fetch = 0  # identical files are fetched once
                if problem or need.moved_to:
                    finding = location.finding(entry.path, problem or Problem("set-aside", "it was in the way"), "note")
                    size = need.seen.size if need.seen else None
                    outcome.findings.append(
                        replace(finding, size=size, expected_size=entry.size, moved_to=need.moved_to)
                    )
                if task.failure and not need.met:
                    failure = Problem(task.failure.kind, task.failure.detail)
                    outcome.findings.append(
                        location.finding(entry.path, failure, "unchecked", expected_size=entry.size)
                    )
    outcome.files.sort(key=lambda result: result.path)
    return outcome


def _result(entry: Entry, state: FileState, fetched: int = 0, to_fetch: int = 0) -> FileResult:
    return FileResult(entry.path, entry.size, str(entry.digest), state, fetched, to_fetch)


def _transfer(session: Session, destination: Destination, tasks: list[Task], access: Access) -> dict[str, str]:
    """Returns the sources that sent wrong bytes."""
    from fetchsafe.sources.files import FileSource
    from fetchsafe.sources.site import Site
    from fetchsafe.transfer.engine import Engine

    settings, catalog = session.settings, session.catalog
    sites = [
        catalog.hub.site,
        *(Site(catalog.client, mirror) for mirror in catalog.mirrors_for(destination.repo, access)),
    ]
    sources = [FileSource(site, destination.repo, access.ref) for site in sites]
    unavailable = None if len(sources) > 1 and catalog.can_fetch(access.unavailable) else access.unavailable
    engine = Engine(tasks, destination, sources, settings, session.monitor, unavailable)
    try:
        engine.run()
    except OSError as error:
        if session.monitor.callback_failed:
            raise
        raise disk.disk_error(error, destination.root) from error
    finally:
        needs = (need for task in tasks for need in task.needs)
        session.set_aside += [(need.entries[0].path, need.moved_to) for need in needs if need.moved_to]
    return {sites[index].base: name for index, name in engine.liars.items()}


def _remove_control_file(destination: Destination, manifest: Manifest, entry: Entry) -> None:
    control = destination.visible(entry) + ARIA2_SUFFIX
    if entry.path + ARIA2_SUFFIX not in manifest.entries and os.path.isfile(control):
        with contextlib.suppress(OSError, DiskError):
            destination.require_inside(os.path.dirname(control))
            gate.give_up(control, gate.is_bookkeeping)

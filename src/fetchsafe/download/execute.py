"""Carrying out a plan. `get`, `hfd` and `repair` all end here."""

import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from fetchsafe.catalog import Access, branches_to_try
from fetchsafe.check.findings import Location
from fetchsafe.check.hashes import Wanted
from fetchsafe.core.errors import DiskError
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import Entry, FileList, is_file_list_pin
from fetchsafe.core.report import FileResult, FileState, Finding
from fetchsafe.core.units import human_size
from fetchsafe.download import deciding
from fetchsafe.download.plan import Plan
from fetchsafe.download.task import Task
from fetchsafe.formats.base import Problem
from fetchsafe.names.paths import refuse_unwritable
from fetchsafe.runtime.loop import in_thread
from fetchsafe.session import Session
from fetchsafe.stores import disk, gate
from fetchsafe.stores.destination import Destination
from fetchsafe.stores.disk_limits import require_usable
from fetchsafe.stores.folder.destination import ARIA2_SUFFIX
from fetchsafe.stores.state.claims import running


@dataclass
class Transferred:
    """What became of a plan."""

    files: list[FileResult] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    bytes_fetched: int = 0
    bytes_kept: int = 0
    bytes_to_fetch: int = 0
    left: dict[str, str] = field(default_factory=dict)
    """The tested files that are no damaged copies and stay as they are, each with the reason."""
    held_back: set[str] = field(default_factory=set)
    """The other weights of their models, which were neither replaced nor added."""


def require_space(plan: Plan, destination: Destination) -> None:
    if (space := plan.space) and space > (free := destination.free_space()):
        place = disk.plain_path(destination.root)
        detail = f"not enough disk space at {place}: {human_size(space)} needed, {human_size(free)} free"
        raise DiskError(detail, "free some, or choose fewer files; --no-space-check goes ahead anyway")


def mend(
    session: Session,
    destination: Destination,
    file_list: FileList,
    plan: Plan,
    *,
    obstacle: Fault | None,
    branch: str | None,
    source: str | None = None,
    is_locked: bool,
    check_space: bool,
    begin: Callable[[], None],
) -> Transferred:
    """Carry out a repair's plan.

    `obstacle` is why the endpoint gave no file list, and `branch` the revision that the copy was fetched by. `begin` is
    called once the destination is prepared, before any file is touched. A `source` takes the place of the endpoint
    and the mirrors.
    """
    session.async_catalog.note_origin(file_list)
    if obstacle and obstacle.kind == "no-revision":
        heads = [session.catalog.head(file_list.repo, name) for name in branches_to_try(file_list.repo, branch)]
        # The endpoint serves only branches, or the branch may still have the files.
        obstacle = None if file_list.commit in heads or is_file_list_pin(file_list.commit) else obstacle
    catalog, unavailable = (
        session.async_catalog,
        obstacle or (None if source else session.catalog.unavailable_for(file_list.repo)),
    )
    if not catalog.can_fetch(obstacle):
        deciding.hold_back(plan, unavailable=[task for task in plan.tasks if task.to_fetch])
        plan.tasks = [task for task in plan.tasks if not task.to_fetch]
    if not (plan.tasks or plan.present):
        return Transferred()
    names = (entry.path for task in plan.tasks for need in task.needs for entry in need.entries)
    refuse_unwritable(names, folds_case=destination.folds_case(), windows=disk.WINDOWS)
    if check_space:
        require_space(plan, destination)
    asks = any(task.to_fetch for task in plan.tasks) and not (unavailable or is_locked or source)
    restricted = asks and session.loop.call(catalog.bars_mirrors, file_list.repo, file_list.commit, branch)
    access = Access(file_list.commit, restricted, unavailable, branch, source)
    destination.prepare()
    if plan.tasks:
        require_usable(destination.state, ())
    with running(destination.partials):
        begin()
        outcome = session.loop.call(carry_out, session, destination, file_list, plan, access, check_space)
    destination.finish([])
    return outcome


async def carry_out(
    session: Session, destination: Destination, file_list: FileList, plan: Plan, access: Access, check_space: bool
) -> Transferred:
    if plan.present:
        await in_thread(partial(_link_present, session, destination, file_list, plan))
    wrong_senders: dict[str, str] = {}

    async def transfer(tasks: list[Task]) -> None:
        finished = [present.entry.size for present in plan.present]
        wrong_senders.update(await _transfer(session, destination, tasks, finished, access, check_space))

    if plan.tasks:
        await deciding.decide_and_replace(plan, destination, transfer, check_space=check_space)
    outcome = await in_thread(partial(_tidy_up, destination, file_list, plan))
    location = Location(destination.folder, file_list.repo, file_list.commit)
    for source, name in wrong_senders.items():
        outcome.findings.append(location.finding(name, Problem("bad-source", f"{source} sent wrong bytes"), "note"))
    return outcome


def _link_present(session: Session, destination: Destination, file_list: FileList, plan: Plan) -> None:
    for present in plan.present:
        session.monitor.check()
        if present.state == "hashed":
            sums = session.hashes.of(Wanted(present.path, present.stat, present.entry)).block_sums
            destination.stamp(present.entry, present.path, present.stat)
            destination.stamps.add_block_sums(present.entry.digest, sums)
        destination.link(present.entry, in_place=present.in_place)
        _remove_control_file(destination, file_list, present.entry)


def _tidy_up(destination: Destination, file_list: FileList, plan: Plan) -> Transferred:
    for task in plan.tasks:
        for need in task.needs:
            if need.met:
                for entry in need.entries:
                    _remove_control_file(destination, file_list, entry)
            if need.met and need.old:
                deciding.forget_comparison(destination, need)
        if not task.failure and any(need.met for need in task.needs):
            destination.remove_leftovers(task.entry)
    return describe(destination, file_list, plan, done=True)


def describe(destination: Destination, file_list: FileList, plan: Plan, *, done: bool) -> Transferred:
    location = Location(destination.folder, file_list.repo, file_list.commit)
    outcome = Transferred([_result(present.entry, present.state) for present in plan.present])
    outcome.bytes_kept = sum(present.entry.size for present in plan.present)
    for task in plan.tasks:
        fetched, to_fetch = task.fetched, task.to_fetch if task.failure or not done else 0
        to_fetch, reused = max(to_fetch - fetched, 0), task.reused
        outcome.bytes_fetched += fetched
        outcome.bytes_to_fetch += to_fetch
        if not all(need.left or need.is_held_back for need in task.needs):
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
                state = "repaired" if problem and need.met else state
                outcome.files.append(_result(entry, state, fetched, to_fetch, reused))
                fetched = to_fetch = reused = 0  # identical files are fetched once
                if need.left:
                    outcome.left[entry.path] = need.left
                elif need.is_held_back:
                    outcome.held_back.add(entry.path)
                elif problem or need.moved_to:
                    finding = location.finding(
                        entry.path, problem or Problem("set-aside", "set aside, since it was in the way"), "note"
                    )
                    size = need.seen.size if need.seen else None
                    outcome.findings.append(
                        replace(finding, size=size, expected_size=entry.size, moved_to=need.moved_to)
                    )
                if task.failure and not (need.met or need.left or need.is_held_back):
                    failure = Problem(task.failure.kind, task.failure.detail)
                    outcome.findings.append(
                        location.finding(entry.path, failure, "unchecked", expected_size=entry.size)
                    )
    outcome.files.sort(key=lambda result: result.path)
    return outcome


def _result(entry: Entry, state: FileState, fetched: int = 0, to_fetch: int = 0, reused: int = 0) -> FileResult:
    return FileResult(entry.path, entry.size, str(entry.digest), state, fetched, to_fetch, reused)


async def _transfer(
    session: Session,
    destination: Destination,
    tasks: list[Task],
    finished: Sequence[int],
    access: Access,
    check_space: bool,
) -> dict[str, str]:
    """Returns the sources that sent wrong bytes."""
    from fetchsafe.download.engine import Engine

    catalog, repo = session.async_catalog, destination.repo

    async def run(some: list[Task], ref: str) -> dict[str, str]:
        sizes = [*finished, *(task.entry.size for task in set(tasks) - set(some))]
        engine = Engine(some, destination, session.settings, session.monitor, check_space=check_space, finished=sizes)
        sources, fault = await catalog.sources(repo, replace(access, ref=ref)), access.unavailable
        is_worth_asking = catalog.can_fetch(fault) and (len(sources) > 1 or (fault and fault.kind == "rate-limited"))
        for source in sources:
            engine.add_source(source, None if is_worth_asking else fault)
        return await engine.run()

    try:
        wrong_senders = await run(tasks, access.ref)
        refused = [task for task in tasks if task.failure and task.failure.kind == "no-revision"]
        for branch in branches_to_try(repo, access.branch) if refused else ():
            if await catalog.head(repo, branch) == destination.commit:  # the endpoint serves only branches
                wrong_senders |= await run(refused, branch)
        return wrong_senders
    except OSError as error:
        raise disk.disk_error(error, destination.root) from error
    finally:
        needs = (need for task in tasks for need in task.needs)
        session.set_aside += [(need.entries[0].path, need.moved_to) for need in needs if need.moved_to]


def _remove_control_file(destination: Destination, file_list: FileList, entry: Entry) -> None:
    control = destination.visible(entry) + ARIA2_SUFFIX
    if entry.path + ARIA2_SUFFIX not in file_list.entries and os.path.isfile(control):
        with contextlib.suppress(OSError, DiskError):
            destination.require_inside(os.path.dirname(control))
            gate.give_up(control, gate.is_bookkeeping)

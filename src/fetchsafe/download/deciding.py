"""Deciding which old files may be replaced, and how, before any is.

Each tested file is first compared with the right bytes, which publishes nothing and stores only what differs. The
files that pass are then made from their old bytes and those stretches: as copies, or in place where no copy fits.
"""

import contextlib
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import replace

from fetchsafe.core.errors import DiskError
from fetchsafe.core.faults import Fault
from fetchsafe.core.units import MIB, human_size
from fetchsafe.download.overlay import journal_path
from fetchsafe.download.plan import Plan
from fetchsafe.download.task import REWRITTEN, Need, Seed, Task, can_mend_in_place
from fetchsafe.runtime.loop import in_thread
from fetchsafe.stores import gate
from fetchsafe.stores.destination import Destination

# For journals and notes.
_MARGIN = MIB
# Both its right sector and its old one are stored, and rewriting leaves up to half of a sector's bytes as they were.
_ROOM_FOR_A_REWRITTEN_BYTE = 4

Transfer = Callable[[list[Task]], Awaitable[None]]


async def decide_and_replace(plan: Plan, destination: Destination, transfer: Transfer, *, check_space: bool) -> None:
    """Carry out the plan's tasks. What became of each is left on it and on its needs."""
    while comparisons := _next_comparisons(plan):
        await _run(comparisons, transfer)
    hold_back(plan)
    work = {part: task for task in plan.tasks if (part := _what_remains(task))}
    if check_space and any(need.old for part in work for need in part.needs):
        free = await in_thread(destination.free_space)
        _choose_in_place(list(work), free)
        for part, task in list(work.items()):
            if part.goal == "replace" and part.space > free and any(need.old and need.passed for need in part.needs):
                task.failure = _no_room(work.pop(part), "it is small, a link, read-only, in use or has other names")
    await _run(work, transfer)
    for part, task in work.items():
        need = part.needs[0]
        if part.goal == "mend-in-place" and need.left and (need.left == REWRITTEN or not need.is_tested):
            need.left, task.failure = None, _no_room(task, "too much of it differs, or it has changed")


def _no_room(task: Task, why_not_in_place: str) -> Fault:
    size = human_size(task.entry.size)
    detail = f"not enough disk space for a copy of {size}, and it cannot be mended in place: {why_not_in_place}"
    return Fault("disk", detail, hint="free some space and run the same command again", error=DiskError)


async def _run(parts: dict[Task, Task], transfer: Transfer) -> None:
    """Run tasks, each of which does a part of the plan's task that it maps to."""
    if parts:
        await transfer(list(parts))
    for part, task in parts.items():
        if part is not task:
            task.fetched, task.reused = task.fetched + part.fetched, part.reused
            task.failure = task.failure or part.failure
            task.to_fetch = min(task.to_fetch, part.to_fetch) if part.reused else task.to_fetch


def _next_comparisons(plan: Plan) -> dict[Task, Task]:
    """Files that lack much come last, since nothing need be fetched for a model of which another file is left."""
    stopped = _names_with(plan, lambda task, need: bool(need.left or (need.awaits_test and task.failure)))
    waiting = {
        task: need
        for task in plan.tasks
        for need in reversed(task.needs)
        if need.awaits_test and not task.failure and not (_lacks_much(need) and _names(need) & stopped)
    }
    cheap = {task: need for task, need in waiting.items() if not _lacks_much(need)}
    return {
        Task([need], [*_proven_parts(task, users_own=False), *task.seeds], to_fetch=_cost(task), goal="compare"): task
        for task, need in (cheap or waiting).items()
    }


def _lacks_much(need: Need) -> bool:
    return need.old is not None and need.old.lacking > MIB


def _cost(task: Task) -> int:
    return 0 if any(need.old and need.old.agrees is not None for need in task.needs) else task.to_fetch


def _proven_parts(task: Task, *, users_own: bool) -> Iterator[Seed]:
    for need in task.needs:
        if need.old and need.old.agrees is not None:
            yield Seed(need.home, need.old.agrees, users_own=users_own)


def hold_back(plan: Plan, unavailable: Sequence[Task] | None = None) -> None:
    """Hold back the weights of each model of which a file is left, or could not be tested.

    Before the comparisons, `unavailable` names the tasks that cannot be done, and only those count as untested.
    """
    untested = set(plan.tasks if unavailable is None else unavailable)
    stopped = _names_with(plan, lambda task, need: bool(need.left or (need.awaits_test and task in untested)))
    for task in plan.tasks if stopped else ():
        for need in task.needs:
            is_cause = need.left or (need.awaits_test and task.failure)
            need.is_held_back |= bool(_names(need) & stopped) and not (is_cause or need.met)


def _names_with(plan: Plan, is_so: Callable[[Task, Need], bool]) -> set[str]:
    """The weights of every model of which some need is so."""
    names = {name for task in plan.tasks for need in task.needs if is_so(task, need) for name in _names(need)}
    return {name for group in plan.together if group & names for name in group}


def _names(need: Need) -> set[str]:
    return {entry.path for entry in need.entries}


def _what_remains(task: Task) -> Task | None:
    """The task for the needs that may go ahead."""
    needs = [need for need in task.needs if not (need.left or need.is_held_back or need.awaits_test or need.met)]
    proven = list(_proven_parts(task, users_own=True))
    if not needs or task.failure:
        return None
    if needs == task.needs and not proven:
        return task
    frees = min(task.frees, sum(need.seen.size for need in needs if need.seen))
    space = min(task.space, task.entry.size * len(needs))
    part = replace(task, needs=needs, fetched=0, space=space, frees=frees)
    if proven:
        part.seeds, part.predecessor, part.to_fetch = proven[:1], None, 0
        part.space = task.entry.size * len(needs) - (task.entry.size - proven[0].spans.total)
    else:  # a file that is left may be another model, and no use as a seed
        staying = {need.home for need in task.needs if need.left}
        part.seeds = [seed for seed in task.seeds if seed.path not in staying]
    return part


def _choose_in_place(tasks: list[Task], free: int) -> None:
    """A copy is better, since the name then never holds a mixture. So only files for which none fits are written to."""
    growth = sum(max(task.space - task.frees, 0) for task in tasks)
    for task in filter(can_mend_in_place, tasks):
        if growth + min(task.space, task.frees) + _MARGIN > free:
            task.goal, task.predecessor = "mend-in-place", None
            task.space, task.frees = max(task.space - task.frees, 0), 0
            old = task.needs[0].old
            assert old
            old.limit = min(old.limit, free // _ROOM_FOR_A_REWRITTEN_BYTE)


def forget_comparison(destination: Destination, need: Need) -> None:
    """Once the file is mended."""
    with contextlib.suppress(OSError):
        gate.give_up(journal_path(destination.partials, need.entries[0].digest.hex, need.home), gate.is_bookkeeping)

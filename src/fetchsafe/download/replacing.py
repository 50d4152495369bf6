"""Decides which old files may be replaced, and how, before any of them is.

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
from fetchsafe.download.task import REWRITTEN, SPARE_SPACE, Need, Seed, Task, can_mend_in_place
from fetchsafe.runtime.loop import in_thread
from fetchsafe.stores import disk, gate
from fetchsafe.stores.destination import Destination

# Mending in place stores both the right sector and the old one, and up to half of a rewritten sector's bytes may agree.
_ROOM_FOR_A_REWRITTEN_BYTE = 4

RunEngine = Callable[[list[Task]], Awaitable[None]]


async def compare_and_replace(
    plan: Plan, destination: Destination, run_engine: RunEngine, *, check_space: bool
) -> None:
    """Compare files that may be someone's work with the right bytes (a repair only), then run the allowed tasks."""
    while comparisons := _next_comparisons(plan):
        await _run(comparisons, run_engine)
    _hold_back(plan, untested=plan.tasks)
    work = {part: task for task in plan.tasks if (part := _what_remains(task))}
    if check_space and any(need.old for part in work for need in part.needs):
        free = await in_thread(destination.free_space)
        _choose_in_place(list(work), free)
        for part, task in list(work.items()):
            if part.goal == "replace" and part.space > free and any(need.old and need.passed for need in part.needs):
                task.failure = _no_room(work.pop(part), "it is small, a link, read-only, in use or has other names")
    await _run(work, run_engine)
    for part, task in work.items():
        need = part.needs[0]
        if part.goal == "mend-in-place" and need.left and (need.left == REWRITTEN or not need.is_tested):
            need.left, task.failure = None, _no_room(task, "too much of it differs, or it has changed")


def drop_tasks_that_fetch(plan: Plan) -> None:
    """For a plan without a source. Weights are held back if another file of their model can then not be tested."""
    _hold_back(plan, untested=[task for task in plan.tasks if task.to_fetch])
    plan.tasks = [task for task in plan.tasks if not task.to_fetch]


def _no_room(task: Task, why_not_in_place: str) -> Fault:
    size = human_size(task.entry.size)
    detail = f"not enough disk space for a copy of {size}, and it cannot be mended in place: {why_not_in_place}"
    return Fault("disk", detail, hint=disk.free_some_space(task.needs[0].home), error=DiskError)


async def _run(parts: dict[Task, Task], run_engine: RunEngine) -> None:
    """Run the keys of `parts`, and add each one's progress to the plan's task that it is a part of."""
    if parts:
        await run_engine(list(parts))
    for part, task in parts.items():
        if part is not task:
            task.fetched, task.reused = task.fetched + part.fetched, part.reused
            task.failure = task.failure or part.failure
            task.to_fetch = min(task.to_fetch, part.to_fetch) if part.reused else task.to_fetch


def _next_comparisons(plan: Plan) -> dict[Task, Task]:
    """The next round of comparisons. Files that lack much come last: if another is left, they need not be fetched."""
    stopped = _weights_of_models_with(plan, lambda task, need: bool(need.left or (need.awaits_test and task.failure)))
    waiting = {
        task: need
        for task in plan.tasks
        for need in reversed(task.needs)
        if need.awaits_test and not task.failure and not (_lacks_much(need) and _names(need) & stopped)
    }
    cheap = {task: need for task, need in waiting.items() if not _lacks_much(need)}
    return {
        Task(
            [need],
            [*_verified_parts(task, users_own=False), *task.seeds],
            to_fetch=_cost_of_comparing(task),
            goal="compare",
        ): task
        for task, need in (cheap or waiting).items()
    }


def _lacks_much(need: Need) -> bool:
    return need.old is not None and need.old.lacking > MIB


def _cost_of_comparing(task: Task) -> int:
    return 0 if any(need.old and need.old.agrees is not None for need in task.needs) else task.to_fetch


def _verified_parts(task: Task, *, users_own: bool) -> Iterator[Seed]:
    for need in task.needs:
        if need.old and need.old.agrees is not None:
            yield Seed(need.home, need.old.agrees, users_own=users_own)


def _hold_back(plan: Plan, untested: Sequence[Task]) -> None:
    """Hold back the weights of each model of which a file is left, or still awaits its test in an `untested` task."""
    given_up = set(untested)
    stopped = _weights_of_models_with(
        plan, lambda task, need: bool(need.left or (need.awaits_test and task in given_up))
    )
    for task in plan.tasks if stopped else ():
        for need in task.needs:
            is_cause = need.left or (need.awaits_test and task.failure)
            need.is_held_back |= bool(_names(need) & stopped) and not (is_cause or need.met)


def _weights_of_models_with(plan: Plan, condition: Callable[[Task, Need], bool]) -> set[str]:
    """The names of all weights of each model in which some need meets the condition."""
    names = {name for task in plan.tasks for need in task.needs if condition(task, need) for name in _names(need)}
    return {name for group in plan.together if group & names for name in group}


def _names(need: Need) -> set[str]:
    return {entry.path for entry in need.entries}


def _what_remains(task: Task) -> Task | None:
    """The part of a task that may go ahead after the comparisons, if any."""
    needs = [need for need in task.needs if not (need.left or need.is_held_back or need.awaits_test or need.met)]
    proven = list(_verified_parts(task, users_own=True))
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
    """Mend in place only where no copy fits. With a copy, the name never holds a mixture of old and new bytes."""
    growth = sum(max(task.space - task.frees, 0) for task in tasks)
    for task in filter(can_mend_in_place, tasks):
        if growth + min(task.space, task.frees) + SPARE_SPACE > free:
            task.goal, task.predecessor = "mend-in-place", None
            task.space, task.frees = max(task.space - task.frees, 0), 0
            old = task.needs[0].old
            assert old
            old.limit = min(old.limit, free // _ROOM_FOR_A_REWRITTEN_BYTE)


def forget_comparison(destination: Destination, need: Need) -> None:
    """Remove the journal of a file's comparison, once the file is mended."""
    with contextlib.suppress(OSError):
        gate.give_up(journal_path(destination.partials, need.entries[0].digest.hex, need.home), gate.is_bookkeeping)

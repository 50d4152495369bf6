"""Carries out a plan. `get`, `repair`, `run` and `fleet` all download through `download`."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from fetchsafe.catalog import Access, branches_to_try
from fetchsafe.check.findings import Location
from fetchsafe.check.hashes import Wanted
from fetchsafe.core.errors import DiskError
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import Entry, FileList
from fetchsafe.core.report import FileResult, FileState, Finding
from fetchsafe.core.units import human_size
from fetchsafe.download.plan import Plan
from fetchsafe.download.replacing import compare_and_replace, forget_comparison
from fetchsafe.download.task import SPARE_SPACE, Need, Task
from fetchsafe.formats.base import Problem
from fetchsafe.names.paths import refuse_collisions
from fetchsafe.names.roles import may_be_loaded, role_of
from fetchsafe.runtime.loop import in_thread
from fetchsafe.session import Session
from fetchsafe.sources.protocols import PlansAhead
from fetchsafe.stores import disk, gate
from fetchsafe.stores.destination import Destination
from fetchsafe.stores.disk_limits import refused_names, require_operations
from fetchsafe.stores.folder import ARIA2_SUFFIX
from fetchsafe.stores.state.claims import running

_USE_ANOTHER_DISK = "use another disk"
WAS_IN_THE_WAY = Problem("set-aside", "set aside, since it was in the way")


class Published(NamedTuple):
    """A file that received verified bytes during a download."""

    entry: Entry
    home: str
    stat: disk.Stat | None
    """How the file stood once it had its name. None if another process wrote it, or changed it at once."""
    is_shared: bool
    """Another process fetched it."""


@dataclass
class Transferred:
    """The result of a download."""

    files: list[FileResult] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    """Why files could not be fetched."""
    published: list[Published] = field(default_factory=list)
    bytes_fetched: int = 0
    bytes_kept: int = 0
    bytes_to_fetch: int = 0
    left: dict[str, str] = field(default_factory=dict)
    """The tested files that proved not to be damaged copies and stay as they are, each with the reason."""
    held_back: set[str] = field(default_factory=set)
    """The other weights of their models, which were neither replaced nor added."""


async def download(
    session: Session,
    destination: Destination,
    plan: Plan,
    access: Access,
    *,
    check_space: bool,
    name_hint: str | None = _USE_ANOTHER_DISK,
    record: Callable[[str | None], None] | None = None,
    keeps_model_whole: bool = False,
) -> Transferred:
    """Prepare the destination, link the files that are here, fetch the rest, and sync. No ref is written.

    The plan's tasks are used up: read only the result afterwards. One file's failure is in the result, and what stops
    all files, such as a full disk, is raised.

    `record` is called before any file is touched, with the key under which this run is announced to other processes.
    For `name_hint`, see `prepare`, and for `keeps_model_whole`, `replaced_together`.
    """
    with contextlib.ExitStack() as announcement:

        def begin() -> None:
            prepare(destination, plan, check_space=check_space, name_hint=name_hint)
            key = announcement.enter_context(running(destination.partials, session.monitor)) if plan.tasks else None
            if record:
                with optional_writes(plan):
                    record(key)
            _link_present_files(session, destination, plan)

        await in_thread(begin)
        fetcher = _Fetcher(session, destination, plan, access, check_space)
        if plan.tasks:
            together = await in_thread(partial(replaced_together, destination, plan)) if keeps_model_whole else []
            for need in (need for task in together for need in task.needs):
                need.waits = True
            await compare_and_replace(plan, destination, fetcher.fetch, check_space=check_space)
            await fetcher.publish_staged(together)
        return await in_thread(partial(_finish, destination, plan, fetcher.wrong_senders))


def replaced_together(destination: Destination, plan: Plan) -> list[Task]:
    """The tasks whose files wait for each other, so that an earlier commit's model loads until all have arrived.

    There are none if the disk lacks room for the new files beside the old ones.
    """

    def is_part_of_model(need: Need) -> bool:
        return any(may_be_loaded(entry.path) and role_of(entry.path) != "data" for entry in need.entries)

    tasks = [task for task in plan.tasks if any(map(is_part_of_model, task.needs))]
    if len(tasks) < 2 or not any(need.expendable for task in tasks for need in task.needs):
        return []
    return tasks if sum(task.space for task in plan.tasks) + SPARE_SPACE <= destination.free_space() else []


def prepare(
    destination: Destination, plan: Plan, *, check_space: bool, name_hint: str | None = _USE_ANOTHER_DISK
) -> None:
    """Create the destination's folders, and raise if its disk lacks the space. Refused names leave the plan.

    `name_hint` is the hint for a refused name. None suggests --exclude.
    """
    unlinked = (present.entry for present in plan.present if not present.in_place)
    names = {_name_here(destination, entry): entry for entry in (*plan.lacking(), *unlinked)}
    if names:
        refuse_collisions(names, folds_case=destination.folds_case())
    if check_space and (space := plan.space) and space > (free := destination.free_space()):
        place = disk.plain_path(destination.root)
        detail = f"not enough disk space at {place}: {human_size(space)} needed, {human_size(free)} free"
        hint = f"free some, or choose fewer files; --no-space-check goes ahead anyway; {disk.what_can_go(place)}"
        raise DiskError(detail, hint)
    with optional_writes(plan):
        destination.prepare()
    if plan.tasks:
        require_operations(destination.state)
    if refused := refused_names(destination.state, names, name_hint):
        plan.refuse({names[name]: fault for name, fault in refused.items()})


def _name_here(destination: Destination, entry: Entry) -> str:
    """The repo's name for a file, unless it is saved under another, as with --output."""
    path, start = destination.visible(entry), len(disk.under(destination.folder, ""))
    return entry.path if path == disk.under(destination.folder, entry.path) else path[start:].replace(os.sep, "/")


def optional_writes(plan: Plan) -> contextlib.AbstractContextManager[None]:
    """Ignores errors if the plan lacks no file: a finished copy on a read-only disk needs no records."""
    return contextlib.nullcontext() if plan.tasks else contextlib.suppress(OSError)


async def announce_wait(session: Session, destination: Destination, plan: Plan, access: Access) -> None:
    """For a dry run: say what `download` would, if the endpoint's allowance will be the bound."""
    coming = [task.entry for task in plan.tasks if task.to_fetch]
    if coming and destination.repo.is_on_hub and not access.unavailable:
        (endpoint,) = await session.catalog.sources(destination.repo, access, with_mirrors=False)
        if isinstance(endpoint, PlansAhead):
            await endpoint.expect(coming, session.settings, session.monitor)


def preview(destination: Destination, plan: Plan) -> Transferred:
    """What `download` would do, for a dry run."""
    return _Summary(destination, plan, is_done=False).result


def _link_present_files(session: Session, destination: Destination, plan: Plan) -> None:
    for present in plan.present:
        session.monitor.check()
        if present.state == "hashed":
            sums = session.hashes.of(Wanted(present.path, present.stat, present.entry)).block_sums
            destination.stamp(present.entry, present.path, present.stat)
            destination.stamps.add_block_sums(present.entry.digest, sums)
        destination.link(present.entry, in_place=present.in_place)
        _remove_aria2_control_file(destination, plan.file_list, present.entry)


class _Fetcher:
    """Runs the engine on tasks of one plan, with the sources that the catalog gives."""

    def __init__(
        self, session: Session, destination: Destination, plan: Plan, access: Access, check_space: bool
    ) -> None:
        self._session, self._destination, self._plan = session, destination, plan
        self._access, self._check_space = access, check_space
        self.wrong_senders: dict[str, str] = {}
        """The sources that sent wrong bytes, each with one such file."""

    async def fetch(self, tasks: list[Task]) -> None:
        session, destination = self._session, self._destination
        try:
            await self._run_engine(tasks, self._access.ref, others=[])
            # Some endpoints serve only branches, and one of those may be at this commit.
            refused = [task for task in tasks if task.failure and task.failure.kind == "no-revision"]
            for branch in branches_to_try(destination.repo, self._access.branch) if refused else ():
                if await session.catalog.ask_head(destination.repo, branch) == destination.commit:
                    await self._run_engine(refused, branch, others=list(set(tasks) - set(refused)))
        except OSError as error:
            raise disk.disk_error(error, destination.root) from error
        finally:
            self._note_set_aside(need for task in tasks for need in task.needs)

    async def publish_staged(self, tasks: list[Task]) -> None:
        """Give the tasks' staged files their names, unless one of the tasks has failed."""
        needs = [need for task in tasks for need in task.needs]
        if any(task.failure for task in tasks):
            for need in (need for need in needs if need.staged):
                need.met, need.is_held_back = False, True
        elif tasks:
            from fetchsafe.download.publisher import Publisher  # late, like the engine

            try:
                await in_thread(partial(Publisher(self._destination, self._session.monitor.check).place_staged, needs))
            finally:
                self._note_set_aside(needs)
            if unmet := [task for task in tasks if not all(need.met for need in task.needs)]:
                await self.fetch(unmet)

    def _note_set_aside(self, needs: Iterable[Need]) -> None:
        self._session.set_aside += [(need.entries[0].path, need.moved_to) for need in needs if need.moved_to]

    async def _run_engine(self, tasks: list[Task], ref: str, others: list[Task]) -> None:
        """`others` count as finished in the progress reports."""
        from fetchsafe.download.engine import Engine  # late, because a rerun with nothing to do needs no engine

        session, catalog, fault = self._session, self._session.catalog, self._access.unavailable
        finished = [*(present.entry.size for present in self._plan.present), *(task.entry.size for task in others)]
        engine = Engine(
            tasks,
            self._destination,
            session.settings,
            session.monitor,
            check_space=self._check_space,
            finished=finished,
        )
        sources = await catalog.sources(self._destination.repo, replace(self._access, ref=ref))
        is_worth_asking = catalog.can_fetch(fault) and (len(sources) > 1 or (fault and fault.kind == "rate-limited"))
        for source in sources:
            engine.add_source(source, None if is_worth_asking else fault)
        self.wrong_senders |= await engine.run()


def _finish(destination: Destination, plan: Plan, wrong_senders: dict[str, str]) -> Transferred:
    for task in plan.tasks:
        _remove_leftovers(destination, plan.file_list, task)
    destination.finish([])
    summary = _Summary(destination, plan, is_done=True)
    for source, name in wrong_senders.items():
        problem = Problem("bad-source", f"{source} sent wrong bytes")
        summary.result.findings.append(summary.location.finding(name, problem, "note"))
    return summary.result


def _remove_leftovers(destination: Destination, file_list: FileList, task: Task) -> None:
    """Once a file is verified, unfinished copies of it and notes on those are of no use."""
    met = [need for need in task.needs if need.met]
    for need in met:
        for entry in need.entries:
            _remove_aria2_control_file(destination, file_list, entry)
        if need.old:
            forget_comparison(destination, need)
    if met and not task.failure:
        destination.remove_leftovers(task.entry)


def _remove_aria2_control_file(destination: Destination, file_list: FileList, entry: Entry) -> None:
    control = destination.visible(entry) + ARIA2_SUFFIX
    if entry.path + ARIA2_SUFFIX not in file_list.entries and os.path.isfile(control):
        with contextlib.suppress(OSError, DiskError):
            destination.require_inside(os.path.dirname(control))
            gate.give_up(control, gate.is_bookkeeping)


class _Summary:
    """Turns a plan's tasks, as the engine has left them, into the result."""

    def __init__(self, destination: Destination, plan: Plan, *, is_done: bool) -> None:
        self._plan, self._is_done = plan, is_done
        self.location = Location(destination.folder, plan.file_list.repo, plan.file_list.commit)
        self.result = Transferred([_file_result(present.entry, present.state) for present in plan.present])
        self.result.bytes_kept = sum(present.entry.size for present in plan.present)
        for task in plan.tasks:
            self._add_task(task)
        for entry, fault in plan.refused.items():
            self._add_task(Task([Need(destination.visible(entry), [entry], None)], to_fetch=entry.size, failure=fault))
        self.result.files.sort(key=lambda file: file.path)

    def _add_task(self, task: Task) -> None:
        result = self.result
        cost = task.to_fetch if self._is_done else self._plan.likely_cost(task)
        remaining = 0 if self._is_done and not task.failure else max(cost - task.fetched, 0)
        result.bytes_fetched += task.fetched
        result.bytes_to_fetch += remaining
        if not all(need.left or need.is_held_back for need in task.needs):
            result.bytes_kept += max(task.entry.size - max(task.fetched, cost), 0)
        if task.failure:
            result.faults.append(task.failure)
        amounts = task.fetched, remaining, task.reused
        for need in task.needs:
            for entry in need.entries:
                result.files.append(_file_result(entry, self._state_of(task, need, entry), *amounts))
                amounts = 0, 0, 0  # identical files are fetched once
                if need.met:
                    result.published.append(Published(entry, need.home, need.published, need.shared))
                if need.left:
                    result.left[entry.path] = need.left
                elif need.is_held_back:
                    result.held_back.add(entry.path)
                else:
                    result.findings += self._findings_on(task, need, entry)

    def _state_of(self, task: Task, need: Need, entry: Entry) -> FileState:
        if not need.met:
            return "failed" if self._is_done else "to-fetch"
        if entry.path in self._plan.problems:
            return "repaired"
        if need.shared:
            return "shared"
        return "fetched" if task.fetched or not entry.size else "copied"

    def _findings_on(self, task: Task, need: Need, entry: Entry) -> Iterator[Finding]:
        """What was wrong with the old file, and why the new one did not arrive."""
        problem = self._plan.problems.get(entry.path)
        if problem or need.moved_to:
            finding = self.location.finding(entry.path, problem or WAS_IN_THE_WAY, "note")
            size = need.seen.size if need.seen else None
            yield replace(finding, size=size, expected_size=entry.size, moved_to=need.moved_to)
        if task.failure and not need.met:
            failure = Problem(task.failure.kind, task.failure.detail)
            yield self.location.finding(entry.path, failure, "unchecked", expected_size=entry.size)


def _file_result(entry: Entry, state: FileState, fetched: int = 0, to_fetch: int = 0, reused: int = 0) -> FileResult:
    return FileResult(entry.path, entry.size, str(entry.digest), state, fetched, to_fetch, reused)

"""Running a list of tasks to its end.

All decisions are made on the event loop, so the scheduler needs no lock. Whenever something ends, `_dispatch` starts
whatever can start: opening a task, or carrying out a lease. A timer reviews the leases, adapts the number of
connections and reports progress. Worker threads get only bytes and files, never the scheduler.
"""

import contextlib
import threading
import time
from collections.abc import Sequence
from functools import partial
from random import Random
from typing import Literal

import anyio
import anyio.lowlevel

from fetchsafe.core.faults import Fault
from fetchsafe.core.units import KIB, MIB, human_duration
from fetchsafe.download.finishing import Finisher, shelve
from fetchsafe.download.opening import Busy, Opener
from fetchsafe.download.receiving import Receiver
from fetchsafe.download.scheduling.concurrency import START, Concurrency
from fetchsafe.download.scheduling.leases import Lease, Route
from fetchsafe.download.scheduling.scheduler import Scheduler
from fetchsafe.download.small_files import SmallFiles, fitting_tasks
from fetchsafe.download.task import Backlog, OpenTask, Task
from fetchsafe.download.updating import Sampler, Update
from fetchsafe.runtime.monitor import ActiveFile, Monitor, Progress, Stopped, waiting_notice
from fetchsafe.runtime.settings import Settings
from fetchsafe.runtime.system import soft_limit
from fetchsafe.runtime.workers import task_group, workers
from fetchsafe.sources.protocols import ByteSource, PlansAhead
from fetchsafe.stores.destination import Destination
from fetchsafe.stores.state.claims import HEARTBEAT

# A finished request counts as this many bytes of throughput, so that small files raise the connection count too.
_REQUEST_WORTH = 128 * KIB
_MANY_SMALL_FILES = 256
_LARGE_DOWNLOAD = 128 * MIB
_IDLE_TICK = 1.0
_SAMPLERS = 8
# After so many files without a byte between them, the rest of a large repo need not each be tried.
_MOST_POSTPONED = 1000
# Faults that suggest too many connections, unlike one file's own trouble.
_OVERLOAD = ("rate-limited", "server", "connection", "stalled")


class Engine:
    """Fetches tasks into one destination. The first source is the endpoint, whose fault a failed file reports."""

    def __init__(
        self,
        tasks: list[Task],
        destination: Destination,
        settings: Settings,
        monitor: Monitor,
        *,
        check_space: bool,
        finished: Sequence[int] = (),
    ) -> None:
        """`finished` has the sizes of the selected files that need no task. They count in the progress reports."""
        self._destination, self._monitor, self._tuning = destination, monitor, settings.tuning
        self._sources: list[ByteSource] = []
        self._scheduler = Scheduler(
            0, Random(), self._tuning, settings.limit_rate, settings.connections_per_file, settings.retry_for
        )
        self._scheduler.backlog = sum(task.to_fetch for task in tasks)
        # A connection may have two sockets and an open task has three files. macOS allows 256 in all by default.
        descriptors = max(soft_limit("NOFILE") - 48, 16)
        connections = min(settings.connections, descriptors // 6)
        self._most_open = min(64 + 2 * connections, (descriptors - 2 * connections) // 3)
        # Small files wait on latency and hardly load the link, so many of them need no slow start.
        are_many_small = sum(task.entry.size <= _REQUEST_WORTH for task in tasks) >= _MANY_SMALL_FILES
        start = 4 * START if are_many_small else 2 * START if self._scheduler.backlog >= _LARGE_DOWNLOAD else START
        self._concurrency = Concurrency(connections, 2 if settings.limit_rate else start)
        self._small_tasks = set() if settings.limit_rate else fitting_tasks(tasks, self._tuning)
        self._backlog = Backlog(tasks, self._small_tasks, destination.free_space, check_space=check_space)
        self._receiver = Receiver(self._scheduler, self._sources, settings, monitor, self._dispatch, self._follow)
        self._opener = Opener(destination, self._tuning, monitor, self._check)
        self._open: dict[OpenTask, None] = {}
        self._updating: set[OpenTask] = set()
        """Files being seeded from a predecessor. They are open, but still counted in the scheduler's backlog."""
        self._postponed: set[Task] = set()
        self._postponed_since_byte = 0
        self._opening = self._opening_bytes = self._requests = 0
        self._unfinished, self._total = len(tasks), sum(task.entry.size for task in tasks) + sum(finished)
        self._files = len(tasks) + len(finished)
        self._workers = workers()
        self._ended, self._stopped = anyio.Event(), threading.Event()
        self._settings = settings
        self._awaited_sources: set[int] = set()
        self._is_running = self._is_overloaded = False

    def add_source(self, source: ByteSource, unavailable: Fault | None = None) -> None:
        """Call this before or during the run, on its loop. A source that is `unavailable` is never asked."""
        self._sources.append(source)
        self._scheduler.add_source().dead = unavailable
        self._concurrency.sources = len(self._sources)
        for file in self._open:
            self._add_routes(file)
        self._dispatch()

    async def run(self) -> dict[str, str]:
        """Returns the sources that sent wrong bytes, each with a file. The outcome is left on each task.

        Raises what stops the whole download, such as a full disk.
        """
        if isinstance(endpoint := self._sources[0], PlansAhead) and not self._scheduler.sources[0].dead:
            coming = [task.entry for task in self._backlog.queued if task.to_fetch]
            await endpoint.expect(coming, self._settings, self._monitor)
        try:
            async with task_group() as self._group:
                self._finisher = Finisher(
                    *(self._group, self._scheduler, self._sources, self._destination, self._monitor, self._check),
                    small=self._tuning.small_body,
                    on_mismatch=self._on_mismatch,
                    on_taken=self._requeue,
                    on_end=self._on_end,
                )
                self._small_files = SmallFiles(
                    *(self._group, self._small_tasks, self._scheduler, self._receiver),
                    *(self._destination, self._opener.claims, self._check),
                    on_end=self._on_small_files_end,
                )
                self._group.start_soon(self._keep_claims_alive)
                self._is_running = True
                try:
                    await self._supervise()
                finally:
                    self._is_running = False
                    self._stopped.set()
                    self._group.cancel_scope.cancel()
        finally:
            for file in self._open:
                shelve(file)
            self._small_files.close()
        self._report_sources(at_end=True)
        self._monitor.emit(self._progress())
        return {self._sources[index].name: path for index, path in self._finisher.wrong_senders.items()}

    def _check(self) -> None:
        if self._stopped.is_set():
            raise Stopped

    async def _keep_claims_alive(self) -> None:
        while True:
            await anyio.sleep(HEARTBEAT)
            await self._workers.run("other", self._opener.claims.touch)

    async def _supervise(self) -> None:
        scheduler, tick = self._scheduler, self._tuning.tick
        due = time.monotonic()
        while self._unfinished:
            now = time.monotonic()
            self._is_overloaded = now > due + tick or self._receiver.is_behind
            scheduler.review(now, held_back=self._receiver.is_held_back)
            self._receiver.stop_revoked()
            work = self._receiver.received + self._requests * _REQUEST_WORTH
            latency = max(source.latency for source in scheduler.sources)
            if not self._receiver.is_behind:
                self._concurrency.observe(now, work, len(scheduler.leases) + self._opening, latency)
            self._dispatch()
            if (awaited := self._backlog.awaited) and not (self._backlog.queued or self._open):
                self._monitor.say_once("wait", f"waiting for {awaited[1]}, which is fetching {awaited[0].entry.path}")
            self._report_sources()
            self._report_outages()
            self._monitor.emit(self._progress())
            is_busy = scheduler.leases or self._opening or self._small_files.written or awaited
            is_paused = not is_busy and len(self._open) == len(scheduler.files)
            pause = min(max(scheduler.paused_until(now) - now, tick), _IDLE_TICK) if is_paused else tick
            due = time.monotonic() + pause
            with anyio.move_on_after(pause):
                await self._ended.wait()

    def _dispatch(self) -> None:
        while work := self._next_work():
            self._group.start_soon(self._work, work)

    async def _work(self, work: Lease | Task | None) -> None:
        while work:
            await (self._carry(work) if isinstance(work, Lease) else self._open_task(work))
            if work := self._next_work():
                self._dispatch()

    def _next_work(self) -> Lease | Task | None:
        scheduler, limit = self._scheduler, self._concurrency.limit
        is_full = len(scheduler.leases) + self._opening >= limit
        # After the limit has shrunk, one source's long leases must not leave another with none.
        if not self._is_running or (is_full and len(self._sources) == 1):
            return None
        now = time.monotonic()
        work = scheduler.lease(now, limit, idle_only=is_full) or (None if is_full else self._next_task(now))
        if work or (self._backlog.queued and not self._backlog.waits_for_space) or self._receiver.is_held_back:
            return work
        return None if self._is_overloaded else scheduler.share(now, idle_only=is_full)

    def _next_task(self, now: float) -> Task | None:
        """Files are claimed only when connections would idle, which leaves the rest to other processes."""
        if len(self._open) + self._opening + len(self._small_files.written) >= self._most_open:
            return None
        coming = self._scheduler.awaited_bytes(now) + self._opening_bytes
        if coming >= self._concurrency.limit * self._tuning.first_lease // 2 or not (task := self._backlog.take(now)):
            return None
        self._opening += 1
        self._opening_bytes += self._quick_share(task)
        return task

    def _quick_share(self, task: Task) -> int:
        """What a task will offer the connections at once. One that copies seeds first offers nothing yet."""
        if task.seeds or task.predecessor:
            return 0
        return self._scheduler.lendable(max(task.to_fetch - self._tuning.first_lease, 0))

    async def _open_task(self, task: Task) -> None:
        sources, share = self._scheduler.sources, self._quick_share(task)
        failure = sources[0].dead if task.to_fetch and all(source.dead for source in sources) else None
        failure = failure or self._backlog.lack_of_space(task)
        try:
            if not failure and await self._small_files.fetch(task):
                self._requests, self._postponed_since_byte = self._requests + 1, 0
                return
            if (file := None if failure else await self._opened(task)) is None:
                await anyio.lowlevel.checkpoint()
        except Busy as busy:
            await anyio.lowlevel.checkpoint()
            self._backlog.put_off(task, str(busy), time.monotonic() + self._tuning.ask_again_after)
            return
        finally:
            self._opening -= 1
            self._opening_bytes -= share
        self._scheduler.backlog -= task.to_fetch
        setback = self._small_files.setbacks.pop(task, None)
        if file is None:
            self._conclude(task, failure)
            return
        self._schedule(file)
        if setback and file in self._scheduler.files:
            await self._end_lease(self._scheduler.failed_lease(file, setback.source, setback.began), setback.fault)

    async def _opened(self, task: Task) -> OpenTask | None:
        """None if nothing is left to fetch. Raises Busy if another process is at work on the file."""
        if task.entry.size <= self._tuning.small_body and not task.seeds:
            file = await self._workers.run_brief(partial(self._opener.open, task))
        else:
            file = await self._workers.run("copy", partial(self._opener.open, task))
        if file:
            self._open[file] = None
            self._add_routes(file)
            if task.predecessor and not file.partial.journal.adoption and self._lacks_much(file):
                return await self._update(file, task.predecessor)
        return file

    def _lacks_much(self, file: OpenTask) -> bool:
        return file.free.total > self._tuning.worth_updating // 2

    async def _update(self, file: OpenTask, predecessor: str) -> OpenTask:
        """Seed the file from its predecessor. Returns it with a schedule for what it lacks after that."""
        task, scheduler, settings = file.task, self._scheduler, self._settings
        idle = self._concurrency.limit - len(scheduler.leases) - self._opening
        borrowed = max(min(idle, min(settings.connections_per_file or _SAMPLERS, _SAMPLERS) - 1), 0)
        sampler = Sampler(file, scheduler.sources, 1 + borrowed, settings, self._monitor, self._receiver.count)
        update = Update(file, predecessor, sampler, self._check)
        self._updating.add(file)
        self._opening += borrowed
        runs = await update.find_runs()
        self._opening -= borrowed
        self._dispatch()
        with contextlib.suppress(OSError):  # the old file's disk may fail; a fault of our own recurs in the download
            await self._workers.run("copy", partial(update.copy, runs))
        updated = OpenTask(task, file.partial, file.release)
        updated.handles, updated.routes = file.handles, file.routes
        self._updating.remove(file)
        del self._open[file]
        self._open[updated] = None
        spared = max(task.to_fetch - task.fetched - updated.free.total, 0)
        task.to_fetch -= spared
        self._scheduler.backlog -= spared
        return updated

    def _add_routes(self, file: OpenTask) -> None:
        for source in self._sources[len(file.routes) :]:
            file.handles.append(handle := source.file(file.task.entry))
            absent = None if handle else Fault("not-found", f"{source.name} does not have it", final=True)
            file.routes.append(Route(dead=absent))

    async def _carry(self, lease: Lease) -> None:
        assert isinstance(lease.file, OpenTask)
        await self._end_lease(lease, await self._receiver.carry(lease, lease.file))

    async def _end_lease(self, lease: Lease, fault: Fault | None) -> None:
        file, scheduler = lease.file, self._scheduler
        assert isinstance(file, OpenTask)
        source_is_up = None
        if fault and scheduler.needs_probe(lease, fault):
            source_is_up = await self._receiver.probe(lease, file, fault)
        now = time.monotonic()
        scheduler.release(lease, now, fault, source_is_up)
        self._requests += fault is None and file.size <= _REQUEST_WORTH
        if lease.stored:
            self._postponed_since_byte = 0
        if not fault and now - lease.issued_at < self._tuning.silence:
            self._small_files.reopen()
        if fault:
            if not (lease.received or source_is_up) and fault.kind in _OVERLOAD and len(self._sources) == 1:
                self._concurrency.refused(now, rate_limited=fault.kind == "rate-limited")
            self._report_fault(lease, file, fault, now)
            if source_is_up is not False and self._blocks_untried_files(file):
                self._postpone(file)
        self._collect()

    def _report_fault(self, lease: Lease, file: OpenTask, fault: Fault, now: float) -> None:
        source = self._scheduler.sources[lease.source]
        if source.dead or source.down:
            return
        if (fault.slows_everyone or source.is_unreachable) and (pause := source.backoff.not_before - now) > 0:
            if source.backoff.counted_at == now:  # one line for a pause, and not one for each connection
                kind: Literal["wait", "retry"] = "wait" if fault.slows_everyone else "retry"
                self._monitor.say(kind, f"{fault.detail}; waiting {human_duration(pause)}")
        elif not fault.final and fault.kind != "slow":  # replacing a slow connection is our choice, and no failure
            self._monitor.say("retry", f"{file.task.entry.path}: {fault.detail}")

    def _blocks_untried_files(self, file: OpenTask) -> bool:
        """Whether a file that has only failed should go to the back of the queue, so that the others get a turn."""
        scheduler, queued = self._scheduler, self._backlog.queued
        if not queued or queued[0] in self._postponed:
            return False
        if file.leases or file.held or file.comparison or file.mismatches or file not in scheduler.files:
            return False
        is_failing_alone = all(
            file.routes[index].backoff.failures > 1 and not scheduler.sources[index].is_unreachable
            for index in scheduler.viable(file)
        )
        return is_failing_alone and self._postponed_since_byte < _MOST_POSTPONED

    def _postpone(self, file: OpenTask) -> None:
        self._postponed.add(file.task)
        self._postponed_since_byte += 1
        self._scheduler.withdraw(file)
        shelve(file)
        self._requeue(file)

    def _schedule(self, file: OpenTask) -> None:
        self._scheduler.add(file)
        self._follow(file)
        self._collect()

    def _follow(self, file: OpenTask) -> None:
        self._finisher.follow(file)

    def _collect(self) -> None:
        while self._scheduler.settled:
            file = self._scheduler.settled.popleft()
            assert isinstance(file, OpenTask)
            self._finisher.finish(file)

    def _on_mismatch(self, file: OpenTask) -> None:
        self._schedule(file)
        self._dispatch()

    def _requeue(self, file: OpenTask) -> None:
        del self._open[file]
        self._scheduler.backlog += file.task.to_fetch
        self._backlog.put_back(file.task)
        self._dispatch()

    def _on_end(self, file: OpenTask) -> None:
        del self._open[file]
        if file.task.predecessor and not file.failure:
            from_others = (span for seed in file.task.seeds for span in seed.spans)
            file.task.reused = file.partial.journal.seeded().without(from_others).total
        self._conclude(file.task, file.failure)
        self._dispatch()

    def _on_small_files_end(self, tasks: list[Task]) -> None:
        for task in tasks:
            if task.needs[0].met:
                self._scheduler.backlog -= task.to_fetch
                self._conclude(task, None)
            else:
                self._backlog.put_back(task)
        self._dispatch()

    def _conclude(self, task: Task, failure: Fault | None) -> None:
        task.failure = failure
        self._backlog.done_with(task)
        self._unfinished -= 1
        if not self._unfinished:
            self._ended.set()

    def _progress(self) -> Progress:
        missing = self._scheduler.backlog + sum(f.size - f.held.total for f in self._open if f not in self._updating)
        missing -= self._small_files.bytes_held
        active = tuple(ActiveFile(file.task.entry.path, file.held.total, file.size) for file in list(self._open)[:8])
        files, moved = self._files, self._receiver.received
        return Progress(
            "downloading", self._total - missing, self._total, files - self._unfinished, files, moved, active
        )

    def _report_sources(self, *, at_end: bool = False) -> None:
        for index, state in enumerate(self._scheduler.sources if len(self._sources) > 1 else []):
            name = self._sources[index].name
            if path := self._finisher.wrong_senders.get(index):
                self._monitor.say_once("warning", f"{name} sent wrong bytes for {path}, and is no longer used")
            elif state.times_left_out:
                self._monitor.say_once("warning", f"{name} is paused: {state.complaint}")
            elif at_end and (state.failures or state.has_lost_any):
                self._monitor.say_once("warning", f"{name} did not deliver: {state.complaint}")

    def _report_outages(self) -> None:
        """Announce each outage once, unless another source keeps the download going."""
        for index, state in enumerate(self._scheduler.sources):
            name, is_told = self._sources[index].name, index in self._awaited_sources
            if is_told and not state.down:
                self._awaited_sources.remove(index)
                self._monitor.say("info", f"{name} is back, at {time.strftime('%H:%M:%S')}")
            elif state.down and state.outage and not (is_told or state.dead or self._scheduler.leases):
                self._awaited_sources.add(index)
                limit = self._tuning.outage_limit(self._settings.retry_for, has_delivered=True)
                self._monitor.say("wait", waiting_notice(name, state.down, state.outage.lasted, limit))

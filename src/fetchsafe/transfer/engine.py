"""Running a list of tasks to its end.

The calling thread conducts: ten times a second it reviews the leases, adapts the number of connections, and reports.
Each connection is a thread that reads and writes in large pieces. Hashing and publishing have threads of their own.
"""

import heapq
import sys
import time
from collections.abc import Callable

from fetchsafe.core.events import ActiveFile, Progress
from fetchsafe.core.faults import Fault
from fetchsafe.core.units import KIB
from fetchsafe.runtime.monitor import TICK, Monitor, Stopped
from fetchsafe.runtime.settings import Settings
from fetchsafe.runtime.threads import Background, usable_cores
from fetchsafe.runtime.turns import TURNS
from fetchsafe.sources.files import FileSource
from fetchsafe.stores.destination import Destination
from fetchsafe.transfer.board import Board
from fetchsafe.transfer.connection import Connection
from fetchsafe.transfer.intake import Busy, Intake
from fetchsafe.transfer.pacer import Pacer
from fetchsafe.transfer.scheduling.leases import Lease
from fetchsafe.transfer.scheduling.scheduler import FIRST_LEASE
from fetchsafe.transfer.sealer import Sealer
from fetchsafe.transfer.task import Task

_ASK_AGAIN_AFTER = 0.25
_WIND_DOWN = 0.6
# A finished request counts as this many bytes of throughput, so that small files raise the connection count too.
_REQUEST_WORTH = 32 * KIB


def _most_flights(connections: int) -> int:
    """A flight holds three files open, and macOS allows a process 256 by default."""
    allowed = 2048
    if sys.platform != "win32":
        try:
            import resource

            soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
            allowed = soft if soft > 0 else allowed
        except ImportError:
            pass
    return max(min(64 + 2 * connections, (allowed - 2 * connections - 48) // 3), 4)


class Engine:
    """Sources after the first are mirrors. With `unavailable`, only what needs no network is done."""

    def __init__(
        self,
        tasks: list[Task],
        destination: Destination,
        sources: list[FileSource],
        settings: Settings,
        monitor: Monitor,
        unavailable: Fault | None = None,
    ) -> None:
        self._sources, self._settings, self._monitor = sources, settings, monitor
        self._board = board = Board(sorted(tasks, key=lambda task: task.entry.size), len(sources), settings, monitor)
        for source in board.scheduler.sources:
            source.dead = unavailable
        self._intake = Intake(destination, len(sources), monitor, board.check)
        self._sealer = Sealer(board, destination, [source.site.base for source in sources])
        self._pacer = Pacer(settings.limit_rate) if settings.limit_rate else None
        self._threads: list[Background[None]] = []
        self._connections = 0
        self._beginning = 0
        self._beginning_bytes = 0
        self._deferred: list[tuple[float, int, Task, str]] = []
        self._most_flights = _most_flights(settings.connections)
        self._total = sum(task.entry.size for task in tasks)
        self._task_count = len(tasks)
        self.liars = self._sealer.liars

    def run(self) -> None:
        """The outcome is left on each task. Raises what stops the whole download, such as a full disk."""
        board, sealer = self._board, self._sealer
        try:
            for work in [sealer.hash_fronts] * min(usable_cores(), 16) + [sealer.seal_finished] * 4:
                self._start(work)
            self._start(sealer.sync_ahead)
            self._conduct()
            while not board.over.wait(TICK):
                self._monitor.check()
                self._conduct()
        finally:
            board.over.set()
            # A thread that is stuck in the disk must not delay Ctrl-C. The journals are complete without it.
            Background(self._wind_down).wait(_WIND_DOWN)
        if board.error:
            raise board.error
        self._report_sources(at_end=True)
        self._monitor.emit(self._progress())

    def _start(self, work: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                work()
            except Stopped:
                pass
            except BaseException as error:
                self._board.fail(error)

        self._threads.append(Background(guarded))

    def _wind_down(self) -> None:
        board = self._board
        with board.lock:
            board.lock.notify_all()
        for _ in self._threads:
            board.to_hash.put(None)
            board.to_seal.put(None)
        for thread in self._threads:
            thread.result()
        for flight in board.flights:
            flight.partial.shelve()
            flight.release()

    def _conduct(self) -> None:
        board, scheduler, now = self._board, self._board.scheduler, time.monotonic()
        with board.lock:
            scheduler.review(now, held_back=self._is_held_back())
            latency = max(source.latency for source in scheduler.sources)
            work = board.received + board.requests * _REQUEST_WORTH
            board.concurrency.observe(now, work, len(scheduler.leases) + self._beginning, latency)
            board.lock.notify_all()
            progress = self._progress()
            awaited = self._deferred[0] if self._deferred and not (board.queued or board.flights) else None
        while self._connections < board.concurrency.limit:
            self._connections += 1
            self._start(self._work)
        self._intake.claims.heartbeat()
        if awaited:
            self._monitor.say_once("wait", f"waiting for {awaited[3]}, which is fetching {awaited[2].entry.path}")
        self._report_sources()
        self._monitor.emit(progress)

    def _is_held_back(self) -> bool:
        return self._pacer is not None and self._pacer.is_holding_back

    def _work(self) -> None:
        connection = Connection(self._board, self._sources, self._settings, self._pacer)
        while True:
            work = self._next_work()
            if isinstance(work, Lease):
                with TURNS.taken_for(work.job.size):
                    connection.carry(work)
            else:
                with TURNS.taken_for(work.entry.size):
                    self._begin(work)

    def _next_work(self) -> Lease | Task:
        board, scheduler = self._board, self._board.scheduler
        with board.lock:
            while True:
                board.check()
                now, limit = time.monotonic(), board.concurrency.limit
                is_full = len(scheduler.leases) + self._beginning >= limit
                # After the limit has shrunk, one source's long leases must not leave another with none.
                if not is_full or len(self._sources) > 1:
                    work = scheduler.lease(now, limit, idle_only=is_full) or (None if is_full else self._next_task(now))
                    if not (work or board.queued or self._is_held_back()):
                        work = scheduler.share(now, idle_only=is_full)
                    if work:
                        return work
                board.lock.wait()

    def _next_task(self, now: float) -> Task | None:
        """Files are claimed only when connections would idle, which leaves the rest to other processes."""
        board = self._board
        coming = board.scheduler.awaited_bytes(now) + self._beginning_bytes
        if len(board.flights) + self._beginning >= self._most_flights:
            return None
        if coming >= board.concurrency.limit * FIRST_LEASE // 2:
            return None
        if board.queued:
            task = board.queued.popleft()
        elif self._deferred and self._deferred[0][0] <= now:
            task = heapq.heappop(self._deferred)[2]
        else:
            return None
        self._beginning += 1
        self._beginning_bytes += self._quick_share(task)
        return task

    def _quick_share(self, task: Task) -> int:
        """What a task will offer the connections at once. One that copies seeds first offers nothing yet."""
        return 0 if task.seeds else self._board.scheduler.lendable(max(task.to_fetch - FIRST_LEASE, 0))

    def _begin(self, task: Task) -> None:
        board, scheduler = self._board, self._board.scheduler
        share, flight, holder = self._quick_share(task), None, None
        hopeless = scheduler.sources[0].dead if task.to_fetch and all(s.dead for s in scheduler.sources) else None
        try:
            flight = None if hopeless else self._intake.begin(task)
        except Busy as busy:
            holder = str(busy)
        with board.lock:
            self._beginning -= 1
            self._beginning_bytes -= share
            if holder:
                heapq.heappush(self._deferred, (time.monotonic() + _ASK_AGAIN_AFTER, id(task), task, holder))
                return
            scheduler.backlog -= task.to_fetch
            if flight:
                board.schedule(flight)
            else:
                board.conclude(task, hopeless)

    def _progress(self) -> Progress:
        board = self._board
        missing = board.scheduler.backlog + sum(flight.size - flight.held.total for flight in board.flights)
        active = tuple(ActiveFile(f.task.entry.path, f.held.total, f.size) for f in list(board.flights)[:8])
        files_done = self._task_count - board.unfinished
        done = self._total - missing
        return Progress("downloading", done, self._total, files_done, self._task_count, board.received, active)

    def _report_sources(self, *, at_end: bool = False) -> None:
        for index, state in enumerate(self._board.scheduler.sources if len(self._sources) > 1 else []):
            name = self._sources[index].site.base
            if index in self.liars:
                self._monitor.say_once("warning", f"{name} sent wrong bytes for {self.liars[index]}, and is dropped")
            elif state.benchings:
                self._monitor.say_once("warning", f"{name} is set aside: {state.complaint}")
            elif at_end and (state.strikes or state.has_lost_any):
                self._monitor.say_once("warning", f"{name} did not deliver: {state.complaint}")

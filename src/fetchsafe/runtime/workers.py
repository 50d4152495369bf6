"""Worker threads for coroutines: anyio's pool, with a limit for each kind of work. Also our task group."""

import contextlib
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Generic, Literal, TypeVar

import anyio
import anyio.abc
import anyio.lowlevel
import anyio.to_thread

from fetchsafe.runtime.monitor import Stopped
from fetchsafe.runtime.system import no_thread, thread_allowance, usable_cores

T = TypeVar("T")
WorkKind = Literal["command", "check", "receive", "hash", "copy", "sync", "other"]

# When brief calls average over _QUICK_DISK seconds, they go to threads for _SLOW_DISK_FOR seconds.
_QUICK_DISK = 0.002
_SLOW_DISK_FOR = 0.5
# How often, and how far apart in seconds, to ask again for a thread that the system has refused.
_NO_THREAD_PAUSE = 0.02
_NO_THREAD_TRIES = 1500
_BATCH = 32
_BATCH_WAIT = 0.04
# The kinds of work that may themselves wait for a worker thread.
_MAY_NEED_THREADS = ("command", "check")

_workers: "anyio.lowlevel.RunVar[Workers]" = anyio.lowlevel.RunVar("fetchsafe workers")


def workers() -> "Workers":
    """The running event loop's Workers, which all commands on that loop share."""
    try:
        return _workers.get()
    except LookupError:
        _workers.set(Workers())
        return _workers.get()


class Workers:
    """Runs functions in threads. Each kind of work has its own limit, so that none can starve another."""

    def __init__(self) -> None:
        cores, share = usable_cores(), max(thread_allowance() // 5, 1)
        wanted: dict[WorkKind, int] = {
            "command": 8,
            "check": 8,
            "other": 8,
            "receive": min(max(cores, 2), 8),
            "hash": min(cores, 16),
            "copy": 8,
            "sync": 4,
        }
        self._limiters = {kind: anyio.CapacityLimiter(min(count, share)) for kind, count in wanted.items()}
        self._brief_seconds = self._slow_disk_until = 0.0
        self.decrypting = threading.Lock()
        """Held while a thread decrypts: side by side, threads lose more in handing over the GIL than they gain.

        Never wait for the network while holding it. It belongs to one event loop, so no fork inherits it held.
        """
        self._sure_to_end: set[object] = set()
        """The running work that waits for no other thread. While there is any, a thread is sure to come free."""

    def limit(self, kind: WorkKind) -> int:
        """How many threads may do this kind of work at once."""
        return int(self._limiters[kind].total_tokens)

    async def run(self, kind: WorkKind, work: Callable[[], T], *, abandon: bool = False) -> T:
        """Run `work` in a thread. If cancelled, wait for it to raise Stopped; with `abandon`, do not wait."""
        began, tries = False, 0

        def begin() -> T:
            nonlocal began
            began = True
            if kind not in _MAY_NEED_THREADS:
                self._sure_to_end.add(begin)
            try:
                return work()
            finally:
                self._sure_to_end.discard(begin)

        while True:
            try:
                return await anyio.to_thread.run_sync(begin, abandon_on_cancel=abandon, limiter=self._limiters[kind])
            except Stopped:
                await anyio.sleep_forever()  # until the cancellation that stopped it arrives here
            except RuntimeError:
                if began:
                    raise
                tries = 0 if self._sure_to_end else tries + 1
                if tries > _NO_THREAD_TRIES:
                    raise no_thread() from None
                await anyio.sleep(_NO_THREAD_PAUSE)  # the system refused a thread: wait for one of ours

    async def run_brief(self, work: Callable[[], T]) -> T:
        """Run a few system calls, on the loop itself, since a local disk answers sooner than a thread wakes.

        If such calls prove slow, as on a network disk, they go to threads, and the loop tries one again now and then.
        """
        began = time.perf_counter()
        if began < self._slow_disk_until:
            return await self.run("copy", work)
        try:
            return work()
        except Stopped:
            await anyio.sleep_forever()
            raise
        finally:
            took = min(time.perf_counter() - began, 4 * _QUICK_DISK)
            self._brief_seconds += (took - self._brief_seconds) / 16
            if took > _QUICK_DISK < self._brief_seconds:
                self._slow_disk_until = began + took + _SLOW_DISK_FOR


class Batcher(Generic[T]):
    """Gathers items for a moment, while more are expected, and hands each batch to `handle` in a task of its own."""

    def __init__(
        self,
        group: anyio.abc.TaskGroup,
        handle: Callable[[list[T]], Awaitable[None]],
        expects_more: Callable[[], bool],
    ) -> None:
        self._group, self._handle, self._expects_more = group, handle, expects_more
        self._batch: list[T] = []

    def add(self, item: T) -> None:
        if not 0 < len(self._batch) < _BATCH:
            self._batch = []
            self._group.start_soon(self._run, self._batch)
        self._batch.append(item)

    async def _run(self, batch: list[T]) -> None:
        if self._expects_more():
            await anyio.sleep(_BATCH_WAIT)
        if self._batch is batch:
            self._batch = []
        await self._handle(batch)


@contextlib.asynccontextmanager
async def task_group() -> AsyncIterator[anyio.abc.TaskGroup]:
    """A task group that raises its first error as it is, and not inside a group of errors."""
    try:
        async with anyio.create_task_group() as group:
            yield group
        return
    except BaseException as caught:
        error = caught
        while members := getattr(error, "exceptions", None):
            error = members[0]
        if error is caught:
            raise
    raise error

"""The bounded set of threads that do an event loop's blocking work, and the task group that the rest is run in."""

import contextlib
import threading
import time
from collections.abc import AsyncIterator, Callable
from typing import Literal, TypeVar

import anyio
import anyio.abc
import anyio.lowlevel
import anyio.to_thread

from fetchsafe.runtime.monitor import Stopped
from fetchsafe.runtime.threads import no_thread, thread_allowance, usable_cores

T = TypeVar("T")
WorkKind = Literal["command", "check", "receive", "hash", "copy", "sync", "other"]

_QUICK_DISK = 0.002
_SLOW_DISK_FOR = 0.5
_NO_THREAD_PAUSE = 0.02
_NO_THREAD_TRIES = 1500
_MAY_NEED_THREADS = ("command", "check")

_workers: "anyio.lowlevel.RunVar[Workers]" = anyio.lowlevel.RunVar("fetchsafe workers")


def workers() -> "Workers":
    """Those of the running loop, which all its commands share."""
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
        """Threads that decrypt side by side spend more on handing over the GIL than they gain.

        Nothing waits for the network while it holds this. It is the loop's own, so no fork inherits it held.
        """
        self._sure_to_end: set[object] = set()
        """Running work that waits for no other thread, so that its own is worth waiting for, however long."""

    async def run(self, kind: WorkKind, work: Callable[[], T], *, abandon: bool = False) -> T:
        """When cancelled, this waits for `work`, which should raise Stopped soon; with `abandon`, it does not."""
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
        """For a few system calls. A local disk answers sooner than a thread can be woken, so the loop makes them.

        Where they prove slow, as on a network disk, threads take over, and the loop tries one again now and then.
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

"""The way from blocking code to an event loop. anyio is imported only once a coroutine is run."""

import contextlib
import threading
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

from fetchsafe.runtime.monitor import Monitor, Stopped
from fetchsafe.runtime.threads import no_thread

if TYPE_CHECKING:
    from concurrent.futures import Future

    from anyio.from_thread import BlockingPortal

T = TypeVar("T")


async def in_thread(work: Callable[[], T]) -> T:
    """For the steps of a command that read or write the disk. `work` must not wait for another such step."""
    from fetchsafe.runtime.workers import workers

    return await workers().run("command", work)


class Loop:
    """Runs coroutines for any thread but the loop's own.

    The loop is an async caller's, or else one in a thread of ours. So a blocking call works inside another loop, as in
    Jupyter, and Ctrl-C never lands in the middle of a task.
    """

    def __init__(self, monitor: Monitor, wind_down: float, portal: "BlockingPortal | None" = None) -> None:
        self._monitor, self._wind_down, self._portal = monitor, wind_down, portal
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()

    def start(self, function: Callable[[], Awaitable[T]]) -> "Future[T]":
        """Without waiting for it. It takes no thread of its own."""
        portal = self._running()
        try:
            return portal.start_task_soon(function)
        except RuntimeError:
            raise Stopped from None  # the async caller has left

    @staticmethod
    def result_within(future: "Future[T]", seconds: float) -> T | None:
        """Of something that was started. None if it is late, and is cancelled."""
        from concurrent.futures import wait

        return None if not wait([future], seconds).done and future.cancel() else _result(future)

    def call(self, function: Callable[..., Awaitable[T]], *arguments: object) -> T:
        """Progress is delivered meanwhile. If that fails or is interrupted, the coroutine is cancelled."""
        monitor, ended = self._monitor, threading.Event()

        async def run() -> T:
            try:
                return await function(*arguments)
            finally:
                ended.set()

        future = self.start(run)
        try:
            if monitor.runs_callback_here():
                future.add_done_callback(lambda _: monitor.wake())
                monitor.deliver_until(future.done)
        except BaseException:
            monitor.stop.set()
            future.cancel()
            ended.wait(self._wind_down)  # a thread that is stuck in the disk must not delay Ctrl-C
            raise
        return _result(future)

    def awaited(self, value: T | Awaitable[T]) -> T:
        """What a caller's function returned, or if that function is async, its result."""
        if not isinstance(value, Awaitable):
            return value

        async def wait() -> Any:
            return await value

        from concurrent.futures import CancelledError

        try:
            result: T = self.start(wait).result()
        except CancelledError:
            self._monitor.check()
            raise  # something that the caller's function waited for was cancelled, and not this command
        return result

    def shared_with(self, monitor: Monitor) -> "Loop":
        """The same event loop, for another command. Only this one can close it."""
        return Loop(monitor, self._wind_down, self._running())

    def close(self, last: Callable[[], None]) -> None:
        """End a loop of our own, once `last` has run on it."""
        if self._thread and (portal := self._portal):

            async def stop() -> None:
                last()
                await portal.stop(cancel_remaining=True)

            # From another thread, since handing a task to a loop that is stuck would block this one.
            with contextlib.suppress(RuntimeError):
                threading.Thread(target=portal.start_task_soon, args=(stop,), daemon=True).start()
                self._thread.join(self._wind_down)

    def _running(self) -> "BlockingPortal":
        with self._starting:
            self._portal = self._portal or self._open()
            return self._portal

    def _open(self) -> "BlockingPortal":
        import asyncio
        from concurrent.futures import Future

        import anyio.from_thread

        opened: Future[BlockingPortal] = Future()

        async def serve() -> None:
            async with anyio.from_thread.BlockingPortal() as portal:
                opened.set_result(portal)
                await portal.sleep_until_stopped()

        def run() -> None:
            try:
                # Windows' default loop cannot wait on a socket without reading it.
                anyio.run(serve, backend_options={"loop_factory": asyncio.SelectorEventLoop})
            except BaseException as error:
                if opened.done():
                    raise
                opened.set_exception(error)

        thread = threading.Thread(target=run, daemon=True, name="fetchsafe loop")
        try:
            thread.start()
        except RuntimeError:
            raise no_thread() from None
        self._thread = thread
        return opened.result()


def _result(future: "Future[T]") -> T:
    from concurrent.futures import CancelledError

    try:
        return future.result()
    except CancelledError:
        raise Stopped from None

"""The way between threads and the event loop.

A thread runs a coroutine with `Loop.call`, and a coroutine runs blocking work with `in_thread`. anyio is imported only
once a coroutine is run, so a command that needs no network does not pay for it.
"""

import contextlib
import threading
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

from fetchsafe.runtime.monitor import Monitor, Stopped
from fetchsafe.runtime.system import no_thread

if TYPE_CHECKING:
    from concurrent.futures import Future

    from anyio.from_thread import BlockingPortal

T = TypeVar("T")


async def in_thread(work: Callable[[], T]) -> T:
    """Run a command's disk work in a worker thread. `work` must not wait for another `in_thread`: threads are few."""
    from fetchsafe.runtime.workers import workers

    return await workers().run("command", work)


class Loop:
    """Lets any thread but the event loop's own run coroutines on that loop.

    With a `portal`, the loop is an async caller's. Without one, a loop is started in a new thread at first use. So a
    blocking call works inside another loop, as in Jupyter, and Ctrl-C never lands in the middle of a task.
    """

    def __init__(self, monitor: Monitor, wind_down: float, portal: "BlockingPortal | None" = None) -> None:
        self._monitor, self._wind_down, self._portal = monitor, wind_down, portal
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()

    def start(self, function: Callable[[], Awaitable[T]]) -> "Future[T]":
        """Start a coroutine, and return without waiting for it."""
        portal = self._ensure_started()
        try:
            return portal.start_task_soon(function)
        except RuntimeError:
            raise Stopped from None  # the async caller has left

    @staticmethod
    def result_within(future: "Future[T]", seconds: float) -> T | None:
        """The result of a started coroutine. If it takes longer than `seconds`, cancel it and return None."""
        from concurrent.futures import wait

        return None if not wait([future], seconds).done and future.cancel() else _result(future)

    def call(self, function: Callable[..., Awaitable[T]], *arguments: object) -> T:
        """Run a coroutine to its end, and deliver progress meanwhile. Ctrl-C or a failed callback cancels it."""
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
        """The result of a user's callback: `value` itself, or if the callback was async, what awaiting it gives."""
        if not isinstance(value, Awaitable):
            return value

        async def wait() -> Any:
            return await value

        from concurrent.futures import CancelledError

        try:
            result: T = self.start(wait).result()
        except CancelledError:
            self._monitor.check()
            raise  # the command was not cancelled, but something that the callback awaited was
        return result

    def shared_with(self, monitor: Monitor) -> "Loop":
        """A handle on the same event loop for another command. Closing that handle leaves the loop running."""
        return Loop(monitor, self._wind_down, self._ensure_started())

    def close(self, last: Callable[[], None]) -> None:
        """If this object started the event loop, run `last` on it and then end it."""
        if self._thread and (portal := self._portal):

            async def stop() -> None:
                last()
                await portal.stop(cancel_remaining=True)

            # Handing a task to a stuck loop blocks, so a spare thread does it.
            with contextlib.suppress(RuntimeError):
                threading.Thread(target=portal.start_task_soon, args=(stop,), daemon=True).start()
                self._thread.join(self._wind_down)

    def _ensure_started(self) -> "BlockingPortal":
        with self._starting:
            self._portal = self._portal or self._start_loop_thread()
            return self._portal

    def _start_loop_thread(self) -> "BlockingPortal":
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

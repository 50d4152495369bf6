"""A session is what one command works with. Blocking callers use `open_session`, and async ones `run_in_session`."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator
from typing import TYPE_CHECKING, TypeVar

from fetchsafe.catalog import Catalog
from fetchsafe.check.hashes import Hashes
from fetchsafe.core.faults import Fault
from fetchsafe.runtime.loop import Loop
from fetchsafe.runtime.monitor import Monitor, OnEvent
from fetchsafe.runtime.settings import Settings
from fetchsafe.stores import disk
from fetchsafe.stores.aside import one_batch

if TYPE_CHECKING:
    from fetchsafe.sources.site import Network

R = TypeVar("R")


class Session:
    """One command's settings, progress channel, event loop, catalog and computed digests.

    Sessions that are given one `network` share its connections and file lists. Whoever made it closes it.
    """

    def __init__(self, settings: Settings, monitor: Monitor, loop: Loop, network: "Network | None" = None) -> None:
        self.settings = settings
        self.monitor = monitor
        self.loop = loop
        self.hashes = Hashes(monitor)
        self.catalog = Catalog(settings, monitor, loop, network)
        self.set_aside: list[tuple[str, str]] = []
        """The files that were set aside, each with its new path. If the command fails, a warning names them."""

    @contextlib.contextmanager
    def with_own_errors(self) -> Iterator[None]:
        """Turn faults and OS errors into FetchsafeError. An exception from the user's callback passes unchanged."""
        try:
            with one_batch():
                yield
            self.set_aside.clear()  # the command's report names them
        except Fault as fault:
            raise fault.as_error() from None
        except OSError as error:
            if self.monitor.callback_failed:
                raise
            raise disk.disk_error(error, "the destination") from error
        except UnicodeEncodeError as error:
            if not self.monitor.callback_failed:
                disk.require_spelling(error.object)
            raise
        finally:
            for name, moved_to in self.set_aside:
                self.monitor.say("warning", f"{name} was set aside, as {moved_to}")


@contextlib.contextmanager
def open_session(settings: Settings, progress: OnEvent | None) -> Iterator[Session]:
    """A session for a blocking caller. No event loop is started until one is needed."""
    monitor = Monitor(progress and (lambda event: loop.awaited(progress(event))))
    loop = Loop(monitor, settings.tuning.wind_down)
    session = Session(settings, monitor, loop)
    try:
        with session.with_own_errors():
            yield session
    finally:
        loop.close(session.catalog.close)


async def run_in_session(
    settings: Settings,
    progress: OnEvent | None,
    work: Callable[[Session], Awaitable[R]],
    network: "Network | None" = None,
) -> R:
    """Run `work` in a session on the caller's event loop. If cancelled, return only once its threads have stopped.

    `work` has a task of its own, since asyncio's `Task.cancel` would break off the calling task's wait for a thread.
    """
    import anyio
    from anyio.from_thread import BlockingPortal

    results: list[R] = []
    errors: list[Exception] = []  # kept out of the task group, which would wrap them
    ended, portal = anyio.Event(), BlockingPortal()
    monitor = Monitor(progress, portal)
    session = Session(settings, monitor, Loop(monitor, settings.tuning.wind_down, portal), network)

    async def run() -> None:
        try:
            with session.with_own_errors():
                results.append(await work(session))
        except Exception as error:
            errors.append(error)
        finally:
            ended.set()
            monitor.wake()

    try:
        async with portal, anyio.create_task_group() as group:
            group.start_soon(run)
            try:
                await monitor.deliver_on_loop(ended.is_set)
                await ended.wait()
            except Exception as callback_error:
                errors.insert(0, callback_error)
            finally:
                monitor.stop.set()
                await portal.stop(cancel_remaining=True)
    finally:
        session.catalog.close()
        with anyio.move_on_after(settings.tuning.wind_down, shield=True):
            await monitor.deliver_on_loop(lambda: True)  # the warnings on files set aside before a cancellation
    if errors:
        raise errors[0]
    return results[0]

"""A session on the caller's own event loop."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, TypeVar

import anyio
from anyio.from_thread import BlockingPortal

from fetchsafe.core.events import OnEvent
from fetchsafe.runtime.loop import Loop
from fetchsafe.runtime.loop_monitor import LoopMonitor
from fetchsafe.runtime.settings import Settings
from fetchsafe.session import Session

if TYPE_CHECKING:
    from fetchsafe.sources.site import Network

R = TypeVar("R")


async def run_in_session(
    settings: Settings,
    progress: OnEvent | None,
    work: Callable[[Session], Awaitable[R]],
    network: "Network | None" = None,
) -> R:
    """When this is cancelled, it returns only once its threads have stopped.

    `work` has a task of its own, since asyncio's `Task.cancel` would break off the calling task's wait for a thread.
    """
    results: list[R] = []
    errors: list[Exception] = []
    ended, portal = anyio.Event(), BlockingPortal()
    monitor = LoopMonitor(progress, portal)
    session = Session(settings, monitor, Loop(monitor, settings.tuning.wind_down, portal), network)

    async def run() -> None:
        try:
            with session.with_own_errors():
                results.append(await work(session))
        except Exception as error:
            errors.append(error)
        finally:
            monitor.close()
            ended.set()

    try:
        async with portal, anyio.create_task_group() as group:
            group.start_soon(run)
            try:
                await monitor.deliver_until_closed()
                await ended.wait()
            except Exception as error:
                errors.insert(0, error)
            finally:
                monitor.stop.set()
                await portal.stop(cancel_remaining=True)
    finally:
        session.async_catalog.close()
        monitor.close()
        with anyio.move_on_after(settings.tuning.wind_down, shield=True):
            await monitor.deliver_until_closed()  # what was set aside before a cancellation
    if errors:
        raise errors[0]
    return results[0]

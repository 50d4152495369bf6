"""The progress channel of a command that async code has called."""

import threading
from collections.abc import Awaitable
from concurrent.futures import CancelledError

import anyio
from anyio.from_thread import BlockingPortal

from fetchsafe.core.events import Event, OnEvent
from fetchsafe.runtime.monitor import HEARTBEAT, Monitor, Stopped


class LoopMonitor(Monitor):
    """Runs the callback on the event loop, one event at a time, and awaits what it returns."""

    def __init__(self, callback: OnEvent | None, portal: BlockingPortal) -> None:
        super().__init__(callback)
        self._portal = portal
        self._arrived = anyio.Event()
        self._is_closed = False

    def emit(self, event: Event) -> None:
        if self._callback is None:
            return
        if threading.get_ident() != self._home:
            try:
                self._portal.call(self.emit, event)
            except (RuntimeError, CancelledError):
                raise Stopped from None  # the caller has left
            return
        self._put(event)
        self._arrived.set()

    def runs_callback_here(self) -> bool:
        return False

    def close(self) -> None:
        self._is_closed = True
        self._arrived.set()

    async def deliver_until_closed(self) -> None:
        while self._callback and not self.callback_failed and (self._inbox or not self._is_closed):
            if not self._inbox:
                self._arrived = anyio.Event()
                with anyio.move_on_after(HEARTBEAT):
                    await self._arrived.wait()
                if self._arrived.is_set():
                    continue
            try:
                if isinstance(result := self._callback(self._take() or self._last_report), Awaitable):
                    await result
            except Exception:
                self.callback_failed = True
                raise

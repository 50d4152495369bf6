"""The progress channel of a command that async code has called."""

import threading
from collections import deque
from collections.abc import Awaitable
from concurrent.futures import CancelledError

import anyio
from anyio.from_thread import BlockingPortal

from fetchsafe.core.events import Event, OnEvent, Progress
from fetchsafe.runtime.monitor import Monitor, Stopped


class LoopMonitor(Monitor):
    """Runs the callback on the event loop, one event at a time, and awaits what it returns."""

    def __init__(self, callback: OnEvent | None, portal: BlockingPortal) -> None:
        super().__init__(callback)
        self._portal = portal
        self._waiting: deque[Event] = deque()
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
        last = self._waiting[-1] if self._waiting else None
        if isinstance(last, Progress) and isinstance(event, Progress) and last.phase == event.phase:
            self._waiting.pop()  # a slow callback skips reports, and does not slow the download
        self._waiting.append(event)
        self._arrived.set()

    def runs_callback_here(self) -> bool:
        return False

    def close(self) -> None:
        self._is_closed = True
        self._arrived.set()

    async def deliver_until_closed(self) -> None:
        while self._callback and not self.callback_failed and (self._waiting or not self._is_closed):
            if not self._waiting:
                self._arrived = anyio.Event()
                await self._arrived.wait()
                continue
            try:
                if isinstance(result := self._callback(self._waiting.popleft()), Awaitable):
                    await result
            except Exception:
                self.callback_failed = True
                raise

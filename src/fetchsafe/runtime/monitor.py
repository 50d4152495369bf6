"""The channel between a running command and its caller: events go out, a request to stop comes in."""

import contextlib
import queue
import sys
import threading
from collections.abc import Callable
from typing import Literal

from fetchsafe.core.events import Event, Notice, OnEvent
from fetchsafe.runtime.pacer import Pacer

TICK = 0.1
# Windows delivers Ctrl-C only between waits.
_LONGEST_WAIT = TICK if sys.platform == "win32" else 1.0


class Stopped(BaseException):
    """Unwinds a thread whose work is no longer wanted."""


class Monitor:
    """Takes events from any thread, and runs the callback on the thread that started the command."""

    def __init__(self, callback: OnEvent | None, stop: threading.Event | None = None) -> None:
        self.stop = stop or threading.Event()
        self.callback_failed = False
        self._callback = callback
        self._home = threading.get_ident()
        self._inbox: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        self._said: set[str] = set()
        self._reading: Pacer | None = None
        self._pacing = threading.Lock()

    def emit(self, event: Event) -> None:
        if self._callback is not None:
            self._inbox.put(event)
            self.deliver()

    def say(self, kind: Literal["info", "warning", "retry", "wait"], message: str) -> None:
        self.emit(Notice(kind, message))

    def say_once(self, kind: Literal["info", "warning", "retry", "wait"], message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self.say(kind, message)

    def deliver(self) -> None:
        while self.runs_callback_here() and not self._inbox.empty():
            self._call_back(self._inbox.get())

    def runs_callback_here(self) -> bool:
        return threading.get_ident() == self._home

    def deliver_until(self, is_done: Callable[[], bool]) -> None:
        """Block the starting thread. Whoever makes `is_done` true must then call `wake`."""
        while not is_done():
            event = None
            with contextlib.suppress(queue.Empty):
                event = self._inbox.get(timeout=_LONGEST_WAIT)
            self._call_back(event)
        self.deliver()

    def wake(self) -> None:
        self._inbox.put(None)

    def check(self) -> None:
        if self.stop.is_set():
            raise Stopped

    def cap_reading(self, bytes_per_second: int) -> None:
        """0 is no cap."""
        self._reading = Pacer(bytes_per_second) if bytes_per_second else None

    def pace_reading(self, count: int) -> None:
        """Call for each read of a file under check. It pauses for as long as the cap asks."""
        self.check()
        if self._reading:
            with self._pacing:
                pause = self._reading.pause_after(count)
            self.sleep(pause)

    def sleep(self, seconds: float) -> None:
        while seconds > 0:
            self.stop.wait(min(seconds, _LONGEST_WAIT))
            self.check()
            seconds -= _LONGEST_WAIT

    def _call_back(self, event: Event | None) -> None:
        if event and self._callback and not self.callback_failed:
            try:
                self._callback(event)
            except Exception:
                self.callback_failed = True
                raise

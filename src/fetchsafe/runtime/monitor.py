"""The channel between a running command and its caller: events go out, and a request to stop comes in."""

import math
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Literal

from fetchsafe.core.events import Event, Notice, OnEvent, Progress
from fetchsafe.core.faults import Fault
from fetchsafe.core.units import human_duration

# Unused time is made up for only this far back, so a pause is not followed by a long burst.
_CREDIT = 0.25


class Pacer:
    """Caps all readers together, by telling each how long to pause after a read."""

    def __init__(self, bytes_per_second: int) -> None:
        self._rate = bytes_per_second
        self._paid_until: float | None = None

    @property
    def is_holding_back(self) -> bool:
        return self._paid_until is not None and self._paid_until > time.monotonic() - _CREDIT

    def pause_after(self, count: int) -> float:
        now = time.monotonic()
        start = now if self._paid_until is None else max(self._paid_until, now - _CREDIT)
        self._paid_until = start + count / self._rate
        return max(self._paid_until - now, 0)


def waiting_notice(name: str, fault: Fault, lasted: float, limit: float) -> str:
    since = time.strftime("%H:%M:%S", time.localtime(time.time() - lasted))
    how_long = "until it is back" if limit == math.inf else f"for up to {human_duration(limit)}; see --retry-for"
    return f"{name} has been failing since {since} ({fault.detail}); waiting {how_long}"


TICK = 0.1
# Windows delivers Ctrl-C only between waits.
_LONGEST_WAIT = TICK if sys.platform == "win32" else 1.0
HEARTBEAT = 0.5
"""After so long without an event, the callback gets the last report again, and so a chance to cancel."""
_LISTING = Progress("listing", 0, 0, 0, 0, 0)
# Where the callback runs on the thread that works, it gets about a tenth of the time.
_REST_FACTOR = 9


class Stopped(BaseException):
    """Unwinds a thread whose work is no longer wanted."""


class Monitor:
    """Takes events from any thread, and runs the callback on the thread that started the command."""

    def __init__(self, callback: OnEvent | None, stop: threading.Event | None = None) -> None:
        self.stop = stop or threading.Event()
        self.callback_failed = False
        self._callback = callback
        self._home = threading.get_ident()
        self._inbox: deque[Event] = deque()
        self._inbox_lock = threading.Lock()
        self._woken = threading.Event()
        self._last_report = _LISTING
        self._called_at, self._rests_until = time.monotonic(), 0.0
        self._said: set[str] = set()
        self._reading: Pacer | None = None
        self._pacing = threading.Lock()

    def emit(self, event: Event) -> None:
        if self._callback is not None:
            self._put(event)
            self.wake()
            if not (isinstance(event, Progress) and event.done < event.total and time.monotonic() < self._rests_until):
                self.deliver()

    def say(self, kind: Literal["info", "warning", "retry", "wait"], message: str) -> None:
        self.emit(Notice(kind, message))

    def say_once(self, kind: Literal["info", "warning", "retry", "wait"], message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self.say(kind, message)

    def deliver(self) -> None:
        while self.runs_callback_here() and (event := self._take()):
            self._call_back(event)

    def runs_callback_here(self) -> bool:
        return threading.get_ident() == self._home

    def deliver_until(self, is_done: Callable[[], bool]) -> None:
        """Block the starting thread. Whoever makes `is_done` true must then call `wake`."""
        while True:
            self._woken.clear()
            if is_done():
                break
            if event := self._take():
                self._call_back(event)
            elif (quiet_for := time.monotonic() - self._called_at) >= HEARTBEAT:
                self._call_back(self._last_report)
            else:
                self._woken.wait(min(HEARTBEAT - quiet_for, _LONGEST_WAIT))
        self.deliver()

    def wake(self) -> None:
        self._woken.set()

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

    def _put(self, event: Event) -> None:
        """A report takes the place of one of its phase that is still waiting, so a slow callback skips reports."""
        with self._inbox_lock:
            if isinstance(event, Progress):
                if self._last_report.phase == event.phase and self._last_report in self._inbox:
                    self._inbox.remove(self._last_report)
                self._last_report = event
            self._inbox.append(event)

    def _take(self) -> Event | None:
        with self._inbox_lock:
            return self._inbox.popleft() if self._inbox else None

    def _call_back(self, event: Event) -> None:
        began = time.monotonic()
        if self._callback and not self.callback_failed:
            try:
                self._callback(event)
            except Exception:
                self.callback_failed = True
                raise
        self._called_at = time.monotonic()
        self._rests_until = self._called_at + _REST_FACTOR * (self._called_at - began)

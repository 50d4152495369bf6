"""The channel between a running command and its caller: events go out, and a request to stop comes in."""

import contextlib
import math
import sys
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from fetchsafe.core.faults import Fault
from fetchsafe.core.units import human_duration

if TYPE_CHECKING:
    import anyio
    from anyio.from_thread import BlockingPortal

TICK = 0.1
"""Seconds between two progress reports of a check."""
_HEARTBEAT = 0.5
"""After this many seconds without an event, the callback gets the last report again, and so a chance to cancel."""
_LONGEST_WAIT = TICK if sys.platform == "win32" else 1.0
"""Windows delivers Ctrl-C only between waits, so its waits are short."""
_REST_FACTOR = 9
"""A callback that runs on the working thread rests nine times as long as it ran, and so takes a tenth of the time."""
_RATE_CREDIT = 0.25
"""A rate limit makes up for at most this many idle seconds, so a pause is not followed by a long burst."""


@dataclass(frozen=True)
class ActiveFile:
    """One of the files that are being worked on."""

    path: str
    done: int
    total: int


@dataclass(frozen=True)
class Progress:
    """How far a phase has got, in bytes and in files."""

    phase: Literal["listing", "hashing", "downloading"]
    """In the phase `listing`, the endpoint is being asked for the file list, and every number is 0."""
    done: int
    total: int
    files_done: int
    files_total: int
    moved: int
    """Bytes read or received in this phase. Unlike `done`, it leaves out what was resumed, so speed comes from it."""
    active: tuple[ActiveFile, ...] = ()


@dataclass(frozen=True)
class Notice:
    """A line for the user."""

    kind: Literal["info", "warning", "retry", "wait"]
    message: str


Event = Progress | Notice
OnEvent = Callable[[Event], object]


class Stopped(BaseException):
    """Unwinds a thread whose command has been cancelled."""


class Monitor:
    """Queues events from any thread, and runs the progress callback on the thread that created the monitor.

    A blocking caller runs the callback inside `emit` and `deliver_until`. An async caller passes a `portal` to its
    event loop, and awaits `deliver_on_loop`.
    """

    def __init__(self, callback: OnEvent | None, portal: "BlockingPortal | None" = None) -> None:
        self.stop = threading.Event()
        """Set to cancel the command. Its threads then raise Stopped at their next `check`."""
        self.callback_failed = False
        self.restate: Callable[[Progress], Progress] | None = None
        """Set by a command of several downloads, to turn the progress of each into that of all."""
        self.latest: Progress | None = None
        """The last progress report, also where there is no callback."""
        self._callback, self._portal = callback, portal
        self._callers_thread = threading.get_ident()
        self._queue: deque[Event] = deque()
        self._queue_lock = threading.Lock()
        self._woken: threading.Event | anyio.Event = threading.Event()
        self._last_report = Progress("listing", 0, 0, 0, 0, 0)
        self._called_at, self._rests_until = time.monotonic(), 0.0
        self._said: set[str] = set()
        self._read_pacer: Pacer | None = None
        self._pacer_lock = threading.Lock()

    # For the command: sending events

    def emit(self, event: Event) -> None:
        if isinstance(event, Progress):
            self.latest = event
        if self._callback is None:
            return
        if self.restate and isinstance(event, Progress):
            event = self.restate(event)
        self._enqueue(event)
        self.wake()
        is_midway = isinstance(event, Progress) and event.done < event.total
        if not (is_midway and time.monotonic() < self._rests_until):
            self.deliver()

    def say(self, kind: Literal["info", "warning", "retry", "wait"], message: str) -> None:
        self.emit(Notice(kind, message))

    def say_once(self, kind: Literal["info", "warning", "retry", "wait"], message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self.say(kind, message)

    def _enqueue(self, event: Event) -> None:
        """Queue an event. A report replaces a queued report of the same phase, so a slow callback skips reports."""
        with self._queue_lock:
            if isinstance(event, Progress):
                if self._last_report.phase == event.phase and self._last_report in self._queue:
                    self._queue.remove(self._last_report)
                self._last_report = event
            self._queue.append(event)

    # For the command: stopping and pausing

    def check(self) -> None:
        """Raise Stopped if the command has been cancelled."""
        if self.stop.is_set():
            raise Stopped

    def sleep(self, seconds: float) -> None:
        """Block this thread, and raise Stopped as soon as the command is cancelled."""
        while seconds > 0:
            self.stop.wait(min(seconds, _LONGEST_WAIT))
            self.check()
            seconds -= _LONGEST_WAIT

    def cap_reading(self, bytes_per_second: int) -> None:
        """Limit the rate at which a check reads files. 0 is no limit."""
        self._read_pacer = Pacer(bytes_per_second) if bytes_per_second else None

    def pace_reading(self, count: int) -> None:
        """Call after each read of a file under check. Pauses for as long as the rate limit requires."""
        self.check()
        if self._read_pacer:
            with self._pacer_lock:
                pause = self._read_pacer.pause_after(count)
            self.sleep(pause)

    # For the caller: running the callback

    def runs_callback_here(self) -> bool:
        """Whether this thread is a blocking caller's."""
        return self._portal is None and threading.get_ident() == self._callers_thread

    def deliver(self) -> None:
        """On a blocking caller's thread, pass the queued events to the callback. Elsewhere, do nothing."""
        while self.runs_callback_here() and (event := self._dequeue()):
            self._call_back(event)

    def deliver_until(self, is_done: Callable[[], bool]) -> None:
        """Block, and deliver events as they come. Whoever makes `is_done` true must then call `wake`."""
        self._woken = woken = threading.Event()
        while not is_done():
            if event := self._dequeue() or self._heartbeat():
                self._call_back(event)
            else:
                woken.wait(min(self._seconds_to_heartbeat(), _LONGEST_WAIT))
                woken.clear()
        self.deliver()

    async def deliver_on_loop(self, is_done: Callable[[], bool]) -> None:
        """`deliver_until` for an async caller. It awaits what the callback returns."""
        import anyio

        while self._callback and not self.callback_failed and (self._queue or not is_done()):
            if event := self._dequeue() or self._heartbeat():
                with self._timing_callback():
                    if isinstance(result := self._callback(event), Awaitable):
                        await result
            else:
                self._woken = woken = anyio.Event()
                with anyio.move_on_after(self._seconds_to_heartbeat()):
                    await woken.wait()

    def wake(self) -> None:
        """End the wait in `deliver_until` or `deliver_on_loop`. Raises Stopped if an async caller has left."""
        if self._portal is None or threading.get_ident() == self._callers_thread:
            self._woken.set()
            return
        from concurrent.futures import CancelledError

        try:
            self._portal.call(self.wake)
        except (RuntimeError, CancelledError):
            raise Stopped from None

    def _dequeue(self) -> Event | None:
        with self._queue_lock:
            return self._queue.popleft() if self._queue else None

    def _heartbeat(self) -> Progress | None:
        return self._last_report if self._seconds_to_heartbeat() <= 0 else None

    def _seconds_to_heartbeat(self) -> float:
        return self._called_at + _HEARTBEAT - time.monotonic()

    def _call_back(self, event: Event) -> None:
        with self._timing_callback():
            if self._callback and not self.callback_failed:
                self._callback(event)

    @contextlib.contextmanager
    def _timing_callback(self) -> Iterator[None]:
        """Note how long one call of the callback took, or that it raised."""
        began = time.monotonic()
        try:
            yield
        except Exception:
            self.callback_failed = True
            raise
        self._called_at = time.monotonic()
        self._rests_until = self._called_at + _REST_FACTOR * (self._called_at - began)


class Pacer:
    """One rate limit for several readers. It tells each how long to pause after a read."""

    def __init__(self, bytes_per_second: int) -> None:
        self._rate = bytes_per_second
        self._paid_until: float | None = None

    @property
    def is_holding_back(self) -> bool:
        """Whether the limit, and not the source, is what sets the speed now."""
        return self._paid_until is not None and self._paid_until > time.monotonic() - _RATE_CREDIT

    def pause_after(self, count: int) -> float:
        now = time.monotonic()
        start = now if self._paid_until is None else max(self._paid_until, now - _RATE_CREDIT)
        self._paid_until = start + count / self._rate
        return max(self._paid_until - now, 0)


def waiting_notice(name: str, fault: Fault, lasted: float, limit: float) -> str:
    """The line that tells the user of an outage that is being waited out."""
    since = time.strftime("%H:%M:%S", time.localtime(time.time() - lasted))
    how_long = "until it is back" if limit == math.inf else f"for up to {human_duration(limit)}; see --retry-for"
    return f"{name} has been failing since {since} ({fault.detail}); waiting {how_long}"

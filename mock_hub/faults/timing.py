"""Answers that come late, slowly or never."""

import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from mock_hub.faults.streams import Point, has_body, interrupted
from mock_hub.messages import Request, Response
from mock_hub.rules import ROUTES, Fault, Stage

_PIECES_A_SECOND = 50
# Oversleeping is made up for, but only by this much: an idle link saves up no burst.
_CATCH_UP_SECONDS = 0.05


def latency(seconds: float) -> Fault:
    """Wait before each answer."""
    return Fault("latency", Stage.DELAY, lambda request, _: request.pause(seconds), ROUTES)


def silence(seconds: float = math.inf) -> Fault:
    """Take the request and send nothing, not even headers."""
    return Fault("silence", Stage.DELAY, lambda request, _: request.pause(seconds))


def stall(
    after: int | float = 0.5,
    *,
    at: int | float | None = None,
    seconds: float = math.inf,
    until: threading.Event | None = None,
) -> Fault:
    """Go silent in the middle of the body: for good, for some `seconds`, or `until` an event is set."""
    point = Point(after, at)

    def strike(request: Request, response: Response) -> None:
        def wait() -> None:
            if until is None:
                request.pause(seconds)
                return
            while not until.is_set():
                request.pause(0.02)

        response.body = interrupted(response.body, point.within(response), wait)

    return Fault("stall", Stage.DELIVER, strike, applies=point.is_reached)


def late_body(seconds: float) -> Fault:
    """Send the headers at once and the body later, as a proxy does that scans it first."""
    return replace(stall(0, seconds=seconds), name="late_body")


def bursts(size: int, gap: float) -> Fault:
    """Send `size` bytes at full speed, then nothing for `gap` seconds, and so on."""

    def in_bursts(body: Iterable[bytes], pause: Callable[[float], None]) -> Iterator[bytes]:
        left = size
        for chunk in body:
            while chunk:
                if not left:
                    pause(gap)
                    left = size
                piece, chunk = chunk[:left], chunk[left:]
                left -= len(piece)
                yield piece

    def strike(request: Request, response: Response) -> None:
        response.body = in_bursts(response.body, request.pause)

    return Fault("bursts", Stage.DELIVER, strike, applies=has_body)


class _Link:
    def __init__(self, rate: float) -> None:
        self._rate = rate
        self._lock = threading.Lock()
        self._free_at: float | None = None

    def carry(self, body: Iterable[bytes], pause: Callable[[float], None]) -> Iterator[bytes]:
        step = max(1, int(self._rate / _PIECES_A_SECOND))
        for chunk in body:
            for start in range(0, len(chunk), step):
                piece = chunk[start : start + step]
                pause(self._reserve(len(piece)))
                yield piece

    def _reserve(self, count: int) -> float:
        """Book the link's next free time, and return how long until that is over."""
        with self._lock:
            now = time.monotonic()
            start = now if self._free_at is None else max(self._free_at, now - _CATCH_UP_SECONDS)
            self._free_at = start + count / self._rate
            return self._free_at - now


def throttle(rate: float, *, shared: bool = False) -> Fault:
    """Cap each connection, or all of them together, at so many bytes a second."""
    common = _Link(rate)
    return _paced("throttle", lambda: common if shared else _Link(rate))


def trickle(rate: float = 100) -> Fault:
    """Keep the connection barely alive, so that no read timeout fires."""
    return _paced("trickle", lambda: _Link(rate))


def _paced(name: str, link: Callable[[], _Link]) -> Fault:
    def strike(request: Request, response: Response) -> None:
        response.body = link().carry(response.body, request.pause)

    return Fault(name, Stage.DELIVER, strike, applies=has_body)

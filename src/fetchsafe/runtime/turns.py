"""Threads that work on small files take turns: passing the GIL between cores costs more than their system calls do.

A turn only saves time, and guards nothing. If the turns last longer than the process computes, their holders are
blocking, as on a network disk. Working side by side is then faster, so turns are suspended for a while.
"""

import contextlib
import threading
import time
from collections.abc import Iterator

from fetchsafe.core.units import KIB

_SMALL_FILE = 64 * KIB
_REVIEW_AFTER = 0.2
_BUSY_SHARE = 0.85
_SUSPENSION = 2.0


class Turns:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holder: int | None = None
        self._taken_at = self._held_for = self._suspended_until = 0.0
        self._computed = time.process_time()

    @contextlib.contextmanager
    def taken_for(self, file_size: int) -> Iterator[None]:
        if file_size <= _SMALL_FILE:
            self._take()
        try:
            yield
        finally:
            self._give_up()

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """Around anything that is expected to block."""
        was_held = self._give_up()
        yield
        if was_held:
            self._take()

    @property
    def are_suspended(self) -> bool:
        return time.monotonic() < self._suspended_until

    def _take(self) -> None:
        if self.are_suspended:
            return
        if not self._lock.acquire(timeout=_REVIEW_AFTER):
            self._suspended_until = time.monotonic() + _SUSPENSION
            return
        self._holder, self._taken_at = threading.get_ident(), time.monotonic()
        if not self._held_for:
            self._computed = time.process_time()

    def _give_up(self) -> bool:
        if self._holder != threading.get_ident():
            return False
        now = time.monotonic()
        self._held_for += now - self._taken_at
        if self._held_for >= _REVIEW_AFTER:
            if time.process_time() - self._computed < _BUSY_SHARE * self._held_for:
                self._suspended_until = now + _SUSPENSION
            self._held_for = 0.0
        self._holder = None
        self._lock.release()
        return True


# One for the process, like the GIL.
TURNS = Turns()

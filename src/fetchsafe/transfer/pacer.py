"""One bucket that caps all connections together."""

import threading
import time
from collections.abc import Callable

from fetchsafe.runtime.monitor import TICK

# Unused time is made up for only this far back, so a pause is not followed by a long burst.
_CREDIT = 0.25


class Pacer:
    def __init__(self, bytes_per_second: int) -> None:
        self._rate = bytes_per_second
        self._paid_until: float | None = None
        self._lock = threading.Lock()

    @property
    def is_holding_back(self) -> bool:
        return self._paid_until is not None and self._paid_until > time.monotonic() - _CREDIT

    def pay(self, count: int, check: Callable[[], None]) -> None:
        with self._lock:
            now = time.monotonic()
            start = now if self._paid_until is None else max(self._paid_until, now - _CREDIT)
            self._paid_until = until = start + count / self._rate
        while (left := until - time.monotonic()) > 0:
            check()
            time.sleep(min(left, TICK))

"""The user's rate limit."""

import time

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

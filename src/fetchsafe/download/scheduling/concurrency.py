"""How many connections to use: a hill climb on throughput.

The count doubles for as long as that pays. Then it rests, and now and then tries half or double. Half is kept if it
is no slower, which is how a saturated link ends up with few connections.
"""

from fetchsafe.core.units import KIB

START = 8
_FLOOR_PER_SOURCE = 2
_WORTH_DOUBLING = 1.25
_NO_SLOWER = 0.97
_BRIEF_WINDOW = 0.2
_LONG_WINDOW = 1.0
# For each connection in a window. Bytes arrive in lumps, and a few lumps make no rate.
_LEAST_WORK = 128 * KIB
_REST = 3.0


class Concurrency:
    """Keeps `limit`, the number of connections to use now."""

    def __init__(self, ceiling: int, start: int = START, sources: int = 1) -> None:
        self.ceiling = ceiling
        self.sources = sources
        self.limit = min(start, ceiling)
        self._before_trial: tuple[int, float] | None = None
        self._window: tuple[float, int] | None = None
        self._not_before = 0.0
        self._upward = True
        self._errors: list[float] = []

    def observe(self, now: float, work_done: int, busy: int, latency: float) -> None:
        """`work_done` only grows. `busy` connections are in use."""
        if now < self._not_before or not self.limit * 3 // 4 <= busy <= self.limit:
            self._window = None
            return
        if self._window is None:
            self._window = now, work_done
            return
        since, work_then = self._window
        # Halving the connections changes the rate only a little, so that trial is measured for longer.
        shortest = _BRIEF_WINDOW if self._upward else _LONG_WINDOW
        if now - since < min(max(shortest, 4 * latency), 5) or work_done - work_then < self.limit * _LEAST_WORK:
            return
        rate = (work_done - work_then) / (now - since)
        if self._before_trial:
            old_limit, old_rate = self._before_trial
            if rate < old_rate * (_WORTH_DOUBLING if self._upward else _NO_SLOWER):
                # A brief window may have held little but the new connections' handshakes.
                if now - since >= _LONG_WINDOW:
                    self._rest(now, old_limit, upward=not self._upward)
                return
        trial = min(self.limit * 2, self.ceiling) if self._upward else self._half()
        if trial == self.limit:
            self._rest(now, trial, upward=not self._upward)
            return
        self._before_trial, self._window = (self.limit, rate), None
        self.limit = trial
        # New connections need a handshake and an answer before they count.
        self._not_before = now + min(0.1 + 2 * latency, 5)

    def refused(self, now: float, *, rate_limited: bool) -> None:
        """A request failed outright. One failure is noise; a rate limit, or several at once, means too many."""
        self._errors = [*(moment for moment in self._errors if now - moment < 1), now]
        if len(self._errors) == (1 if rate_limited else max(self.limit // 4, 2)):
            self._rest(now, max(self.limit // 2, 1) if rate_limited else self._half(), upward=True)

    def _half(self) -> int:
        return max(self.limit // 2, min(_FLOOR_PER_SOURCE * self.sources, self.limit))

    def _rest(self, now: float, limit: int, *, upward: bool) -> None:
        self.limit, self._upward = limit, upward
        self._before_trial = self._window = None
        self._not_before = now + _REST

"""Whether cutting a slow lease short is worth it. That is only ever an optimisation, so it is kept on a budget.

A cut loses the bytes in flight, and a link that delivers in bursts looks slow between them. So all cuts together may
cost a small share of the download, and once replacements have proved no faster, no more is expected of the next.
"""

import math
from collections import deque

from fetchsafe.core.units import KIB
from fetchsafe.download.scheduling.leases import Lease

_WASTE_SHARE = 0.04
# A connection with so little in flight is barely alive, and is worth replacing whatever has been spent.
_TRICKLE = 4 * KIB
_ENOUGH_TRIALS = 4
_TRIAL_COUNTS_FOR = 60.0


class Replacements:
    """Keeps account of what cuts have cost, and of how fast the leases were that took over."""

    def __init__(self) -> None:
        self._wasted = 0
        self._trials: deque[Lease] = deque(maxlen=2 * _ENOUGH_TRIALS)

    def pay(self, in_flight: int, download_size: int, repeated: int = 0) -> bool:
        """Book a cut, or return False if it is too dear. `repeated` bytes would have to be read again."""
        if in_flight > _TRICKLE and self._wasted + in_flight + repeated > download_size * _WASTE_SHARE:
            return False
        self._wasted += in_flight + repeated
        return True

    def add_trial(self, replacement: Lease) -> None:
        self._trials.append(replacement)

    def best_rate(self, now: float) -> float:
        """The most that a replacement can be expected to deliver, going by the latest ones."""
        recent = (lease for lease in self._trials if now - lease.issued_at < _TRIAL_COUNTS_FOR)
        # One that ended before it could be measured was fast.
        rates = [
            math.inf if lease.rate is None else lease.rate
            for lease in recent
            if lease.rate is not None or not lease.remaining
        ]
        return max(rates) if len(rates) >= _ENOUGH_TRIALS else math.inf

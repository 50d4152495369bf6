"""What a failed or a slow lease costs: a pause, a time left out, a long wait, a replacement, or the end.

A cut loses the bytes in flight, and a link that delivers in bursts looks slow between them. So all cuts together may
cost a small share of the download, and once replacements have proved no faster, no more is expected of the next.
"""

import math
from collections import deque
from collections.abc import Collection
from random import Random

from fetchsafe.core.faults import Backoff, Fault, Outage
from fetchsafe.core.units import KIB, human_duration
from fetchsafe.download.scheduling.leases import Lease, SourceState
from fetchsafe.runtime.tuning import Tuning

_FAILURES_IN_A_ROW = 3
_LACKS_THE_REPO = ("no-repo", "no-revision", "gated", "certificate")
RANGE_FAULTS = 3
# A source that loses this many files in a row is down: the rest of a large repo need not each find that out.
_FILES_LOST = 100
_WASTE_SHARE = 0.04
# A connection with so little in flight is barely alive, and is worth replacing whatever has been spent.
_TRICKLE = 4 * KIB
_ENOUGH_TRIALS = 4
_TRIAL_COUNTS_FOR = 60.0


class Failures:
    """Spends the budgets of routes and sources. `sources` and `leases` are the scheduler's own."""

    def __init__(
        self,
        sources: list[SourceState],
        leases: Collection[Lease],
        jitter: Random,
        tuning: Tuning,
        retry_for: float | None,
    ) -> None:
        self._sources, self._leases, self._jitter, self._tuning = sources, leases, jitter, tuning
        self._retry_for = retry_for
        self.productive_seconds = 0.0

    def needs_probe(self, lease: Lease, fault: Fault) -> bool:
        """Whether `charge` would take this for an outage, although a file that fails again may be failing alone."""
        is_repeated = lease.route.backoff.failures > 0 and not lease.stored
        return is_repeated and not fault.slows_everyone and self._outage_limit(lease, fault) > 0

    def charge(self, lease: Lease, now: float, fault: Fault, source_is_up: bool | None) -> None:
        """`source_is_up` is what a probe found just after the fault, if one was made."""
        source = self._sources[lease.source]
        if (fault.kind in ("stalled", "slow") or not lease.stored) and not lease.is_crowded_out:
            self._count_failure(source, now, fault)
        self._learn_about_route(lease, fault)
        # Replacing a slow connection was our own choice, and progress forgives a fault.
        if fault.kind == "slow" or (lease.stored and not (fault.final or fault.slows_everyone)):
            return
        if fault.kind == "stalled" and lease.timeout == "full":
            source.full_wait = "tried"
        if source_is_up or not fault.could_not_connect:
            source.failed_connects = 0
        elif source_is_up is False or not fault.cdn:  # files that need no CDN are not held up for a blocked one
            source.failed_connects += 1
        fails_alone = source_is_up and not fault.is_upstream_out
        if fails_alone:  # only a byte stops the outage's clock, or faults of both kinds in turn would never end
            source.down, source.silent_for = None, 0.0
        if not fails_alone and (limit := self._outage_limit(lease, fault)):
            self._wait_out(lease, now, fault, limit)
        else:
            self._spend_patience(lease, now, fault)

    def _learn_about_route(self, lease: Lease, fault: Fault) -> None:
        route = lease.route
        if fault.kind in ("stalled", "slow") and lease.source == lease.file.only:
            route.passed_over |= all(other.revoked for other in lease.file.leases)
        # Requests that were already on their way belong to the failure that was counted.
        is_news = lease.issued_at >= route.backoff.counted_at
        if fault.kind == "stalled" and not lease.stored:
            route.silences += is_news
        if lease.is_stream:
            route.mode = "untried"
        elif fault.kind == "bad-range" and is_news:
            route.range_faults += 1
            if route.range_faults >= RANGE_FAULTS:
                route.mode = "stream"

    def _outage_limit(self, lease: Lease, fault: Fault) -> float:
        """How long to wait if this fault is an outage of the source. 0 if the usual patience applies."""
        limit = self._tuning.outage_limit(self._retry_for, has_delivered=self._sources[lease.source].has_delivered)
        return limit if limit > self._tuning.patience and fault.may_pass_within(limit) else 0

    def _wait_out(self, lease: Lease, now: float, fault: Fault, limit: float) -> None:
        """No file is given up, until the source has sent nothing at all for `limit` seconds."""
        source, tuning = self._sources[lease.source], self._tuning
        outage = source.outage = source.outage or Outage()
        planned = max(source.backoff.not_before - (outage.counted_at or now), 0)
        outage.count(now, lease.issued_at, planned + tuning.longest_patience)
        backoffs = [] if fault.slows_everyone else [lease.route.backoff]
        if fault.slows_everyone or source.is_unreachable:
            backoffs.append(source.backoff)
        for backoff in backoffs:
            self._back_off(backoff, lease, now, fault)
            backoff.spent = 0  # the patience is kept for faults that waiting cannot cure
        pause = fault.wait or 0
        if outage.lasted + pause > limit and self._may_give_up(lease, fault):
            detail = f"{fault.detail}; gave up after {human_duration(outage.lasted)} without a byte"
            source.dead = Fault(fault.kind, detail, hint=fault.hint, error=fault.error)
        elif outage.lasted > tuning.patience:
            source.down = fault
            pause = max(pause, outage.pause(limit, tuning.outage_pause, self._jitter))
        source.backoff.not_before = max(source.backoff.not_before, now + pause)

    def _spend_patience(self, lease: Lease, now: float, fault: Fault) -> None:
        route, source = lease.route, self._sources[lease.source]
        patience, longest_silence, is_final = self._patience_for(fault)
        if fault.kind == "stalled":
            source.silent_for += min(now - max(lease.issued_at, source.silence_counted_at), self._tuning.patience)
            source.silence_counted_at = now
            if source.silent_for > longest_silence and self._may_give_up(lease, fault):
                source.dead = fault
        if fault.slows_everyone:
            if not is_final:
                self._back_off(source.backoff, lease, now, fault)
                source.backoff.not_before = max(source.backoff.not_before, now + (fault.wait or 0))
            if is_final or source.backoff.exhausted(patience):
                source.dead = fault
            return
        if source.is_unreachable:
            self._back_off(source.backoff, lease, now, fault)
            if source.backoff.exhausted(patience) and not self._leases and self._may_give_up(lease, fault):
                source.dead = fault
        self._back_off(route.backoff, lease, now, fault)
        stream_is_next = route.mode == "stream" and not lease.is_stream
        is_spent = route.backoff.exhausted(patience) and not stream_is_next and self._may_give_up(lease, fault)
        if (is_final or is_spent) and not route.dead:
            route.dead = fault
            source.files_lost += 1
            source.has_lost_any = True
            if source.files_lost >= _FILES_LOST:
                source.dead = fault

    def _patience_for(self, fault: Fault) -> tuple[float, float, bool]:
        """The seconds that a file may fail, the seconds that a source may be silent, and whether to stop at once."""
        tuning, retry_for = self._tuning, self._retry_for
        if retry_for is None or not fault.may_pass_within(math.inf):
            # A download that has run well for long is worth waiting longer for.
            patience = min(tuning.patience + self.productive_seconds, tuning.longest_patience)
            return patience, tuning.silent_patiences * patience, fault.final
        # A backoff counts its next pause as spent, and the user's time is not to be cut short by that.
        patience = retry_for + min(retry_for, tuning.longest_pause)
        is_final = fault.final or not fault.may_pass_within(max(retry_for, tuning.longest_pause))
        return patience, max(retry_for, 2 * tuning.silence), is_final

    def _back_off(self, backoff: Backoff, lease: Lease, now: float, fault: Fault) -> None:
        """Requests that were already on their way belong to the failure that was counted."""
        if lease.issued_at >= backoff.counted_at:
            backoff.fail(now, min(now - lease.issued_at, self._tuning.patience), fault.wait, self._jitter, self._tuning)

    def _may_give_up(self, lease: Lease, fault: Fault) -> bool:
        """Our own short timeouts fail no download: if only they have run out, the next try gets the user's."""
        source = self._sources[lease.source]
        if fault.kind != "stalled" or lease.timeout == "brief" or source.full_wait == "tried":
            return True
        source.full_wait = "due"
        return False

    def _count_failure(self, source: SourceState, now: float, fault: Fault) -> None:
        source.failures += _FAILURES_IN_A_ROW if fault.kind in _LACKS_THE_REPO else 1
        if not source.times_left_out:
            source.complaint = fault.detail
        rivals = [other for other in self._sources if other is not source and not other.dead]
        if (
            source.failures >= _FAILURES_IN_A_ROW
            and source.left_out_until <= now
            and any(r.left_out_until <= now for r in rivals)
        ):
            source.left_out_until = now + self._tuning.left_out_for * 2 ** min(source.times_left_out, 6)
            source.times_left_out += 1


class Replacements:
    """Keeps account of what cuts have cost, and of how fast the leases were that took over."""

    def __init__(self) -> None:
        self._wasted = 0
        self._trials: deque[Lease] = deque(maxlen=2 * _ENOUGH_TRIALS)

    def pay(self, in_flight: int, download_size: int, repeated: int = 0) -> bool:
        """Count the bytes that cutting a lease wastes, or return False if too many. `repeated` ones are read again."""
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

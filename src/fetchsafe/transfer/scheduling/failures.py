"""What a failed lease costs its route and its source: a pause, a time left out, or the end."""

from collections.abc import Collection
from random import Random

from fetchsafe.core.faults import Fault
from fetchsafe.runtime.tuning import Tuning
from fetchsafe.transfer.scheduling.leases import Lease, SourceState

_FAILURES_IN_A_ROW = 3
_LACKS_THE_REPO = ("no-repo", "no-revision", "gated", "certificate")
RANGE_FAULTS = 3
# A source that loses this many files in a row is down: the rest of a large repo need not each find that out.
_FILES_LOST = 100


class Failures:
    """Spends the budgets of routes and sources. `sources` and `leases` are the scheduler's own."""

    def __init__(self, sources: list[SourceState], leases: Collection[Lease], jitter: Random, tuning: Tuning) -> None:
        self._sources, self._leases, self._jitter, self._tuning = sources, leases, jitter, tuning
        self.productive_seconds = 0.0

    def charge(self, lease: Lease, now: float, fault: Fault) -> None:
        route, source = lease.route, self._sources[lease.source]
        # A download that has run well for long is worth waiting longer for.
        patience = min(self._tuning.patience + self.productive_seconds, self._tuning.longest_patience)
        took = min(now - lease.issued_at, self._tuning.patience)
        if (fault.kind in ("stalled", "slow") or not lease.stored) and not lease.is_crowded_out:
            self._count_failure(source, now, fault)
        if fault.kind in ("stalled", "slow") and lease.source == lease.file.only:
            route.passed_over |= all(other.revoked for other in lease.file.leases)
        if fault.kind == "slow":
            route.mode = "untried" if lease.is_stream else route.mode
            return  # replacing it was our choice, so it brings nothing nearer to being given up
        # Requests that were already on their way belong to the failure that was counted.
        is_news = lease.issued_at >= route.backoff.counted_at
        if fault.kind == "stalled" and not lease.stored:
            route.silences += is_news
            source.silent_for += took / (1 + sum(other.source == lease.source for other in self._leases))
            if source.silent_for > self._tuning.silent_patiences * patience:
                source.dead = fault
        if lease.is_stream:
            route.mode = "untried"
        elif fault.kind == "bad-range" and is_news:
            route.range_faults += 1
            if route.range_faults >= RANGE_FAULTS:
                route.mode = "stream"
        if fault.slows_everyone:
            if not fault.final:
                if lease.issued_at >= source.backoff.counted_at:
                    source.backoff.fail(now, took, fault.wait, self._jitter, self._tuning)
                source.backoff.not_before = max(source.backoff.not_before, now + (fault.wait or 0))
            if fault.final or source.backoff.exhausted(patience):
                source.dead = fault
            return
        if lease.stored and not fault.final:
            return
        if is_news:
            route.backoff.fail(now, took, None, self._jitter, self._tuning)
        stream_is_next = route.mode == "stream" and not lease.is_stream
        if (fault.final or (route.backoff.exhausted(patience) and not stream_is_next)) and not route.dead:
            route.dead = fault
            source.files_lost += 1
            source.has_lost_any = True
            if source.files_lost >= _FILES_LOST:
                source.dead = fault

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

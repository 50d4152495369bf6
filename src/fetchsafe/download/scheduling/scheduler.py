"""Who fetches which bytes, from where, and when to give up. No I/O and no clock: the caller passes the time.

Every missing byte of a file is either free or in exactly one lease. `lease` lends the lowest free bytes of the oldest
file, so that the hasher can follow close behind. A connection takes bytes out of its lease with `accept`, reports them
on disk with `stored`, and ends with `release`, which frees whatever it did not read. So a failure never costs more
than the bytes that had not arrived.

A route (a file and a source) gets a single lease until it has answered, and again while it is failing. That first
request resolves the URL for the others and shows whether the source honours Range. One that keeps mishandling Range is
read as a stream, past what is held; since that is dear, Range gets another chance whenever the stream breaks.

A lease that stored a byte forgives its route's failures; one that stored none spends the route's budget. Bytes are
finite and so are budgets, so every file ends: complete, or failed once all its routes are dead. An outage is waited out
instead, for the source as a whole and up to a limit of its own, unless a probe shows that the source is up.

Slowness is relative. `review` revokes a lease that is far slower than its peers, and an idle connection takes the far
part of the lease that would finish last. A link that is slow everywhere has no slow leases. A lease is judged only from
its first byte on, and a revoked one spends no budget: no choice of ours can fail a file.

Only the sources in the best standing are asked. A file that is pinned to one source, to trace wrong bytes, moves to a
fallback as soon as that one's standing is better. The source that it left is marked, so the pin does not swing back.
"""

from collections import deque
from random import Random
from statistics import median_high
from typing import Literal

from fetchsafe.core.faults import LONGEST_WAIT, Fault
from fetchsafe.core.ranges import Span
from fetchsafe.core.units import KIB
from fetchsafe.download.scheduling.failures import RANGE_FAULTS, Failures, Replacements
from fetchsafe.download.scheduling.leases import FileSchedule, Lease, SourceState, Standing
from fetchsafe.runtime.tuning import Tuning

_LEASE_SECONDS = 1.5
_JUST_NOW = 2.0
_USUAL_CONNECTIONS = 32
# Longer than any pause that we choose ourselves.
_LONG_PAUSE = 10.0


def _upper_quartile(values: list[float]) -> float:
    return sorted(values)[len(values) * 3 // 4] if values else 0.0


class Scheduler:
    """Lends byte ranges of files to connections, and keeps account of how each source is doing."""

    def __init__(
        self,
        sources: int,
        jitter: Random,
        tuning: Tuning,
        rate_limit: int = 0,
        per_file: int = 0,
        retry_for: float | None = None,
    ) -> None:
        """`per_file` caps the leases of one file. For it and for `rate_limit`, 0 is no cap."""
        self.sources = [SourceState() for _ in range(sources)]
        self.files: dict[FileSchedule, None] = {}
        self.leases: dict[Lease, None] = {}
        self.settled: deque[FileSchedule] = deque()
        """Files that have left the schedule, complete or failed, for the caller to collect."""
        self.backlog = 0
        """Bytes of the files that have not been added yet."""
        self._failures = Failures(self.sources, self.leases, jitter, tuning, retry_for)
        self._replacements = Replacements()
        self._added_bytes = 0
        self._tuning = tuning
        # A server sends a whole lease as fast as it can, so under a rate limit leases are small.
        self._largest_lease = (
            min(max(rate_limit // 4, 64 * KIB), tuning.largest_lease) if rate_limit else tuning.largest_lease
        )
        self._per_file = per_file
        self._recent_rates: deque[float] = deque(maxlen=9)
        self._finished: deque[tuple[float, float, int]] = deque(maxlen=32)
        """For the latest leases that ran to their end: when, how fast, and how many were out then."""

    def add_source(self) -> SourceState:
        """The caller gives each file a route to it."""
        self.sources.append(SourceState())
        return self.sources[-1]

    def add(self, file: FileSchedule) -> None:
        self.files[file] = None
        self._added_bytes += file.free.total
        self._settle(file)

    def lease(self, now: float, connections: int, *, idle_only: bool = False) -> Lease | None:
        """Lend the lowest free bytes that some source can serve now; with `idle_only`, one that has no lease."""
        for file in self.files:
            if file.free.total and (source := self._choose_source(file, now, idle_only)) is not None:
                start, end = next(iter(file.free))
                if not (file.in_one_piece or file.routes[source].mode == "stream"):
                    # Where each request may wait long for its first byte, one request should bring much.
                    may_be_late = file.routes[source].silences and not file.routes[source].has_delivered
                    length = self._largest_lease if may_be_late else self._lease_length(source, connections)
                    if end - start > length * 3 // 2:
                        end = start + length
                file.free.remove(start, end)
                return self._issue(file, source, start, end, now)
        return None

    def share(self, now: float, *, idle_only: bool = False) -> Lease | None:
        """Give an idle connection the far part of the lease that would finish last."""
        slow = [
            lease for lease in self.leases if lease.rate is not None and lease.remaining >= self._tuning.smallest_lease
        ]
        for slower in sorted(slow, key=self._seconds_left, reverse=True):
            file = slower.file
            if slower.revoked or slower.waits_for_us or file.in_one_piece or slower.route.mode != "ranges":
                continue
            source = self._choose_source(file, now, idle_only)
            if source is None or file.routes[source].mode == "stream":
                continue
            latency, slow_rate = self.sources[source].latency, slower.rate or 1.0
            # Cutting a lease short costs its connection and the bytes in flight, so it has to win real time.
            if self._seconds_left(slower) < 0.6 + max(4 * latency, slower.first_byte_wait):
                return None
            new_rate = max(self.sources[source].rate, slow_rate)
            kept = (
                (slower.remaining + max(2 * latency, slower.first_byte_wait) * new_rate)
                * slow_rate
                / (slow_rate + new_rate)
            )
            cut, end = max(slower.position + int(kept), slower.kept_until), slower.end
            if end - cut >= self._tuning.smallest_lease // 2 and self._pay(min(slower.in_flight, end - cut)):
                slower.end = cut
                return self._issue(file, source, cut, end, now)
        return None

    def paused_until(self, now: float) -> float:
        """With no lease out, the time before which none can be."""
        pauses = ((file.routes[index], self.sources[index]) for file in self.files for index in self.viable(file))
        return min((max(route.backoff.not_before, source.backoff.not_before) for route, source in pauses), default=now)

    def awaited_bytes(self, now: float) -> int:
        """Free bytes that will be lent as soon as a first answer, expected any moment, arrives."""
        probes = (
            lease
            for lease in self.leases
            if lease.file.free.total and lease.answered_at is None and now - lease.issued_at < 1
        )
        return sum(self.lendable(lease.file.free.total) for lease in probes if lease.route.mode == "untried")

    def lendable(self, free: int) -> int:
        """How many of one file's free bytes can go to connections other than its first."""
        return min(free, (self._per_file - 1) * self._tuning.first_lease // 2) if self._per_file else free

    def answered(self, lease: Lease, now: float, *, ignores_range: bool) -> None:
        lease.answered_at = now
        self.sources[lease.source].note_answer(now - lease.issued_at)
        route = lease.route
        if ignores_range:
            lease.is_stream, route.mode = True, "stream"
            route.range_faults = max(route.range_faults, RANGE_FAULTS - 1)
        elif route.mode == "untried":
            route.mode = "ranges"

    def widen(self, lease: Lease) -> None:
        """The body runs past the lease anyway: take the free bytes that follow it."""
        limit = lease.file.size if lease.is_stream else lease.position + self._largest_lease
        for start, end in lease.file.free.within(lease.end, limit):
            if start == lease.end:
                lease.file.free.remove(start, end)
                lease.end = end
            break

    def leap(self, lease: Lease) -> bool:
        """Move a stream that has read its lease on to the next free bytes that it will pass."""
        if lease.is_stream:
            for start, end in lease.file.free.within(lease.end, lease.file.size):
                lease.file.free.remove(start, end)
                lease.position, lease.end = start, end
                return True
        return False

    def accept(self, lease: Lease, offset: int, count: int) -> Span:
        """`count` bytes arrived from `offset` on. Returns the part of them that the lease may write."""
        lease.received += count
        start = lease.position
        if offset <= start:
            lease.position = max(start, min(offset + count, lease.end))
        return start, lease.position

    def stored(self, lease: Lease, span: Span) -> None:
        lease.file.held.add(*span)
        source = self.sources[lease.source]
        if not lease.stored:
            source.first_byte_wait = max(min(lease.first_byte_wait, LONGEST_WAIT), 0.9 * source.first_byte_wait)
        lease.stored += span[1] - span[0]
        source.note_byte()
        lease.route.backoff.forgive()
        lease.route.has_delivered = True

    def untroubled(self, now: float) -> list[int]:
        """The sources that may be asked for a small file without a lease."""
        return [
            index
            for index, state in enumerate(self.sources)
            if not (state.dead or state.down or state.failures)
            and max(state.backoff.not_before, state.left_out_until) <= now
        ]

    def delivered_whole(self, source: int, took: float) -> None:
        """A small file has come without a lease."""
        self.sources[source].note_answer(took)
        self.sources[source].note_byte()
        self._failures.productive_seconds += min(took, 60) / _USUAL_CONNECTIONS

    def failed_lease(self, file: FileSchedule, source: int, issued_at: float) -> Lease:
        """A lease for `release` to end, so that a request that failed without one is charged like any other."""
        start, end = next(iter(file.free))
        file.free.remove(start, end)
        lease = self._issue(file, source, start, end, issued_at)
        lease.received = lease.stored = file.held.total
        return lease

    def needs_probe(self, lease: Lease, fault: Fault) -> bool:
        """Whether the caller should find out if the source is up, and tell `release`."""
        return self._failures.needs_probe(lease, fault)

    def withdraw(self, file: FileSchedule) -> None:
        """Take a file that has no lease out of the schedule, as neither complete nor failed."""
        del self.files[file]
        self._added_bytes -= file.free.total

    def release(self, lease: Lease, now: float, fault: Fault | None, source_is_up: bool | None = None) -> None:
        """End a lease. `source_is_up` is what a probe found after `fault`, if one was made."""
        file, source = lease.file, self.sources[lease.source]
        del self.leases[lease]
        file.leases.remove(lease)
        file.free.add(lease.position, lease.end)
        if lease.revoked:
            file.taken_back.add(lease.position, lease.end)
        self._learn_from(lease, now, fault)
        if fault is None:
            source.failures = 0
        else:
            self._failures.charge(lease, now, fault, source_is_up)
            if source.down or source.is_unreachable or (fault.slows_everyone and not file.held):
                # To the back of the line, in case this file alone is being turned away.
                self.files[file] = self.files.pop(file)
        for affected in list(self.files) if source.dead else [file]:
            self._settle(affected)

    def review(self, now: float, *, held_back: bool = False) -> None:
        """Measure the leases, and revoke those that trickle while others are fast.

        `held_back`: the user's rate limit is what they wait for, so no other connection would do better.
        """
        for lease in self.leases:
            if not lease.received:
                lease.first_byte_wait = now - lease.issued_at
            if self._tuning.replaces_slow:
                lease.measure(now, min(max(0.25, 6 * self.sources[lease.source].latency), 5.0), self._tuning)
        rates = [lease.rate for lease in self.leases if lease.rate is not None]
        if held_back or not rates:
            return
        # If the link is the limit, each connection can expect only its share of what one had before.
        share_of_past = median_high(self._recent_rates or [0.0]) / len(self.leases)
        # Fast leases may end before they can be measured, which leaves only slow ones to compare.
        finished = [rate * min(out / len(self.leases), 1) for at, rate, out in self._finished if now - at < _JUST_NOW]
        expected = max(_upper_quartile(rates), _upper_quartile(finished), share_of_past)
        expected = min(expected, self._replacements.best_rate(now))
        for lease in self.leases:
            if lease.rate is None or lease.revoked:
                continue
            if lease.rate * self._tuning.slow_factor < expected and self._is_worth_replacing(lease, expected):
                lease.revoked, lease.is_crowded_out = True, self._keeps_up(lease.source, expected)
            elif len(self.sources) > 1 and self._is_outrun_by_a_stream(lease, now):
                lease.revoked = True

    def is_alive(self, file: FileSchedule, source: int) -> bool:
        return not (self.sources[source].dead or file.routes[source].dead)

    def viable(self, file: FileSchedule) -> list[int]:
        return [index for index in range(len(self.sources)) if self.is_alive(file, index)]

    def standing(self, file: FileSchedule, source: int, now: float) -> Standing:
        state = self.sources[source]
        is_away = state.backoff.not_before > now + _LONG_PAUSE
        return Standing(is_away, state.left_out_until > now, file.routes[source].passed_over)

    def distrust(self, source: int) -> None:
        self.sources[source].left_out_until = float("inf")

    def _learn_from(self, lease: Lease, now: float, fault: Fault | None) -> None:
        """Note what an ended lease shows about its route's health and its source's speed."""
        source = self.sources[lease.source]
        took = now - lease.issued_at
        if lease.stored:
            self._failures.productive_seconds += min(took, 60) / (len(self.leases) + 1)
            lease.route.silences = 0
            if not lease.is_stream and lease.position > lease.stored:
                lease.route.range_faults = 0
        if lease.received and (fault is None or lease.revoked):
            # A small body's time is all latency, and says little about the link.
            rate = lease.received / max(took, 0.001 if lease.received >= self._tuning.smallest_lease else 0.25)
            self._recent_rates.append(rate)
            if not lease.revoked:
                self._finished.append((now, rate, len(self.leases) + 1))
                source.rate = rate if not source.rate else 0.7 * source.rate + 0.3 * rate

    def _is_worth_replacing(self, lease: Lease, expected: float) -> bool:
        source = self.sources[lease.source]
        # A new stream would have to read its way back to here.
        repeated = lease.position if lease.is_stream and len(self.sources) == 1 else 0
        restart = 0.25 + max(4 * source.latency, lease.first_byte_wait) + 2 * repeated / expected
        return self._seconds_left(lease) > restart and self._pay(lease.in_flight, repeated)

    def _pay(self, in_flight: int, repeated: int = 0) -> bool:
        return self._replacements.pay(in_flight, self._added_bytes + self.backlog, repeated)

    def _keeps_up(self, source: int, expected: float) -> bool:
        """Whether the source is fast as a whole. Many connections on one full link are each slow."""
        totals = [0.0] * len(self.sources)
        for lease in self.leases:
            totals[lease.source] += lease.rate or 0.0
        return totals[source] * self._tuning.slow_factor >= max(expected, *totals)

    def _is_outrun_by_a_stream(self, lease: Lease, now: float) -> bool:
        """A source without ranges cannot take a share, so it may lie idle although it would read the file sooner."""
        file = lease.file
        for index in self._eligible(file):
            if file.routes[index].mode != "stream" or any(self.standing(file, index, now)):
                continue
            rate, is_idle = self.sources[index].rate, all(other.source != index for other in self.leases)
            if rate and is_idle and self._seconds_left(lease) > 1 + self._tuning.slow_factor * file.size / rate:
                return True
        return False

    def _issue(self, file: FileSchedule, source: int, start: int, end: int, now: float) -> Lease:
        lease = Lease(file, source, start, end, now, is_stream=file.routes[source].mode == "stream")
        lease.timeout = self._timeout_for(lease, now)
        file.leases.append(lease)
        self.leases[lease] = None
        if file.taken_back and any(file.taken_back.within(start, end)):
            file.taken_back.remove(start, end)
            self._replacements.add_trial(lease)
        return lease

    def _timeout_for(self, lease: Lease, now: float) -> Literal["brief", "growing", "full"]:
        """The first try is short, in case its connection was lost. The second allows for a cold or scanning proxy."""
        route, source = lease.route, self.sources[lease.source]
        if len(self.sources) > 1 and self._has_stand_in(lease, now):
            return "brief"
        is_second_try = route.silences == 1 and not (route.has_delivered or source.files_lost)
        return "full" if is_second_try or source.full_wait == "due" else "growing"

    def _has_stand_in(self, lease: Lease, now: float) -> bool:
        """Whether another source could serve the lease. One that has only timed out on this file may be late too."""
        file, is_mute_mirror = lease.file, lease.source > 0 and not self.sources[lease.source].latency
        others = (i for i in self._eligible(file) if i != lease.source and not any(self.standing(file, i, now)))
        return any(is_mute_mirror or file.routes[i].has_delivered or not file.routes[i].silences for i in others)

    def _choose_source(self, file: FileSchedule, now: float, idle_only: bool) -> int | None:
        if (file.in_one_piece and file.leases) or 0 < self._per_file <= len(file.leases):
            return None
        preferred = self._preferred(file, now)
        ready = [index for index in preferred if self._is_ready(file, index, now)]
        if len(ready) > 1 or file.held:
            # A source without ranges has to read its way past what is held, so it is the last resort.
            ranged = [index for index in preferred if file.routes[index].mode != "stream"]
            ready = [index for index in ready if index in ranged or not ranged]
        if idle_only:
            ready = [index for index in ready if all(lease.source != index for lease in self.leases)]
        return max(ready, key=self._promise) if len(ready) > 1 else next(iter(ready), None)

    def _eligible(self, file: FileSchedule) -> list[int]:
        pinned = [] if file.only is None else [file.only, *file.fallbacks]
        return [index for index in pinned if self.is_alive(file, index)] or self.viable(file)

    def _preferred(self, file: FileSchedule, now: float) -> list[int]:
        """The sources in the best standing. A pinned file gets one, to which its pin moves."""
        eligible = self._eligible(file)
        if len(eligible) < 2:
            return eligible
        standings = {index: self.standing(file, index, now) for index in eligible}
        best = min(eligible, key=standings.__getitem__)
        if file.only is None:
            return [index for index in eligible if standings[index] == standings[best]]
        if best != file.only:
            file.routes[file.only].passed_over = True
            file.only, file.in_one_piece = best, False
        return [best]

    def _is_ready(self, file: FileSchedule, source: int, now: float) -> bool:
        route = file.routes[source]
        if now < route.backoff.not_before or now < self.sources[source].backoff.not_before:
            return False
        if self.sources[source].down or self.sources[source].is_unreachable:
            return all(lease.source != source for lease in self.leases)
        if route.mode == "ranges" and not route.backoff.failures:
            return True
        return all(lease.source != source for lease in file.leases)

    def _promise(self, source: int) -> tuple[bool, float, int]:
        """Every source keeps one connection, so that its speed stays known; the rest go where they run fastest."""
        busy = [lease for lease in self.leases if lease.source == source]
        flowing = [lease.rate for lease in busy if lease.rate is not None]
        # One that is not measured yet is taken to be as good as the best, or the first to deliver would get them all.
        throughput = sum(flowing) or self.sources[source].rate or max(other.rate for other in self.sources)
        return not busy, throughput / (len(busy) + 1), -len(busy)

    def _lease_length(self, source: int, connections: int) -> int:
        state = self.sources[source]
        seconds = max(_LEASE_SECONDS, 20 * state.latency, 4 * state.first_byte_wait)
        by_time = max(int(state.rate * seconds), self._tuning.first_lease)
        # Towards the end the leases shrink, so that all connections finish together.
        fair_share = (self.backlog + sum(file.free.total for file in self.files)) // connections
        return min(max(min(by_time, fair_share), self._tuning.smallest_lease), self._largest_lease)

    @staticmethod
    def _seconds_left(lease: Lease) -> float:
        return lease.remaining / (lease.rate or 1.0)

    def _settle(self, file: FileSchedule) -> None:
        """A file that no connection holds leaves the schedule when it is complete, or no source can serve it."""
        if file.leases or (file.free and self.viable(file)):
            return
        if file.free:
            file.failure = file.routes[0].dead or self.sources[0].dead
        del self.files[file]
        self.settled.append(file)

"""The scheduler over simulated links that are slow or uneven, and never fail."""

from dataclasses import dataclass
from random import Random

import pytest

from fetchsafe.core.faults import Fault
from fetchsafe.core.ranges import RangeSet
from fetchsafe.core.units import KIB, MIB
from fetchsafe.download.scheduling.leases import FileSchedule
from fetchsafe.download.scheduling.scheduler import Scheduler
from fetchsafe.runtime.tuning import Tuning

pytestmark = pytest.mark.slow

TUNING = Tuning()
STEP = TUNING.tick / 2


@dataclass
class Link:
    latency: float = 0.04
    late: float = 0
    """Between the headers and the body."""
    burst: int = 1
    """Bytes are held on the way until there are this many."""
    each: float = 4 * MIB
    shared: float = float("inf")
    pauses: float = 0
    """A second, on each connection. The server goes on sending, until 256 KiB or a burst are held."""


def random_link(rng):
    return Link(
        latency=rng.choice([0.001, 0.04, 0.3]),
        late=rng.choice([0, 0, 0.5, 3]),
        burst=rng.choice([1, 1, 64 * KIB, 256 * KIB, MIB, 4 * MIB]),
        each=rng.choice([1, 4, 50]) * MIB,
        shared=rng.choice([8 * MIB, 30 * MIB, float("inf")]),
        pauses=rng.choice([0, 0, 0.1, 0.5]),
    )


@dataclass
class Response:
    length: int
    rate: float
    headers_at: float
    held_until: float
    sent: int = 0
    arrived: int = 0


class Download:
    """`rate_of(number)` is the share of the link's rate that the response with that number gets."""

    def __init__(self, rng, link, sizes, connections, rate_of=lambda number: 1):
        self.rng, self.link, self.connections, self.rate_of = rng, link, connections, rate_of
        self.scheduler = Scheduler(1, rng, TUNING)
        self.files = [FileSchedule(size, RangeSet(), 1) for size in sizes]
        self.responses = {}
        self.now = self.sent = self.requests = self.replaced = 0
        for file in self.files:
            self.scheduler.add(file)
        for step in range(20_000):
            self.now = step * STEP
            self.carry()
            if not self.scheduler.files:
                break
            if step % 2:
                self.scheduler.review(self.now)
            self.dispatch()
        assert all(file.complete for file in self.files)

    def dispatch(self):
        scheduler, link, now = self.scheduler, self.link, self.now
        for lease in [lease for lease in self.responses if lease.revoked]:
            assert lease.received
            self.replaced += 1
            del self.responses[lease]
            scheduler.release(lease, now, Fault("slow", "slow"))
            assert not lease.route.backoff.failures
        while len(self.responses) < self.connections:
            if not (lease := scheduler.lease(now, self.connections) or scheduler.share(now)):
                break
            self.requests += 1
            body_at = now + link.latency + link.late * self.rng.uniform(0.5, 1)
            rate = link.each * self.rate_of(self.requests)
            self.responses[lease] = Response(lease.remaining, rate, now + link.latency, body_at)

    def carry(self):
        scheduler, link, now = self.scheduler, self.link, self.now
        share = link.shared / max(len(self.responses), 1)
        for lease, response in list(self.responses.items()):
            if now < response.headers_at:
                continue
            if lease.answered_at is None:
                scheduler.answered(lease, now, ignores_range=False)
            most = min(response.length, response.arrived + max(link.burst, 256 * KIB, int(response.rate * STEP)))
            count = min(int(min(response.rate, share) * STEP), most - response.sent)
            response.sent += count
            self.sent += count
            waiting = response.sent - response.arrived
            if now < response.held_until or (waiting < link.burst and response.sent < response.length):
                continue
            response.arrived = response.sent
            scheduler.stored(lease, scheduler.accept(lease, lease.position, min(waiting, lease.remaining)))
            if self.rng.random() < link.pauses * STEP:
                response.held_until = now + self.rng.uniform(0, TUNING.silence)
            if not lease.remaining:
                del self.responses[lease]
                scheduler.release(lease, now, None)


def overhead(seed):
    rng = Random(seed)
    sizes = [rng.randrange(1, rng.choice([100 * KIB, 4 * MIB, 48 * MIB])) for _ in range(rng.choice([1, 1, 3, 8]))]
    return Download(rng, random_link(rng), sizes, rng.choice([1, 2, 8, 32])).sent / sum(sizes)


def test_every_healthy_link_finishes_with_few_bytes_sent_twice():
    assert {seed: ratio for seed in range(300) if (ratio := overhead(seed)) > 1.05} == {}


@pytest.mark.parametrize("connections", [8, 32])
def test_stragglers_hardly_slow_a_download(connections):
    even = Download(Random(0), Link(), [256 * MIB], connections)
    uneven = Download(Random(0), Link(), [256 * MIB], connections, lambda number: 1 if number % 4 else 1 / 16)
    assert uneven.now < 1.1 * even.now + 2
    assert uneven.sent < 1.03 * 256 * MIB


def test_replacing_stops_when_replacements_are_no_faster():
    download = Download(Random(0), Link(), [24 * MIB], 2, lambda number: 1 if number <= 8 else 1 / 100)
    assert 0 < download.replaced <= 6

from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fetchsafe.core.faults import Backoff, Fault
from fetchsafe.core.ranges import RangeSet
from fetchsafe.core.units import KIB, MIB
from fetchsafe.download.scheduling.leases import FileSchedule
from fetchsafe.download.scheduling.scheduler import Scheduler
from fetchsafe.runtime.tuning import Tuning

pytestmark = pytest.mark.slow

TUNING = Tuning()
PASSING = [Fault(kind, kind) for kind in ("connection", "stalled", "bad-range", "server", "rate-limited")]
PASSING.append(Fault("server", "busy", wait=2))
FINAL = [Fault("not-found", "absent", final=True), Fault("rate-limited", "come back tomorrow", wait=86400)]

offsets = st.integers(0, 6 * MIB)
files = st.lists(st.tuples(offsets, st.lists(st.tuples(offsets, offsets), max_size=3)), min_size=1, max_size=4)
worlds = st.tuples(files, st.integers(1, 3), st.integers(1, 8), st.integers(0, 3), st.integers(0, 2**32))


class World:
    """Drives a scheduler as the connections do, in a random order, and checks its invariants at each step."""

    def __init__(self, files, sources, connections, per_file, seed):
        self.rng, self.connections, self.per_file, self.now = Random(seed), connections, per_file, 0.0
        self.scheduler = Scheduler(sources, Random(seed), TUNING, per_file=per_file)
        self.files = [FileSchedule(size, RangeSet(RangeSet(held).within(0, size)), sources) for size, held in files]
        self.offsets = {}
        self.requests = 0
        for file in self.files:
            self.scheduler.add(file)

    def run(self, fault_for):
        """`fault_for(lease)` may end a lease at any of its steps."""
        scheduler = self.scheduler
        for _ in range(50_000):
            if not scheduler.files:
                assert sorted(map(id, scheduler.settled)) == sorted(map(id, self.files))
                return
            if len(scheduler.leases) < self.connections:
                lease = scheduler.lease(self.now, self.connections) or scheduler.share(self.now)
                self.requests += lease is not None
            if scheduler.leases:
                self.step(self.rng.choice(list(scheduler.leases)), fault_for)
            self.now += self.rng.choice([0.01, 0.2]) if scheduler.leases else 1
            scheduler.review(self.now)
            self.check()
        pytest.fail("the schedule does not end")

    def step(self, lease, fault_for):
        scheduler = self.scheduler
        if fault := fault_for(lease) or (Fault("slow", "slow") if lease.revoked and lease.stored else None):
            scheduler.release(lease, self.now, fault if lease.remaining else None)
        elif lease.answered_at is None:
            scheduler.answered(lease, self.now, ignores_range=self.rng.random() < 0.1)
            self.offsets[lease] = 0 if lease.is_stream else lease.position
            if lease.is_stream or self.rng.random() < 0.1:
                scheduler.widen(lease)
        elif lease.remaining or scheduler.leap(lease):
            count = self.rng.choice([1, 100 * KIB, 700 * KIB])
            start, end = scheduler.accept(lease, self.offsets[lease], count)
            if end > start:
                assert self.offsets[lease] <= start and end <= self.offsets[lease] + count
                assert not list(lease.file.held.within(start, end))
                scheduler.stored(lease, (start, end))
            self.offsets[lease] = min(self.offsets[lease] + count, lease.end)
        else:
            scheduler.release(lease, self.now, None)

    def check(self):
        for file in self.files:
            parts = [*file.held, *file.free, *((lease.position, lease.end) for lease in file.leases)]
            assert sum(end - start for start, end in parts) == file.size
            assert RangeSet(parts) == RangeSet([(0, file.size)])
            assert not self.per_file or len(file.leases) <= self.per_file


@given(worlds, st.floats(0, 0.6))
def test_held_free_and_leased_bytes_never_overlap_and_every_file_ends(setup, odds):
    world = World(*setup)
    world.run(lambda _: world.rng.choice(PASSING * 5 + FINAL) if world.rng.random() < odds else None)
    assert all(file.complete != bool(file.failure) for file in world.files)


@given(worlds, st.lists(st.sampled_from(PASSING), max_size=6))
def test_every_file_completes_after_a_finite_run_of_faults(setup, faults):
    world = World(*setup)
    world.run(lambda _: faults.pop() if faults and world.rng.random() < 0.5 else None)
    assert all(file.complete and not file.failure for file in world.files)


@given(worlds, st.lists(st.sampled_from(PASSING + FINAL), min_size=1, max_size=3))
def test_every_file_is_given_up_when_faults_never_end(setup, faults):
    world = World(*setup)
    held = [file.held.total for file in world.files]
    world.run(lambda _: world.rng.choice(faults))
    assert [file.held.total for file in world.files] == held
    assert all(file.complete or file.failure in faults for file in world.files)
    assert world.now < 20 * TUNING.patience


@given(worlds, st.sampled_from(PASSING + FINAL))
def test_one_good_source_among_failing_ones_completes_every_file(setup, fault):
    files, sources, *rest = setup
    world = World(files, sources + 1, *rest)
    good = world.rng.randrange(sources + 1)
    world.run(lambda lease: None if lease.source == good else fault)
    assert all(file.complete for file in world.files)


def test_a_silent_source_is_given_up_without_trying_every_file_to_its_end():
    world = World([(KIB, [])] * 60, 1, 2, 0, 0)

    def silence(lease):
        lease.answered_at = None  # so that it never gets to its body
        return Fault("stalled", "silent") if world.now - lease.issued_at > 5 else None

    world.run(silence)
    assert all(file.failure for file in world.files)
    assert world.now < 6 * TUNING.patience


def started(size=64 * MIB, connections=4, sources=1):
    scheduler, file = Scheduler(sources, Random(0), TUNING), FileSchedule(size, RangeSet(), sources)
    scheduler.add(file)
    leases = []
    for _ in range(connections):
        leases.append(scheduler.lease(0, connections))
        scheduler.answered(leases[-1], 0.01, ignores_range=False)
    return scheduler, leases


def receive(scheduler, lease, count):
    scheduler.stored(lease, scheduler.accept(lease, lease.position, count))


def test_a_file_gets_one_lease_until_it_has_answered_and_then_the_lowest_bytes_first():
    scheduler, file = Scheduler(1, Random(0), TUNING), FileSchedule(500 * 10**9, RangeSet([(0, 60 * 10**9)]), 1)
    scheduler.add(file)
    first = scheduler.lease(0, 8)
    assert (first.position, scheduler.lease(0, 8)) == (60 * 10**9, None)
    scheduler.answered(first, 0.1, ignores_range=False)
    assert scheduler.lease(0.1, 8).position == first.end


@pytest.mark.parametrize(
    ("received", "held_back", "revoked"),
    [
        ([100, 500 * KIB, 500 * KIB, 500 * KIB], False, [True, False, False, False]),
        ([100, 120, 90, 100], False, [False] * 4),
        ([0, 0, 0, KIB], True, [False] * 4),
    ],
    ids=["one-trickles", "all-are-slow", "rate-limit"],
)
def test_a_lease_is_revoked_only_if_it_is_slow_beside_its_peers(received, held_back, revoked):
    scheduler, leases = started()
    for lease, count in zip(leases, received, strict=True):
        receive(scheduler, lease, count)
    scheduler.review(1, held_back=held_back)
    assert [lease.revoked for lease in leases] == revoked


def test_an_idle_connection_takes_the_far_part_of_a_slow_lease():
    scheduler, [slow] = started(MIB, 1)
    receive(scheduler, slow, 10 * KIB)
    scheduler.review(1)
    helper = scheduler.share(1)
    assert slow.position < slow.end == helper.position < helper.end == MIB


def test_the_first_source_to_deliver_does_not_get_every_connection():
    scheduler, (_, delivered) = started(connections=2, sources=2)
    receive(scheduler, delivered, delivered.remaining)
    scheduler.release(delivered, 0.1, None)
    assert sorted(scheduler.lease(0.1, 8).source for _ in range(7)) == [0] * 3 + [1] * 4


def test_past_the_limit_only_an_idle_source_gets_a_lease():
    scheduler, (_, mirrors) = started(connections=2, sources=2)
    assert scheduler.lease(0.1, 2, idle_only=True) is None
    scheduler.release(mirrors, 0.1, None)
    assert scheduler.lease(0.1, 1, idle_only=True).source == 1


def test_a_rate_limit_pauses_every_file_for_as_long_as_asked():
    scheduler, leases = started()
    scheduler.add(FileSchedule(KIB, RangeSet(), 1))
    for lease in leases:
        scheduler.release(lease, 1, Fault("rate-limited", "429", wait=300))
    assert scheduler.lease(300.9, 8) is None
    assert scheduler.lease(302, 8) is not None


def test_a_sleep_of_hours_spends_no_more_than_one_failure():
    scheduler, leases = started()
    for lease in leases:
        scheduler.release(lease, 8 * 3600, Fault("stalled", "silent"))
    assert scheduler.lease(8 * 3600 + 1, 8) is not None
    assert leases[0].route.silences == 1


def test_backoff_pauses_grow_and_are_jittered():
    def pauses(seed):
        backoff, jitter = Backoff(), Random(seed)
        return [(backoff.fail(100 * n, 0, None, jitter, TUNING), backoff.not_before - 100 * n)[1] for n in range(6)]

    assert pauses(1) != pauses(2)
    assert pauses(1)[-1] > 8 * pauses(1)[0]


def pinned(fallbacks):
    scheduler, file = Scheduler(3, Random(0), TUNING), FileSchedule(64 * MIB, RangeSet(), 3)
    file.only, file.fallbacks = 0, fallbacks
    scheduler.add(file)
    return scheduler


@pytest.mark.parametrize(
    "faults",
    [
        [Fault("rate-limited", "429", wait=600)],
        [Fault("server", "503")] * 3,
        [Fault("stalled", "")],
        [Fault("slow", "")],
    ],
    ids=["away", "benched", "silent", "trickling"],
)
@pytest.mark.parametrize("fallbacks", [[], [2]])
def test_a_pin_moves_from_a_source_that_holds_it_up_to_a_stand_in_and_stays(faults, fallbacks):
    scheduler = pinned(fallbacks)
    for step, fault in enumerate(faults):
        lease = scheduler.lease(2 * step, 8)
        assert lease.source == 0
        scheduler.release(lease, 2 * step, fault)
    if fallbacks:
        moved = scheduler.lease(6, 8)
        assert moved.source == 2
        scheduler.answered(moved, 6, ignores_range=False)
    assert scheduler.lease(700, 8).source == (2 if fallbacks else 0)


@given(worlds, st.sampled_from(PASSING + FINAL))
def test_one_good_source_is_enough_for_a_pinned_file(setup, fault):
    files, sources, *rest = setup
    world = World(files, sources + 1, *rest)
    for file in world.files:
        file.only, *file.fallbacks = world.rng.sample(range(sources + 1), world.rng.randint(1, sources + 1))
    good = world.rng.randrange(sources + 1)
    world.run(lambda lease: None if lease.source == good else fault)
    assert all(file.complete for file in world.files)


def test_a_stream_does_not_idle_while_the_source_with_ranges_is_away():
    scheduler, file = Scheduler(2, Random(0), TUNING), FileSchedule(8 * MIB, RangeSet([(0, MIB)]), 2)
    file.routes[1].mode = "stream"
    scheduler.add(file)
    scheduler.release(scheduler.lease(0, 8), 0, Fault("rate-limited", "429", wait=600))
    assert scheduler.lease(1, 8).source == 1


@pytest.mark.parametrize(("stream_rate", "is_revoked"), [(50 * MIB, True), (4 * KIB, False)])
def test_a_trickle_gives_way_to_an_idle_source_that_ignores_range(stream_rate, is_revoked):
    scheduler, file = Scheduler(2, Random(0), TUNING), FileSchedule(MIB, RangeSet([(0, KIB)]), 2)
    file.routes[0].mode, scheduler.sources[0].rate = "stream", stream_rate
    scheduler.add(file)
    lease = scheduler.lease(0.0, 1)
    scheduler.answered(lease, 0.0, ignores_range=False)
    scheduler.accept(lease, KIB, 2 * KIB)
    scheduler.review(1.0)
    assert (lease.source, lease.revoked) == (1, is_revoked)


@pytest.mark.parametrize(("rate_of_each", "is_paused"), [(512 * KIB, False), (4 * KIB, True)])
def test_a_source_is_paused_for_slow_connections_only_if_it_is_slow_as_a_whole(rate_of_each, is_paused):
    scheduler, file = Scheduler(2, Random(0), TUNING), FileSchedule(1024 * MIB, RangeSet(), 2)
    scheduler.add(file)
    for number, (source, rate) in enumerate([(0, 4 * MIB)] * 3 + [(1, rate_of_each)] * 6):
        file.free.remove(*(span := (number * 64 * MIB, (number + 1) * 64 * MIB)))
        lease = scheduler._issue(file, source, *span, 0.0)
        scheduler.answered(lease, 0.0, ignores_range=False)
        scheduler.stored(lease, scheduler.accept(lease, span[0], rate))
    scheduler.review(1.0)
    revoked = [lease for lease in scheduler.leases if lease.revoked]
    assert [lease.source for lease in revoked] == [1] * 6
    for lease in revoked:
        scheduler.release(lease, 1.0, Fault("slow", "slow"))
    assert (scheduler.sources[1].left_out_until > 1.0) == is_paused


@pytest.mark.parametrize("fault", [fault for fault in PASSING if fault.kind != "bad-range"], ids=str)
def test_an_outage_after_the_first_bytes_is_waited_out_gently_for_an_hour(fault):
    scheduler, [lease] = started(connections=1)
    files = [FileSchedule(KIB, RangeSet(), 1) for _ in range(150)]
    receive(scheduler, lease, KIB)
    scheduler.release(lease, 0, fault)
    for file in files:
        scheduler.add(file)
    asked, now = [], 0
    while scheduler.files:
        assert not scheduler.settled
        now += 1
        for lease in [scheduler.lease(now, 8) for _ in range(8 if now < 60 else 2)]:
            if lease:
                asked.append(now)
                scheduler.release(lease, now, fault)
        now = max(now, int(scheduler.sources[0].backoff.not_before) - 1)
    assert 3595 < now < 3610
    assert sum(moment > 60 for moment in asked) < 3600 / 15
    assert all(file.failure.kind == fault.kind for file in files)


@pytest.mark.parametrize("has_delivered", [False, True])
def test_a_source_that_takes_no_connection_is_backed_off_as_a_whole(has_delivered):
    scheduler, refused = Scheduler(1, Random(0), TUNING), Fault("connection", "refused")
    scheduler.sources[0].has_delivered, refused.could_not_connect = has_delivered, True
    for _ in range(150):
        scheduler.add(FileSchedule(KIB, RangeSet(), 1))
    tries = 0
    for now in (step / 10 for step in range(600)):
        for lease in filter(None, [scheduler.lease(now, 8) for _ in range(8)]):
            tries += 1
            scheduler.release(lease, now + 0.01, refused)
    assert 8 < tries < 25
    assert len(scheduler.settled) == (0 if has_delivered else 150)

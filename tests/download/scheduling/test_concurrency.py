from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fetchsafe.download.scheduling.concurrency import Concurrency


def usual_limit(controller, throughput, busy=lambda limit: limit):
    """Where the controller spends most of two minutes on a link."""
    done, seen = 0, Counter()
    for tick in range(1200):
        done += throughput(controller.limit) // 10
        controller.observe(tick / 10, done, busy(controller.limit), 0.02)
        seen[controller.limit] += 1
    return seen.most_common(1)[0][0]


@pytest.mark.parametrize(("enough", "expected"), [(1, 2), (4, 4), (16, 16), (100, 32)])
def test_it_settles_on_the_fewest_connections_that_fill_the_link(enough, expected):
    assert usual_limit(Concurrency(32), lambda limit: min(limit, enough) * 10**6) == expected


def test_a_slow_start_of_new_connections_does_not_undo_a_doubling():
    controller, done, limits = Concurrency(32), 0, []
    for tick in range(30):
        limits.append(controller.limit)
        is_shaking_hands = controller.limit == 32 and limits.count(32) <= 5
        done += (8 if is_shaking_hands else controller.limit) * 10**5
        controller.observe(tick / 10, done, controller.limit, 0.02)
    assert limits == sorted(limits) and limits[-1] == 32


def test_a_few_lumps_of_bytes_are_too_little_to_judge_by():
    controller = Concurrency(32)
    for second in range(8):
        controller.observe(second, second * 128 * 1024, 8, 0.04)
    assert controller.limit == 8
    controller.observe(8, 1024 * 1024, 8, 0.04)
    assert controller.limit == 16


def test_each_source_keeps_two_connections():
    assert usual_limit(Concurrency(32, sources=2), lambda _: 10**6) == 4


def test_it_learns_nothing_while_connections_idle():
    assert usual_limit(Concurrency(32), lambda limit: limit * 10**6, busy=lambda _: 1) == 8


def test_one_failure_is_noise_and_a_burst_halves_once():
    controller = Concurrency(32)
    controller.refused(0, rate_limited=False)
    assert controller.limit == 8
    for _ in range(8):
        controller.refused(0.1, rate_limited=False)
    assert controller.limit == 4


def test_it_recovers_from_rate_limits():
    controller = Concurrency(32)
    for moment in (-30, -20, -10):
        controller.refused(moment, rate_limited=True)
    assert controller.limit == 1
    assert usual_limit(controller, lambda limit: limit * 10**6) == 32


@given(
    st.integers(1, 64),
    st.lists(st.tuples(st.floats(0, 5), st.integers(0, 10**9), st.sampled_from([None, None, False, True]))),
)
def test_the_limit_stays_between_one_and_the_ceiling(ceiling, steps):
    controller, now, done = Concurrency(ceiling), 0.0, 0
    for seconds, work, rate_limited in steps:
        now, done = now + seconds, done + work
        if rate_limited is None:
            controller.observe(now, done, controller.limit, 0.05)
        else:
            controller.refused(now, rate_limited=rate_limited)
        assert 1 <= controller.limit <= ceiling

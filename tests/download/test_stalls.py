"""Silent and trickling connections, slow links, and the rate limit. The rig sets a read timeout of five minutes."""

import pytest

from fetchsafe import NetworkError
from fetchsafe.runtime import monitor
from mock_hub import faults
from tests.download.rig import BIG, SMALL, size_of
from tests.support.builders import KIB, MIB, random_bytes

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.parametrize("name", [BIG, SMALL])
@pytest.mark.parametrize("fault", [faults.silence(), faults.stall()], ids=["no-answer", "mid-body"])
def test_a_silent_connection_is_replaced(rig, direct, name, fault):
    rig.hub.direct = direct
    rig.tune(silence=0.3, replaces_slow=False)  # replacing it for being slow would not be announced
    rule = rig.hub.inject(fault, file=name, times=1)
    assert rig.succeeds().bytes_fetched < size_of(rig.files) + MIB
    assert rule.hits == 1
    assert name in rig.said("retry")


@pytest.mark.parametrize("count", [3, 9])
def test_connections_that_fall_silent_together_do_not_bring_on_the_read_timeout(rig, count):
    rig.tune(silence=0.1)
    rig.set_env({"HF_HUB_DOWNLOAD_TIMEOUT": "7", "HF_HUB_ETAG_TIMEOUT": "10"})
    rig.hub.inject(faults.silence(), file=BIG, skip=1, times=count)
    rig.succeeds()
    assert "silent for 7 s" not in rig.said("retry")


def test_a_cold_proxy_gets_one_long_wait(rig):
    rig.tune(silence=0.1)
    rig.hub.inject(faults.silence(2.0), file=SMALL)
    rig.succeeds()
    # On a busy machine, a short try may end before it has followed its redirect.
    assert 1 <= len(rig.hub.log.requests("content", SMALL)) <= 2


def test_a_file_that_stays_silent_is_given_up(rig):
    rig.tune(silence=0.1)
    rig.set_env({"HF_HUB_DOWNLOAD_TIMEOUT": "1", "HF_HUB_ETAG_TIMEOUT": "10"})
    rig.hub.inject(faults.silence(), file=BIG)
    rig.fails(NetworkError, "silent")


@pytest.mark.parametrize("direct", [False, True])
def test_a_trickle_among_fast_connections_is_replaced(rig, direct):
    rig.hub.direct = direct
    rule = rig.hub.inject(faults.trickle(200), file=BIG, times=1)
    assert rig.succeeds().bytes_fetched < size_of(rig.files) + MIB
    assert rule.hits == 1
    assert "slower" not in rig.said("retry")


def test_a_small_file_that_trickles_after_fast_ones_is_asked_for_again(rig):
    rig.hub.inject(faults.trickle(20), file="extra/*", times=1)
    rig.succeeds()
    assert len(rig.hub.log.requests("content", "extra/*")) >= 2


def test_a_link_that_is_slow_as_a_whole_is_left_alone(rig):
    rig.hub.inject(faults.throttle(2 * MIB, shared=True))
    rig.succeeds()
    assert rig.hub.log.bytes_served() < 1.2 * size_of(rig.files)


def test_the_rate_limit_covers_all_connections_and_is_no_stall(rig, monkeypatch):
    """So low a limit that each connection waits longer for its turn than a stall takes to be noticed."""
    rig.publish({f"{number}.dat": random_bytes(3 * KIB, number) for number in range(4)})
    rig.tune(rate_window=0.1)
    paid, pause_after = [], monitor.Pacer.pause_after
    monkeypatch.setattr(
        monitor.Pacer, "pause_after", lambda self, count: paid.append((self, count)) or pause_after(self, count)
    )
    rig.succeeds(limit_rate="5K")
    assert len({bucket for bucket, _ in paid}) == 1
    assert sum(count for _, count in paid) == rig.hub.log.bytes_served() == size_of(rig.files)
    assert rig.said("retry") == ""


class Clock:
    """Oversleeps a little, as real ones do."""

    now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds + 0.003


@pytest.mark.parametrize("piece", [KIB, 100 * KIB])
def test_the_pacer_keeps_its_rate_and_saves_up_no_burst(monkeypatch, piece):
    monkeypatch.setattr(monitor, "time", clock := Clock())
    bucket = monitor.Pacer(MIB)
    for _ in range(2):
        began = clock.now
        for _ in range(10 * MIB // piece):
            if pause := bucket.pause_after(piece):
                clock.sleep(pause)
        assert clock.now - began == pytest.approx(10, rel=0.05)
        assert bucket.is_holding_back
        clock.sleep(3600)
        assert not bucket.is_holding_back


@pytest.mark.parametrize("connections", [1, 64])
@pytest.mark.parametrize("fault", [faults.late_body(0.4), faults.bursts(512 * KIB, 0.4)], ids=["late", "bursty"])
def test_late_bodies_and_bursts_cost_no_retry(rig, fault, connections):
    rig.tune(patience=0.0, longest_patience=0.0)
    rig.hub.inject(fault, file=BIG)
    rig.succeeds(connections=connections)
    assert rig.hub.log.bytes_served() <= 1.05 * size_of(rig.files)
    assert rig.said("retry") == ""


def test_a_body_that_is_later_than_the_silence_gets_one_long_wait_and_is_then_expected(rig):
    rig.tune(silence=0.05)
    rig.hub.inject(faults.late_body(0.4), file=BIG)
    rig.succeeds(connections=1)
    assert rig.said("retry").count(BIG) == 1


@pytest.mark.parametrize(
    ("route", "fault"), [("content", faults.late_body(0.8)), ("resolve", faults.latency(0.8))], ids=["body", "resolve"]
)
def test_retry_for_zero_still_waits_out_the_users_timeout(rig, route, fault):
    rig.tune(silence=0.1)
    rig.publish({BIG: rig.files[BIG]})
    rig.hub.inject(fault, route=route)
    rig.succeeds(retry_for=0)


def test_a_server_that_turns_late_in_the_middle_of_a_file_gets_the_users_timeout(rig):
    rig.tune(silence=0.05)
    rig.hub.inject(faults.late_body(0.5), file=BIG, skip=1)
    rig.succeeds(retry_for=0, connections=1)


def test_a_late_file_comes_in_one_request_once_the_short_try_has_timed_out(rig):
    rig.tune(silence=0.2)
    rig.publish({BIG: rig.files[BIG]})
    rig.hub.inject(faults.late_body(1.0))
    rig.succeeds()
    assert rig.hub.log.requests("content")[-1].headers["Range"] == f"bytes=0-{len(rig.files[BIG]) - 1}"

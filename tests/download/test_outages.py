"""A source goes away in the middle of a download, or is away from the start."""

import threading

import pytest

from fetchsafe import IntegrityError, NetworkError, NotFoundError, Notice
from mock_hub import faults
from tests.download.rig import BIG


@pytest.fixture
def rig(rig):
    rig.tune(patience=0.05, longest_patience=0.1, api_patience=0.1, outage_patience=60.0)
    return rig


def when_waiting(action, after=0.3):
    """A watcher that ends the outage some time after it was announced."""

    def watch(event):
        if isinstance(event, Notice) and "has been failing since" in event.message:
            threading.Timer(after, action).start()

    return watch


def test_a_server_that_goes_away_is_waited_for_and_no_file_fails(rig):
    rig.publish({f"{number}.txt": b"%d" % number for number in range(150)})
    stop = faults.call(lambda *_: threading.Thread(target=rig.hub.stop).start())
    rig.hub.inject(stop, route="content", skip=20, times=1)
    rig.succeeds(watch=when_waiting(rig.hub.start), connections=4)
    assert rig.said("wait").count("has been failing since") == 1
    assert "is back" in rig.said("info")


def test_a_source_that_is_down_is_asked_one_request_at_a_time(rig):
    rig.publish({f"{number}.txt": b"%d" % number for number in range(40)})
    rig.tune(outage_pause=0.2)
    rule, counts = rig.hub.inject(faults.status(503), route="content", skip=5), []

    def watch(event):
        if isinstance(event, Notice) and "has been failing since" in event.message:
            before = rule.hits
            threading.Timer(0.5, lambda: (counts.append(rule.hits - before), rig.hub.heal())).start()

    rig.succeeds(watch=watch)
    assert counts[0] < 20


def test_an_outage_that_outlasts_the_limit_fails_and_says_for_how_long(rig):
    rig.tune(outage_patience=0.3)
    rig.hub.inject(faults.status(503), route="content", file=BIG, skip=1)
    with pytest.raises(NetworkError, match=r"503.*gave up after"):
        rig.run()


@pytest.mark.parametrize("route", ["revision", "tree", "resolve"])
def test_retry_for_applies_before_any_byte_has_arrived(rig, route):
    rig.hub.inject(faults.status(503), route=route)
    with pytest.raises(NetworkError):
        rig.run()
    assert rig.said("wait") == ""
    rig.succeeds(retry_for="forever", watch=when_waiting(rig.hub.heal))


@pytest.mark.parametrize("route", ["revision", "content"])
@pytest.mark.parametrize("fault", [faults.status(503), faults.status(429, retry_after=600)], ids=["503", "long-429"])
def test_retry_for_zero_leaves_only_a_few_tries(rig, route, fault):
    rig.tune(patience=600.0, longest_patience=600.0, api_patience=600.0)
    rig.hub.inject(fault, route=route, file=BIG if route == "content" else None)
    with pytest.raises(NetworkError):
        rig.run(retry_for=0)


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        (faults.status(404, error_code="EntryNotFound"), NotFoundError),
        (faults.garble(), IntegrityError),
        (faults.login_page(), IntegrityError),
    ],
    ids=["absent", "wrong-bytes", "login-page"],
)
def test_what_waiting_cannot_cure_is_not_waited_for(rig, fault, error):
    rig.hub.inject(fault, route="resolve" if error is NotFoundError else "content", file=BIG)
    with pytest.raises(error):
        rig.run(retry_for="forever")


def test_a_raised_etag_timeout_is_waited_for(rig):
    rig.tune(api_silence=0.05, brief_patience=0.05)
    rig.hub.inject(faults.latency(0.5), route=["revision", "tree"])
    rig.succeeds()
    assert [len(rig.hub.log.requests(route)) for route in ("revision", "tree")] == [2, 1]


def test_retry_for_applies_to_a_rerun_that_has_a_saved_file_list(rig):
    rig.tune(brief_patience=0.05)
    rig.succeeds()
    (rig.folder / BIG).unlink()
    rig.hub.inject(faults.status(503))
    rig.succeeds(retry_for="forever", watch=when_waiting(rig.hub.heal))

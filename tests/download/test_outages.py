"""A source goes away in the middle of a download, or is away from the start."""

import threading

import pytest

from fetchsafe import IntegrityError, NetworkError, NotFoundError, Notice
from mock_hub import faults
from tests.download.rig import BIG
from tests.support.folders import read_files

pytestmark = pytest.mark.slow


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
    rig.hub.inject(faults.status(503), route="content", skip=1)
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


def ends_at_one_offset(request, response):
    if not request.headers.get("range", "bytes=0-").startswith("bytes=0-"):
        response.body = iter(())


@pytest.mark.parametrize(
    ("route", "fault", "cause"),
    [
        ("content", faults.status(500), "HTTP 500"),
        ("content", faults.call(ends_at_one_offset), "closed"),
        ("resolve", faults.set_headers({"Location": "ftp://127.0.0.1/x"}), "not HTTP"),
        ("resolve", faults.set_headers({"Location": BIG}), "in a loop"),
    ],
    ids=["500", "cut", "ftp", "loop"],
)
def test_one_file_that_always_fails_is_not_waited_for_as_an_outage(rig, route, fault, cause):
    rig.tune(outage_patience=3600.0, patience=0.2, longest_patience=0.2)
    rig.hub.inject(fault, route=route, file=BIG)
    with pytest.raises(NetworkError, match=cause):
        rig.run()
    assert set(read_files(rig.folder)) == set(rig.files) - {BIG}


def test_one_bad_file_on_a_server_that_refuses_ranges_is_not_waited_for_as_an_outage(rig):
    rig.publish({f"{number}.txt": b"x" * (number + 1) for number in range(3)})
    rig.tune(outage_patience=3600.0, patience=0.2, longest_patience=0.2)
    rig.hub.inject(faults.refuse_range())
    rig.hub.inject(faults.status(500), file="2.txt")
    with pytest.raises(NetworkError, match="HTTP 500"):
        rig.run()


def test_a_file_that_fails_alone_and_by_a_gateway_in_turn_is_given_up_in_the_end(rig):
    rig.tune(outage_patience=0.5)
    rig.hub.inject(faults.status(503), route="content", file=BIG, every=2)
    rig.hub.inject(faults.status(500), route="content", file=BIG)
    with pytest.raises(NetworkError):
        rig.run()


def test_a_caching_mirror_whose_upstream_is_away_is_waited_for(rig):
    rig.publish({f"{number:02}.txt": b"x" * (number + 1) for number in range(20)})
    rig.hub.inject(faults.status(502), file="1?.txt")
    rig.succeeds(watch=when_waiting(rig.hub.heal))


def test_two_sources_that_are_both_late_each_get_the_users_whole_timeout(rig, make_hub):
    mirror = make_hub(mirror_of=rig.hub)
    rig.publish({"a.txt": b"late"})
    rig.tune(silence=0.1)
    for hub in (rig.hub, mirror):
        hub.inject(faults.late_body(0.6), file="a.txt")
    rig.succeeds(mirrors=[mirror.url], retry_for=0)


def test_a_cdn_that_has_never_answered_is_named_as_blocked_and_not_waited_for(rig, dead_endpoint):
    rig.tune(outage_patience=3600.0)
    rig.hub.inject(faults.set_headers({"Location": f"{dead_endpoint}/x"}), route="resolve", file="*.safetensors")
    with pytest.raises(NetworkError) as caught:
        rig.run()
    assert f"{dead_endpoint.removeprefix('http://')}, which a firewall may block" in caught.value.hint


def test_a_cdn_that_has_delivered_is_waited_for_while_the_endpoint_is_up(rig):
    rig.hub.inject(faults.status(503), route="content", file="*.safetensors", skip=2)
    rig.succeeds(watch=when_waiting(rig.hub.heal), connections=1)
    assert "has been failing since" in rig.said("wait")


@pytest.mark.parametrize("failing", ["0??.txt", "1??.txt"], ids=["from-the-start", "after-some-bytes"])
def test_files_that_always_fail_do_not_keep_the_others_from_their_turn(rig, failing):
    rig.tune(patience=0.3, longest_patience=0.3)
    rig.publish({f"{number:03}.txt": b"x" * (number + 1) for number in range(210)})
    rig.hub.inject(faults.status(500), route="content", file=failing)
    with pytest.raises(NetworkError):
        rig.run(connections=4)
    assert len(read_files(rig.folder)) == 110

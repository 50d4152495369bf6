import gzip
import threading
from types import SimpleNamespace

import pytest

from mock_hub import faults
from mock_hub.faults import timing
from tests.support.builders import random_bytes
from tests.support.raw_http import ask, location, opened, span
from tests.support.systems import not_under_wine

SIZE = 200_000
DATA = random_bytes(SIZE)
ASKED = span(5000, 9000)


def name_of(value):
    return getattr(value, "name", "")


@pytest.fixture
def repo(hub):
    return hub.add_repo("org/model", {"a.bin": DATA, "b.txt": b"plain", "c.txt": b"more"})


@pytest.fixture
def resolve(hub, repo):
    return hub.file_url(repo, "a.bin")


@pytest.fixture
def signed(resolve):
    return location(resolve)


@pytest.fixture
def tree(hub, repo):
    return f"{hub.url}/api/models/org/model/tree/main?recursive=true"


def next_page(answer):
    return answer.headers["Link"].split(">")[0][1:]


@pytest.mark.parametrize(
    ("fault", "status", "content_range", "body"),
    [
        (faults.ignore_range(), 200, None, DATA),
        (faults.refuse_range(), 416, "*/200000", b""),
        (faults.shift_range(), 206, "4000-8999/200000", DATA[4000:9000]),
        (faults.shift_range(7, admit=False), 206, "5000-8999/200000", DATA[5007:9007]),
        (faults.range_from_zero(), 206, "0-8999/200000", DATA[:9000]),
        (faults.range_from_zero(admit=False), 206, "5000-8999/200000", DATA[:4000]),
        (faults.range_to_end(), 206, "5000-199999/200000", DATA[5000:]),
        (faults.cap_range(10), 206, "5000-5009/200000", DATA[5000:5010]),
        (faults.slice_as_200(), 200, "5000-8999/200000", DATA[5000:9000]),
        (faults.slice_as_200(content_range=False), 200, None, DATA[5000:9000]),
        (faults.short_copy(6000), 206, "5000-5999/6000", DATA[5000:6000]),
        (faults.short_body(), 206, "5000-8999/200000", DATA[5000:7000]),
        (faults.end_early(10), 206, "5000-8999/200000", DATA[5000:5010]),
        (faults.end_early(at=6000, chunked=True), 206, "5000-8999/200000", DATA[5000:6000]),
        (faults.overlong(3), 206, "5000-8999/200000", DATA[5000:9000] + b"\xee" * 3),
        (faults.other_file(bytes(SIZE)), 206, "5000-8999/200000", bytes(4000)),
        (faults.garble(), 206, "5000-8999/200000", bytes(byte ^ 0xFF for byte in DATA[5000:9000])),
        (faults.error_body("Oops"), 200, None, b"Oops"),
        (faults.cdn_refusal(longer_than=3999), 400, None, b"Bad Request"),
        (faults.cdn_refusal(longer_than=4000), 206, "5000-8999/200000", DATA[5000:9000]),
    ],
    ids=name_of,
)
def test_answers_that_look_complete(hub, signed, fault, status, content_range, body):
    hub.inject(fault)

    answer = ask(signed, ASKED)

    assert (answer.status, answer.headers["Content-Range"]) == (status, content_range and f"bytes {content_range}")
    assert answer.complete
    assert answer.body == body


@pytest.mark.parametrize(
    ("fault", "start"), [(faults.login_page(), b"<!DOCTYPE html>"), (faults.lfs_pointer(), b"version ")], ids=name_of
)
def test_an_impostor_fault_answers_200_with_another_body(hub, signed, fault, start):
    hub.inject(fault)
    answer = ask(signed, ASKED)
    assert (answer.status, answer.body[: len(start)]) == (200, start)


def test_cut_strikes_only_a_response_that_reaches_the_offset(hub, signed):
    hub.inject(faults.cut(at=70_000), times=1)

    spared, struck, after = ask(signed, ASKED), ask(signed), ask(signed)

    assert (spared.complete, struck.complete, after.complete) == (True, False, True)
    assert struck.body == DATA[:70_000]
    assert [record.bytes_sent for record in hub.log.requests("content")] == [4000, 70_000, SIZE]


RESET_IN_A_BODY = pytest.param(faults.reset(), marks=not_under_wine("Wine may report a reset as the stream's end"))


@pytest.mark.parametrize("fault", [RESET_IN_A_BODY, faults.hang_up(), faults.hang_up(reset=True)], ids=name_of)
def test_dropped_connections(hub, signed, fault):
    hub.inject(fault)
    with pytest.raises(ConnectionError):
        ask(signed)


def test_the_endless_fault_sends_on_past_the_file(hub, signed):
    hub.inject(faults.endless())
    with opened(signed) as response:
        assert response.read(20 * SIZE) == DATA + b"\xee" * (19 * SIZE)


def test_corruption_repeats_or_varies(hub, signed):
    hub.inject(faults.corrupt(at=70_000), times=2)
    first, second = ask(signed).body, ask(signed).body
    hub.inject(faults.corrupt_randomly())

    assert first == second
    assert [at for at in range(SIZE) if first[at] != DATA[at]] == [70_000]
    assert len({DATA, ask(signed).body, ask(signed).body}) == 3


@pytest.mark.parametrize("ignore_range", [True, False])
def test_the_gzip_fault_compresses_the_range_or_the_whole_file(hub, signed, ignore_range):
    hub.inject(faults.gzip(ignore_range=ignore_range))
    answer = ask(signed, ASKED)
    assert (answer.headers["Content-Encoding"], answer.headers["Content-Length"]) == ("gzip", None)
    assert gzip.decompress(answer.body) == (DATA if ignore_range else DATA[5000:9000])


def test_header_faults_invent_strip_and_set_headers(hub, resolve, signed):
    hub.inject(faults.invented_etags())
    hub.inject(faults.strip_headers("X-Repo-Commit", "Content-Length"))
    hub.inject(faults.set_headers({"Via": "proxy"}))

    headers = ask(resolve).headers

    assert (headers["X-Repo-Commit"], headers["Via"], headers["X-Linked-Etag"][-4:]) == (None, "proxy", '-10"')
    assert ask(signed).body == DATA


def test_a_stall_holds_the_rest_back_until_released(hub, signed):
    release = threading.Event()
    hub.inject(faults.stall(1000, until=release))
    with opened(signed) as response:
        start = response.read(1000)
        assert hub.log.bytes_served() == 1000
        release.set()
        assert start + response.read() == DATA


@pytest.mark.parametrize("fault", [faults.stall(0), faults.trickle(1)], ids=name_of)
def test_a_client_that_gives_up_is_noticed(hub, signed, fault):
    hub.inject(fault)
    with opened(signed) as response:
        assert response.status == 200
    hub.log.wait_until(lambda: hub.log.open_connections == 0)
    assert hub.log.bytes_served() < 1000


@pytest.mark.parametrize("fault", [faults.silence(), faults.latency(3600)], ids=name_of)
def test_nothing_is_sent_during_a_wait_and_stopping_ends_it(hub, signed, fault):
    hub.inject(fault)
    stopper = threading.Thread(target=lambda: (hub.log.wait_until(lambda: hub.log.requests("content")), hub.stop()))
    stopper.start()
    with pytest.raises(ConnectionError):
        ask(signed)
    stopper.join()
    assert hub.log.requests("content")[0].status is None


@pytest.mark.parametrize(("shared", "due"), [(False, [2, 2]), (True, [2, 4])])
def test_throttles_book_time_for_each_connection_or_for_all(monkeypatch, shared, due):
    monkeypatch.setattr(timing, "time", SimpleNamespace(monotonic=lambda: 0.0))
    fault = faults.throttle(1000, shared=shared)
    for seconds in due:
        pauses = []
        response = SimpleNamespace(body=[DATA[:2000]])
        fault.strike(SimpleNamespace(pause=pauses.append), response)
        assert b"".join(response.body) == DATA[:2000]
        assert pauses[-1] == pytest.approx(seconds)


def test_a_fault_strikes_only_its_route_file_and_turns(hub, repo, resolve, signed):
    rule = hub.inject(faults.status(503), route="content", file="*.bin", skip=1, every=2, times=2)
    other = location(hub.file_url(repo, "b.txt"))

    assert [ask(resolve).status, ask(other).status] == [302, 200]
    assert [ask(signed).status for _ in range(7)] == [200, 200, 503, 200, 503, 200, 200]
    assert rule.hits == 2


def test_refusals_take_turns_and_faults_compose(hub, signed):
    hub.inject(faults.cut(10_000))
    hub.inject(faults.ignore_range())
    hub.inject(faults.status(500), times=1)
    hub.inject(faults.status(502), times=1)

    assert [ask(signed, ASKED).status for _ in range(2)] == [500, 502]
    assert ask(signed, ASKED).body == DATA[:10_000]
    hub.heal()
    assert ask(signed, ASKED).body == DATA[5000:9000]


def test_a_scope_that_cannot_match_is_refused(hub):
    with pytest.raises(ValueError, match="unknown routes"):
        hub.inject(faults.cut(), route="cdn")
    with pytest.raises(ValueError, match="file="):
        hub.inject(faults.mask_digests(), file="a.bin")


def test_status_with_advice(hub, tree):
    hub.inject(faults.status(429, retry_after=7, rate_limit_reset=9))
    headers = ask(tree).headers
    assert (headers["Retry-After"], headers["RateLimit"]) == ("7", '"api";r=0;t=9')


def test_the_rate_limit_fault_counts_down_and_then_answers_429(hub, resolve):
    hub.inject(faults.rate_limit(2, window=3600))
    answers = [ask(resolve) for _ in range(3)]
    assert [answer.status for answer in answers] == [302, 302, 429]
    assert [answer.headers["RateLimit"].split(";")[1] for answer in answers] == ["r=1", "r=0", "r=0"]


def test_signed_urls_expire(hub, resolve, signed):
    hub.inject(faults.expire_urls(uses=2))
    assert [ask(signed).status for _ in range(3)] == [200, 200, 403]
    assert ask(location(resolve)).status == 200
    hub.inject(faults.expire_urls(seconds=-1))
    assert ask(location(resolve)).status == 403


def test_signed_urls_bind_the_range(hub, resolve, signed):
    hub.inject(faults.bind_range())
    bound = location(resolve, ASKED)
    assert [ask(bound, ASKED).status, ask(bound, span(0, 1)).status, ask(signed, ASKED).status] == [206, 403, 206]
    hub.inject(faults.bind_range(always=True))
    assert ask(signed, ASKED).status == 403


def test_redirect_to_another_origin(hub, make_hub, repo, resolve):
    other = make_hub(mirror_of=hub, prefix="/mirror")
    hub.inject(faults.redirect_to(other.url))
    assert location(resolve) == other.file_url(repo, "a.bin")


def test_a_branch_moves_and_its_old_commit_goes(hub, repo):
    first = repo.head
    hub.inject(faults.move_branch(repo, {"b.txt": b"new"}, squash=True), skip=1)

    seen = [ask(f"{hub.url}/api/models/org/model/revision/main").json["sha"] for _ in range(4)]

    assert seen == [first, first, repo.head, repo.head]
    assert ask(hub.file_url(repo, "a.bin", first)).headers["X-Error-Code"] == "RevisionNotFound"


def test_commit_gone_spares_branches(hub, repo, resolve):
    hub.inject(faults.commit_gone())
    assert [ask(resolve).status, ask(hub.file_url(repo, "a.bin", repo.head)).status] == [302, 404]


def test_next_page_on_another_host(hub, make_hub, tree):
    other = make_hub(mirror_of=hub)
    hub.page_size = 2
    hub.inject(faults.next_page_on(other.url))
    assert [entry["path"] for entry in ask(next_page(ask(tree))).json] == ["c.txt"]
    assert len(other.log.requests("tree")) == 1


@pytest.mark.parametrize("make_fault", [faults.repeat_page, faults.ignore_cursor])
def test_pages_that_repeat(hub, tree, make_fault):
    hub.page_size = 2
    hub.inject(make_fault())
    first = ask(tree)
    second = ask(next_page(first))
    assert (second.json, next_page(second)) == (first.json, next_page(first))


def test_listings_that_lie(hub, tree):
    healthy = ask(tree).json
    hub.inject(faults.mask_digests())
    hub.inject(faults.lie_about_size("a.bin", 1))
    hub.inject(faults.edit_entries(lambda entry: None, "*.txt"))
    hub.inject(faults.extra_entry("../escape"))

    weights, extra = ask(tree).json

    assert (weights["size"], weights["lfs"]["size"], weights["lfs"]["oid"]) == (1, 1, "*" * 64)
    assert extra["path"] == "../escape"
    hub.heal()
    assert ask(tree).json == healthy

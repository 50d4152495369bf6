"""Resolving, signed URLs, rate limits, and very large files."""

import contextlib
import hashlib

import anyio
import httpx
import pytest

from fetchsafe import AccessError, NetworkError, NotFoundError
from fetchsafe.core.model import Digest, Entry, RepoId
from fetchsafe.sources.hub import byte_source
from fetchsafe.sources.replies import asked_wait
from fetchsafe.sources.site import Network
from mock_hub import Virtual, faults
from tests.download.rig import BIG, HELD_BYTES, REPO, size_of
from tests.sources.reading import read_span
from tests.support.builders import KIB, MIB, random_bytes

HUGE = 60 * 10**9
UNHASHED = hashlib.sha256(b"too large to hash").hexdigest()


def test_a_file_is_resolved_once_for_all_its_ranges(rig):
    rig.keep_connections()
    rig.succeeds()
    assert len(rig.hub.log.requests("content", BIG)) > 2
    assert rig.hub.log.resolves(BIG) == 1
    assert rig.hub.log.requests(method="HEAD") == []


@pytest.mark.parametrize("route", ["resolve", "content"])
@pytest.mark.parametrize("code", [408, 429, 500, 502, 503, 504])
def test_a_passing_error_is_retried(rig, route, code):
    rig.keep_connections()
    rule = rig.hub.inject(faults.status(code), route=route, times=4)
    rig.succeeds()
    assert rule.hits == 4
    assert rig.hub.log.bytes_served() == size_of(rig.files)


@pytest.mark.parametrize("code", [429, 503])
def test_a_lasting_error_is_named(rig, code):
    rig.hub.inject(faults.status(code), route="content", file=BIG)
    rig.fails(NetworkError, f"HTTP {code}")


def test_a_file_that_is_always_told_to_wait_does_not_cost_the_others(rig):
    rig.publish({f"{number}.dat": random_bytes(KIB + number, number) for number in range(12)})
    rig.hub.inject(faults.status(429), route="content", file="0.dat")
    error = rig.fails(NetworkError, "rate limit", patience=1.5, connections=1)
    assert [finding.path for finding in error.report.findings] == ["0.dat"]


@pytest.mark.parametrize(
    ("fault", "error", "cause"),
    [
        (faults.status(401), NotFoundError, "private"),
        (faults.status(402), AccessError, "allowance"),
        (faults.status(403, error_code="GatedRepo"), AccessError, "gated"),
        (faults.status(404, error_code="EntryNotFound"), NotFoundError, "does not have it"),
    ],
)
def test_a_final_error_is_not_retried(rig, fault, error, cause):
    rule = rig.hub.inject(fault, route="resolve", file=BIG)
    rig.fails(error, cause)
    assert rule.hits == 1
    assert len(rig.hub.log.files_served()) == 2


def test_all_connections_wait_out_a_rate_limit_and_say_so(rig):
    rig.publish({f"{number}.dat": random_bytes(KIB, number) for number in range(40)})
    rig.hub.inject(faults.rate_limit(25, 1))
    rig.hub.inject(faults.status(429, retry_after=1), route="resolve", skip=3, times=1)
    rig.succeeds(connections=4)
    assert "rate limit" in rig.said("wait") and "waiting" in rig.said("wait")
    assert sum(request.status == 429 for request in rig.hub.log.requests()) <= 9


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "7"}, 7),
        ({"Retry-After": "Wed, 21 Oct 2026 07:28:30 GMT", "Date": "Wed, 21 Oct 2026 07:28:00 GMT"}, 30),
        ({"RateLimit": '"resolvers";r=0;t=240', "Retry-After": "1"}, 241),
        ({"RateLimit": '"api";r=5;t=240'}, None),
        ({"Retry-After": "soon"}, None),
        ({"Retry-After": "-5"}, None),
    ],
)
def test_the_wait_that_a_server_asks_for(headers, seconds):
    assert asked_wait(httpx.Headers(headers)) == seconds


@pytest.mark.parametrize("resumed", [False, True])
@pytest.mark.parametrize(
    ("make_fault", "most_resolves"),
    [
        (lambda: faults.expire_urls(uses=1), 20),
        (lambda: faults.expire_urls(uses=3), 20),
        (faults.bind_range, 2),
        (lambda: faults.bind_range(always=True), 20),
    ],
    ids=["one-use", "three-uses", "bound", "always-bound"],
)
def test_a_failing_signed_url_costs_few_resolves_and_no_extra_bytes(rig, resumed, make_fault, most_resolves):
    rig.keep_connections()
    if resumed:
        rig.leave_partial()
    rig.hub.inject(make_fault())
    rig.succeeds()
    assert rig.hub.log.bytes_served() == size_of(rig.files) - resumed * HELD_BYTES
    assert rig.hub.log.resolves(BIG) <= most_resolves


def test_an_endpoint_that_redirects_to_a_hub_that_signs_ranges(rig, make_hub):
    rig.keep_connections()
    origin = make_hub(mirror_of=rig.hub)
    origin.inject(faults.bind_range())
    rig.hub.inject(faults.redirect_to(origin.url, 308))
    rig.succeeds()
    assert rig.hub.log.resolves(BIG) == origin.log.resolves(BIG) == 1
    assert [request for request in origin.log.requests() if request.status == 403] == []
    assert origin.log.bytes_served() == size_of(rig.files)


def test_a_url_whose_server_is_gone_is_resolved_afresh(rig, make_hub):
    node = make_hub(mirror_of=rig.hub, direct=True)
    node.inject(faults.cut(after=100 * KIB), times=1)
    node.inject(faults.hang_up(), skip=1)
    rig.hub.inject(faults.redirect_to(node.url), file=BIG, times=1)
    rig.succeeds()
    assert node.log.bytes_served() and rig.hub.log.bytes_served(BIG)


def test_a_redirect_loop_is_named(rig):
    rig.hub.inject(faults.redirect_to(rig.hub.url), file=BIG)
    rig.fails(NetworkError, "loop")


def test_a_cdn_that_refuses_fresh_urls_is_told_from_denied_access(rig):
    rig.hub.inject(faults.cdn_refusal(403), file=BIG)
    assert "--mirror" in rig.fails(NetworkError, "the CDN at .* refused").hint


def test_a_cdn_that_serves_only_short_ranges(rig):
    rig.hub.inject(faults.cdn_refusal(400, longer_than=2000 * KIB))
    assert rig.succeeds().status == "verified"


def test_a_huge_file_that_the_cdn_calls_a_bad_request_is_said_to_need_xet(rig):
    rig.repo.commit({"huge.bin": Virtual(HUGE, sha256=UNHASHED)})
    rig.hub.inject(faults.cdn_refusal(400), file="huge.bin")
    error = rig.fails(NetworkError, "huge.bin.*60.0 GB.*needs Xet", space_check=False)
    assert "hf download" in error.hint


@pytest.mark.parametrize(("size", "code"), [(42 * 10**6, 400), (HUGE, 403)])
def test_other_refusals_are_no_evidence_of_xet(rig, size, code):
    rig.repo.commit({"large.bin": Virtual(size, sha256=UNHASHED)})
    rig.hub.inject(faults.cdn_refusal(code), file="large.bin")
    error = rig.fails(NetworkError, "the CDN at .* refused", space_check=False)
    assert "Xet" not in error.message + error.hint


def test_a_large_file_is_asked_for_by_a_range_even_when_one_lease_takes_all(rig):
    rig.tune(first_lease=32 * MIB)
    rig.succeeds(connections=1)
    assert [request.headers["Range"] for request in rig.hub.log.requests("content", BIG)] == [
        f"bytes=0-{len(rig.files[BIG]) - 1}"
    ]


@pytest.mark.parametrize("direct", [False, True])
def test_offsets_past_50_gb(hub, direct):
    hub.direct = direct
    content = Virtual(HUGE, sha256=UNHASHED)
    repo = hub.add_repo(REPO, {"huge.bin": content})
    entry, starts = Entry("huge.bin", HUGE, Digest("sha256", UNHASHED)), (0, 2**32 - 500, 50 * 10**9 + 1, HUGE - 1000)

    async def read_all():
        with contextlib.closing(Network()) as network:
            handle = byte_source(network, hub.url, RepoId(REPO), repo.head, None).file(entry)
            return [await read_span(handle, (start, start + 1000)) for start in starts]

    assert anyio.run(read_all) == [content.read(start, 1000) for start in starts]
    assert all("Range" in request.headers for request in hub.log.requests("content"))

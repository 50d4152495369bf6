"""Bytes from sources that need not be trusted."""

import pytest

from fetchsafe import IntegrityError, NetworkError, NotFoundError, repair
from mock_hub import TOKEN, faults
from tests.download.rig import BIG, HELD_BYTES, REPO, size_of
from tests.support.builders import KIB, MIB, random_bytes
from tests.support.folders import assert_holds, write_files

pytestmark = pytest.mark.slow


@pytest.fixture
def mirror(rig, make_hub):
    return make_hub(mirror_of=rig.hub)


@pytest.fixture(params=["one file", "many files"])
def any_shape(request, rig):
    rig.tune(smallest_lease=64 * KIB, largest_lease=128 * KIB)
    rig.hub.inject(faults.latency(0.02), route="content")  # so that the mirror is sure to get a turn
    if request.param == "one file":
        rig.publish({BIG: rig.files[BIG]})
    else:
        rig.publish({f"{number}.dat": random_bytes(30 * KIB, number) for number in range(24)}, lfs=["*.dat"])


def test_the_listing_comes_from_the_endpoint_and_bytes_from_both(rig, mirror, any_shape):
    rig.keep_connections()
    rig.succeeds(mirrors=[mirror.url], token=TOKEN)
    assert rig.hub.log.bytes_served() + mirror.log.bytes_served() == size_of(rig.files)
    assert rig.hub.log.bytes_served() and mirror.log.bytes_served()
    assert mirror.log.requests("tree") == mirror.log.requests("revision") == mirror.log.authorized() == []
    assert rig.said("warning") == ""


@pytest.mark.parametrize("mirror_is_faster", [True, False])
def test_the_faster_source_gets_more(rig, mirror, mirror_is_faster):
    rig.tune(smallest_lease=32 * KIB, largest_lease=64 * KIB)
    fast, slow = (mirror, rig.hub) if mirror_is_faster else (rig.hub, mirror)
    slow.inject(faults.throttle(300 * KIB, shared=True), file=BIG)
    rig.succeeds(mirrors=[mirror.url])
    assert fast.log.bytes_served() > 2 * slow.log.bytes_served()


USELESS = {
    "failing": faults.status(500),
    "forbidding": faults.status(403),
    "rate-limited": faults.status(429, retry_after=600),
    "hanging-up": faults.hang_up(),
    "silent": faults.silence(),
    "stalling": faults.stall(after=0),
    "trickling": faults.trickle(50),
    "lacking-the-commit": faults.commit_gone(),
    "login-page": faults.login_page(),
    "short-copy": faults.short_copy(),
}


@pytest.mark.parametrize("fault", USELESS.values(), ids=USELESS)
def test_a_useless_mirror_is_named_and_done_without(rig, mirror, any_shape, fault):
    rig.tune(silence=0.5)
    rule = mirror.inject(fault)
    rig.succeeds(mirrors=[mirror.url])
    assert rule.hits
    assert mirror.url in rig.said("warning")


def test_a_mirror_that_is_down(rig, any_shape, dead_endpoint):
    rig.succeeds(mirrors=[dead_endpoint])
    assert dead_endpoint in rig.said("warning")


def test_a_silent_mirror_never_gets_the_long_wait(rig, mirror):
    rig.tune(silence=0.1, left_out_for=0.0)
    rig.hub.inject(faults.throttle(4 * MIB, shared=True))
    rig.set_env({"HF_HUB_DOWNLOAD_TIMEOUT": "7", "HF_HUB_ETAG_TIMEOUT": "10"})
    mirror.inject(faults.silence())
    rig.succeeds(mirrors=[mirror.url])
    assert "silent for 7 s" not in rig.said("retry")


@pytest.mark.parametrize("liar_is_the_mirror", [True, False])
def test_the_source_of_wrong_bytes_is_named_and_dropped(rig, mirror, make_hub, any_shape, liar_is_the_mirror):
    honest = make_hub(mirror_of=rig.hub)
    liar = mirror if liar_is_the_mirror else rig.hub
    liar.inject(faults.corrupt_randomly())
    download = rig.succeeds(mirrors=[mirror.url, honest.url])
    assert [(f.kind, f.detail) for f in download.findings] == [("bad-source", f"{liar.url} sent wrong bytes")]
    assert f"{liar.url} sent wrong bytes" in rig.said("warning")
    assert download.bytes_fetched < 4 * size_of(rig.files)


def test_a_liar_gets_no_further_files(rig, mirror):
    rig.publish({f"{number}.dat": random_bytes(KIB, number) for number in range(150)})
    rig.hub.inject(faults.latency(0.005), route="content")
    mirror.inject(faults.garble())
    rig.succeeds(mirrors=[mirror.url], connections=2)
    assert 0 < len(mirror.log.files_served()) < 140


def test_a_damaged_partial_is_not_blamed_on_a_source(rig, mirror):
    with open(rig.leave_partial().data, "r+b") as partial:
        partial.write(b"rot")
    assert rig.succeeds(mirrors=[mirror.url]).findings == []


def test_a_liar_does_not_cost_the_bytes_of_an_earlier_run(rig, mirror):
    rig.keep_connections()
    rig.publish({BIG: rig.files[BIG]})
    rig.leave_partial()
    rig.hub.inject(faults.latency(0.05), route="content")
    mirror.inject(faults.garble())
    rig.succeeds(mirrors=[mirror.url])
    assert rig.hub.log.bytes_served() <= size_of(rig.files) - HELD_BYTES


def test_when_all_sources_lie_all_are_named(rig, mirror):
    for source in (rig.hub, mirror):
        source.inject(faults.corrupt(), file=BIG)
    error = rig.fails(IntegrityError, "same on every try", mirrors=[mirror.url])
    assert rig.hub.url in error.message and mirror.url in error.message


@pytest.mark.parametrize(
    "fault", [faults.status(503), faults.hang_up(), faults.silence(), faults.cdn_refusal(403), faults.status(402)]
)
def test_the_endpoints_file_service_may_be_down(rig, mirror, fault):
    rig.tune(silence=0.3)
    rig.publish({BIG: rig.files[BIG]})  # a small file does not come from the CDN, and would clear the endpoint's name
    rig.hub.inject(fault, route="content")
    rig.succeeds(mirrors=[mirror.url])
    assert rig.hub.log.bytes_served(BIG) == 0
    assert rig.hub.url in rig.said("warning")


def test_a_mirror_that_lacks_one_file_is_named_although_it_delivers_the_rest(rig, mirror):
    rig.hub.inject(faults.status(404, error_code="EntryNotFound"), route="resolve")
    mirror.inject(faults.status(404, error_code="EntryNotFound"), file=BIG)
    mirror.inject(faults.latency(0.2), route="content")
    rig.fails(NotFoundError, BIG, mirrors=[mirror.url])
    assert mirror.url in rig.said("warning")


def test_a_mirror_without_ranges_does_no_harm(rig, mirror, any_shape):
    mirror.inject(faults.ignore_range())
    assert rig.succeeds(mirrors=[mirror.url]).bytes_fetched < 2 * size_of(rig.files)


def test_a_gated_repo_comes_from_the_endpoint_with_a_line_saying_why(rig, mirror):
    rig.repo.gated = True
    rig.succeeds(mirrors=[mirror.url], token=TOKEN)
    assert mirror.log.requests() == []
    assert f"{REPO} is gated or private, and mirrors never get the token" in rig.said("info")


def test_a_mirror_does_not_stand_in_for_the_listing(rig, mirror, dead_endpoint):
    rig.tune(api_patience=1.0)
    error = rig.fails(NetworkError, "cannot reach the endpoint", endpoint=dead_endpoint, mirrors=[mirror.url])
    assert "--endpoint" in error.hint and "that you trust" in error.hint
    assert mirror.log.requests() == []


def test_an_endpoint_and_a_mirror_with_path_prefixes(rig, make_hub):
    endpoint = make_hub(mirror_of=rig.hub, prefix="/artifactory/api/hf", page_size=2)
    mirror = make_hub(mirror_of=rig.hub, prefix="/repository/hf", direct=True)
    endpoint.inject(faults.status(503), route="content", file=BIG)
    rig.succeeds(endpoint=endpoint.url + "/", mirrors=[mirror.url + "/"])
    assert BIG in mirror.log.files_served()


@pytest.mark.parametrize("kind", ["rate-limited", "failing", "silent", "trickling"])
def test_wrong_bytes_are_not_traced_through_a_useless_endpoint(rig, mirror, make_hub, kind):
    rig.tune(silence=0.5)
    honest = make_hub(mirror_of=rig.hub)
    rig.hub.inject(USELESS[kind], route="content")
    mirror.inject(faults.garble())
    download = rig.succeeds(mirrors=[mirror.url, honest.url])
    assert [finding.detail for finding in download.findings] == [f"{mirror.url} sent wrong bytes"]


@pytest.mark.parametrize("held", [0, 11 * MIB // 4])
def test_a_source_that_erred_once_is_asked_again_while_the_other_is_away(rig, mirror, held):
    rig.publish({BIG: rig.files[BIG]})
    if held:
        write_files(rig.folder, {BIG: rig.files[BIG][:held]})
    rig.hub.inject(USELESS["rate-limited"], route="resolve")
    mirror.inject(faults.garble(), times=1)
    assert rig.hub.url not in str(rig.succeeds(mirrors=[mirror.url]).findings)


def test_a_mirror_without_ranges_serves_while_the_endpoint_is_away(rig, mirror):
    rig.leave_partial()
    rig.hub.inject(USELESS["rate-limited"], route="resolve")
    mirror.inject(faults.ignore_range())
    mirror.inject(faults.cut(after=MIB + 100 * KIB), file=BIG, times=2)
    rig.succeeds(mirrors=[mirror.url])


def test_a_lying_mirror_does_not_cost_the_endpoint_a_try(rig, mirror):
    rig.publish({"a.txt": random_bytes(5 * KIB)})
    rig.hub.inject(faults.garble(), times=2)
    mirror.inject(faults.garble())
    rig.succeeds(mirrors=[mirror.url])


@pytest.mark.parametrize("fault", [faults.status(503), faults.commit_gone()], ids=["failing", "lacking-the-commit"])
def test_repair_turns_to_a_mirror_when_the_endpoint_cannot_list(rig, mirror, fault):
    rig.succeeds()
    (rig.folder / BIG).unlink()
    rig.hub.inject(fault)
    rig.tune(api_patience=0.05)
    assert repair(rig.folder, mirrors=[mirror.url]).ok
    assert_holds(rig.folder, rig.files)

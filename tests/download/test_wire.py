"""Connections that break, and answers that hold something other than what was asked for."""

import pytest

from fetchsafe import IntegrityError, NetworkError
from mock_hub import faults
from tests.download.rig import BIG, HELD, HELD_BYTES, SMALL, size_of
from tests.support.builders import KIB, MIB, random_bytes
from tests.support.folders import assert_holds

pytestmark = pytest.mark.slow


@pytest.fixture(params=["redirecting", "direct"])
def either_hub(request, rig):
    rig.hub.direct = request.param == "direct"


@pytest.fixture(params=["fresh", "resumed"])
def lacking(request, rig, either_hub):
    """How many bytes the destination lacks."""
    if request.param == "fresh":
        return size_of(rig.files)
    rig.leave_partial()
    return size_of(rig.files) - HELD_BYTES


def cases(**named):
    return pytest.mark.parametrize("fault", named.values(), ids=named)


def test_a_healthy_hub_serves_each_byte_once(rig, lacking):
    rig.keep_connections()
    assert rig.succeeds().bytes_fetched == rig.hub.log.bytes_served() == lacking
    assert {request.headers["Accept-Encoding"] for request in rig.hub.log.requests("content")} == {"identity"}
    assert list(rig.partials.iterdir()) == []


@cases(
    cut=faults.cut(after=100 * KIB),
    no_length=faults.end_early(after=100 * KIB),
    chunked=faults.end_early(after=100 * KIB, chunked=True),
    matching_length=faults.short_body(after=100 * KIB),
    capped=faults.cap_range(100 * KIB),
)
def test_bodies_that_keep_ending_early_cost_no_byte_twice(rig, lacking, fault):
    rig.keep_connections()
    rig.hub.inject(faults.cut(after=50 * KIB), times=1)  # so that every hub is asked for a range
    rule = rig.hub.inject(fault, skip=1, file=BIG)
    assert rig.succeeds().bytes_fetched == lacking
    assert rule.hits > 3
    # A whole file that is announced as short is refused unread.
    assert rig.hub.log.bytes_served() <= lacking + 100 * KIB
    assert rig.hub.direct or rig.hub.log.resolves(BIG) <= 3


@cases(
    reset=faults.reset(after=200 * KIB),
    overlong=faults.overlong(),
    overlong_undeclared=faults.overlong(declared=False),
    endless=faults.endless(),
    endless_unframed=faults.endless(chunked=False),
    range_to_end=faults.range_to_end(),
    slice_as_200=faults.slice_as_200(),
    bare_slice_as_200=faults.slice_as_200(content_range=False),
    stripped_headers=faults.strip_headers(),
    stripped_content_range=faults.strip_headers("Content-Range"),
    invented_etags=faults.invented_etags(),
    false_digests=faults.set_headers({"X-Linked-Etag": '"' + "0" * 64 + '"', "X-Linked-Size": "1"}),
    no_keep_alive=faults.set_headers({"Connection": "close"}),
    gzipped_slice=faults.gzip(ignore_range=False),
)
def test_lasting_oddities_are_lived_with_at_no_cost(rig, lacking, fault):
    rig.keep_connections()
    rig.hub.inject(fault)
    assert rig.succeeds().bytes_fetched == lacking


@cases(
    ignored=faults.ignore_range(),
    refused=faults.refuse_range(),
    from_zero=faults.range_from_zero(),
    from_zero_unadmitted=faults.range_from_zero(admit=False),
    too_early=faults.shift_range(-1000),
    too_late=faults.shift_range(1000),
    shifted_unadmitted=faults.shift_range(-1000, admit=False),
    gzip=faults.gzip(),
)
def test_range_that_is_always_mishandled_still_ends_right(rig, lacking, fault):
    rig.hub.inject(fault)
    assert rig.succeeds().bytes_fetched < 4 * size_of(rig.files)


def test_a_slice_with_no_header_to_place_it_by(rig, lacking):
    rig.hub.inject(faults.slice_as_200(content_range=False))
    rig.hub.inject(faults.strip_headers())
    assert rig.succeeds().bytes_fetched < 4 * size_of(rig.files)


@cases(
    hang_up=faults.hang_up(),
    reset=faults.hang_up(reset=True),
    cut_at_once=faults.cut(after=0),
    login_page=faults.login_page(),
    error_body=faults.error_body(),
    lfs_pointer=faults.lfs_pointer(),
    short_copy=faults.short_copy(),
    ignored_range=faults.ignore_range(),
    refused_range=faults.refuse_range(),
    range_from_zero=faults.range_from_zero(),
)
def test_a_passing_fault_costs_nothing_that_is_held(rig, either_hub, fault):
    rig.keep_connections()
    rig.leave_partial()
    rule = rig.hub.inject(fault, route="content", file=BIG, times=2)
    assert rig.succeeds().bytes_fetched == size_of(rig.files) - HELD_BYTES
    assert rule.hits == 2


def test_range_faults_that_are_far_apart_do_not_add_up_to_starting_over(rig):
    rig.publish({BIG: rig.files[BIG]})
    rig.keep_connections()
    rig.tune(largest_lease=256 * KIB)
    rule = rig.hub.inject(faults.refuse_range(), every=2)
    assert rig.succeeds(connections=1).bytes_fetched == size_of(rig.files)
    assert rule.hits > 5


def test_range_is_tried_again_when_a_body_that_ignored_it_breaks(rig):
    rig.keep_connections()
    rig.hub.inject(faults.ignore_range(), file=BIG, times=1)
    rig.hub.inject(faults.cut(at=2 * MIB), file=BIG, times=1)
    assert rig.succeeds().bytes_fetched == rig.hub.log.bytes_served() == size_of(rig.files)


def test_ignored_range_with_dropped_connections_ends(rig, either_hub):
    rig.hub.inject(faults.ignore_range())
    rig.hub.inject(faults.cut(at=MIB), file=BIG)
    rig.fails(NetworkError, BIG)
    rig.hub.heal()
    rig.keep_connections()
    assert rig.succeeds().bytes_fetched == len(rig.files[BIG]) - MIB


@pytest.mark.parametrize("name", [BIG, SMALL])
@cases(flipped=faults.corrupt(0.9), garbled=faults.garble())
def test_wrong_bytes_once_are_fetched_again(rig, lacking, name, fault):
    rule = rig.hub.inject(fault, file=name, times=1)
    rig.succeeds()
    assert rule.hits == 1
    assert f"{name}: the digest does not match" in rig.said("retry")


def test_wrong_bytes_once_do_not_cost_those_of_an_earlier_run(rig, either_hub):
    rig.leave_partial()
    rig.hub.inject(faults.garble(), file=BIG, times=1)
    rig.succeeds()
    assert min(request.offset for request in rig.hub.log.requests("content", BIG)) == MIB


@pytest.mark.parametrize("name", [BIG, SMALL])
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (faults.corrupt(0.9), "same on every try, so the source"),
        (faults.corrupt_randomly(), "vary.*network or .* hardware"),
    ],
    ids=["repeats", "varies"],
)
def test_wrong_bytes_always_are_blamed_and_the_rest_is_finished(rig, lacking, name, fault, cause):
    rig.hub.inject(fault, file=name)
    error = rig.fails(IntegrityError, f"{name}.*{cause}")
    assert [(finding.path, finding.kind) for finding in error.report.findings] == [(name, "wrong-bytes")]
    assert_holds(rig.folder, {path: data for path, data in rig.files.items() if path != name})
    assert error.report.bytes_fetched < 5 * size_of(rig.files)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (faults.login_page(), 'web page titled "Sign in"'),
        (faults.error_body(), "error message.*Internal Error"),
        (faults.lfs_pointer(), "git-lfs pointer"),
        (faults.short_copy(0.9), "short copy"),
    ],
    ids=["page", "error", "pointer", "short"],
)
@pytest.mark.parametrize("with_length", [True, False])
def test_a_stand_in_is_named_and_the_partial_is_kept(rig, either_hub, fault, cause, with_length):
    rig.keep_connections()
    partial = rig.leave_partial()
    rig.hub.inject(fault, file=BIG)
    if not with_length:
        rig.hub.inject(faults.strip_headers("Content-Length"), file=BIG)
    rig.fails(IntegrityError, cause)
    assert list(partial.held(len(rig.files[BIG]))) == HELD
    rig.hub.heal()
    assert rig.succeeds().bytes_fetched == len(rig.files[BIG]) - HELD_BYTES


@pytest.mark.parametrize("with_length", [True, False])
def test_a_login_page_in_place_of_a_small_file_is_named(rig, with_length):
    rig.hub.inject(faults.login_page(), file=SMALL)
    if not with_length:
        rig.hub.inject(faults.strip_headers("Content-Length"))
    rig.fails(IntegrityError, f"{SMALL}.*web page")


def test_a_redirect_to_a_login_page_is_not_remembered(rig, make_hub):
    portal = make_hub(mirror_of=rig.hub, direct=True)
    portal.inject(faults.login_page())
    rig.hub.inject(faults.redirect_to(portal.url), file=BIG, times=1)
    rig.succeeds()
    assert len(portal.log.requests()) == 1
    assert "web page" in rig.said("retry")


def test_pages_and_pointers_that_the_repo_really_holds_are_fetched(rig):
    page = b"<!DOCTYPE html>\n<html><head><title>Sign in</title></head></html>\n"
    rig.publish({"a.html": page, "b.dat": page + b" ", "c.txt": rig.repo.blob(BIG).pointer}, lfs=["*.dat"])
    rig.hub.inject(faults.strip_headers())
    assert rig.succeeds().bytes_fetched == size_of(rig.files)


def test_another_file_of_the_same_size_is_never_published(rig, lacking):
    rig.hub.inject(faults.other_file(random_bytes(len(rig.files[BIG]))), file=BIG)
    rig.fails(IntegrityError, "same on every try")


@pytest.mark.parametrize("name", [BIG, SMALL])
def test_a_cut_that_cannot_be_passed_keeps_the_progress(rig, either_hub, name):
    rig.keep_connections()
    rig.hub.inject(faults.cut(at=0.5), file=name)
    first = rig.fails(NetworkError, f"{name}.*closed").report.bytes_fetched
    rig.hub.heal()
    assert first + rig.succeeds().bytes_fetched == rig.hub.log.bytes_served() == size_of(rig.files)


def test_progress_resets_the_budget(rig):
    rig.publish({BIG: rig.files[BIG]})  # of two files that take turns, one would get every refusal
    rig.tune(patience=0.0, longest_patience=0.0)
    rig.hub.inject(faults.cut(after=100 * KIB))
    refusals = rig.hub.inject(faults.status(503), route="content", every=2)
    rig.succeeds(connections=1)
    assert refusals.hits > 20


def test_a_cookie_that_cannot_be_sent_back_does_not_stop_a_download(rig):
    rig.hub.inject(faults.set_headers({"Set-Cookie": "name=caf\xe9; Path=/"}), route="resolve")
    rig.succeeds()

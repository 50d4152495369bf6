"""Listings: refusals, outages, pages, names, and branches that move."""

import socket
import sys

import pytest

from fetchsafe import AccessError, FetchsafeError, ListingError, NetworkError, NotFoundError
from fetchsafe.stores.destination import Destination
from mock_hub import TOKEN, TOKEN_WITHOUT_ACCESS, faults
from tests.download.rig import BIG, HELD_BYTES, SMALL, size_of
from tests.support.builders import safetensors_bytes
from tests.support.folders import assert_holds

PASSING = {str(code): faults.status(code) for code in (408, 429, 500, 502, 503, 504)} | {
    "hang-up": faults.hang_up(),
    "cut": faults.cut(),
    "ends-early": faults.end_early(),
    "login-page": faults.login_page(),
    "error-body": faults.error_body(),
}


@pytest.mark.parametrize("fault", PASSING.values(), ids=PASSING)
def test_a_passing_fault_of_the_api_is_retried_and_shown(rig, fault):
    rules = [rig.hub.inject(fault, route=route, times=2) for route in ("revision", "tree")]
    rig.succeeds()
    assert [rule.hits for rule in rules] == [2, 2]
    assert "trying again in" in rig.said("retry") + rig.said("wait")


def test_a_silent_api_is_asked_again_whatever_the_timeout_setting(rig):
    rig.tune(api_silence=0.3)
    rig.hub.inject(faults.silence(), route="tree", times=1)
    rig.succeeds()
    assert "silent" in rig.said("retry")


def test_an_endpoint_that_never_answers(rig):
    rig.set_env({"HF_HUB_ETAG_TIMEOUT": "10"})
    rig.tune(api_patience=0.5)
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        rig.fails(
            NetworkError, "cannot reach the endpoint.*silent", endpoint=f"http://127.0.0.1:{deaf.getsockname()[1]}"
        )


def test_a_wait_of_hours_is_reported_and_not_sat_out(rig):
    rig.hub.inject(faults.status(429, retry_after=86400))
    rig.fails(NetworkError, "rate limit.*asks for a wait")
    assert len(rig.hub.log.requests()) == 1


@pytest.mark.parametrize(
    ("state", "options", "error", "cause"),
    [
        ("private", {}, NotFoundError, "private and no token"),
        ("private", {"token": TOKEN_WITHOUT_ACCESS}, NotFoundError, "token has no access"),
        ("private", {"token": "hf_wrong"}, AccessError, "rejected the token"),
        ("gated", {}, AccessError, "gated, and no token"),
        ("gated", {"token": TOKEN_WITHOUT_ACCESS}, AccessError, "gated.*not been granted"),
        ("disabled", {}, AccessError, "disabled"),
        ("gated", {"token": TOKEN, "revision": "nope"}, NotFoundError, "no revision 'nope'"),
    ],
)
def test_final_refusals_are_not_retried(rig, state, options, error, cause):
    setattr(rig.repo, state, True)
    rig.fails(error, cause, **options)
    assert len(rig.hub.log.requests("revision")) == 1
    assert rig.hub.log.resolves() == ("not been granted" in cause)  # one request learns the server's reason
    assert not rig.folder.exists()


def test_every_page_is_read_from_the_endpoint_whatever_the_link_names(rig, make_hub):
    other = make_hub(mirror_of=rig.hub)
    rig.hub.page_size = 2
    rig.hub.inject(faults.next_page_on(other.url))
    rig.succeeds(token=TOKEN)
    assert len(rig.hub.log.requests("tree")) == 3
    assert other.log.requests() == []


DOUBTFUL = {
    "repeated-page": faults.repeat_page(),
    "ignored-cursor": faults.ignore_cursor(),
    "stripped-link": faults.strip_headers("Link"),
    "name-twice": faults.extra_entry(SMALL),
    "no-digest": faults.edit_entries(lambda entry: {**entry, "oid": None}, SMALL),
    "no-size": faults.edit_entries(lambda entry: {**entry, "size": -1}, SMALL),
    "dropped-entry": faults.edit_entries(lambda entry: None, SMALL),
}


@pytest.mark.parametrize("fault", DOUBTFUL.values(), ids=DOUBTFUL)
def test_a_listing_that_may_be_incomplete_is_an_error(rig, fault):
    rig.hub.page_size = 4
    rig.hub.inject(fault, route="tree")
    rig.fails(ListingError, "unusable or incomplete")
    assert not rig.folder.exists()


def test_a_full_first_page_without_a_link_is_looked_into(rig):
    rig.publish({f"{number:04}.txt": b"x" for number in range(1000)})
    assert len(rig.run(dry_run=True).files) == 1000
    rig.repo.commit({"beyond.txt": b"the first page, and the siblings"})
    rig.hub.inject(faults.strip_headers("Link"), route="tree")
    rig.fails(ListingError, "link to the next one is lost")


def test_a_page_that_cannot_be_had_is_an_error(rig):
    rig.tune(api_patience=0.5)
    rig.hub.page_size = 2
    rig.hub.inject(faults.status(503), route="tree", skip=1)
    rig.fails(NetworkError, "cannot list files")
    assert not rig.folder.exists()


def test_masked_digests_are_never_taken_for_proof(rig):
    rig.hub.inject(faults.mask_digests())
    rig.fails(AccessError, "gated")
    rig.hub.heal()
    rig.succeeds()


@pytest.mark.parametrize("change", [-1, 1])
def test_a_wrong_size_in_the_listing_is_no_success(rig, change):
    rig.hub.inject(faults.lie_about_size(BIG, len(rig.files[BIG]) + change))
    assert rig.fails(FetchsafeError, BIG).report.status == "incomplete"


@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.parametrize("into_cache", [False, True])
def test_awkward_names_and_identical_files(rig, direct, into_cache):
    names = ["a b.txt", "100%.txt", "%41.txt", "c#d.dat", "[e].dat", "模型/权重.dat", "f+g&h=.txt"]
    names += [] if sys.platform == "win32" else ["what?.dat"]
    rig.publish({name: name.encode() for name in names} | {"twin.dat": b"c#d.dat", "nil": b""}, lfs=["*.dat"])
    rig.hub.direct = direct
    rig.succeeds(**{"local_dir": None} if into_cache else {})
    assert len(rig.hub.log.files_served()) == len(names)


@pytest.mark.parametrize(
    "name", ["../out.txt", "a/../../b", "/abs", "C:/x", "..\\x", ".fetchsafe/../../x", ".git/hooks/x"]
)
def test_a_name_that_leaves_the_folder_is_refused_before_any_write(rig, name):
    rig.hub.inject(faults.extra_entry(name))
    rig.fails(ListingError, "unsafe name")
    assert list(rig.folder.parent.iterdir()) == []


def test_names_that_collide_on_this_disk_are_refused_before_any_write(rig, monkeypatch):
    monkeypatch.setattr(Destination, "folds_case", lambda _: True)
    rig.publish({"README.md": b"one", "readme.md": b"two"})
    rig.fails(ListingError, "collide")
    assert not rig.folder.exists()


CHANGES = {BIG: safetensors_bytes(seed=9), SMALL: b"{}"}


@pytest.mark.parametrize("after", range(5))
def test_a_branch_that_moves_leaves_one_commit(rig, after):
    first = rig.repo.head
    rig.hub.inject(faults.move_branch(rig.repo, CHANGES), skip=after)
    assert rig.succeeds().commit == first != rig.repo.head


@pytest.mark.parametrize("after", range(3))
def test_a_commit_that_disappears_gives_way_to_the_new_head(rig, after):
    rig.hub.inject(faults.move_branch(rig.repo, CHANGES, squash=True), skip=after)
    rig.files |= CHANGES
    assert rig.succeeds(connections=1).commit == rig.repo.head


def test_a_pinned_commit_that_disappears_is_an_error(rig):
    rig.hub.inject(faults.move_branch(rig.repo, CHANGES, squash=True), skip=1)
    rig.fails(NotFoundError, "no revision", revision=rig.repo.head)


def test_an_endpoint_that_knows_only_branches(rig):
    rig.hub.direct = True
    rig.hub.inject(faults.commit_gone())
    assert rig.succeeds().commit == rig.repo.head


@pytest.mark.parametrize("changed", [BIG, SMALL])
def test_between_runs_a_partial_serves_only_the_same_digest(rig, changed):
    rig.keep_connections()
    rig.leave_partial()
    rig.repo.commit({changed: CHANGES[changed]})
    rig.files[changed] = CHANGES[changed]
    assert rig.succeeds().bytes_fetched == size_of(rig.files) - (0 if changed == BIG else HELD_BYTES)


@pytest.mark.parametrize("into_cache", [False, True])
@pytest.mark.parametrize("outage", ["refused", "503"])
def test_with_the_hub_down_only_a_complete_copy_succeeds(rig, into_cache, outage):
    options = {"local_dir": None} if into_cache else {}
    path = rig.succeeds(**options).path
    rig.tune(api_patience=0.4, brief_patience=0.2)
    if outage == "refused":
        rig.hub.stop()
    else:
        rig.hub.inject(faults.status(503))
    [note] = rig.succeeds(**options).findings
    assert "could not look for updates" in note.detail
    (path / SMALL).resolve().unlink()
    rig.fails(NetworkError, "lacks 1 file", **options)


def test_with_the_hub_down_an_unfinished_copy_fails(rig):
    rig.hub.inject(faults.status(500), route="content", file=BIG)
    rig.fails(NetworkError, "HTTP 500")
    rig.tune(api_patience=0.4, brief_patience=0.2)
    rig.hub.inject(faults.status(503))
    rig.fails(NetworkError, "HTTP 503")
    del rig.files[BIG]
    assert_holds(rig.folder, rig.files)


def test_a_gated_repos_refusal_quotes_the_server(rig):
    rig.publish(rig.files, gated=True)
    error = rig.fails(AccessError, 'says: "Access to model org/model is restricted."', token=TOKEN_WITHOUT_ACCESS)
    assert "pending" in error.hint


@pytest.mark.parametrize("route", ["revision", "resolve"])
def test_the_servers_warning_is_shown_once_and_without_the_token(rig, route):
    rig.hub.inject(faults.set_headers({"X-HF-Warning": f"expiry; {TOKEN} expires soon"}), route=route)
    rig.succeeds(token=TOKEN)
    assert rig.said("warning") == "127.0.0.1 says: *** expires soon"

"""Spending few of the Hub's API calls, and living with its limits and its tokens."""

import json

import pytest

import fetchsafe
from fetchsafe import AccessError, NotFoundError, UsageError
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import RepoId
from fetchsafe.runtime.settings import Settings
from fetchsafe.session import open_session
from mock_hub import TOKEN, faults
from mock_hub.messages import hub_error
from tests.download.rig import BIG, REPO, SMALL
from tests.support.builders import safetensors_bytes
from tests.support.folders import assert_holds, read_files, repo_folder

MANY = {f"data/{part}/{number}.txt": f"{part}{number}".encode() for part in "abcdefgh" for number in range(10)}


def api_calls(hub):
    return [request for request in hub.log.requests() if request.route in ("revision", "tree", "paths-info")]


def under(prefix):
    return {path: data for path, data in MANY.items() if path.startswith(prefix)}


@pytest.fixture
def huge(rig):
    rig.hub.page_size = 12
    rig.publish(MANY)
    return rig


@pytest.mark.parametrize(
    ("options", "prefix", "calls"),
    [
        ({"files": "data/g/7.txt"}, "data/g/7", 3),
        ({"files": "./data/g/"}, "data/g/", 4),
        ({"files": "data/g/7*"}, "data/g/7", 4),
        ({"include": "data/g/*.txt", "exclude": "data/h/*"}, "data/g/", 4),
        ({"include": "data/g/"}, "data/g/", 4),
        ({"include": "*/g/*"}, "data/g/", 9),
    ],
)
def test_a_part_of_a_huge_repo_costs_a_few_calls(huge, options, prefix, calls):
    huge.files = under(prefix)
    huge.run(**options)
    assert_holds(huge.folder, huge.files)
    assert (len(api_calls(huge.hub)), huge.said("warning")) == (calls, "")
    huge.hub.log.clear()
    assert huge.run(**options).bytes_fetched == 0
    assert len(api_calls(huge.hub)) == 1
    assert huge.run(**options, offline=True).ok and fetchsafe.verify(huge.folder, offline=True).ok


def test_a_partial_listing_is_recorded_as_such_and_is_not_given_to_hf(huge, cache):
    huge.run(files="data/g/7.txt", local_dir=None)
    root = repo_folder(cache, huge.repo)
    [record] = root.glob(".fetchsafe/records/*.json")
    assert (json.loads(record.read_bytes())["whole"], list(root.glob("trees/*"))) == (False, [])
    for options in ({}, {"include": "data/g/*"}, {"include": "data/a/*"}):
        with pytest.raises(NotFoundError, match="no file list"):
            huge.run(**options, local_dir=None, offline=True)
    huge.succeeds(local_dir=None)
    assert len(list(root.glob("trees/*"))) == 1


def test_checking_a_part_of_a_huge_repo_costs_no_listing(huge):
    path = huge.run(files="data/g/7.txt", local_dir=None).path
    huge.hub.log.clear()
    assert fetchsafe.verify(REPO).ok
    path.resolve().write_bytes(b"")
    assert [check.status for check in (fetchsafe.verify(REPO), fetchsafe.audit())] == ["damaged", "damaged"]
    assert api_calls(huge.hub) == []


@pytest.mark.parametrize("into_cache", [False, True])
def test_repairing_a_part_of_a_huge_repo_costs_a_few_calls(huge, into_cache):
    options = {"include": "data/g/*"} | ({"local_dir": None} if into_cache else {})
    path = huge.run(**options).path
    (path / "data/g/7.txt").resolve().write_bytes(b"")
    huge.hub.log.clear()
    assert fetchsafe.repair(REPO if into_cache else path).ok
    assert len(api_calls(huge.hub)) == 3
    assert_holds(path, under("data/g/"))
    assert huge.run(**options, offline=True).ok


def test_a_file_beside_a_partial_listing_is_still_compared_with_the_hub(huge):
    path = huge.run(files="data/g/7.txt", local_dir=None).path
    path.with_name("8.txt").write_bytes(b"??")
    damage = [finding.path for finding in fetchsafe.verify(REPO).findings if finding.severity == "damage"]
    assert damage == ["data/g/8.txt"]


def test_a_marker_beside_a_partial_listing_is_still_compared_with_the_hub(huge, cache):
    huge.run(files="data/g/7.txt", local_dir=None)
    marker = repo_folder(cache, huge.repo) / ".no_exist" / huge.repo.head / "data/g/8.txt"
    marker.parent.mkdir(parents=True)
    marker.touch()
    assert [finding.kind for finding in fetchsafe.verify(REPO).findings] == ["false-marker"]


def test_a_name_that_a_huge_repo_lacks_costs_no_more(huge):
    with pytest.raises(UsageError, match="no file or folder"):
        huge.run(files="data/g/70.txt")
    assert len(api_calls(huge.hub)) == 3


@pytest.mark.parametrize("fault", [faults.status(404), faults.status(405), faults.status(501), faults.hang_up()])
def test_an_endpoint_without_the_route_is_listed_whole(huge, fault):
    huge.tune(api_patience=0.5)
    rule = huge.hub.inject(fault, route="paths-info")
    assert huge.run(files="data/g/7.txt").path.read_bytes() == b"g7"
    assert rule.hits and len(huge.hub.log.requests("tree")) == 8


def test_an_update_of_one_file_does_not_take_the_others_for_dropped(huge):
    huge.repo.commit({"z/config.json": b"{}", "z/tokenizer.json": b"[]"})
    huge.run(files=["z/config.json", "z/tokenizer.json"])
    huge.repo.commit({"z/tokenizer.json": b"[1]"})
    assert huge.run(files="z/tokenizer.json").findings == []
    assert read_files(huge.folder) == {"z/config.json": b"{}", "z/tokenizer.json": b"[1]"}


def test_one_shard_of_a_partly_listed_set_is_no_alarm(huge):
    shards = {f"z/model-0000{number}-of-00002.safetensors": safetensors_bytes(seed=number) for number in (1, 2)}
    huge.repo.commit(shards)
    assert huge.run(files=min(shards)).findings == []


def test_an_entry_of_unknown_type_does_not_block_the_repo(rig):
    rig.repo.commit({"submodule": b"x"})
    rig.hub.inject(faults.edit_entries(lambda entry: {"type": "unknown", "path": "submodule"}, "submodule"))
    rig.succeeds()


@pytest.mark.parametrize("code", [429, 503])
def test_after_a_limit_or_an_outage_a_check_stops_asking_and_says_so_once(hub, code):
    hub.inject(faults.status(code, retry_after=200))
    events = []
    with open_session(Settings.load(), events.append) as session:
        for number in range(3):
            with pytest.raises(Fault, match=f"HTTP {code}"):
                session.catalog.file_list(RepoId(f"org/model{number}"), "main")
            assert session.catalog.head(RepoId(f"org/model{number}"), "main") is None
    assert (len(hub.log.requests()), [event.kind for event in events]) == (1, ["warning"])


@pytest.fixture
def limited(rig):
    """One file is here already, and the API asks twice for a longer wait than any patience."""
    rig.run(files=SMALL)
    rig.tune(api_patience=0.3, brief_patience=0.1)
    return rig.hub.inject(faults.status(429, retry_after=1), route="revision", times=2)


def test_with_something_cached_a_limit_is_still_waited_out(rig, limited):
    assert rig.succeeds().findings == []
    assert limited.hits == 2 and "trying again" in rig.said("wait")


@pytest.mark.parametrize("is_pinned", [False, True])
def test_a_limit_is_not_waited_out_where_the_saved_listing_will_do(rig, limited, is_pinned):
    download = rig.succeeds(revision=rig.repo.head) if is_pinned else rig.run(files=SMALL)
    assert (limited.hits, [finding.kind for finding in download.findings]) == (1, ["no-update-check"])


@pytest.mark.parametrize("is_renewed", [True, False])
def test_a_token_that_expires_in_mid_run_is_asked_for_again(rig, monkeypatch, is_renewed):
    rig.repo.private = True
    monkeypatch.setenv("HF_TOKEN", "hf_expiring")

    def accept_until_the_first_file(request, response):
        if request.headers.get("Authorization") != "Bearer hf_expiring":
            return response
        if request.file:
            monkeypatch.setenv("HF_TOKEN", TOKEN if is_renewed else "hf_expiring")
            return hub_error(401, "Invalid credentials in Authorization header")
        request.headers["Authorization"] = f"Bearer {TOKEN}"
        return rig.hub._routes.answer(request)

    rig.hub.inject(faults.call(accept_until_the_first_file))
    if is_renewed:
        rig.succeeds()
    else:
        rig.fails(AccessError, "rejected the token")


@pytest.mark.parametrize("routes", [["resolve"], ["revision", "tree", "resolve"]])
@pytest.mark.parametrize("state", ["gated", "private"])
def test_a_redirect_that_drops_the_token_is_named(rig, make_hub, routes, state):
    setattr(rig.repo, state, True)
    rig.hub.inject(faults.redirect_to(make_hub(mirror_of=rig.hub).url, 308), route=routes)
    error = rig.fails(AccessError, "redirected to .* not sent the token", token=TOKEN)
    assert "--endpoint" in error.hint and "terms" not in error.hint


@pytest.mark.parametrize("revision", ["main", "dev"])
@pytest.mark.parametrize("into_cache", [False, True])
def test_repair_works_where_only_branches_are_served(rig, into_cache, revision):
    rig.files["new.txt"] = b"new"
    rig.repo.commit({"new.txt": b"new"}, branch=revision)
    rig.hub.direct = True
    rig.hub.inject(faults.commit_gone())
    path = rig.succeeds(revision=revision, **{"local_dir": None} if into_cache else {}).path
    (path / BIG).resolve().write_bytes(b"")
    assert fetchsafe.repair(REPO if into_cache else path).ok
    assert_holds(path, rig.files)

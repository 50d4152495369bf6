"""ModelScope as a mirror and as a registry."""

import json
import os

import pytest

import fetchsafe
from fetchsafe.sources.modelscope import endpoint_of
from mock_hub import TOKEN, faults
from mock_hub.modelscope import CUT_AT, SCOPE_TOKEN
from tests.support.builders import KIB, MIB, random_bytes, safetensors_bytes
from tests.support.folders import assert_holds, write_files
from tests.support.modelscope import snapshot
from tests.support.origins import flip

pytestmark = pytest.mark.slow

WEIGHTS = safetensors_bytes(300 * KIB)
FILES = {"config.json": b"{}", "model.safetensors": WEIGHTS, "a b/c#&.txt": b"text", "empty": b""}
URI = "modelscope://org/m-0.5B"
ID = "org/m-0.5B"


def warnings_of(call, *arguments, **options):
    events = []
    call(*arguments, **options, progress=events.append)
    return [event.message for event in events if getattr(event, "kind", None) == "warning"]


def test_no_test_can_reach_the_live_service(dead_endpoint):
    assert {endpoint_of("modelscope://"), endpoint_of("modelscope-ai://")} == {dead_endpoint}
    assert os.environ["MODELSCOPE_DOWNLOAD_INTRA_CLOUD"] == "false"


@pytest.mark.parametrize(("mirror", "name"), [("modelscope", ID), ("modelscope://other/name", "other/name")])
def test_a_mirror_supplies_files_by_digest_under_any_name(hub, scope, folder, mirror, name):
    hub.add_repo(ID, FILES)
    scope.add_repo(name, {"config.json": b"{ }", "weights/renamed.safetensors": WEIGHTS})
    hub.inject(faults.status(503), route="resolve", file="model.safetensors")
    fetchsafe.get(ID, local_dir=folder, mirrors=[mirror])
    assert_holds(folder, FILES)
    assert scope.log.files_served() == {"weights/renamed.safetensors"}


@pytest.mark.parametrize("theirs", [None, {"model.safetensors": WEIGHTS[:-1] + b"!"}, {"README.md": b"x"}])
def test_what_a_mirror_lacks_comes_from_the_endpoint_without_fuss(hub, scope, folder, theirs):
    hub.add_repo(ID, FILES)
    theirs and scope.add_repo(ID, theirs)
    assert warnings_of(fetchsafe.get, ID, local_dir=folder, mirrors=["modelscope"]) == []
    assert_holds(folder, FILES)
    assert scope.log.requests("tree") and not scope.log.resolves()


def test_a_mirror_that_lies_is_named_and_not_believed(hub, scope, folder):
    files = {f"{number}.bin": random_bytes(MIB + number) for number in range(4)}
    hub.add_repo(ID, files), scope.add_repo(ID, files)
    hub.inject(faults.call(lambda *_: scope.log.wait_for_bytes(MIB)), route="content")
    scope.inject(faults.garble())
    report = fetchsafe.get(ID, local_dir=folder, mirrors=["modelscope"])
    assert_holds(folder, files)
    assert [finding.detail for finding in report.findings] == [f"{scope.url} sent wrong bytes"]


def test_a_mirror_that_cannot_be_listed_is_named_and_left_out(hub, scope, folder):
    hub.add_repo(ID, FILES), scope.add_repo(ID, FILES)
    scope.inject(faults.status(403))
    (warning,) = warnings_of(fetchsafe.get, ID, local_dir=folder, mirrors=["modelscope"])
    assert f"without the mirror {URI}" in warning
    assert_holds(folder, FILES)


def test_repair_uses_the_mirror_while_the_hub_is_down(hub, scope, folder):
    hub.add_repo(ID, FILES), scope.add_repo(ID, FILES)
    fetchsafe.get(ID, local_dir=folder)
    os.truncate(folder / "model.safetensors", len(WEIGHTS) - 1000)
    hub.stop()
    assert fetchsafe.repair(folder, mirrors=["modelscope"]).status == "verified"
    assert scope.log.bytes_served() == 1000


def test_a_private_repos_name_is_not_told_to_the_mirror(hub, scope, folder):
    hub.add_repo(ID, FILES, private=True)
    fetchsafe.get(ID, local_dir=folder, mirrors=["modelscope"], token=TOKEN)
    assert scope.log.requests() == []


def test_each_token_goes_only_to_its_own_registry(hub, scope, tmp_path, monkeypatch):
    hub.add_repo(ID, FILES), scope.add_repo(ID, FILES, private=True)
    with pytest.raises(fetchsafe.NotFoundError) as caught:
        fetchsafe.get(URI, token=TOKEN)
    assert "MODELSCOPE_API_TOKEN" in caught.value.hint
    monkeypatch.setenv("MODELSCOPE_API_TOKEN", f" {SCOPE_TOKEN}\n")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    fetchsafe.get(ID, local_dir=tmp_path / "a", mirrors=["modelscope"])
    fetchsafe.get(URI, local_dir=tmp_path / "b", mirrors=[hub.url], token=TOKEN, force_download=True)

    def heard(server, origin=None):
        return str(
            [[each.headers.get(n) for n in ("Authorization", "Cookie")] for each in server.log.requests(origin=origin)]
        )

    assert SCOPE_TOKEN not in heard(hub) and TOKEN not in heard(scope)
    assert f"m_session_id={SCOPE_TOKEN}" in heard(scope, "hub")
    assert scope.log.requests(origin="cdn") and SCOPE_TOKEN not in heard(scope, "cdn")
    assert not any(SCOPE_TOKEN.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    monkeypatch.setenv("MODELSCOPE_API_TOKEN", "expired")
    with pytest.raises(fetchsafe.AccessError, match="rejected the token"):
        fetchsafe.get(URI)


@pytest.mark.parametrize("kind", ["model", "dataset"])
def test_the_real_client_fetches_nothing_again(hub, scope, modelscope, cli, kind):
    repo = scope.add_repo(ID, FILES, type=kind)
    result = cli("get", f"https://modelscope.cn/{kind}s/{ID}/files", "--json").json
    folder = snapshot(ID, plural=f"{kind}s")
    assert [result[key] for key in ("path", "repo", "repo_type", "commit")] == [str(folder), URI, kind, repo.head]
    assert_holds(folder, FILES)
    scope.log.clear()
    modelscope(ID, "--repo-type", kind)
    assert scope.log.requests("tree") and not scope.log.resolves()
    assert cli("verify", URI, "--repo-type", kind, "--offline").code == 0
    assert hub.log.requests() == []


def test_selection_flags_revisions_and_places(scope, tmp_path, monkeypatch):
    repo = scope.add_repo(ID, FILES | {"pytorch_model.bin": b"twice"})
    repo.tag("release/v1"), repo.commit({"config.json": b"[]"})
    monkeypatch.setenv("MODELSCOPE_CACHE", str(tmp_path / "cache"))
    report = fetchsafe.get(URI, weights="auto", exclude="a b/*", revision="release/v1")
    assert report.path == tmp_path / "cache/models/org--m-0.5B/snapshots/release/v1"
    assert_holds(report.path, {name: FILES[name] for name in ("config.json", "model.safetensors", "empty")})
    assert fetchsafe.get(URI, "config.json").path.read_bytes() == b"[]"
    targets = fetchsafe.audit(all=True, offline=True).targets
    assert [(target.model, target.status) for target in targets] == [(ID, "verified"), (f"{ID}@release/v1", "verified")]
    fetchsafe.get(URI, "model.safetensors", output=tmp_path / "one.safetensors")
    os.truncate(tmp_path / "one.safetensors", 5000)
    assert fetchsafe.repair(tmp_path / "one.safetensors").targets[0].repo == URI
    assert (tmp_path / "one.safetensors").read_bytes() == WEIGHTS


def test_a_namesake_in_hfs_cache_is_not_taken_for_it(hub, scope):
    hub.add_repo(ID, FILES), scope.add_repo(ID, FILES)
    fetchsafe.get(ID)
    with pytest.raises(fetchsafe.NotFoundError):
        fetchsafe.get(URI, offline=True)
    with pytest.raises(fetchsafe.NotFoundError, match="not in ModelScope's cache"):
        fetchsafe.verify(URI)
    assert fetchsafe.get(URI).bytes_fetched < len(WEIGHTS)
    assert fetchsafe.get(URI, offline=True).status == "verified"


def test_a_folder_can_change_registries(hub, scope, folder):
    hub.add_repo(ID, FILES), scope.add_repo(ID, FILES | {"config.json": b"[]", "configuration.json": b"{}"})
    fetchsafe.get(ID, local_dir=folder)
    assert fetchsafe.get(URI, local_dir=folder).bytes_fetched <= 4
    for offline in (True, False):
        report = fetchsafe.verify(folder, offline=offline)
        assert (report.status, report.targets[0].repo) == ("verified", URI)


def test_a_bare_folder_is_checked_and_mended_against_a_named_repo(scope, folder):
    scope.add_repo(ID, FILES)
    flip(write_files(folder, FILES) / "model.safetensors")
    assert fetchsafe.verify(folder, repo=URI).exit_code == 3
    assert fetchsafe.repair(folder, repo=URI).status == "verified"
    assert fetchsafe.verify(folder, offline=True).status == "verified"


@pytest.mark.parametrize("tells_commits", [True, False])
def test_a_lock_holds_both_registries(hub, scope, cli, tmp_path, tells_commits):
    scope.tells_commits = tells_commits
    hub.add_repo(ID, {"config.json": b"[]"})
    repo, lock = scope.add_repo(ID, FILES), tmp_path / "fetchsafe.lock"
    assert cli("lock", ID).code == 0
    assert (json.loads(lock.read_bytes())["version"], b"registry" in lock.read_bytes()) == (1, False)
    assert cli("lock", URI).code == 0
    document = json.loads(lock.read_bytes())
    pin = next(pin for pin in document["repos"] if pin.get("registry") == "modelscope")
    assert (document["version"], pin["revision"], pin["commit"] == repo.head) == (2, "master", tells_commits)
    repo.commit({"README.md": b"later"})
    assert cli("verify", "--lock", lock).code == 1
    assert cli("get", "--lock", lock).code == 0
    assert_holds(snapshot(ID), FILES)
    flip(snapshot(ID) / "model.safetensors")
    assert cli("verify", "--lock", lock, "--offline").code == 1
    assert cli("repair", URI, "--lock", lock).code == 0
    assert cli("verify", "--lock", lock, "--offline").code == 0
    assert cli("lock", "--update", "--json").json["repos"][0]["added"] == ["README.md"]


def test_where_no_commit_is_told_the_digests_are_the_pin(scope, tmp_path, folder):
    scope.tells_commits = False
    repo, lock = scope.add_repo(ID, FILES), tmp_path / "fetchsafe.lock"
    commit = fetchsafe.lock(URI, lock=lock).repos[0].commit
    assert fetchsafe.get(URI, local_dir=folder).commit == commit
    repo.commit({"config.json": b"[]"})
    os.truncate(folder / "model.safetensors", 5000)
    assert fetchsafe.repair(folder).status == "verified"
    assert_holds(folder, FILES)
    with pytest.raises(fetchsafe.FetchsafeError, match=r"config\.json"):
        fetchsafe.get(URI, lock=lock, local_dir=tmp_path / "locked")
    assert not (tmp_path / "locked/config.json").exists()
    with pytest.raises(fetchsafe.UsageError, match="has changed"):
        fetchsafe.lock(URI, lock=lock, include="*.json")
    assert fetchsafe.get(URI, local_dir=folder).commit != commit
    assert not list(folder.glob(".fetchsafe/aside/**/config.json"))


@pytest.mark.parametrize("kind", ["model", "dataset"])
def test_a_long_listing_is_completed(scope, tmp_path, kind):
    scope.add_repo(ID, {f"{number % 2}/x/{number}": b"x" for number in range(CUT_AT + 1)} | {"z": b"z"}, type=kind)
    scope.inject(faults.status(403), route="tree", skip=1, times=1)
    assert fetchsafe.lock(URI, repo_type=kind, lock=tmp_path / "lock").repos[0].files == CUT_AT + 2


def test_a_folder_that_cannot_be_listed_whole_is_refused(scope, folder):
    scope.add_repo(ID, {f"many/{number}": b"x" for number in range(CUT_AT + 1)})
    with pytest.raises(fetchsafe.ListingError, match="at most 3,000"):
        fetchsafe.get(URI, local_dir=folder)
    assert not folder.exists()


@pytest.mark.parametrize("name", ["model.safetensors", "a b/c#&.txt"])
def test_a_file_without_a_digest_is_never_verified(scope, folder, name):
    scope.add_repo(ID, FILES)
    scope.without_digest.add(name)
    with pytest.raises(fetchsafe.ListingError, match="no digest"):
        fetchsafe.get(URI, local_dir=folder)
    assert name not in [file.path for file in fetchsafe.get(URI, local_dir=folder, exclude=name).files]
    write_files(folder, FILES), write_files(snapshot(ID), FILES)
    for place in (folder, snapshot(ID)):
        report = fetchsafe.verify(place)
        assert (report.exit_code, [finding.path for finding in report.findings]) == (3, [name])
    assert fetchsafe.verify(folder, offline=True).exit_code == (3 if name == "model.safetensors" else 0)


def test_a_range_may_come_as_200_and_a_passing_500_is_retried(scope, folder):
    scope.direct = True
    scope.add_repo(ID, FILES)
    write_files(folder, FILES | {"model.safetensors": WEIGHTS[:-1000]})
    scope.inject(faults.status(500), route="resolve", times=1)
    assert fetchsafe.get(URI, local_dir=folder).bytes_fetched == 1000
    assert [record.status for record in scope.log.requests("resolve")] == [500, 200]


def test_a_missing_file_is_told_from_a_passing_500(scope, tmp_path):
    repo = scope.add_repo(ID, FILES)
    fetchsafe.lock(URI, lock=(lock := tmp_path / "lock"))
    lock.write_bytes(lock.read_bytes().replace(b"a b/", b"gone/"))
    with pytest.raises(fetchsafe.NotFoundError, match="no such file"):
        fetchsafe.get(URI, lock=lock, revision=repo.head)
    assert scope.log.resolves("gone/*") == 1

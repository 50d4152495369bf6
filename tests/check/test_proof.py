"""States in which nothing is seen to be wrong, and yet nothing shows the copy to be whole."""

import json
import os
import shutil
import threading

import pytest

import fetchsafe
from fetchsafe.core.report import verdict
from fetchsafe.stores import json_files
from mock_hub import faults
from tests.support.builders import KIB, MIB, safetensors_bytes
from tests.support.folders import repo_folder, snapshot_folder, write_files
from tests.support.origins import by_hf, faults_in, flip, link, notes_in
from tests.support.systems import needs_symlinks

pytestmark = pytest.mark.slow

NAME = "model.safetensors"
FILES = {"config.json": b'{"a":1}', NAME: safetensors_bytes(64 * KIB)}
LONG_LIMIT = faults.status(429, retry_after=3600)


@pytest.mark.parametrize("states", [set(), {"noted"}, {"sound"}, {"proven", "sound"}, {"proven", "unproven"}])
def test_success_has_to_be_shown(states):
    assert verdict(states, "verified") == ("unchecked", 3)


def as_old_clients_leave_it(hub, repo, cache, **options):
    by_hf(None, hub, repo, **options)
    shutil.rmtree(repo_folder(cache, repo) / "trees")
    return snapshot_folder(cache, repo)


@pytest.mark.parametrize("suffix", [".incomplete", ".downloadInProgress", ".part"])
@pytest.mark.parametrize("hub_is", ["up", "limited", "offline"])
def test_a_partial_of_the_only_weights_is_never_exit_0(hub, cache, suffix, hub_is):
    repo = hub.add_repo("org/model", FILES)
    snapshot = as_old_clients_leave_it(hub, repo, cache, allow_patterns=["config.json"])
    write_files(repo_folder(cache, repo) / "blobs", {repo.blob(NAME).etag + suffix: FILES[NAME][:9000]})
    if hub_is == "limited":
        hub.inject(LONG_LIMIT)
    options, code = {"offline": hub_is == "offline"}, 1 if hub_is == "up" else 3
    reports = [fetchsafe.verify("org/model", **options), fetchsafe.audit(**options)]
    reports.append(fetchsafe.explain("OSError: no file named model.safetensors", path=snapshot, **options))
    assert [report.exit_code for report in reports] == [code] * 3
    assert fetchsafe.audit(quick=True, **options).exit_code == 3
    assert fetchsafe.repair(**options).exit_code == (0 if hub_is == "up" else 3)
    assert hub_is != "up" or (snapshot / NAME).read_bytes() == FILES[NAME]


@pytest.mark.parametrize("place", ["cache", "folder"])
def test_nor_is_it_while_hf_is_still_fetching_them(hub, hf, cli, folder, place):
    hub.add_repo("org/model", FILES)
    words, target = (["--local-dir", folder], folder) if place == "folder" else ([], "org/model")
    hub.inject(faults.stall(at=9000), file=NAME)
    child = hf.spawn("download", "org/model", "--max-workers", "1", *words)
    hub.log.wait_for_bytes(9000, NAME)
    for report in fetchsafe.verify(target), fetchsafe.verify(target, offline=True), fetchsafe.repair(target):
        assert (report.exit_code, faults_in(report)) == (3, {".": "in-progress"})
    assert place == "folder" or "A download is running, and" in cli("audit").stdout
    assert place == "folder" or faults_in(fetchsafe.repair()) == {".": "in-progress"}
    child.kill()


def test_nor_is_it_when_the_partial_is_all_that_a_repo_has(hub, cache):
    fetchsafe.get(hub.add_repo("org/other", {"a.txt": b"a"}).id)
    repo = hub.add_repo("org/model", FILES)
    write_files(repo_folder(cache, repo) / "blobs", {f"{repo.blob(NAME).etag}.downloadInProgress": FILES[NAME][:9000]})
    for report in fetchsafe.audit(), fetchsafe.audit(quick=True), fetchsafe.repair():
        assert (report.exit_code, faults_in(report)) == (3, {".": "only-partials"})
    fetchsafe.get(repo.id)
    assert fetchsafe.audit().ok


def test_zero_files_are_never_verified(hub, cache):
    repo = hub.add_repo("org/model", FILES)
    snapshot_folder(cache, repo).mkdir(parents=True)
    assert fetchsafe.audit().exit_code == 3
    fetchsafe.get(hub.add_repo("org/other", FILES).id)
    assert [target.repo for target in fetchsafe.audit().targets] == ["org/other"]


@pytest.mark.parametrize("code", [429, 503])
def test_a_listing_that_was_wanted_and_did_not_come_is_exit_3(hub, cache, cli, code):
    repo = hub.add_repo("org/model", {"a.txt": b"a", "b.txt": b"b"})
    snapshot = as_old_clients_leave_it(hub, repo, cache)
    for name, other in ("a.txt", "b.txt"), ("b.txt", "a.txt"):
        link(snapshot / name, f"../../blobs/{repo.blob(other).etag}")
    rule = hub.inject(faults.status(code, retry_after=3600))
    result = cli("verify", "org/model")
    assert result.code == 3 and "file list could not be fetched" in result.stdout
    rule.remove()
    for words in ["verify", "org/model", "--offline"], ["audit"]:
        result = cli(*words)
        assert result.code == 0 and "Without the file list of the repo" in result.stdout
    assert cli("verify", "org/model").code == 1


@needs_symlinks
def test_true_markers_cost_no_request(hub, cache):
    repo = hub.add_repo("org/model", FILES)
    snapshot = as_old_clients_leave_it(hub, repo, cache)
    write_files(repo_folder(cache, repo) / ".no_exist" / snapshot.name, {"added_tokens.json": b""})
    hub.log.clear()
    assert (fetchsafe.audit().status, hub.log.requests()) == ("verified", [])


@pytest.fixture
def claim_from_elsewhere(hub, cache):
    """What a `get` in another container leaves once it has fetched the config."""
    repo = hub.add_repo("org/model", FILES)
    rule = hub.inject(faults.status(404, error_code="EntryNotFound"), file=NAME)
    with pytest.raises(fetchsafe.NotFoundError):
        fetchsafe.get("org/model")
    rule.remove()
    claim = json.dumps({"version": 1, "owner": "0badc0de-0badc0de-1-abcdef", "label": "fetchsafe"})
    return write_files(repo_folder(cache, repo) / ".fetchsafe/partial", {"run.claim": claim}) / "run.claim"


def test_a_download_that_was_killed_in_another_container_is_not_running(claim_from_elsewhere):
    assert faults_in(fetchsafe.audit()) == {NAME: "missing"}
    assert fetchsafe.repair().bytes_fetched == len(FILES[NAME])


def test_one_whose_heartbeat_moves_is(claim_from_elsewhere):
    ended = threading.Event()

    def beat():
        while not ended.wait(0.05):
            os.utime(claim_from_elsewhere)

    threading.Thread(target=beat).start()
    try:
        report = fetchsafe.audit()
    finally:
        ended.set()
    assert (report.exit_code, notes_in(report)) == (0, {"in-progress"})


def test_an_interrupted_download_is_called_unfinished_at_its_real_cost(hub, cli):
    data = safetensors_bytes(3 * MIB)
    hub.add_repo("org/model", FILES | {NAME: data})
    hub.inject(faults.cut(at=MIB), file=NAME, times=1)
    hub.inject(faults.status(503, retry_after=86400), file=NAME, route="content", skip=1)
    with pytest.raises(fetchsafe.NetworkError):
        fetchsafe.get("org/model", connections=1)
    hub.heal()
    result = cli("audit")
    assert result.code == 1 and "A download is unfinished" in result.stdout and "damaged" not in result.stdout
    cost = fetchsafe.audit().bytes_to_fetch
    assert cost == fetchsafe.repair().bytes_fetched < len(data)


def test_a_shard_numbered_with_underscores_is_missed(folder):
    write_files(folder, {f"model_0000{number}_of_00003.safetensors": FILES[NAME] for number in (1, 3)})
    assert faults_in(fetchsafe.verify(folder, quick=True)) == {"model_00002_of_00003.safetensors": "missing"}


def test_the_pieces_of_a_split_archive_are_no_damage(hub, folder, tmp_path):
    whole = shutil.make_archive(tmp_path / "data", "zip", write_files(tmp_path / "in", FILES))
    with open(whole, "rb") as file:
        pieces = {f"data.zip0{number}": piece for number, piece in enumerate(iter(lambda: file.read(30 * KIB), b""))}
    hub.add_repo("org/data", pieces)
    assert fetchsafe.verify(write_files(folder, pieces), quick=True).findings == []
    assert fetchsafe.get("org/data", local_dir=folder).findings == []


@pytest.mark.parametrize("kind", ["lfs-pointer", "truncated"])
def test_a_data_file_that_is_broken_on_the_hub_gets_a_warning(hub, folder, kind):
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"a" * 64 + b"\nsize 65900\n"
    hub.add_repo("org/data", {"train.parquet": pointer if kind == "lfs-pointer" else b"PAR1" + b"rows" * 999})
    for report in fetchsafe.get("org/data", local_dir=folder), fetchsafe.verify(folder):
        assert (report.status, notes_in(report)) == ("verified", {kind})


def test_a_repo_that_hf_has_put_over_ours_is_not_damage_while_the_hub_is_limited(hub, folder):
    fetchsafe.get(hub.add_repo("org/model", FILES).id, local_dir=folder)
    other = hub.add_repo("org/other", {"config.json": b"{}", NAME: safetensors_bytes(64 * KIB, seed=2)})
    shutil.rmtree(by_hf(folder, hub, other) / ".cache/huggingface/trees")
    hub.inject(LONG_LIMIT)
    assert fetchsafe.verify(folder).status == "verified"
    flip(folder / NAME)
    assert faults_in(fetchsafe.verify(folder)) == {NAME: "mismatch"}


def test_running_out_of_memory_is_said_plainly_and_costs_no_record(hub, cache, cli, monkeypatch):
    def exhausted(*_):
        raise MemoryError

    root = fetchsafe.get(hub.add_repo("org/model", FILES).id).path.parent.parent
    monkeypatch.setattr(json_files, "packed", exhausted)
    result = cli("repair", "--json")
    assert (result.code, result.json["error"]["kind"]) == (3, "memory")
    assert list(root.glob(".fetchsafe/records/*.json"))


@pytest.mark.parametrize("verb", ["verify", "repair"])
def test_the_only_repo_of_a_cache_is_named(hub, cache, cli, verb):
    repo = hub.add_repo("org/model", FILES)
    as_old_clients_leave_it(hub, repo, cache, allow_patterns=["config.json"])
    write_files(repo_folder(cache, repo) / "blobs", {repo.blob(NAME).etag + ".incomplete": b"begun"})
    assert cli(verb, cache, "--offline").stdout.startswith("org/model\nnot checked ")
    assert cli(verb, "org/model", "--offline").stdout.startswith("not checked ")

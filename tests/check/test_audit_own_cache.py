"""`audit` and `repair` on caches that `get` has filled."""

import os
import sys

import pytest
from huggingface_hub import snapshot_download

import fetchsafe
from fetchsafe.stores import disk
from mock_hub import faults
from tests.support.builders import KIB, shard_name, sharded_model
from tests.support.folders import assert_holds, repo_folder, snapshot_folder, write_files
from tests.support.origins import faults_in, flip, run

FILES = sharded_model()
TWO = shard_name(2)


@pytest.fixture
def repo(hub):
    return hub.add_repo("org/model", FILES)


def test_an_absent_or_empty_cache_proves_nothing(cache):
    assert fetchsafe.audit().exit_code == fetchsafe.repair().exit_code == 3
    assert not cache.exists()


def test_a_cache_of_refs_alone_says_so(cache, capsys):
    write_files(cache, {"models--org--model/refs/main": "a" * 40})
    result = run(capsys, "audit")
    assert result.code == 3 and "nothing to check" in result.stdout
    assert fetchsafe.repair(cache).exit_code == 3


def test_an_unfinished_selection_is_finished_and_gets_its_ref(hub, repo, cache):
    hub.inject(faults.status(404, error_code="EntryNotFound"), file="config.json")
    with pytest.raises(fetchsafe.FetchsafeError):
        fetchsafe.get("org/model")
    hub.heal()
    assert faults_in(fetchsafe.audit(offline=True)) == {"config.json": "missing"}
    assert fetchsafe.repair().status == "verified"
    assert_holds(snapshot_download("org/model", cache_dir=cache, local_files_only=True), FILES)


def test_a_ref_that_was_never_written_is_written_offline(repo, cache):
    fetchsafe.get("org/model")
    (repo_folder(cache, repo) / "refs/main").unlink()
    assert faults_in(fetchsafe.audit(offline=True)) == {"refs/main": "bad-ref"}
    assert fetchsafe.repair(offline=True).ok
    assert_holds(snapshot_download("org/model", cache_dir=cache, local_files_only=True), FILES)


def test_a_deliberate_part_of_a_shard_set_is_not_damage(repo):
    fetchsafe.get("org/model", [TWO, "config.json"])
    assert fetchsafe.audit(offline=True).findings == []


def test_a_repair_never_updates_a_model(repo, cache):
    snapshot = fetchsafe.get("org/model").path
    repo.commit(sharded_model(seed=1))
    os.truncate(snapshot / TWO, 8 * KIB)
    (repo_folder(cache, repo) / "refs/main").write_bytes(b"")
    assert fetchsafe.repair().ok
    assert_holds(snapshot_download("org/model", cache_dir=cache, local_files_only=True), FILES)
    assert not snapshot_folder(cache, repo).exists()


def test_a_corrupt_record_is_dropped(repo, cache):
    fetchsafe.get("org/model")
    (record,) = repo_folder(cache, repo).glob(".fetchsafe/records/*.json")
    os.truncate(record, 50)
    assert list(faults_in(fetchsafe.audit(offline=True)).values()) == ["corrupt-listing"]
    assert fetchsafe.repair(offline=True).ok


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot replace an open file")
def test_a_reader_is_not_disturbed(hub, repo):
    snapshot = fetchsafe.get("org/model").path
    flip(snapshot / TWO)
    spoilt, seen = (snapshot / TWO).read_bytes(), []
    hub.inject(faults.call(lambda *_: seen.append(all((snapshot / name).exists() for name in FILES))))
    with (snapshot / TWO).open("rb") as reader:
        assert fetchsafe.repair().ok
        assert reader.read() == spoilt
    assert seen and all(seen)
    assert_holds(snapshot, FILES)


def test_many_repairs_list_the_cache_a_few_times_and_fetch_shared_bytes_once(hub, cache, monkeypatch):
    snapshots = [fetchsafe.get(hub.add_repo(f"org/fork{number}", FILES).id).path for number in range(6)]
    for snapshot in snapshots:
        flip(snapshot / TWO)
    listed, original = [], disk.names_in
    monkeypatch.setattr(disk, "names_in", lambda folder: listed.append(disk.plain_path(folder)) or original(folder))
    hub.log.clear()
    assert fetchsafe.repair().ok
    assert listed.count(str(cache)) <= 2
    assert hub.log.bytes_served() == len(FILES[TWO])


def test_hf_home_stands_for_its_cache_unless_it_holds_a_download_too(hub, cache):
    hub.add_repo("org/other", {"config.json": b"{}"})
    fetchsafe.get("org/other")
    write_files(cache.parent, {"xet/logs/run.log": b"started"})
    assert fetchsafe.verify(cache.parent).status == "verified"
    assert f"there is a cache at {cache}" in fetchsafe.audit(cache_dir=cache.parent).findings[0].detail
    write_files(fetchsafe.get("org/other", local_dir=cache.parent / "datasets/d").path, {"config.json": b"{"})
    assert fetchsafe.verify(cache.parent).status == "damaged"


def test_data_files_beside_the_cache_in_hf_home_are_not_passed_over(hub, cache):
    hub.add_repo("org/other", {"config.json": b"{}"})
    fetchsafe.get("org/other")
    write_files(cache.parent, {"datasets/own/train.csv": b"a,b"})
    assert faults_in(fetchsafe.verify(cache.parent))["datasets/own/train.csv"] == "unproven"

"""Folders and caches whose files are each sound, and are not what they seem together."""

import shutil
from pathlib import Path

import pytest

import fetchsafe
from tests.support.builders import INDEX, KIB, safetensors_bytes, sharded_model
from tests.support.folders import assert_holds, read_files, repo_folder, snapshot_folder, write_files
from tests.support.origins import by_hf, faults_in, flip, notes_in, overwrite

NAME = "model.safetensors"
SINGLE = {NAME: safetensors_bytes(64 * KIB), "config.json": b'{"layers": 1}'}
SHARDED = sharded_model()
SUB = {f"sub/{NAME}": safetensors_bytes(64 * KIB, seed=5), "sub/config.json": b'{"pooling": true}'}


@pytest.fixture
def repo(hub):
    return hub.add_repo("org/model", SINGLE)


@pytest.fixture
def lock(tmp_path):
    return tmp_path / "fetchsafe.lock"


def test_old_weights_do_not_shadow_those_of_an_updated_lock(repo, folder, lock, cli):
    get = ("get", "--lock", str(lock), "--local-dir", str(folder))
    assert cli("lock", "org/model").code == cli(*get).code == 0
    repo.commit(SHARDED | {NAME: None})
    assert cli("lock", "--update").code == 0
    result = cli(*get, "--json")
    assert_holds(folder, SHARDED)
    assert [Path(finding["moved_to"]).read_bytes() for finding in result.json["findings"]] == [SINGLE[NAME]]


def test_repair_by_an_updated_lock_sets_the_old_weights_aside_too(repo, folder, lock, cli):
    fetchsafe.get("org/model", local_dir=folder)
    repo.commit(SHARDED | {NAME: None})
    assert cli("lock", "org/model").code == 0
    assert fetchsafe.repair(folder, lock=lock).ok
    assert_holds(folder, SHARDED)


def test_old_weights_that_shadow_the_shards_are_damage_and_are_set_aside(hub, repo, folder):
    by_hf(folder, hub, repo)
    repo.commit(SHARDED | {NAME: None})
    by_hf(folder, hub, repo)
    assert INDEX in read_files(folder)
    assert faults_in(fetchsafe.verify(folder)) == {NAME: "mixed-commits"}
    report = fetchsafe.repair(folder)
    assert report.ok and Path(report.repaired[0].moved_to).read_bytes() == SINGLE[NAME]
    assert_holds(folder, SHARDED)


@pytest.mark.parametrize("into_cache", [False, True])
@pytest.mark.parametrize("length", [None, 500])
def test_a_stray_file_that_is_loaded_in_place_of_the_shards_is_never_called_fine(hub, folder, into_cache, length):
    hub.add_repo("org/model", SHARDED)
    place = {} if into_cache else {"local_dir": folder}
    path = fetchsafe.get("org/model", **place).path
    write_files(path, {NAME: SINGLE[NAME][:length]})
    for report in fetchsafe.verify(path), fetchsafe.repair(path):
        assert (report.exit_code, faults_in(report)) == (
            (1, {NAME: "truncated"}) if length else (3, {NAME: "shadowing"})
        )
        assert ("remove it" if length else "move it out") in report.hint
    assert fetchsafe.verify(path, quick=True).exit_code == (1 if length else 0)
    assert fetchsafe.explain("RuntimeError: size mismatch", path=path).exit_code == (1 if length else 3)
    assert notes_in(fetchsafe.get("org/model", **place)) == {"shadowing"}
    assert (path / NAME).read_bytes() == SINGLE[NAME][:length]


@pytest.mark.parametrize(
    ("stray", "length", "faults"),
    [(NAME, None, {}), *((name, 500, {name: "truncated"}) for name in (NAME, f"sub/{NAME}", "mine.safetensors"))],
)
def test_a_file_that_the_repo_lacks_is_damage_only_if_it_is_broken(hub, folder, stray, length, faults):
    hub.add_repo("org/model", {"config.json": b"{}", "pytorch_model.bin": b"w" * 100})
    fetchsafe.get("org/model", local_dir=folder)
    write_files(folder, {stray: SINGLE[NAME][:length]})
    assert faults_in(fetchsafe.verify(folder)) == faults


def test_old_weights_beside_the_new_are_outdated_and_without_them_prove_nothing(hub, repo, folder):
    by_hf(folder, hub, repo)
    repo.commit({NAME: None, "new.safetensors": safetensors_bytes(seed=2)})
    report = fetchsafe.verify(by_hf(folder, hub, repo))
    assert (report.exit_code, report.targets[0].files, notes_in(report)) == (0, 3, {"outdated"})
    (folder / "new.safetensors").unlink()
    report = fetchsafe.verify(folder)
    assert (report.exit_code, faults_in(report)) == (3, {NAME: "mixed-commits"})
    flip(folder / NAME)
    assert faults_in(fetchsafe.verify(folder)) == {NAME: "mismatch"}


def test_a_config_and_weights_from_two_commits_are_unproven_without_a_listing(hub, repo, folder):
    by_hf(folder, hub, repo)
    repo.commit({NAME: safetensors_bytes(seed=2), "config.json": b'{"layers": 2}'})
    by_hf(folder, hub, repo, allow_patterns=["config.json"])
    shutil.rmtree(folder / ".cache/huggingface/trees")
    assert faults_in(fetchsafe.verify(folder, offline=True)) == {NAME: "mixed-commits"}


def test_a_gguf_beside_the_config_of_another_repo_is_no_mixture(hub, repo, folder):
    by_hf(folder, hub, hub.add_repo("org/model-GGUF", {"model.gguf": b"GGUF\x03" + bytes(19)}))
    assert fetchsafe.verify(by_hf(folder, hub, repo, allow_patterns=["*.json"])).ok


def test_a_file_of_another_repo_beside_a_model_is_no_mixture(hub, repo, folder):
    by_hf(folder, hub, repo)
    other = hub.add_repo("org/vae", {"vae.safetensors": safetensors_bytes(seed=3)})
    by_hf(folder, hub, other)
    (folder / f".cache/huggingface/trees/{other['main'].sha}.json").unlink()  # as for a single named file
    assert fetchsafe.verify(folder, offline=True).ok


@pytest.mark.parametrize("target", ["sub", "sub/config.json", f"sub/{NAME}"])
def test_a_subfolder_is_not_compared_with_its_namesakes_at_the_root(repo, folder, target):
    repo.commit(SUB)
    write_files(folder, SINGLE | SUB)
    assert fetchsafe.verify(folder / target, repo="org/model").status == "verified"
    flip(folder / ("sub/config.json" if target == "sub" else target))
    assert fetchsafe.repair(folder / target, repo="org/model").ok
    assert_holds(folder, SINGLE | SUB, ignore=[".", "sub/."])


@pytest.mark.parametrize("target", ["sub", "sub/config.json"])
def test_the_root_may_have_a_subfolders_name(repo, tmp_path, target):
    repo.commit(SUB)
    write_files(tmp_path / "sub", SINGLE)
    assert fetchsafe.verify(tmp_path / target, repo="org/model").status == "verified"


def test_a_file_that_a_lock_lacks_is_not_judged_by_a_namesake(repo, folder, lock, cli):
    repo.commit(SUB)
    assert cli("lock", "org/model", "--include", "sub/*").code == 0
    assert faults_in(fetchsafe.verify(write_files(folder, SINGLE) / NAME, lock=lock)) == {NAME: "unproven"}


@pytest.mark.parametrize("lost", ["links", "links and record", "snapshot"])
def test_a_snapshot_that_has_lost_its_links_is_linked_again(hub, repo, cache, lost):
    snapshot = fetchsafe.get("org/model").path
    if not (snapshot / NAME).is_symlink():
        pytest.skip("this cache has no symlinks")
    shutil.rmtree(snapshot)
    if lost != "snapshot":
        snapshot.mkdir()
    if lost == "links and record":
        shutil.rmtree(repo_folder(cache, repo) / ".fetchsafe")
    assert faults_in(fetchsafe.audit(offline=True)) == dict.fromkeys(SINGLE, "missing")
    assert fetchsafe.repair(offline=True).ok
    assert_holds(snapshot, SINGLE)


def test_a_revision_that_was_deleted_properly_is_not_missed(repo, cache):
    old = fetchsafe.get("org/model").path
    repo.commit({"config.json": b"{}"})
    fetchsafe.get("org/model")
    shutil.rmtree(old)
    assert fetchsafe.audit().ok


def test_repair_by_a_lock_sets_the_ref_and_verify_tells_when_it_has_moved(repo, cache, lock, cli):
    assert cli("lock", "org/model").code == 0
    assert fetchsafe.repair(lock=lock).ok
    assert_holds(snapshot_folder(cache, repo), SINGLE)
    assert (repo_folder(cache, repo) / "refs/main").read_text(encoding="ascii") == repo["main"].sha
    repo.commit({"config.json": b"{}"})
    fetchsafe.get("org/model")
    assert [(f.path, f.severity) for f in fetchsafe.verify(lock=lock).findings] == [("refs/main", "note")]


@pytest.mark.parametrize("length", [8 * KIB, None])
def test_weights_with_a_zeroed_layer_are_kept_when_they_are_mended(repo, folder, length):
    fetchsafe.get("org/model", local_dir=folder)
    start = 8 * KIB + 72
    overwrite(folder / NAME, start, bytes(length or len(SINGLE[NAME]) - start))
    pruned = (folder / NAME).read_bytes()
    assert Path(fetchsafe.repair(folder).repaired[0].moved_to).read_bytes() == pruned


def test_a_damaged_file_that_the_repo_lacks_has_no_price(repo, folder):
    fetchsafe.get("org/model", local_dir=folder)
    report = fetchsafe.verify(write_files(folder, {"mine.safetensors": SINGLE[NAME][:9000]}) / "mine.safetensors")
    assert (report.exit_code, report.bytes_to_fetch) == (1, 0)
    assert report.findings[0].detail.endswith("the repo has no such file")


def test_a_target_that_is_named_twice_counts_once(repo, folder):
    fetchsafe.get("org/model", local_dir=folder)
    assert len(fetchsafe.verify([folder, f"{folder}/"]).targets) == 1

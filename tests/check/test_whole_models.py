"""Exit 0 covers all that was named: every file under the target, and all that a model's own files call for."""

import json
import os
import shutil

import pytest

import fetchsafe
from tests.support.builders import KIB, safetensors_bytes, sharded_model
from tests.support.folders import assert_holds, read_files, repo_folder, snapshot_folder, write_files
from tests.support.origins import by_git, by_hf, faults_in, notes_in

NAME = "model.safetensors"
MODEL = {"config.json": b'{"model_type": "mock"}', "tokenizer.json": b"{}", NAME: safetensors_bytes(64 * KIB)}
PARTS = {"_class_name": "P", "unet": ["diffusers", "U"], "vae": ["diffusers", "V"], "safety_checker": ["a", "S"]}
PIPELINE = {"model_index.json": json.dumps(PARTS).encode()} | {
    f"{part}/{name}": data
    for seed, part in enumerate(["unet", "vae", "safety_checker"])
    for name, data in {
        "config.json": b"{}",
        "diffusion_pytorch_model.safetensors": safetensors_bytes(seed=seed),
    }.items()
}


@pytest.fixture
def repo(hub):
    return hub.add_repo("org/model", MODEL)


@pytest.mark.parametrize("name", ["tokenizer.json", "config.json", NAME])
def test_one_download_into_a_folder_of_models_hides_none_of_their_damage(repo, folder, name):
    for model in "ab":
        write_files(folder / model, MODEL | {NAME: MODEL[NAME][:9000]})
    fetchsafe.get(repo.id, name, local_dir=folder)
    report = fetchsafe.verify(folder)
    assert {(f.folder, f.kind) for f in report.findings if f.severity == "damage"} == {
        (str(folder / model), "truncated") for model in "ab"
    }


def test_a_broken_file_of_no_repo_is_damage_and_an_empty_placeholder_is_not(repo, folder):
    write_files(fetchsafe.get(repo.id, local_dir=folder / "model").path.parent, {"loras/put_loras_here": b""})
    assert fetchsafe.verify(folder).findings == []
    write_files(folder / "model", {"mine.safetensors": MODEL[NAME][:9000]})
    for report in fetchsafe.verify(folder), fetchsafe.repair(folder):
        assert (report.exit_code, faults_in(report)) == (1, {"mine.safetensors": "truncated"})


@pytest.mark.parametrize("into_cache", [False, True])
def test_a_named_model_whose_weights_never_came_is_exit_3(hub, repo, folder, into_cache):
    by_hf(None if into_cache else folder, hub, repo, ignore_patterns=[NAME])
    for offline in (False, True):
        report = fetchsafe.verify(repo.id if into_cache else folder, offline=offline)
        assert (report.exit_code, faults_in(report)) == (3, {".": "no-weights"})


@pytest.mark.parametrize("other", ["colbert_linear.safetensors", "2_Dense/model.safetensors"])
@pytest.mark.parametrize("files", [MODEL, sharded_model()], ids=["single", "sharded"])
def test_a_head_does_not_stand_in_for_the_models_weights(hub, files, other):
    repo = hub.add_repo("org/model", files | {other: safetensors_bytes(KIB)})
    by_hf(None, hub, repo, ignore_patterns=["model*.safetensors"])
    assert faults_in(fetchsafe.verify(repo.id)) == {".": "no-weights"}


@pytest.mark.parametrize("copy", ["onnx/model.onnx", "model-int4.safetensors"])
def test_a_copy_in_another_format_or_a_quant_does_stand_in_for_the_models_weights(hub, copy):
    repo = hub.add_repo("org/model", MODEL | {copy: safetensors_bytes(16 * KIB)})
    by_hf(None, hub, repo, ignore_patterns=[NAME])
    assert "no-weights" not in faults_in(fetchsafe.verify(repo.id)).values()


def test_an_adapter_in_a_subfolder_does_not_stand_in_for_the_models_weights(hub, repo, folder):
    by_hf(folder, hub, repo, ignore_patterns=[NAME])
    hub.add_repo("org/lora", {"adapter_config.json": b"{}", "adapter_model.safetensors": safetensors_bytes(64 * KIB)})
    fetchsafe.get("org/lora", local_dir=folder / "lora")
    assert faults_in(fetchsafe.verify(folder)) == {".": "no-weights"}


def test_in_an_audit_a_tokenizer_alone_is_healthy_and_its_row_says_so(hub, repo, cli):
    by_hf(None, hub, repo, ignore_patterns=[NAME])
    result = cli("audit")
    assert (result.code, result.stdout.splitlines()[1].split("  ")[0]) == (0, "no weights")
    assert cli("repair").code == 0 and NAME not in hub.log.files_served()


def test_a_git_checkout_that_stopped_half_way_lacks_the_rest_of_its_commit(hub, repo, folder):
    by_git(folder, f"{hub.url}/{repo.id}", {"config.json": MODEL["config.json"]}, repo.head)
    assert faults_in(fetchsafe.verify(folder)) == {NAME: "missing", "tokenizer.json": "missing"}
    assert fetchsafe.repair(folder).ok
    assert_holds(folder, MODEL, ["."])


@pytest.mark.parametrize("has_file_list", [True, False])
@pytest.mark.parametrize("lost", ["links", "snapshots"])
def test_a_cache_that_was_copied_without_its_links_is_rebuilt_from_its_blobs(hub, repo, cache, lost, has_file_list):
    by_hf(None, hub, repo)
    snapshot = snapshot_folder(cache, repo)
    if not (snapshot / NAME).is_symlink():
        pytest.skip("this cache has no symlinks")
    shutil.rmtree(snapshot.parent)
    if lost == "links":
        snapshot.mkdir(parents=True)
    if not has_file_list:
        shutil.rmtree(repo_folder(cache, repo) / "trees")
    fetchsafe.get(hub.add_repo("org/other", {"a.txt": b"a"}).id)
    hub.log.clear()
    assert fetchsafe.audit(offline=True).exit_code == (1 if has_file_list else 3)
    assert faults_in(fetchsafe.audit()) == dict.fromkeys(MODEL, "missing")
    assert (fetchsafe.repair().status, hub.log.bytes_served()) == ("verified", 0)
    assert_holds(snapshot, MODEL)


@pytest.mark.parametrize("lost", ["vae/*", "vae/*.safetensors"])
def test_a_pipeline_needs_the_parts_that_its_index_names(hub, folder, lost):
    by_hf(folder, hub, hub.add_repo("org/pipeline", PIPELINE), ignore_patterns=[lost, "safety_checker/*"])
    assert faults_in(fetchsafe.verify(folder))["vae/diffusion_pytorch_model.safetensors"] == "missing"
    shutil.copytree(folder, bare := folder.with_name("bare"), ignore=shutil.ignore_patterns(".cache"))
    assert faults_in(fetchsafe.verify(bare, quick=True)) == {"vae": "missing"}
    assert fetchsafe.repair(folder).ok
    assert_holds(folder, {name: data for name, data in PIPELINE.items() if "safety" not in name})


def test_an_audit_does_not_fetch_a_part_that_a_program_brings_itself(hub):
    by_hf(None, hub, hub.add_repo("org/pipeline", PIPELINE), ignore_patterns=["unet/*"])
    report = fetchsafe.repair()
    assert (report.ok, report.bytes_fetched, notes_in(report)) == (True, 0, {"missing"})
    assert fetchsafe.verify("org/pipeline").exit_code == 1


def test_a_sentence_model_needs_its_pooling_module_and_no_folder_for_normalize(hub, folder):
    modules = [{"path": path, "type": f"st.{path[2:]}"} for path in ("", "1_Pooling", "2_Normalize")]
    files = MODEL | {"modules.json": json.dumps(modules).encode()}
    hub.add_repo("org/model", files | {"1_Pooling/config.json": b"[]"})
    assert faults_in(fetchsafe.verify(write_files(folder, files), repo="org/model")) == {
        "1_Pooling/config.json": "missing"
    }
    assert fetchsafe.repair(folder, repo="org/model").ok
    assert fetchsafe.verify(folder, quick=True).ok


@pytest.mark.parametrize("files", [MODEL, sharded_model()], ids=["one file", "shards"])
def test_weights_that_a_browser_renamed_are_missed_under_the_names_that_a_loader_needs(hub, folder, files):
    hub.add_repo("org/model", files)
    weights = [name for name in files if name.endswith(".safetensors")]
    for name in weights:
        os.rename(write_files(folder, {name: files[name]}) / name, folder / f"org_{name}")
    write_files(folder, {name: data for name, data in files.items() if name not in weights})
    assert faults_in(fetchsafe.verify(folder, repo="org/model")) == dict.fromkeys(weights, "missing")
    assert fetchsafe.repair(folder, repo="org/model").ok
    assert (files.items() <= read_files(folder).items(), hub.log.bytes_served()) == (True, 0)


def test_a_weights_file_with_no_tensor_gets_a_note(folder):
    write_files(folder, {NAME: (8).to_bytes(8, "little") + b"{}      "})
    report = fetchsafe.verify(folder, quick=True)
    assert report.ok and [finding.detail for finding in report.findings] == ["a weights file that holds no tensor"]


def test_an_older_snapshots_weights_do_not_make_the_one_that_loads_whole(hub, repo):
    by_hf(None, hub, repo)
    repo.commit({"README.md": b"news"})
    by_hf(None, hub, repo, allow_patterns=["*.json"])
    assert faults_in(fetchsafe.verify(repo.id)) == {".": "no-weights"}


def test_a_bare_folder_with_a_models_config_and_no_weights_is_not_sound(folder):
    assert faults_in(fetchsafe.verify(write_files(folder, {"config.json": MODEL["config.json"]}), quick=True)) == {
        ".": "no-weights"
    }

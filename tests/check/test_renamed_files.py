"""A repo's files under other names and in other subfolders."""

import json
import os
from pathlib import Path

import pytest

import fetchsafe
from tests.support.builders import KIB, layered, safetensors_bytes, shard_name, sharded_model
from tests.support.folders import read_files, write_files
from tests.support.origins import faults_in, flip, notes_in

UNET, VAE, OTHER = (safetensors_bytes((63 + seed) * KIB, seed=seed) for seed in (1, 2, 3))
FILES = {"split_files/diffusion_models/unet.safetensors": UNET, "split_files/vae/vae.safetensors": VAE}
COMFY = {"diffusion_models/wan/my unet.safetensors": UNET, "vae/vae.safetensors": VAE, "loras/l.safetensors": OTHER}
MINE = "diffusion_models/wan/my unet.safetensors"


@pytest.fixture
def repo(hub):
    return hub.add_repo("org/model", FILES | {"README.md": b"# Model"})


def files_in(folder):
    return {name: data for name, data in read_files(folder).items() if ".fetchsafe/" not in name}


def test_a_whole_models_folder_is_matched_by_digest(repo, folder):
    report = fetchsafe.verify(write_files(folder, COMFY), repo="org/model")
    assert (report.status, report.targets[0].files, notes_in(report)) == ("verified", 2, {"extra"})


def cut(path):
    os.truncate(path, 40 * KIB)


@pytest.mark.parametrize(("spoil", "alone"), [(flip, True), (cut, True), (cut, False)])
def test_a_damaged_file_is_found_and_mended_under_the_name_it_has(repo, folder, spoil, alone):
    spoil(write_files(folder, COMFY) / MINE)
    target, name = (folder / MINE, Path(MINE).name) if alone else (folder, MINE)
    assert list(faults_in(fetchsafe.verify(target, repo="org/model"))) == [name]
    report = fetchsafe.repair(target, repo="org/model")
    assert (report.status, [finding.path for finding in report.repaired]) == ("verified", [name])
    assert files_in(folder) == COMFY
    assert fetchsafe.verify(folder / MINE, offline=True).status == "verified"


@pytest.mark.parametrize("name", [shard_name(1), "model.safetensors.index.json"])
def test_a_repo_that_lacks_a_file_says_nothing_of_its_siblings(repo, folder, name):
    report = fetchsafe.verify(write_files(folder, sharded_model(seed=9)) / name, repo="org/model")
    assert (report.exit_code, faults_in(report), notes_in(report)) == (3, {name: "unproven"}, set())
    os.truncate(folder / name, 100)
    assert fetchsafe.verify(folder / name, repo="org/model").exit_code == 1


def test_later_checks_need_no_repo_and_no_network(repo, folder):
    assert fetchsafe.repair(write_files(folder, COMFY), repo="org/model").ok
    flip(folder / "vae/vae.safetensors")
    statuses = [(target.repo, target.status) for target in fetchsafe.verify(folder, offline=True).targets]
    assert statuses == [("org/model", "verified"), (None, "unchecked"), ("org/model", "damaged")]
    assert fetchsafe.repair(folder / "vae").ok
    assert files_in(folder) == COMFY


def test_another_model_of_the_same_size_is_not_taken_for_a_damaged_copy(repo, folder):
    files = COMFY | {MINE: safetensors_bytes(64 * KIB, seed=9)}
    assert fetchsafe.repair(write_files(folder, files), repo="org/model").repaired == []
    assert fetchsafe.repair(folder / MINE, repo="org/model").exit_code == 3
    assert files_in(folder) == files


def test_a_merged_lora_is_not_taken_for_a_damaged_copy(hub, folder):
    hub.add_repo("org/model", FILES | {"split_files/base.safetensors": layered()})
    files = COMFY | {"merge.safetensors": layered(tuned=True)}
    assert faults_in(fetchsafe.repair(write_files(folder, files), repo="org/model")) == {
        "merge.safetensors": "unproven"
    }
    assert files_in(folder) == files


def test_a_cut_second_copy_is_damaged(repo, folder):
    assert fetchsafe.repair(write_files(folder, COMFY | {"b.safetensors": VAE[: 40 * KIB]}), repo="org/model").ok
    assert files_in(folder) == COMFY | {"b.safetensors": VAE}


def test_a_files_url_names_what_a_web_page_should_have_been(hub, repo, folder):
    path = write_files(folder, {"x.safetensors": b"<html><title>Sign in</title></html>"}) / "x.safetensors"
    assert fetchsafe.repair(path, repo=f"{hub.url}/org/model/blob/main/split_files/vae/vae.safetensors").ok
    assert files_in(folder) == {"x.safetensors": VAE}


def test_a_moved_set_of_shards_is_completed_where_it_is(hub, folder):
    shards = {name: data for name, data in sharded_model().items() if name.endswith(".safetensors")}
    hub.add_repo("org/model", {f"split_files/{name}": data for name, data in shards.items()})
    (write_files(folder / "unet", shards) / shard_name(2)).unlink()
    assert faults_in(fetchsafe.verify(folder, repo="org/model")) == {f"unet/{shard_name(2)}": "missing"}
    assert fetchsafe.repair(folder, repo="org/model").findings == []
    assert files_in(folder / "unet") == shards


def test_output_saves_one_file_and_remembers_its_origin(hub, repo, folder, cli):
    path, name = folder / "vae" / "mine.safetensors", "split_files/vae/vae.safetensors"
    write_files(folder, {"vae/mine.safetensors": OTHER})
    result = cli("get", "org/model", name, "--output", path)
    assert (result.code, result.stdout.strip(), files_in(folder)) == (0, str(path), {"vae/mine.safetensors": VAE})
    assert [aside.read_bytes() for aside in folder.glob("vae/.fetchsafe/aside/**/mine.safetensors")] == [OTHER]
    assert fetchsafe.get("org/model", name, output=path).files[0].state == "unchanged"
    os.truncate(path, 9000)
    assert faults_in(fetchsafe.verify(folder, offline=True)) == {"mine.safetensors": "truncated"}
    assert fetchsafe.repair(folder).bytes_fetched == len(VAE) - 9000
    repo.commit({name: UNET})
    assert not any(finding.moved_to for finding in fetchsafe.get("org/model", name, output=path).findings)
    assert path.read_bytes() == UNET


@pytest.mark.parametrize("words", [[], ["split_files"], ["README.md", "--local-dir", "d"]])
def test_output_takes_exactly_one_file(repo, cli, tmp_path, words):
    assert (cli("get", "org/model", *words, "--output", "x").code, list(tmp_path.iterdir())) == (2, [])


def test_version_1_of_a_files_note_opens(folder):
    note = {"version": 1, "name": "a.txt", "repo": "org/model", "type": "model", "commit": "c" * 40, "path": "b.txt"}
    facts = {"size": 1, "digest": "git-sha1:2e65efe2a145dda7ee51d1741299f848e5bf752e"}
    write_files(folder, {"a.txt": b"a", ".fetchsafe/files/x.json": json.dumps(note | facts)})
    assert fetchsafe.verify(folder, offline=True).status == "verified"


def test_a_whole_file_among_another_models_shards_is_not_a_renamed_one(hub, folder):
    hub.add_repo("org/whole", {"config.json": b"{}", "model.safetensors": UNET})
    fetchsafe.get("org/whole", local_dir=folder)
    (folder / "model.safetensors").unlink()
    write_files(folder, {shard_name(1, 2): OTHER, shard_name(2, 2): UNET})
    assert faults_in(fetchsafe.verify(folder, repo="org/whole")) == {"model.safetensors": "missing"}


def test_a_sound_file_with_only_the_size_of_an_absent_one_is_neither_verified_nor_replaced(repo, folder):
    flip(write_files(folder, COMFY) / MINE)
    before = files_in(folder)
    assert faults_in(fetchsafe.repair(folder, repo="org/model", replace_changed=True)) == {MINE: "unproven"}
    assert files_in(folder) == before


def test_a_sound_file_with_only_the_size_of_a_shard_calls_for_no_other_shards(hub, folder):
    shards = {shard_name(number, 2): safetensors_bytes(number * 8 * KIB) for number in (1, 2)}
    hub.add_repo("org/sharded", shards)
    write_files(folder, {"model.safetensors": safetensors_bytes(16 * KIB, seed=9)})
    assert faults_in(fetchsafe.verify(folder, repo="org/sharded")) == {"model.safetensors": "unproven"}

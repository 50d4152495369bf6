"""Work that differs from the repo's files in few bytes, or under other names, survives a plain `repair`."""

import json
import sys

import pytest

import fetchsafe
from tests.support.builders import KIB, random_bytes, shard_name, sharded_model
from tests.support.folders import assert_holds, read_files, write_files
from tests.support.origins import by_git

WEIGHTS = "model.safetensors"
ROWS = random_bytes(600 * KIB)


def embedding(size):
    header = json.dumps({"wte": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode().ljust(120)
    return len(header).to_bytes(8, "little") + header + ROWS[:size]


FILES = {WEIGHTS: embedding(500 * KIB), "table.dat": ROWS[: 100 * KIB], "config.json": b"{}"}


@pytest.fixture
def repo(hub):
    return hub.add_repo("org/model", FILES)


def left_in(report):
    return {finding.path for finding in report.findings if finding.left_in_place}


@pytest.mark.parametrize(
    "work",
    [{WEIGHTS: embedding(600 * KIB)}, {WEIGHTS: embedding(400 * KIB)}, {"table.dat": b"\xff\xfe" + ROWS[2:]}],
    ids=["more rows", "fewer rows", "unknown format"],
)
def test_a_file_that_was_written_at_another_length_is_left(repo, folder, work):
    fetchsafe.get("org/model", local_dir=folder)
    assert left_in(fetchsafe.repair(write_files(folder, work))) == work.keys()
    assert_holds(folder, FILES | work)


def test_a_dry_run_says_that_an_edited_config_would_be_left(repo, folder):
    fetchsafe.get("org/model", local_dir=folder)
    write_files(folder, {"config.json": b'{"rope_scaling": 2}'})
    assert left_in(fetchsafe.repair(folder, dry_run=True)) == {"config.json"}


def test_base_weights_are_not_added_beside_a_fine_tune_under_other_names(repo, folder):
    fetchsafe.get("org/model", local_dir=folder)
    (folder / WEIGHTS).unlink()
    write_files(folder, {name: data for name, data in sharded_model(seed=9).items() if name.startswith("model")})
    assert (folder / shard_name(1)).exists()
    assert left_in(fetchsafe.repair(folder)) == {WEIGHTS}
    assert not (folder / WEIGHTS).exists()
    fetchsafe.repair(folder, replace_changed=True)
    assert (folder / WEIGHTS).read_bytes() == FILES[WEIGHTS]


@pytest.mark.skipif(sys.platform == "win32", reason="needs symlinks")
@pytest.mark.parametrize("has_wrong_link", [False, True])
def test_an_edited_blob_is_not_restored_for_another_snapshot_that_lacks_its_link(repo, has_wrong_link):
    old = fetchsafe.get("org/model").path
    repo.commit({"README.md": b"new"})
    new = fetchsafe.get("org/model").path
    (old / "config.json").write_bytes(b'{"rope_scaling": 2}')
    (new / "config.json").unlink()
    if has_wrong_link:
        (new / "config.json").symlink_to((new / "table.dat").readlink())
    fetchsafe.repair("org/model")
    assert (old / "config.json").read_bytes() == b'{"rope_scaling": 2}'


def test_the_base_models_index_is_not_added_beside_a_fine_tune_in_one_file(hub, folder):
    hub.add_repo("org/sharded", sharded_model())
    fetchsafe.get("org/sharded", local_dir=folder)
    for path in folder.glob("model*"):
        path.unlink()
    before = read_files(write_files(folder, {"pytorch_model.bin": ROWS}))
    assert "model.safetensors.index.json" in left_in(fetchsafe.repair(folder))
    assert read_files(folder) == before


def test_base_weights_are_added_beside_part_of_a_fine_tune_only_when_told_and_undo_removes_them(repo, folder):
    fetchsafe.get("org/model", local_dir=folder)
    (folder / WEIGHTS).unlink()
    tuned = {name: data for name, data in sharded_model(seed=9).items() if name.startswith("model")}
    del tuned[shard_name(2)]
    before = read_files(write_files(folder, tuned))
    assert left_in(fetchsafe.repair(folder)) == {WEIGHTS}
    fetchsafe.repair(folder, replace_changed=True)
    assert (folder / WEIGHTS).exists()
    assert fetchsafe.repair(folder, undo=True).ok
    assert read_files(folder) == before


@pytest.mark.skipif(sys.platform == "win32", reason="needs symlinks")
def test_a_link_to_a_disk_that_is_not_mounted_stays(repo, folder, tmp_path):
    fetchsafe.get("org/model", local_dir=folder)
    (folder / WEIGHTS).unlink()
    (folder / WEIGHTS).symlink_to(tmp_path / "nas/tuned.safetensors")
    assert left_in(fetchsafe.repair(folder)) == {WEIGHTS}
    assert (folder / WEIGHTS).is_symlink()
    assert fetchsafe.repair(folder, replace_changed=True).ok
    assert_holds(folder, FILES)


def test_a_clones_pointer_to_the_users_own_weights_stays(hub, folder):
    files = sharded_model()
    hub.add_repo("org/sharded", files)
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'ab' * 32}\nsize {len(files[shard_name(1)])}\n"
    by_git(folder, f"{hub.url}/org/sharded", files | {shard_name(1): pointer}, "a" * 40)
    assert left_in(fetchsafe.repair(folder)) == {shard_name(1)}
    assert (folder / shard_name(1)).read_text(encoding="ascii") == pointer

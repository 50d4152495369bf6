"""After a `get`, what loaded before still loads, and the disk is enough where it has the files."""

import os
import pickle
import shutil
import stat
import sys
from functools import partial

import pytest
from huggingface_hub import hf_hub_download

import fetchsafe
from mock_hub import TOKEN
from tests.support.builders import safetensors_bytes, shard_name, sharded_model
from tests.support.folders import assert_holds, read_files, repo_folder, snapshot_folder, write_files
from tests.support.origins import flip, notes_in

WEIGHTS = "model.safetensors"
FILES = {WEIGHTS: safetensors_bytes(), "config.json": b"{}", "README.md": b"old", "sub/empty": b""}


@pytest.fixture
def repo(hub):
    return hub.add_repo("org/model", FILES)


def ref_of(cache, repo):
    return (repo_folder(cache, repo) / "refs/main").read_text("ascii")


@pytest.mark.parametrize("cache_kind", ["links", "copies", "paged"])
def test_one_file_of_a_new_commit_brings_the_unchanged_ones_along(hub, repo, cache, monkeypatch, cache_kind):
    monkeypatch.setenv("HF_HUB_DISABLE_SYMLINKS", str(int(cache_kind == "copies")))
    hub.page_size = 1 if cache_kind == "paged" else 1000
    fetchsafe.get("org/model")
    repo.commit({"README.md": b"new", "added.txt": b"never asked for"})
    assert fetchsafe.get("org/model", "README.md").bytes_fetched == 3
    assert ref_of(cache, repo) == repo.head
    assert_holds(snapshot_folder(cache, repo), FILES | {"README.md": b"new"})


@pytest.mark.parametrize(
    "change",
    [{"config.json": b"[]"}, {WEIGHTS: None, "renamed.safetensors": safetensors_bytes(seed=1)}],
    ids=["changed", "renamed"],
)
def test_the_ref_stays_until_the_new_snapshot_has_what_the_old_one_had(repo, cache, change):
    old = fetchsafe.get("org/model").commit
    repo.commit(change)
    assert notes_in(fetchsafe.get("org/model", "README.md")) == {"ref-kept"}
    assert ref_of(cache, repo) == old == fetchsafe.get("org/model", offline=True).commit
    assert notes_in(fetchsafe.get("org/model")) == set()
    assert ref_of(cache, repo) == repo.head


REPLACEMENTS = {
    "weights": ("pytorch_model.onnx", "new.safetensors", safetensors_bytes()),
    "tokenizer": ("vocab.txt", "tokenizer.json", b"{}"),
}


@pytest.mark.parametrize("kind", REPLACEMENTS)
@pytest.mark.parametrize("successor", ["added", "unfetched", "unlisted"])
def test_the_ref_stays_until_a_dropped_files_successor_is_fetched(hub, cache, kind, successor):
    old_name, new_name, data = REPLACEMENTS[kind]
    hub.page_size = 1 if successor == "unlisted" else 1000
    files = {
        old_name: b"old",
        "onnx/model.safetensors": safetensors_bytes(seed=2),
        "config.json": b"{}",
        "README.md": b"old",
    }
    repo = hub.add_repo("org/model", files | ({new_name: data} if successor == "unfetched" else {}))
    old = fetchsafe.get("org/model", list(files), allow_broken_upstream=True).commit
    repo.commit({"README.md": b"new", old_name: None, new_name: data})
    assert notes_in(fetchsafe.get("org/model", "README.md")) == {"ref-kept"}
    assert ref_of(cache, repo) == old
    fetchsafe.get("org/model", None if successor == "unlisted" else new_name)
    assert ref_of(cache, repo) == repo.head


def test_a_folder_keeps_a_dropped_tokenizer_until_its_successor_is_fetched(hub, folder):
    repo = hub.add_repo("org/model", {"vocab.txt": b"old", "README.md": b"old"})
    fetchsafe.get("org/model", local_dir=folder)
    repo.commit({"vocab.txt": None, "tokenizer.json": b"{}"})
    fetchsafe.get("org/model", "README.md", local_dir=folder)
    assert_holds(folder, {"vocab.txt": b"old", "README.md": b"old"})
    fetchsafe.get("org/model", local_dir=folder)
    assert_holds(folder, {"tokenizer.json": b"{}", "README.md": b"old"})


SHARDS = {name: data for name, data in sharded_model().items() if name.startswith("model")}
UPDATES = {
    "a GGUF is renamed": (
        {"a-Q8_0.gguf": b"a", "mmproj.gguf": b"p"},
        {"a-Q8_0.gguf": None, "b-Q8_0.gguf": b"b"},
    ),
    "the weights are sharded": ({}, {WEIGHTS: None, **SHARDS}),
    "a script is renamed": ({"a.py": b"a"}, {"a.py": None, "b.py": b"b", "config.json": b'{"auto_map": "b"}'}),
    "a vocabulary is moved": ({"vocab.txt": b"v"}, {"vocab.txt": None, "tokenizer/vocab.txt": b"v"}),
    "the data is split": ({"all.csv": b"1,2"}, {"all.csv": None, "a.csv": b"1", "b.csv": b"2"}),
}


@pytest.mark.parametrize("in_folder", [False, True])
@pytest.mark.parametrize("update", UPDATES)
def test_dropped_files_stay_until_all_that_replaces_them_is_fetched(hub, cache, folder, update, in_folder):
    extra, change = UPDATES[update]
    repo = hub.add_repo("org/other", FILES | extra)
    get = partial(fetchsafe.get, repo.id, local_dir=folder if in_folder else None, allow_broken_upstream=True)
    get()
    repo.commit(change)
    get(["README.md", *change.keys() & {shard_name(1), "a.csv"}])
    loaded = read_files(folder if in_folder else repo_folder(cache, repo) / "snapshots" / ref_of(cache, repo))
    assert loaded.items() >= (FILES | extra).items()
    newest = {name: data for name, data in (FILES | extra | change).items() if data is not None}
    assert_holds(get().path, newest)


@pytest.mark.parametrize("selection", [{"exclude": ["*.py"]}, {"include": ["*.safetensors", "*.json"]}])
def test_old_weights_wait_for_no_script_or_template_once_the_new_ones_are_here(hub, folder, selection):
    repo = hub.add_repo("org/other", FILES | {"train.py": b"old", "special_tokens_map.json": b"{}"})
    fetchsafe.get(repo.id, local_dir=folder)
    others = {"train.py": b"new", "special_tokens_map.json": None, "chat_template.jinja": b"new"}
    repo.commit({WEIGHTS: None, **SHARDS, **others})
    fetchsafe.get(repo.id, local_dir=folder, **selection)
    assert {name for name in read_files(folder) if name.startswith("model")} == set(SHARDS)


def test_a_part_of_a_paged_file_list_drops_weights_only_for_a_complete_new_set(hub, repo, folder):
    hub.page_size = 2
    fetchsafe.get(repo.id, local_dir=folder)
    repo.commit({WEIGHTS: None, **SHARDS})
    for name in ("README.md", shard_name(1), f"{WEIGHTS}.index.json"):
        fetchsafe.get(repo.id, [name], local_dir=folder)
        assert read_files(folder).items() >= FILES.items()
    fetchsafe.get(repo.id, list(SHARDS), local_dir=folder)
    assert WEIGHTS not in read_files(folder)


def test_a_variant_alone_does_not_move_the_ref_away_from_the_default_weights(hub, cache):
    variant = {"config.json": b"{}", "model.fp16.safetensors": safetensors_bytes(seed=1)}
    repo = hub.add_repo("org/other", variant | {"pytorch_model.bin": b"old"})
    old = fetchsafe.get(repo.id, allow_broken_upstream=True).commit
    repo.commit({"pytorch_model.bin": None, WEIGHTS: safetensors_bytes()})
    fetchsafe.get(repo.id, variant="fp16")
    assert ref_of(cache, repo) == old


def test_a_damaged_blob_is_not_linked_into_the_new_snapshot(repo, cache):
    old = fetchsafe.get("org/model")
    flip(old.path / WEIGHTS)
    repo.commit({"README.md": b"new"})
    fetchsafe.get("org/model", "README.md")
    assert not (snapshot_folder(cache, repo) / WEIGHTS).exists()


def test_the_readme_of_a_gated_repo_leaves_its_weights_loadable(repo, cache):
    repo.gated = True
    old = fetchsafe.get("org/model", token=TOKEN).commit
    repo.commit({"added.txt": b"new"})
    fetchsafe.get("org/model", "README.md", token=False)
    assert ref_of(cache, repo) == old


@pytest.mark.skipif(sys.platform == "win32", reason="needs symlinks")
def test_a_blobs_name_is_enough_offline_if_its_bytes_match(repo, cache):
    paths = [
        hf_hub_download("org/model", name, cache_dir=cache, endpoint=os.environ["HF_ENDPOINT"])
        for name in (WEIGHTS, "config.json")
    ]
    shutil.rmtree(repo_folder(cache, repo) / "trees", ignore_errors=True)
    flip(snapshot_folder(cache, repo) / WEIGHTS)
    assert str(fetchsafe.get("org/model", "config.json", offline=True).path) == paths[1]
    for files in (WEIGHTS, "README.md", None):
        with pytest.raises(fetchsafe.NotFoundError):
            fetchsafe.get("org/model", files, offline=True)


@pytest.mark.parametrize("in_folder", [False, True])
def test_a_finished_lock_is_enough_offline(repo, folder, tmp_path, in_folder):
    place, lock = {"local_dir": folder} if in_folder else {}, tmp_path / "fetchsafe.lock"
    fetchsafe.lock("org/model", lock=lock, exclude="*.md")
    fetchsafe.get("org/model", "config.json", lock=lock, **place)
    with pytest.raises(fetchsafe.NotFoundError):
        fetchsafe.get("org/model", offline=True, **place)
    path = fetchsafe.get("org/model", lock=lock, **place).path
    assert fetchsafe.get("org/model", offline=True, **place).path == path
    flip(path / WEIGHTS)
    with pytest.raises(fetchsafe.FetchsafeError, match=WEIGHTS):
        fetchsafe.get("org/model", offline=True, **place)


def test_offline_does_not_go_back_to_the_commit_before_a_lock(repo, cache, tmp_path):
    fetchsafe.get("org/model")
    repo.commit({"config.json": b"[]"})
    fetchsafe.lock("org/model", lock=tmp_path / "lock")
    fetchsafe.get("org/model", lock=tmp_path / "lock")
    assert fetchsafe.get("org/model", offline=True).commit == repo.head == ref_of(cache, repo)


@pytest.mark.parametrize("fault", ["flipped", "cut", "absent"])
def test_one_bad_file_on_a_mirror_disk_stops_no_other_offline(repo, folder, tmp_path, fault):
    fetchsafe.lock("org/model", lock=tmp_path / "lock")
    good = {name: data for name, data in FILES.items() if name != WEIGHTS}
    bad = {"flipped": {WEIGHTS: FILES[WEIGHTS][:-1] + b"!"}, "cut": {WEIGHTS: FILES[WEIGHTS][:-99]}, "absent": {}}
    usb = write_files(tmp_path / "usb", good | bad[fault])
    with pytest.raises(fetchsafe.FetchsafeError, match=WEIGHTS):
        fetchsafe.get("org/model", lock=tmp_path / "lock", local_dir=folder, mirrors=[str(usb)], offline=True)
    assert_holds(folder, good)


@pytest.mark.parametrize("output", ["new/", "new/.", "there"])
def test_output_saves_in_a_folder_under_the_files_own_name(repo, cli, tmp_path, output):
    (tmp_path / "there").mkdir()
    result = cli("get", "org/model", "sub/empty", "--output", output)
    assert result.stdout.strip() == str(tmp_path / output / "empty"), result
    assert_holds(tmp_path / output, {"empty": b""})


@pytest.mark.skipif(sys.platform != "linux", reason="needs FIFOs and /proc")
@pytest.mark.parametrize("output", ["-", "fifo", "link", "stdout", "folder/"])
def test_output_refuses_what_is_no_regular_file(hub, repo, cli, tmp_path, output):
    (tmp_path / "folder").mkdir()
    fifos = [tmp_path / "fifo", tmp_path / "folder/config.json"]
    for fifo in fifos:
        os.mkfifo(fifo)
    (tmp_path / "link").symlink_to("fifo")
    with open(tmp_path / "redirected", "wb") as redirected:
        (tmp_path / "stdout").symlink_to(f"/proc/self/fd/{redirected.fileno()}")
        assert cli("get", "org/model", "config.json", "--output", output).code == 2
    assert all(stat.S_ISFIFO(fifo.lstat().st_mode) for fifo in fifos)
    assert [(tmp_path / name).is_symlink() for name in ("link", "stdout")] == [True, True]
    assert not hub.log.requests("resolve")


def test_an_absent_file_can_be_told_from_a_wrong_argument(repo):
    with pytest.raises(fetchsafe.UsageError) as absent:
        fetchsafe.get("org/model", "adapter_config.json")
    with pytest.raises(fetchsafe.UsageError) as wrong:
        fetchsafe.get("org/model", weights="nonsense")
    assert type(pickle.loads(pickle.dumps(absent.value))) is fetchsafe.NoSuchFileError
    assert not isinstance(wrong.value, fetchsafe.NoSuchFileError)

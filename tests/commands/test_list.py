"""`list`: a row for each model, without hashing, writing or the network."""

import os
import re
import threading

import pytest

import fetchsafe
from fetchsafe.check import hashes
from fetchsafe.stores.state.claims import running
from mock_hub import faults
from tests.support import llama_cpp, ollama
from tests.support.builders import KIB, MIB, random_bytes, safetensors_bytes, shard_name, sharded_model
from tests.support.folders import read_files, write_files
from tests.support.ollama import gguf
from tests.support.process import wait_until
from tests.support.systems import not_under_wine

MODEL = sharded_model(shard_size=8 * KIB)
Q4 = "m-Q4_K_M.gguf"


def test_every_apps_models_are_listed_largest_first(cli, hub, scope, home, monkeypatch):
    repo = hub.add_repo("org/model", MODEL)
    scope.add_repo("org/scoped", {"model.safetensors": safetensors_bytes()})
    fetchsafe.get("org/model")
    fetchsafe.get("modelscope://org/scoped")
    write_files(home / ".lmstudio/models/org/m-GGUF", {Q4: gguf(400 * KIB)})
    monkeypatch.setenv("LLAMA_CACHE", str(home / ".cache/llama.cpp"))
    llama_cpp.install(home / ".cache/llama.cpp", "org/m", "Q8_0", {"m-Q8_0.gguf": gguf(300 * KIB)})
    monkeypatch.setenv("OLLAMA_MODELS", str(home / "ollama"))
    ollama.install(home / "ollama", "registry.ollama.ai/library/tiny/1b", ollama.layers_of(gguf(200 * KIB)))
    before = read_files(home, ())
    hub.log.clear()
    scope.log.clear()
    monkeypatch.setattr(hashes._HashPass, "__init__", None)

    models = cli("list", "--json").json["models"]

    assert [(model["name"], model["app"], model["format"], model["state"]) for model in models] == [
        ("org/m-GGUF", "LM Studio", "Q4_K_M", "present"),
        ("org/m:Q8_0", "llama.cpp", "Q8_0", "present"),
        ("tiny:1b", "Ollama", "gguf", "present"),
        ("org/model", "hf", "safetensors", "present"),
        ("org/scoped", "ModelScope", "safetensors", "present"),
    ]
    assert (models[3]["commit"], models[3]["size"]) == (repo.head, sum(map(len, MODEL.values())))
    assert "verified" not in cli("list").stdout
    assert (hub.log.requests(), scope.log.requests(), read_files(home, ())) == ([], [], before)


def test_a_tree_has_a_row_for_each_download_each_single_file_and_each_loose_model(hub, tmp_path):
    hub.add_repo("org/model", MODEL | {Q4: gguf()})
    fetchsafe.get("org/model", exclude="*.gguf", local_dir=tmp_path / "download")
    fetchsafe.get("org/model", Q4, output=tmp_path / "files/mine.gguf")
    write_files(tmp_path / "files", {"a.safetensors": safetensors_bytes(), "b.safetensors": safetensors_bytes()})
    write_files(tmp_path / "tuned", MODEL)
    rows = {os.path.relpath(m.path, tmp_path): (m.repo, m.files) for m in fetchsafe.list_models(tmp_path).models}
    assert {path.replace(os.sep, "/"): row for path, row in rows.items()} == {
        "download": ("org/model", 5),
        "files/mine.gguf": ("org/model", 1),
        "files/a.safetensors": (None, 1),
        "files/b.safetensors": (None, 1),
        "tuned": (None, 5),
    }


def test_old_revisions_get_no_row_and_shared_files_count_once(hub):
    repo = hub.add_repo("org/model", MODEL | {"README.md": "first"})
    fetchsafe.get("org/model")
    repo.tag("v1", repo.commit({"README.md": "2"}))
    fetchsafe.get("org/model", revision="v1")
    repo.commit({"README.md": "3"})
    fetchsafe.get("org/model")
    report = fetchsafe.list_models()
    assert sorted(model.revision for model in report.models) == ["main", "v1"]
    assert (report.size, report.bytes_in_old_revisions) == (sum(map(len, MODEL.values())) + 2, len("first"))


@not_under_wine("Wine does not set an access time")
def test_the_state_and_the_last_use_come_from_the_disk(hub, folder):
    hub.add_repo("org/model", MODEL)
    fetchsafe.get("org/model", local_dir=folder)
    assert fetchsafe.list_models(folder).models[0].last_used is None
    for number in (1, 2, 3):
        os.utime(folder / shard_name(number), (86400, 0))
    assert fetchsafe.list_models(folder).models[0].last_used == "1970-01-02T00:00:00+00:00"
    (folder / shard_name(1)).write_bytes(b"cut")
    assert fetchsafe.list_models(folder).models[0].state == "changed"
    (folder / shard_name(1)).unlink()
    assert fetchsafe.list_models(folder).models[0].state == "incomplete"


def test_outdated_goes_by_digests_and_does_not_hash(hub, home, monkeypatch):
    repos = [hub.add_repo(f"org/{name}", MODEL | {"README.md": "a"}) for name in ("readme", "still", "weights")]
    for repo in repos:
        fetchsafe.get(repo.id, exclude="*.md")
    repos[0].commit({"README.md": "b"})
    repos[2].commit({shard_name(1): sharded_model(shard_size=8 * KIB, seed=1)[shard_name(1)]})
    for name, size in (("longer", 8 * KIB), ("same-size", 4 * KIB)):
        hub.add_repo(f"org/{name}", {Q4: gguf(size, seed=1)})
        write_files(home / ".lmstudio/models/org" / name, {Q4: gguf(4 * KIB)})
    monkeypatch.setattr(hashes._HashPass, "__init__", None)
    report = fetchsafe.list_models(outdated=True)
    assert [model.state for model in report.models] == ["current", "current", "outdated", "outdated", "unknown"]
    assert report.ok


@pytest.mark.slow
def test_a_running_download_shows_its_share_speed_and_time_left(cli, hub):
    hub.add_repo("org/model", {"data.bin": random_bytes(4 * MIB)})
    go_on = threading.Event()
    hub.inject(faults.stall(at=3 * MIB, until=go_on))
    download = threading.Thread(target=fetchsafe.get, args=["org/model"], kwargs={"connections": 1})
    download.start()
    try:
        wait_until(lambda: any(m.download and m.download.done >= 2 * MIB for m in fetchsafe.list_models().models))
        (model,), shown = fetchsafe.list_models().models, cli("list").stdout
    finally:
        go_on.set()
        download.join()
    assert (model.state, model.download.total) == ("downloading", 4 * MIB)
    assert re.search(r"\d\d%, [\d.]+ of 4.2 MB, [\d.]+ [kM]B/s, .* left", shown)
    assert fetchsafe.list_models().models[0].download is None


def test_a_download_beside_loose_files_has_a_row_of_its_own(tmp_path):
    write_files(tmp_path, {"a.safetensors": safetensors_bytes()})
    (tmp_path / ".fetchsafe/partial").mkdir(parents=True)
    with running(str(tmp_path / ".fetchsafe/partial")):
        assert [model.state for model in fetchsafe.list_models(tmp_path).models] == ["present", "downloading"]

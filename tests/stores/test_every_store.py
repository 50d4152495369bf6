"""What holds for every kind of store. A new kind adds one function to `MAKERS`."""

import os
from dataclasses import dataclass
from pathlib import Path

import pytest

import fetchsafe
from fetchsafe.stores import disk, kinds
from fetchsafe.stores.folder import Folder
from fetchsafe.stores.store import Statement
from mock_hub.ollama import OllamaRegistry
from tests.support import llama_cpp, modelscope, ollama
from tests.support.builders import KIB, safetensors_bytes
from tests.support.origins import flip, state_of

WEIGHTS = safetensors_bytes(96 * KIB)
FILES = {"config.json": b"{}", "model.safetensors": WEIGHTS}


@dataclass
class Filled:
    """A store that holds one healthy model."""

    path: Path
    weights: Path
    """The real file that has the model's weights."""
    knows_of_absence: bool = True
    """False where deleting the file is how a model is removed."""


def hf_cache(hub, tmp_path):
    snapshot = fetchsafe.get(hub.add_repo("org/model", FILES).id, cache_dir=tmp_path / "cache").path
    return Filled(tmp_path / "cache", (snapshot / "model.safetensors").resolve())


def our_folder(hub, tmp_path):
    folder = fetchsafe.get(hub.add_repo("org/model", FILES).id, local_dir=tmp_path / "model").path
    return Filled(folder, folder / "model.safetensors")


def ollama_folder(hub, tmp_path):
    layers = ollama.layers_of(weights := ollama.gguf())
    hub.add_model("org/model", "q4", ollama.manifest_of(layers), list(layers.values()))
    ollama.install(tmp_path / "models", f"{hub.host}/org/model/q4", layers)
    return Filled(tmp_path / "models", ollama.blob_path(tmp_path / "models", weights))


def llama_cpp_folder(hub, tmp_path):
    files = {"q4/model.gguf": ollama.gguf()}
    hub.add_repo("org/model", files)
    llama_cpp.install(tmp_path / "llama.cpp", "org/model", "Q4", files)
    return Filled(tmp_path / "llama.cpp", tmp_path / "llama.cpp/org_model_q4_model.gguf", knows_of_absence=False)


def modelscope_cache(scope, tmp_path):
    scope.add_repo("org/model", FILES)
    folder = fetchsafe.get("modelscope://org/model@master", cache_dir=tmp_path / "cache").path
    return Filled(tmp_path / "cache", folder / "model.safetensors")


def old_modelscope_cache(scope, tmp_path):
    """It holds no digest until a repair has recorded them."""
    folder = modelscope.install_old(scope.add_repo("org/m-0.5B", FILES), tmp_path / "cache/hub")
    fetchsafe.repair(tmp_path / "cache")
    return Filled(tmp_path / "cache", folder / "model.safetensors")


ON_MODELSCOPE = [modelscope_cache, old_modelscope_cache]
MAKERS = [*ON_MODELSCOPE, llama_cpp_folder, hf_cache, our_folder, ollama_folder]


@pytest.fixture
def make_hub():
    """The hub here speaks Ollama's protocol too."""
    with OllamaRegistry() as registry:
        yield lambda: registry


@pytest.fixture(params=MAKERS, ids=lambda maker: maker.__name__)
def filled(request, hub, tmp_path):
    return request.param(request.getfixturevalue("scope") if request.param in ON_MODELSCOPE else hub, tmp_path)


def stores_of(filled):
    path = str(filled.path)
    return kinds.stores_at(path, Statement()) or [Folder(path, None, "https://huggingface.co", is_one_model=False)]


def test_a_scan_finds_the_weights_with_no_network_and_no_write(hub, filled):
    before = state_of(filled.path)
    hub.log.clear()
    scans = [scan for store in stores_of(filled) for scan in store.scan()]
    assert filled.weights in {Path(disk.plain_path(scan.path(name))).resolve() for scan in scans for name in scan.files}
    assert (hub.log.requests(), state_of(filled.path)) == ([], before)


def test_a_healthy_store_is_proven_offline(filled):
    report = fetchsafe.verify(filled.path, offline=True)
    assert (report.status, report.findings) == ("verified", [])
    assert report.targets[0].size >= filled.weights.stat().st_size


@pytest.mark.parametrize("spoil", [flip, os.unlink, lambda path: os.truncate(path, path.stat().st_size // 2)])
def test_damage_is_found_offline_and_mended(filled, spoil):
    right = filled.weights.read_bytes()
    spoil(filled.weights)
    before = state_of(filled.path)
    report = fetchsafe.verify(filled.path, offline=True)
    assert state_of(filled.path) == before
    if spoil is os.unlink and not filled.knows_of_absence:
        assert report.exit_code == 3
        return
    assert report.exit_code == 1
    assert fetchsafe.repair(filled.path).status == "verified"
    assert filled.weights.read_bytes() == right


def test_what_may_be_an_edit_outlives_the_repair(filled):
    flip(filled.weights)
    edited = filled.weights.read_bytes()
    (repaired,) = fetchsafe.repair(filled.path).repaired
    assert Path(repaired.moved_to).read_bytes() == edited


def test_a_cut_file_costs_only_its_tail(filled):
    size = filled.weights.stat().st_size
    os.truncate(filled.weights, size - 1000)
    assert fetchsafe.repair(filled.path).bytes_fetched == 1000

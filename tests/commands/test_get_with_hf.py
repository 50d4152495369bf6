"""The official client accepts what `get` leaves, and the real model arrives and loads."""

import sys

import pytest

import fetchsafe
from tests.support.builders import sharded_model
from tests.support.folders import assert_holds, snapshot_folder
from tests.support.process import WITNESS_PYTHON, Command, sizes_now, wait_until

pytestmark = pytest.mark.slow

MODEL = sharded_model() | {"sub/dir/extra.txt": b"extra", "empty.txt": b""}
REAL = "sentence-transformers/all-MiniLM-L6-v2"


def test_hf_accepts_our_cache(hub, hf, cache, tmp_path):
    repo = hub.add_repo("org/model", MODEL)
    fetchsafe.get("org/model")
    hub.log.clear()
    assert hf("download", "org/model").code == 0
    assert not hub.log.requests("resolve")
    assert hf("cache", "verify", "org/model", "--fail-on-missing-files", "--fail-on-extra-files").code == 0
    script = "import huggingface_hub as h; print(h.scan_cache_dir().warnings, h.snapshot_download('org/model'))"
    with Command([WITNESS_PYTHON, "-c"], tmp_path) as python:
        assert python(script, env={"HF_HUB_OFFLINE": "1"}).stdout.strip() == f"[] {snapshot_folder(cache, repo)}"


def test_hf_accepts_our_folder(hub, hf, tmp_path):
    hub.add_repo("org/model", MODEL)
    fetchsafe.get("org/model", local_dir=tmp_path / "out")
    hub.log.clear()
    assert hf("download", "org/model", "--local-dir", "out").code == 0
    assert not hub.log.requests("resolve")
    assert hf("cache", "verify", "org/model", "--local-dir", "out", "--fail-on-missing-files").code == 0


@pytest.mark.parametrize("place", [[], ["--local-dir", "out"]])
def test_a_subset_hides_nothing_from_hf_and_hfs_files_are_not_fetched_again(hub, hf, cli, cache, tmp_path, place):
    repo = hub.add_repo("org/model", MODEL)
    assert cli("get", "org/model", "config.json", *place).code == 0
    assert hf("download", "org/model", *place).code == 0
    assert_holds(tmp_path / "out" if place else snapshot_folder(cache, repo), MODEL)
    assert cli("get", "org/model", *place).code == 0
    assert hub.log.bytes_served() == sum(map(len, MODEL.values()))


def test_the_real_model_survives_a_kill_and_loads_offline(real_hub, cache, tmp_path):
    def received():
        return sum(sizes_now(cache, "*/.fetchsafe/partial/53aa*.part"))

    with Command([sys.executable, "-m", "fetchsafe"], tmp_path) as command:
        child = command.spawn("get", REAL, "--weights", "auto", "--limit-rate", "10M")
        wait_until(lambda: received() > 15_000_000 or not child.running, timeout=120)
        child.kill()
        assert not list(cache.glob("*/snapshots/*/model.safetensors")), child.stderr
        result = command("get", REAL, "--weights", "auto", "--json")
    assert result.code == 0, result
    (weights,) = [file for file in result.json["files"] if file["path"] == "model.safetensors"]
    assert 0 < weights["bytes_fetched"] < weights["size"] - 5_000_000

    script = (
        "from huggingface_hub import hf_hub_download; from safetensors.numpy import load_file;"
        f"print(load_file(hf_hub_download('{REAL}', 'model.safetensors'))['embeddings.word_embeddings.weight'].shape)"
    )
    with Command([sys.executable, "-c"], tmp_path) as python:
        assert python(script, env={"HF_HUB_OFFLINE": "1"}).stdout.strip() == "(30522, 384)"

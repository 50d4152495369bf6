"""The real clients against the server, on each major release of huggingface_hub."""

import json
import shutil
import subprocess
import time
from functools import cache

import pytest

import fetchsafe
from fetchsafe.runtime.tuning import TUNING, Tuning
from fetchsafe.server import clients, proofs
from tests.support.builders import shard_name
from tests.support.folders import assert_holds, repo_folder, snapshot_folder, write_files
from tests.support.process import WITNESS_PYTHON, Command, hf_beside
from tests.support.systems import needs_symlinks

pytestmark = pytest.mark.slow

SHARD = shard_name(1, 2)

SNAPSHOTS = """
import sys
from huggingface_hub import hf_hub_download, snapshot_download

for repo in sys.argv[1:]:
    for folder in (None, repo):
        hf_hub_download(repo, "sub0", local_dir=folder)
        try:
            snapshot_download(repo, local_dir=folder)
        except Exception as error:
            print(type(error).__name__.removeprefix("Remote"))
"""

LOAD = """
import importlib.util
import datasets
datasets.config.USE_PARQUET_EXPORT = False  # or it asks datasets-server
from transformers import AutoConfig, AutoModel, AutoTokenizer

for name in ("org/bert", "org/unlisted"):
    assert AutoConfig.from_pretrained(name).hidden_size == 4
    assert AutoTokenizer.from_pretrained(name)("hello")["input_ids"] == [2, 5, 3]
if importlib.util.find_spec("torch"):
    assert AutoModel.from_pretrained("org/bert").pooler.dense.bias.tolist() == [1, 2, 3, 4]
for streaming in (False, True):
    assert [row["a"] for row in datasets.load_dataset("org/data", split="train", streaming=streaming)] == [1, 2]
try:
    datasets.load_dataset("org/half")
except Exception:
    print("half is refused")
"""


@pytest.fixture
def run(served, tmp_path):
    def run(*argv, **env):
        with Command(argv, tmp_path) as command:
            result = command(env={"HF_ENDPOINT": served.url, "HF_UPDATE_DOWNLOAD_COUNTS": "0", **env}, timeout=170)
        assert result.code == 0, result
        return result

    return run


@cache
def has(python, module):
    probe = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec({module!r}))"
    return subprocess.call([python, "-c", probe]) == 0


def forget_listings(store, repo):
    for name in ("trees", ".fetchsafe"):
        shutil.rmtree(repo_folder(store, repo) / name)


@pytest.fixture
def slow_hashing(monkeypatch):
    """Far longer than the clients below will bear silence. Returns the files that were hashed."""
    real, hashed = proofs.hash_file, []

    def hash_file(path, digest, *rest):
        hashed.append(path)
        time.sleep(7 * digest.is_lfs)
        return real(path, digest, *rest)

    monkeypatch.setattr(proofs, "hash_file", hash_file)
    monkeypatch.setattr(clients, "INTERIM_GAP", 0.2)
    monkeypatch.setattr(clients, "REDIRECT_AFTER", 5)
    return hashed


def test_hf_download_outlasts_slow_hashing(python, run, repo, files, filled, cache, slow_hashing):
    hf = hf_beside(python)
    result = run(hf, "download", repo.id, HF_HUB_ETAG_TIMEOUT=3, HF_HUB_DOWNLOAD_TIMEOUT=3)
    assert_holds(snapshot_folder(cache, repo), files)
    assert "timed out" not in result.stderr
    assert len(slow_hashing) == len(files)
    assert fetchsafe.verify(repo.id).ok


def test_hf_downloads_a_locked_selection_by_its_branch_without_the_hub(hf, hub, repo, files, store, serve, cache):
    fetchsafe.lock(repo.id, include="sub*", lock=(lock := store.parent / "lock"))
    fetchsafe.get(repo.id, lock=lock, cache_dir=store)
    hub.log.clear()
    assert hf("download", repo.id, env={"HF_ENDPOINT": serve(lock=lock).url}).code == 0
    assert_holds(snapshot_folder(cache, repo), {name: files[name] for name in files if name.startswith("sub")})
    assert not hub.log.requests()

    assert hf("download", repo.id, env={"HF_ENDPOINT": serve(pull=True).url}).code == 0
    assert_holds(snapshot_folder(cache, repo), files)


@needs_symlinks
def test_a_part_of_a_repo_never_passes_for_the_whole(python, run, hub, files, store, cache, tmp_path):
    part, unlisted, damaged = (hub.add_repo(f"org/{name}", files) for name in ("part", "unlisted", "damaged"))
    for repo in (part, unlisted):
        fetchsafe.get(repo.id, exclude=SHARD, cache_dir=store)
    forget_listings(store, unlisted)
    (fetchsafe.get(damaged.id, cache_dir=store).path / SHARD).write_bytes(bytes(len(files[SHARD])))
    for repo in (part, unlisted, damaged):
        write_files(tmp_path / repo.id, {SHARD: b"of an older commit"})

    result = run(python, "-c", SNAPSHOTS, part.id, unlisted.id, damaged.id)

    errors = ["EntryNotFoundError", "RevisionNotFoundError", "EntryNotFoundError"]
    assert result.stdout.split() == [error for error in errors for _ in range(2)]
    assert not list(cache.glob("*/.no_exist"))


def test_transformers_and_datasets_load_from_serve(python, run, hub, store):
    if not (has(python, "transformers") and has(python, "datasets")):
        pytest.skip("transformers and datasets are not installed beside this huggingface_hub")
    import numpy as np
    from safetensors.numpy import save

    sizes = {"hidden_size": 4, "num_hidden_layers": 0, "num_attention_heads": 1, "vocab_size": 6}
    bert = {
        "config.json": json.dumps({"model_type": "bert", **sizes}),
        "vocab.txt": "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nhello\n",
        "model.safetensors": save({"pooler.dense.bias": np.arange(1, 5, dtype="float32")}, {"format": "pt"}),
    }
    data = {"README.md": "Data.", "data/train-0.csv": "a\n1\n", "data/train-1.csv": "a\n2\n"}
    for name in ("org/bert", "org/unlisted"):
        repo = hub.add_repo(name, bert)
        fetchsafe.get(name, cache_dir=store)
    forget_listings(store, repo)
    for name, exclude in (("org/data", None), ("org/half", "*-1.csv")):
        hub.add_repo(name, data, type="dataset")
        fetchsafe.get(name, repo_type="dataset", exclude=exclude, cache_dir=store)

    assert run(python, "-c", LOAD).stdout.splitlines()[-1] == "half is refused"


WITHHELD = """
import transformers
for name in ("whole", "cut", "absent"):
    for load in (transformers.GPT2LMHeadModel, transformers.AutoTokenizer):
        try:
            load.from_pretrained(f"org/{name}")
            print("loaded")
        except OSError:
            print("refused")
"""


def test_transformers_passes_over_no_optional_file_that_is_withheld(run, served, hub, store, tmp_path):
    if not (has(WITNESS_PYTHON, "transformers") and has(WITNESS_PYTHON, "torch")):
        pytest.skip("transformers and torch are not installed")
    from safetensors.numpy import save

    sizes = {"vocab_size": 2, "n_embd": 2, "n_layer": 0, "n_head": 1}
    optional = {"generation_config.json": b'{"eos_token_id": 1}', "chat_template.jinja": b"{{ messages }}"}
    required = {
        "config.json": json.dumps({"model_type": "gpt2", **sizes}),
        "model.safetensors": save({}, {"format": "pt"}),
    }
    required |= {"vocab.json": '{"a": 0, "b": 1}', "merges.txt": "#version: 0.2\n"}
    for name in ("whole", "cut", "absent"):
        hub.add_repo(f"org/{name}", required | optional)
        snapshot = fetchsafe.get(
            f"org/{name}", exclude=list(optional) if name == "absent" else None, cache_dir=store
        ).path
        for file, data in optional.items() if name == "cut" else ():
            (snapshot / file).write_bytes(data[:-2])

    assert run(WITNESS_PYTHON, "-c", WITHHELD).stdout.split() == ["loaded"] * 2 + ["refused"] * 4
    assert len(served.log) == 4


def test_fetchsafe_outlasts_slow_hashing(served, repo, files, filled, folder, slow_hashing):
    events, before = [], TUNING.set(Tuning(silence=2))
    try:
        fetchsafe.get(repo.id, local_dir=folder, endpoint=served.url, progress=events.append)
    finally:
        TUNING.reset(before)
    assert_holds(folder, files)
    assert not [event for event in events if isinstance(event, fetchsafe.Notice)]


def test_fetchsafe_passes_on_what_is_amiss_in_the_cache(cli, served, repo, files, filled, store):
    (filled / SHARD).write_bytes(bytes(len(files[SHARD])))
    assert "is damaged in this cache" in cli("get", repo.id, "--endpoint", served.url).stderr
    forget_listings(store, repo)
    assert "no full file list" in cli("get", repo.id, "--endpoint", served.url, "--cache-dir", "other").stderr


def test_llama_cpp_downloads_from_serve(served, hub, store, cache):
    program = shutil.which("llama-completion") or pytest.skip("llama.cpp is not installed")
    gguf = b"GGUF\x03" + bytes(19)
    repo = hub.add_repo("org/model-GGUF", {f"model-{quant}.gguf": gguf + quant.encode() for quant in ("Q4_0", "Q8_0")})
    fetchsafe.get(f"{repo.id}:Q8_0", cache_dir=store, allow_broken_upstream=True)
    with Command([program], store) as llama:  # it downloads, and then finds no model in the file
        result = llama("-hf", f"{repo.id}:Q8_0", env={"HF_ENDPOINT": served.url, "MODEL_ENDPOINT": served.url})
    assert (snapshot_folder(cache, repo) / "model-Q8_0.gguf").read_bytes() == gguf + b"Q8_0", result

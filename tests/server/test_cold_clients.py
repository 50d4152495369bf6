"""The real clients against a server that has to pull everything first."""

import importlib.util
import os
import shutil
import subprocess

import pytest

import fetchsafe
from fetchsafe.server import clients
from fetchsafe.server import files as file_answers
from mock_hub import faults
from tests.server.programs import NODE_FETCH, PYTHONS
from tests.support.builders import MIB, shard_name
from tests.support.folders import assert_holds, read_files, snapshot_folder
from tests.support.process import WITNESS_PYTHON, Command, hf_beside, wait_until

pytestmark = pytest.mark.slow

SHARD = shard_name(1, 2)


def run(served, folder, *argv, **env):
    with Command(argv, folder) as command:
        result = command(env={"HF_ENDPOINT": served.url, "MODEL_ENDPOINT": served.url, **env})
    assert result.code == 0, result
    return result


def test_hf_download_outlasts_a_slow_pull(python, hub, repo, files, cold, cache, tmp_path, monkeypatch):
    monkeypatch.setattr(clients, "INTERIM_GAP", 0.1)
    hub.inject(faults.throttle(MIB / 3), file=SHARD)
    result = run(
        cold, tmp_path, hf_beside(python), "download", repo.id, HF_HUB_DOWNLOAD_TIMEOUT=2, HF_HUB_DISABLE_XET=0
    )
    assert_holds(snapshot_folder(cache, repo), files)
    assert "timed out" not in result.stderr and hub.log.bytes_served() == sum(map(len, files.values()))


QUIRKS = """
import os, huggingface_hub as hf

hf.hf_hub_download("org/model", "config.json")  # the server is busy at first
print(sorted(os.listdir(hf.snapshot_download("org/locked"))))
files = hf.HfFileSystem()
print(files.modified("org/model/sub0").year > 2000, bool(files.info("org/model", expand_info=True)["last_commit"]))
print([model.id for model in hf.list_models(author="org")])
hf.constants.MAX_HTTP_DOWNLOAD_SIZE = 1000
try:
    print(os.path.getsize(hf.hf_hub_download("org/model", "huge.bin")))
except ValueError:
    print("too large")
"""


def test_hf_takes_a_busy_answer_a_locked_selection_and_a_huge_file(python, hub, serve, cache, tmp_path, monkeypatch):
    hub.add_repo("org/model", {"config.json": "{}", "sub0": "0", "huge.bin": bytes(2000)})
    locked = hub.add_repo("org/locked", {"a.bin": "a", "b.bin": "b"})
    fetchsafe.lock(locked.id, include="a.bin", lock=tmp_path / "lock")
    monkeypatch.setattr(clients, "LARGEST_FOR_HF", 1000)
    monkeypatch.setattr(file_answers, "MOST_REQUESTS", 0)
    served = serve(pull=True, lock=tmp_path / "lock")

    with Command([python, "-c", QUIRKS], tmp_path) as command:
        child = command.spawn(env={"HF_ENDPOINT": served.url, "HF_HUB_DISABLE_XET": 0})
        wait_until(lambda: served.lines("refusal") or not child.running)
        monkeypatch.setattr(file_answers, "MOST_REQUESTS", 100)
        result = child.wait()

    huge = "too large" if python == PYTHONS["0.36"] else "2000"
    assert result.stdout.splitlines() == ["['a.bin']", "True True", "['org/locked', 'org/model']", huge], result
    assert "code=Busy" in served.lines("refusal")[0]
    assert not list(cache.glob("*locked/trees/*")), "it would hide b.bin for good"


LOADERS = """
import datasets, diffusers, transformers
datasets.config.USE_PARQUET_EXPORT = False  # or it asks datasets-server

def total(model):
    return sum(weight.double().sum().item() for weight in model.parameters())

unet = diffusers.UNet2DModel(
    sample_size=8, block_out_channels=(8,), norm_num_groups=4, layers_per_block=1,
    down_block_types=("DownBlock2D",), up_block_types=("UpBlock2D",),
)
diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained("pipeline")
gpt = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=2, n_embd=2, n_layer=1, n_head=1))
gpt.save_pretrained("gpt")
print("saved", flush=True)
input()

assert total(diffusers.DiffusionPipeline.from_pretrained("org/pipeline").unet) == total(unet)
assert total(transformers.AutoModelForCausalLM.from_pretrained("org/gpt")) == total(gpt)
assert transformers.AutoTokenizer.from_pretrained("org/gpt").chat_template == "{{ messages }}"
for name, streaming in (("org/data", False), ("org/streamed", True)):
    assert [row["a"] for row in datasets.load_dataset(name, split="train", streaming=streaming)] == [1, 2]

try:
    print("loaded with", transformers.AutoTokenizer.from_pretrained("org/no-template").chat_template)
except OSError as error:
    print("could not pull chat_template.jinja" in str(error) and "refused")
"""


def test_transformers_diffusers_and_datasets_load_through_it(hub, cold, tmp_path):
    if not all(map(importlib.util.find_spec, ["torch", "transformers", "diffusers", "datasets"])):
        pytest.skip("the judges are not installed")
    tokenizer = {"vocab.json": '{"a": 0, "b": 1}', "merges.txt": "#version: 0.2\n"}
    env = os.environ | {"HF_ENDPOINT": cold.url, "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([WITNESS_PYTHON, "-c", LOADERS], cwd=tmp_path, env=env, text=True, **pipes) as child:
        assert child.stdout.readline() == "saved\n"
        hub.add_repo("org/pipeline", read_files(tmp_path / "pipeline"))
        gpt = read_files(tmp_path / "gpt") | tokenizer
        hub.add_repo("org/gpt", gpt | {"chat_template.jinja": "{{ messages }}"})
        hub.add_repo("org/no-template", gpt | {"chat_template.jinja": "{{ never arrives }}"})
        for name in ("org/data", "org/streamed"):
            hub.add_repo(name, {"README.md": name, "train-0.csv": "a\n1\n", "train-1.csv": "a\n2\n"}, type="dataset")
        hub.inject(faults.status(404), route="resolve", file="chat_template.jinja", skip=1)
        assert (child.communicate("\n")[0].splitlines()[-1:], child.returncode) == (["refused"], 0)


def test_nodes_fetch_outlasts_a_slow_pull(hub, repo, files, cold, tmp_path, monkeypatch):
    node = shutil.which("node") or pytest.skip("Node is not installed")
    monkeypatch.setattr(clients, "INTERIM_GAP", 0.05)
    monkeypatch.setattr(clients, "REDIRECT_AFTER", 0.5)
    hub.inject(faults.throttle(MIB))
    run(cold, tmp_path, node, "-e", NODE_FETCH, f"{cold.url}/{repo.id}/resolve/main/{SHARD}", "saved")
    assert (tmp_path / "saved").read_bytes() == files[SHARD]


def write_tiny_llama(path):
    gguf, np = pytest.importorskip("gguf"), pytest.importorskip("numpy")
    writer, width = gguf.GGUFWriter(path, "llama"), 32
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    sizes = {"context_length": 64, "embedding_length": width, "block_count": 1, "feed_forward_length": width}
    for name, value in (sizes | {"attention.head_count": 1}).items():
        writer.add_uint32(f"llama.{name}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_types([2, 3, 3] + [6] * 256)
    matrices = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    shapes = {"token_embd": (len(tokens), width)} | {f"blk.0.{name}": (width, width) for name in matrices}
    for name, shape in (shapes | dict.fromkeys(("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"), (width,))).items():
        writer.add_tensor(f"{name}.weight", np.full(shape, 0.01, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_llama_cpp_loads_through_it(hub, cold, cache, tmp_path, monkeypatch):
    program = shutil.which("llama-completion") or pytest.skip("llama.cpp is not installed")
    monkeypatch.setattr(clients, "INTERIM_GAP", 0.05)
    write_tiny_llama(model := tmp_path / "made.gguf")
    repo = hub.add_repo("org/model-GGUF", {"model-Q8_0.gguf": model, "model-Q4_0.gguf": b"another"})
    hub.inject(faults.latency(0.2), route="content")
    flags = ["-p", "a", "-n", "1", "-t", "1", "-no-cnv", "--no-warmup"]
    # It exits 0 only if the model has run. Its log is no witness: a busy machine loses the last lines.
    assert run(cold, tmp_path, program, "-hf", f"{repo.id}:Q8_0", *flags).code == 0
    assert_holds(snapshot_folder(cache, repo), {"model-Q8_0.gguf": model.read_bytes()})

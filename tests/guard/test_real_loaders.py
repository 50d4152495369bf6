"""The real transformers, diffusers and datasets, with a real model of the smallest size."""

import importlib.util
import io
import json
import os
import subprocess
import sys

import pytest

import fetchsafe as api
from mock_hub import faults
from tests.support.builders import MIB
from tests.support.folders import read_files, snapshot_folder, write_files
from tests.support.process import wait_until

pytestmark = pytest.mark.slow

LOAD = """
import sys, torch, transformers
def load(name):
    tokens = transformers.AutoTokenizer.from_pretrained(name)("b a", return_tensors="pt")["input_ids"]
    model = transformers.GPT2Model.from_pretrained(name)
    return [tokens.tolist(), sum(weight.double().sum().item() for weight in model.parameters())]
"""
# Importing transformers takes seconds, so one process loads a model for each line that it reads.
LOADER = f"""{LOAD}
import json, traceback
for line in sys.stdin:
    try:
        print(json.dumps(load(line.strip())), flush=True)
    except Exception:
        print(json.dumps(traceback.format_exc()), flush=True)
"""
PAGE = b"<!DOCTYPE html><html><head><title>Sign in</title></head></html>"
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 5000\n".encode()


@pytest.fixture
def model(judges, tmp_path_factory):
    """Its files, and what `load` gives for them."""
    import tokenizers
    import transformers

    folder = tmp_path_factory.mktemp("saved")
    config = transformers.GPT2Config(vocab_size=40_000, n_embd=64, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    network = transformers.GPT2Model(config)
    network.save_pretrained(folder, max_shard_size="5MB")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1, "b": 2}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    total = sum(weight.double().sum().item() for weight in network.parameters())
    return read_files(folder), [[[2, 1]], pytest.approx(total, abs=1e-9)]


def asking(command):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    child = subprocess.Popen([*command, "-c", LOADER], text=True, **pipes)

    def load(name):
        print(name, file=child.stdin, flush=True)
        return json.loads(child.stdout.readline())

    return child, load


def rewrite(path, data):
    path.resolve().chmod(0o644)
    path.write_bytes(data)


def test_transformers_loads_through_a_kill_a_flipped_bit_and_a_cut_shard(run, bare_python, hub, model, cache, tmp_path):
    files, expected = model
    files["chat_template.jinja"] = b"{{ messages }} and more"
    repo, big = hub.add_repo("org/model", files), max(files, key=lambda name: len(files[name]))
    assert "-of-" in big
    stall = hub.inject(faults.stall(at=6 * MIB), file=big, method="GET")
    child = run.spawn(f"{LOAD}\nload('org/model')", "--connections", "1", env={"TMPDIR": tmp_path})
    hub.log.wait_for_bytes(6 * MIB, big)
    wait_until(lambda: 0 < api.get("org/model", big, dry_run=True).bytes_to_fetch < len(files[big]))
    child.kill()
    stall.remove()
    hub.log.clear()

    child, load = asking([sys.executable, "-m", "fetchsafe", "run", "--", bare_python])
    with child:
        assert load("org/model") == expected
        assert 0 < hub.log.bytes_served(big) < len(files[big])
        path, data = snapshot_folder(cache, repo) / big, files[big]
        template = snapshot_folder(cache, repo) / "chat_template.jinja"
        rewrite(template, files[template.name][:-3])  # still well-formed text, so only the original shows the cut
        assert load("org/model") == expected
        assert template.read_bytes() == files[template.name]
        for damaged in (data[:-1] + bytes([data[-1] ^ 0x40]), data[:-1000]):
            rewrite(path, damaged)
            assert load("org/model") == expected
            assert path.read_bytes() == data
    assert child.returncode == 0


def test_explain_names_the_file_in_real_tracebacks(bare_python, hub, model, tmp_path, monkeypatch):
    files, _ = model
    hub.add_repo("org/model", files)
    shard = min(name for name in files if name.endswith(".safetensors"))
    breakages = [(shard, data) for data in (files[shard][:-1000], PAGE, POINTER)]
    breakages += [("tokenizer.json", data) for data in (files["tokenizer.json"][:-40], PAGE, POINTER)]
    monkeypatch.chdir(tmp_path)
    places = {"org/model": api.get("org/model").path, "local": write_files(tmp_path / "local", files)}
    child, load = asking([bare_python])
    with child:
        for name, place in places.items():
            for file, data in breakages:
                rewrite(place / file, data)
                log = load(name)
                report = api.explain(log)
                assert (report.exit_code, file in report.answer[0]) == (1, True), (log, report)
                assert os.path.samefile(report.findings[0].folder, place)
                rewrite(place / file, files[file])


def test_datasets_loads_parquet(run, judges, hub):
    import pyarrow.parquet

    table, name = io.BytesIO(), "data/train-00000-of-00001.parquet"
    pyarrow.parquet.write_table(pyarrow.table({"n": list(range(1000))}), table)
    hub.add_repo("org/numbers", {name: table.getvalue(), "README.md": "Numbers"}, type="dataset")
    wrong = hub.inject(faults.corrupt(at=2000), file=name, method="GET", times=1)
    # These two settings keep it from calling any host but the endpoint.
    source = """
import datasets
datasets.config.USE_PARQUET_EXPORT = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
print(sum(datasets.load_dataset("org/numbers", split="train")["n"]))"""
    result = run(source, env={"HF_UPDATE_DOWNLOAD_COUNTS": 0})
    assert (result.code, result.stdout, wrong.hits) == (0, "499500\n", 1), result
    assert result.stderr.endswith("fetchsafe: 2 files verified, 2 fetched, 0 repaired\n")


def test_transformers_gets_no_unproven_copy_from_a_cache_without_links(run, hub, model, cache):
    """As on Windows. Nothing on the disk has the digests, and with a known commit transformers only peeks."""
    files, _ = model
    repo, shard = hub.add_repo("org/model", files), max(files, key=lambda name: len(files[name]))
    flipped = files[shard][:-1] + bytes([files[shard][-1] ^ 0x40])
    snapshot = write_files(snapshot_folder(cache, repo), files | {shard: flipped})
    load = f"transformers.GPT2Model.from_pretrained('org/model', revision={snapshot.name!r}, local_files_only={{}})"
    result = run(f"import transformers; {load.format(True)}; {load.format(False)}")
    assert (result.code, (snapshot / shard).read_bytes() == files[shard]) == (0, True), result


def test_transformers_gets_edited_stop_tokens_and_never_passes_over_damaged_ones(run, judges, hub, tmp_path):
    import transformers

    config = transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "saved")
    files = read_files(tmp_path / "saved") | {"generation_config.json": b'{"eos_token_id": [3, 4]}'}
    for name, data in (("edited", b'{"eos_token_id": [3, 4, 5]}'), ("cut", b'{"eos_token_id": [3')):
        hub.add_repo(f"org/{name}", files)
        rewrite(api.get(f"org/{name}").path / "generation_config.json", data)
    source = """
import transformers
for name in ("org/edited", "org/cut"):
    print(transformers.GPT2LMHeadModel.from_pretrained(name).generation_config.eos_token_id, flush=True)"""
    result = run(source, env={"HF_HUB_OFFLINE": 1})
    assert (result.code, result.stdout) == (1, "[3, 4, 5]\n"), result
    assert "generation_config.json is damaged" in result.stderr


PIPELINE = """
import diffusers, huggingface_hub, pathlib
def total(pipeline):
    return sum(weight.double().sum().item() for weight in pipeline.unet.parameters())
unet = diffusers.UNet2DModel(
    sample_size=8, block_out_channels=(8,), norm_num_groups=4, layers_per_block=1,
    down_block_types=("DownBlock2D",), up_block_types=("UpBlock2D",),
)
saved = diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())
saved.save_pretrained("saved")
print("saved", flush=True)
weights = pathlib.Path(input())
for offline in (False, True):
    weights.write_bytes(weights.read_bytes()[:-1] + b"\\x41")
    try:
        loaded = diffusers.DiffusionPipeline.from_pretrained("org/pipeline", local_files_only=offline)
        print(total(loaded) == total(saved))
    except OSError as error:
        print("is damaged" in str(error) and "refused")
"""


def test_diffusers_never_loads_corrupt_weights_that_it_finds_in_the_cache(judges, bare_python, hub, tmp_path):
    if not importlib.util.find_spec("diffusers"):
        pytest.skip("diffusers is not installed")
    command = [sys.executable, "-m", "fetchsafe", "run", "--", bare_python, "-c", PIPELINE]
    with subprocess.Popen(command, cwd=tmp_path, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        assert child.stdout.readline() == "saved\n"
        hub.add_repo("org/pipeline", read_files(tmp_path / "saved"))
        weights = (api.get("org/pipeline").path / "unet" / "diffusion_pytorch_model.safetensors").resolve()
        weights.chmod(0o644)
        assert child.communicate(f"{weights}\n")[0].split() == ["True", "refused"]

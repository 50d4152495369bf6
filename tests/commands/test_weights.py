"""--weights, --variant and quants, from the command line to the folder."""

import json

import pytest

from mock_hub import Virtual, faults
from tests.support.builders import MIB, safetensors_bytes, sharded_model
from tests.support.folders import assert_holds

SMALL = {"tokenizer.json": b"{}", "merges.txt": b"a b\n", "modeling.py": b"pass\n", "README.md": b"# Model\n"}
DUPLICATES = ["pytorch_model.bin", "tf_model.h5", "onnx/model.onnx", "original/consolidated.00.pth"]


def sizes_of(names, size=100_000):
    return {name: Virtual(size) for name in names}


def planned(cli, *arguments):
    result = cli("get", *arguments, "--dry-run", "--json")
    assert result.code == 0, result
    return {file["path"] for file in result.json["files"]}


def test_auto_fetches_one_copy_and_every_other_file(hub, cli, tmp_path):
    wanted = sharded_model() | SMALL
    hub.add_repo("org/model", wanted | sizes_of([*DUPLICATES, "consolidated.safetensors"]))

    result = cli("get", "org/model", "--weights", "auto", "--local-dir", "out")

    assert result.code == 0, result
    assert_holds(tmp_path / "out", wanted)
    assert hub.log.bytes_served() == sum(map(len, wanted.values()))
    assert cli("verify", "out").code == 0


@pytest.mark.parametrize(("weights", "kept"), [("pytorch", "pytorch_model.bin"), ("onnx", "onnx/model.onnx")])
def test_a_format_drops_the_others_with_their_indexes(hub, cli, weights, kept):
    hub.add_repo("org/model", sharded_model() | SMALL | sizes_of(DUPLICATES))
    assert planned(cli, "org/model", "--weights", weights) == {"config.json", kept, *SMALL}


def test_plain_get_takes_everything_and_an_absent_format_is_refused(hub, cli):
    files = sharded_model() | sizes_of(DUPLICATES)
    hub.add_repo("org/model", files)
    assert planned(cli, "org/model") == set(files)

    refused = cli("get", "org/model", "--weights", "gguf")
    assert refused.code == 2
    assert "safetensors" in refused.stderr


def test_each_component_of_a_pipeline_is_decided_alone(hub, cli, tmp_path):
    unet, fp16 = "unet/diffusion_pytorch_model.safetensors", "unet/diffusion_pytorch_model.fp16.safetensors"
    rest = {"model_index.json": json.dumps({"unet": ["a", "b"]}), "vae/diffusion_pytorch_model.bin": Virtual(5000)}
    files = {unet: safetensors_bytes(), fp16: safetensors_bytes(seed=1)} | rest
    hub.add_repo("org/pipe", files | sizes_of(["unet/diffusion_pytorch_model.bin"], 4096))

    assert planned(cli, "org/pipe", "--weights", "auto") == {unet, *rest}
    assert planned(cli, "org/pipe", "--variant", "fp16") == {fp16, *rest}
    assert cli("get", "org/pipe", "--variant", "bf16").code == 2

    result = cli("get", "org/pipe", "--variant", "fp16", "--exclude", "vae/*", "--local-dir", "out")
    assert result.code == 0, result
    assert_holds(tmp_path / "out", {name: files[name] for name in (fp16, "model_index.json")})


def test_a_quant_comes_in_any_case_with_all_its_splits(hub, cli):
    splits = [f"Q4_K_M/m-Q4_K_M-0000{number}-of-00002.gguf" for number in (1, 2)]
    hub.add_repo("org/m-GGUF", {"README.md": "hi"} | sizes_of([*splits, "m-Q4_K_S.gguf", "m-Q8_0.gguf"]))

    assert planned(cli, "org/m-GGUF:q4_k_m") == {"README.md", *splits}

    unknown = cli("get", "org/m-GGUF:Q5_0")
    assert unknown.code == 2
    assert "Q4_K_S (100.0 kB), Q8_0 (100.0 kB), Q4_K_M (200.0 kB)" in unknown.stderr
    assert hub.log.bytes_served() == 0


@pytest.mark.parametrize(
    ("size", "flags", "is_told"), [(200 * MIB, [], True), (MIB, [], False), (200 * MIB, ["--weights", "auto"], False)]
)
def test_a_large_saving_is_told_before_the_transfer(hub, cli, size, flags, is_told):
    names = {"model.safetensors": "a", "pytorch_model.bin": "b"}
    hub.add_repo("org/model", {name: Virtual(size, sha256=digit * 64) for name, digit in names.items()})
    hub.inject(faults.status(404, error_code="EntryNotFound"), route="resolve")

    result = cli("get", "org/model", "--no-space-check", *flags)

    assert hub.log.bytes_served() == 0
    assert ("--weights auto would save 209.7 MB of 419.4 MB" in result.stderr) == is_told

"""Intact files: the advice follows what they are and what the copy lacks, not the text of the error."""

import json
import os
import struct
from pathlib import Path

import pytest

import fetchsafe as api
from tests.diagnose.test_explain import SHARD, flip, serious
from tests.diagnose.test_explain_causes import follow
from tests.formats.specimens import gguf_file, onnx_file
from tests.support import witness
from tests.support.builders import safetensors_bytes, sharded_model
from tests.support.folders import write_files

SHARED_LOGS = Path(__file__).parents[2].parent / "shared" / "logs"
HEADER_ERROR = "SafetensorError: Error while deserializing header: invalid JSON in header: "
OWN_LOGS = {
    "chat_template_filtered_out": "serving --model acme/demo\nValueError: tokenizer.chat_template is not set",
    "browser_prefixed_the_names": "OSError: Error no file named diffusion_pytorch_model.bin found in directory "
    "/home/user/ComfyUI/models/video/demo/transformer.",
    "llamacpp_projector_as_model": "loading model from models/mmproj-f16.gguf\nunknown model architecture: 'clip'",
    "onnxruntime_refuses_cache_links": "FAIL : net.onnx_data escapes model directory: "
    f'"/home/user/hf/hub/models--acme--demo/snapshots/{"3aad4fc54448d10efbe61fdcfe1b7b949e785df5"}"',
    "vllm_two_nodes_zero_header": f"model='acme/demo', nnodes=2\n{HEADER_ERROR}"
    "EOF while parsing a value at line 1 column 0",
}


@pytest.fixture(params=["own", "shared"])
def log_of(request, tmp_path, monkeypatch):
    """Gives a log by its name, with this test's folder as the user's home."""
    monkeypatch.chdir(tmp_path)
    if request.param == "shared" and not SHARED_LOGS.is_dir():
        pytest.skip("../shared/logs is not here")

    def log_of(name):
        text = OWN_LOGS[name] if request.param == "own" else (SHARED_LOGS / f"{name}.log").read_text("utf-8")
        return text.replace("/home/user", tmp_path.as_posix())

    return log_of


def gguf_of(architecture):
    return gguf_file(keys=[("general.architecture", 8, struct.pack("<Q", len(architecture)) + architecture.encode())])


def test_a_chat_template_that_was_filtered_out_is_named_and_fetched(hub, cli, log_of):
    repo = hub.add_repo("acme/demo", sharded_model() | {"chat_template.jinja": "{{ messages }}", "README.md": "Hi"})
    witness.download(hub, repo, None, allow_patterns=["*.safetensors", "*.json"])
    for log in (
        "--model acme/demo\nTemplateError: words that we have never seen",
        log_of("chat_template_filtered_out"),
    ):
        report = api.explain(log)
        assert (report.exit_code, serious(report)) == (3, [("chat_template.jinja", "nothing-there")])
        assert "chat_template.jinja" in report.answer[0]
    follow(cli, report)
    assert "downloading again will not help" in api.explain(log).answer[0]


def test_an_index_that_a_browser_renamed_is_given_its_right_name(hub, tmp_path, log_of):
    index, shard = (
        "diffusion_pytorch_model.safetensors.index.json",
        "diffusion_pytorch_model-00001-of-00001.safetensors",
    )
    weights = safetensors_bytes()
    tensors = json.loads(weights[8 : 8 + int.from_bytes(weights[:8], "little")]).keys() - {"__metadata__"}
    files = {
        "model_index.json": json.dumps({"_class_name": "Pipeline", "transformer": ["diffusers", "Transformer"]}),
        "transformer/config.json": "{}",
        f"transformer/{shard}": weights,
        f"transformer/{index}": json.dumps({"weight_map": dict.fromkeys(tensors, shard)}),
    }
    hub.add_repo("acme/demo", files)
    folder = write_files(tmp_path / "ComfyUI" / "models" / "video" / "demo", files)
    right, saved = folder / "transformer" / index, folder / "transformer" / f"transformer_{index}"
    right.rename(saved)

    report = api.explain(log_of("browser_prefixed_the_names"), repo="acme/demo")

    assert not report.ok
    assert f"transformer/{saved.name} is the repo's transformer/{index} under another name." in report.answer
    assert report.hint.startswith("rename ") and report.hint.endswith(f" to {index}")
    assert "no download can bring" not in " ".join(report.answer)


def test_a_projector_that_was_given_as_the_model_belongs_after_mmproj(hub, log_of):
    hub.add_repo("acme/demo", {"mmproj-f16.gguf": gguf_of("clip"), "new.gguf": gguf_of("newer")})
    api.get("acme/demo", local_dir="models")
    report = api.explain(log_of("llamacpp_projector_as_model"))
    assert (report.exit_code, "--mmproj" in report.answer[1]) == (0, True)
    assert "Upgrade" not in " ".join(report.answer)

    both = "--model models/new.gguf --mmproj models/mmproj-f16.gguf\nunknown model architecture: 'newer'"
    assert api.explain(both).answer[-1].startswith("Upgrade llama.cpp")


@pytest.mark.skipif(os.name == "nt", reason="the cache may have no links")
def test_onnx_data_that_is_a_link_of_the_cache_is_cured_by_a_local_dir(hub, cli, tmp_path, log_of):
    files = {"net.onnx": onnx_file(location="net.onnx_data", length="24"), "net.onnx_data": b"\1" * 24}
    commit = hub.add_repo("acme/demo", files)["main"].sha
    api.get("acme/demo", cache_dir=tmp_path / "hf" / "hub")
    log = log_of("onnxruntime_refuses_cache_links").replace("3aad4fc54448d10efbe61fdcfe1b7b949e785df5", commit)

    report = api.explain(log)

    assert (report.exit_code, "refuses the cache's links" in report.answer[1]) == (0, True)
    follow(cli, report)
    assert (tmp_path / "demo" / "net.onnx_data").is_file() and not (tmp_path / "demo" / "net.onnx_data").is_symlink()


def test_a_zero_header_error_with_a_whole_copy_points_to_another_node(hub, log_of):
    hub.add_repo("acme/demo", sharded_model())
    api.get("acme/demo")
    answer = " ".join(api.explain(log_of("vllm_two_nodes_zero_header")).answer)
    assert "cannot have given that error" in answer and "another node's" in answer
    assert "pgrade" not in answer and "will not help" not in answer


@pytest.mark.parametrize(("dtype", "hint"), [("U8", None), ("F8_E8M0", "upgrade safetensors")])
def test_a_newer_safetensors_is_advised_only_for_a_file_with_a_newer_dtype(hub, tmp_path, dtype, hint):
    header = json.dumps({"w": {"dtype": dtype, "shape": [8], "data_offsets": [0, 8]}}).encode()
    hub.add_repo("acme/demo", {"model.safetensors": struct.pack("<Q", len(header)) + header + b"\1" * 8})
    report = api.explain(f"{HEADER_ERROR}unknown variant", path=api.get("acme/demo").path)
    assert (report.exit_code, report.hint) == (0, hint)


def test_an_edited_config_is_not_called_the_cause_and_hides_no_damage(hub, tmp_path):
    hub.add_repo("acme/demo", sharded_model())
    folder = write_files(api.get("acme/demo", local_dir=tmp_path / "m").path, {"config.json": '{"rope_scaling": 4}'})
    assert "as after an edit: config.json" in api.explain("boom", path=folder).answer[0]
    flip(folder / SHARD)
    assert (SHARD, "mismatch") in serious(api.explain("boom", path=folder))

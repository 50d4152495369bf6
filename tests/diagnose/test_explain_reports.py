"""Five situations from real reports. Each log is the real loader's, wherever that can run without a GPU."""

import json
import shutil
import traceback
import zipfile

import pytest
from safetensors import safe_open

from tests.support import hfd
from tests.support.builders import INDEX, KIB, shard_name, sharded_model
from tests.support.folders import snapshot_folder, write_files

pytestmark = pytest.mark.slow


def failure_of(load):
    try:
        load()
    except Exception:
        return traceback.format_exc()
    pytest.fail("the loader did not fail")


@pytest.fixture
def explain(cli, tmp_path):
    def run(log, *flags):
        (tmp_path / "error.log").write_text(log, "utf-8")
        return cli("explain", "error.log", *flags)

    return run


def downloaded(hub, folder, files):
    return hfd.finished_folder(folder, hub, hub.add_repo("org/model", files), files)


def test_a_cut_shard_is_named_and_memory_is_ruled_out(hub, explain, tmp_path):
    files, short = sharded_model(30, 4 * KIB), shard_name(17, 30)
    folder = write_files(downloaded(hub, tmp_path / "Llama-70B", files), {short: files[short][:-1234]})
    log = (
        f"$ torchrun chat.py --model_name_or_path {folder}\n"
        "Loading checkpoint shards:  53%|█████▎    | 16/30 [01:10<01:02,  4.4s/it]\n"
        f"{failure_of(lambda: safe_open(folder / short, 'np'))}Is this because I lack GPU memory?\n"
    )

    result = explain(log)

    assert result.code == 1, result
    assert f"damaged: {short}, 1.2 kB short (1,234 bytes). The cause is not memory" in result.stdout
    assert "hint: fetchsafe repair " in result.stdout
    assert "Llama-70B" in result.stdout.splitlines()[-1]


def test_a_cut_index_is_found_although_the_traceback_is_cut_too(hub, cli, explain, tmp_path):
    files = sharded_model(30, KIB)
    folder = write_files(downloaded(hub, tmp_path / "model", files), {INDEX: files[INDEX][:2000]})

    def read_weight_map():
        with open(folder / INDEX, encoding="utf-8") as file:
            return json.load(file)["weight_map"]

    cut_off = failure_of(read_weight_map).rstrip().rpartition("\n")[0]
    result = explain(f"Downloaded successfully.\nModel path: {folder}\n{cut_off}", "--json")

    assert result.code == 1, result
    assert [finding["path"] for finding in result.json["findings"] if finding["severity"] != "note"] == [INDEX]
    assert result.json["errors"][0]["name"] == "index-json"
    assert cli("repair", folder).code == 0
    assert hub.log.bytes_served() == result.json["bytes_to_fetch"] == len(files[INDEX]) - 2000


@pytest.mark.parametrize("record_is_missing", [False, True])
def test_an_unexpected_zip_root_is_told_from_a_missing_record(hub, cli, explain, tmp_path, cache, record_is_missing):
    torch = pytest.importorskip("torch")
    for name in ("pytorch_model.bin", "training_args.bin"):
        torch.save({"weight": torch.ones(4096)}, tmp_path / name)
    files = {name: (tmp_path / name).read_bytes() for name in ("training_args.bin", "pytorch_model.bin")}
    repo = hub.add_repo("org/model", files | {"config.json": "{}"})
    assert cli("get", "org/model").code == 0
    checkpoint = snapshot_folder(cache, repo) / "pytorch_model.bin"
    if record_is_missing:
        with zipfile.ZipFile(checkpoint) as whole, zipfile.ZipFile(tmp_path / "lacking", "w") as lacking:
            for name in filter(lambda name: not name.endswith("data/0"), whole.namelist()):
                lacking.writestr(name, whole.read(name))
        shutil.move(tmp_path / "lacking", checkpoint.resolve())

    def load():
        try:
            with zipfile.ZipFile(checkpoint) as archive:
                archive.open("archive/data/0")
        except KeyError:
            try:
                b"\x80".decode()
            except UnicodeDecodeError:
                raise MemoryError  # noqa: B904

    snapshot = rf"C:\Users\Jo Doe\AI\models\models--org--model\snapshots\{repo['main'].sha}"
    result = explain(f"loading weights file {snapshot}\\pytorch_model.bin\n{failure_of(load)}")

    assert result.code == record_is_missing, result
    assert "could not find under that name" in result.stdout
    if record_is_missing:
        assert "The files are damaged: pytorch_model.bin" in result.stdout
    else:
        assert "The files are intact" in result.stdout
        assert "pytorch_model.bin is pytorch_model/, and the loader assumes another: archive/" in result.stdout


def test_an_error_while_saving_is_not_blamed_on_the_download(hub, explain, tmp_path):
    torch = pytest.importorskip("torch")
    from safetensors.torch import save_file

    downloaded(hub, tmp_path / "model", sharded_model())
    output = write_files(tmp_path / "converted", {"config.json": "{}", "model.safetensors": b""})
    log = "python convert.py --model_dir=./model --output_dir=./converted --model_type=llama\n"
    log += f"Saving to {output / 'part-2.safetensors'}\n"
    log += failure_of(lambda: save_file({"w": torch.ones(2, 3).T}, output / "model.safetensors"))

    result = explain(log)

    assert result.code == 0, result
    assert "The files are intact" in result.stdout
    assert "The error is in the code that saves" in result.stdout


def test_a_gpu_error_after_loading_clears_the_files(hub, cli, explain):
    hub.add_repo("org/model", sharded_model())
    assert cli("get", "org/model").code == 0
    log = """\
INFO Initializing an LLM engine with config: model='org/model', served_model_name=team/chat, dtype=torch.float16
Loading checkpoint shards: 100%|██████████| 3/3 [00:09<00:00,  3.1s/it]
ERROR 127.0.0.1 - "POST /v1/completions HTTP/1.1" 500
Traceback (most recent call last):
  File "/opt/venv/lib/python3.10/site-packages/torch/nn/modules/linear.py", line 114, in forward
    return F.linear(input, self.weight, self.bias)
RuntimeError: CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`
"""

    result = explain(log)

    assert result.code == 0, result
    assert "The files are intact" in result.stdout
    assert "Usually GPU memory is full, or the driver" in result.stdout

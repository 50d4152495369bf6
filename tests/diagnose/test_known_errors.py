import traceback
import zipfile

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save

from fetchsafe.diagnose.known_errors import KNOWN_ERRORS
from fetchsafe.diagnose.logs import read_log

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"a" * 64 + b"\nsize 9\n"
PAGE = b"<!DOCTYPE html><html>Back soon</html>"


def clues_of_failure(load):
    try:
        load()
    except Exception:
        return read_log(traceback.format_exc().encode())
    pytest.fail("the loader accepted a damaged file")


@pytest.mark.parametrize(
    ("damage", "name"),
    [
        (lambda data: data[:-1], "safetensors-length"),
        (lambda data: POINTER, "safetensors-not-safetensors"),
        (lambda data: b"", "safetensors-empty"),
        (lambda data: data[:20], "safetensors-cut-header"),
        (lambda data: bytes(len(data)), "safetensors-zero-header"),
        (lambda data: data[:10] + b"\xff" + data[11:], "safetensors-header-bytes"),
        (lambda data: data.replace(b"[4]", b"[5]"), "safetensors-offsets"),
        (lambda data: data.replace(b"[0,", b"[1,"), "safetensors-offsets"),
    ],
)
def test_errors_of_the_real_safetensors_are_recognised(tmp_path, damage, name):
    path = tmp_path / "model.safetensors"
    path.write_bytes(damage(save({"w": np.ones(4, np.float32)})))
    clues = clues_of_failure(lambda: safe_open(path, "np"))
    assert [error.name for error in clues.errors] == [name]
    assert "SafetensorError: " in clues.last_exception


@pytest.mark.parametrize("weights_only", [True, False])
@pytest.mark.parametrize(
    ("damage", "names"),
    [
        (lambda data: data[:-100], {"zip-cut"}),
        (lambda data: data[:10_000], {"zip-cut", "torch-invalid-argument"}),
        (lambda data: POINTER, {"lfs-pointer"}),
        (lambda data: PAGE, {"web-page"}),
        (lambda data: b"Entry not found", {"not-a-pickle"}),
        (lambda data: b"", {"torch-empty"}),
        (lambda data: bytes(len(data)), {"torch-zeros"}),
    ],
)
def test_errors_of_the_real_torch_are_recognised(tmp_path, damage, names, weights_only):
    torch = pytest.importorskip("torch")
    path = tmp_path / "pytorch_model.bin"
    torch.save({"w": torch.ones(50_000)}, path)
    path.write_bytes(damage(path.read_bytes()))
    assert clues_of_failure(lambda: torch.load(path, weights_only=weights_only)).errors[0].name in names


def test_a_missing_record_is_named(tmp_path):
    torch = pytest.importorskip("torch")
    torch.save({"w": torch.ones(4)}, tmp_path / "whole.bin")
    with zipfile.ZipFile(tmp_path / "whole.bin") as whole, zipfile.ZipFile(tmp_path / "holed.bin", "w") as holed:
        for name in whole.namelist():
            if not name.endswith("data/0"):
                holed.writestr(name, whole.read(name))
        assert clues_of_failure(lambda: whole.open("archive/data/0")).missing_record == "archive/data/0"
    assert clues_of_failure(lambda: torch.load(tmp_path / "holed.bin")).missing_record == "data/0"


@pytest.mark.parametrize(
    ("damage", "name"),
    [
        (lambda data: PAGE, "gguf-magic"),
        (lambda data: data[:-64], "gguf-reader-cut"),
        (lambda data: data[:24], "gguf-reader-cut"),
        (lambda data: b"", "gguf-reader-cut"),
    ],
)
def test_errors_of_the_real_gguf_are_recognised(tmp_path, damage, name):
    gguf = pytest.importorskip("gguf")
    path = tmp_path / "model.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tensor("w", np.ones((8, 8), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    path.write_bytes(damage(path.read_bytes()))
    assert clues_of_failure(lambda: gguf.GGUFReader(path)).errors[0].name == name


@pytest.mark.parametrize(
    ("line", "names"),
    [
        ("Error while deserializing header: HeaderTooLarge", ["safetensors-not-safetensors"]),
        ("Error while deserializing header: InvalidHeader", ["safetensors-header-bytes"]),
        ("Error while deserializing header: InvalidHeaderDeserialization", ["safetensors-header-json"]),
        ("gguf_init_from_file: invalid magic characters: '<!DO', expected 'GGUF'", ["web-page"]),
        ("gguf_init_from_file: invalid magic characters ''", ["gguf-magic"]),
        ("tensor 'blk.9.ffn_up.weight' data is not within the file bounds", ["gguf-cut"]),
        ("Weights only load failed. WeightsUnpickler error: Unsupported global: GLOBAL x.Y", ["weights-only"]),
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB", ["gpu-memory"]),
        ("OSError: 页面文件太小，无法完成操作。 (os error 1455)", ["memory"]),
        ("ValueError: You are trying to save a non contiguous tensor: `w`", ["non-contiguous"]),
        ("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`", ["cublas"]),
        ("FileNotFoundError: No such file or directory: m/model-00002-of-00004.safetensors", ["shard-not-found"]),
        ("FileNotFoundError: No such file or directory: 'prompts.txt'", []),
        ("FileNotFoundError: [Errno 2] No such file or directory: 'm/config.json'", ["no-such-file"]),
        ("FileNotFoundError: [Errno 2] No such file or directory: '1-of-02.bin'", ["shard-not-found", "no-such-file"]),
        ("Unrecognized model in m. Should have a `model_type` key in its config.json", ["no-model-type"]),
        ("FileNotFoundError: No such file or directory: m/model.safetensors", ["no-such-model-file"]),
        ("TypeError: unsupported operand type(s) for +: 'int' and 'str'", []),
        ("ValueError: cannot reshape array of size 3 into shape (2,2)", []),
        ("OSError: [Errno 22] Invalid argument: 'a?b'", []),
    ],
)
def test_known_errors_are_told_from_text_that_resembles_them(line, names):
    assert [error.name for error in read_log(line.encode()).errors] == names


@pytest.mark.parametrize("error", KNOWN_ERRORS, ids=lambda error: error.name)
def test_every_phrase_survives_wrapping(error):
    for phrase in error.phrases:
        log = f"{' '.join(error.near[:1])}\n{phrase[:5]}\r\n{phrase[5:]}"
        assert error in read_log(log.encode()).errors

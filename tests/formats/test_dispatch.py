import random
from pathlib import Path

import pytest

from fetchsafe.formats.dispatch import inspect
from fetchsafe.names.roles import is_companion, role_of
from tests.formats.specimens import PAGE, POINTER, SOUND, damage, filler, framed, look, notes

SAMPLES = Path(__file__).resolve().parents[2].parent / "shared" / "samples"
STRICT_NAMES = [*SOUND, "a/last.ckpt", "model.pth.tar", "training_args.bin", "tokenizer.json", "model.bin"]
# These may end between two of their parts, or are too weakly marked to be known from their first bytes.
OPEN_ENDED = {"tokenizer.model", "stream.arrow", "shard.tar", "shard.tar.gz"}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_file_is_recognised_and_has_no_problem(name):
    found = look(name, SOUND[name], deep=True)
    assert found.format is not None
    assert found.problems == []


@pytest.mark.parametrize("name", sorted(SOUND.keys() - OPEN_ENDED))
def test_a_cut_file_of_any_format_is_reported_as_truncated(name):
    data = SOUND[name]
    wrong = {size: kinds for size in range(1, len(data)) if (kinds := damage(name, data[:size])) != ["truncated"]}
    assert wrong == {}


@pytest.mark.parametrize("name", SOUND)
def test_a_format_check_never_raises_on_altered_bytes(name):
    generator = random.Random(name)
    for _ in range(300):
        data = bytearray(SOUND[name])
        for _ in range(generator.randint(1, 4)):
            start = generator.randrange(len(data))
            data[start : start + 1] = generator.choice([b"", b"\0", b"\xff" * 8, generator.randbytes(1)])
        assert all(len(problem.detail) < 300 for problem in look(name, bytes(data), deep=True).problems)


@pytest.mark.parametrize("name", SOUND)
def test_a_file_that_shrinks_while_it_is_read_never_raises(name):
    data = SOUND[name]
    for kept in range(0, len(data), 7):
        found = inspect(name, lambda at, length, held=data[:kept]: held[at : at + length], len(data), deep=True)
        assert all(problem.detail for problem in found.problems)


def test_a_read_error_passes_through():
    def read_at(offset, length):
        raise OSError("bad sector")

    with pytest.raises(OSError, match="bad sector"):
        inspect("model.safetensors", read_at, 100)


@pytest.mark.parametrize("name", STRICT_NAMES)
def test_a_stand_in_for_a_file_is_reported_by_its_kind(name):
    assert damage(name, POINTER) == ["lfs-pointer"]
    assert damage(name, PAGE) == ["web-page"]
    assert damage(name, b"Entry not found") == ["error-body"]
    assert damage(name, b'{"error":"Invalid username or password."}') == ["error-body"]
    assert damage(name, b"") == ["empty"]
    if name != "array.npy":
        assert damage(name, bytes(10_000)) == ["zeroed"]


@pytest.mark.parametrize("name", ["README.md", "cat.png", "index.html", "data.csv"])
def test_a_pointer_is_damage_under_any_name(name):
    (problem,) = look(name, POINTER).problems
    assert (problem.kind, problem.damage, problem.expected_size) == ("lfs-pointer", True, 123456)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("index.html", PAGE),
        ("openvino_model.xml", b'<?xml version="1.0"?><net name="m"/>'),
        ("openvino_model.bin", bytes(9000) + b"\1"),
        ("model.bin", bytes(9000) + b"\1"),
        ("README.md", b""),
        ("README.md", b"GGUF quants of a model\n"),
        ("README.md", b"PARENT MODEL\n"),
        ("pkg/__init__.py", b""),
        ("merges.txt", b""),
        ("vocab.txt", b"<html>\n<body>\n<table>\n"),
        ("vocab.json", b'{"error": 0, "message": 1}'),
        ("results.json", b'{"error": "timed out"}'),
        ("tokenizer.model", b"IQ== 0\nIg== 1\n"),
        ("sklearn.pt", b"\x80\x04\x95" + filler(50)),
        ("tokens.npy", bytes(5000) + filler(50)),
        ("model.onnx_data", bytes(5000) + filler(50)),
        ("model.pth.tar", SOUND["legacy.pth"]),
        ("._model.safetensors", b"\0\5\x16\7" + bytes(4092)),
        ("big.gguf.part1of2", SOUND["model.gguf"][:200]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_healthy_file_that_resembles_a_stand_in_has_no_problem(name, data):
    assert look(name, data).problems == []


def test_a_blank_raw_array_is_a_note_and_a_blank_model_is_damage():
    assert notes("bias.bin", bytes(5000)) == damage("model.onnx_data", bytes(5000)) == ["zeroed"]
    assert notes("openvino_tokenizer.bin", b"") == notes("model.onnx.data", b"") == ["empty"]
    assert damage("openvino_model.bin", b"") == ["empty"]
    assert damage("openvino_model.bin", bytes(5_000_000)) == ["zeroed"]


def test_content_decides_the_format_where_the_suffix_requires_none():
    assert damage("checkpoint", SOUND["pytorch_model.bin"][:-30]) == ["truncated"]
    assert look("pytorch_model.bin", SOUND["model.safetensors"]).format == "safetensors"


def test_another_format_than_the_suffix_requires_is_damage():
    (problem,) = look("model.safetensors", SOUND["pytorch_model.bin"]).problems
    assert (problem.kind, problem.detail) == ("malformed", "zip data under a .safetensors name")


@pytest.mark.parametrize(
    "start", [b"", framed({"a": {"dtype": "U8", "shape": [2**40], "data_offsets": [0, 2**40]}})], ids=["zeros", "sound"]
)
def test_checking_a_huge_file_reads_few_bytes(start):
    lengths = []

    def read_at(offset, length):
        lengths.append(length)
        return start[offset : offset + length].ljust(length, b"\0")

    found = inspect("model.safetensors", read_at, len(start) + 2**40)
    assert [problem.kind for problem in found.problems] == ([] if start else ["zeroed"])
    assert sum(lengths) < 2**20


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="the samples are kept outside the repository")
def test_real_samples_pass_whole_and_fail_when_cut():
    for path in sorted(SAMPLES.iterdir()):
        data = path.read_bytes()
        if path.name == "lfs_pointer.safetensors":
            assert damage(path.name, data) == ["lfs-pointer"]
        elif path.suffix != ".tsv":
            assert notes(path.name, data, deep=True) == [], path.name
            assert damage(path.name, data[: len(data) * 2 // 3]) == ["truncated"], path.name


@pytest.mark.parametrize(
    ("role", "names"),
    [
        (
            "weights",
            "a/model.safetensors Q4.GGUF pytorch_model.bin m.onnx_data_1 m.onnx.data m.pth.tar m.gguf.part1of2",
        ),
        ("index", "model.safetensors.index.json m.safetensors.index.fp16.json m.bin.fp16.index.json"),
        ("config", "config.json a/tokenizer_config.json tokenizer.json spiece.model model_index.json v.onnx.json"),
        ("data", "train.parquet a.arrow a.npy a.tar a.tar.gz"),
        ("other", "README.md trainer_state.json training_args.bin a/._model.safetensors bin index.json"),
    ],
)
def test_a_files_role_follows_from_its_name(role, names):
    assert {name: role_of(name) for name in names.split()} == dict.fromkeys(names.split(), role)


def test_a_companion_is_known_by_its_own_name():
    assert is_companion("unet/._model.safetensors")
    assert not is_companion("a._b/model.safetensors")

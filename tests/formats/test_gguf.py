import struct

import pytest

from fetchsafe.formats import gguf as checker
from fetchsafe.formats.base import Split
from fetchsafe.formats.dispatch import inspect
from tests.formats.specimens import damage, gguf_file, look, notes

NAME = "model.gguf"


def write(path, tensors, vocabulary=("a", "b"), big_endian=False, **options):
    gguf, numpy = pytest.importorskip("gguf"), pytest.importorskip("numpy")
    writer = gguf.GGUFWriter(path, "llama", endianess=gguf.GGUFEndian(int(big_endian)), **options)
    writer.add_token_list(list(vocabulary))
    writer.add_token_scores([0.5] * len(vocabulary))
    for number, type_ in enumerate(tensors):
        _, block_size = gguf.GGML_QUANT_SIZES[type_]
        writer.add_tensor(f"t{number}", numpy.ones((32, block_size), numpy.uint8), raw_dtype=type_)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_every_type_of_the_real_writer_passes_whole_and_fails_when_cut(tmp_path):
    for type_ in pytest.importorskip("gguf").GGMLQuantizationType:
        write(tmp_path / NAME, [type_, type_])
        data = (tmp_path / NAME).read_bytes()
        if type_.name == "Q8_1":  # the Python package and ggml disagree on its size
            assert notes(NAME, data) == ["oddity"]
            continue
        assert notes(NAME, data) == [], type_
        (problem,) = look(NAME, data[:-1]).problems
        assert (problem.kind, problem.expected_size) == ("truncated", len(data)), type_


def test_a_real_big_endian_gguf_is_read(tmp_path):
    write(tmp_path / NAME, [pytest.importorskip("gguf").GGMLQuantizationType.F32], big_endian=True)
    data = (tmp_path / NAME).read_bytes()
    assert notes(NAME, data) == ["oddity"]
    assert damage(NAME, data[:-1]) == ["truncated"]


def test_real_gguf_parts_give_their_place_in_the_set(tmp_path):
    type_ = pytest.importorskip("gguf").GGMLQuantizationType.F16
    write(tmp_path / NAME, [type_] * 3, split_max_tensors=2, small_first_shard=True)
    found = [look(path.name, path.read_bytes()) for path in sorted(tmp_path.iterdir())]
    assert [part.split for part in found] == [Split(0, 3, 0, 3), Split(1, 3, 2, 3), Split(2, 3, 1, 3)]
    assert [part.problems for part in found] == [[], [], []]


def test_a_vocabulary_is_walked_in_few_reads(tmp_path):
    write(tmp_path / NAME, [], vocabulary=[f"token{number}" for number in range(50_000)])
    data, reads = (tmp_path / NAME).read_bytes(), []
    found = inspect(NAME, lambda offset, length: reads.append(offset) or data[offset : offset + length], len(data))
    assert found.problems == []
    assert len(reads) < 15
    assert damage(NAME, data[:400_000]) == ["truncated"]
    assert damage(NAME, data[:400_000].ljust(len(data), b"\0")) != []


def test_type_43_takes_a_byte_for_each_element():
    data = gguf_file([("a", [64], 43, 64), ("b", [64], 43, 64)])
    assert notes(NAME, data) == []
    assert damage(NAME, data[:-1]) == ["truncated"]


def test_a_gguf_need_not_end_with_padding():
    data = gguf_file([("a", [3], 0, 12)])
    assert notes(NAME, data) == notes(NAME, data[:-20]) == []
    assert damage(NAME, data[:-21]) == ["truncated"]
    assert notes(NAME, data + b"x") == ["surplus"]
    assert notes(NAME, gguf_file([]).rstrip(b"\0")) == []


@pytest.mark.parametrize(
    "data",
    [
        gguf_file(version=1),
        gguf_file(version=4),
        gguf_file([("a", [32], 999, 7), ("b", [8], 0, 32)]),
        gguf_file([("a", [1024], 42, 64), ("b", [1024], 42, 64)]),
        gguf_file([("a", [1024], 42, 64)]),
        gguf_file([("a", [1, 1, 1, 1, 8], 0, 32)]),
        gguf_file([("n" * 64, [8], 0, 32)]),
        gguf_file([("a", [16, 2], 8, 34)]),
        gguf_file([("a", [8], 0, 64), ("b", [8], 0, 32)]),
        gguf_file(keys=[("nested", 9, struct.pack("<IQIQB", 9, 1, 0, 1, 7))]),
    ],
    ids=["v1", "v4", "new type", "fork", "lone fork", "rank", "long name", "rows", "gap", "nested"],
)
def test_a_gguf_that_only_some_readers_accept_is_a_note(data):
    assert notes(NAME, data) == ["oddity"]


@pytest.mark.parametrize(
    "data",
    [
        gguf_file(offsets=[0, 32]),
        gguf_file([("a", [8], 0, 32)] * 2),
        gguf_file(keys=[("general.alignment", 4, bytes(4))]),
        gguf_file(keys=[("key", 13, b"")]),
        gguf_file(keys=[("key", 8, b"\xff" * 8)]),
        b"ggjt" + gguf_file()[4:],
    ],
    ids=["overlap", "repeat", "alignment", "value type", "length", "magic"],
)
def test_a_gguf_that_no_reader_accepts_is_damage(data):
    assert damage(NAME, data) == ["malformed"]


def test_a_tensor_of_unknown_type_must_start_inside_the_file():
    assert damage(NAME, gguf_file([("a", [32], 999, 32)])[:-32]) == ["truncated"]


def test_a_corrupt_count_is_damage_and_not_a_limit():
    data = gguf_file([("a", [250_000], 0, 1_000_000)])
    assert damage(NAME, data[:8] + struct.pack("<Q", 300_000) + data[16:]) != []


def test_a_gguf_past_the_checks_limits_is_a_note(monkeypatch):
    assert "too-large" in notes(NAME, gguf_file(keys=[("deep", 9, struct.pack("<IQ", 9, 1) * 100)]))
    monkeypatch.setattr(checker, "MAX_ENTRIES", 1)
    assert notes(NAME, gguf_file()) == ["too-large"]

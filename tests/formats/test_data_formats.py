import io
import struct

import pytest

from tests.formats.specimens import SOUND, damage, look, notes, npy_file


def assert_whole_passes_and_cuts_fail(name, data):
    assert look(name, data, deep=True).format is not None
    assert notes(name, data, deep=True) == []
    for size in (*range(1, len(data), 1 + len(data) // 40), len(data) - 1):
        assert damage(name, data[:size]) != [], size


@pytest.fixture
def table():
    return pytest.importorskip("pyarrow").table({"n": list(range(100)), "s": ["a", "bc"] * 50})


def test_a_real_parquet_file_passes_whole_and_fails_when_cut(table):
    buffer = io.BytesIO()
    pytest.importorskip("pyarrow.parquet").write_table(table, buffer)
    data = buffer.getvalue()
    assert_whole_passes_and_cuts_fail("a.parquet", data)
    assert damage("a.parquet", data[:100].ljust(len(data), b"\0")) == ["zeroed"]
    assert damage("a.parquet", data[:-8] + struct.pack("<I", len(data) - 11) + b"PAR1") == ["malformed"]


def test_a_real_arrow_file_passes_whole_and_fails_when_cut(table):
    buffer = io.BytesIO()
    with pytest.importorskip("pyarrow.ipc").new_file(buffer, table.schema) as writer:
        writer.write_table(table)
    assert_whole_passes_and_cuts_fail("a.arrow", buffer.getvalue())


@pytest.mark.parametrize("legacy", [False, True])
def test_a_real_arrow_stream_fails_unless_cut_between_messages(table, legacy):
    ipc, buffer = pytest.importorskip("pyarrow.ipc"), io.BytesIO()
    ends = set()
    with ipc.new_stream(buffer, table.schema, options=ipc.IpcWriteOptions(use_legacy_format=legacy)) as writer:
        for _ in range(2):
            writer.write_table(table.slice(0, 5))
            ends.add(buffer.tell())
    data = buffer.getvalue()
    schema_end = (4 if legacy else 8) + struct.unpack_from("<I", data, 0 if legacy else 4)[0]
    passing = {size for size in range(schema_end if legacy else 1, len(data) + 1) if not damage("a.arrow", data[:size])}
    assert passing == {schema_end, *ends, len(data)}


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        ("<f2", (3, 5)),
        ("?", ()),
        ("<U3", (2,)),
        ("<M8[25ns]", (2,)),
        ("S5", (0, 2)),
        ([('it\'s "(a)"', "<i4", (2, 3)), (("title", "b"), [("é", ">f8")])], (2,)),
        ({"names": ["a"], "formats": ["u1"], "offsets": [3], "itemsize": 9}, (2,)),
    ],
)
def test_a_real_npy_file_passes_whole_and_fails_when_cut(dtype, shape, version):
    numpy, buffer = pytest.importorskip("numpy"), io.BytesIO()
    numpy.lib.format.write_array(buffer, numpy.zeros(shape, dtype), version)
    assert_whole_passes_and_cuts_fail("a.npy", buffer.getvalue())
    assert notes("a.npy", buffer.getvalue() + b"x") == ["surplus"]


def test_an_npy_array_of_objects_is_not_checked_for_size():
    numpy, buffer = pytest.importorskip("numpy"), io.BytesIO()
    numpy.save(buffer, numpy.array([None] * 1000))
    assert notes("a.npy", buffer.getvalue()) == []


@pytest.mark.parametrize(
    "header", [b"{'descr': '<f4'}", b"print(1)", b"[" * 5000, b"{'descr': '<f4', 'shape': (-1,)}"], ids=range(4)
)
def test_a_senseless_npy_header_is_damage(header):
    assert damage("a.npy", npy_file(header)) == ["malformed"]


@pytest.mark.parametrize("arrays", [0, 2])
@pytest.mark.parametrize("writer", ["savez", "savez_compressed"])
def test_a_real_npz_file_passes_whole_and_fails_when_cut(writer, arrays):
    numpy, buffer = pytest.importorskip("numpy"), io.BytesIO()
    getattr(numpy, writer)(buffer, *[numpy.arange(50)] * arrays)
    assert_whole_passes_and_cuts_fail("a.npz", buffer.getvalue())


@pytest.mark.parametrize("user_block", [0, 512, 8192])
@pytest.mark.parametrize("version", ["earliest", "latest"])
def test_a_real_hdf5_file_passes_whole_and_fails_when_cut(tmp_path, version, user_block):
    path = tmp_path / "a.h5"
    with pytest.importorskip("h5py").File(path, "w", libver=version, userblock_size=user_block) as file:
        file["values"] = list(range(500))
    data = path.read_bytes()
    assert_whole_passes_and_cuts_fail("a.h5", data)
    assert look("a.h5", data[:-1]).problems[0].expected_size == len(data)
    assert notes("a.h5", data + b"more") == []


def test_flax_holds_one_value_but_other_msgpack_may_be_a_stream():
    data = SOUND["flax_model.msgpack"]
    assert damage("flax_model.msgpack", data + data) == ["surplus"]
    assert notes("rows.msgpack", data + data) == ["surplus"]
    assert damage("flax_model.msgpack", data[:8] + bytes(100)) == ["zeroed"]

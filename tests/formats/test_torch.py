import io
import pickle
import pickletools
import struct
import zipfile
from collections import OrderedDict
from decimal import Decimal

import pytest

from fetchsafe.formats import pickles
from fetchsafe.formats.reading import Cursor, FileBytes, Stop
from tests.formats.specimens import (
    SOUND,
    damage,
    filler,
    look,
    notes,
    storage_pickle,
    torch_legacy_file,
    torch_records,
    zip_file,
)

NAME = "pytorch_model.bin"


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


def saved(torch, value, **options):
    buffer = io.BytesIO()
    torch.save(value, buffer, **options)
    return buffer.getvalue()


def checkpoint(torch):
    base = torch.ones(40)
    dtypes = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float64 complex64 complex128 uint16 float8_e4m3fn"
    return {
        **{name: torch.ones(3).to(getattr(torch, name)) for name in dtypes.split()},
        "views": [base, base[5:7], torch.ones(1).expand(100), torch.empty(0)],
        "layer": torch.nn.Linear(2, 2).state_dict(),
        "extras": {"step": 2**70, "rate": 0.1, "tags": {"a"}, "note": "x" * 1000, "raw": b"\0\n"},
    }


def records_of(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def walk(data):
    cursor = Cursor(FileBytes("", lambda offset, length: data[offset : offset + length], len(data)), "the pickle")
    return pickles.walk(cursor), cursor.position


@pytest.mark.parametrize("protocol", [1, 2, 4, 5])
@pytest.mark.parametrize("as_zip", [True, False])
def test_real_checkpoints_pass_whole_and_fail_when_cut(torch, protocol, as_zip):
    data = saved(torch, checkpoint(torch), pickle_protocol=protocol, _use_new_zipfile_serialization=as_zip)
    found = look(NAME, data, deep=True)
    assert (found.format, found.problems) == ("torch-zip" if as_zip else "torch-legacy", [])
    for size in (*range(40, len(data), 211), len(data) - 1):
        assert damage(NAME, data[:size]) == ["truncated"], size


@pytest.mark.parametrize("protocol", [2, 4])
def test_each_storage_of_a_real_checkpoint_is_required_at_its_size(torch, protocol):
    records = records_of(saved(torch, checkpoint(torch), pickle_protocol=protocol))
    storages = [name for name in records if name.startswith("archive/data/")]
    assert len(storages) > 15
    for name in storages:
        for altered in ({**records, name: records[name] + b"x"}, {k: v for k, v in records.items() if k != name}):
            (problem,) = look(NAME, zip_file(altered)).problems
            assert problem.kind == "malformed"
            assert name in problem.detail


@pytest.mark.filterwarnings("ignore")
def test_real_torchscript_and_whole_pickled_modules_are_sound(torch):
    scale, buffer = torch.ones(2), io.BytesIO()
    torch.jit.save(torch.jit.trace(lambda x: x * scale, torch.ones(2)), buffer)
    assert notes("traced.pt", buffer.getvalue(), deep=True) == []
    records = records_of(buffer.getvalue())
    del records["archive/constants/0"]
    assert damage("traced.pt", zip_file(records)) == ["malformed"]
    assert notes(NAME, saved(torch, torch.nn.Linear(2, 2), _use_new_zipfile_serialization=False)) == []


def test_a_real_checkpoint_without_crcs_is_a_note(torch):
    torch.serialization.set_crc32_options(False)
    try:
        data = saved(torch, torch.ones(9))
    finally:
        torch.serialization.set_crc32_options(True)
    assert notes(NAME, data, deep=True) == ["oddity"]


def test_the_root_folder_is_known_even_from_a_cut_file():
    data = zip_file(torch_records("step 7"))
    assert look(NAME, data).zip_root == look(NAME, data[:100]).zip_root == look("other.x", data).zip_root == "step 7"


def test_only_a_deep_check_sees_altered_weights():
    data = SOUND[NAME].replace(filler(400), bytes(400))
    assert damage(NAME, data) == []
    (problem,) = look(NAME, data, deep=True).problems
    assert (problem.kind, problem.detail) == ("bad-checksum", "wrong CRC in archive/data/1")


@pytest.mark.parametrize("record", ["version", "data.pkl"])
def test_a_checkpoint_needs_its_version_and_its_pickle(record):
    records = torch_records()
    del records[f"archive/{record}"]
    (problem,) = look(NAME, zip_file(records)).problems
    assert (problem.kind, problem.detail) == ("malformed", f"record archive/{record} is missing")
    assert notes("folder.zip", zip_file(records)) == []


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_pickle_without_its_stop_is_damage(method):
    assert damage(NAME, zip_file(torch_records() | {"archive/data.pkl": storage_pickle([4])[:-1]}, method)) == [
        "malformed"
    ]


def test_bytes_before_a_checkpoint_are_damage_and_after_it_a_note():
    data = SOUND[NAME]
    assert damage(NAME, b"junk" + data) == ["malformed"]
    assert damage(NAME, data[:200] + data) == ["surplus"]
    assert damage(NAME, data[:200].ljust(len(data), b"\0")) == ["zeroed"]
    assert notes(NAME, data + b"junk") == ["surplus"]


def test_an_unknown_storage_class_is_a_note():
    records = torch_records() | {"archive/data.pkl": storage_pickle([1, 1], b"NewStorage")}
    assert notes(NAME, zip_file(records)) == notes(NAME, torch_legacy_file(b"NewStorage")) == ["oddity"]


def test_a_legacy_storages_length_must_agree_with_its_pickle():
    data = torch_legacy_file()
    assert damage(NAME, data.replace(struct.pack("<q", 6), struct.pack("<q", 5))) == ["malformed"]
    assert look(NAME, data[:-5]).problems[0].expected_size == len(data)
    assert notes(NAME, data + b"x") == ["surplus"]


@pytest.mark.parametrize("protocol", range(6))
def test_the_walk_follows_pythons_own_pickles_to_their_end(protocol):
    loop = ([],)
    loop[0].append(loop)
    value = [None, True, -(2**3000), 1.5, "é\n" * 9000, b"b" * 300, bytearray(3), {1}, frozenset([2]), loop]
    value += [OrderedDict(a=(1, 2, 3, 4)), Decimal(1), [str(number) for number in range(1500)], {}]
    data = pickle.dumps(value, protocol)
    assert walk(data + b"after")[1] == len(data)


def test_the_walk_knows_the_argument_of_every_opcode():
    for opcode in pickletools.opcodes:
        if opcode.name != "STOP":
            width = opcode.arg.n if opcode.arg else 0
            # A negative width is pickletools' code for a line, or for a length of 1, 4, 4 or 8 bytes.
            argument = {-1: b"1\n", -2: b"\0", -3: bytes(4), -4: bytes(4), -5: bytes(8)}.get(width) or bytes(width)
            data = (
                b"N(NNN" + opcode.code.encode("latin-1") + argument * (1 + (opcode.name in ("GLOBAL", "INST"))) + b"."
            )
            assert walk(data)[1] == len(data), opcode.name


def test_an_endless_pickle_is_a_note(monkeypatch):
    monkeypatch.setattr(pickles, "MAX_OPCODES", 10)
    with pytest.raises(Stop) as caught:
        walk(b"N" * 11)
    assert (caught.value.problem.kind, caught.value.problem.damage) == ("too-large", False)

import json
import math
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fetchsafe.formats import safetensors as checker
from tests.formats.specimens import damage, filler, framed, look, notes, safetensors_file

NAME = "model.safetensors"
BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6, "BOOL": 8, "U8": 8, "I8": 8, "F8_E5M2": 8, "F8_E4M3": 8, "F8_E8M0": 8}
BITS |= {"F8_E4M3FNUZ": 8, "F8_E5M2FNUZ": 8, "I16": 16, "U16": 16, "F16": 16, "BF16": 16, "I32": 32, "U32": 32}
BITS |= {"F32": 32, "I64": 64, "U64": 64, "F64": 64, "C64": 64}
ENTRY = b'"dtype":"U8","shape":[1],"data_offsets":[0,1]'


def assert_agrees_with_the_library(data):
    library = pytest.importorskip("safetensors")
    found = look(NAME, data)
    try:
        names = {name for name, _ in library.deserialize(data)}
    except library.SafetensorError as error:
        # The one intended difference: a dtype that the library does not know may be a newer one.
        if not any("unknown dtype" in problem.detail for problem in found.problems):
            assert damage(NAME, data), error
    else:
        assert damage(NAME, data) == []
        assert found.tensors == names


@st.composite
def layouts(draw):
    names = draw(st.lists(st.text(max_size=4), max_size=4, unique=True))
    header, position = {}, 0
    for name in names:
        dtype, shape = draw(st.sampled_from(sorted(BITS))), draw(st.lists(st.integers(0, 4), max_size=3))
        end = position + math.prod(shape) * BITS[dtype] // 8
        header[name], position = {"dtype": dtype, "shape": shape, "data_offsets": [position, end]}, end
    if draw(st.booleans()):
        header["__metadata__"] = draw(st.none() | st.dictionaries(st.text(max_size=3), st.text(max_size=3), max_size=2))
    return dict(draw(st.permutations(list(header.items())))), filler(position)


values = st.recursive(
    st.sampled_from([None, True, -1, 0, 1, 2, 8, 1.0, 2**63, 2**64 - 1, 2**64, math.nan, "", "F32", "\ud800"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["U8", "dtype"]), inner, max_size=2),
    max_leaves=3,
)


@given(layouts(), st.text(" \n\t", max_size=3), st.text(" \n\0", max_size=3), st.booleans())
def test_generated_files_are_judged_as_the_library_does(layout, before, after, escaped):
    header, data = layout
    assert_agrees_with_the_library(framed((before + json.dumps(header, ensure_ascii=escaped) + after).encode(), data))


@settings(max_examples=250)
@given(layouts(), st.sampled_from(["dtype", "shape", "data_offsets", "extra", None]), values, st.integers(0, 9))
def test_altered_fields_are_judged_as_the_library_does(layout, key, value, choice):
    header, data = layout
    name = [*header, "__metadata__"][choice % (len(header) + 1)]
    header[name] = {**(header.get(name) or {}), key: value} if key else value
    assert_agrees_with_the_library(framed(header, data))


@settings(max_examples=400)
@given(
    st.integers(0, 330),
    st.integers(0, 2),
    st.binary(max_size=2) | st.text('0129-.e,"[]{} ', max_size=2).map(str.encode),
)
def test_altered_bytes_are_judged_as_the_library_does(offset, removed, inserted):
    data = safetensors_file()
    assert_agrees_with_the_library(data[:offset] + inserted + data[offset + removed :])
    assert_agrees_with_the_library(data[:offset] + inserted + data[offset + len(inserted) :])


@pytest.mark.parametrize(
    "header",
    [
        b'{"a":["U8",[1],[0,1]]}',
        b'{"a":{"dtype":{"U8":null},"shape":[1],"data_offsets":[0,1]}}',
        b'{"a":{"dtype":{"U8":{}},"shape":[1],"data_offsets":[0,1]}}',
        b'{"a":{"dtype":"U8","shape":[1],"data_offsets":[-0,1]}}',
        b'{"a":{"dtype":"U8",%s}}' % ENTRY,
        b'{"a":{"x":1,"x":2,%s}}' % ENTRY,
        b'{"a":{"x":1e999,%s}}' % ENTRY,
        b'{"a":{"x":%s,%s}}' % (b"9" * 5000, ENTRY),
        *(b'{"a":{"x":%s%s,%s}}' % (b"[" * depth, b"]" * depth, ENTRY) for depth in (125, 126, 5000)),
        b'{"a":{%s},"a":{%s}}' % (ENTRY, ENTRY),
        b'{"a":1,"a":{%s}}' % ENTRY,
        b'{"a":{%s},"b":{%s}}' % (ENTRY, ENTRY),
        b'{"__metadata__":{},"__metadata__":{},"a":{%s}}' % ENTRY,
        b'{"a":{%s},"b":{"dtype":"U8","shape":[9223372036854775808,4,0],"data_offsets":[1,1]}}' % ENTRY,
        b'{"a":{%s},"b":{"dtype":"U8","shape":[0,9223372036854775808,4],"data_offsets":[1,1]}}' % ENTRY,
        b'\xef\xbb\xbf{"a":{%s}}' % ENTRY,
        b'{"\\ud83d\\ude00":{%s}}' % ENTRY,
    ],
    ids=range(19),
)
def test_corners_of_the_header_are_judged_as_the_library_does(header):
    assert_agrees_with_the_library(framed(header, b"x"))


def test_a_cut_and_a_surplus_are_told_apart():
    data = safetensors_file()
    (short,) = look(NAME, data[:-30]).problems
    (long,) = look(NAME, data + b"more").problems
    assert (short.kind, short.detail) == ("truncated", f"{len(data) - 30} of {len(data)} B, cuts 2 tensors")
    assert (long.kind, long.damage) == ("surplus", True)
    assert short.expected_size == long.expected_size == len(data)


def test_a_newer_dtype_is_a_note_and_a_cut_still_shows():
    data = framed({"a": {"dtype": "F3_NEW", "shape": [7], "data_offsets": [0, 5]}}, filler(5))
    assert notes(NAME, data) == ["oddity"]
    assert [problem.kind for problem in look(NAME, data[:-1]).problems] == ["truncated", "oddity"]


@pytest.mark.parametrize("start", [b"<", b"{", b"\x80", b"\x78\x9c", b"\x1f\x8b\x08"])
@pytest.mark.parametrize("name", [NAME, "model.bin"])
def test_a_length_that_spells_another_format_is_healthy(name, start):
    found = look(name, framed((b'{"a":{%s}}' % ENTRY).ljust(int.from_bytes(start, "little")), b"x"))
    assert (found.format, found.problems) == ("safetensors", [])


def test_a_hole_in_the_header_is_located():
    data = safetensors_file()
    (problem,) = look(NAME, data[:50] + bytes(40) + data[90:]).problems
    assert (problem.kind, problem.offset) == ("zeroed", 50)


def test_a_header_past_our_limit_is_a_note_and_past_the_librarys_is_damage(monkeypatch):
    assert damage(NAME, struct.pack("<Q", checker.MAX_HEADER + 1) + b"{}") == ["malformed"]
    monkeypatch.setattr(checker, "MAX_LOADED_BYTES", 100)
    assert notes(NAME, safetensors_file()) == ["too-large"]


def test_a_name_from_the_file_is_shown_short_and_harmless():
    (problem,) = look(NAME, framed({"\x1b[2J" + "n" * 5000: {}})).problems
    assert len(problem.detail) < 120
    assert problem.detail.isprintable()

"""Checks a safetensors file by its library's rules: a length, a JSON header, and tensors that cover the rest."""

import json
import math
import re
from typing import Any, NamedTuple, NoReturn

from fetchsafe.core.units import counted, human_size
from fetchsafe.formats.base import Inspection, Layout
from fetchsafe.formats.json_file import MAX_LOADED_BYTES, is_loadable
from fetchsafe.formats.reading import (
    FileBytes,
    Stop,
    first_of,
    malformed,
    oddity,
    short_of,
    shown,
    surplus,
    too_large,
    zeroed,
)

MAX_HEADER = 100_000_000
MAX_DEPTH = 127

_U64 = 1 << 64
_METADATA = "__metadata__"
_FIELDS = ("dtype", "shape", "data_offsets")
_BITS = {
    dtype: bits
    for bits, dtypes in {
        4: "F4",
        6: "F6_E2M3 F6_E3M2",
        8: "BOOL U8 I8 F8_E5M2 F8_E4M3 F8_E8M0 F8_E4M3FNUZ F8_E5M2FNUZ",
        16: "I16 U16 F16 BF16",
        32: "I32 U32 F32",
        64: "I64 U64 F64 C64",
    }.items()
    for dtype in dtypes.split()
}

# JSON objects are read as tuples of pairs, so that repeated keys can be seen.
_Pairs = tuple[tuple[str, Any], ...]


class _SafetensorsTensor(NamedTuple):
    """One tensor's entry in the header."""

    begin: int
    end: int
    name: str
    dtype: str
    shape: list[int]


def check(file: FileBytes, found: Inspection) -> None:
    length = int.from_bytes(file.exactly(0, 8, "the header"), "little")
    tensors = _tensors(_parse_header(_read_header(file, length)), found)
    end = 8 + length + _data_length(tensors)
    found.tensors = frozenset(tensor.name for tensor in tensors)
    found.edges = (8 + length, *(8 + length + tensor.end for tensor in tensors))
    if unknown := sorted({tensor.dtype for tensor in tensors} - _BITS.keys()):
        found.problems.append(oddity(f"unknown dtype {first_of(unknown)}, whose sizes are not checked"))
    if file.size < end:
        held = file.size - 8 - length
        lost = sum(tensor.end > max(held, tensor.begin) for tensor in tensors)
        raise Stop(short_of(file.size, end, f"cuts {counted(lost, 'tensor')}"))
    if file.size > end:
        raise Stop(surplus(file.size, end, damage=True))


def layout(file: FileBytes) -> Layout:
    """Where the header ends and each tensor lies. Raises Stop if the header is unreadable."""
    start = 8 + int.from_bytes(file.exactly(0, 8, "the header"), "little")
    header = _parse_header(_read_header(file, start - 8))
    entries = (_tensor(name, entry) for name, entry in header if name != _METADATA)
    return Layout(start, {(t.name, t.dtype, tuple(t.shape)): (start + t.begin, start + t.end) for t in entries})


def _read_header(file: FileBytes, length: int) -> bytes:
    if length == 0:
        raise Stop(zeroed("the header", 0))
    if length > MAX_HEADER:
        if file.head[8:10] == b'{"' and 8 + length <= file.size:
            raise Stop(malformed(f"a header of {human_size(length)}, over the {human_size(MAX_HEADER)} allowed", 0))
        raise Stop(malformed("no safetensors header", 0))
    if length > MAX_LOADED_BYTES and 8 + length <= file.size:
        opens = file.head[8:].lstrip().startswith(b"{")
        raise Stop(too_large(f"a header of {human_size(length)}") if opens else malformed("no safetensors header", 0))
    text = file.exactly(8, length, "the header")
    if (hole := text.find(0)) >= 0:
        if length - hole < 8 and not text[hole:].strip(b"\0"):
            raise Stop(malformed("the header is padded with NULs, not spaces", 8 + hole))
        raise Stop(zeroed(f"the header at offset {8 + hole:,}", 8 + hole))
    return text


def _parse_header(text: bytes) -> _Pairs:
    if not is_loadable(text):
        raise Stop(too_large("a header with too many entries"))
    try:
        header = _DECODER.decode(text.decode())
        if re.search(rb"\\u[dD][89a-fA-F]", text):
            json.dumps(header, ensure_ascii=False).encode()  # refuses half a surrogate pair
    except UnicodeError:
        raise Stop(malformed("invalid UTF-8 in the header")) from None
    except (ValueError, RecursionError):
        raise Stop(malformed("invalid JSON in the header")) from None
    if not isinstance(header, tuple):
        raise Stop(malformed("the header is not a JSON object"))
    return header


def _integer(text: str) -> int | float:
    """The safetensors library reads `-0`, and whatever outgrows 64 bits, as a float."""
    return int(text) if len(text) <= 20 and text[0] != "-" else _finite(text)


def _finite(text: str) -> float:
    number = float(text)
    if not math.isfinite(number):
        raise ValueError(text)
    return number


_DECODER = json.JSONDecoder(object_pairs_hook=tuple, parse_int=_integer, parse_float=_finite, parse_constant=_finite)


def _tensors(header: _Pairs, found: Inspection) -> list[_SafetensorsTensor]:
    metadata = [value for name, value in header if name == _METADATA]
    if len(metadata) > 1 or not all(map(_is_metadata, metadata)):
        raise Stop(malformed(f"{_METADATA} is not one map of strings"))
    tensors = {name: _tensor(name, entry) for name, entry in header if name != _METADATA}
    if repeats := len(header) - len(metadata) - len(tensors):
        found.problems.append(oddity(f"{counted(repeats, 'tensor name')} repeated; the last entry wins"))
    return sorted(tensors.values())


def _is_metadata(value: object) -> bool:
    return value is None or (isinstance(value, tuple) and all(isinstance(text, str) for _, text in value))


def _tensor(name: str, entry: object) -> _SafetensorsTensor:
    # The library's deserialiser also takes the fields as a list, and a dtype as {"F32": null}.
    if isinstance(entry, list) and len(entry) == len(_FIELDS):
        entry = tuple(zip(_FIELDS, entry, strict=True))
    if not isinstance(entry, tuple):
        _refuse(name, "is not described by an object")
    fields = dict(entry)
    if len(entry) > len(_FIELDS):
        if sum(key in _FIELDS for key, _ in entry) > len(_FIELDS):
            _refuse(name, "has a field twice")
        if 1 + _depth(entry) > MAX_DEPTH:
            _refuse(name, "has a field that is nested too deeply")
    dtype, shape, offsets = fields.get("dtype"), fields.get("shape"), fields.get("data_offsets")
    if isinstance(dtype, tuple) and len(dtype) == 1 and dtype[0][1] is None:
        dtype = dtype[0][0]
    if not isinstance(dtype, str):
        _refuse(name, "has no dtype")
    if not isinstance(shape, list) or not _are_sizes(shape):
        _refuse(name, "has no valid shape")
    if not isinstance(offsets, list) or len(offsets) != 2 or not _are_sizes(offsets) or offsets[0] > offsets[1]:
        _refuse(name, "has no valid offsets")
    return _SafetensorsTensor(offsets[0], offsets[1], name, dtype, shape)


def _are_sizes(values: list[object]) -> bool:
    return all(type(value) is int and value < _U64 for value in values)


def _depth(entry: _Pairs) -> int:
    depth = 0
    level: list[Any] = [entry]
    while level:
        depth += 1
        children = (child[1] if isinstance(parent, tuple) else child for parent in level for child in parent)
        level = [child for child in children if isinstance(child, (tuple, list))]
    return depth


def _data_length(tensors: list[_SafetensorsTensor]) -> int:
    """The length of all tensors. Raises Stop if they overlap, leave a gap, or do not fit their shapes."""
    position = 0
    for begin, end, name, dtype, shape in tensors:
        if begin != position:
            _refuse(name, "overlaps the one before" if begin < position else "follows a gap")
        position = end
        if dtype not in _BITS:
            continue
        bits = 1
        for factor in (*shape, _BITS[dtype]):
            bits *= factor
            if bits >= _U64:
                _refuse(name, "has a shape that overflows")
        if bits != 8 * (end - begin):
            _refuse(name, f"has {counted(end - begin, 'byte')}, which does not fit its shape and dtype")
    return position


def _refuse(name: str, reason: str) -> NoReturn:
    raise Stop(malformed(f"tensor {shown(name)} {reason}"))

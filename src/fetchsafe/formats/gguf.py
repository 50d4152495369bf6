"""Checks a GGUF file: typed keys, a table of tensors, and aligned data."""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from struct import Struct
from typing import NamedTuple

from fetchsafe.core.units import GIB, KIB, MIB, counted, human_size
from fetchsafe.formats.base import Inspection, Layout, Split
from fetchsafe.formats.reading import (
    Cursor,
    FileBytes,
    Stop,
    cut,
    malformed,
    oddity,
    short_of,
    shown,
    surplus,
    too_large,
    zeroed,
)

MAX_HEADER = 256 * MIB
MAX_ENTRIES = 250_000
MAX_NAME = 64 * KIB
MAX_NAMES_TOTAL = 32 * MIB
MAX_DEPTH = 16
MAX_RANK = 16

_LATEST_VERSION = 3
_DEFAULT_ALIGNMENT = 32
# llama.cpp refuses a longer string or array, so a greater length is corruption and not a cut.
_PLAUSIBLE_LENGTH = GIB
_STRING, _ARRAY = 8, 9
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_WANTED_KEYS = (b"general.alignment", b"split.no", b"split.count", b"split.tensors.count")
_SOURCE_KEYS = (
    b"general.repo_url",
    b"general.url",
    b"general.source.huggingface.repository",
    b"general.source.repo_url",
    b"general.source.url",
)
_ARCHITECTURE_KEY = b"general.architecture"
_LONGEST_TEXT = KIB
_BYTES_BY_BLOCK_LENGTH = {
    1: {0: 4, 1: 2, 24: 1, 25: 2, 26: 4, 27: 8, 28: 8, 30: 2, 43: 1},
    32: {2: 18, 3: 20, 6: 22, 7: 24, 8: 34, 9: 36, 20: 18, 39: 17},
    64: {40: 36, 42: 18},
    128: {41: 18},
    256: {10: 84, 11: 110, 12: 144, 13: 176, 14: 210, 15: 292, 16: 66, 17: 74, 18: 98, 19: 50}
    | {21: 110, 22: 82, 23: 136, 29: 56, 34: 54, 35: 66},
}
_BLOCKS = {type_: (length, size) for length, sizes in _BYTES_BY_BLOCK_LENGTH.items() for type_, size in sizes.items()}
# Writers disagree about type 9, and forks reuse the ids from 36 up.
_DISPUTED_TYPES = frozenset(type_ for type_ in _BLOCKS if type_ == 9 or type_ >= 36)
_MXFP4 = 39


class _GgufTensor(NamedTuple):
    """One row of the tensor table."""

    offset: int
    length: int | None
    type: int
    name: str
    shape: tuple[int, ...]


def _up_to_the_limit(count: int) -> Iterator[int]:
    """Count up to `count`, and raise Stop at the limit. A corrupt count shows as damage long before that."""
    yield from range(min(count, MAX_ENTRIES))
    if count > MAX_ENTRIES:
        raise Stop(too_large(f"a header of {count:,} entries"))


class _Header:
    """Reads the header in the byte order and the integer widths of its version."""

    def __init__(self, file: FileBytes, order: str, version: int, notes: dict[str, str]) -> None:
        self.cursor = Cursor(file, "the header", position=8)
        self.notes = notes
        self.scalars = {type_: Struct(order + code) for type_, code in _SCALARS.items()}
        self.u32, self.u64 = self.scalars[4], self.scalars[10]
        self.length_layout = self.u32 if version == 1 else self.u64
        self.name_bytes = 0
        self.texts: dict[bytes, str] = {}

    def number(self, layout: Struct) -> int:
        value: int = self.cursor.unpack(layout)[0]
        return value

    def length(self) -> int:
        offset = self.cursor.position
        length = self.number(self.length_layout)
        if length > _PLAUSIBLE_LENGTH:
            raise Stop(malformed(f"an impossible length in the header at offset {offset:,}", offset))
        if offset > MAX_HEADER:
            raise Stop(too_large(f"a header of over {human_size(MAX_HEADER)}"))
        return length

    def name(self) -> bytes:
        offset = self.cursor.position
        length = self.length()
        if length > MAX_NAME:
            raise Stop(malformed(f"an impossible name in the header at offset {offset:,}", offset))
        self.name_bytes += length
        if self.name_bytes > MAX_NAMES_TOTAL:
            raise Stop(too_large(f"over {human_size(MAX_NAMES_TOTAL)} of names"))
        return self.cursor.take(length)

    def keys(self, count: int) -> dict[bytes, int]:
        """The integer values of the keys that bear on the layout."""
        wanted, seen = {}, set()
        for _ in _up_to_the_limit(count):
            offset = self.cursor.position
            key, type_ = self.name(), self.number(self.u32)
            if not key and not type_:
                raise Stop(zeroed(f"the header at offset {offset:,}", offset))
            if key in seen:
                self.notes.setdefault("key", f"key {shown(key)} is repeated")
            seen.add(key)
            if key in _WANTED_KEYS and _SCALARS.get(type_, "?") not in "fd?":
                wanted[key] = self.number(self.scalars[type_])
            elif (key in _SOURCE_KEYS or key == _ARCHITECTURE_KEY) and type_ == _STRING:
                length = self.length()
                self.texts[key] = self.cursor.take(min(length, _LONGEST_TEXT)).decode("utf-8", "replace")
                self.cursor.skip(max(length - _LONGEST_TEXT, 0))
            else:
                self.skip_values(type_, 1, depth=0)
        return wanted

    def skip_values(self, type_: int, count: int, depth: int) -> None:
        if type_ in self.scalars:
            self.cursor.skip(count * self.scalars[type_].size)
        elif type_ == _STRING:
            self.skip_strings(count)
        elif type_ == _ARRAY:
            if depth > MAX_DEPTH:
                raise Stop(too_large(f"arrays nested over {MAX_DEPTH} deep"))
            if depth:
                self.notes.setdefault("nesting", "nested arrays, which llama.cpp refuses")
            for _ in range(count):
                self.skip_values(self.number(self.u32), self.length(), depth + 1)
        else:
            raise Stop(malformed(f"unknown value type {type_} in the header", self.cursor.position))

    def skip_strings(self, count: int) -> None:
        """Skip `count` strings. A vocabulary has up to a million, so those in the buffer are skipped in place."""
        cursor, width, unpack_from = self.cursor, self.length_layout.size, self.length_layout.unpack_from
        while count:
            cursor.skip(self.length())
            count -= 1
            buffer, start = cursor.window(width)
            index, last = start, len(buffer) - width
            while count and index <= last:
                following = index + width + unpack_from(buffer, index)[0]
                if following > last:
                    break
                index = following
                count -= 1
            cursor.skip(index - start)

    def tensor(self) -> _GgufTensor:
        raw_name = self.name()
        name = raw_name.decode(errors="surrogateescape")
        rank = self.number(self.u32)
        if rank > MAX_RANK:
            raise Stop(malformed(f"tensor {shown(name)} has {rank:,} dimensions"))
        shape = [self.number(self.length_layout) for _ in range(rank)]
        type_, offset = self.number(self.u32), self.number(self.u64)
        if not name and not (rank or type_ or offset):
            raise Stop(zeroed("the table of tensors"))
        elements = math.prod(shape)
        if elements >= 1 << 63:
            raise Stop(malformed(f"tensor {shown(name)} has a shape that overflows"))
        if rank > 4:
            self.notes.setdefault("rank", "tensors of over 4 dimensions, which llama.cpp refuses")
        if len(raw_name) >= 64:
            self.notes.setdefault("name", "tensor names of 64 bytes or more, which llama.cpp refuses")
        if type_ not in _BLOCKS:
            return _GgufTensor(offset, None, type_, name, tuple(shape))
        block_length, block_size = _BLOCKS[type_]
        if (shape[0] if shape else 1) % block_length:
            self.notes.setdefault("rows", "rows that are not whole blocks, which llama.cpp refuses")
        blocks, rest = divmod(elements, block_length)
        return _GgufTensor(offset, None if rest else blocks * block_size, type_, name, tuple(shape))


def check(file: FileBytes, found: Inspection) -> None:
    notes: dict[str, str] = {}
    try:
        _check(file, found, notes)
    finally:
        found.problems += map(oddity, notes.values())


def _check(file: FileBytes, found: Inspection, notes: dict[str, str]) -> None:
    header = _open(file, notes)
    tensor_count, key_count = header.length(), header.length()
    if not tensor_count and not key_count and file.size > 4 * KIB:
        raise Stop(zeroed("the header", 8))
    keys = header.keys(key_count)
    found.sources = tuple(header.texts[key] for key in _SOURCE_KEYS if key in header.texts)
    found.architecture = header.texts.get(_ARCHITECTURE_KEY)
    tensors = [header.tensor() for _ in _up_to_the_limit(tensor_count)]
    names = frozenset(tensor.name for tensor in tensors)
    if len(names) < len(tensors):
        raise Stop(malformed(f"{counted(len(tensors) - len(names), 'tensor name')} repeated"))
    found.tensors = names
    # Merging leaves the split keys behind, with a count of zero.
    if keys.get(b"split.count", 0) > 1 and b"split.no" in keys:
        found.split = Split(keys[b"split.no"], keys[b"split.count"], len(tensors), keys.get(b"split.tensors.count"))
    alignment = keys.get(b"general.alignment", _DEFAULT_ALIGNMENT)
    if alignment <= 0:
        raise Stop(malformed(f"an alignment of {alignment}"))
    if alignment & (alignment - 1):
        notes["alignment"] = f"an alignment of {alignment}, which llama.cpp refuses"
    tensors.sort(key=lambda tensor: (tensor.offset, tensor.length != 0))
    tensors = _without_doubtful_lengths(tensors, alignment, notes)
    _check_spacing(tensors, alignment, notes)
    start = _aligned(header.cursor.position, alignment)
    found.edges = (start, *(start + tensor.offset + (tensor.length or 0) for tensor in tensors))
    _check_extent(file.size, start, tensors, alignment)


def layout(file: FileBytes) -> Layout:
    """Where the header ends and each tensor lies. Raises Stop. A tensor reaches to the next, whatever its type."""
    header = _open(file, {})
    tensor_count, key_count = header.length(), header.length()
    alignment = header.keys(key_count).get(b"general.alignment", _DEFAULT_ALIGNMENT)
    tensors = sorted((header.tensor() for _ in _up_to_the_limit(tensor_count)), key=lambda tensor: tensor.offset)
    start = _aligned(header.cursor.position, max(alignment, 1))
    spans = pairwise([*(start + tensor.offset for tensor in tensors), file.size])
    keys = ((tensor.name, tensor.type, tensor.shape) for tensor in tensors)
    return Layout(header.cursor.position, dict(zip(keys, spans, strict=True)))


def _open(file: FileBytes, notes: dict[str, str]) -> _Header:
    """Read the magic and the version, and return a reader for the rest of the header."""
    if not b"GGUF".startswith(file.head[:4]):
        raise Stop(malformed("no GGUF header", 0))
    field = file.exactly(4, 4, "the header")
    big_endian = field[:2] == b"\0\0"
    version = int.from_bytes(field, "big" if big_endian else "little")
    if not 0 < version < 256:
        raise Stop(file.unreadable(4, "the GGUF version"))
    if version > _LATEST_VERSION:
        raise Stop(oddity(f"GGUF version {version}, whose layout is not known"))
    if version == 1:
        notes["version"] = "GGUF version 1, which llama.cpp no longer reads"
    if big_endian:
        notes["order"] = "big-endian GGUF"
    return _Header(file, ">" if big_endian else "<", version, notes)


def _aligned(offset: int, alignment: int) -> int:
    return offset + -offset % alignment


def _without_doubtful_lengths(tensors: list[_GgufTensor], alignment: int, notes: dict[str, str]) -> list[_GgufTensor]:
    """The tensors, without the lengths of each disputed type whose block size the file's offsets do not confirm."""
    evidence: dict[int, set[bool]] = defaultdict(set)
    for tensor, following in pairwise(tensors):
        if tensor.type in _DISPUTED_TYPES and tensor.length:
            evidence[tensor.type].add(_aligned(tensor.offset + tensor.length, alignment) == following.offset)
    # MXFP4 is common, so its block size is assumed unless the offsets contradict it.
    evidence[_MXFP4].add(True)
    doubtful = {type_ for type_ in _DISPUTED_TYPES if evidence[type_] != {True}}
    tensors = [tensor._replace(length=None) if tensor.type in doubtful else tensor for tensor in tensors]
    if unsized := next((tensor for tensor in tensors if tensor.length is None), None):
        notes["type"] = f"tensors of type {unsized.type}, whose sizes are not checked"
    return tensors


def _check_spacing(tensors: list[_GgufTensor], alignment: int, notes: dict[str, str]) -> None:
    end, exact = 0, True
    for tensor in tensors:
        if tensor.offset < end and tensor.length != 0:
            raise Stop(malformed(f"tensor {shown(tensor.name)} overlaps the one before"))
        if exact and tensor.offset != _aligned(end, alignment):
            notes["gaps"] = "tensors that are not evenly packed, which llama.cpp refuses"
        end, exact = max(end, tensor.offset + (tensor.length or 0)), tensor.length is not None


def _check_extent(size: int, data_start: int, tensors: list[_GgufTensor], alignment: int) -> None:
    """Raise Stop if the file ends before its last tensor does, or goes on after it."""
    # A tensor of unknown length has at least its first byte.
    ends = [tensor.offset + (1 if tensor.length is None else tensor.length) for tensor in tensors if tensor.length != 0]
    whole = data_start + _aligned(max(ends, default=0), alignment)
    exact = not tensors or tensors[-1].length is not None
    if lost := sum(data_start + end > size for end in ends):
        loss = f"cuts {counted(lost, 'tensor')}"
        raise Stop(short_of(size, whole, loss) if exact else cut(size, loss))
    if exact and size > whole:
        raise Stop(surplus(size, whole, damage=False))

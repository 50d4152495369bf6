"""Reads aria2's control files, which say what part of an unfinished download is on disk."""

import re
from collections.abc import Iterator
from struct import Struct

from fetchsafe.core.ranges import RangeSet, Span
from fetchsafe.core.units import KIB
from fetchsafe.formats.reading import Cursor, FileBytes, Stop

_CHUNK = 16 * KIB
# Version 0 is in the writer's byte order. Read in the wrong one, its lengths do not agree and it is refused.
_BYTE_ORDERS = {b"\0\0": "<", b"\0\1": ">"}


def held_ranges(control: bytes) -> tuple[int, RangeSet] | None:
    """The download's total length and the bytes that it holds, or None if the control file is unreadable."""
    order = _BYTE_ORDERS.get(control[:2])
    if order is None:
        return None
    file = FileBytes("", lambda offset, length: control[offset : offset + length], len(control))
    try:
        return _read(Cursor(file, "the control file", position=2), order)
    except (Stop, ValueError):
        return None


def _read(cursor: Cursor, order: str) -> tuple[int, RangeSet]:
    word, pair = Struct(order + "I"), Struct(order + "II")

    def runs(start: int, length: int, unit: int) -> Iterator[Span]:
        return _runs(cursor.take(cursor.unpack(word)[0]), start, length, unit)

    _flags, hash_length = cursor.unpack(pair)
    cursor.skip(hash_length)
    piece_length, total, _uploaded = cursor.unpack(Struct(order + "IQQ"))
    if piece_length == 0:
        raise ValueError("pieces of no length")
    spans = list(runs(0, total, piece_length))
    for _ in range(cursor.unpack(word)[0]):
        index, length = cursor.unpack(pair)
        if length > piece_length or index * piece_length + length > total:
            raise ValueError("a piece outside the file")
        spans += runs(index * piece_length, length, _CHUNK)
    return total, RangeSet(sorted(spans))


def _runs(bitfield: bytes, start: int, length: int, unit: int) -> Iterator[Span]:
    """The spans that a bitfield marks as held. Each bit stands for `unit` bytes, counted from `start`."""
    count = -(-length // unit)
    if len(bitfield) != -(-count // 8):
        raise ValueError("a bitfield of the wrong length")
    bits = f"{int.from_bytes(bitfield, 'big'):0{8 * len(bitfield)}b}"[:count]
    for run in re.finditer("1+", bits):
        yield start + run.start() * unit, start + min(run.end() * unit, length)

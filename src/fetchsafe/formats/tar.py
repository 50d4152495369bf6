"""Checks a tar archive: 512-byte headers with checksums, each followed by its member."""

import re

from fetchsafe.core.units import MIB, human_size
from fetchsafe.formats.base import Inspection
from fetchsafe.formats.reading import FileBytes, Stop, all_zero, cut, oddity, shown, too_large

MAX_MEMBERS = 1_000_000
MAX_EXTENDED_HEADER = 1 * MIB

_BLOCK = 512
# Archives are padded to a whole record, which can be this long.
_MAX_PADDING = 1 * MIB
_TYPES_WITHOUT_DATA = b"123456"
_PAX, _GNU_SPARSE = b"xS"
_PREAMBLES = b"xgLK"


def has_valid_checksum(header: bytes) -> bool:
    stored = _number(header[148:156])
    unsigned = sum(header) - sum(header[148:156]) + 8 * ord(" ")
    # Some old writers summed signed bytes.
    return stored == unsigned or stored == unsigned - 256 * sum(byte >= 0x80 for byte in header)


def check(file: FileBytes, found: Inspection) -> None:
    position, pax_length, announced = 0, None, False
    for _ in range(MAX_MEMBERS):
        if position == file.size and not announced:
            raise Stop(oddity("no closing blocks, so perhaps cut between two members"))
        header = file.read(position, _BLOCK)
        if all_zero(header) and not announced:
            if file.size - position > _MAX_PADDING:
                raise Stop(oddity(f"{human_size(file.size - position)} after the archive's end, perhaps a hole"))
            return
        if len(header) < _BLOCK:
            raise Stop(cut(file.size, "inside a member's header"))
        type_, length = header[156], _number(header[124:136])
        if length is None or not has_valid_checksum(header):
            raise Stop(file.unreadable(position, "a member's header"))
        position += _BLOCK
        announced = type_ in _PREAMBLES and type_ != ord("g")
        if type_ == _PAX:
            size_record = re.search(
                rb"(?m)^\d+ size=(\d{1,20})$", file.read(position, min(length, MAX_EXTENDED_HEADER))
            )
            pax_length = int(size_record[1]) if size_record else None
        elif type_ not in _PREAMBLES:
            length, pax_length = length if pax_length is None else pax_length, None
        if type_ == _GNU_SPARSE and header[482]:
            position = _after_sparse_map(file, position)
        if type_ not in _TYPES_WITHOUT_DATA:
            position += length + -length % _BLOCK
        if position > file.size:
            name = header[:100].partition(b"\0")[0]
            raise Stop(cut(file.size, f"inside {shown(name)}"))
    raise Stop(too_large(f"over {MAX_MEMBERS:,} members"))


def _after_sparse_map(file: FileBytes, position: int) -> int:
    while file.exactly(position, _BLOCK, "a member's header")[504]:
        position += _BLOCK
    return position + _BLOCK


def _number(field: bytes) -> int | None:
    if field.startswith(b"\x80"):
        return int.from_bytes(field[1:], "big")
    digits = field.partition(b"\0")[0].strip()
    return None if digits.strip(b"01234567") else int(digits or b"0", 8)

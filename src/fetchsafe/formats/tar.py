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
# The types of the headers that only describe what follows them: pax, global pax, long name and long link.
_PREAMBLES = b"xgLK"


def has_valid_checksum(header: bytes) -> bool:
    stored = _number(header[148:156])
    unsigned = sum(header) - sum(header[148:156]) + 8 * ord(" ")
    # Some old writers summed signed bytes.
    return stored == unsigned or stored == unsigned - 256 * sum(byte >= 0x80 for byte in header)


def check(file: FileBytes, found: Inspection) -> None:
    position, pax_length, must_follow = 0, None, False
    for _ in range(MAX_MEMBERS):
        header = file.read(position, _BLOCK)
        if not must_follow and _is_end(file, position, header):
            return
        length = _stated_length(file, position, header)
        type_ = header[156]
        position += _BLOCK
        must_follow = type_ in _PREAMBLES and type_ != ord("g")
        if type_ == _PAX:
            pax_length = _pax_length(file.read(position, min(length, MAX_EXTENDED_HEADER)))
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


def _is_end(file: FileBytes, position: int, header: bytes) -> bool:
    """Whether the archive's closing blocks start at `position`. Raises Stop with a note if its end is doubtful."""
    if position == file.size:
        raise Stop(oddity("no closing blocks, so perhaps cut between two members"))
    if not all_zero(header):
        return False
    if file.size - position > _MAX_PADDING:
        raise Stop(oddity(f"{human_size(file.size - position)} after the archive's end, perhaps a hole"))
    return True


def _stated_length(file: FileBytes, position: int, header: bytes) -> int:
    """The length of the member that `header` describes. Raises Stop if the header is cut or corrupt."""
    if len(header) < _BLOCK:
        raise Stop(cut(file.size, "inside a member's header"))
    length = _number(header[124:136])
    if length is None or not has_valid_checksum(header):
        raise Stop(file.unreadable(position, "a member's header"))
    return length


def _pax_length(records: bytes) -> int | None:
    """The length that a pax header gives the next member, in place of the one in that member's own header."""
    size_record = re.search(rb"(?m)^\d+ size=(\d{1,20})$", records)
    return int(size_record[1]) if size_record else None


def _after_sparse_map(file: FileBytes, position: int) -> int:
    while file.exactly(position, _BLOCK, "a member's header")[504]:
        position += _BLOCK
    return position + _BLOCK


def _number(field: bytes) -> int | None:
    if field.startswith(b"\x80"):
        return int.from_bytes(field[1:], "big")
    digits = field.partition(b"\0")[0].strip()
    return None if digits.strip(b"01234567") else int(digits or b"0", 8)

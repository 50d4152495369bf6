"""Reads and checks a zip's directory, each entry's local header and, on request, its CRC."""

import zlib
from collections.abc import Iterator
from struct import Struct
from typing import NamedTuple

from fetchsafe.core.units import MIB, human_size
from fetchsafe.formats.base import Inspection, Problem
from fetchsafe.formats.reading import (
    CHUNK_SIZE,
    Cursor,
    FileBytes,
    Stop,
    first_of,
    malformed,
    oddity,
    shown,
    surplus,
    too_large,
)

MAX_ENTRIES = 250_000
MAX_DIRECTORY = 32 * MIB
LOCAL_MAGIC, END_MAGIC = b"PK\3\4", b"PK\5\6"
STORED, DEFLATED = 0, 8

_CENTRAL_MAGIC, _END64_MAGIC, _LOCATOR_MAGIC = b"PK\1\2", b"PK\6\6", b"PK\6\7"
_LOCAL = Struct("<4s22xHH")
_CENTRAL = Struct("<4s4xHH4xIIIHHH8xI")
_END = Struct("<4sH4xHIIH")
_END64 = Struct("<4s12xI12xQQQ")
_LOCATOR = Struct("<4s4xQ4x")
_EXTRA = Struct("<HH")
_MAX_COMMENT = 0xFFFF
_SEE_ZIP64 = 0xFFFFFFFF
_ENCRYPTED = 1


class ZipMember(NamedTuple):
    """One member of a zip."""

    name: str
    start: int
    """Where the stored bytes start."""
    stored_size: int
    size: int
    crc: int
    method: int
    encrypted: bool

    @property
    def is_readable(self) -> bool:
        return self.method in (STORED, DEFLATED) and not self.encrypted


class Directory(NamedTuple):
    """Where a zip's directory lies, and how many entries it declares."""

    start: int
    length: int
    entries: int
    shift: int
    """How many bytes precede the archive, and so must be added to each offset that it records."""
    archive_end: int


def ends_like_a_zip(file: FileBytes) -> bool:
    """Whether an end record closes the file exactly, as four bytes met by chance would not."""
    position = _end_record(file)
    if position is None:
        return False
    comment = int.from_bytes(file.read(position + _END.size - 2, 2), "little")
    return position + _END.size + comment == file.size


def start_of_last_archive(file: FileBytes) -> int | None:
    """Where the zip that closes the file starts, or None if none closes it."""
    return _directory(file).shift if ends_like_a_zip(file) else None


def first_name(head: bytes) -> str:
    """The first entry's name, which a cut archive still has."""
    if len(head) < _LOCAL.size or not head.startswith(LOCAL_MAGIC):
        return ""
    return head[_LOCAL.size : _LOCAL.size + _LOCAL.unpack_from(head)[1]].decode(errors="replace")


def read_entries(file: FileBytes, found: Inspection) -> list[ZipMember]:
    """Read the directory, and check each entry against its local header. Raises Stop."""
    directory = _directory(file)
    if directory.shift:
        # A self-extracting archive starts with a program. A zip there means that a download was appended to a partial.
        damage = file.head.startswith(LOCAL_MAGIC)
        found.problems.append(Problem("surplus", f"{human_size(directory.shift)} before the archive", damage, offset=0))
    if directory.archive_end < file.size:
        found.problems.append(surplus(file.size, directory.archive_end, damage=False))
    if directory.entries > MAX_ENTRIES or directory.length > MAX_DIRECTORY:
        raise Stop(too_large(f"a zip directory of {directory.entries:,} entries in {human_size(directory.length)}"))
    end = directory.start + directory.length
    cursor = Cursor(file, "the zip directory", directory.start, end)
    entries = []
    # Writers without zip64 let the count wrap, so the directory's length says when to stop.
    while cursor.position < end:
        entries.append(_entry(file, cursor, directory))
    if (len(entries) - directory.entries) % 0x10000 and directory.entries != 0xFFFF:
        raise Stop(malformed(f"the zip directory has {len(entries):,} entries, not {directory.entries:,}"))
    # This also keeps the work of reading every entry linear in the file's size.
    if sum(entry.stored_size for entry in entries) > directory.start:
        raise Stop(malformed("zip entries overlap"))
    return entries


def _end_record(file: FileBytes) -> int | None:
    # Most archives have no comment, and need only the short read.
    for reach in (_END.size, _END.size + _MAX_COMMENT):
        start = max(0, file.size - reach)
        tail = file.read(start, reach)
        index = tail.rfind(END_MAGIC, 0, max(0, len(tail) - _END.size + len(END_MAGIC)))
        if index >= 0:
            return start + index
    return None


def _directory(file: FileBytes) -> Directory:
    position = _end_record(file)
    if position is None:
        raise Stop(file.without_ending("the zip directory"))
    _, disk, entries, length, offset, comment = _END.unpack(file.exactly(position, _END.size, "the zip directory"))
    archive_end = position + _END.size + comment
    locator = file.read(position - _LOCATOR.size, _LOCATOR.size)
    if len(locator) == _LOCATOR.size and locator.startswith(_LOCATOR_MAGIC):
        for candidate in (position - _LOCATOR.size - _END64.size, _LOCATOR.unpack(locator)[1]):
            record = file.read(candidate, _END64.size)
            if len(record) == _END64.size and record.startswith(_END64_MAGIC):
                _, disk, entries, length, offset = _END64.unpack(record)
                position = candidate
                break
        else:
            raise Stop(malformed("the zip64 end record is missing"))
    shift = position - length - offset
    if disk and not file.head.startswith(LOCAL_MAGIC):
        raise Stop(oddity("the last part of a split zip, which is not checked"))
    if shift < 0:
        raise Stop(malformed(f"{human_size(-shift)} missing before the zip directory"))
    if archive_end > file.size:
        raise Stop(file.without_ending("the zip comment"))
    return Directory(offset + shift, length, entries, shift, archive_end)


def _entry(file: FileBytes, cursor: Cursor, directory: Directory) -> ZipMember:
    position = cursor.position
    magic, flags, method, crc, stored_size, size, name_length, extra, comment, offset = cursor.unpack(_CENTRAL)
    if magic != _CENTRAL_MAGIC:
        raise Stop(file.unreadable(position, "the zip directory"))
    name = cursor.take(name_length).decode(errors="replace")
    size, stored_size, offset = _widened([size, stored_size, offset], cursor.take(extra))
    cursor.skip(comment)
    offset += directory.shift
    local = file.read(offset, _LOCAL.size)
    if len(local) < _LOCAL.size:
        raise Stop(malformed(f"{shown(name)} lies outside the file"))
    magic, local_name_length, local_extra = _LOCAL.unpack(local)
    if magic != LOCAL_MAGIC:
        raise Stop(file.unreadable(offset, f"the header of {shown(name)}"))
    entry = ZipMember(
        name, offset + _LOCAL.size + local_name_length + local_extra, stored_size, size, crc, method, flags & _ENCRYPTED
    )
    if entry.start + stored_size > directory.start:
        raise Stop(malformed(f"{shown(name)} runs into the zip directory", offset))
    if method == STORED and not entry.encrypted and size != stored_size:
        raise Stop(malformed(f"{shown(name)} has two different sizes", position))
    return entry


def _widened(values: list[int], extra: bytes) -> list[int]:
    """`values`, with each that outgrew 32 bits taken from the zip64 extra field."""
    position = 0
    while _SEE_ZIP64 in values and position + _EXTRA.size <= len(extra):
        tag, length = _EXTRA.unpack_from(extra, position)
        position += _EXTRA.size
        if tag == 1:
            field = extra[position : position + length]
            wide = (int.from_bytes(field[at : at + 8], "little") for at in range(0, len(field) - 7, 8))
            return [next(wide, value) if value == _SEE_ZIP64 else value for value in values]
        position += length
    return values


def contents(file: FileBytes, entry: ZipMember) -> Iterator[bytes]:
    """The decompressed bytes of a readable entry, in bounded pieces."""
    chunks = file.chunks(entry.start, entry.start + entry.stored_size)
    if entry.method == STORED or not entry.stored_size:
        yield from chunks
        return
    inflater, total = zlib.decompressobj(-zlib.MAX_WBITS), 0
    try:
        for chunk in chunks:
            while not inflater.eof and total <= entry.size and (piece := inflater.decompress(chunk, CHUNK_SIZE)):
                total += len(piece)
                chunk = inflater.unconsumed_tail
                yield piece
    except zlib.error:
        total = -1
    if total != entry.size:
        raise Stop(malformed(f"{shown(entry.name)} does not decompress", entry.start))


def check_crcs(file: FileBytes, entries: list[ZipMember], found: Inspection) -> None:
    wrong: list[ZipMember] = []
    unchecked: list[str] = []
    for entry in entries:
        # torch.save can be told to write no CRCs, and then writes zeros.
        if not entry.is_readable or (entry.crc == 0 and entry.size):
            unchecked.append(entry.name)
            continue
        crc = 0
        for piece in contents(file, entry):
            crc = zlib.crc32(piece, crc)
        if crc != entry.crc:
            wrong.append(entry)
    if wrong:
        names = first_of([entry.name for entry in wrong])
        found.problems.append(Problem("bad-checksum", f"wrong CRC in {names}", offset=wrong[0].start))
    if unchecked:
        found.problems.append(oddity(f"no CRC that can be checked for {first_of(unchecked)}"))

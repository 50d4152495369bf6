"""Checks the tables that Apache Arrow writes: IPC files and Parquet, which end in a footer, and IPC streams."""

from fetchsafe.formats.base import Inspection
from fetchsafe.formats.reading import FileBytes, Stop, cut, footer_start, malformed, surplus, too_large

MAX_MESSAGES = 1_000_000
MAGIC = b"ARROW1"
CONTINUATION = b"\xff\xff\xff\xff"

_HEADER_TYPE, _BODY_LENGTH = 1, 3
_SCHEMA = 1

PARQUET, ENCRYPTED_PARQUET = b"PAR1", b"PARE"


def check_file(file: FileBytes, found: Inspection) -> None:
    start = footer_start(file, MAGIC, header_length=8)
    if file.read(start, 4) == bytes(4):
        raise Stop(file.unreadable(start, "the footer"))


def opens_with_schema(file: FileBytes) -> bool:
    start = 8 if file.head.startswith(CONTINUATION) else 4
    length = int.from_bytes(file.head[start - 4 : start], "little")
    try:
        return _message(file, start, length) == (_SCHEMA, 0)
    except Stop:
        return False


def check_stream(file: FileBytes, found: Inspection) -> None:
    # Streams from before Arrow 0.15 have no continuation marker.
    marker = CONTINUATION if CONTINUATION.startswith(file.head[:4]) else b""
    position = 0
    for _ in range(MAX_MESSAGES):
        if position == file.size:
            return  # the end marker is optional
        prefix = file.exactly(position, len(marker) + 4, "a message")
        if not prefix.startswith(marker):
            raise Stop(file.unreadable(position, "a message"))
        position += len(prefix)
        length = int.from_bytes(prefix[-4:], "little")
        if length == 0:
            if position < file.size:
                found.problems.append(surplus(file.size, position, damage=False))
            return
        if position + length <= file.size:
            position += _message(file, position, length)[1]
        position += length
        if position > file.size:
            raise Stop(cut(file.size, "inside a message"))
    raise Stop(too_large(f"over {MAX_MESSAGES:,} messages"))


def _message(file: FileBytes, start: int, length: int) -> tuple[int, int]:
    """The type and the body's length, from a message's FlatBuffers table."""
    opening = file.read(start, min(length, 256))

    def number(offset: int, width: int, signed: bool = False) -> int:
        if not 0 <= offset <= length - width:
            raise Stop(file.unreadable(start, "a message"))
        held = offset + width <= len(opening)
        data = opening[offset : offset + width] if held else file.read(start + offset, width)
        return int.from_bytes(data, "little", signed=signed)

    table = number(0, 4)
    vtable = table - number(table, 4, signed=True)

    def field(index: int, width: int) -> int:
        slot = 4 + 2 * index
        offset = number(vtable + slot, 2) if slot < number(vtable, 2) else 0
        return number(table + offset, width) if offset else 0

    if not (header_type := field(_HEADER_TYPE, 1)):
        raise Stop(file.unreadable(start, "a message"))
    return header_type, field(_BODY_LENGTH, 8)


def check_parquet(file: FileBytes, found: Inspection) -> None:
    magic = ENCRYPTED_PARQUET if file.head.startswith(ENCRYPTED_PARQUET) else PARQUET
    if not magic.startswith(file.head[:4]):
        raise Stop(malformed("no Parquet header", 0))
    start = footer_start(file, magic, header_length=len(magic))
    # In Thrift a zero closes a structure, so a footer that starts with one lacks its required fields.
    if file.read(start, 1) == b"\0":
        raise Stop(file.unreadable(start, "the footer"))

"""Checks that a Parquet file has the same magic at both ends, and a footer that fits."""

from fetchsafe.formats.base import Inspection
from fetchsafe.formats.reading import FileBytes, Stop, footer_start, malformed

PLAIN, ENCRYPTED = b"PAR1", b"PARE"


def check(file: FileBytes, found: Inspection) -> None:
    magic = ENCRYPTED if file.head.startswith(ENCRYPTED) else PLAIN
    if not magic.startswith(file.head[:4]):
        raise Stop(malformed("no Parquet header", 0))
    start = footer_start(file, magic, header_length=len(magic))
    # In Thrift a zero closes a structure, so a footer that starts with one lacks its required fields.
    if file.read(start, 1) == b"\0":
        raise Stop(file.unreadable(start, "the footer"))

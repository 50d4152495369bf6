"""Parquet: the same magic at both ends, with the footer's length before the last."""

from fetchsafe.formats.base import Inspection
from fetchsafe.formats.footer import footer_start
from fetchsafe.formats.problems import Stop, malformed
from fetchsafe.formats.reading import Subject

PLAIN, ENCRYPTED = b"PAR1", b"PARE"


def check(subject: Subject, found: Inspection) -> None:
    magic = ENCRYPTED if subject.head.startswith(ENCRYPTED) else PLAIN
    if not magic.startswith(subject.head[:4]):
        raise Stop(malformed("no Parquet header", 0))
    start = footer_start(subject, magic, header_length=len(magic))
    # In Thrift a zero closes a structure, and a footer has fields that it must hold.
    if subject.read(start, 1) == b"\0":
        raise Stop(subject.unreadable(start, "the footer"))

"""Checks a gzip file. That takes reading all of it, so only a deep check does."""

import zlib

from fetchsafe.formats.base import Inspection, Problem
from fetchsafe.formats.reading import CHUNK_SIZE, HEAD_SIZE, Cursor, FileBytes, Stop, cut, malformed, surplus

MAGIC = b"\x1f\x8b\x08"


def check(file: FileBytes, found: Inspection) -> None:
    if not file.deep:
        found.format = None
        return
    cursor = Cursor(file, "the compressed data")
    while cursor.position < file.size:
        buffer, index = cursor.window(len(MAGIC))
        if not MAGIC.startswith(buffer[index : index + len(MAGIC)]):
            raise Stop(surplus(file.size, cursor.position, damage=False))
        _member(cursor)


def _member(cursor: Cursor) -> None:
    inflater = zlib.decompressobj(16 + zlib.MAX_WBITS)
    while not inflater.eof:
        buffer, index = cursor.window(1)
        # zlib copies the input that it leaves over, so a run of tiny members is fed in small steps.
        data = buffer[index : index + 4 * HEAD_SIZE]
        try:
            output = inflater.decompress(data, CHUNK_SIZE)
        except zlib.error as error:
            if "incorrect" in str(error):
                raise Stop(Problem("bad-checksum", "the contents do not match their CRC")) from None
            raise Stop(malformed(f"the compressed data is unreadable after offset {cursor.position:,}")) from None
        if not data and not output and not inflater.eof:
            raise Stop(cut(cursor.end, "inside the compressed data"))
        cursor.skip(len(data) - len(inflater.unused_data if inflater.eof else inflater.unconsumed_tail))

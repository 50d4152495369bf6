"""Checks a SentencePiece model: protobuf pieces, then the settings."""

from fetchsafe.core.units import MIB, human_size
from fetchsafe.formats.base import Inspection
from fetchsafe.formats.protobuf import Walker
from fetchsafe.formats.reading import Cursor, FileBytes, Stop, oddity, too_large

MAX_SIZE = 64 * MIB

_PIECE_TAG = 0x0A
_SETTINGS = (2, 3)


def check(file: FileBytes, found: Inspection) -> None:
    if file.size > MAX_SIZE:
        raise Stop(too_large(f"a tokenizer of over {human_size(MAX_SIZE)}"))
    walker = Walker(file, "a tokenizer")
    _skip_short_pieces(walker.cursor)
    if not sum(number in _SETTINGS for number, _, _ in walker.fields()):
        found.problems.append(oddity("pieces without the settings that follow them, so perhaps cut"))


def _skip_short_pieces(cursor: Cursor) -> None:
    """Skip the pieces whose length fits one byte. They are nearly all of the file, and `Walker` is slower."""
    while True:
        buffer, start = cursor.window(256)
        index, last = start, len(buffer) - 130
        while index < last and buffer[index] == _PIECE_TAG and (length := buffer[index + 1]) < 0x80:
            index += 2 + length
        if index == start:
            return
        cursor.skip(index - start)

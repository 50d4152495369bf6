"""Walks protobuf messages, seeking over their payloads."""

from collections.abc import Iterator

from fetchsafe.core.units import human_size
from fetchsafe.formats.reading import Cursor, FileBytes, Stop, cut, too_large

MAX_FIELDS = 10_000_000
VARINT, DELIMITED = 0, 2

_FIXED_WIDTHS = {1: 8, 5: 4}
_MAX_TAG = 1 << 32


class Walker:
    """Reads the fields of nested messages, up to a limit on their number."""

    def __init__(self, file: FileBytes, part: str) -> None:
        self.file = file
        self.cursor = Cursor(file, part)
        self._fields_left = MAX_FIELDS

    def fields(self, end: int | None = None) -> Iterator[tuple[int, int, int]]:
        """(number, wire type, value) for the message that ends at `end`, or for the whole file.

        A delimited field's value is where it ends, and the cursor stands at its start.
        """
        cursor, outermost = self.cursor, end is None
        end = self.file.size if end is None else end
        while (start := cursor.position) < end:
            self.spend()
            tag = self.varint()
            wire = tag & 7
            if not 8 <= tag < _MAX_TAG or (wire not in (VARINT, DELIMITED) and wire not in _FIXED_WIDTHS):
                raise Stop(self.file.unreadable(start, "a field"))
            value = _FIXED_WIDTHS.get(wire) or self.varint()
            following = cursor.position + (value if wire != VARINT else 0)
            if following > end:
                if outermost:
                    raise Stop(cut(end, f"inside {cursor.part} of at least {human_size(following)}"))
                raise Stop(self.file.unreadable(start, "a field"))
            yield tag >> 3, wire, value if wire == VARINT else following
            if cursor.position > following:
                raise Stop(self.file.unreadable(start, "a field"))
            cursor.position = following

    def spend(self) -> None:
        """Count one field against the limit."""
        self._fields_left -= 1
        if self._fields_left < 0:
            raise Stop(too_large(f"over {MAX_FIELDS:,} fields"))

    def varint(self) -> int:
        byte = self.cursor.byte()
        value, shift = byte & 0x7F, 7
        while byte & 0x80:
            if shift > 63:
                raise Stop(self.file.unreadable(self.cursor.position - 10, "a number"))
            byte = self.cursor.byte()
            value |= (byte & 0x7F) << shift
            shift += 7
        return value

"""Checks the formats that are protobuf messages, ONNX and SentencePiece, by seeking over their payloads."""

from collections.abc import Iterator

from fetchsafe.core.units import KIB, MIB, human_size
from fetchsafe.formats.base import Inspection
from fetchsafe.formats.reading import Cursor, FileBytes, Stop, cut, malformed, oddity, too_large

MAX_FIELDS = 10_000_000
VARINT, DELIMITED = 0, 2

_FIXED_WIDTHS = {1: 8, 5: 4}
_MAX_TAG = 1 << 32

MAX_DEPTH = 100
MAX_EXTERNAL_FILES = 100_000
MAX_LOCATION = 1 * KIB

_IR_VERSION, _GRAPH, _OPSET = 1, 7, 8
_DIMS, _DATA_TYPE, _EXTERNAL_DATA, _DATA_LOCATION = 1, 2, 13, 14
# For each message, the fields that can lead to a tensor.
_CHILDREN = {
    "model": {_GRAPH: "graph", 20: "training", 25: "function"},
    "training": {1: "graph", 2: "graph"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
}
_WIDTHS = {1: 4, 2: 1, 3: 1, 4: 2, 5: 2, 6: 4, 7: 8, 9: 1, 10: 2, 11: 8, 12: 4, 13: 8, 14: 8, 15: 16, 16: 2}
_OVERFLOW = 1 << 64

MAX_SENTENCEPIECE_SIZE = 64 * MIB

_PIECE_TAG = 0x0A
_SETTINGS = (2, 3)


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


def check_onnx(file: FileBytes, found: Inspection) -> None:
    walker = Walker(file, "a model")
    external: dict[str, int] = {}
    ir_version, seen = None, set()
    for number, wire, value in walker.fields():
        if (number, wire) == (_IR_VERSION, VARINT):
            ir_version = value
        elif wire == DELIMITED and number in (_GRAPH, _OPSET):
            seen.add(number)
        if wire == DELIMITED and number in _CHILDREN["model"]:
            _descend(walker, _CHILDREN["model"][number], value, external, depth=1)
    if ir_version is None:
        raise Stop(malformed("no ONNX model: it has no IR version"))
    # A cut between two fields leaves valid protobuf.
    if _GRAPH not in seen:
        raise Stop(cut(file.size, "before the graph"))
    if ir_version >= 3 and _OPSET not in seen:
        raise Stop(cut(file.size, "before the operator sets"))
    found.external_data = external


def _descend(walker: Walker, message: str, end: int, external: dict[str, int], depth: int) -> None:
    """Walk a message of the type `message`, and note in `external` each file that its tensors point into."""
    if depth > MAX_DEPTH:
        raise Stop(too_large(f"messages nested over {MAX_DEPTH} deep"))
    if message == "tensor":
        _tensor(walker, end, external)
        return
    children = _CHILDREN[message]
    for number, wire, value in walker.fields(end):
        if wire == DELIMITED and number in children:
            _descend(walker, children[number], value, external, depth + 1)


def _tensor(walker: Walker, end: int, external: dict[str, int]) -> None:
    elements, width, is_external = 1, 0, False
    entries: dict[str, str] = {}
    for number, wire, value in walker.fields(end):
        if (number, wire) == (_DIMS, VARINT):
            elements = min(elements * value, _OVERFLOW)
        elif (number, wire) == (_DIMS, DELIMITED):
            while walker.cursor.position < value:
                walker.spend()
                elements = min(elements * walker.varint(), _OVERFLOW)
        elif (number, wire) == (_DATA_TYPE, VARINT):
            width = _WIDTHS.get(value, 0)
        elif (number, wire) == (_DATA_LOCATION, VARINT):
            is_external = value == 1
        elif (number, wire) == (_EXTERNAL_DATA, DELIMITED):
            key, text = _entry(walker, value)
            if key in ("location", "offset", "length"):
                entries[key] = text
    if is_external:
        _note_external(entries, elements * width, external)


def _note_external(entries: dict[str, str], size_by_shape: int, external: dict[str, int]) -> None:
    """Raise the size that the tensor's external file must reach. `entries` are its location, offset and length."""
    if not (location := entries.get("location")):
        raise Stop(malformed("an external tensor without a location"))
    reach = _number(entries.get("offset")) + (_number(entries.get("length")) or size_by_shape)
    external[location] = max(external.get(location, 0), reach)
    if len(external) > MAX_EXTERNAL_FILES:
        raise Stop(too_large(f"over {MAX_EXTERNAL_FILES:,} external files"))


def _entry(walker: Walker, end: int) -> tuple[str, str]:
    texts = {}
    for number, wire, value in walker.fields(end):
        if wire == DELIMITED and number in (1, 2):
            length = min(value - walker.cursor.position, MAX_LOCATION)
            texts[number] = walker.cursor.take(length).decode(errors="replace")
    return texts.get(1, ""), texts.get(2, "")


def _number(text: str | None) -> int:
    if text and not (text.isascii() and text.isdigit() and len(text) <= 20):
        raise Stop(malformed("an external tensor whose offset or length is no number"))
    return int(text or 0)


def check_sentencepiece(file: FileBytes, found: Inspection) -> None:
    if file.size > MAX_SENTENCEPIECE_SIZE:
        raise Stop(too_large(f"a tokenizer of over {human_size(MAX_SENTENCEPIECE_SIZE)}"))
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

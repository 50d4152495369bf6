"""Checks an ONNX model, a protobuf message whose tensors may lie in other files."""

from fetchsafe.core.units import KIB
from fetchsafe.formats.base import Inspection
from fetchsafe.formats.protobuf import DELIMITED, VARINT, Walker
from fetchsafe.formats.reading import FileBytes, Stop, cut, malformed, too_large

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


def check(file: FileBytes, found: Inspection) -> None:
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

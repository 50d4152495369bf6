"""Checks a NumPy .npy file: a header that is a Python literal, then the array."""

import json
import re

from fetchsafe.core.units import MIB, human_size
from fetchsafe.formats.base import Inspection
from fetchsafe.formats.reading import FileBytes, Stop, oddity, short_of, surplus, too_large

MAX_HEADER = 1 * MIB
MAX_DEPTH = 32
MAGIC = b"\x93NUMPY"

_OVERFLOW = 1 << 64
_TOKEN = r"""(?s)u?'[^'\\]*(?:\\.[^'\\]*)*'?|u?"[^"\\]*(?:\\.[^"\\]*)*"?|,\s*(?=[)\]}])|[()]|True|False|(?<=\d)L"""
_AS_JSON = {"(": "[", ")": "]", "True": "true", "False": "false"}


def check(file: FileBytes, found: Inspection) -> None:
    version = file.exactly(len(MAGIC), 2, "the header")[0]
    if version > 3:
        raise Stop(oddity(f"npy version {version}, whose layout is not known"))
    start = 10 if version == 1 else 12
    length = int.from_bytes(file.exactly(8, start - 8, "the header"), "little")
    if MAX_HEADER < length <= file.size - start:
        raise Stop(too_large(f"a header of {human_size(length)}"))
    text = file.exactly(start, length, "the header").decode("latin-1")
    try:
        # Read as JSON: ast.literal_eval takes 500 MB for a header at the limit, and refuses Python 2's `3L`.
        header = json.loads(re.sub(_TOKEN, _json_token, text))
        item_size = _item_size(header["descr"], depth=0)
        elements = _elements(header["shape"])
    except (ValueError, TypeError, LookupError, RecursionError):
        raise Stop(file.unreadable(start, "the header")) from None
    if item_size is None:
        return
    end = start + length + elements * item_size
    if file.size < end:
        raise Stop(short_of(file.size, end))
    if file.size > end:
        found.problems.append(surplus(file.size, end, damage=False))


def _json_token(match: re.Match[str]) -> str:
    token = match[0].removeprefix("u")
    return json.dumps(token[1:-1]) if token[0] in "'\"" else _AS_JSON.get(token, "")


def _elements(shape: object) -> int:
    if not isinstance(shape, list):
        raise TypeError("a shape is a tuple")
    count = 1
    for extent in shape:
        if type(extent) is not int or extent < 0:
            raise ValueError("an extent is a natural number")
        count = min(count * extent, _OVERFLOW)
    return count


def _item_size(descr: object, depth: int) -> int | None:
    """The bytes of one element of a dtype. None for objects, which are pickled, and for unknown types."""
    if isinstance(descr, str):
        match = re.fullmatch(r"[<>|=]?([biufcmMSaUV])([0-9]{1,10})(?:\[\w+\])?", descr)
        return int(match[2]) * (4 if match[1] == "U" else 1) if match else None
    if not isinstance(descr, list):
        raise TypeError("a dtype is a string or a list of fields")
    if depth > MAX_DEPTH:
        raise Stop(too_large(f"fields nested over {MAX_DEPTH} deep"))
    total = 0
    for _name, member, *shape in descr:
        size = _item_size(member, depth + 1)
        if size is None:
            return None
        total += size * (_elements(shape[0]) if shape else 1)
    return min(total, _OVERFLOW)

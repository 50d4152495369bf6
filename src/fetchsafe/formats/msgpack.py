"""Checks MessagePack as Flax writes it: one value that ends with the file."""

from fetchsafe.formats.base import Inspection
from fetchsafe.formats.reading import Cursor, FileBytes, Stop, all_zero, surplus, too_large
from fetchsafe.names.roles import base_name

MAX_VALUES = 2_000_000

_PAYLOADS = {0xC0: 0, 0xC2: 0, 0xC3: 0, 0xCA: 4, 0xCB: 8}
_PAYLOADS |= {0xCC + step: 1 << step % 4 for step in range(8)}  # integers
_PAYLOADS |= {0xD4 + step: 1 + (1 << step) for step in range(5)}  # extensions of fixed length
_PAYLOADS |= {0xA0 + length: length for length in range(32)}  # short strings
# The width of the length, and the bytes between it and the payload.
_PREFIXED = {
    first + step: (1 << step, extra) for first, extra in ((0xC4, 0), (0xC7, 1), (0xD9, 0)) for step in range(3)
}
# The width of the count, and the values for each item.
_CONTAINERS = {0xDC: (2, 1), 0xDD: (4, 1), 0xDE: (2, 2), 0xDF: (4, 2)}


def check(file: FileBytes, found: Inspection) -> None:
    # Unless its name says Flax, a file may be a stream of values, or hold runs of the integer 0.
    is_flax = "flax" in base_name(file.name)
    cursor = Cursor(file, "a value")
    pending = 1
    for _ in range(MAX_VALUES):
        start = cursor.position
        tag = cursor.byte()
        if tag == 0xC1 or (tag == 0 and is_flax and all_zero(file.read(start, 64).ljust(64, b"\1"))):
            raise Stop(file.unreadable(start, "a value"))
        pending += _children(cursor, tag) - 1
        if not pending:
            break
    else:
        raise Stop(too_large(f"over {MAX_VALUES:,} values"))
    if cursor.position < file.size:
        found.problems.append(surplus(file.size, cursor.position, damage=is_flax))


def _children(cursor: Cursor, tag: int) -> int:
    """Steps over one value's own bytes, and returns how many values it contains."""
    if 0x80 <= tag < 0xA0:
        return (tag & 0x0F) * (2 if tag < 0x90 else 1)
    if tag in _CONTAINERS:
        width, values = _CONTAINERS[tag]
        return int.from_bytes(cursor.take(width), "big") * values
    if tag in _PREFIXED:
        width, extra = _PREFIXED[tag]
        cursor.skip(int.from_bytes(cursor.take(width), "big") + extra)
    else:
        cursor.skip(_PAYLOADS.get(tag, 0))
    return 0

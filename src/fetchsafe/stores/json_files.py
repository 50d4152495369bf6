"""Reads a JSON file whole, and refuses one that would not fit in bounded memory once parsed."""

import json
from collections.abc import Callable
from typing import Any

from fetchsafe.core.units import MIB
from fetchsafe.stores import disk

LARGEST_JSON = 256 * MIB
MOST_MEMORY = 1400 * MIB

# About the most that the parser spends on the value, key or container that follows one of these signs.
_BYTES_PER_SIGN = {b"{": 200, b"[": 110, b":": 120, b",": 70}
_BYTES_PER_PAIR = 100
_BELOW_FOUR_BYTE_CHARACTERS = bytes(range(0xF0))


class NotUnicodeError(ValueError):
    """The bytes are in no encoding that JSON allows."""


class TooMuchError(ValueError):
    """Parsing it would take too much memory. It may well be sound."""


def load_json(path: str, limit: int = LARGEST_JSON) -> Any:
    """None if there is no such file. Raises ValueError if it is over a limit or is no JSON object or array."""
    data = disk.read_small(path, limit)
    return None if data is None else parse_json(data)


def parse_json(
    data: bytes, object_pairs_hook: Callable[[list[tuple[str, Any]]], Any] | None = None, most_memory: int | None = None
) -> Any:
    most_memory = most_memory or MOST_MEMORY
    pairs = data.count(b":") * _BYTES_PER_PAIR if object_pairs_hook else 0
    if _memory_to_parse(data) + pairs > most_memory:
        raise TooMuchError(f"it holds too much to read in {most_memory // MIB:,} MiB of memory")
    try:
        document = json.loads(data, object_pairs_hook=object_pairs_hook)
    except UnicodeDecodeError as error:
        raise NotUnicodeError(f"it is not UTF-8 or UTF-16 at byte {error.start:,}") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except MemoryError:  # widening one huge string takes more than the estimate, for a moment
        raise TooMuchError("it does not fit in memory") from None
    if not isinstance(document, dict | list):
        raise ValueError("it is no JSON object or array")
    return document


def _memory_to_parse(data: bytes) -> int:
    """The bytes, their text, the strings in that text, and an object for each sign."""
    # One wide character, spelt out or escaped, makes Python store a whole string at 2 or 4 bytes a character.
    is_widest = 0 in data or bool(data.translate(None, _BELOW_FOUR_BYTE_CHARACTERS))
    text_width = 4 if is_widest else 1 if data.isascii() else 2
    escaped_width = 4 if b"\\ud" in data or b"\\uD" in data else 2 if b"\\u" in data else 1
    objects = sum(data.count(sign) * cost for sign, cost in _BYTES_PER_SIGN.items())
    return len(data) * (1 + text_width + max(text_width, escaped_width)) + objects

"""Reads and writes JSON files in bounded memory.

A small file is parsed whole, and refused if that would take too much. A file list, which is an object whose member
"files" is huge, goes a batch of files at a time. Our records and hf's `trees/` both have that shape. Parsed whole,
half a million files would take a gigabyte.
"""

import errno
import itertools
import json
import re
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TextIO

from fetchsafe.core.model import Entry, PackedEntries
from fetchsafe.core.units import GIB, KIB, MIB
from fetchsafe.runtime.system import memory_allowance
from fetchsafe.stores import disk, gate

LARGEST_JSON = 256 * MIB
MOST_MEMORY = 1400 * MIB

# About the most that the parser spends on the value, key or container that follows one of these signs.
_BYTES_PER_SIGN = {b"{": 200, b"[": 110, b":": 120, b",": 70}
_BYTES_PER_PAIR = 100
_BELOW_FOUR_BYTE_CHARACTERS = bytes(range(0xF0))

LARGEST_FILE_LIST = GIB
_BYTES_PER_ENTRY = 200
_BYTES_PER_SELECTED = 700
"""About what a check spends on a file that was asked for, besides its entry."""
_COPIES_OF_HEAD = 5
_LARGEST_SIZE = 2**63
_WINDOW = 128 * KIB
_BATCH = 1000
_FILES = re.compile(r'"files"\s*:\s*\{')
_SIGN = re.compile(r"[ \t\r\n]*([,:}]?)[ \t\r\n]*")

Members = dict[str, Any]

_in_use: "weakref.WeakValueDictionary[str, PackedEntries]" = weakref.WeakValueDictionary()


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


class TooLargeError(OSError):
    """A file list is past a limit. Like one that cannot be read, it is not corrupt for that, and is never removed."""


class FileListReader:
    """`head` has the members before the files, and once `batches` has ended, `tail` has those after them."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self.tail: Members = {}
        text, found = "", None
        while not found and (more := file.read(max(len(text), _WINDOW))):
            text += more
            found = _FILES.search(text)
            if not found and len(text) * _COPIES_OF_HEAD > _budget():
                raise _over_budget()
        self._text = text[found.end() :] if found else None
        try:
            self.head: Members = parse_json(_encoded(text[: found.end()] + "}}" if found else text), None, _budget())
        except TooMuchError:
            raise _over_budget() from None

    def batches(self) -> Iterator[Members]:
        if (text := self._text) is None:
            raise ValueError("it lists no files")
        decode, at, before = json.JSONDecoder().raw_decode, 0, ""
        batch: Members = {}
        while True:
            if len(text) - at < _WINDOW and (more := self._file.read(2 * _WINDOW)):
                text, at = text[at:] + more, 0
                if batch:
                    yield batch
                    batch = {}
            sign, at = _sign_at(text, at)
            if sign == "}":
                break
            name, at = decode(text, at)
            colon, at = _sign_at(text, at)
            if (sign, colon, type(name)) != (before, ":", str):
                raise ValueError("it is not valid JSON")
            batch[name], at = decode(text, at)
            before = ","
        if batch:
            yield batch
        self.tail = parse_json(_encoded('{"files": {}' + text[at:] + self._file.read(_WINDOW)))
        del self.tail["files"]


def _budget() -> int:
    """The rest is for the interpreter and its threads."""
    return memory_allowance() // 4 * 3


def _over_budget() -> TooLargeError:
    allowance = memory_allowance() // MIB
    return TooLargeError(
        errno.ENOMEM, f"it lists too many files for the {allowance:,} MiB of memory that ulimit allows"
    )


def require_memory_for(selected: int) -> None:
    """Refuses at once a selection whose check would run out of memory minutes later."""
    if selected * (_BYTES_PER_ENTRY + _BYTES_PER_SELECTED) > _budget():
        raise _over_budget()


def _sign_at(text: str, at: int) -> tuple[str, int]:
    found = _SIGN.match(text, at)
    assert found
    return found[1], found.end()


def _encoded(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def open_file_list(path: str) -> TextIO | None:
    """None if there is no such regular file. Raises TooLargeError."""
    if (stat := disk.stat_of(path)) is None:
        return None
    if stat.size > LARGEST_FILE_LIST:
        raise TooLargeError(errno.EFBIG, f"it is larger than {LARGEST_FILE_LIST:,} bytes")
    try:
        with open(path, "rb") as start:
            encoding = json.detect_encoding(start.read(4))
        return open(path, encoding=encoding)
    except FileNotFoundError:
        return None


def packed(commit: str, read: Callable[[], Iterable[Entry]]) -> Mapping[str, Entry]:
    """The entries that `read` gives. A large file list that is in memory already is shared, so nobody may change it."""
    if twin := _in_use.get(commit):
        count = 0
        for count, entry in enumerate(read(), 1):  # noqa: B007
            if not (0 <= entry.size < _LARGEST_SIZE and twin.holds(entry)):
                break
        else:
            if count == len(twin):
                return twin
    entries, spent, budget = PackedEntries(), 0, _budget()
    for entry in read():
        if not 0 <= entry.size < _LARGEST_SIZE:
            raise ValueError(f"its entry {entry.path[:200]!r} is invalid")
        if (spent := spent + sys.getsizeof(entry.path) + _BYTES_PER_ENTRY) > budget:
            raise _over_budget()
        entries[entry.path] = entry
    offer_for_sharing(commit, entries)
    return entries


def offer_for_sharing(commit: str, entries: object) -> None:
    if isinstance(entries, PackedEntries) and len(entries) > _BATCH:
        _in_use[commit] = entries


def in_batches(files: Iterable[tuple[str, Any]]) -> Iterator[Members]:
    files = iter(files)
    while batch := dict(itertools.islice(files, _BATCH)):
        yield batch


def text_of(head: Members, batches: Iterable[Members]) -> Iterator[bytes]:
    """What `json.dumps` gives for `head` with the files as its last member, less the last brace."""
    yield json.dumps(head | {"files": {}})[:-2].encode("ascii")
    for index, batch in enumerate(batches):
        yield (", " * bool(index) + json.dumps(batch)[1:-1]).encode("ascii")
    yield b"}"


def write_file_list(path: str, parts: Iterable[bytes], scratch: str) -> None:
    """Like `gate.write_whole`, durably, for more than is worth holding at once."""
    temporary, offset = disk.temporary_name(scratch), 0
    try:
        with disk.File(temporary, new=True) as file:
            for part in parts:
                file.write_at(offset, part)
                offset += len(part)
            file.sync()
        gate.give_up(path, gate.is_bookkeeping, replacement=temporary)
    except BaseException:
        gate.give_up(temporary, gate.is_bookkeeping)
        raise

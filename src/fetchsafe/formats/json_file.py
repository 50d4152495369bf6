"""Checks JSON files: configs, tokenizers, shard indexes, and those that no loader needs."""

import codecs
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from fetchsafe.core.units import MIB, human_size
from fetchsafe.formats.base import Inspection, Problem
from fetchsafe.formats.reading import FileBytes, Stop, cut, malformed, oddity, too_large, zeroed
from fetchsafe.names.roles import base_name, role_of

MAX_DEPTH = 200
MAX_TOKEN = 16 * MIB
MAX_LOADED_BYTES = 64 * MIB
MAX_LOADED_VALUES = 2_000_000

_NOT_BRACKETS = bytes(byte for byte in range(256) if byte not in b"[]{}")
_CLOSERS = bytes.maketrans(b"[{", b"]}")
_LITERALS = ("true", "false", "null", "NaN", "Infinity", "-Infinity")
_PARTIAL_TOKEN = r"\.|[eE][-+]?|\\?u[0-9a-fA-F]{0,4}(?:\\(?:u[0-9a-fA-F]{0,4})?)?"
# Numbers are not converted: that is quicker, and no length of digits is refused.
_DECODER = json.JSONDecoder(parse_int=len, parse_float=len)
MAX_SIZE = 512 * MIB
MAX_UNNEEDED_SIZE = 8 * MIB
MAX_DIALECT_SIZE = 1 * MIB
_ENCODING_NAMES = {"utf-8-sig": "UTF-8 with a byte-order mark"}
_STRING = rb'("[^"\\]*(?:\\.[^"\\]*)*"?)'
_COMMENT = _STRING + rb"|//[^\n]*|/\*(?s:.*?)(?:\*/|\Z)"
_TRAILING_COMMA = _STRING + rb"|,(?=\s*[\]}])"
_CHECKPOINT_MARKS = (".safetensors.", ".bin.")


def check(file: FileBytes, found: Inspection) -> None:
    """Check a JSON file's syntax. A fault is damage only in a file that a loader needs."""
    needed = role_of(file.name) != "other"
    if not needed and file.size > MAX_UNNEEDED_SIZE:
        # A data set's JSON can run to gigabytes, and a fault in it would only be a note.
        found.format = None
        return
    if file.size > MAX_SIZE:
        raise Stop(too_large(f"JSON of over {human_size(MAX_SIZE)}"))
    if (encoding := json.detect_encoding(file.head)) != "utf-8":
        found.problems.append(oddity(f"{_ENCODING_NAMES.get(encoding, encoding.upper())}, which loaders may refuse"))
    problem = syntax_problem(utf8_chunks(file))
    if problem is None:
        return
    if problem.kind in ("malformed", "surplus") and file.size <= MAX_DIALECT_SIZE:
        problem = _dialect(file) or problem
    found.problems.append(problem if needed else replace(problem, damage=False))


def check_shard_index(file: FileBytes, found: Inspection) -> None:
    """Check a shard index as JSON, and put its `weight_map` in `found`."""
    check(file, found)
    if any(problem.kind != "oddity" for problem in found.problems):
        return
    if file.size > MAX_LOADED_BYTES or not is_loadable(text := b"".join(utf8_chunks(file))):
        raise Stop(too_large("an index with too many entries"))
    try:
        index = json.loads(text, parse_int=len)
    except (ValueError, RecursionError):
        return  # comments or JSON Lines, already noted
    weight_map = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(weight_map, dict):
        if any(mark in base_name(file.name) for mark in _CHECKPOINT_MARKS):
            raise Stop(malformed("a shard index without a weight_map"))
        found.format = "json"
        return
    if not all(isinstance(shard, str) for shard in weight_map.values()):
        raise Stop(oddity("a weight_map whose values are not all file names"))
    # The parser makes a new string for each mention of a shard.
    shards: dict[str, str] = {}
    for tensor, shard in weight_map.items():
        weight_map[tensor] = shards.setdefault(shard, shard)
    found.weight_map = weight_map


def is_loadable(text: bytes) -> bool:
    """Whether the parsed document is sure to fit in bounded memory."""
    if len(text) <= MAX_LOADED_VALUES:
        return True
    return len(text) <= MAX_LOADED_BYTES and sum(map(text.count, (b",", b"[", b"{"))) <= MAX_LOADED_VALUES


def utf8_chunks(file: FileBytes) -> Iterator[bytes]:
    """The file's text as UTF-8 without a byte-order mark. The encoding is detected as `json.loads` does."""
    encoding = json.detect_encoding(file.head)
    chunks = file.chunks(len(codecs.BOM_UTF8) if encoding == "utf-8-sig" else 0, file.size)
    if encoding.startswith("utf-8"):
        yield from chunks
        return
    try:
        yield from (text.encode() for text in codecs.iterdecode(chunks, encoding))
    except UnicodeError:
        raise Stop(malformed(f"invalid {encoding.upper()}")) from None


def _dialect(file: FileBytes) -> Problem | None:
    """A note, if the text is valid as JSON with comments or as JSON Lines, which people write on purpose."""
    try:
        text = b"".join(utf8_chunks(file))
    except Stop:
        return None
    plain = re.sub(_COMMENT, rb"\1", text)
    if plain != text and syntax_problem([re.sub(_TRAILING_COMMA, rb"\1", plain)]) is None:
        return oddity("JSON with comments, which loaders may refuse")
    lines = [line for line in text.splitlines() if line.strip()]
    # Two equal lines are more likely one download appended to another.
    if len(set(lines)) > 1 and not any(syntax_problem([line]) for line in lines):
        return oddity("JSON Lines under a .json name")
    return None


def syntax_problem(chunks: Iterable[bytes]) -> Problem | None:
    """The first fault in UTF-8 JSON as Python reads it, where NaN and Infinity are values.

    To bound memory, the text is split at commas outside strings. Each piece is parsed as a document of its own, with
    the containers that are open at its start reopened in front of it, and those open at its end closed behind it.
    """
    pending, offset, open_before, split_from = b"", 0, b"", 0
    try:
        for chunk in chunks:
            if len(pending) > split_from:
                comma, open_after = _last_comma(pending, open_before)
                if comma > 0:
                    filler = b',"":0' if open_after.endswith(b"{") else b",0"
                    _parse(open_before, pending[:comma], filler + open_after[::-1].translate(_CLOSERS), offset)
                    pending, offset, open_before = pending[comma:], offset + comma, open_after
                elif 0 in pending:
                    _parse(open_before, pending[: pending.index(0) + 1], b"", offset)
                elif len(pending) > MAX_TOKEN:
                    return too_large(f"a JSON value of over {human_size(MAX_TOKEN)}")
                # Waiting for twice as much keeps a long stretch without commas linear.
                split_from = 0 if comma > 0 else min(2 * len(pending), MAX_TOKEN)
            pending += chunk
        _parse(open_before, pending, b"", offset)
    except Stop as stop:
        return stop.problem
    return None


def _last_comma(text: bytes, open_before: bytes) -> tuple[int, bytes]:
    """Where the last comma outside strings is, and the brackets open there."""
    # With escapes blanked out, every other part lies outside strings.
    parts = text.replace(b"\\\\", b"__").replace(b'\\"', b"__").split(b'"')
    end = len(text)
    for index in range(len(parts) - 1, -1, -1):
        start = end - len(parts[index])
        if index % 2 == 0 and (comma := parts[index].rfind(b",")) >= 0:
            outside = b"".join(parts[:index:2]) + parts[index][:comma]
            return start + comma, _still_open(open_before + outside.translate(None, _NOT_BRACKETS))
        end = start - 1
    return -1, open_before


def _still_open(brackets: bytes) -> bytes:
    stack = bytearray()
    for bracket in brackets.replace(b"[]", b"").replace(b"{}", b""):
        if bracket in b"[{":
            stack.append(bracket)
        else:
            del stack[-1:]  # a mismatch is for the parser to report
    if len(stack) > MAX_DEPTH:
        raise _too_deep()
    return bytes(stack)


def _too_deep() -> Stop:
    return Stop(too_large(f"JSON nested over {MAX_DEPTH} deep"))


def _parse(open_before: bytes, piece: bytes, closing: bytes, offset: int) -> None:
    """Parse one piece, which lies at `offset` in the file. Raises Stop."""
    opening = open_before.replace(b"{", b'{"":') + b"0" if open_before else b""
    try:
        _DECODER.decode((opening + piece + closing).decode())
    except RecursionError:
        raise _too_deep() from None
    except UnicodeDecodeError as error:
        if error.reason == "unexpected end of data":
            raise Stop(cut(offset + len(piece), "inside the JSON")) from None
        at = offset + error.start - len(opening)
        raise Stop(malformed(f"invalid UTF-8 at offset {at:,}", at)) from None
    except json.JSONDecodeError as error:
        if not closing and _ran_out(error):
            raise Stop(cut(offset + len(piece), "inside the JSON")) from None
        at = offset + len(error.doc[: error.pos].encode()) - len(opening)
        raise Stop(_rejection(error, at)) from None


def _ran_out(error: json.JSONDecodeError) -> bool:
    """Whether the parser failed only because the text ended."""
    rest = error.doc[error.pos :]
    if error.msg.startswith("Extra data"):
        return False
    return (
        error.msg.startswith("Unterminated string")
        or any(literal.startswith(rest) for literal in _LITERALS)
        or re.fullmatch(_PARTIAL_TOKEN, rest) is not None
    )


def _rejection(error: json.JSONDecodeError, at: int) -> Problem:
    # The parser points at the start of a literal or an escape that a hole interrupts.
    if "\0" in error.doc[error.pos : error.pos + 10]:
        return zeroed(f"the JSON at offset {at:,}", at)
    if error.msg.startswith("Extra data"):
        return Problem("surplus", f"more text after the JSON ends, at offset {at:,}", offset=at)
    return malformed(f"invalid JSON at offset {at:,}", at)

"""Checks JSON files: configs, tokenizers, and those that no loader needs."""

import codecs
import json
import re
from collections.abc import Iterator
from dataclasses import replace

from fetchsafe.core.units import MIB, human_size
from fetchsafe.formats.base import Inspection, Problem
from fetchsafe.formats.json_syntax import syntax_problem
from fetchsafe.formats.problems import Stop, malformed, oddity, too_large
from fetchsafe.formats.reading import FileBytes
from fetchsafe.names.roles import role_of

MAX_SIZE = 512 * MIB
MAX_UNNEEDED_SIZE = 8 * MIB
MAX_DIALECT_SIZE = 1 * MIB

_ENCODING_NAMES = {"utf-8-sig": "UTF-8 with a byte-order mark"}
_STRING = rb'("[^"\\]*(?:\\.[^"\\]*)*"?)'
_COMMENT = _STRING + rb"|//[^\n]*|/\*(?s:.*?)(?:\*/|\Z)"
_TRAILING_COMMA = _STRING + rb"|,(?=\s*[\]}])"


def check(file: FileBytes, found: Inspection) -> None:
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


def utf8_chunks(file: FileBytes) -> Iterator[bytes]:
    """The file as UTF-8 without a mark. It may be too large for `json.loads`, but is decoded by the same rule."""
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
    """A note, if the text is whole in a relative of JSON that people write on purpose."""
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

"""JSON files: configs, tokenizers, and those that no loader needs."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import replace

from fetchsafe.core.units import MIB, human_size
from fetchsafe.formats.base import Inspection, Problem
from fetchsafe.formats.json_syntax import syntax_problem
from fetchsafe.formats.problems import Stop, malformed, oddity, too_large
from fetchsafe.formats.reading import Subject
from fetchsafe.names.roles import role_of

MAX_SIZE = 512 * MIB
MAX_UNNEEDED_SIZE = 8 * MIB
MAX_DIALECT_SIZE = 1 * MIB

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF8, "UTF-8"),
    (codecs.BOM_UTF32_LE, "UTF-32-LE"),
    (codecs.BOM_UTF32_BE, "UTF-32-BE"),
    (codecs.BOM_UTF16_LE, "UTF-16-LE"),
    (codecs.BOM_UTF16_BE, "UTF-16-BE"),
)
_STRING = rb'("[^"\\]*(?:\\.[^"\\]*)*"?)'
_COMMENT = _STRING + rb"|//[^\n]*|/\*(?s:.*?)(?:\*/|\Z)"
_TRAILING_COMMA = _STRING + rb"|,(?=\s*[\]}])"


def check(subject: Subject, found: Inspection) -> None:
    needed = role_of(subject.name) != "other"
    if not needed and subject.size > MAX_UNNEEDED_SIZE:
        # A data set's JSON can run to gigabytes, and a fault in it would only be a note.
        found.format = None
        return
    if subject.size > MAX_SIZE:
        raise Stop(too_large(f"JSON of over {human_size(MAX_SIZE)}"))
    mark, encoding = _encoding(subject.head)
    if mark or encoding != "UTF-8":
        found.problems.append(
            oddity(f"{encoding}{' with a byte-order mark' if mark else ''}, which loaders may refuse")
        )
    problem = syntax_problem(utf8_chunks(subject))
    if problem is None:
        return
    if problem.kind in ("malformed", "surplus") and subject.size <= MAX_DIALECT_SIZE:
        problem = _dialect(subject) or problem
    found.problems.append(problem if needed else replace(problem, damage=False))


def utf8_chunks(subject: Subject) -> Iterator[bytes]:
    mark, encoding = _encoding(subject.head)
    chunks = subject.chunks(len(mark), subject.size)
    if encoding == "UTF-8":
        yield from chunks
        return
    try:
        yield from (text.encode() for text in codecs.iterdecode(chunks, encoding))
    except UnicodeError:
        raise Stop(malformed(f"invalid {encoding}")) from None


def _encoding(head: bytes) -> tuple[bytes, str]:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return mark, encoding
    if 0 in head[:2]:
        pattern = tuple(map(bool, head[:4]))
        if pattern == (True, False, True, False):
            return b"", "UTF-16-LE"
        if pattern == (False, True, False, True):
            return b"", "UTF-16-BE"
    return b"", "UTF-8"


def _dialect(subject: Subject) -> Problem | None:
    """A note, if the text is whole in a relative of JSON that people write on purpose."""
    try:
        text = b"".join(utf8_chunks(subject))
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

"""Turns a log into plain lines, and picks the bounded part of it that is worth reading closely."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice

from fetchsafe.core.text import decode_user_text

_CONTROLS = re.compile(rb"\x1b\[[0-9;]{0,32}[A-Za-z]|\x08")
_WIDE_CONTROLS = re.compile(rb"\x1b\0\[\0(?:[0-9;]\0){0,32}[A-Za-z]\0|(?:\x08\0){2,}")
_WIDE_TEXT = re.compile(rb"\0[^\0]\0[^\0]\0[^\0]\0|[^\0]\0\0\0[^\0]\0\0\0")
_ESCAPES = re.compile(r"\x1b(?:\[[0-?]{0,64}[ -/]{0,4}[@-~]|\][^\x07\x1b\n]{0,2048}(?:\x07|\x1b\\)|[(]B)")
_SPELT_COLOURS = re.compile(r"\\(?:u001b|x1b|033)\[[0-9;]{0,32}m")
_POWERSHELL_SIGNS = ("NativeCommandError", "CategoryInfo")
_USUAL_WIDTHS = (79, 80, 119, 120)

_REACH = 1000
_EDGE_CHARACTERS = 32_000
_MOST_VISITS = 3000
_MOST_LINES = 24
_DIGITS = dict.fromkeys(b"0123456789")


def readings(data: bytes) -> list[str]:
    """The log without terminal codes. A wrap cannot be told from a line's end for sure, so both readings are given."""
    if 0 in data and not _WIDE_TEXT.search(data):
        data = data.replace(b"\0", b"")  # a crash or logrotate left them, and they would rule out GBK and Windows-1252
    # Text that is full of terminal codes fits no encoding. UTF-16, known by its zeros, spells them differently.
    plain = (_WIDE_CONTROLS if 0 in data else _CONTROLS).sub(b"", data)
    text = _SPELT_COLOURS.sub("", _ESCAPES.sub("", decode_user_text(plain)))
    # PowerShell's >> appends UTF-16 to any file, which leaves zeros between the letters.
    text = text.replace("\0", "").replace("\r\n", "\n").replace("\r", "\n")
    if data.startswith(b"\xff\xfe") or any(sign in text for sign in _POWERSHELL_SIGNS):
        unwrapped = _unwrap(text)
        if len(unwrapped) < len(text):
            return [text, unwrapped]
    return [text]


def _unwrap(text: str) -> str:
    """PowerShell breaks a line after a space where it can, and otherwise at the console's width."""
    lengths = Counter(len(line) for line in text[-_EDGE_CHARACTERS:].split("\n") if 79 <= len(line) <= 300)
    if not lengths:
        return text
    width = max(lengths, key=lambda length: (lengths[length] + 2 * (length in _USUAL_WIDTHS), length))
    return re.sub(rf"\n(?:(?<=[^\n]{{{width}}}\n)(?<![^\n]{{{width + 2}}}\n)|(?<= \n))", "", text)


def positions_from_end(text: str, word: str) -> Iterator[int]:
    position = len(text)
    for _ in range(_MOST_VISITS):
        position = text.rfind(word, 0, position)
        if position < 0:
            return
        yield position


def _positions_from_start(text: str, word: str) -> Iterator[int]:
    position = -1
    for _ in range(_MOST_VISITS):
        position = text.find(word, position + 1)
        if position < 0:
            return
        yield position


def line_around(text: str, position: int) -> tuple[int, int]:
    """The bounds of the line at `position`, cut to a fixed reach so that one endless line costs no more than any."""
    start, end = max(0, position - _REACH), position + _REACH
    line_end = text.find("\n", position, end)
    return max(start, text.rfind("\n", start, position) + 1), line_end if line_end >= 0 else min(end, len(text))


def excerpt(text: str, words: Iterable[str]) -> list[str]:
    """The first and last lines of the log, and of those with each word; the latest first."""
    spans: set[tuple[int, int]] = set()
    for start, end in ((0, _EDGE_CHARACTERS), (len(text) - _EDGE_CHARACTERS, len(text))):
        position = max(0, start)
        while position < min(end, len(text)):
            span = line_around(text, position)
            spans.add(span)
            position = span[1] + 1
    if len(text) > 2 * _EDGE_CHARACTERS:
        for word in filter(text.__contains__, words):
            for positions in (positions_from_end(text, word), _positions_from_start(text, word)):
                spans.update(islice(_unlike_lines(text, positions), _MOST_LINES))
    return list(dict.fromkeys(_whole_words(text, start, end) for start, end in sorted(spans, reverse=True)))


def _whole_words(text: str, start: int, end: int) -> str:
    """Half a path would look like another model, and one that is not here."""
    if start and not text[start - 1].isspace():
        start = max(start, text.find(" ", start, min(end, start + _REACH // 2)))
    if end < len(text) and not text[end].isspace():
        last_space = text.rfind(" ", max(start, end - _REACH // 2), end)
        end = last_space if last_space >= 0 else end
    return text[start:end]


def _unlike_lines(text: str, positions: Iterable[int]) -> Iterator[tuple[int, int]]:
    """Lines that differ only in their numbers count once, or progress lines would crowd out the rest."""
    seen = set()
    start = end = 0
    for position in positions:
        if start <= position < end:
            continue
        start, end = line_around(text, position)
        shape = text[start:end].translate(_DIGITS)
        if shape not in seen:
            seen.add(shape)
            yield start, end

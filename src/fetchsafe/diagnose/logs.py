"""Reads a loader's log into clues about the model and the failure. Nothing in a log is ever run or contacted.

The whole log meets only plain searches and fixed-width patterns. Anything costlier sees a bounded excerpt.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from fetchsafe.core.text import decode_user_text, printable
from fetchsafe.core.units import MIB
from fetchsafe.diagnose.known_errors import KnownError, find_known_errors, squeezed
from fetchsafe.diagnose.log_paths import (
    MODEL_WORDS,
    CachedPath,
    Sought,
    Spellings,
    find_data_files,
    find_mentions,
    find_outputs,
    find_places,
    find_sought,
    find_webui_models,
    is_output_file,
)

MAX_LOG_BYTES = 256 * MIB

_LONGEST_EXCEPTION = 300
_EXCEPTION_NAME_END = re.compile(r"(?:Error|Exception|Interrupt|BadZipFile)(?:: |:?$|\\n)", re.MULTILINE)
_DOTTED_NAME_BACKWARDS = re.compile(r"[\w.]*", re.ASCII)
_AFTER_EXCEPTION = re.compile(
    r"\\n(?![a-z])|During handling of the above|The above exception was|Traceback \(most recent"
)
_SHARD_PROGRESS = re.compile(
    r"(?:(?<![a-z])(?:load(?:ing|ed)|加载)[a-z ]{0,24}(?:shards?|分片)|checkpoint shards)[^/\n]{0,200}?"
    r"(?<![0-9])([0-9]{1,6})/([0-9]{1,6})|(?<![a-z])loaded ([0-9]{1,6})(?:/| of )([0-9]{1,6}) shards",
    re.IGNORECASE,
)
_MISSING_RECORD = re.compile(
    r"(?:no item named|failed locating file)\s+\\*['\"]?([^'\"\\:]{1,300}?)(?:\\*['\"]|:|\.?$)", re.MULTILINE
)
_ESCAPES = re.compile(r"\x1b(?:\[[0-?]{0,64}[ -/]{0,4}[@-~]|\][^\x07\x1b\n]{0,2048}(?:\x07|\x1b\\)|[(]B)")
_SPELT_COLOURS = re.compile(r"\\(?:u001b|x1b|033)\[[0-9;]{0,32}m")
# Progress bars write backspaces, and PowerShell's >> appends UTF-16, with its NULs, to a log in any encoding.
_INVISIBLE = dict.fromkeys(b"\0\b")
_POWERSHELL_SIGNS = ("NativeCommandError", "CategoryInfo")
_USUAL_WIDTHS = (79, 80, 119, 120)

_REACH = 1000
_EDGE_CHARACTERS = 32_000
_MOST_VISITS = 3000
_MOST_LINES = 24
_DIGITS = dict.fromkeys(b"0123456789")


@dataclass(frozen=True)
class Clues:
    """What a log says about the model and the failure."""

    paths: list[str]
    """Files and folders that may be the model, as the log writes them, best first."""
    cached: list[CachedPath]
    repo_ids: list[str]
    mentions: list[Spellings]
    """The paths and ids that surely are models. If one cannot be checked, the exit code is not 0."""
    sought: list[Sought]
    shards_loaded: tuple[int, int] | None
    """How many shards had loaded, and of how many."""
    errors: list[KnownError]
    """The known errors in the log, the root cause first."""
    last_exception: str | None
    missing_record: str | None
    """The name that was looked for in vain in a checkpoint's zip."""

    @property
    def blames_files(self) -> bool:
        return any(error.is_about_files for error in self.errors)

    @property
    def read_error(self) -> KnownError | None:
        """The first error that came from reading a file."""
        return next((error for error in self.errors if error.reads), None)

    @property
    def file_names(self) -> set[str]:
        """The last parts of the paths in the log, which is all that they have in common with a repo's names."""
        texts = [text for spellings in self.mentions for text in spellings] + [c.file or "" for c in self.cached]
        return {text.replace("\\", "/").rpartition("/")[2] for text in texts}


def read_log(data: bytes) -> Clues:
    texts = decode_log(data)
    unwrapped = texts[-1]
    excerpts = [_excerpt(text, MODEL_WORDS) for text in reversed(texts)]
    lines = [line for each in excerpts for line in each]
    paths, cached, repo_ids = find_places(lines)
    mentions, outputs = _mentions(excerpts), find_outputs(lines)
    errors = find_known_errors(squeezed(texts[0]))
    # A training log names its data too, which matters only if that is what could not be read.
    data_files = find_data_files(lines) if any(error.reads == "parquet" for error in errors) else []
    paths = [*(text for spellings in data_files for text in spellings), *paths, *find_webui_models(lines)]
    mentions = [*data_files, *mentions]
    # What a program failed to write is no download, but what it wrote and then failed to read may be the cause.
    if any(error.is_about_files for error in errors):
        paths += outputs
    else:
        paths = [text for text in paths if not is_output_file(text, outputs)]
        mentions = [spellings for spellings in mentions if not is_output_file(spellings[0], outputs)]
    return Clues(
        paths=paths,
        cached=cached,
        repo_ids=repo_ids,
        mentions=mentions,
        sought=find_sought(lines),
        shards_loaded=_shards_loaded(unwrapped),
        errors=errors,
        last_exception=_last_exception(unwrapped),
        missing_record=_missing_record(unwrapped),
    )


def _mentions(excerpts: list[list[str]]) -> list[Spellings]:
    """The models that the log names. A path across a joined wrap also gets the spelling that ends with its line."""
    joined, *others = map(find_mentions, excerpts)
    rivals = [spellings[0] for mentions in others for spellings in mentions]
    return [
        tuple(dict.fromkeys([*own, *(text for text in rivals if own[0].startswith(text) or own[0].endswith(text))]))
        for own in joined
    ]


def _latest_first(text: str, *words: str) -> Iterator[tuple[int, int, int]]:
    """Each position of any of the words, with the bounds of its line, from the end of the log."""
    for position in sorted((at for word in words for at in _positions_from_end(text, word)), reverse=True):
        yield position, *_line_around(text, position)


def _shards_loaded(text: str) -> tuple[int, int] | None:
    for position, start, end in _latest_first(text, "shard", "分片"):
        matches = list(_SHARD_PROGRESS.finditer(text, max(start, position - 40), min(end, position + 240)))
        if matches:
            done, total = (int(number) for number in matches[-1].groups() if number)
            if total and done <= total:
                return done, total
    return None


def _last_exception(text: str) -> str | None:
    for position, start, end in _latest_first(text, "Error", "Exception", "Interrupt", "BadZipFile"):
        before = text[max(start, position - 120) : position].rpartition("\\n")[2]
        name = _DOTTED_NAME_BACKWARDS.match(before[::-1])
        name_start = position - (name.end() if name else 0)
        is_code = text.endswith(("raise ", "except ", "ErrorId : ", "], "), start, name_start)
        is_a_word = name_start == position > start and not text.startswith("Exception: ", position)
        if _EXCEPTION_NAME_END.match(text, position, end) and not is_code and not is_a_word:
            line = printable(_AFTER_EXCEPTION.split(text[name_start:end], maxsplit=1)[0].strip())
            return line if len(line) <= _LONGEST_EXCEPTION else line[: _LONGEST_EXCEPTION - 1] + "…"
    return None


def _missing_record(text: str) -> str | None:
    for position, _, end in _latest_first(text, "no item named", "failed locating file"):
        match = _MISSING_RECORD.match(text, position, end)
        if match and not any(sign in match[1] for sign in "%{"):  # a traceback also shows the line that formats it
            return match[1].strip()
    return None


def decode_log(data: bytes) -> list[str]:
    """The log's text without terminal codes; and for PowerShell's, which may be wrapped, that text unwrapped too."""
    text = _SPELT_COLOURS.sub("", _ESCAPES.sub("", decode_user_text(data).translate(_INVISIBLE)))
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if data.startswith(b"\xff\xfe") or any(sign in text for sign in _POWERSHELL_SIGNS):
        unwrapped = _unwrap(text)
        if len(unwrapped) < len(text):
            return [text, unwrapped]
    return [text]


def _unwrap(text: str) -> str:
    """Join wrapped lines. PowerShell breaks a line after a space where it can, and otherwise at the console's width."""
    lengths = Counter(len(line) for line in text[-_EDGE_CHARACTERS:].split("\n") if 79 <= len(line) <= 300)
    if not lengths:
        return text
    width = max(lengths, key=lambda length: (lengths[length] + 2 * (length in _USUAL_WIDTHS), length))
    return re.sub(rf"\n(?:(?<=[^\n]{{{width}}}\n)(?<![^\n]{{{width + 2}}}\n)|(?<= \n))", "", text)


def _positions_from_end(text: str, word: str) -> Iterator[int]:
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


def _line_around(text: str, position: int) -> tuple[int, int]:
    """The bounds of the line at `position`, cut to a fixed reach so that one endless line costs no more than any."""
    start, end = max(0, position - _REACH), position + _REACH
    line_end = text.find("\n", position, end)
    return max(start, text.rfind("\n", start, position) + 1), line_end if line_end >= 0 else min(end, len(text))


def _excerpt(text: str, words: Iterable[str]) -> list[str]:
    """The first and last lines of the log, and of those with each word; the latest first."""
    spans: set[tuple[int, int]] = set()
    for start, end in ((0, _EDGE_CHARACTERS), (len(text) - _EDGE_CHARACTERS, len(text))):
        position = max(0, start)
        while position < min(end, len(text)):
            span = _line_around(text, position)
            spans.add(span)
            position = span[1] + 1
    if len(text) > 2 * _EDGE_CHARACTERS:
        for word in filter(text.__contains__, words):
            for positions in (_positions_from_end(text, word), _positions_from_start(text, word)):
                spans.update(islice(_distinct_lines(text, positions), _MOST_LINES))
    return list(dict.fromkeys(_whole_words(text, start, end) for start, end in sorted(spans, reverse=True)))


def _whole_words(text: str, start: int, end: int) -> str:
    """A piece of a long line, trimmed to whole words: half a path would look like a model that is not here."""
    if start and not text[start - 1].isspace():
        start = max(start, text.find(" ", start, min(end, start + _REACH // 2)))
    if end < len(text) and not text[end].isspace():
        last_space = text.rfind(" ", max(start, end - _REACH // 2), end)
        end = last_space if last_space >= 0 else end
    return text[start:end]


def _distinct_lines(text: str, positions: Iterable[int]) -> Iterator[tuple[int, int]]:
    """The bounds of the lines at these positions. Progress lines, which differ only in their numbers, count once."""
    seen = set()
    start = end = 0
    for position in positions:
        if start <= position < end:
            continue
        start, end = _line_around(text, position)
        shape = text[start:end].translate(_DIGITS)
        if shape not in seen:
            seen.add(shape)
            yield start, end

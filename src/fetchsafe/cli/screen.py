"""Writes lines to a terminal or a log. All text passes through here, and none of it is ever markup or an escape."""

import contextlib
import os
import re
import shutil
import textwrap
from collections.abc import Iterable
from typing import NamedTuple, TextIO

from fetchsafe.core.text import printable

_COMMAND = re.compile(r"(?:(?<=run: )|(?:^|(?<=: ))(?=(?:fetchsafe|python|tail|hf|ray) )).*", re.DOTALL)


class Line(NamedTuple):
    """One line of output with a coloured `label`. In a terminal `text` wraps, unless it is `verbatim`, for pasting."""

    text: str
    label: str = ""
    colour: str = ""
    detail: str = ""
    verbatim: bool = False
    command: str = ""
    """Follows the text, on a line of its own if need be, and is never broken."""


def is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def fitted(line: Line, width: int | None) -> tuple[str, str]:
    """The label and the rest. A detail that does not fit moves to lines of its own."""
    if line.command:
        label, rest = fitted(line._replace(command=""), width)
        command = printable(line.command)
        fits = width is None or len(f"{label}{rest} {command}") <= width
        return label, (" " if fits else "\n" + " " * len(label)).join(filter(None, (rest, command)))
    label, text, detail = printable(line.label), printable(line.text), printable(line.detail)
    whole = f"{text}  {detail}" if detail else text
    if width is None or line.verbatim or len(label) + len(whole) <= width:
        return label, whole
    indent = " " * (len(label) + 2 * bool(detail))
    rows = textwrap.wrap(detail or text, max(width - len(indent), 20), break_long_words=False, break_on_hyphens=False)
    return label, f"\n{indent}".join([text.rstrip(), *rows] if detail else rows)


def show(stream: TextIO, lines: Iterable[Line]) -> None:
    if not is_terminal(stream):
        stream.write("".join("".join(fitted(line, None)) + "\n" for line in lines))
        stream.flush()
        return
    from rich.console import Console
    from rich.text import Text

    console, width = Console(file=stream, soft_wrap=True), shutil.get_terminal_size().columns
    for line in lines:
        label, rest = fitted(line, width)
        console.print(Text.assemble((label, line.colour), rest))


def start_line(stream: TextIO) -> None:
    """Leaves a line that another program has begun, such as a bar. A row of spaces wraps only if there is one."""
    if is_terminal(stream):
        with contextlib.suppress(OSError):
            stream.write(" " * os.get_terminal_size(stream.fileno()).columns + "\r")


def hint_line(hint: str) -> Line:
    start = found.start() if (found := _COMMAND.search(hint)) else len(hint)
    return Line(hint[:start].rstrip(), "hint: ", "cyan", command=hint[start:])

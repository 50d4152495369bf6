"""Writes lines to a terminal or a log. All text passes through here, and none of it is ever markup or an escape.

`guard_streams` makes the standard streams safe to write to, so that a closed or full one cannot stop the work.
"""

import contextlib
import errno
import io
import os
import re
import shutil
import sys
import textwrap
import time
from collections.abc import Iterable
from typing import Any, NamedTuple, TextIO

from fetchsafe.core.text import printable
from fetchsafe.runtime import portable

_COMMAND = re.compile(r"(?:(?<=run: )|(?:^|(?<=: ))(?=(?:fetchsafe|python|tail|hf|ray) )).*", re.DOTALL)

_FULL_PIPE_PAUSE = 0.01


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


class Output(io.RawIOBase):
    """A stream that takes every write, and remembers the first error instead of raising it."""

    def __init__(self, target: io.RawIOBase | None) -> None:
        self._target = target
        self.error: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            if self._target is None:
                raise OSError(errno.EBADF, "it is closed")
            # None is from a full pipe that the parent process left non-blocking.
            while (written := self._target.write(data)) is None:
                time.sleep(_FULL_PIPE_PAUSE)
        except OSError as error:
            self.error = self.error or error
            return len(data)
        return written

    def writable(self) -> bool:
        return True

    def isatty(self) -> bool:
        return self._target is not None and self._target.isatty()

    def fileno(self) -> int:
        return super().fileno() if self._target is None else self._target.fileno()


def guard_streams() -> Output:
    """Replaces `sys.stdout` and `sys.stderr` with streams that never raise, and returns the one under stdout."""
    # A closed standard descriptor would go to the next file opened, and a library's message into that file.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(spare)
    sys.stdout, result = _guarded(sys.stdout, by_line=False)
    sys.stderr, _ = _guarded(sys.stderr, by_line=True)
    return result


def _guarded(stream: TextIO | None, *, by_line: bool) -> tuple[TextIO, Output]:
    buffer: Any = stream and stream.buffer
    output = Output(getattr(buffer, "raw", buffer))
    encoding = stream.encoding if stream else "utf-8"
    text = io.TextIOWrapper(
        io.BufferedWriter(output),
        encoding if output.isatty() else portable.redirected_encoding(encoding),
        "backslashreplace",  # a console's code page may lack a file name's letters
        line_buffering=by_line or output.isatty(),
    )
    return text, output

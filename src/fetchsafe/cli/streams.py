"""Makes the standard streams safe to write to, so that a closed or full one cannot stop the work."""

import errno
import io
import os
import sys
import time
from typing import Any, TextIO

_FULL_PIPE_PAUSE = 0.01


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
    text = io.TextIOWrapper(
        io.BufferedWriter(output),
        stream.encoding if stream else "utf-8",
        "backslashreplace",  # a console's code page may lack a file name's letters
        line_buffering=by_line or output.isatty(),
    )
    return text, output

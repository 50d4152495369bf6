"""What every format check uses: bounded reads of a file, and the wording of common problems."""

from collections.abc import Iterator
from struct import Struct
from typing import Any

from fetchsafe.core.units import KIB, MIB, human_size, part_of
from fetchsafe.formats.base import Problem, ReadAt

MAX_QUOTED = 80
HEAD_SIZE = 4 * KIB
CHUNK_SIZE = 256 * KIB
_ZERO_RUN = 16


class Stop(Exception):
    """Ends a check at a problem that makes the rest of the file unreadable."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem.detail)
        self.problem = problem


def shown(text: str | bytes) -> str:
    """Text from a file, shortened and stripped of control characters for use in a message."""
    if isinstance(text, bytes):
        text = text[: 4 * MAX_QUOTED + 4].decode(errors="replace")
    if len(text) > MAX_QUOTED:
        text = text[: MAX_QUOTED - 3] + "..."
    return "".join(char if char.isprintable() else "?" for char in text)


def first_of(names: list[str]) -> str:
    """The first name and a count of the others: `a`, or `a and 3 more`."""
    return shown(names[0]) + (f" and {len(names) - 1:,} more" if len(names) > 1 else "")


def short_of(size: int, expected: int, loss: str = "") -> Problem:
    """The problem of a cut file whose whole size is known."""
    return Problem("truncated", part_of(size, expected) + (f", {loss}" if loss else ""), expected_size=expected)


def cut(size: int, where: str) -> Problem:
    """The problem of a cut file whose whole size is not known."""
    return Problem("truncated", f"ends after {human_size(size)}, {where}")


def surplus(size: int, end: int, *, damage: bool) -> Problem:
    return Problem("surplus", f"{human_size(size - end)} past the end of the data", damage, end, end)


def malformed(detail: str, offset: int | None = None) -> Problem:
    return Problem("malformed", detail, offset=offset)


def zeroed(place: str, offset: int | None = None) -> Problem:
    return Problem("zeroed", f"zeros in place of {place}", offset=offset)


def oddity(detail: str) -> Problem:
    """A note on something unusual that is not damage."""
    return Problem("oddity", detail, damage=False)


def too_large(what: str) -> Problem:
    """A note that the check stopped at one of its own limits."""
    return Problem("too-large", f"not fully checked: {what}", damage=False)


def all_zero(data: bytes) -> bool:
    return data == bytes(len(data))


class FileBytes:
    """Gives a check the name, size and bytes of one file."""

    __slots__ = ("_read_at", "deep", "head", "name", "size")

    def __init__(self, name: str, read_at: ReadAt, size: int, deep: bool = False) -> None:
        self.name = name
        self.size = size
        self.deep = deep
        self._read_at = read_at
        self.head = self.read(0, HEAD_SIZE)

    def read(self, offset: int, length: int) -> bytes:
        length = min(length, self.size - offset)
        return self._read_at(offset, length) if offset >= 0 and length > 0 else b""

    def window(self, start: int, end: int) -> "FileBytes":
        """A span of this file, as if it were a file of its own."""
        return FileBytes(
            self.name, lambda offset, length: self._read_at(start + offset, length), end - start, self.deep
        )

    def exactly(self, offset: int, length: int, part: str) -> bytes:
        """Read `length` bytes, or raise Stop with the problem that the file is cut inside `part`."""
        data = self.read(offset, length) if offset + length <= self.size else b""
        if len(data) != length:
            raise Stop(cut(self.size, f"inside {part}"))
        return data

    def chunks(self, start: int, end: int) -> Iterator[bytes]:
        for offset in range(start, end, CHUNK_SIZE):
            length = min(CHUNK_SIZE, end - offset)
            yield self.head[offset : offset + length] if end <= len(self.head) else self.read(offset, length)

    def unreadable(self, offset: int, part: str) -> Problem:
        """The problem of a `part` that cannot be parsed: `zeroed` if zeros stand at `offset`, else `malformed`."""
        if all_zero(self.read(offset, _ZERO_RUN)):
            return zeroed(f"{part} at offset {offset:,}", offset)
        return malformed(f"{part} at offset {offset:,} is unreadable", offset)

    def without_ending(self, part: str) -> Problem:
        """The problem of a file that lacks its closing `part`: `zeroed` if it ends in zeros, else `truncated`."""
        if self.size > HEAD_SIZE // 16 and all_zero(self.read(max(0, self.size - 64), 64)):
            return zeroed(part)
        return cut(self.size, f"before the end of {part}")


class Cursor:
    """A forward reader. Its reads grow while it goes straight on, and shrink again after a jump."""

    __slots__ = ("_buffer", "_read_size", "_start", "end", "file", "part", "position")

    def __init__(self, file: FileBytes, part: str, position: int = 0, end: int | None = None) -> None:
        self.file = file
        self.part = part
        self.position = position
        self.end = file.size if end is None else end
        self._buffer = file.head[: self.end]
        self._start = 0
        self._read_size = HEAD_SIZE

    def overrun(self) -> Stop:
        """The Stop to raise for a read past the end of the cursor's span."""
        if self.end < self.file.size:
            return Stop(malformed(f"{self.part} runs past its end", self.position))
        return Stop(cut(self.file.size, f"inside {self.part}"))

    def window(self, length: int) -> tuple[bytes, int]:
        """The buffer and the position's index in it, with `length` bytes ahead if the input has as many."""
        index = self.position - self._start
        if index + length > len(self._buffer) and self._start + len(self._buffer) < self.end:
            jumped = index > len(self._buffer) + HEAD_SIZE
            self._read_size = HEAD_SIZE if jumped else min(2 * self._read_size, MIB)
            self._buffer = self.file.read(self.position, min(max(length, self._read_size), self.end - self.position))
            self._start, index = self.position, 0
        return self._buffer, index

    def take(self, length: int) -> bytes:
        index = self.position - self._start
        if index + length > len(self._buffer):
            if self.position + length > self.end:
                raise self.overrun()
            _, index = self.window(length)
            if index + length > len(self._buffer) and length:
                raise self.overrun()
        self.position += length
        return self._buffer[index : index + length]

    def byte(self) -> int:
        index = self.position - self._start
        if index >= len(self._buffer):
            return self.take(1)[0]
        self.position += 1
        return self._buffer[index]

    def unpack(self, layout: Struct) -> tuple[Any, ...]:
        return layout.unpack(self.take(layout.size))

    def skip(self, length: int) -> None:
        if self.position + length > self.end:
            raise self.overrun()
        self.position += length


def footer_start(file: FileBytes, magic: bytes, header_length: int) -> int:
    """Where the footer starts, in a file that ends with a footer, its 4-byte length and `magic`."""
    footer_end = file.size - len(magic) - 4
    ending = file.read(footer_end, 4 + len(magic))
    if footer_end < header_length or ending[4:] != magic:
        raise Stop(file.without_ending("the footer"))
    length = int.from_bytes(ending[:4], "little")
    if not 0 < length <= footer_end - header_length:
        raise Stop(malformed(f"a footer of {length:,} bytes, which does not fit the file", footer_end))
    return footer_end - length

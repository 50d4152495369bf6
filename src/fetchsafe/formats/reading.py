"""Reads a file within its size, however large a length the file declares."""

from collections.abc import Iterator
from struct import Struct
from typing import Any

from fetchsafe.core.units import KIB, MIB
from fetchsafe.formats.base import Problem, ReadAt
from fetchsafe.formats.problems import Stop, cut, malformed, zeroed

HEAD_SIZE = 4 * KIB
CHUNK_SIZE = 256 * KIB
_ZERO_RUN = 16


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
        data = self.read(offset, length) if offset + length <= self.size else b""
        if len(data) != length:
            raise Stop(cut(self.size, f"inside {part}"))
        return data

    def chunks(self, start: int, end: int) -> Iterator[bytes]:
        for offset in range(start, end, CHUNK_SIZE):
            length = min(CHUNK_SIZE, end - offset)
            yield self.head[offset : offset + length] if end <= len(self.head) else self.read(offset, length)

    def unreadable(self, offset: int, part: str) -> Problem:
        """Tells a hole from other rubbish where `part` should be."""
        if all_zero(self.read(offset, _ZERO_RUN)):
            return zeroed(f"{part} at offset {offset:,}", offset)
        return malformed(f"{part} at offset {offset:,} is unreadable", offset)

    def without_ending(self, part: str) -> Problem:
        """Tells a preallocated file from a cut one, for formats that close with `part`."""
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

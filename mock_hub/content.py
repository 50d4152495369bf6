"""Where a file's bytes come from: memory, disk, or a formula."""

import hashlib
import random
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

CHUNK = 64 * 1024


class Content(ABC):
    size: int

    @abstractmethod
    def read(self, offset: int, length: int) -> bytes:
        """Return the bytes at a span that lies within the file."""

    def chunks(self, start: int, stop: int) -> Iterator[bytes]:
        for offset in range(start, stop, CHUNK):
            yield self.read(offset, min(CHUNK, stop - offset))

    def hexdigest(self, algorithm: str, prefix: bytes = b"") -> str:
        digest = hashlib.new(algorithm, prefix)
        for chunk in self.chunks(0, self.size):
            digest.update(chunk)
        return digest.hexdigest()

    @cached_property
    def sha256(self) -> str:
        return self.hexdigest("sha256")


class InMemory(Content):
    def __init__(self, data: bytes) -> None:
        self._data = data
        self.size = len(data)

    def read(self, offset: int, length: int) -> bytes:
        return self._data[offset : offset + length]


class OnDisk(Content):
    def __init__(self, path: Path) -> None:
        self._path = path
        self.size = path.stat().st_size

    def read(self, offset: int, length: int) -> bytes:
        with self._path.open("rb", buffering=0) as file:
            file.seek(offset)
            return file.read(length)


class Virtual(Content):
    """A file of any size that takes no space. State `sha256` when it is too big to hash."""

    # A prime, so that an offset which wrapped at a power of two reads different bytes.
    _PERIOD = 1_048_573

    def __init__(self, size: int, *, sha256: str | None = None, seed: int = 0) -> None:
        self.size = size
        self._pattern = random.Random(seed).randbytes(self._PERIOD)
        if sha256:
            self.sha256 = sha256

    def read(self, offset: int, length: int) -> bytes:
        start = offset % self._PERIOD
        head = self._pattern[start : start + length]
        periods, rest = divmod(length - len(head), self._PERIOD)
        return head + self._pattern * periods + self._pattern[:rest]


class Truncated(Content):
    def __init__(self, whole: Content, size: int) -> None:
        self._whole = whole
        self.size = min(size, whole.size)

    def read(self, offset: int, length: int) -> bytes:
        return self._whole.read(offset, length)


Source = bytes | str | Path | Content


def as_content(source: Source) -> Content:
    if isinstance(source, Content):
        return source
    if isinstance(source, Path):
        return OnDisk(source)
    return InMemory(source.encode("utf-8") if isinstance(source, str) else bytes(source))

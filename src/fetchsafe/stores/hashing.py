"""Hashes a file from its start, in one pass or in steps as it arrives."""

import threading
from collections.abc import Callable

from fetchsafe.core.blocks import BLOCK, block_sum
from fetchsafe.core.model import Digest
from fetchsafe.runtime.system import page_aligned
from fetchsafe.stores.disk import File
from fetchsafe.stores.hard_disks import SequentialFile

_buffers = threading.local()


class RunningHash:
    """The digest and the block sums of a file's first `position` bytes."""

    def __init__(self, digest: Digest, size: int) -> None:
        self.position = 0
        self.block_sums = bytearray()
        self._size = size
        self._hasher = digest.hasher(size)
        self._hex: str | None = None

    def advance(self, file: File, limit: int, on_block: Callable[[int], None]) -> None:
        """Hash the whole blocks that end at or before `limit`. Stops early where the file does."""
        if not hasattr(_buffers, "block"):
            _buffers.block = page_aligned(BLOCK)
        while (length := min(BLOCK, self._size - self.position)) and self.position + length <= limit:
            block = _buffers.block[:length]
            if file.read_into(self.position, block) < length:
                return
            self._hasher.update(block)
            self.block_sums += block_sum(block)
            self.position += length
            on_block(length)

    def conclude(self, hex_digest: str, block_sums: bytes) -> None:
        """Take the results of reading the whole file another way."""
        self.position, self._hex, self.block_sums = self._size, hex_digest, bytearray(block_sums)

    def result(self) -> str | None:
        """The hex digest, or None if the file was shorter than its size."""
        return (self._hex or self._hasher.hexdigest()) if self.position == self._size else None


def hash_file(path: str, digest: Digest, size: int, on_block: Callable[[int], None]) -> RunningHash:
    running = RunningHash(digest, size)
    with SequentialFile(path) as file:
        running.advance(file, size, on_block)
    return running

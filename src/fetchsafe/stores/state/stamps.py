"""What we remember about verified files: how they stood on disk, and their block sums.

Both only save work. A lost or damaged entry means that a file is hashed, or fetched, once more.
"""

import contextlib
import json
import os
import threading
from collections.abc import Iterator

from fetchsafe.core.blocks import BLOCK, SUM_BYTES
from fetchsafe.core.model import Digest
from fetchsafe.stores import disk, gate
from fetchsafe.stores.disk import Stat

_VERSION = 1
_BLOCKS_HEADER = b"fetchsafe blocks 1\n"


class Stamps:
    """The stamps of one folder, in an append-only file of JSON lines: processes share them, and a kill loses none."""

    def __init__(self, state: str) -> None:
        self._state = state
        self._path = disk.under(state, "stamps.jsonl")
        self._known: dict[str, tuple[str, Stat]] = {}
        self._lines = 0
        self._read_up_to = 0
        self._unwritten: list[bytes] = []
        self._batches = 0
        self._lock = threading.Lock()

    def refresh(self) -> None:
        with self._lock, contextlib.suppress(OSError), open(self._path, "rb") as file:
            file.seek(self._read_up_to)
            while (line := file.readline(64 * 1024)).endswith(b"\n") or len(line) == 64 * 1024:
                self._read_up_to += len(line)
                if line == b"\n":
                    continue
                self._lines += 1
                with contextlib.suppress(ValueError, TypeError, RecursionError):
                    version, key, digest, *stat = json.loads(line)
                    if version == _VERSION:
                        self._known[key] = digest, Stat(*stat)

    def digest_of(self, key: str, stat: Stat) -> str | None:
        """The digest that this file had, if it is unchanged since."""
        digest, then = self._known.get(key, (None, None))
        return digest if then == stat else None

    def by_digest(self) -> dict[str, Stat]:
        """How a file with each digest stood when it was verified, whatever has become of it."""
        with self._lock:
            return dict(self._known.values())

    def add(self, key: str, digest: Digest, stat: Stat) -> None:
        with self._lock:
            self._unwritten.append(_line(key, str(digest), stat))
        if not self._batches:
            self._write()

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """The stamps that are added meanwhile are written at the end, in one go. For one thread at a time."""
        self._batches += 1
        try:
            yield
        finally:
            self._batches -= 1
            self._write()

    def _write(self) -> None:
        with self._lock:
            lines, self._unwritten = b"".join(self._unwritten), []
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0) | getattr(os, "O_NOFOLLOW", 0)
        with contextlib.suppress(OSError):
            fd = os.open(self._path, flags, 0o666)
            try:
                os.write(fd, b"\n" + lines)  # a crash may have left the last line torn
            finally:
                os.close(fd)

    def compact(self) -> None:
        """Drop superseded lines, once they are the majority of those read."""
        if self._lines > 2 * len(self._known) + 100:
            self.refresh()
            lines = b"".join(_line(key, digest, stat) for key, (digest, stat) in self._known.items())
            with contextlib.suppress(OSError):
                gate.write_whole(self._path, lines, self._state)

    def block_sums(self, digest: Digest, size: int) -> bytes | None:
        length = len(_BLOCKS_HEADER) + -(-size // BLOCK) * SUM_BYTES
        with contextlib.suppress(OSError, ValueError):
            data = disk.read_small(self._blocks_path(digest), length) if size > BLOCK else None
            if data and len(data) == length and data.startswith(_BLOCKS_HEADER):
                return data[len(_BLOCKS_HEADER) :]
        return None

    def add_block_sums(self, digest: Digest, sums: bytes | bytearray) -> None:
        if len(sums) > SUM_BYTES:
            with contextlib.suppress(OSError):
                gate.write_whole(self._blocks_path(digest), _BLOCKS_HEADER + sums, self._state)

    def _blocks_path(self, digest: Digest) -> str:
        return disk.under(self._state, f"blocks/{digest.hex}")


def _line(key: str, digest: str, stat: Stat) -> bytes:
    return json.dumps([_VERSION, key, digest, *stat]).encode("ascii") + b"\n"

"""Which bytes a partial file holds, each stretch with a checksum of the bytes as they arrived.

Its entries are never synced. After a power cut it may claim bytes that the disk lost; the digest then fails,
and the checksums say which stretches to fetch again.
"""

import json
import os
import struct
import threading
import zlib
from dataclasses import dataclass
from typing import NamedTuple

from fetchsafe.core.ranges import RangeSet
from fetchsafe.core.units import MIB
from fetchsafe.stores import disk, gate

# A piece's origin is the index of a source in this run, or one of these.
EARLIER_RUN = -1
SEEDED = -2
"""Taken from a file that was lying about: unproven, and without a checksum."""

_VERSION = 1
_LARGEST = 512 * MIB
_FIELDS = struct.Struct("<QQQi")
_SLOT = _FIELDS.size + 4


@dataclass(eq=False, slots=True)
class Piece:
    """One stretch of bytes that came from one place."""

    start: int
    end: int
    checksum: int
    origin: int
    slot: int | None = None


class Adoption(NamedTuple):
    """The partial was the user's own file at `path`, `length` bytes long."""

    path: str
    length: int


def spans_of(pieces: list[Piece]) -> RangeSet:
    return RangeSet((piece.start, piece.end) for piece in pieces)


class Journal:
    """The pieces of one partial, in memory and on disk."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.pieces: list[Piece] = []
        self.adoption: Adoption | None = None
        self.is_on_disk = False
        self.is_unreadable = False
        """Then nobody knows whether the partial was adopted."""
        self._file: disk.File | None = None
        self._next_slot = 0
        self._lock = threading.Lock()

    def seeded(self) -> RangeSet:
        return spans_of([piece for piece in self.pieces if piece.origin == SEEDED])

    def load(self, path: str, size: int) -> bool:
        """Take the intact entries of a journal, up to `size`. False if it has none to give."""
        self.is_on_disk = True
        try:
            first_line, _, slots = (disk.read_small(path, _LARGEST) or b"").partition(b"\n")
            header = json.loads(first_line)
            if header["version"] != _VERSION:
                return False
            if header["adopted"]:
                self.adoption = Adoption(str(header["adopted"][0]), int(header["adopted"][1]))
        except OSError:
            self.is_unreadable = True
            return False
        except (ValueError, TypeError, LookupError, RecursionError):
            return False
        for offset in range(0, len(slots) - _SLOT + 1, _SLOT):
            fields, check = slots[offset : offset + _FIELDS.size], slots[offset + _FIELDS.size : offset + _SLOT]
            start, end, checksum, origin = _FIELDS.unpack(fields)
            if check == _check(fields) and start < min(end, size):
                intact = origin != SEEDED and end <= size
                self.pieces.append(Piece(start, min(end, size), checksum, EARLIER_RUN if intact else SEEDED))
        return bool(self.pieces)

    def note(self, piece: Piece, *, on_disk: bool = True) -> None:
        """Add a piece, or overwrite its entry now that it has grown."""
        with self._lock:
            if piece.slot is None:
                self.pieces.append(piece)
                piece.slot = -1
            if not on_disk:
                return
            if self._file is None:
                self._rewrite()
                return
            if piece.slot < 0:
                piece.slot, self._next_slot = self._next_slot, self._next_slot + _SLOT
            self._file.write_at(piece.slot, _entry(piece))

    def keep_only(self, pieces: list[Piece]) -> None:
        with self._lock:
            self.pieces = pieces
            self._rewrite()

    def _rewrite(self) -> None:
        self.close()
        self.is_on_disk = True
        data = bytearray(json.dumps({"version": _VERSION, "adopted": self.adoption}).encode("ascii") + b"\n")
        for piece in self.pieces:
            piece.slot = len(data)
            data += _entry(piece)
        gate.write_whole(self.path, bytes(data), os.path.dirname(self.path), durable=bool(self.adoption))
        self._file, self._next_slot = disk.File(self.path, writable=True), len(data)

    def close(self) -> None:
        if self._file:
            self._file.close()
            self._file = None


def _check(fields: bytes) -> bytes:
    return zlib.crc32(fields).to_bytes(4, "little")


def _entry(piece: Piece) -> bytes:
    fields = _FIELDS.pack(piece.start, piece.end, piece.checksum, piece.origin)
    return fields + _check(fields)

"""An unfinished download, `<digest>.<id>.<owner>.part`, and the journal of the byte ranges that it holds.

A journal is never synced. After a power cut it may claim bytes that the disk lost; the digest then fails,
and the checksums say which stretches to fetch again.

Only the owner in its name writes to a partial. One whose owner has finished with it, or is provably dead, is taken over
by renaming it; any other is moved into a new file, piece by piece. So whatever is published has had one writer at a
time.
"""

import contextlib
import json
import os
import struct
import sys
import threading
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import xxhash

from fetchsafe.core.blocks import BLOCK
from fetchsafe.core.model import is_hash
from fetchsafe.core.ranges import RangeSet, Span
from fetchsafe.core.units import MIB
from fetchsafe.stores import disk, gate
from fetchsafe.stores.state.claims import is_provably_dead

# A piece's origin is the index of a source in this run, or one of these.
EARLIER_RUN = -1
SEEDED = -2
"""The piece was copied from a local file, so it is not verified and has no checksum."""
IDLE = "idle"
"""The owner in the name of a partial that a run has left for the next."""
STAGED = "staged"
"""The start of the id of a whole, verified file that waits for the rest of an update."""
# The owner of a partial that is being moved. Its writer may be alive, so it is never free, and never published.
_MOVING = "moving"

_VERSION = 1
_LARGEST = 512 * MIB
_FIELDS = struct.Struct("<QQQi")
_SLOT = _FIELDS.size + 4
_LARGEST_PIECE = 4 * MIB
_HOLE = bytes(512)
Write = Callable[[int, memoryview], None]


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
        """If so, the partial may be a user's file that was adopted."""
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


class PartName(NamedTuple):
    """The names of one partial's two files."""

    folder: str
    key: str
    id: str
    owner: str

    @property
    def data(self) -> str:
        return disk.under(self.folder, f"{self.key}.{self.id}.{self.owner}.part")

    @property
    def journal(self) -> str:
        return disk.under(self.folder, f"{self.key}.{self.id}.journal")

    def read_journal(self, size: int, into: Journal) -> Journal:
        """Load this partial's journal. Without one, all of its data counts as seeded, and the digest decides."""
        length = min(size, (disk.stat_of(self.data) or (0,))[0])
        if not into.load(self.journal, length) and length:
            into.pieces = [Piece(0, length, 0, SEEDED)]
        return into

    def held(self, size: int) -> RangeSet:
        return spans_of(self.read_journal(size, Journal(self.journal)).pieces)

    def adoption(self) -> Adoption | None:
        return self.read_journal(sys.maxsize, Journal(self.journal)).adoption

    def may_be_users(self) -> bool:
        journal = self.read_journal(sys.maxsize, Journal(self.journal))
        return bool(journal.adoption) or journal.is_unreadable

    def is_free(self) -> bool:
        stat = disk.stat_of(self.data)
        return self.owner == IDLE or (stat is not None and is_provably_dead(self.owner, stat.mtime_ns / 1e9))

    def remove(self, *, is_carried_over: bool = False) -> None:
        """Remove both files. A partial that may be a user's file stays, unless it was carried over to another."""
        is_dispensable = is_carried_over or not self.may_be_users()
        with contextlib.suppress(OSError):
            gate.give_up(self.data, gate.is_own_partial if is_dispensable else None)
            gate.give_up(self.journal, gate.is_bookkeeping)


def partials_in(folder: str) -> dict[str, list[PartName]]:
    found = defaultdict(list)
    for name in disk.names_in(folder):
        parts = name.split(".")
        if len(parts) == 4 and parts[3] == "part" and is_hash(parts[0]):
            found[parts[0]].append(PartName(folder, *parts[:3]))
    return found


def written_parts(file: disk.File, spans: Iterable[Span], check: Callable[[], None]) -> Iterator[Span]:
    """The stretches within `spans` that hold data. Everything between them is zeros."""
    for start, end in spans:
        for offset in range(start, end, BLOCK):
            check()
            block = file.read_at(offset, min(BLOCK, end - offset))
            position = offset
            for part in block.split(_HOLE) if block != bytes(len(block)) else ():
                if data := part.strip(b"\0"):
                    first = position + part.index(data[0])
                    yield first, first + len(data)
                position += len(part) + len(_HOLE)


class Partial:
    """The partial that this process writes."""

    def __init__(self, folder: str, key: str, size: int, owner: str) -> None:
        self.size = size
        self.name = PartName(folder, key, os.urandom(4).hex(), owner)
        self.journal = Journal(self.name.journal)
        self.unsynced = 0
        self._file: disk.File | None = None
        self._syncing = threading.Lock()
        # The kernel takes one write to a file at a time, and has the others spin.
        self._writing = threading.Lock()
        self._borrowed_from: str | None = None

    @property
    def file(self) -> disk.File:
        assert self._file is not None
        return self._file

    def held(self) -> RangeSet:
        return spans_of(self.journal.pieces)

    def resume(self, earlier: list[PartName], check: Callable[[], None]) -> None:
        """Gather what earlier runs left. The first is taken whole, so one with the user's bytes goes first."""
        for old in sorted(
            earlier, key=lambda name: (not name.adoption(), not name.is_free(), -name.held(self.size).total)
        ):
            if self._file is None and old.is_free() and self._take_by_rename(old):
                continue
            if not old.may_be_users() and self._take_by_moving(old, check):
                continue
            journal = old.read_journal(self.size, Journal(old.journal))
            if journal.adoption and self.journal.pieces:
                continue  # a partial can give back one user's file, and only if that came first
            if self._copy(old.data, journal.pieces, check):
                if journal.adoption:
                    self._inherit(journal.adoption)
                old.remove(is_carried_over=bool(journal.adoption))

    def _inherit(self, adoption: Adoption) -> None:
        self.journal.adoption = adoption
        self.journal.keep_only(self.journal.pieces)
        self.sync()

    def seed(self, path: str, spans: Iterable[Span], check: Callable[[], None], shift: int = 0) -> None:
        """Fill `spans` with the bytes that lie `shift` further on in another file."""
        self._copy(path, [Piece(start, end, 0, SEEDED) for start, end in spans], check, shift)

    def adopt(self, path: str, spans: Iterable[Span], adoption: Adoption | None) -> bool:
        """Make an unfinished file the partial, where a copy would cost too much.

        In the user's own file, all outside `spans` must be zeros: then `restore_adopted` can undo our writes.
        """
        if self._file is not None or not os.access(path, os.W_OK):
            return False
        self.journal.adoption = adoption
        self.journal.keep_only([Piece(start, end, 0, SEEDED) for start, end in spans])
        try:
            gate.give_up(path, gate.can_be_adopted, becomes=self.name.data)
        except OSError:
            self.journal.adoption = None
            self.journal.keep_only([])
            return False
        self._file, self._borrowed_from = disk.File(self.name.data, writable=True), path
        return True

    def restore_adopted(self, path: str, length: int, check: Callable[[], None]) -> None:
        """Write the user's file to `path` as it was. From then on this is a partial like any other."""
        with disk.File(path, new=True) as copy:
            for start, end in self.journal.seeded().within(0, length):
                copy.copy_from(self.file, start, end, check)
            copy.truncate(length)
            copy.sync()
        self.journal.adoption = None
        self.journal.keep_only(self.journal.pieces)

    def trim(self) -> None:
        if self.file.size() > self.size:
            self.file.truncate(self.size)

    def create(self) -> None:
        self._file = self._file or disk.File(self.name.data, new=True)

    def cut_at(self, offset: int) -> None:
        """Give back the space from here on. A journal's entries do not count beyond its file's end."""
        if self.file.size() > offset and not self.journal.adoption:
            self.file.truncate(offset)

    def writer(self, origin: int) -> Write:
        """A function that writes one connection's bytes, and notes them in the journal."""
        record = self.recorder(origin)

        def write(offset: int, data: memoryview) -> None:
            self._borrowed_from = None
            with self._writing:
                self.file.write_at(offset, data)
            self.unsynced += len(data)
            record(offset, data)

        return write

    def recorder(self, origin: int) -> Write:
        """Notes writes in the journal. Consecutive ones grow one piece, so a slow link does not bloat it."""
        piece: Piece | None = None
        checksum = xxhash.xxh3_64()

        def record(offset: int, data: memoryview) -> None:
            nonlocal piece
            if piece is None or piece.end != offset or offset + len(data) - piece.start > _LARGEST_PIECE:
                piece = Piece(offset, offset, 0, origin)
                checksum.reset()
            checksum.update(data)
            piece.end, piece.checksum = offset + len(data), checksum.intdigest()
            # A file that arrives in one write needs no journal.
            self.journal.note(piece, on_disk=len(data) < self.size)

        return record

    def differing(self, pieces: Iterable[Piece], check: Callable[[], None]) -> list[Piece]:
        """The pieces whose bytes on disk are not the ones that arrived."""
        found = []
        for piece in pieces:
            check()
            if piece.origin != SEEDED:
                data = self.file.read_at(piece.start, min(piece.end - piece.start, _LARGEST_PIECE))
                if xxhash.xxh3_64_intdigest(data) != piece.checksum:
                    found.append(piece)
        return found

    def forget(self, spans: RangeSet) -> None:
        self.journal.keep_only([rest for piece in self.journal.pieces for rest in _outside(piece, spans)])

    def sync(self) -> None:
        with self._syncing:
            if self._file:
                self.unsynced = 0
                self._file.sync()

    def close(self) -> None:
        with self._syncing:
            self.journal.close()
            file, self._file = self._file, None
            if file:
                file.close()

    def shelve(self) -> None:
        """Leave the bytes for a later run. A file that we adopted and never touched goes back where it was."""
        self.close()
        with contextlib.suppress(OSError):
            if self._borrowed_from and not os.path.lexists(self._borrowed_from):
                gate.give_up(self.name.data, gate.is_own_partial, becomes=self._borrowed_from)
                self.name.remove()
            elif self.journal.pieces or self.journal.adoption:
                gate.give_up(self.name.data, gate.is_own_partial, becomes=self.name._replace(owner=IDLE).data)
            else:
                self.name.remove()

    def _take_by_rename(self, old: PartName) -> bool:
        mine = old._replace(owner=self.name.owner)
        try:
            found = os.lstat(old.data)
            if found.st_nlink > 1 or os.path.islink(old.data) or not os.access(old.data, os.W_OK):
                return False
            if old.may_be_users() and not old.adoption():
                return False
            disk.File(old.data, writable=True).close()
            gate.give_up(old.data, gate.is_own_partial, becomes=mine.data)
        except OSError:
            return False
        self.name, self._file = mine, disk.File(mine.data, writable=True)
        self.journal = mine.read_journal(self.size, Journal(mine.journal))
        return True

    def _take_by_moving(self, old: PartName, check: Callable[[], None]) -> bool:
        """Copy from the end, and cut off what is copied, so that the disk never holds the bytes twice.

        The rename comes first: a writer that is alive may have hashed those bytes, and must not find its file again.
        """
        moving = old._replace(owner=_MOVING)
        try:
            if os.lstat(old.data).st_nlink > 1 or os.path.islink(old.data):
                return False
            source = disk.File(old.data, writable=True)
        except OSError:
            return False
        with source:
            try:
                if old != moving:
                    gate.give_up(old.data, gate.is_own_partial, becomes=moving.data)
            except OSError:
                return False
            self.create()
            pieces = moving.read_journal(self.size, Journal(moving.journal)).pieces
            held, parts = self.held(), [part for piece in pieces for part in _in_steps(piece)]
            parts = sorted((rest for part in parts for rest in _outside(part, held)), key=lambda part: -part.end)
            for part in parts:
                if source.size() > part.end:
                    source.truncate(part.end)
                self._copy_piece(source, part, held, check)
        moving.remove()
        return True

    def _copy_piece(
        self, source: disk.File, piece: Piece, held: RangeSet, check: Callable[[], None], shift: int = 0
    ) -> bool:
        if held and self.journal.adoption and piece.origin == SEEDED:
            self._fill_hole(source, piece, check, shift)
            return True
        end = self.file.copy_from(source, piece.start, min(piece.end, self.size), check, shift)
        if end > piece.start:
            self.unsynced += end - piece.start
            self.journal.note(Piece(piece.start, end, piece.checksum, piece.origin if end == piece.end else SEEDED))
        return end == piece.end

    def _copy(self, path: str, pieces: list[Piece], check: Callable[[], None], shift: int = 0) -> bool:
        """Returns whether all the pieces could be read."""
        held, is_whole = self.held(), True
        try:
            source = disk.File(path)
        except OSError:
            return False  # gone or unreadable: the network has the same bytes
        with source:
            self.create()
            for piece in (rest for whole in pieces for rest in _outside(whole, held)):
                is_whole &= self._copy_piece(source, piece, held, check, shift)
        return is_whole

    def _fill_hole(self, source: disk.File, piece: Piece, check: Callable[[], None], shift: int) -> None:
        """Copy a piece into an adopted file, with a checksum, since there only the user's bytes may count as seeded."""
        write, end = self.writer(EARLIER_RUN), min(piece.end, self.size)
        for offset in range(piece.start, end, BLOCK):
            check()
            if data := source.read_at(offset + shift, min(BLOCK, end - offset)):
                write(offset, memoryview(data))


def _in_steps(piece: Piece) -> list[Piece]:
    """Cut a piece into parts of at most `_LARGEST_PIECE`. One with a checksum is never longer than that."""
    if piece.origin != SEEDED:
        return [piece]
    starts = range(piece.start, piece.end, _LARGEST_PIECE)
    return [Piece(start, min(start + _LARGEST_PIECE, piece.end), 0, SEEDED) for start in starts]


def _outside(piece: Piece, spans: RangeSet) -> list[Piece]:
    """What is left of a piece without `spans`. A checksum does not hold for a part."""
    overlaps = list(spans.within(piece.start, piece.end))
    if not overlaps:
        return [piece]
    return [Piece(start, end, 0, SEEDED) for start, end in RangeSet([(piece.start, piece.end)]).without(overlaps)]

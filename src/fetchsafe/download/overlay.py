"""A partial that lies over the file that it is to replace, and stores only the stretches that differ from that file.

The engine fetches into it as into any other, so retries, mirrors and recovery all apply. Reading it gives the old file
with the stretches laid over it, and that is what the digest proves. The old file is only ever read.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable

import xxhash

from fetchsafe.core.blocks import differing_sectors, looks_tuned, rewritten_bytes
from fetchsafe.core.ranges import RangeSet, Span
from fetchsafe.core.units import KIB
from fetchsafe.stores import disk, gate
from fetchsafe.stores.aside import in_blocks
from fetchsafe.stores.state.partial import EARLIER_RUN, SEEDED, Journal, Partial, Piece, Write

# Short stretches stay in memory: without sparse files, a byte far into a partial takes all the space before it.
_SHORT = 64 * KIB
_MOST_SHORT = 256


def journal_path(partials: str, key: str, old: str) -> str:
    """Where an interrupted comparison has noted how far it came."""
    return disk.under(
        partials, f"{key}.{xxhash.xxh3_64_hexdigest(os.fsencode(os.path.relpath(old, partials)))}.journal"
    )


class Overlay(Partial):
    """`store` is an ordinary partial, which takes the long stretches. A later download goes on from it."""

    def __init__(self, store: Partial, old: str, limit: int, *, may_be_tuned: bool) -> None:
        self.store, self.limit, self._may_be_tuned = store, limit, may_be_tuned
        self.old = disk.File(old)
        self.old_size = self.old.size()
        super().__init__(store.name.folder, store.name.key, store.size, store.name.owner)
        self.name = store.name
        self.journal = Journal(journal_path(self.name.folder, self.name.key, old))
        self.short: dict[int, bytes] = {}
        """The stretches that are in memory, by their offsets."""
        self.stored = RangeSet()
        """The stretches that are in the store."""
        self.rewritten: dict[Span, int] = {}
        """For each sector in which the old file differs other than by zeros: in how many bytes. Tuned weights
        count as more than the limit."""
        self.excess: Piece | None = None
        """The write that took the rewritten bytes past the limit. It and all later ones are dropped."""
        self._rewritten_total = 0
        self._lock = threading.Lock()
        self._file = _View(self)

    def resume_comparison(self, check: Callable[[], None]) -> None:
        """Take up what earlier runs stored, and what they found the old file to have right."""
        earlier = Journal(self.journal.path)
        earlier.load(earlier.path, self.size)
        for piece in list(self.store.journal.pieces):
            for start, end in in_blocks([(piece.start, min(piece.end, self.old_size))]):
                check()
                self._compare(start, self.store.file.read_at(start, end - start), EARLIER_RUN)
            self.stored.add(piece.start, piece.end)
            self.journal.note(Piece(piece.start, piece.end, piece.checksum, piece.origin), on_disk=False)
        agreed = [p for p in earlier.pieces if p.origin != SEEDED and not any(self.stored.within(p.start, p.end))]
        lost = set(self.differing(agreed, check))
        self.journal.keep_only(self.journal.pieces + [piece for piece in agreed if piece not in lost])

    def assume_right(self, spans: Iterable[Span]) -> None:
        """Take these parts of the old file as they are. The digest decides."""
        held, end = self.held(), min(self.size, self.old_size)
        for span in RangeSet(spans).without(held).within(0, end):
            self.journal.note(Piece(*span, 0, SEEDED))

    def seed(self, path: str, spans: Iterable[Span], check: Callable[[], None], shift: int = 0) -> None:
        write = self.writer(EARLIER_RUN)
        try:
            source = disk.File(path)
        except OSError:
            return  # gone or unreadable: the network has the same bytes
        with source:
            for start, end in in_blocks(list(RangeSet(spans).without(self.held()))):
                check()
                if self.excess or not (data := source.read_at(start + shift, end - start)):
                    break
                write(start, memoryview(data))

    def writer(self, origin: int) -> Write:
        record, store = self.recorder(origin), self.store.writer(origin)

        def write(offset: int, data: memoryview) -> None:
            differing = self._compare(offset, bytes(data), origin)
            if self.excess:
                return
            for start, end in differing:
                part = data[start - offset : end - offset]
                if end - start <= _SHORT and end <= self.old_size and len(self.short) < _MOST_SHORT:
                    with self._lock:
                        self.short[start] = bytes(part)
                else:
                    store(start, part)
                    self.unsynced += end - start
                    with self._lock:
                        self.stored.add(start, end)
            record(offset, data)

        return write

    def _compare(self, offset: int, right: bytes, origin: int) -> RangeSet:
        """Count the rewritten bytes, and return the stretches that the old file has wrong or lacks."""
        old = self.old.read_at(offset, len(right))
        if old == bytes(len(old)) and old != right:
            return RangeSet([(offset, offset + len(right))])
        differing = RangeSet([(offset + len(old), offset + len(right))])
        for start, end in differing_sectors(old, right, offset):
            differing.add(offset + start, offset + end)
            if count := rewritten_bytes(old[start:end], right[start:end]):
                if self._may_be_tuned and looks_tuned(old[start:end], right[start:end]):
                    count = self.limit + 1
                with self._lock:
                    span = offset + start, offset + end
                    self._rewritten_total += count - self.rewritten.get(span, 0)
                    self.rewritten[span] = count
                    if self._rewritten_total > self.limit:
                        self.excess = self.excess or Piece(offset, offset + len(right), 0, origin)
                        break
        return differing

    def retract(self) -> None:
        """Drop the stretches that counted as rewritten, so that they can be fetched from another source."""
        doubted = RangeSet(self.rewritten)
        pieces = [(p.start, p.end) for p in self.journal.pieces if any(doubted.within(p.start, p.end))]
        self.forget(RangeSet([*doubted, *pieces]))
        self.excess = None

    def forget(self, spans: RangeSet) -> None:
        super().forget(spans)
        self.store.forget(spans)
        with self._lock:
            self.stored = self.stored.without(spans)
            self.short = {
                start: data[start - at : end - at]
                for at, data in self.short.items()
                for start, end in RangeSet([(at, at + len(data))]).without(spans.within(at, at + len(data)))
            }
            self.rewritten = {
                span: count for span, count in self.rewritten.items() if list(spans.within(*span)) != [span]
            }
            self._rewritten_total = sum(self.rewritten.values())

    def stretches(self) -> RangeSet:
        """All that is laid over the old file."""
        return RangeSet([*self.stored, *((start, start + len(data)) for start, data in self.short.items())])

    def read_into(self, offset: int, buffer: memoryview) -> int:
        stop = max(min(offset + len(buffer), self.size), offset)
        filled = self.old.read_into(offset, buffer[: stop - offset])
        buffer[filled : stop - offset] = bytes(stop - offset - filled)
        with self._lock:
            stored, short = list(self.stored.within(offset, stop)), list(self.short.items())
        for start, end in stored:
            self.store.file.read_into(start, buffer[start - offset : end - offset])
        for at, data in short:
            if (start := max(at, offset)) < (end := min(at + len(data), stop)):
                buffer[start - offset : end - offset] = data[start - at : end - at]
        return stop - offset

    def trim(self) -> None:
        self.store.trim()

    def sync(self) -> None:
        self.unsynced = 0
        self.store.sync()

    def close(self) -> None:
        super().close()
        self.old.close()

    def shelve(self) -> None:
        self.close()
        self.store.shelve()

    def discard(self) -> None:
        """Remove all that was stored, unless the store is a user's file that an earlier run adopted."""
        if not self.store.journal.adoption:
            self.store.journal.pieces = []
        self.shelve()
        with contextlib.suppress(OSError):
            gate.give_up(self.journal.path, gate.is_bookkeeping)


class _View(disk.File):
    """An overlay as a file to read."""

    def __init__(self, overlay: Overlay) -> None:
        self._fd, self.path, self._overlay = -1, overlay.old.path, overlay

    def size(self) -> int:
        return self._overlay.size

    def read_into(self, offset: int, buffer: memoryview) -> int:
        return self._overlay.read_into(offset, buffer)

    def begin_sync(self) -> None:
        """The overlay syncs its store."""

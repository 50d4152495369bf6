"""Finishes a file in the order that makes exit 0 a proof: data, sync, digest of what is on disk, rename.

The cheap explanations come first: bytes that changed on disk, then holes. A file that was continued is then doubted in
two parts, the new and the old. Last, a source is blamed, by fetching the whole file from one source at a time.
"""

import contextlib
import errno
import os
import time
from collections.abc import Callable
from functools import partial

import anyio
import anyio.abc

from fetchsafe.core.blocks import BLOCK, zero_runs
from fetchsafe.core.errors import DiskError, IntegrityError
from fetchsafe.core.faults import Fault
from fetchsafe.core.ranges import RangeSet
from fetchsafe.core.units import KIB, MIB, human_size
from fetchsafe.download.overlay import Overlay
from fetchsafe.download.publisher import Publisher, keep_adopted
from fetchsafe.download.scheduling.leases import Standing
from fetchsafe.download.scheduling.scheduler import Scheduler
from fetchsafe.download.task import OpenTask
from fetchsafe.formats.standins import identify
from fetchsafe.runtime.monitor import Monitor
from fetchsafe.runtime.workers import Batcher, workers
from fetchsafe.sources.protocols import ByteSource
from fetchsafe.stores import disk
from fetchsafe.stores.destination import Destination
from fetchsafe.stores.hashing import RunningHash
from fetchsafe.stores.lanes import FEWEST_FILES, HashQueue, hash_together, suits_lanes
from fetchsafe.stores.state.partial import spans_of, written_parts

TRIES = 3
_MOST_LOCAL_REMEDIES = 8
_DEAR = 4
_RESOLVE = "resolve, in place of a URL from a batch"


def partly_wrong(file: OpenTask, trusted: dict[int, Standing], check: Callable[[], None]) -> RangeSet | None:
    """Bytes to fetch again before the whole file is doubted. `trusted` are the live sources not known to lie."""
    partial, pieces = file.partial, file.partial.journal.pieces
    if changed := partial.differing(pieces, check):
        if file.mismatches > _MOST_LOCAL_REMEDIES:
            detail = "the disk keeps returning other bytes than were written"
            raise Fault("disk", detail, hint="test the disk and the memory", error=DiskError)
        return spans_of(changed)

    def first_time(remedy: str) -> bool:
        is_new = remedy not in file.remedies_tried
        file.remedies_tried.add(remedy)
        return is_new

    def read_at(offset: int, length: int) -> bytes:
        check()
        return partial.file.read_at(offset, length)

    seeded = partial.journal.seeded()
    inherited = spans_of([piece for piece in pieces if piece.origin < 0])
    fetched = [piece for piece in pieces if piece.origin >= 0]
    if seeded and file.task.predecessor:
        return seeded  # samples prove nothing, so they are doubted before any source
    if seeded and first_time("holes") and (holes := zero_runs(read_at, seeded)):
        # `zero_runs` joins runs across short stretches of data. In an adopted file, those may be the user's work.
        return holes.without(written_parts(partial.file, holes, check)) if partial.journal.adoption else holes
    by_batch = [piece for piece in fetched if piece.origin == file.task.batch_source]
    if by_batch and by_batch[0].origin in trusted and first_time(_RESOLVE):
        # The same source is asked again, which now resolves the file. It is blamed only for what that brings.
        file.only, file.fallbacks = by_batch[0].origin, list(trusted)
        return spans_of(by_batch)
    # Seeds are unproven, so they are fetched again first, unless they far outweigh the new bytes.
    # An earlier run's bytes are trusted as much as new ones.
    new_bytes = spans_of(fetched).total
    if new_bytes * _DEAR <= inherited.total if seeded else new_bytes < inherited.total * _DEAR:
        best = min(trusted.values(), default=None)
        order = sorted(trusted, key=lambda index: all(piece.origin == index for piece in fetched))
        for source in (index for index in order if trusted[index] == best):
            if fetched and first_time(f"the new part, from source {source}"):
                dropped = [piece for piece in fetched if piece.origin != source] or fetched
                file.dropped += dropped
                file.only, file.fallbacks = source, order
                return spans_of(dropped)
    return seeded or inherited or None


def next_source(file: OpenTask, viable: dict[int, Standing], distrusted: set[int], names: list[str]) -> RangeSet:
    """Choose the one source to try next, and return the bytes to drop. Raises when all have had their tries."""
    pieces = file.partial.journal.pieces
    origins = {piece.origin for piece in pieces}
    if len(origins) == 1:
        file.wrong_digests[min(origins)].append(file.hash.result())
    tries = file.wrong_digests
    order = [source for source in viable if len(tries[source]) < TRIES]
    order.sort(key=lambda source: (len(tries[source]), source in distrusted, source not in origins))
    best = min(order, key=viable.__getitem__, default=None)
    # A try that mixes sources counts against none of them: one before each is pinned, and one if its pin moves.
    most_mismatches = _MOST_LOCAL_REMEDIES + (TRIES + 2) * len(file.routes)
    if best is None or not origins or file.mismatches > most_mismatches:
        raise _verdict(file, names)

    if origins & distrusted and origins - distrusted:
        dropped = [piece for piece in pieces if piece.origin in distrusted]
    else:
        dropped = [piece for piece in pieces if piece.origin != best or len(origins) == 1]
    file.dropped += dropped
    file.only, file.fallbacks = best, order
    # The last try sends no Range at all, which defeats a proxy that lies about ranges in any way.
    file.in_one_piece = len(tries[best]) == TRIES - 1
    return spans_of(dropped)


def _verdict(file: OpenTask, names: list[str]) -> Fault:
    digests = max(file.wrong_digests.values(), key=len, default=[])
    stand_in = identify(file.partial.file.read_at(0, 4 * KIB), file.size)
    what = f"wrong bytes ({stand_in.detail})" if stand_in else "wrong bytes"
    if senders := [names[source] for source, seen in sorted(file.wrong_digests.items()) if seen]:
        what += f" from {' and '.join(senders)}"
    if len(set(digests)) < len(digests) or not digests:
        detail = f"{what}: they are the same on every try, so the source's copy is bad"
        hint = "fetch it from another source, with --mirror or --endpoint"
    elif len(digests) == 1:
        detail, hint = f"{what}, and no source is left to ask again", "run the same command again"
    else:
        detail = f"{what}: they vary from try to try, so the network or this machine's hardware corrupts data"
        hint = "try another network or proxy, and test this machine's memory"
    return Fault("wrong-bytes", detail, hint=hint, error=IntegrityError)


_SYNCED_TOGETHER = MIB
_SYNC_EVERY = 32 * MIB
_MOST_LANES = 32
_STOPS_EVERYTHING = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO)


class Finisher:
    """Takes the files that have left the schedule, and ends each in one of three ways.

    `on_mismatch` gets a file that lacks bytes again, `on_taken` one whose partial another process has taken over, and
    `on_end` one that is published, has been compared, or has failed.
    """

    def __init__(
        self,
        group: anyio.abc.TaskGroup,
        scheduler: Scheduler,
        sources: list[ByteSource],
        destination: Destination,
        monitor: Monitor,
        check: Callable[[], None],
        *,
        small: int,
        on_mismatch: Callable[[OpenTask], None],
        on_taken: Callable[[OpenTask], None],
        on_end: Callable[[OpenTask], None],
    ) -> None:
        self._group, self._scheduler, self._sources = group, scheduler, sources
        self._destination, self._monitor, self._check, self._small = destination, monitor, check, small
        self._on_mismatch, self._on_taken, self._on_end = on_mismatch, on_taken, on_end
        self._publisher = Publisher(destination, check)
        self._workers = workers()
        self._unhashed: set[OpenTask] = set()
        """Files that have arrived whole, could go into vector lanes, and wait for their digest."""
        self._queue: HashQueue[OpenTask] = HashQueue(self._workers.limit("hash"), _MOST_LANES)
        self._batches: Batcher[OpenTask] = Batcher(group, self._finish_all, lambda: bool(scheduler.leases))
        self.wrong_senders: dict[int, str] = {}
        """Sources that were shown to send wrong bytes, each with a file that it happened in."""

    def follow(self, file: OpenTask) -> None:
        """Hash a growing file while its bytes are in the page cache, and write it back, so that little is left."""
        if file.comparison:
            file.comparison.follow()
        if not file.hashing and self._hashable(file) - file.hash.position >= BLOCK:
            file.hashing = anyio.Event()
            self._group.start_soon(self._hash_front, file, file.hashing)
        if not file.syncing and file.partial.unsynced >= _SYNC_EVERY:
            file.syncing = anyio.Event()
            self._group.start_soon(self._sync_ahead, file, file.syncing)

    def finish(self, file: OpenTask) -> None:
        if suits_lanes(file.task.entry) and not (file.failure or file.comparison or file.mismatches):
            self._unhashed.add(file)
        if file.size >= _SYNCED_TOGETHER:
            self._group.start_soon(self._finish_all, [file])
        else:
            self._batches.add(file)

    @staticmethod
    def _hashable(file: OpenTask) -> int:
        """The last block is read after the sync."""
        return min(file.held.front(), file.size - 1)

    async def _hash_front(self, file: OpenTask, ended: anyio.Event) -> None:
        before = -1
        while before < file.hash.position <= (front := self._hashable(file)) - BLOCK and not self._is_piled_up(file):
            before = file.hash.position
            await self._workers.run("hash", partial(self._hash, file, front))
        file.hashing = None
        ended.set()

    def _hash(self, file: OpenTask, limit: int) -> None:
        file.hash.advance(file.partial.file, limit, lambda _: self._check())

    def _is_piled_up(self, file: OpenTask) -> bool:
        """Whether hashing has fallen so far behind the link that this file may be quicker beside others."""
        return file in self._unhashed and len(self._unhashed) >= FEWEST_FILES

    async def _hash_in_turn(self, file: OpenTask) -> None:
        """Queue a synced file, and hash whichever files are next. Another turn may be the one that takes this file."""
        file.hashing = ended = anyio.Event()
        self._queue.add(file, file.size, file.hash.position)
        for each in await self._workers.run("hash", self._hash_from_queue):
            assert each.hashing
            each.hashing.set()
            each.hashing = None
        await ended.wait()

    def _hash_from_queue(self) -> list[OpenTask]:
        """A file that fails or differs here is left to hashlib, when it is about to be published."""
        bytes_left = self._scheduler.backlog + sum(file.size - file.hash.position for file in self._unhashed.copy())
        with self._queue.taking(bytes_left) as files, contextlib.suppress(OSError):
            if files[1:]:
                paths = [(file.partial.name.data, file.size) for file in files]
                for file, result in zip(files, hash_together(paths, lambda *_: self._check()), strict=True):
                    if result and result[0] == file.task.entry.digest.hex:
                        file.hash.conclude(*result)
            elif files:
                self._hash(files[0], files[0].size)
        return files

    async def _sync_ahead(self, file: OpenTask, ended: anyio.Event) -> None:
        await self._workers.run("sync", file.partial.sync)
        file.syncing = None
        ended.set()

    async def _finish_all(self, files: list[OpenTask]) -> None:
        errors = await self._workers.run("sync", partial(_sync, [file for file in files if not file.failure]))
        for file in files:
            while busy := file.hashing or file.syncing:
                await busy.wait()
            if self._is_piled_up(file) and file not in errors and file.size - file.hash.position > BLOCK:
                await self._hash_in_turn(file)
            self._unhashed.discard(file)
            await self._finish(file, errors.get(file))

    async def _finish(self, file: OpenTask, sync_error: OSError | None) -> None:
        was_taken = False
        try:
            if sync_error:
                raise sync_error
            if not file.failure:
                if isinstance(file.partial, Overlay) and (file.partial.excess or not file.complete):
                    await self._go_on_comparing(file, file.partial)
                elif await self._publish_if_right(file):
                    self._on_end(file)
                else:
                    await self._drop_wrong_bytes(file)
                    self._on_mismatch(file)
                return
        except Fault as fault:
            file.failure = fault
        except (OSError, DiskError) as error:
            if isinstance(error, OSError) and error.errno in _STOPS_EVERYTHING:
                raise
            # A process that thought us dead has taken the partial: look again at what it has done.
            was_taken = isinstance(error, FileNotFoundError) and not os.path.lexists(file.partial.name.data)
            cause = disk.disk_error(error, self._destination.root) if isinstance(error, OSError) else error
            file.failure = Fault("disk", cause.message, hint=cause.hint, error=DiskError)
        await self._workers.run_brief(partial(shelve, file))
        (self._on_taken if was_taken else self._on_end)(file)

    async def _go_on_comparing(self, file: OpenTask, overlay: Overlay) -> None:
        """After a look at the old file: take the next, or leave the file if too much of it differs."""
        assert file.comparison
        scheduler, now = self._scheduler, time.monotonic()
        at_hand = [index for index in scheduler.viable(file) if not any(scheduler.standing(file, index, now))]
        if not overlay.excess:
            file.comparison.next_look()
        elif not await self._workers.run("copy", partial(file.comparison.ask_again, at_hand)):
            file.task.needs[0].leave_as_differing()
            await self._workers.run("copy", overlay.discard)
            file.release()
            self._on_end(file)
            return
        self._on_mismatch(file)

    async def _publish_if_right(self, file: OpenTask) -> bool:
        wrong_senders: set[int] = set()

        def publish() -> bool:
            self._hash(file, file.size)
            if file.hash.result() != file.task.entry.digest.hex:
                os.lstat(file.partial.name.data)  # whoever takes a partial over empties it, and that is no mismatch
                return False
            if len(file.routes) > 1:
                wrong_senders.update(piece.origin for piece in file.partial.differing(file.dropped, self._check))
            if file.task.goal == "compare":
                _note_as_damage(file)
            else:
                self._publisher.publish(file)
            file.release()
            return True

        is_brief = file.size <= self._small and len(file.task.needs) == 1 and not file.task.needs[0].seen
        is_right = await (self._workers.run_brief(publish) if is_brief else self._workers.run("hash", publish))
        for source in wrong_senders:
            self.wrong_senders.setdefault(source, file.task.entry.path)
            self._scheduler.distrust(source)
        return is_right

    async def _drop_wrong_bytes(self, file: OpenTask) -> None:
        scheduler, now = self._scheduler, time.monotonic()
        file.mismatches += 1
        # Where nothing else decides, the source that has failed least is asked first.
        alive = sorted(scheduler.viable(file), key=lambda index: scheduler.sources[index].failures)
        viable = {index: scheduler.standing(file, index, now) for index in alive}
        tried_before = set(file.remedies_tried)
        wrong = await self._workers.run("hash", partial(self._forget_wrong, file, viable, set(self.wrong_senders)))
        file.hash = RunningHash(file.task.entry.digest, file.size)
        file.drop(wrong)
        if file.comparison:
            await self._workers.run("copy", file.comparison.begin)
        if _RESOLVE not in file.remedies_tried - tried_before:
            message = f"{file.task.entry.path}: the digest does not match; fetching {human_size(wrong.total)} again"
            self._monitor.say("retry", message)

    def _forget_wrong(self, file: OpenTask, viable: dict[int, Standing], distrusted: set[int]) -> RangeSet:
        trusted = {index: standing for index, standing in viable.items() if index not in distrusted}
        wrong = partly_wrong(file, trusted, self._check)
        if wrong is None:
            try:
                wrong = next_source(file, viable, distrusted, [source.name for source in self._sources])
            except Fault:
                file.partial.forget(RangeSet([(0, file.size)]))
                raise
        seeded = file.partial.journal.seeded()
        if seeded and not seeded.without(wrong):
            keep_adopted(self._destination, file.task, file.partial, self._check)
        file.partial.forget(wrong)
        return wrong


def _note_as_damage(file: OpenTask) -> None:
    """Call once the old file with its overlay has the right digest. Keeps the stretches for the task that mends it."""
    (need,), overlay = file.task.needs, file.partial
    assert need.old
    assert isinstance(overlay, Overlay)
    need.passed, need.old.short = need.seen, overlay.short
    need.old.agrees = overlay.stretches().gaps(file.size)
    overlay.shelve()


def shelve(file: OpenTask) -> None:
    """Leave a file's bytes for a later run."""
    file.partial.shelve()
    file.release()


def _sync(files: list[OpenTask]) -> dict[OpenTask, OSError]:
    errors = {}
    for file in files if len(files) > 1 else []:
        file.partial.file.begin_sync()
    for file in files:
        try:
            file.partial.trim()
            file.partial.sync()
        except OSError as error:
            errors[file] = error
    return errors

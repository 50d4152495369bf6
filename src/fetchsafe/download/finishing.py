"""Finishing a file, in the order that makes exit 0 a proof: data, sync, digest of what is on disk, rename."""

import errno
import os
import time
from collections.abc import Callable
from functools import partial

import anyio
import anyio.abc

from fetchsafe.core.blocks import BLOCK
from fetchsafe.core.errors import DiskError
from fetchsafe.core.faults import Fault
from fetchsafe.core.ranges import RangeSet
from fetchsafe.core.units import MIB, human_size
from fetchsafe.download import recovery
from fetchsafe.download.open_task import OpenTask
from fetchsafe.download.overlay import Overlay
from fetchsafe.download.publisher import Publisher, keep_adopted
from fetchsafe.download.scheduling.leases import Standing
from fetchsafe.download.scheduling.scheduler import Scheduler
from fetchsafe.download.task import EDITED, REWRITTEN
from fetchsafe.runtime.monitor import Monitor
from fetchsafe.runtime.workers import workers
from fetchsafe.sources.protocols import ByteSource
from fetchsafe.stores import disk
from fetchsafe.stores.destination import Destination
from fetchsafe.stores.hashing import RunningHash

_SYNCED_TOGETHER = MIB
_BATCH = 32
_BATCH_WAIT = 0.04
_SYNC_EVERY = 32 * MIB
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
        self._batch: list[OpenTask] = []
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
        if file.size >= _SYNCED_TOGETHER:
            self._group.start_soon(self._finish_all, [file])
            return
        if not 0 < len(self._batch) < _BATCH:
            self._batch = []
            self._group.start_soon(self._finish_batch, self._batch)
        self._batch.append(file)

    @staticmethod
    def _hashable(file: OpenTask) -> int:
        """The last block is read after the sync."""
        return min(file.held.front(), file.size - 1)

    async def _hash_front(self, file: OpenTask, ended: anyio.Event) -> None:
        before = -1
        while before < file.hash.position <= (front := self._hashable(file)) - BLOCK:
            before = file.hash.position
            await self._workers.run("hash", partial(self._hash, file, front))
        file.hashing = None
        ended.set()

    def _hash(self, file: OpenTask, limit: int) -> None:
        file.hash.advance(file.partial.file, limit, lambda _: self._check())

    async def _sync_ahead(self, file: OpenTask, ended: anyio.Event) -> None:
        await self._workers.run("sync", file.partial.sync)
        file.syncing = None
        ended.set()

    async def _finish_batch(self, batch: list[OpenTask]) -> None:
        if self._scheduler.leases:
            await anyio.sleep(_BATCH_WAIT)
        if self._batch is batch:
            self._batch = []
        await self._finish_all(batch)

    async def _finish_all(self, files: list[OpenTask]) -> None:
        errors = await self._workers.run("sync", partial(_sync, [file for file in files if not file.failure]))
        for file in files:
            while busy := file.hashing or file.syncing:
                await busy.wait()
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
            file.task.needs[0].left = REWRITTEN if overlay.limit else EDITED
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
        wrong = await self._workers.run("hash", partial(self._forget_wrong, file, viable, set(self.wrong_senders)))
        file.hash = RunningHash(file.task.entry.digest, file.size)
        file.drop(wrong)
        if file.comparison:
            await self._workers.run("copy", file.comparison.begin)
        message = f"{file.task.entry.path}: the digest does not match; fetching {human_size(wrong.total)} again"
        self._monitor.say("retry", message)

    def _forget_wrong(self, file: OpenTask, viable: dict[int, Standing], distrusted: set[int]) -> RangeSet:
        trusted = {index: standing for index, standing in viable.items() if index not in distrusted}
        wrong = recovery.partly_wrong(file, trusted, self._check)
        if wrong is None:
            try:
                wrong = recovery.next_source(file, viable, distrusted, [source.name for source in self._sources])
            except Fault:
                file.partial.forget(RangeSet([(0, file.size)]))
                raise
        seeded = file.partial.journal.seeded()
        if seeded and not seeded.without(wrong):
            keep_adopted(self._destination, file.task, file.partial, self._check)
        file.partial.forget(wrong)
        return wrong


def _note_as_damage(file: OpenTask) -> None:
    """The old file with the stretches laid over it has the right digest. They wait for the task that mends it."""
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

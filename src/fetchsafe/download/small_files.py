"""The short way for new, small files, where there are many: one request each, and then to the disk in batches.

A file is hashed in memory and written once, and needs no lease, journal or lock. Processes that share a disk divide the
files in groups, by the first digits of their digests, with one claim for a group. Whatever is not plain sailing sends
the file the long way, with the bytes that came and the fault that struck, so retries and blame keep their one home.
"""

import contextlib
import os
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import anyio.abc

from fetchsafe.core.errors import DiskError
from fetchsafe.core.faults import Fault
from fetchsafe.download.opening import Busy
from fetchsafe.download.publisher import Publisher
from fetchsafe.download.receiving import Receiver
from fetchsafe.download.scheduling.scheduler import Scheduler
from fetchsafe.download.task import Task
from fetchsafe.runtime.tuning import Tuning
from fetchsafe.runtime.workers import Batcher, workers
from fetchsafe.stores import disk, gate
from fetchsafe.stores.destination import Destination
from fetchsafe.stores.state.claims import Claims
from fetchsafe.stores.state.partial import PartName


class Setback(NamedTuple):
    """Why a file left the short way."""

    source: int
    fault: Fault
    began: float


def fitting_tasks(tasks: list[Task], tuning: Tuning) -> set[Task]:
    """The tasks that may take the short way. With only a few, it would save nothing."""
    small = {task for task in tasks if 0 < task.to_fetch == task.entry.size <= tuning.small_file and _is_new(task)}
    return small if len(small) >= tuning.many_small_files else set()


def _is_new(task: Task) -> bool:
    (need, *others) = task.needs
    return task.goal == "replace" and not (others or need.seen or task.seeds or task.from_scratch)


class SmallFiles:
    """Fetches the `tasks` that the engine offers. `on_end` gets each batch, published or refused by the disk."""

    def __init__(
        self,
        group: anyio.abc.TaskGroup,
        tasks: set[Task],
        scheduler: Scheduler,
        receiver: Receiver,
        destination: Destination,
        claims: Claims,
        check: Callable[[], None],
        *,
        on_end: Callable[[list[Task]], None],
    ) -> None:
        self._tasks, self._scheduler, self._receiver = tasks, scheduler, receiver
        self._destination, self._claims = destination, claims
        self._on_end = on_end
        self._publisher, self._workers = Publisher(destination, check), workers()
        self._partial_id = os.urandom(4).hex()
        self._members: Counter[str] = Counter()
        """For each group that we have claimed, how many of its files are on their way."""
        self._busy: Counter[int] = Counter()
        """The requests that are out, by source."""
        self._batches: Batcher[Task] = Batcher(group, self._publish, lambda: bool(self._busy.total()))
        self._is_closed = False
        """Since the last setback, no file has shown that all is well again."""
        self._is_shared = False
        """Another process has been seen to fetch these files too."""
        self.written: dict[Task, disk.File] = {}
        """The files that wait for their batch."""
        self.setbacks: dict[Task, Setback] = {}

    def reopen(self) -> None:
        """Call when a small file has come promptly by the long way."""
        self._is_closed = False

    async def fetch(self, task: Task) -> bool:
        """Returns False if the task has to go the long way. Raises Busy if another process is at work on its group."""
        if task not in self._tasks or self._is_closed:
            return False
        began = time.monotonic()
        source = min(self._scheduler.untroubled(began), key=self._busy.__getitem__, default=None)
        if source is None:
            return False
        self._join_group(task)
        self._tasks.remove(task)
        if not (self._is_shared and _has_appeared(task)) and (data := await self._receive(task, source, began)):
            try:
                await self._workers.run_brief(partial(self._write, task, data))
                self._batches.add(task)
                return True
            except OSError:
                task.head_start = source, data
        self._forget(task)
        return False

    def close(self) -> None:
        """Call when the engine has stopped. The files of the last moment are fetched again by the next run."""
        for task in list(self.written):
            self._forget(task)
        for key in self._members:
            self._claims.release(key)

    def _join_group(self, task: Task) -> None:
        key = _group_of(task)
        if key not in self._members:
            if holder := self._claims.take(key):
                self._is_shared = True
                raise Busy(holder.label)
            self._is_shared = self._is_shared or _has_appeared(task)
        self._members[key] += 1

    def _leave_group(self, task: Task) -> None:
        self._members[key := _group_of(task)] -= 1
        if not self._members[key]:
            del self._members[key]
            self._claims.release(key)

    async def _receive(self, task: Task, source: int, began: float) -> bytes | None:
        """The file's verified bytes, or None."""
        entry = task.entry
        self._busy[source] += 1
        data, fault = await self._receiver.read_whole(entry, source)
        self._busy[source] -= 1
        task.fetched += len(data)
        hasher = entry.digest.hasher(entry.size)
        hasher.update(data)
        if hasher.hexdigest() == entry.digest.hex:
            self._scheduler.delivered_whole(source, time.monotonic() - began)
            return data
        self._is_closed, task.head_start = True, (source, data)
        if fault:
            self.setbacks[task] = Setback(source, fault, began)
        return None

    def _write(self, task: Task, data: bytes) -> None:
        name = PartName(self._destination.partials, task.entry.digest.hex, self._partial_id, self._claims.owner)
        self.written[task] = file = disk.File(name.data, new=True)
        file.write_at(0, data)

    async def _publish(self, batch: list[Task]) -> None:
        errors = await self._workers.run("sync", partial(disk.sync_all, [self.written[task] for task in batch]))
        with self._destination.stamps.together():
            for task in batch:
                if (file := self.written[task]) not in errors:
                    with contextlib.suppress(OSError, DiskError):
                        await self._workers.run_brief(partial(self._place, file, task))
                self._forget(task)
        self._on_end(batch)

    def _place(self, file: disk.File, task: Task) -> None:
        file.close()  # Windows cannot rename an open file
        self._publisher.place(file.path, task.needs[0])

    def _forget(self, task: Task) -> None:
        """End a task's time on the short way. What the disk has refused here, the long way meets again and reports."""
        self._leave_group(task)
        if (file := self.written.pop(task, None)) and not task.needs[0].met:
            with contextlib.suppress(OSError):
                file.close()
                gate.give_up(file.path, gate.is_own_partial)


def _has_appeared(task: Task) -> bool:
    return os.path.lexists(task.needs[0].home)


def _group_of(task: Task) -> str:
    return f"small-{task.entry.digest.hex[:2]}"

"""The short way for new, small files, where there are many: one request each, and then to the disk in batches.

A file is hashed in memory and written once, and needs no lease, journal or lock. Processes that share a disk divide the
files in groups, by the first digits of their digests, with one claim for a group. Whatever is not plain sailing sends
the file the long way, with the bytes that came and the fault that struck, so retries and blame keep their one home.
"""

import contextlib
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import anyio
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
    has_bytes_here = need.seen or task.seeds or task.has_partials
    return task.goal == "replace" and not (others or has_bytes_here or need.waits or task.from_scratch)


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
        self._members: dict[str, set[Task]] = {}
        """For each group that we have claimed, the files that are on their way."""
        self._changing: dict[str, anyio.Event] = {}
        """While a group's claim is taken or released, the event that marks the end of that."""
        self._busy: Counter[int] = Counter()
        """The requests that are out, by source."""
        self._batches: Batcher[Task] = Batcher(group, self._publish, lambda: bool(self._busy.total()))
        self._is_closed = False
        """Since the last setback, no file has shown that all is well again."""
        self.written: dict[Task, disk.File] = {}
        """The files that wait for their batch."""
        self.setbacks: dict[Task, Setback] = {}

    @property
    def bytes_held(self) -> int:
        """What has arrived of the files that are on their way."""
        return sum(min(task.fetched, task.entry.size) for tasks in self._members.values() for task in tasks)

    def reopen(self) -> None:
        """Call when a small file has come promptly by the long way."""
        self._is_closed = False

    async def fetch(self, task: Task) -> bool:
        """Returns False if the task has to go the long way. Raises Busy if another process is at work on its group."""
        if task not in self._tasks or self._is_closed:
            return False
        if not (sources := self._scheduler.untroubled(time.monotonic())):
            return False
        if (key := _group_of(task)) in self._changing or key not in self._members:
            await self._claim_group(key, task)
        self._members[key].add(task)
        self._tasks.remove(task)
        # Another process may have fetched it since the plan was made.
        is_here = await self._workers.run_brief(partial(os.path.lexists, task.needs[0].home))
        source = min(sources, key=self._busy.__getitem__)
        if not is_here and (data := await self._receive(task, source)):
            try:
                await self._workers.run_brief(partial(self._write, task, data))
                self._batches.add(task)
                return True
            except OSError:
                task.head_start = source, data
        self._discard(task)
        await self._leave_groups([task])
        return False

    def close(self) -> None:
        """Call when the engine has stopped. The files of the last moment are fetched again by the next run."""
        for task in list(self.written):
            self._discard(task)
        for key in self._members:
            self._claims.release(key)

    async def _claim_group(self, key: str, task: Task) -> None:
        while changing := self._changing.get(key):
            await changing.wait()
        if key in self._members:
            return
        with self._change_of(key):
            if holder := await self._workers.run_brief(partial(self._claims.take, key)):
                raise Busy(holder.label)
            self._members[key] = {task}

    async def _leave_groups(self, tasks: list[Task]) -> None:
        """All the tasks leave before anything is awaited, so that no progress report counts one twice."""
        keys = [_group_of(task) for task in tasks]
        for key, task in zip(keys, tasks, strict=True):
            self._members[key].remove(task)
        for key in keys:
            if key in self._members and not (self._members[key] or key in self._changing):
                with self._change_of(key):
                    await self._workers.run_brief(partial(self._claims.release, key))
                    del self._members[key]

    @contextlib.contextmanager
    def _change_of(self, key: str) -> Iterator[None]:
        """On a slow disk a thread takes or releases a claim, and the group's other files wait for that."""
        self._changing[key] = anyio.Event()
        try:
            yield
        finally:
            self._changing.pop(key).set()

    async def _receive(self, task: Task, source: int) -> bytes | None:
        """The file's verified bytes, or None."""
        entry, began = task.entry, time.monotonic()
        self._busy[source] += 1
        data, fault = await self._receiver.read_whole(task, source)
        self._busy[source] -= 1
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
                self._discard(task)
        self._on_end(batch)
        await self._leave_groups(batch)

    def _place(self, file: disk.File, task: Task) -> None:
        file.close()  # Windows cannot rename an open file
        self._publisher.place(file.path, task.needs[0])

    def _discard(self, task: Task) -> None:
        """Remove a file that got no name. What the disk has refused here, the long way meets again and reports."""
        if (file := self.written.pop(task, None)) and not task.needs[0].met:
            with contextlib.suppress(OSError):
                file.close()
                gate.give_up(file.path, gate.is_own_partial)


def _group_of(task: Task) -> str:
    return f"small-{task.entry.digest.hex[:2]}"

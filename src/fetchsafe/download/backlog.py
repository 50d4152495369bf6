"""The tasks that are not open yet, and which of them is next."""

import heapq
from collections import deque
from collections.abc import Callable

from fetchsafe.core.errors import DiskError
from fetchsafe.core.faults import Fault
from fetchsafe.core.units import MIB, human_size
from fetchsafe.download.task import Task, in_order_of_space

# For journals and notes.
_MARGIN = MIB


class Backlog:
    """Hands out tasks, smallest first. On a tight disk it waits for replaced files to make room."""

    def __init__(self, tasks: list[Task], free_space: Callable[[], int], *, check_space: bool) -> None:
        self._free_space, self._check_space = free_space, check_space
        self._is_tight = any(task.frees for task in tasks) and sum(task.space for task in tasks) > free_space()
        self.queued = deque(in_order_of_space(tasks) if self._is_tight else sorted(tasks, key=lambda t: t.entry.size))
        self._claimed_by_others: list[tuple[float, int, Task, str]] = []
        self._reserved: dict[Task, None] = {}
        self.waits_for_space = False

    @property
    def awaited(self) -> tuple[Task, str] | None:
        """A task that another process has claimed, and who that is."""
        return self._claimed_by_others[0][2:] if self._claimed_by_others else None

    def take(self, now: float) -> Task | None:
        if not self.queued and self._claimed_by_others and self._claimed_by_others[0][0] <= now:
            self.queued.append(heapq.heappop(self._claimed_by_others)[2])
        if not self.queued or self.waits_for_space:
            return None
        if self._is_tight:
            if self._reserved and self.queued[0].space + _MARGIN > self._room():
                self.waits_for_space = True
                return None
            self._reserved[self.queued[0]] = None
        return self.queued.popleft()

    def lack_of_space(self, task: Task) -> Fault | None:
        """For a task that was taken. It cannot fit if the files before it were set aside, and so made no room."""
        if self._is_tight and self._check_space and task.space > (free := self._free_space()):
            detail = f"not enough disk space: {human_size(task.space)} needed, {human_size(free)} free"
            hint = "free some space and run the same command again; fetchsafe clean lists what was set aside"
            return Fault("disk", detail, hint=hint, error=DiskError)
        return None

    def done_with(self, task: Task) -> None:
        self._reserved.pop(task, None)
        self.waits_for_space = False

    def put_back(self, task: Task) -> None:
        self.done_with(task)
        self.queued.append(task)

    def put_off(self, task: Task, holder: str, until: float) -> None:
        self.done_with(task)
        heapq.heappush(self._claimed_by_others, (until, id(task), task, holder))

    def _room(self) -> int:
        return self._free_space() - sum(task.space for task in self._reserved)

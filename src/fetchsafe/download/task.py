"""Tasks, which are a plan's units of work: the order in which the engine takes them, and their state once open."""

import contextlib
import heapq
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, Protocol

from fetchsafe.core.errors import DiskError
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import Entry
from fetchsafe.core.ranges import RangeSet
from fetchsafe.core.units import MIB, human_size
from fetchsafe.download.scheduling.leases import FileSchedule
from fetchsafe.sources.protocols import FileHandle
from fetchsafe.stores.disk import Stat, free_some_space, real_path, stat_of
from fetchsafe.stores.hashing import RunningHash
from fetchsafe.stores.state.partial import Partial, Piece

if TYPE_CHECKING:
    import anyio

SPARE_SPACE = MIB
"""Disk space that is kept free for journals and notes."""

# Why a file is left as it is.
REWRITTEN = "more of it differs from the repo's file than damage would explain"
EDITED = "it is well-formed text that differs from the repo's file"
RESIZED = "it has another length than the repo's file, and looks as if it was written that way"
CHANGED_MEANWHILE = "another program has changed it, or has it open for writing"


@dataclass(slots=True)
class OldFile:
    """How to compare the file in a need's place with the right bytes, and what that showed."""

    limit: int
    """How many of its bytes may differ other than by zeros, a cut or a surplus."""
    keep: RangeSet
    """The parts that are taken as right unless the digest fails."""
    lacking: int
    """The bytes that are known to be missing, which is about the space that a comparison takes."""
    can_be_written: bool
    """Whether it may be mended in place."""
    why_left: str
    """What to tell the user if more than `limit` bytes differ."""
    agrees: RangeSet | None = None
    """The parts that are right, once the digest has proven them."""
    short: dict[int, bytes] = field(default_factory=dict)
    """The right bytes of other parts, by offset. A partial has the rest."""


@dataclass(slots=True)
class Need:
    """One place that is to receive the bytes."""

    home: str
    entries: list[Entry]
    seen: Stat | None
    """What was at `home` when the plan was made."""
    expendable: bool = False
    """The old file is known to be this repo's at another commit, so no copy of it is kept."""
    is_tested: bool = False
    """The old file is replaced only if it proves to be a damaged copy of the right file."""
    passed: Stat | None = None
    """How the old file stood when it passed that test."""
    old: OldFile | None = None
    left: str | None = None
    """Why the file stays as it is."""
    is_held_back: bool = False
    """Other files of its model are left, or could not be tested or fetched."""
    waits: bool = False
    """The verified file is to be staged, and to get its name together with the rest of its model."""
    staged: tuple[str, Stat | None] | None = None
    """Where that file lies meanwhile, and how it stood."""
    met: bool = False
    """The verified bytes are in place, or staged."""
    shared: bool = False
    """Another process put them there."""
    published: Stat | None = None
    """How the new file stood once it had its name."""
    moved_to: str | None = None
    """Where the old file was set aside."""

    @property
    def awaits_test(self) -> bool:
        return self.is_tested and self.seen is not None and not (self.passed or self.left or self.met)

    def leave_as_differing(self) -> None:
        """Call when a comparison has found more of the old file to differ than its limit allows."""
        assert self.old
        self.left = self.old.why_left


@dataclass(slots=True)
class Seed:
    """Bytes on this machine that are probably right. The digest decides."""

    path: str
    spans: RangeSet
    adopt: bool = False
    """Take the file itself rather than a copy."""
    users_own: bool = False
    """The seed is the old file at one of the task's places."""
    is_proven: bool = False
    """A whole copy that matched the digest when the plan was made."""


@dataclass(slots=True, eq=False)
class Task:
    """One content, fetched once for every place that needs it. The engine keeps its progress here."""

    needs: list[Need]
    seeds: list[Seed] = field(default_factory=list)
    predecessor: str | None = None
    """The same file at another commit, of which parts may be used."""
    hard_link_to: tuple[str, Stat] | None = None
    """A verified copy that may get the needs' names as well, and how it stood when it was hashed."""
    to_fetch: int = 0
    space: int = 0
    """Bytes of disk that it takes, until the files that it replaces are gone."""
    frees: int = 0
    """What those files give back, unless they are set aside."""
    from_scratch: bool = False
    has_partials: bool = False
    """An earlier run has left one, which may be empty."""
    goal: Literal["replace", "compare", "mend-in-place"] = "replace"
    """`compare` and `mend-in-place` are for a task with one need. They store only what differs from its old file."""
    head_start: tuple[int, bytes] | None = None
    """A source, and the file's first bytes as it sent them before the task left the short way."""
    batch_source: int | None = None
    """The source that has sent bytes of it by a URL from a batch."""
    fetched: int = 0
    reused: int = 0
    """Bytes of the verified file that came from its predecessor."""
    failure: Fault | None = None

    @property
    def entry(self) -> Entry:
        return self.needs[0].entries[0]


def readable_stat(path: str) -> Stat | None:
    """None for a file that is absent, or that this user may not look at."""
    with contextlib.suppress(OSError):
        return stat_of(path)
    return None


def newest_file(paths: Iterable[str], besides: Iterable[str]) -> str | None:
    """The last written of the files that `paths` lead to, apart from those that `besides` lead to."""
    files = set(map(real_path, paths)).difference(map(real_path, besides))
    dated = [(stat.mtime_ns, path) for path in files if (stat := readable_stat(path))]
    return max(dated)[1] if dated else None


def is_same_file(now: Stat | None, then: Stat | None) -> bool:
    """Compares all but the change time, which also moves when another name of the file is replaced."""
    return now is not None and then is not None and now._replace(ctime_ns=0) == then._replace(ctime_ns=0)


def can_mend_in_place(task: Task) -> bool:
    old = task.needs[0].old
    return len(task.needs) == 1 and old is not None and old.can_be_written and task.frees > 0


def in_order_of_space(tasks: list[Task]) -> list[Task]:
    """The order that needs the least free space: first those that make room, then those that give most back."""
    return sorted(tasks, key=lambda task: (0, task.space) if task.frees >= task.space else (1, -task.frees))


def least_space(tasks: list[Task]) -> int:
    """The free space in which the tasks can be done, one at a time."""
    taken = peak = 0
    for task in in_order_of_space(tasks):
        peak = max(peak, taken + task.space)
        taken += task.space - task.frees
    return peak


class Backlog:
    """Hands out tasks, smallest first. On a tight disk it waits for replaced files to make room."""

    def __init__(
        self, tasks: list[Task], small: Collection[Task], free_space: Callable[[], int], *, check_space: bool
    ) -> None:
        """The `small` tasks come first, in the order of their digests, which keeps each group of them together."""
        self._free_space, self._check_space = free_space, check_space
        self._is_tight = any(task.frees for task in tasks) and sum(task.space for task in tasks) > free_space()
        by_size = sorted(tasks, key=lambda task: (0, task.entry.digest.hex) if task in small else (task.entry.size, ""))
        self.queued = deque(in_order_of_space(tasks) if self._is_tight else by_size)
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
            if self._reserved and self.queued[0].space + SPARE_SPACE > self._room():
                self.waits_for_space = True
                return None
            self._reserved[self.queued[0]] = None
        return self.queued.popleft()

    def lack_of_space(self, task: Task) -> Fault | None:
        """Why a task that was taken does not fit: the files before it may have been set aside, and made no room."""
        if self._is_tight and self._check_space and task.space > (free := self._free_space()):
            detail = f"not enough disk space: {human_size(task.space)} needed, {human_size(free)} free"
            hint = f"the clean command lists what was set aside; {free_some_space(task.needs[0].home)}"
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


class ComparisonSteps(Protocol):
    """The calls that steer a comparison while its file is fetched. `comparing.Comparison` describes them."""

    def begin(self, *, doubts_seeds: bool = False) -> None: ...

    def follow(self) -> None: ...

    def next_look(self) -> None: ...

    def ask_again(self, sources: list[int]) -> bool: ...


class OpenTask(FileSchedule):
    """What the engine knows of one file, from its claim to its rename."""

    def __init__(self, task: Task, partial: Partial, release: Callable[[], None]) -> None:
        super().__init__(task.entry.size, partial.held(), 0)
        self.task = task
        self.partial = partial
        self.release = release
        """Gives up the claim and hf's lock."""
        self.handles: list[FileHandle | None] = []
        """One for each source, like `routes`."""
        self.hash = RunningHash(task.entry.digest, self.size)
        self.hashing: anyio.Event | None = None
        self.syncing: anyio.Event | None = None
        """While a thread hashes or syncs the file, the event that marks its end."""
        self.comparison: ComparisonSteps | None = None
        """Set if the partial is an overlay."""

        self.mismatches = 0
        self.remedies_tried: set[str] = set()
        self.wrong_digests: defaultdict[int, list[str | None]] = defaultdict(list)
        self.dropped: list[Piece] = []
        """Pieces that were given up after a mismatch. The verified file later shows which of them were wrong."""

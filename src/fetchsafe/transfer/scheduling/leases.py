"""The scheduler's state: the files being fetched, the ranges lent out of them, and the sources they come from."""

from collections import deque
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from fetchsafe.core.faults import Backoff, Fault
from fetchsafe.core.ranges import RangeSet, Span


@dataclass(eq=False)
class Route:
    """One file from one source."""

    mode: Literal["untried", "ranges", "stream"] = "untried"
    """`stream`: the source mishandles Range, so the file is read from its start by one connection."""
    backoff: Backoff = field(default_factory=Backoff)
    range_faults: int = 0
    silences: int = 0
    passed_over: bool = False
    """It held the file up while the file was pinned to it."""
    dead: Fault | None = None


@dataclass(eq=False)
class SourceState:
    """How one source has been doing."""

    backoff: Backoff = field(default_factory=Backoff)
    """The pause that all connections share after a rate limit."""
    dead: Fault | None = None
    left_out_until: float = 0.0
    complaint: str = ""
    """Why it was first left out; until then, its latest failure."""
    times_left_out: int = 0
    failures: int = 0
    files_lost: int = 0
    """In a row."""
    has_lost_any: bool = False
    silent_for: float = 0.0
    """Seconds spent waiting for it in vain since its last byte."""
    latency: float = 0.0
    rate: float = 0.0
    """Bytes a second on one connection, lately."""


class Standing(NamedTuple):
    """What speaks against asking a source for a file, gravest first. The least is the best."""

    is_away: bool
    """It has asked for a long pause."""
    is_left_out: bool
    passed_over: bool


class FileSchedule:
    """One file's bytes, each of which is in just one of `held`, `free` and the unread parts of the leases."""

    def __init__(self, size: int, held: RangeSet, sources: int) -> None:
        self.size = size
        self.held = held
        self.free = held.gaps(size)
        self.leases: list[Lease] = []
        self.routes = [Route() for _ in range(sources)]
        self.only: int | None = None
        """The one source to use, while wrong bytes are being traced."""
        self.fallbacks: list[int] = []
        """The sources that may take over from `only`, best first."""
        self.in_one_piece = False
        self.failure: Fault | None = None

    @property
    def complete(self) -> bool:
        return not self.leases and self.held.total == self.size

    def drop(self, spans: RangeSet) -> None:
        self.held = self.held.without(spans)
        self.free = self.held.gaps(self.size)


@dataclass(eq=False)
class Lease:
    """One connection's sole right to the bytes [position, end). `end` may be moved while it reads."""

    file: FileSchedule
    source: int
    position: int
    end: int
    issued_at: float
    is_stream: bool = False
    """Its body starts at the start of the file, and runs to the end."""
    answered_at: float | None = None
    received: int = 0
    stored: int = 0
    kept_until: int = 0
    """A thread may be writing up to here, so `end` is not moved below it."""
    waits_for_us: bool = False
    """Bytes have arrived that are not counted yet, so its rate would say nothing of its source."""
    revoked: bool = False
    is_crowded_out: bool = False
    """It was revoked for being slow, although its source as a whole is not."""
    rate: float | None = None
    _marks: deque[tuple[float, int]] = field(default_factory=deque)

    @property
    def route(self) -> Route:
        return self.file.routes[self.source]

    @property
    def span(self) -> Span:
        return self.position, self.end

    @property
    def remaining(self) -> int:
        return self.end - self.position

    def measure(self, now: float, youngest: float, window: float) -> None:
        """Update `rate`, which stays None until the body has flowed for `youngest` seconds."""
        if self.answered_at is None or self.waits_for_us:
            self.rate = None
            return
        marks = self._marks
        if not marks:
            marks.append((self.answered_at, 0))
        while len(marks) > 1 and now - marks[1][0] >= max(window, youngest):
            marks.popleft()
        since, received_then = marks[0]
        if now - since >= youngest:
            self.rate = (self.received - received_then) / (now - since)
        marks.append((now, self.received))

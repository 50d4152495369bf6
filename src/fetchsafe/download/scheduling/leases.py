"""The scheduler's state: the files being fetched, the ranges lent out of them, and the sources they come from."""

from collections import deque
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from fetchsafe.core.faults import Backoff, Fault, Outage
from fetchsafe.core.ranges import RangeSet, Span
from fetchsafe.runtime.tuning import Tuning

_LUMPS_KEPT = 3
_UNREACHABLE_AFTER = 3


@dataclass(eq=False)
class Route:
    """One file from one source."""

    mode: Literal["untried", "ranges", "stream"] = "untried"
    """`stream`: the source mishandles Range, so the file is read from its start by one connection."""
    backoff: Backoff = field(default_factory=Backoff)
    range_faults: int = 0
    silences: int = 0
    """Tries in a row that timed out."""
    has_delivered: bool = False
    passed_over: bool = False
    """It held the file up while the file was pinned to it."""
    dead: Fault | None = None


@dataclass(eq=False)
class SourceState:
    """How one source has been doing."""

    backoff: Backoff = field(default_factory=Backoff)
    """The pause that all connections share: after a rate limit, and while the source is unreachable or down."""
    dead: Fault | None = None
    has_delivered: bool = False
    outage: Outage | None = None
    """The time since the source's last byte, if its failures are being waited out."""
    down: Fault | None = None
    """The outage has gone on for long, so the source gets one request at a time, and long pauses."""
    left_out_until: float = 0.0
    complaint: str = ""
    """Why the source was first left out; until then, its latest failure."""
    times_left_out: int = 0
    failures: int = 0
    failed_connects: int = 0
    """Tries in a row that got no connection."""
    files_lost: int = 0
    """Files given up since the source's last byte."""
    has_lost_any: bool = False
    silent_for: float = 0.0
    """Seconds spent waiting for it in vain since its last byte."""
    silence_counted_at: float = float("-inf")
    full_wait: Literal["untried", "due", "tried"] = "untried"
    """Whether a try has waited the user's whole timeout since the last byte. A silent source gets one such try."""
    latency: float = 0.0
    first_byte_wait: float = 0.0
    """The longest that a body has lately taken to begin, from the request on."""
    rate: float = 0.0
    """Bytes a second on one connection, lately."""

    @property
    def is_unreachable(self) -> bool:
        return self.failed_connects >= _UNREACHABLE_AFTER

    def note_answer(self, took: float) -> None:
        self.failed_connects, took = 0, min(took, 5.0)
        self.latency = took if not self.latency else min(took, 0.9 * self.latency + 0.1 * took)

    def note_byte(self) -> None:
        """A byte has arrived, which ends every run of failures."""
        self.has_delivered, self.outage, self.down = True, None, None
        self.files_lost, self.failed_connects, self.silent_for, self.full_wait = 0, 0, 0.0, "untried"
        self.backoff.forgive()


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
        self.taken_back = RangeSet()
        """Free bytes that a slow lease had. A lease that gets any of them is a replacement."""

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
    timeout: Literal["brief", "growing", "full"] = "growing"
    """How long it may be silent: briefly if another source could serve it, longer with each try, or as the user set."""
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
    first_byte_wait: float = 0.0
    _marks: deque[tuple[float, int]] = field(default_factory=deque)
    _lumps: deque[int] = field(default_factory=lambda: deque(maxlen=_LUMPS_KEPT))
    """The latest amounts that arrived between two measurements."""
    _measurements_with_bytes: int = 0
    _measurements_without: int = 0
    """Both count measurements in a row, so one of them is 0."""

    @property
    def route(self) -> Route:
        return self.file.routes[self.source]

    @property
    def span(self) -> Span:
        return self.position, self.end

    @property
    def remaining(self) -> int:
        return self.end - self.position

    @property
    def in_flight(self) -> int:
        """A guess at the bytes that were sent and have not arrived. They may pile up on the way during a pause."""
        largest = max(self._lumps, default=0)
        if self._measurements_with_bytes >= _LUMPS_KEPT:
            # An even flow keeps little on the way. Small bursts show as lumps that differ.
            return min(max(largest - min(self._lumps), largest // 4), self.remaining)
        return min(largest * (1 + self._measurements_without), self.remaining)

    def measure(self, now: float, youngest: float, tuning: Tuning) -> None:
        """Update `rate`, which stays None until `youngest` seconds after the body's first byte."""
        if self.answered_at is None or not self.received or self.waits_for_us:
            self.rate = None
            return
        marks = self._marks
        if not marks:
            # The first bytes are gathered for a tick before they are counted.
            marks.append((max(self.answered_at, self.issued_at + self.first_byte_wait - tuning.tick), 0))
        if lump := self.received - marks[-1][1]:
            self._lumps.append(lump)
        self._measurements_with_bytes = self._measurements_with_bytes + 1 if lump else 0
        self._measurements_without = 0 if lump else self._measurements_without + 1
        while len(marks) > 1 and now - marks[1][0] >= max(tuning.rate_window, youngest):
            marks.popleft()
        since, received_then = marks[0]
        if now - since >= youngest:
            self.rate = (self.received - received_then) / (now - since)
        marks.append((now, self.received))

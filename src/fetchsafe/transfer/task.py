"""A plan's unit of work: one content, fetched once, for every name that needs it."""

from dataclasses import dataclass, field

from fetchsafe.core.faults import Fault
from fetchsafe.core.model import Entry
from fetchsafe.core.ranges import RangeSet
from fetchsafe.stores.disk import Stat


@dataclass(slots=True)
class Need:
    """One place that is to receive the bytes."""

    home: str
    entries: list[Entry]
    seen: Stat | None
    """What was at `home` when the plan was made."""
    expendable: bool = False
    """What was seen is known to be an earlier version from the Hub."""
    is_tested: bool = False
    """What was seen is replaced only if it proves to be a damaged copy of the right file."""
    met: bool = False
    shared: bool = False
    """Another process met it."""
    published: Stat | None = None
    moved_to: str | None = None


@dataclass(slots=True)
class Seed:
    """Bytes on this machine that are probably right. The digest decides."""

    path: str
    spans: RangeSet
    adopt: bool = False
    """Take the file itself rather than a copy."""
    users_own: bool = False
    is_proven: bool = False
    """A whole copy that matched the digest when the plan was made."""


@dataclass(slots=True, eq=False)
class Task:
    """One content to fetch, and what came of it."""

    needs: list[Need]
    seeds: list[Seed] = field(default_factory=list)
    predecessor: str | None = None
    """The same file at another commit, of which parts may be used."""
    to_fetch: int = 0
    space: int = 0
    """Bytes of disk that it takes, until the files that it replaces are gone."""
    frees: int = 0
    """What those files give back, unless they are set aside."""
    from_scratch: bool = False
    fetched: int = 0
    reused: int = 0
    """Bytes of the verified file that came from its predecessor."""
    failure: Fault | None = None

    @property
    def entry(self) -> Entry:
        return self.needs[0].entries[0]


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

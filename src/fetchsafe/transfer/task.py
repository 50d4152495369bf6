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


@dataclass(slots=True, eq=False)
class Task:
    needs: list[Need]
    seeds: list[Seed] = field(default_factory=list)
    to_fetch: int = 0
    from_scratch: bool = False
    fetched: int = 0
    failure: Fault | None = None

    @property
    def entry(self) -> Entry:
        return self.needs[0].entries[0]

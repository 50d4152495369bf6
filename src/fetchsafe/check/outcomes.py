"""What the comparing step says of each file."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from fetchsafe.check.identify.identity import Identity
from fetchsafe.core.report import SEVERITY_OF, Finding, State
from fetchsafe.formats.base import Problem
from fetchsafe.stores.remedies import Fetch, Remedy

WITHOUT_FAULT = ("proven", "sound", "noted")


class Outcome(NamedTuple):
    """One file's state. The name `.` stands for the folder as a whole."""

    name: str
    state: State
    problem: Problem | None = None
    remedy: Remedy | None = None
    remarks: tuple[Problem, ...] = ()
    """Worth a note, whatever the state."""
    is_unfinished: bool = False
    """Damaged only in that its download never ended."""

    @property
    def cost(self) -> int | None:
        """The bytes that its remedy fetches, where that can be told."""
        return self.remedy.cost if isinstance(self.remedy, Fetch) else 0 if self.remedy else None


@dataclass(frozen=True)
class Comparison:
    """One outcome for each file that is here or should be."""

    identity: Identity
    outcomes: tuple[Outcome, ...]

    def findings(self) -> list[Finding]:
        identity, location, found = self.identity, self.identity.location, []
        for outcome in (outcome for outcome in self.outcomes if outcome.problem or outcome.remarks):
            name = outcome.name
            stat, entry = identity.scan.files.get(name), identity.entry(name)
            size, expected = stat.size if stat else None, entry.size if entry else None
            found += [
                location.finding(name, note, "note", size=size, expected_size=expected) for note in outcome.remarks
            ]
            if outcome.problem:
                severity = SEVERITY_OF[outcome.state]
                finding = location.finding(name, outcome.problem, severity, size=size, expected_size=expected)
                found.append(replace(finding, bytes_to_fetch=outcome.cost, unfinished=outcome.is_unfinished or None))
        return found

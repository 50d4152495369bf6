"""One thing that the user asked about: a folder, a file or a cached repo."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from fetchsafe.check.subject import Subject
from fetchsafe.core.model import RepoId
from fetchsafe.core.report import Finding, Severity
from fetchsafe.core.units import human_size
from fetchsafe.stores.leftovers import PARTIAL, Leftover

Fix = Callable[[], str | None]
"""Returns where it has set a file aside, if it has."""


@dataclass
class Place:
    path: str
    repo: RepoId | None = None
    cache_dir: str | None = None
    subjects: list[Subject] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    """About the place itself, rather than about its files' contents."""
    fixes: dict[Finding, Fix] = field(default_factory=dict)
    """What `repair` does about such a finding. Checking never calls these."""
    second_look: Callable[[Subject], bool] | None = None
    """For a subject that seems damaged: seeks a better listing, and says whether the subject now has one."""

    def add(self, finding: Finding, fix: Fix | None = None) -> None:
        self.findings.append(finding)
        if fix:
            self.fixes[finding] = fix

    def finding(self, path: str, kind: str, severity: Severity, detail: str, size: int | None = None) -> Finding:
        repo, repo_type = (self.repo.id, self.repo.type) if self.repo else (None, None)
        return Finding(path, kind, severity, detail, repo, repo_type, folder=self.path, size=size)

    def note_leftovers(self, leftovers: Iterable[Leftover]) -> None:
        leftovers = list(leftovers)
        entries = (entry for each in self.subjects if each.manifest for entry in each.manifest.entries.values())
        names = {entry.digest.hex: entry.path for entry in entries} if leftovers else {}
        for each in leftovers:
            whose = f" of {names[each.key]}" if each.key in names and each.kind == PARTIAL else ""
            self.add(self.finding(each.name, each.kind, "note", human_size(each.size) + whose, each.size))

"""One thing that the user asked about: a folder, a file or a cached repo."""

from collections.abc import Callable
from dataclasses import dataclass, field

from fetchsafe.check.subject import Subject
from fetchsafe.core.model import RepoId
from fetchsafe.core.report import Finding


@dataclass
class Place:
    path: str
    repo: RepoId | None = None
    cache_dir: str | None = None
    subjects: list[Subject] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    """About the place itself, rather than about its files' contents."""
    fixes: dict[Finding, Callable[[], object]] = field(default_factory=dict)
    """What `repair` does about such a finding. Checking never calls these."""

    def add(self, finding: Finding, fix: Callable[[], object] | None = None) -> None:
        self.findings.append(finding)
        if fix:
            self.fixes[finding] = fix

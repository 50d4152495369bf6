"""One folder or snapshot to check, with all that is known about what it should hold."""

from dataclasses import dataclass, field

from fetchsafe.core.faults import Fault
from fetchsafe.core.model import Digest, Entry, Manifest, RepoId
from fetchsafe.core.report import Finding, Severity
from fetchsafe.formats.base import Problem
from fetchsafe.names import shadowing
from fetchsafe.stores import disk
from fetchsafe.stores.disk import Stat
from fetchsafe.stores.state.stamps import Stamps


@dataclass
class Subject:
    folder: str
    files: dict[str, Stat]
    repo: RepoId | None = None
    commit: str | None = None
    manifest: Manifest | None = None
    branch: str | None = None
    digests: dict[str, Digest] = field(default_factory=dict)
    """For files outside the manifest: digests without sizes, from blob names and other tools' notes."""
    selected: set[str] | None = None
    stamps: Stamps | None = None
    other_commits: list[Manifest] = field(default_factory=list)
    """A file that matches one of these is from another commit, not corrupt."""
    flawed: dict[str, Problem] = field(default_factory=dict)
    """Names whose fault is known without reading them, such as dangling links."""
    links: dict[str, str] = field(default_factory=dict)
    """In a cache, the name of the blob that each link points to."""
    unprovable: set[str] = field(default_factory=set)
    """Files of the repo, from a commit that is not known."""
    doubts: dict[str, str] = field(default_factory=dict)
    """Files that are unproven even if they match their bare digests, each with the reason."""
    obstacle: Fault | None = None
    """Why the Hub gave no listing."""
    only: str | None = None
    """The one file or subfolder that was asked about."""
    why_unproven: str = "no digests are known"
    is_downloading: bool = False
    git_may_convert_text: bool = False

    def path(self, name: str) -> str:
        return disk.under(self.folder, name)

    def covers(self, name: str) -> bool:
        return self.only is None or name == self.only or name.startswith(self.only + "/")

    def entry(self, name: str) -> Entry | None:
        return self.manifest.entries.get(name) if self.manifest else None

    def expected(self, name: str) -> Entry | None:
        """With a bare digest, the size on disk stands in for the true one."""
        if name in self.digests and name in self.files:
            return Entry(name, self.files[name].size, self.digests[name])
        return None if name in self.unprovable else self.entry(name)

    def is_extra(self, name: str) -> bool:
        """Whether the repo is known not to have this file, which then has no say in the verdict."""
        is_in_question = name == self.only or name in self.unprovable or name in self.digests
        return self.manifest is not None and name not in self.manifest.entries and not is_in_question

    def is_foreign(self, name: str) -> bool:
        """Whether a whole listing lacks this file and no note has its digest, so that no repair can fetch it."""
        return bool(self.manifest and self.manifest.whole) and not self.entry(name) and name not in self.digests

    def lacks_selected(self) -> bool:
        return not (self.selected or set()) <= self.files.keys()

    def hidden_by(self, name: str) -> list[str]:
        """The repo's files here that a loader passes over for this one."""
        return list(filter(self.entry, shadowing.hidden_by(name, self.files.__contains__)))

    def finding(self, name: str, problem: Problem, severity: Severity, bytes_to_fetch: int | None = None) -> Finding:
        stat, entry = self.files.get(name), self.entry(name)
        return Finding(
            name,
            problem.kind,
            severity,
            problem.detail,
            repo=self.repo.id if self.repo else None,
            repo_type=self.repo.type if self.repo else None,
            commit=self.commit,
            folder=disk.plain_path(self.folder),
            size=stat.size if stat else None,
            expected_size=entry.size if entry else problem.expected_size,
            offset=problem.offset,
            bytes_to_fetch=bytes_to_fetch,
        )

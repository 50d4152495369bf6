"""What a command found and did. The exit code, the JSON document and the Python result all come from here."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

SCHEMA = 1

Severity = Literal["damage", "upstream", "unchecked", "note"]
FileState = Literal["fetched", "repaired", "copied", "shared", "hashed", "unchanged", "failed", "to-fetch"]

# Worst first: the first severity present decides.
_VERDICTS: dict[Severity, tuple[str, int]] = {
    "damage": ("damaged", 1),
    "upstream": ("broken-upstream", 4),
    "unchecked": ("unchecked", 3),
}


@dataclass(frozen=True)
class Finding:
    path: str
    kind: str
    severity: Severity
    detail: str
    repo: str | None = None
    repo_type: str | None = None
    commit: str | None = None
    folder: str | None = None
    """What `path` is relative to."""
    size: int | None = None
    expected_size: int | None = None
    offset: int | None = None
    bytes_to_fetch: int | None = None
    moved_to: str | None = None


@dataclass(frozen=True)
class FileResult:
    path: str
    size: int
    digest: str
    state: FileState
    bytes_fetched: int = 0
    bytes_to_fetch: int = 0


@dataclass(frozen=True)
class Target:
    """One folder, file or cached repo that was checked."""

    path: str
    repo: str | None
    repo_type: str | None
    commits: tuple[str, ...]
    files: int
    size: int
    status: str


def verdict(findings: list[Finding], otherwise: str) -> tuple[str, int]:
    present = {finding.severity for finding in findings}
    return next((outcome for severity, outcome in _VERDICTS.items() if severity in present), (otherwise, 0))


@dataclass(kw_only=True)
class Report:
    findings: list[Finding] = field(default_factory=list)
    hint: str | None = None
    """The next thing to do, where there is one."""
    _success: str = field(default="verified", repr=False)

    @property
    def status(self) -> str:
        return verdict(self.findings, self._success)[0]

    @property
    def exit_code(self) -> int:
        return verdict(self.findings, self._success)[1]

    @property
    def ok(self) -> bool:
        return self.exit_code == 0

    def to_json(self) -> dict[str, Any]:
        fields = {name: _plain(value) for name, value in vars(self).items() if not name.startswith("_")}
        return {"schema": SCHEMA, "status": self.status, **fields}


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Report):
        return value.to_json()
    if isinstance(value, Finding):
        return {name: item for name, item in vars(value).items() if item is not None}
    if hasattr(value, "__dataclass_fields__"):
        return {name: _plain(item) for name, item in asdict(value).items()}
    return str(value) if isinstance(value, Path) else value


@dataclass(kw_only=True)
class Download(Report):
    path: Path
    repo: str
    repo_type: str
    commit: str
    files: list[FileResult] = field(default_factory=list)
    bytes_fetched: int = 0
    bytes_kept: int = 0
    bytes_to_fetch: int = 0

    @property
    def status(self) -> str:
        return "incomplete" if self.exit_code == 3 else super().status


@dataclass(kw_only=True)
class Downloads(Report):
    """Every repo of a lock file."""

    downloads: list[Download] = field(default_factory=list)


@dataclass(kw_only=True)
class Check(Report):
    targets: list[Target] = field(default_factory=list)
    bytes_to_fetch: int = 0
    """What a repair would fetch, as far as that is known."""


@dataclass(kw_only=True)
class Repair(Check):
    """`findings` is what remains; `repaired` is what was found and is now right."""

    repaired: list[Finding] = field(default_factory=list)
    bytes_fetched: int = 0
    bytes_kept: int = 0


@dataclass(frozen=True)
class LoaderError:
    name: str
    meaning: str


@dataclass(kw_only=True)
class Explanation(Check):
    answer: list[str] = field(default_factory=list)
    """The verdict in sentences, the main one first."""
    errors: list[LoaderError] = field(default_factory=list)


@dataclass(frozen=True)
class LockChange:
    repo: str
    repo_type: str
    commit: str
    previous_commit: str | None
    files: int
    size: int
    added: tuple[str, ...]
    removed: tuple[str, ...]
    changed: tuple[str, ...]


@dataclass(kw_only=True)
class Locking(Report):
    path: Path
    repos: list[LockChange] = field(default_factory=list)


@dataclass(kw_only=True)
class Cleaning(Report):
    """`findings` lists the leftovers that are still there."""

    removed: list[Finding] = field(default_factory=list)
    bytes_freed: int = 0

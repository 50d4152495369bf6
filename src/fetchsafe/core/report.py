"""What a command found and did. The exit code, the JSON document and the Python result all come from here."""

from collections.abc import Set
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

SCHEMA = 1

Severity = Literal["damage", "upstream", "unchecked", "note"]
FileState = Literal["fetched", "repaired", "copied", "shared", "hashed", "unchanged", "failed", "to-fetch"]

State = Literal["damaged", "broken-upstream", "unproven", "proven", "sound", "noted"]
"""What a check says of one file. `sound` is all that `--quick` can show; `noted` has no say in the verdict."""

STATE_OF: dict[Severity, State] = {
    "damage": "damaged",
    "upstream": "broken-upstream",
    "unchecked": "unproven",
    "note": "noted",
}
SEVERITY_OF = {state: severity for severity, state in STATE_OF.items()}


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong, unknown or worth a note."""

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
    unfinished: bool | None = None
    """True for a file that is absent, or still an earlier commit's, because its download was interrupted."""
    left_in_place: bool | None = None
    """True for a file that a repair did not replace, since it or other weights of its model are someone's work."""
    resumable: bool | None = None
    """For a partial: whether a download can go on from it."""
    app: str | None = None
    model: str | None = None
    """What that app calls the model."""


@dataclass(frozen=True)
class FileResult:
    """What a download did about one file."""

    path: str
    size: int
    digest: str
    state: FileState
    bytes_fetched: int = 0
    bytes_to_fetch: int = 0
    bytes_reused: int = 0
    """The bytes taken from an earlier version of the file."""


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
    listed: bool = True
    """Whether a file list was compared. Without one, absent files and swapped links may not show."""
    app: str | None = None
    model: str | None = None
    """What that app calls the model."""


def verdict(states: Set[State], success: str) -> tuple[str, int]:
    """The status and exit code of any command, from its files' states. Success needs at least one verified file."""
    if "damaged" in states:
        return "damaged", 1
    if "broken-upstream" in states:
        return "broken-upstream", 4
    enough = {"proven", "sound"} if success == "structure-ok" else {"proven"}
    if states - enough - {"noted"} or states.isdisjoint(enough):
        return "unchecked", 3
    return success, 0


@dataclass(kw_only=True)
class Report:
    """The fields that every command's result has."""

    findings: list[Finding] = field(default_factory=list)
    hint: str | None = None
    """The next thing to do, where there is one."""
    _success: str = field(default="verified", repr=False)

    @property
    def status(self) -> str:
        return self._verdict()[0]

    @property
    def exit_code(self) -> int:
        return self._verdict()[1]

    @property
    def ok(self) -> bool:
        return self.exit_code == 0

    def _verdict(self) -> tuple[str, int]:
        return verdict(self._file_states() | {STATE_OF[finding.severity] for finding in self.findings}, self._success)

    def _file_states(self) -> set[State]:
        """The states of the command's files. A command that checks none, such as `lock`, succeeds by finishing."""
        return {"proven"}

    def to_json(self) -> dict[str, Any]:
        fields = {name: _plain(value) for name, value in vars(self).items() if not name.startswith("_")}
        return {"schema": SCHEMA, "status": self.status, **fields}


def described(finding: Finding) -> str:
    """A finding as a line for people: its detail, after its kind where the detail needs that to make sense."""
    needs_kind = finding.kind in ("truncated", "surplus", "empty", "zeroed", "malformed", "missing", "unfinished")
    return f"{finding.kind}: {finding.detail}" if needs_kind else finding.detail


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
    """The result of `get`: one repo's files, and where they are."""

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

    def _file_states(self) -> set[State]:
        lacking = ("failed",) if self._success == "planned" else ("failed", "to-fetch")
        return {"unproven" if file.state in lacking else "proven" for file in self.files}


@dataclass(kw_only=True)
class Downloads(Report):
    """The result of `get` for several repos or URLs, a list, or every repo of a lock file."""

    downloads: list[Download] = field(default_factory=list)
    """Those that succeeded. Files of one repo that go to one place are one download."""
    paths: list[Path] = field(default_factory=list)
    """Where each verified item is, in the order in which they were named."""
    _items: int = field(default=0, repr=False)
    _attempts: list[Download] = field(default_factory=list, repr=False)
    """The downloads that began, with those that then failed."""


@dataclass(kw_only=True)
class Check(Report):
    """The result of `verify` or `audit`: the targets, and what was found in them."""

    targets: list[Target] = field(default_factory=list)
    bytes_to_fetch: int = 0
    """What a repair would fetch, as far as that is known."""
    time: str | None = field(default=None, compare=False)
    """When the check began, in UTC."""
    host: str | None = None
    _states: set[State] = field(default_factory=set, repr=False)
    _repeated_files: int = field(default=0, repr=False)
    _repeated_size: int = field(default=0, repr=False)
    """The files and bytes that several targets share, and that their counts therefore include more than once."""
    _has_unnamed: bool = field(default=False, repr=False)
    """Whether a target was found inside a larger store, and so was not named by the user."""
    _unchecked_hint: str | None = field(default=None, repr=False, compare=False)
    """What to do about the files for which a server gave no digests. None if no server failed."""

    def _file_states(self) -> set[State]:
        return self._states


@dataclass(kw_only=True)
class Repair(Check):
    """The result of `repair`. `findings` is what remains wrong; `repaired` is what has been mended."""

    repaired: list[Finding] = field(default_factory=list)
    bytes_fetched: int = 0
    bytes_kept: int = 0


@dataclass(frozen=True)
class LoaderError:
    """A known error that a log holds."""

    name: str
    meaning: str


@dataclass(kw_only=True)
class Explanation(Check):
    """The result of `explain`: a check of the files that a log names, and what it means for the log's error."""

    answer: list[str] = field(default_factory=list)
    """The verdict in sentences, the main one first."""
    errors: list[LoaderError] = field(default_factory=list)


@dataclass(frozen=True)
class LockChange:
    """One repo's pin in a lock file, compared with the pin that it replaces."""

    repo: str
    repo_type: str
    commit: str
    previous_commit: str | None
    files: int
    size: int
    added: tuple[str, ...]
    removed: tuple[str, ...]
    changed: tuple[str, ...]

    @property
    def moves(self) -> bool:
        return self.previous_commit != self.commit or bool(self.added or self.removed or self.changed)


@dataclass(kw_only=True)
class Locking(Report):
    """The result of `lock`: what was written to the lock file."""

    path: Path
    repos: list[LockChange] = field(default_factory=list)
    _is_behind: bool = field(default=False, repr=False)
    """`--check` has found a pin that would move."""

    def _verdict(self) -> tuple[str, int]:
        return ("outdated", 1) if self._is_behind else super()._verdict()


@dataclass(kw_only=True)
class Cleaning(Report):
    """The result of `clean`. `findings` lists what is still there."""

    removed: list[Finding] = field(default_factory=list)
    shared: list[Finding] = field(default_factory=list)
    """The copies that no longer take space of their own."""
    bytes_freed: int = 0


@dataclass(frozen=True)
class NodeResult:
    """What became of one repo on one node of a fleet."""

    node: str
    """Ray's id of the node."""
    host: str
    repo: str
    repo_type: str
    commit: str
    status: str
    """`verified`, `broken-upstream` or `incomplete`."""
    path: str | None
    bytes_received: int
    bytes_from_origin: int
    """What this node fetched from the origin, for itself and for the others."""
    error: str | None = None
    """The error's kind, or `node-lost`."""
    detail: str | None = None


@dataclass(kw_only=True)
class Fleet(Report):
    """The result of `fleet`: a row for each node and repo."""

    nodes: list[NodeResult] = field(default_factory=list)
    bytes_from_origin: int = 0

    @property
    def status(self) -> str:
        return "incomplete" if self.exit_code == 3 else super().status

    def _file_states(self) -> set[State]:
        states: dict[str, State] = {"verified": "proven", "broken-upstream": "broken-upstream"}
        return {states.get(row.status, "unproven") for row in self.nodes}


@dataclass(frozen=True)
class Running:
    """How far a download in another process has come."""

    done: int
    total: int
    bytes_per_second: int
    seconds_left: int | None


@dataclass(frozen=True)
class LocalModel:
    """One model on this machine, as `list` and `update` report it."""

    name: str
    app: str | None
    path: str
    repo: str | None
    repo_type: str | None
    revision: str | None
    commit: str | None
    format: str | None
    """Its quants, or the formats of its weights or data."""
    files: int
    size: int
    last_used: str | None
    """When its weights were last read, in UTC, if the disk notes that."""
    state: str
    detail: str | None = None
    command: str | None = None
    """What to run for a model that `update` leaves."""
    download: Running | None = None
    latest_commit: str | None = None
    added: tuple[str, ...] = ()
    changed: tuple[str, ...] = ()
    removed: tuple[str, ...] = ()
    bytes_to_fetch: int = 0
    """The most that updating it would fetch."""
    bytes_fetched: int = 0


@dataclass(kw_only=True)
class Inventory(Report):
    """The result of `list`: the models, largest first."""

    models: list[LocalModel] = field(default_factory=list)
    size: int = 0
    """A file that several models share counts once."""
    bytes_in_leftovers: int = 0
    """The most that `clean` could free."""
    bytes_in_old_revisions: int = 0
    """The most that `clean --old-revisions` could free."""


@dataclass(kw_only=True)
class Update(Report):
    """The result of `update`: what became of each model."""

    models: list[LocalModel] = field(default_factory=list)
    bytes_to_fetch: int = 0
    bytes_fetched: int = 0
    bytes_in_old_revisions: int = 0

"""What `fleet` did on each node."""

from dataclasses import dataclass, field

from fetchsafe.core.report import Report, State


@dataclass(frozen=True)
class NodeResult:
    """One repo on one node."""

    node: str
    """Ray's id for it."""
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
    """A row for each node and repo."""

    nodes: list[NodeResult] = field(default_factory=list)
    bytes_from_origin: int = 0

    @property
    def status(self) -> str:
        return "incomplete" if self.exit_code == 3 else super().status

    def _shown(self) -> set[State]:
        states: dict[str, State] = {"verified": "proven", "broken-upstream": "broken-upstream"}
        return {states.get(row.status, "unproven") for row in self.nodes}

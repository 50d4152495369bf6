"""One line of `clean`'s list, with the work that it stands for."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from fetchsafe.core.report import Finding

OLD_REVISION, KEPT_REVISION = "old-revision", "kept-revision"
KEPT_BLOB, KEPT_COPY = "kept-blob", "kept-copy"
NO_REFLINKS = "this disk cannot share blocks"


@dataclass(frozen=True, eq=False)
class Chore:
    """Something that takes space. Without `run`, it is only listed."""

    finding: Finding
    run: Callable[[], int] | None = None
    """Frees the space, and returns how much. Raises gate.Refused if things are no longer as they were found."""
    key: Hashable = None
    """Equal for two chores if a yes to the first covers the second."""
    paths: tuple[str, ...] = ()
    """The model files that it removes."""
    last_write: float = 0.0

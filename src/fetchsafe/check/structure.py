"""Running the format checks on files on disk."""

from dataclasses import dataclass, field

from fetchsafe.formats.base import Inspection, Problem
from fetchsafe.names.roles import role_of
from fetchsafe.runtime.monitor import Monitor
from fetchsafe.stores.disk import File

UNREADABLE = "unreadable"
DANGLING_LINK = Problem("dangling-link", "the link leads to nothing")
INTERRUPTED_REPAIR = Problem("missing", "a repair took it over and was interrupted; its bytes are kept")


def is_needed_to_load(name: str) -> bool:
    return role_of(name) in ("weights", "index", "config")


def unreadable(error: OSError) -> Problem:
    return Problem(UNREADABLE, f"cannot be read: {error.strerror or error}", damage=False)


def inspect_file(name: str, path: str, monitor: Monitor, *, deep: bool = False) -> Inspection:
    from fetchsafe.formats.dispatch import inspect  # late, because a rerun with nothing to do parses nothing

    try:
        with File(path) as file:
            size = file.size()

            def read_at(offset: int, length: int) -> bytes:
                monitor.check()
                return file.read_at(offset, min(length, size - offset)) if 0 <= offset < size and length > 0 else b""

            return inspect(name, read_at, size, deep=deep)
    except OSError as error:
        return Inspection(problems=[unreadable(error)])


def first_damage(inspection: Inspection) -> Problem | None:
    return next((problem for problem in inspection.problems if problem.damage), None)


@dataclass
class Inspections:
    """What the rules across files need to know, and no more, since a dataset may have a million files."""

    has_index: bool
    kept: dict[str, Inspection] = field(default_factory=dict)

    def keep(self, name: str, inspection: Inspection) -> None:
        if not self.has_index:
            inspection.tensors = None
        if inspection.weight_map or inspection.external_data or role_of(name) in ("weights", "index"):
            self.kept[name] = inspection

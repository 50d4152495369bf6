"""Running the format checks on files on disk."""

from functools import cached_property

from fetchsafe.core.model import FileList
from fetchsafe.formats.base import Inspection, Problem
from fetchsafe.names.roles import role_of
from fetchsafe.names.shards import pieces_of_split_files
from fetchsafe.runtime.monitor import Monitor
from fetchsafe.stores.disk import File
from fetchsafe.stores.scan import Scan, unreadable


def inspect_file(name: str, path: str, monitor: Monitor, *, deep: bool = False, is_piece: bool = False) -> Inspection:
    from fetchsafe.formats.dispatch import inspect  # late, because a rerun with nothing to do parses nothing

    try:
        with File(path) as file:
            size = file.size()

            def read_at(offset: int, length: int) -> bytes:
                monitor.pace_reading(max(min(length, size - offset), 0))
                return file.read_at(offset, min(length, size - offset)) if 0 <= offset < size and length > 0 else b""

            return inspect(name, read_at, size, deep=deep, is_piece=is_piece)
    except OSError as error:
        return Inspection(problems=[unreadable(error)])


def first_damage(inspection: Inspection) -> Problem | None:
    return next((problem for problem in inspection.problems if problem.damage), None)


class Inspections:
    """Inspects a scan's files. Keeps what the rules across files need, and no more: a dataset may have a million."""

    def __init__(self, scan: Scan, file_list: FileList | None, monitor: Monitor) -> None:
        self._scan, self._file_list, self._monitor = scan, file_list, monitor
        self._has_index = any(role_of(name) == "index" for name in scan.files)
        self.kept: dict[str, Inspection] = {}

    def of(self, name: str, *, deep: bool = False) -> Inspection:
        inspection = inspect_file(name, self._scan.path(name), self._monitor, deep=deep)
        if first_damage(inspection) and name in self._pieces:
            inspection = inspect_file(name, self._scan.path(name), self._monitor, is_piece=True)
        inspection.edges = ()
        if inspection.tensors and not self._has_index:
            inspection.tensors = None
        if inspection.weight_map or inspection.external_data or role_of(name) in ("weights", "index"):
            self.kept[name] = inspection
        return inspection

    @cached_property
    def _pieces(self) -> set[str]:
        on_disk = {name: stat.size for name, stat in self._scan.files.items()}
        return pieces_of_split_files(on_disk | (self._file_list.sizes() if self._file_list else {}))

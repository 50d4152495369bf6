"""Finding the files that are stored more than once."""

import contextlib
import os

from fetchsafe.check.results import Checked, labelled
from fetchsafe.core.model import Digest
from fetchsafe.core.report import Finding
from fetchsafe.core.units import MIB, human_size
from fetchsafe.formats.base import Problem
from fetchsafe.stores import disk

STORED_TWICE = "stored-twice"


class Duplicates:
    """Has a note for each further copy of a large file. A link, hard or symbolic, is no copy."""

    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self._first: dict[Digest, str] = {}
        self._seen: set[tuple[int, int] | str] = set()

    def add(self, checked: Checked) -> None:
        for judged in checked.judged:
            model = judged.model
            for name, outcome in judged.outcomes.items():
                expected, stat, path = model.expected.get(name), model.scan.files.get(name), model.scan.path(name)
                is_large = stat is not None and stat.size >= MIB and outcome.state in ("proven", "sound")
                if not (expected and stat and is_large and self._is_new(path)):
                    continue
                if first := self._first.get(expected.entry.digest):
                    problem = Problem(STORED_TWICE, f"{human_size(stat.size)}, the same as {first}")
                    finding = judged.location_of(name).finding(name, problem, "note", size=stat.size)
                    self.findings.append(labelled(finding, checked.store))
                else:
                    self._first[expected.entry.digest] = disk.plain_path(path)

    def _is_new(self, path: str) -> bool:
        count = len(self._seen)
        with contextlib.suppress(OSError):
            found = os.stat(path)
            self._seen.add((found.st_dev, found.st_ino) if found.st_nlink > 1 else os.path.realpath(path))
        return len(self._seen) > count

"""What a check found in one store, and how stores add up to a report."""

import contextlib
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from fetchsafe.check.expected import Model
from fetchsafe.check.findings import Location
from fetchsafe.check.judge import Outcome
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import Digest, RepoId
from fetchsafe.core.report import SEVERITY_OF, STATE_OF, Check, Finding, State, Target, verdict
from fetchsafe.core.units import MIB, human_size
from fetchsafe.formats.base import Problem
from fetchsafe.stores import disk
from fetchsafe.stores.scan import Scan, SetAside, StoreFault
from fetchsafe.stores.store import Store

NOTHING_THERE = "nothing-there"
OTHER_MODEL = "other-model"

Placed = TypeVar("Placed", Finding, Target)


@dataclass(frozen=True)
class Judged:
    """A model, with an outcome for each file that is here or should be. The name `.` stands for the whole."""

    model: Model
    outcomes: Mapping[str, Outcome]

    @property
    def obstacle(self) -> Fault | None:
        """Why the endpoint gave no file list, if that left any file unproven."""
        is_unproven = any(outcome.state == "unproven" for outcome in self.outcomes.values())
        return next((version.obstacle for version in self.model.versions if version.obstacle and is_unproven), None)

    def location_of(self, name: str) -> Location:
        """A broken file names a repo only if that repo is known to have it, since a repair would go by that."""
        model, outcome, expected = self.model, self.outcomes[name], self.model.expected.get(name)
        is_beyond_repair = outcome.state == "damaged" and not outcome.remedy
        is_stray = model.main and (model.main.is_listed_whole or (model.main.file_list and name not in model.unknown))
        if is_beyond_repair and (expected or is_stray):
            return Location(model.scan.folder)
        return model.location(expected.version if expected else None)

    def findings(self) -> list[Finding]:
        found = []
        for name, outcome in self.outcomes.items():
            if not (outcome.problem or outcome.remarks):
                continue
            stat, expected, location = (
                self.model.scan.files.get(name),
                self.model.expected.get(name),
                self.location_of(name),
            )
            size = stat.size if stat else None
            expected_size = expected.entry.size if expected and expected.has_size else None
            found += [
                location.finding(name, n, "note", size=size, expected_size=expected_size) for n in outcome.remarks
            ]
            if outcome.problem:
                severity = SEVERITY_OF[outcome.state]
                finding = location.finding(name, outcome.problem, severity, size=size, expected_size=expected_size)
                found.append(replace(finding, bytes_to_fetch=outcome.cost, unfinished=outcome.is_unfinished or None))
        return found


@dataclass(frozen=True)
class Checked:
    """A store, with the outcomes of its files and the faults of its layout."""

    store: Store
    repo: RepoId | None
    judged: tuple[Judged, ...]
    faults: tuple[StoreFault, ...]

    def states(self) -> set[State]:
        states = {outcome.state for each in self.judged for outcome in each.outcomes.values()}
        return states | {STATE_OF[fault.severity] for fault in self.faults}

    def finding_of(self, fault: StoreFault) -> Finding:
        is_folder = self.judged and not self.store.repo
        location = self.judged[0].model.location() if is_folder else Location(self.store.path, fault.repo or self.repo)
        cost = 0 if isinstance(fault.remedy, SetAside) else None
        return location.finding(fault.name, fault.problem, fault.severity, size=fault.size, bytes_to_fetch=cost)

    def findings(self) -> list[Finding]:
        of_files = [finding for each in self.judged for finding in each.findings()]
        return [labelled(each, self.store) for each in (*of_files, *map(self.finding_of, self.faults))]


def labelled(item: Placed, store: Store) -> Placed:
    return replace(item, app=store.label.app, model=store.label.model) if store.label else item


def hint_for(obstacle: Fault) -> str:
    if obstacle.kind == "offline":
        return "run it again online, without --offline or HF_HUB_OFFLINE; or use the verify command with --lock"
    return obstacle.hint if obstacle.final else "run it again when the server answers"


class Tally:
    """Fills a report in, store by store."""

    def __init__(self, report: Check, *, quick: bool) -> None:
        self._report = report
        report._success = "structure-ok" if quick else "verified"
        self._costed: set[Hashable] = set()
        self._counted: set[str] = set()

    def add(self, checked: Checked) -> None:
        report, states = self._report, checked.states()
        report.findings += checked.findings()
        report._states |= states
        files, sizes = 0, {}
        for judged in checked.judged:
            model, scan = judged.model, judged.model.scan
            if report._unchecked_hint is None and (obstacle := judged.obstacle):
                report._unchecked_hint = hint_for(obstacle)
            for name, outcome in judged.outcomes.items():
                if name != "." and (model.other_model or outcome.state == "damaged" or not model.is_extra(name)):
                    files += 1
                    if checked.store.label:
                        self._count_once(scan, name)
                    if name in scan.files:
                        sizes[scan.links.get(name) or (scan.folder, name)] = scan.files[name].size
                if outcome.cost:
                    expected = model.expected.get(name)
                    self._add_cost(expected.entry.digest if expected else (scan.folder, name), outcome.cost)
        # In a whole cache, a repo with nothing in it gets no row: there is nothing to call verified.
        if states - {"noted"} and (checked.repo or checked.judged):
            report._has_unnamed |= not checked.store.is_named
            report.targets.append(_row(checked, files, sum(sizes.values()), verdict(states, report._success)[0]))

    def _count_once(self, scan: Scan, name: str) -> None:
        """An app's models may share files. Each model's row has them, and the totals have them once."""
        if (path := scan.path(name)) in self._counted:
            self._report._repeated_files += 1
            self._report._repeated_size += scan.files[name].size if name in scan.files else 0
        self._counted.add(path)

    def _add_cost(self, content: Hashable, cost: int) -> None:
        if content not in self._costed:
            self._costed.add(content)
            self._report.bytes_to_fetch += cost


def _row(checked: Checked, files: int, size: int, status: str) -> Target:
    repo, models = checked.repo, [each.model for each in checked.judged]
    commits = tuple(dict.fromkeys(version.commit for model in models for version in model.versions if version.commit))
    is_listed = all(model.main and model.main.file_list for model in models)
    name, kind = (repo.full_id, repo.type) if repo else (None, None)
    return labelled(Target(checked.store.path, name, kind, commits, files, size, status, is_listed), checked.store)


STORED_TWICE = "stored-twice"


class Duplicates:
    """Has a note for each further copy of a large file. A link or a reflink is no copy."""

    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self._first: dict[Digest, str] = {}
        self._seen: set[Hashable] = set()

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
            self._seen.add(disk.storage_of(path))
        return len(self._seen) > count

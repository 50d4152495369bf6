"""`repair`: check, apply the remedies, and check again, until nothing new is learnt. The last check is the report."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from fetchsafe.check.examine import check, hash_ahead
from fetchsafe.check.judge import WITHOUT_FAULT
from fetchsafe.check.results import Checked
from fetchsafe.check.targets import Reading
from fetchsafe.commands import hints
from fetchsafe.commands.mending import Mend, Mender, Place, is_download, record_origins
from fetchsafe.commands.query import Query, readings_of, targets_of
from fetchsafe.commands.verify import sum_up, when_and_where
from fetchsafe.core.model import Digest
from fetchsafe.core.report import Finding, Repair
from fetchsafe.download.local_copies import refusal_to_write
from fetchsafe.runtime.settings import absolute
from fetchsafe.session import Session
from fetchsafe.stores import kinds
from fetchsafe.stores.scan import UNREADABLE

# A round can bring more to light: a mended index names shards, and a mended model explains a bare copy of it.
_MOST_ROUNDS = 8


@dataclass(frozen=True)
class Consent:
    """What the user allows."""

    to_fetch: Callable[[int], bool]
    """Is given the bytes that are about to be fetched."""
    to_replace: Callable[[list[Finding]], bool]
    """Is given the files that were left as someone's work."""
    replaces_changed: bool
    """Such files are replaced without a question."""


def repair_query(session: Session, query: Query, consent: Consent, *, check_space: bool) -> Repair:
    return _Repairing(session, query, consent, check_space).run()


def undo_query(session: Session, query: Query, *, dry_run: bool) -> Repair:
    from fetchsafe.commands.undo import undo

    if query.all:
        paths = list(filter(os.path.exists, kinds.places(session.settings)))
    elif query.names:
        targets = targets_of(session, query)
        paths = [path for name in query.names for path in targets.paths_of(name)]
    else:
        paths = [session.settings.cache_dir]
    return undo(session, [absolute(path) for path in paths], dry_run=dry_run)


class _Repairing:
    """One repair, from its first check to its report."""

    def __init__(self, session: Session, query: Query, consent: Consent, check_space: bool) -> None:
        self._session, self._query, self._consent, self._began = session, query, consent, when_and_where()
        self._targets = targets_of(session, query)
        self._mender = Mender(session, check_space, consent.replaces_changed)
        readings, self._unread = readings_of(self._targets, query)
        resolved = {reading: reading() for reading in readings}
        hash_ahead((each for stores in resolved.values() for each in stores), self._targets.context)
        self._stores = {
            reading: [check(each, self._targets.context) for each in resolved[reading]] for reading in readings
        }
        self._downloads = {each.store.path for stores in self._stores.values() for each in stores if is_download(each)}
        self._found: dict[Place, list[Finding]] = {}
        """What each check found wrong, by the first that did."""

    def run(self) -> Repair:
        mends = self._plans()
        report = self._report()
        _price(report, mends)
        if not self._consent.to_fetch(report.bytes_to_fetch):
            return self._with_hint(report, was_tried=False)
        self._mend_in_rounds(mends)
        left = [finding for finding in self._report().findings if finding.left_in_place]
        if left and self._consent.to_replace(left):
            self._mender.replace_changed()
            self._mend_in_rounds(self._plans())
        for checked in self._writable():
            record_origins(checked, was_download=checked.store.path in self._downloads)
        report = self._report()
        report.bytes_fetched, report.bytes_kept = self._mender.bytes_fetched, self._mender.bytes_kept
        _credit(report, [finding for found in self._found.values() for finding in found], self._mender.moved)
        return self._with_hint(report, was_tried=True)

    def _mend_in_rounds(self, mends: list[Mend]) -> None:
        for _ in range(_MOST_ROUNDS):
            for mend in mends:
                self._mender.fetch(mend)
            if mends:
                self._check_again()
            # Refs and the like are put right last, and by how things stand once the files are mended.
            if sum(map(self._mender.put_right, self._writable())):
                self._check_again()
            mends = self._plans()
            cost = sum(mend.plan.bytes_to_fetch for mend in mends)
            if not mends or (cost and not self._consent.to_fetch(cost)):
                return

    def _check_again(self) -> None:
        for reading, stores in self._stores.items():
            if any(checked.states() - {*WITHOUT_FAULT} for checked in stores):
                self._remember(stores)
                self._stores[reading] = self._checked(reading)

    def _checked(self, reading: Reading) -> list[Checked]:
        return [check(each, self._targets.context) for each in reading()]

    def _remember(self, stores: list[Checked]) -> None:
        found: dict[Place, list[Finding]] = {}
        for finding in (finding for checked in stores for finding in checked.findings()):
            if finding.severity == "damage" or (finding.severity == "unchecked" and finding.bytes_to_fetch is not None):
                found.setdefault(_place_of(finding), []).append(finding)
        self._found = found | self._found

    def _writable(self) -> Iterable[Checked]:
        for checked in (checked for stores in self._stores.values() for checked in stores):
            if not (refusal := refusal_to_write(self._session, checked.store.path)):
                yield checked
            elif "damaged" in checked.states():
                self._mender.note_obstacle(checked.store, checked.repo, refusal)

    def _plans(self) -> list[Mend]:
        return [mend for checked in self._writable() for mend in self._mender.plans(checked)]

    def _report(self) -> Repair:
        report, left = Repair(findings=[*self._unread], **self._began), self._mender.left
        sum_up(
            report, (each for stores in self._stores.values() for each in stores), self._query, self._targets.context
        )
        for index, finding in enumerate(report.findings):
            if finding.severity != "note" and (why := left.get(_place_of(finding))):
                detail = why if finding.kind in ("mismatch", "unproven") else f"{finding.detail}; {why}"
                report.findings[index] = replace(finding, detail=detail, left_in_place=True)
        return report

    def _with_hint(self, report: Repair, *, was_tried: bool) -> Repair:
        mender, could_guess = self._mender, self._targets.guesses.has_withheld
        is_tried = was_tried or bool(mender.hint)
        unmended = [f for f in report.findings if f.severity == "damage" or f.bytes_to_fetch is not None]
        unmended = [finding for finding in unmended if not finding.left_in_place]
        report.findings += mender.obstacles if unmended else []
        if unmended and mender.hint and all(finding.repo for finding in unmended):
            report.hint = mender.hint
        else:
            report.hint = hints.after_check(report, self._query, is_repair_tried=is_tried, could_guess=could_guess)
        return report


def _credit(report: Repair, found: list[Finding], set_aside: list[Finding]) -> None:
    """Lists as repaired what an earlier check found, and the last one looked at again and did not."""
    remaining = [finding for finding in report.findings if finding.severity != "note"]
    places = set(map(_place_of, remaining))
    unseen_folders = {finding.folder for finding in remaining if finding.path == "." and not finding.repo}
    unreadable = {finding.repo for finding in remaining if (finding.path, finding.kind) == (".", UNREADABLE)}
    moved = {_place_of(finding): finding for finding in set_aside}
    for finding in found:
        is_seen_again = finding.repo not in unreadable and finding.folder not in unseen_folders
        if _place_of(finding) not in places and is_seen_again:
            if finding.severity != "damage":
                finding = replace(
                    finding, kind="mismatch", severity="damage", detail="it differed from the repo's file"
                )
            report.repaired.append(replace(finding, moved_to=moved.pop(_place_of(finding), finding).moved_to))
    report.findings += moved.values()


def _price(report: Repair, mends: list[Mend]) -> None:
    """By the plans, which know of copies elsewhere and of partials. A check only estimates."""
    costs: dict[Place, int] = {}
    by_content: dict[tuple[Digest, int], int] = {}
    for mend in mends:
        costs |= {mend.place_of(present.entry.path): 0 for present in mend.plan.present}
        for task in mend.plan.tasks:
            cost = by_content[task.entry.digest, task.entry.size] = mend.plan.likely_cost(task)
            costs |= {mend.place_of(entry.path): cost for need in task.needs for entry in need.entries}
    unplanned = sum(finding.bytes_to_fetch or 0 for finding in report.findings if _place_of(finding) not in costs)
    report.findings = [
        replace(f, bytes_to_fetch=costs.get(_place_of(f), f.bytes_to_fetch)) if f.severity != "note" else f
        for f in report.findings
    ]
    report.bytes_to_fetch = unplanned + sum(by_content.values())
    report.bytes_kept = sum(size - cost for (_, size), cost in by_content.items())


def _place_of(finding: Finding) -> Place:
    return finding.folder, finding.path

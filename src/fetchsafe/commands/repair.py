"""`repair`: check, apply the remedies, and check again. Only the second check says what was repaired."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from fetchsafe.check.context import Context
from fetchsafe.check.results import Checked, check, hash_ahead
from fetchsafe.check.targets import Reading
from fetchsafe.commands import hints
from fetchsafe.commands.mending import Mender
from fetchsafe.commands.mirror_folders import refusal_to_write
from fetchsafe.commands.origin_records import record_if_proven
from fetchsafe.commands.query import Query, readings_of, targets_of
from fetchsafe.commands.repair_plans import RepairPlan, RepairPlanner
from fetchsafe.commands.session import Session
from fetchsafe.commands.verify import sum_up, when_and_where
from fetchsafe.core.model import Digest
from fetchsafe.core.report import Finding, Repair
from fetchsafe.stores import disk
from fetchsafe.stores.scan import UNREADABLE


def repair_query(session: Session, query: Query, go_ahead: Callable[[int], bool], *, check_space: bool) -> Repair:
    targets = targets_of(session, query)
    context, planner = targets.context, RepairPlanner(session, targets.context)
    mender = Mender(session, planner, check_space)
    (readings, unread), began = readings_of(targets, query), when_and_where()
    read = [(reading, reading()) for reading in readings]
    hash_ahead((each for _, stores in read for each in stores), context)
    before = [(reading, [check(each, context) for each in stores]) for reading, stores in read]
    report = Repair(findings=[*unread], **began)
    sum_up(report, (checked for _, stores in before for checked in stores), query, context)
    after = [checked for _, stores in before for checked in stores]
    for checked in after:
        if "damaged" in checked.states() and (refusal := refusal_to_write(session, checked.store.path)):
            mender.note_obstacle(checked.store, checked.repo, refusal)
    plans = [plan for checked in _outside_mirrors(session, after) for plan in planner.plans(checked)]
    for plan in plans:
        if plan.obstacle:
            mender.note_obstacle(plan.store, plan.identity.repo, plan.obstacle)
    _price(report, plans)
    is_real = go_ahead(report.bytes_to_fetch)
    tried = {_where(finding) for finding in report.findings if finding.severity == "damage"}
    if is_real and report.status == "damaged":
        for plan in plans:
            mender.fetch(plan)
        found, report = (
            report.findings,
            Repair(bytes_fetched=mender.bytes_fetched, bytes_kept=mender.bytes_kept, **began),
        )
        report.findings += unread
        after = [checked for reading, stores in before for checked in _finish(reading, stores, mender, context)]
        sum_up(report, after, query, context)
        _credit(report, found, mender.moved)
    for checked in _outside_mirrors(session, after) if is_real else ():
        record_if_proven(checked)
    damage = [finding for finding in report.findings if finding.severity == "damage"]
    # A repair can bring more damage to light: once a model is whole, its digests explain a bare copy of it.
    is_all_tried = all(_where(finding) in tried for finding in damage if finding.repo)
    report.hint = hints.after_check(report, query, is_repair_tried=(is_real and is_all_tried) or bool(mender.hint))
    if damage:
        report.findings += mender.obstacles
    if mender.hint and damage and all(finding.repo for finding in damage):
        report.hint = mender.hint
    return report


def _outside_mirrors(session: Session, stores: list[Checked]) -> Iterable[Checked]:
    return (checked for checked in stores if not refusal_to_write(session, checked.store.path))


def _finish(reading: Reading, stores: list[Checked], mender: Mender, context: Context) -> list[Checked]:
    """Refs and the like are put right last, and by how things stand once the files are mended."""
    if not any("damaged" in checked.states() for checked in stores):
        return stores
    stores = [check(each, context) for each in reading()]
    if not sum(map(mender.put_right, _outside_mirrors(mender.session, stores))):
        return stores
    return [check(each, context) for each in reading()]


def _credit(report: Repair, found: list[Finding], set_aside: list[Finding]) -> None:
    left = {_where(finding) for finding in report.findings if finding.severity != "note"}
    whole_folders = {
        finding.folder
        for finding in report.findings
        if finding.path == "." and finding.severity != "note" and not finding.repo
    }
    unreadable = {finding.repo for finding in report.findings if (finding.path, finding.kind) == (".", UNREADABLE)}
    moved = {_where(finding): finding for finding in set_aside}
    for finding in found:
        is_seen_again = finding.repo not in unreadable and finding.folder not in whole_folders
        if finding.severity == "damage" and _where(finding) not in left and is_seen_again:
            report.repaired.append(replace(finding, moved_to=moved.pop(_where(finding), finding).moved_to))
    report.findings += moved.values()


def _price(report: Repair, plans: list[RepairPlan]) -> None:
    """A plan knows of copies elsewhere, which a check's estimate does not."""
    costs: dict[tuple[str | None, str], int] = {}
    by_content: dict[tuple[Digest, int], int] = {}
    for repair, plan in ((each, each.plan) for each in plans if each.plan):
        folder = disk.plain_path(repair.identity.scan.folder)
        costs |= {(folder, repair.renamed or present.entry.path): 0 for present in plan.present}
        for task in plan.tasks:
            cost = by_content[task.entry.digest, task.entry.size] = plan.likely_cost(task)
            costs |= {(folder, repair.renamed or entry.path): cost for need in task.needs for entry in need.entries}
    unplanned = sum(finding.bytes_to_fetch or 0 for finding in report.findings if _where(finding) not in costs)
    report.findings = [
        replace(f, bytes_to_fetch=costs.get(_where(f), f.bytes_to_fetch)) if f.severity == "damage" else f
        for f in report.findings
    ]
    report.bytes_to_fetch = unplanned + sum(by_content.values())
    report.bytes_kept = sum(size - cost for (_, size), cost in by_content.items())


def _where(finding: Finding) -> tuple[str | None, str]:
    return finding.folder, finding.path

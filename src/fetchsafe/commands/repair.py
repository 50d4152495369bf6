"""`repair`: judge, mend what is damaged, and judge again. Only the second verdict says what was repaired."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from fetchsafe.commands import hints
from fetchsafe.commands.arguments import as_words, targets_of
from fetchsafe.commands.jobs import Job, JobPlanner
from fetchsafe.commands.mending import Mender
from fetchsafe.commands.query import Query
from fetchsafe.commands.session import Session
from fetchsafe.commands.survey import Survey
from fetchsafe.commands.targets import Reading, Targets
from fetchsafe.commands.verdicts import Judged, hash_ahead, judge
from fetchsafe.core.model import Digest
from fetchsafe.core.report import Finding, Repair
from fetchsafe.stores import disk


def repair_query(session: Session, q: Query, go_ahead: Callable[[int], bool], *, check_space: bool) -> Repair:
    words = as_words(
        q.names,
        repo=q.repo,
        revision=q.revision,
        repo_type=q.repo_type,
        lock=q.lock,
        cache_dir=q.cache_dir,
        endpoint=q.endpoint,
    )
    targets = targets_of(session, q.repo, q.revision, q.repo_type, q.lock, q.quick)
    return Repairer(targets, check_space=check_space).run(q.names, words, go_ahead)


class Repairer:
    def __init__(self, targets: Targets, *, check_space: bool) -> None:
        self._targets, self._session = targets, targets.session
        self._planner = JobPlanner(self._session, is_locked=targets.lock is not None)
        self._mender = Mender(self._session, self._planner, check_space)

    def run(self, names: Sequence[str], words: Sequence[str], go_ahead: Callable[[int], bool]) -> Repair:
        session, mender = self._session, self._mender
        survey = Survey(self._targets, names)
        groups = [(reading, reading()) for reading in survey.readings]
        hash_ahead(session, (place for _, places in groups for place in places))
        before = [(reading, [judge(session, place, quick=False) for place in places]) for reading, places in groups]
        report = Repair()
        survey.sum_up(report, (judged for _, verdicts in before for judged in verdicts))

        jobs = [job for _, verdicts in before for judged in verdicts for job in self._planner.jobs(judged)]
        for job in jobs:
            if job.obstacle:
                mender.note_obstacle(job.place, job.obstacle)
        _price(report, jobs)
        is_real = go_ahead(report.bytes_to_fetch)
        if is_real and report.status == "damaged":
            for job in jobs:
                mender.mend(job)
            found, report = report.findings, Repair(bytes_fetched=mender.bytes_fetched, bytes_kept=mender.bytes_kept)
            after = [judged for reading, verdicts in before for judged in self._look_again(reading, verdicts)]
            survey.sum_up(report, after, mender.fix)
            self._credit(report, found)

        damage = [finding for finding in report.findings if finding.severity == "damage"]
        report.hint = hints.after_check(report, words)
        if damage:
            report.findings += mender.obstacles
        if damage and all(finding.repo for finding in damage) and (is_real or mender.hint):
            report.hint = mender.hint or "what remains has no good copy to be had; see the lines above"
        return report

    def _look_again(self, reading: Reading, verdicts: list[Judged]) -> list[Judged]:
        """Refs and the like are fixed last, and by how things stand once the files are mended."""
        if not any(finding.severity == "damage" for judged in verdicts for finding in judged.findings):
            return verdicts
        verdicts = [judge(self._session, place, quick=False) for place in reading()]
        if not any(judged.place.fixes for judged in verdicts):
            return verdicts
        for judged in verdicts:
            self._mender.fix(judged.place)
        return [judge(self._session, place, quick=False) for place in reading()]

    def _credit(self, report: Repair, found: list[Finding]) -> None:
        left = {_where(finding) for finding in report.findings if finding.severity != "note"}
        unreadable = {
            finding.repo for finding in report.findings if (finding.path, finding.kind) == (".", "unreadable")
        }
        moved = {_where(finding): finding for finding in self._mender.moved}
        for finding in found:
            if finding.severity == "damage" and _where(finding) not in left and finding.repo not in unreadable:
                report.repaired.append(replace(finding, moved_to=moved.pop(_where(finding), finding).moved_to))
        report.findings += moved.values()


def _price(report: Repair, jobs: list[Job]) -> None:
    """A plan knows of partials and of copies elsewhere, which a check's estimate does not."""
    costs: dict[tuple[str | None, str], int] = {}
    by_content: dict[tuple[Digest, int], int] = {}
    for folder, plan in ((disk.plain_path(job.subject.folder), job.plan) for job in jobs if job.plan):
        costs |= {(folder, present.entry.path): 0 for present in plan.present}
        for task in plan.tasks:
            cost = by_content[task.entry.digest, task.entry.size] = plan.likely_cost(task)
            costs |= {(folder, entry.path): cost for need in task.needs for entry in need.entries}
    unplanned = sum(finding.bytes_to_fetch or 0 for finding in report.findings if _where(finding) not in costs)
    report.findings = [
        replace(f, bytes_to_fetch=costs.get(_where(f), f.bytes_to_fetch)) if f.severity == "damage" else f
        for f in report.findings
    ]
    report.bytes_to_fetch = unplanned + sum(by_content.values())
    report.bytes_kept = sum(size - cost for (_, size), cost in by_content.items())


def _where(finding: Finding) -> tuple[str | None, str]:
    return finding.folder, finding.path

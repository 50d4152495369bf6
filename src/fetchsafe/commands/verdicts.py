"""Judging places, and adding the verdicts up to a report. `verify`, `audit`, `repair` and `explain` share this."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace

from fetchsafe.check.hashes import Wanted
from fetchsafe.check.judge import Judge, hashes_wanted
from fetchsafe.check.place import Place
from fetchsafe.check.subject import Subject
from fetchsafe.commands.session import Session
from fetchsafe.core.model import is_hash
from fetchsafe.core.report import Check, Finding, Target, verdict
from fetchsafe.formats.base import Problem
from fetchsafe.names.roles import role_of
from fetchsafe.runtime.threads import Background

_UPDATE_PATIENCE = 2.0


@dataclass
class Judged:
    place: Place
    by_subject: list[list[Finding]] = field(default_factory=list)

    @property
    def findings(self) -> list[Finding]:
        return [*(finding for findings in self.by_subject for finding in findings), *self.place.findings]


def hash_ahead(session: Session, places: Iterable[Place]) -> None:
    """All places at once, so that every core has work and the ETA covers the whole."""
    session.hashes.compute(w for place in places for subject in place.subjects for w in hashes_wanted(subject))


def judge(session: Session, place: Place, *, quick: bool) -> Judged:
    judged = Judged(place)
    for subject in place.subjects:
        findings = Judge(subject, session.hashes, session.monitor, quick=quick).findings()
        is_damaged = not quick and any(finding.severity == "damage" for finding in findings)
        if is_damaged and place.second_look and place.second_look(subject):
            findings = Judge(subject, session.hashes, session.monitor).findings()
        if _are_digests_invented(session, subject, findings):
            subject.digests, subject.why_unproven = {}, "no file matches its noted digest, so a mirror made those up"
            findings = Judge(subject, session.hashes, session.monitor, quick=quick).findings()
        judged.by_subject.append(findings)
    return judged


def _are_digests_invented(session: Session, subject: Subject, findings: list[Finding]) -> bool:
    """Damage does not strike every file and leave a JSON config among them sound."""
    damage = {finding.path: finding.kind for finding in findings if finding.severity == "damage"}
    if subject.manifest or not damage:
        return False
    noted = [Wanted(subject.path(n), stat, e) for n, stat in subject.files.items() if (e := subject.expected(n))]
    noted = sorted((wanted for wanted in noted if wanted.stat.size), key=lambda wanted: wanted.stat.size)
    configs = (w.entry.path for w in noted if w.entry.path.endswith(".json") and role_of(w.entry.path) == "config")
    has_sound_config = any(damage.get(name, "mismatch") == "mismatch" for name in configs)
    return has_sound_config and len(noted) > 1 and not any(map(session.hashes.matches, noted))


def require_something(judged: Judged) -> None:
    """An empty folder proves nothing, and neither does one that holds none of the repo's files."""
    place = judged.place
    if any(finding.severity != "note" for finding in judged.findings):
        return
    present = [(subject, name) for subject in place.subjects for name in subject.files if subject.covers(name)]
    if not all(subject.is_extra(name) for subject, name in present):
        return
    subject = place.subjects[0] if place.subjects else Subject(place.path, {}, place.repo)
    detail = f"none of the files here belongs to {place.repo}" if present else "there are no files to check"
    place.add(subject.finding(".", Problem("nothing-there", detail), "unchecked"))


def look_for_updates(session: Session, place: Place) -> Callable[[], None]:
    """Asks in the background, and briefly: the answer is only ever a note. Returns the function that adds it."""
    subject = place.subjects[0] if place.subjects else None
    if session.catalog.unavailable or not (subject and subject.repo and subject.commit and subject.branch):
        return lambda: None
    repo, commit, branch = subject.repo, subject.commit, subject.branch

    asking = Background(lambda: commit if is_hash(branch) else session.catalog.head(repo, branch) or commit)

    def add_note() -> None:
        if asking.wait(_UPDATE_PATIENCE) and (now := asking.result()) != commit:
            detail = f"{branch} has moved on from {commit[:8]} to {now[:8]}; fetchsafe get would update it"
            place.add(subject.finding(".", Problem("outdated", detail), "note"))

    return add_note


class Tally:
    def __init__(self, report: Check, *, quick: bool) -> None:
        self.report = report
        report._success = "structure-ok" if quick else "verified"
        self._costed: set[Hashable] = set()

    def add(self, judged: Judged, *, running_is_fine: bool = False) -> None:
        place, findings = judged.place, judged.findings
        if running_is_fine:
            findings = [replace(f, severity="note") if f.kind == "in-progress" else f for f in findings]
        for subject, found in zip(place.subjects, judged.by_subject, strict=True):
            for finding in found:
                entry = subject.expected(finding.path)
                key = entry.digest if entry else (subject.folder, finding.path)
                if finding.bytes_to_fetch and key not in self._costed:
                    self._costed.add(key)
                    self.report.bytes_to_fetch += finding.bytes_to_fetch
        files = [
            (subject, name, stat)
            for subject in place.subjects
            for name, stat in subject.files.items()
            if subject.covers(name) and not subject.is_extra(name)
        ]
        sizes = {s.links.get(name) or (s.folder, name): stat.size for s, name, stat in files}
        absent = sum(finding.kind in ("missing", "dangling-link") for finding in findings)
        self.report.findings += findings
        self.report.targets.append(
            Target(
                place.path,
                place.repo.id if place.repo else None,
                place.repo.type if place.repo else None,
                tuple(subject.commit for subject in place.subjects if subject.commit),
                len(files) + absent,
                sum(sizes.values()),
                verdict(findings, self.report._success)[0],
            )
        )

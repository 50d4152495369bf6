"""Carrying out a repair's jobs through the download path, and its fixes that need no download."""

from dataclasses import dataclass, field, replace

from fetchsafe.check.hashes import Wanted
from fetchsafe.check.place import Place
from fetchsafe.commands import execute
from fetchsafe.commands.execute import Outcome
from fetchsafe.commands.jobs import Job, JobPlanner
from fetchsafe.commands.plan import Plan
from fetchsafe.commands.recording import Recording
from fetchsafe.commands.session import Session
from fetchsafe.core.errors import FetchsafeError
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import Digest, Manifest, is_hash
from fetchsafe.core.report import Finding
from fetchsafe.names.selection import Selection
from fetchsafe.stores import disk
from fetchsafe.stores.destination import Destination


@dataclass
class Mender:
    """One repo's failure is noted as an obstacle, and does not stop the rest."""

    session: Session
    planner: JobPlanner
    check_space: bool
    bytes_fetched: int = 0
    bytes_kept: int = 0
    moved: list[Finding] = field(default_factory=list)
    obstacles: list[Finding] = field(default_factory=list)
    hint: str | None = None
    _mended: set[Digest] = field(default_factory=set)

    def mend(self, job: Job) -> None:
        if job.plan and any(task.entry.digest in self._mended for task in job.plan.tasks):
            self.planner.plan(job)  # a good copy has arrived since
        session, store, plan, manifest = self.session, job.store, job.plan, job.manifest
        if not (store and plan and manifest):
            return
        try:
            outcome = self._carry_out(job, store, manifest, plan)
        except (OSError, Fault, FetchsafeError) as error:
            if session.monitor.callback_failed:
                raise
            self.note_obstacle(job.place, error)
            return
        self.bytes_fetched += outcome.bytes_fetched
        self.bytes_kept += outcome.bytes_kept
        self.moved += [finding for finding in outcome.findings if finding.moved_to]
        self.obstacles += [finding for finding in outcome.findings if finding.severity != "note"]
        self.hint = self.hint or next((fault.hint for fault in outcome.faults), None)
        for need in (need for task in plan.tasks for need in task.needs if need.met):
            entry = need.entries[0]
            self._mended.add(entry.digest)
            self.planner.donors(job.place).add(entry.digest, need.home)
            if need.published and disk.stat_of(need.home) == need.published:
                session.hashes.vouch(Wanted(need.home, need.published, entry))

    def fix(self, place: Place) -> None:
        for finding, fix in place.fixes.items():
            try:
                moved_to = fix()
            except (OSError, FetchsafeError) as error:
                self.note_obstacle(place, error)
                continue
            if moved_to:
                self.session.set_aside.append((finding.path, moved_to))
                self.moved.append(replace(finding, severity="note", moved_to=moved_to))

    def note_obstacle(self, place: Place, error: OSError | Fault | FetchsafeError) -> None:
        cause = disk.disk_error(error, place.path) if isinstance(error, OSError) else error
        detail = cause.detail if isinstance(cause, Fault) else cause.message
        obstacle = place.finding(".", cause.kind, "unchecked", f"cannot repair: {detail}")
        if obstacle not in self.obstacles[-1:]:
            self.obstacles.append(obstacle)
        self.hint = self.hint or cause.hint

    def _carry_out(self, job: Job, store: Destination, manifest: Manifest, plan: Plan) -> Outcome:
        subject = job.subject
        if job.listing_was_wrong:
            store.prepare()
            store.save_listing(manifest)
        outcome = execute.mend(
            self.session,
            store,
            manifest,
            plan,
            obstacle=job.obstacle,
            branch=subject.branch,
            is_locked=self.planner.is_locked,
            check_space=self.check_space,
            begin=lambda: None if job.place.cache_dir else _record_origin(job, store, manifest),
        )
        if job.place.cache_dir and subject.selected and not (outcome.faults or job.obstacle):
            Recording(store, manifest).finish(sorted(filter(subject.covers, subject.selected)), Selection(), sound=None)
        return outcome


def _record_origin(job: Job, store: Destination, manifest: Manifest) -> None:
    """The folder remembers its origin and what it should hold, where all of it is from this one commit."""
    subject = job.subject
    if subject.repo and not (subject.only or subject.unprovable or subject.digests):
        paths = [name for name in {*subject.files, *job.damaged, *(subject.selected or ())} if name in manifest.entries]
        Recording(store, manifest).settle(paths, None if is_hash(subject.branch) else subject.branch)

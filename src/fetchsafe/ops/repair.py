"""`repair`: judge, mend what is damaged through the download path, and judge again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from fetchsafe.check.hashes import Wanted
from fetchsafe.check.judge import Judge
from fetchsafe.check.place import Place
from fetchsafe.check.subject import Subject
from fetchsafe.core.errors import DiskError, FetchsafeError, NotFoundError
from fetchsafe.core.faults import PATIENCE, Fault
from fetchsafe.core.model import Digest, Entry, Manifest, is_hash
from fetchsafe.core.names import refuse_unwritable
from fetchsafe.core.report import Finding, Repair
from fetchsafe.formats.base import Problem
from fetchsafe.ops import hints
from fetchsafe.ops.donors import Donors
from fetchsafe.ops.download import Access, carry_out, require_space
from fetchsafe.ops.ledger import Ledger
from fetchsafe.ops.plan import Plan, Planner
from fetchsafe.ops.shared_store import SharedStore
from fetchsafe.ops.targets import Reading, Targets
from fetchsafe.ops.verdicts import Judged, Tally, hash_ahead, judge, require_something
from fetchsafe.stores import disk, hf_files
from fetchsafe.stores.cache import CacheStore
from fetchsafe.stores.folder import FolderStore
from fetchsafe.stores.store import Store

_NO_REPO = Fault(
    "no-source", "the repo or commit that it came from is not known", hint="", final=True, error=NotFoundError
)


@dataclass
class Job:
    """The mending of one folder or snapshot."""

    place: Place
    subject: Subject
    damaged: list[str]
    manifest: Manifest | None = None
    store: Store | None = None
    plan: Plan | None = None
    obstacle: Fault | None = None


class Repairer:
    def __init__(self, targets: Targets, *, check_space: bool) -> None:
        self._targets, self._session, self._check_space = targets, targets.session, check_space
        self._report = Repair()
        self._obstacles: list[Finding] = []
        self._moved: dict[tuple[str | None, str], str] = {}
        self._mended: set[Digest] = set()
        self._hint: str | None = None

    def run(self, names: Sequence[str], words: Sequence[str], go_ahead: Callable[[int], bool]) -> Repair:
        session, cache_dir = self._session, self._session.settings.cache_dir
        is_whole_cache = not names and not self._targets.lock
        readings = [reading for name in names for reading in self._targets.named(name)]
        groups = [(reading, reading()) for reading in readings or self._targets.whole_cache(cache_dir)]
        hash_ahead(session, (place for _, places in groups for place in places))
        before = [(reading, [judge(session, place, quick=False) for place in places]) for reading, places in groups]
        jobs = [job for _, verdicts in before for judged in verdicts for job in self._jobs(judged)]

        found = [finding for _, verdicts in before for judged in verdicts for finding in judged.findings]
        tasks = {task.entry.digest: task for job in jobs if job.plan for task in job.plan.tasks}
        cost = sum(task.to_fetch for task in tasks.values())
        is_real = go_ahead(cost)
        if is_real:
            for job in jobs:
                self._mend(job)
        after = [judged for reading, verdicts in before for judged in self._look_again(reading, verdicts, is_real)]

        report, tally = self._report, Tally(self._report, quick=False)
        shared = SharedStore(cache_dir) if is_whole_cache else None
        for judged in after:
            if shared:
                shared.learn_from(judged.place)
            else:
                require_something(judged)
            if judged.place.subjects or judged.findings:
                tally.add(judged, running_is_fine=is_whole_cache)
        if shared:
            payloads = shared.unreached(session, quick=False)
            found += payloads.findings
            report.findings += [f for f in payloads.findings if not (is_real and self._fix(payloads, f))]
        if not before:
            report.findings.append(Finding(".", "nothing-there", "unchecked", f"the cache at {cache_dir} is empty"))
        if not is_real:
            report.bytes_to_fetch = cost
            report.bytes_kept = sum(task.entry.size - task.to_fetch for task in tasks.values())
        self._conclude(found, words, is_real)
        return report

    def _conclude(self, found: list[Finding], words: Sequence[str], is_real: bool) -> None:
        report = self._report
        left = {(finding.folder, finding.path) for finding in report.findings if finding.severity != "note"}
        for finding in found:
            if finding.severity == "damage" and (finding.folder, finding.path) not in left:
                report.repaired.append(replace(finding, moved_to=self._moved.get((finding.folder, finding.path))))
        report.findings += [obstacle for obstacle in self._obstacles if report.status == "damaged"]
        report.hint = hints.after_check(report, words)
        if report.status == "damaged" and is_real and all(f.repo for f in report.findings if f.severity == "damage"):
            report.hint = self._hint or "what remains has no good copy to be had; see the lines above"

    def _jobs(self, judged: Judged) -> list[Job]:
        jobs = []
        for subject, findings in zip(judged.place.subjects, judged.by_subject, strict=True):
            if damaged := [finding.path for finding in findings if finding.severity == "damage"]:
                job = Job(judged.place, subject, damaged, subject.manifest or self._from_blob_names(subject, damaged))
                self._plan(job)
                is_local = job.plan and job.manifest and all(name in job.manifest.entries for name in damaged)
                if not is_local or (job.plan and any(task.to_fetch for task in job.plan.tasks)):
                    self._ask_hub(job)
                if job.obstacle:
                    self._note_obstacle(subject, job.obstacle.kind, job.obstacle.detail, job.obstacle.hint)
                jobs.append(job)
        return jobs

    def _from_blob_names(self, subject: Subject, damaged: list[str]) -> Manifest | None:
        """With no listing, a link still names its digest, and a blob of that name elsewhere may be good."""
        donors, entries = Donors(self._session.settings.cache_dir), {}
        for name in damaged:
            digest = subject.digests.get(name)
            for path in donors.blobs_named(digest.hex) if digest else []:
                if digest and (stat := disk.stat_of(path)):
                    wanted = Wanted(path, stat, Entry(name, stat.size, digest))
                    if self._session.hashes.matches(wanted):
                        entries[name] = wanted.entry
        return Manifest(subject.repo, subject.commit, entries, False) if subject.repo and subject.commit else None

    def _ask_hub(self, job: Job) -> None:
        """Before any fetch, so that a repo that is gated or gone is left exactly as it is."""
        session, subject = self._session, job.subject
        if self._targets.lock or not (subject.repo and subject.commit):
            job.obstacle = session.unavailable if subject.repo else _NO_REPO
            job.obstacle = job.obstacle or (None if subject.commit else _NO_REPO)
            return
        try:
            manifest = session.manifest_from_hub(subject.repo, subject.commit, PATIENCE)
        except Fault as fault:
            job.obstacle = fault
            return
        if not (job.manifest and hf_files.same_files(job.manifest.entries, manifest.entries)):
            digests = {} if job.place.cache_dir else subject.digests
            if not subject.manifest:
                digests = {name: digest for name, digest in digests.items() if name not in manifest.entries}
            job.subject = replace(subject, manifest=manifest, digests=digests)
            findings = Judge(job.subject, session.hashes, session.monitor).findings()
            job.damaged = [finding.path for finding in findings if finding.severity == "damage"]
            job.manifest = manifest
            self._plan(job)

    def _plan(self, job: Job) -> None:
        subject, manifest = job.subject, job.manifest
        if manifest is None:
            return
        if job.place.cache_dir:
            job.store = CacheStore(job.place.cache_dir, job.place.repo or manifest.repo, manifest.commit)
        else:
            job.store = FolderStore(subject.folder, manifest.repo, manifest.commit)
        # A file with a digest of its own is from another commit, and a repair does not update it.
        entries = [
            entry
            for name in job.damaged
            if (entry := manifest.entries.get(name)) and subject.digests.get(name, entry.digest) == entry.digest
        ]
        donors = Donors(job.place.cache_dir or self._session.settings.cache_dir)
        planner = Planner(self._session, job.store, subject.other_commits, donors)
        job.plan = planner.plan(entries, trust_stamps=False, force=False)

    def _mend(self, job: Job) -> None:
        if job.plan and any(task.entry.digest in self._mended for task in job.plan.tasks):
            self._plan(job)  # a good copy has arrived since
        session, store, plan, manifest = self._session, job.store, job.plan, job.manifest
        if not (store and plan and manifest):
            return
        mirrors_may_help = session.settings.mirrors and job.obstacle is session.unavailable
        if job.obstacle and (session.settings.offline or not mirrors_may_help):
            plan.tasks = [task for task in plan.tasks if not task.to_fetch]
            plan.space = sum(task.entry.size for task in plan.tasks)
        if not (plan.tasks or plan.present):
            return
        try:
            refuse_unwritable(job.damaged, folds_case=store.folds_case(), windows=disk.WINDOWS)
            if self._check_space:
                require_space(plan, store)
            store.prepare()
            self._record(job, store, manifest)
            outcome = carry_out(session, store, manifest, plan, Access(manifest.commit, False, job.obstacle))
            store.finish([])
        except (OSError, FetchsafeError) as error:
            if session.monitor.callback_failed:
                raise
            cause = disk.disk_error(error, store.root) if isinstance(error, OSError) else error
            self._note_obstacle(job.subject, cause.kind, cause.message, cause.hint)
            return
        self._report.bytes_fetched += outcome.bytes_fetched
        self._report.bytes_kept += outcome.bytes_kept
        self._moved |= {(f.folder, f.path): f.moved_to for f in outcome.findings if f.moved_to}
        self._obstacles += [finding for finding in outcome.findings if finding.severity != "note"]
        self._hint = self._hint or next((fault.hint for fault in outcome.faults), None)
        for need in (need for task in plan.tasks for need in task.needs if need.met):
            self._mended.add(need.entries[0].digest)
            if need.published and disk.stat_of(need.home) == need.published:
                session.hashes.vouch(Wanted(need.home, need.published, need.entries[0]))

    def _record(self, job: Job, store: Store, manifest: Manifest) -> None:
        """The folder remembers its origin and what it should hold, so an interrupted repair is seen as unfinished."""
        subject = job.subject
        if job.place.cache_dir or subject.only or not subject.repo or subject.unprovable or subject.digests:
            return
        paths = [name for name in {*subject.files, *job.damaged, *(subject.selected or ())} if name in manifest.entries]
        branch = subject.branch if not is_hash(subject.branch) else None
        Ledger(store, manifest).settle(paths, branch)

    def _look_again(self, reading: Reading, verdicts: list[Judged], is_real: bool) -> list[Judged]:
        if not is_real or not any(f.severity == "damage" for judged in verdicts for f in judged.findings):
            return verdicts
        for judged in verdicts:
            for finding in judged.place.fixes:
                self._fix(judged.place, finding)
        return [judge(self._session, place, quick=False) for place in reading()]

    def _fix(self, place: Place, finding: Finding) -> bool:
        if finding not in place.fixes:
            return False
        try:
            place.fixes[finding]()
        except (OSError, DiskError) as error:
            cause = disk.disk_error(error, place.path) if isinstance(error, OSError) else error
            self._note_obstacle(Subject(place.path, {}, place.repo), cause.kind, cause.message, cause.hint)
            return False
        return True

    def _note_obstacle(self, subject: Subject, kind: str, detail: str, hint: str) -> None:
        self._obstacles.append(subject.finding(".", Problem(kind, f"cannot repair: {detail}"), "unchecked"))
        self._hint = self._hint or hint

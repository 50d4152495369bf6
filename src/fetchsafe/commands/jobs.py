"""What a repair will do to each folder or snapshot. Working that out writes nothing."""

from dataclasses import dataclass, replace

from fetchsafe.check.hashes import Wanted
from fetchsafe.check.judge import Judge
from fetchsafe.check.place import Place
from fetchsafe.check.subject import Subject
from fetchsafe.commands.local_copies import LocalCopies
from fetchsafe.commands.plan import Plan, Planner, readable_stat
from fetchsafe.commands.session import Session
from fetchsafe.commands.verdicts import Judged
from fetchsafe.core.errors import NotFoundError
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import Entry, Manifest
from fetchsafe.core.report import Finding
from fetchsafe.stores import hf_files
from fetchsafe.stores.destination import Destination
from fetchsafe.stores.folder.destination import FolderDestination
from fetchsafe.stores.hf_cache.destination import CacheDestination

_NO_REPO = Fault(
    "no-source", "the repo or commit that it came from is not known", hint="", final=True, error=NotFoundError
)


@dataclass
class Job:
    place: Place
    subject: Subject
    damaged: list[str]
    manifest: Manifest | None
    store: Destination | None = None
    plan: Plan | None = None
    obstacle: Fault | None = None
    """Why nothing can be fetched."""
    listing_was_wrong: bool = False


class JobPlanner:
    def __init__(self, session: Session, *, is_locked: bool) -> None:
        self._session, self.is_locked = session, is_locked
        self._donors: dict[str, LocalCopies] = {}

    def donors(self, place: Place) -> LocalCopies:
        cache_dir = place.cache_dir or self._session.settings.cache_dir
        return self._donors.setdefault(cache_dir, LocalCopies(cache_dir))

    def jobs(self, judged: Judged) -> list[Job]:
        jobs = []
        for subject, findings in zip(judged.place.subjects, judged.by_subject, strict=True):
            if damaged := _damaged(findings):
                job = Job(judged.place, subject, damaged, subject.manifest)
                job.manifest = job.manifest or self._from_blob_names(job)
                self.plan(job)
                is_listed = job.manifest and all(name in job.manifest.entries for name in damaged)
                if not (is_listed and job.plan) or any(task.to_fetch for task in job.plan.tasks):
                    self._ask_hub(job)
                jobs.append(job)
        return jobs

    def plan(self, job: Job) -> None:
        subject, manifest = job.subject, job.manifest
        if manifest is None:
            return
        if job.place.cache_dir:
            job.store = CacheDestination(job.place.cache_dir, job.place.repo or manifest.repo, manifest.commit)
        else:
            job.store = FolderDestination(subject.folder, manifest.repo, manifest.commit)
        # A file with a digest of its own is from another commit, and a repair does not update it.
        entries = [
            entry
            for name in job.damaged
            if (entry := manifest.entries.get(name)) and subject.digests.get(name, entry.digest) == entry.digest
        ]
        planner = Planner(self._session, job.store, subject.other_commits, self.donors(job.place))
        job.plan = planner.plan(entries, trust_stamps=False, force=False)

    def _from_blob_names(self, job: Job) -> Manifest | None:
        """With no listing, a link still names its digest, and a blob of that name elsewhere may be good."""
        subject, entries = job.subject, {}
        for name in subject.digests.keys() & job.damaged:
            digest = subject.digests[name]
            paths = self.donors(job.place).blobs_named(digest.hex)
            blobs = (Wanted(p, stat, Entry(name, stat.size, digest)) for p in paths if (stat := readable_stat(p)))
            if good := next(filter(self._session.hashes.matches, blobs), None):
                entries[name] = good.entry
        return Manifest(subject.repo, subject.commit, entries, False) if subject.repo and subject.commit else None

    def _ask_hub(self, job: Job) -> None:
        """Before any fetch, so that a repo that is gated or gone is left exactly as it is."""
        session, subject = self._session, job.subject
        if not (subject.repo and subject.commit):
            job.obstacle = subject.obstacle or _NO_REPO
            return
        if self.is_locked:
            job.obstacle = session.catalog.unavailable
            return
        try:
            manifest = session.catalog.listing(subject.repo, subject.commit, patient=True)
        except Fault as fault:
            job.obstacle = fault
            return
        if job.manifest and hf_files.same_files(job.manifest.entries, manifest.entries):
            return
        job.listing_was_wrong = subject.manifest is not None and subject.manifest.whole
        digests = {name: digest for name, digest in subject.digests.items() if name not in manifest.entries}
        job.subject, job.manifest = replace(subject, manifest=manifest, digests=digests), manifest
        job.damaged = _damaged(Judge(job.subject, session.hashes, session.monitor).findings())
        self.plan(job)


def _damaged(findings: list[Finding]) -> list[str]:
    return [finding.path for finding in findings if finding.severity == "damage"]

"""A cached repo, ready to be judged. The Hub is asked only about what the cache leaves open."""

import contextlib
from dataclasses import dataclass
from functools import partial

from fetchsafe.check.cache_scan import DANGLING, CachedRepo
from fetchsafe.check.judge import Judge, hashes_wanted
from fetchsafe.check.place import Place
from fetchsafe.check.structure import unreadable
from fetchsafe.check.subject import Subject
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import Manifest, RepoId
from fetchsafe.core.report import Finding
from fetchsafe.formats.base import Problem
from fetchsafe.ops.session import BRIEF_PATIENCE, Session
from fetchsafe.stores import disk, hf_files
from fetchsafe.stores.cache import repo_folder


@dataclass(frozen=True)
class Scope:
    commit: str | None = None
    only: str | None = None
    locked: Manifest | None = None
    always_list: bool = False
    """Ask the Hub for a listing that the cache lacks, even where the blobs' names leave no doubt."""


def read_cached_repo(session: Session, cache_dir: str, repo: RepoId, scope: Scope, *, quick: bool) -> Place:
    try:
        cached = CachedRepo(cache_dir, repo)
        for commit in [scope.commit] if scope.commit else cached.commits:
            subject = cached.read_snapshot(commit)
            subject.only = scope.only
            if scope.locked:
                cached.use_listing(subject, scope.locked)
                subject.selected = set(scope.locked.entries)
        has_orphans = not scope.commit and bool(cached.unused_blobs())
        for subject in cached.place.subjects:
            if not (quick or scope.locked) and _is_in_doubt(session, cached, subject, has_orphans or scope.always_list):
                _consult_hub(session, cached, subject)
            _flag_links(cached, subject, has_orphans)
            cached.check_markers(subject)
        if not scope.only:
            cached.check_refs(partial(_head, session, repo))
        if not scope.commit:
            cached.note_leftovers()
        return cached.place
    except OSError as error:
        path, problem = disk.plain_path(repo_folder(cache_dir, repo)), unreadable(error)
        finding = Finding(".", problem.kind, "unchecked", problem.detail, repo.id, repo.type, folder=path)
        return Place(path, repo, cache_dir, findings=[finding])


def _is_in_doubt(session: Session, cached: CachedRepo, subject: Subject, suspicious: bool) -> bool:
    if subject.manifest and subject.manifest.whole:
        return subject.commit in cached.from_hf_listing and cached.disagrees(subject)
    if session.unavailable:
        subject.why_unproven += f", and the Hub was not asked ({session.unavailable.detail})"
        return False
    # A blob's name proves its bytes, but not that the link to it is the right one.
    if suspicious or _shared_blobs(subject) or not all(map(subject.expected, subject.files)):
        return True
    findings = Judge(subject, session.hashes, session.monitor, quick=True).findings()
    return bool(findings or subject.flawed)


def second_look(session: Session, place: Place, subject: Subject) -> bool:
    """After damage was found by blob names alone: a mirror may have invented them. True if a listing was had."""
    if not place.cache_dir or subject.manifest or not (place.repo and subject.commit):
        return False
    with contextlib.suppress(Fault):
        subject.manifest, subject.digests = session.manifest_from_hub(place.repo, subject.commit, BRIEF_PATIENCE), {}
        session.hashes.compute(hashes_wanted(subject))
        return True
    return False


def _consult_hub(session: Session, cached: CachedRepo, subject: Subject) -> None:
    assert subject.repo and subject.commit
    try:
        manifest = session.manifest_from_hub(subject.repo, subject.commit, BRIEF_PATIENCE)
    except Fault as fault:
        subject.why_unproven += f", nor has the Hub ({fault.detail})"
        return
    saved = subject.manifest
    if saved and subject.commit in cached.from_hf_listing and not hf_files.same_files(saved.entries, manifest.entries):
        cached.mark_listing_corrupt(subject.commit, "it differs from the Hub's listing", manifest)
    cached.from_hf_listing.discard(subject.commit)
    cached.use_listing(subject, manifest)


def _flag_links(cached: CachedRepo, subject: Subject, has_orphans: bool) -> None:
    assert subject.commit
    if not (subject.manifest and subject.manifest.whole):
        for name in _shared_blobs(subject) if has_orphans else []:
            detail = "it shares its blob with another name while a blob lies unused; only a listing can tell"
            subject.flawed[name] = Problem("unproven", detail, damage=False)
        return
    unlisted = [name for name in subject.links if not subject.entry(name)]
    if subject.commit in cached.from_hf_listing and (real := [name for name in unlisted if name in subject.files]):
        cached.mark_listing_corrupt(subject.commit, f"it lacks {real[0]}, which the snapshot has", None)
        cached.use_listing(subject, None)
        return
    for name in unlisted:
        if problem := subject.flawed.pop(name, None):
            fix = partial(disk.remove, subject.path(name)) if problem.kind == DANGLING else None
            cached.place.add(subject.finding(name, problem, "damage" if fix else "unchecked"), fix)


def _shared_blobs(subject: Subject) -> list[str]:
    """Links to one blob under different file names. That happens in healthy repos too."""
    first_names: dict[str, str] = {}
    return [
        name
        for name, blob in subject.links.items()
        if first_names.setdefault(blob, name).rpartition("/")[2] != name.rpartition("/")[2]
        and name in subject.files
        and subject.files[name].size
    ]


def _head(session: Session, repo: RepoId, revision: str) -> str | None:
    with contextlib.suppress(Fault):
        return None if session.unavailable else session.hub.pin(repo, revision, BRIEF_PATIENCE).commit
    return None

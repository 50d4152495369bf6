"""A cached repo, ready to be judged. The Hub is asked only about what the cache leaves open."""

from dataclasses import dataclass
from functools import partial

from fetchsafe.check.begun import expect_begun_weights
from fetchsafe.check.cache_scan import CachedRepo
from fetchsafe.check.hashes import Wanted
from fetchsafe.check.judge import Judge
from fetchsafe.check.place import Place
from fetchsafe.check.structure import DANGLING_LINK, unreadable
from fetchsafe.check.subject import Subject
from fetchsafe.commands.session import Session
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import Manifest, RepoId, is_hash
from fetchsafe.stores import disk, gate, hf_files
from fetchsafe.stores.hf_cache.layout import repo_folder


@dataclass(frozen=True)
class Scope:
    commit: str | None = None
    only: str | None = None
    locked: Manifest | None = None
    locked_revision: str | None = None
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
        unfinished = cached.unfinished_blobs() if scope.always_list and not scope.only else []
        for subject in cached.place.subjects:
            if not (quick or scope.locked) and _is_in_doubt(session, cached, subject, has_orphans or scope.always_list):
                _consult_hub(session, cached, subject)
            if subject.commit in cached.from_hf_listing and not scope.locked:
                _test_listing(session, cached, subject, quick=quick)
            _flag_links(cached, subject, has_orphans)
            cached.check_markers(subject)
            expect_begun_weights(subject, unfinished)
            if has_orphans and not scope.only:
                cached.check_lost_links(subject)
        if not (quick or scope.locked):
            cached.place.second_look = partial(_second_look, session, cached)
        if not scope.only:
            locked = {scope.locked_revision: scope.commit} if scope.locked_revision and scope.commit else {}
            cached.check_refs(partial(session.catalog.head, repo), locked)
        if not scope.commit:
            cached.note_leftovers()
        return cached.place
    except OSError as error:
        place, problem = Place(disk.plain_path(repo_folder(cache_dir, repo)), repo, cache_dir), unreadable(error)
        place.add(place.finding(".", problem.kind, "unchecked", problem.detail))
        return place


def _is_in_doubt(session: Session, cached: CachedRepo, subject: Subject, suspicious: bool) -> bool:
    if subject.manifest and subject.manifest.whole:
        return subject.commit in cached.from_hf_listing and cached.disagrees(subject)
    if session.catalog.unavailable:
        subject.why_unproven += f", and the Hub was not asked ({session.catalog.unavailable.detail})"
        return False
    # A blob's name proves its bytes, but not that the link to it is the right one.
    if suspicious or cached.markers(subject) or _shared_blobs(subject) or not all(map(subject.expected, subject.files)):
        return True
    return bool(Judge(subject, session.hashes, session.monitor, quick=True).findings())


def _second_look(session: Session, cached: CachedRepo, subject: Subject) -> bool:
    """Damage was found by a lone witness: blob names, which a mirror may invent, or hf's listing with no links."""
    was_alone = not subject.manifest or (subject.commit in cached.from_hf_listing and not subject.links)
    before = subject.manifest
    if was_alone and not subject.obstacle:
        _consult_hub(session, cached, subject)
    return subject.manifest is not before


def _consult_hub(session: Session, cached: CachedRepo, subject: Subject) -> None:
    assert subject.repo and subject.commit
    try:
        manifest = session.catalog.listing(subject.repo, subject.commit)
    except Fault as fault:
        subject.obstacle = fault
        subject.why_unproven += f", nor has the Hub ({fault.detail})"
        return
    saved = subject.manifest
    if saved and subject.commit in cached.from_hf_listing and not hf_files.same_files(saved.entries, manifest.entries):
        cached.mark_listing_corrupt(subject.commit, "it differs from the Hub's listing", manifest)
    cached.from_hf_listing.discard(subject.commit)
    cached.use_listing(subject, manifest)
    subject.doubts.clear()


def _test_listing(session: Session, cached: CachedRepo, subject: Subject, *, quick: bool) -> None:
    """hf never revalidates its saved listing, so the blobs that it linked are better witnesses."""
    assert subject.commit and subject.manifest
    listed = {entry.digest.hex for entry in subject.manifest.entries.values()}
    for name, blob in subject.links.items():
        stat, entry, why = subject.files.get(name), subject.entry(name), None
        if stat and not entry and is_hash(blob) and blob not in listed:
            why = f"it lacks {name}, which the snapshot has"
        elif stat and entry and entry.size != stat.size and not quick:
            as_it_is = Wanted(subject.path(name), stat, entry._replace(size=stat.size))
            why = f"its size for {name} is wrong" if session.hashes.matches(as_it_is) else None
        if why:
            cached.mark_listing_corrupt(subject.commit, why, None)
            cached.use_listing(subject, None)
            return


def _flag_links(cached: CachedRepo, subject: Subject, has_orphans: bool) -> None:
    if not (subject.manifest and subject.manifest.whole):
        doubt = "it shares its blob with another name while a blob lies unused; only a listing can tell"
        subject.doubts |= {name: doubt for name in _shared_blobs(subject) if has_orphans and not subject.entry(name)}
        return
    # Even a link that the repo does not have makes hf drop the repo from its list of the cache.
    for name in [name for name, flaw in subject.flawed.items() if flaw is DANGLING_LINK and not subject.entry(name)]:
        del subject.flawed[name]
        if subject.covers(name):
            cached.place.add(
                subject.finding(name, DANGLING_LINK, "damage"), partial(gate.give_up, subject.path(name), gate.is_link)
            )


def _shared_blobs(subject: Subject) -> list[str]:
    """Links to one blob under different file names. That happens in healthy repos too."""
    first_names: dict[str, str] = {}
    shared = set()
    for name, blob in subject.links.items():
        file_name = name.rpartition("/")[2]
        if name in subject.files and subject.files[name].size and first_names.setdefault(blob, file_name) != file_name:
            shared.add(blob)
    return [name for name, blob in subject.links.items() if blob in shared]

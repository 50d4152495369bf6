"""What can be wrong with a cached repo besides its files: saved listings, markers and refs."""

from collections.abc import Iterator, Sequence

from fetchsafe.core.model import Manifest, RepoId, is_hash
from fetchsafe.formats.base import Problem
from fetchsafe.names.paths import is_safe
from fetchsafe.stores import disk, hf_files
from fetchsafe.stores.hf_cache import layout
from fetchsafe.stores.remedies import Remedy, SaveListing, StoreFault, WriteHead, WriteNote
from fetchsafe.stores.scan import CORRUPT_LISTING, NO_SNAPSHOT, Origin
from fetchsafe.stores.store import Listed


def corrupt_listing(root: str, commit: str, why: str, truth: Manifest | None) -> StoreFault:
    remedy = SaveListing(truth) if truth and truth.whole else WriteNote(hf_files.tree_path(root, commit), None)
    return StoreFault(f"trees/{commit}.json", Problem(CORRUPT_LISTING, why), "damage", remedy)


def of_snapshot(root: str, listed: Listed) -> Iterator[StoreFault]:
    scan, commit, listing = listed.scan, str(listed.commit), listed.listing
    if listed.saved_listing_flaw:
        yield corrupt_listing(root, commit, listed.saved_listing_flaw, listing)
    for name in layout.markers_in(root, commit):
        # A file that someone has added to the snapshot does not make the marker untrue of the repo.
        if name in (listing.entries if listing else scan.files):
            marker = f".no_exist/{commit}/{name}"
            problem = Problem("false-marker", f"it tells loaders that {name} does not exist, and it does")
            yield StoreFault(marker, problem, "damage", WriteNote(disk.under(root, marker), None))
    if scan.blobs and not (scan.files or scan.flawed or listed.selected or listing):
        detail = "it is empty, and may have lost its links; only the repo's file list can show that"
        yield StoreFault(f"snapshots/{commit}", Problem("unproven", detail), "unchecked")


def of_refs(root: str, repo: RepoId, commits: list[str], listed: Sequence[Listed]) -> Iterator[StoreFault]:
    contents = {name: data for name in layout.ref_names(root) if (data := layout.read_ref(root, name)) is not None}
    named = {name: layout.commit_in_ref(root, name) for name in contents}
    locked = {each.locked_revision: each.commit for each in listed if each.locked_revision and each.commit}
    recorded = _recorded_refs(listed)

    def bad(name: str, detail: str, remedy: Remedy) -> StoreFault:
        return StoreFault(f"refs/{name}", Problem("bad-ref", detail), "damage", remedy)

    def write(name: str, commit: str | None) -> WriteNote:
        return WriteNote(disk.under(root, f"refs/{name}"), commit.encode("ascii") if commit else None)

    for name, commit in named.items():
        if commit is None:
            # Only ever to a commit that is cached: a repair does not update a model.
            unnamed = [other for other in commits if other not in named.values()] or commits
            known = recorded.get(name) or (unnamed[0] if len(unnamed) == 1 else None)
            remedy = write(name, known)
            detail = "it should name a commit, and does not" if contents[name].strip(b"\0 \t\r\n") else "it is empty"
            yield bad(name, detail, remedy if known or not commits else WriteHead(remedy.path, repo, name, (*commits,)))
        elif contents[name] != commit.encode("ascii"):
            detail = "a newline or other stray bytes surround the commit, so offline loading cannot find it"
            yield bad(name, detail, write(name, commit))
        if commit and commits and commit not in commits:
            detail = f"it names commit {commit[:8]}, which is not in the cache, so offline loading by name fails"
            yield StoreFault(f"refs/{name}", Problem(NO_SNAPSHOT, detail), "unchecked")
        if commit and locked.get(name, commit) != commit:
            detail = f"it names commit {commit[:8]}, which loading by name will use; get --lock sets it back"
            yield StoreFault(f"refs/{name}", Problem("outdated", detail), "note")
    # A ref is a download's last step, so it is due only once all of the selection is here.
    whole = {each.commit for each in listed if _is_finished(each)}
    for name, due in (recorded | locked).items():
        if name not in named and due in whole and is_safe(name) and not is_hash(name):
            yield bad(name, "it was never written, so offline loading cannot find the snapshot", write(name, due))


def _is_finished(listed: Listed) -> bool:
    scan, selected = listed.scan, listed.selected
    return bool(selected and selected <= scan.files.keys() and not scan.is_downloading)


def _recorded_refs(listed: Sequence[Listed]) -> dict[str, str]:
    """The commit that we fetched last under each revision."""
    origins = sorted(
        (each.scan.origin for each in listed if isinstance(each.scan.origin, Origin)), key=lambda o: o.noted_at
    )
    return {name: origin.commit for origin in origins if origin.commit for name in origin.revisions}

"""Reading one repo's folder in the cache."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace

from fetchsafe.core.model import Entry, Manifest, RepoId, is_hash
from fetchsafe.core.units import human_size
from fetchsafe.formats.base import Problem
from fetchsafe.names.paths import STATE_FOLDER
from fetchsafe.stores import disk, foreign_partials, hf_files, leftovers
from fetchsafe.stores.hf_cache import faults, layout
from fetchsafe.stores.hf_cache.destination import CacheDestination
from fetchsafe.stores.remedies import StoreFault, WriteNote
from fetchsafe.stores.scan import CORRUPT_LISTING, IN_PROGRESS, Origin, Scan, Trust, look_at, unreadable
from fetchsafe.stores.state.records import NewerRecordError, read_record, record_path
from fetchsafe.stores.store import IsCorrupt, Label, Listed

_BEGINNING = Problem(IN_PROGRESS, "a download is running, and no file has arrived yet")
_ONLY_BEGUN = Problem("only-partials", "a download was begun here, and no file of it was finished")


class CachedRepo:
    """A `Store` with a scan for each snapshot, or for the one of `commit`."""

    def __init__(self, cache_dir: str, repo: RepoId, commit: str | None, only: str | None, *, is_named: bool) -> None:
        self._root = layout.repo_folder(cache_dir, repo)
        self._state = disk.under(self._root, STATE_FOLDER)
        self._cache_dir, self._repo, self._commit, self._only = cache_dir, repo, commit, only
        self.path, self.is_named = disk.plain_path(self._root), is_named
        self.cache_dir: str | None = cache_dir
        self.label: Label | None = None
        self.repo: RepoId | None = repo
        self._partials = leftovers.PartialBytes(self._root, cache_dir)

    def scan(self) -> list[Scan]:
        root = self._root
        self._partials = leftovers.PartialBytes(root, self.cache_dir)
        was_downloading = leftovers.is_downloading(root, self.cache_dir)
        commits = [self._commit] if self._commit else self._commits()
        scans = [self._snapshot(commit) for commit in commits]
        # One may have begun since the first look, and recorded files that were not here yet.
        is_downloading = was_downloading or leftovers.is_downloading(root, self.cache_dir)
        listings = (scan.origin.listing if isinstance(scan.origin, Origin) else None for scan in scans)
        unused = frozenset(() if self._commit or is_downloading else self._unused(zip(scans, listings, strict=True)))
        blobs = frozenset(() if is_downloading else disk.names_in(layout.blobs_folder(root)))
        partials = () if self._only or is_downloading else self._unfinished()
        adopted = {} if is_downloading else leftovers.adopted_files(root)
        return [
            replace(
                scan,
                is_content_addressed=True,
                blobs=blobs,
                unused_blobs=unused,
                wants_listing=bool(unused)
                or self._has_doubtful_marker(commit, scans)
                or self._is_named_and_unlisted(commit, scan),
                is_downloading=is_downloading,
                partials=partials,
                adopted=adopted,
            )
            for commit, scan in zip(commits, scans, strict=True)
        ]

    def faults(self, listed: Sequence[Listed], is_corrupt: IsCorrupt) -> list[StoreFault]:
        found = [fault for each in listed for fault in faults.of_snapshot(self._root, each)]
        if not self._only:
            found += faults.of_refs(self._root, self._repo, self._commits(), listed)
        if self._commit:
            return found
        odd = Problem("odd-snapshot", "it is not named after a commit; copy it out of the cache to verify it")
        names = layout.snapshot_names(self._root)
        found += [StoreFault(f"snapshots/{name}", odd, "unchecked") for name in names if not is_hash(name)]
        if not listed and leftovers.is_downloading(self._root, self.cache_dir):
            found.append(StoreFault(".", _BEGINNING, "unchecked"))
        elif not listed and self._unfinished():
            found.append(StoreFault(".", _ONLY_BEGUN, "unchecked"))
        if not any(each.scan.is_downloading for each in listed):
            for name in self._unused((each.scan, each.listing) for each in listed):
                if stat := disk.stat_of(layout.blob_path(self._root, name)):
                    orphan = Problem("orphan-blob", f"{human_size(stat.size)} that no snapshot uses")
                    found.append(StoreFault(f"blobs/{name}", orphan, "note", size=stat.size))
        everything = leftovers.leftovers_in(self._root, self.cache_dir)
        return found + leftovers.as_faults(everything, (each.listing for each in listed))

    def bytes_at_hand(self, entry: Entry) -> int:
        blob = look_at(layout.blob_path(self._root, entry.digest.hex))
        return entry.size if isinstance(blob, disk.Stat) and blob.size == entry.size else self._partials.of(entry)

    def destination(self, repo: RepoId, commit: str) -> CacheDestination:
        return CacheDestination(self._cache_dir, self._repo, commit)

    def _commits(self) -> list[str]:
        """Those with a snapshot, and those that a ref names while blobs lie unused: their snapshot may be lost."""
        commits = list(filter(is_hash, layout.snapshot_names(self._root)))
        named = {layout.commit_in_ref(self._root, name) for name in layout.ref_names(self._root)}
        lost = sorted(commit for commit in named if commit and commit not in commits)
        # `hf download --local-dir` leaves a ref too, and `hf cache rm` takes the ref with the blobs.
        has_loose_blobs = lost and self._unused((self._snapshot(commit), None) for commit in commits)
        return commits + lost if has_loose_blobs else commits

    def _snapshot(self, commit: str) -> Scan:
        origin, flaws = self._saved_origin(commit)
        folder = layout.snapshot_folder(self._root, commit)
        files, flawed, links = {}, {}, {}
        for name, item in disk.walk(folder):
            found = look_at(item.path)
            try:
                if found and item.is_symlink():
                    links[name] = layout.blob_linked_by(item.path)
            except OSError as error:
                found = unreadable(error)
            if isinstance(found, Problem):
                flawed[name] = found
            elif found:
                files[name] = found
        return Scan(folder, files, origin, self._state, self._only, flawed, links, faults=tuple(flaws))

    def _saved_origin(self, commit: str) -> tuple[Origin, list[StoreFault]]:
        """Our record's listing, or failing that hf's, and what is wrong with either."""
        origin, flaws = Origin(self._repo, commit, None, Trust.SAVED), []
        name = f"{STATE_FOLDER}/records/{commit}.json"
        try:
            if record := read_record(self._state, commit):
                origin = replace(Origin.of_record(record), repo=self._repo, trust=Trust.SAVED)
        except NewerRecordError as error:
            flaws.append(StoreFault(name, Problem("newer-record", str(error)), "unchecked"))
        except OSError as error:
            flaws.append(StoreFault(name, unreadable(error), "unchecked"))
        except ValueError as error:
            removal = WriteNote(record_path(self._state, commit), None)
            flaws.append(StoreFault(name, Problem(CORRUPT_LISTING, str(error)), "damage", removal))
        ours = origin.listing if origin.listing and origin.listing.whole else None
        try:
            entries = hf_files.read_tree(self._root, commit)
        except ValueError as error:
            return origin, [*flaws, faults.corrupt_listing(self._root, commit, str(error), ours)]
        except OSError:
            entries = None  # hf writes it for its owner alone
        if entries is None:
            return origin, flaws
        if ours is None:
            listing = replace(origin.listing or Manifest(self._repo, commit, {}), entries=entries, whole=True)
            return replace(origin, listing=listing, is_listed_by_hf=True), flaws
        if not hf_files.same_files(entries, ours.entries):
            why = "this saved file list differs from the one that the Hub gave"
            flaws.append(faults.corrupt_listing(self._root, commit, why, ours))
        return origin, flaws

    def _unused(self, snapshots: Iterable[tuple[Scan, Manifest | None]]) -> list[str]:
        used: set[str] = set()
        for scan, listing in snapshots:
            used.update(scan.links.values())
            copies = (scan.files.keys() - scan.links.keys()) & listing.entries.keys() if listing else ()
            used.update(listing.entries[name].digest.hex for name in copies if listing)
        names = (name for name in disk.names_in(disk.under(self._root, "blobs")) if name not in used)
        blobs = (name for name in names if not (foreign_partials.is_partial(name) or name.endswith(".lock")))
        return [name for name in blobs if disk.stat_of(layout.blob_path(self._root, name))]

    def _unfinished(self) -> tuple[leftovers.Leftover, ...]:
        """A partial may outlive the download that another run has finished."""
        partials = (each for each in leftovers.leftovers_in(self._root, self.cache_dir) if each.key)
        return tuple(each for each in partials if not os.path.exists(layout.blob_path(self._root, str(each.key))))

    def _is_named_and_unlisted(self, commit: str, scan: Scan) -> bool:
        """A repo that the user names is compared with a listing, unless a saved part of one has every name here."""
        listing = scan.origin.listing if isinstance(scan.origin, Origin) else None
        if not (self.is_named and listing):
            return self.is_named
        return any(name not in listing.entries for name in (*scan.files, *layout.markers_in(self._root, commit)))

    def _has_doubtful_marker(self, commit: str, scans: list[Scan]) -> bool:
        """Markers are ordinary, except for a name that a snapshot has."""
        return any(name in scan.files for name in layout.markers_in(self._root, commit) for scan in scans)

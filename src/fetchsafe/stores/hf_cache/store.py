"""Reads the cache: each repo's snapshots, refs and markers, and the blobs that repos share."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from fetchsafe.core.model import Entry, FileList, RepoId, is_hash
from fetchsafe.core.units import human_size
from fetchsafe.formats.base import Problem
from fetchsafe.names.paths import STATE_FOLDER, is_safe
from fetchsafe.stores import disk, hf_files, leftovers, writers
from fetchsafe.stores.hf_cache import layout
from fetchsafe.stores.hf_cache.destination import CacheDestination
from fetchsafe.stores.hf_cache.pulled import is_pulled
from fetchsafe.stores.scan import (
    CORRUPT_FILE_LIST,
    IN_PROGRESS,
    NO_SNAPSHOT,
    Origin,
    Remedy,
    SaveFileList,
    Scan,
    SetAside,
    StoreFault,
    Trust,
    WriteHead,
    WriteNote,
    look_at,
    unreadable,
)
from fetchsafe.stores.state.records import NewerRecordError, read_record, record_path, usable_record
from fetchsafe.stores.store import IsCorrupt, Label, Listed, leftover_faults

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
        was_downloading = writers.is_downloading(root, self.cache_dir)
        commits = [self._commit] if self._commit else self._commits()
        scans = [self._snapshot(commit) for commit in commits]
        # A download may have begun during the scan, and recorded files that were not here yet.
        is_downloading = was_downloading or writers.is_downloading(root, self.cache_dir)
        file_lists = (scan.origin.file_list if isinstance(scan.origin, Origin) else None for scan in scans)
        unused = frozenset(() if self._commit or is_downloading else self._unused(zip(scans, file_lists, strict=True)))
        blobs = frozenset(() if is_downloading else disk.names_in(layout.blobs_folder(root)))
        partials = () if self._only or is_downloading else self._unfinished()
        adopted = {} if is_downloading else leftovers.adopted_files(root)
        return [
            replace(
                scan,
                is_content_addressed=True,
                blobs=blobs,
                unused_blobs=unused,
                wants_file_list=bool(unused)
                or self._has_doubtful_marker(commit, scans)
                or self._is_named_and_unlisted(commit, scan),
                is_downloading=is_downloading,
                is_pulled=is_pulled(root, commit),
                partials=partials,
                adopted=adopted,
            )
            for commit, scan in zip(commits, scans, strict=True)
        ]

    def faults(self, listed: Sequence[Listed], is_corrupt: IsCorrupt) -> list[StoreFault]:
        found = [fault for each in listed for fault in _snapshot_faults(self._root, each)]
        if not self._only:
            found += _ref_faults(self._root, self._repo, self._commits(), listed)
        if self._commit:
            return found
        odd = Problem("odd-snapshot", "it is not named after a commit; copy it out of the cache to verify it")
        names = layout.snapshot_names(self._root)
        found += [StoreFault(f"snapshots/{name}", odd, "unchecked") for name in names if not is_hash(name)]
        if not listed and writers.is_downloading(self._root, self.cache_dir):
            found.append(StoreFault(".", _BEGINNING, "unchecked"))
        elif not listed and self._unfinished():
            found.append(StoreFault(".", _ONLY_BEGUN, "unchecked"))
        if not any(each.scan.is_downloading for each in listed):
            for name in self._unused((each.scan, each.file_list) for each in listed):
                if stat := disk.stat_of(layout.blob_path(self._root, name)):
                    orphan = Problem("orphan-blob", f"{human_size(stat.size)} that no snapshot uses")
                    found.append(StoreFault(f"blobs/{name}", orphan, "note", size=stat.size))
        everything = leftovers.leftovers_in(self._root, self.cache_dir)
        return found + leftover_faults(everything, (each.file_list for each in listed))

    def bytes_at_hand(self, entry: Entry) -> int:
        blob = look_at(layout.blob_path(self._root, entry.digest.hex))
        return entry.size if isinstance(blob, disk.Stat) and blob.size == entry.size else self._partials.of(entry)

    def destination(self, repo: RepoId, commit: str) -> CacheDestination:
        return CacheDestination(self._cache_dir, self._repo, commit)

    def _commits(self) -> list[str]:
        """The commits to scan: those with a snapshot, and those whose snapshot seems lost.

        A snapshot seems lost if a ref names its commit while blobs lie unused.
        """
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
        """A commit's origin with our record's file list, or failing that hf's, and the faults of either."""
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
            flaws.append(StoreFault(name, Problem(CORRUPT_FILE_LIST, str(error)), "damage", removal))
        ours = origin.file_list if origin.file_list and origin.file_list.whole else None
        try:
            entries = hf_files.read_tree(self._root, commit)
        except ValueError as error:
            return origin, [*flaws, _corrupt_file_list(self._root, commit, str(error), ours)]
        except OSError:
            entries = None  # hf writes it for its owner alone
        if entries is None:
            return origin, flaws
        if ours is None:
            file_list = replace(origin.file_list or FileList(self._repo, commit, {}), entries=entries, whole=True)
            return replace(origin, file_list=file_list, is_listed_by_hf=True), flaws
        if not hf_files.same_files(entries, ours.entries):
            why = "this saved file list differs from the one that the Hub gave"
            flaws.append(_corrupt_file_list(self._root, commit, why, ours))
        return origin, flaws

    def _unused(self, snapshots: Iterable[tuple[Scan, FileList | None]]) -> list[str]:
        """The names of the blobs that these snapshots neither link to nor have a copy of."""
        used: set[str] = set()
        for scan, file_list in snapshots:
            used.update(scan.links.values())
            copies = (scan.files.keys() - scan.links.keys()) & file_list.entries.keys() if file_list else ()
            used.update(file_list.entries[name].digest.hex for name in copies if file_list)
        names = (name for name in disk.names_in(layout.blobs_folder(self._root)) if name not in used)
        blobs = (name for name in names if not (writers.is_partial(name) or name.endswith(".lock")))
        return [name for name in blobs if disk.stat_of(layout.blob_path(self._root, name))]

    def _unfinished(self) -> tuple[leftovers.Leftover, ...]:
        """The abandoned partials whose blobs are still absent."""
        partials = (each for each in leftovers.leftovers_in(self._root, self.cache_dir) if each.key)
        return tuple(each for each in partials if not os.path.exists(layout.blob_path(self._root, str(each.key))))

    def _is_named_and_unlisted(self, commit: str, scan: Scan) -> bool:
        """Whether the user named this repo, and no saved file list covers every name in the snapshot."""
        file_list = scan.origin.file_list if isinstance(scan.origin, Origin) else None
        if not (self.is_named and file_list):
            return self.is_named
        return any(name not in file_list.entries for name in (*scan.files, *layout.markers_in(self._root, commit)))

    def _has_doubtful_marker(self, commit: str, scans: list[Scan]) -> bool:
        """Whether a `.no_exist` marker names a file that one of the snapshots has."""
        return any(name in scan.files for name in layout.markers_in(self._root, commit) for scan in scans)


class SharedBlobs:
    """A `Store` that reports the cache's unused shared blobs. Those in use are checked through their snapshots."""

    def __init__(self, cache_dir: str, repos: list[RepoId]) -> None:
        self.path, self._repos, self.is_named = cache_dir, repos, False
        self.cache_dir: str | None = cache_dir
        self.label: Label | None = None
        self.repo: RepoId | None = None

    def scan(self) -> list[Scan]:
        return []

    def faults(self, listed: Sequence[Listed], is_corrupt: IsCorrupt) -> list[StoreFault]:
        found, unreached = [], self._unreached()
        entries = self._listed_entries() if unreached else ()
        known = {
            entry.xet_hash: (repo, commit, entry) for repo, commit, entry in entries if entry.xet_hash in unreached
        }
        for key, (name, path, stat) in unreached.items():
            if key in known and is_corrupt(path, stat, known[key][2]):
                repo, commit, entry = known[key]
                detail = f"the shared copy of {entry.path} is corrupt, and hf would link it again"
                link = layout.blob_path(layout.repo_folder(self.path, repo), entry.digest.hex)
                remedy = SetAside(path, entry.path, stat, repo, commit, link)
                found.append(StoreFault(name, Problem("bad-shared-blob", detail), "damage", remedy, repo=repo))
            else:
                orphan = Problem("orphan-blob", f"{human_size(stat.size)} that no snapshot uses")
                found.append(StoreFault(name, orphan, "note", size=stat.size))
        return found

    def bytes_at_hand(self, entry: Entry) -> int:
        return 0

    def destination(self, repo: RepoId, commit: str) -> CacheDestination:
        return CacheDestination(self.path, repo, commit)

    def _unreached(self) -> dict[str, tuple[str, str, disk.Stat]]:
        """The name, path and stat of each shared blob that no snapshot leads to, by its Xet hash."""
        found = {}
        for name, item in disk.walk(disk.under(disk.long_path(self.path), "blobs")):
            if is_hash(item.name) and (stat := disk.stat_of(item.path)):
                found[item.name] = f"blobs/{name}", item.path, stat
        keys = {stat: key for key, (_, _, stat) in found.items()}
        for repo in self._repos if found else []:
            with contextlib.suppress(OSError):  # the repo's own store reports the error
                for _, item in disk.walk(disk.under(layout.repo_folder(self.path, repo), "snapshots")):
                    if stat := disk.stat_of(item.path):
                        found.pop(keys.get(stat, ""), None)
        return found

    def _listed_entries(self) -> Iterator[tuple[RepoId, str, Entry]]:
        for repo in self._repos:
            root = layout.repo_folder(self.path, repo)
            for commit in filter(is_hash, disk.readable_names_in(os.path.join(root, "snapshots"))):
                record = usable_record(disk.under(root, STATE_FOLDER), commit)
                entries = hf_files.usable_tree(root, commit) or (record.file_list.entries if record else {})
                yield from ((repo, commit, entry) for entry in entries.values())


def _corrupt_file_list(root: str, commit: str, why: str, truth: FileList | None) -> StoreFault:
    """The fault for a wrong file in `trees/`. A repair writes `truth` there if that is whole, or else removes it."""
    remedy = SaveFileList(truth) if truth and truth.whole else WriteNote(hf_files.tree_path(root, commit), None)
    return StoreFault(f"trees/{commit}.json", Problem(CORRUPT_FILE_LIST, why), "damage", remedy)


def _snapshot_faults(root: str, listed: Listed) -> Iterator[StoreFault]:
    """A snapshot's wrong file list, its untrue `.no_exist` markers, and its being empty."""
    scan, commit, file_list = listed.scan, str(listed.commit), listed.file_list
    if listed.saved_file_list_flaw:
        yield _corrupt_file_list(root, commit, listed.saved_file_list_flaw, file_list)
    for name in layout.markers_in(root, commit):
        # A file that someone has added to the snapshot does not make the marker untrue of the repo.
        if name in (file_list.entries if file_list else scan.files):
            marker = f".no_exist/{commit}/{name}"
            problem = Problem("false-marker", f"it tells loaders that {name} does not exist, and it does")
            yield StoreFault(marker, problem, "damage", WriteNote(disk.under(root, marker), None))
    if scan.blobs and not (scan.files or scan.flawed or listed.selected or file_list):
        detail = "it is empty, and may have lost its links; only the repo's file list can show that"
        yield StoreFault(f"snapshots/{commit}", Problem("unproven", detail), "unchecked")


def _ref_faults(root: str, repo: RepoId, commits: list[str], listed: Sequence[Listed]) -> Iterator[StoreFault]:
    """The refs that are malformed, missing, or name a commit that is not among the cached `commits`."""
    contents = {name: data for name in layout.ref_names(root) if (data := layout.read_ref(root, name)) is not None}
    named = {name: layout.commit_in_ref(root, name) for name in contents}
    locked = {each.locked_revision: each.commit for each in listed if each.locked_revision and each.commit}
    recorded = _recorded_refs(listed)
    unnamed = [commit for commit in commits if commit not in named.values()] or commits
    for name, commit in named.items():
        if commit:
            yield from _faults_of_ref(root, name, contents[name], commit, commits, locked.get(name))
            continue
        # The ref is only ever set to a cached commit, since a repair does not update a model.
        known = recorded.get(name) or (unnamed[0] if len(unnamed) == 1 else None)
        write = _write_ref(root, name, known)
        detail = "it should name a commit, and does not" if contents[name].strip(b"\0 \t\r\n") else "it is empty"
        yield _bad_ref(name, detail, write if known or not commits else WriteHead(write.path, repo, name, (*commits,)))
    # A ref is a download's last step, so it is due only once all of the selection is here.
    whole = {each.commit for each in listed if _is_finished(each)}
    for name, due in (recorded | locked).items():
        if name not in named and due in whole and is_safe(name) and not is_hash(name):
            detail = "it was never written, so offline loading cannot find the snapshot"
            yield _bad_ref(name, detail, _write_ref(root, name, due))


def _faults_of_ref(
    root: str, name: str, content: bytes, commit: str, cached: list[str], locked: str | None
) -> Iterator[StoreFault]:
    """What is wrong with a ref that does name a commit. `locked` is the commit that a lock file gives it."""
    if content != commit.encode("ascii"):
        detail = "a newline or other stray bytes surround the commit, so offline loading cannot find it"
        yield _bad_ref(name, detail, _write_ref(root, name, commit))
    if cached and commit not in cached:
        detail = f"it names commit {commit[:8]}, which is not in the cache, so offline loading by name fails"
        yield StoreFault(f"refs/{name}", Problem(NO_SNAPSHOT, detail), "unchecked")
    if locked and locked != commit:
        detail = f"it names commit {commit[:8]}, which loading by name will use; get --lock sets it back"
        yield StoreFault(f"refs/{name}", Problem("outdated", detail), "note")


def _bad_ref(name: str, detail: str, remedy: Remedy) -> StoreFault:
    return StoreFault(f"refs/{name}", Problem("bad-ref", detail), "damage", remedy)


def _write_ref(root: str, name: str, commit: str | None) -> WriteNote:
    return WriteNote(disk.under(root, f"refs/{name}"), commit.encode("ascii") if commit else None)


def _is_finished(listed: Listed) -> bool:
    scan, selected = listed.scan, listed.selected
    return bool(selected and selected <= scan.files.keys() and not scan.is_downloading)


def _recorded_refs(listed: Sequence[Listed]) -> dict[str, str]:
    """The commit that we fetched last under each revision."""
    origins = sorted(
        (each.scan.origin for each in listed if isinstance(each.scan.origin, Origin)), key=lambda o: o.noted_at
    )
    return {name: origin.commit for origin in origins if origin.commit for name in origin.revisions}

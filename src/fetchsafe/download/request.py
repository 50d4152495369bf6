"""What a `get` asks for, and the file list, the names and the destination that follow from it."""

import contextlib
import os
from dataclasses import dataclass, replace
from functools import partial

from fetchsafe.catalog import Access, Found
from fetchsafe.check.hashes import Wanted
from fetchsafe.core.errors import (
    NetworkError,
    NotFoundError,
    UsageError,
)
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import Digest, Entry, FileList, RepoId, is_hash
from fetchsafe.names.paths import STATE_FOLDER, is_forbidden_on_windows, is_safe
from fetchsafe.names.roles import is_needed_to_load
from fetchsafe.names.selection import Selection, excluded_by, select
from fetchsafe.runtime.loop import in_thread
from fetchsafe.session import Session
from fetchsafe.sources.protocols import FileListReply, Subset, subset_for
from fetchsafe.stores import disk
from fetchsafe.stores.destination import Destination
from fetchsafe.stores.folder import folder_destination
from fetchsafe.stores.hf_cache.destination import CacheDestination
from fetchsafe.stores.hf_cache.layout import blob_linked_by, commit_in_ref, repo_folder
from fetchsafe.stores.kinds import own_folder
from fetchsafe.stores.single_file import FileDestination, FlatDestination
from fetchsafe.stores.state.records import Asked, Record, usable_record, usable_records


@dataclass(frozen=True)
class Request:
    """What to download, and where to."""

    repo: RepoId
    revision: str
    selection: Selection
    folder: str | None = None
    force: bool = False
    dry_run: bool = False
    allow_broken_upstream: bool = False
    check_space: bool = True
    locked: FileList | None = None
    output: str | None = None
    """The path for the one file that is selected, or with a separator at its end, the folder."""
    finishes_what_is_here: bool = False
    """Without a source for some files, the others are still verified and published."""
    is_flat: bool = False
    """`output` is a folder that takes several files, each under its own name."""
    replaces_nothing: bool = False
    """A file that is here already and differs stays as it is, and fails the download."""

    def takes_whole_model(self, paths: list[str]) -> bool:
        """Whether the selected `paths` are all that a loader wants: no files were named, or all of a lock's."""
        if self.locked and set(filter(is_needed_to_load, self.locked.entries)).issubset(paths):
            return True
        selection = self.selection
        is_narrowed = selection.files or selection.include or selection.exclude or selection.variant
        return not is_narrowed and selection.weights in (None, "auto")

    def to_record(self, file_list: FileList) -> Asked:
        """A selection of exact names is left out: the record has those names in any case."""
        selection = self.selection
        is_exact = bool(selection.files) and selection == Selection(selection.files, dialect=selection.dialect)
        is_exact = is_exact and all(name in file_list.entries for name in selection.files)
        return Asked(self.revision, bool(self.locked), () if is_exact or self.locked else (selection,))

    def turned_down(self, file_list: FileList) -> set[str]:
        """The files that the selection excludes, as opposed to those that it merely does not name."""
        refusals = replace(self.selection, files=(), include=(), quant=None)
        with contextlib.suppress(UsageError):
            if refusals != Selection(dialect=refusals.dialect):
                return set(file_list.entries).difference(select(refusals, file_list.sizes()).paths)
        return set()


async def look_up(session: Session, request: Request) -> Found:
    """The file list to download by. Without the Hub, a finished lock or blobs' names may stand in for a saved one."""
    catalog, settings, subset = session.catalog, session.settings, subset_for(request.selection)
    repo, revision = request.repo, request.revision
    if request.locked:
        return found_in_lock(session, request, request.locked)
    if settings.offline and subset is None:
        folder = request.folder or own_folder(settings, repo, revision)
        if record := await in_thread(partial(_finished_lock, settings.cache_dir, folder, repo, revision)):
            session.monitor.say("info", f"working offline, so {repo} is taken to be the files that were locked")
            entries = {path: record.file_list.entries[path] for path in sorted(record.selected)}
            return _found(replace(record.file_list, entries=entries), revision, catalog.unavailable_for(repo))
    try:
        return await catalog.look_up(repo, revision, request.folder, subset, afresh=request.force)
    except (Fault, NotFoundError) as error:
        fault = error if isinstance(error, Fault) else catalog.unavailable_for(repo)
        if request.force or not (fault and fault.error is NetworkError):
            raise
        if file_list := await in_thread(partial(_verified_by_blob_names, session, repo, revision, subset)):
            return _found(file_list, revision, fault)
        raise


def found_in_lock(session: Session, request: Request, locked: FileList) -> Found:
    """A lock's file list needs no request to the endpoint."""
    session.catalog.note_origin(locked)
    return _found(locked, request.revision, session.catalog.unavailable_for(request.repo))


def _found(file_list: FileList, revision: str, unavailable: Fault | None) -> Found:
    return Found(FileListReply(file_list), Access(file_list.commit, unavailable=unavailable, branch=revision))


def _finished_lock(cache_dir: str, folder: str | None, repo: RepoId, revision: str) -> Record | None:
    """The record of a finished `get --lock`, if that is what the destination holds under this revision."""
    if folder:
        records = usable_records(disk.under(disk.long_path(folder), STATE_FOLDER))
        record = next((record for record in records if repo.is_same(record.file_list.repo)), None)
    else:
        commit = _cached_commit(cache_dir, repo, revision)
        record = usable_record(disk.under(repo_folder(cache_dir, repo), STATE_FOLDER), commit) if commit else None
    if record and record.locked and not record.file_list.whole:
        return record if revision in (record.file_list.commit, *record.revisions) else None
    return None


def _verified_by_blob_names(session: Session, repo: RepoId, revision: str, subset: Subset | None) -> FileList | None:
    """The named files, if the cache has each as a blob whose bytes match its name."""
    commit = _cached_commit(session.settings.cache_dir, repo, revision)
    if not (commit and subset and not subset.folders and all(map(is_safe, subset.names))):
        return None
    cache, entries = CacheDestination(session.settings.cache_dir, repo, commit), {}
    for name in subset.names:
        path = disk.under(cache.folder, name)
        stat = disk.stat_of(path)
        if not (stat and os.path.islink(path) and is_hash(blob := blob_linked_by(path))):
            return None
        entry = entries[name] = Entry(name, stat.size, Digest.of(blob, lfs=len(blob) == 64))
        if not session.hashes.matches(Wanted(path, stat, entry)):
            return None
    return FileList(repo, commit, entries, whole=False)


def _cached_commit(cache_dir: str, repo: RepoId, revision: str) -> str | None:
    if not repo.is_on_hub:
        return None
    return revision if is_hash(revision) else commit_in_ref(repo_folder(cache_dir, repo), revision)


def choose(session: Session, listed: FileListReply, selection: Selection) -> list[str]:
    """The names that the selection takes from the file list. Raises if there are none, or if any is gated."""
    file_list = listed.file_list
    sizes = file_list.sizes() | listed.masked if listed.masked else file_list.sizes()
    if not file_list.whole:  # an exclusion may well match outside what is listed
        unmatched = [word for word in selection.exclude if not excluded_by(replace(selection, exclude=(word,)), sizes)]
        selection = replace(selection, exclude=tuple(word for word in selection.exclude if word not in unmatched))
    selected = select(selection, sizes)
    for warning in selected.warnings:
        session.monitor.say_once("warning", warning)
    if listed.why_masked and any(path in listed.masked for path in selected.paths):
        raise listed.why_masked
    if not selected.paths:
        raise UsageError(f"{file_list.repo} has no files at this revision", "check --revision")
    return selected.paths


def destination_for(session: Session, request: Request, file_list: FileList, paths: list[str]) -> Destination:
    repo, commit = file_list.repo, file_list.commit
    revision = commit if request.locked else request.revision
    if request.output and request.is_flat:
        return FlatDestination(request.output, repo, commit, revision)
    if request.output:
        if paths[1:]:
            raise UsageError(
                f"--output takes one file, and {len(paths):,} are selected", "name one, or use --local-dir"
            )
        return FileDestination(output_file(request.output, paths[0]), repo, commit, revision)
    if folder := request.folder or own_folder(session.settings, repo, request.revision):
        return folder_destination(folder, repo, commit)
    return CacheDestination(session.settings.cache_dir, repo, commit)


def output_file(output: str, name: str) -> str:
    """The path at which --output saves the repo's file of this name."""
    if not output.endswith(os.sep):
        return output
    name = name.rpartition("/")[2]
    if disk.WINDOWS and is_forbidden_on_windows(name):
        raise UsageError(f"Windows does not allow the name {name!r}", "give --output a file name")
    if disk.is_special(path := output + name) or os.path.isdir(path):
        raise UsageError(f"{path} is there already, and is not a regular file", "move it away, or choose another path")
    return path

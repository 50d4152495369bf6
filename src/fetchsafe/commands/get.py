"""One `get`, from a request to a verdict."""

import contextlib
import os
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from fetchsafe.catalog import Access, Found, own_folder
from fetchsafe.check.findings import Location
from fetchsafe.commands.arguments import read_repo
from fetchsafe.core.errors import (
    BrokenUpstreamError,
    DiskError,
    FetchsafeError,
    ListingError,
    NetworkError,
    NotFoundError,
    UsageError,
)
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import FileList, RepoId, is_hash
from fetchsafe.core.report import Download, Finding, described
from fetchsafe.core.units import MIB, counted, human_size
from fetchsafe.download import offline, refs, upstream
from fetchsafe.download.execute import Transferred, carry_out, describe, require_space
from fetchsafe.download.local_copies import LocalCopies
from fetchsafe.download.plan import Plan, Planner
from fetchsafe.download.recheck import no_longer_right, unreadable_files
from fetchsafe.download.recording import Recording
from fetchsafe.formats.base import Problem
from fetchsafe.names.paths import folded, refuse_unwritable
from fetchsafe.names.roles import is_needed_to_load
from fetchsafe.names.selection import Selection, excluded_by, select
from fetchsafe.names.weights import auto_saving
from fetchsafe.runtime.loop import in_thread
from fetchsafe.runtime.settings import absolute
from fetchsafe.session import Session
from fetchsafe.sources.protocols import FileListReply, subset_for
from fetchsafe.stores import disk
from fetchsafe.stores.destination import Destination
from fetchsafe.stores.disk_limits import require_usable
from fetchsafe.stores.folder import notes
from fetchsafe.stores.folder.destination import folder_destination
from fetchsafe.stores.hf_cache.destination import CacheDestination
from fetchsafe.stores.scan import UNREADABLE, unreadable
from fetchsafe.stores.single_file import FileDestination
from fetchsafe.stores.spelling import Spellings
from fetchsafe.stores.state.claims import running

_MOST_RESTARTS = 3
_SAVING_WORTH_A_WORD = 100 * MIB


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


def destination_for(session: Session, file_list: FileList, request: Request) -> Destination:
    if folder := request.folder or own_folder(session.settings, file_list.repo, request.revision):
        return folder_destination(folder, file_list.repo, file_list.commit)
    return CacheDestination(session.settings.cache_dir, file_list.repo, file_list.commit)


def choose(session: Session, listed: FileListReply, selection: Selection) -> list[str]:
    file_list = listed.file_list
    sizes = file_list.sizes() | listed.masked if listed.masked else file_list.sizes()
    if not file_list.whole:  # an exclusion may well match outside what is listed
        idle = [word for word in selection.exclude if not excluded_by(replace(selection, exclude=(word,)), sizes)]
        selection = replace(selection, exclude=tuple(word for word in selection.exclude if word not in idle))
    selected = select(selection, sizes)
    for warning in selected.warnings:
        session.monitor.say_once("warning", warning)
    if listed.why_masked and any(path in listed.masked for path in selected.paths):
        raise listed.why_masked
    if not selected.paths:
        raise UsageError(f"{file_list.repo} has no files at this revision", "check --revision")
    return selected.paths


async def fetch(session: Session, request: Request) -> Download:
    catalog, subset = session.async_catalog, subset_for(request.selection)
    look_up = partial(catalog.look_up, request.repo, request.revision, request.folder, subset)
    if request.locked:
        catalog.note_origin(request.locked)
        access = Access(
            request.locked.commit, unavailable=catalog.unavailable_for(request.repo), branch=request.revision
        )
        found = Found(FileListReply(request.locked), access)
    else:
        found = await _look_up(session, request)
    attempt = await in_thread(partial(_plan, session, request, found))
    # A commit's saved file list is as good as a new one. What a branch was at is not, once there is something to fetch.
    is_settled = is_hash(request.revision) and catalog.can_fetch(found.access.unavailable)
    if found.was_hasty and attempt.to_fetch and not (is_settled or request.dry_run):
        attempt = await in_thread(partial(_plan, session, request, await look_up(patient=True)))
    fetched_before = 0
    for restarts_left in reversed(range(_MOST_RESTARTS + 1)):
        download, outcome = await _carry_out(session, request, attempt)
        download.bytes_fetched = fetched_before = fetched_before + download.bytes_fetched
        vanished = any(fault.kind in ("no-revision", "not-found") for fault in outcome.faults)
        if not vanished or not restarts_left or request.locked or is_hash(request.revision):
            break
        # The history may have been rewritten. Partials are keyed by digest, and carry over.
        found = await look_up(afresh=True)
        if found.file_list.commit == download.commit:
            break
        gone, now = download.commit[:8], found.file_list.commit[:8]
        session.monitor.say("warning", f"commit {gone} is gone; {request.revision} is now at {now}")
        attempt = await in_thread(partial(_plan, session, request, found))
    _raise_unless_proven(download, outcome)
    return download


async def _look_up(session: Session, request: Request) -> Found:
    """Without the Hub, a finished lock or the names of blobs may take the place of a saved file list."""
    catalog, settings, subset = session.async_catalog, session.settings, subset_for(request.selection)
    repo, revision = request.repo, request.revision

    def found(file_list: FileList, fault: Fault | None) -> Found:
        return Found(FileListReply(file_list), Access(file_list.commit, unavailable=fault, branch=revision))

    if settings.offline and subset is None:
        folder = request.folder or own_folder(settings, repo, revision)
        if record := await in_thread(partial(offline.finished_lock, settings.cache_dir, folder, repo, revision)):
            session.monitor.say("info", f"working offline, so {repo} is taken to be the files that were locked")
            entries = {path: record.file_list.entries[path] for path in sorted(record.selected)}
            return found(replace(record.file_list, entries=entries), catalog.unavailable_for(repo))
    try:
        return await catalog.look_up(repo, revision, request.folder, subset, afresh=request.force)
    except (Fault, NotFoundError) as error:
        fault = error if isinstance(error, Fault) else catalog.unavailable_for(repo)
        if request.force or not (fault and fault.error is NetworkError):
            raise
        if file_list := await in_thread(partial(offline.proven_by_blob_names, session, repo, revision, subset)):
            return found(file_list, fault)
        raise


@dataclass(frozen=True)
class _Attempt:
    """The plan for one commit, and what it was made from."""

    found: Found
    paths: list[str]
    destination: Destination
    recording: Recording
    plan: Plan
    to_fetch: int
    read_only: DiskError | None

    def bookkeeping(self) -> contextlib.AbstractContextManager[None]:
        """A finished copy on a read-only disk is as good as any, although nothing can be noted about it."""
        return contextlib.nullcontext() if self.plan.tasks else contextlib.suppress(OSError)


def _plan(session: Session, request: Request, found: Found) -> _Attempt:
    file_list = found.file_list
    paths = choose(session, found.listed, request.selection)
    destination = destination_for(session, file_list, request)
    if request.output:
        if paths[1:]:
            raise UsageError(
                f"--output takes one file, and {len(paths):,} are selected", "name one, or use --local-dir"
            )
        destination = FileDestination(_output_file(request.output, paths[0]), file_list.repo, file_list.commit)
    recording = Recording(destination, file_list, found.record, found.listed.folders)
    _refuse_collisions(request, destination, file_list, paths, recording)
    planner = Planner(session, destination, recording.earlier_file_lists, LocalCopies(session.settings), file_list)
    was_there = os.path.isdir(destination.state)
    read_only = None if request.dry_run else _prepare(destination, found.access)
    if not (request.dry_run or was_there):  # an empty disk does not show whether it folds case
        _refuse_collisions(request, destination, file_list, paths, recording)
    plan = planner.plan([file_list.entries[path] for path in paths], trust_stamps=True, force=request.force)
    if plan.denied:
        name = min(plan.denied)
        more = f" (and {counted(len(plan.denied) - 1, 'more file')})" if len(plan.denied) > 1 else ""
        hint = "have its owner make it readable; --force-download sets it aside and fetches everything again"
        raise DiskError(f"{name}{more}: {UNREADABLE}: {plan.denied[name].strerror}", hint)
    to_fetch = sum(task.to_fetch for task in plan.tasks)
    _mention_saving(session, request.selection, file_list, to_fetch)
    return _Attempt(found, paths, destination, recording, plan, to_fetch, read_only)


def _output_file(output: str, name: str) -> str:
    if not output.endswith(os.sep):
        return output
    refuse_unwritable([name := name.rpartition("/")[2]], folds_case=False, windows=disk.WINDOWS)
    if disk.is_special(path := output + name) or os.path.isdir(path):
        raise UsageError(f"{path} is there already, and is not a regular file", "give --output another path")
    return path


def _refuse_collisions(
    request: Request, destination: Destination, file_list: FileList, paths: list[str], recording: Recording
) -> None:
    """Refuse names that the disk cannot tell apart from each other, or from the commit's files that are here."""
    if request.output:
        return
    folds_case = destination.folds_case()
    refuse_unwritable(paths, folds_case=folds_case, windows=disk.WINDOWS)
    if not folds_case:
        return
    selected, spellings = {folded(path): path for path in paths}, Spellings(destination.folder)
    for other in (*file_list.entries, *recording.known_names):  # a lock lists only a part of the commit
        if (path := selected.get(folded(other), other)) != other and spellings.on_disk(other) == other:
            raise ListingError(
                f"{path!r} would collide with {other!r}, which is in {disk.plain_path(destination.folder)} already",
                f"move {other!r} away, or use a disk that tells upper case from lower",
            )


async def _carry_out(session: Session, request: Request, attempt: _Attempt) -> tuple[Download, Transferred]:
    destination, found, plan = attempt.destination, attempt.found, attempt.plan
    if request.dry_run:
        outcome = await in_thread(partial(describe, destination, found.file_list, plan, done=False))
        return _download(request, destination, outcome, "planned"), outcome
    fault = found.access.unavailable
    can_copy = bool(session.mirror_folders) and not all(task.to_fetch for task in plan.tasks)
    if attempt.to_fetch and fault and not (can_copy or session.async_catalog.can_fetch(fault)):
        lacking = [entry.path for task in plan.tasks if task.to_fetch for need in task.needs for entry in need.entries]
        what = f"{counted(len(lacking), 'file')}{', such as' if lacking[1:] else ':'} {min(lacking)}"
        raise fault.error(f"{fault.detail}, and the copy on disk lacks {what}", fault.hint)
    if plan.tasks and attempt.read_only:
        raise attempt.read_only
    with contextlib.ExitStack() as run:
        await in_thread(partial(_begin, request, attempt, run))
        outcome = await carry_out(session, destination, found.file_list, plan, found.access, request.check_space)
        ref_kept = None
        if isinstance(destination, CacheDestination) and not outcome.faults:
            ref_kept = await refs.prepare_to_move(
                session, destination, found, request.revision, is_whole_model=_is_whole_model(request, attempt.paths)
            )
    await in_thread(partial(_conclude, session, request, attempt, outcome, ref_kept))
    return _download(request, destination, outcome, "verified"), outcome


def _is_whole_model(request: Request, paths: list[str]) -> bool:
    """Whether the request takes all that a loader wants: by choosing no files itself, or all that a lock has."""
    if request.locked and set(filter(is_needed_to_load, request.locked.entries)).issubset(paths):
        return True
    selection = request.selection
    return not (selection.files or selection.include or selection.exclude) and selection.weights in (None, "auto")


def _begin(request: Request, attempt: _Attempt, run: contextlib.ExitStack) -> None:
    destination, file_list = attempt.destination, attempt.found.file_list
    if request.check_space:
        require_space(attempt.plan, destination)
    with attempt.bookkeeping():
        destination.prepare()
    if attempt.plan.tasks:
        homes = (
            destination.visible(entry) for task in attempt.plan.tasks for need in task.needs for entry in need.entries
        )
        start = len(disk.under(destination.folder, ""))
        require_usable(destination.state, (home[start:].replace(os.sep, "/") for home in homes))
    key = run.enter_context(running(destination.partials)) if attempt.plan.tasks else None
    with attempt.bookkeeping():
        unwanted = _left_out(request.selection, file_list)
        attempt.recording.begin(attempt.paths, request.revision, attempt.found.endpoint, unwanted, key)
        destination.save_file_list(file_list)


def _conclude(
    session: Session, request: Request, attempt: _Attempt, outcome: Transferred, ref_kept: Problem | None
) -> None:
    """Look at the files once more, and if all is well, record that and write the ref."""
    found, destination, recording, plan = attempt.found, attempt.destination, attempt.recording, attempt.plan
    file_list = found.file_list
    location = Location(destination.folder, file_list.repo, file_list.commit)

    def is_all_there() -> bool:
        changing = Problem("changing", "another program removed or changed it during the download")
        lost = dict.fromkeys(no_longer_right(session, destination, plan), changing)
        lost |= {name: unreadable(error) for name, error in unreadable_files(destination, plan).items()}
        if lost:
            outcome.findings += [location.finding(name, lost[name], "unchecked") for name in sorted(lost)]
            outcome.files = [replace(file, state="failed") if file.path in lost else file for file in outcome.files]
        return not (lost or outcome.faults)

    if not request.output and destination.folds_case():
        with contextlib.suppress(OSError):  # the old spelling opens the same file
            Spellings(destination.folder).correct(file.path for file in outcome.files if file.state != "failed")
    is_whole = is_all_there()
    names = upstream.worth_inspecting([file.path for file in outcome.files if file.state != "failed"])
    fingerprint = upstream.fingerprint(file_list, names)
    flaws = [] if fingerprint == recording.sound else upstream.upstream_findings(session, destination, file_list, names)
    for flaw in flaws:
        is_allowed = request.allow_broken_upstream and flaw.severity == "upstream"
        outcome.findings.append(replace(flaw, severity="note") if is_allowed else flaw)
    if is_whole:
        sound, locked = (
            None if flaws else fingerprint,
            bool(request.locked) and len(attempt.paths) == len(file_list.entries),
        )
        moved = True
        with attempt.bookkeeping():
            outcome.findings += (notes := recording.finish(attempt.paths, request.selection, sound, locked=locked))
            moved = any(note.moved_to for note in notes)
        is_whole = not moved or is_all_there()  # the last look comes after the last move
    if is_whole:
        destination.finish([] if ref_kept else [request.revision])
        outcome.findings += [location.finding(".", ref_kept, "note")] if ref_kept else []
    if found.access.unavailable and not (session.settings.offline or request.locked or outcome.faults):
        detail = f"could not look for updates ({found.access.unavailable.detail})"
        outcome.findings.append(location.finding(".", Problem("no-update-check", detail), "note"))


def _prepare(destination: Destination, access: Access) -> DiskError | None:
    """Finds out early whether the destination can be written, and whether it takes symlinks."""
    try:
        if not access.unavailable or os.path.isdir(destination.root):
            destination.prepare()
    except OSError as error:
        return disk.disk_error(error, destination.root)
    return None


def _left_out(selection: Selection, file_list: FileList) -> set[str]:
    """The files that this command turns down, as opposed to those that it merely does not name."""
    refusals = replace(selection, files=(), include=(), quant=None)
    with contextlib.suppress(UsageError):
        if refusals != Selection(dialect=selection.dialect):
            return set(file_list.entries).difference(select(refusals, file_list.sizes()).paths)
    return set()


def _mention_saving(session: Session, selection: Selection, file_list: FileList, to_fetch: int) -> None:
    if to_fetch >= _SAVING_WORTH_A_WORD and selection == Selection(dialect=selection.dialect):
        sizes = file_list.sizes()
        saving, total = auto_saving(sizes), sum(sizes.values())
        if saving >= max(_SAVING_WORTH_A_WORD, total // 5):
            message = f"--weights auto would save {human_size(saving)} of {human_size(total)}: duplicate weights"
            session.monitor.say_once("info", message)


def _download(request: Request, destination: Destination, outcome: Transferred, success: str) -> Download:
    # As with hf, naming exactly one file gives that file's path.
    first = outcome.files[0].path
    path = (
        disk.under(destination.folder, first) if request.selection == Selection(files=(first,)) else destination.folder
    )
    return Download(
        path=Path(_output_file(request.output, first) if request.output else disk.plain_path(path)),
        repo=destination.repo.full_id,
        repo_type=destination.repo.type,
        commit=destination.commit,
        files=outcome.files,
        findings=outcome.findings,
        bytes_fetched=outcome.bytes_fetched,
        bytes_kept=outcome.bytes_kept,
        bytes_to_fetch=outcome.bytes_to_fetch,
        _success=success,
    )


def _raise_unless_proven(download: Download, outcome: Transferred) -> None:
    if download.ok:
        return
    error: FetchsafeError
    wrong = [finding for finding in download.findings if finding.severity != "note"]
    broken = [finding for finding in wrong if finding.severity == "upstream"]
    first = (broken or wrong)[0]
    more = f" (and {counted(len(wrong) - 1, 'more file')})" if wrong[1:] else ""
    if broken:
        message = f"{first.path} is an exact copy, but the original cannot load: {described(first)}{more}"
        hint = "downloading again will not help; try another --revision, or accept it with --allow-broken-upstream"
        error = BrokenUpstreamError(message, hint)
    elif outcome.faults:
        fault = next((fault for fault in outcome.faults if fault.detail == first.detail), outcome.faults[0])
        hint = fault.hint or "run the same command again: what has arrived is kept"
        error = fault.error(f"could not fetch {first.path}{more}: {fault.detail}", hint)
    else:
        hint = "check the file's permissions" if first.kind == "unreadable" else "run the same command again"
        error = DiskError(f"{first.path}: {first.detail}{more}", hint)
    download.hint, error.report = error.hint, download
    raise error


async def get_as_hfd(
    session: Session,
    text: str,
    selection: Selection,
    *,
    dataset: bool,
    revision: str | None,
    local_dir: str | None,
    allow_broken_upstream: bool = False,
    space_check: bool = True,
) -> Download:
    # Scripts pass unset variables, which hfd takes for no value at all.
    include, exclude = (tuple(filter(None, patterns)) for patterns in (selection.include, selection.exclude))
    selection = replace(selection, include=include, exclude=exclude, dialect="hfd")
    repo, revision, selection = read_repo(session, text, "dataset" if dataset else None, revision or None, selection)
    folder = absolute(local_dir or repo.id.rpartition("/")[2])
    exposed = notes.hfd_files_with_token(disk.long_path(folder))
    for name in exposed:
        session.monitor.say("warning", f"{name}: {notes.TOKEN_WARNING}")
    request = Request(repo, revision or repo.default_branch, selection, folder)
    download = await fetch(
        session, replace(request, allow_broken_upstream=allow_broken_upstream, check_space=space_check)
    )
    download.findings += [Finding(name, "token-on-disk", "note", notes.TOKEN_WARNING) for name in exposed]
    return download

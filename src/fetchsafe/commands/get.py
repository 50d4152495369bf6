"""One `get`, from a request to a verdict."""

import contextlib
import os
from dataclasses import dataclass, replace
from pathlib import Path

from fetchsafe.catalog import Access, Found
from fetchsafe.check.findings import Location
from fetchsafe.commands import upstream
from fetchsafe.commands.execute import Outcome, carry_out, describe, require_space
from fetchsafe.commands.local_copies import LocalCopies
from fetchsafe.commands.plan import Planner
from fetchsafe.commands.recheck import no_longer_right
from fetchsafe.commands.recording import Recording
from fetchsafe.commands.session import Session
from fetchsafe.core.errors import BrokenUpstreamError, DiskError, FetchsafeError, UsageError
from fetchsafe.core.model import Manifest, RepoId, is_hash
from fetchsafe.core.report import Download
from fetchsafe.core.units import MIB, counted, human_size
from fetchsafe.formats.base import Problem
from fetchsafe.names.paths import refuse_unwritable
from fetchsafe.names.selection import Selection, select
from fetchsafe.names.weights import auto_saving
from fetchsafe.stores import disk
from fetchsafe.stores.destination import Destination
from fetchsafe.stores.folder.destination import FolderDestination
from fetchsafe.stores.hf_cache.destination import CacheDestination
from fetchsafe.stores.state.runs import running

_MOST_RESTARTS = 3
_SAVING_WORTH_A_WORD = 100 * MIB


@dataclass(frozen=True)
class Request:
    repo: RepoId
    revision: str
    selection: Selection
    folder: str | None = None
    force: bool = False
    dry_run: bool = False
    allow_broken_upstream: bool = False
    check_space: bool = True
    locked: Manifest | None = None


def destination_for(session: Session, manifest: Manifest, folder: str | None) -> Destination:
    if folder:
        return FolderDestination(folder, manifest.repo, manifest.commit)
    return CacheDestination(session.settings.cache_dir, manifest.repo, manifest.commit)


def choose(session: Session, found: Found, selection: Selection) -> list[str]:
    selected = select(selection, found.manifest.sizes() | found.masked)
    for warning in selected.warnings:
        session.monitor.say_once("warning", warning)
    if any(path in found.masked for path in selected.paths):
        raise session.catalog.hub.gated(found.manifest.repo)
    if not selected.paths:
        raise UsageError(f"{found.manifest.repo} has no files at this revision", "check --revision")
    return selected.paths


def fetch(session: Session, request: Request) -> Download:
    if request.locked:
        found = Found(request.locked, Access(request.locked.commit, unavailable=session.catalog.unavailable))
    else:
        found = session.catalog.look_up(request.repo, request.revision, request.folder, afresh=request.force)
    fetched_before = 0
    for restarts_left in reversed(range(_MOST_RESTARTS + 1)):
        download, outcome = _attempt(session, request, found)
        download.bytes_fetched = fetched_before = fetched_before + download.bytes_fetched
        vanished = any(fault.kind in ("no-revision", "not-found") for fault in outcome.faults)
        if not vanished or not restarts_left or request.locked or is_hash(request.revision):
            break
        # The history was rewritten, or the endpoint serves branches only. Partials are keyed by digest, and carry over.
        again = session.catalog.look_up(request.repo, request.revision, request.folder, afresh=True)
        if again.manifest.commit != found.manifest.commit:
            gone, now = found.manifest.commit[:8], again.manifest.commit[:8]
            session.monitor.say("warning", f"commit {gone} is gone; {request.revision} is now at {now}")
        elif found.access.ref != request.revision and any(fault.kind == "no-revision" for fault in outcome.faults):
            again.access = replace(again.access, ref=request.revision)
        else:
            break
        found = again
    _raise_unless_proven(download, outcome)
    return download


def _attempt(session: Session, request: Request, found: Found) -> tuple[Download, Outcome]:
    manifest = found.manifest
    paths = choose(session, found, request.selection)
    destination = destination_for(session, manifest, request.folder)
    refuse_unwritable(paths, folds_case=destination.folds_case(), windows=disk.WINDOWS)
    recording = Recording(destination, manifest, found.record)
    read_only = None if request.dry_run else _prepare(destination, found.access)
    planner = Planner(session, destination, recording.earlier_manifests, LocalCopies(session.settings.cache_dir))
    plan = planner.plan([manifest.entries[path] for path in paths], trust_stamps=True, force=request.force)
    to_fetch = sum(task.to_fetch for task in plan.tasks)
    _mention_saving(session, request.selection, manifest, to_fetch)

    if request.dry_run:
        outcome = describe(destination, manifest, plan, done=False)
        return _download(request, destination, outcome, "planned"), outcome
    if to_fetch and found.access.unavailable and not session.catalog.can_fetch(found.access.unavailable):
        fault = found.access.unavailable
        lacking = sum(len(need.entries) for task in plan.tasks if task.to_fetch for need in task.needs)
        raise fault.error(f"{fault.detail}, and the copy on disk lacks {counted(lacking, 'file')}", fault.hint)
    if plan.tasks and read_only:
        raise read_only
    if request.check_space:
        require_space(plan, destination)

    # A finished copy on a read-only disk is as good as any, although nothing can be noted about it.
    def bookkeeping() -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if plan.tasks else contextlib.suppress(OSError)

    with bookkeeping():
        destination.prepare()
    with running(destination.partials) if plan.tasks else contextlib.nullcontext() as run:
        with bookkeeping():
            recording.begin(paths, request.revision, found.endpoint, _left_out(request.selection, manifest), run)
            destination.save_listing(manifest)
        outcome = carry_out(session, destination, manifest, plan, found.access)
    location = Location(destination.folder, manifest.repo, manifest.commit)
    if lost := no_longer_right(session, destination, plan):
        problem = Problem("changing", "another program removed or changed it during the download")
        outcome.findings += [location.finding(name, problem, "unchecked") for name in sorted(lost)]
        outcome.files = [replace(file, state="failed") if file.path in lost else file for file in outcome.files]
    names = upstream.needed_to_load([file.path for file in outcome.files if file.state != "failed"])
    fingerprint = upstream.fingerprint(manifest, names)
    flaws = (
        []
        if fingerprint == recording.sound
        else upstream.upstream_findings(session, destination.folder, manifest, names)
    )
    for flaw in flaws:
        is_allowed = request.allow_broken_upstream and flaw.severity == "upstream"
        outcome.findings.append(replace(flaw, severity="note") if is_allowed else flaw)
    if not (outcome.faults or lost):
        with bookkeeping():
            outcome.findings += recording.finish(paths, request.selection, sound=None if flaws else fingerprint)
        destination.finish([request.revision])
    if found.access.unavailable and not session.settings.offline and not outcome.faults:
        detail = f"could not look for updates ({found.access.unavailable.detail})"
        outcome.findings.append(location.finding(".", Problem("no-update-check", detail), "note"))
    return _download(request, destination, outcome, "verified"), outcome


def _prepare(destination: Destination, access: Access) -> DiskError | None:
    """Finds out early whether the destination can be written, and whether it takes symlinks."""
    try:
        if not access.unavailable or os.path.isdir(destination.root):
            destination.prepare()
    except OSError as error:
        return disk.disk_error(error, destination.root)
    return None


def _left_out(selection: Selection, manifest: Manifest) -> set[str]:
    """The files that this command turns down, as opposed to those that it merely does not name."""
    refusals = replace(selection, files=(), include=(), quant=None)
    with contextlib.suppress(UsageError):
        return manifest.entries.keys() - set(select(refusals, manifest.sizes()).paths)
    return set()


def _mention_saving(session: Session, selection: Selection, manifest: Manifest, to_fetch: int) -> None:
    if to_fetch >= _SAVING_WORTH_A_WORD and selection == Selection(dialect=selection.dialect):
        sizes = manifest.sizes()
        saving, total = auto_saving(sizes), sum(sizes.values())
        if saving >= max(_SAVING_WORTH_A_WORD, total // 5):
            message = f"--weights auto would save {human_size(saving)} of {human_size(total)}: duplicate weights"
            session.monitor.say_once("info", message)


def _download(request: Request, destination: Destination, outcome: Outcome, success: str) -> Download:
    # As with hf, naming exactly one file gives that file's path.
    first = outcome.files[0].path
    path = (
        disk.under(destination.folder, first) if request.selection == Selection(files=(first,)) else destination.folder
    )
    return Download(
        path=Path(disk.plain_path(path)),
        repo=destination.repo.id,
        repo_type=destination.repo.type,
        commit=destination.commit,
        files=outcome.files,
        findings=outcome.findings,
        bytes_fetched=outcome.bytes_fetched,
        bytes_kept=outcome.bytes_kept,
        bytes_to_fetch=outcome.bytes_to_fetch,
        _success=success,
    )


def _raise_unless_proven(download: Download, outcome: Outcome) -> None:
    if download.ok:
        return
    error: FetchsafeError
    wrong = [finding for finding in download.findings if finding.severity != "note"]
    broken = [finding for finding in wrong if finding.severity == "upstream"]
    first = (broken or wrong)[0]
    more = f" (and {counted(len(wrong) - 1, 'more file')})" if wrong[1:] else ""
    if broken:
        message = f"{first.path} matches the Hub's digest but cannot load: {first.kind}: {first.detail}{more}"
        hint = "downloading again will not help; try another --revision, or accept it with --allow-broken-upstream"
        error = BrokenUpstreamError(message, hint)
    elif outcome.faults:
        fault = next((fault for fault in outcome.faults if fault.detail == first.detail), outcome.faults[0])
        hint = fault.hint or "run the same command again: what has arrived is kept"
        error = fault.error(f"could not fetch {first.path}{more}: {fault.detail}", hint)
    else:
        error = DiskError(f"{first.path}: {first.detail}{more}", "run the same command again")
    download.hint, error.report = error.hint, download
    raise error

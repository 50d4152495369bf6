"""`get` and `hfd`: look up the commit, download it, start again if it vanishes, and report."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from fetchsafe.catalog import Found
from fetchsafe.commands.arguments import read_repo
from fetchsafe.core.errors import (
    BrokenUpstreamError,
    DiskError,
    FetchsafeError,
)
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import is_hash
from fetchsafe.core.report import Download, Finding, described
from fetchsafe.core.units import counted
from fetchsafe.download.local_copies import LocalCopies
from fetchsafe.download.repo_download import RepoDownload
from fetchsafe.download.request import Request, destination_for, look_up, output_file
from fetchsafe.download.transfer import Transferred
from fetchsafe.names.quants import is_model_gguf, is_quant_name, quant_sizes, sizes_by_name
from fetchsafe.names.selection import Selection
from fetchsafe.runtime.loop import in_thread
from fetchsafe.runtime.settings import absolute
from fetchsafe.session import Session
from fetchsafe.sources.protocols import subset_for
from fetchsafe.stores import disk
from fetchsafe.stores.destination import Destination
from fetchsafe.stores.folder import TOKEN_WARNING, hfd_files_with_token

ChooseQuant = Callable[[dict[str, int]], str | None]

_MOST_RESTARTS = 3
_MANY_QUANTS = 3


async def fetch(
    session: Session, request: Request, found: Found | None = None, shared_copies: LocalCopies | None = None
) -> Download:
    """Returns only if every selected file is verified, or after a dry run. An error carries the report.

    `found` is given by a caller that has looked the request up already.
    """
    catalog, copies = session.catalog, shared_copies or LocalCopies(session)
    ask_endpoint = partial(
        catalog.look_up, request.repo, request.revision, request.folder, subset_for(request.selection)
    )

    async def planned(found: Found) -> RepoDownload:
        return await in_thread(partial(RepoDownload, session, request, found, copies))

    if found is None:
        found = await look_up(session, request)
        await in_thread(partial(mention_quants, session, request, found))
    attempt = await planned(found)
    # The endpoint was given little time, since a saved file list was at hand. That list will do for a commit, but a
    # branch may have moved: before fetching anything by it, wait for the endpoint's answer.
    is_pinned = is_hash(request.revision) and catalog.can_fetch(found.access.unavailable)
    if found.gave_up_early and attempt.plan.bytes_to_fetch and not (is_pinned or request.dry_run):
        attempt = await planned(await ask_endpoint(patient=True))
    result = await attempt.run()
    for _ in range(0 if request.locked or is_hash(request.revision) else _MOST_RESTARTS):
        if not any(fault.kind in ("no-revision", "not-found") for fault in result.faults):
            break
        # The history may have been rewritten. Partials are keyed by digest, and carry over.
        found, commit = await ask_endpoint(afresh=True), attempt.destination.commit
        if found.file_list.commit == commit:
            break
        now = found.file_list.commit[:8]
        session.monitor.say("warning", f"commit {commit[:8]} is gone; {request.revision} is now at {now}")
        attempt, fetched_before = await planned(found), result.bytes_fetched
        result = await attempt.run()
        result.bytes_fetched += fetched_before
    report = _report(request, attempt.destination, result)
    if not report.ok:
        error = _error_for(report.findings, result.faults)
        report.hint, error.report = error.hint, report
        raise error
    return report


def fetch_chosen_quant(session: Session, request: Request, choose_quant: ChooseQuant) -> Download:
    """`fetch` for a blocking caller, which is asked on its own thread if the repo has many quants."""
    found = session.loop.call(look_up, session, request)
    return session.loop.call(fetch, session, _with_chosen_quant(session, request, found, choose_quant), found)


async def fetch_chosen_quant_async(session: Session, request: Request, choose_quant: ChooseQuant) -> Download:
    """The same for an async caller, which is asked in a worker thread."""
    found = await look_up(session, request)
    chosen = await in_thread(partial(_with_chosen_quant, session, request, found, choose_quant))
    return await fetch(session, chosen, found)


def _with_chosen_quant(session: Session, request: Request, found: Found, choose_quant: ChooseQuant) -> Request:
    if (quants := _quants_to_choose_from(session, request, found)) and (quant := choose_quant(quants)):
        return replace(request, selection=Selection(quant=quant))
    return request


def mention_quants(session: Session, request: Request, found: Found) -> None:
    if quants := _quants_to_choose_from(session, request, found):
        example = "Q4_K_M" if "Q4_K_M" in quants else list(quants)[len(quants) // 2]
        what = f"{request.repo} has {len(quants)} quants, and all are selected: {sizes_by_name(quants)}"
        session.monitor.say_once("info", f"{what}; for one, name it, as in {request.repo}:{example}")


def _quants_to_choose_from(session: Session, request: Request, found: Found) -> dict[str, int]:
    """The size of each quant, smallest first, if nothing was chosen, there are many, and some are not here yet."""
    is_plain = request.selection == Selection(dialect=request.selection.dialect) and not request.locked
    if not is_plain or request.output or request.repo.type != "model":
        return {}
    entries = found.file_list.entries
    models = {path: entries[path].size for path in filter(is_model_gguf, entries)}
    quants = {name: size for name, size in reversed(quant_sizes(models).most_common()) if is_quant_name(name)}
    if len(quants) < _MANY_QUANTS:
        return {}
    destination = destination_for(session, request, found.file_list, list(models))
    places = ((destination.visible(entries[path]), destination.home(entries[path])) for path in models)
    return {} if all(any(map(os.path.exists, either)) for either in places) else quants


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
    """`get`, with the arguments and the default folder of the hfd script."""
    # Scripts pass unset variables, which hfd takes for no value at all.
    include, exclude = (tuple(filter(None, patterns)) for patterns in (selection.include, selection.exclude))
    selection = replace(selection, include=include, exclude=exclude, dialect="hfd")
    repo, revision, selection = read_repo(session, text, "dataset" if dataset else None, revision or None, selection)
    folder = absolute(local_dir or repo.id.rpartition("/")[2])
    exposed = hfd_files_with_token(disk.long_path(folder))
    for name in exposed:
        session.monitor.say("warning", f"{name}: {TOKEN_WARNING}")
    request = Request(repo, revision or repo.default_branch, selection, folder)
    download = await fetch(
        session, replace(request, allow_broken_upstream=allow_broken_upstream, check_space=space_check)
    )
    download.findings += [Finding(name, "token-on-disk", "note", TOKEN_WARNING) for name in exposed]
    return download


def _report(request: Request, destination: Destination, result: Transferred) -> Download:
    first = result.files[0].path
    if request.output:
        path = request.output if request.is_flat else output_file(request.output, first)
    elif request.selection == Selection(files=(first,)):  # as with hf, naming exactly one file gives that file's path
        path = disk.plain_path(disk.under(destination.folder, first))
    else:
        path = disk.plain_path(destination.folder)
    return Download(
        path=Path(path),
        repo=destination.repo.full_id,
        repo_type=destination.repo.type,
        commit=destination.commit,
        files=result.files,
        findings=result.findings,
        bytes_fetched=result.bytes_fetched,
        bytes_kept=result.bytes_kept,
        bytes_to_fetch=result.bytes_to_fetch,
        _success="planned" if request.dry_run else "verified",
    )


def _error_for(findings: list[Finding], faults: list[Fault]) -> FetchsafeError:
    """Names the first file that is not verified, and counts the rest."""
    wrong = [finding for finding in findings if finding.severity != "note"]
    broken = [finding for finding in wrong if finding.severity == "upstream"]
    first = (broken or wrong)[0]
    more = f" (and {counted(len(wrong) - 1, 'more file')})" if wrong[1:] else ""
    if broken:
        message = f"{first.path} is an exact copy, but the original cannot load: {described(first)}{more}"
        hint = "downloading again will not help; try another --revision, or accept it with --allow-broken-upstream"
        return BrokenUpstreamError(message, hint)
    if faults:
        fault = next((fault for fault in faults if fault.detail == first.detail), faults[0])
        hint = fault.hint or "run the same command again: what has arrived is kept"
        return fault.error(f"could not fetch {first.path}{more}: {fault.detail}", hint)
    hint = "check the file's permissions" if first.kind == "unreadable" else "run the same command again"
    return DiskError(f"{first.path}: {first.detail}{more}", hint)

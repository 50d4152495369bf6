"""One `fleet`: pins each repo to a commit, runs rounds until every node has verified it or cannot, and reports."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray

from fetchsafe.cluster.delivery import Delivery, NodeStatus, answer_of, most_under_way
from fetchsafe.cluster.members import Member, checked_address, joined
from fetchsafe.cluster.node import PinnedRepo
from fetchsafe.cluster.parcels import Packer, Survey
from fetchsafe.commands.arguments import locked_at, read_repo
from fetchsafe.core.errors import BrokenUpstreamError, FetchsafeError, IntegrityError, NetworkError, UsageError
from fetchsafe.core.model import RepoId
from fetchsafe.core.report import Download, Finding, Fleet, NodeResult
from fetchsafe.core.units import counted
from fetchsafe.download.request import Request, choose
from fetchsafe.names.selection import Selection
from fetchsafe.runtime.monitor import TICK, Progress
from fetchsafe.runtime.settings import StrPath, absolute
from fetchsafe.session import Session
from fetchsafe.sources.protocols import FileListReply
from fetchsafe.stores.lockfile import Lock, read_lock

# Finding a sender of wrong bytes takes two rounds: one with several senders, and one with a single one. Two remain.
_MOST_ROUNDS = 4

ByNode = dict[str, Any]


@dataclass(frozen=True)
class Order:
    """The arguments of `fleet` that say what goes where."""

    repos: tuple[str, ...]
    repo_type: str | None
    revision: str | None
    selection: Selection
    lock: StrPath | None
    cache_dir: StrPath | None
    local_dir: StrPath | None
    allow_broken_upstream: bool
    check_space: bool


def run_fleet(session: Session, order: Order, address: str | None, resource: str | None) -> Fleet:
    """Returns only if every node has verified every repo. An error carries the report."""
    address = checked_address(address)
    repos = _pin_repos(session, order)
    report, failures = Fleet(), []
    with joined(address, resource) as members:
        for pinned in repos:
            where = f"{pinned.file_list.repo} at {pinned.file_list.commit[:8]}"
            session.monitor.say("info", f"putting {where} on {counted(len(members), 'node')}")
            statuses, notes = _spread(session, pinned, members)
            report.nodes += [_row(pinned, state) for state in statuses]
            report.findings += notes
            failures += [(state.member, state.failure) for state in statuses if state.failure]
    report.bytes_from_origin = sum(row.bytes_from_origin for row in report.nodes)
    if failures:
        member, worst = max(failures, key=lambda failure: failure[1].exit_code)
        nodes = f"{len({member.id for member, _ in failures}):,} of {counted(len(members), 'node')}"
        kind = type(worst) if worst.exit_code == report.exit_code else FetchsafeError
        error = kind(f"not verified on {nodes}; {member.host} {member.id[:8]}: {worst.message}", worst.hint)
        report.hint, error.report = error.hint, report
        raise error
    return report


def _spread(session: Session, pinned: PinnedRepo, members: list[Member]) -> tuple[list[NodeStatus], list[Finding]]:
    """Run rounds until each node has a verified copy or a failure. Also returns the notes of the nodes' `get`."""
    statuses = {member.id: NodeStatus(member) for member in members}
    room = min(member.object_store for member in members) // 2
    packer, shared = Packer(pinned.entries, room // most_under_way(len(members))), ray.put(pinned)
    gather = partial(_gather, session, len(pinned.paths), sum(entry.size for entry in pinned.entries))
    notes: dict[Finding, None] = {}
    wrong: set[str] = set()
    for number in range(_MOST_ROUNDS):
        surveys = _survey(statuses, gather, shared, is_retry=number > 0)
        wrong = {entry.path for entry in pinned.entries if any(entry.digest in each.wrong for each in surveys.values())}
        Delivery(session, pinned, statuses, packer, surveys).run()
        notes |= dict.fromkeys(_finish(session, statuses, gather))
        if all(state.download or state.failure for state in statuses.values()):
            break
    why_lacking = _why_lacking(session, list(statuses.values()), wrong)
    for state in statuses.values():
        state.failure = state.failure or (None if state.download else why_lacking)
    return list(statuses.values()), list(notes)


def _gather(session: Session, files: int, size: int, calls: ByNode) -> ByNode:
    """The answers to calls that may hash the whole repo. Progress is counted in whole nodes."""
    waiting = list(calls.values())
    while waiting:
        waiting = ray.wait(waiting, num_returns=len(waiting), timeout=TICK)[1]
        done, total = len(calls) - len(waiting), len(calls)
        session.monitor.emit(Progress("hashing", done * size, total * size, done * files, total * files, 0))
    return {node: answer_of(call) for node, call in calls.items()}


def _survey(
    statuses: dict[str, NodeStatus], gather: Callable[[ByNode], ByNode], pinned: Any, *, is_retry: bool
) -> dict[str, Survey]:
    calls = {
        node: state.member.actor.survey.remote(pinned, is_retry, state.has_sent_own_files)
        for node, state in statuses.items()
        if not state.failure
    }
    surveys = {}
    for node, answer in gather(calls).items():
        statuses[node].download, statuses[node].has_sent_own_files = None, False
        if isinstance(answer, Survey):
            surveys[node] = answer
        else:
            statuses[node].failure = answer
    return surveys


def _finish(session: Session, statuses: dict[str, NodeStatus], gather: Callable[[ByNode], ByNode]) -> list[Finding]:
    calls = {node: state.member.actor.finish.remote() for node, state in statuses.items() if not state.failure}
    notes = []
    for node, answer in gather(calls).items():
        state = statuses[node]
        result, warnings = (answer, []) if isinstance(answer, FetchsafeError) else answer
        report = result if isinstance(result, Download) else result.report
        replacements = _replacements(report) if isinstance(report, Download) else ()
        for warning in dict.fromkeys([*warnings, *replacements]):
            session.monitor.say_once("warning", f"{state.member.host} {node[:8]}: {warning}")
        notes += [finding for finding in report.findings if finding.severity == "note"] if report else []
        if isinstance(result, Download):
            state.download = result
        elif not isinstance(result, NetworkError | IntegrityError):  # those mean that bytes are lacking or wrong
            state.failure = result
    return notes


def _replacements(download: Download) -> Iterator[str]:
    """A line for each old file that may have been someone's work."""
    repaired = {file.path for file in download.files if file.state == "repaired"}
    for note in download.findings:
        if note.moved_to:
            yield f"{note.path} was set aside, as {note.moved_to}"
        elif note.path in repaired and note.kind in ("mismatch", "surplus"):
            yield f"{note.path} differed, and was replaced; repair --undo on that node puts it back"


def _why_lacking(session: Session, statuses: list[NodeStatus], wrong: set[str]) -> FetchsafeError:
    if wrong:
        message = f"{min(wrong)} arrived with wrong bytes from every sender that was tried"
        return IntegrityError(message, "run fetchsafe get on one node, which tells whether the source's copy is bad")
    if session.settings.offline:
        return NetworkError(
            "working offline, and no node has every file", "get the repo onto one node first, or drop --offline"
        )
    errors = (state.origin_error for state in statuses if state.origin_error)
    return next(errors, NetworkError("some bytes never arrived", "run the same command again"))


def _row(pinned: PinnedRepo, state: NodeStatus) -> NodeResult:
    member, failure, repo = state.member, state.failure, pinned.file_list.repo
    download = None if failure else state.download
    status = "broken-upstream" if isinstance(failure, BrokenUpstreamError) else "incomplete"
    return NodeResult(
        *(member.id, member.host, repo.id, repo.type, pinned.file_list.commit),
        status=download.status if download else status,
        path=str(download.path) if download else None,
        bytes_received=state.received,
        bytes_from_origin=state.from_origin,
        error=failure.kind if failure else None,
        detail=failure.message if failure else None,
    )


def _pin_repos(session: Session, order: Order) -> list[PinnedRepo]:
    cache_dir, folder = _on_nodes(order.cache_dir, "--cache-dir"), _on_nodes(order.local_dir, "--local-dir")
    lock = None if order.lock is None else read_lock(absolute(order.lock))
    wishes = [read_repo(session, text, order.repo_type, order.revision, order.selection) for text in order.repos]
    if lock and not wishes:
        wishes = [(pin.file_list.repo, order.revision, order.selection) for pin in lock.matching(None)]
    if not wishes:
        raise UsageError("name a repo, or a lock file", "fetchsafe fleet org/model --ray-address auto")
    if folder and wishes[1:]:
        raise UsageError("--local-dir takes one repo, and there are several", "name one, or use the cache")
    for repo, _, _ in wishes:
        if not repo.is_on_hub:  # another registry's address and token would be each node's own
            raise UsageError(f"fleet takes only the Hub's repos, not {repo}", "run fetchsafe get on each node")
    repos = []
    for repo, asked, selection in wishes:
        revision, listed = _pin(session, repo, asked, lock)
        request = Request(
            *(listed.file_list.repo, revision, selection, folder),
            allow_broken_upstream=order.allow_broken_upstream,
            check_space=order.check_space,
        )
        repos.append(PinnedRepo(request, listed.file_list, choose(session, listed, selection), cache_dir))
    return repos


def _pin(session: Session, repo: RepoId, revision: str | None, lock: Lock | None) -> tuple[str, FileListReply]:
    if lock:
        pin = locked_at(lock, repo, revision)
        session.catalog.note_origin(pin.file_list)
        return pin.revision, FileListReply(pin.file_list)
    revision = revision or "main"
    found = session.loop.call(partial(session.catalog.look_up, repo, revision, None, patient=True))
    if found.access.unavailable and not session.settings.offline:
        session.monitor.say("warning", f"could not look for updates ({found.access.unavailable.detail})")
    return revision, found.listed


def _on_nodes(path: StrPath | None, flag: str) -> str | None:
    """A path for use on the nodes. A relative one is refused, since Ray chooses their working folders."""
    if path is not None and not os.path.isabs(os.path.expanduser(path)):
        raise UsageError(f"{flag} is a folder on each node, so it cannot be relative", "begin it with / or with '~/'")
    return None if path is None else os.fspath(path)

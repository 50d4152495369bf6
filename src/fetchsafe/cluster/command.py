"""One `fleet`: runs rounds for each job until every node has verified its copy or cannot, and reports."""

from collections.abc import Callable
from functools import partial
from typing import Any

import ray

from fetchsafe.cluster.delivery import Account, Delivery, answer_of, most_under_way
from fetchsafe.cluster.jobs import Job, Order, jobs_for
from fetchsafe.cluster.members import Member, checked_address, joined
from fetchsafe.cluster.parcels import Packer, Survey
from fetchsafe.core.errors import BrokenUpstreamError, FetchsafeError, IntegrityError, NetworkError
from fetchsafe.core.events import Progress
from fetchsafe.core.report import Download, Finding, Fleet, NodeResult
from fetchsafe.core.units import counted
from fetchsafe.runtime.monitor import TICK
from fetchsafe.session import Session

# Wrong bytes from several senders, then from one alone, leave two rounds for others to send the right ones.
_MOST_ROUNDS = 4

ByNode = dict[str, Any]


def spread(session: Session, job: Job, members: list[Member]) -> tuple[list[Account], list[Finding]]:
    """Each account ends with a download or a failure. The findings are the notes of the nodes' `get`."""
    accounts = {member.id: Account(member) for member in members}
    room = min(member.object_store for member in members) // 2
    packer, shared_job = Packer(job.entries, room // most_under_way(len(members))), ray.put(job)
    gather = partial(_gather, session, len(job.paths), sum(entry.size for entry in job.entries))
    notes: dict[Finding, None] = {}
    wrong: set[str] = set()
    for number in range(_MOST_ROUNDS):
        surveys = _survey(accounts, gather, shared_job, is_retry=number > 0)
        wrong = {entry.path for entry in job.entries if any(entry.digest in each.wrong for each in surveys.values())}
        Delivery(session, job, accounts, packer, surveys).run()
        notes |= dict.fromkeys(_finish(session, accounts, gather))
        if all(account.download or account.failure for account in accounts.values()):
            break
    why_lacking = _why_lacking(session, list(accounts.values()), wrong)
    for account in accounts.values():
        account.failure = account.failure or (None if account.download else why_lacking)
    return list(accounts.values()), list(notes)


def _gather(session: Session, files: int, size: int, calls: ByNode) -> ByNode:
    """The answers to calls that may hash the whole repo. Progress is counted in whole nodes."""
    waiting = list(calls.values())
    while waiting:
        waiting = ray.wait(waiting, num_returns=len(waiting), timeout=TICK)[1]
        done, total = len(calls) - len(waiting), len(calls)
        session.monitor.emit(Progress("hashing", done * size, total * size, done * files, total * files, 0))
    return {node: answer_of(call) for node, call in calls.items()}


def _survey(
    accounts: dict[str, Account], gather: Callable[[ByNode], ByNode], job: Any, *, is_retry: bool
) -> dict[str, Survey]:
    calls = {
        node: account.member.actor.survey.remote(job, is_retry, account.has_sent_own_files)
        for node, account in accounts.items()
        if not account.failure
    }
    surveys = {}
    for node, answer in gather(calls).items():
        accounts[node].download, accounts[node].has_sent_own_files = None, False
        if isinstance(answer, Survey):
            surveys[node] = answer
        else:
            accounts[node].failure = answer
    return surveys


def _finish(session: Session, accounts: dict[str, Account], gather: Callable[[ByNode], ByNode]) -> list[Finding]:
    calls = {node: account.member.actor.finish.remote() for node, account in accounts.items() if not account.failure}
    notes = []
    for node, answer in gather(calls).items():
        account = accounts[node]
        result, warnings = (answer, []) if isinstance(answer, FetchsafeError) else answer
        report = result if isinstance(result, Download) else result.report
        found = [finding for finding in report.findings if finding.severity == "note"] if report else []
        moves = [f"{finding.path} was set aside, as {finding.moved_to}" for finding in found if finding.moved_to]
        for warning in dict.fromkeys([*warnings, *moves]):
            session.monitor.say_once("warning", f"{account.member.host} {node[:8]}: {warning}")
        notes += found
        if isinstance(result, Download):
            account.download = result
        elif not isinstance(result, NetworkError | IntegrityError):  # those mean that bytes are lacking or wrong
            account.failure = result
    return notes


def _why_lacking(session: Session, accounts: list[Account], wrong: set[str]) -> FetchsafeError:
    if wrong:
        message = f"{min(wrong)} arrived with wrong bytes from every sender that was tried"
        return IntegrityError(message, "run fetchsafe get on one node, which tells whether the source's copy is bad")
    if session.settings.offline:
        return NetworkError(
            "working offline, and no node has every file", "get the repo onto one node first, or drop --offline"
        )
    errors = (account.origin_error for account in accounts if account.origin_error)
    return next(errors, NetworkError("some bytes never arrived", "run the same command again"))


def run_fleet(session: Session, order: Order, address: str | None, resource: str | None) -> Fleet:
    address = checked_address(address)
    jobs = jobs_for(session, order)
    report, failures = Fleet(), []
    with joined(address, resource) as members:
        for job in jobs:
            where = f"{job.file_list.repo} at {job.file_list.commit[:8]}"
            session.monitor.say("info", f"putting {where} on {counted(len(members), 'node')}")
            accounts, notes = spread(session, job, members)
            report.nodes += [_row(job, account) for account in accounts]
            report.findings += notes
            failures += [(account.member, account.failure) for account in accounts if account.failure]
    report.bytes_from_origin = sum(row.bytes_from_origin for row in report.nodes)
    if failures:
        member, worst = max(failures, key=lambda failure: failure[1].exit_code)
        nodes = f"{len({member.id for member, _ in failures}):,} of {counted(len(members), 'node')}"
        kind = type(worst) if worst.exit_code == report.exit_code else FetchsafeError
        error = kind(f"not verified on {nodes}; {member.host} {member.id[:8]}: {worst.message}", worst.hint)
        report.hint, error.report = error.hint, report
        raise error
    return report


def _row(job: Job, account: Account) -> NodeResult:
    member, failure, repo = account.member, account.failure, job.file_list.repo
    download = None if failure else account.download
    status = "broken-upstream" if isinstance(failure, BrokenUpstreamError) else "incomplete"
    return NodeResult(
        *(member.id, member.host, repo.id, repo.type, job.file_list.commit),
        status=download.status if download else status,
        path=str(download.path) if download else None,
        bytes_received=account.received,
        bytes_from_origin=account.from_origin,
        error=failure.kind if failure else None,
        detail=failure.message if failure else None,
    )

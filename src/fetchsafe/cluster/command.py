"""One `fleet`, from its requests to a verdict."""

from fetchsafe.cluster.delivery import Account
from fetchsafe.cluster.jobs import Job, Order, jobs_for
from fetchsafe.cluster.members import checked_address, joined
from fetchsafe.cluster.rounds import spread
from fetchsafe.core.errors import BrokenUpstreamError, FetchsafeError
from fetchsafe.core.fleet_report import Fleet, NodeResult
from fetchsafe.core.units import counted
from fetchsafe.session import Session


def run_fleet(session: Session, order: Order, address: str | None, resource: str | None) -> Fleet:
    address = checked_address(address)
    jobs = jobs_for(session, order)
    report, failures = Fleet(), []
    with joined(address, resource) as members:
        for job in jobs:
            where = f"{job.manifest.repo} at {job.manifest.commit[:8]}"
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
    member, failure, repo = account.member, account.failure, job.manifest.repo
    download = None if failure else account.download
    status = "broken-upstream" if isinstance(failure, BrokenUpstreamError) else "incomplete"
    return NodeResult(
        *(member.id, member.host, repo.id, repo.type, job.manifest.commit),
        status=download.status if download else status,
        path=str(download.path) if download else None,
        bytes_received=account.received,
        bytes_from_origin=account.from_origin,
        error=failure.kind if failure else None,
        detail=failure.message if failure else None,
    )

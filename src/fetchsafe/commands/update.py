"""`update`: find the outdated models, make sure that they hold no one's work, show the plan, and replace them."""

import contextlib
import posixpath
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from fetchsafe.catalog import Access
from fetchsafe.check.commits import MOST_EARLIER_COMMITS
from fetchsafe.check.hashes import Wanted
from fetchsafe.check.holdings import Holding
from fetchsafe.commands import hints
from fetchsafe.commands.clean import freeable
from fetchsafe.commands.inventory import Rows, find_holdings, findings_on
from fetchsafe.commands.outdated import Change, Standing, branch_of, change_between, not_outdated, standings, to_repair
from fetchsafe.commands.query import Query
from fetchsafe.core.errors import FetchsafeError
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import Digest, Entry, FileList
from fetchsafe.core.report import Finding, Update, described
from fetchsafe.core.text import shell_word
from fetchsafe.core.units import human_size
from fetchsafe.download.repo_update import RepoUpdate
from fetchsafe.formats.base import Problem
from fetchsafe.names.quants import is_gguf
from fetchsafe.names.roles import loaded_in_place_of, may_be_loaded, role_of
from fetchsafe.session import Session
from fetchsafe.stores import disk
from fetchsafe.stores.folder import from_git
from fetchsafe.stores.state.records import Asked

_WORK = "may-be-work"
_RERUN = "run the same command again: what has arrived is kept"


@dataclass(frozen=True)
class Options:
    dry_run: bool = False
    check_space: bool = True
    allow_broken_upstream: bool = False


@dataclass(eq=False)
class _Job:
    """One model's part in the command."""

    standing: Standing
    update: RepoUpdate | None = None
    """For a model that is current, it only records what hashing has shown, so that the next run need not hash."""
    bytes_to_fetch: int = 0
    bytes_fetched: int = 0
    notes: list[Finding] = field(default_factory=list)


def update_query(session: Session, query: Query, options: Options, go_ahead: Callable[[Update], bool]) -> Update:
    """`go_ahead` is given the plan, if there is anything to update. One model's failure stops no other."""
    holdings, unread = find_holdings(session, query)
    holdings = [holding for holding in holdings if not holding.is_extra]
    jobs, rows = [_Job(standing) for standing in standings(session, holdings)], Rows(session.settings)
    for job in jobs:
        if job.standing.latest and job.standing.state in ("outdated", "unknown"):
            with _noting_failure(session, job):
                _prepare(session, job)
    plan = _report(jobs, rows, unread, "planned")
    due = [job for job in jobs if job.standing.state == "outdated"]
    if options.dry_run or (due and not go_ahead(plan)):
        return plan
    placed: dict[Digest, str] = {}
    for job in jobs:
        if job in due:
            session.monitor.say("info", f"updating {rows.of(job.standing).name}")
            with _noting_failure(session, job):
                _carry_out(session, job, options, placed)
        elif job.update:
            with _noting_failure(session, unimportant := replace(job)):  # a folder that is read-only does without
                _carry_out(session, unimportant, options, placed)
    report = _report(jobs, rows, unread, "updated" if due else "current")
    updated = [job.standing.holding for job in due if job.standing.state == "updated"]
    _mention_old_revisions(session, query, updated, report)
    return report


@contextlib.contextmanager
def _noting_failure(session: Session, job: _Job) -> Iterator[None]:
    try:
        yield
    except (OSError, Fault, FetchsafeError) as error:
        if session.monitor.callback_failed:
            raise
        cause = disk.disk_error(error, job.standing.holding.path) if isinstance(error, OSError) else error
        problem = Problem(cause.kind, cause.detail if isinstance(cause, Fault) else cause.message)
        job.standing = replace(job.standing, state="failed", problem=problem, severity="unchecked", hint=cause.hint)


def _prepare(session: Session, job: _Job) -> None:
    """Settle by the bytes whether the model is outdated and may be replaced, and if so, at what cost."""
    standing, holding, latest = job.standing, job.standing.holding, job.standing.latest
    assert latest
    if refusal := _refusal(session, standing):
        job.standing = refusal
        return
    versions = _Versions(session, holding, latest)
    old, strangers = versions.identify()
    change = change_between(holding, {each.entry.path: each.entry for each in old}, versions.own, latest)
    settled = Standing(holding, "outdated") if change.matters else not_outdated(holding)
    job.standing = standing = replace(settled, tip=standing.tip, latest=latest, change=change)
    if stranger := next(iter(strangers), None) or (change.matters and _foreign_weights(holding, old, change)):
        detail = f"{stranger} matches no known version of the repo: it may be someone's work, or damaged"
        job.standing = standing.left(_WORK, detail, to_repair(holding))
    elif not old:
        job.standing = standing.left("nothing-there", f"none of its files belongs to {holding.repo}")
    elif change.lost:
        detail = f"the repo has dropped {change.lost[0]}, and has nothing whole in its place"
        job.standing = standing.left("no-successor", detail)
    elif change.matters or not holding.is_in_cache:
        _plan(session, job, old, change)


def _plan(session: Session, job: _Job, old: list[Wanted], change: Change) -> None:
    holding, latest = job.standing.holding, job.standing.latest
    assert latest and holding.version
    paths = change.paths if change.matters else sorted(each.entry.path for each in old)
    asked, origin = Asked(branch_of(holding), selections=tuple(change.selections)), holding.version.origin
    is_selection = holding.is_in_cache or bool(holding.version.selected or origin.digests)
    update = RepoUpdate(session, holding.destination(latest.commit), latest, paths, old, asked, is_selection)
    plan = update.plan()
    if plan.problems:
        detail = f"the repo has a new {min(plan.problems)}, and the file in its place may be someone's work"
        job.standing = job.standing.left(_WORK, detail)
    else:
        costs = (task.entry.size if task.seeds and task.to_fetch else task.to_fetch for task in plan.tasks)
        job.update, job.bytes_to_fetch = update, sum(costs)  # a seed that is not verified may prove wrong


def _refusal(session: Session, standing: Standing) -> Standing | None:
    """The standing of a model that is not ours to update, whatever its files hold."""
    holding, scan = standing.holding, standing.holding.model.scan
    assert holding.repo
    if holding.is_folder and from_git(scan.folder, session.settings.endpoint):
        pull = f"git -C {shell_word(holding.path, disk.WINDOWS)} pull"
        return standing.left("other-updater", "it is a git clone", pull, "note")
    if scan.only and (holding.is_folder or holding.is_in_cache):
        whole = hints.command("update", [holding.path])
        return standing.left("usage", f"{scan.only} is only a part of the download, which is updated as a whole", whole)
    if scan.flawed and not holding.is_single:
        name = min(scan.flawed)
        return standing.left(scan.flawed[name].kind, f"{name}: {scan.flawed[name].detail}", to_repair(holding))
    branch, is_branch_unknown = branch_of(holding), holding.commit and holding.asked.revision is None
    if is_branch_unknown and holding.commit not in session.catalog.history(holding.repo, branch):
        return standing.left("no-source", f"nothing says which branch it came from, and it may not be {branch}")
    return None


class _Versions:
    """Tells which version of the repo's file each of a model's files is."""

    def __init__(self, session: Session, holding: Holding, latest: FileList) -> None:
        assert holding.version
        self._session, self._holding, self._version = session, holding, holding.version
        self.own = holding.version.file_list
        """The file list of the model's commit. It shows which of the latest files are new."""
        if holding.commit and not (holding.is_single or (self.own and self.own.whole) or not latest.whole):
            self.own = self._file_list(holding.commit) or self.own
        self._known = [each for each in (self.own, latest, *holding.version.other_commits) if each]
        self._destination = holding.destination(holding.commit or latest.commit)
        self._destination.stamps.refresh()

    def identify(self) -> tuple[list[Wanted], list[str]]:
        """The files that are the repo's at some commit, and the names of those that should be and are not."""
        holding, catalog = self._holding, self._session.catalog
        assert holding.repo
        found = self._matching(holding.names)
        if self._strangers(found, or_unlisted=True):  # few tools note the commit, and any may have changed the folder
            commits = [*self._version.origin.likely_commits, *catalog.history(holding.repo, branch_of(holding))]
            for commit in commits[: MOST_EARLIER_COMMITS + 1]:
                if self._strangers(found, or_unlisted=True) and (file_list := self._file_list(commit)):
                    self._known.append(file_list)
                    found |= self._matching([name for name in holding.names if name not in found])
        return list(found.values()), self._strangers(found, or_unlisted=not holding.is_folder)

    def _strangers(self, found: dict[str, Wanted], *, or_unlisted: bool) -> list[str]:
        """`or_unlisted` takes in the files that no version has, if a loader may read them."""
        names = (name for name in self._holding.names if name not in found)
        return [name for name in names if self._candidates(name) or (or_unlisted and may_be_loaded(name))]

    def _matching(self, names: Sequence[str]) -> dict[str, Wanted]:
        scan, hashes = self._holding.model.scan, self._session.hashes
        sized = [
            (name, Wanted(scan.path(name), scan.files[name], entry))
            for name in names
            for entry in self._candidates(name)
            if entry.size == scan.files[name].size
        ]
        found = {name: each for name, each in sized if self._destination.is_unchanged(each.entry, each.path, each.stat)}
        hashes.compute(each for name, each in sized if name not in found)
        return found | {name: each for name, each in sized if name not in found and hashes.matches(each)}

    def _candidates(self, name: str) -> list[Entry]:
        path, noted = self._holding.repo_paths[name], self._holding.noted(name)
        return [*filter(None, [noted]), *(each.entries[path] for each in self._known if path in each.entries)]

    def _file_list(self, commit: str) -> FileList | None:
        assert self._holding.repo
        with contextlib.suppress(Fault):
            return self._session.catalog.file_list(self._holding.repo, commit, branch=branch_of(self._holding))
        return None


def _foreign_weights(holding: Holding, old: list[Wanted], change: Change) -> str | None:
    """Weights that are not the repo's, and that load with the configs which the update would change."""
    if not holding.is_folder:
        return None
    own = {each.entry.path for each in old}
    foreign = {name for name in holding.model.scan.files if name not in own and role_of(name) in ("weights", "index")}
    shadows = {shadow for path in change.paths if (shadow := loaded_in_place_of(path, foreign.__contains__))}
    with_own_weights = {posixpath.dirname(path) for path in own if role_of(path) == "weights"}
    configured = {posixpath.dirname(path) for path in change.changed if role_of(path) == "config"} - with_own_weights
    beside_config = {name for name in foreign if posixpath.dirname(name) in configured and not is_gguf(name)}
    return min(shadows | beside_config, default=None)


def _carry_out(session: Session, job: _Job, options: Options, placed: dict[Digest, str]) -> None:
    """`placed` has the files of the models that are done, and gets this one's."""
    assert job.update
    update = replace(job.update, elsewhere=placed)
    repo, commit, branch = update.file_list.repo, update.file_list.commit, update.asked.revision
    access = Access(commit, session.catalog.bars_mirrors(repo, commit, branch), branch=branch)
    run = partial(update.run, check_space=options.check_space, allow_broken_upstream=options.allow_broken_upstream)
    result = session.loop.call(run, access)
    job.bytes_fetched, job.notes = result.bytes_fetched, [each for each in result.findings if each.severity == "note"]
    wrong = next((each for each in result.findings if each.severity != "note"), None)
    if wrong is None:
        job.standing, job.bytes_to_fetch = replace(job.standing, state="updated"), 0
        entries = (update.file_list.entries[path] for path in update.paths)
        placed |= {entry.digest: update.destination.visible(entry) for entry in entries}
        return
    if wrong.severity == "upstream":
        detail = f"the repo's new {wrong.path} cannot load ({described(wrong)}), so the model stays as it is"
        hint = "wait for its author to mend it, or accept it with --allow-broken-upstream"
    else:
        detail = f"could not fetch {wrong.path}: {wrong.detail}; the model stays as it is"
        hint = next((fault.hint for fault in result.faults if fault.hint), _RERUN)
    problem = Problem(wrong.kind, detail)
    job.standing = replace(job.standing, state="failed", problem=problem, severity=wrong.severity, hint=hint)


def _report(jobs: list[_Job], rows: Rows, unread: list[Finding], success: str) -> Update:
    models = [
        replace(rows.of(job.standing), bytes_to_fetch=job.bytes_to_fetch, bytes_fetched=job.bytes_fetched)
        for job in jobs
    ]
    serious = [job.standing for job in jobs if job.standing.severity != "note"]
    serious.sort(key=lambda each: each.state != "failed")
    return Update(
        models=models,
        findings=[*unread, *findings_on(job.standing for job in jobs), *(note for job in jobs for note in job.notes)],
        bytes_to_fetch=sum(job.bytes_to_fetch for job in jobs),
        bytes_fetched=sum(job.bytes_fetched for job in jobs),
        hint=next((each.hint for each in serious if each.hint), None),
        _success=success,
    )


def _mention_old_revisions(session: Session, query: Query, updated: list[Holding], report: Update) -> None:
    caches = sorted({each.store.cache_dir for each in updated if each.store.cache_dir})
    report.bytes_in_old_revisions = sum(freeable(cache).old_revisions for cache in caches)
    if report.bytes_in_old_revisions and not report.hint:
        is_usual = caches[0] == session.settings.cache_dir and query.cache_dir is None
        clean = hints.command("clean", [*([] if is_usual else caches[:1]), "--old-revisions"])
        report.hint = f"to free up to {human_size(report.bytes_in_old_revisions)} of old revisions: {clean}"

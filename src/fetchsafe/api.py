"""The public functions. Arguments mean what the flags of the same names mean; docs/python.md has the details.

A blocking function and its async twin gather their arguments in `_Arguments`, and hand them to one private function at
the end of this file. Each imports its command late, since start-up is most of a rerun's time.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from fetchsafe.commands.arguments import (
    InputFiles,
    Paths,
    Texts,
    as_tuple,
    locked_at,
    output_path,
    read_rate_of,
    read_repo,
    selection_of,
)
from fetchsafe.commands.query import Query
from fetchsafe.core.errors import UsageError
from fetchsafe.core.report import (
    Check,
    Cleaning,
    Download,
    Downloads,
    Explanation,
    Finding,
    Fleet,
    Inventory,
    Locking,
    Repair,
    Update,
)
from fetchsafe.names.selection import Selection
from fetchsafe.runtime import portable
from fetchsafe.runtime.loop import in_thread
from fetchsafe.runtime.monitor import OnEvent
from fetchsafe.runtime.settings import Settings, StrPath, absolute
from fetchsafe.runtime.system import require_extra
from fetchsafe.session import Session, open_session, run_in_session
from fetchsafe.stores.lockfile import DEFAULT_NAME, Lock, read_lock

if TYPE_CHECKING:
    from fetchsafe.download.request import Request

R = TypeVar("R")

Guess = bool | Callable[[str], bool | Awaitable[bool]] | None
"""Whether repo names guessed from folders may be sent. A function is given the first; with None, the config decides."""


def get(
    repo: str,
    files: Texts = None,
    *,
    revision: str | None = None,
    repo_type: str | None = None,
    include: Texts = None,
    exclude: Texts = None,
    weights: str | None = None,
    variant: str | None = None,
    lock: StrPath | None = None,
    cache_dir: StrPath | None = None,
    local_dir: StrPath | None = None,
    output: StrPath | None = None,
    force_download: bool = False,
    dry_run: bool = False,
    allow_broken_upstream: bool = False,
    space_check: bool = True,
    token: str | bool | None = None,
    endpoint: str | None = None,
    mirrors: Sequence[str] | None = None,
    offline: bool = False,
    connections: int | None = None,
    limit_rate: int | str | None = None,
    retry_for: float | str | None = None,
    progress: OnEvent | None = None,
    choose_quant: Callable[[dict[str, int]], str | None] | None = None,
) -> Download:
    """Download, resume and verify. Returns only if every selected file is verified; else raises FetchsafeError."""
    given = _Arguments(**locals())
    with open_session(given.settings(), progress) as session:
        if choose_quant is None:
            return session.loop.call(_get, given, session)
        from fetchsafe.commands.get import fetch_chosen_quant

        return fetch_chosen_quant(session, _request(given, session), choose_quant)


async def aget(
    repo: str,
    files: Texts = None,
    *,
    revision: str | None = None,
    repo_type: str | None = None,
    include: Texts = None,
    exclude: Texts = None,
    weights: str | None = None,
    variant: str | None = None,
    lock: StrPath | None = None,
    cache_dir: StrPath | None = None,
    local_dir: StrPath | None = None,
    output: StrPath | None = None,
    force_download: bool = False,
    dry_run: bool = False,
    allow_broken_upstream: bool = False,
    space_check: bool = True,
    token: str | bool | None = None,
    endpoint: str | None = None,
    mirrors: Sequence[str] | None = None,
    offline: bool = False,
    connections: int | None = None,
    limit_rate: int | str | None = None,
    retry_for: float | str | None = None,
    progress: OnEvent | None = None,
    choose_quant: Callable[[dict[str, int]], str | None] | None = None,
) -> Download:
    """`get` for asyncio and trio."""
    given = _Arguments(**locals())
    return await run_in_session(given.settings(), progress, partial(_get, given))


def get_many(
    repos: Texts = None,
    *,
    input_file: InputFiles = None,
    must_exist: bool = False,
    revision: str | None = None,
    repo_type: str | None = None,
    include: Texts = None,
    exclude: Texts = None,
    weights: str | None = None,
    variant: str | None = None,
    lock: StrPath | None = None,
    cache_dir: StrPath | None = None,
    local_dir: StrPath | None = None,
    force_download: bool = False,
    dry_run: bool = False,
    allow_broken_upstream: bool = False,
    space_check: bool = True,
    token: str | bool | None = None,
    endpoint: str | None = None,
    mirrors: Sequence[str] | None = None,
    offline: bool = False,
    connections: int | None = None,
    limit_rate: int | str | None = None,
    retry_for: float | str | None = None,
    progress: OnEvent | None = None,
) -> Downloads:
    """`get` for several repos or URLs, for lists and ComfyUI workflows, or for every repo of a lock.

    A failure stops no other. Returns only if all are verified; else raises FetchsafeError, with the report.
    """
    given = _Arguments(**locals())
    from fetchsafe.commands.get_many import fetch_many
    from fetchsafe.commands.input_files import items_to_get

    with open_session(given.settings(), progress) as session:
        pins, folder = given.read_lock(), None if local_dir is None else absolute(local_dir)
        items = items_to_get(session, as_tuple(repos), input_file, pins, folder, force=force_download)
        request_for = partial(_request_for, replace(given, local_dir=None), session, given.selection(), pins)
        work = partial(fetch_many, session, items, request_for, folder, dry_run=dry_run, must_exist=must_exist)
        return session.loop.call(work)


def verify(
    target: Paths = None,
    *,
    repo: str | None = None,
    revision: str | None = None,
    repo_type: str | None = None,
    lock: StrPath | None = None,
    quick: bool = False,
    guess: Guess = None,
    limit_rate: int | str | None = None,
    cache_dir: StrPath | None = None,
    token: str | bool | None = None,
    endpoint: str | None = None,
    offline: bool = False,
    progress: OnEvent | None = None,
) -> Check:
    """Check folders, files or cached repos. Damage is a finding in the result, not an exception."""
    given = _Arguments(**locals())
    with open_session(given.settings(), progress) as session:
        return _verify(given, session)


async def averify(
    target: Paths = None,
    *,
    repo: str | None = None,
    revision: str | None = None,
    repo_type: str | None = None,
    lock: StrPath | None = None,
    quick: bool = False,
    guess: Guess = None,
    limit_rate: int | str | None = None,
    cache_dir: StrPath | None = None,
    token: str | bool | None = None,
    endpoint: str | None = None,
    offline: bool = False,
    progress: OnEvent | None = None,
) -> Check:
    """`verify` for asyncio and trio."""
    given = _Arguments(**locals())
    return await run_in_session(given.settings(), progress, partial(_check_in_thread, _verify, given))


def audit(
    cache_dir: StrPath | None = None,
    *,
    all: bool = False,
    quick: bool = False,
    guess: Guess = None,
    limit_rate: int | str | None = None,
    token: str | bool | None = None,
    endpoint: str | None = None,
    offline: bool = False,
    progress: OnEvent | None = None,
) -> Check:
    """Check every repo and revision in the cache, and with `all`, other apps' stores too."""
    given = _Arguments(**locals())
    with open_session(given.settings(), progress) as session:
        return _check(given, session)


async def aaudit(
    cache_dir: StrPath | None = None,
    *,
    all: bool = False,
    quick: bool = False,
    guess: Guess = None,
    limit_rate: int | str | None = None,
    token: str | bool | None = None,
    endpoint: str | None = None,
    offline: bool = False,
    progress: OnEvent | None = None,
) -> Check:
    """`audit` for asyncio and trio."""
    given = _Arguments(**locals())
    return await run_in_session(given.settings(), progress, partial(_check_in_thread, _check, given))


def repair(
    target: Paths = None,
    *,
    repo: str | None = None,
    revision: str | None = None,
    repo_type: str | None = None,
    lock: StrPath | None = None,
    all: bool = False,
    guess: Guess = None,
    replace_changed: bool | Callable[[list[Finding]], bool | Awaitable[bool]] = False,
    undo: bool = False,
    dry_run: bool = False,
    confirm: Callable[[int], bool | Awaitable[bool]] | None = None,
    space_check: bool = True,
    cache_dir: StrPath | None = None,
    token: str | bool | None = None,
    endpoint: str | None = None,
    mirrors: Sequence[str] | None = None,
    offline: bool = False,
    connections: int | None = None,
    limit_rate: int | str | None = None,
    retry_for: float | str | None = None,
    progress: OnEvent | None = None,
) -> Repair:
    """Mend what `verify` finds; with no target, what `audit` finds. `confirm` is given the bytes to fetch first."""
    given = _Arguments(**locals())
    with open_session(given.settings(), progress) as session:
        return _repair(given, session)


async def arepair(
    target: Paths = None,
    *,
    repo: str | None = None,
    revision: str | None = None,
    repo_type: str | None = None,
    lock: StrPath | None = None,
    all: bool = False,
    guess: Guess = None,
    replace_changed: bool | Callable[[list[Finding]], bool | Awaitable[bool]] = False,
    undo: bool = False,
    dry_run: bool = False,
    confirm: Callable[[int], bool | Awaitable[bool]] | None = None,
    space_check: bool = True,
    cache_dir: StrPath | None = None,
    token: str | bool | None = None,
    endpoint: str | None = None,
    mirrors: Sequence[str] | None = None,
    offline: bool = False,
    connections: int | None = None,
    limit_rate: int | str | None = None,
    retry_for: float | str | None = None,
    progress: OnEvent | None = None,
) -> Repair:
    """`repair` for asyncio and trio."""
    given = _Arguments(**locals())
    return await run_in_session(given.settings(), progress, partial(_check_in_thread, _repair, given))


def list_models(
    target: Paths = None,
    *,
    outdated: bool = False,
    repo_type: str | None = None,
    cache_dir: StrPath | None = None,
    token: str | bool | None = None,
    endpoint: str | None = None,
    progress: OnEvent | None = None,
) -> Inventory:
    """The models at the target, or with none, every app's. Nothing is hashed, and only `outdated` uses the network."""
    from fetchsafe.commands.inventory import list_query

    names = as_tuple(target)
    query = Query(names, repo_type=repo_type, cache_dir=cache_dir, all=not names)
    with open_session(Settings.load(endpoint, token, not outdated, cache_dir), progress) as session:
        return list_query(session, query, outdated=outdated)


def update(
    target: Paths = None,
    *,
    all: bool = False,
    dry_run: bool = False,
    confirm: Callable[[Update], bool | Awaitable[bool]] | None = None,
    allow_broken_upstream: bool = False,
    space_check: bool = True,
    repo_type: str | None = None,
    cache_dir: StrPath | None = None,
    token: str | bool | None = None,
    endpoint: str | None = None,
    mirrors: Sequence[str] | None = None,
    connections: int | None = None,
    limit_rate: int | str | None = None,
    retry_for: float | str | None = None,
    progress: OnEvent | None = None,
) -> Update:
    """Update the models at the target, or with none, the cache's. `confirm` is given the plan first."""
    given = _Arguments(**locals())
    with open_session(given.settings(), progress) as session:
        return _update(given, session)


async def aupdate(
    target: Paths = None,
    *,
    all: bool = False,
    dry_run: bool = False,
    confirm: Callable[[Update], bool | Awaitable[bool]] | None = None,
    allow_broken_upstream: bool = False,
    space_check: bool = True,
    repo_type: str | None = None,
    cache_dir: StrPath | None = None,
    token: str | bool | None = None,
    endpoint: str | None = None,
    mirrors: Sequence[str] | None = None,
    connections: int | None = None,
    limit_rate: int | str | None = None,
    retry_for: float | str | None = None,
    progress: OnEvent | None = None,
) -> Update:
    """`update` for asyncio and trio."""
    given = _Arguments(**locals())
    return await run_in_session(given.settings(), progress, partial(_check_in_thread, _update, given))


def explain(
    log: str | bytes,
    *,
    path: StrPath | None = None,
    repo: str | None = None,
    revision: str | None = None,
    repo_type: str | None = None,
    guess: Guess = None,
    cache_dir: StrPath | None = None,
    token: str | bool | None = None,
    endpoint: str | None = None,
    offline: bool = False,
    progress: OnEvent | None = None,
) -> Explanation:
    """Check the files that a loader's error names, and say whether they are its cause. `log` is the error's text."""
    from fetchsafe.diagnose.explain import explain_query
    from fetchsafe.diagnose.logs import MAX_LOG_BYTES

    given = _Arguments(
        target=path,
        repo=repo,
        revision=revision,
        repo_type=repo_type,
        guess=guess,
        cache_dir=cache_dir,
        token=token,
        endpoint=endpoint,
        offline=offline,
    )
    data = log.encode("utf-8", "replace") if isinstance(log, str) else log
    if len(data) > MAX_LOG_BYTES:
        tail = "Get-Content -Tail 100000" if portable.WINDOWS else "tail -c 50M"
        raise UsageError(f"the log is over {MAX_LOG_BYTES >> 20} MiB", f"pass its end: {tail} LOG | fetchsafe explain")
    with open_session(given.settings(), progress) as session:
        return explain_query(session, given.query(session), data)


def fleet(
    repos: Texts = None,
    *,
    ray_address: str | None = None,
    resource: str | None = None,
    revision: str | None = None,
    repo_type: str | None = None,
    include: Texts = None,
    exclude: Texts = None,
    weights: str | None = None,
    variant: str | None = None,
    lock: StrPath | None = None,
    cache_dir: StrPath | None = None,
    local_dir: StrPath | None = None,
    allow_broken_upstream: bool = False,
    space_check: bool = True,
    token: str | bool | None = None,
    endpoint: str | None = None,
    offline: bool = False,
    progress: OnEvent | None = None,
) -> Fleet:
    """Put one commit of each repo on every node of a running Ray cluster. Returns only if all are verified."""
    require_extra("ray", "ray")
    from fetchsafe.cluster.command import Order, run_fleet

    selection = selection_of(None, include, exclude, weights, variant)
    order = Order(
        as_tuple(repos), repo_type, revision, selection, lock, cache_dir, local_dir, allow_broken_upstream, space_check
    )
    with open_session(Settings.load(endpoint, token, offline, cache_dir), progress) as session:
        return run_fleet(session, order, ray_address, resource)


def install(
    *, mirrors: Sequence[str] | None = None, connections: int | None = None, limit_rate: int | str | None = None
) -> None:
    """From now on, fetchsafe downloads, verifies and repairs each file that huggingface_hub returns in this process."""
    from fetchsafe.guard.installing import guard_this_process

    guard_this_process(Settings.load(mirrors=mirrors, connections=connections, limit_rate=limit_rate))


def lock(
    repos: Texts = None,
    *,
    lock: StrPath = DEFAULT_NAME,
    update: bool = False,
    dry_run: bool = False,
    check: bool = False,
    revision: str | None = None,
    repo_type: str | None = None,
    include: Texts = None,
    exclude: Texts = None,
    weights: str | None = None,
    variant: str | None = None,
    cache_dir: StrPath | None = None,
    token: str | bool | None = None,
    endpoint: str | None = None,
    offline: bool = False,
    progress: OnEvent | None = None,
) -> Locking:
    """Write or update a lock file. Nothing is downloaded."""
    from fetchsafe.commands.lock import lock_repos

    selection = selection_of(None, include, exclude, weights, variant)
    if not as_tuple(repos) and (revision or selection != selection_of(None, None, None, None, None)):
        raise UsageError("a revision or a choice of files needs a repo", "name the repo too, after lock")
    with open_session(Settings.load(endpoint, token, offline, cache_dir), progress) as session:
        wishes = [read_repo(session, text, repo_type, revision, selection) for text in as_tuple(repos)]
        return lock_repos(session, absolute(lock), wishes, update=update, dry_run=dry_run, check=check)


def clean(
    folder: StrPath | None = None,
    *,
    set_aside: bool = False,
    orphans: bool = False,
    old_revisions: bool = False,
    lock: Paths = None,
    duplicates: bool = False,
    hard_links: bool = False,
    confirm: bool | Callable[[Cleaning, list[Finding]], bool] = False,
    cache_dir: StrPath | None = None,
    token: str | bool | None = None,
    endpoint: str | None = None,
    offline: bool = False,
    progress: OnEvent | None = None,
) -> Cleaning:
    """List what takes space for nothing, and if `confirm` agrees, free it. It is given the list, and what would go."""
    from fetchsafe.commands.clean import Order, clean

    named = next(iter(as_tuple(folder or cache_dir)), None)
    order = Order(named, set_aside, orphans, old_revisions, duplicates, hard_links, as_tuple(lock), endpoint, offline)
    with open_session(Settings.load(endpoint, token, offline), progress) as session:
        return clean(session, order, confirm if callable(confirm) else lambda *_: confirm)


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class _Arguments:
    """What a public function was given. A default here stands for an argument that the function does not have."""

    # What to work on
    target: Paths = None
    repo: str | None = None
    revision: str | None = None
    repo_type: str | None = None
    lock: StrPath | None = None
    all: bool = False
    # Downloading
    repos: Texts = None
    input_file: InputFiles = None
    must_exist: bool = False
    choose_quant: Callable[[dict[str, int]], str | None] | None = None
    files: Texts = None
    include: Texts = None
    exclude: Texts = None
    weights: str | None = None
    variant: str | None = None
    local_dir: StrPath | None = None
    output: StrPath | None = None
    force_download: bool = False
    allow_broken_upstream: bool = False
    space_check: bool = True
    dry_run: bool = False
    # Checking and repairing
    quick: bool = False
    guess: Guess = None
    replace_changed: bool | Callable[[list[Finding]], bool | Awaitable[bool]] = False
    undo: bool = False
    confirm: Callable[[Any], bool | Awaitable[bool]] | None = None
    # Settings
    cache_dir: StrPath | None = None
    token: str | bool | None = None
    endpoint: str | None = None
    mirrors: Sequence[str] | None = None
    offline: bool = False
    connections: int | None = None
    limit_rate: int | str | None = None
    retry_for: float | str | None = None
    progress: OnEvent | None = None

    def settings(self) -> Settings:
        return Settings.load(
            self.endpoint,
            self.token,
            self.offline,
            self.cache_dir,
            self.mirrors,
            self.connections,
            self.limit_rate,
            retry_for=self.retry_for,
            guess=None if callable(self.guess) else self.guess,
        )

    def selection(self) -> Selection:
        """Call this once, since the patterns may be iterators."""
        return selection_of(self.files, self.include, self.exclude, self.weights, self.variant)

    def read_lock(self) -> Lock | None:
        return None if self.lock is None else read_lock(absolute(self.lock))

    def query(self, session: Session) -> Query:
        """What to check. Call this once, since `target` may be an iterator."""
        guess = self.guess
        return Query(
            as_tuple(self.target),
            self.repo,
            self.revision,
            self.repo_type,
            self.lock,
            self.cache_dir,
            self.endpoint,
            self.quick,
            self.all,
            guess=guess is True,
            ask_to_guess=(lambda name: session.loop.awaited(guess(name))) if callable(guess) else None,
        )


async def _get(given: _Arguments, session: Session) -> Download:
    """A download is a coroutine, so any number of `aget` calls can run at once without a thread each."""
    from fetchsafe.commands.get import fetch, fetch_chosen_quant_async

    request = await in_thread(partial(_request, given, session))
    if given.choose_quant:
        return await fetch_chosen_quant_async(session, request, given.choose_quant)
    return await fetch(session, request)


def _request(given: _Arguments, session: Session) -> "Request":
    assert given.repo is not None
    return _request_for(given, session, given.selection(), given.read_lock(), given.repo)


def _request_for(given: _Arguments, session: Session, selection: Selection, lock: Lock | None, text: str) -> "Request":
    from fetchsafe.download.request import Request

    repo, revision, selection = read_repo(session, text, given.repo_type, given.revision, selection)
    locked = None
    if lock is not None:
        pin = locked_at(lock, repo, revision)
        locked, revision, repo = pin.file_list, pin.revision, pin.file_list.repo
    folder = None if given.local_dir is None else absolute(given.local_dir)
    output = output_path(given.output, given.local_dir)
    options = given.force_download, given.dry_run, given.allow_broken_upstream, given.space_check
    return Request(repo, revision or repo.default_branch, selection, folder, *options, locked, output)


async def _check_in_thread(command: Callable[[_Arguments, Session], R], given: _Arguments, session: Session) -> R:
    """A check is blocking code, bound by the disk, so an async caller runs it in a worker thread."""
    from fetchsafe.runtime.workers import workers

    return await workers().run("check", partial(command, given, session))


def _verify(given: _Arguments, session: Session) -> Check:
    names = as_tuple(given.target)
    if not names and given.lock is None:
        raise UsageError("name a folder, a file or a cached repo", "to check the whole cache: fetchsafe audit")
    return _check(replace(given, target=names), session)


def _check(given: _Arguments, session: Session) -> Check:
    """Check the target, or with none the cache."""
    from fetchsafe.commands.verify import verify_query

    return verify_query(session, replace(given.query(session), read_rate=read_rate_of(given.limit_rate)))


def _repair(given: _Arguments, session: Session) -> Repair:
    from fetchsafe.commands.repair import Consent, repair_query, undo_query

    query, confirm, replace_changed = given.query(session), given.confirm, given.replace_changed
    _refuse_conflicting_repair_arguments(given, has_target=bool(query.names))
    if given.undo:
        return undo_query(session, replace(query, guess=False, ask_to_guess=None), dry_run=given.dry_run)

    def go_ahead(cost: int) -> bool:
        return not given.dry_run and (not confirm or session.loop.awaited(confirm(cost)))

    def may_replace(left: list[Finding]) -> bool:
        return callable(replace_changed) and session.loop.awaited(replace_changed(left))

    consent = Consent(go_ahead, may_replace, replaces_changed=replace_changed is True)
    return repair_query(session, query, consent, check_space=given.space_check)


def _update(given: _Arguments, session: Session) -> Update:
    from fetchsafe.commands.update import Options, update_query

    query, confirm = given.query(session), given.confirm
    if query.all and query.names:
        raise UsageError("--all finds the models by itself", "drop --all, or the target")

    def go_ahead(plan: Update) -> bool:
        return not confirm or session.loop.awaited(confirm(plan))

    return update_query(
        session, query, Options(given.dry_run, given.space_check, given.allow_broken_upstream), go_ahead
    )


def _refuse_conflicting_repair_arguments(given: _Arguments, *, has_target: bool) -> None:
    names_repo = given.repo or given.revision
    if given.all and (has_target or names_repo or given.lock):
        raise UsageError("--all finds the models by itself", "drop --all, or the target, --repo, --revision and --lock")
    if names_repo and not has_target and given.lock is None:
        raise UsageError(
            "--repo and --revision describe a folder, and none is named", "name the folder too, before --repo"
        )
    if given.undo and (names_repo or given.lock or given.replace_changed is True):
        raise UsageError("--undo puts back what was replaced", "drop --repo, --revision, --lock and --replace-changed")

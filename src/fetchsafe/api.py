"""The public functions. Arguments mean what the flags of the same names mean; docs/python.md has the details."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from fetchsafe.commands.arguments import (
    Paths,
    Texts,
    as_tuple,
    locked_at,
    output_path,
    read_rate_of,
    read_repo,
    selection_of,
)
from fetchsafe.commands.calls import InThread, OnLoop, awaitable, blocking
from fetchsafe.commands.query import Query
from fetchsafe.core.errors import UsageError
from fetchsafe.core.events import OnEvent
from fetchsafe.core.report import Check, Download, Explanation, Finding, Fleet, Locking, Repair
from fetchsafe.runtime.extras import require_extra
from fetchsafe.runtime.loop import in_thread
from fetchsafe.runtime.settings import Settings, StrPath, absolute
from fetchsafe.session import Session, open_session
from fetchsafe.stores.lockfile import DEFAULT_NAME, read_lock

Guess = bool | Callable[[str], bool | Awaitable[bool]] | None
"""Whether names guessed from folders may be sent. A function is given the first such name. None is as configured."""


def _get(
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
) -> OnLoop[Download]:
    """Download, resume and verify. Returns only if every selected file is proven, and raises FetchsafeError if not."""
    from fetchsafe.commands.get import Request, fetch

    settings = Settings.load(endpoint, token, offline, cache_dir, mirrors, connections, limit_rate, retry_for=retry_for)
    selection = selection_of(files, include, exclude, weights, variant)

    def request(session: Session) -> Request:
        repo_id, wanted, chosen = read_repo(session, repo, repo_type, revision, selection)
        locked = None
        if lock is not None:
            pin = locked_at(read_lock(absolute(lock)), repo_id, wanted)
            locked, wanted, repo_id = pin.file_list, pin.revision, pin.file_list.repo
        folder = None if local_dir is None else absolute(local_dir)
        path = output_path(output, local_dir)
        options = force_download, dry_run, allow_broken_upstream, space_check
        return Request(repo_id, wanted or repo_id.default_branch, chosen, folder, *options, locked, path)

    async def work(session: Session) -> Download:
        return await fetch(session, await in_thread(lambda: request(session)))

    return OnLoop(settings, progress, work)


def _verify(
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
) -> InThread[Check]:
    """Check folders, files or cached repos. Damage is a finding in the result, not an exception."""
    from fetchsafe.commands.verify import verify_query

    names = as_tuple(target)
    if not names and lock is None:
        raise UsageError("name a folder, a file or a cached repo", "to check the whole cache: fetchsafe audit")
    query = Query(
        names, repo, revision, repo_type, lock, cache_dir, endpoint, quick, read_rate=read_rate_of(limit_rate)
    )
    settings = Settings.load(endpoint, token, offline, cache_dir, guess=_as_setting(guess))
    return InThread(settings, progress, lambda session: verify_query(session, _guessing(session, query, guess)))


def _audit(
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
) -> InThread[Check]:
    """Check every repo and revision in the cache, and with `all`, other apps' stores too."""
    from fetchsafe.commands.verify import verify_query

    query = Query(cache_dir=cache_dir, endpoint=endpoint, quick=quick, all=all, read_rate=read_rate_of(limit_rate))
    settings = Settings.load(endpoint, token, offline, cache_dir, guess=_as_setting(guess))
    return InThread(settings, progress, lambda session: verify_query(session, _guessing(session, query, guess)))


def _repair(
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
) -> InThread[Repair]:
    """Mend what `verify` finds; with no target, what `audit` finds. `confirm` is given the bytes to fetch first."""
    from fetchsafe.commands.repair import Consent, repair_query, undo_query

    names = as_tuple(target)
    if all and (names or repo or revision or lock):
        raise UsageError("--all finds the models by itself", "drop --all, or the target, --repo, --revision and --lock")
    if not names and lock is None and (repo or revision):
        raise UsageError(
            "--repo and --revision describe a folder, and none is named", "name the folder too, before --repo"
        )
    if undo and (repo or revision or lock or replace_changed is True):
        raise UsageError("--undo puts back what was replaced", "drop --repo, --revision, --lock and --replace-changed")
    settings = Settings.load(
        endpoint,
        token,
        offline,
        cache_dir,
        mirrors,
        connections,
        limit_rate,
        retry_for=retry_for,
        guess=_as_setting(guess),
    )
    query = Query(names, repo, revision, repo_type, lock, cache_dir, endpoint, all=all)

    def work(session: Session) -> Repair:
        def go_ahead(cost: int) -> bool:
            return not dry_run and (not confirm or session.loop.awaited(confirm(cost)))

        def may_replace(left: list[Finding]) -> bool:
            return callable(replace_changed) and session.loop.awaited(replace_changed(left))

        if undo:
            return undo_query(session, query, dry_run=dry_run)
        consent = Consent(go_ahead, may_replace, replaces_changed=replace_changed is True)
        return repair_query(session, _guessing(session, query, guess), consent, check_space=space_check)

    return InThread(settings, progress, work)


def _as_setting(guess: Guess) -> bool | None:
    return None if callable(guess) else guess


def _guessing(session: Session, query: Query, guess: Guess) -> Query:
    ask = (lambda name: session.loop.awaited(guess(name))) if callable(guess) else None
    return replace(query, guess=guess is True, ask_to_guess=ask)


get, aget = blocking(_get), awaitable(_get)
verify, averify = blocking(_verify), awaitable(_verify)
audit, aaudit = blocking(_audit), awaitable(_audit)
repair, arepair = blocking(_repair), awaitable(_repair)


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
    """`log` is the text of a loader's error. Checks the files that it names, and says whether they are the cause."""
    from fetchsafe.diagnose.explain import explain_query
    from fetchsafe.diagnose.logs import MAX_LOG_BYTES

    data = log.encode("utf-8", "replace") if isinstance(log, str) else log
    if len(data) > MAX_LOG_BYTES:
        raise UsageError(
            f"the log is over {MAX_LOG_BYTES >> 20} MiB", "pass its end: tail -c 50M LOG | fetchsafe explain"
        )
    query = Query(as_tuple(path), repo, revision, repo_type, None, cache_dir, endpoint)
    with open_session(
        Settings.load(endpoint, token, offline, cache_dir, guess=_as_setting(guess)), progress
    ) as session:
        return explain_query(session, _guessing(session, query, guess), data)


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
    """Put one commit of each repo on every node of a running Ray cluster. Returns only if every node is proven."""
    require_extra("ray", "ray")
    from fetchsafe.cluster.command import run_fleet
    from fetchsafe.cluster.jobs import Order

    selection = selection_of(None, include, exclude, weights, variant)
    order = Order(
        as_tuple(repos), repo_type, revision, selection, lock, cache_dir, local_dir, allow_broken_upstream, space_check
    )
    with open_session(Settings.load(endpoint, token, offline, cache_dir), progress) as session:
        return run_fleet(session, order, ray_address, resource)


def install(
    *, mirrors: Sequence[str] | None = None, connections: int | None = None, limit_rate: int | str | None = None
) -> None:
    """From now on, every file that huggingface_hub hands out in this process is fetched by us, proven or healed."""
    from fetchsafe.guard.installing import guard_this_process

    guard_this_process(Settings.load(mirrors=mirrors, connections=connections, limit_rate=limit_rate))


def lock(
    repos: Texts = None,
    *,
    lock: StrPath = DEFAULT_NAME,
    update: bool = False,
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
        return lock_repos(session, absolute(lock), wishes, update=update)

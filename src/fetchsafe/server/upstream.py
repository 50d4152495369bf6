"""The server's way to the Hub: sessions with or without its token, and its memory of what each revision names."""

import asyncio
import contextlib
import math
import time
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from fetchsafe.catalog import Access, Found
from fetchsafe.core.errors import AccessError, FetchsafeError
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import Entry, RepoId, is_hash
from fetchsafe.names.paths import STATE_FOLDER
from fetchsafe.runtime.loop import Loop, in_thread
from fetchsafe.runtime.monitor import Monitor, OnEvent, Pacer
from fetchsafe.runtime.settings import Settings
from fetchsafe.server import refusals
from fetchsafe.server.access import RepoPatterns
from fetchsafe.server.activity import Activity
from fetchsafe.server.refusals import Refusal
from fetchsafe.server.snapshots import Snapshot, Snapshots, spelling_in
from fetchsafe.server.tasks import shared_task
from fetchsafe.session import Session
from fetchsafe.sources.replies import read_samples
from fetchsafe.sources.site import Network
from fetchsafe.stores import disk
from fetchsafe.stores.hf_cache.layout import repo_folder
from fetchsafe.stores.state.records import recorded_commits, usable_record

REMEMBERED_FOR = 300.0
ASK_AGAIN_AFTER_OUTAGE = 30.0
WAIT_FOR_NEWS = 3.0
"""How long the Hub has to answer, where an earlier answer can be served instead."""
REFUSAL_REMEMBERED_FOR = 10.0
"""So that clients that keep asking for a wrong name do not spend everyone's allowance at the Hub."""
MOST_LOOK_UPS = 256
_MOST_ANSWERS = 2000
_MOST_ENTRIES = 400_000


class Upstream:
    """Opens sessions that share one event loop and one rate limit. Nothing of a client's request reaches them."""

    def __init__(self, settings: Settings, token_for: RepoPatterns) -> None:
        self.settings = replace(settings, pacer=Pacer(settings.limit_rate) if settings.limit_rate else None)
        self._token_for = token_for
        self._loop = Loop(Monitor(None), settings.tuning.wind_down)
        self._networks = {False: Network(), True: Network()}  # apart, so that no cookie stands in for the token
        self._monitors: set[Monitor] = set()

    def uses_token(self, repo: RepoId) -> bool:
        return repo in self._token_for

    @contextlib.contextmanager
    def session(self, repo: RepoId, settings: Settings, on_event: OnEvent | None = None) -> Iterator[Session]:
        monitor, has_token = Monitor(on_event), self.uses_token(repo)
        settings = replace(settings, given_token=has_token)
        session = Session(settings, monitor, self._loop.shared_with(monitor), self._networks[has_token])
        self._monitors.add(monitor)
        try:
            with session.with_own_errors():
                yield session
        finally:
            self._monitors.discard(monitor)

    async def why_unavailable(self, snapshot: Snapshot, entry: Entry) -> Fault | None:
        """None if some source sends the file's first byte, or may once it is asked as a download would ask."""
        if self.settings.mirror_folders:
            return None
        with self.session(snapshot.repo, self.settings) as session:
            return await asyncio.wrap_future(session.loop.start(partial(_probe, session, snapshot, entry)))

    def refusal(self, repo: RepoId, fault: Fault | FetchsafeError) -> Refusal:
        fault = fault if isinstance(fault, Fault) else Fault("", fault.message, hint=fault.hint, error=type(fault))
        return refusals.from_upstream(repo, fault, has_token=self.uses_token(repo))

    def close(self) -> None:
        def close_networks() -> None:
            for network in self._networks.values():
                network.close()

        for monitor in list(self._monitors):
            monitor.stop.set()
        self._loop.close(close_networks)


@dataclass
class _Answer:
    snapshot: Snapshot
    holds_until: float


class Revisions:
    """Asks the Hub what a revision names, once for all clients. Where it does not say, the last answer stands."""

    def __init__(self, upstream: Upstream, cached: Snapshots, activity: Activity) -> None:
        self._upstream, self._cached, self._activity = upstream, cached, activity
        self._answers: OrderedDict[tuple[str, str], _Answer] = OrderedDict()
        self._refused: OrderedDict[tuple[str, str], tuple[Refusal, float]] = OrderedDict()
        self._asking: dict[tuple[str, str], asyncio.Task[Snapshot]] = {}
        """The requests to the Hub, which may go on after the clients have been given the last answer."""
        self._results: dict[tuple[str, str], asyncio.Task[Snapshot]] = {}
        """What the clients wait for."""
        # A look-up gives up early: its client is waiting, and will try again by itself.
        tuning = upstream.settings.tuning
        tuning = replace(tuning, outage_patience=0, api_patience=min(tuning.api_patience, tuning.brief_patience))
        self._settings = replace(upstream.settings, retry_for=None, tuning=tuning)

    def find(self, repo: RepoId, revision: str) -> "asyncio.Future[Snapshot]":
        """All who ask share the future, so none may cancel it."""
        key = str(repo).lower(), revision
        if (answer := self._answers.get(key)) and time.monotonic() < answer.holds_until:
            self._answers.move_to_end(key)
            known: asyncio.Future[Snapshot] = asyncio.get_running_loop().create_future()
            known.set_result(answer.snapshot)
            return known
        return shared_task(self._results, key, partial(self._news_or_last_answer, repo, revision))

    def branches_at(self, snapshot: Snapshot) -> list[str]:
        """The branches and tags that the Hub last said were at this commit."""
        name = str(snapshot.repo).lower()
        return [
            revision
            for (repo, revision), answer in self._answers.items()
            if repo == name and answer.snapshot.commit == snapshot.commit != revision
        ]

    def close(self) -> None:
        for task in [*self._results.values(), *self._asking.values()]:
            task.cancel()

    async def _news_or_last_answer(self, repo: RepoId, revision: str) -> Snapshot:
        key = str(repo).lower(), revision
        answer = self._answers.get(key)
        last = answer.snapshot if answer else await asyncio.to_thread(self._in_cache, repo, revision)
        if last and last.is_listed and is_hash(revision):
            return self._remember(revision, last, math.inf)
        if not last and (refused := self._refused.get(key)) and time.monotonic() < refused[1]:
            raise refused[0].with_traceback(None)
        is_new_question = key not in self._asking
        if is_new_question and len(self._asking) >= MOST_LOOK_UPS:
            if last and last.is_listed:
                return last
            raise refusals.Busy(f"over {MOST_LOOK_UPS} look-ups at once")
        asking = shared_task(self._asking, key, partial(self._ask, repo, revision, last))
        if last and last.is_listed:
            is_answered, _ = await asyncio.wait([asking], timeout=WAIT_FOR_NEWS if is_new_question else 0)
            if not is_answered:
                return last
        return await asking

    def _in_cache(self, repo: RepoId, revision: str) -> Snapshot | None:
        with contextlib.suppress(Refusal):
            return self._cached.find(repo, revision)
        return None

    async def _ask(self, asked: RepoId, revision: str, last: Snapshot | None) -> Snapshot:
        cache_dir = self._settings.cache_dir
        repo = last.repo if last else await asyncio.to_thread(spelling_in, cache_dir, asked)
        with self._upstream.session(repo, self._settings) as session:
            found = await asyncio.wrap_future(session.loop.start(partial(_look_up, session, repo, revision)))
        renamed_to = _new_name_if_restricted(repo, found)
        if renamed_to and self._upstream.uses_token(repo) and not self._upstream.uses_token(renamed_to):
            hint = f"it is now {renamed_to}; to pull it with the server's token, add that to --use-token-for"
            found = Fault("access", f"{repo} has been renamed", hint=hint, error=AccessError)
        if isinstance(found, Found):
            self._activity.look_ups.labels("ok").inc()
            snapshot = Snapshot(cache_dir, found.file_list, repo=repo)
            # The Hub's list is served as the whole repo even if reserved names, or an upstream's lock, cut it down.
            snapshot.is_listed, snapshot.is_selection = True, not found.file_list.whole
            snapshot.renamed_to = renamed_to
            self._remember(snapshot.commit, snapshot, math.inf)
            return self._remember(revision, snapshot, math.inf if is_hash(revision) else REMEMBERED_FOR)
        refusal = self._upstream.refusal(repo, found)
        self._activity.look_ups.labels("failed" if refusal.is_outage else "refused").inc()
        if last is None:
            if not refusal.is_outage:
                self._remember_refusal(repo, revision, refusal)
            raise refusal
        self._activity.warn(f"serving {last} as it was last known: {refusal.message}", refusal.hint)
        last = last.during(refusal if refusal.is_outage else None)
        return self._remember(revision, last, ASK_AGAIN_AFTER_OUTAGE if refusal.is_outage else REMEMBERED_FOR)

    def _remember_refusal(self, repo: RepoId, revision: str, refusal: Refusal) -> None:
        self._refused[str(repo).lower(), revision] = refusal, time.monotonic() + REFUSAL_REMEMBERED_FOR
        if len(self._refused) > _MOST_ANSWERS:
            self._refused.popitem(last=False)

    def _remember(self, revision: str, snapshot: Snapshot, seconds: float) -> Snapshot:
        """The least recently used answers make room. The two newest stay, whatever their size."""
        key = str(snapshot.repo).lower(), revision
        self._answers[key] = _Answer(snapshot, time.monotonic() + seconds)
        self._answers.move_to_end(key)
        entries = sum(len(answer.snapshot.entries) for answer in self._answers.values())
        while len(self._answers) > _MOST_ANSWERS or (entries > _MOST_ENTRIES and len(self._answers) > 2):
            entries -= len(self._answers.popitem(last=False)[1].snapshot.entries)
        return snapshot


async def _look_up(session: Session, repo: RepoId, revision: str) -> Found | Fault | FetchsafeError:
    """The Hub's own answer, or why there is none. It is not told the name of a repo that is private elsewhere."""
    catalog = session.catalog
    try:
        await in_thread(partial(_note_origin, session, repo))
        if objection := catalog.unavailable_for(repo):
            return objection
        found = await catalog.look_up(repo, revision, None, patient=True)
    except (Fault, FetchsafeError) as error:
        return error
    return found.access.unavailable or found.listed.why_masked or found


async def _probe(session: Session, snapshot: Snapshot, entry: Entry) -> Fault | None:
    tuning = session.settings.tuning
    session.catalog.note_origin(snapshot.file_list)
    sources = await session.catalog.sources(snapshot.repo, Access(snapshot.commit, snapshot.file_list.private))
    handles = [handle for source in sources if (handle := source.file(entry))]
    deadline = time.monotonic() + (session.settings.retry_for or tuning.patience)
    while handles:
        faults = []
        for handle in handles:
            try:
                await read_samples(handle, [(0, 1)], tuning.patience)
                return None
            except Fault as fault:
                if fault.kind in ("rate-limited", "bad-range"):
                    return None
                faults.append(fault)
        if all(fault.final for fault in faults) or time.monotonic() > deadline:
            return faults[0]
        await asyncio.sleep(min(tuning.longest_pause, 1.0))
    return None


def _new_name_if_restricted(repo: RepoId, found: Found | Fault | FetchsafeError) -> RepoId | None:
    if isinstance(found, Found) and found.renamed_to and found.access.restricted:
        return replace(repo, id=found.renamed_to)
    return None


def _note_origin(session: Session, repo: RepoId) -> None:
    state = disk.under(repo_folder(session.settings.cache_dir, repo), STATE_FOLDER)
    if record := next(filter(None, (usable_record(state, commit) for commit in recorded_commits(state))), None):
        session.catalog.note_origin(record.file_list)

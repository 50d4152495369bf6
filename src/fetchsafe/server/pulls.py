"""Fetches the files that clients ask for into the cache, by the one download path."""

import asyncio
import contextlib
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from fetchsafe.catalog import Access, Found
from fetchsafe.core.errors import FetchsafeError
from fetchsafe.core.model import Entry
from fetchsafe.core.report import described
from fetchsafe.core.units import MIB
from fetchsafe.download import refs
from fetchsafe.download.local_copies import LocalCopies
from fetchsafe.download.plan import make_plan
from fetchsafe.download.recording import Recording
from fetchsafe.download.transfer import Transferred, download
from fetchsafe.names.roles import is_payload
from fetchsafe.runtime.monitor import Event, Notice
from fetchsafe.runtime.settings import Settings
from fetchsafe.server import refusals
from fetchsafe.server.activity import Activity
from fetchsafe.server.room import Room
from fetchsafe.server.snapshots import Snapshot
from fetchsafe.server.tasks import shared_task
from fetchsafe.server.upstream import Revisions, Upstream
from fetchsafe.sources.protocols import FileListReply
from fetchsafe.stores import disk, hf_files
from fetchsafe.stores.hf_cache.destination import CacheDestination
from fetchsafe.stores.hf_cache.layout import commit_in_ref
from fetchsafe.stores.hf_cache.pulled import mark_as_pulled
from fetchsafe.stores.state.records import Asked, record_path

REF_DELAY = 1.0
"""Moving a ref looks at two whole snapshots, so the pulls of this many seconds share one try."""
MOST_PULLS = 10_000
"""Running or queued. A pull goes on when its clients leave, so the limit on requests does not bound them."""
PROBED_FROM = 32 * MIB
_SMALL = 32 * MIB
_LARGE_AT_ONCE, _SMALL_AT_ONCE = 4, 16


class _Lane(NamedTuple):
    """The threads for pulls of one size, and each pull's settings."""

    threads: ThreadPoolExecutor
    settings: Settings


class _Job(NamedTuple):
    """One pull, as its thread needs it."""

    snapshot: Snapshot
    entry: Entry
    branches: list[str]
    public_copy: str | None
    is_damaged: bool
    may_be_edited: bool


class Pulls:
    """One pull for each file, however many clients want it. A config never waits behind weights."""

    def __init__(self, upstream: Upstream, revisions: Revisions, room: Room, activity: Activity) -> None:
        self._upstream, self._revisions, self._room, self._activity = upstream, revisions, room, activity
        settings = upstream.settings
        small = min(max(settings.connections // 4, 1), _SMALL_AT_ONCE)
        for_large = max(settings.connections - small, 1)
        large = min(for_large, _LARGE_AT_ONCE)
        self._small = _Lane(ThreadPoolExecutor(small), replace(settings, connections=1))
        self._large = _Lane(ThreadPoolExecutor(large), replace(settings, connections=for_large // large))
        self._running: dict[tuple[str, str], asyncio.Task[disk.Stat | None]] = {}
        self._waiting_refs: dict[str, asyncio.Task[None]] = {}
        self._ref_thread = ThreadPoolExecutor(1)
        self.using = room.using

    def is_pulling(self, snapshot: Snapshot, entry: Entry) -> bool:
        return (snapshot.folder, entry.path) in self._running

    def pull(self, snapshot: Snapshot, entry: Entry, *, is_damaged: bool) -> "asyncio.Future[disk.Stat | None]":
        """Gives the stat that the file had when it was hashed, if it was. All who ask share the future."""
        if len(self._running) >= MOST_PULLS and not self.is_pulling(snapshot, entry):
            raise refusals.Busy(f"over {MOST_PULLS:,} pulls at once")
        work = partial(self._pull, snapshot, entry, is_damaged)
        return shared_task(self._running, (snapshot.folder, entry.path), work)

    def close(self) -> None:
        for task in (*self._running.values(), *self._waiting_refs.values()):
            task.cancel()
        for threads in (self._small.threads, self._large.threads, self._ref_thread):
            threads.shutdown(wait=False, cancel_futures=True)

    async def _pull(self, snapshot: Snapshot, entry: Entry, is_damaged: bool) -> disk.Stat | None:
        lane, branches = self._small if entry.size <= _SMALL else self._large, self._revisions.branches_at(snapshot)
        try:
            with self._activity.open_pulls.track_inprogress():
                public_copy = self._public_copy(snapshot, entry)
                if not public_copy:
                    await self._require_source(snapshot, entry)
                async with self._room.taken(snapshot, entry) as is_ours:
                    may_be_edited = not (is_ours or is_payload(entry.path))
                    job = _Job(snapshot, entry, branches, public_copy, is_damaged, may_be_edited)
                    fetch = partial(self._fetch, lane.settings, job)
                    result = await asyncio.get_running_loop().run_in_executor(lane.threads, fetch)
        except (FetchsafeError, OSError) as error:
            error = disk.disk_error(error, snapshot.folder) if isinstance(error, OSError) else error
            self._activity.pull(snapshot.file_list, entry, 0, error.message)
            raise refusals.not_pulled(entry.path, self._upstream.refusal(snapshot.repo, error)) from None
        failure = result.faults[0].detail if result.faults else result.left.get(entry.path)
        self._activity.pull(snapshot.file_list, entry, result.bytes_fetched, failure)
        if result.faults:
            raise refusals.not_pulled(entry.path, self._upstream.refusal(snapshot.repo, result.faults[0]))
        if result.left:
            raise snapshot.damaged(entry, "--replace-changed")
        for finding in result.findings:
            self._activity.warn(f"pulled {entry.path} of {snapshot} despite this: {described(finding)}")
        if branches:
            shared_task(self._waiting_refs, snapshot.folder, partial(self._move_refs_soon, snapshot))
        return result.published[0].stat if result.published else None

    async def _require_source(self, snapshot: Snapshot, entry: Entry) -> None:
        """Nothing is evicted for a large file that cannot be had, or an outage would empty the cache."""
        may_evict = entry.size >= PROBED_FROM and await asyncio.to_thread(self._room.may_evict_for, snapshot, entry)
        if may_evict and (fault := await self._upstream.why_unavailable(snapshot, entry)):
            self._activity.pull(snapshot.file_list, entry, 0, fault.detail)
            raise refusals.not_pulled(entry.path, self._upstream.refusal(snapshot.repo, fault))

    def _public_copy(self, snapshot: Snapshot, entry: Entry) -> str | None:
        """The same bytes in another repo, if they were pulled with no token.

        Any other copy may be private, and a repo that merely lists its digest must not be given it.
        """
        alike = (file for file in self._room.pulled_with(entry.digest) if not file.repo.is_same(snapshot.repo))
        return next((file.path for file in alike if not self._upstream.uses_token(file.repo)), None)

    def _fetch(self, settings: Settings, job: _Job) -> Transferred:
        """It records no selection, since selected files are never evicted."""
        snapshot, entry, branches, public_copy, is_damaged, may_be_edited = job
        file_list, cache = snapshot.file_list, self._room.destination(snapshot)
        with self._upstream.session(snapshot.repo, settings, self._pass_on) as session:
            session.catalog.note_origin(file_list)
            cache.prepare()
            mark_as_pulled(cache.root, cache.commit)
            _save_file_list(cache, snapshot)
            for branch in branches:
                if not commit_in_ref(cache.root, branch):  # `hf cache prune` removes a snapshot that has no ref
                    refs.move(cache, branch)
            tested = [entry.path] if may_be_edited else []
            copies = LocalCopies(session, within_repo=True)
            if public_copy:
                copies.add(entry.digest, public_copy)
            plan = make_plan(session, cache, file_list, [entry], copies, trust_stamps=not is_damaged, tested=tested)
            access = Access(snapshot.commit, restricted=file_list.private, branch=min(branches, default=None))
            return session.loop.call(partial(download, session, cache, plan, access, check_space=True))

    def _pass_on(self, event: Event) -> None:
        if isinstance(event, Notice) and event.kind in ("warning", "wait"):
            self._activity.warn(event.message)

    async def _move_refs_soon(self, snapshot: Snapshot) -> None:
        await asyncio.sleep(REF_DELAY)
        # This task ends here, so that a pull which ends during the move brings another try.
        self._ref_thread.submit(self._move_refs, snapshot, self._revisions.branches_at(snapshot))

    def _move_refs(self, snapshot: Snapshot, branches: list[str]) -> None:
        """As after `get`, a ref moves only to a snapshot that has all that the old one had, and keeps it as long."""
        cache, settings = self._room.destination(snapshot), self._small.settings
        found = Found(FileListReply(snapshot.file_list), Access(snapshot.commit))
        with (
            contextlib.suppress(FetchsafeError),
            self._upstream.session(snapshot.repo, settings) as session,
        ):
            for branch in branches:
                commit = commit_in_ref(cache.root, branch)
                if commit == snapshot.commit or self._room.keeps_snapshot(cache, commit):
                    continue
                cache.prepare()
                copies = LocalCopies(session, within_repo=True)
                prepare = partial(refs.prepare_to_move, session, cache, found, branch, copies, is_whole_model=False)
                if not session.loop.call(prepare):
                    refs.move(cache, branch)


def _save_file_list(cache: CacheDestination, snapshot: Snapshot) -> None:
    """So that the commit is served without the Hub after a restart."""
    file_list = snapshot.file_list
    if file_list.endpoint and not os.path.exists(record_path(cache.state, cache.commit)):
        Recording(cache, file_list).begin([], Asked(), file_list.endpoint if file_list.whole else None, set(), None)
    if not os.path.exists(hf_files.tree_path(cache.root, cache.commit)):
        cache.save_file_list(file_list)

"""What runs on each node: it reads parcels for others, takes parcels, and verifies its own copy."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from random import Random

import anyio

from fetchsafe.catalog import Access
from fetchsafe.cluster.parcels import LARGEST_TEXT, Part, Survey
from fetchsafe.commands.get import fetch
from fetchsafe.core.errors import FetchsafeError, UsageError
from fetchsafe.core.faults import Backoff, Fault
from fetchsafe.core.model import Digest, Entry, FileList, RepoId
from fetchsafe.core.ranges import RangeSet
from fetchsafe.core.report import Download
from fetchsafe.core.units import MIB
from fetchsafe.core.version import __version__
from fetchsafe.download.local_copies import LocalCopies
from fetchsafe.download.plan import Plan
from fetchsafe.download.repo_download import RepoDownload
from fetchsafe.download.request import Request, found_in_lock
from fetchsafe.download.transfer import prepare
from fetchsafe.runtime.monitor import Event, Notice
from fetchsafe.runtime.settings import Settings, absolute
from fetchsafe.runtime.workers import task_group
from fetchsafe.session import Session, open_session
from fetchsafe.sources.replies import RangeReader
from fetchsafe.stores import disk
from fetchsafe.stores.destination import Destination
from fetchsafe.stores.state.claims import Claims
from fetchsafe.stores.state.partial import EARLIER_RUN, Partial, partials_in

Read = tuple[bytes, FetchsafeError | None]

_CONNECTIONS = 8
_LARGEST_RANGE = 8 * MIB


@dataclass(frozen=True)
class PinnedRepo:
    """One repo at one commit. `~` in its folders is each node's own home."""

    request: Request
    file_list: FileList
    paths: list[str]
    cache_dir: str | None
    version: str = __version__

    @property
    def entries(self) -> list[Entry]:
        return [self.file_list.entries[path] for path in self.paths]


def read_from_disk(parts: list[Part], paths: list[str]) -> Read:
    pieces = []
    for part, path in zip(parts, paths, strict=True):
        try:
            with disk.File(path) as file:
                # The receivers' hashes will show a file that has shrunk.
                pieces.append(file.read_at(part.start, part.end - part.start).ljust(part.end - part.start, b"\0"))
        except OSError as error:
            return b"", disk.disk_error(error, path)
    return b"".join(pieces), None


def read_from_origin(parts: list[Part], settings: Settings, repo: RepoId, commit: str) -> Read:
    """Fetch a parcel from the endpoint. The token is in `settings`, and reaches a node in no other way."""
    try:
        with open_session(settings, None) as session:
            return session.loop.call(_fetch, session, parts, repo, commit), None
    except FetchsafeError as error:
        return b"", error


async def _fetch(session: Session, parts: list[Part], repo: RepoId, commit: str) -> bytes:
    origin = (await session.catalog.sources(repo, Access(commit)))[0]
    data = bytearray(sum(part.end - part.start for part in parts))
    rest, turns = memoryview(data), anyio.Semaphore(_CONNECTIONS)
    async with task_group() as group:
        for entry, start, end in parts:
            if (handle := origin.file(entry)) is None:
                raise Fault("not-found", f"{origin.name} does not have {entry.path}", final=True)
            step = _LARGEST_RANGE if entry.digest.is_lfs else LARGEST_TEXT
            for offset in range(start, end, step):
                length = min(step, end - offset)
                group.start_soon(_fill, RangeReader(handle, offset, rest[:length]), session.settings, turns)
                rest = rest[length:]
    return bytes(data)


async def _fill(reader: RangeReader, settings: Settings, turns: anyio.Semaphore) -> None:
    """Retries are made here, since Ray would run a task again at once and without the bytes that have arrived."""
    backoff, tuning = Backoff(), settings.tuning
    async with turns:
        while True:
            began, before = time.monotonic(), reader.offset
            try:
                return await reader.read(settings.read_timeout, tuning.tick)
            except Fault as fault:
                if fault.kind == "bad-range" and fault.final:
                    hint = "get the repo on one node first; fleet then copies it from there"
                    raise Fault(fault.kind, fault.detail, hint=hint, final=True) from None
                if reader.offset > before:
                    backoff.forgive()
                now = time.monotonic()
                backoff.fail(now, now - began, fault.wait, Random(), tuning)
                if fault.final or backoff.exhausted(tuning.patience):
                    raise
                await anyio.sleep(backoff.not_before - now)


class Node:
    """One node's share of one repo at a time. It never uses the network, and never sees the token."""

    def __init__(self) -> None:
        self._partials: dict[Digest, Partial] = {}
        self._gaps: dict[Digest, RangeSet] = {}
        self._asked_whole: set[Digest] = set()
        self._warnings: list[str] = []

    def survey(self, pinned: PinnedRepo, is_retry: bool, hashes_afresh: bool) -> Survey | FetchsafeError:
        """What this node has and lacks. `hashes_afresh` is for one whose files may have given others wrong bytes."""
        try:
            if pinned.version != __version__:
                message = f"it has fetchsafe {__version__}, not {pinned.version}"
                raise UsageError(message, "install the same release on every node")
            self._pinned = pinned
            with self._session() as session:
                return self._survey(session, is_retry, hashes_afresh)
        except FetchsafeError as error:
            return error

    def write(self, parts: list[Part], data: bytes) -> tuple[int, int] | FetchsafeError:
        """Store a parcel. Returns the bytes that were wanted, and the number of files that now have no gap."""
        rest, written, completed = memoryview(data), 0, 0
        if len(data) != sum(part.end - part.start for part in parts):
            return 0, 0  # Ray lost the parcel, and reading it again failed
        try:
            for entry, start, end in parts:
                gaps = self._gaps.get(entry.digest, RangeSet())
                for low, high in list(gaps.within(start, end)):
                    self._write(entry, low, rest[low - start : high - start])
                    gaps.remove(low, high)
                    written += high - low
                if not gaps and entry.digest in self._partials:
                    self._partials.pop(entry.digest).shelve()
                    completed += 1
                rest = rest[end - start :]
        except OSError as error:
            self._shelve()
            return disk.disk_error(error, self._destination.root)
        return written, completed

    def finish(self) -> tuple[Download | FetchsafeError, list[str]]:
        """Run `get` offline on what has arrived. Returns its result and its warnings."""
        self._shelve()
        self._warnings = []
        try:
            with self._session() as session:
                return session.loop.call(fetch, session, self._request()), self._warnings
        except FetchsafeError as error:
            return error, self._warnings

    @contextlib.contextmanager
    def _session(self) -> Iterator[Session]:
        def note(event: Event) -> None:
            if isinstance(event, Notice) and event.kind == "warning":
                self._warnings.append(event.message)

        settings = Settings.load(token=False, offline=True, cache_dir=self._pinned.cache_dir, mirrors=())
        with open_session(settings, note) as session:
            yield session

    def _request(self) -> Request:
        request = self._pinned.request
        return replace(
            request,
            folder=request.folder and absolute(request.folder),
            locked=self._pinned.file_list,
            finishes_what_is_here=True,
        )

    def _survey(self, session: Session, is_retry: bool, hashes_afresh: bool) -> Survey:
        request = self._request()
        found = found_in_lock(session, request, self._pinned.file_list)
        planned = RepoDownload(session, request, found, LocalCopies(session), trust_stamps=not hashes_afresh)
        self._destination = destination = planned.destination
        if (plan := planned.plan).tasks:
            _prepare_for_parcels(destination, plan, check_space=request.check_space)
        survey = Survey({present.entry.digest: present.path for present in plan.present})
        partials = partials_in(destination.partials)
        for task in plan.tasks:
            digest, size = task.entry.digest, task.entry.size
            at_hand = [seed.spans for seed in task.seeds] + [name.held(size) for name in partials.get(digest.hex, [])]
            if is_retry and self._gaps.get(digest) == RangeSet():
                survey.wrong.add(digest)
                at_hand = []
            elif copies := [seed.path for seed in task.seeds if seed.spans.total == size and not seed.users_own]:
                survey.held[digest] = copies[0]
            survey.gaps[digest] = RangeSet(span for spans in at_hand for span in spans).gaps(size)
        survey.sent_wrong = survey.wrong & self._asked_whole
        self._gaps = {digest: RangeSet(gaps) for digest, gaps in survey.gaps.items()}
        self._asked_whole = {
            task.entry.digest for task in plan.tasks if 0 < task.entry.size == survey.gaps[task.entry.digest].total
        }
        return survey

    def _write(self, entry: Entry, offset: int, data: memoryview) -> None:
        """Write to a new partial, which `get` later joins with earlier ones and with the bytes that it can keep."""
        if (partial := self._partials.get(entry.digest)) is None:
            folder = self._destination.partials
            partial = self._partials[entry.digest] = Partial(folder, entry.digest.hex, entry.size, Claims(folder).owner)
            partial.create()
        write = partial.writer(EARLIER_RUN)
        for at in range(0, len(data), MIB):
            write(offset + at, data[at : at + MIB])

    def _shelve(self) -> None:
        while self._partials:
            self._partials.popitem()[1].shelve()


def _prepare_for_parcels(destination: Destination, plan: Plan, *, check_space: bool) -> None:
    for task in plan.tasks:
        task.frees = 0  # no old file goes until all the new bytes are here
        for need in task.needs:
            if need.seen and destination.is_unchanged(need.entries[0], need.home, need.seen):
                # The file has rotted without a change of its stat, and `get` must not go by its earlier hash.
                destination.stamp(need.entries[0], need.home, need.seen._replace(size=-1))
    prepare(destination, plan, check_space=check_space, name_hint=None)
    for entry, fault in plan.refused.items():  # before any node is sent bytes for it
        raise fault.error(f"could not fetch {entry.path}: {fault.detail}", fault.hint)

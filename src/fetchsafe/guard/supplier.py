"""Hashes, fetches and repairs the files that a program asks for, with one event loop and one pool of connections."""

import contextlib
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import partial

from fetchsafe.catalog import Access, Found
from fetchsafe.check.hashes import Wanted
from fetchsafe.check.structure import first_damage, inspect_file
from fetchsafe.commands import hints
from fetchsafe.commands.query import Query
from fetchsafe.core.errors import DiskError, FetchsafeError, IntegrityError
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import Entry, FileList, is_hash
from fetchsafe.core.report import Finding, described
from fetchsafe.core.units import MIB
from fetchsafe.download import refs
from fetchsafe.download.local_copies import LocalCopies, refusal_to_write
from fetchsafe.download.plan import make_plan
from fetchsafe.download.transfer import download
from fetchsafe.guard.ledger import FileRequest, Handover
from fetchsafe.guard.place import Place, entry_with_etag
from fetchsafe.names.roles import is_payload
from fetchsafe.runtime.loop import Loop
from fetchsafe.runtime.monitor import Event, Monitor
from fetchsafe.runtime.settings import DEFAULT_CONNECTIONS, Settings
from fetchsafe.session import Session
from fetchsafe.sources.protocols import Subset
from fetchsafe.sources.site import Network
from fetchsafe.stores import disk

_MOST_AT_ONCE = 8
_CONNECTIONS_EACH = 16
_FILES_LISTED_SINGLY = 8
_SECONDS_BEFORE_ASKING_AGAIN = 60
_CHEAP_TO_FETCH_TWICE = 16 * MIB
_LARGEST_TEXT = 128 * MIB


class _Unavailable(Exception):
    """We cannot fetch this file, although huggingface_hub may. The message says why."""


class Supplier:
    """Each request has a session of its own, so that one can fail or be cancelled alone."""

    def __init__(self, settings: Settings) -> None:
        self._loop = Loop(Monitor(None), settings.tuning.wind_down)
        self._network = Network()
        # Each transfer keeps to the user's caps by itself, so under a cap only one runs at a time.
        is_capped = bool(settings.limit_rate) or settings.connections != DEFAULT_CONNECTIONS
        self._turns = threading.Semaphore(1 if is_capped else _MOST_AT_ONCE)
        self._connections = settings.connections if is_capped else _CONNECTIONS_EACH
        self._file_list_locks: dict[Hashable, threading.Lock] = {}
        self._file_lists: dict[Hashable, Found] = {}
        self._refusals: dict[Hashable, tuple[float, str]] = {}
        self._times_listed: Counter[Hashable] = Counter()
        self._own_commits: dict[Hashable, bool] = {}
        self._monitors: set[Monitor] = set()

    def supply(
        self, request: FileRequest, place: Place, settings: Settings, on_event: Callable[[Event], None]
    ) -> Handover:
        """Raises FetchsafeError if the file is damaged and stays so, or if weights cannot be fetched."""
        stat = place.stat_of(request.name)
        if request.path and stat and not place.expected_entry(request, stat):
            # Nothing speaks against this file, so a Hub that is down must not hold up the program for long.
            settings = replace(settings, tuning=replace(settings.tuning, api_patience=settings.tuning.news_patience))
        with self._session(settings, on_event) as session:
            if not request.force and _matches_expected_digest(session, request, place):
                return "proven"
            if request.will_download:
                return "unproven"
            if not request.force and place.has_full_length(request) and _is_edit_to_keep(session, request, place):
                return "edited"  # only a shorter text has to be compared with the original, which it may be a cut of
            try:
                return self._fetch(session, request, place)
            except _Unavailable as obstacle:
                why = str(obstacle)
            except FetchsafeError as error:
                # A loader would take our error for an optional file's absence, so huggingface_hub has its own try.
                if is_payload(request.name):
                    raise
                why = error.message
            if request.path:
                return _check_in_place(session, request, place, why)
            if not request.force and _is_edit_to_keep(session, request, place):
                return "edited"
            session.monitor.say("warning", f"the download from {request.repo_id} is not protected: {why}")
            return "unproven"

    def close(self) -> None:
        for monitor in list(self._monitors):
            monitor.stop.set()
        self._loop.close(self._network.close)

    @contextlib.contextmanager
    def _session(self, settings: Settings, on_event: Callable[[Event], None]) -> Iterator[Session]:
        monitor = Monitor(on_event)
        # A program is waiting, and has its own way of handling an outage.
        tuning = replace(settings.tuning, outage_patience=0)
        settings = replace(settings, connections=self._connections, retry_for=None, tuning=tuning)
        session = Session(settings, monitor, self._loop.shared_with(monitor), self._network)
        self._monitors.add(monitor)
        try:
            with session.with_own_errors():
                yield session
        finally:
            self._monitors.discard(monitor)

    def _fetch(self, session: Session, request: FileRequest, place: Place) -> Handover:
        """Go by the digest in huggingface_hub's own HEAD request where that will do, and else by the file list."""
        if session.settings.offline:
            raise _Unavailable("working offline")
        commit, failure = place.destination.commit, None
        if announced := _announced_entry(request, session.settings):
            file_list = FileList(request.repo_id, commit, {request.name: announced}, whole=False)
            try:
                return self._download(session, request, place, file_list, Access(commit, restricted=True))
            except IntegrityError as error:  # a proxy may have made the ETag up
                failure = error
        found = self._file_list(session, request, place)
        entry = found.file_list.entries.get(request.name)
        if entry is None:
            raise _Unavailable("it is not in the repo's file list")
        if failure and announced and (entry.size, entry.digest) == (announced.size, announced.digest):
            raise failure
        return self._download(session, request, place, found.file_list, found.access)

    def _file_list(self, session: Session, request: FileRequest, place: Place) -> Found:
        """One file list a commit. A dataset may be huge, so it is listed whole only once many files are wanted."""
        repo, commit = request.repo_id, place.destination.commit
        key = session.settings.endpoint, request.token, repo, commit
        if not is_hash(commit):
            raise _Unavailable("its commit is not known")
        with self._file_list_locks.setdefault(key, threading.Lock()):
            if key in self._file_lists:
                return self._file_lists[key]
            attempt = key, session.settings.tuning.api_patience
            until, why = self._refusals.get(attempt, (0, ""))
            if time.monotonic() < until:
                raise _Unavailable(why)
            self._times_listed[key] += 1
            is_single = repo.type != "model" and self._times_listed[key] <= _FILES_LISTED_SINGLY
            subset = Subset(frozenset([request.name]), frozenset()) if is_single else None
            try:
                found = _look_up(session, request, commit, subset)
            except (Fault, FetchsafeError) as error:
                self._refusals[attempt] = time.monotonic() + _SECONDS_BEFORE_ASKING_AGAIN, str(error)
                raise _Unavailable(str(error)) from None
            if found.file_list.whole and not found.access.unavailable:
                self._file_lists[key] = found
            return found

    def _earlier_version(self, session: Session, place: Place, entry: Entry) -> list[FileList]:
        """The version that hf's metadata notes for a file in a `local_dir`, if it is from this repo.

        The planner would ask the API that for each file. Here it is asked once for each commit.
        """
        repo, stat = place.destination.repo, place.stat_of(entry.path)
        commit, etag = place.destination.noted_version(entry) or ("", "")
        earlier = stat and entry_with_etag(entry.path, stat.size, etag)
        if not earlier or earlier.digest == entry.digest:
            return []
        key = session.settings.endpoint, repo, commit
        with self._file_list_locks.setdefault(key, threading.Lock()):
            if key not in self._own_commits:
                self._own_commits[key] = bool(session.catalog.has_commit(repo, commit))
        return [FileList(repo, commit, {entry.path: earlier}, whole=False)] if self._own_commits[key] else []

    def _download(
        self, session: Session, request: FileRequest, place: Place, file_list: FileList, access: Access
    ) -> Handover:
        """Like huggingface_hub, this records no selection, and no estimate of the free space stops it."""
        destination, name, entry = place.destination, request.name, file_list.entries[request.name]
        copies = LocalCopies(session)
        copies.refuse_writing_to(destination.root)
        try:
            destination.require_inside(os.path.dirname(destination.visible(entry)))
            destination.prepare()
        except (OSError, DiskError):
            raise _Unavailable("its folder cannot be written, or lies behind a link") from None
        tested = [name] if place.may_hold_users_version(entry) and not request.force else []
        earlier = self._earlier_version(session, place, entry)
        plan = make_plan(
            session, destination, file_list, [entry], copies, earlier=earlier, force=request.force, tested=tested
        )
        access = replace(access, branch=request.revision)
        with self._turns:
            result = session.loop.call(partial(download, session, destination, plan, access, check_space=False))
        for fault in result.faults:
            hint = fault.hint or "run the program again: what has arrived is kept"
            raise fault.error(f"could not fetch {name} of {request.repo_id}: {fault.detail}", hint)
        if request.force:
            refs.move(destination, request.revision)
        destination.stamps.refresh()
        stat = place.stat_of(name)
        if name in result.left:
            if stat is None:  # the edit is in a blob, which huggingface_hub links into the new snapshot and hands to us
                return "unproven"
            place.note_edited(name, stat)
            return "edited"
        if stat and destination.is_unchanged(entry, place.path_of(name), stat):
            place.note_proven(entry, stat)
        for finding in result.findings:
            may_be_work = bool(request.folder) and not tested and finding.kind == "mismatch"
            _warn(session, request, place, finding, was_replaced=name in plan.problems, may_be_work=may_be_work)
        return "repaired" if plan.problems else "fetched" if plan.tasks else "proven"


def _warn(
    session: Session, request: FileRequest, place: Place, finding: Finding, *, was_replaced: bool, may_be_work: bool
) -> None:
    """Say what was wrong with a file. If it may have been someone's work, say how to get it back."""
    message = f"{request.name} of {request.repo_id}: {described(finding)}"
    if finding.moved_to:
        message += f"; the old file is now {finding.moved_to}"
    if was_replaced and may_be_work:
        message = (
            f"replaced {message}; to put it back: {hints.command('repair', ['--undo', disk.plain_path(place.folder)])}"
        )
    elif was_replaced and finding.kind != "bad-source":
        message = f"repaired {message}"
    session.monitor.say("warning", message)


def _look_up(session: Session, request: FileRequest, commit: str, subset: Subset | None) -> Found:
    """Raises Fault unless the file list has digests and some source can be asked for the files."""
    catalog = session.catalog
    found = session.loop.call(catalog.look_up, request.repo_id, commit, request.folder, subset)
    if found.listed.why_masked:
        raise found.listed.why_masked
    if (fault := found.access.unavailable) and not catalog.can_fetch(fault):
        raise fault
    return found


def _announced_entry(request: FileRequest, settings: Settings) -> Entry | None:
    """The size and digest from huggingface_hub's HEAD request, unless the API has to be asked anyway."""
    if request.size is None or settings.mirrors:  # only the API tells whether mirrors may hear of this repo
        return None
    if len(request.commit or "") != 40:  # in a SHA-256 repo, a git hash looks like an LFS file's digest
        return None
    if request.size > _CHEAP_TO_FETCH_TWICE and not request.is_redirected:
        return None
    return entry_with_etag(request.name, request.size, request.etag)


def _matches_expected_digest(session: Session, request: FileRequest, place: Place) -> bool:
    stat = place.stat_of(request.name)
    entry = stat and place.expected_entry(request, stat)
    if not (stat and entry):
        return False
    wanted = Wanted(place.path_of(request.name), stat, entry)
    if not (session.hashes.matches(wanted) and place.stat_of(request.name) == stat):
        return False
    place.note_proven(entry, stat)
    if not refusal_to_write(session, place.destination.root):
        place.save_stamp(entry, stat, session.hashes.of(wanted).block_sums)
    return True


def _check_in_place(session: Session, request: FileRequest, place: Place, why: str) -> Handover:
    """For a file that cannot be fetched again, the ordinary check says whether it is damaged."""
    from fetchsafe.commands.verify import verify_query

    path = disk.plain_path(place.path_of(request.name))
    offline = Session(replace(session.settings, offline=True), session.monitor, session.loop)
    offline.hashes = session.hashes
    report = verify_query(offline, Query((path,)))
    damage = next((each for each in report.findings if each.path == request.name and each.severity == "damage"), None)
    if damage is None:
        return "proven" if report.status in ("verified", "broken-upstream") else "unproven"
    if place.is_known_to_lack(request.name):  # the user's own file, which is not ours to withhold
        return "unproven"
    if _is_edit_to_keep(session, request, place):
        return "edited"
    folder = disk.plain_path(place.folder)
    repair = hints.command("repair", [folder, *(["--repo", str(request.repo_id)] if request.folder else [])])
    raise IntegrityError(f"{path} is damaged ({damage.kind}: {damage.detail}), and cannot be repaired: {why}", repair)


def _is_edit_to_keep(session: Session, request: FileRequest, place: Place) -> bool:
    """Whether a file that differs is well-formed text, at a name where the user's own version is to stay."""
    name, path, stat = request.name, place.path_of(request.name), place.stat_of(request.name)
    entry = stat and place.expected_entry(request, stat)
    if not (stat and entry and place.may_hold_users_version(entry)) or is_payload(name):
        return False
    try:
        text = (disk.read_small(path, _LARGEST_TEXT) or b"").decode("utf-8")
    except (OSError, ValueError):
        return False
    return bool(text) and "\0" not in text and not first_damage(inspect_file(name, path, session.monitor))

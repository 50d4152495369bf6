"""The engine's part in guarding: one event loop, one pool of connections and one listing a commit, for a whole run."""

import contextlib
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace

from fetchsafe.catalog import Found
from fetchsafe.check.hashes import Wanted
from fetchsafe.commands import hints
from fetchsafe.commands.execute import carry_out, require_space
from fetchsafe.commands.local_copies import LocalCopies
from fetchsafe.commands.mirror_folders import refusal_to_write
from fetchsafe.commands.plan import Planner
from fetchsafe.commands.query import Query
from fetchsafe.commands.session import Session
from fetchsafe.core.errors import DiskError, FetchsafeError, IntegrityError
from fetchsafe.core.events import Event
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import is_hash
from fetchsafe.core.report import described
from fetchsafe.guard.place import Place
from fetchsafe.guard.questions import Fate, Question
from fetchsafe.names.paths import refuse_unwritable
from fetchsafe.runtime.loop import Loop
from fetchsafe.runtime.monitor import Monitor
from fetchsafe.runtime.settings import DEFAULT_CONNECTIONS, Settings
from fetchsafe.sources.network import Network
from fetchsafe.sources.protocols import Subset
from fetchsafe.stores import disk
from fetchsafe.stores.state.runs import running

_MOST_AT_ONCE = 8
_CONNECTIONS_EACH = 16
_FILES_LISTED_SINGLY = 8
_SECONDS_BEFORE_ASKING_AGAIN = 60


class Supplier:
    """Each question has a session of its own, so that one can fail or be cancelled alone."""

    def __init__(self, settings: Settings) -> None:
        self._loop = Loop(Monitor(None), settings.tuning.wind_down)
        self._network = Network()
        # The user's caps are on all transfers together, and each transfer keeps to them by itself.
        is_capped = bool(settings.limit_rate) or settings.connections != DEFAULT_CONNECTIONS
        self._turns = threading.Semaphore(1 if is_capped else _MOST_AT_ONCE)
        self._connections = settings.connections if is_capped else _CONNECTIONS_EACH
        self._listing_locks: dict[Hashable, threading.Lock] = {}
        self._listings: dict[Hashable, Found] = {}
        self._refusals: dict[Hashable, tuple[float, str]] = {}
        self._asked: Counter[Hashable] = Counter()
        self._monitors: set[Monitor] = set()

    def supply(self, question: Question, place: Place, settings: Settings, on_event: Callable[[Event], None]) -> Fate:
        """Raises FetchsafeError if the file is damaged and stays so, or cannot be fetched."""
        stat = place.stat_of(question.name)
        if question.path and stat and not place.noted_entry(question, stat):
            # Nothing speaks against this file, so a Hub that is down must not hold up the program for long.
            settings = replace(settings, tuning=replace(settings.tuning, api_patience=settings.tuning.news_patience))
        with self._session(settings, on_event) as session:
            if not question.force and _matches_its_note(session, question, place):
                return "proven"
            found = "working offline" if settings.offline else self._listing(session, question, place)
            if isinstance(found, Found) and question.name in found.manifest.entries:
                with contextlib.suppress(_ReadOnly):
                    return self._fetch(session, question, place, found)
                found = "its folder cannot be written, or lies behind a link"
            why = found if isinstance(found, str) else "it is not in the repo's file list"
            if question.path:
                return _judged(session, question, place, why)
            session.monitor.say("warning", f"the download from {question.repo_id} is not protected: {why}")
            return "unproven"

    def close(self) -> None:
        for monitor in list(self._monitors):
            monitor.stop.set()
        self._loop.close(self._network.close)

    @contextlib.contextmanager
    def _session(self, settings: Settings, on_event: Callable[[Event], None]) -> Iterator[Session]:
        monitor = Monitor(on_event)
        settings = replace(settings, connections=self._connections)
        session = Session(settings, monitor, self._loop.shared_with(monitor), self._network)
        self._monitors.add(monitor)
        try:
            with session.with_own_errors():
                yield session
        finally:
            self._monitors.discard(monitor)

    def _listing(self, session: Session, question: Question, place: Place) -> Found | str:
        """Or else why there is none. A dataset may be huge, so it is listed whole only once many files are wanted."""
        repo, commit = question.repo_id, place.destination.commit
        key = session.settings.endpoint, question.token, repo, commit
        if not is_hash(commit):
            return "its commit is not known"
        with self._listing_locks.setdefault(key, threading.Lock()):
            if key in self._listings:
                return self._listings[key]
            attempt = key, session.settings.tuning.api_patience
            until, why = self._refusals.get(attempt, (0, ""))
            if time.monotonic() < until:
                return why
            self._asked[key] += 1
            is_single = repo.type != "model" and self._asked[key] <= _FILES_LISTED_SINGLY
            subset = Subset(frozenset([question.name]), frozenset()) if is_single else None
            try:
                found = session.loop.call(session.async_catalog.look_up, repo, commit, question.folder, subset)
                fault = found.listing.why_masked or found.access.unavailable
                if found.listing.why_masked or (fault and not session.async_catalog.can_fetch(fault)):
                    raise fault or Fault("listing", "the repo's file list could not be fetched")
            except (Fault, FetchsafeError) as error:
                self._refusals[attempt] = time.monotonic() + _SECONDS_BEFORE_ASKING_AGAIN, str(error)
                return str(error)
            if found.manifest.whole and not fault:
                self._listings[key] = found
            return found

    def _fetch(self, session: Session, question: Question, place: Place, found: Found) -> Fate:
        """As the library would, this records no selection: the program may want any part of the repo."""
        destination, name, entry = place.destination, question.name, found.manifest.entries[question.name]
        refuse_unwritable([name], folds_case=destination.folds_case(), windows=disk.WINDOWS)
        planner = Planner(session, destination, [], LocalCopies(session.settings))
        try:
            destination.require_inside(os.path.dirname(destination.visible(entry)))
            destination.prepare()
        except (OSError, DiskError):
            raise _ReadOnly from None
        plan = planner.plan([entry], trust_stamps=True, force=question.force)
        access = replace(found.access, branch=question.revision)
        with self._turns, running(destination.partials):
            require_space(plan, destination)
            outcome = session.loop.call(carry_out, session, destination, found.manifest, plan, access, True)
        for fault in outcome.faults:
            hint = fault.hint or "run the program again: what has arrived is kept"
            raise fault.error(f"could not fetch {name} of {question.repo_id}: {fault.detail}", hint)
        destination.finish([question.revision] if question.force else [])
        destination.stamps.refresh()
        if (stat := place.stat_of(name)) and destination.is_unchanged(entry, place.path_of(name), stat):
            place.note_proven(entry, stat)
        for finding in outcome.findings:
            moved = f"; the old file is now {finding.moved_to}" if finding.moved_to else ""
            verb = "repaired " if finding.path in plan.problems and finding.kind != "bad-source" else ""
            session.monitor.say("warning", f"{verb}{name} of {question.repo_id}: {described(finding)}{moved}")
        return "healed" if plan.problems else "fetched" if plan.tasks else "proven"


class _ReadOnly(Exception):
    """The destination takes no files from us."""


def _matches_its_note(session: Session, question: Question, place: Place) -> bool:
    stat = place.stat_of(question.name)
    entry = stat and place.noted_entry(question, stat)
    if not (stat and entry):
        return False
    wanted = Wanted(place.path_of(question.name), stat, entry)
    if not (session.hashes.matches(wanted) and place.stat_of(question.name) == stat):
        return False
    if refusal_to_write(session, place.destination.root):
        place.note_proven(entry, stat)
    else:
        place.remember(entry, stat, session.hashes.of(wanted).block_sums)
    return True


def _judged(session: Session, question: Question, place: Place, why: str) -> Fate:
    """With no way to heal, whether a file is damaged is for the ordinary check to say."""
    from fetchsafe.commands.verify import verify_query

    path = disk.plain_path(place.path_of(question.name))
    offline = Session(replace(session.settings, offline=True), session.monitor, session.loop)
    offline.hashes = session.hashes
    report = verify_query(offline, Query((path,)))
    for finding in report.findings:
        if finding.path == question.name and finding.severity == "damage":
            folder = disk.plain_path(place.folder)
            repair = hints.command("repair", [folder, *(["--repo", str(question.repo_id)] if question.folder else [])])
            detail = f"{finding.kind}: {finding.detail}"
            raise IntegrityError(f"{path} is damaged ({detail}), and cannot be repaired: {why}", repair)
    return "proven" if report.status in ("verified", "broken-upstream") else "unproven"

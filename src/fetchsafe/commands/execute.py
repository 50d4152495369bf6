"""Carrying out a plan. `get`, `hfd` and `repair` all end here."""

import contextlib
import os
from dataclasses import dataclass, field, replace

from fetchsafe.check.hashes import Wanted
from fetchsafe.check.subject import Subject
from fetchsafe.commands.plan import Plan
from fetchsafe.commands.session import Session
from fetchsafe.core.errors import DiskError
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import Entry, Manifest
from fetchsafe.core.report import FileResult, FileState, Finding
from fetchsafe.core.units import human_size
from fetchsafe.formats.base import Problem
from fetchsafe.stores import disk, hf_lock
from fetchsafe.stores.destination import Store
from fetchsafe.stores.folder.destination import ARIA2_SUFFIX
from fetchsafe.transfer.task import Task


@dataclass(frozen=True)
class Access:
    """How to ask for a commit's files."""

    ref: str
    """The commit, or its branch at an endpoint that refuses commits."""
    restricted: bool = False
    unavailable: Fault | None = None


@dataclass
class Outcome:
    files: list[FileResult] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    bytes_fetched: int = 0
    bytes_kept: int = 0
    bytes_to_fetch: int = 0


def require_space(plan: Plan, store: Store) -> None:
    free = store.free_space() if plan.space > 0 else 0
    if plan.space > free:
        place = disk.plain_path(store.root)
        detail = f"not enough disk space at {place}: {human_size(plan.space)} needed, {human_size(free)} free"
        raise DiskError(detail, "free some, or choose fewer files; --no-space-check goes ahead anyway")


def carry_out(session: Session, store: Store, manifest: Manifest, plan: Plan, access: Access) -> Outcome:
    for present in plan.present:
        if present.state == "hashed":
            sums = session.hashes.of(Wanted(present.path, present.stat, present.entry)).block_sums
            store.stamps.add(store.stamp_key(present.entry, present.path), present.entry.digest, present.stat)
            store.stamps.add_block_sums(present.entry.digest, sums)
        store.link(present.entry, in_place=present.in_place)
        _remove_control_file(store, manifest, present.entry)

    liars = _transfer(session, store, plan.tasks, access) if plan.tasks else {}
    for task in plan.tasks:
        for need in task.needs:
            if need.met:
                for entry in need.entries:
                    _remove_control_file(store, manifest, entry)
        if not task.failure:
            _remove_hf_leftovers(store, task.entry)
    outcome = describe(store, manifest, plan, done=True)
    subject = Subject(store.folder, {}, manifest.repo, manifest.commit)
    for source, name in liars.items():
        outcome.findings.append(subject.finding(name, Problem("bad-source", f"{source} sent wrong bytes"), "note"))
    return outcome


def describe(store: Store, manifest: Manifest, plan: Plan, *, done: bool) -> Outcome:
    subject = Subject(store.folder, {}, manifest.repo, manifest.commit, manifest)
    outcome = Outcome([_result(present.entry, present.state) for present in plan.present])
    outcome.bytes_kept = sum(present.entry.size for present in plan.present)
    for task in plan.tasks:
        fetched, to_fetch = task.fetched, task.to_fetch if task.failure or not done else 0
        to_fetch = max(to_fetch - fetched, 0)
        outcome.bytes_fetched += fetched
        outcome.bytes_to_fetch += to_fetch
        outcome.bytes_kept += max(task.entry.size - max(fetched, task.to_fetch), 0)
        if task.failure:
            outcome.faults.append(task.failure)
        for need in task.needs:
            for entry in need.entries:
                problem = plan.problems.get(entry.path)
                state: FileState = "fetched" if task.fetched or not entry.size else "copied"
                if need.shared:
                    state = "shared"
                elif not need.met:
                    state = "failed" if done else "to-fetch"
                outcome.files.append(_result(entry, "repaired" if problem and need.met else state, fetched, to_fetch))
                fetched = to_fetch = 0  # identical files are fetched once
                if problem or need.moved_to:
                    finding = subject.finding(entry.path, problem or Problem("set-aside", "it was in the way"), "note")
                    size = need.seen.size if need.seen else None
                    outcome.findings.append(replace(finding, size=size, moved_to=need.moved_to))
                if task.failure and not need.met:
                    failure = Problem(task.failure.kind, task.failure.detail)
                    outcome.findings.append(subject.finding(entry.path, failure, "unchecked"))
    outcome.files.sort(key=lambda result: result.path)
    return outcome


def _result(entry: Entry, state: FileState, fetched: int = 0, to_fetch: int = 0) -> FileResult:
    return FileResult(entry.path, entry.size, str(entry.digest), state, fetched, to_fetch)


def _transfer(session: Session, store: Store, tasks: list[Task], access: Access) -> dict[str, str]:
    """Returns the sources that sent wrong bytes."""
    from fetchsafe.sources.files import FileSource
    from fetchsafe.sources.site import Site
    from fetchsafe.transfer.engine import Engine

    settings, sites = session.settings, [session.hub.site]
    if settings.mirrors and access.restricted:
        why = "is gated or private, and mirrors never get the token: its files come from the endpoint"
        session.monitor.say("info", f"{store.repo} {why}")
    else:
        sites += [Site(session.client, mirror) for mirror in settings.mirrors if mirror != settings.endpoint]
    sources = [FileSource(site, store.repo, access.ref) for site in sites]
    # Mirrors may well answer where the endpoint does not.
    unavailable = access.unavailable if settings.offline or len(sources) == 1 else None
    engine = Engine(tasks, store, sources, settings, session.monitor, unavailable)
    try:
        engine.run()
    except OSError as error:
        if session.monitor.callback_failed:
            raise
        raise disk.disk_error(error, store.root) from error
    finally:
        needs = (need for task in tasks for need in task.needs)
        session.set_aside += [(need.entries[0].path, need.moved_to) for need in needs if need.moved_to]
    return {sites[index].base: name for index, name in engine.liars.items()}


def _remove_control_file(store: Store, manifest: Manifest, entry: Entry) -> None:
    control = store.visible(entry) + ARIA2_SUFFIX
    if entry.path + ARIA2_SUFFIX not in manifest.entries and os.path.isfile(control):
        with contextlib.suppress(OSError, DiskError):
            store.require_inside(os.path.dirname(control))
            disk.remove(control)


def _remove_hf_leftovers(store: Store, entry: Entry) -> None:
    if (leftovers := store.incomplete_files(entry)) and (unlock := hf_lock.try_lock(store.hf_lock_path(entry))):
        for path in leftovers:
            with contextlib.suppress(OSError):
                disk.remove(path)
        unlock()

"""`verify` and `audit`: check stores and report. Nothing is written."""

import socket
from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import datetime, timezone
from functools import partial
from typing import Any

from fetchsafe.check.context import Context
from fetchsafe.check.examine import Resolved, allowing_for_downloads, check, hash_ahead
from fetchsafe.check.results import NOTHING_THERE, Checked, Duplicates, Tally, hint_for
from fetchsafe.commands import hints
from fetchsafe.commands.query import Query, readings_of, targets_of
from fetchsafe.core.errors import UsageError
from fetchsafe.core.model import is_hash
from fetchsafe.core.report import Check, Finding
from fetchsafe.formats.base import Problem
from fetchsafe.runtime.settings import absolute
from fetchsafe.session import Session
from fetchsafe.stores.hf_cache.kind import cache_at
from fetchsafe.stores.scan import StoreFault

_MOST_UPDATE_CHECKS = 8
_UPDATE_PATIENCE = 2.0


def verify_query(session: Session, query: Query) -> Check:
    targets = targets_of(session, query, is_only_checking=True)
    context, report = targets.context, Check(**when_and_where())
    session.monitor.cap_reading(query.read_rate)
    readings, report.findings = readings_of(targets, query)
    # A quick check holds one store in memory at a time.
    stores: Iterable[Resolved] = (each for reading in readings for each in reading())
    if not query.quick:
        stores = list(stores)
        count = 0 if targets.statement.lock or targets.statement.revision else _MOST_UPDATE_CHECKS
        asking = [_look_for_updates(each, session) for each in stores[:count]]
        hash_ahead(stores, context)
        stores = [*(answer() for answer in asking), *stores[count:]]
    sum_up(report, (allowing_for_downloads(check(each, context)) for each in stores), query, context)
    report.hint = hints.after_check(report, query, could_guess=targets.guesses.has_withheld)
    return report


def when_and_where() -> dict[str, Any]:
    return {"time": datetime.now(timezone.utc).isoformat(timespec="seconds"), "host": socket.gethostname()}


def sum_up(report: Check, stores: Iterable[Checked], query: Query, context: Context) -> None:
    """Adds each checked store to the report, and a finding if there was nothing to check."""
    tally = Tally(report, quick=context.quick)
    duplicates = Duplicates()
    for checked in stores:
        tally.add(checked)
        if query.all:
            duplicates.add(checked)
    report.findings += duplicates.findings
    if context.settings.offline and (offline := context.catalog.unavailable):
        report._unchecked_hint = hint_for(offline)
    if not report.ok and all(finding.severity == "note" for finding in report.findings):
        place = query.names[0] if query.names else context.settings.cache_dir
        detail = f"there is nothing to check at {place}" + (", nor among other apps' models" if query.all else "")
        if (inner := cache_at(absolute(place))) and inner != absolute(place) and not query.names:
            detail += f"; there is a cache at {inner}"
        report.findings.append(Finding(".", NOTHING_THERE, "unchecked", detail, folder=place))


def _look_for_updates(resolved: Resolved, session: Session) -> Callable[[], Resolved]:
    """Starts asking whether the store's branch has moved on. Returns a function that adds the answer as a note."""
    main = resolved.models[0].main if resolved.models and not resolved.store.repo else None
    if not (main and main.repo and main.commit and main.origin.branch) or session.catalog.unavailable_for(main.repo):
        return lambda: resolved
    if main.is_outdated or not (main.origin.commit or main.origin.likely_commits):
        return lambda: resolved  # the branch has just been asked about
    repo, commit, branch = main.repo, main.commit, main.origin.branch
    if is_hash(branch):
        return lambda: resolved
    try:
        asking = session.loop.start(partial(session.catalog.ask_head, repo, branch))
    except UsageError:
        return lambda: resolved  # there is no thread for a loop

    def with_note() -> Resolved:
        now = session.loop.result_within(asking, _UPDATE_PATIENCE)
        if now is None or now == commit:
            return resolved
        detail = f"{branch} has moved on from {commit[:8]} to {now[:8]}; fetchsafe get would update it"
        return replace(resolved, faults=(*resolved.faults, StoreFault(".", Problem("outdated", detail), "note")))

    return with_note

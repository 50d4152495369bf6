"""`list`: a row for each model, from names, sizes and notes. No file is hashed, and nothing is written."""

import contextlib
import os
from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime, timezone

from fetchsafe.check.findings import Location
from fetchsafe.check.hashes import NoHashes
from fetchsafe.check.holdings import Holding, holdings_in
from fetchsafe.check.results import labelled
from fetchsafe.commands import hints
from fetchsafe.commands.clean import freeable
from fetchsafe.commands.outdated import Standing, on_disk, standings
from fetchsafe.commands.query import Query, readings_of, targets_of
from fetchsafe.core.model import is_hash
from fetchsafe.core.report import Finding, Inventory, LocalModel
from fetchsafe.formats.base import Problem
from fetchsafe.names.quants import is_gguf, is_quant_name, quant_sizes
from fetchsafe.names.roles import role_of, suffix_of
from fetchsafe.names.weights import find_weight_sets
from fetchsafe.runtime.settings import Settings
from fetchsafe.session import Session
from fetchsafe.stores import disk, kinds
from fetchsafe.stores.ollama import OllamaModel
from fetchsafe.stores.state.claims import Claims
from fetchsafe.stores.store import ancestors

# A download reads each file back to hash it. Only a read after so many seconds counts as a use.
_SETTLED_AFTER = 60


def list_query(session: Session, query: Query, *, outdated: bool) -> Inventory:
    holdings, unread = find_holdings(session, query)
    found = standings(session, holdings) if outdated else list(map(on_disk, holdings))
    found = [replace(each, state="unknown") if each.state == "left" else each for each in found]
    rows = Rows(session.settings)
    report = Inventory(models=sorted(map(rows.of, found), key=lambda row: (-row.size, row.name)), _success="listed")
    report.findings = [*unread, *(findings_on(found) if outdated else ())]
    report.size = sum(stat.size for stat in {each.model.scan.files[name] for each in holdings for name in each.names})
    for place in _places_of(holdings):
        leftovers, old_revisions = freeable(place)
        report.bytes_in_leftovers += leftovers
        report.bytes_in_old_revisions += old_revisions
    if any(each.state == "outdated" for each in found):
        report.hint = f"to see what would change: {hints.command('update', [*hints.as_words(query), '--dry-run'])}"
    return report


def find_holdings(session: Session, query: Query) -> tuple[list[Holding], list[Finding]]:
    """The models at the query's targets, by a quick check's scan and resolve, and what could not be read."""
    targets = targets_of(session, replace(query, quick=True))
    targets = replace(targets, context=replace(targets.context, hashes=NoHashes(session.monitor)))
    readings, unread = readings_of(targets, query)
    holdings: dict[tuple[object, ...], Holding] = {}  # one target may lie inside another
    for resolved in (each for reading in readings for each in reading()):
        session.monitor.check()
        holdings |= {(each.path, each.repo, each.names[:1]): each for each in holdings_in(resolved)}
        if not resolved.is_readable:
            unread += [Location(resolved.store.path).finding(".", f.problem, "unchecked") for f in resolved.faults]
    return list(holdings.values()), unread


def _places_of(holdings: Iterable[Holding]) -> set[str]:
    """The caches and folders in which `clean` would look for these models' leftovers."""
    places = {
        (not each.store.is_named and each.store.cache_dir) or disk.plain_path(os.path.dirname(each.model.scan.state))
        for each in holdings
    }
    return {place for place in places if not any(above in places for above, below in ancestors(place) if below)}


def findings_on(found: Iterable[Standing]) -> list[Finding]:
    """A finding for each model that is left or could not be asked about, and for each renamed repo."""
    findings = []
    for standing in found:
        holding, tip = standing.holding, standing.tip
        place = Location(holding.path, holding.repo, holding.commit)
        if tip and tip.renamed_to:
            renamed = Problem("renamed", f"the repo is now {tip.renamed_to}; its former name still leads there")
            findings.append(labelled(place.finding(".", renamed, "note"), holding.store))
        if standing.problem:
            findings.append(labelled(place.finding(".", standing.problem, standing.severity), holding.store))
    return findings


class Rows:
    """Makes the report's row for a model."""

    def __init__(self, settings: Settings) -> None:
        places = kinds.places(settings).items()
        self._apps = {os.path.join(place, ""): kind.app for place, kind in places if kind and kind.app}

    def of(self, standing: Standing) -> LocalModel:
        holding, change, tip = standing.holding, standing.change, standing.tip
        repo, label, scan = holding.repo, holding.store.label, holding.model.scan
        app = next((app for place, app in self._apps.items() if os.path.join(holding.path, "").startswith(place)), None)
        goes_by_repo = repo and (holding.is_in_cache or (app and holding.is_folder))
        row = LocalModel(
            name=label.model if label else str(repo) if goes_by_repo else holding.path,
            app=label.app if label else "hf" if holding.is_in_cache else app,
            path=holding.path,
            repo=repo.full_id if repo else None,
            repo_type=repo.type if repo else None,
            revision=None if is_hash(holding.asked.revision) else holding.asked.revision,
            commit=holding.commit,
            format=_format_of(holding),
            files=len(holding.names),
            size=sum(stat.size for stat in {scan.files[name] for name in holding.names}),
            last_used=_last_used(holding),
            state=standing.state,
            detail=standing.problem.detail if standing.problem else None,
            command=standing.command,
            download=Claims(disk.under(scan.state, "partial")).progress() if holding.is_downloading else None,
            latest_commit=standing.latest.commit if standing.latest else tip.commit if tip else None,
        )
        if change and change.matters:
            return replace(row, added=change.added, changed=change.changed, removed=change.removed)
        return row


def _format_of(holding: Holding) -> str | None:
    """Its GGUF quants and its formats of weights, the largest first; or else the formats of its data."""
    if isinstance(holding.store, OllamaModel) and holding.version and holding.version.file_list:
        return holding.store.format(holding.version.file_list)
    sizes = {path: holding.model.scan.files[name].size for name, path in holding.repo_paths.items()}
    totals = [(size, name if is_quant_name(name) else "gguf") for name, size in quant_sizes(sizes).items()]
    sets = find_weight_sets({path: size for path, size in sizes.items() if not is_gguf(path)})
    totals += [(each.size, f"{each.format} {each.variant}".strip()) for each in sets]
    totals = totals or [(size, suffix_of(path)) for path, size in sizes.items() if role_of(path) in ("weights", "data")]
    return ", ".join(dict.fromkeys(name for _, name in sorted(totals, reverse=True))) or None


def _last_used(holding: Holding) -> str | None:
    """When its largest file was last read. None if that was not after it was written, as on a `noatime` mount."""
    scan = holding.model.scan
    with contextlib.suppress(OSError, ValueError, OverflowError):
        found = os.stat(scan.path(max(holding.names, key=lambda name: scan.files[name].size)))
        if found.st_atime > found.st_mtime + _SETTLED_AFTER:
            return datetime.fromtimestamp(found.st_atime, timezone.utc).isoformat(timespec="seconds")
    return None

"""Checks one model of a log, in the order that finds the cause soonest."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from fetchsafe.check.compare import compare
from fetchsafe.check.context import Context
from fetchsafe.check.identify.identity import Identity
from fetchsafe.check.identify.steps import Identified
from fetchsafe.check.results import Checked, check
from fetchsafe.check.structure import first_damage, inspect_file
from fetchsafe.check.targets import Targets
from fetchsafe.core.faults import Fault
from fetchsafe.core.report import Finding
from fetchsafe.diagnose.locating import files_named
from fetchsafe.diagnose.logs import Clues
from fetchsafe.names.roles import is_needed_to_load, role_of
from fetchsafe.names.shards import series_of
from fetchsafe.stores.store import Statement


def glancing(targets: Targets) -> Targets:
    return replace(targets, context=replace(targets.context, quick=True))


def stated_model(targets: Targets, names: list[str]) -> str | None:
    """--repo and --revision describe one model: of several, the first that does not say where it came from."""
    if names[1:] and targets.statement.repo:
        glance = replace(glancing(targets), statement=Statement())
        return next((name for name in names if not all(place.repo for place in glance.read(name))), names[0])
    return names[0] if names else None


def stops_a_loader(finding: Finding, clues: Clues) -> bool:
    """Whether this damage is answer enough. If the error tells what kind of file was read, only that kind is."""
    error = clues.read_error
    is_read = error.may_be_about(finding.path) if error else is_needed_to_load(finding.path)
    return finding.severity == "damage" and is_read


def check_cheapest_first(targets: Targets, name: str, clues: Clues) -> list[Checked]:
    """Sizes and headers first, then the shard that was being loaded, then every byte."""
    context = targets.context
    for place in _read_without_hashing(targets, name):
        # Without a listing, damage cannot be told from a fault upstream.
        if all(identity.listing for identity in place.identities):
            for checked in _early_verdicts(context, place, clues):
                if any(stops_a_loader(finding, clues) for finding in checked.findings()):
                    return [checked]
    return [check(_doubting_extras(context, place, clues), context) for place in targets.read(name)]


def _read_without_hashing(targets: Targets, name: str) -> list[Identified]:
    """A full reading hashes a whole folder to learn its commit, and a quick one has a listing only for a named repo."""
    quick = glancing(targets)
    places = quick.read(name)
    if all(place.store.cache_dir for place in places):
        return targets.read(name)
    if len(places) == 1 and places[0].repo and not places[0].identities[0].listing:
        return replace(quick, statement=replace(targets.statement, repo=places[0].repo)).read(name)
    return places


def _early_verdicts(context: Context, place: Identified, clues: Clues) -> Iterator[Checked]:
    glance = check(place, replace(context, quick=True))
    yield glance
    for index, comparison in enumerate(glance.comparisons):
        identity = comparison.identity
        for name in filter(identity.scan.covers, _shards_in_hand(list(identity.scan.files), clues)):
            if place.store.cache_dir or _is_current(context, identity, name):
                shard = compare(replace(identity, scan=replace(identity.scan, only=name)), context)
                damaged = {outcome.name: outcome for outcome in shard.outcomes if outcome.state == "damaged"}
                outcomes = tuple(damaged.get(outcome.name, outcome) for outcome in comparison.outcomes)
                comparisons = list(glance.comparisons)
                comparisons[index] = replace(comparison, outcomes=outcomes)
                yield replace(glance, comparisons=tuple(comparisons))


def _is_current(context: Context, identity: Identity, name: str) -> bool:
    """Sizes alone chose this commit. A shard that has changed since may rightly differ from it."""
    entry = identity.entry(name)
    if not (entry and identity.repo and identity.origin.branch):
        return False
    try:
        newest = context.catalog.listing(identity.repo, identity.origin.branch).entries.get(name)
    except Fault:
        return False
    return newest is not None and newest.digest == entry.digest


def _shards_in_hand(names: list[str], clues: Clues) -> list[str]:
    if clues.shards_loaded is None:
        return []
    loaded, total = clues.shards_loaded
    series = defaultdict(list)
    for name in sorted(names):
        series[series_of(name)].append(name)
    return [shards[loaded] for key, shards in series.items() if key and loaded < len(shards) == total]


def _doubting_extras(context: Context, place: Identified, clues: Clues) -> Identified:
    """A loader does not care whether a file belongs to the repo."""
    named, error = files_named(clues), clues.read_error

    def matters(identity: Identity, name: str) -> bool:
        if not identity.listing or identity.expected(name) or role_of(name) == "other":
            return False
        if name.rpartition("/")[2] in named:
            return True
        is_read = is_needed_to_load(name) or (error is not None and error.may_be_about(name))
        return is_read and first_damage(inspect_file(name, identity.scan.path(name), context.monitor)) is not None

    identities = (
        replace(each, unknown=each.unknown | {name for name in each.scan.files if matters(each, name)})
        for each in place.identities
    )
    return replace(place, identities=tuple(identities))

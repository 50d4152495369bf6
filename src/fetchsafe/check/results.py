"""Comparing a whole store, and adding stores up to a report."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import TypeVar

from fetchsafe.check.compare import compare
from fetchsafe.check.context import Context
from fetchsafe.check.findings import Location
from fetchsafe.check.identify.identity import Identity
from fetchsafe.check.identify.steps import Identified, settled
from fetchsafe.check.outcomes import Comparison, Outcome
from fetchsafe.core.model import RepoId
from fetchsafe.core.report import STATE_OF, Check, Finding, State, Target, verdict
from fetchsafe.formats.base import Problem
from fetchsafe.names.roles import role_of
from fetchsafe.stores.remedies import SetAside, StoreFault
from fetchsafe.stores.scan import IN_PROGRESS, Scan, unreadable
from fetchsafe.stores.store import Listed, Store

NOTHING_THERE = "nothing-there"
_NO_WEIGHTS = Problem("no-weights", "none of the repo's weight files is here; if you want them, use the get command")

Placed = TypeVar("Placed", Finding, Target)


@dataclass(frozen=True)
class Checked:
    """A store, with an outcome for each of its files and the faults of its layout."""

    store: Store
    repo: RepoId | None
    comparisons: tuple[Comparison, ...]
    faults: tuple[StoreFault, ...]

    @property
    def identities(self) -> list[Identity]:
        return [comparison.identity for comparison in self.comparisons]

    def states(self) -> set[State]:
        states = {outcome.state for comparison in self.comparisons for outcome in comparison.outcomes}
        return states | {STATE_OF[fault.severity] for fault in self.faults}

    def finding_of(self, fault: StoreFault) -> Finding:
        main = self.comparisons[0].identity if self.comparisons and not self.store.repo else None
        location = main.location if main else Location(self.store.path, fault.repo or self.repo)
        cost = 0 if isinstance(fault.remedy, SetAside) else None
        return location.finding(fault.name, fault.problem, fault.severity, size=fault.size, bytes_to_fetch=cost)

    def findings(self) -> list[Finding]:
        of_files = [finding for comparison in self.comparisons for finding in comparison.findings()]
        return [labelled(each, self.store) for each in (*of_files, *map(self.finding_of, self.faults))]


def labelled(item: Placed, store: Store) -> Placed:
    return replace(item, app=store.label.app, model=store.label.model) if store.label else item


def hash_ahead(stores: Iterable[Identified], context: Context) -> None:
    """All at once, so that every core has work and the ETA covers the whole."""
    context.hashes.compute(wanted for each in stores for one in each.identities for wanted in one.hashes_wanted())


def check(identified: Identified, context: Context) -> Checked:
    store, faults = identified.store, list(identified.faults)
    comparisons = [compare(settled(each, context), context, store.bytes_at_hand) for each in identified.identities]
    try:
        if identified.is_readable:
            faults += store.faults([_listed(each.identity) for each in comparisons], context.is_corrupt)
    except OSError as error:
        faults.append(StoreFault(".", unreadable(error), "unchecked"))
    if comparisons and not store.repo and any(map(comparisons[0].identity.entry, comparisons[0].identity.digests)):
        faults.append(StoreFault(".", Problem("outdated", "the repo has newer weights"), "note"))
    for earlier in (each.identity for each in comparisons if each.identity.is_outdated):
        detail = f"this is commit {str(earlier.commit)[:8]}, and {earlier.origin.branch} has newer ones"
        faults.append(StoreFault(".", Problem("outdated", detail), "note"))
    if store.is_named and comparisons and all(_has_no_weights(each) for each in comparisons):
        faults.append(StoreFault(".", _NO_WEIGHTS, "note"))
    checked = Checked(store, identified.repo, tuple(comparisons), tuple(faults))
    if store.is_named and (comparisons or store.repo) and checked.states() <= {"noted"}:
        is_empty = not any(each.scan.covers(name) for each in checked.identities for name in each.scan.files)
        detail = "there are no files to check" if is_empty else f"none of the files here belongs to {checked.repo}"
        return replace(checked, faults=(*faults, StoreFault(".", Problem(NOTHING_THERE, detail), "unchecked")))
    return checked


def _has_no_weights(comparison: Comparison) -> bool:
    """Whether it is a model that has some, and nothing says if they were wanted."""
    identity = comparison.identity
    if not identity.listing or identity.listing.repo.type != "model":
        return False
    if identity.selected is not None or identity.scan.only:
        return False
    here = any(role_of(outcome.name) == "weights" for outcome in comparison.outcomes)
    return not here and any(role_of(name) == "weights" for name in identity.listing.entries)


def _listed(identity: Identity) -> Listed:
    locked = identity.origin.branch if identity.origin.witness == "lock" else None
    return Listed(
        identity.scan, identity.commit, identity.listing, identity.selected, identity.saved_listing_flaw, locked
    )


def allowing_for_downloads(checked: Checked) -> Checked:
    """To one who audits a whole cache, a download that is running there is no fault."""
    if checked.store.is_named:
        return checked

    def allowed(outcome: Outcome) -> Outcome:
        return outcome._replace(state="noted") if outcome.problem and outcome.problem.kind == IN_PROGRESS else outcome

    comparisons = (replace(each, outcomes=tuple(map(allowed, each.outcomes))) for each in checked.comparisons)
    faults = (replace(each, severity="note") if each.problem.kind == IN_PROGRESS else each for each in checked.faults)
    return replace(checked, comparisons=tuple(comparisons), faults=tuple(faults))


class Tally:
    """Fills a report in, store by store."""

    def __init__(self, report: Check, *, quick: bool) -> None:
        self._report = report
        report._success = "structure-ok" if quick else "verified"
        self._costed: set[Hashable] = set()
        self._counted: set[str] = set()

    def add(self, checked: Checked) -> None:
        report, states = self._report, checked.states()
        report.findings += checked.findings()
        report._states |= states
        files, sizes = 0, {}
        for comparison in checked.comparisons:
            identity, scan = comparison.identity, comparison.identity.scan
            if any(outcome.state == "unproven" for outcome in comparison.outcomes):
                report._obstacle = report._obstacle or identity.obstacle
            for outcome in comparison.outcomes:
                name = outcome.name
                is_here = name in scan.files or name in scan.flawed or outcome.state == "damaged"
                if name != "." and is_here and (identity.contradiction or not identity.is_extra(name)):
                    files += 1
                    if identity.origin.witness == "app":
                        self._count_once(scan, name)
                    if name in scan.files:
                        sizes[scan.links.get(name) or (scan.folder, name)] = scan.files[name].size
                if outcome.cost:
                    entry = identity.expected(name)
                    self._add_cost(entry.digest if entry else (scan.folder, name), outcome.cost)
        # In a whole cache, a repo with nothing in it gets no row: there is nothing to call verified.
        if states - {"noted"} and (checked.repo or checked.comparisons):
            repo, identities = checked.repo, checked.identities
            target = Target(
                checked.store.path,
                repo.full_id if repo else None,
                repo.type if repo else None,
                tuple(identity.commit for identity in identities if identity.commit),
                files,
                sum(sizes.values()),
                verdict(states, report._success)[0],
                listed=all(identity.listing and not identity.contradiction for identity in identities),
            )
            report._has_unnamed |= not checked.store.is_named
            report.targets.append(labelled(target, checked.store))

    def _count_once(self, scan: Scan, name: str) -> None:
        """An app's models may share files. Each model's row has them, and the totals have them once."""
        if (path := scan.path(name)) in self._counted:
            self._report._repeated_files += 1
            self._report._repeated_size += scan.files[name].size if name in scan.files else 0
        self._counted.add(path)

    def _add_cost(self, content: Hashable, cost: int) -> None:
        if content not in self._costed:
            self._costed.add(content)
            self._report.bytes_to_fetch += cost

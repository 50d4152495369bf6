"""What a repair will fetch for each folder or snapshot. Working that out writes nothing."""

from dataclasses import dataclass, replace
from functools import partial

from fetchsafe.check.compare import compare
from fetchsafe.check.context import Context
from fetchsafe.check.identify.identity import Identity
from fetchsafe.check.outcomes import Comparison
from fetchsafe.check.results import Checked
from fetchsafe.commands.local_copies import LocalCopies
from fetchsafe.commands.plan import Plan, Planner
from fetchsafe.commands.session import Session
from fetchsafe.core.errors import NotFoundError
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import Entry, Manifest
from fetchsafe.stores import disk, hf_files
from fetchsafe.stores.destination import Destination
from fetchsafe.stores.remedies import Fetch
from fetchsafe.stores.scan import look_at
from fetchsafe.stores.single_file.destination import FileDestination
from fetchsafe.stores.store import Store

_NO_REPO = Fault("no-source", "the repo or commit that it came from is not known", final=True, error=NotFoundError)


@dataclass(frozen=True)
class RepairPlan:
    """The files of one identity that are to go through the download path."""

    store: Store
    identity: Identity
    damaged: tuple[str, ...]
    listing: Manifest | None
    destination: Destination | None = None
    plan: Plan | None = None
    obstacle: Fault | None = None
    """Why the endpoint will not supply them."""
    listing_was_wrong: bool = False
    renamed: str | None = None
    """Set if the plan is for this one file, which the repo has under another name."""


class RepairPlanner:
    """Turns `Fetch` remedies into plans."""

    def __init__(self, session: Session, context: Context) -> None:
        self._session, self._context = session, context
        self._copies: dict[str, LocalCopies] = {}

    def local_copies(self, store: Store) -> LocalCopies:
        cache_dir = store.cache_dir or self._session.settings.cache_dir
        return self._copies.setdefault(cache_dir, LocalCopies(self._session.settings, cache_dir))

    def plans(self, checked: Checked) -> list[RepairPlan]:
        plans = []
        for comparison in checked.comparisons:
            identity, damaged = comparison.identity, _to_fetch(comparison)
            listing = identity.listing or self._from_blob_names(checked.store, identity, damaged)
            plain = tuple(name for name in damaged if name not in identity.renamed)
            drafts = [RepairPlan(checked.store, identity, plain, listing)] if plain else []
            renamed = filter(identity.renamed.__contains__, damaged)
            drafts += [RepairPlan(checked.store, identity, (), listing, renamed=name) for name in renamed]
            for repair in map(self.planned, drafts):
                is_listed = listing and all(name in listing.entries for name in repair.damaged)
                is_local = is_listed and repair.plan and not any(task.to_fetch for task in repair.plan.tasks)
                plans.append(repair if is_local else self._confirmed(repair))
        return plans

    def planned(self, repair: RepairPlan) -> RepairPlan:
        identity, listing = repair.identity, repair.listing
        if listing is None:
            return repair
        if repair.renamed:
            destination: Destination = FileDestination(identity.scan.path(repair.renamed), listing.repo, listing.commit)
            entries = [identity.renamed[repair.renamed]]
        else:
            destination = repair.store.destination(listing.repo, listing.commit)
            # A file with a digest of its own is from another commit, and a repair does not update it.
            listed = (listing.entries[name] for name in repair.damaged if name in listing.entries)
            entries = [entry for entry in listed if identity.digests.get(entry.path, entry.digest) == entry.digest]
        planner = Planner(self._session, destination, self._earlier_versions(identity), self.local_copies(repair.store))
        return replace(repair, destination=destination, plan=planner.plan(entries, trust_stamps=False, force=False))

    def _earlier_versions(self, identity: Identity) -> list[Manifest]:
        """Only what this very repo has at another commit may be replaced without a copy."""
        repo, own = identity.repo, identity.own_commits
        rivals = (other for other in identity.other_commits if other.whole and other not in own)
        return [*own, *(other for other in rivals if repo and self._context.catalog.has_commit(repo, other.commit))]

    def _from_blob_names(self, store: Store, identity: Identity, damaged: tuple[str, ...]) -> Manifest | None:
        """With no listing, a link still names its digest, and a blob of that name elsewhere may be good."""
        entries = {}
        for name in identity.digests.keys() & damaged:
            digest = identity.digests[name]
            for path in self.local_copies(store).blobs_named(digest.hex):
                stat = look_at(path)
                if isinstance(stat, disk.Stat) and self._context.fits(path, stat, Entry(name, stat.size, digest)):
                    entries[name] = Entry(name, stat.size, digest)
                    break
        return Manifest(identity.repo, identity.commit, entries, False) if identity.repo and identity.commit else None

    def _confirmed(self, repair: RepairPlan) -> RepairPlan:
        """Asks the Hub before any fetch, so that a repo that is gated or gone is left exactly as it is."""
        identity, catalog = repair.identity, self._context.catalog
        if not (identity.repo and identity.commit):
            return replace(repair, obstacle=identity.obstacle or _NO_REPO)
        if identity.origin.source:
            return replace(repair, obstacle=catalog.unavailable if self._session.settings.offline else None)
        if identity.origin.witness == "lock":
            return replace(repair, obstacle=catalog.unavailable_for(identity.repo))
        ask = partial(
            self._session.catalog.listing, identity.repo, identity.commit, patient=True, branch=identity.origin.branch
        )
        try:
            if recorded := _in_recorded_part(repair):
                part = ask(names=repair.damaged)
                listed = {name: part.entries[name] for name in recorded if name in part.entries}
                if not part.whole and hf_files.same_files(recorded, listed):
                    return repair
            listing = ask()
        except Fault as fault:
            return replace(repair, obstacle=fault)
        if repair.renamed or (repair.listing and hf_files.same_files(repair.listing.entries, listing.entries)):
            return repair
        digests = {name: digest for name, digest in identity.digests.items() if name not in listing.entries}
        relisted = replace(identity, listing=listing, digests=digests)
        damaged = tuple(name for name in _to_fetch(compare(relisted, self._context)) if name not in identity.renamed)
        return self.planned(
            RepairPlan(repair.store, relisted, damaged, listing, listing_was_wrong=identity.is_listed_whole)
        )


def _in_recorded_part(repair: RepairPlan) -> dict[str, Entry]:
    """The damaged files, if our record of a part of the repo has them all. The rest of it may be huge."""
    listing = repair.listing
    if not listing or listing.whole or repair.identity.origin.witness != "fetchsafe":
        return {}
    entries = {name: listing.entries[name] for name in repair.damaged if name in listing.entries}
    return entries if len(entries) == len(repair.damaged) else {}


def _to_fetch(comparison: Comparison) -> tuple[str, ...]:
    return tuple(outcome.name for outcome in comparison.outcomes if isinstance(outcome.remedy, Fetch))

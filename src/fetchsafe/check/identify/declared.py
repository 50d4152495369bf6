"""Identifying files whose digests another app has written down. The Hub is asked only about what that leaves open."""

from dataclasses import replace

from fetchsafe.check.context import Context
from fetchsafe.check.hashes import Wanted
from fetchsafe.check.identify.identity import Identity
from fetchsafe.core.errors import NotFoundError
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import Entry
from fetchsafe.core.units import MIB
from fetchsafe.names.shards import parse_shard, series_of
from fetchsafe.stores.scan import Origin, Scan


def identify_declared(scan: Scan, origin: Origin, context: Context) -> Identity:
    listing = origin.listing
    if listing:
        listing = replace(listing, entries={n: _true_to_disk(e, scan, context) for n, e in listing.entries.items()})
    return Identity(
        scan,
        origin,
        listing,
        origin.selected,
        origin.digests,
        origin.renamed,
        why_unknown="the app saved no digest for it",
    )


def completed(identity: Identity, context: Context) -> Identity:
    """An app may note no commit, which a repair needs, and no digests for a model's later shards."""
    scan, repo, noted = identity.scan, identity.repo, identity.renamed
    wanted = [identity.wanted(name) for name in filter(scan.covers, {*scan.files, *noted})]
    if identity.listing or not repo or all(each and context.fits(*each) for each in wanted):
        return identity
    try:
        listing = context.catalog.listing(repo, identity.origin.branch or "main")
    except Fault as fault:
        return replace(
            identity, obstacle=fault, why_unknown=f"{identity.why_unknown}, and none could be fetched ({fault.detail})"
        )
    if not all(
        entry.path in listing.entries and listing.entries[entry.path].digest == entry.digest for entry in noted.values()
    ):
        moved_on = Fault("not-found", f"{repo} has another version of this model now", final=True, error=NotFoundError)
        return replace(identity, obstacle=moved_on, why_unknown=f"{identity.why_unknown}, and {moved_on.detail}")
    local = {series_of(entry.path): shard for name, entry in noted.items() if (shard := parse_shard(name))}
    shards = {
        local[series].series.member(shard.number, shard.width): entry
        for path, entry in listing.entries.items()
        if (series := series_of(path)) in local and (shard := parse_shard(path))
    }
    return replace(identity, listing=listing, renamed={**shards, **noted})


def _true_to_disk(entry: Entry, scan: Scan, context: Context) -> Entry:
    """Apps go by the digest alone, so a manifest with a wrong size does no harm."""
    stat = scan.files.get(entry.path)
    if stat is None or stat.size == entry.size or (context.quick and stat.size > MIB):
        return entry
    as_it_is = entry._replace(size=stat.size)
    return as_it_is if context.hashes.matches(Wanted(scan.path(entry.path), stat, as_it_is)) else entry

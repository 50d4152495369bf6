"""Identifying files whose digests another app has written down. No registry is asked."""

from dataclasses import replace

from fetchsafe.check.context import Context
from fetchsafe.check.hashes import Wanted
from fetchsafe.check.identify.identity import Identity
from fetchsafe.core.model import Entry
from fetchsafe.core.units import MIB
from fetchsafe.stores.scan import Origin, Scan


def identify_declared(scan: Scan, origin: Origin, context: Context) -> Identity:
    listing = origin.listing
    if listing:
        listing = replace(listing, entries={n: _true_to_disk(e, scan, context) for n, e in listing.entries.items()})
    return Identity(
        scan, origin, listing, origin.selected, origin.digests, why_unknown="its app noted no digest for it"
    )


def _true_to_disk(entry: Entry, scan: Scan, context: Context) -> Entry:
    """Apps go by the digest alone, so a manifest with a wrong size does no harm."""
    stat = scan.files.get(entry.path)
    if stat is None or stat.size == entry.size or (context.quick and stat.size > MIB):
        return entry
    as_it_is = entry._replace(size=stat.size)
    return as_it_is if context.hashes.matches(Wanted(scan.path(entry.path), stat, as_it_is)) else entry

"""Identifying a snapshot, whose store tells its repo and commit. The Hub is asked only about what that leaves open."""

from dataclasses import replace

from fetchsafe.check.compare import compare
from fetchsafe.check.context import Context
from fetchsafe.check.hashes import Wanted
from fetchsafe.check.identify.identity import Identity, listing_gap
from fetchsafe.check.identify.unfinished import may_be_unfinished
from fetchsafe.check.outcomes import WITHOUT_FAULT
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import Digest, Manifest, is_hash
from fetchsafe.formats.base import Problem
from fetchsafe.names.paths import is_litter
from fetchsafe.stores import hf_files
from fetchsafe.stores.lockfile import LockedRepo
from fetchsafe.stores.scan import Origin, Scan

_SHARES_A_BLOB = Problem(
    "unproven", "it may link to the wrong file; that cannot be checked without the repo's file list"
)


def identify_pinned(scan: Scan, origin: Origin, pin: LockedRepo | None, context: Context) -> Identity:
    if pin:
        locked = replace(origin, witness="lock", branch=pin.revision, selected=frozenset(pin.manifest.entries))
        return _listed_by(scan, locked, pin.manifest)
    identity = _listed_by(scan, origin, origin.listing)
    if not context.quick and _is_in_doubt(identity, context):
        identity = _ask_hub(identity, context)
    if _rests_on_hf(identity) and (flaw := _flaw_of_listing(identity, context)):
        identity = replace(_listed_by(scan, origin, None), saved_listing_flaw=flaw, gap=identity.gap)
    return identity


def second_opinion(identity: Identity, context: Context) -> Identity:
    """Before damage is reported on a lone witness: blobs' names, which a mirror may invent, or hf's listing."""
    is_alone = not identity.listing or (_rests_on_hf(identity) and not identity.scan.links)
    if not is_alone or identity.obstacle or context.settings.offline:
        return identity
    if all(context.fits(*wanted) for name in identity.scan.files if (wanted := identity.wanted(name))):
        return identity
    return _ask_hub(identity, context)


def _listed_by(scan: Scan, origin: Origin, listing: Manifest | None) -> Identity:
    entries = listing.entries if listing else {}
    if litter := {name for name in scan.files if is_litter(name) and name not in scan.links and name not in entries}:
        scan = replace(scan, files={name: stat for name, stat in scan.files.items() if name not in litter})
    identity = Identity(scan, origin, listing, origin.selected, why_unknown="the cache has no digest for it")
    if scan.unused_blobs and not (scan.files or scan.flawed or origin.selected):
        # A copy that skips symlinks leaves an empty snapshot beside its blobs.
        lost = frozenset(name for name, entry in entries.items() if entry.digest.hex in scan.unused_blobs)
        identity = replace(identity, selected=lost or None)
    if identity.is_listed_whole:
        return identity
    unlisted = {name: blob for name, blob in scan.links.items() if name not in entries}
    return replace(
        identity,
        digests={name: Digest.of(blob, lfs=len(blob) == 64) for name, blob in unlisted.items() if is_hash(blob)},
        doubts={name: _SHARES_A_BLOB for name in _sharing_blobs(scan) if scan.unused_blobs and name in unlisted},
    )


def _rests_on_hf(identity: Identity) -> bool:
    return identity.origin.witness == "hf" and identity.listing is identity.origin.listing


def _is_in_doubt(identity: Identity, context: Context) -> bool:
    scan = identity.scan
    if context.settings.offline:
        return False
    if identity.is_listed_whole:
        return _rests_on_hf(identity) and _disagrees(identity)
    # The rest of a huge repo's listing costs hundreds of calls, and says no more about the files that ours has.
    is_recorded = identity.origin.witness == "fetchsafe" and all(map(identity.entry, scan.files))
    # A blob's name proves its bytes, but not that the link to it is the right one.
    if scan.wants_listing or may_be_unfinished(identity) or (not is_recorded and _sharing_blobs(scan)):
        return True
    outcomes = compare(identity, replace(context, quick=True)).outcomes
    if any(remark.kind == "stale-index" for outcome in outcomes for remark in outcome.remarks):
        return True
    faulty = (each.name for each in outcomes if each.state not in WITHOUT_FAULT)
    return not all(map(identity.expected, scan.files)) or not all(is_recorded and identity.entry(n) for n in faulty)


def _disagrees(identity: Identity) -> bool:
    """Whether the listing lacks a file, or names another blob than its link does."""
    links = ((identity.entry(name), blob) for name, blob in identity.scan.links.items() if is_hash(blob))
    return not all(map(identity.entry, identity.scan.files)) or any(not e or e.digest.hex != blob for e, blob in links)


def _ask_hub(identity: Identity, context: Context) -> Identity:
    origin, saved = identity.origin, identity.listing
    assert origin.repo and origin.commit
    try:
        listing = context.catalog.listing(origin.repo, origin.commit, branch=origin.branch)
    except Fault as fault:
        why = f"{identity.why_unknown}, and none could be fetched ({fault.detail})"
        return replace(
            identity, obstacle=fault, why_unknown=why, gap=None if identity.is_listed_whole else listing_gap(fault)
        )
    is_wrong = saved and _rests_on_hf(identity) and not hf_files.same_files(saved.entries, listing.entries)
    flaw = "this saved file list differs from the Hub's" if is_wrong else identity.saved_listing_flaw
    return replace(_listed_by(identity.scan, origin, listing), saved_listing_flaw=flaw)


def _flaw_of_listing(identity: Identity, context: Context) -> str | None:
    """hf never revalidates its saved listing, so the blobs that it linked are better witnesses."""
    assert identity.listing
    scan, listed = identity.scan, {entry.digest.hex for entry in identity.listing.entries.values()}
    for name, blob in scan.links.items():
        stat, entry = scan.files.get(name), identity.entry(name)
        if stat and not entry and is_hash(blob) and blob not in listed:
            return f"this saved file list lacks {name}, which is here"
        if stat and entry and entry.size != stat.size and not context.quick:
            as_it_is = Wanted(scan.path(name), stat, entry._replace(size=stat.size))
            if context.hashes.matches(as_it_is):
                return f"this saved file list has the wrong size for {name}"
    return None


def _sharing_blobs(scan: Scan) -> list[str]:
    """Links to one blob under different file names. That happens in healthy repos too."""
    first_names: dict[str, str] = {}
    shared = set()
    for name, blob in scan.links.items():
        file_name = name.rpartition("/")[2]
        if name in scan.files and scan.files[name].size and first_names.setdefault(blob, file_name) != file_name:
            shared.add(blob)
    return [name for name, blob in scan.links.items() if blob in shared]

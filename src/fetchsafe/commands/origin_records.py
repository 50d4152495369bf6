"""After a repair has proven where a folder's files came from, noting that, so that later checks need no help."""

import contextlib
from collections.abc import Iterable

from fetchsafe.check.identify.identity import Identity
from fetchsafe.check.outcomes import WITHOUT_FAULT
from fetchsafe.check.results import Checked
from fetchsafe.commands.recording import Recording
from fetchsafe.core.errors import DiskError
from fetchsafe.core.model import is_hash
from fetchsafe.names.roles import role_of
from fetchsafe.stores.destination import Destination
from fetchsafe.stores.folder.store import Folder
from fetchsafe.stores.single_file.destination import FileDestination


def record_if_proven(checked: Checked) -> None:
    """A folder that cannot be written to is as proven without it."""
    for comparison in checked.comparisons if isinstance(checked.store, Folder) else ():
        identity, listing = comparison.identity, comparison.identity.listing
        if not (listing and listing.entries and identity.repo) or identity.origin.witness == "lock":
            continue
        states = {outcome.state for outcome in comparison.outcomes}
        proven = {outcome.name for outcome in comparison.outcomes if outcome.state == "proven"}
        singly = proven & identity.renamed.keys()
        with contextlib.suppress(OSError, DiskError):
            if proven - singly and (identity.origin.witness == "guess" or not identity.origin.listing):
                if states <= {*WITHOUT_FAULT} and not identity.scan.only:
                    destination = checked.store.destination(listing.repo, listing.commit)
                    destination.prepare_state()
                    record_origin(identity, destination, ())
                elif "damaged" not in states:
                    singly |= {name for name in proven & listing.entries.keys() if role_of(name) == "weights"}
            for name in singly:
                single = FileDestination(identity.scan.path(name), listing.repo, listing.commit)
                single.prepare_state()
                single.link(identity.renamed.get(name) or listing.entries[name], in_place=True)


def record_origin(identity: Identity, destination: Destination, absent: Iterable[str]) -> None:
    """Where all of a folder is from this one commit. `absent` are files that it is about to get."""
    listing, origin = identity.listing, identity.origin
    if not (listing and identity.repo and destination.holds_one_commit):
        return
    if identity.scan.only or identity.unknown or identity.digests:
        return
    # A folder that was only guessed at belongs to another app, in which people add and delete files at will.
    # It stays so through a repair: a selection would make damage of a later update or fine-tune.
    is_anothers = origin.witness == "guess" or (origin.witness == "fetchsafe" and not identity.selected)
    names = set() if is_anothers else {*identity.scan.files, *absent, *(identity.selected or ())}
    branch = None if is_hash(origin.branch) else origin.branch
    Recording(destination, listing).settle(list((names - identity.renamed.keys()) & listing.entries.keys()), branch)

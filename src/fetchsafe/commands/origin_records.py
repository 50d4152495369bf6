"""After a repair has confirmed where a folder's files came from, noting that, so that later checks need no help."""

import contextlib

from fetchsafe.check.expected import Version
from fetchsafe.check.judge import WITHOUT_FAULT
from fetchsafe.check.results import Checked, Judged
from fetchsafe.commands.recording import Recording
from fetchsafe.core.errors import DiskError
from fetchsafe.core.model import is_hash
from fetchsafe.names.quants import is_gguf
from fetchsafe.names.roles import role_of
from fetchsafe.stores.folder.store import Folder
from fetchsafe.stores.scan import Trust
from fetchsafe.stores.single_file.destination import FileDestination


def record_origins(checked: Checked) -> None:
    """A folder that cannot be written to is as verified without a record."""
    for judged in checked.judged if isinstance(checked.store, Folder) else ():
        for version in judged.model.versions:
            is_saved = version.listing is version.origin.listing and version.origin.trust is not Trust.GUESSED
            if version.repo and version.listing and not (is_saved or version.origin.is_locked):
                with contextlib.suppress(OSError, DiskError):
                    _record(checked, judged, version)


def _record(checked: Checked, judged: Judged, version: Version) -> None:
    model, listing = judged.model, version.listing
    assert listing
    own = {name: each for name, each in model.expected.items() if each.version is version and name in judged.outcomes}
    verified = {name for name in own if judged.outcomes[name].state == "proven"}
    singles = {
        name for name in verified if own[name].entry.path != name or model.scan.only or version is not model.main
    }
    weights = {name for name in verified - singles if role_of(name) == "weights"}
    is_faultless = all(judged.outcomes[name].state in WITHOUT_FAULT for name in own)
    if weights or (is_faultless and verified - singles):
        names = {name for name in own if own[name].entry.path == name}
        # People add and delete files at will in a folder that no downloader's notes describe: those are not missed.
        if version.origin.trust is Trust.GUESSED or not (version.origin.noted_at or version.origin.is_by_user):
            names = set() if is_faultless else {name for name in weights if not is_gguf(name)}
        elif version.origin.listing and not version.origin.digests:
            names &= version.selected or frozenset()
        destination = checked.store.destination(listing.repo, listing.commit)
        destination.prepare_state()
        Recording(destination, listing).settle(
            sorted(names), None if is_hash(version.origin.branch) else version.origin.branch
        )
    for name in singles:
        if role_of(name) == "weights" or own[name].entry.path != name:
            single = FileDestination(model.scan.path(name), listing.repo, listing.commit)
            single.prepare_state()
            single.save_listing(listing)
            single.link(own[name].entry, in_place=True)

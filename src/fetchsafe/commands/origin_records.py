"""After a repair has confirmed where a folder's files came from, noting that, so that later checks need no help."""

import contextlib

from fetchsafe.check.expected import Version
from fetchsafe.check.judge import WITHOUT_FAULT
from fetchsafe.check.results import Checked, Judged
from fetchsafe.core.errors import DiskError
from fetchsafe.core.model import is_hash
from fetchsafe.download.recording import Recording
from fetchsafe.names.quants import is_gguf
from fetchsafe.names.roles import role_of
from fetchsafe.stores.folder.store import Folder
from fetchsafe.stores.scan import Origin, Trust
from fetchsafe.stores.single_file.destination import FileDestination


def is_download(checked: Checked) -> bool:
    """Whether notes or the user say what a folder is. In any other, people add and delete files at will."""
    origins = [judged.model.main.origin for judged in checked.judged if judged.model.main]
    return any(each.trust > Trust.GUESSED and (each.noted_at or each.selected or each.is_by_user) for each in origins)


def record_origins(checked: Checked, *, was_download: bool) -> None:
    """A folder that cannot be written to is as verified without a record."""
    for judged in checked.judged if isinstance(checked.store, Folder) else ():
        for version in judged.model.versions:
            origin, notes = version.origin, judged.model.scan.origin
            is_recorded = not isinstance(notes, Origin) and any(
                each.listing is version.listing for each in notes.records
            )
            is_saved = is_recorded or (version.listing is origin.listing and (origin.is_listed_by_hf or origin.renamed))
            if version.repo and version.listing and not (is_saved or version.origin.is_locked):
                with contextlib.suppress(OSError, DiskError):
                    _record(checked, judged, version, was_download)


def _record(checked: Checked, judged: Judged, version: Version, was_download: bool) -> None:
    model, listing, origin = judged.model, version.listing, version.origin
    assert listing
    own = {name: each for name, each in model.expected.items() if each.version is version and name in judged.outcomes}
    verified = {name for name in own if judged.outcomes[name].state == "proven"}
    is_part = bool(model.scan.only) or version is not model.main
    singles = {name for name in verified if is_part or own[name].entry.path != name}
    weights = {name for name in verified - singles if role_of(name) == "weights"}
    faulty = {name for name in own if judged.outcomes[name].state not in WITHOUT_FAULT}
    # A fine-tune shares shards with its base model, and is not that repo's for that.
    is_confirmed = weights and not any(role_of(name) == "weights" and not is_gguf(name) for name in faulty)
    if is_confirmed or (verified - singles and not faulty):
        if not was_download:
            selection = {name for name in weights if not is_gguf(name)} if faulty else set()
        elif origin.listing and not origin.digests:
            selection = set(version.selected or ())
        else:
            selection = {name for name in own if own[name].entry.path == name}
            selection -= {name for name in faulty if own[name].trust is Trust.GUESSED}
        destination = checked.store.destination(listing.repo, listing.commit)
        destination.prepare_state()
        Recording(destination, listing).settle(sorted(selection), None if is_hash(origin.branch) else origin.branch)
    for name in singles:
        if role_of(name) == "weights" or own[name].entry.path != name:
            single = FileDestination(model.scan.path(name), listing.repo, listing.commit)
            single.prepare_state()
            single.save_listing(listing)
            single.link(own[name].entry, in_place=True)

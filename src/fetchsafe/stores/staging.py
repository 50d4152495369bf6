"""Holds a new commit's verified files back, so that the old model stays whole until all of them have arrived."""

import os

from fetchsafe.core.model import Entry
from fetchsafe.stores import gate
from fetchsafe.stores.destination import BareDestination, Destination
from fetchsafe.stores.state.partial import IDLE, STAGED, PartName


def stage(destination: Destination, verified: str, entry: Entry) -> str:
    """Keep a verified file among the partials, and return its path.

    So the next run, of any command, takes it up after an interruption, and `hf cache prune`, which removes a snapshot
    that no ref names, does not find it.
    """
    staged = PartName(destination.partials, entry.digest.hex, STAGED + os.urandom(4).hex(), IDLE).data
    gate.give_up(staged, None, replacement=verified)
    return staged


class Staging(BareDestination):
    """Stands in for a destination while all files are staged, so that no snapshot, link or note is written yet."""

    def __init__(self, real: Destination) -> None:
        super().__init__(real.root, real.folder, real.repo, real.commit)
        self._real = real

    def visible(self, entry: Entry) -> str:
        return self._real.visible(entry)

    def home(self, entry: Entry) -> str:
        return self._real.home(entry)

    def stamp_key(self, entry: Entry, path: str) -> str:
        return self._real.stamp_key(entry, path)

    def require_inside(self, folder: str) -> None:
        self._real.require_inside(folder)

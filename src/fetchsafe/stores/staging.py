"""Holds an update's verified files back, so that the old model stays whole until all of them have arrived."""

import os
import stat

from fetchsafe.core.model import Entry
from fetchsafe.stores import disk, gate
from fetchsafe.stores.destination import BareDestination, Destination
from fetchsafe.stores.state.partial import IDLE, STAGED, PartName


class Staging(BareDestination):
    """Stands in for a destination during a download, and changes nothing that a loader sees.

    A verified file stays among the partials. So the next run, of any command, takes it up after an interruption, and
    `hf cache prune`, which removes a snapshot that no ref names, does not find it.
    """

    def __init__(self, real: Destination) -> None:
        super().__init__(real.root, real.folder, real.repo, real.commit)
        self._real = real
        self.files: dict[str, tuple[str, disk.Stat | None]] = {}
        """Where each verified file lies and how it stood, by the home that it is meant for."""

    def put(self, verified: str, entry: Entry, home: str, proof: gate.Proof | None) -> str | None:
        staged = PartName(self.partials, entry.digest.hex, STAGED + os.urandom(4).hex(), IDLE).data
        gate.give_up(staged, None, replacement=verified)
        if not os.access(staged, os.W_OK):  # it has the old file's mode, and the next run must be able to open it
            os.chmod(staged, os.stat(staged).st_mode | stat.S_IWUSR)
        self.files[home] = staged, disk.stat_of(staged)
        return None

    def visible(self, entry: Entry) -> str:
        return self._real.visible(entry)

    def home(self, entry: Entry) -> str:
        return self._real.home(entry)

    def stamp_key(self, entry: Entry, path: str) -> str:
        return self._real.stamp_key(entry, path)

    def require_inside(self, folder: str) -> None:
        self._real.require_inside(folder)

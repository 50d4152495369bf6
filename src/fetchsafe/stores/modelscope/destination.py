"""A folder that receives a ModelScope repo, in that client's cache or anywhere else."""

import contextlib
import os
from collections import defaultdict

from fetchsafe.core.model import Entry, RepoId
from fetchsafe.stores import disk, gate
from fetchsafe.stores.bare_destination import BareDestination
from fetchsafe.stores.modelscope.partials import ClientPartial, read_partial_name
from fetchsafe.stores.state.records import usable_record


class ScopeDestination(BareDestination):
    """ModelScope's client needs no notes: it hashes what it finds."""

    holds_one_commit = True
    keeps_records = True

    def __init__(self, folder: str, repo: RepoId, commit: str) -> None:
        root = disk.long_path(folder)
        super().__init__(root, root, repo, commit)
        self._partials: dict[str, dict[str, list[tuple[str, ClientPartial]]]] = {}

    def incomplete_files(self, entry: Entry, *, fresh: bool = False) -> list[str]:
        """Those that begin where the file does."""
        return [path for path, partial in self._partials_of(entry, fresh=fresh) if not partial.start]

    def remove_leftovers(self, entry: Entry) -> None:
        for path, _ in self._partials_of(entry, fresh=False):
            with contextlib.suppress(OSError):
                if not self.is_in_use(entry, path):
                    gate.give_up(path, gate.Examined(disk.stat_of(path), "abandoned-partial"))

    def _partials_of(self, entry: Entry, *, fresh: bool) -> list[tuple[str, ClientPartial]]:
        """Without any that the repo itself has, or that cannot be a part of this file."""
        folder, name = os.path.split(self.visible(entry))
        if fresh or folder not in self._partials:
            self._partials[folder] = defaultdict(list)
            for other in disk.names_in(folder):
                if partial := read_partial_name(other):
                    self._partials[folder][partial.name].append((other, partial))
        if not (found := self._partials[folder].get(name)):
            return []
        record, fitting = usable_record(self.state, self.commit), []
        for other, partial in found:
            path = disk.under(folder, other)
            if not os.path.isfile(path) or (record and entry.path + other[len(name) :] in record.manifest.entries):
                continue
            if partial.end is None or os.path.getsize(path) + partial.start <= partial.end <= entry.size:
                fitting.append((path, partial))
        return fitting

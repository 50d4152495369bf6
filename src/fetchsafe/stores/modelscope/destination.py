"""A folder that receives a ModelScope repo, in that client's cache or anywhere else."""

import os

from fetchsafe.core.model import Entry, RepoId
from fetchsafe.stores import disk
from fetchsafe.stores.bare_destination import BareDestination
from fetchsafe.stores.modelscope.layout import NEW_PARTIAL
from fetchsafe.stores.state.records import usable_record


class ScopeDestination(BareDestination):
    """ModelScope's client needs no notes: it hashes what it finds."""

    holds_one_commit = True
    keeps_records = True

    def __init__(self, folder: str, repo: RepoId, commit: str) -> None:
        root = disk.long_path(folder)
        super().__init__(root, root, repo, commit)

    def incomplete_files(self, entry: Entry, *, fresh: bool = False) -> list[str]:
        """Unless the repo itself has a file of that name."""
        path = self.visible(entry) + NEW_PARTIAL
        if not os.path.isfile(path):
            return []
        record = usable_record(self.state, self.commit)
        return [] if record and entry.path + NEW_PARTIAL in record.manifest.entries else [path]

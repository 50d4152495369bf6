"""Putting a verified blob back. Ollama deletes strangers in `blobs/`, so all that is ours lies beside that folder."""

import contextlib
import os
import sys

from fetchsafe.core.model import Entry, RepoId
from fetchsafe.stores import disk, gate
from fetchsafe.stores.bare_destination import BareDestination
from fetchsafe.stores.ollama.layout import blob_folder


class OllamaDestination(BareDestination):
    """Receives the blobs of one manifest."""

    def __init__(self, root: str, repo: RepoId, commit: str) -> None:
        super().__init__(root, blob_folder(root), repo, commit)

    def put(self, verified: str, entry: Entry, home: str, proof: gate.Proof | None) -> str | None:
        # The Linux service has a user of its own, who must be able to read what root has added.
        if sys.platform != "win32" and (os.path.islink(home) or not os.path.isfile(home)):
            with contextlib.suppress(OSError):
                folder = os.stat(disk.nearest_folder(self.folder))
                os.chmod(verified, folder.st_mode & 0o666)
                os.chown(verified, folder.st_uid, folder.st_gid)
        return super().put(verified, entry, home, proof)

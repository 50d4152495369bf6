"""A folder of another app's, which gets the verified files and none of hf's notes."""

from fetchsafe.core.model import Entry, Manifest, RepoId
from fetchsafe.stores import disk
from fetchsafe.stores.disk_destination import DiskDestination


class BareDestination(DiskDestination):
    """Each file under its own name in `folder`. Our state is in `root`, which is that folder or one above it."""

    holds_one_commit = False
    keeps_records = False

    def __init__(self, root: str, folder: str, repo: RepoId, commit: str) -> None:
        super().__init__(root, folder, root, repo, commit)

    def home(self, entry: Entry) -> str:
        return self.visible(entry)

    def stamp_key(self, entry: Entry, path: str) -> str:
        return entry.path

    def hf_lock_path(self, entry: Entry) -> str:
        return disk.under(self.state, f"locks/{entry.digest.hex}.lock")

    def incomplete_folder(self, entry: Entry) -> str:
        return self.folder

    def locks_on(self, entry: Entry, partial: str) -> list[str]:
        return []

    def prepare(self) -> None:
        self.require_inside(self.folder)
        super().prepare()

    def link(self, entry: Entry, *, in_place: bool) -> None:
        """The app's own manifest names the file already."""

    def save_listing(self, manifest: Manifest) -> None:
        """The app's own manifest is the listing."""

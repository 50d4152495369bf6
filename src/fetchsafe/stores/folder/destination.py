"""Writes a repo into a plain folder, with the notes that make `hf download --local-dir` accept its files."""

import os

from fetchsafe.core.model import Entry, RepoId
from fetchsafe.stores import disk, hf_files, kinds
from fetchsafe.stores.destination import Destination

ARIA2_SUFFIX = ".aria2"


class FolderDestination(Destination):
    """Writes each file under its own name, and hf's metadata for it."""

    holds_one_commit = True

    def __init__(self, folder: str, repo: RepoId, commit: str) -> None:
        root = disk.long_path(folder)
        super().__init__(root, root, disk.under(root, hf_files.NOTES_FOLDER), repo, commit)

    def home(self, entry: Entry) -> str:
        return self.visible(entry)

    def stamp_key(self, entry: Entry, path: str) -> str:
        return entry.path

    def hf_lock_path(self, entry: Entry) -> str:
        return self._note(entry, ".lock")

    def incomplete_folder(self, entry: Entry) -> str:
        return os.path.dirname(self._note(entry, ""))

    def locks_on(self, entry: Entry, partial: str) -> list[str]:
        return [self.hf_lock_path(entry)]

    def noted_version(self, entry: Entry) -> tuple[str, str] | None:
        metadata = hf_files.read_metadata(self._note(entry, ".metadata"))
        return (metadata.commit, metadata.etag) if metadata else None

    def prepare(self) -> None:
        super().prepare()
        self.require_inside(self.hf_home)
        os.makedirs(self.hf_home, exist_ok=True)
        hf_files.write_once(disk.under(self.hf_home, ".gitignore"), b"*")
        hf_files.tag_as_cache(self.hf_home)

    def link(self, entry: Entry, *, in_place: bool) -> None:
        path = self.visible(entry)
        try:
            self.require_inside(self.incomplete_folder(entry))
            hf_files.write_metadata(
                self._note(entry, ".metadata"), self.commit, entry, os.stat(path).st_mtime, self.state
            )
        except OSError:
            pass  # hf then hashes the file, or fetches it again; a name may be too long for the suffix

    def _note(self, entry: Entry, suffix: str) -> str:
        return disk.under(self.hf_home, f"download/{entry.path}{suffix}")


def folder_destination(folder: str, repo: RepoId, commit: str) -> Destination:
    """The destination for a plain folder. Only the Hub's repos get hf's notes, which can name no other registry."""
    client = kinds.client_for(repo)
    return client.destination(folder, repo, commit) if client else FolderDestination(folder, repo, commit)

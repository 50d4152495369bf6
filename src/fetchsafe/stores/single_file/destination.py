"""Receives one file of a repo under a name of the user's choosing."""

import os

from fetchsafe.core.model import Entry, Manifest, RepoId
from fetchsafe.stores import disk
from fetchsafe.stores.bare_destination import BareDestination
from fetchsafe.stores.single_file.notes import FileNote, note_on, write_note


class FileDestination(BareDestination):
    """A note on the file is all that is kept."""

    keeps_records = False

    def __init__(self, path: str, repo: RepoId, commit: str) -> None:
        self._path = disk.long_path(path)
        folder, self._name = os.path.split(self._path)
        super().__init__(folder, folder, repo, commit)
        self._manifest: Manifest | None = None

    def save_listing(self, manifest: Manifest) -> None:
        """Its origin goes into the note."""
        self._manifest = manifest

    def visible(self, entry: Entry) -> str:
        return self._path

    def stamp_key(self, entry: Entry, path: str) -> str:
        return self._name

    def noted_version(self, entry: Entry) -> tuple[str, str] | None:
        note = note_on(self._path)
        return (note.commit, note.entry.digest.hex) if note else None

    def aside_path(self, name: str) -> str:
        return super().aside_path(self._name)

    def link(self, entry: Entry, *, in_place: bool) -> None:
        note = FileNote(self.repo, self.commit, entry)
        origin = self._manifest if self._manifest and self._manifest.endpoint else note_on(self._path)
        if origin and self.repo.is_same(origin.repo):
            note = note._replace(endpoint=origin.endpoint, private=origin.private)
        write_note(self._path, note)

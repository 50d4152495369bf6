"""Our note on where one file came from. It lies in `.fetchsafe/files/` beside the file, and travels with the folder."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from typing import NamedTuple

from fetchsafe.core.model import Digest, Entry, Manifest, RepoId, is_hash
from fetchsafe.core.units import KIB
from fetchsafe.names.paths import STATE_FOLDER, is_safe
from fetchsafe.stores import disk, gate, stored_repos

_LARGEST = 64 * KIB


class FileNote(NamedTuple):
    """`entry` has the path that the repo knows the file by."""

    repo: RepoId
    commit: str
    entry: Entry
    written: float = 0.0
    endpoint: str | None = None
    private: bool = True

    @property
    def manifest(self) -> Manifest:
        entries = {self.entry.path: self.entry}
        return Manifest(self.repo, self.commit, entries, whole=False, endpoint=self.endpoint, private=self.private)


def write_note(path: str, note: FileNote) -> None:
    folder, name = os.path.split(path)
    document = {
        "version": stored_repos.version_for([note.repo]),
        "name": name,
        **stored_repos.fields_of(note.repo),
        **stored_repos.origin_fields(note.endpoint, note.private),
        "commit": note.commit,
    }
    facts = {"path": note.entry.path, "size": note.entry.size, "digest": str(note.entry.digest)}
    data = json.dumps(document | facts).encode("ascii")
    gate.write_whole(_note_path(folder, name), data, disk.under(folder, STATE_FOLDER), durable=True)


def note_on(path: str) -> FileNote | None:
    found = _read(_note_path(*os.path.split(path)))
    return found[1] if found else None


def notes_in(folder: str) -> Iterator[tuple[str, FileNote]]:
    """Each with the name of its file. One that cannot be read is passed over: its file is then unproven."""
    home = disk.under(folder, f"{STATE_FOLDER}/files")
    return filter(None, (_read(disk.under(home, name)) for name in disk.readable_names_in(home)))


def _note_path(folder: str, name: str) -> str:
    return disk.under(folder, f"{STATE_FOLDER}/files/{hashlib.sha256(os.fsencode(name)).hexdigest()[:32]}.json")


def _read(path: str) -> tuple[str, FileNote] | None:
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
        note = json.loads(disk.read_small(path, _LARGEST) or b"")
        repo, entry = (
            stored_repos.repo_in(note),
            Entry(note["path"], note["size"], Digest.parse(note["digest"])),
        )
        is_valid = is_hash(note["commit"]) and is_safe(entry.path)
        if (
            note["version"] == stored_repos.version_for([repo])
            and is_valid
            and type(entry.size) is int
            and entry.size >= 0
        ):
            written, origin = os.path.getmtime(path), stored_repos.origin_in(note)
            return str(note["name"]), FileNote(repo, note["commit"], entry, written, *origin)
    return None

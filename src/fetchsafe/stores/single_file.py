"""One file of a repo under a name of the user's choosing, and our record of where it came from."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from fetchsafe.core.model import Digest, Entry, FileList, RepoId, is_hash
from fetchsafe.core.units import KIB
from fetchsafe.names.paths import STATE_FOLDER, is_safe
from fetchsafe.stores import disk, gate, stored_repos
from fetchsafe.stores.destination import BareDestination

_LARGEST = 64 * KIB


class FileNote(NamedTuple):
    """Where a single file came from. `entry` has the path that the repo knows it by."""

    repo: RepoId
    commit: str
    entry: Entry
    written: float = 0.0
    endpoint: str | None = None
    private: bool = True
    revision: str | None = None
    """The branch, tag or commit that was asked for, if that is known."""

    @property
    def file_list(self) -> FileList:
        entries = {self.entry.path: self.entry}
        return FileList(self.repo, self.commit, entries, whole=False, endpoint=self.endpoint, private=self.private)


def write_note(path: str, note: FileNote) -> None:
    folder, name = os.path.split(path)
    document = {
        "version": stored_repos.version_for([note.repo]),
        "name": name,
        **stored_repos.fields_of(note.repo),
        **stored_repos.origin_fields(note.endpoint, note.private),
        "commit": note.commit,
        **({"revision": note.revision} if note.revision else {}),
    }
    facts = {"path": note.entry.path, "size": note.entry.size, "digest": str(note.entry.digest)}
    data = json.dumps(document | facts).encode("ascii")
    with contextlib.suppress(OSError, ValueError):
        if disk.read_small(_note_path(folder, name), _LARGEST) == data:
            os.utime(_note_path(folder, name))  # its time says which download came last, and this needs no sync
            return
    gate.write_whole(_note_path(folder, name), data, disk.under(folder, STATE_FOLDER), durable=True)


def note_on(path: str) -> FileNote | None:
    found = _read(_note_path(*os.path.split(path)))
    return found[1] if found else None


def notes_in(folder: str) -> Iterator[tuple[str, FileNote]]:
    """Our notes on a folder's single files, each with its file's name. Unreadable notes are passed over."""
    home = disk.under(folder, f"{STATE_FOLDER}/files")
    return filter(None, (_read(disk.under(home, name)) for name in disk.readable_names_in(home)))


def notes_on_moved_files(folder: str) -> list[FileNote]:
    """The notes in this folder and those above it whose files are no longer under their names."""
    folders = [folder]
    while (parent := os.path.dirname(folders[-1])) != folders[-1]:
        folders.append(parent)
    return [note for each in folders for name, note in notes_in(each) if not os.path.lexists(disk.under(each, name))]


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
            revision = note["revision"] if isinstance(note.get("revision"), str) else None
            return str(note["name"]), FileNote(repo, note["commit"], entry, written, *origin, revision)
    return None


class FileDestination(BareDestination):
    """Writes one file of a repo to a path that the user chose, with a `FileNote` in place of a record."""

    keeps_records = False

    def __init__(self, path: str, repo: RepoId, commit: str, revision: str | None = None) -> None:
        folder, self._name = os.path.split(disk.long_path(path))
        self._revision = revision
        super().__init__(folder, folder, repo, commit)
        self._file_list: FileList | None = None

    def save_file_list(self, file_list: FileList) -> None:
        """Keep the file list, so that `link` can note which endpoint gave it."""
        self._file_list = file_list

    def _name_for(self, name_in_repo: str) -> str:
        return self._name

    def visible(self, entry: Entry) -> str:
        return os.path.join(self.folder, self._name_for(entry.path))

    def stamp_key(self, entry: Entry, path: str) -> str:
        return self._name_for(entry.path)

    def noted_version(self, entry: Entry) -> tuple[str, str] | None:
        note = note_on(self.visible(entry))
        return (note.commit, note.entry.digest.hex) if note else None

    def aside_path(self, name: str) -> str:
        return super().aside_path(self._name_for(name))

    def link(self, entry: Entry, *, in_place: bool) -> None:
        path = self.visible(entry)
        old = note_on(path)
        noted_revision = old.revision if old and old.commit == self.commit else None
        note = FileNote(self.repo, self.commit, entry, revision=self._revision or noted_revision)
        origin = self._file_list if self._file_list and self._file_list.endpoint else old
        if origin and self.repo.is_same(origin.repo):
            note = note._replace(endpoint=origin.endpoint, private=origin.private)
        write_note(path, note)


class FlatDestination(FileDestination):
    """Writes several files of a repo into one folder, each under its own name. `path` ends in a separator."""

    def _name_for(self, name_in_repo: str) -> str:
        return name_in_repo.rpartition("/")[2]


class RenamedDestination(FileDestination):
    """Writes several files of a repo into one folder. `paths` has the place of each, by its name in the repo."""

    def __init__(self, paths: Mapping[str, str], repo: RepoId, commit: str, revision: str | None) -> None:
        super().__init__(next(iter(paths.values())), repo, commit, revision)
        self._names = {name: os.path.basename(path) for name, path in paths.items()}

    def _name_for(self, name_in_repo: str) -> str:
        return self._names.get(name_in_repo, name_in_repo)

"""A place that receives a repo's files, and what all such places on a disk have in common."""

import contextlib
import os
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from typing import Protocol

from fetchsafe.core.errors import DiskError
from fetchsafe.core.model import Entry, FileList, RepoId
from fetchsafe.names.paths import STATE_FOLDER
from fetchsafe.stores import disk, gate, hf_files, writers
from fetchsafe.stores.aside import Aside
from fetchsafe.stores.disk import Stat
from fetchsafe.stores.gate import Proof
from fetchsafe.stores.state.stamps import Stamps


class Destination(Protocol):
    """Receives one repo at one commit. Creating one writes nothing."""

    repo: RepoId
    commit: str
    root: str
    """Nothing is written outside this folder, except in a cache's cross-repo store."""
    folder: str
    """What a loader is pointed at."""
    state: str
    """Our `.fetchsafe/`."""
    partials: str
    stamps: Stamps
    aside: Aside
    holds_one_commit: bool
    """Whether a new commit takes the place of the old one, as in a plain folder."""
    keeps_records: bool
    """Whether a download is recorded as a selection of the repo's files."""

    def visible(self, entry: Entry) -> str:
        """The name that a loader opens."""

    def home(self, entry: Entry) -> str:
        """The name that receives the verified bytes."""

    def is_unchanged(self, entry: Entry, path: str, stat: Stat) -> bool:
        """Whether this very file was found to match the entry before."""

    def stamp(self, entry: Entry, path: str, stat: Stat) -> None:
        """Remember that this very file matches the entry."""

    def noted_version(self, entry: Entry) -> tuple[str, str] | None:
        """The commit and digest that another tool has noted for the file under this name. It may be any repo's."""

    def hf_lock_path(self, entry: Entry) -> str: ...

    def incomplete_files(self, entry: Entry, *, fresh: bool = False) -> list[str]:
        """Other downloaders' partial copies of this file."""

    def is_in_use(self, entry: Entry, partial: str) -> bool:
        """Whether its downloader holds one of those open, or a lock on it."""

    def remove_leftovers(self, entry: Entry) -> None:
        """Remove those partial copies that are not in use, once the file is verified."""

    def free_space(self) -> int: ...

    def folds_case(self) -> bool: ...

    def prepare(self) -> None:
        """Create the folders. Call this before anything below."""

    def prepare_state(self) -> None:
        """Create `.fetchsafe/` alone, for a record."""

    def require_inside(self, folder: str) -> None:
        """Raise DiskError if a link leads this folder out of the destination."""

    def save_file_list(self, file_list: FileList) -> None: ...

    def put(self, verified: str, entry: Entry, home: str, proof: Proof | None) -> str | None:
        """Rename a verified file to `home`. What was in the way, with no proof, is set aside: returns where."""

    def link(self, entry: Entry, *, in_place: bool) -> None:
        """Make the verified file known. `in_place`: the visible name leads to it already."""

    def aside_path(self, name: str) -> str:
        """An unused name for a file that is set aside."""

    def set_aside(self, path: str, name: str) -> str | None:
        """Returns where the file went, or None if it has gone."""

    def finish(self, revisions: Iterable[str]) -> None:
        """The last step of a download in which every file was verified."""


class DiskDestination(ABC):
    """The shared part of a `Destination`, whose docstrings apply here."""

    holds_one_commit: bool
    keeps_records = True

    def __init__(self, root: str, folder: str, hf_home: str, repo: RepoId, commit: str) -> None:
        self.root = root
        self.folder = folder
        self.hf_home = hf_home
        """Where hf keeps its `trees/`."""
        self.repo = repo
        self.commit = commit
        self.state = disk.under(root, STATE_FOLDER)
        self.partials = disk.under(self.state, "partial")
        self.stamps = Stamps(self.state)
        self.aside = Aside(root, repo, commit, self.require_inside)
        self._incomplete: dict[str, dict[str, list[str]]] = {}
        self._safe_folders = {root}
        self._touched_folders: set[str] = set()

    def visible(self, entry: Entry) -> str:
        return disk.under(self.folder, entry.path)

    @abstractmethod
    def home(self, entry: Entry) -> str: ...

    @abstractmethod
    def link(self, entry: Entry, *, in_place: bool) -> None: ...

    @abstractmethod
    def stamp_key(self, entry: Entry, path: str) -> str: ...

    @abstractmethod
    def hf_lock_path(self, entry: Entry) -> str: ...

    @abstractmethod
    def incomplete_folder(self, entry: Entry) -> str: ...

    @abstractmethod
    def locks_on(self, entry: Entry, partial: str) -> list[str]:
        """The lock files that another downloader's partial may be under."""

    def is_unchanged(self, entry: Entry, path: str, stat: disk.Stat) -> bool:
        return self.stamps.digest_of(self.stamp_key(entry, path), stat) == str(entry.digest)

    def stamp(self, entry: Entry, path: str, stat: disk.Stat) -> None:
        self.stamps.add(self.stamp_key(entry, path), entry.digest, stat)

    def noted_version(self, entry: Entry) -> tuple[str, str] | None:
        return None

    def prepare(self) -> None:
        self.prepare_state()
        self.require_inside(self.partials)
        os.makedirs(self.partials, exist_ok=True)

    def prepare_state(self) -> None:
        self.require_inside(self.state)
        os.makedirs(self.state, exist_ok=True)
        hf_files.write_once(disk.under(self.state, ".gitignore"), b"*\n")

    def save_file_list(self, file_list: FileList) -> None:
        self.require_inside(disk.under(self.hf_home, "trees"))
        hf_files.write_tree(self.hf_home, file_list, self.state)

    def finish(self, revisions: Iterable[str]) -> None:
        for folder in list(self._touched_folders):
            disk.sync_folder(folder)
        self.stamps.compact()

    def incomplete_files(self, entry: Entry, *, fresh: bool = False) -> list[str]:
        folder = self.incomplete_folder(entry)
        if fresh or folder not in self._incomplete:
            by_digest = defaultdict(list)
            for name in disk.names_in(folder):
                if digest := writers.digest_of(name):
                    by_digest[digest].append(disk.under(folder, name))
            self._incomplete[folder] = by_digest
        return self._incomplete[folder].get(entry.digest.hex, [])

    def is_in_use(self, entry: Entry, partial: str) -> bool:
        return writers.is_in_use(partial, self.locks_on(entry, partial))

    def remove_leftovers(self, entry: Entry) -> None:
        for path in self.incomplete_files(entry):
            with contextlib.suppress(OSError):
                if not self.is_in_use(entry, path):
                    gate.give_up(path, gate.Examined(disk.stat_of(path), "abandoned-partial"))

    def put(self, verified: str, entry: Entry, home: str, proof: gate.Proof | None) -> str | None:
        folder = os.path.dirname(home)
        self.require_inside(folder)
        blocker = self._clear_parents(entry)
        moved_to = gate.give_up(
            home, proof, replacement=verified, aside=lambda: self._noted(home, self.visible(entry), entry.path, entry)
        )
        self._touched_folders.add(folder)
        return moved_to if moved_to and os.path.exists(moved_to) else blocker  # a dangling link is not worth a word

    def require_inside(self, folder: str) -> None:
        if folder not in self._safe_folders:
            if not self._contains(folder):
                detail = f"{disk.plain_path(folder)} leads outside {disk.plain_path(self.root)}, through a link"
                raise DiskError(detail, "replace the link with a real folder; nothing is ever written through one")
            self._safe_folders.add(folder)

    def _contains(self, folder: str) -> bool:
        return disk.is_inside(folder, self.root)

    def aside_path(self, name: str) -> str:
        return self.aside.unused_path(name)

    def set_aside(self, path: str, name: str) -> str | None:
        return gate.give_up(path, None, aside=lambda: self._noted(path, disk.under(self.folder, name), name, None))

    def _noted(self, path: str, visible: str, name: str, new: Entry | None) -> str:
        """Where the file at `path` is to be set aside, with a note saved on how to put it back."""
        whole = self.aside_path(name)
        self.aside.save_whole(self.aside.note_on(path, visible, name, new), whole)
        return whole

    def _clear_parents(self, entry: Entry) -> str | None:
        """Set aside a file that stands where one of this entry's folders belongs."""
        name = os.path.relpath(self.visible(entry), self.folder).replace(os.sep, "/") if "/" in entry.path else ""
        while name := name.rpartition("/")[0]:
            path = disk.under(self.folder, name)
            # In this order, because another thread may be creating the folder at this moment.
            if os.path.lexists(path):
                return None if os.path.isdir(path) else self.set_aside(path, name)
        return None

    def free_space(self) -> int:
        return disk.free_space(self.root)

    def folds_case(self) -> bool:
        return disk.folds_case(disk.nearest_folder(self.root))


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

    def save_file_list(self, file_list: FileList) -> None:
        """The app's own manifest is the file list."""

"""What all destinations on a disk have in common. They differ only in where verified bytes go."""

import contextlib
import os
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable

from fetchsafe.core.errors import DiskError
from fetchsafe.core.model import Entry, Manifest, RepoId
from fetchsafe.names.paths import STATE_FOLDER
from fetchsafe.stores import disk, foreign_partials, gate, hf_files
from fetchsafe.stores.aside import Aside
from fetchsafe.stores.state.stamps import Stamps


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

    def save_listing(self, manifest: Manifest) -> None:
        self.require_inside(disk.under(self.hf_home, "trees"))
        hf_files.write_tree(self.hf_home, manifest, self.state)

    def finish(self, revisions: Iterable[str]) -> None:
        for folder in list(self._touched_folders):
            disk.sync_folder(folder)
        self.stamps.compact()

    def incomplete_files(self, entry: Entry, *, fresh: bool = False) -> list[str]:
        folder = self.incomplete_folder(entry)
        if fresh or folder not in self._incomplete:
            by_digest = defaultdict(list)
            for name in disk.names_in(folder):
                if digest := foreign_partials.digest_of(name):
                    by_digest[digest].append(disk.under(folder, name))
            self._incomplete[folder] = by_digest
        return self._incomplete[folder].get(entry.digest.hex, [])

    def is_in_use(self, entry: Entry, partial: str) -> bool:
        return foreign_partials.is_in_use(partial, self.locks_on(entry, partial))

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

"""A destination for one repo at one commit. The cache and the folder differ only in where verified bytes go."""

import os
import shutil
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable

from fetchsafe.core.errors import DiskError
from fetchsafe.core.model import Entry, Manifest, RepoId
from fetchsafe.names.paths import STATE_FOLDER
from fetchsafe.stores import disk, hf_files
from fetchsafe.stores.state.stamps import Stamps


class Store(ABC):
    def __init__(self, root: str, folder: str, hf_home: str, repo: RepoId, commit: str) -> None:
        self.root = root
        self.folder = folder
        """What a loader is pointed at."""
        self.hf_home = hf_home
        """Where hf keeps its `trees/`."""
        self.repo = repo
        self.commit = commit
        self.state = disk.under(root, STATE_FOLDER)
        self.partials = disk.under(self.state, "partial")
        self.stamps = Stamps(self.state)
        self._aside = disk.under(self.state, f"aside/{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}")
        self._incomplete: dict[str, dict[str | None, list[str]]] = {}
        self._safe_folders = {root}
        self._touched_folders: set[str] = set()

    def visible(self, entry: Entry) -> str:
        """The name that a loader opens."""
        return disk.under(self.folder, entry.path)

    @abstractmethod
    def home(self, entry: Entry) -> str:
        """The name that receives the verified bytes."""

    @abstractmethod
    def link(self, entry: Entry, *, in_place: bool) -> None:
        """Make the verified file known. `in_place`: the visible name leads to it already."""

    @abstractmethod
    def stamp_key(self, entry: Entry, path: str) -> str: ...

    @abstractmethod
    def hf_lock_path(self, entry: Entry) -> str: ...

    @abstractmethod
    def incomplete_folder(self, entry: Entry) -> str: ...

    def is_unchanged(self, entry: Entry, path: str, stat: disk.Stat) -> bool:
        """Whether this very file was found to match the entry before."""
        return self.stamps.digest_of(self.stamp_key(entry, path), stat) == str(entry.digest)

    def earlier_digests(self, entry: Entry) -> list[str]:
        """Digests that the Hub once had for this file, by other tools' notes."""
        return []

    def prepare(self) -> None:
        self.require_inside(self.partials)
        os.makedirs(self.partials, exist_ok=True)
        hf_files.write_once(disk.under(self.state, ".gitignore"), b"*\n")

    def save_listing(self, manifest: Manifest) -> None:
        self.require_inside(disk.under(self.hf_home, "trees"))
        hf_files.write_tree(self.hf_home, manifest, self.state)

    def finish(self, revisions: Iterable[str]) -> None:
        """The last step of a download in which every file was verified."""
        for folder in list(self._touched_folders):
            disk.sync_folder(folder)
        self.stamps.compact()

    def incomplete_files(self, entry: Entry, *, fresh: bool = False) -> list[str]:
        """hf's partial copies of this file."""
        folder = self.incomplete_folder(entry)
        if fresh or folder not in self._incomplete:
            by_digest = defaultdict(list)
            for name in disk.names_in(folder):
                if name.endswith(".incomplete"):
                    by_digest[hf_files.digest_in_incomplete_name(name)].append(disk.under(folder, name))
            self._incomplete[folder] = by_digest
        return self._incomplete[folder].get(entry.digest.hex, [])

    def put(self, source: str, target: str) -> None:
        folder = os.path.dirname(target)
        self.require_inside(folder)
        disk.replace(source, target)
        self._touched_folders.add(folder)

    def require_inside(self, folder: str) -> None:
        if folder not in self._safe_folders:
            if not self._contains(folder):
                detail = f"{disk.plain_path(folder)} leads outside {disk.plain_path(self.root)}, through a link"
                raise DiskError(detail, "fetchsafe never writes through a link: replace it with a real folder")
            self._safe_folders.add(folder)

    def _contains(self, folder: str) -> bool:
        return disk.is_inside(folder, self.root)

    def aside_path(self, name: str) -> str:
        path = disk.under(self._aside, name)
        self.require_inside(os.path.dirname(path))
        os.makedirs(os.path.dirname(path), exist_ok=True)
        while os.path.lexists(path):
            path += ".1"
        return path

    def set_aside(self, path: str, name: str, *, keep_name: bool = False) -> str:
        """`keep_name` leaves the file in place too, for a rename to replace with no moment of absence."""
        aside = self.aside_path(name)
        try:
            if keep_name:
                os.link(path, aside)
                return disk.plain_path(aside)
        except (OSError, NotImplementedError):
            pass
        shutil.move(path, aside)
        return disk.plain_path(aside)

    def clear_parents(self, entry: Entry) -> str | None:
        """Set aside a file that stands where one of this entry's folders belongs."""
        name = entry.path
        while name := name.rpartition("/")[0]:
            path = disk.under(self.folder, name)
            # In this order, because another thread may be creating the folder at this moment.
            if os.path.lexists(path):
                return None if os.path.isdir(path) else self.set_aside(path, name)
        return None

    def free_space(self) -> int:
        return shutil.disk_usage(disk.nearest_folder(self.root)).free

    def folds_case(self) -> bool:
        return disk.folds_case(disk.nearest_folder(self.root))

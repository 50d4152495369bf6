"""Destinations: the places that a download writes to.

`Destination` has what all of them share. A kind of store subclasses it, or `BareDestination`, to say which name
receives a file's bytes and how its app learns of the file.
"""

import contextlib
import os
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable

from fetchsafe.core.errors import DiskError
from fetchsafe.core.model import Entry, FileList, RepoId
from fetchsafe.names.paths import STATE_FOLDER
from fetchsafe.stores import disk, gate, hf_files, writers
from fetchsafe.stores.aside import Aside
from fetchsafe.stores.disk import Stat
from fetchsafe.stores.state.stamps import Stamps


class Destination(ABC):
    """Receives one repo at one commit. Creating one writes nothing: call `prepare` before any method that does."""

    holds_one_commit: bool
    """Whether a new commit takes the place of the old one, as in a plain folder."""
    keeps_records = True
    """Whether a download is recorded as a selection of the repo's files."""

    def __init__(self, root: str, folder: str, hf_home: str, repo: RepoId, commit: str) -> None:
        self.root = root
        """Nothing is written outside this folder, except in the store that a cache's repos share."""
        self.folder = folder
        """The folder that a loader is pointed at."""
        self.hf_home = hf_home
        """Where hf keeps its `trees/`."""
        self.repo = repo
        self.commit = commit
        self.state = disk.under(root, STATE_FOLDER)
        """Our `.fetchsafe/`."""
        self.partials = disk.under(self.state, "partial")
        self.stamps = Stamps(self.state)
        self.aside = Aside(root, repo, commit, self.require_inside)
        self._incomplete: dict[str, dict[str, list[str]]] = {}
        self._safe_folders = {root}
        self._touched_folders: set[str] = set()

    def visible(self, entry: Entry) -> str:
        """The path that a loader opens."""
        return disk.under(self.folder, entry.path)

    @abstractmethod
    def home(self, entry: Entry) -> str:
        """The path that receives the verified bytes: the visible one, or the blob that it links to."""

    @abstractmethod
    def link(self, entry: Entry, *, in_place: bool) -> None:
        """Make a verified file known to loaders. With `in_place`, the visible path leads to it already."""

    @abstractmethod
    def stamp_key(self, entry: Entry, path: str) -> str:
        """The name under which the stamp of the file at `path` is kept."""

    @abstractmethod
    def hf_lock_path(self, entry: Entry) -> str:
        """The file that hf locks while it downloads this entry."""

    @abstractmethod
    def incomplete_folder(self, entry: Entry) -> str:
        """The folder in which other downloaders keep their partials of this entry."""

    @abstractmethod
    def locks_on(self, entry: Entry, partial: str) -> list[str]:
        """The lock files that another downloader may hold while it writes this partial."""

    def is_unchanged(self, entry: Entry, path: str, stat: Stat) -> bool:
        """Whether the file was verified against this entry before, and has not been written to since."""
        return self.stamps.digest_of(self.stamp_key(entry, path), stat) == str(entry.digest)

    def stamp(self, entry: Entry, path: str, stat: Stat) -> None:
        """Remember that the file, as `stat` shows it, matches the entry."""
        self.stamps.add(self.stamp_key(entry, path), entry.digest, stat)

    def noted_version(self, entry: Entry) -> tuple[str, str] | None:
        """The commit and digest that a downloader has noted for the file at this path. They may be another repo's."""
        return None

    def can_hard_link(self, copy: str) -> bool:
        """Whether a file here may be another name for this copy. An edit of either would change both."""
        return False

    def prepare(self) -> None:
        """Create the folders that a download writes to."""
        self.prepare_state()
        self.require_inside(self.partials)
        os.makedirs(self.partials, exist_ok=True)

    def prepare_state(self) -> None:
        """Create only `.fetchsafe/`, which is enough for saving a record."""
        self.require_inside(self.state)
        os.makedirs(self.state, exist_ok=True)
        hf_files.write_once(disk.under(self.state, ".gitignore"), b"*\n")

    def save_file_list(self, file_list: FileList) -> None:
        """Save the commit's file list where hf looks for it."""
        self.require_inside(disk.under(self.hf_home, "trees"))
        hf_files.write_tree(self.hf_home, file_list, self.state)

    def finish(self, revisions: Iterable[str]) -> None:
        """The last step of a download in which every file was verified. `revisions` are the commit's names."""
        for folder in list(self._touched_folders):
            disk.sync_folder(folder)
        self.stamps.compact()

    def incomplete_files(self, entry: Entry, *, fresh: bool = False) -> list[str]:
        """Other downloaders' partials of this entry. A folder is listed once, unless `fresh` is set."""
        folder = self.incomplete_folder(entry)
        if fresh or folder not in self._incomplete:
            by_digest = defaultdict(list)
            for name in disk.names_in(folder):
                if digest := writers.digest_of(name):
                    by_digest[digest].append(disk.under(folder, name))
            self._incomplete[folder] = by_digest
        return self._incomplete[folder].get(entry.digest.hex, [])

    def is_in_use(self, entry: Entry, partial: str) -> bool:
        """Whether another downloader has this partial open, or holds its lock."""
        return writers.is_in_use(partial, self.locks_on(entry, partial))

    def remove_leftovers(self, entry: Entry) -> None:
        """Remove other downloaders' abandoned partials of an entry that has been verified."""
        for path in self.incomplete_files(entry):
            with contextlib.suppress(OSError):
                if not self.is_in_use(entry, path):
                    gate.give_up(path, gate.Examined(disk.stat_of(path), "abandoned-partial"))

    def put(self, verified: str, entry: Entry, home: str, proof: gate.Proof | None) -> str | None:
        """Rename a verified file to `home`.

        A file that is in the way is set aside, unless `proof` shows that it is no one's work. Returns where it went.
        """
        folder = os.path.dirname(home)
        self.require_inside(folder)
        is_known_folder = folder in self._touched_folders and home == self.visible(entry)
        blocker = None if is_known_folder else self._clear_parents(entry)
        moved_to = gate.give_up(
            home,
            proof,
            replacement=verified,
            aside=lambda: self._note_aside(home, self.visible(entry), entry.path, entry),
        )
        self._touched_folders.add(folder)
        return moved_to if moved_to and os.path.exists(moved_to) else blocker  # a dangling link is not reported

    def require_inside(self, folder: str) -> None:
        """Raise DiskError if a link leads this folder out of the destination."""
        if folder not in self._safe_folders:
            if not self._contains(folder):
                detail = f"{disk.plain_path(folder)} leads outside {disk.plain_path(self.root)}, through a link"
                raise DiskError(detail, "replace the link with a real folder; nothing is ever written through one")
            self._safe_folders.add(folder)

    def _contains(self, folder: str) -> bool:
        return disk.is_inside(folder, self.root)

    def aside_path(self, name: str) -> str:
        """An unused path for a file that is to be set aside."""
        return self.aside.unused_path(name)

    def set_aside(self, path: str, name: str) -> str | None:
        """Move a file out of loaders' reach, with a note for `repair --undo`. Returns where, or None if it has gone."""
        return gate.give_up(path, None, aside=lambda: self._note_aside(path, disk.under(self.folder, name), name, None))

    def _note_aside(self, path: str, visible: str, name: str, new: Entry | None) -> str:
        """Choose where to set aside the file at `path`, and save the note on how to put it back."""
        whole = self.aside_path(name)
        self.aside.save_whole(self.aside.note_on(path, visible, name, new), whole)
        return whole

    def _clear_parents(self, entry: Entry) -> str | None:
        """Set aside a file that stands where one of this entry's folders belongs."""
        name = os.path.relpath(self.visible(entry), self.folder).replace(os.sep, "/") if "/" in entry.path else ""
        while name := name.rpartition("/")[0]:
            path = disk.under(self.folder, name)
            # Test for existence first, because another thread may be creating the folder at this moment.
            if os.path.lexists(path):
                return None if os.path.isdir(path) else self.set_aside(path, name)
        return None

    def free_space(self) -> int:
        return disk.free_space(self.root)

    def folds_case(self) -> bool:
        return disk.folds_case(disk.nearest_folder(self.root))


class BareDestination(Destination):
    """Writes each file under its own name in `folder`, with none of hf's notes.

    Our state is in `root`, which is that folder or one above it.
    """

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
        """Nothing to do: the app finds the file by its name."""

    def save_file_list(self, file_list: FileList) -> None:
        """Nothing to do: the app does not read hf's file lists."""

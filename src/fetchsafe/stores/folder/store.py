"""Reads a plain folder, and tells where one model ends and the next begins."""

import os
import posixpath
from collections.abc import Callable, Collection, Sequence

from fetchsafe.core.model import Entry, RepoId
from fetchsafe.formats.base import Problem
from fetchsafe.names.paths import STATE_FOLDER
from fetchsafe.names.quants import is_gguf, is_quant_name
from fetchsafe.names.roles import role_of
from fetchsafe.stores import disk, hf_files, kinds, leftovers, writers
from fetchsafe.stores.destination import Destination
from fetchsafe.stores.folder import notes
from fetchsafe.stores.folder.destination import ARIA2_SUFFIX, folder_destination
from fetchsafe.stores.hf_cache.layout import is_cached_repo
from fetchsafe.stores.scan import CORRUPT_FILE_LIST, SaveFileList, Scan, StoreFault, look_at, unreadable
from fetchsafe.stores.single_file import FileNote, notes_in
from fetchsafe.stores.state.records import recorded_commits
from fetchsafe.stores.store import IsCorrupt, Label, Listed, leftover_faults

MODEL_CONFIGS = ("config.json", "model_index.json", "modules.json", "adapter_config.json")
_NOT_CONTENT = (".git", "lost+found", STATE_FOLDER, notes.HFD_FOLDER)


def has_model_config(folder: str) -> bool:
    return any(os.path.isfile(disk.under(folder, name)) for name in MODEL_CONFIGS)


def is_whole_folder_one_model(folder: str, *, has_notes: bool) -> bool:
    """Whether all that lies below a folder is part of its model. A config that was downloaded alone makes no model."""
    if not (has_notes and has_model_config(folder)):
        return has_model_config(folder)
    return any(role_of(name) == "weights" or name in MODEL_CONFIGS[1:] for name in disk.readable_names_in(folder))


def is_model(folder: str) -> bool:
    """Whether a subfolder is a model of its own. One that is named for a GGUF quant is a part of its parent."""
    if has_model_config(folder):
        return True
    names = disk.readable_names_in(folder)
    if any(role_of(name) == "weights" for name in names):
        return not (is_quant_name(os.path.basename(folder)) and any(map(is_gguf, names)))
    quants = (disk.under(folder, name) for name in names if is_quant_name(name))
    return any(is_gguf(name) for quant in quants for name in disk.readable_names_in(quant))


class Folder:
    """A `Store` with one scan. `only` is the one file or subfolder of `root` to look at.

    With `is_one_model`, subfolders that have notes or weights of their own are taken for parts of this one.
    `is_store` tells another app's folder, which a tree leaves to its own kind of store.
    """

    def __init__(
        self,
        root: str,
        only: str | None,
        endpoint: str,
        *,
        is_one_model: bool,
        is_store: Callable[[str], bool] = lambda _: False,
        is_named: bool = True,
    ) -> None:
        self._is_store = is_store
        self._root, self._only, self._endpoint, self._is_one_model = disk.long_path(root), only, endpoint, is_one_model
        self.path, self.is_named = disk.plain_path(disk.under(self._root, only)) if only else root, is_named
        self.cache_dir: str | None = None
        self.label: Label | None = None
        self.repo: RepoId | None = None
        self._partials = leftovers.PartialBytes(self._root, None)

    def scan(self) -> list[Scan]:
        root, only = self._root, self._only
        self._partials = leftovers.PartialBytes(root, None)
        was_downloading = writers.is_downloading(root)
        folder_notes = notes.FolderNotes(root, self._endpoint)
        nested: list[str] = []
        if only and not os.path.isdir(disk.under(root, only)):
            found = {name: look_at(disk.under(root, name)) for name in (only, only + ARIA2_SUFFIX)}
        else:
            found = self._walk(folder_notes, nested)
        # A download may have begun during the walk, and recorded files that were not here yet.
        is_downloading = was_downloading or writers.is_downloading(root) or writers.is_git_lfs_running(root)
        files = {name: stat for name, stat in found.items() if isinstance(stat, disk.Stat)}
        token = Problem("token-on-disk", notes.TOKEN_WARNING)
        scan = Scan(
            root,
            files,
            folder_notes,
            disk.under(root, STATE_FOLDER),
            only,
            {name: problem for name, problem in found.items() if isinstance(problem, Problem)},
            is_downloading=is_downloading,
            partials=() if only or is_downloading else tuple(self._abandoned()),
            adopted={} if is_downloading else leftovers.adopted_files(root),
            file_notes=_file_notes(root, files),
            nested=tuple(disk.plain_path(disk.under(root, name)) for name in sorted(nested)),
            left_to_nested=frozenset(name for folder in nested for name in self._fetched_into(folder)),
            faults=(*folder_notes.faults, *(StoreFault(n, token, "note") for n in notes.hfd_files_with_token(root))),
        )
        return [scan]

    def faults(self, listed: Sequence[Listed], is_corrupt: IsCorrupt) -> list[StoreFault]:
        found = [] if self._only else leftover_faults(self._abandoned(), (each.file_list for each in listed))
        for each in listed:
            if each.saved_file_list_flaw and each.file_list:
                name, problem = (
                    f"{hf_files.NOTES_FOLDER}/trees/{each.commit}.json",
                    Problem(CORRUPT_FILE_LIST, each.saved_file_list_flaw),
                )
                found.append(StoreFault(name, problem, "damage", SaveFileList(each.file_list)))
        return found

    def bytes_at_hand(self, entry: Entry) -> int:
        return self._partials.of(entry)

    def destination(self, repo: RepoId, commit: str) -> Destination:
        return folder_destination(self._root, repo, commit)

    def _abandoned(self) -> list[leftovers.Leftover]:
        return [each for each in leftovers.leftovers_in(self._root, None) if each.kind == leftovers.PARTIAL]

    def _walk(self, folder_notes: notes.FolderNotes, nested: list[str]) -> dict[str, disk.Stat | Problem | None]:
        """What is at each name in this model. Subfolders that are other models or stores are added to `nested`."""
        found: dict[str, disk.Stat | Problem | None] = {}
        is_tree = not (self._is_one_model or is_whole_folder_one_model(self._root, has_notes=self._has_notes()))
        # Each folder is queued with the links that were followed to reach it, so that a loop can be seen.
        waiting = [(self._only or "", [self._root])]
        while waiting:
            folder, entered = waiting.pop()
            try:
                with os.scandir(here := disk.under(self._root, folder)) as found_here:
                    items = list(found_here)
            except OSError as error:
                found[folder or "."] = unreadable(error)
                continue
            for item in items:
                name = f"{folder}/{item.name}" if folder else item.name
                if not (item.is_dir(follow_symlinks=False) or (item.is_symlink() and os.path.isdir(item.path))):
                    found[name] = look_at(item.path)
                    continue
                is_hf_home = f"/{name}".endswith(f"/{hf_files.NOTES_FOLDER}")
                # In a user's home it holds the cache, and elsewhere only hf's notes.
                if is_hf_home and is_tree and self._is_store(disk.under(item.path, "hub")):
                    nested.append(f"{name}/hub")
                if is_hf_home or _is_bookkeeping(item.name) or _leads_back(item, [*entered, here]):
                    continue
                is_row = is_tree and (is_model(item.path) or self._is_store(item.path))
                if self._stands_alone(item.path) or (is_row and not folder_notes.are_about(name)):
                    nested.append(name)
                else:
                    waiting.append((name, [*entered, item.path] if item.is_symlink() else entered))
        return found

    def _has_notes(self) -> bool:
        return notes.has_notes(self._root, self._endpoint)

    def _stands_alone(self, path: str) -> bool:
        """Whether a subfolder is a download of its own: a cached repo, or one with notes."""
        return not self._is_one_model and (is_cached_repo(path) or notes.has_notes(path, self._endpoint))

    def _fetched_into(self, subfolder: str) -> list[str]:
        """The files that another download has put into a subfolder, such as a VAE that replaces a pipeline's."""
        folder = disk.under(self._root, subfolder)
        # An absent file is left to the subfolder only if our record there will report it.
        has_record = bool(recorded_commits(disk.under(folder, STATE_FOLDER)))
        names = notes.downloaded_names(folder)
        return [f"{subfolder}/{name}" for name in names if has_record or os.path.lexists(disk.under(folder, name))]


def _is_bookkeeping(subfolder: str) -> bool:
    return subfolder in _NOT_CONTENT or any(subfolder in client.partial_folders for client in kinds.clients())


def _leads_back(item: os.DirEntry[str], entered: list[str]) -> bool:
    """Whether this is a link to a folder that the walk is already inside."""
    return item.is_symlink() and any(disk.is_inside(folder, item.path) for folder in entered)


def _file_notes(root: str, files: Collection[str]) -> dict[str, FileNote]:
    """Our notes on those of the files that were downloaded alone, under a name of the user's."""
    return {
        path: note
        for folder in {posixpath.dirname(name) for name in files}
        for name, note in notes_in(disk.under(root, folder))
        if (path := posixpath.join(folder, name)) in files
    }

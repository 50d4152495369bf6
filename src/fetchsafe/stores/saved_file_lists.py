"""Finding a file list on disk, in our records or in hf's `trees/`."""

import os
from collections.abc import Callable

from fetchsafe.core.model import FileList, RepoId, is_hash
from fetchsafe.names.paths import STATE_FOLDER, is_litter
from fetchsafe.stores import disk, hf_files
from fetchsafe.stores.hf_cache.layout import commit_in_ref, repo_folder, snapshot_folder
from fetchsafe.stores.state.records import Record, usable_record, usable_records


def saved_file_list(
    cache_dir: str, folder_state: str | None, repo: RepoId, revision: str, is_enough: Callable[[Record], bool]
) -> Record | None:
    """The newest saved file list for a revision: from a folder's own records, or else from hf's cache."""

    def fits(record: Record) -> bool:
        file_list = record.file_list
        return repo.is_same(file_list.repo) and is_enough(record) and revision in (file_list.commit, *record.revisions)

    if folder_state and (record := next(filter(fits, usable_records(folder_state)), None)):
        return record
    if not repo.is_on_hub:
        return None
    root = repo_folder(cache_dir, repo)
    state = disk.under(root, STATE_FOLDER)
    if commit := revision if is_hash(revision) else commit_in_ref(root, revision):
        if (record := usable_record(state, commit)) and is_enough(record):
            return record
        if (entries := hf_files.usable_tree(root, commit)) is not None:
            return Record(FileList(repo, commit, entries), None)
        if os.path.isdir(snapshot_folder(root, commit)):
            return None  # any other record is of a commit that the ref has left, or has yet to reach
    return next(filter(fits, usable_records(state)), None)


def files_at_ref(root: str, revision: str, besides: str) -> dict[str, str]:
    """The paths, by name, of the files in the snapshot that a ref names. Empty if its commit is `besides`."""
    commit = None if is_hash(revision) else commit_in_ref(root, revision)
    if commit is None or commit == besides:
        return {}
    items = disk.walk(snapshot_folder(root, commit))
    return {name: item.path for name, item in items if os.path.isfile(item.path) and not is_litter(name)}


def selected_earlier(folder_state: str, repo: RepoId) -> set[str]:
    """The files that a folder holds of this repo, by its records."""
    records = (record for record in usable_records(folder_state) if repo.is_same(record.file_list.repo))
    return {path for record in records for path in record.selected}

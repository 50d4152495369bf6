"""File lists for a `get` without the Hub, where no saved list covers the request."""

import os

from fetchsafe.check.hashes import Wanted
from fetchsafe.core.model import Digest, Entry, FileList, RepoId, is_hash
from fetchsafe.names.paths import STATE_FOLDER, is_safe
from fetchsafe.session import Session
from fetchsafe.sources.protocols import Subset
from fetchsafe.stores import disk
from fetchsafe.stores.hf_cache.destination import CacheDestination
from fetchsafe.stores.hf_cache.layout import blob_linked_by, commit_in_ref, repo_folder
from fetchsafe.stores.state.records import Record, usable_record, usable_records


def finished_lock(cache_dir: str, folder: str | None, repo: RepoId, revision: str) -> Record | None:
    """The record of a finished `get --lock`, if that is what the destination holds under this revision."""
    if folder:
        records = usable_records(disk.under(disk.long_path(folder), STATE_FOLDER))
        record = next((record for record in records if repo.is_same(record.file_list.repo)), None)
    else:
        commit = _cached_commit(cache_dir, repo, revision)
        record = usable_record(disk.under(repo_folder(cache_dir, repo), STATE_FOLDER), commit) if commit else None
    if record and record.locked and not record.file_list.whole:
        return record if revision in (record.file_list.commit, *record.revisions) else None
    return None


def proven_by_blob_names(session: Session, repo: RepoId, revision: str, subset: Subset | None) -> FileList | None:
    """The named files, if the cache has each as a blob whose bytes match its name."""
    commit = _cached_commit(session.settings.cache_dir, repo, revision)
    if not (commit and subset and not subset.folders and all(map(is_safe, subset.names))):
        return None
    cache, entries = CacheDestination(session.settings.cache_dir, repo, commit), {}
    for name in subset.names:
        path = disk.under(cache.folder, name)
        stat = disk.stat_of(path)
        if not (stat and os.path.islink(path) and is_hash(blob := blob_linked_by(path))):
            return None
        entry = entries[name] = Entry(name, stat.size, Digest.of(blob, lfs=len(blob) == 64))
        if not session.hashes.matches(Wanted(path, stat, entry)):
            return None
    return FileList(repo, commit, entries, whole=False)


def _cached_commit(cache_dir: str, repo: RepoId, revision: str) -> str | None:
    if not repo.is_on_hub:
        return None
    return revision if is_hash(revision) else commit_in_ref(repo_folder(cache_dir, repo), revision)

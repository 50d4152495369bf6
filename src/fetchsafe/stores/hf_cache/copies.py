"""Finds the files of a cached repo that should be links, and became copies when the cache was copied with `cp -rL`."""

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

from fetchsafe.core.model import Digest, Entry, RepoId, is_hash
from fetchsafe.core.units import MIB
from fetchsafe.stores import disk
from fetchsafe.stores.hf_cache import layout
from fetchsafe.stores.hf_cache.snapshots import Snapshot


class LostLink(NamedTuple):
    """A file that can be a link to `target`, if both prove to be `entry`."""

    path: str
    target: str
    entry: Entry
    fetched_at: float


def lost_links(cache_dir: str, repo: RepoId) -> list[LostLink]:
    """The copies in snapshots, and then the blobs that are copies from the cross-repo store. Raises OSError."""
    commits = filter(is_hash, layout.snapshot_names(layout.repo_folder(cache_dir, repo)))
    snapshots = [each for commit in commits if not os.path.islink((each := Snapshot(cache_dir, repo, commit)).folder)]
    in_snapshots = [link for snapshot in snapshots for link in _in_snapshot(snapshot)]
    in_blobs = {link.path: link for snapshot in snapshots for link in _in_blobs(snapshot)}
    return [*in_snapshots, *in_blobs.values()]


def _in_snapshot(snapshot: Snapshot) -> Iterator[LostLink]:
    """A name that no file list has gives a candidate for each blob of its size that the snapshot does not link to."""
    copies = {name: stat.size for name, item in snapshot.items.items() if (stat := _stat_of_copy(item.path))}
    file_list, unlinked = snapshot.file_list, _unlinked_by_size(snapshot) if copies else {}
    for name, size in copies.items():
        if file_list and (file_list.whole or name in file_list.entries):
            entries = [file_list.entries[name]] if name in file_list.entries else []
        else:
            entries = [Entry(name, size, digest) for digest in unlinked.get(size, ())]
        for entry in entries:
            blob = layout.blob_path(snapshot.root, entry.digest.hex)
            yield LostLink(snapshot.items[name].path, blob, entry, snapshot.fetched_at)


def _unlinked_by_size(snapshot: Snapshot) -> dict[int, list[Digest]]:
    found: dict[int, list[Digest]] = {}
    for name in set(filter(is_hash, disk.names_in(layout.blobs_folder(snapshot.root)))) - set(snapshot.links.values()):
        if stat := disk.stat_of(layout.blob_path(snapshot.root, name)):
            found.setdefault(stat.size, []).append(Digest.from_blob_name(name))
    return found


def _in_blobs(snapshot: Snapshot) -> Iterator[LostLink]:
    """Only a blob that the shared file's `.refs` lists, since hf prunes a shared file whose links it does not know."""
    has_shared_store = os.path.isdir(disk.under(snapshot.cache_dir, "blobs"))
    for entry in snapshot.file_list.entries.values() if has_shared_store and snapshot.file_list else ():
        if entry.xet_hash and _stat_of_copy(blob := layout.blob_path(snapshot.root, entry.digest.hex)):
            shared, name = layout.shared_blob_path(snapshot.cache_dir, entry.xet_hash), entry.digest.hex
            with contextlib.suppress(ValueError):
                referrers = (disk.read_small(shared + ".refs", MIB) or b"").decode().split()
                if f"{snapshot.repo.cache_folder}/blobs/{name}" in referrers:
                    yield LostLink(blob, shared, entry, snapshot.fetched_at)


def _stat_of_copy(path: str) -> disk.Stat | None:
    return None if os.path.islink(path) else disk.stat_of(path)

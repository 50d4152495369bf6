"""Removing a snapshot from hf's cache, with the blobs that only it uses. old_revisions.py says which snapshots may go.

`plan_removals` reads only the repo's own folder. Before `Removal.carry_out`, pass the plans through `with_links_from`,
and have each of `Removal.contents` verified: a blob may have been edited through its link.
"""

import contextlib
import errno
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from fetchsafe.core.model import Digest, Entry, FileList, RepoId
from fetchsafe.names.paths import STATE_FOLDER, is_litter
from fetchsafe.stores import aside, disk, gate, hf_files, writers
from fetchsafe.stores.hf_cache import layout
from fetchsafe.stores.hf_cache.destination import CacheDestination, is_link_to_a_blob
from fetchsafe.stores.hf_cache.pulled import mark_path
from fetchsafe.stores.leftovers import links_in, place_of, space_taken, way_from
from fetchsafe.stores.state.records import Record, record_path, usable_record


class Snapshot:
    """One commit's folder in a cached repo. Each fact is read when it is first asked for, and may raise OSError."""

    def __init__(self, cache_dir: str, repo: RepoId, commit: str) -> None:
        self.cache_dir, self.repo, self.commit = disk.long_path(cache_dir), repo, commit
        self.root = layout.repo_folder(cache_dir, repo)
        self.folder = layout.snapshot_folder(self.root, commit)

    @cached_property
    def items(self) -> dict[str, os.DirEntry[str]]:
        return dict(disk.walk(self.folder))

    @cached_property
    def links(self) -> dict[str, str]:
        """The name of the blob that each link points to."""
        return {name: layout.blob_linked_by(item.path) for name, item in self.items.items() if item.is_symlink()}

    @cached_property
    def record(self) -> Record | None:
        return usable_record(disk.under(self.root, STATE_FOLDER), self.commit)

    @cached_property
    def file_list(self) -> FileList | None:
        """The fullest file list that is saved for the commit."""
        ours = self.record.file_list if self.record else None
        entries = None if ours and ours.whole else hf_files.usable_tree(self.root, self.commit)
        return ours if entries is None else FileList(self.repo, self.commit, entries)

    @cached_property
    def names(self) -> list[str]:
        return [name for name in self.items if name in self.links or not is_litter(name)]

    @cached_property
    def fetched_at(self) -> float:
        """The earliest date of its folder, links and record. A repair or a copy renews some of them."""
        dates = [self.items[name].stat(follow_symlinks=False).st_mtime for name in self.links]
        return min([os.stat(self.folder).st_mtime, *dates, *([self.record.updated] if self.record else [])])

    @property
    def has_copies(self) -> bool:
        """Whether it holds files in place of links."""
        return len(self.names) > len(self.links)

    def blobs_wanted(self, file_list: FileList | None = None) -> set[str]:
        """The blobs that it links to, and those that it lists: an older hf linked to them from a `local_dir` alone."""
        entries = listed.entries.values() if (listed := file_list or self.file_list) else ()
        return {*self.links.values(), *(entry.digest.hex for entry in entries)}


class Content(NamedTuple):
    """A file that is lost with a snapshot, as it was found, and what it is if no one has changed it."""

    path: str
    stat: disk.Stat
    entry: Entry


@dataclass(eq=False)
class Blob:
    """A file of the cache that snapshots link to. It may go once all its `links` have gone."""

    path: str
    stat: disk.Stat | None
    size: int
    links: set[str] = field(default_factory=set)


@dataclass(eq=False)
class Removal:
    """The plan for one snapshot. Plans that are made together share their `Blob` objects."""

    snapshot: Snapshot
    kept_because: str | None = None
    contents: list[Content] = field(default_factory=list)
    blobs: list[Blob] = field(default_factory=list)
    """A repo's blob comes before the file in the cross-repo store that it links to."""
    hard_linked: set[disk.Stat] = field(default_factory=set)
    """The contents that had several names."""

    @property
    def shares_with_other_repos(self) -> bool:
        return any(not blob.path.startswith(disk.under(self.snapshot.root, "")) for blob in self.blobs)

    def carry_out(self) -> int:
        """Remove the snapshot, its notes and then its blobs. Returns the bytes freed. Raises gate.Refused."""
        snapshot, copies = self.snapshot, self._copies()
        if self.kept_because or not self._is_as_found(snapshot.folder):
            raise gate.Refused(errno.EBUSY, self.kept_because or "it has changed or is in use", snapshot.folder)
        freed = sum(map(space_freed, copies))
        folder = self._move_out_of_reach()
        for name in snapshot.items:
            path, stat = disk.under(folder, name), copies.get(snapshot.items[name].path)
            gate.give_up(path, self._is_unwritten(stat) if stat else _is_link_or_litter)
        _remove_empty_folders(folder)
        if folder != snapshot.folder:
            aside.remove_empty_folders(snapshot.root, [folder])
        _remove_notes(snapshot)
        return freed + sum(_remove_blob(snapshot.root, blob, self._is_unwritten(blob.stat)) for blob in self.blobs)

    def _is_unwritten(self, found: disk.Stat | None) -> gate.Proof:
        """Removing one name of a file moves the change time that its other names show, so theirs is not compared."""

        def proof(path: str) -> bool:
            now = disk.stat_of(path) if found in self.hard_linked else None
            return gate.Examined(found._replace(ctime_ns=now.ctime_ns) if found and now else found, "repos-file")(path)

        return proof

    def _copies(self) -> dict[str, disk.Stat]:
        return {each.path: each.stat for each in self.contents if each.path.startswith(self.snapshot.folder)}

    def _is_as_found(self, folder: str) -> bool:
        found = self.snapshot
        now = Snapshot(found.cache_dir, found.repo, found.commit)
        if layout.refs_to(now.root, now.commit) or writers.is_downloading(now.root, now.cache_dir):
            return False
        is_same = now.items.keys() == found.items.keys() and now.links == found.links
        return is_same and all(self._is_unwritten(each.stat)(each.path) for each in self.contents)

    def _move_out_of_reach(self) -> str:
        """One rename, so that a kill leaves no half of a snapshot. On a full disk it may have to stay where it is."""
        snapshot = self.snapshot
        destination = CacheDestination(snapshot.cache_dir, snapshot.repo, snapshot.commit)
        try:
            moved = destination.aside_path(snapshot.commit)
            gate.give_up(snapshot.folder, self._is_as_found, becomes=moved)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EXDEV):
                raise
            return snapshot.folder
        return moved


def plan_removals(
    going: Collection[Snapshot], needed: Collection[str], file_list_of: Callable[[Snapshot], FileList | None]
) -> list[Removal]:
    """Plans for snapshots of one repo. `needed` names the blobs that must stay. Raises OSError.

    `file_list_of` is asked only about a snapshot that holds files in place of links.
    """
    blobs: dict[str, list[Blob]] = {}
    removals = [Removal(snapshot) for snapshot in going]
    for removal in removals:
        snapshot = removal.snapshot
        file_list = file_list_of(snapshot) if snapshot.has_copies else snapshot.file_list
        for name in snapshot.names:
            path, entry = snapshot.items[name].path, _entry_of(snapshot, name, file_list)
            if entry is None:
                removal.kept_because = removal.kept_because or f"{name} is not known to be the repo's"
                continue
            if name not in snapshot.links and (stat := disk.stat_of(path)):
                removal.contents.append(Content(path, stat, entry))
            if (key := entry.digest.hex) not in needed:
                chain = blobs[key] = blobs.get(key) or _chain_of(snapshot, key)
                if chain and chain[0].stat:
                    removal.contents.append(Content(chain[0].path, chain[0].stat, entry))
                for blob in chain:
                    blob.links.add(path)
                removal.blobs += chain
        removal.hard_linked = {each.stat for each in removal.contents if os.stat(each.path).st_nlink > 1}
    return removals


def _entry_of(snapshot: Snapshot, name: str, file_list: FileList | None) -> Entry | None:
    """What the repo has under this name. None if the file, or the link, may be someone's own."""
    listed, path = file_list.entries.get(name) if file_list else None, snapshot.items[name].path
    if name not in snapshot.links:
        return listed if os.path.isfile(path) else None
    if not is_link_to_a_blob(path):
        return None
    if listed or (file_list and file_list.whole):
        return listed if listed and listed.digest.hex == snapshot.links[name] else None
    stat = disk.stat_of(path)
    return Entry(name, stat.size if stat else 0, Digest.from_blob_name(snapshot.links[name]))


def _chain_of(snapshot: Snapshot, key: str) -> list[Blob]:
    """The repo's blob, and the file in the cross-repo store that it may link to."""
    paths = [path] if os.path.lexists(path := layout.blob_path(snapshot.root, key)) else []
    if os.path.islink(path):
        shared = layout.shared_blob_path(snapshot.cache_dir, layout.blob_linked_by(path))
        paths += [shared] if place_of(shared) in way_from(path) else []
    return [Blob(each, disk.stat_of(each), space_freed(each)) for each in paths]


def with_links_from(folders: Iterable[str], removals: list[Removal]) -> list[Removal]:
    """Keeps each snapshot that a link in these folders leads into, or to a blob of. Apps share models in that way.

    A file in the cross-repo store that others link to stays, and keeps no snapshot.
    """
    going = [removal for removal in removals if not removal.kept_because]
    snapshots = {place_of(removal.snapshot.folder): removal for removal in going}
    owners: dict[str, list[tuple[Removal, Blob]]] = {}
    for removal in removals:
        for blob in removal.blobs:
            owners.setdefault(place_of(blob.path), []).append((removal, blob))
    ours = {place_of(path): path for each in removals for blob in each.blobs for path in (blob.path, *blob.links)}
    for link in links_in(folders) if going else ():
        first, *way = way_from(link)
        for place in way:
            needed = [each for each in map(snapshots.get, _with_parents(place)) if each]
            for removal, blob in owners.get(place, ()):
                blob.links.add(ours.get(first, link))
                if first not in ours and blob.path.startswith(disk.under(removal.snapshot.root, "")):
                    needed.append(removal)
            for removal in needed:
                removal.kept_because = removal.kept_because or f"{disk.plain_path(link)} links to it"
    return removals


def _with_parents(path: str) -> Iterator[str]:
    while path != os.path.dirname(path):
        yield path
        path = os.path.dirname(path)


def sizes_of(removals: list[Removal]) -> Mapping[Removal, int]:
    """The bytes that each plan frees, if those that are not kept are carried out in order."""
    sizes, gone, names_gone = dict.fromkeys(removals, 0), set[str](), Counter[tuple[int, int]]()
    for removal in (each for each in removals if not each.kept_because):
        gone.update(item.path for item in removal.snapshot.items.values())
        for path in removal._copies():
            with contextlib.suppress(OSError):
                found = os.stat(path)
                names_gone[found.st_dev, found.st_ino] += 1
                if names_gone[found.st_dev, found.st_ino] >= found.st_nlink:  # snapshots may share it by hard links
                    sizes[removal] += space_taken(path)
        for blob in removal.blobs:
            if blob.path not in gone and blob.links <= gone:
                gone.add(blob.path)
                sizes[removal] += blob.size
    return sizes


def space_freed(path: str) -> int:
    """What removing this name frees: nothing if it is a link, or the file has another name."""
    with contextlib.suppress(OSError):
        return 0 if os.path.islink(path) or os.stat(path).st_nlink > 1 else space_taken(path)
    return 0


def _is_link_or_litter(path: str) -> bool:
    return os.path.islink(path) or is_litter(os.path.basename(path))


def _remove_blob(root: str, blob: Blob, proof: gate.Proof) -> int:
    """Returns the bytes freed. A blob that has to stay is left for `clean --orphans`."""
    name = os.path.basename(blob.path)
    locks = [blob.path + ".lock", *hf_files.blob_locks(root, name)]
    if not os.path.lexists(blob.path) or any(map(os.path.lexists, blob.links)) or any(map(writers.is_held, locks)):
        return 0
    size = space_freed(blob.path)
    try:
        gate.give_up(blob.path, gate.is_link if os.path.islink(blob.path) else proof)
    except gate.Refused:
        return 0
    for note in (blob.path + ".refs", disk.under(root, f"{STATE_FOLDER}/blocks/{name}")):
        gate.give_up(note, gate.is_bookkeeping)
    return size


def _remove_notes(snapshot: Snapshot) -> None:
    root, commit = snapshot.root, snapshot.commit
    markers = disk.under(root, f".no_exist/{commit}")
    notes = [record_path(disk.under(root, STATE_FOLDER), commit), hf_files.tree_path(root, commit)]
    for note in [*notes, mark_path(root, commit), *(item.path for _, item in disk.walk(markers))]:
        gate.give_up(note, gate.is_bookkeeping)
    _remove_empty_folders(markers)


def _remove_empty_folders(top: str) -> None:
    for folder, _ in reversed(list(disk.walk_folders(top))):
        with contextlib.suppress(OSError):
            os.rmdir(folder)

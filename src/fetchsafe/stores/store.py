"""What a check needs from a place that holds files: `Store` for one place, and `StoreKind` for one app's places.

A kind of store is a module that defines `KIND`, and a line in kinds.py.
"""

import functools
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from fetchsafe.core.model import Entry, FileList, RepoId
from fetchsafe.core.units import human_size
from fetchsafe.formats.base import Problem
from fetchsafe.runtime.settings import Settings, absolute
from fetchsafe.stores.destination import Destination
from fetchsafe.stores.disk import Stat
from fetchsafe.stores.leftovers import PARTIAL, Leftover
from fetchsafe.stores.lockfile import Lock, LockedRepo
from fetchsafe.stores.scan import Origin, Scan, StoreFault

IsCorrupt = Callable[[str, Stat, Entry], bool]
"""Tells whether the file at a path is known to differ from an entry."""


@dataclass(frozen=True)
class Statement:
    """What the user says that the files are: `--repo`, `--revision` and `--lock`."""

    repo: RepoId | None = None
    revision: str | None = None
    lock: Lock | None = None
    path: str | None = None
    """The file in the repo, where `--repo` is the URL of one."""

    def pin_for(self, repo: RepoId | None) -> LockedRepo | None:
        """The lock's entry for the stated repo, or else for `repo`. None without a lock."""
        return self.lock.only(self.repo or repo) if self.lock else None


@dataclass(frozen=True)
class Listed:
    """One scan, with the commit, the file list and the selection that a check has found for it."""

    scan: Scan
    commit: str | None
    file_list: FileList | None
    selected: frozenset[str] | None
    saved_file_list_flaw: str | None = None
    """What is wrong with the file list that hf saved for this commit, if anything."""
    locked_revision: str | None = None


class Label(NamedTuple):
    """The name that another app shows for a model."""

    app: str
    model: str


class Store(Protocol):
    """A folder, a file or a cached repo: one row of a report. No method of it writes."""

    path: str
    repo: RepoId | None
    """The repo, if the store's path or manifest tells it."""
    label: Label | None
    """The name to show, if the app has another than the path or the repo."""
    cache_dir: str | None
    """The Hugging Face cache that the store is in, if any."""
    is_named: bool
    """False if the user named a whole cache rather than this store. It may then be empty or still downloading."""

    def scan(self) -> list[Scan]:
        """List what is on disk, with one scan for each snapshot. Raises OSError if nothing can be read."""

    def faults(self, listed: Sequence[Listed], is_corrupt: IsCorrupt) -> list[StoreFault]:
        """What is wrong with the store's layout, and what lies unused, given each scan's commit and file list."""

    def bytes_at_hand(self, entry: Entry) -> int:
        """How many bytes of an absent file are here under another name, such as a partial's."""

    def destination(self, repo: RepoId, commit: str) -> Destination:
        """The destination that a repair of this store writes to."""


class FoundById(NamedTuple):
    """The copies of a repo in the cache of its registry's client."""

    stores: list[Store]
    is_from_other_site: bool
    """Whether a copy would be checked against another site of the registry than the one that the id names."""


@dataclass(frozen=True)
class RegistryClient:
    """How the client of a registry other than the Hub keeps repos on disk: each in a plain folder."""

    folder_for: Callable[[Settings, RepoId, str], str]
    """The folder in the client's cache for a repo and a revision, whether or not it exists."""
    destination: Callable[[str, RepoId, str], Destination]
    """The destination that writes a repo and a commit into a folder, so that the client accepts the files."""
    find_by_id: Callable[[Settings, RepoId, str | None, str | None], FoundById]
    """The cached copies of a repo, given a revision and one path to look at, or None. Raises NotFoundError."""
    find_by_lock: Callable[[Settings, RepoId, str, str | None], Store]
    """The store that `get --lock` fills for a repo and a revision, given one path to look at, or None."""
    find_in_hf_cache: Callable[[str], list[Store]]
    """The client's repos in a folder that is hf's cache as well."""
    read_notes: Callable[[str, Callable[[str], bool]], Origin | None]
    """What the client has noted of a folder's origin, given a test for the files that another downloader fetched."""
    note_files: tuple[str, ...]
    """The names of the notes that it leaves at the top of a folder."""
    partial_folders: tuple[str, ...]
    """The names of the subfolders that it keeps unfinished files in."""
    is_partial_name: Callable[[str], bool]
    """Whether it gives this name to an unfinished file that lies among the finished ones."""


@dataclass(frozen=True)
class StoreKind:
    """One app's way of keeping models. The defaults suit a plain tree of folders."""

    usual_places: Callable[[Settings], list[str]]
    """The folders that `--all` looks in. They need not exist."""
    stores_at: Callable[[str, Statement], list[Store] | None] = lambda path, statement: None
    """The stores that a path names, or None if the path is not of this kind."""
    files_by_digest: Callable[[str], Iterable[tuple[str, str]]] | None = None
    """The digest that the app has noted for each file in a folder, and its path. Otherwise copies are found by name."""
    partials: Callable[[str], list[Leftover]] = lambda folder: []
    """The app's own abandoned partials in a folder, for `clean`. Empty for a folder of another kind."""
    orphans: Callable[[str], list[Leftover]] = lambda folder: []
    """The blobs in a folder that no model uses, for `clean`. Empty for a folder of another kind."""
    repo_at: Callable[[list[str]], RepoId | None] | None = None
    """The repo that the app keeps in a plain folder, from the parts of its path below one of the usual places."""
    client: RegistryClient | None = None
    """Set if the app is the client of a registry other than the Hub."""
    app: str | None = None
    """The app's name, where its stores are plain folders, which have no label to tell it."""


def leftover_faults(found: Sequence[Leftover], file_lists: Iterable[FileList | None]) -> list[StoreFault]:
    """A note for each leftover. The file lists tell which file a partial was for."""
    entries = (entry for file_list in file_lists if file_list for entry in file_list.entries.values())
    keys = {each.key for each in found if each.kind == PARTIAL}
    names: dict[str | None, str] = (
        {e.digest.hex: f" of {e.path}" for e in entries if e.digest.hex in keys} if keys else {}
    )
    return [
        StoreFault(
            each.name, Problem(each.kind, human_size(each.size) + names.get(each.key, "")), "note", size=each.size
        )
        for each in found
        if not each.stretches_of  # every repair leaves such notes
    ]


def place_in(variable: str) -> str | None:
    """The absolute path in an environment variable, or None if that is empty."""
    value = os.environ.get(variable, "").strip().strip("\"'")
    return absolute(value) if value else None


@functools.lru_cache(maxsize=16)  # each kind of store asks in turn
def ancestors(path: str) -> Sequence[tuple[str, list[str]]]:
    """The path and each folder above it, with the names that lead back down. The caller must not change them."""
    found: list[tuple[str, list[str]]] = [(path, [])]
    while (split := os.path.split(path))[0] != path:
        path, name = split
        found.append((path, [name, *found[-1][1]]))
    return found

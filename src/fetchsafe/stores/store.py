"""What a check needs from a place that holds files. A kind of store is one package, and one line in `kinds.py`."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from fetchsafe.core.model import Entry, FileList, RepoId
from fetchsafe.runtime.settings import Settings, absolute
from fetchsafe.stores.destination import Destination
from fetchsafe.stores.disk import Stat
from fetchsafe.stores.leftovers import Leftover
from fetchsafe.stores.lockfile import Lock, LockedRepo
from fetchsafe.stores.scan import Scan, StoreFault

IsCorrupt = Callable[[str, Stat, Entry], bool]
"""Whether the file at a path is shown to differ from an entry."""


@dataclass(frozen=True)
class Statement:
    """What the user says that the files are: `--repo`, `--revision` and `--lock`."""

    repo: RepoId | None = None
    revision: str | None = None
    lock: Lock | None = None
    path: str | None = None
    """The file in the repo, where `--repo` is the URL of one."""

    def pin_for(self, repo: RepoId | None) -> LockedRepo | None:
        return self.lock.only(self.repo or repo) if self.lock else None


@dataclass(frozen=True)
class Listed:
    """One scan, with what it has turned out to be."""

    scan: Scan
    commit: str | None
    file_list: FileList | None
    selected: frozenset[str] | None
    saved_file_list_flaw: str | None = None
    locked_revision: str | None = None


class Label(NamedTuple):
    """Another app's name for a model."""

    app: str
    model: str


class Store(Protocol):
    """One row of a report: a folder, a file or a cached repo. Nothing here writes."""

    path: str
    repo: RepoId | None
    """Where the path itself tells it."""
    label: Label | None
    """What people call it, where neither the path nor the repo says that."""
    cache_dir: str | None
    """The cache that it is a part of."""
    is_named: bool
    """False if it was merely met in a look through a whole cache, where it may be empty or still downloading."""

    def scan(self) -> list[Scan]:
        """Raises OSError if nothing can be read."""

    def faults(self, listed: Sequence[Listed], is_corrupt: IsCorrupt) -> list[StoreFault]:
        """What is wrong with the layout, and what lies about unused, now that the scans are identified."""

    def bytes_at_hand(self, entry: Entry) -> int:
        """How much of an absent file is here under other names, such as a partial's."""

    def destination(self, repo: RepoId, commit: str) -> Destination: ...


@dataclass(frozen=True)
class StoreKind:
    """One app's way of keeping models. The defaults suit a plain tree of folders."""

    usual_places: Callable[[Settings], list[str]]
    """Where `--all` looks. They need not exist."""
    stores_at: Callable[[str, Statement], list[Store] | None] = lambda path, statement: None
    """None if the path is not of this kind."""
    files_by_digest: Callable[[str], Iterable[tuple[str, str]]] | None = None
    """The digest and the path of each file at a place, on the app's word. Without it, copies are sought by name."""
    partials: Callable[[str], list[Leftover]] = lambda folder: []
    """Abandoned ones of the app's own form. Like `orphans`, it gives nothing for a folder of another kind."""
    orphans: Callable[[str], list[Leftover]] = lambda folder: []
    """Blobs that no model uses."""
    repo_at: Callable[[list[str]], RepoId | None] | None = None
    """The repo that the app keeps in a plain folder, from the names that lead there from one of its usual places."""


def place_in(variable: str) -> str | None:
    """The folder that an environment variable names."""
    value = os.environ.get(variable, "").strip().strip("\"'")
    return absolute(value) if value else None


def ancestors(path: str) -> Iterator[tuple[str, list[str]]]:
    """The path and each folder above it, with the names that lead back down."""
    below: list[str] = []
    while True:
        yield path, below
        parent, name = os.path.split(path)
        if parent == path:
            return
        path, below = parent, [name, *below]

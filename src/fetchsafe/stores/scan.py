"""What a check's first step finds in a store: its files, their noted origins, and the faults of its layout."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from typing import TYPE_CHECKING, Protocol

from fetchsafe.core.model import Digest, Entry, FileList, RepoId, is_hash
from fetchsafe.core.report import Severity
from fetchsafe.formats.base import Problem
from fetchsafe.names.roles import role_of
from fetchsafe.stores import disk
from fetchsafe.stores.disk import Stat
from fetchsafe.stores.file_list_json import TooLargeError
from fetchsafe.stores.state.records import Record

if TYPE_CHECKING:
    from fetchsafe.stores.leftovers import Leftover
    from fetchsafe.stores.single_file import FileNote


@dataclass(frozen=True)
class Fetch:
    """Send the file through the download path."""

    is_tested: bool = False
    """The file that is there is replaced only if it proves to be a damaged copy of the right one."""


@dataclass(frozen=True)
class RemoveLink:
    """Remove a link that leads nowhere."""

    path: str


@dataclass(frozen=True)
class WriteNote:
    """Give a bookkeeping file these contents, or with None remove it."""

    path: str
    contents: bytes | None


@dataclass(frozen=True)
class WriteHead:
    """Write into a ref the commit that the endpoint names for it, if that is one of `cached`."""

    path: str
    repo: RepoId
    revision: str
    cached: tuple[str, ...]


@dataclass(frozen=True)
class SaveFileList:
    """Replace a saved file list with the true one."""

    file_list: FileList


@dataclass(frozen=True)
class SetAside:
    """Move a file that nothing needs out of loaders' reach, unless it has changed since."""

    path: str
    name: str
    stat: Stat
    repo: RepoId
    commit: str
    link: str | None = None
    """A link that would be left dangling."""


Remedy = Fetch | RemoveLink | WriteNote | WriteHead | SaveFileList | SetAside


@dataclass(frozen=True)
class StoreFault:
    """Something about a store's own layout, rather than about a file's contents."""

    name: str
    problem: Problem
    severity: Severity
    remedy: Remedy | None = None
    size: int | None = None
    repo: RepoId | None = None
    """Where the store has no one repo."""


IN_PROGRESS = "in-progress"
UNREADABLE = "unreadable"
CORRUPT_FILE_LIST = "corrupt-listing"
NO_SNAPSHOT = "no-snapshot"
DANGLING_LINK = Problem("dangling-link", "the link leads to nothing")
INTERRUPTED_REPAIR = Problem("missing", "its repair was interrupted; what it held is kept for the next repair")


def unreadable(error: OSError) -> Problem:
    kind = "too-large" if isinstance(error, TooLargeError) else UNREADABLE
    return Problem(kind, f"cannot be read: {error.strerror or error}", damage=False)


class Trust(IntEnum):
    """How a file's expected digest is known. A digest that matches verifies the file, however it was found."""

    GUESSED = 0
    """From a folder's name, a file's header, or a digest that the folder shares with another model."""
    STATED = 1
    """From the file list of a repo that the user, a downloader's notes or an app's layout names."""
    SAVED = 2
    """Noted for this very file: in our record, a lock, hf's metadata, a blob's name or an app's manifest."""


@dataclass(frozen=True)
class Origin:
    """What one downloader's notes, a store's layout or the user says about where some files came from."""

    repo: RepoId | None
    commit: str | None = None
    branch: str | None = "main"
    trust: Trust = Trust.STATED
    """For files that have no digest of their own here."""
    file_list: FileList | None = None
    """The commit's file list, where one was saved."""
    is_listed_by_hf: bool = False
    """hf saved `file_list`. It never checks such a file again, so the list may be wrong."""
    digests: Mapping[str, Digest] = field(default_factory=dict)
    """Digests that were saved without sizes."""
    renamed: Mapping[str, Entry] = field(default_factory=dict)
    """The repo's files, by the other names that they were saved under."""
    selected: frozenset[str] | None = None
    """The files that were asked for, if that was noted."""
    selects_all: bool = False
    """Every file of the commit belongs here, as in a git checkout."""
    pending: frozenset[str] = frozenset()
    """The part of `selected` whose download never finished."""
    noted_at: float = 0.0
    revisions: tuple[str, ...] = ()
    """The names that the commit was fetched by."""
    likely_commits: tuple[str, ...] = ()
    """Where the commit is not noted: some that it may be, the likeliest first."""
    is_locked: bool = False
    is_by_user: bool = False
    may_be_uploaded: bool = False
    """The notes may be files of some Hub repo, and then describe its uploader's folder."""
    source: str | None = None
    """The address of the registry that has these files, if that is not the endpoint."""
    endpoint: str | None = None
    """The in-house server that the notes say the files came from. The repo's name goes to no other."""

    @classmethod
    def of_record(cls, record: Record) -> Origin:
        file_list = record.file_list
        return cls(
            file_list.repo,
            file_list.commit,
            next((name for name in record.revisions if not is_hash(name)), None),
            file_list=file_list,
            selected=frozenset(record.selected) or None,
            pending=frozenset(record.pending),
            noted_at=record.updated,
            revisions=tuple(record.revisions),
        )

    def at_named_site(self, named: Iterable[RepoId | None]) -> Origin:
        """This origin, moved to the site of its registry that one of `named` has the same repo on.

        A client that serves two sites does not note which it used. The user or one of our records may tell.
        """
        if self.repo and not self.repo.is_on_hub:
            for repo in filter(None, named):
                is_same_registry = repo.registry_info.name == self.repo.registry_info.name
                if is_same_registry and repo.is_same(replace(self.repo, registry=repo.registry)):
                    return replace(self, repo=repo)
        return self

    def claims(self, name: str) -> bool:
        """Whether this download fetched the file, or set out to."""
        return name in self.digests or name in self.renamed or name in (self.selected or ())

    def trust_in(self, name: str) -> Trust:
        """A download of a few files says nothing of the others that happen to be in the folder."""
        has_saved_digests = self.digests or self.renamed or (self.file_list and self.selected)
        if self.trust is Trust.SAVED or not has_saved_digests:
            return self.trust
        return Trust.SAVED if self.claims(name) else self.trust if self._is_whole_model else Trust.GUESSED

    @cached_property
    def _is_whole_model(self) -> bool:
        roles = {role_of(name) for name in (*self.digests, *(self.selected or ()))}
        return "index" in roles or roles >= {"config", "weights"}


class Notes(Protocol):
    """The origins that downloaders have noted in a folder. Each is read when it is first asked for."""

    @property
    def records(self) -> tuple[Origin, ...]:
        """Ours, the newest first."""

    @property
    def by_hf(self) -> tuple[Origin, ...]:
        """One for each commit, the newest first. hf notes a commit and a digest for each file, and never the repo."""

    @property
    def by_others(self) -> tuple[Origin, ...]: ...


@dataclass(frozen=True)
class Scan:
    """One folder or snapshot as it is."""

    folder: str
    files: Mapping[str, disk.Stat]
    origin: Origin | Notes
    """An Origin where the store itself tells the repo and the commit."""
    state: str
    """Where our block sums for these files are."""
    only: str | None = None
    """The one file or subfolder that was asked about."""
    flawed: Mapping[str, Problem] = field(default_factory=dict)
    """Names whose fault is known without reading them, such as dangling links."""
    links: Mapping[str, str] = field(default_factory=dict)
    """The name of the blob that each link points to, where blobs are named by their digests."""
    is_content_addressed: bool = False
    """The store names its files by their digests, so it is no place to save other weights."""
    blobs: frozenset[str] = frozenset()
    """The names of the blobs that the snapshot could link to."""
    unused_blobs: frozenset[str] = frozenset()
    wants_file_list: bool = False
    """The store was asked about by name, or shows signs that only a file list can settle."""
    is_downloading: bool = False
    partials: tuple[Leftover, ...] = ()
    """Of downloads that were begun and abandoned."""
    adopted: Mapping[str, str] = field(default_factory=dict)
    """Files that have left their places to become partials, each with the digest that it is to have."""
    file_notes: Mapping[str, FileNote] = field(default_factory=dict)
    """Our notes on single files that are here."""
    nested: tuple[str, ...] = ()
    """Subfolders that are downloads or models of their own, and are left out."""
    left_to_nested: frozenset[str] = frozenset()
    """The files that those downloads have fetched."""
    faults: tuple[StoreFault, ...] = ()

    @classmethod
    def of_names(cls, folder: str, names: Iterable[str], origin: Origin, state: str, only: str | None) -> Scan:
        """For a folder that several models share."""
        found = {name: look_at(disk.under(folder, name)) for name in names}
        files = {name: stat for name, stat in found.items() if isinstance(stat, disk.Stat)}
        flawed = {name: problem for name, problem in found.items() if isinstance(problem, Problem)}
        return cls(folder, files, origin, state, only, flawed)

    def path(self, name: str) -> str:
        return disk.under(self.folder, name)

    def covers(self, name: str) -> bool:
        return self.only is None or name == self.only or name.startswith(self.only + "/")


def look_at(path: str) -> disk.Stat | Problem | None:
    """A regular file's stat, or what is wrong with the name. None for anything else."""
    try:
        stat = disk.stat_of(path)
        return DANGLING_LINK if stat is None and os.path.islink(path) and not os.path.exists(path) else stat
    except OSError as error:
        return unreadable(error)

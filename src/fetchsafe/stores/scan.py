"""The values that a store gives to a check.

A `Scan` is the files of one folder, an `Origin` is what someone has noted about where they came from, and a
`StoreFault` is a fault of the store's layout, with the `Remedy` that a repair would apply.
"""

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
from fetchsafe.runtime import portable
from fetchsafe.stores import disk
from fetchsafe.stores.disk import Stat
from fetchsafe.stores.json_files import TooLargeError
from fetchsafe.stores.state.records import Asked, Record

if TYPE_CHECKING:
    from fetchsafe.stores.leftovers import Leftover
    from fetchsafe.stores.single_file import FileNote

IN_PROGRESS = "in-progress"
UNREADABLE = "unreadable"
CORRUPT_FILE_LIST = "corrupt-listing"
NO_SNAPSHOT = "no-snapshot"
DANGLING_LINK = Problem("dangling-link", "the link leads to nothing")
_BLOCKED_LINK = Problem(UNREADABLE, "Windows will not follow this link; get puts the file in its place", damage=False)
INTERRUPTED_REPAIR = Problem("missing", "its repair was interrupted; what it held is kept for the next repair")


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
    """The trust in the digests of files that this origin has no saved digest for."""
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
    asked: Asked = field(default_factory=Asked)
    likely_commits: tuple[str, ...] = ()
    """If `commit` is not known: the commits that it may be, the likeliest first."""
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
        """The origin that one of our own records states."""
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
            asked=record.asked,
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
        """How far to trust this origin's digest for a file.

        A download of a few files says nothing of the others that happen to be in the folder.
        """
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
        """The origins in our own records, the newest first."""

    @property
    def by_hf(self) -> tuple[Origin, ...]:
        """The origins in hf's metadata, one for each commit, the newest first. hf never notes the repo."""

    @property
    def by_others(self) -> tuple[Origin, ...]:
        """The origins that git, hfd, text-generation-webui and other registries' clients have noted."""


@dataclass(frozen=True)
class Scan:
    """What is on disk in one folder or snapshot. Making one needs no network and no hashing."""

    folder: str
    files: Mapping[str, disk.Stat]
    origin: Origin | Notes
    """An `Origin` if the store itself tells the repo and the commit, and otherwise the folder's notes."""
    state: str
    """The `.fetchsafe/` that has our stamps and block sums for these files."""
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
    is_pulled: bool = False
    """`serve --pull` fetches and removes this snapshot's files one by one."""
    partials: tuple[Leftover, ...] = ()
    """The partials of downloads that were begun and abandoned."""
    adopted: Mapping[str, str] = field(default_factory=dict)
    """Files that a repair has renamed to be its partials, each with the digest that it is to have."""
    file_notes: Mapping[str, FileNote] = field(default_factory=dict)
    """Our notes on single files that are here."""
    nested: tuple[str, ...] = ()
    """Subfolders that are downloads or models of their own, and are left out."""
    left_to_nested: frozenset[str] = frozenset()
    """The files that the downloads into `nested` have fetched."""
    faults: tuple[StoreFault, ...] = ()
    staged: Mapping[str, str] = field(default_factory=dict)
    """The paths of an update's files, which have yet to get their names."""

    @classmethod
    def of_names(cls, folder: str, names: Iterable[str], origin: Origin, state: str, only: str | None) -> Scan:
        """A scan of only these names, for a folder that several models share."""
        found = {name: look_at(disk.under(folder, name)) for name in names}
        files = {name: stat for name, stat in found.items() if isinstance(stat, disk.Stat)}
        flawed = {name: problem for name, problem in found.items() if isinstance(problem, Problem)}
        return cls(folder, files, origin, state, only, flawed)

    def path(self, name: str) -> str:
        return self.staged.get(name) or disk.under(self.folder, name)

    def covers(self, name: str) -> bool:
        """Whether the file is in the part of the folder that was asked about."""
        return self.only is None or name == self.only or name.startswith(self.only + "/")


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
    """A finding about a store's layout, such as a bad ref, rather than about a file's contents."""

    name: str
    problem: Problem
    severity: Severity
    remedy: Remedy | None = None
    size: int | None = None
    repo: RepoId | None = None
    """The repo that it concerns, in a store that has several."""


def unreadable(error: OSError) -> Problem:
    """The problem to report for a file that could not be read. It does not count as damage."""
    kind = "too-large" if isinstance(error, TooLargeError) else UNREADABLE
    return Problem(kind, f"cannot be read: {error.strerror or error}", damage=False)


def look_at(path: str) -> disk.Stat | Problem | None:
    """A regular file's stat, or the problem if it is a dangling link or unreadable. None for anything else."""
    try:
        stat = disk.stat_of(path)
        if stat is None and os.path.islink(path) and not os.path.exists(path):
            return _BLOCKED_LINK if portable.is_blocked_link(path) else DANGLING_LINK
        return stat
    except OSError as error:
        return unreadable(error)

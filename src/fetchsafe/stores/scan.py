"""What a look at the disk finds: the first of a check's three steps. It takes no network and no hashing."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, Protocol

from fetchsafe.core.model import Digest, Entry, Manifest, RepoId, is_hash
from fetchsafe.formats.base import Problem
from fetchsafe.stores import disk
from fetchsafe.stores.listing_files import TooLargeError
from fetchsafe.stores.state.records import Record

if TYPE_CHECKING:  # `get` needs none of these, and a rerun is mostly imports
    from fetchsafe.stores.leftovers import Leftover
    from fetchsafe.stores.remedies import StoreFault
    from fetchsafe.stores.single_file.notes import FileNote

IN_PROGRESS = "in-progress"
UNREADABLE = "unreadable"
DANGLING_LINK = Problem("dangling-link", "the link leads to nothing")
INTERRUPTED_REPAIR = Problem("missing", "its repair was interrupted; what it held is kept for the next repair")


def unreadable(error: OSError) -> Problem:
    kind = "too-large" if isinstance(error, TooLargeError) else UNREADABLE
    return Problem(kind, f"cannot be read: {error.strerror or error}", damage=False)


@dataclass(frozen=True)
class Origin:
    """One witness's word on where some files came from."""

    witness: Literal[
        "fetchsafe", "lock", "hf", "store", "app", "git", "hfd", "webui", "modelscope", "user", "guess", "nobody"
    ]
    repo: RepoId | None
    commit: str | None = None
    branch: str | None = "main"
    commit_is_hint: bool = False
    """The files may as well be from a later commit."""
    listing: Manifest | None = None
    """The commit's listing, where one was saved."""
    digests: Mapping[str, Digest] = field(default_factory=dict)
    selected: frozenset[str] | None = None
    pending: frozenset[str] = frozenset()
    """The part of `selected` whose download never finished."""
    commits: Mapping[str, str] = field(default_factory=dict)
    """The commit that each file was fetched at, where that is noted file by file."""
    noted_at: float = 0.0
    revisions: tuple[str, ...] = ()
    """The names that the commit was fetched by."""
    likely_commits: tuple[str, ...] = ()
    """Where the commit is not noted: some that it may be."""
    may_be_uploaded: bool = False
    """The notes may be files of some Hub repo, and so tell of its uploader's folder."""
    is_repo_noted: bool = False
    """For the user's word: notes name the same repo, at another commit."""
    source: str | None = None
    """The address of the registry that has these files, if that is not the endpoint."""
    renamed: Mapping[str, Entry] = field(default_factory=dict)
    """The repo's files, by the names that an app has given them."""

    @classmethod
    def of_record(cls, record: Record) -> Origin:
        manifest = record.manifest
        return cls(
            "fetchsafe",
            manifest.repo,
            manifest.commit,
            next((revision for revision in record.revisions if not is_hash(revision)), None),
            listing=manifest,
            selected=frozenset(record.selected),
            pending=frozenset(record.pending),
            noted_at=record.updated,
            revisions=tuple(record.revisions),
        )


class Notes(Protocol):
    """The witnesses in a folder that any tool may have written to. Each is read when it is first asked for."""

    @property
    def records(self) -> tuple[Origin, ...]:
        """Ours, the newest first."""

    @property
    def by_git(self) -> Origin | None: ...

    @property
    def by_hf(self) -> Origin | None:
        """hf notes a commit and a digest for each file, and never the repo."""

    @property
    def by_others(self) -> tuple[Origin, ...]: ...

    def listing_by_hf(self, commit: str) -> Manifest | None: ...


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
    unused_blobs: frozenset[str] = frozenset()
    wants_listing: bool = False
    """The store was asked about by name, or shows signs that only a listing can settle."""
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

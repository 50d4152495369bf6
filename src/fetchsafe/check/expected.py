"""The result of a check's second step, resolve: what each file should be, and how far that can be trusted."""

import posixpath
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from fetchsafe.check.findings import Location
from fetchsafe.check.hashes import Wanted
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import Digest, Entry, FileList, RepoId
from fetchsafe.formats.base import Problem
from fetchsafe.names.quants import is_gguf
from fetchsafe.names.shards import series_of
from fetchsafe.stores.folder import MODEL_CONFIGS
from fetchsafe.stores.scan import Origin, Scan, Trust


@dataclass(frozen=True, eq=False)
class Version:
    """One repo at one commit, as far as either is known."""

    origin: Origin
    """The notes or the statement that led to it."""
    file_list: FileList | None = None
    obstacle: Fault | None = None
    """Why the endpoint gave no file list."""
    selected: frozenset[str] | None = None
    """The files that were asked for, if anyone noted that."""
    other_commits: tuple[FileList, ...] = ()
    """What is known of the same repo at other commits."""
    is_outdated: bool = False
    """The commit was found among the earlier commits of the branch."""
    saved_file_list_flaw: str | None = None
    """What is wrong with the file list that hf saved."""

    @property
    def repo(self) -> RepoId | None:
        return self.origin.repo

    @property
    def commit(self) -> str | None:
        return self.file_list.commit if self.file_list else self.origin.commit

    @property
    def is_listed_whole(self) -> bool:
        return self.file_list is not None and self.file_list.whole

    def entry(self, path: str) -> Entry | None:
        return self.file_list.entries.get(path) if self.file_list else None


class Expected(NamedTuple):
    """What one file should be. `entry.path` is the repo's name for it, which may not be its name here."""

    entry: Entry
    version: Version
    trust: Trust
    required: bool = False
    """The file is missed if it is absent."""
    has_size: bool = True
    """False where only a digest was saved. `entry.size` is then the size on disk."""


def expected_by_digest(scan: Scan, name: str, digest: Digest, version: Version) -> Expected:
    size = scan.files[name].size if name in scan.files else 0
    return Expected(Entry(name, size, digest), version, Trust.SAVED, has_size=False)


@dataclass(frozen=True)
class Model:
    """One folder or snapshot, with what its files should be. Several repos may share a folder."""

    scan: Scan
    versions: tuple[Version, ...] = ()
    """The main repo's version comes first."""
    expected: Mapping[str, Expected] = field(default_factory=dict)
    """What is expected of the files that are here, and of absent ones that are required."""
    unknown: Mapping[str, str] = field(default_factory=dict)
    """Files that have to be verified and have no digest, each with the reason. Any other file is an extra."""
    gap: Problem | None = None
    """Why the whole is not verified, even if each file is."""
    other_model: str | None = None
    """Why the files are not those of the repo that was named. None of them is then compared."""

    @property
    def main(self) -> Version | None:
        return self.versions[0] if self.versions else None

    @property
    def repo(self) -> RepoId | None:
        return next((version.repo for version in self.versions if version.repo), None)

    @cached_property
    def names(self) -> list[str]:
        """The files and broken links that were asked about."""
        return sorted(filter(self.scan.covers, self.scan.files.keys() | self.scan.flawed.keys()))

    @cached_property
    def unnamed_versions(self) -> list[Version]:
        """The versions whose notes give a commit, and no repo."""
        return [version for version in self.versions if not version.repo]

    @cached_property
    def shards_here(self) -> dict[str, list[str]]:
        """The repos' shards that are on the disk, by their series."""
        shards: dict[str, list[str]] = {}
        for name in self.expected:
            if name in self.scan.files and (series := series_of(name)):
                shards.setdefault(series, []).append(name)
        return shards

    def is_extra(self, name: str) -> bool:
        return name not in self.expected and name not in self.unknown

    def location(self, version: Version | None = None) -> Location:
        version = version or self.main
        return Location(self.scan.folder, version.repo, version.commit) if version else Location(self.scan.folder)

    def hashes_wanted(self) -> Iterator[Wanted]:
        for name, expected in self.expected.items():
            stat = self.scan.files.get(name)
            if stat and stat.size == expected.entry.size and self.scan.covers(name):
                yield Wanted(self.scan.path(name), stat, expected.entry)

    def weights_group(self, name: str) -> str:
        """A key that is equal for the weight files of one model.

        All below a model's config are one model. A GGUF, or a file with no config above it, is one with its shards.
        """
        folders = [""]
        for part in name.split("/")[:-1]:
            folders.append(posixpath.join(folders[-1], part))
        for folder in () if is_gguf(name) else folders:
            if any(posixpath.join(folder, config) in self.scan.files for config in MODEL_CONFIGS):
                return folder + "/"
        return series_of(name) or name


def file_list_gap(fault: Fault) -> Problem:
    return Problem(fault.kind, f"the repo's file list could not be fetched: {fault.detail}")

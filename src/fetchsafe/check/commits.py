"""Choosing the commit of one repo that a folder's files are compared with."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from fetchsafe.check.context import Context
from fetchsafe.check.expected import Version
from fetchsafe.check.resolve_stores import WRONG_FILE_LIST
from fetchsafe.check.structure import first_damage, inspect_file
from fetchsafe.core.errors import NotFoundError
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import Entry, FileList, RepoId
from fetchsafe.names.roles import role_of
from fetchsafe.stores import hf_files
from fetchsafe.stores.scan import Origin, Scan

MOST_EARLIER_COMMITS = 12


class _Fit(NamedTuple):
    """How well a folder's files fit one commit."""

    version: Version
    matching: set[str]
    differing: set[str]
    unlisted: set[str]
    """Model and data files that the commit lacks, which may be a sign of another one."""

    @property
    def is_perfect(self) -> bool:
        return not (self.differing or self.unlisted)


@dataclass
class CommitSearch:
    """Tries the commits that notes name, and then, while files differ, the branch's head and its earlier commits."""

    scan: Scan
    names: list[str]
    """The files that may be this repo's."""
    origins: list[Origin]
    """The origins that name the repo, the newest first."""
    context: Context
    may_ask: bool
    is_stated: bool = False
    """The user named the repo or the revision, so its file list is worth waiting for, and a failure is an error."""
    _fits: list[_Fit] = field(default_factory=list)
    _obstacle: Fault | None = None

    def best(self) -> Version:
        for candidate in self._noted():
            if self._try(candidate).is_perfect:
                break
        else:
            if self._fits and self.may_ask:
                self._search_branch()
        if not self._fits:
            return Version(self.origins[0], obstacle=self._obstacle, selected=self._selection(None))
        closest = self._closest()
        version = self._completed(closest.version)
        # If the notes are of an uploader's folder, so is their list of files.
        return replace(version, selected=None) if version.origin.may_be_uploaded and closest.differing else version

    def at_revision(self, repo: RepoId, revision: str) -> Version:
        """The commit that the user names. The noted ones only show which files are no one's work."""
        origin = Origin(repo, None, revision, is_by_user=True)
        saved = next((each.file_list for each in self.origins if each.commit == revision and each.file_list), None)
        file_list = saved or self._file_list(origin, revision)
        if file_list is None:
            return Version(origin, obstacle=self._obstacle)
        if self._try(Version(replace(origin, commit=file_list.commit), file_list)).differing:
            self.is_stated = False
            for candidate in self._noted():
                self._try(candidate)
        return self._completed(self._fits[0].version)

    def _noted(self) -> Iterator[Version]:
        """Of the downloads that saved digests, only the last one and our last record count. Others left only files."""
        dated = [origin for origin in self.origins if origin.commit and (origin.digests or origin.file_list)]
        last_record = next((origin for origin in dated if not origin.digests), None)
        superseded = {id(origin) for origin in dated[1:] if origin is not last_record}
        for origin in self.origins:
            if id(origin) not in superseded:
                yield from [self._saved(origin)] if origin.file_list else self._fetched(origin)

    def _fetched(self, origin: Origin) -> Iterator[Version]:
        """The noted commit's file list, and the branch's where no commit is noted or the repo lacks that one."""
        commit = origin.commit or next(iter(origin.likely_commits), None)
        if commit and (file_list := self._file_list(origin, commit, may_be_gone=True)):
            yield Version(origin, file_list)
        elif origin.commit and origin.repo:
            is_gone = self._obstacle is not None and self._obstacle.kind == "no-revision"
            if not is_gone or (origin.digests and not self.is_stated):
                return
            # The history was rewritten, or it is a commit of the user's own in a git clone, on a branch of theirs.
            origin = replace(origin, commit=None, branch=origin.repo.default_branch, selects_all=False)
        if origin.repo and not origin.commit:
            branch = origin.branch or origin.repo.default_branch
            yield from (Version(origin, each) for each in [self._file_list(origin, branch)] if each)

    def _saved(self, origin: Origin) -> Version:
        """A saved file list, or the endpoint's in its place if ours is only a part or hf's is in doubt."""
        saved = Version(origin, origin.file_list)
        assert origin.file_list
        if origin.file_list.whole:
            needs_more = origin.is_listed_by_hf and bool(self._fit(saved).differing)
        else:
            needs_more = not all(map(saved.entry, self.names))
        if not (needs_more and origin.repo and self.may_ask):
            return saved
        with contextlib.suppress(Fault):
            file_list = self.context.catalog.file_list(origin.repo, origin.file_list.commit, branch=origin.branch)
            is_wrong = origin.is_listed_by_hf and not hf_files.same_files(origin.file_list.entries, file_list.entries)
            return Version(origin, file_list, saved_file_list_flaw=WRONG_FILE_LIST if is_wrong else None)
        return saved

    def _file_list(self, origin: Origin, revision: str, *, may_be_gone: bool = False) -> FileList | None:
        if not (origin.repo and self.may_ask):
            return None
        catalog = self.context.catalog
        try:
            return catalog.file_list(origin.repo, revision, patient=self.is_stated, branch=origin.branch)
        except Fault as fault:
            is_excused = catalog.unavailable_for(origin.repo) or (may_be_gone and fault.error is NotFoundError)
            if self.is_stated and not (is_excused or self._fits):
                raise
            self._obstacle = fault
            return None

    def _search_branch(self) -> None:
        """Any tool may have updated the folder and left no note, and some tools note no commit at all."""
        origin, catalog = self._closest().version.origin, self.context.catalog
        if not origin.repo or self.context.quick or not self._has_sound_misfit(self._closest(), or_unlisted=True):
            return
        branch = origin.branch or origin.repo.default_branch
        is_head_tried = any(not fit.version.origin.commit for fit in self._fits)
        if not is_head_tried and (head := catalog.head(origin.repo, branch)):
            self._try_commit(origin, head, is_outdated=False)
        if origin.commit or not self._has_sound_misfit(self._closest()):
            return
        for commit in [*origin.likely_commits, *catalog.history(origin.repo, branch)][: MOST_EARLIER_COMMITS + 1]:
            self._try_commit(origin, commit, is_outdated=True)
            if not self._has_sound_misfit(self._closest()):
                return

    def _try_commit(self, origin: Origin, commit: str, *, is_outdated: bool) -> None:
        if origin.repo and all(fit.version.commit != commit for fit in self._fits):
            with contextlib.suppress(Fault):
                file_list = self.context.catalog.file_list(origin.repo, commit, branch=origin.branch)
                self._try(Version(origin, file_list, is_outdated=is_outdated))

    def _try(self, version: Version) -> _Fit:
        self._fits.append(fit := self._fit(version))
        return fit

    def _fit(self, version: Version) -> _Fit:
        listed = {name: entry for name in self.names if (entry := version.entry(name))}
        matching = self.context.fitting(self.scan, listed)
        # Where no commit was noted, any file that this one lacks may be from a later one.
        is_guess = version.origin.commit is None and bool(version.origin.likely_commits)
        unlisted = {name for name in self.names if name not in listed and (is_guess or role_of(name) != "other")}
        return _Fit(version, matching, listed.keys() - matching, unlisted)

    def _closest(self) -> _Fit:
        """The last download's commit if no file contradicts it, or else the one that most bytes match."""
        first = self._fits[0]
        if first.version.origin.commit and first.matching and not first.differing and not self._fits[-1].is_perfect:
            return first

        def closeness(fit: _Fit) -> tuple[int, int]:
            return sum(self.scan.files[name].size + 1 for name in fit.matching), -len(fit.unlisted)

        return max(self._fits, key=closeness)

    def _has_sound_misfit(self, fit: _Fit, *, or_unlisted: bool = False) -> bool:
        """A broken file is no reason to look for another commit. Unlisted weights are, if there are no others."""
        has_weights = any(role_of(name) == "weights" for name in fit.matching | fit.differing)
        unlisted = [name for name in fit.unlisted if role_of(name) == "weights"]
        if or_unlisted and unlisted:
            return True
        misfits = [name for name in (*fit.differing, *([] if has_weights else unlisted)) if self.scan.files[name].size]
        return any(not first_damage(inspect_file(name, self.scan.path(name), self.context.monitor)) for name in misfits)

    def _completed(self, version: Version) -> Version:
        """The version, with its selection and all that is known of the repo's other commits."""
        known = [fit.version.file_list for fit in self._fits] + [origin.file_list for origin in self.origins]
        for origin in self.origins:
            if origin.commit and origin.repo and not origin.file_list:
                here = origin.digests.keys() & self.scan.files.keys()
                entries = {name: Entry(name, self.scan.files[name].size, origin.digests[name]) for name in here}
                known.append(FileList(origin.repo, origin.commit, entries, whole=False))
        others = tuple(file_list for file_list in known if file_list and file_list.commit != version.commit)
        return replace(version, selected=self._selection(version.file_list), other_commits=others)

    def _selection(self, file_list: FileList | None) -> frozenset[str] | None:
        """The selection of the last download that noted one."""
        for origin in self.origins:
            if origin.selects_all and file_list and file_list.commit == origin.commit:
                return frozenset(file_list.entries)
            if origin.selected:
                return origin.selected.intersection(file_list.entries) if file_list else origin.selected
        return None

"""What a target names: a folder, a file, a path inside a cache, a whole cache, or a cached repo's id."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from fetchsafe.check.cache_scan import cache_at, cached_repos
from fetchsafe.check.hashes import Wanted
from fetchsafe.check.place import Place
from fetchsafe.check.subject import Subject
from fetchsafe.commands.cache_places import Scope, read_cached_repo
from fetchsafe.commands.folder_places import Claim, FolderReader
from fetchsafe.commands.session import Session
from fetchsafe.core.errors import NotFoundError, UsageError
from fetchsafe.core.model import Manifest, RepoId, is_hash
from fetchsafe.core.text import decode_text, shell_word
from fetchsafe.names.reference import parse_reference
from fetchsafe.runtime.settings import absolute
from fetchsafe.stores import disk
from fetchsafe.stores.folder import origins
from fetchsafe.stores.folder.destination import ARIA2_SUFFIX
from fetchsafe.stores.hf_cache.layout import is_cached_repo, read_ref, repo_folder
from fetchsafe.stores.leftovers import adopted_files
from fetchsafe.stores.lockfile import Lock

Reading = Callable[[], list[Place]]
"""Reads the places afresh each time, so that a repair can look again."""


@dataclass(frozen=True)
class Targets:
    session: Session
    claim: Claim
    quick: bool
    repo_type: str | None = None
    lock: Lock | None = None

    def whole_cache(self, cache_dir: str) -> Iterator[Reading]:
        if self.lock:
            for pin in self.lock.matching(self.claim.repo):
                yield self._cached(cache_dir, pin.manifest.repo, Scope())
            return
        for repo in cached_repos(cache_dir):
            yield self._cached(cache_dir, repo, Scope())

    def named(self, target: str) -> Iterator[Reading]:
        path = absolute(target)
        if not os.path.lexists(path) and os.path.lexists(stripped := absolute(target.strip() or target)):
            path = stripped
        if not (os.path.lexists(path) or _is_on_its_way(path)):
            yield self._by_id(target)
        elif reading := self._inside_cache(path):
            yield reading
        elif cache_dir := cache_at(path):
            yield from self.whole_cache(cache_dir)
        else:
            yield partial(self._folder, path)

    def _cached(self, cache_dir: str, repo: RepoId, scope: Scope) -> Reading:
        if self.claim.repo and not (self.lock or repo.is_same(self.claim.repo)):
            raise UsageError(f"this is the cache's copy of {repo}, not of {self.claim.repo}", "drop --repo")
        if self.lock:
            pin = self.lock.only(self.claim.repo or repo)
            locked = pin.manifest
            if scope.commit not in (None, locked.commit):
                raise UsageError(f"{repo} is locked at commit {locked.commit[:8]}, and this is another", "drop --lock")
            scope = replace(scope, commit=locked.commit, locked=locked, locked_revision=pin.revision)
        return lambda: [read_cached_repo(self.session, cache_dir, repo, scope, quick=self.quick)]

    def _by_id(self, target: str) -> Reading:
        settings = self.session.settings
        nowhere = NotFoundError(f"{target} is not a file or folder", "check the path")
        try:
            reference = parse_reference(target, settings.endpoint, self.repo_type)
        except UsageError:
            raise nowhere from None
        repos = sorted(cached_repos(settings.cache_dir), key=lambda repo: repo != reference.repo)
        repo = next(filter(reference.repo.is_same, repos), None)
        if repo is None and self.repo_type is None:
            repo = next((other for other in repos if other.id == reference.repo.id), None)
        if repo is None and not self.lock:
            hint = f"check the path; to download it: fetchsafe get {shell_word(str(reference.repo), disk.WINDOWS)}"
            raise NotFoundError(f"{nowhere.message}, nor a repo in the cache at {settings.cache_dir}", hint)
        repo = repo or reference.repo
        commit = self._cached_commit(settings.cache_dir, repo, self.claim.revision or reference.revision)
        return self._cached(settings.cache_dir, repo, Scope(commit, reference.path, always_list=True))

    def _cached_commit(self, cache_dir: str, repo: RepoId, revision: str | None) -> str | None:
        if revision is None:
            return None
        root = repo_folder(cache_dir, repo)
        commit = revision if is_hash(revision) else decode_text(read_ref(root, revision) or b"").strip()
        if not (is_hash(commit) and os.path.isdir(disk.under(root, f"snapshots/{commit}"))):
            raise NotFoundError(f"revision {revision!r} of {repo} is not in the cache", "fetchsafe audit --quick")
        return commit

    def _inside_cache(self, path: str) -> Reading | None:
        # A link to a snapshot is a common way to give it a short name.
        for spelling in (path, os.path.realpath(path)) if os.path.isdir(path) else (path,):
            for root, below in _ancestors(spelling):
                if is_cached_repo(root) and (repo := RepoId.from_cache_folder(os.path.basename(root))):
                    commit = below[1] if below[:1] == ["snapshots"] and below[1:] and is_hash(below[1]) else None
                    only = "/".join(below[2:]) if commit else None
                    cache_dir = os.path.dirname(root)
                    claimed = self._cached_commit(cache_dir, repo, self.claim.revision)
                    if commit and claimed not in (None, commit):
                        detail = f"this is the snapshot of commit {commit[:8]}, not of {self.claim.revision!r}"
                        raise UsageError(detail, "drop --revision")
                    return self._cached(cache_dir, repo, Scope(commit or claimed, only or None, always_list=True))
        return None

    def _folder(self, path: str) -> list[Place]:
        claim = replace(self.claim, locked=self.lock.only(self.claim.repo).manifest) if self.lock else self.claim
        alone = (path, None) if os.path.isdir(path) else os.path.split(path)
        reader = None
        for root, below in _ancestors(path):
            if os.path.isdir(root) and origins.has_notes(root, self.session.settings.endpoint):
                reader = FolderReader(self.session, root, "/".join(below) or None, claim, quick=self.quick)
                # A subfolder that the repo does not have, such as a training run's, stands alone.
                if not _knows_any(reader.read()) and below and (root, "/".join(below)) != alone:
                    reader = None
                break
        if reader is None:
            reader = FolderReader(self.session, alone[0], alone[1], claim, quick=self.quick)
            reader = self._by_name_in_repo(path, claim, reader)
        nested = [place for folder in reader.nested for reading in self.named(folder) for place in reading()]
        reader.doubt_what_is_passed_over(nested)
        is_bare = not any(subject.files or subject.flawed or subject.repo for subject in reader.place.subjects)
        return nested if nested and is_bare else [reader.place, *nested]

    def _by_name_in_repo(self, path: str, claim: Claim, alone: FolderReader) -> FolderReader:
        """A lone file or folder may be from one of the repo's subfolders. Its path suggests which; its bytes decide."""
        subject = alone.read().subjects[0]
        if not subject.manifest:
            return alone
        entries, readers = subject.manifest.entries, [alone]
        for root, below in _ancestors(path):
            inside = "/".join(below)
            is_in_repo = inside in entries or any(name.startswith(inside + "/") for name in entries)
            if is_in_repo and inside != subject.only:
                readers.insert(0, FolderReader(self.session, root, inside, claim, quick=self.quick))
                readers[0].read()
        best = max(readers, key=FolderReader.closeness) if readers[1:] else alone
        if best is not alone and any(best.closeness()):
            return best
        if subject.only and subject.only in subject.files and not subject.entry(subject.only):
            self._compare_with_namesake(subject, subject.only, subject.manifest)
        return alone

    def _compare_with_namesake(self, subject: Subject, name: str, manifest: Manifest) -> None:
        """For a file that was moved out of its subfolder."""
        namesakes = [entry for path, entry in manifest.entries.items() if path.endswith("/" + name)]
        if len(namesakes) == 1:
            wanted = Wanted(subject.path(name), subject.files[name], namesakes[0])
            # Part of a listing cannot show that the repo has no other file of this name.
            if manifest.whole or (not self.quick and self.session.hashes.matches(wanted)):
                subject.digests[name] = wanted.entry.digest


def _is_on_its_way(path: str) -> bool:
    """Whether an absent file is one that aria2c has begun, or that an interrupted repair has taken over."""
    with contextlib.suppress(OSError):
        is_adopted = any("/".join(below) in adopted_files(root) for root, below in _ancestors(path) if below)
        return is_adopted or os.path.isfile(path + ARIA2_SUFFIX)
    return False


def _knows_any(place: Place) -> bool:
    return any(
        subject.covers(name) and subject.expected(name)
        for subject in place.subjects
        for name in (*subject.files, *subject.flawed, *(subject.selected or ()))
    )


def _ancestors(path: str) -> Iterator[tuple[str, list[str]]]:
    """The path and each folder above it, with the names that lead back down."""
    below: list[str] = []
    while True:
        yield path, below
        parent, name = os.path.split(path)
        if parent == path:
            return
        path, below = parent, [name, *below]

"""What a target names: a folder, a file, a store of some kind, or a cached repo's id."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, partial

from fetchsafe.check.context import Context
from fetchsafe.check.examine import Resolved, resolve
from fetchsafe.check.expected import Model
from fetchsafe.check.guesses import Guesses
from fetchsafe.check.hashes import Wanted
from fetchsafe.core.errors import NotFoundError, UsageError
from fetchsafe.core.model import Digest, Entry, RepoId
from fetchsafe.core.units import counted
from fetchsafe.formats.base import Problem
from fetchsafe.names.reference import parse_reference
from fetchsafe.names.roles import role_of
from fetchsafe.runtime.settings import absolute
from fetchsafe.stores import kinds
from fetchsafe.stores.folder import ARIA2_SUFFIX, Folder, has_notes
from fetchsafe.stores.hf_cache import kind as hf_cache
from fetchsafe.stores.hf_cache.layout import cached_repos
from fetchsafe.stores.leftovers import adopted_files
from fetchsafe.stores.lockfile import LockedRepo
from fetchsafe.stores.scan import Scan, StoreFault, Trust
from fetchsafe.stores.store import RegistryClient, Statement, Store, ancestors

_ANY_SHA256 = Digest("sha256", "")
_ASKED_TOGETHER = 8

Reading = Callable[[], list[Resolved]]
"""A function that scans and resolves a target's stores, afresh at each call, so that a repair can look again."""


@dataclass(frozen=True)
class Targets:
    """Turns the paths and repo ids that the user names into functions that scan and resolve their stores."""

    context: Context
    statement: Statement
    guesses: Guesses
    repo_type: str | None = None
    are_named: bool = True
    """False where folders are merely met, in a look through every app's store."""
    has_notes: Callable[[str, str], bool] = field(default=has_notes)

    def whole_cache(self) -> list[Reading]:
        elsewhere = [reading for pin in self._locked_elsewhere() for reading in self._locked(pin, None)]
        return self._readings(hf_cache.whole_cache(self.context.settings.cache_dir, self.statement)) + elsewhere

    def named(self, target: str) -> list[Reading]:
        path = absolute(target)
        if not os.path.lexists(path) and os.path.lexists(stripped := absolute(target.strip() or target)):
            path = stripped
        if not (os.path.lexists(path) or _is_on_its_way(path)):
            return self._by_id(target)
        stores = kinds.stores_at(path, self.statement)
        return [partial(self._folder, path)] if stores is None else self._readings(stores) + self._beside_cache(path)

    def paths_of(self, target: str) -> list[str]:
        """Where a target lies on disk."""
        path = absolute(target)
        return [path] if os.path.lexists(path) else [resolved.store.path for resolved in self.read(target)]

    def read(self, target: str) -> list[Resolved]:
        return [resolved for reading in self.named(target) for resolved in reading()]

    def _readings(self, stores: list[Store]) -> list[Reading]:
        def read(store: Store) -> list[Resolved]:
            return [resolve(store, self.statement, self.guesses, self.context)]

        return [partial(read, store) for store in stores]

    def _locked(self, pin: LockedRepo, only: str | None, root: str | None = None) -> list[Reading]:
        """A repo that a lock file pins in the cache of another registry's client."""
        settings = replace(self.context.settings, given_cache_dir=root) if root else self.context.settings
        repo = pin.file_list.repo
        return self._stating(repo)._readings([_client_of(repo).find_by_lock(settings, repo, pin.revision, only)])

    def _stating(self, repo: RepoId) -> "Targets":
        return replace(self, statement=replace(self.statement, repo=self.statement.repo or repo))

    def _locked_elsewhere(self) -> list[LockedRepo]:
        pins = self.statement.lock.matching(self.statement.repo) if self.statement.lock else []
        return [pin for pin in pins if not pin.file_list.repo.is_on_hub]

    def _beside_cache(self, path: str) -> list[Reading]:
        """Other registries' repos, in a folder that is hf's cache as well."""
        if not (root := hf_cache.cache_at(path)):
            return []
        stores = [store for client in kinds.clients() for store in client.find_in_hf_cache(root)]
        if not self.statement.lock:
            return self._readings(stores)
        settings, pins = self.context.settings, self._locked_elsewhere()
        if stores or settings.given_cache_dir or os.path.realpath(root) != os.path.realpath(settings.cache_dir):
            return [reading for pin in pins for reading in self._locked(pin, None, root)]

        def unread(pin: LockedRepo) -> list[Resolved]:
            """With the usual caches, `get` puts it outside the target, where nothing is to be read or changed."""
            repo = pin.file_list.repo
            why = Problem("elsewhere", f"{repo} belongs in {repo.registry_info.name}'s cache, outside this folder")
            store = _client_of(repo).find_by_lock(settings, repo, pin.revision, None)
            return [Resolved(store, (), (StoreFault(".", why, "unchecked", repo=repo),), is_readable=False)]

        return [partial(unread, pin) for pin in pins]

    def _by_id(self, target: str) -> list[Reading]:
        settings = self.context.settings
        nowhere = NotFoundError(f"{target} is not a file or folder", "check the path")
        try:
            reference = parse_reference(target, settings.endpoint, self.repo_type)
        except UsageError:
            raise nowhere from None
        revision = self.statement.revision or reference.revision
        if client := kinds.client_for(reference.repo):
            if self.statement.lock:
                return self._locked(self.statement.lock.only(reference.repo), reference.path)
            found = client.find_by_id(settings, reference.repo, revision, reference.path)
            return (self._stating(reference.repo) if found.is_from_other_site else self)._readings(found.stores)
        repos = sorted(cached_repos(settings.cache_dir), key=lambda repo: repo != reference.repo)
        repo = next(filter(reference.repo.is_same, repos), None)
        if repo is None and self.repo_type is None:
            repo = next((other for other in repos if other.id == reference.repo.id), None)
        if repo is None and not self.statement.lock:
            hint = "check the path; if it is a repo's id, download it first, with the get command"
            raise NotFoundError(f"{nowhere.message}, nor a repo in the cache at {settings.cache_dir}", hint)
        store = hf_cache.named_repo(
            settings.cache_dir, repo or reference.repo, revision, reference.path, self.statement
        )
        return self._readings([store])

    def _folder(self, path: str) -> list[Resolved]:
        found = self._below_notes(path) or self._without_notes(path)
        if not found.models:
            return [found]
        nested = self._tree(found.models[0].scan.nested)
        loose = [name for each in found.models for name in each.scan.files]
        is_no_model = not any(each.repo or each.scan.flawed for each in found.models)
        loose = [name for name in loose if role_of(name) != "other" or found.models[0].scan.files[name].size]
        if nested and is_no_model and all(role_of(name) == "other" for name in loose):
            note = StoreFault(
                ".", Problem("extra", f"{counted(len(loose), 'file')} outside any model, not checked"), "note"
            )
            return [Resolved(found.store, (), (note,)), *nested] if loose else nested
        return [found if self.context.quick else _with_unclaimed_files(found, nested), *nested]

    def _tree(self, folders: tuple[str, ...]) -> list[Resolved]:
        """Folders with notes are read first, since their digests may explain the others."""
        if not folders:
            return []
        # All the folders have the same ones above them, and nothing is written while they are read.
        tree = replace(self, has_notes=cache(self.has_notes))
        noted = {folder for folder in folders if tree.has_notes(folder, self.context.settings.endpoint)}
        bare = {folder for folder in folders if folder not in noted and not kinds.stores_at(folder, self.statement)}
        if folders[1:] and not self.context.quick:
            plain = [folder for folder in folders if folder in noted or folder in bare]
            self.context.hashes.compute_as_found(self._weights(plain, bare))
        found = {
            folder: tree._folder(folder) if folder in bare else tree.read(folder)
            for folder in sorted(folders, key=bare.__contains__)
        }
        return [each for folder in folders for each in found[folder]]

    def _weights(self, folders: list[str], bare: set[str]) -> Iterator[list[Wanted]]:
        """The files that resolving the folders will hash. Hashing a whole tree's together keeps all cores busy.

        The first folder is asked about alone, since its answer shows how the others' names are spelt.
        """
        starts = range(1, len(folders), _ASKED_TOGETHER)
        for batch in (folders[:1], *(folders[start : start + _ASKED_TOGETHER] for start in starts)):
            scans = [scan for folder in batch if folder not in bare for scan in self._scans(folder)]
            scans += self.guesses.may_know([scan for folder in batch if folder in bare for scan in self._scans(folder)])
            yield [
                Wanted(scan.path(name), stat, Entry(name, stat.size, _ANY_SHA256))
                for scan in scans
                for name, stat in scan.files.items()
                if role_of(name) == "weights"
            ]

    def _scans(self, folder: str) -> list[Scan]:
        with contextlib.suppress(OSError):
            return Folder(folder, None, self.context.settings.endpoint, is_one_model=False).scan()
        return []

    def _resolve(self, root: str, only: str | None) -> Resolved:
        store = Folder(
            root,
            only,
            self.context.settings.endpoint,
            is_one_model=self.statement != Statement(),
            is_store=_is_store,
            is_named=self.are_named,
        )
        return resolve(store, self.statement, self.guesses, self.context)

    def _below_notes(self, path: str) -> Resolved | None:
        """The nearest folder with a downloader's notes is the root, unless its repo knows nothing of the path."""
        for root, below in ancestors(path):
            if os.path.isdir(root) and self.has_notes(root, self.context.settings.endpoint):
                found = self._resolve(root, "/".join(below) or None)
                is_own_folder = not below or (len(below) == 1 and not os.path.isdir(path))
                return found if is_own_folder or any(map(_knows_any, found.models)) else None
        return None

    def _without_notes(self, path: str) -> Resolved:
        """A lone file or folder may be from one of the repo's subfolders. Its path suggests which; its bytes decide."""
        alone = self._resolve(path, None) if os.path.isdir(path) else self._resolve(*os.path.split(path))
        main = alone.models[0].main if alone.models else None
        if not (main and main.file_list) or main.origin.trust is Trust.GUESSED or self.statement.path:
            return alone
        entries, choices = main.file_list.entries, [alone]
        for root, below in ancestors(path):
            inside = "/".join(below)
            is_listed = inside in entries or any(name.startswith(inside + "/") for name in entries)
            if inside != alone.models[0].scan.only and is_listed:
                choices.insert(0, self._resolve(root, inside))
        best = max(choices, key=self._closeness) if choices[1:] else alone
        return best if any(self._closeness(best)) else alone

    def _closeness(self, resolved: Resolved) -> tuple[int, int]:
        """The bytes that match, and the files that have a digest. An empty file counts as one byte."""
        if not resolved.models:
            return 0, 0
        scan, expected = resolved.models[0].scan, resolved.models[0].expected
        entries = {name: each.entry for name, each in expected.items() if name in scan.files}
        return sum(entries[name].size + 1 for name in self.context.fitting(scan, entries)), len(entries)


def _client_of(repo: RepoId) -> RegistryClient:
    client = kinds.client_for(repo)
    assert client, "only the Hub has none"
    return client


def _with_unclaimed_files(found: Resolved, nested: list[Resolved]) -> Resolved:
    """Names the selected files that were left to a download in their subfolder, which takes them for extras."""
    model, others = found.models[0], [model for each in nested for model in each.models]
    extras = {other.scan.path(name) for other in others for name in other.scan.files if other.is_extra(name)}
    problem = Problem("unproven", "a download into its subfolder replaced it, and that repo does not have it")
    names = sorted(
        name for version in model.versions for name in model.scan.left_to_nested & (version.selected or set())
    )
    faults = (StoreFault(name, problem, "unchecked") for name in names if model.scan.path(name) in extras)
    return replace(found, faults=(*found.faults, *faults))


def _is_on_its_way(path: str) -> bool:
    """Whether an absent file is one that aria2c has begun, or that an interrupted repair has taken over."""
    with contextlib.suppress(OSError):
        is_adopted = any("/".join(below) in adopted_files(root) for root, below in ancestors(path) if below)
        return is_adopted or os.path.isfile(path + ARIA2_SUFFIX)
    return False


def _is_store(folder: str) -> bool:
    with contextlib.suppress(OSError):
        return kinds.stores_at(folder, Statement()) is not None
    return False


def _knows_any(model: Model) -> bool:
    return any(map(model.scan.covers, (*model.expected, *model.scan.adopted)))

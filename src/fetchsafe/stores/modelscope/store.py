"""ModelScope's cache as a kind of store: which of its repos a path, an id or a lock file names."""

import contextlib
import os
from dataclasses import replace

from fetchsafe.core.errors import NotFoundError, UsageError
from fetchsafe.core.model import RepoId
from fetchsafe.names.roles import role_of
from fetchsafe.runtime.settings import HUB, Settings
from fetchsafe.stores import disk, writers
from fetchsafe.stores.folder.notes import FolderNotes
from fetchsafe.stores.folder.store import Folder
from fetchsafe.stores.modelscope.layout import (
    OLD_NOTES,
    OLD_PARTIALS,
    PLURALS,
    ModelScopeDestination,
    RepoFolder,
    copies_below,
    copy_at,
    folder_for,
    from_modelscope,
    read_partial_name,
    root_for,
    usual_root,
)
from fetchsafe.stores.scan import Scan
from fetchsafe.stores.store import FoundById, Label, RegistryClient, Statement, Store, StoreKind, ancestors


class ModelScopeRepo(Folder):
    """A `Store` of one copy of a repo in the cache: a plain folder that is shown under its repo's name."""

    def __init__(self, copy: RepoFolder, only: str | None = None, *, is_named: bool = True) -> None:
        super().__init__(copy.folder, only, HUB, is_one_model=True)
        revision = "" if copy.revision in (None, copy.repo.default_branch) else f"@{copy.revision}"
        self.label, self.is_named = Label("ModelScope", copy.repo.url_path + revision), is_named
        self._copy = copy

    def site(self) -> str:
        """The site that this copy is checked against, unless the user states a repo."""
        recorded = (record.repo for record in FolderNotes(self._root, HUB).records)
        return next(filter(None, recorded), self._copy.repo).registry

    def scan(self) -> list[Scan]:
        (scan,) = super().scan()
        partials = (scan.path(name) for name in scan.files if read_partial_name(name))
        return [replace(scan, is_downloading=scan.is_downloading or writers.is_any_open(partials))]


def named_repo(settings: Settings, repo: RepoId, revision: str | None, only: str | None) -> list[ModelScopeRepo]:
    """The cached copies of a repo, from either site, since the two share a cache. Raises NotFoundError."""
    root, name = root_for(settings), repo.url_path.lower()
    copies = [
        each for each in copies_below(root) if isinstance(each, RepoFolder) and each.repo.url_path.lower() == name
    ]
    if not (copies := [copy for copy in copies if revision is None or copy.revision in (None, revision)]):
        which = f"{repo} at {revision!r}" if revision else repo
        raise NotFoundError(
            f"{which} is not in ModelScope's cache at {root}", "download it first, with the get command"
        )
    return [ModelScopeRepo(copy, only) for copy in copies]


def locked_repo(settings: Settings, repo: RepoId, revision: str, only: str | None = None) -> Store:
    """The store where `get --lock` puts the repo, whether or not it is there."""
    return ModelScopeRepo(RepoFolder(folder_for(settings, repo, revision), repo, revision), only)


def beside_hf_cache(root: str) -> list[Store]:
    """ModelScope's repos in a folder that is hf's cache as well."""
    return [ModelScopeRepo(copy, is_named=False) for place in _places_in(root) for copy in _copies_in(place)]


def _places_in(root: str) -> list[str]:
    return [os.path.join(root, name) for name in PLURALS]


def _copies_in(place: str) -> list[RepoFolder]:
    return [each for each in copies_below(place) if isinstance(each, RepoFolder)] if os.path.isdir(place) else []


def _stores_at(path: str, statement: Statement) -> list[Store] | None:
    for spelling in (os.path.realpath(path), path) if os.path.isdir(path) else (path,):
        for folder, below in ancestors(spelling):
            if copy := copy_at(folder):
                return [ModelScopeRepo(copy, "/".join(below) or None)]
    found: list[RepoFolder | str] = []
    with contextlib.suppress(OSError):  # as a plain tree, it is reported with what cannot be read
        found = list(copies_below(path))
    copies = [each for each in found if isinstance(each, RepoFolder)]
    # Other models beside them make it a tree, in which each copy is still recognised.
    if not copies or any(_holds_models(each) for each in found if isinstance(each, str)):
        return None
    if statement != Statement() and copies[1:]:
        raise UsageError(f"{path} holds several of ModelScope's repos", "name the folder of one")
    return [ModelScopeRepo(copy, is_named=False) for copy in copies]


def _holds_models(path: str) -> bool:
    try:
        names = (name for name, _ in disk.walk(path)) if os.path.isdir(path) else [os.path.basename(path)]
        return any(role_of(name) in ("weights", "data") for name in names)
    except OSError:
        return True


def _usual_places(settings: Settings) -> list[str]:
    """The folders just below the cache's root. The root itself may be hf's cache as well."""
    given = _places_in(settings.given_cache_dir) if settings.given_cache_dir else []
    places = [*_places_in(usual_root()), os.path.join(usual_root(), "hub")]
    with contextlib.suppress(OSError):
        places += filter(_copies_in, given)
    return places


def _find_by_id(settings: Settings, repo: RepoId, revision: str | None, only: str | None) -> FoundById:
    copies = named_repo(settings, repo, revision, only)
    return FoundById([*copies], is_from_other_site=any(copy.site() != repo.registry for copy in copies))


KIND = StoreKind(
    _usual_places,
    _stores_at,
    client=RegistryClient(
        folder_for=folder_for,
        destination=ModelScopeDestination,
        find_by_id=_find_by_id,
        find_by_lock=locked_repo,
        find_in_hf_cache=beside_hf_cache,
        read_notes=from_modelscope,
        note_files=OLD_NOTES,
        partial_folders=(OLD_PARTIALS,),
        is_partial_name=lambda name: read_partial_name(name) is not None,
    ),
)

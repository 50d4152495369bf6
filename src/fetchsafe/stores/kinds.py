"""The list of the kinds of store, and the questions that go to all of them. Any other path is a plain folder.

A kind is imported when it is first needed, so that `get` does not load the code that scans other apps' folders.
"""

from __future__ import annotations

import functools
import importlib
import os
from typing import TYPE_CHECKING

from fetchsafe.core.model import RepoId
from fetchsafe.runtime.settings import Settings

if TYPE_CHECKING:
    from fetchsafe.stores.store import RegistryClient, Statement, Store, StoreKind

_MODULES: dict[str, str | None] = {
    "llama_cpp": None,  # before hf's cache, since its folder may be one as well
    "hf_cache.kind": None,
    "ollama": None,
    "lm_studio": None,
    "modelscope": "ModelScope",
}
"""Each module in stores/ that defines a `KIND`, with the name of the registry whose client it describes, if any."""


def _kind_in(module: str) -> StoreKind:
    kind: StoreKind = importlib.import_module(f"fetchsafe.stores.{module}").KIND
    return kind


@functools.cache
def all_kinds() -> tuple[StoreKind, ...]:
    """Every kind of store, in the order in which they are asked about a path."""
    return tuple(map(_kind_in, _MODULES))


def stores_at(path: str, statement: Statement) -> list[Store] | None:
    """The stores that the first kind to recognise the path finds there. None for a plain folder or file."""
    return next((stores for kind in all_kinds() if (stores := kind.stores_at(path, statement)) is not None), None)


def places(settings: Settings) -> dict[str, StoreKind | None]:
    """Each kind's usual folders and then the config file's, each folder once. They need not exist."""
    found: dict[str, tuple[str, StoreKind | None]] = {}
    for kind in (*all_kinds(), None):
        for place in kind.usual_places(settings) if kind else settings.folders:
            found.setdefault(os.path.realpath(place), (place, kind))
    return dict(found.values())


@functools.cache
def clients() -> tuple[RegistryClient, ...]:
    """The clients of all registries but the Hub."""
    return tuple(client for module, registry in _MODULES.items() if registry and (client := _kind_in(module).client))


def client_for(repo: RepoId) -> RegistryClient | None:
    """The client of the repo's registry. None for the Hub, whose repos go to hf's cache."""
    module = next((module for module, registry in _MODULES.items() if registry == repo.registry_info.name), None)
    return _kind_in(module).client if module else None


def own_folder(settings: Settings, repo: RepoId, revision: str) -> str | None:
    """The folder that a repo is downloaded to if the user names none. None stands for hf's cache."""
    client = client_for(repo)
    return client.folder_for(settings, repo, revision) if client else None

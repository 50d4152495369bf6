"""The kinds of store. A path that none of them knows is a plain folder."""

import os

from fetchsafe.runtime.settings import Settings
from fetchsafe.stores import llama_cpp, lm_studio, ollama
from fetchsafe.stores.hf_cache import kind as hf_cache
from fetchsafe.stores.modelscope import store as modelscope
from fetchsafe.stores.store import Statement, Store, StoreKind

KINDS: list[StoreKind] = [
    llama_cpp.KIND,  # first, since its folder may be a cache as well
    hf_cache.KIND,
    ollama.KIND,
    lm_studio.KIND,
    modelscope.KIND,
]


def places(settings: Settings) -> dict[str, StoreKind | None]:
    """Each kind's usual places and then the config file's folders, without second spellings. They need not exist."""
    found: dict[str, tuple[str, StoreKind | None]] = {}
    for kind in (*KINDS, None):
        for place in kind.usual_places(settings) if kind else settings.folders:
            found.setdefault(os.path.realpath(place), (place, kind))
    return dict(found.values())


def stores_at(path: str, statement: Statement) -> list[Store] | None:
    return next((stores for kind in KINDS if (stores := kind.stores_at(path, statement)) is not None), None)

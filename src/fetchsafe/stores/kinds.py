"""The kinds of store. A path that none of them knows is a plain folder."""

from fetchsafe.stores.hf_cache import kind as hf_cache
from fetchsafe.stores.lm_studio import kind as lm_studio
from fetchsafe.stores.ollama import kind as ollama
from fetchsafe.stores.store import Kind, Statement, Store

KINDS: list[Kind] = [
    hf_cache.KIND,
    ollama.KIND,
    lm_studio.KIND,
]


def stores_at(path: str, statement: Statement) -> list[Store] | None:
    return next((stores for kind in KINDS if (stores := kind.stores_at(path, statement)) is not None), None)

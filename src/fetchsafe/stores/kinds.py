"""The kinds of store that are known by their paths. Any other path is a plain folder."""

from collections.abc import Callable

from fetchsafe.stores.hf_cache import paths as hf_cache
from fetchsafe.stores.store import Statement, Store

KINDS: list[Callable[[str, Statement], list[Store] | None]] = [
    hf_cache.stores_at,
]
"""Each gives the stores at a path, or None if the path is not of its kind."""


def stores_at(path: str, statement: Statement) -> list[Store] | None:
    return next((stores for kind in KINDS if (stores := kind(path, statement)) is not None), None)

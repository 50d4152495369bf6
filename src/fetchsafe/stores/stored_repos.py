"""How our stored formats name a repo. Version 2 adds `registry`, and is written only for a repo that needs it."""

from collections.abc import Iterable, Mapping
from typing import Any

from fetchsafe.core.model import REPO_TYPES, RepoId
from fetchsafe.core.registries import HUB_REGISTRY, REGISTRIES
from fetchsafe.names.reference import is_repo_id

NEWEST_VERSION = 2


def version_for(repos: Iterable[RepoId]) -> int:
    return 1 if all(repo.is_on_hub for repo in repos) else 2


def fields_of(repo: RepoId) -> dict[str, str]:
    return {"repo": repo.id, "type": repo.type} | ({} if repo.is_on_hub else {"registry": repo.registry})


def origin_fields(endpoint: str | None, private: bool) -> dict[str, object]:
    return {"origin": endpoint, "private": private} if endpoint else {}


def origin_in(fields: Mapping[str, Any]) -> tuple[str | None, bool]:
    """The endpoint that listed the repo, and whether the repo is private. Earlier releases saved neither."""
    endpoint = fields.get("origin")
    return (endpoint, fields.get("private") is not False) if endpoint and isinstance(endpoint, str) else (None, True)


def repo_in(fields: Mapping[str, Any]) -> RepoId:
    """Raises ValueError unless the fields name a valid one."""
    name, kind, registry = fields.get("repo"), fields.get("type"), fields.get("registry", HUB_REGISTRY)
    if not (isinstance(name, str) and is_repo_id(name) and kind in REPO_TYPES and str(registry) in REGISTRIES):
        raise ValueError(f"the name, type or registry of {str(name)[:200]!r} is invalid")
    return RepoId(name, str(kind), registry)

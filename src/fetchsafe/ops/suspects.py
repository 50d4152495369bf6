"""Which of the things that a log names are models on this machine."""

import os
from collections.abc import Iterator

from fetchsafe.check.cache_scan import cached_repos
from fetchsafe.check.structure import is_needed_to_load
from fetchsafe.core.logs import CachedPath, Clues
from fetchsafe.core.model import RepoId
from fetchsafe.core.names import is_safe
from fetchsafe.formats.roles import role_of
from fetchsafe.stores import disk
from fetchsafe.stores.cache import repo_folder

_MOST_MODELS = 3


def models_in(clues: Clues, cache_dir: str) -> list[str]:
    """Paths to check, the likeliest first."""
    found: list[str] = []
    for path in _candidates(clues, cache_dir):
        if not any(disk.is_inside(path, known) or disk.is_inside(known, path) for known in found):
            found.append(path)
        if len(found) == _MOST_MODELS:
            break
    return found


def _candidates(clues: Clues, cache_dir: str) -> Iterator[str]:
    in_cache = cached_repos(cache_dir) if clues.cached or clues.repo_ids else []
    for cached in clues.cached:
        yield from _snapshot(cached, cache_dir, in_cache)
    for text in clues.paths:
        if "--" in text and any(cached.repo.cache_folder in text for cached in clues.cached):
            continue
        if path := _local(text) or _local(text.replace("\\", "/")):
            yield from _model_at(path)
    for name in clues.repo_ids:
        for repo in filter(RepoId(name).is_same, in_cache):
            yield disk.plain_path(repo_folder(cache_dir, repo))


def _local(text: str) -> str | None:
    # On Windows, merely looking at \\host\share would contact that host.
    if "\0" in text or text.replace("\\", "/").startswith("//"):
        return None
    path = os.path.abspath(os.path.expanduser(text))
    return path if os.path.lexists(path) else None


def _snapshot(cached: CachedPath, cache_dir: str, in_cache: list[RepoId]) -> Iterator[str]:
    named_cache = _local(cached.root.replace("\\", "/") or ".")
    roots = [repo_folder(named_cache, cached.repo)] if named_cache else []
    roots += [repo_folder(cache_dir, repo) for repo in in_cache if cached.repo.is_same(repo)]
    below = f"snapshots/{cached.commit}" if cached.commit and is_safe(cached.commit) else "snapshots"
    # Another commit of the repo is not the copy that failed, so it proves nothing.
    for root in [root for root in roots if os.path.isdir(disk.under(root, below))][:1]:
        yield disk.plain_path(disk.under(root, below) if cached.commit else root)


def _model_at(path: str) -> Iterator[str]:
    if os.path.isdir(path):
        if _is_model_folder(path):
            yield path
        return
    folder, name = os.path.split(path)
    if role_of(name) != "other" and (os.path.isfile(path) or not os.path.exists(path)):
        # The file that a loader names is often only the first of a set.
        names = disk.readable_names_in(folder)
        is_one_model = any(role_of(each) in ("index", "config") for each in names) or "-of-" in name
        yield folder if is_one_model and any(role_of(each) in ("weights", "index") for each in names) else path


def _is_model_folder(path: str) -> bool:
    names = disk.readable_names_in(path)
    weighty = any(role_of(name) in ("weights", "index") for name in names)
    has_notes = ".fetchsafe" in names or ".hfd" in names or "model_index.json" in names
    return weighty or has_notes or (any(map(is_needed_to_load, names)) and path != os.getcwd())

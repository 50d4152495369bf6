"""Which part of a cache a path or a repo id names."""

import os
import re

from fetchsafe.core.errors import NotFoundError, UsageError
from fetchsafe.core.model import RepoId, is_hash
from fetchsafe.names.roles import role_of
from fetchsafe.stores import disk
from fetchsafe.stores.hf_cache import layout
from fetchsafe.stores.hf_cache.shared_blobs import SharedBlobs
from fetchsafe.stores.hf_cache.store import CachedRepo
from fetchsafe.stores.store import Statement, Store, ancestors

_DOWNLOAD_NOTES = re.compile(r"(?:^|/)(?:\.fetchsafe|\.cache/huggingface|\.hfd|\.git|snapshots)/")
_CACHE_MARKS = {".locks", "CACHEDIR.TAG"}
_IN_HF_HOME = ("accelerate", "assets", "datasets", "hub", "modules", "stored_tokens", "token", "xet")


def stores_at(path: str, statement: Statement) -> list[Store] | None:
    if inside := _inside_repo(path, statement):
        return [inside]
    cache_dir = cache_at(path)
    return whole_cache(cache_dir, statement) if cache_dir else None


def whole_cache(cache_dir: str, statement: Statement) -> list[Store]:
    """With a lock file, only what that pins."""
    if statement.lock:
        repos = [pin.manifest.repo for pin in statement.lock.matching(statement.repo)]
        return [_store(cache_dir, repo, Statement(repo, lock=statement.lock)) for repo in repos if repo.is_on_hub]
    repos = layout.cached_repos(cache_dir)
    return [*(_store(cache_dir, repo, statement, is_named=False) for repo in repos), SharedBlobs(cache_dir, repos)]


def named_repo(cache_dir: str, repo: RepoId, revision: str | None, only: str | None, statement: Statement) -> Store:
    return _store(cache_dir, repo, statement, _cached_commit(cache_dir, repo, revision), only)


def cache_at(path: str) -> str | None:
    """The cache that this folder is, or that it holds as `HF_HOME` does."""
    if not os.path.isdir(path):
        return None
    if _is_cache(path):
        return path
    hub = os.path.join(path, "hub")
    return hub if os.path.isdir(hub) and _is_cache(hub) and _holds_no_download(path) else None


def _store(
    cache_dir: str,
    repo: RepoId,
    statement: Statement,
    commit: str | None = None,
    only: str | None = None,
    *,
    is_named: bool = True,
) -> CachedRepo:
    if pin := statement.pin_for(repo):
        if commit not in (None, pin.manifest.commit):
            detail = f"{repo} is locked at commit {pin.manifest.commit[:8]}, and this is another"
            raise UsageError(detail, "drop --lock")
        commit = pin.manifest.commit
    elif statement.repo and not repo.is_same(statement.repo):
        raise UsageError(f"this is the cache's copy of {repo}, not of {statement.repo}", "drop --repo")
    return CachedRepo(cache_dir, repo, commit, only, is_named=is_named)


def _cached_commit(cache_dir: str, repo: RepoId, revision: str | None) -> str | None:
    if revision is None:
        return None
    root = layout.repo_folder(cache_dir, repo)
    commit = revision if is_hash(revision) else layout.commit_in_ref(root, revision)
    if not (commit and os.path.isdir(layout.snapshot_folder(root, commit))):
        hint = "drop --revision, to check the revisions that are there"
        raise NotFoundError(f"revision {revision!r} of {repo} is not in the cache", hint)
    return commit


def _inside_repo(path: str, statement: Statement) -> Store | None:
    # A link to a snapshot is a common way to give it a short name.
    for spelling in (path, os.path.realpath(path)) if os.path.isdir(path) else (path,):
        for root, below in ancestors(spelling):
            if layout.is_cached_repo(root) and (repo := RepoId.from_cache_folder(os.path.basename(root))):
                commit = below[1] if below[:1] == ["snapshots"] and below[1:] and is_hash(below[1]) else None
                only = "/".join(below[2:]) if commit else None
                cache_dir = os.path.dirname(root)
                stated = _cached_commit(cache_dir, repo, statement.revision)
                if commit and stated not in (None, commit):
                    detail = f"this is the snapshot of commit {commit[:8]}, not of {statement.revision!r}"
                    raise UsageError(detail, "drop --revision")
                return _store(cache_dir, repo, statement, commit or stated, only or None)
    return None


def _is_emptied_cache(folder: str) -> bool:
    """hf's own files are here, and nothing else."""
    names = set(disk.names_in(folder))
    return bool(names & _CACHE_MARKS) and names <= _CACHE_MARKS | {"version.txt", "version_diffusers_cache.txt"}


def _is_cache(folder: str) -> bool:
    if _is_emptied_cache(folder):
        return True
    return any(layout.is_cached_repo(layout.repo_folder(folder, repo)) for repo in layout.cached_repos(folder))


def _holds_no_download(hf_home: str) -> bool:
    """Beside `hub/`, where it would go unchecked."""
    if not all(name in _IN_HF_HOME or name.startswith(".") for name in disk.names_in(hf_home)):
        return False
    names = (name for name, _ in disk.walk(disk.long_path(hf_home), skip=lambda name: name == "hub"))
    return not any(role_of(name) in ("weights", "data") or _DOWNLOAD_NOTES.search(name) for name in names)

"""hf's cache as a kind of store: which part of it a path or a repo id names, and which of its blobs are unused."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace

from fetchsafe.core.errors import NotFoundError, UsageError
from fetchsafe.core.model import Entry, RepoId, is_hash
from fetchsafe.names.paths import STATE_FOLDER
from fetchsafe.names.roles import role_of
from fetchsafe.stores import disk, hf_files, writers
from fetchsafe.stores.hf_cache import layout
from fetchsafe.stores.hf_cache.store import CachedRepo, SharedBlobs
from fetchsafe.stores.leftovers import ORPHAN, Leftover, place_of, space_taken, way_from
from fetchsafe.stores.state.records import read_record, recorded_commits
from fetchsafe.stores.store import Statement, Store, StoreKind, ancestors

_DOWNLOAD_NOTES = re.compile(r"(?:^|/)(?:\.fetchsafe|\.cache/huggingface|\.hfd|\.git|snapshots)/")
_CACHE_MARKS = {".locks", "CACHEDIR.TAG"}
_IN_HF_HOME = ("accelerate", "assets", "datasets", "hub", "modules", "stored_tokens", "token", "xet")
_RUNNING = "a download may be running"
LISTED = "a cached commit or an unfinished download lists it"
_MAY_BE_LISTED = "a cached commit may list it, and its file list cannot be had"


def stores_at(path: str, statement: Statement) -> list[Store] | None:
    if inside := _inside_repo(path, statement):
        return [inside]
    cache_dir = cache_at(path)
    return whole_cache(cache_dir, statement) if cache_dir else None


def whole_cache(cache_dir: str, statement: Statement) -> list[Store]:
    """A store for each cached repo and one for the shared blobs, or with a lock, for the repos that it pins."""
    if statement.lock:
        repos = [pin.file_list.repo for pin in statement.lock.matching(statement.repo)]
        return [_store(cache_dir, repo, Statement(repo, lock=statement.lock)) for repo in repos if repo.is_on_hub]
    repos = layout.cached_repos(cache_dir)
    return [*(_store(cache_dir, repo, statement, is_named=False) for repo in repos), SharedBlobs(cache_dir, repos)]


def named_repo(cache_dir: str, repo: RepoId, revision: str | None, only: str | None, statement: Statement) -> Store:
    """The store of one cached repo, at `revision` if that is given. Raises NotFoundError if that is not cached."""
    return _store(cache_dir, repo, statement, _cached_commit(cache_dir, repo, revision), only)


def cache_at(path: str) -> str | None:
    """The cache that this folder is, or that it holds as `HF_HOME` does."""
    if not os.path.isdir(path):
        return None
    if _is_cache(path):
        return path
    hub = os.path.join(path, "hub")
    return hub if os.path.isdir(hub) and _is_cache(hub) and _holds_no_download(path) else None


def repos_in(folder: str) -> list[tuple[str, RepoId]]:
    """The repos of the cache that a folder is or holds, or the one repo that it is. Each comes with its cache."""
    if layout.is_cached_repo(folder) and (repo := RepoId.from_cache_folder(os.path.basename(folder))):
        return [(os.path.dirname(folder), repo)]
    return [(cache, repo) for repo in layout.cached_repos(cache)] if (cache := cache_at(folder)) else []


def files_by_digest(cache_dir: str) -> Iterator[tuple[str, str]]:
    """The name and the path of every blob in the cache."""
    for name in filter(RepoId.from_cache_folder, disk.readable_names_in(cache := disk.long_path(cache_dir))):
        blobs = disk.under(cache, f"{name}/blobs")
        yield from ((blob, disk.under(blobs, blob)) for blob in disk.readable_names_in(blobs))


def _store(
    cache_dir: str,
    repo: RepoId,
    statement: Statement,
    commit: str | None = None,
    only: str | None = None,
    *,
    is_named: bool = True,
) -> CachedRepo:
    """The store of a cached repo. Raises UsageError if `--repo` or `--lock` contradicts it."""
    if pin := statement.pin_for(repo):
        if commit not in (None, pin.file_list.commit):
            detail = f"{repo} is locked at commit {pin.file_list.commit[:8]}, and this is another"
            raise UsageError(detail, "drop --lock")
        commit = pin.file_list.commit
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
    """The store for a path at or below a cached repo's folder."""
    # A link to a snapshot is a common way to give it a short name.
    for spelling in dict.fromkeys([path, os.path.realpath(path)]) if os.path.isdir(path) else (path,):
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
    """Whether the folder holds hf's own marks of a cache, and nothing else."""
    names = set(disk.names_in(folder))
    return bool(names & _CACHE_MARKS) and names <= _CACHE_MARKS | {"version.txt", "version_diffusers_cache.txt"}


def _is_cache(folder: str) -> bool:
    if _is_emptied_cache(folder):
        return True
    return any(layout.is_cached_repo(layout.repo_folder(folder, repo)) for repo in layout.cached_repos(folder))


def _holds_no_download(hf_home: str) -> bool:
    """Whether `hub/` is all that needs checking in this folder: no model or download lies beside it."""
    if not all(name in _IN_HF_HOME or name.startswith(".") for name in disk.names_in(hf_home)):
        return False
    names = (name for name, _ in disk.walk(disk.long_path(hf_home), skip=lambda name: name == "hub"))
    return not any(role_of(name) in ("weights", "data") or _DOWNLOAD_NOTES.search(name) for name in names)


def orphans_in(folder: str) -> list[Leftover]:
    """The unused blobs of a cache, or of one repo in it.

    Raises OSError unless the whole cache can be read, since any repo may link to a blob.
    """
    is_one_repo = layout.is_cached_repo(folder)
    if not (cache := os.path.dirname(folder) if is_one_repo else cache_at(folder)):
        return []
    cache = disk.long_path(cache)
    repos = [_BlobUse(layout.repo_folder(cache, repo)) for repo in layout.cached_repos(cache)]
    reached = {place for repo in repos for path in repo.links for place in way_from(path)}
    found = [each for repo in repos for each in repo.orphans(reached)]
    if is_one_repo:
        found = [each for each in found if os.path.basename(each.root) == os.path.basename(folder)]
    else:
        leaving = {disk.under(each.root, each.name) for each in found if not each.kept_because}
        staying = (path for repo in repos for path in repo.blobs.values() if path not in leaving)
        found += _in_shared_store(cache, repos, reached.union(*map(way_from, staying)))
    has_busy_blob = any(each.kept_because == _RUNNING for each in found)
    if has_busy_blob or any(writers.is_downloading(repo.root, cache) for repo in repos):
        return [replace(each, kept_because=_RUNNING, unlisted_commits=()) for each in found]
    return found


class _BlobUse:
    """What one repo's snapshots and file lists ask of the blobs.

    A blob can be in use without a link from a snapshot: an older hf linked to it from a `local_dir`, and only there.
    """

    def __init__(self, root: str) -> None:
        self.root = root
        self.blobs = {n: layout.blob_path(root, n) for n in disk.names_in(layout.blobs_folder(root)) if is_hash(n)}
        items = dict(disk.walk(layout.snapshots_folder(root)))
        self.links = [item.path for item in items.values() if item.is_symlink()]
        self._sizes_of_copies = {item.stat().st_size for item in items.values() if not item.is_symlink()}
        self.needed: set[str | None] = set()
        self.doubt: str | None = None
        """Why no blob of this repo may be called unused, if there is a reason."""
        commits, refs = layout.snapshot_names(root), layout.ref_names(root)
        # A copy that skips or rewrites symlinks leaves the blobs as all that there is of a model.
        is_bare = set(commits) - {name.partition("/")[0] for name in items} or (refs and not commits)
        if is_bare or not all(map(os.path.isfile, self.links)):
            self.doubt = "a snapshot may have lost its links, which repair restores"
        self._unlisted = {
            c for c in (*commits, *(layout.commit_in_ref(root, name) for name in refs)) if c and is_hash(c)
        }
        """The cached commits for which no whole file list has been found."""
        try:
            for entry in self._listed(set(self._unlisted)):
                self.needed |= {entry.digest.hex, entry.xet_hash}
        except ValueError:
            self.doubt = "a record of this repo cannot be read"

    def orphans(self, reached: set[str]) -> Iterator[Leftover]:
        """This repo's blobs that no link in `reached` leads through, each with any reason to keep it."""
        for name, path in self.blobs.items():
            stat = disk.stat_of(path)
            if stat and place_of(path) not in reached and stat.size not in self._sizes_of_copies:
                is_busy = _is_busy(stat, hf_files.blob_locks(self.root, name))
                why = _RUNNING if is_busy else LISTED if name in self.needed else self.doubt
                unlisted = () if why else tuple(sorted(self._unlisted))
                why = _MAY_BE_LISTED if unlisted else why
                orphan = Leftover(self.root, f"blobs/{name}", ORPHAN, space_taken(path), stat=stat)
                yield replace(orphan, kept_because=why, unlisted_commits=unlisted)

    def _listed(self, cached: set[str]) -> Iterator[Entry]:
        """The entries of the cached commits and of unfinished downloads, from our records or hf's file lists."""
        state = disk.under(self.root, STATE_FOLDER)
        for commit in recorded_commits(state):
            if (record := read_record(state, commit)) and (record.pending or commit in cached):
                yield from record.file_list.entries.values()
                if record.file_list.whole:
                    self._unlisted.discard(commit)
        for commit in sorted(self._unlisted):
            if (entries := hf_files.usable_tree(self.root, commit)) is not None:
                yield from entries.values()
                self._unlisted.discard(commit)


def _in_shared_store(cache: str, repos: list[_BlobUse], reached: set[str]) -> Iterator[Leftover]:
    """The unused blobs in the store that all repos share."""
    needed = {key for repo in repos for key in repo.needed}
    for name, item in disk.walk(disk.under(cache, "blobs")):
        is_payload = is_hash(item.name) and name == f"{item.name[:2]}/{item.name}"
        if is_payload and place_of(item.path) not in reached and (stat := disk.stat_of(item.path)):
            doubt = next((repo.doubt for repo in repos if repo.doubt), None)
            why = _RUNNING if _is_busy(stat, [item.path + ".lock"]) else LISTED if item.name in needed else doubt
            size, referrers = space_taken(item.path), (item.path + ".refs",)
            yield Leftover(cache, f"blobs/{name}", ORPHAN, size, None, referrers, stat, kept_because=why)


def _is_busy(stat: disk.Stat, locks: list[str]) -> bool:
    """Whether a download may be about to link this blob: it is fresh, or its lock is held."""
    return not writers.is_at_rest(stat) or any(map(writers.is_held, locks))


KIND = StoreKind(lambda settings: [settings.cache_dir], stores_at, files_by_digest, orphans=orphans_in)

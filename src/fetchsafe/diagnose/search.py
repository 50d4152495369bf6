"""Looks for the file that failed, when the log gives no path. Only sizes and headers are read."""

import contextlib
import os
from collections import deque
from collections.abc import Iterator
from itertools import islice

from fetchsafe.check.structure import first_damage, inspect_file
from fetchsafe.commands.query import Query
from fetchsafe.commands.session import Session
from fetchsafe.commands.verify import verify_query
from fetchsafe.diagnose.causes import is_broken_original
from fetchsafe.diagnose.known_error import KnownError
from fetchsafe.diagnose.locating import caches_in, model_of
from fetchsafe.diagnose.logs import Clues
from fetchsafe.names.roles import is_companion
from fetchsafe.names.shards import parse_shard
from fetchsafe.stores import disk
from fetchsafe.stores.hf_cache.layout import cached_repos, repo_folder, snapshots_folder

_MOST_ENTRIES = 50_000
_DEEPEST = 5
_MOST_INSPECTED = 2000
_MOST_SIZES_COMPARED = 5
_CODE_FOLDERS = ("site-packages", "dist-packages", "node_modules", "__pycache__")


def search(session: Session, clues: Clues, error: KnownError, cleared: set[str]) -> str | None:
    """The most recently used model with damage that fits the error. The names in `cleared` do not narrow it down."""
    unparsed = []
    roots = [
        snapshots_folder(repo_folder(cache, repo))
        for cache in caches_in(clues, session.settings.cache_dir)
        for repo in cached_repos(cache)
    ]
    files = {path: used for folders in (roots, [os.getcwd()]) for path, used in _files(folders, error)}
    for path in _narrowed_by_log(sorted(files, key=lambda path: -files[path]), clues, error, cleared)[:_MOST_INSPECTED]:
        name = os.path.basename(path)
        inspection = inspect_file(name, path, session.monitor)
        damage = first_damage(inspection)
        if damage and error.may_come_from(name, damage.kind) and _is_confirmed(session, path, error):
            return model_of(disk.plain_path(path))
        if not (damage or inspection.format):
            unparsed.append(path)
    # A format that we cannot parse shows a cut only against its listed size.
    found = (path for path in unparsed[:_MOST_SIZES_COMPARED] if _is_confirmed(session, path, error))
    return next((model_of(disk.plain_path(path)) for path in found), None)


def _is_confirmed(session: Session, path: str, error: KnownError) -> bool:
    """Ask a quick check, which knows more than the file alone tells, such as that a download is running."""
    findings = verify_query(session, Query((disk.plain_path(path),), quick=True)).findings
    faults = (each for each in findings if each.severity in ("damage", "upstream") or is_broken_original(each))
    return any(error.may_be_about(each.path) for each in faults)


def _narrowed_by_log(paths: list[str], clues: Clues, error: KnownError, cleared: set[str]) -> list[str]:
    """Leaves out the files that the log's names and its count of shards rule out."""
    if named := set(filter(error.may_be_about, clues.file_names - cleared)):
        paths = [path for path in paths if os.path.basename(path) in named]
    if clues.shards_loaded and error.reads in ("safetensors", "torch", "weights"):
        loaded, total = clues.shards_loaded
        if loaded < total:
            shards = {path: parse_shard(os.path.basename(path)) for path in paths}
            paths = [path for path, shard in shards.items() if (shard.total if shard else 1) == total]
    return paths


def _files(folders: list[str], error: KnownError) -> Iterator[tuple[str, float]]:
    """Each file that the error may be about, with the time of its last use."""
    for item in islice(_entries(folders), _MOST_ENTRIES):
        if error.may_be_about(item.name) and not is_companion(item.name):
            with contextlib.suppress(OSError):
                if item.is_file():
                    yield item.path, max(item.stat().st_atime, item.stat().st_mtime)


def _entries(folders: list[str]) -> Iterator[os.DirEntry[str]]:
    """Breadth first, and only so much of each folder, so that one large tree cannot use up the search."""
    waiting = deque((folder, 0) for folder in folders)
    while waiting:
        folder, depth = waiting.popleft()
        with contextlib.suppress(OSError), os.scandir(folder) as items:
            for item in islice(items, _MOST_ENTRIES // 10):
                yield item
                is_skipped = item.name.startswith(".") or item.name in _CODE_FOLDERS
                if depth < _DEEPEST and not is_skipped and item.is_dir(follow_symlinks=False):
                    waiting.append((item.path, depth + 1))

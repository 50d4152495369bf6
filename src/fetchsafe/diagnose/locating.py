"""Finds the models on this machine that a log names, or searches for the file that failed if it names none."""

import contextlib
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from fetchsafe.check.structure import first_damage, inspect_file
from fetchsafe.commands.query import Query
from fetchsafe.commands.verify import verify_query
from fetchsafe.core.model import RepoId
from fetchsafe.diagnose.checking import is_broken_original
from fetchsafe.diagnose.known_errors import KnownError, is_blob_name
from fetchsafe.diagnose.log_paths import CachedPath
from fetchsafe.diagnose.logs import Clues
from fetchsafe.names.paths import STATE_FOLDER, is_safe
from fetchsafe.names.roles import is_companion, role_of
from fetchsafe.names.shards import parse_shard
from fetchsafe.session import Session
from fetchsafe.stores import disk, hf_files
from fetchsafe.stores.folder import HFD_FOLDER
from fetchsafe.stores.hf_cache.kind import cache_at
from fetchsafe.stores.hf_cache.layout import (
    cached_repos,
    repo_folder,
    snapshot_folder,
    snapshots_folder,
)

_PIPELINE = "model_index.json"
_LARGEST_SET = 10_000
_MOST_ENTRIES = 50_000
_DEEPEST = 5
_MOST_INSPECTED = 2000
_MOST_SIZES_COMPARED = 5
_CODE_FOLDERS = ("site-packages", "dist-packages", "node_modules", "__pycache__")


def models_in(clues: Clues, cache_dir: str, used: Sequence[str] = ()) -> list[str]:
    """The paths of the models to check, the likeliest first."""
    found: list[str] = []
    for path in [*used, *_candidates(clues, cache_dir)]:
        if not any(_is_within(path, known) for known in found):
            # A folder takes the place of the files that were named in it.
            inside = [known for known in found if _is_within(known, path)]
            found.insert(found.index(inside[0]) if inside else len(found), path)
            found = [known for known in found if known not in inside]
    return found


def model_of(path: str) -> str:
    """The folder of the model that a file belongs to, or the file, if it stands alone."""
    return next(_model_at(path, is_called_a_model=True), path)


def models_among(paths: Iterable[str]) -> list[str]:
    """The models that these paths are, or are files of."""
    return list(dict.fromkeys(model for path in paths for model in _model_at(path, is_called_a_model=False)))


def _candidates(clues: Clues, cache_dir: str) -> Iterator[str]:
    """The folders and files on this machine that the log may be about."""
    in_cache = cached_repos(cache_dir) if clues.cached else []
    yield from filter(None, (cached_folder(cached, cache_dir, in_cache) for cached in clues.cached))
    mentioned = [text for spellings in clues.mentions for text in spellings]
    for text in dict.fromkeys([*clues.paths, *mentioned]):
        if not any(cached.repo.cache_folder in text for cached in clues.cached):
            yield from _model_at(text, is_called_a_model=text in mentioned)
    for path in (path for sought in clues.sought for path in sought.paths):
        if not any(cached.repo.cache_folder in path for cached in clues.cached):
            yield from _model_that_lacks(path)
    yield from _cached_by_id(clues, cache_dir)


def _cached_by_id(clues: Clues, cache_dir: str) -> Iterator[str]:
    """The cache folders of the repos that the log names only by their id."""
    # A log that gives the commit has said which of the repo's revisions it means.
    pinned = [cached.repo for cached in clues.cached if cached.commit]
    caches = {cache: cached_repos(cache) for cache in caches_in(clues, cache_dir)} if clues.repo_ids else {}
    types = ("model", "dataset") if clues.read_error and clues.read_error.reads == "parquet" else ("model",)
    for named in (RepoId(name, type_) for name in clues.repo_ids for type_ in types):
        copies = [repo_folder(cache, repo) for cache, repos in caches.items() for repo in repos if named.is_same(repo)]
        if copies and not any(map(named.is_same, pinned)):
            yield disk.plain_path(copies[0])


def _is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(os.path.join(folder, ""))


def local_path(text: str) -> str | None:
    """The absolute path that a log's text stands for, if something is there."""
    # On Windows, merely looking at \\host\share would contact that host.
    if "\0" in text or text.replace("\\", "/").startswith("//"):
        return None
    paths = (os.path.abspath(os.path.expanduser(spelling)) for spelling in (text, text.replace("\\", "/")))
    return next(filter(os.path.lexists, paths), None)


def cached_folder(cached: CachedPath, cache_dir: str, in_cache: list[RepoId]) -> str | None:
    """The snapshot on this machine that a cache path stands for, or the repo's folder if it names no commit."""
    named_cache = local_path(cached.root or ".")
    roots = [repo_folder(named_cache, cached.repo)] if named_cache else []
    # A cache that is here, and lacks the model, is not to be mistaken for this one.
    if not (named_cache and os.path.isabs(cached.root)):
        roots += [repo_folder(cache_dir, repo) for repo in in_cache if cached.repo.is_same(repo)]

    def below(root: str) -> str:
        return (
            snapshot_folder(root, cached.commit) if cached.commit and is_safe(cached.commit) else snapshots_folder(root)
        )

    # Another commit of the repo is not the copy that failed, so it proves nothing.
    root = next((root for root in roots if os.path.isdir(below(root))), None)
    return root and disk.plain_path(below(root) if cached.commit else root)


def _model_at(text: str, *, is_called_a_model: bool) -> Iterator[str]:
    """The model, if any, that a path in the log is or belongs to."""
    path = local_path(text)
    if path and os.path.isdir(path):
        if _is_model_folder(path) or (is_called_a_model and _has_part_of_a_model(path)):
            yield path
        return
    yield from _model_of_file(text, path, is_called_a_model)


def _model_of_file(text: str, path: str | None, is_called_a_model: bool) -> Iterator[str]:
    """The folder of the model that a file belongs to, or else the file. `path` is None if the file is absent."""
    parent, name = os.path.split(text.replace("\\", "/"))
    if role_of(name.removeprefix("._")) == "other":
        yield from [path] if path and is_called_a_model and is_blob_name(name) else []
        return
    # The file that a loader names is often only the first of a set, or the one that is missing from it.
    folder = os.path.dirname(path) if path else local_path(parent) if parent else None
    if folder and os.path.isfile(os.path.join(os.path.dirname(folder), _PIPELINE)):
        yield os.path.dirname(folder)
    elif folder and (_is_model_folder(folder) or ("-of-" in name and _has_part_of_a_model(folder))):
        yield folder
    elif (
        path and (os.path.isfile(path) or not os.path.exists(path)) and (is_weights_or_index(name) or is_called_a_model)
    ):
        yield path
    elif not parent and role_of(name) == "weights":  # an absent split, in a folder that holds much else
        yield from [os.path.abspath(other) for other in members_beside(os.curdir, name)[0][:1]]


def members_beside(folder: str, name: str) -> tuple[list[str], list[str]]:
    """The other shards of a file's set, going by the names: those that are in the folder, and those that are not."""
    shard = parse_shard(name)
    if not (shard and shard.implies_others and shard.total <= _LARGEST_SET):
        return [], []
    names = set(disk.readable_names_in(folder))
    first = 0 if shard.number == 0 or shard.series.member(0, shard.width) in names else 1
    members = [shard.series.member(number, shard.width) for number in range(first, shard.total + 1)]
    # Counted from zero, a set may end at its total or just before.
    absent = [member for member in members[: shard.total] if member not in names and member != name]
    return [member for member in members if member in names and member != name], absent


def caches_in(clues: Clues, cache_dir: str) -> list[str]:
    """The caches that the log names, then the one that is configured."""
    named = (cache_at(path) for path in map(local_path, clues.paths) if path)
    return list(dict.fromkeys([*filter(None, named), cache_dir]))


def _model_that_lacks(path: str) -> Iterator[str]:
    """The model that an absent file belongs in. Without the file, only hf's metadata may show it to be a model."""
    parent = path.rpartition("/")[0]
    above, _, name = parent.rpartition("/")
    if parent and (folder := local_path(parent)) and (_is_model_folder(folder) or _has_hf_notes(folder)):
        yield folder
    elif above and (top := local_path(above)) and _has_hf_notes(top, name):
        yield top


def _has_hf_notes(folder: str, subfolder: str = "") -> bool:
    return os.path.isdir(os.path.join(folder, hf_files.DOWNLOAD_NOTES, subfolder))


def is_weights_or_index(name: str) -> bool:
    return role_of(name) in ("weights", "index")


def _is_model_folder(path: str) -> bool:
    """Whether a folder is one model. A home or project folder with a stray checkpoint is not."""
    names = disk.readable_names_in(path)
    roles = set(map(role_of, names))
    return "index" in roles or {"weights", "config"} <= roles or bool({STATE_FOLDER, HFD_FOLDER, _PIPELINE} & {*names})


def _has_part_of_a_model(path: str) -> bool:
    roles = set(map(role_of, disk.readable_names_in(path)))
    return "weights" in roles or ("config" in roles and path != os.getcwd())


def search(session: Session, clues: Clues, error: KnownError, cleared: set[str]) -> str | None:
    """The most recently used model whose sizes or headers show damage that fits the error.

    `cleared` has the names of files that were found intact, which say nothing about the file that failed.
    """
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
    """Leave out the files that the log's names and its count of shards rule out."""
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
    """Walk the folders breadth first, with a limit for each, so that one large tree cannot use up the search."""
    waiting = deque((folder, 0) for folder in folders)
    while waiting:
        folder, depth = waiting.popleft()
        with contextlib.suppress(OSError), os.scandir(folder) as items:
            for item in islice(items, _MOST_ENTRIES // 10):
                yield item
                is_skipped = item.name.startswith(".") or item.name in _CODE_FOLDERS
                if depth < _DEEPEST and not is_skipped and disk.is_real_folder(item):
                    waiting.append((item.path, depth + 1))

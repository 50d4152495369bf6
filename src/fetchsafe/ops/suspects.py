"""Which of the things that a log names are models on this machine, and which of its models are not here."""

import os
from collections.abc import Iterator

from fetchsafe.check.cache_scan import cached_repos
from fetchsafe.check.place import Place
from fetchsafe.core.logs import CachedPath, Clues
from fetchsafe.core.model import RepoId
from fetchsafe.core.names import STATE_FOLDER, is_safe
from fetchsafe.formats.roles import role_of
from fetchsafe.stores import disk
from fetchsafe.stores.cache import repo_folder
from fetchsafe.stores.origins import HFD_FOLDER

_PIPELINE = "model_index.json"


def models_in(clues: Clues, cache_dir: str) -> list[str]:
    """Paths to check, the likeliest first."""
    found: list[str] = []
    for path in _candidates(clues, cache_dir):
        if not any(_is_within(path, known) for known in found):
            # A folder takes the place of the files that were named in it.
            inside = [known for known in found if _is_within(known, path)]
            found.insert(found.index(inside[0]) if inside else len(found), path)
            found = [known for known in found if known not in inside]
    return found


def files_named(clues: Clues) -> set[str]:
    """The last parts of the names, which is all that a loader's path has in common with a repo's."""
    texts = [*(text for spellings in clues.mentions for text in spellings), *(c.file or "" for c in clues.cached)]
    return {text.replace("\\", "/").rpartition("/")[2] for text in texts}


def absent_models(clues: Clues, cache_dir: str, checked: list[Place]) -> list[str]:
    """What the log calls a model, and no check has covered. Its health says nothing about that of another."""
    absent = []
    in_cache = cached_repos(cache_dir) if clues.cached else []
    for cached in clues.cached:
        folder = _snapshot(cached, cache_dir, in_cache)
        name = f"{cached.repo} at {cached.commit[:8]}" if cached.commit else str(cached.repo)
        if folder is None and (cached.commit or not any(cached.repo.is_same(other.repo) for other in checked)):
            absent.append(name)
        elif folder and cached.file and _holds_weights(cached.file) and not _local(os.path.join(folder, cached.file)):
            absent.append(f"{cached.file} of {name}")
    names = {f"/{name}" for place in checked for subject in place.subjects for name in subject.files}
    repos = {place.repo.id.lower() for place in checked if place.repo}
    for spellings in clues.mentions:
        endings = tuple("/" + text.replace("\\", "/") for text in spellings)
        paths = filter(None, map(_local, spellings))
        is_here = any(text.lower() in repos for text in spellings) or not all(map(_is_bare_folder, paths))
        if not is_here and not any(name.endswith(endings) for name in names):
            absent.append(spellings[0] if role_of(spellings[0]) != "other" else spellings[-1])
    return list(dict.fromkeys(absent))


def _candidates(clues: Clues, cache_dir: str) -> Iterator[str]:
    in_cache = cached_repos(cache_dir) if clues.cached or clues.repo_ids else []
    yield from filter(None, (_snapshot(cached, cache_dir, in_cache) for cached in clues.cached))
    mentioned = [text for spellings in clues.mentions for text in spellings]
    for text in dict.fromkeys([*clues.paths, *mentioned]):
        if not any(cached.repo.cache_folder in text for cached in clues.cached):
            yield from _model_at(text, is_surely_one=text in mentioned)
    # A log that gives the commit has said which of the repo's revisions it means.
    pinned = [cached.repo for cached in clues.cached if cached.commit]
    for name in clues.repo_ids:
        for repo in filter(RepoId(name).is_same, in_cache):
            if not any(map(repo.is_same, pinned)):
                yield disk.plain_path(repo_folder(cache_dir, repo))


def _is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(os.path.join(folder, ""))


def _local(text: str) -> str | None:
    # On Windows, merely looking at \\host\share would contact that host.
    if "\0" in text or text.replace("\\", "/").startswith("//"):
        return None
    paths = (os.path.abspath(os.path.expanduser(spelling)) for spelling in (text, text.replace("\\", "/")))
    return next(filter(os.path.lexists, paths), None)


def _snapshot(cached: CachedPath, cache_dir: str, in_cache: list[RepoId]) -> str | None:
    named_cache = _local(cached.root or ".")
    roots = [repo_folder(named_cache, cached.repo)] if named_cache else []
    # A cache that is here, and lacks the model, is not to be mistaken for this one.
    if not (named_cache and os.path.isabs(cached.root)):
        roots += [repo_folder(cache_dir, repo) for repo in in_cache if cached.repo.is_same(repo)]
    below = f"snapshots/{cached.commit}" if cached.commit and is_safe(cached.commit) else "snapshots"
    # Another commit of the repo is not the copy that failed, so it proves nothing.
    root = next((root for root in roots if os.path.isdir(disk.under(root, below))), None)
    return root and disk.plain_path(disk.under(root, below) if cached.commit else root)


def _model_at(text: str, *, is_surely_one: bool) -> Iterator[str]:
    path = _local(text)
    if path and os.path.isdir(path):
        if _is_model_folder(path) or (is_surely_one and _has_part_of_one(path)):
            yield path
        return
    parent, name = os.path.split(text.replace("\\", "/"))
    if role_of(name.removeprefix("._")) == "other":
        return
    # The file that a loader names is often only the first of a set, or the one that is missing from it.
    folder = os.path.dirname(path) if path else _local(parent) if parent else None
    if folder and os.path.isfile(os.path.join(os.path.dirname(folder), _PIPELINE)):
        yield os.path.dirname(folder)
    elif folder and (_is_model_folder(folder) or ("-of-" in name and _has_part_of_one(folder))):
        yield folder
    elif path and (os.path.isfile(path) or not os.path.exists(path)) and (_holds_weights(name) or is_surely_one):
        yield path


def _is_bare_folder(path: str) -> bool:
    """Such as a volume that is not mounted, or a download that got no further than the README."""
    names = disk.readable_names_in(path)
    return os.path.isdir(path) and all(name.startswith((".", "README", "LICENSE")) for name in names)


def _holds_weights(name: str) -> bool:
    return role_of(name) in ("weights", "index")


def _is_model_folder(path: str) -> bool:
    """A stray checkpoint does not make a model of a home or project folder."""
    names = disk.readable_names_in(path)
    roles = set(map(role_of, names))
    return "index" in roles or {"weights", "config"} <= roles or bool({STATE_FOLDER, HFD_FOLDER, _PIPELINE} & {*names})


def _has_part_of_one(path: str) -> bool:
    roles = set(map(role_of, disk.readable_names_in(path)))
    return "weights" in roles or ("config" in roles and path != os.getcwd())

"""Finds what is not here: files that the checked copies lack, and models in the log that no check has covered."""

import glob
import os
import posixpath
import re
from collections.abc import Iterable, Iterator

from fetchsafe.commands import hints
from fetchsafe.commands.query import Query
from fetchsafe.core.model import RepoId
from fetchsafe.diagnose.checking import ModelCopy, ModelFile, files_of
from fetchsafe.diagnose.locating import cached_folder, is_weights_or_index, local_path
from fetchsafe.diagnose.log_paths import Sought, Spellings
from fetchsafe.diagnose.logs import Clues
from fetchsafe.names.paths import is_safe
from fetchsafe.names.roles import is_needed_to_load, role_of, suffix_of
from fetchsafe.names.shards import parse_shard
from fetchsafe.names.weights import sets_with
from fetchsafe.runtime.settings import Settings
from fetchsafe.stores import disk
from fetchsafe.stores.hf_cache.layout import cached_repos, commit_in_ref, repo_folder, snapshot_name

_REMOTE_CODE = re.compile(r"(?:modeling|configuration|tokenization|\w*processing|feature_extraction)_\w+\.py")


def missed_by_log(clues: Clues, copies: list[ModelCopy], *, has_path: bool) -> tuple[list[ModelFile], list[str]]:
    """The absent files that the log names: those that their repos have, and those that no file list accounts for.

    `has_path` says that the user has named the model with --path, so the log may know it by another path.
    """
    named = [Sought(spellings) for spellings in clues.mentions if is_needed_to_load(spellings[0])]
    for cached in clues.cached:
        if cached.file and is_weights_or_index(cached.file):
            named.append(Sought((cached.file,), (snapshot_name(str(cached.commit)),)))
    listed, unlisted = [], []
    for sought in [*clues.sought, *named]:
        candidates = _files_meant_by(sought, copies, has_path)
        if any(file.is_present for file in candidates):
            continue
        if in_repo := [file for file in candidates if file.entry]:
            listed.append(min(in_repo, key=lambda file: _loader_preference(file.name)))
        elif has_path or sought in clues.sought:
            unlisted += [file.name for file in candidates if _is_unaccounted_for(file, has_path)][:1]
    return list(dict.fromkeys(listed)), list(dict.fromkeys(unlisted))


def not_in_repo(clues: Clues, copies: list[ModelCopy], *, has_path: bool) -> Iterator[ModelFile]:
    """The files that the loader did not find, and that their repos do not have either."""
    for sought in clues.sought:
        candidates = _files_meant_by(sought, copies, has_path)
        if candidates and not any(file.entry or file.is_present for file in candidates):
            first = candidates[0]
            if first.copy.is_listed_whole and is_needed_to_load(first.name):
                yield first


def _loader_preference(name: str) -> tuple[bool, bool, int]:
    """A sort key: loaders take safetensors first, an index before its shards, and the name without a variant."""
    return ".safetensors" not in name, role_of(name) != "index", len(name)


def _is_unaccounted_for(file: ModelFile, has_path: bool) -> bool:
    if file.copy.is_listed_whole:
        return is_weights_or_index(file.name) and not has_path
    return is_needed_to_load(file.name)


def _files_meant_by(sought: Sought, copies: list[ModelCopy], has_path: bool) -> list[ModelFile]:
    """Each file of the copies that a path in the log may stand for, whether it is present or not."""
    files = []
    for path in sought.paths:
        for copy in copies:
            name = _name_in(copy, path, copies, has_path)
            if name and copy.covers(name):
                files.append(ModelFile(copy, name))
                if role_of(name) == "weights":  # loaders name the single file, and take an index of shards as well
                    files.append(ModelFile(copy, f"{name}.index.json"))
    return files


def _name_in(copy: ModelCopy, path: str, copies: list[ModelCopy], has_path: bool) -> str | None:
    """The name that a path in the log has within a copy. None if the path leads elsewhere."""
    parts = path.split("/")
    splits = [("/".join(parts[:at]), "/".join(parts[at:])) for at in range(len(parts)) if is_safe("/".join(parts[at:]))]
    for folder, name in reversed(splits):
        if folder and _is_folder_of(copy, folder, copies):
            return name
    if has_path and splits:
        return next((name for _, name in splits if name in copy.entries), splits[-1][1])
    return path if not has_path and (len(parts) == 1 or path in copy.entries) else None


def _is_folder_of(copy: ModelCopy, folder: str, copies: list[ModelCopy]) -> bool:
    """Whether a path or a repo id in the log stands for this copy. An id stands for the snapshot of main."""
    if copy.cache_dir and f"/{folder}".endswith("/" + snapshot_name(str(copy.commit))):
        return True
    if local := local_path(folder):
        return disk.real_path(local) == disk.real_path(copy.folder)
    if not (copy.cache_dir and copy.repo and copy.repo.id.lower() == folder.lower()):
        return False
    main = commit_in_ref(repo_folder(copy.cache_dir, copy.repo), "main")
    return main == copy.commit or all(other.commit != main for other in copies)


def wanted_by_loaders(copy: ModelCopy) -> list[ModelFile]:
    """The repo's files that a copy lacks and that a loader could want, whatever the log says.

    Those are the configs, tokenizer files, templates and model code of each folder that the copy has begun, and its
    weights if it has none. Weights in a second format are not, and a GGUF file needs only its projector.
    """
    absent = [name for name in sorted(copy.entries) if name not in copy.files and copy.covers(name)]
    weights = [name for name in copy.files if role_of(name) == "weights"]
    if weights and all(suffix_of(name) == "gguf" for name in weights):
        projectors = [] if any("mmproj" in name for name in weights) else [name for name in absent if "mmproj" in name]
        return [ModelFile(copy, name) for name in projectors[:1]]
    begun = {posixpath.dirname(name) for name in copy.files}
    wanted = [name for name in absent if posixpath.dirname(name) in begun and _is_config_or_code(name)]
    wanted += [name for name in absent if suffix_of(name) == "jinja"]
    for folder in sorted(begun - set(map(posixpath.dirname, weights))):
        choices = [name for name in absent if posixpath.dirname(name) == folder and is_weights_or_index(name)]
        wanted += sorted(choices, key=_loader_preference)[:1]
    return [ModelFile(copy, name) for name in dict.fromkeys(wanted)]


def _is_config_or_code(name: str) -> bool:
    return role_of(name) == "config" or _REMOTE_CODE.fullmatch(posixpath.basename(name)) is not None


def absent_models(clues: Clues, cache_dir: str, copies: list[ModelCopy], reported: list[ModelFile]) -> list[str]:
    """What the log calls a model or a model's file, and is not on this machine. `reported` files are left out."""
    absent = list(_absent_from_cache(clues, cache_dir, copies, reported))
    known_names = {f"/{file.name}" for file in [*files_of(copies), *reported]}
    for spellings in clues.mentions:
        endings = tuple("/" + text.replace("\\", "/") for text in spellings)
        files = _files_meant_by(Sought(spellings), copies, has_path=False)
        is_reported = any(file in reported or _is_optional_config(file) for file in files)
        if not (_is_here(spellings, copies) or is_reported or any(name.endswith(endings) for name in known_names)):
            # Only its root shows where a path with spaces begins.
            is_whole = role_of(spellings[0]) != "other" and re.match(r"[^ ]*[\\/]", spellings[0])
            absent.append(spellings[0] if is_whole else spellings[-1])
    return list(dict.fromkeys(absent))


def _absent_from_cache(
    clues: Clues, cache_dir: str, copies: list[ModelCopy], reported: list[ModelFile]
) -> Iterator[str]:
    in_cache = cached_repos(cache_dir) if clues.cached else []
    reported_names = {(file.copy.commit, file.name) for file in reported}
    for cached in clues.cached:
        folder = cached_folder(cached, cache_dir, in_cache)
        name = f"{cached.repo} at {cached.commit[:8]}" if cached.commit else str(cached.repo)
        if folder is None:
            if cached.commit or not any(cached.repo.is_same(copy.repo) for copy in copies):
                yield name
        elif cached.file and is_weights_or_index(cached.file):
            is_reported = (cached.commit, cached.file) in reported_names
            if not (is_reported or local_path(os.path.join(folder, cached.file))):
                yield f"{cached.file} of {name}"


def _is_here(spellings: Spellings, copies: list[ModelCopy]) -> bool:
    repos = {copy.repo.id.lower() for copy in copies if copy.repo}
    paths = filter(None, map(local_path, spellings))
    return any(text.lower() in repos for text in spellings) or not all(map(_is_bare_folder, paths))


def _is_bare_folder(path: str) -> bool:
    """Whether a folder holds no model's file: a volume that is not mounted, or a download of the README alone."""
    names = disk.readable_names_in(path)
    return os.path.isdir(path) and all(name.startswith((".", "README", "LICENSE")) for name in names)


def _is_optional_config(file: ModelFile) -> bool:
    """Loaders try configs that a repo need not have."""
    return file.copy.is_listed_whole and role_of(file.name) == "config" and not file.entry


def outside_path(clues: Clues, cache_dir: str, copies: list[ModelCopy]) -> list[str]:
    """The files in the log that its error may have come from, and that --path does not cover.

    A path that is not on this machine is matched by its last part.
    """
    if (error := clues.read_error) is None:
        return []
    paths = [file.path for file in files_of(copies) if error.may_be_about(file.name)]
    real_paths = set(map(disk.real_path, paths))
    base_names = set(map(os.path.basename, [*paths, *real_paths]))
    in_cache = cached_repos(cache_dir) if clues.cached else []
    named = [*clues.mentions, *((path,) for path in clues.paths if local_path(path))]
    for cached in clues.cached:
        if cached.file:
            named.append((os.path.join(cached_folder(cached, cache_dir, in_cache) or str(cached.repo), cached.file),))

    def is_covered(spellings: Spellings) -> bool:
        if here := [path for path in map(local_path, spellings) if path]:
            return any(disk.real_path(path) in real_paths or os.path.isdir(path) for path in here)
        return any(text.replace("\\", "/").rpartition("/")[2] in base_names for text in spellings)

    return list(dict.fromkeys(each[0] for each in named if error.may_be_about(each[0]) and not is_covered(each)))


def hint_to_fetch(absent: list[ModelFile], settings: Settings, endpoint: str | None) -> str:
    """The command that adds the first copy's absent files to it, at its commit, each with the rest of its set."""
    copy = absent[0].copy
    if copy.repo is None:
        where = f"nothing says where {copy.path(copy.only) if copy.only else copy.folder} came from"
        return f"{where}: add --repo and the id of its repo, and this prints the command that fetches the rest"
    names = {file.name for file in absent if file.copy is copy}
    if copy.file_list:
        names |= sets_with(names, copy.file_list.sizes()) - copy.files
    words = [*as_patterns(names), *(["--revision", copy.commit] if copy.commit else [])]
    return get_command(copy, copy.repo, words, settings, endpoint)


def get_command(copy: ModelCopy, repo: RepoId, words: list[str], settings: Settings, endpoint: str | None) -> str:
    """A `get` command that downloads into the place of this copy."""
    if copy.cache_dir is None:
        words = [*words, "--local-dir", copy.folder]
    elif settings.given_cache_dir or copy.cache_dir != settings.cache_dir:
        words = [*words, "--cache-dir", copy.cache_dir]
    return hints.command("get", [str(repo), *words, *hints.as_words(Query(endpoint=endpoint))])


def as_patterns(names: Iterable[str]) -> list[str]:
    """File names for a `get` command, which reads them as globs. One pattern stands for all the shards of a set."""
    return sorted(set(map(_as_pattern, names)))


def _as_pattern(name: str) -> str:
    shard = parse_shard(name)
    parts = [shard.series.prefix, "".join(shard.series[1:])] if shard else [name]
    return "*".join(map(glob.escape, parts))

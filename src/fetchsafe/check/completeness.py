"""Whether a model is whole: the files that its own files call for, and whether its shards and indexes agree."""

import contextlib
import json
import posixpath
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from fetchsafe.check.diagnosis import aria2_progress
from fetchsafe.check.expected import Expected, Model, Version
from fetchsafe.check.structure import Inspections
from fetchsafe.core.units import MIB, counted
from fetchsafe.formats.base import Problem
from fetchsafe.formats.sets import check_sets
from fetchsafe.names.quants import is_gguf
from fetchsafe.names.roles import is_needed_to_load, role_of
from fetchsafe.names.shards import series_of
from fetchsafe.names.weights import MAIN_ROLES, find_weight_sets, redundant_weights, sets_with
from fetchsafe.stores import disk
from fetchsafe.stores.folder import ARIA2_SUFFIX
from fetchsafe.stores.scan import INTERRUPTED_REPAIR, Scan, Trust

NO_WEIGHTS = "no-weights"
PARTLY_PULLED = "partly-pulled"
BEGUN = Problem("missing", "its download was begun, and never finished")
LEFT_OUT_PART = Problem("missing", "the pipeline's model_index.json calls for this part, which is not here at all")
_ASKED_FOR = Problem("missing", "it was asked for, and is not here")
_CONFIG, _PIPELINE, _MODULES = "config.json", "model_index.json", "modules.json"
# Weights under an unknown name may be a quantised copy of the model, which is at least this fraction of its size.
_MOST_SHRINKING = 10
# diffusers loads a pipeline without these.
_OPTIONAL_PARTS = ("safety_checker", "feature_extractor", "image_encoder", "watermarker")
_PART_CONFIGS = ("config.json", "scheduler_config.json", "tokenizer_config.json")
_UNFINISHED = Problem(
    "unproven", "a download was begun here and never finished; only the repo's file list can show what is missing"
)


def missing_files(model: Model) -> dict[str, Problem]:
    """The absent files that a selection, a partial or one of the model's own files calls for, apart from shards."""
    scan, found = model.scan, dict[str, Problem]()
    for name, expected in model.expected.items():
        if expected.required and name not in scan.files:
            found[name] = BEGUN if name in expected.version.origin.pending else _ASKED_FOR
    for version in model.versions:
        if not version.file_list:
            found |= dict.fromkeys((version.selected or frozenset()) - scan.left_to_nested, _ASKED_FOR)
    for rule in (_begun_by_others, _begun_by_aria2, _interrupted_repairs, _parts, _under_loaders_names):
        found = dict(rule(model)) | found
    return {name: why for name, why in found.items() if scan.covers(name) and not _is_on_disk(scan, name)}


def set_problems(model: Model, inspections: Inspections) -> list[tuple[str, Problem]]:
    """What the rules for shards, indexes and external data find, in each repo's files and in the extras."""
    sizes = {name: stat.size for name, stat in model.scan.files.items()}
    by_version: dict[Version | None, dict[str, int]] = {}
    for name, size in sizes.items():
        by_version.setdefault(_version_listing(model, name), {})[name] = size
    found = [each for v in model.versions if v in by_version for each in _in_repos_sets(v, by_version[v], inspections)]
    if rest := by_version.get(None):
        found += _in_other_sets(model, rest.keys(), sizes, inspections)
    return [
        (name, problem)
        for name, problem in found
        if model.scan.covers(name) and not (problem.kind == "missing" and name in sizes)
    ]


def _version_listing(model: Model, name: str) -> Version | None:
    """The version whose file list has the file under this very name."""
    expected = model.expected.get(name)
    return expected.version if expected and expected.entry.path == name and expected.version.file_list else None


def _in_repos_sets(version: Version, sizes: dict[str, int], inspections: Inspections) -> list[tuple[str, Problem]]:
    kept = {name: inspections.kept[name] for name in sizes if name in inspections.kept}
    listed = version.file_list.entries if version.file_list and version.file_list.whole else None
    problems = check_sets(kept, sizes, listed, None)
    if version.selected is None and not version.origin.renamed:
        return problems
    # A selection may take a part of a set on purpose. It says nothing of the sets that another tool added.
    added = {series_of(name) for name in sizes if name not in (version.selected or ())} - {None}
    return [(name, problem) for name, problem in problems if problem.kind != "missing" or series_of(name) in added]


def _in_other_sets(
    model: Model, unlisted: Collection[str], sizes: dict[str, int], inspections: Inspections
) -> Iterator[tuple[str, Problem]]:
    """The problems of the sets that no file list has. All files count, so an index can show a set to be left over."""
    sets = set(map(series_of, unlisted)) - {None}
    chosen = {series_of(name) for version in model.versions for name in version.selected or ()} - {None}
    for name, problem in check_sets(inspections.kept, sizes, None, None):
        is_left_out = problem.kind == "missing" and series_of(name) in chosen
        is_unlisted = len(unlisted) == len(sizes) or name in unlisted or series_of(name) in sets
        if is_unlisted and not is_left_out:
            yield name, problem


def expected_of_absent(model: Model, names: Iterable[str]) -> dict[str, Expected]:
    """What absent files should be. A shard is of the same version as the rest of its set, and as far trusted."""
    by_set = {series_of(name): each for name, each in sorted(model.expected.items(), key=lambda pair: pair[1].trust)}
    most_trusted, found = {each.version: each for each in by_set.values()}, {}
    for name in names:
        beside = [by_set[series]] if (series := series_of(name)) and series in by_set else []
        sources = [(each.version, each.trust) for each in (*beside, *most_trusted.values())]
        for version, trust in (*sources, *((version, version.origin.trust) for version in model.versions)):
            if entry := version.entry(name):
                found[name] = model.expected.get(name) or Expected(entry, version, trust)
                break
    return found


def would_displace_other_weights(model: Model, names: Iterable[str]) -> set[str]:
    """The absent weights and indexes that a loader would take in place of a model saved under other names."""
    scan = model.scan
    extras = {name: stat.size for name, stat in scan.files.items() if name not in model.expected}
    taken = {each.folder for each in find_weight_sets(extras) if each.role in MAIN_ROLES}
    if not taken or scan.is_content_addressed:
        return set()
    begun = {series_of(name) for name in scan.files} - {None}
    with_shards = {posixpath.dirname(shard) for shards in model.shards_here.values() for shard in shards}

    def would_be_loaded(name: str) -> bool:
        if role_of(name) == "index":
            return posixpath.dirname(name) not in with_shards
        return role_of(name) == "weights" and not is_gguf(name) and series_of(name) not in begun

    return {name for name in names if posixpath.dirname(name) in taken and would_be_loaded(name)}


def left_to_server(model: Model, absent: Iterable[str]) -> set[str]:
    """The absent files that `serve --pull` fetches when a client asks: all but those of a selection or a lock."""
    if not (model.scan.is_pulled and model.main):
        return set()
    return set(absent) - (model.main.selected or frozenset())


def partly_pulled(names: Collection[str]) -> Problem:
    what = f"{counted(len(names), 'file')}{', such as' if len(names) > 1 else ':'} {min(names)}"
    return Problem(PARTLY_PULLED, f"serve --pull has yet to fetch, or has removed, {what}")


def gap_in(model: Model) -> Problem | None:
    """Why a model with no fault in any file may still be incomplete."""
    main = model.main
    if main and not main.is_listed_whole and may_be_unfinished(model):
        listed = {entry.digest.hex for entry in main.file_list.entries.values()} if main.file_list else set()
        if _digests_begun(model) - listed:
            return model.gap or _UNFINISHED
    return model.gap


def lacks_weights(model: Model) -> bool:
    """Whether the model should have weights, and has none."""
    scan, main = model.scan, model.main
    if scan.only or (main and (main.origin.source or (main.repo and main.repo.type != "model"))):
        return False
    if _has_own_weights(model):
        return False
    if main and main.file_list and main.file_list.whole:
        weights = (name for name in main.file_list.entries if role_of(name) == "weights")
        return any(not _is_in_nested_model(scan, name) for name in weights)
    config = _json_in(scan, _CONFIG)
    is_for_a_model = isinstance(config, dict) and ("architectures" in config or "model_type" in config)
    return is_for_a_model or (_PIPELINE in scan.files and not scan.nested)


def _has_own_weights(model: Model) -> bool:
    """Whether the weights here may be the model's, in any format, and are not only a head, a projector or the like."""
    sizes = _weights_here(model.scan)
    if not sizes or _is_named_as_the_model(model.scan, sizes):
        return bool(sizes)
    return sum(sizes.values()) * _MOST_SHRINKING >= _size_of_own_weights(model)


def _weights_here(scan: Scan) -> dict[str, int]:
    sizes = dict.fromkeys(scan.flawed, 0) | {name: stat.size for name, stat in scan.files.items()}
    return {name: size for name, size in sizes.items() if role_of(name) == "weights"}


def _is_named_as_the_model(scan: Scan, weights: Mapping[str, int]) -> bool:
    """Whether these weights have a name that loaders know for the config's model. Without a config, any name does."""
    copies = (each for each in find_weight_sets(weights) if each.role in (*MAIN_ROLES, "export", "original"))
    return _CONFIG not in scan.files or any(each.component == "" for each in copies)


def _size_of_own_weights(model: Model) -> int:
    """The size of the weights that belong beside the config, by the file list or an index. 0 if neither tells."""
    if (main := model.main) and main.file_list and main.file_list.whole:
        sets = find_weight_sets(main.file_list.sizes())
        return min((each.size for each in sets if each.role in MAIN_ROLES and each.folder == ""), default=0)
    for name in model.scan.files:
        if role_of(name) == "index" and "/" not in name:
            with contextlib.suppress(TypeError, LookupError, ValueError, OverflowError):
                return int(_json_in(model.scan, name)["metadata"]["total_size"])
    return 0


def _is_in_nested_model(scan: Scan, name: str) -> bool:
    return any(disk.is_inside(scan.path(name), nested) for nested in scan.nested)


def is_all_chosen(model: Model) -> bool:
    """Whether a noted selection accounts for all of the repo's files that are here, so that the rest was left out."""
    return bool(model.expected) and all(each.required and each.version.selected for each in model.expected.values())


def may_be_unfinished(model: Model) -> bool:
    """Whether another client has left a partial, and the model or one of its parts has no weights."""
    if not _digests_begun(model):
        return False
    files, weights = model.scan.files, _weights_here(model.scan)
    parts = {posixpath.dirname(name) for name in files if _PIPELINE in files and name.endswith("/config.json")}
    has_bare_part = bool(parts - set(map(posixpath.dirname, weights)))
    return has_bare_part or not (weights and _is_named_as_the_model(model.scan, weights))


def _is_on_disk(scan: Scan, name: str) -> bool:
    return name in scan.files or name in scan.flawed


def _json_in(scan: Scan, name: str) -> Any:
    with contextlib.suppress(OSError, ValueError, RecursionError):
        return json.loads(disk.read_small(scan.path(name), MIB) or b"null") if name in scan.files else None
    return None


def _digests_begun(model: Model) -> set[str]:
    """The digests that abandoned partials were for, leaving out partials older than the last noted selection."""
    main = model.main
    if not main or main.origin.is_locked or not model.scan.partials:
        return set()
    since = main.origin.noted_at if main.selected is not None else 0.0
    partials = (each for each in model.scan.partials if each.is_foreign or main.selected is None)
    here = {each.entry.digest.hex for name, each in model.expected.items() if not each.has_size}
    return {each.key for each in partials if each.key and each.stat and each.stat.mtime_ns / 1e9 >= since} - here


def _begun_by_others(model: Model) -> Iterator[tuple[str, Problem]]:
    """The files that another client's partials show it was asked for, unless other weights here serve instead."""
    files, file_list = model.scan.files, model.main and model.main.file_list
    if not (file_list and (digests := _digests_begun(model))):
        return
    roles, series = set(map(role_of, files)), set(map(series_of, files)) - {None}
    if not _has_own_weights(model):
        roles.discard("weights")

    def is_needed(name: str) -> bool:
        role = role_of(name)
        is_in_begun_set = role == "data" and series_of(name) in series
        return not files or is_in_begun_set or (role in ("weights", "data") and role not in roles)

    begun = {name for name, entry in file_list.entries.items() if entry.digest.hex in digests and name not in files}
    if begun := set(filter(is_needed, begun)):
        begun_series = set(map(series_of, begun)) - {None}
        begun |= sets_with(begun, file_list.sizes()) | {n for n in file_list.entries if series_of(n) in begun_series}
    yield from ((name, BEGUN) for name in begun)


def _begun_by_aria2(model: Model) -> Iterator[tuple[str, Problem]]:
    scan, file_lists = model.scan, [version.file_list for version in model.versions if version.file_list]
    for control in scan.files:
        name = control.removesuffix(ARIA2_SUFFIX)
        is_known = not file_lists or any(name in file_list.entries for file_list in file_lists)
        if name != control and control not in model.expected and is_known and aria2_progress(scan.path(name)):
            yield name, Problem("missing", "aria2c began it, and only its control file is here")


def _interrupted_repairs(model: Model) -> Iterator[tuple[str, Problem]]:
    for name, digest in model.scan.adopted.items():
        entries = [entry for version in model.versions if (entry := version.entry(name))]
        is_unlisted = not any(version.file_list for version in model.versions)
        if is_unlisted or any(entry.digest.hex == digest for entry in entries):
            yield name, INTERRUPTED_REPAIR


def _parts(model: Model) -> Iterator[tuple[str, Problem]]:
    """The parts that a pipeline's model_index.json and a sentence-transformers modules.json name."""
    scan, main = model.scan, model.main
    has_weights = any(role_of(name) == "weights" for name in scan.files)
    if scan.only or not has_weights or is_all_chosen(model):
        return
    sizes = main.file_list.sizes() if main and main.file_list and main.file_list.whole else None
    for index, folder in _named_parts(scan):
        if not _is_in_nested_model(scan, folder):
            yield from _needed_by_part(scan, index, folder, sizes)


def _needed_by_part(scan: Scan, index: str, folder: str, sizes: dict[str, int] | None) -> list[tuple[str, Problem]]:
    """The part's files, if the repo's `sizes` are known. Otherwise its folder, if that is evidently not whole."""
    here = [name for name in (*scan.files, *scan.flawed) if name.startswith(folder + "/")]
    problem = Problem("missing", f"{index} calls for it") if here or index == _MODULES else LEFT_OUT_PART
    lacks_its_weights = not any(role_of(name) == "weights" for name in here)
    if sizes is not None:
        return [(name, problem) for name in _files_of_part(sizes, folder, lacks_its_weights)]
    is_bare_config = lacks_its_weights and f"{folder}/config.json" in here and index == _PIPELINE
    return [(folder, problem)] if is_bare_config or not here else []


def _named_parts(scan: Scan) -> Iterator[tuple[str, str]]:
    """Each part's folder, after the name of the file that calls for it."""
    pipeline, modules = _json_in(scan, _PIPELINE), _json_in(scan, _MODULES)
    for name, kind in pipeline.items() if isinstance(pipeline, dict) else ():
        is_part = isinstance(kind, list) and len(kind) == 2 and all(isinstance(word, str) for word in kind)
        if is_part and name.isidentifier() and not name.startswith("_") and name not in _OPTIONAL_PARTS:
            yield _PIPELINE, name
    for module in modules if isinstance(modules, list) else ():
        folder = module.get("path") if isinstance(module, dict) else None
        # A Normalize module has no files, so its folder exists in no repo.
        if isinstance(folder, str) and folder.replace("_", "").isalnum() and "Normalize" not in str(module.get("type")):
            yield _MODULES, folder


def _files_of_part(sizes: Mapping[str, int], folder: str, with_weights: bool) -> list[str]:
    """The part's config, and if it needs them, one copy of its weights."""
    inside = {name: size for name, size in sizes.items() if posixpath.dirname(name) == folder}
    configs = [name for name in inside if posixpath.basename(name) in _PART_CONFIGS]
    if not with_weights:
        return configs
    spare = redundant_weights(inside, "auto", None)[0]
    return [name for name in inside if name not in spare and is_needed_to_load(name)]


def _under_loaders_names(model: Model) -> Iterator[tuple[str, Problem]]:
    """The renamed files beside a config, which are missing to a loader since it knows only the repo's names."""
    files = model.scan.files
    in_place = (name for name, each in model.expected.items() if name == each.entry.path and name in files)
    supplied = {posixpath.dirname(name) for name in in_place if role_of(name) == "weights"}
    for name, expected in model.expected.items():
        path, folder = expected.entry.path, posixpath.dirname(expected.entry.path)
        is_renamed = name != path and name in files and expected.trust > Trust.GUESSED
        if not is_renamed or is_gguf(path) or not is_needed_to_load(path):
            continue
        has_config = posixpath.join(folder, "config.json") in model.expected and not model.scan.only
        if has_config and (series_of(path) or role_of(path) != "weights" or folder not in supplied):
            yield path, here_as(name)


def here_as(name: str) -> Problem:
    """The problem of an absent file whose bytes are here under `name`."""
    return Problem("missing", f"loaders need it under this name, and it is here as {name}")

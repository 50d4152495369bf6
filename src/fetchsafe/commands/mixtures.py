"""Folders in which each file may be a faithful copy, and the whole still a model that never existed."""

import posixpath
from collections.abc import Callable
from functools import cache, partial

from fetchsafe.check.judge import MIXED
from fetchsafe.check.place import Place
from fetchsafe.check.structure import is_needed_to_load
from fetchsafe.check.subject import Subject
from fetchsafe.formats.base import Problem
from fetchsafe.names.paths import series_of
from fetchsafe.names.roles import role_of, suffix_of
from fetchsafe.names.shadowing import SHADOWING, SHADOWING_DETAIL, hidden_by
from fetchsafe.stores import hf_files
from fetchsafe.stores.folder.destination import HF_HOME, FolderDestination
from fetchsafe.stores.folder.origins import Origin


def doubt_mixed_notes(subject: Subject, origin: Origin) -> None:
    """With no listing. Single weight files from many repos often share a folder, but then it has no config."""

    def model_of(name: str) -> object:
        config = posixpath.join(posixpath.dirname(name), "config.json")
        return config if config in origin.commits and is_needed_to_load(name) else series_of(name)

    @cache
    def may_be_same_repo(commit: str) -> bool:
        listing = hf_files.usable_tree(subject.path(HF_HOME), commit)
        return listing is None or any(name in listing or series_of(name) for name in newest)

    newest = [name for name, commit in origin.commits.items() if commit == origin.commit]
    current = set(map(model_of, newest)) - {None}
    for name, commit in origin.commits.items():
        if commit != origin.commit and model_of(name) in current and name in subject.files and may_be_same_repo(commit):
            subject.doubts[name] = "it was fetched at another commit than the rest of its set; only a listing can tell"


def flag_old_weights(place: Place, subject: Subject, left_from: Callable[[str], str | None]) -> None:
    """Of the files that another commit has left behind, most do no harm. `left_from` gives a file's commit."""
    manifest = subject.manifest
    if not (manifest and subject.other_commits):
        return
    weights = [name for name in manifest.entries if role_of(name) == "weights"]
    supplied = {posixpath.dirname(name) for name in weights if name in subject.files}
    # By format, since a GGUF from one repo often lies beside the tokenizer of another.
    lacking = {_place_and_format(name) for name in weights if posixpath.dirname(name) not in supplied}
    for name in list(filter(subject.is_extra, subject.files)):
        if role_of(name) != "weights" or not subject.covers(name) or not (commit := left_from(name)):
            continue
        since = f"left from commit {commit[:8]}"
        if _place_and_format(name) in lacking:
            detail = f"{since}, and the weights of {manifest.commit[:8]} are not here; fetchsafe get fetches them"
            place.add(subject.finding(name, Problem(MIXED, detail), "unchecked"))
        # Only a whole listing can show that the repo does not have two formats.
        elif f"{name}.index.json" in manifest.entries or (subject.is_foreign(name) and subject.hidden_by(name)):
            problem = Problem(MIXED, f"{since}; loaders take it in place of the weights of {manifest.commit[:8]}")
            store = FolderDestination(subject.folder, manifest.repo, manifest.commit)
            place.add(subject.finding(name, problem, "damage", 0), partial(store.set_aside, subject.path(name), name))
            del subject.files[name]  # no more is to be said of it


def flag_shadowing_neighbours(place: Place) -> None:
    """Weights of an earlier repo in the same folder, however faithful to that repo."""
    main, *neighbours = place.subjects
    here = {name for subject in place.subjects for name in subject.files}
    for name in (name for subject in neighbours for name in subject.files if subject.covers(name)):
        if any(hidden in main.files and main.entry(hidden) for hidden in hidden_by(name, here.__contains__)):
            place.add(main.finding(name, Problem(SHADOWING, SHADOWING_DETAIL), "unchecked"))


def _place_and_format(name: str) -> tuple[str, str]:
    """The same loader takes either of PyTorch's formats."""
    suffix = suffix_of(name)
    return posixpath.dirname(name), "safetensors" if suffix == "bin" else suffix

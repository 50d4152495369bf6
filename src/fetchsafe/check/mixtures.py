"""Files that are each right, and make a model that never existed: from two repos, or from two commits."""

import posixpath
from collections.abc import Iterator, Mapping

from fetchsafe.check.expected import Expected, Model, Version
from fetchsafe.check.judge import WITHOUT_FAULT, Outcome
from fetchsafe.check.observe import MIXED
from fetchsafe.formats.base import Problem
from fetchsafe.names.quants import is_gguf
from fetchsafe.names.roles import SHADOWING, SHADOWING_DETAIL, hidden_by, role_of, suffix_of
from fetchsafe.names.shards import series_of
from fetchsafe.stores.scan import SetAside


def mixtures(model: Model, outcomes: Mapping[str, Outcome]) -> Iterator[tuple[str, Outcome]]:
    """New outcomes for files that had no fault of their own."""
    main = model.main
    for name in model.names if main else ():
        expected = model.expected.get(name)
        if name not in model.scan.files or name not in outcomes or outcomes[name].state not in WITHOUT_FAULT:
            continue
        is_main = expected is not None and expected.version is main
        found = None if is_main or role_of(name) != "weights" else _shadowing(model, name, expected)
        if expected and len(model.versions) > 1:
            found = found or _left_behind(model, name, expected) or _from_another_download(model, name, expected)
        if found:
            yield name, found


def _is_same_repo(one: Version, other: Version) -> bool:
    return one.repo is not None and one.repo.is_same(other.repo)


def _shadowing(model: Model, name: str, expected: Expected | None) -> Outcome | None:
    """Weights that transformers loads in place of the main repo's."""
    scan, main = model.scan, model.versions[0]
    hidden = [other for other in hidden_by(name, scan.files.__contains__) if main.entry(other)]
    if main.file_list and expected and _is_same_repo(expected.version, main) and not main.entry(name):
        # Only a whole file list can show that the repo does not have two formats.
        if f"{name}.index.json" in hidden or (hidden and main.file_list.whole):
            then, now = str(expected.version.commit)[:8], main.file_list.commit[:8]
            problem = Problem(MIXED, f"left from commit {then}; loaders take it in place of the weights of {now}")
            remedy = SetAside(scan.path(name), name, scan.files[name], main.file_list.repo, main.file_list.commit)
            return Outcome("damaged", problem, remedy, 0)
        return None
    # A sound conversion to another format is left in peace: some servers write one into every snapshot.
    if f"{name}.index.json" in hidden or (hidden and expected):
        return Outcome("unproven", Problem(SHADOWING, SHADOWING_DETAIL))
    return None


def _left_behind(model: Model, name: str, expected: Expected) -> Outcome | None:
    """Weights of an earlier commit, which are all that would load because their successors are not here."""
    main = model.versions[0]
    if not (main.file_list and role_of(name) == "weights" and _is_same_repo(expected.version, main)):
        return None
    if expected.version is main or main.entry(name) or main.entry(expected.entry.path) or is_gguf(name):
        return None
    successors = [path for path in main.file_list.entries if role_of(path) == "weights"]
    successors = [path for path in successors if posixpath.dirname(path) == posixpath.dirname(name)]
    if _format_of(name) not in map(_format_of, successors) or any(path in model.scan.files for path in successors):
        return None
    then, now = str(expected.version.commit)[:8], main.file_list.commit[:8]
    detail = f"left from commit {then}, and the weights of {now} are not here; fetchsafe get fetches them"
    return Outcome("unproven", Problem(MIXED, detail))


def _format_of(name: str) -> str:
    """The same loader takes either of PyTorch's formats."""
    return "safetensors" if suffix_of(name) == "bin" else suffix_of(name)


def _from_another_download(model: Model, name: str, expected: Expected) -> Outcome | None:
    own = expected.version
    is_weights = role_of(name) == "weights"
    for other_name in _loaded_with(model, name) if is_weights else ():
        other = model.expected[other_name]
        if other.version is own or (series_of(other_name) and other.version.origin.noted_at < own.origin.noted_at):
            continue
        may_be_one_repo = not (own.repo and other.version.repo) or _is_same_repo(own, other.version)
        is_untold = may_be_one_repo and not (own.file_list or other.version.file_list)
        if _lists_another(own, other) or _lists_another(other.version, expected) or is_untold:
            source = "another commit" if may_be_one_repo else other.version.repo
            return Outcome(
                "unproven", Problem(MIXED, f"the {posixpath.basename(other_name)} beside it is from {source}")
            )
    # A later download, which may be of the same repo, has another version of this file.
    for later in model.unnamed_versions if own.repo else model.versions:
        if later.origin.noted_at > own.origin.noted_at and _lists_another(later, expected):
            detail = f"it is from commit {str(own.commit)[:8]}, and a later download is from {str(later.commit)[:8]}"
            return Outcome("unproven", Problem(MIXED, detail))
    return None


def _loaded_with(model: Model, name: str) -> Iterator[str]:
    """The config beside a weights file, and the other shards of its set."""
    config = posixpath.join(posixpath.dirname(name), "config.json")
    if config in model.expected and config in model.scan.files and not is_gguf(name):
        yield config
    if series := series_of(name):
        yield from model.shards_here.get(series, ())


def _lists_another(version: Version, expected: Expected) -> bool:
    """Whether this version has other contents under the file's name."""
    entry = version.entry(expected.entry.path)
    return entry is not None and entry.digest != expected.entry.digest

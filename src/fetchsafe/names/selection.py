"""Decides which files of a repo were asked for."""

import fnmatch
import heapq
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal

from fetchsafe.core.errors import NoSuchFileError, UsageError
from fetchsafe.core.registries import REGISTRIES
from fetchsafe.core.text import printable, shell_word
from fetchsafe.names.quants import is_gguf, other_quants
from fetchsafe.names.reference import is_repo_id, quoted_safely
from fetchsafe.names.roles import role_of
from fetchsafe.names.weights import find_weight_sets, normal_weights, redundant_weights

_POSIX_CLASSES = {"alnum": "0-9A-Za-z", "alpha": "A-Za-z", "digit": "0-9", "lower": "a-z", "upper": "A-Z"}
_REPO_ID = re.compile(r"(?:datasets/|spaces/)?\w[\w.-]*/([\w.-]+)(?:@[^:]+)?(?::[\w.+-]+)?")
_FILE_ENDING = re.compile(r"\.[a-z][a-z0-9]{2,}$|\.(?:pt|py|md|h5|gz)$")
_URLS_WITHOUT_SCHEME = ("git@", *(f"{host}/" for info in REGISTRIES.values() for host in info.hosts))
_LIST_HINT = "to see the repo's files, use the get command with only the repo and --dry-run"


@dataclass(frozen=True)
class Selection:
    """The names, patterns and choices that say which files are wanted."""

    files: tuple[str, ...] = ()
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    weights: str | None = None
    variant: str | None = None
    quant: str | None = None
    dialect: Literal["hf", "hfd"] = "hf"
    """How `include` and `exclude` are read: as hf's globs or as hfd's unanchored regular expressions."""


@dataclass(frozen=True)
class Selected:
    """The paths that a selection picks, and the warnings about it."""

    paths: list[str]
    warnings: list[str]


def select(selection: Selection, sizes: Mapping[str, int]) -> Selected:
    """Raises UsageError when a named file is absent or nothing is left."""
    if selection == Selection(dialect=selection.dialect):
        return Selected(list(sizes), [])
    named, wanted = _find_files(selection.files, sizes)
    included, idle_includes = _match_all(selection.include, sizes, selection.dialect)
    excluded, idle_excludes = _match_all(selection.exclude, sizes, selection.dialect)
    wanted = wanted | included if selection.files or selection.include else set(sizes)
    if not wanted:
        raise _nothing_matches(selection.include, sizes)
    if selection.quant and not any(map(is_gguf, wanted - named)):
        wanted.update(filter(is_gguf, sizes))  # a quant adds to the files that were named beside it

    # Weights are chosen among what the filters leave, so that an excluded copy never displaces the only other one.
    left = {path: size for path, size in sizes.items() if path in named or (path in wanted and path not in excluded)}
    if not left:
        raise UsageError("--exclude leaves no file to fetch", "drop or narrow a pattern of --exclude")
    dropped, notes = _unwanted_weights(selection, left, sizes)
    warnings = [
        f"{flag} {shell_word(pattern)} matches no file"
        for flag, patterns in (("--include", idle_includes), ("--exclude", idle_excludes))
        for pattern in patterns
    ]
    return Selected([path for path in left if path in named or path not in dropped], warnings + notes)


def excluded_by(selection: Selection, paths: Collection[str]) -> set[str]:
    return _match_all(selection.exclude, paths, selection.dialect)[0]


def _unwanted_weights(
    selection: Selection, left: Mapping[str, int], sizes: Mapping[str, int]
) -> tuple[set[str], list[str]]:
    if not (selection.weights or selection.variant or selection.quant):
        return set(), []
    weights = normal_weights(selection.weights or "auto")
    if selection.quant:
        if weights not in ("auto", "gguf"):
            raise UsageError(f"a quant is a GGUF file, but --weights asks for {weights}", "leave out one of the two")
        quants, quant_notes = other_quants(left, selection.quant)
        rest = {path: size for path, size in left.items() if path not in quants}
        return quants | redundant_weights(rest, "gguf", selection.variant)[0], quant_notes
    if len(left) < len(sizes) and not find_weight_sets(left):
        redundant_weights(sizes, weights, selection.variant)  # a format that the repo lacks is still a mistake
        return set(), ["the files and patterns given leave no weights to choose among"]
    return redundant_weights(left, weights, selection.variant)


def _looks_like_a_repo(typed: str, paths: Collection[str]) -> bool:
    """A URL, or owner/name that begins with none of the repo's folders and does not end as a file does."""
    if "://" in typed or typed.startswith(_URLS_WITHOUT_SCHEME):
        return True
    if not (parts := _REPO_ID.fullmatch(typed)) or _FILE_ENDING.search(parts[1]):
        return False
    return not any(path.startswith(typed.split("/")[0] + "/") for path in paths)


def _find_files(files: tuple[str, ...], paths: Collection[str]) -> tuple[set[str], set[str]]:
    """The files that were named exactly, and all that the names cover as files, folders or globs."""
    named: set[str] = set()
    covered: set[str] = set()
    other_repos = []
    for typed in files:
        name = "/".join(part for part in typed.strip().replace("\\", "/").split("/") if part not in ("", "."))
        if typed in paths or name in paths:
            named.add(typed if typed in paths else name)
            continue
        folder = f"{name}/" if name else ""
        found = [path for path in paths if path.startswith(folder)] or _match_glob(name, paths)
        if found and typed.strip():
            covered.update(found)
        elif _looks_like_a_repo(typed.strip(), paths):
            other_repos.append(typed)
        else:
            raise _no_such_file(typed, name, paths)
    if other_repos:
        error = NoSuchFileError(
            f"the repo has no file or folder {quoted_safely(other_repos[0])}, which looks like another repo",
            "name either one repo and its files, or only repos; a list for --input-file takes repos and files' URLs",
        )
        error.other_repos = tuple(other_repos)
        raise error
    return named, covered | named


def _no_such_file(typed: str, name: str, paths: Collection[str]) -> UsageError:
    hint = _LIST_HINT
    if nearest := _nearest_name(name, paths):
        hint = f"did you mean {shell_word(nearest)}?"
    elif is_repo_id(name) and role_of(name) == "other":
        hint += f"; if it is another repo, write hf://{name}"
    kind = NoSuchFileError if typed.strip() else UsageError
    return kind(f"the repo has no file or folder '{printable(typed)}'", hint)


def _match_all(patterns: tuple[str, ...], paths: Collection[str], dialect: str) -> tuple[set[str], list[str]]:
    """The paths that any pattern matches, and the patterns that match none."""
    matched: set[str] = set()
    idle = []
    for pattern in dict.fromkeys(patterns):
        found = _match_hfd(pattern, paths) if dialect == "hfd" else _match_glob(pattern, paths)
        matched.update(found)
        if not found:
            idle.append(pattern)
    return matched, idle


def _match_glob(pattern: str, paths: Collection[str]) -> list[str]:
    pattern = pattern.replace("\\", "/")
    if "[" in pattern and pattern in paths:
        return [pattern]
    matches = re.compile(fnmatch.translate(pattern + "*" if pattern.endswith("/") else pattern)).match
    return [path for path in paths if matches(path.replace("\\", "/"))]


def _match_hfd(pattern: str, paths: Collection[str]) -> list[str]:
    # Leading stars add nothing to an unanchored search, and make it quadratic.
    expression = re.sub(r"^\*+(?![*?+{])", "", pattern).replace(".", r"\.")
    expression = re.sub(r"\*+", ".*", expression)
    for name, members in _POSIX_CLASSES.items():
        expression = expression.replace(f"[:{name}:]", members)
    try:
        return list(filter(re.compile(expression).search, paths))
    except (re.error, OverflowError, RecursionError):
        raise UsageError(
            f"{shell_word(pattern)} is not a valid pattern",
            "hfd reads it as a regular expression in which * stands for anything; escape ( ) [ ] + ? with a backslash",
        ) from None


def _nothing_matches(patterns: tuple[str, ...], paths: Collection[str]) -> UsageError:
    if not paths:
        return UsageError("the repo has no files at this revision", "check the revision and the repo type")
    nearest = _nearest_name(patterns[0].removeprefix("./"), paths)
    return UsageError(
        f"no file matches --include {' '.join(map(shell_word, patterns))}",
        f"the nearest name is {shell_word(nearest)}; patterns are case-sensitive" if nearest else _LIST_HINT,
    )


def _nearest_name(name: str, paths: Collection[str]) -> str | None:
    import difflib  # only an error needs it

    target = name.lower().replace("*", "")[-200:]
    if not target or not paths:
        return None
    lowered = {path.lower(): path for path in paths}
    lowered |= {folder.lower(): folder for folder in {path.rpartition("/")[0] for path in paths} if folder}
    if same := [path for path in lowered if path == target or path.endswith("/" + target)]:
        return lowered[min(same, key=lambda path: (len(path), path))]

    # Comparing properly is slow, so shared fragments make a shortlist first.
    fragments = {target[start : start + 3] for start in range(0, len(target), 1 + len(target) // 24)}
    shortlist = heapq.nlargest(100, lowered, key=lambda path: (sum(map(path.__contains__, fragments)), -len(path)))

    def likeness(path: str) -> float:
        tail = path[-len(target) :] if name.startswith("*") else path.rpartition("/")[2]
        whole, part = (difflib.SequenceMatcher(None, target, text[-200:]).ratio() for text in (path, tail))
        return max(whole, 0.95 * part)

    best = max(shortlist, key=likeness)
    return lowered[best] if likeness(best) >= 0.5 else None

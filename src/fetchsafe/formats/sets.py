"""Checks the rules that span files: shard indexes, numbered shards, GGUF splits and ONNX external data."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping

from fetchsafe.core.units import counted, part_of
from fetchsafe.formats.base import Inspection, Problem
from fetchsafe.formats.reading import first_of, oddity, shown, too_large
from fetchsafe.names.roles import role_of
from fetchsafe.names.shards import Series, parse_shard

MAX_NUMBERED_PARTS = 10_000

_ABSOLUTE = re.compile(r"[/\\]|[A-Za-z]:")

_PathProblem = tuple[str, Problem]


def check_sets(
    inspections: Mapping[str, Inspection],
    sizes: Mapping[str, int],
    listed: Collection[str] | None,
    selected: Collection[str] | None,
) -> list[tuple[str, Problem]]:
    """Each file at fault with its problem, at most one of a kind for a file.

    `sizes` has every file on disk, `listed` every file in the repo if that is known, and `selected` the recorded
    selection if there is one. The caller reports selected files that are absent.
    """
    files = _Files(inspections, sizes, listed, has_selection=selected is not None)
    findings: dict[tuple[str, str], _PathProblem] = {}
    for rule in (_indexes, _numbered_shards, _external_data):
        for path, problem in rule(files):
            findings.setdefault((path, problem.kind), (path, problem))
    return list(findings.values())


class _Files:
    """The files on disk and in the file list, as the rules for sets need them."""

    def __init__(
        self,
        inspections: Mapping[str, Inspection],
        sizes: Mapping[str, int],
        listed: Collection[str] | None,
        has_selection: bool,
    ) -> None:
        self.inspections = inspections
        self.sizes = sizes
        self.listed = None if listed is None else frozenset(listed)
        self.has_selection = has_selection
        self.weights = [path for path in (sizes if listed is None else listed) if role_of(path) == "weights"]
        self.weight_folders = {_folder(path) for path in self.weights}
        self.shards = {
            path: {name: _resolve(path, name) for name in dict.fromkeys(inspection.weight_map.values())}
            for path, inspection in inspections.items()
            if inspection.weight_map
        }
        """For each readable index, its shards as written and as paths; None where a name leaves the repo."""

    def is_damaged(self, path: str) -> bool:
        return path in self.inspections and any(problem.damage for problem in self.inspections[path].problems)

    def missing(self, members: Iterable[str], detail: str) -> Iterator[_PathProblem]:
        """A problem for each member that is not on disk. With a recorded selection, the caller reports those."""
        if not self.has_selection:
            for member in members:
                if member not in self.sizes and (self.listed is None or member in self.listed):
                    yield member, Problem("missing", detail)

    def absent_from_repo(
        self, owner: str, members: list[str], verb: str, *, can_be_stale: bool
    ) -> Iterator[_PathProblem]:
        """The problem of the file `owner`, if it refers to members that are neither in the repo nor on disk."""
        if self.listed is None:
            return
        if lacking := [member for member in members if member not in self.listed and member not in self.sizes]:
            stale = can_be_stale and self.listed.isdisjoint(members) and _folder(owner) in self.weight_folders
            detail = f"{verb} {first_of([_file_name(member) for member in lacking])}, which the repo does not have"
            yield owner, Problem("stale-index" if stale else "broken-set", detail, damage=not stale)


def _indexes(files: _Files) -> Iterator[_PathProblem]:
    for index, shards in files.shards.items():
        yield from _unsafe(index, shards)
        members = sorted({path for path in shards.values() if path})
        yield from files.absent_from_repo(index, members, "names", can_be_stale=True)
        if any(member in files.sizes for member in members):
            yield from files.missing(members, f"a shard that {shown(_file_name(index))} names")
            yield from _absent_tensors(files, index)
        elif members and files.listed is None and _folder(index) in files.weight_folders:
            detail = f"names {counted(len(members), 'shard')}, but the weights beside it are others"
            yield index, Problem("stale-index", detail, damage=False)


def _absent_tensors(files: _Files, index: str) -> Iterator[_PathProblem]:
    held = {
        name: tensors
        for name, path in files.shards[index].items()
        if path and path in files.inspections and not files.is_damaged(path)
        if (tensors := files.inspections[path].tensors) is not None
    }
    weight_map = files.inspections[index].weight_map or {}
    if absent := [tensor for tensor, name in weight_map.items() if name in held and tensor not in held[name]]:
        detail = f"names tensor {first_of(absent)}, not found in {shown(weight_map[absent[0]])}"
        yield index, Problem("stale-index", detail, damage=False)


def _numbered_shards(files: _Files) -> Iterator[_PathProblem]:
    """The problems of sets that are named like `model-00001-of-00003` and that no index in use describes."""
    indexed = {path for shards in files.shards.values() for path in shards.values() if path}
    in_use = _group(path for path in indexed if path in files.sizes)
    superseding = {(series.prefix, series.suffix) for series in in_use}
    on_disk = (path for path in files.sizes if "of" in path and role_of(path) == "weights")
    for series, known in _group({*files.weights, *on_disk}).items():
        present = [known[number] for number in sorted(known) if known[number] in files.sizes]
        if not present or series in in_use:
            continue
        total = int(series.total)
        if total > MAX_NUMBERED_PARTS:
            yield present[0], too_large(f"a set of {total:,} parts")
            continue
        members = _members_of(series, known)
        # Where an index names another sharding of the same weights, no loader opens this one.
        leftover = (series.prefix, series.suffix) in superseding
        if not leftover:
            yield from files.absent_from_repo(present[0], members, "belongs with", can_be_stale=True)
        if not leftover or files.listed is not None:
            yield from files.missing(members, f"one of a set of {counted(len(members), 'part')}")
        yield from _gguf_split(files, members)
    yield from _renamed_splits(files)


def _members_of(series: Series, known: dict[int, str]) -> list[str]:
    """The paths of all shards of a series, in order, given some by their numbers."""
    total = int(series.total)
    width = min(len(path) for path in known.values()) - len(series.member(0, 1)) + 1
    # Most sets count from 1. Some that count from 0 also have a shard numbered `total`, which only an index can tell.
    numbers = range(total) if 0 in known else range(1, total + 1)
    names = {number: series.member(number, width) for number in numbers} | known
    return [names[number] for number in sorted(names)]


def _group(paths: Iterable[str]) -> dict[Series, dict[int, str]]:
    """The numbered shards among `paths`, by series and number. A lone name that may be no shard is left out."""
    groups: dict[Series, dict[int, str]] = defaultdict(dict)
    certain = set()
    for path in sorted(paths):
        if shard := parse_shard(path):
            groups[shard.series][shard.number] = path
            if shard.implies_others:
                certain.add(shard.series)
    return {series: known for series, known in groups.items() if len(known) > 1 or series in certain}


def _gguf_split(files: _Files, members: list[str]) -> Iterator[_PathProblem]:
    """The problems of GGUF parts whose headers disagree with their names, or on the number of tensors."""
    splits = []
    for place, path in enumerate(members):
        split = files.inspections[path].split if path in files.inspections else None
        if split and (split.number, split.count) == (place, len(members)):
            splits.append(split)
        elif split:
            yield path, Problem("broken-set", f"holds part {split.number + 1} of {split.count}, despite its name")
    if len(splits) == len(members) and (declared := splits[0].tensors_in_set) is not None:
        held = sum(split.tensors_in_part for split in splits)
        if held != declared:
            yield members[0], Problem("broken-set", f"the parts hold {counted(held, 'tensor')}, not {declared:,}")


def _renamed_splits(files: _Files) -> Iterator[_PathProblem]:
    for path, inspection in files.inspections.items():
        if (split := inspection.split) and not parse_shard(path):
            yield path, oddity(f"part {split.number + 1} of {split.count}, under a name that does not lead to the rest")


def _external_data(files: _Files) -> Iterator[_PathProblem]:
    needed: dict[str, int] = {}
    for model, inspection in files.inspections.items():
        if not inspection.external_data:
            continue
        paths = {name: _resolve(model, name) for name in inspection.external_data}
        yield from _unsafe(model, paths)
        members = sorted({path for path in paths.values() if path})
        # An ONNX model cannot load without its own data, whatever other weights lie beside it.
        yield from files.absent_from_repo(model, members, "keeps its weights in", can_be_stale=False)
        yield from files.missing(members, f"holds the weights of {shown(_file_name(model))}")
        for name, path in paths.items():
            if path:
                needed[path] = max(needed.get(path, 0), inspection.external_data[name])
    for path, end in needed.items():
        if files.sizes.get(path, end) < end and not files.is_damaged(path):
            yield path, Problem("truncated", part_of(files.sizes[path], end), expected_size=end)


def _unsafe(owner: str, paths: Mapping[str, str | None]) -> Iterator[_PathProblem]:
    if names := [name or '""' for name, path in paths.items() if path is None]:
        yield owner, Problem("unsafe-path", f"names {first_of(names)}, not a file inside the repo")


def _resolve(owner: str, name: str) -> str | None:
    """The path of a file that `owner` names, or None if on any system it would lie outside the repo."""
    if _ABSOLUTE.match(name) or "\0" in name:
        return None
    parts = owner.split("/")[:-1]
    steps = name.replace("\\", "/").split("/")
    for step in steps:
        if step == "..":
            if not parts:
                return None
            parts.pop()
        elif step not in ("", "."):
            parts.append(step)
    return None if steps[-1] in ("", ".", "..") else "/".join(parts)


def _folder(path: str) -> str:
    return path.rpartition("/")[0]


def _file_name(path: str) -> str:
    return path.rpartition("/")[2]

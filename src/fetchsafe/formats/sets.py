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

_Finding = tuple[str, Problem]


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
    tree = _Tree(inspections, sizes, listed, has_selection=selected is not None)
    findings: dict[tuple[str, str], _Finding] = {}
    for rule in (_indexes, _numbered_shards, _external_data):
        for path, problem in rule(tree):
            findings.setdefault((path, problem.kind), (path, problem))
    return list(findings.values())


class _Tree:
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

    def missing(self, members: Iterable[str], detail: str) -> Iterator[_Finding]:
        """The absent members of a set that is partly present."""
        if not self.has_selection:
            for member in members:
                if member not in self.sizes and (self.listed is None or member in self.listed):
                    yield member, Problem("missing", detail)

    def unpublished(self, owner: str, members: list[str], verb: str, *, can_be_stale: bool) -> Iterator[_Finding]:
        """The fault of `owner`, if its set has members that are neither in the repo nor on disk."""
        if self.listed is None:
            return
        if lacking := [member for member in members if member not in self.listed and member not in self.sizes]:
            stale = can_be_stale and self.listed.isdisjoint(members) and _folder(owner) in self.weight_folders
            detail = f"{verb} {first_of([_file_name(member) for member in lacking])}, which the repo does not have"
            yield owner, Problem("stale-index" if stale else "broken-set", detail, damage=not stale)


def _indexes(tree: _Tree) -> Iterator[_Finding]:
    for index, shards in tree.shards.items():
        yield from _unsafe(index, shards)
        members = sorted({path for path in shards.values() if path})
        yield from tree.unpublished(index, members, "names", can_be_stale=True)
        if any(member in tree.sizes for member in members):
            yield from tree.missing(members, f"a shard that {shown(_file_name(index))} names")
            yield from _absent_tensors(tree, index)
        elif members and tree.listed is None and _folder(index) in tree.weight_folders:
            detail = f"names {counted(len(members), 'shard')}, but the weights beside it are others"
            yield index, Problem("stale-index", detail, damage=False)


def _absent_tensors(tree: _Tree, index: str) -> Iterator[_Finding]:
    held = {
        name: tensors
        for name, path in tree.shards[index].items()
        if path and path in tree.inspections and not tree.is_damaged(path)
        if (tensors := tree.inspections[path].tensors) is not None
    }
    weight_map = tree.inspections[index].weight_map or {}
    if absent := [tensor for tensor, name in weight_map.items() if name in held and tensor not in held[name]]:
        detail = f"names tensor {first_of(absent)}, not found in {shown(weight_map[absent[0]])}"
        yield index, Problem("stale-index", detail, damage=False)


def _numbered_shards(tree: _Tree) -> Iterator[_Finding]:
    indexed = {path for shards in tree.shards.values() for path in shards.values() if path}
    in_use = _group(path for path in indexed if path in tree.sizes)
    superseding = {(series.prefix, series.suffix) for series in in_use}
    on_disk = (path for path in tree.sizes if "of" in path and role_of(path) == "weights")
    for series, known in _group({*tree.weights, *on_disk}).items():
        present = [known[number] for number in sorted(known) if known[number] in tree.sizes]
        if not present or series in in_use:
            continue
        total = int(series.total)
        if total > MAX_NUMBERED_PARTS:
            yield present[0], too_large(f"a set of {total:,} parts")
            continue
        width = min(len(path) for path in known.values()) - len(series.member(0, 1)) + 1
        # Sets count from 1, or from 0; some of the latter end at the total, as only an index can tell.
        numbers = range(total) if 0 in known else range(1, total + 1)
        names = {number: series.member(number, width) for number in numbers} | known
        members = [names[number] for number in sorted(names)]
        # Remains of an earlier sharding, beside the one that an index names, are nothing that a loader opens.
        leftover = (series.prefix, series.suffix) in superseding
        if not leftover:
            yield from tree.unpublished(present[0], members, "belongs with", can_be_stale=True)
        if not leftover or tree.listed is not None:
            yield from tree.missing(members, f"one of a set of {counted(len(members), 'part')}")
        yield from _gguf_split(tree, members)
    yield from _renamed_splits(tree)


def _group(paths: Iterable[str]) -> dict[Series, dict[int, str]]:
    groups: dict[Series, dict[int, str]] = defaultdict(dict)
    certain = set()
    for path in sorted(paths):
        if shard := parse_shard(path):
            groups[shard.series][shard.number] = path
            if shard.implies_others:
                certain.add(shard.series)
    return {series: known for series, known in groups.items() if len(known) > 1 or series in certain}


def _gguf_split(tree: _Tree, members: list[str]) -> Iterator[_Finding]:
    splits = []
    for place, path in enumerate(members):
        split = tree.inspections[path].split if path in tree.inspections else None
        if split and (split.number, split.count) == (place, len(members)):
            splits.append(split)
        elif split:
            yield path, Problem("broken-set", f"holds part {split.number + 1} of {split.count}, despite its name")
    if len(splits) == len(members) and (declared := splits[0].tensors_in_set) is not None:
        held = sum(split.tensors_in_part for split in splits)
        if held != declared:
            yield members[0], Problem("broken-set", f"the parts hold {counted(held, 'tensor')}, not {declared:,}")


def _renamed_splits(tree: _Tree) -> Iterator[_Finding]:
    for path, inspection in tree.inspections.items():
        if (split := inspection.split) and not parse_shard(path):
            yield path, oddity(f"part {split.number + 1} of {split.count}, under a name that does not lead to the rest")


def _external_data(tree: _Tree) -> Iterator[_Finding]:
    needed: dict[str, int] = {}
    for model, inspection in tree.inspections.items():
        if not inspection.external_data:
            continue
        paths = {name: _resolve(model, name) for name in inspection.external_data}
        yield from _unsafe(model, paths)
        members = sorted({path for path in paths.values() if path})
        # Other weights beside it do not help: a model cannot load without its own data.
        yield from tree.unpublished(model, members, "keeps its weights in", can_be_stale=False)
        yield from tree.missing(members, f"holds the weights of {shown(_file_name(model))}")
        for name, path in paths.items():
            if path:
                needed[path] = max(needed.get(path, 0), inspection.external_data[name])
    for path, end in needed.items():
        if tree.sizes.get(path, end) < end and not tree.is_damaged(path):
            yield path, Problem("truncated", part_of(tree.sizes[path], end), expected_size=end)


def _unsafe(owner: str, paths: Mapping[str, str | None]) -> Iterator[_Finding]:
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

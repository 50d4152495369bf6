"""Which files of a later commit an update takes, given those that are here. It goes by names alone."""

import contextlib
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fetchsafe.core.errors import UsageError
from fetchsafe.names.quants import family_and_quant, is_gguf
from fetchsafe.names.roles import role_of, suffix_of
from fetchsafe.names.selection import Selection, select
from fetchsafe.names.shards import parse_shard, series_of
from fetchsafe.names.weights import find_weight_sets

_PRECISION = re.compile(r"(?<![a-z0-9])(?:[bn]?fp?|u?int|i?q)[0-9]{1,2}(?![0-9])|[0-9]-?bit|awq|gptq")
_LISTS_OF_PARTS = ("model_index.json", "modules.json")


class _Weights(NamedTuple):
    """What stays the same about a set of weights when it is sharded anew."""

    folder: str
    stem: str
    format: str
    variant: str
    """For GGUF, the quant."""
    role: str = ""
    component: str = ""

    @property
    def kind(self) -> tuple[str, ...]:
        """The format, and whatever the name tells of the precision."""
        return self.format, self.variant, *_PRECISION.findall(f"{self.folder}/{self.stem}".lower())


class CarriedOver(NamedTuple):
    """A selection, applied to a later commit."""

    paths: set[str]
    newly_selected: set[str]
    """The part of `paths` that the commit has added, and that the recorded selection takes."""
    lost: set[str]
    """Weights and data that are here, which the commit has dropped without anything whole in their place."""


@dataclass(frozen=True)
class Held:
    """What is here of a repo, by the repo's names."""

    names: frozenset[str]
    listed: Collection[str]
    """The names that its own commit is known to have."""
    selections: Sequence[Selection] = ()
    is_exact: bool = False
    """The user chose just these files, so a set that they hold a part of is not completed."""


def carry_over(held: Held, changed: Collection[str], sizes: Mapping[str, int]) -> CarriedOver:
    """`sizes` are the later commit's files, and `changed` the held ones that differ there."""
    fresh = {name for name in sizes if name not in held.listed and name not in held.names}
    touched = held.names.difference(sizes).union(changed)
    old_sets, new_sets = _sets_in(held.names), _sets_in(sizes)
    weights, lost = _follow_weights(held, old_sets, new_sets, fresh)
    data, lost_data = _follow_data(held, sizes, fresh)

    selected = fresh.intersection(name for selection in held.selections for name in _picks(selection, sizes))
    if touched.intersection(_LISTS_OF_PARTS):  # a pipeline may have gained a part
        folders = set(map(posixpath.dirname, (*held.listed, *held.names)))
        selected |= {name for name in fresh if posixpath.dirname(name) not in folders}
    kinds = {key.kind for key in old_sets if key.format != "gguf"}
    for key, files in new_sets.items():
        if key.kind not in kinds or not (files <= fresh and _is_whole(files)):
            selected -= files

    # Settings move from one config to a new one, as chat templates did, and so does code between scripts.
    rewritten = {_loading_group(name) for name in touched} - {None}
    companions = {name for name in fresh if _loading_group(name) in rewritten and (old_sets or not held.is_exact)}
    paths = weights | data | selected | companions | held.names.intersection(sizes)
    return CarriedOver(paths, selected, lost | lost_data)


def _follow_weights(
    held: Held, old_sets: dict[_Weights, set[str]], new_sets: dict[_Weights, set[str]], fresh: set[str]
) -> tuple[set[str], set[str]]:
    """The files that the held sets have in the later commit, and the held files whose set has gone."""
    taken, lost = set[str](), set[str]()
    intact = [key for key in old_sets if _is_whole(new_sets.get(key, set()))]
    for key, files in old_sets.items():
        now = new_sets.get(key, set())
        if files <= now:
            series = set(map(series_of, files)) - {None}
            rest = {name for name in now if series_of(name) in series or (series and role_of(name) == "index")}
            taken |= (now & fresh) | (set() if held.is_exact else rest)
        elif successor := next(filter(_is_whole, (now, *_stand_ins(key, new_sets, held.selections))), None):
            taken |= successor
        elif not _is_spare(key, intact, held.selections):
            lost |= files - now
    return taken, lost


def _stand_ins(key: _Weights, sets: dict[_Weights, set[str]], selections: Sequence[Selection]) -> list[set[str]]:
    """The same GGUF in another folder; or under `--weights auto`, the format that it chooses now."""
    if key.format == "gguf":
        moved = [files for other, files in sets.items() if other._replace(folder=key.folder) == key]
        return [] if moved[1:] else moved
    sizes = {name: 1 for files in sets.values() for name in files}
    picked = {name for each in selections if each.weights == "auto" for name in _picks(each, sizes)}
    twins = (
        files for other, files in sets.items() if key.role and (other.folder, other.role) == (key.folder, key.role)
    )
    return [files for files in twins if files <= picked]


def _is_spare(key: _Weights, remaining: Iterable[_Weights], selections: Sequence[Selection]) -> bool:
    """Whether a set came only because the whole repo was taken, and its model stays in another format."""
    is_all_taken = any(each == Selection(dialect=each.dialect) for each in selections)
    has_twin = any(other.role and other.component == key.component for other in remaining)
    return is_all_taken and has_twin and bool(key.role)


def _follow_data(held: Held, sizes: Mapping[str, int], fresh: set[str]) -> tuple[set[str], set[str]]:
    """The new files of each split that was here in full, and the dropped files of the other splits."""

    def split_of(name: str) -> tuple[str, str, str] | None:
        folder, base = posixpath.split(name)
        return (folder, re.split(r"[-_.0-9]", base)[0], suffix_of(name)) if role_of(name) == "data" else None

    dropped = {name: split for name in held.names.difference(sizes) if (split := split_of(name))}
    if not dropped:
        return set(), set()
    followed = set(dropped.values()) - {split_of(name) for name in held.listed if name not in held.names}
    taken = {name for name in fresh if split_of(name) in followed}
    living = {split_of(name) for name in taken.union(held.names.intersection(sizes))}
    is_all_taken = any(each == Selection(dialect=each.dialect) for each in held.selections)
    return taken, {name for name, split in dropped.items() if not (is_all_taken or split in living)}


def _sets_in(names: Collection[str]) -> dict[_Weights, set[str]]:
    sets: dict[_Weights, set[str]] = defaultdict(set)
    for found in find_weight_sets({name: 0 for name in names if not is_gguf(name)}):
        key = _Weights(found.folder, found.stem, found.format, found.variant, found.role, found.component)
        sets[key].update(found.files)
    for name in set(names).difference(*sets.values()):
        folder, base = posixpath.split(name)
        if is_gguf(name):
            family, quant = family_and_quant(name)
            sets[_Weights(folder, family, "gguf", quant)].add(name)
        elif role_of(name) == "weights":
            sets[_Weights(folder, base, suffix_of(name), "")].add(name)
    return dict(sets)


def _is_whole(files: set[str]) -> bool:
    """Whether a set has a file that is no shard, or all the shards of one series. An upload may take many commits."""
    shards = [parse_shard(name) for name in files if role_of(name) != "index"]
    counts = Counter(shard.series for shard in shards if shard)
    return None in shards or any(count >= int(series.total) for series, count in counts.items())


def _loading_group(name: str) -> tuple[str, str] | None:
    """A key that is equal for the configs of one folder, and for its scripts."""
    kind = "config" if role_of(name) == "config" else "script" if name.endswith(".py") else None
    return (posixpath.dirname(name), kind) if kind else None


def _picks(selection: Selection, sizes: Mapping[str, int]) -> list[str]:
    """What a selection takes of a commit that may lack some of the files that it names."""

    def attempt(selection: Selection) -> list[str]:
        with contextlib.suppress(UsageError):
            return select(selection, sizes).paths
        return []

    files = tuple(name for name in selection.files if name in sizes or attempt(Selection((name,))))
    return attempt(replace(selection, files=files)) if files or selection.include or not selection.files else []

"""Reads the numbering in the names of shards, and of the pieces of a file that was split by bytes."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from fetchsafe.names.roles import role_of

_NUMBERING = re.compile(r"(?<![0-9])([0-9]{1,9})([-_]of[-_]|of)(?=([0-9]{1,9})(?![0-9]))")
_FIRST_COUNTER = re.compile(r"(?:00?1|00|(?<![0-9])[01]|[aA])\Z")
_LAST_DIGITS = re.compile(r"[0-9]{1,9}\Z")
_LONGEST_COUNTER = 9


class Series(NamedTuple):
    """What the paths of one set's shards share: `unet/model-`, `-of-`, `00003` and `.safetensors`."""

    prefix: str
    separator: str
    total: str
    suffix: str

    def member(self, number: int, width: int) -> str:
        return f"{self.prefix}{number:0{width}}{self.separator}{self.total}{self.suffix}"


class Shard(NamedTuple):
    """One file's place in its set."""

    series: Series
    number: int
    width: int
    """How many digits the number is written with."""

    @property
    def total(self) -> int:
        return int(self.series.total)

    @property
    def unnumbered(self) -> str:
        """The path that the file would have if it were whole: `unet/model.safetensors`."""
        return self.series.prefix.rstrip("-_") + self.series.suffix

    @property
    def implies_others(self) -> bool:
        """Whether this name alone shows that there is a set. A lone `2_of_4` may be a kind of sparsity."""
        return "_" not in self.series.separator or self.width > 1 or self.series.prefix.endswith(("part_", "shard_"))


def parse_shard(path: str) -> Shard | None:
    """The last numbering in the file's name, or None if it has none."""
    if "of" not in path:
        return None
    for match in reversed(list(_NUMBERING.finditer(path, path.rfind("/") + 1))):
        number, separator, total = match.groups()
        prefix = path[: match.start()]
        # Written together, only `part1of2` is a numbering: `2of4` is a kind of sparsity.
        if int(number) <= int(total) and (separator != "of" or prefix.endswith("part")):
            return Shard(Series(prefix, separator, total, path[match.end(3) :]), int(number), len(number))
    return None


def series_of(path: str) -> str | None:
    """A key that is equal for the shards of one set, or None for a name that is not numbered."""
    shard = parse_shard(path)
    return shard and "{}#{}{}{}".format(*shard.series)


def pieces_of_split_files(sizes: Mapping[str, int]) -> set[str]:
    """The names that count up from a first one (`aa`, `00`, `1`) at their end, and have the sizes of one split.

    Pass the file list's sizes where they are known, so that an absent or cut piece does not hide its siblings.
    """
    following = {name: after for name in sizes if (after := _next_name(name)) in sizes}
    pieces = set(filter(is_named_as_piece, sizes))
    for first in following.keys() - following.values():
        if not _FIRST_COUNTER.search(first):
            continue
        names = [first]
        while names[-1] in following:
            names.append(following[names[-1]])
        if _has_sizes_of_a_split(first, [sizes[name] for name in names]):
            pieces.update(names)
    return pieces


def is_named_as_piece(name: str) -> bool:
    """Whether the name alone shows a piece of a split file, as `model.gguf.part1of2` does."""
    shard = parse_shard(name) if name[-1:].isdigit() else None
    return shard is not None and not shard.series.suffix and shard.series.prefix.rstrip("-_.").endswith("part")


def names_its_format(piece: str) -> bool:
    """Whether a counter follows the name of weights or data, as in `data.zip00`, unlike in `index.html.1`."""
    lengths = range(max(1, len(piece) - 2 * _LONGEST_COUNTER), len(piece))
    return any(role_of(piece[:length]) in ("weights", "data") for length in lengths)


def _next_name(name: str) -> str:
    """The name with its last digits or letters counted up by one, or "" if they cannot be."""
    if digits := _LAST_DIGITS.search(name, max(0, len(name) - _LONGEST_COUNTER)):
        return f"{name[: digits.start()]}{int(digits[0]) + 1:0{len(digits[0])}}"
    last, first = ("Z", "A") if name[-1:].isupper() else ("z", "a")
    kept = name.rstrip(last)
    if not first <= kept[-1:] < last:
        return ""
    return kept[:-1] + chr(ord(kept[-1]) + 1) + first * (len(name) - len(kept))


def _has_sizes_of_a_split(first: str, sizes: list[int]) -> bool:
    """Whether these are the sizes that `split` gives: all even, or all equal but for a shorter last one."""
    if max(sizes) - min(sizes) < len(sizes):
        return True
    *full, last = sizes
    if min(full) != max(full) or last > full[0]:
        return False
    # Whole files named `shard_0` and `shard_1` have such sizes too when the last is cut, so digits need one more sign.
    is_round = full[0] % 1000 == 0 or full[0] % 1024 == 0
    return first[-1].isalpha() or is_round or "part" in first[-_LONGEST_COUNTER:] or names_its_format(first)

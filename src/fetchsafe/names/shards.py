"""Reads the numbering in a shard's name, such as `model-00002-of-00003.safetensors`."""

import re
from typing import NamedTuple

_NUMBERING = re.compile(r"(?<![0-9])([0-9]{1,9})([-_]of[-_]|of)(?=([0-9]{1,9})(?![0-9]))")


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

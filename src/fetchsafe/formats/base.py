"""Defines what every format check takes and returns."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

ReadAt = Callable[[int, int], bytes]
"""(offset, length) -> bytes, short only at the end of the file."""


@dataclass(frozen=True)
class Problem:
    """One thing wrong with a file: damage, or only worth a note."""

    kind: str
    detail: str
    damage: bool = True
    expected_size: int | None = None
    offset: int | None = None


@dataclass(frozen=True)
class Split:
    """A GGUF part's place in its set."""

    number: int
    count: int
    tensors_in_part: int
    tensors_in_set: int | None


@dataclass
class Inspection:
    """What a check learned about one file."""

    format: str | None = None
    """None when the content is of no known format."""
    problems: list[Problem] = field(default_factory=list)
    tensors: frozenset[str] | None = None
    """The tensor names in a weights file, where all of them could be read."""
    edges: tuple[int, ...] = ()
    """Where the header ends, and then where each tensor does."""
    weight_map: dict[str, str] | None = None
    """A shard index's tensors and their files, as written."""
    external_data: dict[str, int] = field(default_factory=dict)
    """Files that an ONNX model points into, as written, and the size that each must reach."""
    split: Split | None = None
    sources: tuple[str, ...] = ()
    """The repos that a GGUF file names as its own or as its source, as URLs or ids."""
    architecture: str | None = None
    """A GGUF file's `general.architecture`."""
    zip_root: str | None = None
    """A PyTorch zip's root folder."""


class Layout(NamedTuple):
    """The end of the header, and each tensor's span by its name, type and shape. A span includes its padding."""

    header_end: int
    tensors: dict[Hashable, tuple[int, int]]

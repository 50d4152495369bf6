"""Where a file's tensors lie, whatever its format."""

from collections.abc import Hashable
from typing import NamedTuple


class Layout(NamedTuple):
    """The end of the header, and each tensor's span by its name, type and shape. A span includes its padding."""

    header_end: int
    tensors: dict[Hashable, tuple[int, int]]

"""Sets of byte offsets, kept as sorted half-open spans that neither overlap nor touch."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator

Span = tuple[int, int]


class RangeSet:
    """A set of byte offsets. `total` is their number, and iterating gives the spans."""

    __slots__ = ("_edges", "total")

    def __init__(self, spans: Iterable[Span] = ()) -> None:
        # Starts sit at even positions and ends at odd ones.
        self._edges: list[int] = []
        self.total = 0
        for start, end in spans:
            self.add(start, end)

    def add(self, start: int, end: int) -> None:
        self._set_span(start, end, inside=True)

    def remove(self, start: int, end: int) -> None:
        self._set_span(start, end, inside=False)

    def _set_span(self, start: int, end: int, inside: bool) -> None:
        if start >= end:
            return
        covered = sum(high - low for low, high in self.within(start, end))
        self.total += (end - start) * inside - covered
        first, last = bisect_left(self._edges, start), bisect_right(self._edges, end)
        self._edges[first:last] = [edge for edge, index in ((start, first), (end, last)) if index % 2 != inside]

    def within(self, start: int, end: int) -> Iterator[Span]:
        """The spans clipped to [start, end), lowest first."""
        edges = self._edges
        index = bisect_right(edges, start) // 2 * 2
        while start < end and index < len(edges) and edges[index] < end:
            yield max(edges[index], start), min(edges[index + 1], end)
            index += 2

    def front(self) -> int:
        """How many bytes from offset 0 are in the set without a gap."""
        return self._edges[1] if self._edges and self._edges[0] == 0 else 0

    def without(self, other: Iterable[Span]) -> "RangeSet":
        rest = RangeSet(self)
        for start, end in other:
            rest.remove(start, end)
        return rest

    def gaps(self, size: int) -> "RangeSet":
        """The offsets below `size` that are not in the set."""
        return RangeSet([(0, size)]).without(self)

    def __iter__(self) -> Iterator[Span]:
        return zip(self._edges[::2], self._edges[1::2], strict=True)

    def __bool__(self) -> bool:
        return bool(self._edges)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RangeSet) and self._edges == other._edges

    def __repr__(self) -> str:
        return f"RangeSet({list(self)})"

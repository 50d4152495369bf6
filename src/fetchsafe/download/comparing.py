"""The order in which a file is compared with the right bytes, so that someone's work shows itself early.

A few looks come first: stretches spread over the file, then the edges of tensors, then the surroundings of whatever
differed. They can only show that too much differs. That a file is mere damage takes the digest of the whole.
"""

from collections import deque
from collections.abc import Callable

from fetchsafe.core.ranges import RangeSet, Span
from fetchsafe.core.units import KIB, MIB
from fetchsafe.download.overlay import Overlay
from fetchsafe.download.task import OpenTask
from fetchsafe.formats import matching
from fetchsafe.stores.hashing import RunningHash

_WORTH_A_LOOK = 2 * MIB
_LOOK = 16 * KIB
_SPREAD = 8
_LARGEST_TENSORS = 4
_MOST_EDGES = 32
_AROUND = 128 * KIB


class Comparison:
    """Lets the scheduler fetch one file in stages, called looks. Each is a set of samples to compare."""

    def __init__(self, file: OpenTask, overlay: Overlay) -> None:
        self._file, self._overlay = file, overlay
        self._looks: deque[Callable[[RangeSet], list[Span]]] = deque()
        self._is_narrowed = self._has_asked_again = False

    def begin(self, *, doubts_seeds: bool = False) -> None:
        """Call whenever the file lacks more than it did. It reads the old file's header.

        `doubts_seeds` also looks at what was taken as right, before much is fetched on the strength of it.
        """
        file, overlay = self._file, self._overlay
        if doubts_seeds:
            overlay.forget(RangeSet(_spread(overlay.journal.seeded())))
            file.held = overlay.held()
        if self._unknown().total < _WORTH_A_LOOK:
            self._looks = deque([list] if doubts_seeds else [])
        else:
            edges = _tensor_edges(overlay)
            self._looks = deque([_spread, lambda _: edges, self._around_differences])
        self.next_look()

    def next_look(self) -> None:
        """Call while no connection is at work on the file. After the last look, all the rest is fetched."""
        file, unknown = self._file, self._unknown()
        file.free, self._is_narrowed = RangeSet(), True
        while self._looks and not (file.free or self._overlay.excess):
            spans = self._looks.popleft()(unknown)
            file.free = RangeSet(part for span in spans for part in unknown.within(*span))
        if not (file.free or self._overlay.excess):
            file.free, self._is_narrowed = file.held.gaps(file.size), False

    def follow(self) -> None:
        """Call as bytes arrive. It stops the connections once too much differs."""
        file = self._file
        if self._overlay.excess:
            file.free = RangeSet()
            for lease in file.leases:
                lease.end = min(lease.end, lease.position + 1)  # a request cannot be for no bytes
        elif self._is_narrowed and any(route.mode == "stream" for route in file.routes):
            # A source without ranges would send the file from its start for every look.
            self._looks.clear()
            leased = (lease.span for lease in file.leases)
            file.free, self._is_narrowed = file.held.gaps(file.size).without(leased), False

    def ask_again(self, sources: list[int]) -> bool:
        """One source may send wrong bytes, so where another is at hand, it has to agree that too much differs."""
        file, overlay = self._file, self._overlay
        assert overlay.excess
        excess, others = overlay.excess, [index for index in sources if index != overlay.excess.origin]
        if self._has_asked_again or excess.origin < 0 or not others:
            return False
        self._has_asked_again = True
        doubted = [*overlay.rewritten, (excess.start, excess.end)]
        overlay.retract()
        file.held, file.hash = overlay.held(), RunningHash(file.task.entry.digest, file.size)
        file.only, file.fallbacks = others[0], [*others, excess.origin]
        self._looks.appendleft(lambda _: doubted)
        self.next_look()
        return True

    def _unknown(self) -> RangeSet:
        """The parts of the old file that are yet to be compared."""
        return self._file.held.gaps(self._file.size).without([(self._overlay.old_size, self._file.size)])

    def _around_differences(self, _: RangeSet) -> list[Span]:
        found = list(RangeSet(self._overlay.rewritten))[:_SPREAD]
        return [(max(start - _AROUND, 0), end + _AROUND) for start, end in found]


def _spread(spans: RangeSet) -> list[Span]:
    """Stretches at even steps through `spans`, from the very start to the very end."""
    wanted = deque(max(spans.total - _LOOK, 0) * step // (_SPREAD - 1) for step in range(_SPREAD))
    found, passed = [], 0
    for start, end in spans:
        while wanted and wanted[0] < passed + end - start:
            first = start + wanted.popleft() - passed
            found.append((first, min(first + _LOOK, end)))
        passed += end - start
    return found


def _tensor_edges(overlay: Overlay) -> list[Span]:
    """New tokens are an embedding's last rows, and the layers that get tuned may lie anywhere in a file."""
    layout = matching.layout_of(overlay.old.read_at, overlay.old_size)
    tensors = sorted(layout.tensors.values()) if layout else []
    by_size = sorted(tensors, key=lambda span: span[0] - span[1])
    sizeable = [span for span in tensors if span[1] - span[0] >= _LOOK]
    chosen = by_size[:_LARGEST_TENSORS] + sizeable[:: -max(-(-len(sizeable) // _MOST_EDGES), 1)]
    edges = [end for _, end in chosen] + [start for start, _ in by_size[:_LARGEST_TENSORS]]
    return [(max(edge - _LOOK // 2, 0), edge + _LOOK // 2) for edge in edges]

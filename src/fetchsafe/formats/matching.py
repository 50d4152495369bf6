"""For an update: which parts of an old file a new version probably shares, and which samples would confirm it."""

from bisect import bisect_left, bisect_right
from itertools import pairwise
from typing import NamedTuple

from fetchsafe.core.ranges import Span
from fetchsafe.core.units import KIB
from fetchsafe.formats import gguf, safetensors
from fetchsafe.formats.base import Layout, ReadAt
from fetchsafe.formats.reading import FileBytes, Stop

_EDGE = 512
_LONGEST_SAMPLE = 64 * KIB
_LARGE_SHARE = 24
# The count is odd, so that the last sample is the very end, where an archive has its index.
_PREFIX_PARTS = 31
# Each gap between two runs costs a request.
_MOST_RUNS = 2048


class Match(NamedTuple):
    """A span of the new file, whose bytes may lie `shift` further on in the old one."""

    start: int
    end: int
    shift: int


def layout_of(read_at: ReadAt, size: int) -> Layout | None:
    """A GGUF or safetensors file's layout. None for another format, or an unreadable header."""
    file = FileBytes("", read_at, size)
    try:
        return gguf.layout(file) if file.head.startswith(b"GGUF") else safetensors.layout(file)
    except Stop:
        return None


def same_tensors(old: Layout, new: Layout, old_size: int, size: int) -> list[Match]:
    """The tensors of equal name, type and shape: in order, disjoint and inside both files, whatever headers claim."""
    matches, position = [], new.header_end
    for key, (start, end) in sorted(new.tensors.items(), key=lambda item: item[1]):
        old_start, old_end = old.tensors.get(key, (0, 0))
        end = min(end, start + min(old_end, old_size) - old_start, size)
        if position <= start < end:
            matches.append(Match(start, end, old_start - start))
            position = end
    return matches


def as_prefix(old_size: int, size: int) -> list[Match]:
    """Matches for a file that may only have grown or shrunk: the common length in equal parts, none shifted."""
    edges = (min(old_size, size) * part // _PREFIX_PARTS for part in range(_PREFIX_PARTS + 1))
    return [Match(start, end, 0) for start, end in pairwise(edges) if start < end]


def samples_for(matches: list[Match], most: int, most_bytes: int) -> list[Span]:
    """The spans to sample: enough to touch every match, or an even choice of them that keeps to the limits.

    Where it can, one span takes in both the end of a match and the start of the next.
    """
    spans: list[Span] = []
    is_open = False
    for start, end, _ in matches:
        is_short = end - start <= _LONGEST_SAMPLE // 4
        stop = end if is_short else start + _EDGE
        if is_open and stop - spans[-1][0] <= _LONGEST_SAMPLE:
            spans[-1], is_open = (spans[-1][0], stop), is_short
        else:
            spans.append((max(start, end - _EDGE), end))
            is_open = True
    for count in range(min(most, len(spans)), 0, -1):
        chosen = [spans[index * (len(spans) - 1) // max(count - 1, 1)] for index in range(count)]
        if sum(end - start for start, end in chosen) <= most_bytes:
            return chosen
    return []


def middles_of_largest(matches: list[Match], size: int) -> list[Span]:
    """A sample from the middle of each large match. An embedding's outer rows often stay the same in training."""
    middles = ((start + end) // 2 for start, end, _ in matches if end - start > max(size // _LARGE_SHARE, 2 * _EDGE))
    return [(middle, middle + _EDGE) for middle in middles]


def compare(matches: list[Match], samples: dict[Span, bytes], read_old: ReadAt) -> dict[int, bool]:
    """For each match that a sample touches, by its index: whether the bytes agree."""
    agrees: dict[int, bool] = {}
    starts, ends = [match.start for match in matches], [match.end for match in matches]
    for (first, last), data in samples.items():
        for index in range(bisect_right(ends, first), bisect_left(starts, last)):
            start, end = max(first, starts[index]), min(last, ends[index])
            is_same = read_old(start + matches[index].shift, end - start) == data[start - first : end - first]
            agrees[index] = agrees.get(index, True) and is_same
    return agrees


def agreeing_runs(matches: list[Match], agrees: dict[int, bool]) -> list[Match]:
    """The longest runs of agreeing matches. A match without a sample agrees only if no sample differs."""
    by_default = bool(agrees) and all(agrees.values())
    runs: list[Match] = []
    for index, match in enumerate(matches):
        if agrees.get(index, by_default):
            if runs and (runs[-1].end, runs[-1].shift) == (match.start, match.shift):
                runs[-1] = runs[-1]._replace(end=match.end)
            else:
                runs.append(match)
    return sorted(sorted(runs, key=lambda run: run.start - run.end)[:_MOST_RUNS])

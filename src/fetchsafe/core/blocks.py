"""Locating damage inside a file: a cheap checksum for each block, and runs of zeros."""

import re
from collections.abc import Callable, Iterable, Iterator

import xxhash

from fetchsafe.core.ranges import RangeSet, Span
from fetchsafe.core.units import KIB, MIB

BLOCK = MIB
SUM_BYTES = 8

_SECTOR = 512
_ZERO_SECTOR = bytes(_SECTOR)
_NOT_ZERO = re.compile(rb"[^\x00]")
# A run at a sector's edge may go on in the next.
_ZERO_RUN = re.compile(rb"\A\x00+|\x00{32,}|\x00+\Z")
_SHORTEST_ROW = 96
# Fetching a short gap between two runs is cheaper than one more request.
_GAP_WORTH_KEEPING = 64 * KIB


def block_sum(block: bytes | memoryview) -> bytes:
    return xxhash.xxh3_64_digest(block)


def matching_blocks(recorded: bytes, found: bytes, size: int) -> RangeSet:
    """The bytes of a file of `size` whose block sums are the same in both lists."""
    same = RangeSet()
    for index in range(min(len(recorded), len(found)) // SUM_BYTES):
        place = slice(index * SUM_BYTES, (index + 1) * SUM_BYTES)
        if recorded[place] == found[place]:
            same.add(index * BLOCK, min((index + 1) * BLOCK, size))
    return same


def zero_runs(read_at: Callable[[int, int], bytes], spans: Iterable[Span]) -> RangeSet:
    """Runs of a sector or more of zeros: what a hole, a preallocation or a power cut leaves."""
    runs = RangeSet()
    for low, high in spans:
        last_end = None
        for offset in range(low, high, BLOCK):
            # The overlap catches a run that straddles two reads.
            chunk = read_at(offset, min(BLOCK + _SECTOR, high - offset))
            start = chunk.find(_ZERO_SECTOR)
            while start >= 0:
                after = None if start == 0 and chunk.count(0) == len(chunk) else _NOT_ZERO.search(chunk, start)
                end = after.start() if after else len(chunk)
                joins = last_end is not None and offset + start - last_end < _GAP_WORTH_KEEPING
                runs.add(last_end if joins and last_end else offset + start, offset + end)
                last_end = offset + end
                start = chunk.find(_ZERO_SECTOR, end)
    return runs


def differing_sectors(old: bytes, new: bytes, offset: int = 0) -> Iterator[Span]:
    """The sectors of `old` that `new` has otherwise, or lacks. Both begin at `offset` in their files."""
    if not new.startswith(old):
        for edge in range(-(offset % _SECTOR), len(old), _SECTOR):
            start, end = max(edge, 0), min(edge + _SECTOR, len(old))
            if old[start:end] != new[start:end]:
                yield start, end


def rewritten_bytes(old: bytes, new: bytes) -> int:
    """How many bytes of a sector differ, apart from runs of zeros in `old`. Pruning leaves scattered ones."""
    difference = _difference(old, new)
    return len(difference) - difference.count(0)


def looks_tuned(old: bytes, new: bytes) -> bool:
    """Whether a sector of weights holds other numbers of the same magnitude, however few.

    Those keep many of their sign and exponent bytes. A fault changes lone bytes, or nearly all in a stretch. A sector
    that a disk wrote to the wrong place may hold other weights, so a whole one has to keep more of its bytes.
    """
    stretch = _difference(old, new).strip(b"\0")
    same = stretch.count(0)
    is_whole = len(old) < _SECTOR or len(stretch) > _SECTOR - 16
    return len(stretch) >= _SHORTEST_ROW and (0.2 if is_whole else 0.05) <= same / len(stretch) <= 0.75


def _difference(old: bytes, new: bytes) -> bytes:
    """Zero wherever they agree. The runs of zeros in `old` are left out."""
    mixed = (int.from_bytes(old, "big") ^ int.from_bytes(new, "big")).to_bytes(len(old), "big")
    edges = [0, *(edge for run in _ZERO_RUN.finditer(old) for edge in run.span()), len(old)]
    return b"".join(mixed[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))


def most_damage(size: int) -> int:
    """How many bytes of a file a fault may rewrite: a disk's sector, and one in a hundred. More is someone's work."""
    return max(min(4 * KIB, size // 100), 1)

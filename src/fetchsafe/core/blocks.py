"""Locating damage inside a file: a cheap checksum for each block, and runs of zeros."""

import re
from collections.abc import Callable, Iterable

import xxhash

from fetchsafe.core.ranges import RangeSet, Span
from fetchsafe.core.units import KIB, MIB

BLOCK = MIB
SUM_BYTES = 8

_SECTOR = 512
_ZERO_SECTOR = bytes(_SECTOR)
_NOT_ZERO = re.compile(rb"[^\x00]")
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


def is_holed_copy(old: bytes, new: bytes, *, in_sectors: bool = False) -> bool:
    """Whether `old` is `new` with nothing changed but runs of zeros. Both are one block of their files.

    A disk loses whole sectors. With `in_sectors`, other runs are edits, such as a tensor that was pruned.
    """
    if old == new or old.count(0) == len(old):
        return True
    position = 0
    # A hole shorter than a sector is believed only where the block's edge may have cut it.
    for run in re.finditer(rb"\A\x00+|\x00{%d,}|\x00\x00+\Z" % _SECTOR, old):
        start, end = run.span()
        if in_sectors:
            start, end = start + -start % _SECTOR, end if end == len(old) else end - end % _SECTOR
        if start < end:
            if old[position:start] != new[position:start]:
                return False
            position = end
    return old[position:] == new[position:]

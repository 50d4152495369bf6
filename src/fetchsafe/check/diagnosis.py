"""A file does not match its entry: what is wrong with it, and which of its bytes are still worth having."""

import contextlib
from dataclasses import dataclass, field
from typing import Literal

from fetchsafe.check.hashes import Hashes, Wanted
from fetchsafe.check.structure import first_damage, inspect_file
from fetchsafe.core.blocks import BLOCK, matching_blocks, zero_runs
from fetchsafe.core.ranges import RangeSet
from fetchsafe.core.units import KIB, MIB, counted, human_size, part_of
from fetchsafe.formats.aria2 import held_ranges
from fetchsafe.formats.base import Problem
from fetchsafe.runtime.monitor import Monitor
from fetchsafe.stores import disk
from fetchsafe.stores.folder import ARIA2_SUFFIX
from fetchsafe.stores.state.stamps import Stamps

STAND_INS = ("lfs-pointer", "web-page", "error-body", "empty")
_LARGEST_CONTROL = 16 * MIB
_SECTOR = 512
_PAGE = 4 * KIB
# Healthy weights have runs of zeros too, such as a bias or a padding token's row, but seldom one this long.
_LONG_RUN = 32 * KIB
# A hole looks longer than it is where the data beside it ends or begins with zero bytes.
_SLACK = 8


@dataclass
class Diagnosis:
    """What is wrong, and which bytes to start from."""

    problem: Problem
    keep: RangeSet = field(default_factory=RangeSet)
    is_unfinished: bool = False
    """Evidently a download that stopped, rather than a whole file with other contents."""
    is_long_shot: bool = False
    """`keep` is worth a try, but the whole file will probably have to be fetched."""
    is_another_file: bool = False
    """Its own structure gives it another size than the entry's, so it is no damaged copy."""
    is_broken: bool = False
    """It is nobody's whole file, whatever it is compared with."""
    is_incomplete: bool = False
    """It is cut short, or has holes as a disk leaves them: of whole sectors. Pruned weights have other zeros."""

    @property
    def may_be_another_version(self) -> bool:
        return self.is_another_file and not self.is_unfinished


def aria2_progress(path: str) -> tuple[int, RangeSet] | None:
    """The total and the held bytes by the control file beside `path`."""
    with contextlib.suppress(OSError, ValueError):
        if control := disk.read_small(path + ARIA2_SUFFIX, _LARGEST_CONTROL):
            return held_ranges(control)
    return None


def unfinished_by_aria2(held: int, total: int) -> Problem:
    return Problem("unfinished", f"aria2c stopped at {part_of(held, total)}", expected_size=total)


def diagnose(wanted: Wanted, stamps: Stamps | None, hashes: Hashes | None, monitor: Monitor) -> Diagnosis:
    """Says how a file differs from its entry. Without `hashes`, only headers are read."""
    path, (size, *_), entry = wanted
    if by_aria2 := _diagnose_by_aria2(path, size, entry.size):
        return by_aria2
    if not size:
        return Diagnosis(Problem("empty", f"0 of {human_size(entry.size)}"))

    inspection = inspect_file(entry.path, path, monitor)
    flaw = first_damage(inspection)
    if flaw and flaw.kind in STAND_INS:
        return Diagnosis(flaw)
    same = _unchanged_blocks(wanted, stamps, hashes) if stamps and hashes else None

    if size < entry.size:
        is_whole = inspection.format is not None and flaw is None
        return _diagnose_short(wanted, flaw, same, is_whole)
    if size > entry.size and (hashes is None or hashes.of(wanted).hex == entry.digest.hex):
        detail = f"{human_size(size - entry.size)} longer than the original of {human_size(entry.size)}"
        return Diagnosis(Problem("surplus", detail, offset=entry.size), RangeSet([(0, entry.size)]))
    if same is not None and 0 < same.total < entry.size:
        return Diagnosis(_differing("mismatch", same.gaps(entry.size), "something differs within the {}"), same)
    if size > entry.size:
        return Diagnosis(_another_file(size, entry.size), is_another_file=True)
    return _diagnose_same_size(path, size, flaw, monitor)


def _diagnose_same_size(path: str, size: int, flaw: Problem | None, monitor: Monitor) -> Diagnosis:
    """With no block sums to say where the file differs, only runs of zeros can."""

    def read_at(offset: int, length: int) -> bytes:
        monitor.pace_reading(length)
        return file.read_at(offset, length)

    with disk.File(path) as file:
        zeros = zero_runs(read_at, [(0, size)])
        holes = {_hole_in(start, read_at(start, min(end - start, MIB)), size) for start, end in zeros} - {None}
    keep = zeros.gaps(size) if zeros else RangeSet()
    is_torn = "sectors" in holes or flaw is not None
    if holes or (zeros and flaw and flaw.kind == "zeroed"):
        return Diagnosis(_differing("zeroed", zeros, "{} of zeros"), keep, is_broken=is_torn, is_incomplete=is_torn)
    detail = "the size is right, but the contents differ from the original" + (f"; {flaw.detail}" if flaw else "")
    return Diagnosis(Problem("mismatch", detail), keep, is_long_shot=True, is_broken=flaw is not None)


def _hole_in(start: int, data: bytes, size: int) -> Literal["sectors", "long"] | None:
    """Whether zeros are too many, or too neatly aligned with the disk's sectors, to be the file's own."""
    end = start + len(data)
    is_aligned = -start % _SECTOR <= _SLACK and (end % _SECTOR <= _SLACK or end == size)
    enough = _PAGE if is_aligned else max(_PAGE, min(_LONG_RUN, size // 16))
    return ("sectors" if is_aligned else "long") if bytes(min(enough, size)) in data else None


def _diagnose_by_aria2(path: str, size: int, right_size: int) -> Diagnosis | None:
    """None unless aria2's control file says that it has not finished this file."""
    total, held = aria2_progress(path) or (None, RangeSet())
    held = RangeSet(held.within(0, size))
    if total != right_size or held.total >= right_size:
        return None
    problem = unfinished_by_aria2(held.total, right_size)
    return Diagnosis(problem, held, is_unfinished=True, is_broken=True, is_incomplete=True)


def _unchanged_blocks(wanted: Wanted, stamps: Stamps, hashes: Hashes) -> RangeSet | None:
    """The ranges that still match the block sums saved when the file was verified. None if none were saved."""
    entry = wanted.entry
    recorded = stamps.block_sums(entry.digest, entry.size)
    return matching_blocks(recorded, hashes.of(wanted).block_sums, entry.size) if recorded else None


def _diagnose_short(wanted: Wanted, flaw: Problem | None, same: RangeSet | None, is_whole: bool) -> Diagnosis:
    size, expected = wanted.stat.size, wanted.entry.size
    keep = RangeSet([(0, size)])
    whole_blocks = size - size % BLOCK
    if same is not None and same.total < whole_blocks:
        keep = same
    # Some formats cannot show a cut, so a sound structure proves another file only where nothing else speaks.
    if is_whole and not (same and same.total == whole_blocks):
        return Diagnosis(
            _another_file(size, expected), keep if size > BLOCK else RangeSet(), is_long_shot=True, is_another_file=True
        )
    cut = flaw if flaw and flaw.kind == "truncated" else None
    detail = cut.detail if cut and cut.expected_size == expected else part_of(size, expected)
    is_unfinished = bool(keep) and (bool(same) or (cut is not None and cut.expected_size in (None, expected)))
    is_other = cut is not None and (cut.expected_size or 0) > expected
    return Diagnosis(
        Problem("truncated", detail, offset=size),
        keep,
        is_unfinished,
        is_another_file=is_other,
        is_broken=flaw is not None,
        is_incomplete=True,
    )


def _another_file(size: int, expected: int) -> Problem:
    return Problem("mismatch", f"edited, or another version: {size:,} bytes where the original has {expected:,}")


def _differing(kind: str, spans: RangeSet, what: str) -> Problem:
    places = list(spans)
    where = f"at offset {places[0][0]:,}" + (f" and in {counted(len(places) - 1, 'more place')}" if places[1:] else "")
    return Problem(kind, f"{what.format(human_size(spans.total))} {where}", offset=places[0][0])

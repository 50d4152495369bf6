"""Whether a file that differs from the repo's is a damaged copy of it, or another model's weights.

A fine-tune has its base model's size and header, and a digest says only that something differs. So a few small ranges
are fetched and compared: damage leaves most of a file as it was, and training changes nearly all of it.
"""

from typing import Literal

from fetchsafe.check.context import Context
from fetchsafe.check.diagnosis import STAND_INS, Diagnosis, diagnose
from fetchsafe.check.hashes import Wanted
from fetchsafe.core.model import Entry, Manifest
from fetchsafe.core.ranges import Span
from fetchsafe.core.units import KIB
from fetchsafe.formats.standins import lfs_pointer
from fetchsafe.stores import disk

Likeness = Literal["same", "incomplete-copy", "changed-copy", "spoilt", "unsampled", "other"]
"""`incomplete-copy`: the file cut short, with holes, or as a pointer. `changed-copy`: the file, but for a few places.

`spoilt` is broken in a way that does not tell whose it was. `unsampled` is whole, and no samples were to be had.
"""

_SAMPLES = 8
_LONGEST_SAMPLE = KIB
_MOST_DIFFERING = 0.25


def likeness(
    path: str, stat: disk.Stat, entry: Entry, listing: Manifest, context: Context, *, must_prove: bool
) -> Likeness:
    """Without `must_prove`, a file that is plainly broken is not sampled."""
    if context.fits(path, stat, entry):
        return "same"
    try:
        found = diagnose(Wanted(path, stat, entry), None, None if context.quick else context.hashes, context.monitor)
        with disk.File(path) as file:
            if found.problem.kind in STAND_INS:
                is_its_pointer = lfs_pointer(file.read_at(0, KIB)) == (entry.digest.hex, entry.size)
                return "incomplete-copy" if is_its_pointer else "spoilt"
            if found.problem.kind == "surplus" and not context.quick:
                return "changed-copy"  # the digest of its start has matched
            is_broken = found.is_broken and not found.is_another_file
            if is_broken and not must_prove:
                return "spoilt"
            alike = _is_alike(file, found, entry, listing, context)
    except OSError:
        return "spoilt"
    if alike is None:
        return "spoilt" if is_broken else "other" if found.is_another_file else "unsampled"
    if not alike:
        return "other"
    return "incomplete-copy" if is_broken and found.is_incomplete else "changed-copy"


def _is_alike(file: disk.File, found: Diagnosis, entry: Entry, listing: Manifest, context: Context) -> bool | None:
    """None if there is nothing to go by. Zeros here show nothing, since a hole looks the same in any file."""
    here = {span: file.read_at(span[0], span[1] - span[0]) for span in _spread(min(file.size(), entry.size))}
    here = {span: data for span, data in here.items() if data.strip(b"\0")}
    there = None if context.quick or not here else context.catalog.samples(listing, entry, list(here))
    if there is None:
        return None
    differing = sum(not _agree(ours, theirs) for ours, theirs in zip(here.values(), there, strict=True))
    return differing <= (0 if found.is_incomplete else _MOST_DIFFERING) * len(here)


def _spread(size: int) -> list[Span]:
    """The middles of equal parts, which for all but a tiny file lie past the header."""
    length = max(min(_LONGEST_SAMPLE, size // (8 * _SAMPLES)), 1)
    starts = {size * (2 * number + 1) // (2 * _SAMPLES) for number in range(_SAMPLES)}
    return [(start, min(start + length, size)) for start in sorted(starts) if start < size]


def _agree(ours: bytes, theirs: bytes) -> bool:
    """A sample may lie across the edge of a hole."""
    start = len(ours) - len(ours.lstrip(b"\0"))
    return theirs[start:].startswith(ours.strip(b"\0"))

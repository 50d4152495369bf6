"""Whether a file that differs from the repo's is a damaged copy of it, or another model's weights.

A fine-tune has its base model's size and header, and a digest says only that something differs. So a few small ranges
are fetched and compared: damage leaves most of a file as it was, and training changes nearly all of it. A merged
LoRA changes only some tensors, so where the bytes alone must prove the case, each tensor is sampled too.
"""

import random
from typing import Literal

from fetchsafe.check.context import Context
from fetchsafe.check.diagnosis import STAND_INS, Diagnosis, diagnose
from fetchsafe.check.hashes import Wanted
from fetchsafe.check.structure import first_damage, inspect_file
from fetchsafe.core.model import Entry, Manifest
from fetchsafe.core.ranges import Span
from fetchsafe.core.units import KIB, MIB
from fetchsafe.formats.standins import lfs_pointer
from fetchsafe.names.roles import role_of
from fetchsafe.stores import disk

Likeness = Literal["same", "incomplete-copy", "changed-copy", "relative", "spoilt", "unsampled", "other"]
"""`incomplete-copy`: the file cut short, with holes, or as a pointer. `changed-copy`: the file, but for a few places.

`relative`: much of the file, but with another header or some other tensors, as after training or an edit.
`spoilt` is broken in a way that does not tell whose it was. `unsampled` is whole, and no samples were to be had.
"""

_SAMPLES = 8
_LONGEST_SAMPLE = KIB
_MOST_DIFFERING = 0.25
_MOST_TENSORS = 256
_WITHOUT_A_TABLE = 64
_AT_ONCE = 16
_LONGEST_HEADER = 16 * MIB
_MOST_FLIPPED = 8
"""Bytes of one sample. More than that is no stray bit."""


def likeness(
    path: str, stat: disk.Stat, entry: Entry, listing: Manifest, context: Context, *, must_prove: bool
) -> Likeness:
    """Without `must_prove`, a file that is plainly broken passes for spoilt, unless it shows whose it is."""
    if context.fits(path, stat, entry):
        return "same"
    try:
        found = diagnose(Wanted(path, stat, entry), None, None if context.quick else context.hashes, context.monitor)
        with disk.File(path) as file:
            if found.problem.kind in STAND_INS:
                pointer = lfs_pointer(file.read_at(0, KIB))
                if pointer == (entry.digest.hex, entry.size):
                    return "incomplete-copy"
                return "other" if pointer and not must_prove else "spoilt"
            if found.problem.kind == "surplus" and not context.quick:
                return "changed-copy"  # the digest of its start has matched
            is_broken = found.is_broken and not found.is_another_file
            if is_broken and not must_prove:
                return "other" if _is_cut_from_another(file, entry, listing, context) else "spoilt"
            alike = _is_alike(file, found, entry, listing, context)
            if alike and must_prove and role_of(entry.path) == "weights":
                edges = inspect_file(entry.path, path, context.monitor).edges
                alike = _has_same_parts(file, found, edges, entry, listing, context)
                if alike is False:
                    return "relative"
    except OSError:
        return "spoilt"
    if alike is None:
        return "spoilt" if is_broken else "other" if found.is_another_file else "unsampled"
    if not alike:
        return "other"
    return "incomplete-copy" if is_broken and found.is_incomplete else "changed-copy"


def _is_cut_from_another(file: disk.File, entry: Entry, listing: Manifest, context: Context) -> bool:
    """Sound as far as it goes, unlike junk, and nowhere like the repo's file."""
    flaw = first_damage(inspect_file(entry.path, file.path, context.monitor))
    return flaw is not None and flaw.kind == "truncated" and _share_differing(file, entry, listing, context) == 1


def _is_alike(file: disk.File, found: Diagnosis, entry: Entry, listing: Manifest, context: Context) -> bool | None:
    differing = _share_differing(file, entry, listing, context)
    return None if differing is None else differing <= (0 if found.is_incomplete else _MOST_DIFFERING)


def _share_differing(file: disk.File, entry: Entry, listing: Manifest, context: Context) -> float | None:
    """None if there is nothing to go by. Zeros here show nothing, since a hole looks the same in any file."""
    here = {span: file.read_at(span[0], span[1] - span[0]) for span in _spread(min(file.size(), entry.size))}
    here = {span: data for span, data in here.items() if data.strip(b"\0")}
    there = None if context.quick or not here else context.kept_samples(listing, entry, list(here))
    if there is None:
        return None
    return sum(not _agree(ours, theirs) for ours, theirs in zip(here.values(), there, strict=True)) / len(here)


def _has_same_parts(
    file: disk.File, found: Diagnosis, edges: tuple[int, ...], entry: Entry, listing: Manifest, context: Context
) -> bool | None:
    """A sample across an edge shows the end of one tensor, where added tokens go, and the start of the next."""
    size = min(file.size(), entry.size)
    evenly = [size * (number + 1) // _WITHOUT_A_TABLE for number in range(_WITHOUT_A_TABLE)]
    points = [edge for edge in edges if edge <= size] or evenly
    # Not every nth, which could pass over the same tensor in each layer.
    points = random.Random(0).sample(points, min(len(points), _MOST_TENSORS))
    half = _LONGEST_SAMPLE // 2
    spans = [(max(point - half, 0), min(point + half, size)) for point in points]
    header = (0, min(edges[0], _LONGEST_HEADER, size)) if edges and not found.is_broken else None
    spans = list(dict.fromkeys([*spans, *filter(None, [header])]))
    for first in range(0, len(spans), _AT_ONCE):
        batch = spans[first : first + _AT_ONCE]
        if (there := context.samples(listing, entry, batch)) is None:
            return None
        for span, theirs in zip(batch, there, strict=True):
            if (ours := file.read_at(span[0], span[1] - span[0])) == theirs:
                continue
            if span == header:
                return False
            changed = (a for a, b in zip(ours, theirs, strict=False) if a != b)
            if sum(byte != 0 or not found.is_incomplete for byte in changed) > _MOST_FLIPPED:
                return False
    return True


def _spread(size: int) -> list[Span]:
    """The middles of equal parts, which for all but a tiny file lie past the header."""
    length = max(min(_LONGEST_SAMPLE, size // (8 * _SAMPLES)), 1)
    starts = {size * (2 * number + 1) // (2 * _SAMPLES) for number in range(_SAMPLES)}
    return [(start, min(start + length, size)) for start in sorted(starts) if start < size]


def _agree(ours: bytes, theirs: bytes) -> bool:
    """A sample may lie across the edge of a hole."""
    start = len(ours) - len(ours.lstrip(b"\0"))
    return theirs[start:].startswith(ours.strip(b"\0"))

"""Decides which bytes travel together, who may send them, and who gets them. No I/O."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from fetchsafe.core.model import Digest, Entry
from fetchsafe.core.ranges import RangeSet
from fetchsafe.core.units import KIB, MIB

_SMALLEST = 64 * KIB
_LARGEST = 64 * MIB
# A repo is cut into at least this many parcels, so that those lost with a dying node are cheap to fetch again.
_FEWEST = 64
_MOST_PARTS = 256
LARGEST_TEXT = 10 * MIB
"""The Hub may send a text file whole, whatever range is asked for. Such files are smaller than this."""


@dataclass
class Survey:
    """What one node has and lacks of a repo."""

    held: dict[Digest, str] = field(default_factory=dict)
    """Whole files, and where they are."""
    gaps: dict[Digest, RangeSet] = field(default_factory=dict)
    wrong: set[Digest] = field(default_factory=set)
    """Files that had no gap left after the last round, and did not match."""
    sent_wrong: set[Digest] = field(default_factory=set)
    """Those of them that the node had received whole, so that the fault is a sender's."""


class Part(NamedTuple):
    """Bytes of one file."""

    entry: Entry
    start: int
    end: int


class Senders(NamedTuple):
    """The nodes that may read a parcel: from their disks, or else from the origin."""

    nodes: tuple[str, ...]
    from_disk: bool


@dataclass
class Parcel:
    """Parts that are read by one task, and travel as one object."""

    senders: Senders
    parts: list[Part] = field(default_factory=list)
    receivers: set[str] = field(default_factory=set)
    size: int = 0


class Packer:
    """Packs each round's parcels for one repo, and remembers who was to send what."""

    def __init__(self, entries: list[Entry], largest: int) -> None:
        self._entries = {entry.digest: entry for entry in entries}
        share = sum(entry.size for entry in self._entries.values()) // _FEWEST
        self._size = max(min(share, largest, _LARGEST), _SMALLEST)
        self._last: dict[Digest, Senders] = {}
        self._ruled_out: dict[Digest, set[str]] = defaultdict(set)
        self._doubted: set[Digest] = set()

    def rule_out(self, node: str, parcel: Parcel) -> None:
        for part in parcel.parts:
            self._ruled_out[part.entry.digest].add(node)

    def pack(self, surveys: Mapping[str, Survey]) -> list[Parcel]:
        for survey in surveys.values():
            self._doubted |= survey.wrong
            for digest in survey.sent_wrong:
                if len(senders := self._last[digest].nodes) == 1:
                    self._ruled_out[digest].update(senders)
        parcels: list[Parcel] = []
        filling: dict[Senders, Parcel] = {}
        for digest, entry in self._entries.items():
            gaps = {node: survey.gaps[digest] for node, survey in surveys.items() if survey.gaps.get(digest)}
            if not gaps:
                continue
            choice = self._last[digest] = self._senders(digest, surveys)
            for part in self._parts(entry, RangeSet(span for spans in gaps.values() for span in spans)):
                parcel, length = filling.get(choice), part.end - part.start
                if parcel is None or parcel.size + length > self._size or len(parcel.parts) == _MOST_PARTS:
                    parcels.append(parcel := Parcel(choice))
                    filling[choice] = parcel
                parcel.parts.append(part)
                parcel.size += length
                parcel.receivers.update(node for node in gaps if any(gaps[node].within(part.start, part.end)))
        return parcels

    def _senders(self, digest: Digest, surveys: Mapping[str, Survey]) -> Senders:
        """A file that has come out wrong gets a single sender, so that another mismatch shows whom to leave out."""
        trusted = [node for node in surveys if node not in self._ruled_out.get(digest, ())]
        holders = [node for node in trusted if digest in surveys[node].held]
        nodes = holders or trusted or list(surveys)
        return Senders(tuple(nodes[:1] if digest in self._doubted else nodes), bool(holders))

    def _parts(self, entry: Entry, spans: RangeSet) -> Iterator[Part]:
        if not entry.digest.is_lfs and entry.size <= LARGEST_TEXT:  # each part could cost the origin the whole file
            yield Part(entry, min(start for start, _ in spans), max(end for _, end in spans))
            return
        for start, end in spans:
            for offset in range(start, end, self._size):
                yield Part(entry, offset, min(offset + self._size, end))

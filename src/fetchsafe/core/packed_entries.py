"""A listing's entries in 40% of the memory that `Entry` objects take, which counts at half a million files."""

import struct
from collections.abc import Iterator, MutableMapping
from typing import get_args

from fetchsafe.core.model import Algorithm, Digest, Entry

_ALGORITHMS: tuple[Algorithm, ...] = get_args(Algorithm)
# The size, the algorithm, and the lengths of the digest and of the pointer's id. The Xet hash takes the rest.
_HEAD = struct.Struct("<QBBB")


class PackedEntries(MutableMapping[str, Entry]):
    """Entries by path, each kept as one bytes object. An entry's ids must be hex or None."""

    def __init__(self) -> None:
        self._packed: dict[str, bytes] = {}

    def holds(self, entry: Entry) -> bool:
        return self._packed.get(entry.path) == _pack(entry)

    def __setitem__(self, path: str, entry: Entry) -> None:
        self._packed[path] = _pack(entry)

    def __getitem__(self, path: str) -> Entry:
        packed = self._packed[path]
        size, algorithm, digest_length, pointer_length = _HEAD.unpack_from(packed)
        ids, first, second = packed[_HEAD.size :].hex(), digest_length, digest_length + pointer_length
        return Entry(
            path, size, Digest(_ALGORITHMS[algorithm], ids[:first]), ids[first:second] or None, ids[second:] or None
        )

    def __delitem__(self, path: str) -> None:
        del self._packed[path]

    def __contains__(self, path: object) -> bool:
        return path in self._packed

    def __iter__(self) -> Iterator[str]:
        return iter(self._packed)

    def __len__(self) -> int:
        return len(self._packed)

    def __eq__(self, other: object) -> bool:
        return self._packed == other._packed if isinstance(other, PackedEntries) else super().__eq__(other)


def _pack(entry: Entry) -> bytes:
    _, size, (algorithm, digest), pointer_id, xet_hash = entry
    head = _HEAD.pack(size, _ALGORITHMS.index(algorithm), len(digest), len(pointer_id or ""))
    return head + bytes.fromhex(digest + (pointer_id or "") + (xet_hash or ""))

"""Checks that an HDF5 file is as long as its superblock says."""

from fetchsafe.formats.base import Inspection
from fetchsafe.formats.reading import FileBytes, Stop, cut, malformed, oddity, short_of

MAGIC = b"\x89HDF\r\n\x1a\n"

# By superblock version: where the width of an address is, and where the addresses start.
_LAYOUTS = {0: (13, 24), 1: (13, 28), 2: (9, 12), 3: (9, 12)}


def find_superblock(file: FileBytes) -> int | None:
    """The superblock's offset. A user block of 512 bytes, or that times a power of two, may come before it."""
    position = 0
    while position < file.size:
        if file.read(position, len(MAGIC)) == MAGIC:
            return position
        position = max(512, 2 * position)
    return None


def check(file: FileBytes, found: Inspection) -> None:
    start = find_superblock(file)
    if start is None:
        is_prefix = MAGIC.startswith(file.head)
        raise Stop(cut(file.size, "inside the superblock") if is_prefix else malformed("no HDF5 superblock", 0))
    opening = file.exactly(start, 16, "the superblock")
    if opening[8] not in _LAYOUTS:
        raise Stop(oddity(f"HDF5 superblock version {opening[8]}, whose layout is not known"))
    width_at, addresses_at = _LAYOUTS[opening[8]]
    width = opening[width_at]
    if width not in (2, 4, 8, 16, 32):
        raise Stop(file.unreadable(start + 8, "the superblock"))
    addresses = file.exactly(start + addresses_at, 3 * width, "the superblock")
    base, end = int.from_bytes(addresses[:width], "little"), int.from_bytes(addresses[-width:], "little")
    if end == 0:
        raise Stop(file.unreadable(start + addresses_at + 2 * width, "the superblock"))
    if file.size < end + start - base:
        raise Stop(short_of(file.size, end + start - base))

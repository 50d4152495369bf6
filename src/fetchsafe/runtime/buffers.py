"""Memory for bulk reads and writes."""

import mmap


def page_aligned(size: int) -> memoryview:
    """A large bytearray starts 16 bytes into a page, and AMD processors copy to such an address 3.5 times slower."""
    return memoryview(mmap.mmap(-1, size, access=mmap.ACCESS_COPY))

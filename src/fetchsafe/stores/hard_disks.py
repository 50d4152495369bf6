"""Reading many files at once without making a hard disk seek between them all the time. Only Linux tells of one."""

import contextlib
import os
import sys
import threading

from fetchsafe.core.units import KIB, MIB
from fetchsafe.stores.disk import File, is_inside

STRETCH = 32 * MIB
"""A hard disk reads this much in the time of about twenty seeks."""
_ADVICE = 128 * KIB
"""Linux cuts a request to read ahead down to the disk's own limit, which is seldom less than this."""
_BLOCK_DEVICES = "/sys/dev/block"
_MOUNTS = "/proc/self/mounts"

_turns: "dict[int, threading.Lock | None]" = {}
"""By device number: the lock that a hard disk's readers take turns at, or None for any other disk."""
if sys.platform == "linux":
    os.register_at_fork(after_in_child=_turns.clear)


class SequentialFile(File):
    """A file that is read from its start to its end.

    On a hard disk, one file at a time has its next stretch read into the page cache, while the others are hashed. Many
    virtual disks claim to rotate. They lose nothing, since the whole stretch is asked for at once.
    """

    def read_into(self, offset: int, buffer: memoryview) -> int:
        if offset % STRETCH == 0 and len(buffer) >= MIB:
            with contextlib.suppress(OSError):  # a real failure recurs below
                self._cache_stretch(offset)
        return super().read_into(offset, buffer)

    def _cache_stretch(self, start: int) -> None:
        if sys.platform == "linux" and hasattr(os, "posix_fadvise"):
            stat = os.fstat(self._fd)
            if stat.st_dev not in _turns:
                _turns.setdefault(stat.st_dev, threading.Lock() if rotates(self.path) else None)
            end = min(start + STRETCH, stat.st_size)
            if (turn := _turns[stat.st_dev]) and not self._is_cached(end - 1):
                with turn:
                    for offset in range(start, end, _ADVICE):
                        os.posix_fadvise(self._fd, offset, _ADVICE, os.POSIX_FADV_WILLNEED)
                    os.pread(self._fd, 1, end - 1)  # waits for the disk

    def _is_cached(self, offset: int) -> bool:
        with contextlib.suppress(OSError, AttributeError, NotImplementedError):
            if sys.platform == "linux":
                return os.preadv(self._fd, [bytearray(1)], offset, os.RWF_NOWAIT) == 1
        return False


def rotates(path: str) -> bool:
    """Whether Linux takes the disk that holds `path` for a hard disk."""
    with contextlib.suppress(OSError):
        if sys.platform == "linux":
            device = _block_device(path)
            folder = f"{_BLOCK_DEVICES}/{os.major(device)}:{os.minor(device)}"
            whole_disk = f"{folder}/.." if os.path.exists(f"{folder}/partition") else folder
            with open(f"{whole_disk}/queue/rotational", "rb") as flag:
                return flag.read(1) == b"1"
    return False


def _block_device(path: str) -> int:
    """btrfs makes up a device number, with a major of 0, so its disk is found by what is mounted."""
    device = os.stat(path).st_dev
    if sys.platform == "linux" and not os.major(device):
        with open(_MOUNTS, "rb") as lines:
            mounts = (os.fsdecode(line).split(" ") for line in lines)
            disks = {point.replace("\\040", " "): source for source, point, kind, *_ in mounts if kind == "btrfs"}
        if above := [point for point in disks if is_inside(path, point)]:
            return os.stat(disks[max(above, key=len)]).st_rdev
    return device

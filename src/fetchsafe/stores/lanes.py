"""SHA-256 of several files at once, in the vector lanes of one core, where that is quicker than hashlib.

One lane is slower than hashlib, and a digest that was begun in a lane cannot move to hashlib. So `HashQueue` decides
beforehand which files go together. Lanes only ever confirm a digest: callers ask hashlib about any file that differs.
"""

import bisect
import contextlib
import functools
import hashlib
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from fetchsafe.core.blocks import BLOCK, block_sum
from fetchsafe.core.model import Entry
from fetchsafe.core.units import KIB, MIB
from fetchsafe.runtime.system import page_aligned, soft_limit
from fetchsafe.stores.hard_disks import SequentialFile

T = TypeVar("T")

FEWEST_FILES = 4
"""Fewer files are never quicker in lanes."""
_FEWEST_BYTES = 64 * MIB
"""With less to hash, measuring the lanes would cost more than they save."""
_LEAST_GAIN = 1.25
"""Reading takes the same time either way, and a measurement may be a little off."""
_SAMPLE = 16 * KIB


class Lanes(NamedTuple):
    """This CPU's vector lanes."""

    width: int
    slowdown: float
    """The time for one file in each lane, as a multiple of hashlib's time for one file."""


@functools.cache
def measured_lanes() -> Lanes | None:
    """Times both ways, in a few milliseconds. None off Linux, where `hard_disks` could not spare a disk the seeks."""
    if sys.platform != "linux":
        return None
    try:
        from stringzilla import Sha256s
    except ImportError:
        return None
    sample = bytes(_SAMPLE)
    alone = _seconds(lambda: hashlib.sha256(sample * 8)) / 8
    avx2, avx512 = (_seconds(functools.partial(Sha256s(width).update, [sample] * width)) for width in (8, 16))
    return Lanes(16, avx512 / alone) if avx512 < 1.5 * avx2 else Lanes(8, avx2 / alone)


def _seconds(work: Callable[[], object]) -> float:
    """The least CPU time of a few tries. Where a sandbox's CPU clock is too coarse, wall time stands in."""
    times = []
    for _ in range(4):
        cpu, wall = time.thread_time(), time.perf_counter()
        work()
        times.append(time.thread_time() - cpu or time.perf_counter() - wall)
    return min(times)


def suits_lanes(entry: Entry) -> bool:
    return entry.digest.is_lfs and entry.size >= BLOCK


class HashQueue(Generic[T]):
    """Files that wait for one of `threads` to hash them. Any thread may add and take."""

    def __init__(self, threads: int, most_lanes: int) -> None:
        """Each lane in use holds a file open, and a block in memory."""
        self._threads = threads
        self._free_lanes = min(most_lanes, soft_limit("NOFILE") // 16)
        self._waiting: list[tuple[int, int, T]] = []
        self._lock = threading.Lock()

    def add(self, file: T, size: int, hashed: int = 0) -> None:
        """`hashed` bytes of it have been through hashlib already. A lane would start over."""
        with self._lock:
            bisect.insort(self._waiting, (size, hashed, file), key=lambda each: each[0])

    @contextlib.contextmanager
    def taking(self, bytes_left: int) -> Iterator[list[T]]:
        """The largest files: several for `hash_together`, one for hashlib, or none if none waits.

        `bytes_left` is all that the threads have yet to hash, whether it is in this queue or not.
        """
        with self._lock:
            lanes = self._lanes_to_use(bytes_left)
            files = [self._waiting.pop()[2] for _ in range(lanes or min(len(self._waiting), 1))]
            self._free_lanes -= lanes
        try:
            yield files
        finally:
            with self._lock:
                self._free_lanes += lanes

    def _lanes_to_use(self, bytes_left: int) -> int:
        """Lanes must save CPU time, and end no later than hashlib on all threads would. Costs are in bytes hashed."""
        most = min(len(self._waiting), self._free_lanes)
        if most < FEWEST_FILES or bytes_left < _FEWEST_BYTES or not (lanes := measured_lanes()):
            return 0
        group = self._waiting[-min(most, lanes.width) :]
        in_lanes = group[-1][0] * lanes.slowdown
        by_hashlib = sum(size - hashed for size, hashed, _ in group)
        return len(group) if in_lanes * _LEAST_GAIN <= by_hashlib and in_lanes <= bytes_left / self._threads else 0


def hash_together(
    files: Sequence[tuple[str, int]], on_block: Callable[[int, int], None]
) -> list[tuple[str, bytes] | None]:
    """The digest and block sums of each path's first so many bytes, or None where those could not all be read.

    `on_block` gets a file's index and the length of a block.
    """
    from stringzilla import Sha256s

    try:
        buffer = page_aligned(len(files) * BLOCK)
    except OSError:
        return [None] * len(files)
    hasher, sums = Sha256s(len(files)), [bytearray() for _ in files]
    lacking = [size for _, size in files]
    with contextlib.ExitStack() as opened:
        readers = [
            opened.enter_context(contextlib.closing(_blocks(path, size, buffer[lane * BLOCK : (lane + 1) * BLOCK])))
            for lane, (path, size) in enumerate(files)
        ]
        while any(blocks := [next(reader, buffer[:0]) for reader in readers]):
            hasher.update(blocks)
            for lane, block in enumerate(blocks):
                if block:
                    sums[lane] += block_sum(block)
                    lacking[lane] -= len(block)
                    on_block(lane, len(block))
    return [None if lacking[lane] else (digest, bytes(sums[lane])) for lane, digest in enumerate(hasher.hexdigest())]


def _blocks(path: str, size: int, buffer: memoryview) -> Generator[memoryview, None, None]:
    """Ends early where the file does, or cannot be read."""
    with contextlib.suppress(OSError), SequentialFile(path) as file:
        for offset in range(0, size, BLOCK):
            block = buffer[: size - offset]
            if file.read_into(offset, block) < len(block):
                return
            yield block

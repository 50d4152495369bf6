"""Digests of files on disk: on all cores, with progress, and each real file once."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from fetchsafe.core.model import Algorithm, Digest, Entry
from fetchsafe.core.units import KIB
from fetchsafe.runtime.monitor import TICK, ActiveFile, Monitor, Progress, Stopped
from fetchsafe.runtime.threads import Job, on_all_cores, thread_count
from fetchsafe.stores.disk import Stat, real_path
from fetchsafe.stores.hashing import hash_file
from fetchsafe.stores.lanes import HashQueue, hash_together, suits_lanes

# Small files are mostly Python and system calls, which threads only slow down; they go in runs.
_SMALL = 128 * KIB
_RUN = 256
# Each thread and each vector lane holds a block. Lanes get what the threads leave of this many.
_MOST_BLOCKS = 72


class Wanted(NamedTuple):
    """Hash the first `entry.size` bytes of `path`, the way `entry.digest` was made."""

    path: str
    stat: Stat
    entry: Entry


class Hashed(NamedTuple):
    """What reading a file gave."""

    hex: str | None
    block_sums: bytes = b""
    error: OSError | None = None
    is_unconfirmed: bool = False
    """It was hashed in a vector lane, and has matched no expected digest yet."""


class Hashes:
    """The digests that one command has computed."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._known: dict[Hashable, Hashed] = {}
        self._identities: dict[str, tuple[Stat, Hashable]] = {}

    def of(self, wanted: Wanted) -> Hashed:
        key = self._key(wanted)
        if not self._is_settled(key, wanted):
            self.compute([wanted])
        return self._known[key]

    def digest_to_look_up(self, path: str, stat: Stat, algorithm: Algorithm) -> Digest:
        """A file's digest, as the key of a search. Unlike `of`, it expects none, so hashlib has nothing to confirm."""
        wanted = Wanted(path, stat, Entry(os.path.basename(path), stat.size, Digest(algorithm, "")))
        return Digest(algorithm, (self._known.get(self._key(wanted)) or self.of(wanted)).hex or "")

    def matches(self, wanted: Wanted) -> bool:
        return wanted.stat.size == wanted.entry.size and self.of(wanted).hex == wanted.entry.digest.hex

    def vouch(self, wanted: Wanted) -> None:
        """Notes the digest of a file that this run has just verified and published."""
        self._known[self._key(wanted)] = Hashed(wanted.entry.digest.hex)

    def compute(self, requests: Iterable[Wanted]) -> None:
        """A file that seemed to differ in a vector lane is hashed again, by hashlib."""
        while files := self._unsettled(requests):
            _HashPass(self._monitor, self._known).run(files)
            requests = files.values()

    def compute_as_found(self, batches: Iterable[Iterable[Wanted]]) -> None:
        """Hashes files that take time to find. Each batch is hashed while the next is looked for."""
        _HashPass(self._monitor, self._known).run_as_found(map(self._fresh, batches))

    def _fresh(self, requests: Iterable[Wanted]) -> dict[Hashable, Wanted]:
        return {key: wanted for wanted in requests if (key := self._key(wanted)) not in self._known}

    def _unsettled(self, requests: Iterable[Wanted]) -> dict[Hashable, Wanted]:
        return {key: wanted for wanted in requests if not self._is_settled(key := self._key(wanted), wanted)}

    def _is_settled(self, key: Hashable, wanted: Wanted) -> bool:
        known = self._known.get(key)
        if known and known.is_unconfirmed and known.hex == wanted.entry.digest.hex:
            known = self._known[key] = known._replace(is_unconfirmed=False)
        return known is not None and not known.is_unconfirmed

    def _key(self, wanted: Wanted) -> Hashable:
        stat, identity = self._identities.get(wanted.path, (None, None))
        if stat != wanted.stat:
            identity = _identity(wanted.path)
            self._identities[wanted.path] = wanted.stat, identity
        return identity, wanted.stat, wanted.entry.digest.algorithm, wanted.entry.size


class _HashPass:
    """One pass over files, with one line of progress. The results go into `known`."""

    def __init__(self, monitor: Monitor, known: dict[Hashable, Hashed]) -> None:
        self._monitor, self._known = monitor, known
        self._files: dict[Hashable, Wanted] = {}
        self._active: dict[Hashable, int] = {}
        self._lock, self._is_abandoned = threading.Lock(), False
        self._total = self._done = self._files_done = 0
        self._queue: HashQueue[Hashable] = HashQueue(threads := thread_count(), _MOST_BLOCKS - threads)

    def run(self, files: dict[Hashable, Wanted]) -> None:
        if len(files) > _RUN or sum(map(_length, files.values())) >= _SMALL:
            self.run_as_found([files])
            return
        for _, work in self._jobs(files):  # less work than starting a thread
            work()
        self._report()

    def run_as_found(self, batches: Iterable[dict[Hashable, Wanted]]) -> None:
        def jobs() -> Iterator[Job]:
            reported_at = time.monotonic()
            for files in batches:
                yield from self._jobs(files)
                if time.monotonic() - reported_at >= TICK:
                    self._report()
                    reported_at = time.monotonic()

        try:
            on_all_cores(jobs(), self._report)
        finally:
            self._is_abandoned = True
        self._report()

    def _jobs(self, files: dict[Hashable, Wanted]) -> list[Job]:
        """The files to hash, largest first. A file that an earlier batch had, under any name, is left out."""
        keys = sorted((key for key in files if key not in self._files), key=lambda key: -_length(files[key]))
        self._files |= files
        self._total += sum(_length(files[key]) for key in keys)
        large = sum(_length(files[key]) >= _SMALL for key in keys)
        runs = [[key] for key in keys[:large]] + [keys[at : at + _RUN] for at in range(large, len(keys), _RUN)]
        return [(_length(files[run[0]]), self._work_on(run)) for run in runs]

    def _work_on(self, run: list[Hashable]) -> Callable[[], None]:
        """Which files go together is decided only when a thread is free, since more may have been found by then."""
        wanted = self._files[key := run[0]]
        if suits_lanes(wanted.entry) and wanted.stat.size >= wanted.entry.size and key not in self._known:
            self._queue.add(key, wanted.entry.size)
            return self._hash_from_queue
        return partial(self._hash, run)

    def _hash_from_queue(self) -> None:
        with self._queue.taking(self._total - self._done) as keys:
            self._hash(self._hash_in_lanes(keys) if keys[1:] else keys)

    def _hash_in_lanes(self, keys: list[Hashable]) -> list[Hashable]:
        """Returns the files that could not be read to their end. Hashing each alone will tell why."""
        files = [(self._files[key].path, self._files[key].entry.size) for key in keys]
        results = hash_together(files, lambda lane, length: self._count(keys[lane], length))
        with self._lock:
            for key, result in zip(keys, results, strict=True):
                counted = self._active.pop(key, 0)
                if result:
                    self._known[key] = Hashed(*result, is_unconfirmed=True)
                    self._files_done += 1
                else:
                    self._done -= counted
        return [key for key, result in zip(keys, results, strict=True) if not result]

    def _hash(self, keys: list[Hashable]) -> None:
        for key in keys:
            path, _, entry = self._files[key]
            try:
                running = hash_file(path, entry.digest, entry.size, partial(self._count, key))
                self._known[key] = Hashed(running.result(), bytes(running.block_sums))
            except OSError as error:
                self._known[key] = Hashed(None, error=error.with_traceback(None))
            with self._lock:
                self._files_done += 1
                self._active.pop(key, None)

    def _count(self, key: Hashable, length: int) -> None:
        if self._is_abandoned:
            raise Stopped
        with self._lock:
            self._done += length
            self._active[key] = self._active.get(key, 0) + length
        self._monitor.pace_reading(length)

    def _report(self) -> None:
        self._monitor.check()
        files = self._files
        with self._lock:
            active = tuple(ActiveFile(files[key].entry.path, n, _length(files[key])) for key, n in self._active.items())
            progress = Progress("hashing", self._done, self._total, self._files_done, len(files), self._done, active)
        if files:
            self._monitor.emit(progress)


def _length(wanted: Wanted) -> int:
    return min(wanted.stat.size, wanted.entry.size)


def _identity(path: str) -> Hashable:
    """Some file systems invent inode numbers, so only a hard link is known by its inode; others by their real path."""
    with contextlib.suppress(OSError):
        found = os.stat(path)
        if found.st_nlink > 1 and found.st_ino:
            return found.st_dev, found.st_ino
    real = real_path(path)
    return path if real == path else real


class NoHashes(Hashes):
    """For a command that must read no file's contents. No file matches."""

    def of(self, wanted: Wanted) -> Hashed:
        return Hashed(None)

    def compute(self, requests: Iterable[Wanted]) -> None:
        """Nothing is hashed."""

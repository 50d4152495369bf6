"""Digests of files on disk: on all cores, with progress, and each real file once."""

import contextlib
import os
import threading
import time
from collections.abc import Hashable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from fetchsafe.core.model import Entry
from fetchsafe.core.units import KIB
from fetchsafe.runtime.monitor import TICK, ActiveFile, Monitor, Progress, Stopped
from fetchsafe.runtime.threads import Job, on_all_cores
from fetchsafe.stores.disk import Stat
from fetchsafe.stores.hashing import hash_file

# Small files are mostly Python and system calls, which threads only slow down; they go in runs.
_SMALL = 128 * KIB
_RUN = 256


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


class Hashes:
    """The digests that one command has computed."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._known: dict[Hashable, Hashed] = {}
        self._identities: dict[str, tuple[Stat, Hashable]] = {}

    def of(self, wanted: Wanted) -> Hashed:
        key = self._key(wanted)
        if key not in self._known:
            self.compute([wanted])
        return self._known[key]

    def matches(self, wanted: Wanted) -> bool:
        return wanted.stat.size == wanted.entry.size and self.of(wanted).hex == wanted.entry.digest.hex

    def vouch(self, wanted: Wanted) -> None:
        """Notes the digest of a file that this run has just verified and published."""
        self._known[self._key(wanted)] = Hashed(wanted.entry.digest.hex)

    def compute(self, requests: Iterable[Wanted]) -> None:
        if fresh := self._fresh(requests):
            _HashPass(self._monitor, self._known).run(fresh)

    def compute_as_found(self, batches: Iterable[Iterable[Wanted]]) -> None:
        """Hashes files that take time to find. Each batch is hashed while the next is looked for."""
        _HashPass(self._monitor, self._known).run_as_found(map(self._fresh, batches))

    def _fresh(self, requests: Iterable[Wanted]) -> dict[Hashable, Wanted]:
        return {key: wanted for wanted in requests if (key := self._key(wanted)) not in self._known}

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
        return [(_length(files[run[0]]), partial(self._hash, run)) for run in runs]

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
    real = os.path.realpath(path)
    return path if real == path else real

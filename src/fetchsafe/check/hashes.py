"""Digests of files on disk: on all cores, with progress, and each real file once."""

import contextlib
import os
import threading
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from fetchsafe.core.events import ActiveFile, Progress
from fetchsafe.core.model import Entry
from fetchsafe.core.units import KIB
from fetchsafe.runtime.monitor import Monitor, Stopped
from fetchsafe.runtime.threads import on_all_cores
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
        """For a file that this run has just verified and published."""
        self._known[self._key(wanted)] = Hashed(wanted.entry.digest.hex)

    def compute(self, requests: Iterable[Wanted]) -> None:
        fresh = {key: wanted for wanted in requests if (key := self._key(wanted)) not in self._known}
        if not fresh:
            return
        total = sum(_length(wanted) for wanted in fresh.values())
        active: dict[Hashable, int] = {}
        lock, abandoned = threading.Lock(), threading.Event()
        done = files_done = 0

        def hash_one(key: Hashable) -> None:
            nonlocal files_done
            path, _, entry = fresh[key]

            def on_block(length: int) -> None:
                nonlocal done
                if abandoned.is_set():
                    raise Stopped
                with lock:
                    done += length
                    active[key] = active.get(key, 0) + length
                self._monitor.pace_reading(length)

            try:
                running = hash_file(path, entry.digest, entry.size, on_block)
                self._known[key] = Hashed(running.result(), bytes(running.block_sums))
            except OSError as error:
                self._known[key] = Hashed(None, error=error.with_traceback(None))
            with lock:
                files_done += 1
                active.pop(key, None)

        def hash_run(run: list[Hashable]) -> None:
            for key in run:
                hash_one(key)

        def report() -> None:
            self._monitor.check()
            with lock:
                files = tuple(ActiveFile(fresh[k].entry.path, n, _length(fresh[k])) for k, n in active.items())
            self._monitor.emit(Progress("hashing", done, total, files_done, len(fresh), done, files))

        # Largest first, so that no core is left alone with a big file at the end.
        keys = sorted(fresh, key=lambda key: -_length(fresh[key]))
        large = sum(_length(wanted) >= _SMALL for wanted in fresh.values())
        runs = [[key] for key in keys[:large]] + [keys[at : at + _RUN] for at in range(large, len(keys), _RUN)]
        try:
            on_all_cores(runs, hash_run, report)
        finally:
            abandoned.set()
        report()

    def _key(self, wanted: Wanted) -> Hashable:
        stat, identity = self._identities.get(wanted.path, (None, None))
        if stat != wanted.stat:
            identity = _identity(wanted.path)
            self._identities[wanted.path] = wanted.stat, identity
        return identity, wanted.stat, wanted.entry.digest.algorithm, wanted.entry.size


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

"""Dividing files among processes without trusting locks.

A claim is a file, created exclusively, that names its owner and is touched while the owner lives. Claims only save
bandwidth. Correctness rests on each process writing to partials that bear its own name.
"""

import contextlib
import functools
import hashlib
import json
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from fetchsafe.core.model import is_hash
from fetchsafe.core.report import Running
from fetchsafe.core.units import KIB
from fetchsafe.runtime.monitor import Monitor
from fetchsafe.runtime.tuning import TUNING, Tuning
from fetchsafe.stores import disk, gate

HEARTBEAT = 2.0
STALE_AFTER = Tuning.stale_after
# Seconds after which an untouched claim has lapsed. Generous, because it goes by the file's date,
# which another machine's clock may have set.
LONG_SILENT = 120.0
_RETRY_AFTER = 0.01
_RUN = "run"
_BEAT = 0.5
_LOOK_EVERY = 0.1
_BEATS_FOR_SPEED = 10
_ROOM_FOR_PROGRESS = 80


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode("utf-8", "replace")).hexdigest()[:8]


@functools.cache
def _whereabouts() -> tuple[str, str]:
    """This host, and the space in which its process ids mean something: one boot, one container."""
    space = ""
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id", encoding="ascii") as boot:
        space = boot.read() + os.readlink("/proc/self/ns/pid")
    return _short_hash(socket.gethostname()), _short_hash(space)


def is_in_this_container(owner: str) -> bool:
    return tuple(owner.split("-")[:2]) == _whereabouts()


def is_provably_dead(owner: str, last_write: float) -> bool:
    import psutil

    host, space, pid, *_ = (*owner.split("-"), "", "")
    if host != _whereabouts()[0] or not (pid.isascii() and pid.isdigit() and len(pid) < 10):
        return False
    if space != _whereabouts()[1]:
        return last_write < psutil.boot_time()
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return not psutil.pid_exists(int(pid))  # /proc may hide other users' processes
    except psutil.Error:
        return False


@dataclass(frozen=True)
class Holder:
    """Who has a claim, and when they last touched it."""

    owner: str
    label: str
    touched: float

    @property
    def is_gone(self) -> bool:
        return is_provably_dead(self.owner, self.touched) or time.time() - self.touched > LONG_SILENT


_seen_still: set[Holder] = set()
"""Claims that were watched and did not move, so that one check waits for each only once."""


class Claims:
    """The claims in one folder, as one owner sees them."""

    def __init__(self, folder: str, tuning: Tuning | None = None) -> None:
        self._tuning = tuning or TUNING.get()
        self.folder = folder
        self.owner = "-".join([*_whereabouts(), str(os.getpid()), os.urandom(3).hex()])
        label = f"fetchsafe (pid {os.getpid()} on {socket.gethostname()})"
        self._content = json.dumps({"version": 1, "owner": self.owner, "label": label}).encode("ascii")
        self._mine: dict[str, float] = {}
        """When each of our claims was taken."""
        self._watched: dict[str, tuple[Holder, float]] = {}
        self.taken_over: set[str] = set()

    def holder(self, key: str) -> Holder | None:
        try:
            # Opening, unlike stat, makes NFS fetch fresh attributes.
            with disk.File(self._path(key)) as file:
                touched, data = file.mtime(), file.read_at(0, 4 * KIB)
        except FileNotFoundError:
            return None
        except PermissionError:
            touched, data = os.stat(self._path(key)).st_mtime, b'{"owner": "?", "label": "another user\'s fetchsafe"}'
        try:
            claim = json.loads(data)
            return Holder(str(claim["owner"]), str(claim["label"]), touched)
        except (ValueError, TypeError, KeyError, RecursionError):
            return Holder("", "another fetchsafe", touched)

    def holders(self) -> dict[str, Holder]:
        keys = (name.removesuffix(".claim") for name in disk.names_in(self.folder) if name.endswith(".claim"))
        return {key: holder for key in keys if (holder := self.holder(key))}

    def live_keys(self) -> set[str]:
        return {key for key, holder in self.holders().items() if not holder.is_gone}

    def take(self, key: str) -> Holder | None:
        """Claim `key`, or return the live holder."""
        while True:
            try:
                self._create(key)
                return None
            except FileExistsError:
                holder = self.holder(key)
            if holder and not (holder.is_gone or self._has_stalled(key, holder)):
                return holder
            if holder == self.holder(key):
                self.drop(key)
                if holder:
                    self.taken_over.add(key)

    def release(self, key: str) -> None:
        age = time.time() - self._mine.pop(key, 0.0)
        is_too_young_to_lose = 0 <= age < min(self._tuning.stale_after, self._tuning.unwritten_after) / 2
        with contextlib.suppress(OSError):
            if is_too_young_to_lose or ((holder := self.holder(key)) and holder.owner in (self.owner, "")):
                self.drop(key)

    def drop(self, key: str) -> None:
        gate.give_up(self._path(key), gate.is_bookkeeping)

    @contextlib.contextmanager
    def exclusive(self, key: str) -> Iterator[None]:
        """Hold `key` for a short read and write, waiting for it if need be.

        Needs no flock: creating a file is atomic.
        """
        while self.take(key):
            time.sleep(_RETRY_AFTER)
        try:
            yield
        finally:
            self.release(key)

    def touch(self) -> None:
        for key in list(self._mine):
            with contextlib.suppress(OSError):
                os.utime(self._path(key))

    def show_progress(self, key: str, done: int, total: int, speed: int) -> None:
        """Add figures to a claim of ours. It is overwritten in place, so that a released claim cannot come back."""
        claim = json.loads(self._content) | {"progress": [done, total, speed]}
        with contextlib.suppress(OSError), disk.File(self._path(key), writable=True) as file:
            file.write_at(0, json.dumps(claim).encode("ascii").ljust(len(self._content) + _ROOM_FOR_PROGRESS))

    def progress(self) -> Running | None:
        """How far the downloads that are running in this folder have come, together. None if none tells."""
        runs = []
        for key in (key for key in self.live_keys() if key.startswith(_RUN)):
            with contextlib.suppress(OSError, ValueError, TypeError, KeyError, OverflowError, RecursionError):
                done, total, speed = map(int, json.loads(disk.read_small(self._path(key), 4 * KIB) or b"")["progress"])
                runs.append((done, total, speed))
        if not runs:
            return None
        done, total, speed = map(sum, zip(*runs, strict=True))
        return Running(done, total, speed, (total - done) // speed if speed else None)

    def _create(self, key: str) -> None:
        began = time.time()
        with disk.File(self._path(key), new=True) as file:
            try:
                file.write_at(0, self._content)
            except OSError:
                self.release(key)
                raise
        self._mine[key] = began

    def _has_stalled(self, key: str, holder: Holder) -> bool:
        seen, since = self._watched.get(key, (None, 0.0))
        if seen != holder:
            self._watched[key] = holder, time.monotonic()
            return False
        return time.monotonic() - since > (self._tuning.stale_after if holder.owner else self._tuning.unwritten_after)

    def _path(self, key: str) -> str:
        return disk.under(self.folder, f"{key}.claim")


@contextlib.contextmanager
def running(partials: str, monitor: Monitor | None = None) -> Iterator[str]:
    """Show other processes that a download is running here, by a claim that a thread keeps touching. Yields its key.

    The claim also has the `monitor`'s latest figures, for `list`.
    """
    claims, ended, writing = Claims(partials), threading.Event(), threading.Lock()
    key = f"{_RUN}-{os.urandom(4).hex()}"
    claims.take(key)

    def beat() -> None:
        marks: deque[tuple[float, int]] = deque([(time.monotonic(), 0)], _BEATS_FOR_SPEED)
        while not ended.wait(_BEAT):
            claims.touch()
            if (progress := monitor and monitor.latest) and progress.phase == "downloading":
                (then, moved_then), now = marks[0], time.monotonic()
                marks.append((now, progress.moved))
                speed = max(progress.moved - moved_then, 0) / (now - then)
                with writing:
                    if not ended.is_set():
                        claims.show_progress(key, progress.done, progress.total, round(speed))

    with contextlib.suppress(RuntimeError):  # without a thread to spare, only other machines' checks miss this run
        threading.Thread(target=beat, daemon=True, name="fetchsafe").start()
    try:
        yield key
    finally:
        with writing:  # Windows cannot remove an open file
            ended.set()
        claims.release(key)
        with contextlib.suppress(OSError):
            for other, holder in claims.holders().items():
                if not is_hash(other) and holder.is_gone:
                    claims.drop(other)


def is_running(partials: str) -> bool:
    """Whether a live process has a claim in this folder.

    A claim from another machine or container counts only if its date moves, which can take seconds to see.
    """
    claims, deadline = Claims(partials), time.monotonic() + 1.5 * HEARTBEAT
    first = {key: holder for key, holder in claims.holders().items() if not (holder in _seen_still or holder.is_gone)}
    if any(is_in_this_container(each.owner) and time.time() - each.touched < STALE_AFTER for each in first.values()):
        return True
    while first and time.monotonic() < deadline:
        time.sleep(_LOOK_EVERY)
        if any(claims.holder(key) != holder for key, holder in first.items()):
            return True
    _seen_still.update(first.values())
    return False

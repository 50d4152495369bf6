"""Answers "is someone writing?" for a folder, for a partial, for a lock file and for any one file.

Ask `is_downloading` of a folder, `is_in_use` of a partial, `is_held` of one of hf's lock files, and
`is_open_for_writing` or `is_at_rest` of any file. Our own runs show through their claims.

No answer is a guarantee: where locking fails or lies, we go ahead. The filelock package is not used here, because where
flock is unsupported it falls back to marker files that outlive a kill and block hf for good.
"""

import contextlib
import errno
import os
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from fetchsafe.core.model import Entry, is_hash
from fetchsafe.names.paths import STATE_FOLDER
from fetchsafe.runtime import portable
from fetchsafe.runtime.monitor import TICK, Monitor
from fetchsafe.stores import disk, hf_files
from fetchsafe.stores.open_files import is_at_rest as is_at_rest
from fetchsafe.stores.open_files import is_open_for_writing as is_open_for_writing
from fetchsafe.stores.state.claims import is_running

if TYPE_CHECKING:
    from fetchsafe.stores.destination import Destination

_HELD = (errno.EAGAIN, errno.EWOULDBLOCK, errno.EACCES)
_PARTIAL_SUFFIXES = (".incomplete", ".downloadInProgress", ".part")

_open_locks: set[int] = set()
LOCK_HOLDER = "hf, or another program that holds the file's lock"


class ForeignPartial(NamedTuple):
    """An unfinished file of hf's, or of another client that shares its folders."""

    name: str
    """Its path below the folder or the cached repo."""
    path: str
    is_in_use: bool


def is_downloading(root: str, cache_dir: str | None = None) -> bool:
    """Whether we, hf or a client like it are downloading into a plain folder, or a repo's folder in `cache_dir`."""
    by_us = is_running(disk.under(root, f"{STATE_FOLDER}/partial"))
    return by_us or any(partial.is_in_use for partial in foreign_partials(root, cache_dir))


def is_git_lfs_running(clone: str) -> bool:
    """Whether git-lfs is fetching a file for this clone."""
    incomplete = disk.under(clone, ".git/lfs/incomplete")
    return is_any_open(disk.under(incomplete, name) for name in disk.readable_names_in(incomplete))


def is_any_open(partials: Iterable[str]) -> bool:
    """Whether any of these partials is open for writing. One that cannot be looked at is passed over."""
    for path in partials:
        with contextlib.suppress(OSError):
            if is_in_use(path, []):
                return True
    return False


def is_in_use(partial: str, locks: list[str]) -> bool:
    """Whether one of a partial's lock files is held, or it is open for writing: llama.cpp takes no lock."""
    if any(map(is_held, locks)):
        return True
    stat = disk.stat_of(partial)
    return stat is not None and is_open_for_writing(partial, stat)


def foreign_partials(root: str, cache_dir: str | None) -> Iterator[ForeignPartial]:
    """Other clients' partials in a plain folder, or in a repo's folder in `cache_dir`."""
    home = hf_files.BLOBS if cache_dir else hf_files.DOWNLOAD_NOTES
    for name, item in disk.walk(disk.under(root, home)):
        if is_partial(item.name) and (cache_dir or disk.is_inside(item.path, root)):
            locks = hf_files.blob_locks(root, name) if cache_dir else _locks_beside(item.path)
            yield ForeignPartial(f"{home}/{name}", item.path, is_in_use(item.path, locks))


def _locks_beside(partial: str) -> list[str]:
    """In a plain folder, a partial's name does not tell which file it is for, so every lock beside it counts."""
    folder = os.path.dirname(partial)
    return [disk.under(folder, name) for name in disk.names_in(folder) if name.endswith(".lock")]


def is_partial(name: str) -> bool:
    """Whether another client gives this name to an unfinished file."""
    return name.endswith(".incomplete") or digest_of(name) is not None


def digest_of(name: str) -> str | None:
    """The digest in the name of another client's partial, or None.

    The name is `<etag>[.<id>].<suffix>` in a cache, and `<hash of the name>.<etag>[.<id>].incomplete` in a folder.
    """
    return next(filter(is_hash, name.split(".")), None) if name.endswith(_PARTIAL_SUFFIXES) else None


def try_lock(path: str, *, create: bool = True) -> Callable[[], None] | None:
    """Take one of hf's lock files. Returns the function that unlocks, or None if another process holds the lock."""
    flags = (os.O_RDWR | os.O_CREAT if create else os.O_RDONLY) | getattr(os, "O_NOFOLLOW", 0)
    try:
        try:
            fd = os.open(path, flags, 0o666)
        except FileNotFoundError:
            if not create:
                raise
            os.makedirs(os.path.dirname(path), exist_ok=True)
            fd = os.open(path, flags, 0o666)
    except OSError:
        return lambda: None
    _open_locks.add(fd)
    try:
        portable.lock(fd)
    except (OSError, ImportError) as error:
        _unlock(fd)
        held = getattr(error, "errno", None) in _HELD or os.path.exists(path + ".soft")
        return None if held else lambda: None
    return lambda: _unlock(fd)


def is_held(path: str) -> bool:
    """Whether another process holds this lock file. Creates nothing."""
    unlock = try_lock(path, create=False)
    if unlock:
        unlock()
    return unlock is None


def _close_inherited() -> None:
    """Close our locks in a forked child, such as a data loader's worker, which would hold them until it ends."""
    while _open_locks:
        with contextlib.suppress(OSError):
            os.close(_open_locks.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)


def _unlock(fd: int) -> None:
    if fd in _open_locks:
        # Closing alone would leave the lock with a child that has been forked and has not run its hooks.
        with contextlib.suppress(OSError, ImportError):
            portable.unlock(fd)
        _open_locks.discard(fd)
        os.close(fd)


class HfLocks:
    """Decides how long to wait for the programs that hold hf's locks on one destination's files."""

    def __init__(self, destination: "Destination", monitor: Monitor, idle_limit: float) -> None:
        self._destination, self._monitor, self._idle_limit = destination, monitor, idle_limit
        self._progress: dict[str, tuple[int, float]] = {}

    def is_working_on(self, entry: Entry) -> bool:
        """Whether the lock's holder has written to its partial file lately. A hung hf holds its lock for good."""
        key, now = entry.digest.hex, time.monotonic()
        stats = [disk.stat_of(path) for path in self._destination.incomplete_files(entry, fresh=True)]
        progress = sum(stat.size + stat.mtime_ns for stat in stats if stat)
        seen, since = self._progress.get(key, (None, now))
        if seen != progress:
            self._progress[key] = progress, now
        elif now - since > self._idle_limit:
            self._monitor.say_once(
                "warning", f"the program that has locked {entry.path} makes no progress; going ahead without it"
            )
            return False
        return True

    def wait_for(self, entries: set[Entry]) -> None:
        """Block until no other program is at work on these files."""
        lock_path = self._destination.hf_lock_path
        while entries := {each for each in entries if is_held(lock_path(each)) and self.is_working_on(each)}:
            name = min(entry.path for entry in entries)
            self._monitor.say_once("wait", f"waiting for {LOCK_HOLDER}, which is replacing {name}")
            self._monitor.sleep(TICK)

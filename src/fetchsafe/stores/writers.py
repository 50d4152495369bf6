"""Whether another program is writing a file: by hf's locks, by open files, and by other downloaders' partials.

It is a courtesy, never a guarantee: where locking fails or lies, we go ahead. The filelock package is not used here,
because where flock is unsupported it falls back to marker files that outlive a kill and block hf for good.
"""

import contextlib
import errno
import os
import signal
import sys
import time
from collections.abc import Callable

from fetchsafe.core.model import is_hash
from fetchsafe.stores import disk
from fetchsafe.stores.disk import WINDOWS, Stat

_HELD = (errno.EAGAIN, errno.EWOULDBLOCK, errno.EACCES)

_open_locks: set[int] = set()


def _close_inherited() -> None:
    """A forked child, such as a data loader's worker, would otherwise hold our locks for as long as it lives."""
    while _open_locks:
        with contextlib.suppress(OSError):
            os.close(_open_locks.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)


def _unlock(fd: int) -> None:
    if fd in _open_locks:
        # Closing alone would leave the lock with a child that has been forked and has not run its hooks.
        with contextlib.suppress(OSError, ImportError):
            if sys.platform != "win32":
                import fcntl

                fcntl.flock(fd, fcntl.LOCK_UN)
        _open_locks.discard(fd)
        os.close(fd)


def _lock(fd: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(fd, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)


def try_lock(path: str, *, create: bool = True) -> Callable[[], None] | None:
    """Returns the function that unlocks, or None if another process holds the lock."""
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
        _lock(fd)
    except (OSError, ImportError) as error:
        _unlock(fd)
        held = getattr(error, "errno", None) in _HELD or os.path.exists(path + ".soft")
        return None if held else lambda: None
    return lambda: _unlock(fd)


def is_held(path: str) -> bool:
    unlock = try_lock(path, create=False)
    if unlock:
        unlock()
    return unlock is None


AT_REST = 60.0
"""A file written more recently than this may have a writer on another machine."""
_KEPT_FOR_ITS_COST_TIMES = 10

_last_list: tuple[float, float, frozenset[str]] = (0.0, 0.0, frozenset())
"""When the open files were last listed, until when that list serves, and the list."""
_refusing_leases: set[int] = set()
"""Devices that have refused a lease on a file with no writer in sight, as NFS does."""


def is_at_rest(stat: Stat) -> bool:
    return time.time() - stat.mtime_ns / 1e9 > AT_REST


def is_open_for_writing(path: str, stat: Stat) -> bool:
    """As far as this machine shows us. Windows refuses to rename or remove such a file in any case.

    Listing all open files is dear, so Linux is first asked about this one file. Where it cannot tell, a list that was
    made a moment ago may say no for a file that has not changed since. A yes always comes from a new list.
    """
    is_granted, device = _try_lease(path)
    if WINDOWS or is_granted:
        return False
    real, (listed_at, serves_until, paths) = os.path.realpath(path), _last_list
    is_recent = stat.ctime_ns / 1e9 + 1 < listed_at and time.time() < serves_until
    if is_recent and real not in paths and (device is None or device in _refusing_leases):
        return False
    is_listed = real in _list_again()
    if device is not None and not is_listed:
        _refusing_leases.add(device)
    return is_listed


def _try_lease(path: str) -> tuple[bool, int | None]:
    """Linux grants a read lease only on a file that nobody has open for writing. If it says busy: the file's device."""
    if sys.platform == "linux":
        import fcntl

        with contextlib.suppress(OSError):  # such as another user's file
            fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            try:
                # A writer that comes before the close is announced by a signal, and the usual one would kill us.
                fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)
                fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
                fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)  # a fork may have copied the descriptor
                return True, None
            except BlockingIOError:
                return False, os.fstat(fd).st_dev
            finally:
                os.close(fd)
    return False, None


def _list_again() -> frozenset[str]:
    """Only Linux tells readers from writers. Elsewhere, a file that another process has open counts."""
    import psutil

    global _last_list
    began, paths = time.time(), set[str]()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError, KeyError):
            unknown = "r" if process.pid == os.getpid() else "w"
            paths.update(file.path for file in process.open_files() if getattr(file, "mode", unknown) != "r")
    ended = time.time()
    _last_list = began, ended + (ended - began) * _KEPT_FOR_ITS_COST_TIMES, frozenset(paths)
    return _last_list[2]


_SUFFIXES = (".incomplete", ".downloadInProgress", ".part")


def is_partial(name: str) -> bool:
    return name.endswith(".incomplete") or digest_of(name) is not None


def digest_of(name: str) -> str | None:
    """`<etag>[.<id>].<suffix>` in a cache, and `<hash of the name>.<etag>[.<id>].incomplete` in a folder."""
    return next(filter(is_hash, name.split(".")), None) if name.endswith(_SUFFIXES) else None


def is_in_use(path: str, locks: list[str]) -> bool:
    """llama.cpp takes no lock, so an open file counts too."""
    if any(map(is_held, locks)):
        return True
    stat = disk.stat_of(path)
    return stat is not None and is_open_for_writing(path, stat)


def locks_in_cache(root: str, name: str) -> list[str]:
    """Where hf, the Swift client and the Rust client lock the partial `blobs/<name>` of the repo's folder `root`."""
    lock = f"{name.partition('.')[0]}.lock"
    shared = disk.under(os.path.dirname(root), f".locks/{os.path.basename(root)}")
    return [disk.under(shared, lock), disk.under(shared, f"blobs/{lock}"), disk.under(root, f"blobs/{lock}")]


def locks_in_folder(path: str) -> list[str]:
    """A partial's name does not tell which file it is for, so every lock beside it counts."""
    beside = os.path.dirname(path)
    return [disk.under(beside, name) for name in disk.names_in(beside) if name.endswith(".lock")]

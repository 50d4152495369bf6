"""The lock that `hf download` takes for a file, so that the two tools do not both fetch it.

It is a courtesy, never a guarantee: where locking fails or lies, we go ahead. The filelock package is not used here,
because where flock is unsupported it falls back to marker files that outlive a kill and block hf for good.
"""

import contextlib
import errno
import os
import sys
from collections.abc import Callable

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

"""The lock that `hf download` takes for a file, so that the two tools do not both fetch it.

It is a courtesy, never a guarantee: where locking fails or lies, we go ahead. The filelock package is not used here,
because where flock is unsupported it falls back to marker files that outlive a kill and block hf for good.
"""

import errno
import os
import sys
from collections.abc import Callable

_HELD = (errno.EAGAIN, errno.EWOULDBLOCK, errno.EACCES)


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
    try:
        _lock(fd)
    except (OSError, ImportError) as error:
        os.close(fd)
        held = getattr(error, "errno", None) in _HELD or os.path.exists(path + ".soft")
        return None if held else lambda: None
    return lambda: os.close(fd)


def is_held(path: str) -> bool:
    unlock = try_lock(path, create=False)
    if unlock:
        unlock()
    return unlock is None

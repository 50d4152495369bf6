"""Asks the system whether a file is open for writing. The gate stands on this; all others ask writers.py."""

import contextlib
import os
import signal
import sys
import time

from fetchsafe.runtime import portable
from fetchsafe.stores.disk import Stat

AT_REST = 60.0
"""Seconds. A file written more recently than this may have a writer on another machine."""
_KEPT_FOR_ITS_COST_TIMES = 10
"""A list of open files is reused for this many times as long as it took to make."""

_last_list: tuple[float, float, frozenset[str]] = (0.0, 0.0, frozenset())
"""When the open files were last listed, until when that list serves, and the list."""
_refusing_leases: set[int] = set()
"""Devices that have refused a lease on a file with no writer in sight, as NFS does."""


def is_at_rest(stat: Stat) -> bool:
    """Whether the file was last written so long ago that a writer on another machine is unlikely."""
    return time.time() - stat.mtime_ns / 1e9 > AT_REST


def is_open_for_writing(path: str, stat: Stat) -> bool:
    """Whether a process that we can see has the file open for writing.

    Listing all open files is slow, so Windows and Linux are asked about this one file. Where Linux cannot tell, a list
    that was made a moment ago may say no for a file that has not changed since. A yes always comes from a new list.
    """
    if portable.WINDOWS:
        return portable.has_writer_on_windows(path)
    is_granted, device = _try_lease(path)
    if is_granted:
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
    """Whether Linux grants a read lease on the file, and if it answers "busy", the file's device.

    It grants one only on a file that nobody has open for writing.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError, ImportError):  # such as for another user's file
            import fcntl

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
    """List the files that are open for writing. Outside Linux, any that another process has open counts."""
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

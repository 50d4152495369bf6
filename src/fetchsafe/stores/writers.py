"""Whether another program may still be writing to a file."""

import contextlib
import os
import time

from fetchsafe.stores.disk import WINDOWS, Stat

AT_REST = 60.0
"""A file written more recently than this may have a writer on another machine."""
_LIST_KEPT_FOR = 5.0

_last_list: tuple[float, frozenset[str]] = (0.0, frozenset())


def is_at_rest(stat: Stat) -> bool:
    return time.time() - stat.mtime_ns / 1e9 > AT_REST


def is_open_for_writing(path: str, stat: Stat) -> bool:
    """As far as this machine shows us. Windows refuses to rename or remove such a file in any case."""
    global _last_list
    if WINDOWS:
        return False
    listed_at, paths = _last_list
    if not stat.ctime_ns / 1e9 + 1 < listed_at > time.time() - _LIST_KEPT_FOR:
        _last_list = _, paths = time.time(), _files_being_written()
    return os.path.realpath(path) in paths


def _files_being_written() -> frozenset[str]:
    """Only Linux tells readers from writers. Elsewhere, a file that another process has open counts."""
    import psutil

    paths: set[str] = set()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError, KeyError):
            unknown = "r" if process.pid == os.getpid() else "w"
            paths.update(file.path for file in process.open_files() if getattr(file, "mode", unknown) != "r")
    return frozenset(paths)

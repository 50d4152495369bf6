"""The sitecustomize of each Python under Wine. It stands in where Wine 8 does not answer as Windows does."""

import _winapi
import ntpath
import os
import select
import sys
import time

_LONG_PATH = "\\\\?\\"
_ERROR_MORE_DATA, _ERROR_PRIVILEGE_NOT_HELD = 234, 1314
_LONGEST_SELECT = 0.2


def _symlink(target, path, *_, **__):
    """Wine reports success and makes nothing. This is Windows' answer without Developer Mode."""
    raise OSError(0, "A required privilege is not held by the client", target, _ERROR_PRIVILEGE_NOT_HELD, path)


def _final_path(path, real=ntpath._getfinalpathname):
    """Wine fails past 260 characters."""
    try:
        return real(path)
    except OSError as error:
        if error.winerror != _ERROR_MORE_DATA:
            raise
        return _LONG_PATH + path.removeprefix(_LONG_PATH)


def _select(readers, writers, failing, timeout=None, real=select.select):
    """Wine now and then sleeps through a byte that arrives as the call begins. Asking again finds it."""
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    while (left := deadline - time.monotonic()) > _LONGEST_SELECT:
        if any(ready := real(readers, writers, failing, _LONGEST_SELECT)):
            return ready
    return real(readers, writers, failing, max(left, 0))


os.symlink = _symlink
select.select = _select
ntpath._getfinalpathname = _final_path
vars(_winapi).pop("CopyFile2", None)  # Wine lacks it, and shutil does without
sys.modules["_wmi"] = None  # it crashes Wine, and the platform module does without

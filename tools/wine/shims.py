"""The sitecustomize of each Python under Wine. It stands in where Wine 8 does not answer as Windows does."""

import _winapi
import ntpath
import os
import sys

_LONG_PATH = "\\\\?\\"
_ERROR_MORE_DATA, _ERROR_PRIVILEGE_NOT_HELD = 234, 1314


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


os.symlink = _symlink
ntpath._getfinalpathname = _final_path
vars(_winapi).pop("CopyFile2", None)  # Wine lacks it, and shutil does without
sys.modules["_wmi"] = None  # it crashes Wine, and the platform module does without

"""Finds out, before anything is fetched, whether a file system can take a download."""

import contextlib
import errno
import os
import re
from collections.abc import Iterable

from fetchsafe.core.errors import DiskError
from fetchsafe.core.text import shell_word
from fetchsafe.stores import disk, gate

_UNUSUAL = re.compile(r'[<>:"|?*\\\x00-\x1f]|[. ]$')
_LONG_ANYWHERE = 100
"""Bytes. An encrypted file system, the strictest, allows 143."""
_BAD_NAME = (errno.EINVAL, errno.EILSEQ, errno.ENAMETOOLONG, errno.ENOENT, errno.EPERM)
"""exFAT answers EINVAL from the kernel, and ENOENT through FUSE."""
_REFUSED = (*disk.UNSUPPORTED, errno.EINVAL, errno.EPERM, errno.ESPIPE)


def require_usable(scratch: str, paths: Iterable[str]) -> None:
    """Raises DiskError if the file system lacks what a download needs, or refuses one of the repo's `paths`.

    `scratch` is a folder of ours on it, which must exist.
    """
    _require_operations(scratch)
    for name, path in _hardest_names(paths).items():
        probe = disk.under(scratch, name)
        try:
            disk.File(probe, new=True).close()
        except FileExistsError:
            continue
        except OSError as error:
            if error.errno not in _BAD_NAME:
                raise
            why = "is too long for" if error.errno == errno.ENAMETOOLONG else "is not allowed by"
            pattern = shell_word(re.sub(r"[*?\[]", r"[\g<0>]", path), disk.WINDOWS)
            raise DiskError(
                f"the name {path!r} {why} the file system at {disk.plain_path(os.path.dirname(scratch))}",
                f"use another disk, or leave it out with --exclude {pattern}",
            ) from None
        gate.give_up(probe, lambda path: os.path.getsize(path) == 0)


def _require_operations(scratch: str) -> None:
    first, second = disk.temporary_name(scratch), disk.temporary_name(scratch)
    try:
        with disk.File(first, new=True) as file:
            operation = "write a file out of order"
            try:
                file.write_at(1, b"b")
                file.write_at(0, b"a")
                file.close()
                operation = "rename a file"
                gate.give_up(first, gate.is_bookkeeping, becomes=second)
            except OSError as error:
                if error.errno in _REFUSED:
                    raise disk.lacking(operation, os.path.dirname(scratch), error) from None
                raise
    finally:
        for path in (first, second):
            with contextlib.suppress(OSError):
                gate.give_up(path, gate.is_bookkeeping)


def _hardest_names(paths: Iterable[str]) -> dict[str, str]:
    """A few names of files or folders, each with its path, that stand for all: one for each trait, and the longest."""
    by_trait: dict[object, tuple[str, str]] = {}
    longest = {"utf-8": _LONG_ANYWHERE, "utf-16-le": 2 * _LONG_ANYWHERE}
    for path in paths:
        for name in path.split("/"):
            for sign in _UNUSUAL.findall(name):
                by_trait.setdefault(sign, (name, path))
            if not name.isascii():
                by_trait.setdefault(len(max(name).encode()), (name, path))
            for encoding, most in longest.items():
                if (length := len(name.encode(encoding))) > most:
                    longest[encoding], by_trait[encoding] = length, (name, path)
    return dict(by_trait.values())

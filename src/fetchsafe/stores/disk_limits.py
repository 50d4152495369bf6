"""Finds out, before anything is fetched, whether a file system can take a download."""

import contextlib
import errno
import functools
import os
import re
from collections.abc import Iterable

from fetchsafe.core.errors import DiskError
from fetchsafe.core.text import shell_word
from fetchsafe.stores import disk, gate

_UNUSUAL = re.compile(r'[<>:"|?*\\\x00-\x1f]|[. ]$')
_NOT_ALLOWED = "is not allowed by"
_LONG_ANYWHERE = 100
"""Bytes. An encrypted file system, the strictest, allows 143."""
_BAD_NAME = (errno.EINVAL, errno.EILSEQ, errno.ENAMETOOLONG, errno.ENOENT, errno.EPERM)
"""exFAT answers EINVAL from the kernel, and ENOENT through FUSE."""
_REFUSED = (*disk.UNSUPPORTED, errno.EINVAL, errno.EPERM, errno.ESPIPE)


def require_usable(scratch: str, paths: Iterable[str], name_hint: str | None = None) -> None:
    """Raises DiskError if the file system lacks what a download needs, or refuses any of the repo's `paths`.

    `scratch` is a folder of ours on it, which must exist. `name_hint` is for a command that takes no --exclude.
    """
    _require_operations(scratch)
    paths, refusal = list(paths), functools.cache(functools.partial(_refusal_of_name, scratch))
    if not any(map(refusal, _hardest_names(paths))):
        return
    signs = {sign for path in paths for sign in _UNUSUAL.findall(path) if refusal(f"a{sign}a")}
    refused = {
        path: why
        for path in paths
        for name in path.split("/")
        if (why := _NOT_ALLOWED if signs.intersection(name) else _hardest_names([name]) and refusal(name))
    }
    first, place = min(refused), disk.plain_path(os.path.dirname(scratch))
    more = f", and so {'is 1 more name' if len(refused) == 2 else f'are {len(refused) - 1:,} more names'}"
    patterns = " ".join(shell_word(pattern, disk.WINDOWS) for pattern in _patterns_for(refused, signs))
    raise DiskError(
        f"the name {first!r} {refused[first]} the file system at {place}{more if len(refused) > 1 else ''}",
        name_hint or f"use another disk, or leave {'them' if len(refused) > 1 else 'it'} out with --exclude {patterns}",
    )


def _refusal_of_name(scratch: str, name: str) -> str | None:
    """Why the file system cannot create a file of this name, if it cannot."""
    probe = disk.under(scratch, name)
    try:
        disk.File(probe, new=True).close()
    except FileExistsError:
        return None
    except OSError as error:
        if error.errno not in _BAD_NAME:
            raise
        return "is too long for" if error.errno == errno.ENAMETOOLONG else _NOT_ALLOWED
    gate.give_up(probe, lambda path: os.path.getsize(path) == 0)
    return None


def _patterns_for(refused: Iterable[str], signs: set[str]) -> list[str]:
    """Patterns that match just the refused paths: one for each refused sign that is needed, and the rest in full."""
    patterns = {
        f"*{_literal(min(found))}*" if (found := signs.intersection(path)) else _literal(path) for path in refused
    }
    return sorted(patterns)


def _literal(text: str) -> str:
    return re.sub(r"[*?\[]", r"[\g<0>]", text)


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

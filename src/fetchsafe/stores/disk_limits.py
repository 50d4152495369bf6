"""What a file system can take: the operations and names that it allows, and how it spells a name if it folds case."""

import contextlib
import errno
import functools
import os
import re
from collections.abc import Collection, Iterable

from fetchsafe.core.errors import DiskError
from fetchsafe.core.faults import Fault
from fetchsafe.core.text import shell_word
from fetchsafe.names.paths import folded, is_forbidden_on_windows
from fetchsafe.stores import disk, gate

_UNUSUAL = re.compile(r'[<>:"|?*\\\x00-\x1f]|[. ]$')
_NOT_ALLOWED = "is not allowed by"
_LONG_ANYWHERE = 100
"""Bytes. An encrypted file system, the strictest, allows 143."""
_BAD_NAME = (errno.EINVAL, errno.EILSEQ, errno.ENAMETOOLONG, errno.ENOENT, errno.EPERM)
"""exFAT answers EINVAL from the kernel, and ENOENT through FUSE."""
_REFUSED = (*disk.UNSUPPORTED, errno.EINVAL, errno.EPERM, errno.ESPIPE)


def refused_names(scratch: str, paths: Collection[str], hint: str | None = None) -> dict[str, Fault]:
    """Those of the repo's `paths` that the system or its file system refuses, each with the reason.

    `scratch` is a folder of ours on it, which must exist. `hint` is for a command that takes no --exclude.
    """
    place = f"the file system at {disk.plain_path(os.path.dirname(scratch))}"
    refused = {path: f"{_NOT_ALLOWED} Windows" for path in paths if disk.WINDOWS and is_forbidden_on_windows(path)}
    signs = {sign for path in refused for sign in _UNUSUAL.findall(path) if sign not in ". "}
    others = [path for path in paths if path not in refused]
    refusal = functools.cache(functools.partial(_refusal_of_name, scratch))
    if any(map(refusal, _hardest_names(others))):
        signs |= {sign for path in others for sign in _UNUSUAL.findall(path) if refusal(f"a{sign}a")}
        refused |= {
            path: f"{why} {place}"
            for path in others
            for name in path.split("/")
            if (why := _NOT_ALLOWED if signs.intersection(name) else _hardest_names([name]) and refusal(name))
        }
    patterns = " ".join(shell_word(pattern, disk.WINDOWS) for pattern in _patterns_for(refused, signs))
    hint = hint or f"leave {'them' if len(refused) > 1 else 'it'} out with --exclude {patterns}"
    return {path: Fault("disk", f"its name {why}", hint=hint, error=DiskError) for path, why in refused.items()}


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


def require_operations(scratch: str) -> None:
    """Raise DiskError if the file system of our folder `scratch` lacks what a download needs."""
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


class Spellings:
    """The names in one folder and below it, as the disk lists them. Each folder is listed once."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._names: dict[str, dict[str, str]] = {}

    def on_disk(self, path: str) -> str | None:
        """The spelling of what `path` leads to, if anything."""
        spelt: list[str] = []
        for part in path.split("/"):
            if (name := self._names_in("/".join(spelt)).get(folded(part))) is None:
                return None
            spelt.append(name)
        return "/".join(spelt)

    def correct(self, paths: Iterable[str]) -> None:
        """Give these files the repo's spelling, so that a copy to any other disk is right too.

        Their folders get it as well, unless the repo spells one in two ways.
        """
        wanted: dict[str, set[str]] = {}
        for path in paths:
            while path:
                wanted.setdefault(folded(path), set()).add(path)
                path = path.rpartition("/")[0]
        for path, *rivals in wanted.values():
            folder, _, name = path.rpartition("/")
            spelt = self._names_in(folder).get(folded(name), name)
            if not rivals and spelt.casefold() == name.casefold() and spelt != name:
                old = disk.under(self._root, path.removesuffix(name) + spelt)
                gate.give_up(disk.under(self._root, path), _is_second_spelling, replacement=old)

    def _names_in(self, folder: str) -> dict[str, str]:
        if (key := folded(folder)) not in self._names:
            self._names[key] = {folded(name): name for name in disk.readable_names_in(disk.under(self._root, folder))}
        return self._names[key]


def _is_second_spelling(path: str) -> bool:
    """Proof that a rename onto `path` replaces nothing."""
    folder, name = os.path.split(path)
    return name not in disk.names_in(folder)

"""Keeps what a file says up to date while the server runs."""

import contextlib
from collections.abc import Callable
from typing import Generic, TypeVar

from fetchsafe.stores import disk

T = TypeVar("T")


class Watched(Generic[T]):
    """Reads a file at once, and again whenever it has changed. `read` is given its last result, or at first None."""

    def __init__(self, path: str, read: Callable[[T | None], T]) -> None:
        self._path, self._read = path, read
        self._stat = self._look()
        self._value = read(None)

    def current(self) -> T:
        if (stat := self._look()) != self._stat:
            self._stat, self._value = stat, self._read(self._value)
        return self._value

    def _look(self) -> disk.Stat | None:
        with contextlib.suppress(OSError):
            return disk.stat_of(self._path)
        return None

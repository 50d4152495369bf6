"""Follows symlinks, so that `clean` keeps every blob that some link leads through."""

import contextlib
import os
from collections.abc import Iterable, Iterator

from fetchsafe.stores import disk

_MOST_LINKS = 40


def links_in(folders: Iterable[str]) -> Iterator[str]:
    """Every link to a file, also below links to folders. What cannot be read is passed over."""
    waiting, seen = [disk.long_path(folder) for folder in folders], set[str]()
    while waiting:
        if (folder := os.path.realpath(waiting.pop())) in seen:
            continue
        seen.add(folder)
        with contextlib.suppress(OSError), os.scandir(folder) as items:
            for item in items:
                if os.path.isdir(item.path) if item.is_symlink() else item.is_dir():
                    waiting.append(item.path)
                elif item.is_symlink():
                    yield item.path


def place_of(path: str) -> str:
    """A canonical path for a name, with links resolved in its folder but not in the name itself."""
    folder, name = os.path.split(path)
    return os.path.normcase(disk.plain_path(os.path.join(os.path.realpath(folder), name)))


def way_from(path: str) -> Iterator[str]:
    """The path, and each further path in its chain of links, as `place_of` spells them."""
    for _ in range(_MOST_LINKS):
        yield place_of(path)
        if not os.path.islink(path):
            return
        path = os.path.join(os.path.dirname(place_of(path)), os.readlink(path))

"""How names are spelt on a disk that takes upper and lower case for the same."""

import os
from collections.abc import Iterable

from fetchsafe.names.paths import folded
from fetchsafe.stores import disk, gate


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

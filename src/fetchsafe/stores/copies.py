"""Files in every app's store that may hold an entry's bytes. Nothing here is proven: the caller hashes them."""

import contextlib
import itertools
import re
from collections import defaultdict

from fetchsafe.core.model import Entry, RepoId
from fetchsafe.names.roles import base_name, suffix_of
from fetchsafe.runtime.settings import Settings
from fetchsafe.stores import disk, kinds

_MOST_NAMES = 20_000
"""Looked at in one tree, which may be a dataset of millions."""


class Copies:
    """Lists the stores once."""

    def __init__(self, settings: Settings, besides: str) -> None:
        self._by_digest: dict[str, list[str]] = defaultdict(list)
        self._by_name: dict[str, list[str]] = defaultdict(list)
        for place, kind in kinds.places(settings).items():
            if place == besides:
                continue
            with contextlib.suppress(OSError):
                if kind and kind.files_by_digest:
                    for digest, path in kind.files_by_digest(place):
                        self._by_digest[digest].append(path)
                else:
                    names = disk.walk(disk.long_path(place), skip=lambda name: base_name(name).startswith("."))
                    for name, item in itertools.islice(names, _MOST_NAMES):
                        self._by_name[base_name(name)].append(item.path)

    def of(self, repo: RepoId, entry: Entry) -> list[str]:
        """Fine-tunes share their shards' names and sizes, so a namesake counts only below the repo's name.

        A GGUF is named after its model already.
        """
        model = "" if suffix_of(entry.path) == "gguf" else _letters(repo.id.rpartition("/")[2])
        namesakes = (path for path in self._by_name.get(base_name(entry.path), []) if model in _letters(path))
        return [*self._by_digest.get(entry.digest.hex, []), *namesakes]


def _letters(text: str) -> str:
    return re.sub(r"[\W_]", "", text.lower())

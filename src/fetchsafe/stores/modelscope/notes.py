"""What ModelScope's clients leave in a folder. Pickles are only searched for their strings, and never loaded."""

import contextlib
import os
import pickletools
import re
from collections.abc import Callable
from dataclasses import replace

from fetchsafe.core.errors import UsageError
from fetchsafe.core.model import RepoId, is_hash
from fetchsafe.core.units import KIB, MIB
from fetchsafe.names.paths import is_safe
from fetchsafe.names.reference import check_revision
from fetchsafe.stores import disk
from fetchsafe.stores.modelscope.layout import OLD_PARTIALS, Copy, copy_at, repo_named
from fetchsafe.stores.modelscope.partials import read_partial_name
from fetchsafe.stores.scan import Origin

_LARGEST_PICKLE = 16 * MIB


def from_modelscope(folder: str, was_fetched: Callable[[str], bool]) -> Origin | None:
    """By the folder's place in a cache, or else by `.mdl`. What was fetched or begun counts as asked for.

    People upload the old client's notes with their models. One that `was_fetched` says nothing about this folder.
    """
    copy = copy_at(disk.plain_path(folder))
    if copy and copy.revision:
        return _origin(copy.repo, copy.revision, _begun(folder, copy), [])
    if not copy and (not os.path.isfile(disk.under(folder, ".mdl")) or was_fetched(".mdl")):
        return None
    if not (repo := copy.repo if copy else repo_named("".join(_values(folder, ".mdl", "id")[:1]))):
        return None
    names = [*_values(folder, ".msc", "Path"), *_begun(folder, copy)]
    origin = _origin(repo, _noted_revision(folder) or repo.default_branch, names, _values(folder, ".msc", "Revision"))
    return replace(origin, may_be_uploaded=not (copy or os.path.isdir(disk.under(folder, OLD_PARTIALS))))


def _origin(repo: RepoId, revision: str, names: list[str], file_commits: list[str]) -> Origin:
    selected, likely = frozenset(filter(is_safe, names)), tuple(dict.fromkeys(filter(is_hash, file_commits)))
    commit = revision if is_hash(revision) else None
    return Origin(repo, commit, revision, selected=selected or None, likely_commits=likely)


def _begun(folder: str, copy: Copy | None) -> list[str]:
    homes, names = [disk.under(folder, OLD_PARTIALS)], list[str]()
    if copy and not copy.revision:
        shared = os.path.join(os.path.dirname(os.path.dirname(folder)), OLD_PARTIALS)
        homes += [disk.under(shared, name) for name in {copy.repo.id, copy.repo.id.replace(".", "___")}]
    with contextlib.suppress(OSError):
        names += [found.name for name, _ in disk.walk(folder) if (found := read_partial_name(name))]
        names += [name for home in homes for name, _ in disk.walk(home)]
    return names


def _noted_revision(folder: str) -> str | None:
    with contextlib.suppress(OSError, ValueError, UsageError):
        if found := re.search(rb"Revision:([^,]+)", disk.read_small(disk.under(folder, ".mv"), 4 * KIB) or b""):
            return check_revision(found[1].decode())
    return None


def _values(folder: str, name: str, key: str) -> list[str]:
    """The strings that follow `key` in a pickle of dicts. A broken one gives those before the break."""
    found: list[str] = []
    memo: dict[object, str | None] = {}
    last: str | None = None
    with contextlib.suppress(OSError, ValueError, MemoryError, OverflowError):
        for opcode, argument, _ in pickletools.genops(
            disk.read_small(disk.under(folder, name), _LARGEST_PICKLE) or b""
        ):
            if opcode.name == "MEMOIZE" or opcode.name.endswith("PUT"):
                memo[len(memo) if argument is None else argument] = last
            elif opcode.name != "FRAME":
                text = memo.get(argument) if opcode.name.endswith("GET") else argument
                is_value, last = last == key, text if isinstance(text, str) else None
                found += [last] if is_value and last else []
    return found

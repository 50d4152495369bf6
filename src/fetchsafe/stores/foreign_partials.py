"""The unfinished files of other downloaders: hf, llama.cpp, and the Rust and Swift clients."""

import os

from fetchsafe.core.model import is_hash
from fetchsafe.stores import disk, hf_lock, writers

_SUFFIXES = (".incomplete", ".downloadInProgress", ".part")


def is_partial(name: str) -> bool:
    return name.endswith(".incomplete") or digest_of(name) is not None


def digest_of(name: str) -> str | None:
    """`<etag>[.<id>].<suffix>` in a cache, and `<hash of the name>.<etag>[.<id>].incomplete` in a folder."""
    return next(filter(is_hash, name.split(".")), None) if name.endswith(_SUFFIXES) else None


def is_in_use(path: str, locks: list[str]) -> bool:
    """llama.cpp takes no lock, so an open file counts too."""
    if any(map(hf_lock.is_held, locks)):
        return True
    stat = disk.stat_of(path)
    return stat is not None and writers.is_open_for_writing(path, stat)


def locks_in_cache(root: str, name: str) -> list[str]:
    """Where hf, the Swift client and the Rust client lock the partial `blobs/<name>` of the repo's folder `root`."""
    lock = f"{name.partition('.')[0]}.lock"
    shared = disk.under(os.path.dirname(root), f".locks/{os.path.basename(root)}")
    return [disk.under(shared, lock), disk.under(shared, f"blobs/{lock}"), disk.under(root, f"blobs/{lock}")]


def locks_in_folder(path: str) -> list[str]:
    """A partial's name does not tell which file it is for, so every lock beside it counts."""
    beside = os.path.dirname(path)
    return [disk.under(beside, name) for name in disk.names_in(beside) if name.endswith(".lock")]

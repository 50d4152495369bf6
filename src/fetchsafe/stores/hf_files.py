"""The bookkeeping files of huggingface_hub, which has no public API for writing them."""

import contextlib
import json
import os
import time
from typing import Any, NamedTuple

from fetchsafe.core.model import Digest, Entry, Manifest, is_hash
from fetchsafe.core.units import KIB
from fetchsafe.names.paths import is_listable, is_reserved
from fetchsafe.stores import disk, gate
from fetchsafe.stores.state.records import LARGEST_LISTING

_TREE_VERSION = 1
_CACHE_TAG = b"Signature: 8a477f597d28d172789f06886806bc55\n# Backup tools may skip this folder: it is a cache.\n"


def tree_path(home: str, commit: str) -> str:
    return disk.under(home, f"trees/{commit}.json")


def read_tree(home: str, commit: str) -> dict[str, Entry] | None:
    """None if there is none that we understand. Raises ValueError if it is corrupt."""
    data = disk.read_small(tree_path(home, commit), LARGEST_LISTING)
    if data is None:
        return None
    try:
        document = json.loads(data)
        if document["format_version"] != _TREE_VERSION:
            return None
        if any(str(facts.get("lfs_sha256")).startswith("*") for facts in document["files"].values()):
            return None  # a gated repo, listed without access
        return {path: _tree_entry(path, facts) for path, facts in document["files"].items()}
    except (TypeError, KeyError, AttributeError, RecursionError, json.JSONDecodeError, UnicodeError):
        raise ValueError("it is not a valid listing") from None


def usable_tree(home: str, commit: str) -> dict[str, Entry] | None:
    """A whole listing to download from, which one with reserved names is not."""
    try:
        entries = read_tree(home, commit)
    except (ValueError, OSError):
        return None
    return None if entries and any(map(is_reserved, entries)) else entries


def _tree_entry(path: str, facts: dict[str, Any]) -> Entry:
    size, lfs, xet_hash = facts["size"], facts.get("lfs_sha256"), facts.get("xet_hash")
    if not is_listable(path) or type(size) is not int or size < 0:
        raise ValueError(f"its entry {path[:200]!r} is invalid")
    if lfs is None:
        return Entry(path, size, Digest.of(facts["blob_id"], lfs=False))
    return Entry(path, size, Digest.of(lfs, lfs=True), facts["blob_id"], xet_hash if is_hash(xet_hash) else None)


def same_files(one: dict[str, Entry], other: dict[str, Entry]) -> bool:
    """Reserved names are in hf's listings and never in ours."""
    unshared = one.keys() ^ other.keys()
    return all(map(is_reserved, unshared)) and all(other.get(path, e)[:3] == e[:3] for path, e in one.items())


def write_tree(home: str, manifest: Manifest, scratch: str) -> None:
    """hf never revalidates this file, so a partial listing here would hide the other files from it for good."""
    saved = usable_tree(home, manifest.commit)
    if not manifest.whole or (saved is not None and same_files(saved, manifest.entries)):
        return
    files = {}
    for path, entry in sorted(manifest.entries.items()):
        facts: dict[str, object] = {"size": entry.size, "blob_id": entry.pointer_id or entry.digest.hex}
        if entry.digest.is_lfs:
            facts |= {"lfs_sha256": entry.digest.hex, "lfs_size": entry.size}
        files[path] = facts | {"xet_hash": entry.xet_hash} if entry.xet_hash else facts
    document = json.dumps({"format_version": _TREE_VERSION, "files": files}).encode("ascii")
    gate.write_whole(tree_path(home, manifest.commit), document, scratch, durable=True)


class Metadata(NamedTuple):
    """hf's note on one file of a `--local-dir`."""

    commit: str
    etag: str
    written: float


def read_metadata(path: str) -> Metadata | None:
    with contextlib.suppress(OSError, ValueError):
        commit, etag, written = (disk.read_small(path, KIB) or b"").decode("utf-8-sig").split()
        if is_hash(commit):
            return Metadata(commit, etag, float(written))
    return None


def write_metadata(path: str, commit: str, entry: Entry, modified: float, scratch: str) -> None:
    """hf distrusts the note if the file is more than a second newer than it."""
    old = read_metadata(path)
    if not (old and old[:2] == (commit, entry.digest.hex) and old.written >= modified - 1):
        gate.write_whole(path, f"{commit}\n{entry.digest.hex}\n{max(time.time(), modified)}\n".encode(), scratch)


def write_once(path: str, data: bytes) -> None:
    if not os.path.lexists(path):
        with contextlib.suppress(FileExistsError), disk.File(path, new=True) as file:
            file.write_at(0, data)


def tag_as_cache(folder: str) -> None:
    with contextlib.suppress(OSError):
        write_once(disk.under(folder, "CACHEDIR.TAG"), _CACHE_TAG)

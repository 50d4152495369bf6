"""The bookkeeping files of huggingface_hub, which has no public API for writing them."""

import contextlib
import itertools
import json
import os
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from fetchsafe.core.model import Digest, Entry, FileList, is_hash
from fetchsafe.core.units import KIB
from fetchsafe.names.paths import is_listable, is_reserved
from fetchsafe.stores import disk, gate, json_files

NOTES_FOLDER = ".cache/huggingface"
"""Where hf keeps its bookkeeping in a `--local-dir`."""
DOWNLOAD_NOTES = f"{NOTES_FOLDER}/download"
"""Where it keeps each file's metadata, lock and partial."""
BLOBS = "blobs"
"""Where it keeps a cached repo's contents and partials."""

_TREE_VERSION = 1
_CACHE_TAG = b"Signature: 8a477f597d28d172789f06886806bc55\n# Backup tools may skip this folder: it is a cache.\n"


class _NotUnderstood(Exception):
    """hf's file list is valid, but in another version or without digests."""


def tree_path(home: str, commit: str) -> str:
    return disk.under(home, f"trees/{commit}.json")


def read_tree(home: str, commit: str) -> Mapping[str, Entry] | None:
    """The file list that hf saved for a commit, or None if there is none that we can use. Raises ValueError."""
    if (file := json_files.open_file_list(tree_path(home, commit))) is None:
        return None

    def read() -> Iterator[Entry]:
        file.seek(0)
        reader = json_files.FileListReader(file)
        if reader.head.get("format_version", _TREE_VERSION) != _TREE_VERSION:
            raise _NotUnderstood
        for path, facts in (member for batch in reader.batches() for member in batch.items()):
            if str(facts.get("lfs_sha256")).startswith("*"):
                raise _NotUnderstood  # a gated repo, listed without access
            yield _tree_entry(path, facts)
        if (reader.head | reader.tail)["format_version"] != _TREE_VERSION:
            raise _NotUnderstood

    try:
        with file:
            return json_files.packed(commit, read)
    except _NotUnderstood:
        return None
    except (TypeError, KeyError, AttributeError, RecursionError, json.JSONDecodeError, UnicodeError):
        raise ValueError("it is not a valid file list") from None


def usable_tree(home: str, commit: str) -> Mapping[str, Entry] | None:
    """hf's saved file list if a download can use it: it is readable, and has no reserved names."""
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
    pointer_id = facts["blob_id"] if is_hash(facts["blob_id"]) else None
    return Entry(path, size, Digest.of(lfs, lfs=True), pointer_id, xet_hash if is_hash(xet_hash) else None)


def same_files(one: Mapping[str, Entry], other: Mapping[str, Entry]) -> bool:
    """Whether two file lists agree. Reserved names are ignored, since hf's lists have them and ours do not."""
    if one is other or one == other:
        return True
    unshared = (path for this, that in ((one, other), (other, one)) for path in this if path not in that)
    return all(map(is_reserved, unshared)) and all(other.get(path, e)[:3] == e[:3] for path, e in one.items())


def write_tree(home: str, file_list: FileList, scratch: str) -> None:
    """Save a file list for hf, if it is whole. hf never revalidates one, so a part would hide the other files."""
    entries = file_list.entries
    json_files.offer_for_sharing(file_list.commit, entries)
    if not file_list.whole or (
        (saved := usable_tree(home, file_list.commit)) is not None and same_files(saved, entries)
    ):
        return
    files = json_files.in_batches((path, _tree_facts(entries[path])) for path in sorted(entries))
    parts = itertools.chain(json_files.text_of({"format_version": _TREE_VERSION}, files), [b"}"])
    json_files.write_file_list(tree_path(home, file_list.commit), parts, scratch)


def _tree_facts(entry: Entry) -> dict[str, object]:
    facts: dict[str, object] = {"size": entry.size, "blob_id": entry.pointer_id or entry.digest.hex}
    if entry.digest.is_lfs:
        facts |= {"lfs_sha256": entry.digest.hex, "lfs_size": entry.size}
    return facts | {"xet_hash": entry.xet_hash} if entry.xet_hash else facts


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
    """Write hf's note on a file, unless it is current. hf distrusts a note over a second older than its file."""
    note = f"{commit}\n{entry.digest.hex}\n{max(time.time(), modified)}\n".encode()
    with contextlib.suppress(FileExistsError, FileNotFoundError), disk.File(path, new=True) as file:
        file.write_at(0, note)  # hf and we both pass over a note that a kill has left empty
        return
    old = read_metadata(path)
    if not (old and old[:2] == (commit, entry.digest.hex) and old.written >= modified - 1):
        gate.write_whole(path, note, scratch)


def write_once(path: str, data: bytes) -> None:
    if not os.path.lexists(path):
        with contextlib.suppress(FileExistsError), disk.File(path, new=True) as file:
            file.write_at(0, data)


def tag_as_cache(folder: str) -> None:
    with contextlib.suppress(OSError):
        write_once(disk.under(folder, "CACHEDIR.TAG"), _CACHE_TAG)


def blob_locks(root: str, blob: str) -> list[str]:
    """Where hf, the Swift client and the Rust client lock a blob of the repo's folder `root`, or its partial."""
    lock = f"{blob.partition('.')[0]}.lock"
    shared = disk.under(os.path.dirname(root), f".locks/{os.path.basename(root)}")
    return [disk.under(shared, lock), disk.under(shared, f"{BLOBS}/{lock}"), disk.under(root, f"{BLOBS}/{lock}")]

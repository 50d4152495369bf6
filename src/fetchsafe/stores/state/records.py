"""Our record of a download: the repo, the commit, its listing, and which of its files were asked for."""

import json
from dataclasses import dataclass, field, replace
from typing import Any

import xxhash

from fetchsafe.core.model import REPO_TYPES, Digest, Entry, Manifest, RepoId, is_hash
from fetchsafe.core.units import GIB
from fetchsafe.names.paths import is_safe
from fetchsafe.names.reference import is_repo_id
from fetchsafe.stores import disk, gate

_VERSION = 1
LARGEST_LISTING = GIB


@dataclass
class Record:
    """What one destination knows of one commit."""

    manifest: Manifest
    endpoint: str | None
    """Who supplied the listing. None for one that came from a lock file or from another tool's notes."""
    revisions: list[str] = field(default_factory=list)
    selected: set[str] = field(default_factory=set)
    pending: set[str] = field(default_factory=set)
    """The part of `selected` that no run has finished yet."""
    sound: str | None = None
    """The fingerprint of the last selection whose structure was checked and had no flaw."""
    updated: float = field(default=0.0, compare=False)
    stat: disk.Stat | None = field(default=None, compare=False)
    """Of its file, when it was read."""
    folders: frozenset[str] = frozenset()
    """Of a partial listing, the folders that it has in full."""


class NewerRecordError(ValueError):
    """The record is in a later format."""


def record_path(state: str, commit: str) -> str:
    return disk.under(state, f"records/{commit}.json")


def recorded_commits(state: str) -> list[str]:
    names = disk.names_in(disk.under(state, "records"))
    return [name[:-5] for name in names if name.endswith(".json") and is_hash(name[:-5])]


def read_record(state: str, commit: str) -> Record | None:
    """None if there is none. Raises ValueError if it is corrupt, or from a later release."""
    stat = disk.stat_of(path := record_path(state, commit))
    data = disk.read_small(path, LARGEST_LISTING)
    if data is None:
        return None
    try:
        document = json.loads(data)
        del data
        if document["version"] > _VERSION:
            raise NewerRecordError("it was written by a newer fetchsafe")
        if document.pop("checksum") != _checksum(document) or document["commit"] != commit:
            raise ValueError("its checksum is wrong")
        return replace(_parse(document), stat=stat)
    except (TypeError, KeyError, AttributeError, RecursionError, json.JSONDecodeError, UnicodeError):
        raise ValueError("it is not a valid record") from None


def usable_record(state: str, commit: str) -> Record | None:
    try:
        return read_record(state, commit)
    except (ValueError, OSError):
        return None


def usable_records(state: str) -> list[Record]:
    """Newest first."""
    records = (usable_record(state, commit) for commit in recorded_commits(state))
    return sorted((record for record in records if record), key=lambda record: -record.updated)


def write_record(state: str, record: Record) -> None:
    manifest = record.manifest
    document = {
        "version": _VERSION,
        "repo": manifest.repo.id,
        "type": manifest.repo.type,
        "commit": manifest.commit,
        "endpoint": record.endpoint,
        "revisions": record.revisions,
        "updated": record.updated,
        "whole": manifest.whole,
        "folders": sorted(record.folders),
        "sound": record.sound,
        "selected": sorted(record.selected),
        "pending": sorted(record.pending),
        "files": {
            path: [entry.size, str(entry.digest), entry.pointer_id, entry.xet_hash]
            for path, entry in manifest.entries.items()
        },
    }
    document["checksum"] = _checksum(document)
    gate.write_whole(record_path(state, manifest.commit), json.dumps(document).encode("ascii"), state, durable=True)


def _checksum(document: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(document).encode("ascii"))


def _parse(document: dict[str, Any]) -> Record:
    entries = {}
    for path, (size, digest, pointer_id, xet_hash) in document["files"].items():
        if not is_safe(path) or type(size) is not int or size < 0 or not (xet_hash is None or is_hash(xet_hash)):
            raise ValueError(f"its entry {path[:200]!r} is invalid")
        entries[path] = Entry(path, size, Digest.parse(digest), pointer_id, xet_hash)
    if document["type"] not in REPO_TYPES or not is_repo_id(document["repo"]):
        raise ValueError("it names no valid repo")
    manifest = Manifest(RepoId(document["repo"], document["type"]), document["commit"], entries, document["whole"])
    selected, pending = ({entries[path].path for path in document[key]} for key in ("selected", "pending"))
    revisions = [str(revision) for revision in document["revisions"]]
    updated = float(document["updated"])
    folders = frozenset(map(str, document.get("folders", ())))
    return Record(
        manifest, document["endpoint"], revisions, selected, pending, document["sound"], updated, None, folders
    )

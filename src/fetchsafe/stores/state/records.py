"""Our record of a download: the repo, the commit, its file list, and which of its files were asked for."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

import xxhash

from fetchsafe.core.model import Digest, Entry, FileList, is_hash
from fetchsafe.names.paths import is_safe
from fetchsafe.names.selection import Selection
from fetchsafe.stores import disk, json_files, stored_repos


class Asked(NamedTuple):
    """What the user asked a download for, so that `update` can ask the same of a later commit."""

    revision: str | None = None
    """The last one that was asked for. None where an earlier release, or a repair, wrote the record."""
    by_lock: bool = False
    selections: tuple[Selection, ...] = ()
    """The patterns and choices of each download. They add up."""


@dataclass
class Record:
    """What one destination knows of one commit."""

    file_list: FileList
    endpoint: str | None
    """Who supplied the file list at first hand. None for one from a lock file or from another tool's notes."""
    revisions: list[str] = field(default_factory=list)
    selected: set[str] = field(default_factory=set)
    pending: set[str] = field(default_factory=set)
    """The part of `selected` that no run has finished yet."""
    sound: str | None = None
    """The fingerprint of the last selection whose structure was checked and had no flaw."""
    updated: float = field(default=0.0, compare=False)
    stat: disk.Stat | None = field(default=None, compare=False)
    """The stat of the record's own file, when it was read."""
    folders: frozenset[str] = frozenset()
    """If the file list is not whole: the folders that it lists in full."""
    locked: bool = False
    """Every file of a lock has been fetched, so that offline the selection stands for the repo."""
    asked: Asked = field(default_factory=Asked)


class NewerRecordError(ValueError):
    """The record is in a later format."""


def record_path(state: str, commit: str) -> str:
    return disk.under(state, f"records/{commit}.json")


def recorded_commits(state: str) -> list[str]:
    names = disk.names_in(disk.under(state, "records"))
    return [name[:-5] for name in names if name.endswith(".json") and is_hash(name[:-5])]


def read_record(state: str, commit: str) -> Record | None:
    """A commit's record, or None. Raises ValueError if it is corrupt or too new, and OSError if it is too large."""
    stat = disk.stat_of(path := record_path(state, commit))
    if (file := json_files.open_file_list(path)) is None:
        return None
    document: dict[str, Any] = {}

    def read() -> Iterator[Entry]:
        file.seek(0)
        reader, checksum = json_files.FileListReader(file), xxhash.xxh3_64()
        document.update(reader.head)
        if document["version"] > stored_repos.NEWEST_VERSION:
            raise NewerRecordError("it was written by a newer fetchsafe")
        json_files.require_memory_for(len(document["selected"]))
        latest: list[dict[str, Any]] = []

        def batches() -> Iterator[dict[str, Any]]:
            for batch in reader.batches():
                latest.append(batch)
                yield batch

        for part in json_files.text_of(reader.head, batches()):
            checksum.update(part)
            yield from (_entry(name, *facts) for name, facts in (latest.pop().items() if latest else ()))
        checksum.update(b"}")
        if reader.tail != {"checksum": checksum.hexdigest()} or document["commit"] != commit:
            raise ValueError("its checksum is wrong")

    try:
        with file:
            entries = json_files.packed(commit, read)
        return replace(_parse(document, entries), stat=stat)
    except (TypeError, KeyError, AttributeError, RecursionError, json.JSONDecodeError, UnicodeError):
        raise ValueError("it is not a valid record") from None


def usable_record(state: str, commit: str) -> Record | None:
    try:
        return read_record(state, commit)
    except (ValueError, OSError):
        return None


def usable_records(state: str) -> list[Record]:
    """All records that can be read, the newest first."""
    records = (usable_record(state, commit) for commit in recorded_commits(state))
    return sorted((record for record in records if record), key=lambda record: -record.updated)


def write_record(state: str, record: Record) -> None:
    file_list = record.file_list
    document = {
        "version": stored_repos.version_for([file_list.repo]),
        **stored_repos.fields_of(file_list.repo),
        "commit": file_list.commit,
        "endpoint": record.endpoint,
        **stored_repos.origin_fields(file_list.endpoint, file_list.private),
        "revisions": record.revisions,
        "updated": record.updated,
        "whole": file_list.whole,
        "folders": sorted(record.folders),
        "sound": record.sound,
        **({"locked": True} if record.locked else {}),
        **({"asked": _asked_fields(record.asked)} if record.asked != Asked() else {}),
        "selected": sorted(record.selected),
        "pending": sorted(record.pending),
    }
    files = ((e.path, [e.size, str(e.digest), e.pointer_id, e.xet_hash]) for e in file_list.entries.values())

    def parts() -> Iterator[bytes]:
        """The checksum is that of the document without it."""
        checksum = xxhash.xxh3_64()
        for part in json_files.text_of(document, json_files.in_batches(files)):
            checksum.update(part)
            yield part
        checksum.update(b"}")
        yield f', "checksum": "{checksum.hexdigest()}"}}'.encode("ascii")

    json_files.write_file_list(record_path(state, file_list.commit), parts(), state)
    json_files.offer_for_sharing(file_list.commit, file_list.entries)


def _asked_fields(asked: Asked) -> dict[str, Any]:
    usual = asdict(Selection())
    selections = [{k: value for k, value in asdict(each).items() if value != usual[k]} for each in asked.selections]
    return {"revision": asked.revision, "by_lock": asked.by_lock, "selections": selections}


def _parse_asked(fields: dict[str, Any]) -> Asked:
    def selection(choices: dict[str, Any]) -> Selection:
        known = choices.keys() & asdict(Selection()).keys()
        values: dict[str, Any] = {
            k: tuple(map(str, choices[k])) if k in ("files", "include", "exclude") else str(choices[k]) for k in known
        }
        return Selection(**values)

    revision = None if fields["revision"] is None else str(fields["revision"])
    return Asked(revision, fields["by_lock"], tuple(map(selection, fields["selections"])))


def _entry(path: str, size: Any, digest: Any, pointer_id: Any, xet_hash: Any) -> Entry:
    if not is_safe(path) or type(size) is not int or not (xet_hash is None or is_hash(xet_hash)):
        raise ValueError(f"its entry {path[:200]!r} is invalid")
    return Entry(path, size, Digest.parse(digest), pointer_id if is_hash(pointer_id) else None, xet_hash)


def _parse(document: dict[str, Any], entries: Mapping[str, Entry]) -> Record:
    endpoint, private = stored_repos.origin_in({"origin": document["endpoint"]} | document)
    repo, commit = stored_repos.repo_in(document), document["commit"]
    file_list = FileList(repo, commit, entries, document["whole"], endpoint=endpoint, private=private)
    selected, pending = ({entries[path].path for path in document.pop(key)} for key in ("selected", "pending"))
    revisions = [str(revision) for revision in document["revisions"]]
    updated = float(document["updated"])
    folders = frozenset(map(str, document.get("folders", ())))
    endpoint, sound, locked = document["endpoint"], document["sound"], document.get("locked") is True
    asked = _parse_asked(document["asked"]) if "asked" in document else Asked(by_lock=locked)
    return Record(file_list, endpoint, revisions, selected, pending, sound, updated, None, folders, locked, asked)

"""Reads and writes `fetchsafe.lock`: for each repo a commit, and each file's size and digest, as sorted JSON."""

import json
import os
from dataclasses import dataclass, field
from typing import Any

from fetchsafe.core.errors import UsageError
from fetchsafe.core.model import Digest, Entry, FileList, RepoId, is_hash
from fetchsafe.core.text import decode_user_text
from fetchsafe.core.units import MIB
from fetchsafe.names.paths import is_safe
from fetchsafe.names.reference import check_revision
from fetchsafe.names.selection import Selection
from fetchsafe.stores import disk, gate, stored_repos
from fetchsafe.stores.json_files import LARGEST_JSON, NotUnicodeError, parse_json
from fetchsafe.stores.state.claims import Claims

DEFAULT_NAME = "fetchsafe.lock"
_LARGEST_FILE = 2**50
_LARGEST_TO_CONVERT = 64 * MIB
_PATTERN_KEYS = ("files", "include", "exclude")
_CHOICE_KEYS = ("weights", "variant", "quant")


@dataclass(frozen=True)
class LockedRepo:
    """One repo's entry in a lock: its files at a commit, and the revision and selection that chose them."""

    file_list: FileList
    revision: str
    selection: Selection


@dataclass
class Lock:
    """A lock file's path and its repos."""

    path: str
    repos: list[LockedRepo] = field(default_factory=list)

    def matching(self, repo: RepoId | None) -> list[LockedRepo]:
        found = [pin for pin in self.repos if repo is None or repo.is_same(pin.file_list.repo)]
        # A dataset may be named without its type, since the lock knows it.
        found = found or [
            pin for pin in self.repos if repo and repo.full_id.lower() == pin.file_list.repo.full_id.lower()
        ]
        if not found:
            raise UsageError(f"{self.path} does not lock {repo or 'any repo'}", f"it locks: {self._names()}")
        return found

    def only(self, repo: RepoId | None) -> LockedRepo:
        found = self.matching(repo)
        if len(found) > 1:
            raise UsageError(f"{self.path} locks several repos, and a folder holds one", f"name one: {self._names()}")
        return found[0]

    def _names(self) -> str:
        return ", ".join(str(pin.file_list.repo) for pin in self.repos[:10]) or "nothing"


def read_lock(path: str) -> Lock:
    try:
        data = disk.read_small(path, LARGEST_JSON)
        if data is None:
            raise UsageError(f"there is no lock file at {path}", "write one with: fetchsafe lock REPO")
        document = _parse_json(data)
        del data
        version = _field(document, "version", int)
        if version > stored_repos.NEWEST_VERSION:
            raise UsageError(f"{path} has version {version}, from a newer fetchsafe", "upgrade fetchsafe")
        if version < 1:
            raise ValueError(f"there is no version {version}")
        repos = [_parse_repo(item) for item in _field(document, "repos", list)]
        if version < stored_repos.version_for(pin.file_list.repo for pin in repos):
            raise ValueError(f"version {version} holds only repos of the Hub")
        if len({str(pin.file_list.repo).lower() for pin in repos}) < len(repos):
            raise ValueError("it locks a repo twice")
        return Lock(path, repos)
    except (ValueError, OSError) as error:
        hint = "restore it from version control, or delete it and run fetchsafe lock again"
        raise UsageError(f"{path} is not a valid lock file: {error}", hint) from None


def update_lock(path: str, pins: list[LockedRepo]) -> None:
    """Put these pins into the lock file as it is now, which another process may have changed since it was read."""
    real = os.path.realpath(path)
    folder, name = os.path.split(real)
    os.makedirs(folder, exist_ok=True)
    with Claims(folder).exclusive(name):
        stat, changed = disk.stat_of(real), {str(pin.file_list.repo).lower() for pin in pins}
        kept = [pin for pin in read_lock(path).repos if str(pin.file_list.repo).lower() not in changed] if stat else []
        text = _lock_text([*kept, *pins]).encode("utf-8", "backslashreplace")
        gate.write_whole(real, text, folder, durable=True, proof=gate.Examined(stat, "carried-over"))


def _lock_text(pins: list[LockedRepo]) -> str:
    def compact(value: object) -> str:
        return json.dumps(value, ensure_ascii=False)

    blocks = []
    for pin in sorted(pins, key=lambda pin: (pin.file_list.repo.type, pin.file_list.repo.full_id.lower())):
        file_list = pin.file_list
        selection = {key: value for key in _PATTERN_KEYS + _CHOICE_KEYS if (value := getattr(pin.selection, key))}
        head = stored_repos.fields_of(file_list.repo) | stored_repos.origin_fields(
            file_list.endpoint, file_list.private
        )
        fields = head | {"revision": pin.revision, "commit": file_list.commit, "selection": selection}
        files = ",\n".join(
            f"        {compact(path)}: {compact({'size': entry.size, 'digest': str(entry.digest)})}"
            for path, entry in sorted(file_list.entries.items())
        )
        lines = "".join(f"      {compact(key)}: {compact(value)},\n" for key, value in fields.items())
        blocks.append(f'    {{\n{lines}      "files": {{\n{files}\n      }}\n    }}')
    version = stored_repos.version_for(pin.file_list.repo for pin in pins)
    return f'{{\n  "version": {version},\n  "repos": [\n' + ",\n".join(blocks) + "\n  ]\n}\n"


def _parse_json(data: bytes) -> Any:
    try:
        return parse_json(data, _without_repeats)
    except NotUnicodeError:  # an editor has saved it in the system's own encoding
        if len(data) > _LARGEST_TO_CONVERT or "\ufffd" in (text := decode_user_text(data)):
            raise
        return _parse_json(text.encode())
    except json.JSONDecodeError as error:
        if not error.doc or error.doc.isspace():
            raise ValueError("it is empty") from None
        if "\n<<<<<<< " in error.doc or error.doc.startswith("<<<<<<< "):
            raise ValueError("it holds a merge conflict") from None
        raise


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"{key[:200]!r} appears twice")
        found[key] = value
    return found


def _field(holder: Any, key: str, kind: type) -> Any:
    if not isinstance(holder, dict) or type(holder.get(key)) is not kind:
        raise ValueError(f"{key!r} is missing or of the wrong type")
    return holder[key]


def _parse_repo(item: Any) -> LockedRepo:
    name, _, commit = (_field(item, key, str) for key in ("repo", "type", "commit"))
    if not is_hash(commit):
        raise ValueError(f"the commit of {name[:200]!r} is invalid")
    repo = stored_repos.repo_in(item)
    try:
        revision = check_revision(_field(item, "revision", str))
    except UsageError as error:
        raise ValueError(error.message) from None
    entries = {path: _parse_entry(path, facts) for path, facts in _field(item, "files", dict).items()}
    if not entries:
        raise ValueError(f"{repo} has no files")
    selection = _parse_selection(_field(item, "selection", dict) if "selection" in item else {})
    endpoint, private = stored_repos.origin_in(item)
    file_list = FileList(repo, commit, entries, whole=False, endpoint=endpoint, private=private)
    return LockedRepo(file_list, revision, selection)


def _parse_entry(path: str, facts: Any) -> Entry:
    if not is_safe(path):
        raise ValueError(f"the path {path[:200]!r} is unsafe: it leads outside its folder or into fetchsafe's own")
    if not 0 <= _field(facts, "size", int) <= _LARGEST_FILE:
        raise ValueError(f"the size of {path!r} is impossible")
    return Entry(path, facts["size"], Digest.parse(_field(facts, "digest", str)))


def _parse_selection(chosen: dict[str, Any]) -> Selection:
    if unknown := chosen.keys() - {*_PATTERN_KEYS, *_CHOICE_KEYS}:
        raise ValueError(f"{min(unknown)[:200]!r} is not a known way to choose files")
    patterns: dict[str, Any] = {k: tuple(map(str, _field(chosen, k, list))) for k in _PATTERN_KEYS if k in chosen}
    choices = {key: _field(chosen, key, str) for key in _CHOICE_KEYS if key in chosen}
    return Selection(**patterns, **choices)

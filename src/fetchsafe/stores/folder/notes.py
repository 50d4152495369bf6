"""Reads where a folder came from, in the notes that we, hf, hfd, text-generation-webui and git leave in it.

hfd's notes can hold a token, so no text of theirs is ever put into a message.
"""

import contextlib
import json
import os
import re
from collections import defaultdict
from functools import cache, cached_property
from urllib.parse import urlsplit

from fetchsafe.core.errors import UsageError
from fetchsafe.core.model import Digest, FileList, RepoId, is_hash
from fetchsafe.core.text import decode_text
from fetchsafe.core.units import MIB
from fetchsafe.formats.base import Problem
from fetchsafe.names.paths import STATE_FOLDER, is_safe
from fetchsafe.names.privacy import in_house_server
from fetchsafe.names.reference import check_revision, is_repo_id, repo_in_url
from fetchsafe.names.selection import Selection, select
from fetchsafe.stores import disk, hf_files, kinds
from fetchsafe.stores.file_list_json import TooLargeError
from fetchsafe.stores.scan import Origin, StoreFault, unreadable
from fetchsafe.stores.state.records import read_record, recorded_commits

HFD_FOLDER = ".hfd"
WEBUI_NOTES = "huggingface-metadata.txt"
TOKEN_WARNING = (
    "hfd saved an access token here as plain text; delete the file, and revoke the token if others can read it"
)
_LARGEST_NOTES = 128 * MIB
_HUB_LIKE = re.compile(r"(?:^|[./@])(?:huggingface\.co|hf\.co|hf-mirror\.com)[:/]")
_UNNAMED = RepoId("unknown")
"""Stands for the repo in a file list of hf's, which names none."""


class FolderNotes:
    """The `Notes` of one folder."""

    def __init__(self, folder: str, endpoint: str) -> None:
        self._folder, self._endpoint = folder, endpoint
        state, records = disk.under(folder, STATE_FOLDER), []
        self.faults: list[StoreFault] = []
        for commit in recorded_commits(state):
            name = f"{STATE_FOLDER}/records/{commit}.json"
            try:
                records.append(read_record(state, commit))
            except TooLargeError as error:
                self.faults.append(StoreFault(name, unreadable(error), "unchecked"))
            except (ValueError, OSError) as error:
                problem = Problem(
                    "unusable-record", f"this record was ignored: {getattr(error, 'strerror', None) or error}"
                )
                self.faults.append(StoreFault(name, problem, "note"))
        self.records = tuple(sorted(map(Origin.of_record, filter(None, records)), key=lambda each: -each.noted_at))

    @cached_property
    def by_hf(self) -> tuple[Origin, ...]:
        return from_hf(self._folder)

    @cached_property
    def by_others(self) -> tuple[Origin, ...]:
        folder = self._folder
        found = tuple(filter(None, (from_git(folder, self._endpoint), from_hfd(folder), from_webui(folder))))

        def was_fetched(name: str) -> bool:
            is_recorded = any(record.file_list and name in record.file_list.entries for record in self.records)
            return is_recorded or bool(found) or any(origin.claims(name) for origin in self.by_hf)

        return (*found, *filter(None, (client.read_notes(folder, was_fetched) for client in kinds.clients())))

    def are_about(self, subfolder: str) -> bool:
        """Whether a download into this folder has, or could have, files in the subfolder."""
        prefix = subfolder + "/"

        def has_files_there(origin: Origin) -> bool:
            names = origin.file_list.entries if origin.file_list else origin.selected or origin.digests
            return not names or any(name.startswith(prefix) for name in names)

        return any(map(has_files_there, (*self.records, *self.by_others))) or any(map(has_files_there, self.by_hf))


def is_partial_beside_files(repo: RepoId, name: str) -> bool:
    """Whether the client of the repo's registry gives this name to an unfinished file, which lies among the others."""
    client = kinds.client_for(repo)
    return client is not None and client.is_partial_name(name)


@cache
def note_files() -> tuple[str, ...]:
    """The names of the notes that other downloaders leave among a folder's files."""
    return (WEBUI_NOTES, *(name for client in kinds.clients() for name in client.note_files))


def has_notes(folder: str, endpoint: str) -> bool:
    """Whether any downloader has left notes in this folder."""
    names = (f"{STATE_FOLDER}/records", hf_files.DOWNLOAD_NOTES, HFD_FOLDER, *note_files())
    return any(os.path.exists(disk.under(folder, name)) for name in names) or from_git(folder, endpoint) is not None


def from_hf(folder: str) -> tuple[Origin, ...]:
    """One origin for each commit in hf's metadata, the newest first."""
    by_commit: dict[str, dict[str, hf_files.Metadata]] = defaultdict(dict)
    for name, metadata in sorted(hf_metadata(folder).items(), key=lambda pair: -pair[1].written):
        by_commit[metadata.commit][name] = metadata
    origins = []
    for commit, files in by_commit.items():
        entries = hf_files.usable_tree(disk.under(folder, hf_files.NOTES_FOLDER), commit)
        origins.append(
            Origin(
                None,
                commit,
                file_list=None if entries is None else FileList(_UNNAMED, commit, entries),
                is_listed_by_hf=entries is not None,
                digests={name: Digest.from_blob_name(m.etag) for name, m in files.items() if is_hash(m.etag)},
                noted_at=max(metadata.written for metadata in files.values()),
            )
        )
    return tuple(origins)


def hf_metadata(folder: str) -> dict[str, hf_files.Metadata]:
    """All of hf's metadata in a folder, by the name of the file that each is about."""
    found = {}
    with contextlib.suppress(OSError):
        for name, item in disk.walk(disk.under(folder, hf_files.DOWNLOAD_NOTES)):
            if name.endswith(".metadata") and (metadata := hf_files.read_metadata(item.path)):
                found[name.removesuffix(".metadata")] = metadata
    return found


def downloaded_names(folder: str, but_not_at: str | None = None) -> set[str]:
    """The files that hf's metadata or hfd's notes list in this folder, except those noted at commit `but_not_at`."""
    by_hfd = from_hfd(folder)
    commits = dict.fromkeys(by_hfd.selected or (), "".join(by_hfd.likely_commits)) if by_hfd else {}
    commits |= {name: metadata.commit for name, metadata in hf_metadata(folder).items()}
    return {name for name, commit in commits.items() if commit != but_not_at}


def from_hfd(folder: str) -> Origin | None:
    """The origin in `.hfd/`, if that names a repo."""
    command = _hfd_command(folder)
    try:
        metadata = json.loads(_text(folder, f"{HFD_FOLDER}/repo_metadata.json"))
        names = [sibling["rfilename"] for sibling in metadata.get("siblings") or []]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        metadata, names = {}, []
    name = metadata.get("id") or metadata.get("modelId") or command.get("REPO_ID")
    if not isinstance(name, str) or not is_repo_id(name):
        return None
    is_dataset = command.get("DATASET") == "1" or "/datasets/" in _hfd_urls(folder)[:500].partition("/resolve/")[0]
    repo = RepoId(name, "dataset" if is_dataset else "model")
    # Only the first word: what follows it may be a field that we do not know, such as a token.
    branch = _revision(command.get("REVISION", "").partition(" ")[0])
    return Origin(
        repo,
        branch=branch,
        selected=_hfd_selection(folder, command, names) or None,
        noted_at=_written_at(folder, f"{HFD_FOLDER}/last_download_command"),
        # hfd saves the commit once, and fetches from the branch whenever it is run again.
        likely_commits=tuple(filter(is_hash, [metadata.get("sha")])),
        endpoint=in_house_server(_hfd_endpoint(folder, command)),
    )


def _hfd_selection(folder: str, command: dict[str, str], names: list[object]) -> frozenset[str]:
    """The files that hfd was asked for: by its manifest, or else by its patterns, applied to the repo's `names`."""
    listed = [line.partition("\t")[2] for line in _text(folder, f"{HFD_FOLDER}/manifest").splitlines()]
    if not listed and "INCLUDE" in command and "EXCLUDE" in command:
        include, exclude = (tuple(command[key].split()) for key in ("INCLUDE", "EXCLUDE"))
        with contextlib.suppress(UsageError):
            sizes = {name: 0 for name in names if isinstance(name, str)}
            listed = select(Selection(include=include, exclude=exclude, dialect="hfd"), sizes).paths
    return frozenset(filter(is_safe, listed))


def _hfd_endpoint(folder: str, command: dict[str, str]) -> str:
    """The server that hfd used, or "". Some releases write it under the token's key."""
    places = (command.get("HF_ENDPOINT", ""), command.get("HF_TOKEN", ""), _hfd_urls(folder).lstrip())
    return next((url[0] for text in places if (url := re.match(r"https?://\S+", text))), "")


def _hfd_command(folder: str) -> dict[str, str]:
    """The fields of the command that hfd saved last."""
    line = _text(folder, f"{HFD_FOLDER}/last_download_command").strip()
    keys = "REPO_ID|TOOL|INCLUDE|EXCLUDE|DATASET|HF_USERNAME|HF_TOKEN|HF_ENDPOINT|REVISION"
    parts = re.split(rf"(?:^|\s)({keys})(?:_PATTERNS)?=", line)
    return {key: value.strip() for key, value in zip(parts[1::2], parts[2::2], strict=True)}


def _hfd_urls(folder: str) -> str:
    return _text(folder, f"{HFD_FOLDER}/aria2c_urls.txt") or _text(folder, f"{HFD_FOLDER}/wget_urls.txt")


def hfd_files_with_token(folder: str) -> list[str]:
    """The files in `.hfd/` that hold an access token."""
    names = ("last_download_command", "aria2c_urls.txt", "wget_urls.txt", "list_state", "download.log")
    # hfd writes its endpoint under the token's key too.
    token = re.compile(r"HF_TOKEN=(?!https?://)[^\s'\"]|Bearer [^\s]")
    return [f"{HFD_FOLDER}/{name}" for name in names if token.search(_text(folder, f"{HFD_FOLDER}/{name}"))]


def from_webui(folder: str) -> Origin | None:
    """The origin in text-generation-webui's notes, if they name a repo."""
    fields, digests = {}, {}
    for line in map(str.strip, _text(folder, WEBUI_NOTES).splitlines()):
        if match := re.fullmatch(r"([0-9a-fA-F]{64})\s+(\S.*)", line):
            digests[match[2]] = Digest("sha256", match[1].lower())
        else:
            key, _, value = line.partition(":")
            fields[key.strip().lower()] = value.strip()
    repo = repo_in_url(fields.get("url", ""))
    branch, noted_at = _revision(fields.get("branch")), _written_at(folder, WEBUI_NOTES)
    endpoint = in_house_server(fields.get("url", ""))
    return Origin(repo, branch=branch, digests=digests, noted_at=noted_at, endpoint=endpoint) if repo else None


def from_git(folder: str, endpoint: str) -> Origin | None:
    """The origin of a git clone of the Hub or of the endpoint. Other remotes do not count: any project has one."""
    if not os.path.lexists(git := disk.under(folder, ".git")):
        return None
    if (pointer := _text(folder, ".git")).startswith("gitdir:"):  # a submodule
        git = os.path.normpath(os.path.join(folder, pointer.removeprefix("gitdir:").strip()))
    host = urlsplit(endpoint).netloc.rpartition("@")[2]
    urls = re.findall(r"^[ \t]*url[ \t]*=[ \t]*(\S+)", _text(git, "config"), re.MULTILINE)
    urls = [url for url in urls if _HUB_LIKE.search(url) or f"{host}/" in url]
    repo = next(filter(None, map(repo_in_url, urls)), None)
    if repo is None:
        return None
    head, branch = _text(git, "HEAD").strip(), None
    pointers = ["HEAD"]
    if head.startswith("ref:") and is_safe(ref := head.removeprefix("ref:").strip()):
        packed = re.search(rf"^([0-9a-f]+) {re.escape(ref)}$", _text(git, "packed-refs"), re.MULTILINE)
        head, branch = _text(git, ref).strip() or (packed[1] if packed else ""), ref.removeprefix("refs/heads/")
        pointers.append(ref if _text(git, ref) else "packed-refs")
    return Origin(
        repo,
        head if is_hash(head) else None,
        branch and _revision(branch),
        selects_all=not os.path.exists(disk.under(git, "info/sparse-checkout")),
        noted_at=_written_at(git, *pointers),
    )


def _text(folder: str, name: str) -> str:
    """The text of a note, or "" if it cannot be read."""
    with contextlib.suppress(OSError, ValueError):
        return decode_text(disk.read_small(disk.under(folder, name), _LARGEST_NOTES) or b"")
    return ""


def _revision(text: str | None) -> str:
    """A noted revision, or `main` if it is absent or unsafe."""
    with contextlib.suppress(UsageError):
        return check_revision(text or "main")
    return "main"


def _written_at(folder: str, *names: str) -> float:
    with contextlib.suppress(OSError):
        return max(os.path.getmtime(disk.under(folder, name)) for name in names)
    return 0.0

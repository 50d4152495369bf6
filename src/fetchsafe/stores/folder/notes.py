"""Where a folder came from, by the notes that downloaders leave in it. hfd's can hold a token: none is ever quoted."""

import contextlib
import json
import os
import re
from functools import cached_property
from urllib.parse import urlsplit

from fetchsafe.core.errors import UsageError
from fetchsafe.core.model import Digest, Manifest, RepoId, is_hash
from fetchsafe.core.text import decode_text
from fetchsafe.core.units import MIB
from fetchsafe.formats.base import Problem
from fetchsafe.names.paths import STATE_FOLDER, is_safe
from fetchsafe.names.reference import check_revision, is_repo_id, repo_in_url
from fetchsafe.names.selection import Selection, select
from fetchsafe.stores import disk, hf_files
from fetchsafe.stores.folder.destination import HF_HOME
from fetchsafe.stores.listing_files import TooLargeError
from fetchsafe.stores.modelscope.layout import OLD_NOTES
from fetchsafe.stores.modelscope.notes import from_modelscope
from fetchsafe.stores.remedies import StoreFault
from fetchsafe.stores.scan import Origin, unreadable
from fetchsafe.stores.state.records import read_record, recorded_commits

HFD_FOLDER = ".hfd"
WEBUI_NOTES = "huggingface-metadata.txt"
NOTE_FILES = (WEBUI_NOTES, *OLD_NOTES)
TOKEN_WARNING = (
    "hfd saved an access token here as plain text; delete the file, and revoke the token if others can read it"
)
_LARGEST_NOTES = 128 * MIB
_HUB_LIKE = re.compile(r"(?:^|[./@])(?:huggingface\.co|hf\.co|hf-mirror\.com)[:/]")


_UNNAMED = RepoId("unknown")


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
    def by_git(self) -> Origin | None:
        return from_git(self._folder, self._endpoint)

    @cached_property
    def by_hf(self) -> Origin | None:
        return from_hf(self._folder)

    @cached_property
    def by_others(self) -> tuple[Origin, ...]:
        found = tuple(filter(None, (from_hfd(self._folder), from_webui(self._folder))))

        def was_fetched(name: str) -> bool:
            is_recorded = any(record.listing and name in record.listing.entries for record in self.records)
            return is_recorded or bool(found or self.by_git or (self.by_hf and name in self.by_hf.commits))

        return (*found, *filter(None, [from_modelscope(self._folder, was_fetched)]))

    def listing_by_hf(self, commit: str) -> Manifest | None:
        return _listing_by_hf(self._folder, commit)


def _listing_by_hf(folder: str, commit: str) -> Manifest | None:
    entries = hf_files.usable_tree(disk.under(folder, HF_HOME), commit)
    return None if entries is None else Manifest(_UNNAMED, commit, entries)


def has_notes(folder: str, endpoint: str) -> bool:
    names = (f"{STATE_FOLDER}/records", f"{HF_HOME}/download", HFD_FOLDER, *NOTE_FILES)
    return any(os.path.exists(disk.under(folder, name)) for name in names) or from_git(folder, endpoint) is not None


def _text(folder: str, name: str) -> str:
    with contextlib.suppress(OSError, ValueError):
        return decode_text(disk.read_small(disk.under(folder, name), _LARGEST_NOTES) or b"")
    return ""


def _revision(text: str | None) -> str:
    with contextlib.suppress(UsageError):
        return check_revision(text or "main")
    return "main"


def from_hf(folder: str) -> Origin | None:
    home = disk.under(folder, HF_HOME)
    notes = {}
    with contextlib.suppress(OSError):
        for name, item in disk.walk(disk.under(home, "download")):
            if name.endswith(".metadata") and (note := hf_files.read_metadata(item.path)):
                notes[name.removesuffix(".metadata")] = note
    if not notes:
        return None
    newest = max(notes.values(), key=lambda note: note.written)
    digests = {name: Digest.of(n.etag, lfs=len(n.etag) == 64) for name, n in notes.items() if is_hash(n.etag)}
    commits = {name: note.commit for name, note in notes.items()}
    listing = _listing_by_hf(folder, newest.commit)
    return Origin("hf", None, newest.commit, listing=listing, digests=digests, commits=commits, noted_at=newest.written)


def downloaded_names(folder: str, but_not_at: str | None = None) -> set[str]:
    """The files that we, hf or hfd have fetched into this folder, but for those noted at one commit."""
    by_hf, by_hfd = from_hf(folder), from_hfd(folder)
    commits = dict.fromkeys(by_hfd.selected or (), by_hfd.commit or "") if by_hfd else {}
    return {name for name, commit in {**commits, **(by_hf.commits if by_hf else {})}.items() if commit != but_not_at}


def from_hfd(folder: str) -> Origin | None:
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
    commit = metadata.get("sha") if is_hash(metadata.get("sha")) else None
    repo = RepoId(name, "dataset" if is_dataset else "model")
    # Only the first word: what follows it may be a field that we do not know, such as a token.
    branch = _revision(command.get("REVISION", "").partition(" ")[0])

    listed = [line.partition("\t")[2] for line in _text(folder, f"{HFD_FOLDER}/manifest").splitlines()]
    if not listed and "INCLUDE" in command and "EXCLUDE" in command:
        include, exclude = (tuple(command[key].split()) for key in ("INCLUDE", "EXCLUDE"))
        with contextlib.suppress(UsageError):
            sizes = {name: 0 for name in names if isinstance(name, str)}
            listed = select(Selection(include=include, exclude=exclude, dialect="hfd"), sizes).paths
    return Origin("hfd", repo, commit, branch, commit_is_hint=True, selected=frozenset(filter(is_safe, listed)) or None)


def _hfd_command(folder: str) -> dict[str, str]:
    line = _text(folder, f"{HFD_FOLDER}/last_download_command").strip()
    keys = "REPO_ID|TOOL|INCLUDE|EXCLUDE|DATASET|HF_USERNAME|HF_TOKEN|HF_ENDPOINT|REVISION"
    parts = re.split(rf"(?:^|\s)({keys})(?:_PATTERNS)?=", line)
    return {key: value.strip() for key, value in zip(parts[1::2], parts[2::2], strict=True)}


def _hfd_urls(folder: str) -> str:
    return _text(folder, f"{HFD_FOLDER}/aria2c_urls.txt") or _text(folder, f"{HFD_FOLDER}/wget_urls.txt")


def hfd_files_with_token(folder: str) -> list[str]:
    names = ("last_download_command", "aria2c_urls.txt", "wget_urls.txt", "list_state", "download.log")
    # hfd writes its endpoint under the token's key too.
    token = re.compile(r"HF_TOKEN=(?!https?://)[^\s'\"]|Bearer [^\s]")
    return [f"{HFD_FOLDER}/{name}" for name in names if token.search(_text(folder, f"{HFD_FOLDER}/{name}"))]


def from_webui(folder: str) -> Origin | None:
    fields, digests = {}, {}
    for line in map(str.strip, _text(folder, WEBUI_NOTES).splitlines()):
        if match := re.fullmatch(r"([0-9a-fA-F]{64})\s+(\S.*)", line):
            digests[match[2]] = Digest("sha256", match[1].lower())
        else:
            key, _, value = line.partition(":")
            fields[key.strip().lower()] = value.strip()
    repo = repo_in_url(fields.get("url", ""))
    return Origin("webui", repo, branch=_revision(fields.get("branch")), digests=digests) if repo else None


def from_git(folder: str, endpoint: str) -> Origin | None:
    """Only a clone of the Hub or of the endpoint counts: any project folder may be a git repo."""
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
    moved_at = 0.0
    with contextlib.suppress(OSError):
        moved_at = max(os.path.getmtime(disk.under(git, name)) for name in pointers)
    return Origin("git", repo, head if is_hash(head) else None, branch and _revision(branch), noted_at=moved_at)

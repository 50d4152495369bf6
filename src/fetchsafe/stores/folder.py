"""A plain folder: the notes in it, reading it for a check, and writing a repo into it.

The notes say where a folder came from. We, hf, hfd, text-generation-webui and git each leave their own. hfd's notes
can hold a token, so no text of theirs is ever put into a message.
"""

import contextlib
import json
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import cache, cached_property
from urllib.parse import urlsplit

from fetchsafe.core.errors import UsageError
from fetchsafe.core.model import Digest, Entry, FileList, RepoId, is_hash
from fetchsafe.core.text import decode_text
from fetchsafe.core.units import MIB
from fetchsafe.formats.base import Problem
from fetchsafe.names.paths import STATE_FOLDER, is_safe
from fetchsafe.names.privacy import in_house_server
from fetchsafe.names.quants import is_gguf, is_quant_name
from fetchsafe.names.reference import check_revision, is_repo_id, repo_in_url
from fetchsafe.names.roles import role_of
from fetchsafe.names.selection import Selection, select
from fetchsafe.stores import disk, hf_files, kinds, leftovers, writers
from fetchsafe.stores.destination import Destination
from fetchsafe.stores.hf_cache.layout import is_cached_repo
from fetchsafe.stores.json_files import TooLargeError
from fetchsafe.stores.scan import CORRUPT_FILE_LIST, Origin, SaveFileList, Scan, StoreFault, look_at, unreadable
from fetchsafe.stores.single_file import FileNote, notes_in
from fetchsafe.stores.state.records import read_record, recorded_commits
from fetchsafe.stores.store import IsCorrupt, Label, Listed, leftover_faults

HFD_FOLDER = ".hfd"
WEBUI_NOTES = "huggingface-metadata.txt"
TOKEN_WARNING = (
    "hfd saved an access token here as plain text; delete the file, and revoke the token if others can read it"
)
_LARGEST_NOTES = 128 * MIB
_HUB_LIKE = re.compile(r"(?:^|[./@])(?:huggingface\.co|hf\.co|hf-mirror\.com)[:/]")
_UNNAMED = RepoId("unknown")
"""Stands for the repo in a file list of hf's, which names none."""

MODEL_CONFIGS = ("config.json", "model_index.json", "modules.json", "adapter_config.json")
_NOT_CONTENT = (".git", "lost+found", STATE_FOLDER, HFD_FOLDER)

ARIA2_SUFFIX = ".aria2"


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
    if not os.path.lexists(disk.under(folder, HFD_FOLDER)):
        return None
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
    if not os.path.lexists(disk.under(folder, HFD_FOLDER)):
        return []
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


def has_model_config(folder: str) -> bool:
    return any(os.path.isfile(disk.under(folder, name)) for name in MODEL_CONFIGS)


def is_whole_folder_one_model(folder: str, *, has_notes: bool) -> bool:
    """Whether all that lies below a folder is part of its model. A config that was downloaded alone makes no model."""
    if not (has_notes and has_model_config(folder)):
        return has_model_config(folder)
    return any(role_of(name) == "weights" or name in MODEL_CONFIGS[1:] for name in disk.readable_names_in(folder))


def is_model(folder: str) -> bool:
    """Whether a subfolder is a model of its own. One that is named for a GGUF quant is a part of its parent."""
    if has_model_config(folder):
        return True
    names = disk.readable_names_in(folder)
    if any(role_of(name) == "weights" for name in names):
        return not (is_quant_name(os.path.basename(folder)) and any(map(is_gguf, names)))
    quants = (disk.under(folder, name) for name in names if is_quant_name(name))
    return any(is_gguf(name) for quant in quants for name in disk.readable_names_in(quant))


class Folder:
    """A `Store` with one scan. `only` is the one file or subfolder of `root` to look at.

    With `is_one_model`, subfolders that have notes or weights of their own are taken for parts of this one.
    `is_store` tells another app's folder, which a tree leaves to its own kind of store.
    """

    def __init__(
        self,
        root: str,
        only: str | None,
        endpoint: str,
        *,
        is_one_model: bool,
        is_store: Callable[[str], bool] = lambda _: False,
        is_named: bool = True,
    ) -> None:
        self._is_store = is_store
        self._root, self._only, self._endpoint, self._is_one_model = disk.long_path(root), only, endpoint, is_one_model
        self.path, self.is_named = disk.plain_path(disk.under(self._root, only)) if only else root, is_named
        self.cache_dir: str | None = None
        self.label: Label | None = None
        self.repo: RepoId | None = None
        self._partials = leftovers.PartialBytes(self._root, None)

    def scan(self) -> list[Scan]:
        root, only = self._root, self._only
        self._partials = leftovers.PartialBytes(root, None)
        was_downloading = writers.is_downloading(root)
        folder_notes = FolderNotes(root, self._endpoint)
        nested: list[str] = []
        if only and not os.path.isdir(disk.under(root, only)):
            found = {name: look_at(disk.under(root, name)) for name in (only, only + ARIA2_SUFFIX)}
        else:
            found = self._walk(folder_notes, nested)
        # A download may have begun during the walk, and recorded files that were not here yet.
        is_downloading = was_downloading or writers.is_downloading(root) or writers.is_git_lfs_running(root)
        files = {name: stat for name, stat in found.items() if isinstance(stat, disk.Stat)}
        token = Problem("token-on-disk", TOKEN_WARNING)
        scan = Scan(
            root,
            files,
            folder_notes,
            disk.under(root, STATE_FOLDER),
            only,
            {name: problem for name, problem in found.items() if isinstance(problem, Problem)},
            is_downloading=is_downloading,
            partials=() if only or is_downloading else tuple(self._abandoned()),
            adopted={} if is_downloading else leftovers.adopted_files(root),
            file_notes=_file_notes(root, files),
            nested=tuple(disk.plain_path(disk.under(root, name)) for name in sorted(nested)),
            left_to_nested=frozenset(name for folder in nested for name in self._fetched_into(folder)),
            faults=(*folder_notes.faults, *(StoreFault(n, token, "note") for n in hfd_files_with_token(root))),
        )
        return [scan]

    def faults(self, listed: Sequence[Listed], is_corrupt: IsCorrupt) -> list[StoreFault]:
        found = [] if self._only else leftover_faults(self._abandoned(), (each.file_list for each in listed))
        for each in listed:
            if each.saved_file_list_flaw and each.file_list:
                name, problem = (
                    f"{hf_files.NOTES_FOLDER}/trees/{each.commit}.json",
                    Problem(CORRUPT_FILE_LIST, each.saved_file_list_flaw),
                )
                found.append(StoreFault(name, problem, "damage", SaveFileList(each.file_list)))
        return found

    def bytes_at_hand(self, entry: Entry) -> int:
        return self._partials.of(entry)

    def destination(self, repo: RepoId, commit: str) -> Destination:
        return folder_destination(self._root, repo, commit)

    def _abandoned(self) -> list[leftovers.Leftover]:
        return [each for each in leftovers.leftovers_in(self._root, None) if each.kind == leftovers.PARTIAL]

    def _walk(self, folder_notes: FolderNotes, nested: list[str]) -> dict[str, disk.Stat | Problem | None]:
        """What is at each name in this model. Subfolders that are other models or stores are added to `nested`."""
        found: dict[str, disk.Stat | Problem | None] = {}
        is_tree = not (self._is_one_model or is_whole_folder_one_model(self._root, has_notes=self._has_notes()))
        # Each folder is queued with the links that were followed to reach it, so that a loop can be seen.
        waiting = [(self._only or "", [self._root])]
        while waiting:
            folder, entered = waiting.pop()
            try:
                with os.scandir(here := disk.under(self._root, folder)) as found_here:
                    items = list(found_here)
            except OSError as error:
                found[folder or "."] = unreadable(error)
                continue
            for item in items:
                name = f"{folder}/{item.name}" if folder else item.name
                if not (item.is_dir(follow_symlinks=False) or (item.is_symlink() and os.path.isdir(item.path))):
                    found[name] = look_at(item.path)
                    continue
                is_hf_home = f"/{name}".endswith(f"/{hf_files.NOTES_FOLDER}")
                # In a user's home it holds the cache, and elsewhere only hf's notes.
                if is_hf_home and is_tree and self._is_store(disk.under(item.path, "hub")):
                    nested.append(f"{name}/hub")
                if is_hf_home or _is_bookkeeping(item.name) or _leads_back(item, [*entered, here]):
                    continue
                is_row = is_tree and (is_model(item.path) or self._is_store(item.path))
                if self._stands_alone(item.path) or (is_row and not folder_notes.are_about(name)):
                    nested.append(name)
                else:
                    waiting.append((name, [*entered, item.path] if disk.is_link(item) else entered))
        return found

    def _has_notes(self) -> bool:
        return has_notes(self._root, self._endpoint)

    def _stands_alone(self, path: str) -> bool:
        """Whether a subfolder is a download of its own: a cached repo, or one with notes."""
        return not self._is_one_model and (is_cached_repo(path) or has_notes(path, self._endpoint))

    def _fetched_into(self, subfolder: str) -> list[str]:
        """The files that another download has put into a subfolder, such as a VAE that replaces a pipeline's."""
        folder = disk.under(self._root, subfolder)
        # An absent file is left to the subfolder only if our record there will report it.
        has_record = bool(recorded_commits(disk.under(folder, STATE_FOLDER)))
        names = downloaded_names(folder)
        return [f"{subfolder}/{name}" for name in names if has_record or os.path.lexists(disk.under(folder, name))]


def _is_bookkeeping(subfolder: str) -> bool:
    return subfolder in _NOT_CONTENT or any(subfolder in client.partial_folders for client in kinds.clients())


def _leads_back(item: os.DirEntry[str], entered: list[str]) -> bool:
    """Whether this is a link to a folder that the walk is already inside."""
    return disk.is_link(item) and any(disk.is_inside(folder, item.path) for folder in entered)


def _file_notes(root: str, files: Collection[str]) -> dict[str, FileNote]:
    """Our notes on those of the files that were downloaded alone, under a name of the user's."""
    return {
        path: note
        for folder in {posixpath.dirname(name) for name in files}
        for name, note in notes_in(disk.under(root, folder))
        if (path := posixpath.join(folder, name)) in files
    }


class FolderDestination(Destination):
    """Writes each file under its own name, and hf's metadata for it."""

    holds_one_commit = True

    def __init__(self, folder: str, repo: RepoId, commit: str) -> None:
        root = disk.long_path(folder)
        super().__init__(root, root, disk.under(root, hf_files.NOTES_FOLDER), repo, commit)

    def home(self, entry: Entry) -> str:
        return self.visible(entry)

    def stamp_key(self, entry: Entry, path: str) -> str:
        return entry.path

    def hf_lock_path(self, entry: Entry) -> str:
        return self._note(entry, ".lock")

    def incomplete_folder(self, entry: Entry) -> str:
        return os.path.dirname(self._note(entry, ""))

    def locks_on(self, entry: Entry, partial: str) -> list[str]:
        return [self.hf_lock_path(entry)]

    def noted_version(self, entry: Entry) -> tuple[str, str] | None:
        metadata = hf_files.read_metadata(self._note(entry, ".metadata"))
        return (metadata.commit, metadata.etag) if metadata else None

    def prepare(self) -> None:
        super().prepare()
        self.require_inside(self.hf_home)
        os.makedirs(self.hf_home, exist_ok=True)
        hf_files.write_once(disk.under(self.hf_home, ".gitignore"), b"*")
        hf_files.tag_as_cache(self.hf_home)

    def link(self, entry: Entry, *, in_place: bool) -> None:
        path = self.visible(entry)
        try:
            self.require_inside(self.incomplete_folder(entry))
            hf_files.write_metadata(
                self._note(entry, ".metadata"), self.commit, entry, os.stat(path).st_mtime, self.state
            )
        except OSError:
            pass  # hf then hashes the file, or fetches it again; a name may be too long for the suffix

    def _note(self, entry: Entry, suffix: str) -> str:
        return disk.under(self.hf_home, f"download/{entry.path}{suffix}")


def folder_destination(folder: str, repo: RepoId, commit: str) -> Destination:
    """The destination for a plain folder. Only the Hub's repos get hf's notes, which can name no other registry."""
    client = kinds.client_for(repo)
    return client.destination(folder, repo, commit) if client else FolderDestination(folder, repo, commit)

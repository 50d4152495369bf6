"""ModelScope's cache as a kind of store, and the notes and partials that its client leaves in any folder.


Up to client 1.37 a repo is in `[hub/]models/org/name___with___dots/`, with pickled notes. Later it is in
`models/org--name/snapshots/REVISION/`, with none.
"""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from fetchsafe.core.errors import NotFoundError, UsageError
from fetchsafe.core.model import Entry, RepoId, is_hash
from fetchsafe.core.units import KIB, MIB
from fetchsafe.names.paths import STATE_FOLDER, is_litter, is_safe
from fetchsafe.names.reference import check_revision, is_repo_id
from fetchsafe.names.roles import role_of
from fetchsafe.runtime.settings import HUB, Settings, absolute, env_flag
from fetchsafe.stores import disk, gate, writers
from fetchsafe.stores.destination import BareDestination
from fetchsafe.stores.folder import Folder, FolderNotes
from fetchsafe.stores.scan import Origin, Scan
from fetchsafe.stores.state.records import usable_record
from fetchsafe.stores.store import FoundById, Label, RegistryClient, Statement, Store, StoreKind, ancestors

# A part's name could be a real file's, such as `rows_0_999`, so it counts only after an extension.
_PARTIAL_NAME = re.compile(r"(?P<whole>.+)\.(?:incomplete|parallel_tmp)|(?P<split>.+\.[^\W_]+)_(\d{1,15})_(\d{1,15})")
OLD_NOTES = (".mdl", ".msc", ".mv")
OLD_PARTIALS = "._____temp"
PLURALS = ("models", "datasets")
_MOST_REVISION_PARTS = 4
"""A revision such as `release/v1` takes a level of folders for each part."""
_LARGEST_PICKLE = 16 * MIB


class ClientPartial(NamedTuple):
    """What the name of one of the client's partials tells."""

    name: str
    """The name of the file that it is to become."""
    start: int = 0
    end: int | None = None
    """For one worker's part: the offset after its last byte."""


def read_partial_name(name: str) -> ClientPartial | None:
    if not (match := _PARTIAL_NAME.fullmatch(name)):
        return None
    if match["whole"]:
        return ClientPartial(match["whole"])
    start, last = int(match[3]), int(match[4])
    return ClientPartial(match["split"], start, last + 1) if start <= last else None


class RepoFolder(NamedTuple):
    """A folder in the cache that holds a copy of a repo. In the old layout, its path tells no revision."""

    folder: str
    repo: RepoId
    revision: str | None


def usual_root() -> str:
    return absolute(os.environ.get("MODELSCOPE_CACHE", "").strip().strip("\"'") or "~/.cache/modelscope")


def root_for(settings: Settings) -> str:
    return settings.given_cache_dir or usual_root()


def folder_for(settings: Settings, repo: RepoId, revision: str) -> str:
    """The folder in which the current client looks for a repo. It goes on using an old one that is not empty."""
    root, (owner, _, name) = root_for(settings), repo.id.partition("/")
    for base in (root, os.path.join(root, "hub")):
        if disk.readable_names_in(old := os.path.join(base, f"{repo.type}s", owner, name.replace(".", "___"))):
            return old
    return os.path.join(root, f"{repo.type}s", f"{owner}--{name}", "snapshots", *revision.split("/"))


def copy_at(folder: str) -> RepoFolder | None:
    """The copy of a repo that this folder is, if any.

    Any tree can have `models/org/name`, so the old layout counts only with its notes, or in the usual cache.
    """
    if snapshot := _as_snapshot(folder):
        return snapshot if os.path.isdir(folder) and _ends_revision(snapshot) else None
    plural, owner, name = ["", "", *folder.split(os.sep)][-3:]
    if plural in PLURALS and (repo := repo_named(f"{owner}/{name}", plural)) and os.path.isdir(folder):
        root, usual = os.path.realpath(os.path.join(folder, *[os.pardir] * 3)), os.path.realpath(usual_root())
        has_notes = any(os.path.isfile(os.path.join(folder, note)) for note in OLD_NOTES)
        if has_notes or root in (usual, os.path.join(usual, "hub")):
            return RepoFolder(folder, repo, None)
    return None


def copies_below(folder: str, depth: int = 4 + _MOST_REVISION_PARTS) -> Iterator[RepoFolder | str]:
    """The copies of repos below a folder, and the paths of whatever lies beside them.

    The old client links `name.with.dots` to each copy. That second name is left out.
    """
    names = disk.names_in(folder)
    for name in names:
        path = os.path.join(folder, name)
        if name.startswith("."):
            continue
        if copy := copy_at(path):
            if not ("." in name and os.path.islink(path) and name.replace(".", "___") in names):
                yield copy
        elif depth > 1 and _may_lead_to_copies(path) and os.path.isdir(path):
            yield from copies_below(path, depth - 1)
        else:
            yield path


def repo_named(name: str, plural: str = "models") -> RepoId | None:
    """The repo for a name in the cache. The client notes no site, so this takes the one that it would try first."""
    name, site = name.replace("___", "."), "modelscope-ai" if env_flag("MODELSCOPE_PREFER_AI_SITE") else "modelscope"
    return RepoId(name, plural[:-1], site) if "/" in name and is_repo_id(name) else None


def _as_snapshot(folder: str) -> RepoFolder | None:
    """Read a path as a snapshot of the new layout, without looking at the disk."""
    parts = folder.split(os.sep)
    for at in range(max(len(parts) - 1 - _MOST_REVISION_PARTS, 2), len(parts) - 1):
        if parts[at] == "snapshots" and parts[at - 2] in PLURALS:
            repo = repo_named(parts[at - 1].replace("--", "/"), parts[at - 2])
            return RepoFolder(folder, repo, "/".join(parts[at + 1 :])) if repo else None
    return None


def _ends_revision(snapshot: RepoFolder) -> bool:
    """Whether the folder is a whole snapshot, rather than a part of one or the start of a longer revision.

    Only a record of ours tells the revision `release/v1` from a subfolder of the revision `release`.
    """
    names = disk.readable_names_in(snapshot.folder)
    if "/" in str(snapshot.revision):
        top = os.path.normpath(os.path.join(snapshot.folder, *[os.pardir] * str(snapshot.revision).count("/")))
        return STATE_FOLDER in names and not copy_at(top)
    has_own = any(
        name == STATE_FOLDER or os.path.isfile(disk.under(snapshot.folder, name))
        for name in names
        if not is_litter(name)
    )
    return has_own or not _leads_to_record(snapshot.folder, _MOST_REVISION_PARTS - 1)


def _leads_to_record(folder: str, depth: int) -> bool:
    names = disk.readable_names_in(folder)
    below = (os.path.join(folder, name) for name in names)
    return STATE_FOLDER in names or (depth > 0 and any(_leads_to_record(path, depth - 1) for path in below))


def _may_lead_to_copies(folder: str) -> bool:
    above, parent, name = ["", "", *folder.split(os.sep)][-3:]
    is_above_snapshots = name in ("hub", *PLURALS) or parent in PLURALS or (above in PLURALS and name == "snapshots")
    return is_above_snapshots or _as_snapshot(folder) is not None


def from_modelscope(folder: str, was_fetched: Callable[[str], bool]) -> Origin | None:
    """A folder's origin, by its place in the cache or by `.mdl`. Files that were fetched or begun count as selected.

    People upload the old client's notes with their models. One that `was_fetched` says nothing about this folder.
    """
    copy = copy_at(disk.plain_path(folder))
    if copy and copy.revision:
        return _origin(copy.repo, copy.revision, _unfinished_files(folder, copy), [])
    if not copy and (not os.path.isfile(disk.under(folder, ".mdl")) or was_fetched(".mdl")):
        return None
    if not (repo := copy.repo if copy else repo_named("".join(_pickled_values(folder, ".mdl", "id")[:1]))):
        return None
    names = [*_pickled_values(folder, ".msc", "Path"), *_unfinished_files(folder, copy)]
    origin = _origin(
        repo, _noted_revision(folder) or repo.default_branch, names, _pickled_values(folder, ".msc", "Revision")
    )
    return replace(origin, may_be_uploaded=not (copy or os.path.isdir(disk.under(folder, OLD_PARTIALS))))


def _origin(repo: RepoId, revision: str, names: list[str], file_commits: list[str]) -> Origin:
    selected, likely = frozenset(filter(is_safe, names)), tuple(dict.fromkeys(filter(is_hash, file_commits)))
    commit = revision if is_hash(revision) else None
    return Origin(repo, commit, revision, selected=selected or None, likely_commits=likely)


def _unfinished_files(folder: str, copy: RepoFolder | None) -> list[str]:
    """The names of the files that the client has a partial of."""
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


def _pickled_values(folder: str, name: str, key: str) -> list[str]:
    """The strings that follow `key` in a pickle of dicts. A broken one gives those before the break."""
    import pickletools  # slow to import, and only the old layout needs it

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


class ModelScopeDestination(BareDestination):
    """Writes a repo into a plain folder. ModelScope's client needs no notes, since it hashes what it finds."""

    holds_one_commit = True
    keeps_records = True

    def __init__(self, folder: str, repo: RepoId, commit: str) -> None:
        root = disk.long_path(folder)
        super().__init__(root, root, repo, commit)
        self._partials: dict[str, dict[str, list[tuple[str, ClientPartial]]]] = {}

    def incomplete_files(self, entry: Entry, *, fresh: bool = False) -> list[str]:
        """The client's partials of this entry that begin at its first byte."""
        return [path for path, partial in self._partials_of(entry, fresh=fresh) if not partial.start]

    def remove_leftovers(self, entry: Entry) -> None:
        for path, _ in self._partials_of(entry, fresh=False):
            with contextlib.suppress(OSError):
                if not self.is_in_use(entry, path):
                    gate.give_up(path, gate.Examined(disk.stat_of(path), "abandoned-partial"))

    def _partials_of(self, entry: Entry, *, fresh: bool) -> list[tuple[str, ClientPartial]]:
        """The client's partials of this entry, except files of the repo and parts that do not fit its size."""
        folder, name = os.path.split(self.visible(entry))
        if fresh or folder not in self._partials:
            self._partials[folder] = defaultdict(list)
            for other in disk.names_in(folder):
                if partial := read_partial_name(other):
                    self._partials[folder][partial.name].append((other, partial))
        if not (found := self._partials[folder].get(name)):
            return []
        record, fitting = usable_record(self.state, self.commit), []
        for other, partial in found:
            path = disk.under(folder, other)
            if not os.path.isfile(path) or (record and entry.path + other[len(name) :] in record.file_list.entries):
                continue
            if partial.end is None or os.path.getsize(path) + partial.start <= partial.end <= entry.size:
                fitting.append((path, partial))
        return fitting


class ModelScopeRepo(Folder):
    """A `Store` of one copy of a repo in the cache: a plain folder that is shown under its repo's name."""

    def __init__(self, copy: RepoFolder, only: str | None = None, *, is_named: bool = True) -> None:
        super().__init__(copy.folder, only, HUB, is_one_model=True)
        revision = "" if copy.revision in (None, copy.repo.default_branch) else f"@{copy.revision}"
        self.label, self.is_named = Label("ModelScope", copy.repo.url_path + revision), is_named
        self._copy = copy

    def site(self) -> str:
        """The site that this copy is checked against, unless the user states a repo."""
        recorded = (record.repo for record in FolderNotes(self._root, HUB).records)
        return next(filter(None, recorded), self._copy.repo).registry

    def scan(self) -> list[Scan]:
        (scan,) = super().scan()
        partials = (scan.path(name) for name in scan.files if read_partial_name(name))
        return [replace(scan, is_downloading=scan.is_downloading or writers.is_any_open(partials))]


def named_repo(settings: Settings, repo: RepoId, revision: str | None, only: str | None) -> list[ModelScopeRepo]:
    """The cached copies of a repo, from either site, since the two share a cache. Raises NotFoundError."""
    root, name = root_for(settings), repo.url_path.lower()
    copies = [
        each for each in copies_below(root) if isinstance(each, RepoFolder) and each.repo.url_path.lower() == name
    ]
    if not (copies := [copy for copy in copies if revision is None or copy.revision in (None, revision)]):
        which = f"{repo} at {revision!r}" if revision else repo
        raise NotFoundError(
            f"{which} is not in ModelScope's cache at {root}", "download it first, with the get command"
        )
    return [ModelScopeRepo(copy, only) for copy in copies]


def locked_repo(settings: Settings, repo: RepoId, revision: str, only: str | None = None) -> Store:
    """The store where `get --lock` puts the repo, whether or not it is there."""
    return ModelScopeRepo(RepoFolder(folder_for(settings, repo, revision), repo, revision), only)


def beside_hf_cache(root: str) -> list[Store]:
    """ModelScope's repos in a folder that is hf's cache as well."""
    return [ModelScopeRepo(copy, is_named=False) for place in _places_in(root) for copy in _copies_in(place)]


def _places_in(root: str) -> list[str]:
    return [os.path.join(root, name) for name in PLURALS]


def _copies_in(place: str) -> list[RepoFolder]:
    return [each for each in copies_below(place) if isinstance(each, RepoFolder)] if os.path.isdir(place) else []


def _stores_at(path: str, statement: Statement) -> list[Store] | None:
    for spelling in dict.fromkeys([os.path.realpath(path), path]) if os.path.isdir(path) else (path,):
        for folder, below in ancestors(spelling):
            if copy := copy_at(folder):
                return [ModelScopeRepo(copy, "/".join(below) or None)]
    found: list[RepoFolder | str] = []
    with contextlib.suppress(OSError):  # as a plain tree, it is reported with what cannot be read
        found = list(copies_below(path))
    copies = [each for each in found if isinstance(each, RepoFolder)]
    # Other models beside them make it a tree, in which each copy is still recognised.
    if not copies or any(_holds_models(each) for each in found if isinstance(each, str)):
        return None
    if statement != Statement() and copies[1:]:
        raise UsageError(f"{path} holds several of ModelScope's repos", "name the folder of one")
    return [ModelScopeRepo(copy, is_named=False) for copy in copies]


def _holds_models(path: str) -> bool:
    try:
        names = (name for name, _ in disk.walk(path)) if os.path.isdir(path) else [os.path.basename(path)]
        return any(role_of(name) in ("weights", "data") for name in names)
    except OSError:
        return True


def _usual_places(settings: Settings) -> list[str]:
    """The folders just below the cache's root. The root itself may be hf's cache as well."""
    given = _places_in(settings.given_cache_dir) if settings.given_cache_dir else []
    places = [*_places_in(usual_root()), os.path.join(usual_root(), "hub")]
    with contextlib.suppress(OSError):
        places += filter(_copies_in, given)
    return places


def _find_by_id(settings: Settings, repo: RepoId, revision: str | None, only: str | None) -> FoundById:
    copies = named_repo(settings, repo, revision, only)
    return FoundById([*copies], is_from_other_site=any(copy.site() != repo.registry for copy in copies))


KIND = StoreKind(
    _usual_places,
    _stores_at,
    client=RegistryClient(
        folder_for=folder_for,
        destination=ModelScopeDestination,
        find_by_id=_find_by_id,
        find_by_lock=locked_repo,
        find_in_hf_cache=beside_hf_cache,
        read_notes=from_modelscope,
        note_files=OLD_NOTES,
        partial_folders=(OLD_PARTIALS,),
        is_partial_name=lambda name: read_partial_name(name) is not None,
    ),
)

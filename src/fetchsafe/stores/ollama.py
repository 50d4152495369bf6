"""Ollama's folder of models as a kind of store. It has a manifest for each model, and blobs named by their SHA-256.

In order: reading the layout, finding partials and unused blobs, the destination, the stores, and `KIND`.
"""

import contextlib
import hashlib
import os
import re
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from fetchsafe.core.errors import UsageError
from fetchsafe.core.model import Digest, Entry, FileList, RepoId
from fetchsafe.core.units import MIB
from fetchsafe.formats.base import Problem
from fetchsafe.names.paths import STATE_FOLDER, is_litter
from fetchsafe.names.roles import role_of
from fetchsafe.runtime.settings import Settings
from fetchsafe.stores import disk, gate, leftovers, writers
from fetchsafe.stores.destination import BareDestination
from fetchsafe.stores.json_files import parse_json
from fetchsafe.stores.leftovers import ORPHAN, PARTIAL, Leftover, space_taken
from fetchsafe.stores.scan import Origin, Scan, StoreFault, Trust
from fetchsafe.stores.store import (
    IsCorrupt,
    Label,
    Listed,
    Statement,
    Store,
    StoreKind,
    ancestors,
    leftover_faults,
    place_in,
)

APP = "Ollama"
LARGEST_MANIFEST = 16 * MIB
BLOB = re.compile(r"sha256-([0-9a-f]{64})")

_HOST, _NAMESPACE = "registry.ollama.ai", "library"
_NAME = re.compile(r"(\w[\w.:-]*)/(\w[\w.-]*)/(\w[\w.-]*)/(\w[\w.-]*)", re.ASCII)
_PARTIAL = re.compile(r"(sha256-([0-9a-f]{64})-partial)(?:-\d+)?")
# A pull or a `create` writes its manifest last. Ollama itself leaves a blob alone for this many seconds.
_GRACE_SECONDS = 3600
_LINUX_SERVICE_FOLDER = "/usr/share/ollama/.ollama/models"


class ModelName(NamedTuple):
    """A model's full name, whose parts are its manifest's path below `manifests/`."""

    host: str
    namespace: str
    model: str
    tag: str

    @classmethod
    def parse(cls, path: str) -> "ModelName | None":
        match = _NAME.fullmatch(path)
        return cls(*match.groups()) if match and not is_litter(path) else None

    @property
    def repo(self) -> RepoId:
        return RepoId(f"{self.namespace}/{self.model}")

    def __str__(self) -> str:
        """As `ollama list` shows it."""
        return f"{self.host}/{self.repo.id}:{self.tag}".removeprefix(f"{_HOST}/{_NAMESPACE}/").removeprefix(f"{_HOST}/")


class UnknownManifestError(ValueError):
    """A manifest is valid JSON, in a form that a later Ollama may have written."""


def blob_folder(root: str) -> str:
    return disk.under(root, "blobs")


def blob_name(digest: Digest) -> str:
    return f"sha256-{digest.hex}"


def manifest_path(root: str, name: ModelName) -> str:
    return disk.under(root, "/".join(("manifests", *name)))


def model_names(root: str) -> list[ModelName]:
    """The names of all manifests. Like Ollama, it follows links to folders. Raises OSError."""
    paths = [""]
    for _ in ModelName._fields:
        paths = [f"{path}/{name}" for path in paths for name in disk.names_in(disk.under(root, f"manifests{path}"))]
    return [name for path in paths if (name := ModelName.parse(path[1:]))]


def is_root(folder: str) -> bool:
    """Whether this is Ollama's folder. Other programs have `blobs` and `manifests` too, so the contents decide."""
    if any(map(BLOB.match, disk.readable_names_in(blob_folder(folder)))):
        return True
    with contextlib.suppress(OSError):
        for name in model_names(folder):
            with contextlib.suppress(OSError, ValueError):
                return bool(read_manifest(folder, name))
    return False


def read_manifest(root: str, name: ModelName) -> FileList:
    """A manifest as a file list of blobs, whose commit is the id that `ollama list` shows. Raises ValueError."""
    data = disk.read_small(manifest_path(root, name), LARGEST_MANIFEST)
    if not data or not data.strip(b"\0"):
        raise ValueError("it is no file" if data is None else "it is empty, or all zeros")
    document, entries = parse_json(data), {}
    try:
        # A cloud model has no layers, and an old one may have no config.
        for layer in [*(document["layers"] or ()), *filter(lambda config: config["digest"], [document["config"]])]:
            digest, size = Digest.parse(layer["digest"]), layer["size"]
            if not digest.is_lfs or type(size) is not int or size < 0:
                raise ValueError(f"its layer {digest} is invalid")
            entries[blob_name(digest)] = Entry(blob_name(digest), size, digest)
    except (TypeError, KeyError):
        raise UnknownManifestError("it is in a form that fetchsafe does not know") from None
    return FileList(name.repo, hashlib.sha256(data).hexdigest(), entries)


def readable_manifests(root: str) -> dict[ModelName, FileList]:
    found = {}
    for name in model_names(root):
        with contextlib.suppress(OSError, ValueError):
            found[name] = read_manifest(root, name)
    return found


def are_all_manifests(root: str, names: Collection[ModelName]) -> bool:
    """Whether `names` covers every file that could be a manifest, so that a blob which none names is unused."""
    folder = disk.under(root, "manifests")
    if has_other_manifests(root) or not os.path.isdir(folder) or len(names) < len(model_names(root)):
        return False
    known = {"/".join(name) for name in names}
    return all(path in known or is_litter(path) for path, _ in disk.walk(folder))


def has_other_manifests(root: str) -> bool:
    """Whether there is a folder such as `manifests-v2`, which may name blobs too."""
    names = disk.names_in(root)
    return any(
        name.startswith("manifests") and name != "manifests" for name in names if os.path.isdir(disk.under(root, name))
    )


def partials_in(root: str) -> list[Leftover]:
    """The partials of abandoned pulls. Those that are still being written are left out."""
    pulls = defaultdict(list)
    for name in disk.names_in(blob_folder(root)):
        if match := _PARTIAL.fullmatch(name):
            pulls[match[1], match[2]].append(disk.under(root, f"blobs/{name}"))
    found = []
    for (name, key), paths in pulls.items():
        if not any(map(_is_in_use, paths)):
            data, *notes = paths  # a partial's own name sorts before those of its parts' notes
            is_wanted = not os.path.exists(disk.under(root, f"blobs/sha256-{key}"))
            is_resumable = is_wanted and bool(notes) and os.path.basename(data) == name
            relative, stat = f"blobs/{os.path.basename(data)}", disk.stat_of(data)
            found.append(Leftover(root, relative, PARTIAL, space_taken(data), key, (*notes,), stat, is_resumable))
    return found


def _is_in_use(path: str) -> bool:
    """Whether a pull may be writing this file. Its age counts, since the service's open files are hidden from us."""
    stat = disk.stat_of(path)
    return stat is None or not writers.is_at_rest(stat) or writers.is_open_for_writing(path, stat)


def orphans_in(root: str) -> list[Leftover]:
    """The blobs that no manifest names. Raises OSError if some models cannot be listed."""
    folder, manifests = blob_folder(root), readable_manifests(root)
    names = disk.names_in(folder)
    used = {os.path.realpath(disk.under(folder, name)) for manifest in manifests.values() for name in manifest.entries}
    paths = {name: disk.under(folder, name) for name in names if BLOB.fullmatch(name)}
    unused = {
        n: stat for n, path in paths.items() if os.path.realpath(path) not in used and (stat := disk.stat_of(path))
    }
    why = None
    if not are_all_manifests(root, manifests):
        why = "a manifest that cannot be read may name it"
    elif any(time.time() - stat.mtime_ns / 1e9 < _GRACE_SECONDS for stat in unused.values()) or writers.is_downloading(
        root
    ):
        why = "a download may be running"
    elif any(map(_PARTIAL.fullmatch, names)):
        why = "it may be a part of the unfinished pull"
    return [
        Leftover(root, f"blobs/{name}", ORPHAN, space_taken(paths[name]), stat=stat, kept_because=why)
        for name, stat in unused.items()
    ]


class OllamaDestination(BareDestination):
    """Receives the blobs of one manifest."""

    def __init__(self, root: str, repo: RepoId, commit: str) -> None:
        super().__init__(root, blob_folder(root), repo, commit)

    def put(self, verified: str, entry: Entry, home: str, proof: gate.Proof | None) -> str | None:
        # The Linux service has a user of its own, who must be able to read what root has added.
        if sys.platform != "win32" and (os.path.islink(home) or not os.path.isfile(home)):
            with contextlib.suppress(OSError):
                folder = os.stat(disk.nearest_folder(self.folder))
                os.chmod(verified, folder.st_mode & 0o666)
                os.chown(verified, folder.st_uid, folder.st_gid)
        return super().put(verified, entry, home, proof)


class _OllamaStore:
    """The part of `Store` that `OllamaModel` and `OllamaLeftovers` share."""

    cache_dir: str | None = None

    def __init__(self, root: str, only: str | None) -> None:
        self._root, self._only = disk.long_path(root), only

    def bytes_at_hand(self, entry: Entry) -> int:
        return leftovers.PartialBytes(self._root, None).of(entry)

    def destination(self, repo: RepoId, commit: str) -> OllamaDestination:
        return OllamaDestination(self._root, repo, commit)

    def _scan_of(self, names: Iterable[str], origin: Origin) -> Scan:
        state = disk.under(self._root, STATE_FOLDER)
        scan = Scan.of_names(blob_folder(self._root), names, origin, state, self._only)
        return replace(scan, is_content_addressed=True)


class OllamaModel(_OllamaStore):
    """A `Store` of the blobs that one manifest names, or of `only` one of them."""

    def __init__(self, root: str, name: ModelName, only: str | None = None, *, is_named: bool) -> None:
        super().__init__(root, only)
        self._name, self._flaws = name, list[StoreFault]()
        self.path, self.is_named = disk.plain_path(manifest_path(self._root, name)), is_named
        self.repo: RepoId | None = name.repo
        self.label: Label | None = Label(APP, str(name))

    def scan(self) -> list[Scan]:
        name, self._flaws = self._name, []
        try:
            manifest = read_manifest(self._root, name)
        except UnknownManifestError as error:
            self._flaws.append(StoreFault(".", Problem("unproven", f"its manifest: {error}"), "unchecked"))
            return []
        except ValueError as error:
            detail = f"its manifest cannot be read ({error}); only `ollama pull {name}` can write it again"
            self._flaws.append(StoreFault(".", Problem("corrupt-listing", detail), "damage"))
            return []
        selected, registry = frozenset(manifest.entries), f"ollama://{name.host}"
        origin = Origin(
            name.repo, manifest.commit, None, Trust.SAVED, file_list=manifest, selected=selected, source=registry
        )
        return [self._scan_of(manifest.entries, origin)]

    def faults(self, listed: Sequence[Listed], is_corrupt: IsCorrupt) -> list[StoreFault]:
        return self._flaws

    def format(self, manifest: FileList) -> str | None:
        """The quant, or else the format, that the manifest's config names."""
        with contextlib.suppress(OSError, ValueError, AttributeError, IndexError):
            path = disk.under(blob_folder(self._root), list(manifest.entries)[-1])
            config = parse_json(disk.read_small(path, MIB) or b"")
            names = (config.get(key) for key in ("file_type", "model_format"))
            return next((name for name in names if isinstance(name, str) and name not in ("", "unknown")), None)
        return None


class OllamaLeftovers(_OllamaStore):
    """A `Store` that reports what no model uses. With `only`, that blob is compared with its own name."""

    repo: RepoId | None = None
    label: Label | None = None

    def __init__(self, root: str, only: str | None = None) -> None:
        super().__init__(root, only)
        self.path, self.is_named = os.path.join(root, "blobs", only) if only else root, only is not None

    def scan(self) -> list[Scan]:
        if not (match := BLOB.fullmatch(self._only or "")):
            return []
        return [self._scan_of([match[0]], Origin(None, digests={match[0]: Digest("sha256", match[1])}))]

    def faults(self, listed: Sequence[Listed], is_corrupt: IsCorrupt) -> list[StoreFault]:
        if self._only:
            return []
        root = self._root
        found = leftover_faults([*orphans_in(root), *partials_in(root), *leftovers.leftovers_in(root, None)], ())
        if has_other_manifests(root):
            unknown = Problem("unproven", "it has manifests in a folder that fetchsafe does not know")
            found.append(StoreFault(".", unknown, "unchecked"))
        extra = Problem("extra", "not among Ollama's files, so not checked; verify it by its own path")
        others = disk.walk(root, skip=lambda name: name in ("blobs", "manifests", STATE_FOLDER))
        return found + [StoreFault(name, extra, "note") for name, _ in others if role_of(name) == "weights"]


def _usual_places(settings: Settings) -> list[str]:
    if named := place_in("OLLAMA_MODELS"):
        return [named]
    own = os.path.join(os.path.expanduser("~"), ".ollama", "models")
    return [own, _LINUX_SERVICE_FOLDER] if sys.platform == "linux" else [own]


def _stores_at(path: str, statement: Statement) -> list[Store] | None:
    is_plain = statement == Statement()
    # Other apps are often given a link to a blob.
    if not (found := _locate(path) or (is_plain and _locate(os.path.realpath(path)))):
        return None
    if not is_plain:
        raise UsageError("Ollama's manifests say what these files are", "drop --repo, --revision and --lock")
    root, below = found
    names: list[ModelName] = []
    with contextlib.suppress(OSError):  # OllamaLeftovers reports the error
        names = model_names(root)
    if not below[1:] or (below[0] == "manifests" and not names):
        return [*(OllamaModel(root, name, is_named=False) for name in names), OllamaLeftovers(root)]
    if below[0] == "manifests":
        chosen = [name for name in names if list(name[: len(below) - 1]) == below[1:]]
        return [OllamaModel(root, name, is_named=True) for name in chosen]
    blob, manifests = below[1], readable_manifests(root) if names else {}
    users = [name for name, manifest in manifests.items() if blob in manifest.entries]
    return [OllamaModel(root, name, blob, is_named=True) for name in users] or [OllamaLeftovers(root, blob)]


def _locate(path: str) -> tuple[str, list[str]] | None:
    """Ollama's folder at or above a path, and the parts of the path below it."""
    for root, below in ancestors(os.path.join(path, "models") if os.path.basename(path) == ".ollama" else path):
        if below[:1] in ([], ["blobs"], ["manifests"]) and is_root(root):
            return root, below
    return None


def _in_root(find: Callable[[str], list[Leftover]], folder: str) -> list[Leftover]:
    found = _locate(folder)
    return find(disk.long_path(found[0])) if found else []


def _files_by_digest(place: str) -> Iterator[tuple[str, str]]:
    folder = blob_folder(disk.long_path(place))
    matches = map(BLOB.fullmatch, disk.readable_names_in(folder))
    return ((match[1], disk.under(folder, match[0])) for match in matches if match)


KIND = StoreKind(
    _usual_places, _stores_at, _files_by_digest, partial(_in_root, partials_in), partial(_in_root, orphans_in)
)

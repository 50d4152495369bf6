"""llama.cpp's cache up to March 2026 as a kind of store: files named `org_repo_file`, and a manifest for each model."""

import contextlib
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from fetchsafe.core.model import Digest, Entry, RepoId
from fetchsafe.core.units import MIB
from fetchsafe.names.paths import STATE_FOLDER, is_safe
from fetchsafe.names.quants import is_model_gguf
from fetchsafe.names.reference import is_repo_id
from fetchsafe.names.roles import role_of
from fetchsafe.names.shards import series_of
from fetchsafe.runtime.settings import HUB, Settings
from fetchsafe.stores import disk, gate, leftovers
from fetchsafe.stores.destination import BareDestination
from fetchsafe.stores.folder import Folder
from fetchsafe.stores.hf_cache import kind as hf_cache
from fetchsafe.stores.hf_cache.kind import whole_cache
from fetchsafe.stores.hf_cache.layout import cached_repos, is_cached_repo
from fetchsafe.stores.json_files import load_json
from fetchsafe.stores.scan import Origin, Scan, StoreFault
from fetchsafe.stores.state.partial import partials_in
from fetchsafe.stores.store import IsCorrupt, Label, Listed, Statement, Store, StoreKind, place_in

# The first releases wrote `org_repo`. Few owners have an underscore in their name.
_NAME = re.compile(r"manifest=(?:([^=]+)=|([^=_]+)_)([^=]+)=([^=]+)\.json")


class LlamaManifest(NamedTuple):
    """What `-hf org/repo:tag` asked for. Of a split model, the manifest has only the first shard."""

    repo: RepoId
    tag: str
    entries: tuple[Entry, ...]
    path: str

    def local_name(self, path: str) -> str:
        """The name that llama.cpp saves one of the repo's files under."""
        return f"{self.repo.id}/{path}".replace("/", "_")

    def shards_among(self, names: Iterable[str]) -> list[str]:
        """Those of the names that are shards of this model."""
        series = series_of(self.local_name(self.entries[0].path))
        return sorted(name for name in names if series and series_of(name) == series)


def has_manifests(folder: str) -> bool:
    return any(map(_NAME.fullmatch, disk.readable_names_in(folder)))


def manifests_in(folder: str) -> list[LlamaManifest]:
    """The readable manifests, the newest first. The files of any other are checked as loose files."""
    found = []
    for match in filter(None, map(_NAME.fullmatch, disk.readable_names_in(folder))):
        path, repo = disk.under(folder, match[0]), RepoId(f"{match[1] or match[2]}/{match[3]}")
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            document = load_json(path, MIB)
            files = [document["ggufFile"], *filter(None, [document.get("mmprojFile")])]
            entries = tuple(
                Entry(f["rfilename"], f["lfs"]["size"], Digest.of(f["lfs"]["sha256"], lfs=True)) for f in files
            )
            if is_repo_id(repo.id) and all(is_safe(e.path) and type(e.size) is int and e.size >= 0 for e in entries):
                found.append((os.path.getmtime(path), LlamaManifest(repo, match[4], entries, path)))
    return [manifest for _, manifest in sorted(found, key=lambda pair: -pair[0])]


class LlamaDestination(BareDestination):
    """Receives a later version of one manifest's model, and brings llama.cpp's notes up to date."""

    def __init__(self, root: str, manifest: LlamaManifest, commit: str) -> None:
        super().__init__(root, root, manifest.repo, commit)
        self._manifest = manifest
        self._linked: dict[str, Entry] = {}

    def visible(self, entry: Entry) -> str:
        return disk.under(self.folder, self._manifest.local_name(entry.path))

    def stamp_key(self, entry: Entry, path: str) -> str:
        return self._manifest.local_name(entry.path)

    def link(self, entry: Entry, *, in_place: bool) -> None:
        """llama.cpp fetches a file again unless it has noted the server's ETag, which on the Hub is the Xet hash."""
        self._linked[entry.path] = entry
        if not in_place and entry.xet_hash:
            self._rewrite(self.visible(entry) + ".etag", f'"{entry.xet_hash}"')

    def finish(self, revisions: Iterable[str]) -> None:
        """Several quants may share a projector, so each manifest that names one of the files is rewritten."""
        super().finish(revisions)
        first_shard = min(filter(is_model_gguf, self._linked), default="")
        for manifest in (each for each in reversed(manifests_in(self.root)) if each.repo == self.repo):
            document, changes = load_json(manifest.path, MIB), {}
            for key, old in zip(("ggufFile", "mmprojFile"), manifest.entries, strict=False):
                is_own_model = manifest.path == self._manifest.path and key == "ggufFile"
                new = self._linked.get(old.path) or self._linked.get(first_shard if is_own_model else "")
                if new and new[:3] != old[:3]:
                    lfs = document[key]["lfs"] | {"sha256": new.digest.hex, "size": new.size}
                    changes[key] = {"rfilename": new.path, "blobId": new.pointer_id, "size": new.size, "lfs": lfs}
            if changes:
                self._rewrite(manifest.path, json.dumps(document | changes))

    def _rewrite(self, path: str, text: str) -> None:
        proof = gate.Examined(disk.stat_of(path), "carried-over")
        gate.write_whole(path, text.encode("ascii"), self.state, durable=True, proof=proof)


class LlamaModel:
    """A `Store` of the files called `names`, which belong to one manifest."""

    cache_dir: str | None = None

    def __init__(self, root: str, manifest: LlamaManifest, names: list[str], only: str | None) -> None:
        self._root, self._manifest, self._names, self._only = root, manifest, names, only
        self.path, self.is_named = disk.plain_path(disk.under(root, only or names[0])), only is not None
        self.repo: RepoId | None = manifest.repo
        self.label: Label | None = Label("llama.cpp", f"{manifest.repo}:{manifest.tag}")

    def scan(self) -> list[Scan]:
        manifest = self._manifest
        renamed = {name: e for e in manifest.entries if (name := manifest.local_name(e.path)) in self._names}
        origin = Origin(manifest.repo, renamed=renamed)
        names = {*self._names, *manifest.shards_among(disk.names_in(self._root))}  # a repair may have added one
        return [Scan.of_names(self._root, sorted(names), origin, disk.under(self._root, STATE_FOLDER), self._only)]

    def faults(self, listed: Sequence[Listed], is_corrupt: IsCorrupt) -> list[StoreFault]:
        return []

    def bytes_at_hand(self, entry: Entry) -> int:
        return leftovers.PartialBytes(self._root, None).of(entry)

    def destination(self, repo: RepoId, commit: str) -> BareDestination:
        return BareDestination(self._root, self._root, repo, commit)

    def destination_for_update(self, commit: str) -> LlamaDestination:
        return LlamaDestination(self._root, self._manifest, commit)

    def path_in_repo(self, name: str) -> str:
        """The repo's name for one of the model's files. Shards lie in the first one's folder."""
        listed = {self._manifest.local_name(entry.path): entry.path for entry in self._manifest.entries}
        folder = "".join(self._manifest.entries[0].path.rpartition("/")[:2])
        return listed.get(name) or folder + name.removeprefix(self._manifest.local_name(folder))


def _usual_places(settings: Settings) -> list[str]:
    home, system = os.path.expanduser("~"), str(sys.platform)
    caches = {"win32": place_in("LOCALAPPDATA"), "darwin": os.path.join(home, "Library", "Caches")}
    cache = caches.get(system, place_in("XDG_CACHE_HOME")) or os.path.join(home, ".cache")
    return [*filter(None, [place_in("LLAMA_CACHE")]), os.path.join(cache, "llama.cpp")]


def _stores_at(path: str, statement: Statement) -> list[Store] | None:
    folder, only = (path, None) if os.path.isdir(path) else os.path.split(path)
    if statement != Statement() or not has_manifests(folder):
        return None
    root, stores = disk.long_path(folder), list[Store]()
    left, begun = set(disk.names_in(root)), partials_in(disk.under(root, f"{STATE_FOLDER}/partial"))
    for manifest in manifests_in(root):
        # A manifest outlives a model that was deleted, so an absent file is missed only if a repair has taken it over.
        left |= {manifest.local_name(entry.path) for entry in manifest.entries if entry.digest.hex in begun}
        listed = [manifest.local_name(entry.path) for entry in manifest.entries]
        shards = manifest.shards_among(left)
        names = [*dict.fromkeys([*([listed[0], *shards] if shards else []), *filter(left.__contains__, listed)])]
        left -= set(names)
        if names and only in (None, *names):
            stores.append(LlamaModel(root, manifest, names, only))
    if only:
        return stores or None
    stores += [Folder(folder, name, HUB, is_one_model=True) for name in sorted(left) if _may_be_a_model(root, name)]
    return stores + (whole_cache(folder, statement) if cached_repos(folder) else [])


def _may_be_a_model(root: str, name: str) -> bool:
    """Whether a file or a subfolder that no manifest names holds weights."""
    path = disk.under(root, name)
    if not os.path.isdir(path):
        return role_of(name) == "weights"
    return (
        not is_cached_repo(path)
        and not name.startswith(".")
        and any(role_of(n) == "weights" for n, _ in disk.walk(path))
    )


def _files_by_digest(place: str) -> Iterator[tuple[str, str]]:
    yield from hf_cache.files_by_digest(place)
    for manifest in manifests_in(root := disk.long_path(place)):
        yield from ((entry.digest.hex, disk.under(root, manifest.local_name(entry.path))) for entry in manifest.entries)


KIND = StoreKind(_usual_places, _stores_at, _files_by_digest, app="llama.cpp")

"""Where things are in Ollama's folder, and what a manifest says."""

import contextlib
import hashlib
import os
import re
from collections.abc import Collection
from typing import NamedTuple

from fetchsafe.core.model import Digest, Entry, Manifest, RepoId
from fetchsafe.core.units import MIB
from fetchsafe.names.paths import is_litter
from fetchsafe.stores import disk
from fetchsafe.stores.json_files import parse_json

APP = "Ollama"
LARGEST_MANIFEST = 16 * MIB
BLOB = re.compile(r"sha256-([0-9a-f]{64})")

_HOST, _NAMESPACE = "registry.ollama.ai", "library"
_NAME = re.compile(r"(\w[\w.:-]*)/(\w[\w.-]*)/(\w[\w.-]*)/(\w[\w.-]*)", re.ASCII)


class ModelName(NamedTuple):
    """A manifest's path below `manifests/`."""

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
    """Sound JSON, in a form that a later Ollama may have written."""


def blob_folder(root: str) -> str:
    return disk.under(root, "blobs")


def blob_name(digest: Digest) -> str:
    return f"sha256-{digest.hex}"


def manifest_path(root: str, name: ModelName) -> str:
    return disk.under(root, "/".join(("manifests", *name)))


def model_names(root: str) -> list[ModelName]:
    """Like Ollama, this follows links to folders. Raises OSError if a folder cannot be listed."""
    paths = [""]
    for _ in ModelName._fields:
        paths = [f"{path}/{name}" for path in paths for name in disk.names_in(disk.under(root, f"manifests{path}"))]
    return [name for path in paths if (name := ModelName.parse(path[1:]))]


def is_root(folder: str) -> bool:
    """Other programs have folders called `blobs` and `manifests` too, so their contents decide."""
    if any(map(BLOB.match, disk.readable_names_in(blob_folder(folder)))):
        return True
    with contextlib.suppress(OSError):
        for name in model_names(folder):
            with contextlib.suppress(OSError, ValueError):
                return bool(read_manifest(folder, name))
    return False


def read_manifest(root: str, name: ModelName) -> Manifest:
    """Its files go by their blobs' names, and its commit is the id that `ollama list` shows. Raises ValueError."""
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
    return Manifest(name.repo, hashlib.sha256(data).hexdigest(), entries)


def readable_manifests(root: str) -> dict[ModelName, Manifest]:
    found = {}
    for name in model_names(root):
        with contextlib.suppress(OSError, ValueError):
            found[name] = read_manifest(root, name)
    return found


def are_all_manifests(root: str, names: Collection[ModelName]) -> bool:
    """Whether no other file could be a manifest: an unreadable one, or one under a name that we do not expect."""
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

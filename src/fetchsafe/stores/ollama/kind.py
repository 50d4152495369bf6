"""Where Ollama keeps its models, and which of them a path names."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial

from fetchsafe.core.errors import UsageError
from fetchsafe.runtime.settings import Settings
from fetchsafe.stores import disk
from fetchsafe.stores.leftovers import Leftover
from fetchsafe.stores.ollama import layout
from fetchsafe.stores.ollama.leftovers import orphans_in, partials_in
from fetchsafe.stores.ollama.store import OllamaModel, Remainder
from fetchsafe.stores.store import Statement, Store, StoreKind, ancestors, place_in

_OF_THE_SERVICE = "/usr/share/ollama/.ollama/models"


def _usual_places(settings: Settings) -> list[str]:
    if named := place_in("OLLAMA_MODELS"):
        return [named]
    own = os.path.join(os.path.expanduser("~"), ".ollama", "models")
    return [own, _OF_THE_SERVICE] if sys.platform == "linux" else [own]


def _stores_at(path: str, statement: Statement) -> list[Store] | None:
    is_plain = statement == Statement()
    # Other apps are often given a link to a blob.
    if not (found := _locate(path) or (is_plain and _locate(os.path.realpath(path)))):
        return None
    if not is_plain:
        raise UsageError("Ollama's manifests say what these files are", "drop --repo, --revision and --lock")
    root, below = found
    names: list[layout.ModelName] = []
    with contextlib.suppress(OSError):  # the remainder reports that
        names = layout.model_names(root)
    if not below[1:] or (below[0] == "manifests" and not names):
        return [*(OllamaModel(root, name, is_named=False) for name in names), Remainder(root)]
    if below[0] == "manifests":
        chosen = [name for name in names if list(name[: len(below) - 1]) == below[1:]]
        return [OllamaModel(root, name, is_named=True) for name in chosen]
    blob, manifests = below[1], layout.readable_manifests(root) if names else {}
    users = [name for name, manifest in manifests.items() if blob in manifest.entries]
    return [OllamaModel(root, name, blob, is_named=True) for name in users] or [Remainder(root, blob)]


def _locate(path: str) -> tuple[str, list[str]] | None:
    """The folder that has `blobs/` and `manifests/`, and the way from there to the path."""
    for root, below in ancestors(os.path.join(path, "models") if os.path.basename(path) == ".ollama" else path):
        if below[:1] in ([], ["blobs"], ["manifests"]) and layout.is_root(root):
            return root, below
    return None


def _in_root(find: Callable[[str], list[Leftover]], folder: str) -> list[Leftover]:
    found = _locate(folder)
    return find(disk.long_path(found[0])) if found else []


def _files_by_digest(place: str) -> Iterator[tuple[str, str]]:
    folder = layout.blob_folder(disk.long_path(place))
    matches = map(layout.BLOB.fullmatch, disk.readable_names_in(folder))
    return ((match[1], disk.under(folder, match[0])) for match in matches if match)


KIND = StoreKind(
    _usual_places, _stores_at, _files_by_digest, partial(_in_root, partials_in), partial(_in_root, orphans_in)
)

"""Where llama.cpp keeps its models, and which of them a path names."""

import os
import sys
from collections.abc import Iterator

from fetchsafe.names.paths import STATE_FOLDER
from fetchsafe.names.roles import role_of
from fetchsafe.runtime.settings import HUB, Settings
from fetchsafe.stores import disk
from fetchsafe.stores.folder.store import Folder
from fetchsafe.stores.hf_cache import kind as hf_cache
from fetchsafe.stores.hf_cache.layout import cached_repos, is_cached_repo
from fetchsafe.stores.hf_cache.paths import whole_cache
from fetchsafe.stores.llama_cpp.manifests import downloads_in, has_manifests
from fetchsafe.stores.llama_cpp.store import FlatModel
from fetchsafe.stores.state.partial import partials_in
from fetchsafe.stores.store import Statement, Store, StoreKind, place_in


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
    for download in downloads_in(root):
        # A manifest outlives a model that was deleted, so an absent file is missed only if a repair has taken it over.
        left |= {download.local_name(entry.path) for entry in download.entries if entry.digest.hex in begun}
        listed = [download.local_name(entry.path) for entry in download.entries]
        shards = download.shards_among(left)
        names = [*dict.fromkeys([*([listed[0], *shards] if shards else []), *filter(left.__contains__, listed)])]
        left -= set(names)
        if names and only in (None, *names):
            stores.append(FlatModel(root, download, names, only))
    if only:
        return stores or None
    stores += [Folder(folder, name, HUB, is_one_model=True) for name in sorted(left) if _may_be_a_model(root, name)]
    return stores + (whole_cache(folder, statement) if cached_repos(folder) else [])


def _may_be_a_model(root: str, name: str) -> bool:
    """Of what no manifest names."""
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
    for download in downloads_in(root := disk.long_path(place)):
        yield from ((entry.digest.hex, disk.under(root, download.local_name(entry.path))) for entry in download.entries)


KIND = StoreKind(_usual_places, _stores_at, _files_by_digest)

"""The cache, as a kind of store."""

from collections.abc import Iterator

from fetchsafe.core.model import RepoId
from fetchsafe.stores import disk
from fetchsafe.stores.hf_cache.orphans import orphans_in
from fetchsafe.stores.hf_cache.paths import stores_at
from fetchsafe.stores.store import StoreKind


def files_by_digest(cache_dir: str) -> Iterator[tuple[str, str]]:
    for name in filter(RepoId.from_cache_folder, disk.readable_names_in(cache := disk.long_path(cache_dir))):
        blobs = disk.under(cache, f"{name}/blobs")
        yield from ((blob, disk.under(blobs, blob)) for blob in disk.readable_names_in(blobs))


KIND = StoreKind(lambda settings: [settings.cache_dir], stores_at, files_by_digest, orphans=orphans_in)

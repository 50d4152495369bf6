"""Payloads in the cache's cross-repo store that no snapshot reaches. hf would link one on its size alone."""

import os
from functools import partial

from fetchsafe.check.hashes import Wanted
from fetchsafe.check.place import Place
from fetchsafe.core.model import is_hash
from fetchsafe.core.report import Finding
from fetchsafe.core.units import human_size
from fetchsafe.ops.session import Session
from fetchsafe.stores import disk
from fetchsafe.stores.cache import CacheStore
from fetchsafe.stores.disk import Stat


class SharedStore:
    def __init__(self, cache_dir: str) -> None:
        self._cache_dir = cache_dir
        self._payloads: dict[str, tuple[str, Stat]] = {}
        for name, item in disk.walk(disk.under(disk.long_path(cache_dir), "blobs")):
            if is_hash(item.name) and (stat := disk.stat_of(item.path)):
                self._payloads[item.name] = f"blobs/{name}", stat
        self._reached: set[Stat] = set()
        self._known: dict[str, tuple[Wanted, CacheStore]] = {}

    def learn_from(self, place: Place) -> None:
        for subject in place.subjects if self._payloads else []:
            self._reached.update(subject.files.values())
            manifest = subject.manifest
            for entry in manifest.entries.values() if manifest else []:
                if manifest and entry.xet_hash in self._payloads and entry.xet_hash:
                    name, stat = self._payloads[entry.xet_hash]
                    store = CacheStore(self._cache_dir, manifest.repo, manifest.commit)
                    self._known[entry.xet_hash] = Wanted(disk.under(store.cache_dir, name), stat, entry), store

    def unreached(self, session: Session, *, quick: bool) -> Place:
        place = Place(self._cache_dir)
        for key, (name, stat) in self._payloads.items():
            if stat in self._reached:
                continue
            wanted, store = self._known.get(key, (None, None))
            if wanted and store and (stat.size != wanted.entry.size or not (quick or session.hashes.matches(wanted))):
                detail = f"the shared copy of {wanted.entry.path} is corrupt, and hf would link it again"
                finding = Finding(name, "bad-shared-blob", "damage", detail, store.repo.id, store.repo.type)
                place.add(finding, partial(_retire, store, wanted))
            else:
                detail = f"{human_size(stat.size)} that no snapshot uses"
                place.add(Finding(name, "orphan-blob", "note", detail, folder=self._cache_dir, size=stat.size))
        return place


def _retire(store: CacheStore, wanted: Wanted) -> None:
    if disk.stat_of(wanted.path) == wanted.stat:
        store.set_aside(wanted.path, wanted.entry.path)
        if not os.path.exists(blob := store.blob(wanted.entry)):
            disk.remove(blob)  # a link to what has just gone

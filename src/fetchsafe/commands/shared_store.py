"""Payloads in the cache's cross-repo store that no snapshot reaches. hf would link one on its size alone."""

import os
from dataclasses import replace
from functools import partial

from fetchsafe.check.hashes import Wanted
from fetchsafe.check.place import Place
from fetchsafe.check.structure import unreadable
from fetchsafe.commands.session import Session
from fetchsafe.core.model import Entry, Manifest, is_hash
from fetchsafe.core.units import human_size
from fetchsafe.stores import disk, gate
from fetchsafe.stores.disk import Stat
from fetchsafe.stores.hf_cache.destination import CacheDestination


class SharedStore:
    def __init__(self, cache_dir: str) -> None:
        self._cache_dir, self._root = cache_dir, disk.long_path(cache_dir)
        self._unreached: dict[str, tuple[str, Stat]] = {}
        self._known: dict[str, tuple[Entry, Manifest]] = {}
        self._unreadable: OSError | None = None
        try:
            for name, item in disk.walk(disk.under(self._root, "blobs")):
                if is_hash(item.name) and (stat := disk.stat_of(item.path)):
                    self._unreached[item.name] = f"blobs/{name}", stat
        except OSError as error:
            self._unreadable = error
        self._keys = {stat: key for key, (_, stat) in self._unreached.items()}

    def learn_from(self, place: Place) -> None:
        for subject in place.subjects if self._unreached else []:
            for stat in subject.files.values():
                self._unreached.pop(self._keys.get(stat, ""), None)
            if manifest := subject.manifest:
                for entry in manifest.entries.values():
                    if entry.xet_hash and entry.xet_hash in self._unreached:
                        self._known[entry.xet_hash] = entry, replace(manifest, entries={})

    def unreached(self, session: Session, *, quick: bool) -> Place:
        place = Place(self._cache_dir)
        if self._unreadable:
            problem = unreadable(self._unreadable)
            place.add(place.finding("blobs", problem.kind, "unchecked", problem.detail))
        for key, (name, stat) in self._unreached.items():
            path = disk.under(self._root, name)
            if not os.path.lexists(path):
                continue
            entry, manifest = self._known.get(key, (None, None))
            if entry and manifest and _is_corrupt(session, wanted := Wanted(path, stat, entry), quick=quick):
                detail = f"the shared copy of {entry.path} is corrupt, and hf would link it again"
                finding = place.finding(name, "bad-shared-blob", "damage", detail)
                finding = replace(finding, repo=manifest.repo.id, repo_type=manifest.repo.type, bytes_to_fetch=0)
                place.add(
                    finding, partial(_retire, CacheDestination(self._cache_dir, manifest.repo, manifest.commit), wanted)
                )
            else:
                detail = f"{human_size(stat.size)} that no snapshot uses"
                place.add(place.finding(name, "orphan-blob", "note", detail, stat.size))
        return place


def _is_corrupt(session: Session, wanted: Wanted, *, quick: bool) -> bool:
    if wanted.stat.size != wanted.entry.size:
        return True
    return not (quick or session.hashes.matches(wanted) or session.hashes.of(wanted).error)


def _retire(store: CacheDestination, wanted: Wanted) -> str | None:
    """Nothing needs these bytes, so none are fetched: it is enough that hf cannot find the bad ones."""
    if disk.stat_of(wanted.path) != wanted.stat:
        return None
    aside = store.set_aside(wanted.path, wanted.entry.path)
    if not os.path.exists(blob := store.blob(wanted.entry)):
        gate.give_up(blob, gate.is_link)  # a link to what has just gone
    return aside

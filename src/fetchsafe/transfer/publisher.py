"""Giving verified bytes their final names. Nothing else in fetchsafe writes under one."""

import os
from collections.abc import Callable

from fetchsafe.core.errors import DiskError
from fetchsafe.stores import disk
from fetchsafe.stores.aside import is_expendable
from fetchsafe.stores.destination import Store
from fetchsafe.stores.hashing import hash_file
from fetchsafe.stores.state.partial import Partial
from fetchsafe.transfer.flight import Flight
from fetchsafe.transfer.task import Need, Task


def keep_adopted(store: Store, task: Task, partial: Partial, check: Callable[[], None]) -> None:
    """If the partial was the user's file, set that aside. Call before its bytes are given up."""
    if adoption := partial.journal.adoption:
        aside = store.aside_path(task.entry.path)
        partial.restore_adopted(aside, min(adoption.length, partial.size), check)
        task.needs[0].moved_to = disk.plain_path(aside)


class Publisher:
    def __init__(self, store: Store, check: Callable[[], None]) -> None:
        self._store, self._check = store, check

    def publish(self, flight: Flight) -> None:
        """Call with the partial synced and its digest confirmed."""
        entry, partial = flight.task.entry, flight.partial
        had_journal = partial.journal.is_on_disk
        partial.close()  # Windows cannot rename an open file
        self._store.stamps.add_block_sums(entry.digest, flight.hash.block_sums)
        *others, last = [need for need in flight.task.needs if not need.met]
        for need in others:
            self._place_copy(partial, need)
        self._place(partial.name.data, last)
        if had_journal:
            disk.remove(partial.name.journal)

    def _place_copy(self, verified: Partial, need: Need) -> None:
        entry = need.entries[0]
        copy = verified.name._replace(id=os.urandom(4).hex())
        try:
            with disk.File(verified.name.data) as source, disk.File(copy.data, new=True) as file:
                file.copy_from(source, 0, entry.size, self._check)
                file.sync()
            if hash_file(copy.data, entry.digest, entry.size, lambda _: self._check()).result() != entry.digest.hex:
                raise DiskError(f"a fresh copy of {entry.path} reads back wrong", "test the disk and the memory")
            self._place(copy.data, need)
        finally:
            copy.remove()

    def _place(self, verified: str, need: Need) -> None:
        store, entry = self._store, need.entries[0]
        store.require_inside(os.path.dirname(need.home))
        written = os.stat(verified)
        self._make_way(verified, need)
        store.put(verified, need.home)
        stat = disk.stat_of(need.home)
        # Another program may have replaced or changed it already, and that one must not get our stamp.
        if stat and (stat.size, stat.mtime_ns, stat.inode) == (entry.size, written.st_mtime_ns, written.st_ino):
            store.stamps.add(store.stamp_key(entry, need.home), entry.digest, stat)
            need.published = stat
        for named in need.entries:
            store.link(named, in_place=False)
        need.met = True

    def _make_way(self, verified: str, need: Need) -> None:
        store, name = self._store, need.entries[0].path
        if not os.path.lexists(need.home):
            need.moved_to = store.clear_parents(need.entries[0]) or need.moved_to
        elif os.path.islink(need.home):
            return  # only the link is replaced; what it points to stays as it is
        elif (stat := disk.stat_of(need.home)) is None:
            need.moved_to = store.set_aside(need.home, name)
        elif not (need.expendable and stat == need.seen):
            try:
                with disk.File(need.home) as old, disk.File(verified) as new:
                    expendable = is_expendable(old, name, new, self._check)
            except OSError:
                expendable = False
            if not expendable and os.path.lexists(need.home):
                need.moved_to = store.set_aside(need.home, name, keep_name=True)

"""Giving verified bytes their final names. Nothing else in fetchsafe writes under one."""

import contextlib
import os
from collections.abc import Callable

from fetchsafe.core.errors import DiskError
from fetchsafe.stores import disk, gate
from fetchsafe.stores.aside import is_expendable
from fetchsafe.stores.destination import Destination
from fetchsafe.stores.hashing import hash_file
from fetchsafe.stores.state.partial import Partial
from fetchsafe.transfer.open_task import OpenTask
from fetchsafe.transfer.task import Need, Task


def keep_adopted(destination: Destination, task: Task, partial: Partial, check: Callable[[], None]) -> None:
    """If the partial was the user's file, set that aside. Call before its bytes are given up."""
    if adoption := partial.journal.adoption:
        aside = destination.aside_path(task.entry.path)
        partial.restore_adopted(aside, min(adoption.length, partial.size), check)
        task.needs[0].moved_to = disk.plain_path(aside)


class Publisher:
    """Renames and links verified files."""

    def __init__(self, destination: Destination, check: Callable[[], None]) -> None:
        self._destination, self._check = destination, check

    def publish(self, file: OpenTask) -> None:
        """Call with the partial synced and its digest confirmed."""
        entry, partial = file.task.entry, file.partial
        had_journal = partial.journal.is_on_disk
        partial.close()  # Windows cannot rename an open file
        self._destination.stamps.add_block_sums(entry.digest, file.hash.block_sums)
        *others, last = [need for need in file.task.needs if not need.met]
        for need in others:
            self._place_copy(partial, need)
        self._place(partial.name.data, last)
        if had_journal:
            gate.give_up(partial.name.journal, gate.is_bookkeeping)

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
        destination, entry = self._destination, need.entries[0]
        written = os.stat(verified)

        def is_no_ones_work(path: str) -> bool:
            proof = self._proof(verified, need)
            return proof is not None and proof(path)

        need.moved_to = destination.put(verified, entry, need.home, is_no_ones_work) or need.moved_to
        stat = disk.stat_of(need.home)
        # Another program may have replaced or changed it already, and that one must not get our stamp.
        if stat and (stat.size, stat.mtime_ns, stat.inode) == (entry.size, written.st_mtime_ns, written.st_ino):
            destination.stamp(entry, need.home, stat)
            need.published = stat
        for named in need.entries:
            destination.link(named, in_place=False)
        need.met = True

    def _proof(self, verified: str, need: Need) -> gate.Proof | None:
        """That what is in the way is no one's work."""
        if os.path.islink(need.home):
            return gate.is_link
        with contextlib.suppress(OSError):
            if (stat := disk.stat_of(need.home)) is None:
                return None
            if need.expendable and stat == need.seen:
                return gate.Examined(stat, "earlier-version")
            with disk.File(need.home) as old, disk.File(verified) as new:
                if is_expendable(old, need.entries[0].path, new, self._check):
                    return gate.Examined(stat, "spoilt-copy")
        return None

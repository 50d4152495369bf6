"""Opening a task: agree with other processes on who does it, and gather the bytes that are already here."""

import contextlib
import time
from collections.abc import Callable

from fetchsafe.core.ranges import RangeSet
from fetchsafe.runtime.monitor import Monitor
from fetchsafe.runtime.tuning import Tuning
from fetchsafe.stores import disk, hf_lock
from fetchsafe.stores.destination import Destination
from fetchsafe.stores.hashing import hash_file
from fetchsafe.stores.state.claims import Claims
from fetchsafe.stores.state.journal import Adoption
from fetchsafe.stores.state.partial import Partial, PartName, partials_in
from fetchsafe.transfer.hf_watch import LOCK_HOLDER, HfWatch
from fetchsafe.transfer.open_task import OpenTask
from fetchsafe.transfer.publisher import keep_adopted
from fetchsafe.transfer.task import Need, Seed, Task

_LISTING_AGE = 1.0


class Busy(Exception):
    """Another process is fetching this file. The argument says who."""


class Opener:
    """Claims tasks and opens their partials, from any thread."""

    def __init__(self, destination: Destination, tuning: Tuning, monitor: Monitor, check: Callable[[], None]) -> None:
        self.claims = Claims(destination.partials, tuning)
        self._destination, self._check = destination, check
        self._partials: dict[str, list[PartName]] = {}
        self._listed_at = float("-inf")
        self._contested: set[str] = set()
        self._hf = HfWatch(destination, monitor, tuning.hf_idle_limit)

    def open(self, task: Task) -> OpenTask | None:
        """None if another process has finished the task meanwhile."""
        key = task.entry.digest.hex
        with contextlib.ExitStack() as holding:
            if holder := self.claims.take(key):
                self._contested.add(key)
                raise Busy(holder.label)
            holding.callback(self.claims.release, key)
            if unlock := hf_lock.try_lock(self._destination.hf_lock_path(task.entry)):
                holding.callback(unlock)
            elif key not in self.claims.taken_over and self._hf.is_working_on(task.entry):
                raise Busy(LOCK_HOLDER)  # even if the bytes are here: hf has yet to delete the link and make its own

            for need in task.needs:
                if not need.met and self._has_appeared(need):
                    task.seeds.insert(0, Seed(need.home, RangeSet([(0, task.entry.size)])))
            if all(need.met for need in task.needs):
                return None

            partial = Partial(self._destination.partials, key, task.entry.size, self.claims.owner)
            try:
                self._gather(task, partial)
            except BaseException:
                partial.shelve()
                raise
            return OpenTask(task, partial, holding.pop_all().close)

    def _gather(self, task: Task, partial: Partial) -> None:
        earlier = self._earlier_partials(task.entry.digest.hex)
        partial.resume(earlier, self._check)
        if task.from_scratch and earlier:
            keep_adopted(self._destination, task, partial, self._check)
            partial.forget(partial.held())
        if any(seed.is_proven for seed in task.seeds) and not partial.journal.adoption:
            partial.forget(partial.journal.seeded())  # an earlier run's guesses would keep the right bytes out
        for seed in task.seeds:
            length = (disk.stat_of(seed.path) or (0,))[0]
            adoption = Adoption(task.entry.path, length) if seed.users_own else None
            if not (seed.adopt and partial.adopt(seed.path, seed.spans, adoption)):
                partial.seed(seed.path, seed.spans, self._check)
        partial.create()

    def _earlier_partials(self, key: str) -> list[PartName]:
        contested = key in self._contested or key in self.claims.taken_over
        if contested or key in self._partials or time.monotonic() - self._listed_at > _LISTING_AGE:
            listing = partials_in(self._destination.partials)
            self._partials, self._listed_at = listing, time.monotonic()
            return listing.get(key, [])
        return []

    def _has_appeared(self, need: Need) -> bool:
        destination, entry = self._destination, need.entries[0]
        stat = disk.stat_of(need.home)
        if stat == need.seen:
            return False
        need.seen, need.expendable = stat, False
        if stat is None or stat.size != entry.size:
            return False
        destination.stamps.refresh()
        if not destination.is_unchanged(entry, need.home, stat):
            found = hash_file(need.home, entry.digest, entry.size, lambda _: self._check())
            if found.result() != entry.digest.hex or disk.stat_of(need.home) != stat:
                return False
            destination.stamp(entry, need.home, stat)
            destination.stamps.add_block_sums(entry.digest, found.block_sums)
        for named in need.entries:
            destination.link(named, in_place=False)
        need.met = need.shared = True
        return True

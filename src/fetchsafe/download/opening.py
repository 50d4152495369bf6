"""Opens a task: agrees with other processes on who does it, and gathers the bytes that are already here."""

import contextlib
import time
from collections.abc import Callable

from fetchsafe.core.errors import DiskError
from fetchsafe.core.ranges import RangeSet
from fetchsafe.download.comparing import Comparison
from fetchsafe.download.overlay import Overlay
from fetchsafe.download.publisher import Publisher, keep_adopted
from fetchsafe.download.task import CHANGED_MEANWHILE, Need, OpenTask, Seed, Task, is_same_file
from fetchsafe.names.roles import role_of
from fetchsafe.runtime.monitor import Monitor
from fetchsafe.runtime.tuning import Tuning
from fetchsafe.stores import disk, writers
from fetchsafe.stores.destination import Destination
from fetchsafe.stores.hashing import hash_file
from fetchsafe.stores.state.claims import Claims
from fetchsafe.stores.state.partial import EARLIER_RUN, Adoption, Partial, PartName, partials_in
from fetchsafe.stores.writers import LOCK_HOLDER, HfLocks

_LISTING_AGE = 1.0


class Busy(Exception):
    """Another process is fetching this file. The argument says who."""


class Opener:
    """Claims tasks and opens their partials, from any thread."""

    def __init__(self, destination: Destination, tuning: Tuning, monitor: Monitor, check: Callable[[], None]) -> None:
        self.claims = Claims(destination.partials, tuning)
        self._destination, self._check = destination, check
        self._worth_doubting = tuning.worth_updating
        self._partials: dict[str, list[PartName]] = {}
        self._listed_at = float("-inf")
        self._contested: set[str] = set()
        self._hf = HfLocks(destination, monitor, tuning.hf_idle_limit)

    def open(self, task: Task) -> OpenTask | None:
        """Returns None if nothing is left to fetch. Raises Busy if another process is at work on the file."""
        key = task.entry.digest.hex
        with contextlib.ExitStack() as holding:
            if holder := self.claims.take(key):
                self._contested.add(key)
                raise Busy(holder.label)
            holding.callback(self.claims.release, key)
            if unlock := writers.try_lock(self._destination.hf_lock_path(task.entry)):
                holding.callback(unlock)
            elif key not in self.claims.taken_over and self._hf.is_working_on(task.entry):
                raise Busy(LOCK_HOLDER)  # even if the bytes are here: hf has yet to delete the link and make its own

            planned_for = task.needs[0].seen
            for need in task.needs:
                if not need.met and self._has_appeared(need):
                    task.seeds.insert(0, Seed(need.home, RangeSet([(0, task.entry.size)])))
            if task.hard_link_to:
                Publisher(self._destination, self._check).hard_link(task, *task.hard_link_to)
                if all(need.met for need in task.needs):
                    for earlier in filter(PartName.is_free, self._earlier_partials(key)):
                        earlier.remove()
            if all(need.met for need in task.needs):
                return None

            if task.goal != "replace" and not is_same_file(task.needs[0].seen, planned_for):
                task.needs[0].left = CHANGED_MEANWHILE
                return None

            partial = Partial(self._destination.partials, key, task.entry.size, self.claims.owner)
            try:
                if task.goal != "replace":
                    file = self._open_overlay(task, partial, holding.close)
                    file.release = holding.pop_all().close
                    return file
                self._gather(task, partial)
            except BaseException:
                partial.shelve()
                raise
            return OpenTask(task, partial, holding.pop_all().close)

    def _gather(self, task: Task, partial: Partial) -> None:
        """Fill the partial from earlier runs' partials, and then from the task's seeds."""
        earlier = self._earlier_partials(task.entry.digest.hex)
        partial.resume(earlier, self._check)
        if task.from_scratch and earlier:
            keep_adopted(self._destination, task, partial, self._check)
            partial.forget(partial.held())
        if task.head_start and task.head_start[1] and not partial.journal.pieces:
            partial.create()
            partial.writer(task.head_start[0])(0, memoryview(task.head_start[1]))
        task.head_start = None
        if any(seed.is_proven for seed in task.seeds) and not partial.journal.adoption:
            partial.forget(partial.journal.seeded())  # an earlier run's guesses would keep the right bytes out
        for offset, data in (item for need in task.needs if need.old for item in need.old.short.items()):
            partial.create()
            partial.writer(EARLIER_RUN)(offset, memoryview(data))
        for seed in task.seeds:
            length = (disk.stat_of(seed.path) or (0,))[0]
            adoption = Adoption(task.entry.path, length) if seed.users_own else None
            if not (seed.adopt and partial.adopt(seed.path, seed.spans, adoption)):
                partial.seed(seed.path, seed.spans, self._check)
        partial.create()

    def _open_overlay(self, task: Task, store: Partial, release: Callable[[], None]) -> OpenTask:
        """Open a task that compares its old file with the right bytes, and stores only what differs."""
        (need,), proven = task.needs, [seed for seed in task.seeds if seed.is_proven]
        assert need.old
        store.resume(self._earlier_partials(task.entry.digest.hex), self._check)
        store.create()
        may_be_tuned = need.awaits_test and role_of(need.entries[0].path) == "weights"
        overlay = Overlay(store, need.home, need.old.limit, may_be_tuned=may_be_tuned)
        try:
            overlay.resume_comparison(self._check)
            for offset, data in need.old.short.items():
                overlay.writer(EARLIER_RUN)(offset, memoryview(data))
            overlay.assume_right(need.old.agrees or (() if proven else need.old.keep))
            for seed in task.seeds:
                if not (seed.is_proven or seed.users_own):
                    overlay.seed(seed.path, seed.spans, self._check)
            if overlay.excess or (proven and not need.old.agrees):  # unverified seeds cannot show the file wrong
                keep_adopted(self._destination, task, store, self._check)
                overlay.retract()
                overlay.assume_right(() if proven else need.old.keep)
            for seed in proven:
                overlay.seed(seed.path, seed.spans, self._check)
            file = OpenTask(task, overlay, release)
            file.comparison = Comparison(file, overlay)
            file.comparison.begin(doubts_seeds=file.free.total >= self._worth_doubting)
        except BaseException:
            overlay.close()
            raise
        return file

    def _earlier_partials(self, key: str) -> list[PartName]:
        contested = key in self._contested or key in self.claims.taken_over
        if contested or key in self._partials or time.monotonic() - self._listed_at > _LISTING_AGE:
            partials = partials_in(self._destination.partials)
            self._partials, self._listed_at = partials, time.monotonic()
            return partials.get(key, [])
        return []

    def _has_appeared(self, need: Need) -> bool:
        """Whether another process has put the right bytes in place since the plan was made. If so, link them."""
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
        try:
            for named in need.entries:
                destination.link(named, in_place=False)
        except (OSError, DiskError):
            return False  # publishing meets the same error, and decides whether it stops more than this file
        need.met = need.shared = True
        return True

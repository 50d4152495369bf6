"""Decides how long to wait for a program that holds hf's lock on a file."""

import time

from fetchsafe.core.model import Entry
from fetchsafe.runtime.monitor import TICK, Monitor
from fetchsafe.stores import disk, writers
from fetchsafe.stores.destination import Destination

LOCK_HOLDER = "hf, or another program that holds the file's lock"


class HfLocks:
    """Watches whether the programs that have locked one destination's files make progress."""

    def __init__(self, destination: Destination, monitor: Monitor, idle_limit: float) -> None:
        self._destination, self._monitor, self._idle_limit = destination, monitor, idle_limit
        self._progress: dict[str, tuple[int, float]] = {}

    def is_working_on(self, entry: Entry) -> bool:
        """Whether the lock's holder has written to its partial file lately. A hung hf holds its lock for good."""
        key, now = entry.digest.hex, time.monotonic()
        stats = [disk.stat_of(path) for path in self._destination.incomplete_files(entry, fresh=True)]
        progress = sum(stat.size + stat.mtime_ns for stat in stats if stat)
        seen, since = self._progress.get(key, (None, now))
        if seen != progress:
            self._progress[key] = progress, now
        elif now - since > self._idle_limit:
            self._monitor.say_once(
                "warning", f"the program that has locked {entry.path} makes no progress; going ahead without it"
            )
            return False
        return True

    def wait_for(self, entries: set[Entry]) -> None:
        """Block until no other program is at work on these files."""
        lock_path = self._destination.hf_lock_path
        while entries := {each for each in entries if writers.is_held(lock_path(each)) and self.is_working_on(each)}:
            name = min(entry.path for entry in entries)
            self._monitor.say_once("wait", f"waiting for {LOCK_HOLDER}, which is replacing {name}")
            self._monitor.sleep(TICK)

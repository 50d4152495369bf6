"""Whether to go on waiting for a program that holds hf's lock on a file."""

import time

from fetchsafe.core.model import Entry
from fetchsafe.runtime.monitor import Monitor
from fetchsafe.stores import disk
from fetchsafe.stores.destination import Destination

LOCK_HOLDER = "hf, or another program that holds the file's lock"


class HfWatch:
    """Remembers how far hf had got with each file."""

    def __init__(self, destination: Destination, monitor: Monitor, idle_limit: float) -> None:
        self._destination, self._monitor, self._idle_limit = destination, monitor, idle_limit
        self._progress: dict[str, tuple[int, float]] = {}

    def is_working_on(self, entry: Entry) -> bool:
        """Its lock says little, since a hung hf holds it for good. Its partial file has to grow."""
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

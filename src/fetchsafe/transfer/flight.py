"""A task while this process works on it."""

import threading
from collections import defaultdict
from collections.abc import Callable

from fetchsafe.sources.files import Address
from fetchsafe.stores.hashing import RunningHash
from fetchsafe.stores.state.journal import Piece
from fetchsafe.stores.state.partial import Partial
from fetchsafe.transfer.scheduling.leases import Job
from fetchsafe.transfer.task import Task


class Flight(Job):
    def __init__(self, task: Task, partial: Partial, sources: int, release: Callable[[], None]) -> None:
        super().__init__(task.entry.size, partial.held(), sources)
        self.task = task
        self.partial = partial
        self.release = release
        """Gives up the claim and hf's lock."""
        self.addresses = [Address() for _ in range(sources)]
        self.hash = RunningHash(task.entry.digest, self.size)
        self.hashing = threading.Lock()
        """Held by whoever advances or resets the hash."""
        self.awaits_hasher = False

        self.mismatches = 0
        self.remedies_tried: set[str] = set()
        self.wrong_digests: defaultdict[int, list[str | None]] = defaultdict(list)
        self.suspects: list[Piece] = []
        """Pieces that were dropped after a mismatch. The verified file later shows which of them were wrong."""

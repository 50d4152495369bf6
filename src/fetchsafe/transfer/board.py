"""What a download's threads share: the scheduler, its lock, and the queues between the stages."""

import threading
from collections import deque
from queue import SimpleQueue
from random import Random

from fetchsafe.core.blocks import BLOCK
from fetchsafe.core.faults import Fault
from fetchsafe.core.units import KIB
from fetchsafe.runtime.monitor import Monitor, Stopped
from fetchsafe.runtime.settings import Settings
from fetchsafe.transfer.flight import Flight
from fetchsafe.transfer.scheduling.concurrency import START, Concurrency
from fetchsafe.transfer.scheduling.scheduler import LARGEST_LEASE, Scheduler
from fetchsafe.transfer.task import Task


class Board:
    def __init__(self, tasks: list[Task], sources: int, settings: Settings, monitor: Monitor) -> None:
        self.monitor = monitor
        self.lock = threading.Condition(threading.Lock())
        """Guards the scheduler, the flights' ranges and the counters. Idle connections wait on it."""
        rate = settings.limit_rate
        # A server sends a whole lease as fast as it can, so under a rate limit leases are small and few.
        largest = min(max(rate // 4, 64 * KIB), LARGEST_LEASE) if rate else LARGEST_LEASE
        self.scheduler = Scheduler(sources, Random(), largest, settings.connections_per_file)
        self.concurrency = Concurrency(settings.connections, 2 if rate else START, sources)
        self.queued = deque(tasks)
        self.scheduler.backlog = sum(task.to_fetch for task in tasks)
        self.flights: dict[Flight, None] = {}
        self.to_hash: SimpleQueue[Flight | None] = SimpleQueue()
        self.to_seal: SimpleQueue[Flight | None] = SimpleQueue()
        self.unfinished = len(tasks)
        self.received = 0
        self.requests = 0
        self.error: BaseException | None = None
        self.over = threading.Event()

    def check(self) -> None:
        if self.over.is_set():
            raise Stopped

    def fail(self, error: BaseException) -> None:
        self.error = self.error or error
        self.over.set()

    # The methods below are called with the lock held.

    def schedule(self, flight: Flight) -> None:
        self.flights[flight] = None
        self.scheduler.add(flight)
        self.follow(flight)
        self.collect()

    def follow(self, flight: Flight) -> None:
        if not flight.awaits_hasher and flight.held.front() - flight.hash.position >= BLOCK:
            flight.awaits_hasher = True
            self.to_hash.put(flight)

    def collect(self) -> None:
        while self.scheduler.settled:
            flight = self.scheduler.settled.popleft()
            assert isinstance(flight, Flight)
            self.to_seal.put(flight)

    def requeue(self, task: Task) -> None:
        self.scheduler.backlog += task.to_fetch
        self.queued.append(task)

    def conclude(self, task: Task, failure: Fault | None = None) -> None:
        task.failure = failure
        self.unfinished -= 1
        if not self.unfinished:
            self.over.set()

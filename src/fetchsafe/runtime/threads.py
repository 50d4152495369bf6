"""Uses all cores without an event loop.

A check hashes with `on_all_cores`, so that it need not import anyio. Coroutines use `workers.py`.
"""

import itertools
import math
import queue
import threading
from collections.abc import Callable, Iterable

from fetchsafe.runtime.monitor import TICK
from fetchsafe.runtime.system import thread_allowance, usable_cores

Job = tuple[int, Callable[[], object]]
"""The size of a piece of work, and the function that does it."""


def thread_count() -> int:
    """How many threads `on_all_cores` may start."""
    return min(usable_cores(), thread_allowance())


def on_all_cores(jobs: Iterable[Job], meanwhile: Callable[[], object]) -> None:
    """Do the jobs in one thread a core, and call `meanwhile` on this thread about ten times a second.

    Work begins while this thread is still drawing from `jobs`. The largest waiting job goes first, so that no core is
    left alone with a big one at the end. If the system grants no thread, this thread does the jobs itself.
    """
    waiting: queue.PriorityQueue[tuple[float, int, Callable[[], object] | None]] = queue.PriorityQueue()
    # Each thread ends by putting its exception here, or None.
    outcomes: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
    order, running, most = itertools.count(), 0, thread_count()

    def drain(between: Callable[[], object]) -> None:
        while work := waiting.get()[2]:
            work()
            between()

    def drain_in_thread() -> None:
        try:
            drain(lambda: None)
            outcomes.put(None)
        except BaseException as error:
            outcomes.put(error)

    def tell_all_to_end(rank: float) -> None:
        for _ in range(most + 1):
            waiting.put((rank, next(order), None))

    try:
        for size, work in jobs:
            waiting.put((-size, next(order), work))
            if running < most and _start_daemon(drain_in_thread):
                running += 1
        tell_all_to_end(math.inf)  # after the waiting jobs
        _wait_for(running, outcomes, meanwhile)
        drain(meanwhile)
    finally:
        tell_all_to_end(-math.inf)  # ahead of the waiting jobs


def _start_daemon(work: Callable[[], None]) -> bool:
    """False if the system refuses. Unlike a ThreadPoolExecutor's threads, a daemon does not hold up Ctrl-C."""
    try:
        threading.Thread(target=work, daemon=True, name="fetchsafe").start()
    except RuntimeError:
        return False
    return True


def _wait_for(count: int, outcomes: "queue.SimpleQueue[BaseException | None]", meanwhile: Callable[[], object]) -> None:
    """Wait for `count` threads to end, and raise the first exception that one of them reports."""
    while count:
        try:
            error = outcomes.get(timeout=TICK)
        except queue.Empty:
            meanwhile()
            continue
        if error is not None:
            raise error
        count -= 1

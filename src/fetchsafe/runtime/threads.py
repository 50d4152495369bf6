"""What the system allows this process, and a way to use all cores without an event loop.

A check hashes with `on_all_cores`, so that it need not import anyio. Coroutines use `workers.py`.
"""

import contextlib
import itertools
import math
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterable

from fetchsafe.core.errors import UsageError
from fetchsafe.core.units import MIB
from fetchsafe.runtime.monitor import TICK

Job = tuple[int, Callable[[], object]]
"""The size of a piece of work, and the function that does it."""

# The address space that a thread takes: its stack, and the heap that glibc reserves for it.
_THREAD_SIZE = 72 * MIB
_MOST_THREADS = 96


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def soft_limit(name: str) -> int:
    """What `ulimit` allows of a resource, such as "NOFILE"."""
    if sys.platform != "win32":
        with contextlib.suppress(ImportError, AttributeError):
            import resource

            if (soft := resource.getrlimit(getattr(resource, f"RLIMIT_{name}"))[0]) > 0:
                return soft
    return sys.maxsize


def memory_allowance() -> int:
    """The bytes of memory that `ulimit -v` and `ulimit -d` allow."""
    return min(soft_limit("AS"), soft_limit("DATA"))


def thread_allowance() -> int:
    """How many worker threads may run: up to a third of `ulimit -u` and of `ulimit -v`, which login nodes set low."""
    return max(min(soft_limit("NPROC") // 3, soft_limit("AS") // 3 // _THREAD_SIZE, _MOST_THREADS), 1)


def no_thread() -> UsageError:
    return UsageError("the system refuses to start a thread", "raise ulimit -u and ulimit -v, or end other programs")


def on_all_cores(jobs: Iterable[Job], meanwhile: Callable[[], object]) -> None:
    """Do the jobs in one thread a core, and call `meanwhile` on this thread about ten times a second.

    Work begins while this thread is still drawing from `jobs`. The largest waiting job goes first, so that no core is
    left alone with a big one at the end. If the system grants no thread, this thread does the jobs itself.
    """
    waiting: queue.PriorityQueue[tuple[float, int, Callable[[], object] | None]] = queue.PriorityQueue()
    # Each thread ends by putting its exception here, or None.
    outcomes: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
    order, running, most = itertools.count(), 0, min(usable_cores(), thread_allowance())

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

"""How many threads this process can afford, and blocking work spread over them."""

import contextlib
import itertools
import math
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from fetchsafe.core.errors import UsageError
from fetchsafe.core.units import MIB
from fetchsafe.runtime.monitor import TICK

T = TypeVar("T")

# Address space: a stack, and the heap that glibc reserves for each thread.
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
    """What `ulimit -v` and `ulimit -d` allow."""
    return min(soft_limit("AS"), soft_limit("DATA"))


def thread_allowance() -> int:
    """Worker threads may take a third of `ulimit -u` and of `ulimit -v`, which login nodes set low."""
    return max(min(soft_limit("NPROC") // 3, soft_limit("AS") // 3 // _THREAD_SIZE, _MOST_THREADS), 1)


def no_thread() -> UsageError:
    return UsageError("the system refuses to start a thread", "raise ulimit -u and ulimit -v, or end other programs")


class Background(Generic[T]):
    """Work in a thread that never keeps a stopped command alive, as the standard executor's would."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._outcome: tuple[T] | BaseException | None = None
        self._done = threading.Event()
        threading.Thread(target=self._run, args=(work,), daemon=True, name="fetchsafe").start()

    def _run(self, work: Callable[[], T]) -> None:
        try:
            self._outcome = (work(),)
        except BaseException as error:
            self._outcome = error
        self._done.set()

    def result(self, meanwhile: Callable[[], object] = lambda: None) -> T:
        while not self._done.wait(TICK):
            meanwhile()
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        assert self._outcome is not None
        return self._outcome[0]


Job = tuple[int, Callable[[], object]]
"""How large a piece of work is, and the work."""


def on_all_cores(jobs: Iterable[Job], meanwhile: Callable[[], object]) -> None:
    """Work begins while this thread finds more jobs. Where the system grants no thread, this one does them too.

    The largest job that waits is next, so that no core is left alone with a big one at the end.
    """
    waiting: queue.PriorityQueue[tuple[float, int, Callable[[], object] | None]] = queue.PriorityQueue()
    order, threads = itertools.count(), list[Background[None]]()
    most = min(usable_cores(), thread_allowance())

    def drain(between: Callable[[], object] = lambda: None) -> None:
        while work := waiting.get()[2]:
            work()
            between()

    def end_each(rank: float) -> None:
        for _ in range(most + 1):
            waiting.put((rank, next(order), None))

    try:
        for size, work in jobs:
            waiting.put((-size, next(order), work))
            if len(threads) < most:
                with contextlib.suppress(RuntimeError):
                    threads.append(Background(drain))
        end_each(math.inf)
        for thread in threads:
            thread.result(meanwhile)
        drain(meanwhile)
    finally:
        end_each(-math.inf)

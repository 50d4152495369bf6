"""Threads that never keep a stopped command alive, as the standard executor's would."""

import os
import threading
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from fetchsafe.runtime.monitor import TICK

T = TypeVar("T")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Background(Generic[T]):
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

    def wait(self, seconds: float) -> bool:
        return self._done.wait(seconds)

    def result(self, meanwhile: Callable[[], object] = lambda: None) -> T:
        while not self._done.wait(TICK):
            meanwhile()
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        assert self._outcome is not None
        return self._outcome[0]


def on_all_cores(items: Sequence[T], work: Callable[[T], object], meanwhile: Callable[[], object]) -> None:
    waiting = list(reversed(items))

    def drain() -> None:
        while True:
            try:
                item = waiting.pop()
            except IndexError:
                return
            work(item)

    try:
        for thread in [Background(drain) for _ in range(min(usable_cores(), len(items)))]:
            thread.result(meanwhile)
    finally:
        waiting.clear()

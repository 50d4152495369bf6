"""Work that many requests wait for, and that is done once."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

K = TypeVar("K")
T = TypeVar("T")


def shared_task(
    running: "dict[K, asyncio.Task[T]]", key: K, work: Callable[[], Coroutine[Any, Any, T]]
) -> "asyncio.Task[T]":
    """The task that is running under this key, or a new one. It is in `running` until it ends."""

    def forget(task: "asyncio.Task[T]") -> None:
        del running[key]
        if not task.cancelled():
            task.exception()  # every client may have left, and asyncio would report an error that no one has read

    if key not in running:
        running[key] = asyncio.create_task(work())
        running[key].add_done_callback(forget)
    return running[key]

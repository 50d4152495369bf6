"""Showing that a download is running, and telling that from one that was killed."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator

from fetchsafe.stores.state.claims import HEARTBEAT, STALE_AFTER, Claims, Holder, is_in_this_container

_RUN = "run"
_BEAT = 0.5
_LOOK_EVERY = 0.1

_seen_still: set[Holder] = set()
"""Claims that were watched and did not move, so that one check waits for each only once."""


@contextlib.contextmanager
def running(partials: str) -> Iterator[str]:
    """Holds a claim of this run's own, whose date moves for as long as the process does. Gives its key."""
    claims, ended = Claims(partials), threading.Event()
    key = f"{_RUN}-{os.urandom(4).hex()}"
    claims.take(key)

    def beat() -> None:
        while not ended.wait(_BEAT):
            claims.touch()

    with contextlib.suppress(RuntimeError):  # without a thread to spare, only other machines' checks miss this run
        threading.Thread(target=beat, daemon=True, name="fetchsafe").start()
    try:
        yield key
    finally:
        ended.set()
        claims.release(key)
        with contextlib.suppress(OSError):
            for other, holder in claims.holders().items():
                if other.startswith(_RUN) and holder.is_gone:
                    claims.drop(other)


def is_running(partials: str) -> bool:
    """A claim from another machine or container counts only if its date moves, which can take seconds to see."""
    claims, deadline = Claims(partials), time.monotonic() + 1.5 * HEARTBEAT
    first = {key: holder for key, holder in claims.holders().items() if not (holder in _seen_still or holder.is_gone)}
    if any(is_in_this_container(each.owner) and time.time() - each.touched < STALE_AFTER for each in first.values()):
        return True
    while first and time.monotonic() < deadline:
        time.sleep(_LOOK_EVERY)
        if any(claims.holder(key) != holder for key, holder in first.items()):
            return True
    _seen_still.update(first.values())
    return False

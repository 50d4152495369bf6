"""Short time spans, so that a test of half a minute's patience takes a moment."""

import contextlib
from dataclasses import replace

from fetchsafe.runtime.tuning import TUNING

SHORT_PAUSES = {"tick": 0.02, "first_pause": 0.004, "longest_pause": 0.03, "ask_again_after": 0.02}
SHORT_PAUSES |= {"outage_patience": 0.0, "outage_pause": 0.05}


@contextlib.contextmanager
def tuned(**fields):
    """Commands that start in this context get these fields of `Tuning` changed."""
    before = TUNING.get()
    TUNING.set(replace(before, **fields))
    try:
        yield
    finally:
        TUNING.set(before)

"""Naming the batch in which one command keeps all that it replaces, in however many stores."""

import contextlib
import os
from collections.abc import Iterator
from contextvars import ContextVar
from datetime import datetime, timezone

_current: ContextVar[str | None] = ContextVar("batch", default=None)


@contextlib.contextmanager
def one_batch() -> Iterator[None]:
    """Wrap a command in this, so that one `repair --undo` puts back all that it replaces."""
    token = _current.set(_new_name())
    try:
        yield
    finally:
        _current.reset(token)


def batch_name() -> str:
    """The running command's, or else a new one. Names sort by time."""
    return _current.get() or _new_name()


def _new_name() -> str:
    return f"{datetime.now(timezone.utc):%Y%m%d-%H%M%S-%f}-{os.urandom(2).hex()}"

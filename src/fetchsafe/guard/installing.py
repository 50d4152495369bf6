"""`install`: guards the downloads of this process, and of the workers that it starts through multiprocessing."""

import atexit
import logging
import multiprocessing
import os
import sys
from collections.abc import Callable

from fetchsafe.guard.keeper import Keeper, OnProgress
from fetchsafe.guard.ledger import Message
from fetchsafe.guard.startup._fetchsafe_hooks import when_imported
from fetchsafe.runtime.monitor import Notice
from fetchsafe.runtime.settings import Settings

_LOG = logging.getLogger("fetchsafe")


class ProcessGuard:
    """Creating one hooks huggingface_hub in this process, and so does unpickling one in another."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._keepers: dict[int, Keeper] = {}
        when_imported(self._ask)
        atexit.register(self._at_exit)
        # Each new Process copies its parent's `_config`, which the spawn and forkserver methods pickle for the child.
        vars(multiprocessing.current_process())["_config"]["fetchsafe"] = self

    def __reduce__(self) -> tuple[Callable[[Settings], "ProcessGuard"], tuple[Settings]]:
        return ProcessGuard, (self._settings,)

    def _ask(self, message: Message, on_progress: OnProgress) -> Message:
        # A fork inherits the hooks, but not the engine's threads.
        keeper = self._keepers.get(os.getpid()) or self._keepers.setdefault(os.getpid(), Keeper(self._settings, _log))
        return keeper.answer(message, on_progress)

    def _at_exit(self) -> None:
        if keeper := self._keepers.get(os.getpid()):
            keeper.undo_failed_updates(has_program_failed=hasattr(sys, "last_value"))


def _log(notice: Notice) -> None:
    _LOG.log(logging.INFO if notice.kind in ("info", "retry") else logging.WARNING, "fetchsafe: %s", notice.message)


def guard_this_process(settings: Settings) -> None:
    ProcessGuard(settings)

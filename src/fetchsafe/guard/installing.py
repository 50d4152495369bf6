"""`install`: guards the downloads of this very process."""

import logging
import os
from collections.abc import Callable

from fetchsafe.core.events import Notice
from fetchsafe.guard.keeper import Keeper
from fetchsafe.guard.questions import Message
from fetchsafe.guard.startup._fetchsafe_hooks import when_imported
from fetchsafe.runtime.settings import Settings

_LOG = logging.getLogger("fetchsafe")


def guard_this_process(settings: Settings) -> None:
    keepers: dict[int, Keeper] = {}

    def ask(question: Message, on_progress: Callable[[Message], None]) -> Message:
        # A fork inherits the hooks, but not the engine's threads.
        keeper = keepers.get(os.getpid()) or keepers.setdefault(os.getpid(), Keeper(settings, _log))
        return keeper.answer(question, on_progress)

    when_imported(ask)


def _log(notice: Notice) -> None:
    _LOG.log(logging.INFO if notice.kind in ("info", "retry") else logging.WARNING, "fetchsafe: %s", notice.message)

"""`run`: starts a program, answers its hooks over a private socket, and checks its models if it fails."""

import contextlib
import json
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection, Listener
from typing import TYPE_CHECKING

from fetchsafe.guard.ledger import Ledger, Message
from fetchsafe.guard.program import Program
from fetchsafe.runtime.monitor import Notice, OnEvent, Stopped
from fetchsafe.runtime.settings import Settings

if TYPE_CHECKING:
    from fetchsafe.check.hashes import Wanted
    from fetchsafe.core.report import Explanation

_MOST_TRACEBACKS = 8
_NOT_REACHED = "no download was protected: the program ran no Python, or one with -I, -E, -S or a PYTHONPATH of its own"
# Ctrl-C as an exit code, as Windows' own and as a signal; a reader that left; and a plain kill.
_INTERRUPTED = (130, 0xC000013A, -2, -13, -15)
Answerer = Callable[[Message, Callable[[Message], None]], Message]

_LONGEST_MESSAGE = 1 << 24
_LONGEST_TEMPORARY_FOLDER = 70  # a socket's path has about 100 bytes
_STARTUP = os.path.join(os.path.dirname(__file__), "startup")


@dataclass
class ProgramEnd:
    """How a program ended, and what it did with models."""

    code: int = 0
    """Minus the signal, if one ended it."""
    was_stopped: bool = False
    ledger: Ledger = field(default_factory=Ledger)
    proven: "list[Wanted]" = field(default_factory=list)
    files_read: list[str] = field(default_factory=list)
    tracebacks: list[str] = field(default_factory=list)
    """Of the uncaught exceptions in any of its Python processes."""


def run_guarded(
    command: Sequence[str], settings: Settings, say: Callable[[Notice], object], fit_hint: Callable[[str], str]
) -> ProgramEnd:
    """Run a program with its downloads protected, and wait for it. Raises OSError if it cannot be started."""
    ending, lock = ProgramEnd(), threading.Lock()
    with contextlib.closing(Channel()) as channel:
        program = Program(command, channel.environment())
        # Late, so that the program starts up meanwhile.
        from fetchsafe.guard.keeper import Keeper

        keeper = Keeper(settings, say, fit_hint)

        def answer(message: Message, on_progress: Callable[[Message], None]) -> Message:
            if "traceback" not in message:
                return keeper.answer(message, on_progress)
            with lock:
                ending.tracebacks = [*ending.tracebacks, message["traceback"]][:_MOST_TRACEBACKS]
            return {"state": "noted"}

        with contextlib.closing(keeper):
            channel.serve(answer)
            ending.code = program.wait()
        keeper.undo_failed_updates(has_program_failed=ending.code != 0)
        ending.was_stopped = program.was_told_to_stop or ending.code in _INTERRUPTED
        ending.ledger, ending.proven, ending.files_read = keeper.ledger, keeper.proven_files(), channel.files_read()
        if not (ending.was_stopped or channel.was_reached()):
            say(Notice("warning", _NOT_REACHED))
    return ending


def explain_failure(
    ending: ProgramEnd, command: Sequence[str], settings: Settings, progress: OnEvent
) -> "Explanation | None":
    """Check the models that a failed program used. None if it touched none."""
    from fetchsafe.commands.query import Query
    from fetchsafe.diagnose.explain import explain_query
    from fetchsafe.diagnose.locating import models_among
    from fetchsafe.diagnose.logs import read_log
    from fetchsafe.session import open_session

    # A program that is not Python shows its model only on its command line.
    arguments = [os.path.abspath(word.rpartition("=")[2] or word) for word in command[1:] if word]
    log = "\n".join(ending.tracebacks).encode("utf-8", "replace")
    blames_files = read_log(log).blames_files

    def models(paths: Iterable[str]) -> list[str]:
        return [path for path in models_among(paths) if blames_files or not _is_other_data(path)]

    used = [*models(reversed(ending.files_read)), *reversed(ending.ledger.folders)]
    used = [path for path in used if os.path.exists(path)] or models(arguments)
    if not used:
        return None
    with open_session(_settings_of_program(settings, ending.ledger), progress) as session:
        for file in ending.proven:  # a typo in a script must not cost another reading of a large model
            session.hashes.vouch(file)
        return explain_query(session, Query(), log, used)


def _is_other_data(path: str) -> bool:
    """Whether a file is in no model format: a `.bin` or `.pth` need not hold weights."""
    from fetchsafe.check.structure import first_damage, inspect_file
    from fetchsafe.runtime.monitor import Monitor

    found = inspect_file(os.path.basename(path), path, Monitor(None)) if os.path.isfile(path) else None
    return found is not None and not (found.format or first_damage(found))


def _settings_of_program(settings: Settings, ledger: Ledger) -> Settings:
    """The program's endpoint and token, or offline settings if it asked no endpoint or several.

    That way no endpoint hears of another's repos, or gets another's token.
    """
    if not ledger.folders:
        return settings
    if len(ledger.tokens) != 1:
        return replace(settings, offline=True)
    [(endpoint, token)] = ledger.tokens.items()
    otherwise = settings.given_token if endpoint == settings.endpoint else False
    return replace(settings, endpoint=endpoint, given_token=token or otherwise)


class Channel:
    """A socket in a private folder, or on Windows a pipe that only its owner may write to. Messages are JSON."""

    def __init__(self) -> None:
        is_short = sys.platform == "win32" or len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMPORARY_FOLDER
        self._folder = tempfile.TemporaryDirectory(prefix="fetchsafe-", dir=None if is_short else "/tmp")
        self._notes = os.path.join(self._folder.name, "read")
        with open(self._notes, "xb"):
            pass
        pipe = rf"\\.\pipe\fetchsafe-{os.urandom(16).hex()}"
        self._address = pipe if sys.platform == "win32" else os.path.join(self._folder.name, "socket")
        self._listener = Listener(self._address, backlog=128)

    def environment(self) -> dict[str, str]:
        """Our own environment, with the variables that make each Python process load the hooks."""
        path = os.pathsep.join(filter(None, [_STARTUP, os.environ.get("PYTHONPATH")]))
        ours = {"PYTHONPATH": path, "FETCHSAFE_RUN_ADDRESS": self._address, "FETCHSAFE_RUN_NOTES": self._notes}
        return {**os.environ, **ours}

    def serve(self, answer: Answerer) -> None:
        """Answer requests in the background, with a thread for each."""

        def accept() -> None:
            with contextlib.suppress(OSError):
                while True:
                    threading.Thread(target=_reply, args=(self._listener.accept(), answer), daemon=True).start()

        threading.Thread(target=accept, daemon=True, name="fetchsafe channel").start()

    def files_read(self) -> list[str]:
        """The model files that the program has opened, in that order."""
        with contextlib.suppress(OSError), open(self._notes, "rb") as notes:
            return [os.fsdecode(path) for path in notes.read(_LONGEST_MESSAGE).split(b"\0")[:-1] if path]
        return []

    def was_reached(self) -> bool:
        """Whether any Python has loaded the hooks. True also if a cleaner of temporary files has taken the notes."""
        with contextlib.suppress(OSError):
            return os.path.getsize(self._notes) > 0
        return True

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._listener.close()
        self._folder.cleanup()


def _reply(connection: "Connection[Message, Message]", answer: Answerer) -> None:
    def send(message: Message) -> None:
        try:
            connection.send_bytes(json.dumps(message).encode("ascii"))
        except OSError:
            raise Stopped from None  # the asker has gone, so its download ends

    with connection, contextlib.suppress(OSError, EOFError, Stopped):
        send(answer(json.loads(connection.recv_bytes(_LONGEST_MESSAGE)), send))

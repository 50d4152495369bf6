"""The parent's end of the line to a program's hooks. Only this user can reach it."""

import contextlib
import json
import os
import sys
import tempfile
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection, Listener

from fetchsafe.guard.questions import Message
from fetchsafe.runtime.monitor import Stopped

Answerer = Callable[[Message, Callable[[Message], None]], Message]

_LONGEST_MESSAGE = 1 << 24
_LONGEST_TEMPORARY_FOLDER = 70  # a socket's path has about 100 bytes
_STARTUP = os.path.join(os.path.dirname(__file__), "startup")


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
        """Ours, with what makes each Python in it load the hooks."""
        path = os.pathsep.join(filter(None, [_STARTUP, os.environ.get("PYTHONPATH")]))
        ours = {"PYTHONPATH": path, "FETCHSAFE_RUN_ADDRESS": self._address, "FETCHSAFE_RUN_NOTES": self._notes}
        return {**os.environ, **ours}

    def serve(self, answer: Answerer) -> None:
        """In the background, with a thread for each question."""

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

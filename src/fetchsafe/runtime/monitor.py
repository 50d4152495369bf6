"""The channel between a running command and its caller: events go out, a request to stop comes in."""

import threading
from collections import deque
from contextvars import ContextVar
from typing import Literal

from fetchsafe.core.events import Event, Notice, OnEvent

TICK = 0.1

STOP: ContextVar[threading.Event | None] = ContextVar("stop", default=None)
"""Set by an async caller, which cannot interrupt the thread that the command runs on."""


class Stopped(BaseException):
    """Unwinds a thread whose work is no longer wanted."""


class Monitor:
    """Any thread may emit. The callback only ever runs on the thread that started the command."""

    def __init__(self, callback: OnEvent | None, stop: threading.Event | None = None) -> None:
        self.stop = stop or STOP.get() or threading.Event()
        self.callback_failed = False
        self._callback = callback
        self._home = threading.get_ident()
        self._waiting: deque[Event] = deque()
        self._said: set[str] = set()

    def emit(self, event: Event) -> None:
        if self._callback is not None:
            self._waiting.append(event)
            self.deliver()

    def say(self, kind: Literal["info", "warning", "retry", "wait"], message: str) -> None:
        self.emit(Notice(kind, message))

    def say_once(self, kind: Literal["info", "warning", "retry", "wait"], message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self.say(kind, message)

    def deliver(self) -> None:
        if self._callback is not None and threading.get_ident() == self._home:
            while self._waiting:
                self.callback_failed = True
                self._callback(self._waiting.popleft())
                self.callback_failed = False

    def check(self) -> None:
        if self.stop.is_set():
            raise Stopped

    def sleep(self, seconds: float) -> None:
        # In slices, because Windows delivers Ctrl-C only between waits.
        while seconds > 0:
            self.stop.wait(min(seconds, TICK))
            self.check()
            seconds -= TICK

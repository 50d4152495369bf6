"""What a running command tells its progress callback."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class ActiveFile:
    """One of the files that are being worked on."""

    path: str
    done: int
    total: int


@dataclass(frozen=True)
class Progress:
    """How far a phase has got, in bytes and in files."""

    phase: Literal["listing", "hashing", "downloading"]
    """In the phase `listing`, the endpoint is being asked for the file list, and every number is 0."""
    done: int
    total: int
    files_done: int
    files_total: int
    moved: int
    """Bytes read or received in this phase. Unlike `done`, it leaves out what was resumed, so speed comes from it."""
    active: tuple[ActiveFile, ...] = ()


@dataclass(frozen=True)
class Notice:
    """A line for the user."""

    kind: Literal["info", "warning", "retry", "wait"]
    message: str


Event = Progress | Notice
OnEvent = Callable[[Event], object]

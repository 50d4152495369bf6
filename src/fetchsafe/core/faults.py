"""One failed request (`Fault`), and the pauses and budgets that every retry loop uses (`Backoff`, `Outage`)."""

from dataclasses import dataclass
from random import Random
from typing import Protocol

from fetchsafe.core.errors import FetchsafeError, NetworkError

LONGEST_WAIT = 900.0
_FEWEST_TRIES = 4
_OUTAGES = ("connection", "stalled", "server", "proxy", "rate-limited")


class Fault(Exception):
    """A request that failed.

    `kind` is the finding's word. A `final` fault is not retried; `wait` is a pause that the server asked for.
    """

    def __init__(
        self,
        kind: str,
        detail: str,
        *,
        hint: str = "",
        final: bool = False,
        wait: float | None = None,
        error: type[FetchsafeError] = NetworkError,
    ) -> None:
        super().__init__(detail)
        self.kind = kind
        self.detail = detail
        self.hint = hint
        self.final = final or (wait or 0) > LONGEST_WAIT
        self.wait = wait
        self.error = error
        self.cdn = ""
        """The host that failed, if the source had redirected the request to it."""
        self.could_not_connect = False
        self.is_upstream_out = False
        """A gateway or a cache has said that the server behind it is away. It may still serve what it holds."""

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.kind, self.detail), vars(self)

    @property
    def slows_everyone(self) -> bool:
        """Whether the server wants a pause from all connections, and not only from this one."""
        return self.kind == "rate-limited" or self.wait is not None

    def may_pass_within(self, seconds: float) -> bool:
        """Whether this is a source's outage, which waiting may cure, and not a refusal or a bad copy."""
        if self.wait is not None:
            return self.kind in _OUTAGES and self.wait <= seconds
        return self.kind in _OUTAGES and not self.final

    def as_error(self) -> FetchsafeError:
        return self.error(self.detail, self.hint)


class BadRedirect(Fault):
    """A redirect that leads nowhere. It is retried, but the server is up, so it is never waited out as an outage."""

    def may_pass_within(self, seconds: float) -> bool:
        return False


class Pauses(Protocol):
    """The shortest and the longest pause between two tries, in seconds."""

    @property
    def first_pause(self) -> float: ...
    @property
    def longest_pause(self) -> float: ...


@dataclass
class Backoff:
    """A run of failures with no progress between them.

    The budget is spent by tries and pauses, not by the clock, so time asleep costs nothing.
    """

    failures: int = 0
    spent: float = 0.0
    not_before: float = 0.0
    counted_at: float = float("-inf")

    def fail(self, now: float, took: float, asked: float | None, jitter: Random, pauses: Pauses) -> None:
        pause = min(pauses.first_pause * 2 ** min(self.failures, 10), pauses.longest_pause) * jitter.uniform(0.5, 1)
        pause = max(pause, (asked or 0) + jitter.uniform(0, pauses.first_pause))
        self.failures += 1
        self.spent += took + pause
        self.counted_at = now
        self.not_before = max(self.not_before, now + pause)

    def exhausted(self, patience: float) -> bool:
        return self.failures >= _FEWEST_TRIES and self.spent > patience

    def forgive(self) -> None:
        self.failures, self.spent = 0, 0.0


@dataclass
class Outage:
    """The time for which a source has only failed. Time asleep hardly counts."""

    lasted: float = 0.0
    counted_at: float | None = None

    def count(self, now: float, tried_at: float, longest_step: float) -> None:
        self.lasted += min(now - (tried_at if self.counted_at is None else self.counted_at), longest_step)
        self.counted_at = now

    def pause(self, limit: float, longest: float, jitter: Random) -> float:
        """Before the next try. It grows with the outage, and the last try comes when `limit` is up."""
        return max(min(min(self.lasted / 2, longest) * jitter.uniform(0.5, 1), limit - self.lasted), 0)

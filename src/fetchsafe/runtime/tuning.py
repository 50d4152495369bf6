"""The time spans and sizes that shape a download. None of them bears on what counts as verified."""

from contextvars import ContextVar
from dataclasses import dataclass

from fetchsafe.core.units import KIB, MIB


@dataclass(frozen=True)
class Tuning:
    """The defaults suit real networks; tests pass smaller ones. Times are in seconds."""

    tick: float = 0.1
    """Between two progress reports, and the longest that received bytes wait to be written."""
    first_pause: float = 0.25
    longest_pause: float = 8.0

    api_patience: float = 30.0
    brief_patience: float = 6.0
    """For an answer that the command can do without."""
    news_patience: float = 2.0
    """For asking whether a branch has moved."""
    api_silence: float = 10.0

    patience: float = 30.0
    """For a file that keeps failing. It grows with the time that the download has run well."""
    longest_patience: float = 600.0
    outage_patience: float = 3600.0
    """For a source that has delivered and then goes away, unless the user names a time. 0 leaves only `patience`."""
    outage_pause: float = 30.0
    """The longest pause between two tries during an outage."""
    silence: float = 5.0
    silent_patiences: float = 4
    """Silence is slow to detect, so a source has a limit of its own for it, as a multiple of the patience."""
    left_out_for: float = 30.0
    """How long a failing source is first left out."""

    smallest_lease: int = 256 * KIB
    first_lease: int = MIB
    largest_lease: int = 32 * MIB
    small_body: int = 64 * KIB
    """Up to this size, bytes are written by the event loop itself."""
    small_file: int = 256 * KIB
    many_small_files: int = 64
    """From so many on, new files of up to `small_file` bytes take the short way."""
    replaces_slow: bool = True
    """Whether slow connections are replaced, and their ranges shared out."""
    slow_factor: float = 6
    rate_window: float = 1.5

    ask_again_after: float = 0.25
    """For a file that another process has claimed."""
    stale_after: float = 15.0
    """A claim whose heartbeat has stood still for this long is taken over."""
    unwritten_after: float = 2.0
    """The same, for a claim that names no owner."""
    hf_idle_limit: float = 30.0
    held_file_wait: float = 20.0
    """For a file that Windows will not let go of, since a virus scanner or another program has it open."""
    worth_adopting: int = 64 * MIB
    """A smaller unfinished file is copied, and so stays in place until its successor is whole."""
    worth_updating: int = 16 * MIB
    """A smaller file is fetched whole, without a look at its predecessor."""
    batch_size: int = 100
    """How many LFS files' URLs one call asks for, as in git-lfs. Files that fill under two calls are resolved."""
    least_allowance: int = 3000
    """The resolves that the Hub allows anyone at once. Fewer files are not worth a request that asks what is left."""
    wind_down: float = 0.6
    """How long an interrupted blocking call waits for its work to stop."""

    def outage_limit(self, retry_for: float | None, *, has_delivered: bool) -> float:
        """How long a source's outage is waited out. The user's `retry_for` applies from the start."""
        return retry_for if retry_for is not None else self.outage_patience if has_delivered else 0.0


TUNING: ContextVar[Tuning] = ContextVar("tuning", default=Tuning())  # noqa: B039 (it is frozen)
"""What `Settings.load` takes. It is no argument of the public functions."""

"""A task that this process has claimed, with its partial file open."""

from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from fetchsafe.download.scheduling.leases import FileSchedule
from fetchsafe.download.task import Task
from fetchsafe.sources.protocols import FileHandle
from fetchsafe.stores.hashing import RunningHash
from fetchsafe.stores.state.partial import Partial, Piece

if TYPE_CHECKING:
    import anyio


class ComparisonSteps(Protocol):
    """The calls that steer a comparison while its file is fetched. `comparing.Comparison` describes them."""

    def begin(self, *, doubts_seeds: bool = False) -> None: ...

    def follow(self) -> None: ...

    def next_look(self) -> None: ...

    def ask_again(self, sources: list[int]) -> bool: ...


class OpenTask(FileSchedule):
    """What the engine knows of one file, from its claim to its rename."""

    def __init__(self, task: Task, partial: Partial, release: Callable[[], None]) -> None:
        super().__init__(task.entry.size, partial.held(), 0)
        self.task = task
        self.partial = partial
        self.release = release
        """Gives up the claim and hf's lock."""
        self.handles: list[FileHandle | None] = []
        """One for each source, like `routes`."""
        self.hash = RunningHash(task.entry.digest, self.size)
        self.hashing: anyio.Event | None = None
        self.syncing: anyio.Event | None = None
        """While a thread hashes or syncs the file, the event that marks its end."""
        self.comparison: ComparisonSteps | None = None
        """Set if the partial is an overlay."""

        self.mismatches = 0
        self.remedies_tried: set[str] = set()
        self.wrong_digests: defaultdict[int, list[str | None]] = defaultdict(list)
        self.dropped: list[Piece] = []
        """Pieces that were given up after a mismatch. The verified file later shows which of them were wrong."""

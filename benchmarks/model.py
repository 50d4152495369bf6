"""What a workload is made of."""

import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from benchmarks.measure import Argv, Sample
from benchmarks.servers.base import Server


@dataclass(frozen=True)
class Contender:
    label: str
    """Starts with the tool's name, which is what `--only` matches."""
    commands: Sequence[Argv]
    server: Server | None = None
    prepare: Sequence[Argv] = ()
    """Run once, outside the clock."""
    check: Callable[[str], None] = lambda stdout: None
    """Raises RunFailed. Every command must also exit 0."""
    output: Path | None = None
    """Removed after each run."""

    @property
    def tool(self) -> str:
        return self.label.split()[0]


@dataclass(frozen=True)
class Bench:
    """Where a workload sets itself up. Whatever it enters on `cleanup` lasts until its runs are over."""

    source_root: Path
    output_root: Path
    scale: float
    cleanup: ExitStack

    def count(self, full: int) -> int:
        return max(1, round(full * self.scale))

    def size(self, full: int) -> int:
        return max(4096, round(full * self.scale))

    def source_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.source_root))

    def output_folder(self) -> Path:
        """A path that does not exist yet."""
        return Path(tempfile.mkdtemp(dir=self.output_root)) / "out"


Medians = dict[str, Sample]


@dataclass(frozen=True)
class Target:
    label: str
    value: Callable[[Medians], float]
    must: float | None = None
    aim: float | None = None
    unit: str = "×"
    better: Literal["lower", "higher"] = "lower"


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    set_up: Callable[[Bench], list[Contender]]
    targets: Sequence[Target]
    too_big_for_memory: bool = False
    """Then it goes to a real disk, and runs once."""
    headline: Sequence[str] = ()
    """The contenders that `--headline` runs."""
    without_sha: bool = False
    """The CPU's SHA instructions are hidden from every contender."""


def time_against(peer: str, *, must: float | None = None, aim: float | None = None) -> Target:
    return Target(f"time against {peer}", lambda medians: medians["fetchsafe"].wall / medians[peer].wall, must, aim)


def peak_memory(megabytes: int, label: str = "fetchsafe") -> Target:
    return Target("peak memory", lambda medians: medians[label].rss / 1e6, must=megabytes, unit=" MB")


def linear_growth(small: str, large: str) -> Target:
    """`large` has ten times the files. A fifth is allowed for noise and for caches that no longer fit."""
    return Target("time for ten times the files", lambda medians: medians[large].wall / medians[small].wall, must=12)

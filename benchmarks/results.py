"""Measurements, kept between runs of the command."""

import json
from collections.abc import Iterator
from dataclasses import asdict, astuple, dataclass, field
from pathlib import Path
from statistics import median

from benchmarks.measure import Sample
from benchmarks.model import Medians, Target, Workload


@dataclass
class Outcome:
    samples: list[Sample] = field(default_factory=list)
    failed: bool = False


Results = dict[str, dict[str, dict[str, Outcome]]]
"""By workload, by the file system that was written to, and by contender."""


def load(path: Path) -> Results:
    stored = json.loads(path.read_text(encoding="utf-8"))["results"] if path.exists() else {}
    return {
        workload: {
            system: {
                label: Outcome([Sample(**sample) for sample in outcome["samples"]], outcome["failed"])
                for label, outcome in outcomes.items()
            }
            for system, outcomes in systems.items()
        }
        for workload, systems in stored.items()
    }


def save(path: Path, results: Results, machine: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"machine": machine, "results": results}, indent=1, default=asdict), encoding="utf-8")


@dataclass(frozen=True)
class Section:
    """One workload on one file system."""

    workload: Workload
    file_system: str
    outcomes: dict[str, Outcome]

    @property
    def title(self) -> str:
        return f"{self.workload.title} ({self.file_system})"

    @property
    def medians(self) -> Medians:
        return {
            label: Sample(*map(median, zip(*map(astuple, outcome.samples), strict=True)))
            for label, outcome in self.outcomes.items()
            if outcome.samples
        }

    def value(self, target: Target) -> float | None:
        """Rounded as it is printed, so that a verdict never contradicts its figure. None if it was not measured."""
        try:
            return round(target.value(self.medians), 2)
        except (KeyError, ZeroDivisionError):
            return None


def sections(results: Results, workloads: dict[str, Workload]) -> Iterator[Section]:
    for name, workload in workloads.items():
        for system, outcomes in results.get(name, {}).items():
            yield Section(workload, system, outcomes)

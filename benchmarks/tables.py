"""The results as Markdown."""

from collections.abc import Sequence

from benchmarks.model import Target
from benchmarks.results import Section


def measurements(sections: Sequence[Section]) -> str:
    rows = []
    for section in sections:
        medians = section.medians
        for position, (label, outcome) in enumerate(section.outcomes.items()):
            figures = ["failed", "", "", "", ""]
            if sample := medians.get(label):
                server = f"{sample.server_cpu:.2f}" if sample.server_cpu else ""
                runs = str(len(outcome.samples))
                figures = [f"{sample.wall:.2f}", f"{sample.cpu:.2f}", f"{sample.rss / 1e6:.0f}", server, runs]
            rows.append(["" if position else section.title, label, *figures])
    return _table(["Workload", "Tool", "Wall s", "CPU s", "Peak MB", "Server CPU s", "Runs"], rows)


def verdicts(sections: Sequence[Section], *, only_measured: bool = False) -> str:
    rows = []
    for section in sections:
        targets = [each for each in section.workload.targets if not only_measured or section.value(each) is not None]
        for position, target in enumerate(targets):
            value = section.value(target)
            measured = "not measured" if value is None else f"{value:.{0 if value >= 30 else 2}f}{target.unit}"
            judged = [_verdict(target, bound, value) for bound in (target.must, target.aim)]
            rows.append(["" if position else section.title, target.label, measured, *judged])
    return _table(["Workload", "fetchsafe's", "Measured", "Must", "Aim"], rows)


def _verdict(target: Target, bound: float | None, value: float | None) -> str:
    if bound is None:
        return ""
    lower_is_better = target.better == "lower"
    goal = f"{'≤' if lower_is_better else '≥'} {bound:g}{target.unit}"
    if value is None:
        return goal
    met = value <= bound if lower_is_better else value >= bound
    return f"{goal}: {'met' if met else '**missed**'}"


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])

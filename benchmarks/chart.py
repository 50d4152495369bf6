"""The results as a picture: one panel for each workload in which fetchsafe met a peer, whoever won."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.results import Section

_OURS, _PEER = "#1f6feb", "#9aa4af"
_COLUMNS = 2


def draw(sections: Sequence[Section], path: Path) -> bool:
    """Returns whether there was anything to draw."""
    races = [(section.title, times) for section in sections if len(times := _times(section)) > 1]
    races = [(title, times) for title, times in races if "fetchsafe" in times]
    if not races:
        return False
    rows = -(-len(races) // _COLUMNS)
    # Text stays text and ids are fixed, so that the file is small and a redraw makes a small diff.
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart", "font.size": 9}):
        figure = Figure(figsize=(11, 0.4 + 1.8 * rows), layout="constrained")
        figure.suptitle("Median wall time; shorter is better")
        for number, (title, times) in enumerate(races, 1):
            _panel(figure.add_subplot(rows, _COLUMNS, number), title, times)
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, metadata={"Date": None})
    return True


def _times(section: Section) -> dict[str, float]:
    """Leaves out the runs that only calibrate a figure."""
    return {
        label: sample.wall
        for label, sample in section.medians.items()
        if not label.startswith(("fetchsafe ", "drain")) and not label.endswith("start-up")
    }


def _panel(axes: Axes, title: str, times: dict[str, float]) -> None:
    labels = sorted(times, key=times.__getitem__, reverse=True)
    colours = [_OURS if label == "fetchsafe" else _PEER for label in labels]
    bars = axes.barh(labels, [times[label] for label in labels], color=colours, height=0.7)
    axes.bar_label(bars, fmt="%.2f s", padding=3)
    axes.set_title(textwrap.fill(title, 42), loc="left", fontsize=9, fontweight="bold")
    axes.set_xlim(0, 1.18 * max(times.values()))
    axes.set_xticks([])
    axes.tick_params(length=0)
    axes.set_frame_on(False)

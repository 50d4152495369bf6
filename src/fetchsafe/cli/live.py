"""Draws the total, the active files and the latest retry in a terminal, and erases them at the end."""

import sys
import time

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from fetchsafe.cli.screen import Line, fitted
from fetchsafe.core.text import printable
from fetchsafe.core.units import human_size
from fetchsafe.runtime.monitor import Progress

_FILES_SHOWN = 4
_REDRAW_GAP = 0.19
_RETRY_SHOWN_FOR = 6.0


class LiveView:
    """Redraws the progress in place, and prints other lines above it."""

    def __init__(self) -> None:
        self._console = Console(file=sys.stderr)
        self._live = Live(
            console=self._console, transient=True, auto_refresh=False, redirect_stdout=False, redirect_stderr=False
        )
        self._live.start()
        self._drawn_at = 0.0
        self._retry = "", 0.0

    def update(self, progress: Progress, figures: list[str]) -> None:
        now, width = time.monotonic(), self._console.width
        if now - self._drawn_at < _REDRAW_GAP:
            return
        self._drawn_at = now
        total = Table.grid(padding=(0, 1), expand=True)
        for ratio in (None, 1, None):
            total.add_column(ratio=ratio, no_wrap=True)
        share = f"{progress.done * 100 // max(progress.total, 1):3}%"
        total.add_row(Text(progress.phase.capitalize(), "bold"), ProgressBar(progress.total, progress.done), share)
        rows: list[RenderableType] = [total, _one_line("  " + "   ".join(figures))]
        for file in progress.active[:_FILES_SHOWN]:
            name, room = printable(file.path), max(width - 24, 10)
            name = name if len(name) <= room else "..." + name[3 - room :]
            rows.append(
                _one_line(f"  {file.done * 100 // max(file.total, 1):3}% of {human_size(file.total):>8}  {name}", "dim")
            )
        message, since = self._retry
        if message and now - since < _RETRY_SHOWN_FOR:
            rows.append(_one_line(message, "yellow"))
        self._live.update(Group(*rows), refresh=True)

    def retry(self, message: str, count: int) -> None:
        self._retry = f"  retry {count:,}: {printable(message)}", time.monotonic()

    def print(self, line: Line) -> None:
        label, rest = fitted(line, self._console.width)
        self._console.print(Text.assemble((label, line.colour), rest), soft_wrap=True)

    def close(self) -> None:
        self._live.stop()


def _one_line(text: str, style: str = "") -> Text:
    return Text(text, style, no_wrap=True, overflow="crop")

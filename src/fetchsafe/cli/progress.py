"""Shows progress on stderr: a live display in a terminal, and a plain line now and then in a log."""

import sys
import time
from collections import deque
from typing import TYPE_CHECKING

from fetchsafe.cli.screen import Line, is_terminal, show
from fetchsafe.core.units import human_duration, human_size, part_of
from fetchsafe.runtime.monitor import Event, Notice, Progress

if TYPE_CHECKING:
    from fetchsafe.cli.live import LiveView

_SPEED_WINDOW = 5.0
_WORTH_SHOWING_AFTER = 0.3
_FIRST_LOG_GAP = 2.0
_LONGEST_LOG_GAP = 60.0
_RETRIES_ALWAYS_LOGGED = 10
_REPEAT_GAP = 5.0
_LABELS = {"info": ("info: ", "cyan"), "warning": ("warning: ", "yellow"), "retry": ("retry: ", "yellow")}


class Display:
    """Turns a command's events into progress and notices on stderr."""

    def __init__(self, *, quiet: bool, bars: bool) -> None:
        self._quiet, self._bars = quiet, bars and not quiet
        self._in_terminal = is_terminal(sys.stderr)
        self._view: LiveView | None = None
        self._marks: deque[tuple[float, int]] = deque()
        self._phase = ""
        self._began = time.monotonic()
        self._log_gap, self._logged_at = _FIRST_LOG_GAP, self._began
        self._retries = 0
        self._last_notice: dict[str, float] = {}

    def __call__(self, event: Event) -> None:
        if isinstance(event, Notice):
            self._notice(event)
        elif self._bars:
            self._progress(event)

    def close(self) -> None:
        view, self._view = self._view, None
        if view:
            view.close()

    def _notice(self, notice: Notice) -> None:
        if self._quiet and notice.kind != "warning":
            return
        now, message = time.monotonic(), notice.message
        if notice.kind == "retry":
            self._retries += 1
            if self._view:
                self._view.retry(message, self._retries)
                return
        # Many connections tend to hit one trouble together.
        topic = "retry" if notice.kind == "retry" and self._retries > _RETRIES_ALWAYS_LOGGED else message.split(";")[0]
        if now - self._last_notice.get(topic, -_REPEAT_GAP) < _REPEAT_GAP:
            return
        self._last_notice[topic] = now
        if topic == "retry":
            message += f" ({self._retries:,} retries so far)"
        line = Line(message, *_LABELS.get(notice.kind, ("info: ", "yellow")))
        if self._view:
            self._view.print(line)
        else:
            show(sys.stderr, [line])

    def _progress(self, progress: Progress) -> None:
        now, marks = time.monotonic(), self._marks
        if progress.phase != self._phase or (marks and progress.moved < marks[-1][1]):
            self._phase = progress.phase
            marks.clear()
        marks.append((now, progress.moved))
        while len(marks) > 2 and now - marks[1][0] > _SPEED_WINDOW:
            marks.popleft()
        speed = (progress.moved - marks[0][1]) / (now - marks[0][0]) if now - marks[0][0] > 0.05 else 0
        figures = [part_of(progress.done, progress.total), f"{progress.files_done:,}/{progress.files_total:,} files"]
        if speed:
            figures += [
                f"{human_size(speed)}/s",
                f"ETA {human_duration(round((progress.total - progress.done) / speed))}",
            ]

        if self._in_terminal:
            if self._view is None and now - self._began > _WORTH_SHOWING_AFTER and progress.done < progress.total:
                from fetchsafe.cli.live import LiveView

                self._view = LiveView()
            if self._view:
                self._view.update(progress, figures)
        elif now - self._logged_at >= self._log_gap and progress.done < progress.total:
            self._logged_at, self._log_gap = now, min(self._log_gap * 1.5, _LONGEST_LOG_GAP)
            show(sys.stderr, [Line(f"{time.strftime('%H:%M:%S')} {progress.phase}: {', '.join(figures)}")])

"""Asks a person at a terminal which quant to fetch. A script that nobody watches goes on after a minute."""

import contextlib
import sys
import time
from collections.abc import Mapping

from fetchsafe.cli.screen import Line, show
from fetchsafe.core.units import human_size

_PATIENCE = 60.0
_KEY_POLL = 0.1


def ask_for_quant(sizes: Mapping[str, int]) -> str | None:
    """`sizes` has the smallest first. None stands for all of them."""
    by_number = {str(number): name for number, name in enumerate(sizes, 1)}
    rows = (Line(f"{human_size(sizes[name]):>9}  {name}", f"{number:>4}", "cyan") for number, name in by_number.items())
    heading = Line(f"This repo has {len(sizes)} quants. To skip this question, name one: REPO:QUANT.")
    show(sys.stderr, [heading, *rows, Line(f"{human_size(sum(sizes.values())):>9}  every file", " all", "cyan")])
    answers = {name.lower(): name for name in sizes} | by_number
    while True:  # a wrong answer may be a script's next line, so every wait has a limit
        print(f"Which one? (all, if there is no answer in {_PATIENCE:.0f} s) ", end="", file=sys.stderr, flush=True)
        line = ""
        try:
            line = _read_line()
        finally:
            if not line:  # after Ctrl-C too, the cursor is still behind the question
                print(file=sys.stderr)
        answer = line.strip().lstrip(":").lower()
        if not line or answer == "all" or answer in answers:
            return answers.get(answer)
        show(sys.stderr, [Line(f"Type a number from 1 to {len(sizes)}, a quant's name, or all. Ctrl-C stops.")])


def _read_line() -> str:
    """Empty if nothing is typed in time, or the terminal has gone."""
    with contextlib.suppress(OSError):
        if _is_typed_within(_PATIENCE):
            return sys.stdin.readline()
    return ""


def _is_typed_within(seconds: float) -> bool:
    if sys.platform == "win32":
        import msvcrt

        deadline = time.monotonic() + seconds
        while not msvcrt.kbhit() and time.monotonic() < deadline:
            time.sleep(_KEY_POLL)
        return msvcrt.kbhit()
    import select

    return bool(select.select([sys.stdin], [], [], seconds)[0])

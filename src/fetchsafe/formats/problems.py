"""Words the problems that every format shares."""

from fetchsafe.core.units import human_size, part_of
from fetchsafe.formats.base import Problem

MAX_QUOTED = 80


class Stop(Exception):
    """Ends a check at a problem that makes the rest of the file unreadable."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem.detail)
        self.problem = problem


def shown(text: str | bytes) -> str:
    """Text from a file, made short and free of control characters."""
    if isinstance(text, bytes):
        text = text[: 4 * MAX_QUOTED + 4].decode(errors="replace")
    if len(text) > MAX_QUOTED:
        text = text[: MAX_QUOTED - 3] + "..."
    return "".join(char if char.isprintable() else "?" for char in text)


def first_of(names: list[str]) -> str:
    """`a`, or `a and 3 more`."""
    return shown(names[0]) + (f" and {len(names) - 1:,} more" if len(names) > 1 else "")


def short_of(size: int, expected: int, loss: str = "") -> Problem:
    """A cut file whose whole size is known."""
    return Problem("truncated", part_of(size, expected) + (f", {loss}" if loss else ""), expected_size=expected)


def cut(size: int, where: str) -> Problem:
    """A cut file whose whole size is not known."""
    return Problem("truncated", f"ends after {human_size(size)}, {where}")


def surplus(size: int, end: int, *, damage: bool) -> Problem:
    return Problem("surplus", f"{human_size(size - end)} past the end of the data", damage, end, end)


def malformed(detail: str, offset: int | None = None) -> Problem:
    return Problem("malformed", detail, offset=offset)


def zeroed(place: str, offset: int | None = None) -> Problem:
    return Problem("zeroed", f"zeros in place of {place}", offset=offset)


def oddity(detail: str) -> Problem:
    return Problem("oddity", detail, damage=False)


def too_large(what: str) -> Problem:
    return Problem("too-large", f"not fully checked: {what}", damage=False)

"""Finds the known errors in a log."""

from fetchsafe.diagnose.known_error import KnownError
from fetchsafe.diagnose.other_errors import OTHER_ERRORS
from fetchsafe.diagnose.read_errors import READ_ERRORS

KNOWN_ERRORS = (*READ_ERRORS, *OTHER_ERRORS)

_MOST_OCCURRENCES = 500
_NEARBY_BYTES = 1500
# Quotes and backslashes vary with how often a message went through repr() or JSON, and colons between versions.
_IGNORED = b" \t\r\n\\\"':"


def squeezed(text: str) -> bytes:
    return text.encode("utf-8", "replace").translate(None, _IGNORED).lower()


def find_known_errors(log: bytes) -> list[KnownError]:
    """The errors in a `squeezed` log. Python prints the root cause of a chain first, so the log's order is kept."""
    positions = {error: _first_position(error, log) for error in KNOWN_ERRORS}
    found = [error for error in KNOWN_ERRORS if positions[error] >= 0]
    return sorted(found, key=lambda error: (error.is_vague, positions[error]))


def _first_position(error: KnownError, log: bytes) -> int:
    near, unless = [squeezed(text) for text in error.near], tuple(map(squeezed, error.unless))
    positions = []
    for phrase in map(squeezed, error.phrases):
        end = 0
        for _ in range(_MOST_OCCURRENCES):
            start = log.find(phrase, end)
            if start < 0:
                break
            end = start + len(phrase)
            nearby = log[max(0, start - _NEARBY_BYTES) : end + _NEARBY_BYTES]
            if not log.startswith(unless, end) and (not near or any(text in nearby for text in near)):
                positions.append(start)
                break
    return min(positions, default=-1)

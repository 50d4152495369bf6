"""Puts an explanation into sentences."""

from fetchsafe.core.report import Explanation, Finding
from fetchsafe.core.units import human_size
from fetchsafe.diagnose.known_error import OTHER_COPY
from fetchsafe.diagnose.logs import Clues

_MOST_NAMED = 3


def listed(names: list[str]) -> str:
    return ", ".join(names[:_MOST_NAMED]) + (f" and {len(names) - _MOST_NAMED} more" if names[_MOST_NAMED:] else "")


def verdict(report: Explanation, clues: Clues, absent: list[str]) -> str:
    def of(severity: str) -> list[Finding]:
        return [finding for finding in report.findings if finding.severity == severity]

    if report.status == "damaged":
        return _damage(of("damage"), clues)
    if report.status == "broken-upstream":
        return f"Your copy is exact, but the original is broken: {listed([f.path for f in of('upstream')])}."
    if not report.targets:
        return "No files were checked, so this says nothing about the download."
    if absent:
        return f"The download is incomplete: it lacks {listed(absent)}, which the repo has."
    if not report.ok:
        return "No damage was found, but the files that the loader needs could not be verified."
    return "The files are intact: they match the originals, so downloading again will not help."


def _damage(damage: list[Finding], clues: Clues) -> str:
    short = [f for f in damage if f.kind == "truncated" and f.expected_size and f.size is not None]
    lacking = sum((f.expected_size or 0) - (f.size or 0) for f in short)
    amount = f", {human_size(lacking)} short" + (f" ({lacking:,} bytes)" if lacking >= 1000 else "")
    sentence = f"The files are damaged: {listed([f.path for f in damage])}{amount if lacking > 0 else ''}."
    if any(error.may_come_from(finding.path, finding.kind) for error in clues.errors for finding in damage):
        return f"{sentence} The cause is not memory or the GPU."
    return f"{sentence} The error may have another cause as well."


def meaning(report: Explanation, clues: Clues, *, has_cause: bool, is_looked_at: bool, is_sound: bool) -> list[str]:
    """What the error says, less the guesses that the check has made needless.

    `is_looked_at`: files of the kind that failed were read. `is_sound`: and their structure has no fault.
    """
    if not clues.errors:
        quoted = f" ({clues.last_exception})" if clues.last_exception else ""
        return [f"The error in the log is not one that fetchsafe knows{quoted}."]
    error = clues.errors[0]
    if has_cause and error.signs:  # it names a kind of damage, and the files show something else
        return []
    guess = "" if is_looked_at or has_cause else error.usually
    is_advised = not has_cause and (report.ok or (is_sound and bool(error.signs) and error.when_intact is OTHER_COPY))
    return [f"About the error: {error.meaning} {guess}".rstrip(), *([error.when_intact] if is_advised else [])]

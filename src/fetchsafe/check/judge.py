"""The one rule for a file: from what was expected and what was observed, what a check says and what a repair may do.

A digest cannot tell a flipped bit from a fine-tune, so a check never asks why a file differs. Where the file may be
someone's work, the remedy is a tested one: the repair compares the old bytes with the right ones, and decides then.
"""

from typing import Literal, NamedTuple

from fetchsafe.core.report import State
from fetchsafe.formats.base import Problem
from fetchsafe.stores.scan import Fetch, Remedy, Trust

Condition = Literal[
    "matches",
    "matches-unloadable",
    "sound-unhashed",
    "extra",
    "unchecked",
    "unusable",
    "leads-elsewhere",
    "other-commit",
    "cut",
    "zeroed",
    "differs",
]
"""What a look at one file shows.

matches              It has the expected digest.
matches-unloadable   It has the expected digest, and the repo's own file is broken.
sound-unhashed       Its size and structure are right, and the check is a quick one.
extra                The repo does not have it, and it is not broken.
unchecked            It is unreadable or open for writing, or it is sound and has no digest.
unusable             It is absent, empty, malformed, a pointer or a page.
leads-elsewhere      It is a broken link or a git clone's pointer, and names other weights than the repo's.
other-commit         It is this repo's file, at another commit.
cut                  It is cut short, is too long, or is an unfinished download of aria2c.
zeroed               It has runs of zeroed sectors.
differs              It looks sound, and has another digest.
"""

WITHOUT_FAULT = ("proven", "sound", "noted")
_STATE_OF: dict[Condition, State] = {
    "matches": "proven",
    "matches-unloadable": "broken-upstream",
    "sound-unhashed": "sound",
    "extra": "noted",
    "unchecked": "unproven",
}
_MAY_BE_DAMAGE = Problem("unproven", "it differs from the repo's file: damage, your own work or another version")
_MAY_BE_ANOTHER_REPOS = Problem("unproven", "it differs from the repo's file, and nothing says that it came from there")


class Observed(NamedTuple):
    """The result of a check's third step, for one file."""

    condition: Condition
    problem: Problem | None = None
    cost: int | None = None
    """The bytes that mending it would fetch, where that can be told."""
    remarks: tuple[Problem, ...] = ()
    """Worth a note, whatever the condition."""
    is_stored_by_digest: bool = False
    """It lies in a content-addressed store and is not text, so it is nobody's work."""


class Outcome(NamedTuple):
    """What a check says of one file."""

    state: State
    problem: Problem | None = None
    remedy: Remedy | None = None
    cost: int | None = None
    remarks: tuple[Problem, ...] = ()
    is_unfinished: bool = False
    """The file is absent, or still an earlier commit's, because its download never ended."""
    may_be_work: bool = False
    """Mending it may displace someone's work, and no comparison can tell: its repo is a guess, or it has no bytes."""


def judge(trust: Trust | None, observed: Observed, any_weight_matches: bool) -> Outcome:
    """`trust` is None for a file with no expected digest. `any_weight_matches` confirms that the repo is right."""
    condition, problem, cost, remarks, is_stored_by_digest = observed
    if condition in _STATE_OF:
        return Outcome(_STATE_OF[condition], problem, remarks=remarks)
    if trust is None:
        return Outcome("damaged", problem, None, cost)

    is_repo_known = trust > Trust.GUESSED or any_weight_matches
    if condition in ("unusable", "leads-elsewhere", "other-commit"):
        mended = Outcome("damaged", problem, Fetch(), cost, may_be_work=condition == "leads-elsewhere")
        return mended if is_repo_known else Outcome("damaged", problem)

    tested = Fetch(is_tested=not is_stored_by_digest)
    if condition == "cut" or (condition == "zeroed" and is_repo_known):
        return Outcome("damaged", problem, tested, cost)
    if trust is Trust.GUESSED:
        return Outcome("unproven", _MAY_BE_ANOTHER_REPOS, may_be_work=True)
    if trust is Trust.SAVED or any_weight_matches:
        return Outcome("damaged", problem, tested, cost)
    return Outcome("unproven", _MAY_BE_DAMAGE, tested, cost)

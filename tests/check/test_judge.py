"""The rule for a file that differs, as one table."""

from itertools import product
from typing import get_args

import pytest

from fetchsafe.check.judge import Condition, Observed, judge
from fetchsafe.formats.base import Problem
from fetchsafe.stores.scan import Trust

# What a check says, and what a repair does: "mend", mend after the "test", mend only if "told" to, or leave ("-").
# The columns are SAVED, STATED and GUESSED, each with another weight file that matches and without; then no digest.
TABLE = """
matches             ok -      ok -      ok -      ok -      ok -      ok -      ok -
matches-unloadable  exit4 -   exit4 -   exit4 -   exit4 -   exit4 -   exit4 -   exit4 -
sound-unhashed      quick -   quick -   quick -   quick -   quick -   quick -   quick -
extra               note -    note -    note -    note -    note -    note -    note -
unchecked           exit3 -   exit3 -   exit3 -   exit3 -   exit3 -   exit3 -   exit3 -
unusable            exit1 mend exit1 mend exit1 mend exit1 mend exit1 mend exit1 -    exit1 -
leads-elsewhere     exit1 told exit1 told exit1 told exit1 told exit1 told exit1 -    exit1 -
other-commit        exit1 mend exit1 mend exit1 mend exit1 mend exit1 mend exit1 -    exit1 -
cut                 exit1 test exit1 test exit1 test exit1 test exit1 test exit1 test exit1 -
zeroed              exit1 test exit1 test exit1 test exit1 test exit1 test exit3 -    exit1 -
differs             exit1 test exit1 test exit1 test exit3 test exit3 -    exit3 -    exit1 -
"""
COLUMNS = [*product([Trust.SAVED, Trust.STATED, Trust.GUESSED], [True, False]), (None, False)]
ROWS = {row[0]: row[1:] for row in map(str.split, TABLE.strip().splitlines())}
WORDS = {"proven": "ok", "sound": "quick", "noted": "note", "damaged": "exit1", "unproven": "exit3"}
WORDS["broken-upstream"] = "exit4"


def said(outcome):
    if outcome.remedy is None:
        return [WORDS[outcome.state], "-"]
    return [WORDS[outcome.state], "told" if outcome.may_be_work else "test" if outcome.remedy.is_tested else "mend"]


@pytest.mark.parametrize("condition", get_args(Condition))
def test_each_condition_is_judged_as_the_table_says(condition):
    observed = Observed(condition, Problem("kind", "detail"))
    assert [word for trust, confirmed in COLUMNS for word in said(judge(trust, observed, confirmed))] == ROWS[condition]


@pytest.mark.parametrize("condition", ["cut", "zeroed", "differs"])
def test_weights_in_a_content_addressed_store_are_restored_without_the_test(condition):
    observed = Observed(condition, Problem("kind", "detail"), is_stored_by_digest=True)
    assert said(judge(Trust.SAVED, observed, False)) == ["exit1", "mend"]

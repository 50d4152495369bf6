"""`verify` and `audit`: judge places and report. Nothing is written."""

from collections.abc import Iterable, Sequence

from fetchsafe.check.place import Place
from fetchsafe.commands import hints
from fetchsafe.commands.survey import Survey
from fetchsafe.commands.targets import Targets
from fetchsafe.commands.verdicts import hash_ahead, judge, look_for_updates
from fetchsafe.core.report import Check

_MOST_UPDATE_CHECKS = 8


def verify_targets(targets: Targets, names: Sequence[str], words: Sequence[str]) -> Check:
    session, quick, survey = targets.session, targets.quick, Survey(targets, names)
    # A quick check holds one place in memory at a time.
    places: Iterable[Place] = (place for reading in survey.readings for place in reading())
    if not quick:
        places = list(places)
        wants_news = not (targets.lock or targets.claim.revision)
        notes = [look_for_updates(session, place) for place in places[:_MOST_UPDATE_CHECKS] if wants_news]
        hash_ahead(session, places)
        for add_note in notes:
            add_note()
    report = Check()
    survey.sum_up(report, (judge(session, place, quick=quick) for place in places))
    report.hint = hints.after_check(report, words)
    return report


def audit_cache(targets: Targets, words: Sequence[str]) -> Check:
    return verify_targets(targets, (), words)

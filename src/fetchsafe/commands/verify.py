"""`verify` and `audit`: judge places and report. Nothing is written."""

from collections.abc import Iterable, Sequence

from fetchsafe.check.place import Place
from fetchsafe.commands import hints
from fetchsafe.commands.arguments import as_words, targets_of
from fetchsafe.commands.query import Query
from fetchsafe.commands.session import Session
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


def verify_query(session: Session, q: Query) -> Check:
    words = as_words(
        q.names,
        repo=q.repo,
        revision=q.revision,
        repo_type=q.repo_type,
        lock=q.lock,
        cache_dir=q.cache_dir,
        endpoint=q.endpoint,
    )
    targets = targets_of(session, q.repo, q.revision, q.repo_type, q.lock, q.quick)
    return verify_targets(targets, q.names, words)

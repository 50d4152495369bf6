"""`verify` and `audit`: judge places and report. Nothing is written."""

import os
from collections.abc import Iterable, Sequence

from fetchsafe.check.place import Place
from fetchsafe.core.report import Check, Finding
from fetchsafe.ops import hints
from fetchsafe.ops.shared_store import SharedStore
from fetchsafe.ops.targets import Targets
from fetchsafe.ops.verdicts import Tally, hash_ahead, judge, look_for_updates, require_something


def verify_targets(targets: Targets, names: Sequence[str], words: Sequence[str]) -> Check:
    session, quick = targets.session, targets.quick
    readings = [reading for name in names for reading in targets.named(name)]
    places = [place for reading in readings or targets.whole_cache(session.settings.cache_dir) for place in reading()]
    wants_news = not (quick or targets.lock or targets.claim.revision)
    notes = [look_for_updates(session, place) for place in places[:8] if wants_news]
    if not quick:
        hash_ahead(session, places)
    verdicts = [judge(session, place, quick=quick) for place in places]
    for add_note in notes:
        add_note()
    tally = Tally(Check(), quick=quick)
    for judged in verdicts:
        # In a whole cache, a repo with a ref and no snapshot is ordinary.
        if len(places) <= len(names) or judged.place.subjects:
            require_something(judged)
        tally.add(judged)
    return _finish(tally.report, names[0] if names else session.settings.cache_dir, words)


def audit_cache(targets: Targets, words: Sequence[str]) -> Check:
    session, quick, cache_dir = targets.session, targets.quick, targets.session.settings.cache_dir
    shared = SharedStore(cache_dir)
    # A quick audit holds one repo in memory at a time.
    places: Iterable[Place] = (place for reading in targets.whole_cache(cache_dir) for place in reading())
    if not quick:
        places = list(places)
        hash_ahead(session, places)
    tally = Tally(Check(), quick=quick)
    for place in places:
        shared.learn_from(place)
        judged = judge(session, place, quick=quick)
        if place.subjects or judged.findings:
            tally.add(judged, running_is_fine=True)
    tally.report.findings += shared.unreached(session, quick=quick).findings
    is_bare = not os.path.isdir(cache_dir) or not any(True for _ in targets.whole_cache(cache_dir))
    return _finish(tally.report, cache_dir if is_bare else None, words)


def _finish(report: Check, place_if_empty: str | None, words: Sequence[str]) -> Check:
    if place_if_empty and not any(target.files for target in report.targets) and report.ok:
        detail = f"there is nothing to check at {place_if_empty}"
        report.findings.append(Finding(".", "nothing-there", "unchecked", detail, folder=place_if_empty))
    report.hint = hints.after_check(report, words)
    return report

"""`explain`: the verdict comes from the files. The log only says which files, and what its error usually means."""

from collections import defaultdict
from dataclasses import replace

from fetchsafe.check.hashes import Wanted
from fetchsafe.check.judge import Judge
from fetchsafe.check.place import Place
from fetchsafe.check.structure import first_damage, inspect_file, is_needed_to_load
from fetchsafe.core.logs import Clues, read_log
from fetchsafe.core.names import series_of
from fetchsafe.core.report import Explanation, Finding, LoaderError
from fetchsafe.core.units import human_size
from fetchsafe.formats.roles import is_torch_name
from fetchsafe.ops import hints
from fetchsafe.ops.suspects import models_in
from fetchsafe.ops.targets import Targets
from fetchsafe.ops.verdicts import Judged, Tally, judge, require_something

_MOST_NAMED = 3


def explain_log(targets: Targets, log: bytes, path: str | None, flags: list[str]) -> Explanation:
    clues = read_log(log)
    names = [path] if path else models_in(clues, targets.session.settings.cache_dir)
    report = Explanation(errors=[LoaderError(error.name, error.meaning) for error in clues.errors])
    tally, places = Tally(report, quick=False), []
    for rank, name in enumerate(names):
        for place in (place for reading in targets.named(name) for place in reading()):
            judged = _check(targets, place, clues)
            # A second folder in the log, such as a script's output, matters only if it is damaged.
            if rank == 0 or _has(judged, "damage", "upstream"):
                tally.add(judged)
                places.append(place)
        if report.status == "damaged":
            names = [name]
            break
    if not places:
        named = [str(cached.repo) for cached in clues.cached] + clues.paths + clues.repo_ids
        detail = f"the log names {named[0]}, but no such model is here" if named else "the log names no model"
        report.findings.append(Finding(".", "nothing-there", "unchecked", detail))
        report.hint = "name the model's folder, file or cached repo id: fetchsafe explain LOG --path MODEL"
    else:
        report.hint = hints.after_check(report, [hints.as_argument(names[0]), *flags])
    report.answer = [_verdict(report, clues), *_zip_roots(targets, places, clues), *_meaning(report, clues)]
    return report


def _has(judged: Judged, *severities: str) -> bool:
    return any(finding.severity in severities for finding in judged.findings)


def _check(targets: Targets, place: Place, clues: Clues) -> Judged:
    """Headers first, then the shard that was being loaded, then every byte."""
    session = targets.session
    _doubt_extras(targets, place)
    judged = judge(session, place, quick=True)
    if any(finding.severity == "damage" for found in judged.by_subject for finding in found) and all(
        subject.manifest or not place.cache_dir for subject in place.subjects
    ):
        return judged
    for index, subject in enumerate(place.subjects):
        for name in _shards_in_hand(list(subject.files), clues):
            entry = subject.entry(name)
            if entry and not session.hashes.matches(Wanted(subject.path(name), subject.files[name], entry)):
                judged.by_subject[index] = Judge(
                    replace(subject, only=name), session.hashes, session.monitor
                ).findings()
                if _has(judged, "damage"):
                    return judged
    judged = judge(session, place, quick=False)
    require_something(judged)
    return judged


def _doubt_extras(targets: Targets, place: Place) -> None:
    """A loader does not care whether a broken file belongs to the repo."""
    for subject in place.subjects:
        extras = [name for name in subject.files if subject.manifest and not subject.expected(name)]
        for name in filter(is_needed_to_load, extras):
            if first_damage(inspect_file(name, subject.path(name), targets.session.monitor)):
                subject.unprovable.add(name)


def _shards_in_hand(names: list[str], clues: Clues) -> list[str]:
    if clues.shards_loaded is None:
        return []
    loaded, total = clues.shards_loaded
    series = defaultdict(list)
    for name in sorted(names):
        series[series_of(name)].append(name)
    return [shards[loaded] for key, shards in series.items() if key and loaded < len(shards) == total]


def _verdict(report: Explanation, clues: Clues) -> str:
    def named(severity: str) -> str:
        paths = [finding.path for finding in report.findings if finding.severity == severity]
        more = f" and {len(paths) - _MOST_NAMED} more" if paths[_MOST_NAMED:] else ""
        return ", ".join(paths[:_MOST_NAMED]) + more

    if report.status == "damaged":
        short = [f for f in report.findings if f.kind == "truncated" and f.expected_size and f.size is not None]
        lacking = sum((f.expected_size or 0) - (f.size or 0) for f in short)
        amount = f", {human_size(lacking)} short" + (f" ({lacking:,} bytes)" if lacking >= 1000 else "")
        is_the_cause = any(error.blames_files for error in clues.errors)
        not_memory = " It is not memory, nor the GPU." if is_the_cause else ""
        return f"The files are damaged: {named('damage')}{amount if lacking > 0 else ''}.{not_memory}"
    if report.status == "broken-upstream":
        return f"Your copy is faithful, but the Hub's own is broken: {named('upstream')}."
    if not report.targets:
        return "No files were checked, so this says nothing about the download."
    if not report.ok:
        return "No damage was found, but the files are not proven right."
    return "The files are intact: they match the Hub's digests, so downloading again will not help."


def _zip_roots(targets: Targets, places: list[Place], clues: Clues) -> list[str]:
    assumed, _, record = (clues.missing_record or "").partition("/")
    if assumed == "data" or not record:
        return []
    for subject in (subject for place in places for subject in place.subjects):
        for name in filter(is_torch_name, subject.files):
            found = inspect_file(name, subject.path(name), targets.session.monitor)
            if found.zip_root and (root := found.zip_root.rstrip("/")) != assumed and not first_damage(found):
                return [f"The root folder inside {name} is {root}/, and the loader assumes another: {assumed}/."]
    return []


def _meaning(report: Explanation, clues: Clues) -> list[str]:
    if not clues.errors:
        quoted = f" ({clues.last_exception})" if clues.last_exception else ""
        return [f"The error in the log is not one that fetchsafe knows{quoted}."]
    cause = clues.errors[0]
    return [f"About the error: {cause.meaning}", *([cause.when_intact] if report.ok and cause.when_intact else [])]

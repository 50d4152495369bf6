"""`explain`: the verdict comes from the files. The log only says which files, and what its error usually means."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from fetchsafe.check.judge import Judge
from fetchsafe.check.place import Place
from fetchsafe.check.structure import first_damage, inspect_file, is_needed_to_load
from fetchsafe.check.subject import Subject
from fetchsafe.commands import hints
from fetchsafe.commands.arguments import as_words, targets_of
from fetchsafe.commands.folder_places import Claim
from fetchsafe.commands.query import Query
from fetchsafe.commands.session import Session
from fetchsafe.commands.targets import Targets
from fetchsafe.commands.verdicts import Judged, Tally, judge, require_something
from fetchsafe.core.faults import Fault
from fetchsafe.core.report import Explanation, Finding, LoaderError
from fetchsafe.core.units import human_size
from fetchsafe.diagnose.locating import Needed, absent_files, absent_models, files_named, lost_weights, models_in
from fetchsafe.diagnose.logs import Clues, read_log
from fetchsafe.formats.base import Problem
from fetchsafe.names.paths import series_of
from fetchsafe.names.roles import is_torch_name, role_of
from fetchsafe.names.weight_sets import sets_with
from fetchsafe.stores import disk

_MOST_MODELS = 12
_MOST_NAMED = 3
_NOT_FOUND_ERRORS = ("file-not-found", "not-in-cache")
_ABSENT = Problem("nothing-there", "the repo has this file, and it is not here")
_FOREIGN_HINT = "move that file out of the folder, or copy it again from where it came from"
_UNLISTED_HINT = "check that the repo has the file that the loader asks for; offline, only a saved listing can tell"
_PATH_HINT = "add --path with the model's folder, file or repo id; or: fetchsafe audit"


def explain_query(session: Session, q: Query, log: bytes) -> Explanation:
    words = as_words(
        (),
        repo=q.repo,
        revision=q.revision,
        repo_type=q.repo_type,
        lock=q.lock,
        cache_dir=q.cache_dir,
        endpoint=q.endpoint,
    )
    targets = targets_of(session, q.repo, q.revision, q.repo_type, q.lock, q.quick)
    return explain_log(targets, log, next(iter(q.names), None), words)


def explain_log(targets: Targets, log: bytes, path: str | None, flags: list[str]) -> Explanation:
    clues, cache_dir = read_log(log), targets.session.settings.cache_dir
    names = [path] if path else models_in(clues, cache_dir)
    report = Explanation(errors=[LoaderError(error.name, error.meaning) for error in clues.errors])
    tally, places = Tally(report, quick=False), []
    foreign: list[Finding] = []
    claimed = _claimed(targets, names[:_MOST_MODELS])
    for name in names[:_MOST_MODELS]:
        status = report.status
        for judged in _check(targets if name == claimed else replace(targets, claim=Claim()), name, clues):
            foreign += _foreign_damage(judged)
            tally.add(judged)
            places.append(judged.place)
        if report.status != status:
            report.hint = hints.after_check(report, [hints.as_argument(name), *flags])
        if any(map(_stops_a_loader, report.findings)):
            break
    else:
        absent, unlisted = absent_files(clues, places, is_told=bool(path))
        elsewhere = [] if path else absent_models(clues, cache_dir, places, absent)
        gaps = _gaps(names[_MOST_MODELS:], elsewhere or unlisted, places)
        bare = _without_weights(places, clues)
        absent = absent or ([] if bare else list(lost_weights(places)))
        if absent or gaps:
            if report.exit_code in (0, 3) and absent:
                report.hint = _fetching(absent, targets.session, flags)
            elif report.exit_code in (0, 3):
                report.hint = _UNLISTED_HINT if unlisted and not elsewhere else _PATH_HINT
            report.findings += [*(f.subject.finding(f.name, _ABSENT, "unchecked") for f in absent), *gaps]
        elif report.ok and bare:
            detail = f"none of the weights of {bare.repo} is here"
            report.findings.append(Finding(".", "no-weights", "unchecked", detail, folder=bare.path))
            into = [] if bare.cache_dir else ["--local-dir", bare.path]
            report.hint = hints.command("get", [str(bare.repo), "--weights", "auto", *into])
    notes = _zip_roots(targets.session, places, clues)
    if foreign:
        notes.insert(0, f"Not among the repo's files, so no repair can fetch it: {_listed([f.path for f in foreign])}.")
        if all(finding in foreign for finding in report.findings if finding.severity == "damage"):
            report.hint = _FOREIGN_HINT
    report.answer = [_verdict(report, clues), *notes, *_meaning(report, clues)]
    return report


def _foreign_damage(judged: Judged) -> list[Finding]:
    return [
        finding
        for subject, findings in zip(judged.place.subjects, judged.by_subject, strict=True)
        for finding in findings
        if finding.severity == "damage" and finding.path in subject.files and subject.is_foreign(finding.path)
    ]


def _fetching(absent: list[Needed], session: Session, flags: list[str]) -> str:
    """The command that adds the first model's absent files to it, at its commit, each with the rest of its set."""
    place, subject = absent[0].place, absent[0].subject
    names = {file.name for file in absent if file.subject is subject}
    if subject.manifest:
        names |= sets_with(names, subject.manifest.sizes()) - subject.files.keys()
    # A name is also read as a glob.
    patterns = {re.sub(r"\d+(?=-of-\d)", "*", re.sub(r"[\[*?]", r"[\g<0>]", name)) for name in names}
    words = [str(subject.repo), *sorted(patterns), "--revision", str(subject.commit)]
    if not place.cache_dir:
        words += ["--local-dir", disk.plain_path(subject.folder)]
    elif place.cache_dir != session.settings.cache_dir:
        words += ["--cache-dir", place.cache_dir]
    if "--endpoint" in flags:
        words += flags[flags.index("--endpoint") :][:2]
    return hints.command("get", words)


def _read(targets: Targets, name: str) -> list[Place]:
    return [place for reading in targets.named(name) for place in reading()]


def _claimed(targets: Targets, names: list[str]) -> str | None:
    """--repo and --revision describe one model: of several, the first that does not say where it came from."""
    if names[1:] and targets.claim.repo:
        glance = replace(targets, claim=Claim(), quick=True)
        return next((name for name in names if not all(place.repo for place in _read(glance, name))), names[0])
    return names[0] if names else None


def _stops_a_loader(finding: Finding) -> bool:
    return finding.severity == "damage" and is_needed_to_load(finding.path)


def _check(targets: Targets, name: str, clues: Clues) -> list[Judged]:
    """Sizes and headers first, then the shard that was being loaded, then every byte."""
    session = targets.session
    for place in _read_without_hashing(targets, name):
        # Without a listing, damage cannot be told from a fault upstream.
        if all(subject.manifest for subject in place.subjects):
            for judged in _early_verdicts(session, place, clues):
                if any(map(_stops_a_loader, judged.findings)):
                    return [judged]
    verdicts = []
    for place in _read(targets, name):
        _doubt_extras(session, place, files_named(clues))
        verdicts.append(judge(session, place, quick=False))
        require_something(verdicts[-1])
    return verdicts


def _read_without_hashing(targets: Targets, name: str) -> list[Place]:
    """A full reading hashes a whole folder to learn its commit, and a quick one has a listing only for a named repo."""
    quick = replace(targets, quick=True)
    places = _read(quick, name)
    if all(place.cache_dir for place in places):
        return _read(targets, name)
    if len(places) == 1 and places[0].repo and not places[0].subjects[0].manifest:
        return _read(replace(quick, claim=replace(targets.claim, repo=places[0].repo)), name)
    return places


def _early_verdicts(session: Session, place: Place, clues: Clues) -> Iterator[Judged]:
    judged = judge(session, place, quick=True)
    yield judged
    for index, subject in enumerate(place.subjects):
        for name in _shards_in_hand(list(subject.files), clues):
            if subject.covers(name) and (place.cache_dir or _is_current(session, subject, name)):
                found = Judge(replace(subject, only=name), session.hashes, session.monitor).findings()
                judged.by_subject[index] += [finding for finding in found if finding.severity == "damage"]
                yield judged


def _is_current(session: Session, subject: Subject, name: str) -> bool:
    """Sizes alone chose this commit. A shard that has changed since may rightly differ from it."""
    entry = subject.entry(name)
    if not (entry and subject.repo and subject.branch):
        return False
    try:
        newest = session.catalog.listing(subject.repo, subject.branch).entries.get(name)
    except Fault:
        return False
    return newest is not None and newest.digest == entry.digest


def _shards_in_hand(names: list[str], clues: Clues) -> list[str]:
    if clues.shards_loaded is None:
        return []
    loaded, total = clues.shards_loaded
    series = defaultdict(list)
    for name in sorted(names):
        series[series_of(name)].append(name)
    return [shards[loaded] for key, shards in series.items() if key and loaded < len(shards) == total]


def _doubt_extras(session: Session, place: Place, named: set[str]) -> None:
    """A loader does not care whether a file belongs to the repo."""
    for subject in place.subjects:
        extras = [name for name in subject.files if subject.manifest and not subject.expected(name)]
        for name in filter(is_needed_to_load, extras):
            is_named = name.rpartition("/")[2] in named
            if is_named or first_damage(inspect_file(name, subject.path(name), session.monitor)):
                subject.unprovable.add(name)


def _gaps(skipped: list[str], absent: list[str], places: list[Place]) -> list[Finding]:
    """What keeps the verdict on `places` from being one on the log's model."""
    details = [f"the log names {name}, which is not here" for name in absent]
    details += [f"the log names {_listed(skipped)} too: more than are checked at once"] if skipped else []
    details = details or ([] if places else ["the log names no model that is here"])
    return [Finding(".", "nothing-there", "unchecked", detail) for detail in details]


def _without_weights(places: list[Place], clues: Clues) -> Place | None:
    """A download that stopped after the configs is faithful, and of no use, unless it only lends its tokenizer."""
    bare = [p for p in places if not any(s.only or "weights" in map(role_of, s.files) for s in p.subjects)]
    if len(bare) < len(places) and not any(error.name in _NOT_FOUND_ERRORS for error in clues.errors):
        return None
    listings = ((place, s.manifest.entries) for place in bare for s in place.subjects if s.manifest)
    return next((place for place, entries in listings if "weights" in map(role_of, entries)), None)


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_MOST_NAMED]) + (f" and {len(names) - _MOST_NAMED} more" if names[_MOST_NAMED:] else "")


def _verdict(report: Explanation, clues: Clues) -> str:
    def named(severity: str) -> str:
        return _listed([finding.path for finding in report.findings if finding.severity == severity])

    if report.status == "damaged":
        short = [f for f in report.findings if f.kind == "truncated" and f.expected_size and f.size is not None]
        lacking = sum((f.expected_size or 0) - (f.size or 0) for f in short)
        amount = f", {human_size(lacking)} short" + (f" ({lacking:,} bytes)" if lacking >= 1000 else "")
        sentence = f"The files are damaged: {named('damage')}{amount if lacking > 0 else ''}."
        if clues.blames_files and any(map(_stops_a_loader, report.findings)):
            return f"{sentence} It is not memory, nor the GPU."
        return f"{sentence} The error may have another cause as well."
    if report.status == "broken-upstream":
        return f"Your copy is faithful, but the Hub's own is broken: {named('upstream')}."
    if not report.targets:
        return "No files were checked, so this says nothing about the download."
    if absent := [finding.path for finding in report.findings if finding.detail == _ABSENT.detail]:
        return f"The download is incomplete: it lacks {_listed(absent)}, which the repo has."
    if not report.ok:
        return "No damage was found, but the files that the loader needs are not proven right."
    return "The files are intact: they match the Hub's digests, so downloading again will not help."


def _zip_roots(session: Session, places: list[Place], clues: Clues) -> list[str]:
    assumed, _, record = (clues.missing_record or "").partition("/")
    if assumed == "data" or not record:
        return []
    named = files_named(clues)
    for subject in (subject for place in places for subject in place.subjects):
        checkpoints = [name for name in sorted(subject.files) if is_torch_name(name) and role_of(name) == "weights"]
        for name in [name for name in checkpoints if name.rpartition("/")[2] in named] or checkpoints:
            found = inspect_file(name, subject.path(name), session.monitor)
            if found.zip_root and (root := found.zip_root.rstrip("/")) != assumed and not first_damage(found):
                return [f"The root folder inside {name} is {root}/, and the loader assumes another: {assumed}/."]
    return []


def _meaning(report: Explanation, clues: Clues) -> list[str]:
    if not clues.errors:
        quoted = f" ({clues.last_exception})" if clues.last_exception else ""
        return [f"The error in the log is not one that fetchsafe knows{quoted}."]
    cause = clues.errors[0]
    return [f"About the error: {cause.meaning}", *([cause.when_intact] if report.ok and cause.when_intact else [])]

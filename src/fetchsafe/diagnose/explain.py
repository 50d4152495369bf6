"""`explain`: the verdict comes from the files. The log only says which files, and what its error usually means."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from fetchsafe.check.compare import compare
from fetchsafe.check.context import Context
from fetchsafe.check.identify.identity import Identity
from fetchsafe.check.identify.steps import Identified
from fetchsafe.check.results import Checked, Tally, check
from fetchsafe.check.structure import first_damage, inspect_file
from fetchsafe.check.targets import Targets
from fetchsafe.commands import hints
from fetchsafe.commands.query import Query, targets_of
from fetchsafe.commands.session import Session
from fetchsafe.core.faults import Fault
from fetchsafe.core.report import Explanation, Finding, LoaderError
from fetchsafe.core.units import human_size
from fetchsafe.diagnose.locating import Needed, absent_files, absent_models, files_named, lost_weights, models_in
from fetchsafe.diagnose.logs import Clues, read_log
from fetchsafe.formats.base import Problem
from fetchsafe.names.roles import is_needed_to_load, is_torch_name, role_of
from fetchsafe.names.shards import series_of
from fetchsafe.names.weight_sets import sets_with
from fetchsafe.stores import disk
from fetchsafe.stores.store import Statement

_MOST_MODELS = 12
_MOST_NAMED = 3
_NOT_FOUND_ERRORS = ("file-not-found", "not-in-cache")
_ABSENT = Problem("nothing-there", "the repo has this file, and it is not here")
_FOREIGN_HINT = "move that file out of the folder, or copy it again from where it came from"
_UNLISTED_HINT = "check that the repo has the file that the loader asks for; offline, only a saved listing can tell"
_PATH_HINT = "add --path with the model's folder, file or repo id; or: fetchsafe audit"


def explain_query(session: Session, query: Query, log: bytes) -> Explanation:
    targets, path = targets_of(session, query), next(iter(query.names), None)
    clues, cache_dir = read_log(log), session.settings.cache_dir
    names = [path] if path else models_in(clues, cache_dir)
    report = Explanation(errors=[LoaderError(error.name, error.meaning) for error in clues.errors])
    tally = Tally(report, quick=False)
    places: list[Checked] = []
    foreign: list[Finding] = []
    absent: list[Needed] = []
    stated = _stated_model(targets, names[:_MOST_MODELS])
    for name in names[:_MOST_MODELS]:
        status, asked = (report.status if places else None), replace(query, names=(name,))
        if name != stated:
            asked = replace(asked, repo=None, revision=None)
        for checked in _check(targets if name == stated else replace(targets, statement=Statement()), name, clues):
            foreign += _foreign_damage(checked)
            tally.add(checked)
            places.append(checked)
        if report.status != status and not report.ok:
            report.hint = hints.after_check(report, asked)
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
                report.hint = _fetching(absent, session, query)
            elif report.exit_code in (0, 3):
                report.hint = _UNLISTED_HINT if unlisted and not elsewhere else _PATH_HINT
            report.findings += [*map(_absence, absent), *gaps]
        elif report.ok and bare:
            detail = f"none of the weights of {bare.repo} is here"
            report.findings.append(Finding(".", "no-weights", "unchecked", detail, folder=bare.store.path))
            assert bare.repo
            report.hint = hints.to_get(
                session.settings, bare.store, bare.repo, "--weights", "auto", endpoint=query.endpoint
            )
    notes = _zip_roots(session, places, clues)
    if foreign:
        notes.insert(0, f"Not among the repo's files, so no repair can fetch it: {_listed([f.path for f in foreign])}.")
        if all(finding in foreign for finding in report.findings if finding.severity == "damage"):
            report.hint = _FOREIGN_HINT
    report.answer = [_verdict(report, clues, [file.name for file in absent]), *notes, *_meaning(report, clues)]
    return report


def _foreign_damage(checked: Checked) -> list[Finding]:
    return [
        finding
        for comparison in checked.comparisons
        for finding in comparison.findings()
        if finding.severity == "damage" and finding.size is not None and comparison.identity.is_foreign(finding.path)
    ]


def _absence(file: Needed) -> Finding:
    entry = file.identity.entry(file.name)
    return file.identity.location.finding(file.name, _ABSENT, "unchecked", expected_size=entry.size if entry else None)


def _fetching(absent: list[Needed], session: Session, query: Query) -> str:
    """The command that adds the first model's absent files to it, at its commit, each with the rest of its set."""
    place, identity = absent[0].place, absent[0].identity
    names = {file.name for file in absent if file.identity is identity}
    if identity.listing:
        names |= sets_with(names, identity.listing.sizes()) - identity.scan.files.keys()
    # A name is also read as a glob.
    patterns = {re.sub(r"\d+(?=-of-\d)", "*", re.sub(r"[\[*?]", r"[\g<0>]", name)) for name in names}
    if identity.repo is None:
        return (
            f"nothing says where {place.store.path} came from: fetch the file with get, --local-dir and its repo's id"
        )
    words = [*sorted(patterns), "--revision", str(identity.commit)]
    return hints.to_get(
        session.settings,
        place.store,
        identity.repo,
        *words,
        folder=disk.plain_path(identity.scan.folder),
        endpoint=query.endpoint,
    )


def _glancing(targets: Targets) -> Targets:
    return replace(targets, context=replace(targets.context, quick=True))


def _stated_model(targets: Targets, names: list[str]) -> str | None:
    """--repo and --revision describe one model: of several, the first that does not say where it came from."""
    if names[1:] and targets.statement.repo:
        glance = replace(_glancing(targets), statement=Statement())
        return next((name for name in names if not all(place.repo for place in glance.read(name))), names[0])
    return names[0] if names else None


def _stops_a_loader(finding: Finding) -> bool:
    return finding.severity == "damage" and is_needed_to_load(finding.path)


def _check(targets: Targets, name: str, clues: Clues) -> list[Checked]:
    """Sizes and headers first, then the shard that was being loaded, then every byte."""
    context = targets.context
    for place in _read_without_hashing(targets, name):
        # Without a listing, damage cannot be told from a fault upstream.
        if all(identity.listing for identity in place.identities):
            for checked in _early_verdicts(context, place, clues):
                if any(map(_stops_a_loader, checked.findings())):
                    return [checked]
    return [check(_doubting_extras(context, place, files_named(clues)), context) for place in targets.read(name)]


def _read_without_hashing(targets: Targets, name: str) -> list[Identified]:
    """A full reading hashes a whole folder to learn its commit, and a quick one has a listing only for a named repo."""
    quick = _glancing(targets)
    places = quick.read(name)
    if all(place.store.cache_dir for place in places):
        return targets.read(name)
    if len(places) == 1 and places[0].repo and not places[0].identities[0].listing:
        return replace(quick, statement=replace(targets.statement, repo=places[0].repo)).read(name)
    return places


def _early_verdicts(context: Context, place: Identified, clues: Clues) -> Iterator[Checked]:
    glance = check(place, replace(context, quick=True))
    yield glance
    for index, comparison in enumerate(glance.comparisons):
        identity = comparison.identity
        for name in filter(identity.scan.covers, _shards_in_hand(list(identity.scan.files), clues)):
            if place.store.cache_dir or _is_current(context, identity, name):
                shard = compare(replace(identity, scan=replace(identity.scan, only=name)), context)
                damaged = {outcome.name: outcome for outcome in shard.outcomes if outcome.state == "damaged"}
                outcomes = tuple(damaged.get(outcome.name, outcome) for outcome in comparison.outcomes)
                comparisons = list(glance.comparisons)
                comparisons[index] = replace(comparison, outcomes=outcomes)
                yield replace(glance, comparisons=tuple(comparisons))


def _is_current(context: Context, identity: Identity, name: str) -> bool:
    """Sizes alone chose this commit. A shard that has changed since may rightly differ from it."""
    entry = identity.entry(name)
    if not (entry and identity.repo and identity.origin.branch):
        return False
    try:
        newest = context.catalog.listing(identity.repo, identity.origin.branch).entries.get(name)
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


def _doubting_extras(context: Context, place: Identified, named: set[str]) -> Identified:
    """A loader does not care whether a file belongs to the repo."""

    def matters(identity: Identity, name: str) -> bool:
        if not identity.listing or identity.expected(name) or not is_needed_to_load(name):
            return False
        is_named = name.rpartition("/")[2] in named
        return is_named or first_damage(inspect_file(name, identity.scan.path(name), context.monitor)) is not None

    identities = (
        replace(each, unknown=each.unknown | {name for name in each.scan.files if matters(each, name)})
        for each in place.identities
    )
    return replace(place, identities=tuple(identities))


def _gaps(skipped: list[str], absent: list[str], places: list[Checked]) -> list[Finding]:
    """What keeps the verdict on `places` from being one on the log's model."""
    details = [f"the log names {name}, which is not here" for name in absent]
    details += [f"the log names {_listed(skipped)} too: more than are checked at once"] if skipped else []
    details = details or ([] if places else ["the log names no model that is here"])
    return [Finding(".", "nothing-there", "unchecked", detail) for detail in details]


def _without_weights(places: list[Checked], clues: Clues) -> Checked | None:
    """A download that stopped after the configs is faithful, and of no use, unless it only lends its tokenizer."""
    bare = [p for p in places if not any(s.scan.only or "weights" in map(role_of, s.scan.files) for s in p.identities)]
    if len(bare) < len(places) and not any(error.name in _NOT_FOUND_ERRORS for error in clues.errors):
        return None
    listings = ((place, s.listing.entries) for place in bare for s in place.identities if s.listing)
    return next((place for place, entries in listings if "weights" in map(role_of, entries)), None)


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_MOST_NAMED]) + (f" and {len(names) - _MOST_NAMED} more" if names[_MOST_NAMED:] else "")


def _verdict(report: Explanation, clues: Clues, absent: list[str]) -> str:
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
    if absent:
        return f"The download is incomplete: it lacks {_listed(absent)}, which the repo has."
    if not report.ok:
        return "No damage was found, but the files that the loader needs are not proven right."
    return "The files are intact: they match the Hub's digests, so downloading again will not help."


def _zip_roots(session: Session, places: list[Checked], clues: Clues) -> list[str]:
    assumed, _, record = (clues.missing_record or "").partition("/")
    if assumed == "data" or not record:
        return []
    named = files_named(clues)
    for identity in (identity for place in places for identity in place.identities):
        checkpoints = [
            name for name in sorted(identity.scan.files) if is_torch_name(name) and role_of(name) == "weights"
        ]
        for name in [name for name in checkpoints if name.rpartition("/")[2] in named] or checkpoints:
            found = inspect_file(name, identity.scan.path(name), session.monitor)
            if found.zip_root and (root := found.zip_root.rstrip("/")) != assumed and not first_damage(found):
                return [f"The root folder inside {name} is {root}/, and the loader assumes another: {assumed}/."]
    return []


def _meaning(report: Explanation, clues: Clues) -> list[str]:
    if not clues.errors:
        quoted = f" ({clues.last_exception})" if clues.last_exception else ""
        return [f"The error in the log is not one that fetchsafe knows{quoted}."]
    cause = clues.errors[0]
    return [f"About the error: {cause.meaning}", *([cause.when_intact] if report.ok and cause.when_intact else [])]

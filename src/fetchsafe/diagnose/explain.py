"""`explain`: the verdict comes from the files. The log only says which files, and what its error usually means."""

import os
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fetchsafe.check.results import Checked, Tally
from fetchsafe.commands import hints
from fetchsafe.commands.query import Query, targets_of
from fetchsafe.commands.session import Session
from fetchsafe.core.report import Explanation, Finding, LoaderError
from fetchsafe.diagnose import answer
from fetchsafe.diagnose.answer import listed
from fetchsafe.diagnose.checking import check_cheapest_first, stated_model, stops_a_loader
from fetchsafe.diagnose.evidence import Cause, as_a_loader_sees, causes, files_of
from fetchsafe.diagnose.locating import (
    Needed,
    absent_files,
    absent_models,
    as_patterns,
    lost_weights,
    members_beside,
    models_in,
    not_in_repo,
    passed_over,
)
from fetchsafe.diagnose.logs import Clues, read_log
from fetchsafe.diagnose.search import search
from fetchsafe.formats.base import Problem
from fetchsafe.names.roles import role_of
from fetchsafe.names.weight_sets import sets_with
from fetchsafe.stores import disk
from fetchsafe.stores.store import Statement

_MOST_MODELS = 12
_NOT_FOUND_ERRORS = ("file-not-found", "not-in-cache")
_ABSENT = Problem("nothing-there", "the repo has this file, and it is not here")
_ABSENT_SHARD = Problem("missing", "other parts of the same weights are here")
_FOREIGN_HINT = "move that file out of the folder, or copy it again from where it came from"
_UNLISTED_HINT = "check that the repo has the file that the loader asks for"
_UNPROVEN_HINT = "compare that file with the place that it came from; --repo and --revision name another source"
_PATH_HINT = "add --path with the model's folder, file or repo id; or: fetchsafe audit"
_ELSEWHERE_HINT = "check the file that failed by itself, with fetchsafe verify and its path; or: fetchsafe audit"


def explain_query(session: Session, query: Query, log: bytes, used: Sequence[str] = ()) -> Explanation:
    """`used` are the paths of models that the program is known to have read, the latest first."""
    return _Explainer(session, query, read_log(log), used).explanation()


class _Explainer:
    """Builds one explanation."""

    def __init__(self, session: Session, query: Query, clues: Clues, used: Sequence[str]) -> None:
        self._session, self._query, self._clues, self._used = session, query, clues, used
        self._targets = targets_of(session, query)
        self._is_told = bool(query.names)
        errors = [LoaderError(error.name, f"{error.meaning} {error.usually}".rstrip()) for error in clues.errors]
        self._report = Explanation(errors=errors)
        self._tally = Tally(self._report, quick=False)
        self._places: list[Checked] = []
        self._absent: list[Needed] = []
        self._notes: list[str] = []
        self._causes: list[Cause] = []

    def explanation(self) -> Explanation:
        report, clues, context = self._report, self._clues, self._targets.context
        names = list(self._query.names) or models_in(clues, context.settings.cache_dir, self._used)
        stated = stated_model(self._targets, names[:_MOST_MODELS])
        if not (any(self._check(name, is_stated=name == stated) for name in names[:_MOST_MODELS]) or self._search()):
            self._account_for_the_rest(names[_MOST_MODELS:])
        self._mention_foreign_files()
        self._causes += self._causes_shown()
        for cause in self._causes[:1]:
            self._notes.append(cause.sentence)
            # Damage that can be repaired comes first.
            if cause.hint and not any(f.severity == "damage" and f.bytes_to_fetch for f in report.findings):
                report.hint = cause.hint
        is_looked_at = self._has_read_its_kind() or report.exit_code in (0, 1, 4)
        is_sound = is_looked_at and report.exit_code == 3
        meaning = answer.meaning(
            report, clues, has_cause=bool(self._causes), is_looked_at=is_looked_at, is_sound=is_sound
        )
        report.answer = [answer.verdict(report, clues, [file.name for file in self._absent]), *self._notes, *meaning]
        return report

    def _check(self, name: str, *, is_stated: bool) -> bool:
        """Check a model, or a lone shard with the rest of its set. True once the cause is found."""
        first = len(self._places)
        if self._check_one(name, is_stated):
            return True
        for place in self._places[first:]:
            for identity in place.identities[:1]:
                only = identity.scan.only or ""
                if role_of(only) != "weights":
                    continue
                folder, base = os.path.split(disk.plain_path(identity.scan.path(only)))
                present, absent = members_beside(folder, base)
                lacking = [Needed(place, identity, posixpath.join(posixpath.dirname(only), each)) for each in absent]
                if lacking:
                    self._report.findings += [_absence(file, is_damage=True) for file in lacking]
                    self._report.hint = self._fetching(lacking)
                    return True
                if any(self._check_one(os.path.join(folder, each), is_stated) for each in present):
                    return True
        return False

    def _check_one(self, name: str, is_stated: bool) -> bool:
        report, clues = self._report, self._clues
        status, asked, targets = (
            report.status if self._places else None,
            replace(self._query, names=(name,)),
            self._targets,
        )
        if not is_stated:
            asked, targets = replace(asked, repo=None, revision=None), replace(targets, statement=Statement())
        for checked in check_cheapest_first(targets, name, clues):
            self._places.append(as_a_loader_sees(checked, clues, targets.context))
            self._tally.add(self._places[-1])
        if report.status != status and not report.ok:
            report.hint = hints.after_check(report, asked)
        return any(stops_a_loader(finding, clues) for finding in report.findings)

    def _causes_shown(self) -> Iterator[Cause]:
        return causes(self._places, self._clues, self._targets.context, self._query.endpoint)

    def _has_read_its_kind(self) -> bool:
        """Whether the checked files include one that the error can be about."""
        error = self._clues.read_error
        checked = (file.name for file, outcome in files_of(self._places) if outcome.state != "noted")
        return error is not None and any(map(error.may_be_about, checked))

    def _search(self) -> bool:
        clues, error = self._clues, self._clues.read_error
        if self._is_told or error is None:
            return False
        # Sound files of that kind do not clear those that the log leaves unnamed, such as an adapter's.
        has_read = self._has_read_its_kind()
        if has_read and (self._used or self._report.exit_code in (1, 4) or any(self._causes_shown())):
            return False
        # A model that the log names by a path, and that is not here, is not to be mistaken for one that is.
        absent = absent_models(clues, self._session.settings.cache_dir, self._places, [])
        if any("/" in name or "\\" in name for name in absent):
            return False
        cleared = {file.name.rpartition("/")[2] for file, _ in files_of(self._places)}
        found = search(replace(self._targets, statement=Statement()), clues, error, cleared)
        if found is None:
            if not has_read:
                self._notes.append("A quick look through the cache and the current folder found no damage that fits.")
            return False
        why = "What the log names shows no such damage" if has_read else "The log gives no path"
        self._notes.append(f"{why}. Of the models whose damage fits its error, {found} was used last.")
        return self._check(found, is_stated=not self._places)

    def _account_for_the_rest(self, skipped: list[str]) -> None:
        """No damage explains the error. Whatever else the log is about keeps the verdict from being a success."""
        report, clues, places = self._report, self._clues, self._places
        absent, unlisted = absent_files(clues, places, is_told=self._is_told)
        elsewhere = [] if self._is_told else absent_models(clues, self._session.settings.cache_dir, places, absent)
        details = [f"the log names {name}, which is not here" for name in elsewhere or unlisted]
        details += [f"the log names {listed(skipped)} too: more than are checked at once"] if skipped else []
        details = details or ([] if places else ["the log names no model that is here"])
        # A program that is known to have taken only a tokenizer or a config has no use for the weights.
        is_missed = not self._used or any(error.name in _NOT_FOUND_ERRORS for error in clues.errors)
        bare = _without_weights(places, clues) if is_missed else None
        self._absent = absent or ([] if bare else list(lost_weights(places)))
        if not (details or self._absent or bare) and clues.read_error and not self._has_read_its_kind():
            details = [f"the error is from reading a {clues.read_error.reads} file, and none is among those checked"]
        if self._is_told and not (details or self._absent or bare):
            others = passed_over(clues, self._session.settings.cache_dir, places)
            details = [f"the log names {listed(others)}, which --path does not cover"] if others else []
        if self._absent or details:
            if report.exit_code in (0, 3):
                advice = _ELSEWHERE_HINT if self._is_told or self._used else _PATH_HINT
                advice = _UNLISTED_HINT if unlisted and not elsewhere else advice
                report.hint = self._fetching(self._absent) if self._absent else advice
            report.findings += [_absence(file, is_damage=False) for file in self._absent]
            report.findings += [Finding(".", "nothing-there", "unchecked", detail) for detail in details]
        elif report.ok and bare:
            detail = f"none of the weights of {bare.repo} is here"
            report.findings.append(Finding(".", "no-weights", "unchecked", detail, folder=bare.store.path))
            assert bare.repo
            settings, endpoint = self._session.settings, self._query.endpoint
            report.hint = hints.to_get(settings, bare.store, bare.repo, "--weights", "auto", endpoint=endpoint)
        elif report.exit_code == 3 and _is_only_foreign_files(places):
            report.hint = _UNPROVEN_HINT
        if not self._absent:
            self._causes += _wrong_requests(clues, places, is_told=self._is_told)

    def _mention_foreign_files(self) -> None:
        foreign = [
            finding
            for place in self._places
            for comparison in place.comparisons
            for finding in comparison.findings()
            if finding.severity == "damage"
            and finding.size is not None
            and comparison.identity.is_foreign(finding.path)
        ]
        if foreign:
            names = listed([finding.path for finding in foreign])
            self._notes.insert(0, f"Not among the repo's files, so no repair can fetch it: {names}.")
            if all(finding in foreign for finding in self._report.findings if finding.severity == "damage"):
                self._report.hint = _FOREIGN_HINT

    def _fetching(self, absent: list[Needed]) -> str:
        """The command that adds the first model's absent files to it, at its commit, each with the rest of its set."""
        place, identity = absent[0].place, absent[0].identity
        names = {file.name for file in absent if file.identity is identity}
        if identity.listing:
            names |= sets_with(names, identity.listing.sizes()) - identity.scan.files.keys()
        if identity.repo is None:
            where = f"nothing says where {place.store.path} came from"
            return f"{where}: add --repo and the id of its repo, and this prints the command that fetches the rest"
        words = [*as_patterns(names), *(["--revision", identity.commit] if identity.commit else [])]
        folder, settings = disk.plain_path(identity.scan.folder), self._session.settings
        return hints.to_get(settings, place.store, identity.repo, *words, folder=folder, endpoint=self._query.endpoint)


def _absence(file: Needed, *, is_damage: bool) -> Finding:
    entry, location = file.identity.entry(file.name), file.identity.location
    size = entry.size if entry else None
    if is_damage:
        return location.finding(file.name, _ABSENT_SHARD, "damage", expected_size=size)
    return location.finding(file.name, _ABSENT, "unchecked", expected_size=size)


def _is_only_foreign_files(places: list[Checked]) -> bool:
    """Whether the repo has answered for all that is unproven, so that asking again would change nothing."""
    unproven = [file for file, outcome in files_of(places) if outcome.state == "unproven"]
    return bool(unproven) and all(file.identity.is_foreign(file.name) for file in unproven)


def _wrong_requests(clues: Clues, places: list[Checked], *, is_told: bool) -> list[Cause]:
    """Where the loader asks for what was never there to download."""
    found = []
    for file in not_in_repo(clues, places, is_told=is_told):
        assert file.identity.listing
        weights = [name for name in sorted(file.identity.listing.entries) if role_of(name) == "weights"]
        has = f"Its weights are {listed(weights)}." if weights else "It has no weights at all."
        sentence = f"{file.identity.repo} has no {file.name} at this commit, so no download can bring it. {has}"
        found.append(Cause(sentence, "ask the loader for a file that the repo has, or name another repo"))
    is_about_weights = any(role_of(name) == "weights" for sought in clues.sought for name in sought.names)
    if is_about_weights and places and len(_bare(places)) == len(places):
        found.append(Cause(f"{places[0].store.path} holds no weights."))
    return found


def _bare(places: list[Checked]) -> list[Checked]:
    return [p for p in places if not any(s.scan.only or "weights" in map(role_of, s.scan.files) for s in p.identities)]


def _without_weights(places: list[Checked], clues: Clues) -> Checked | None:
    """A download that stopped after the configs is faithful, and of no use, unless it only lends its tokenizer."""
    bare = _bare(places)
    if len(bare) < len(places) and not any(error.name in _NOT_FOUND_ERRORS for error in clues.errors):
        return None
    listings = ((place, s.listing.entries) for place in bare for s in place.identities if s.listing)
    return next((place for place, entries in listings if "weights" in map(role_of, entries)), None)

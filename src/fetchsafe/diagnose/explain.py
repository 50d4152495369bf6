"""`explain`: the verdict comes from a check of the files. The log only says which files, and what its error means."""

import os
import posixpath
from collections.abc import Sequence
from dataclasses import replace

from fetchsafe.commands.query import Query
from fetchsafe.commands.verify import verify_query
from fetchsafe.core.model import RepoId
from fetchsafe.core.report import Check, Explanation, Finding, LoaderError
from fetchsafe.core.units import human_size
from fetchsafe.diagnose import absences
from fetchsafe.diagnose.causes import Cause, CauseFinder
from fetchsafe.diagnose.checking import (
    ModelCopy,
    ModelFile,
    check_cheapest_first,
    copies_in,
    files_of,
    is_broken_original,
    is_edit,
    path_of,
    stops_a_loader,
)
from fetchsafe.diagnose.known_errors import OTHER_COPY
from fetchsafe.diagnose.locating import members_beside, models_in, search
from fetchsafe.diagnose.logs import Clues, read_log
from fetchsafe.names.roles import role_of
from fetchsafe.session import Session

_MOST_MODELS = 12
_MOST_NAMED = 3
_NOT_FOUND_ERRORS = ("file-not-found", "not-in-cache")
_ABSENT = "the repo has this file, and it is not here"
_FOREIGN_HINT = "move that file out of the folder, or copy it again from where it came from"
_UNLISTED_HINT = "check that the repo has the file that the loader asks for"
_UNPROVEN_HINT = "compare that file with the place that it came from; --repo and --revision name another source"
_PATH_HINT = "add --path with the model's folder, file or repo id; or: fetchsafe audit"
_ELSEWHERE_HINT = "check the file that failed by itself, with fetchsafe verify and its path; or: fetchsafe audit"


def explain_query(session: Session, query: Query, log: bytes, used: Sequence[str] = ()) -> Explanation:
    """`used` are the paths of the models that the program is known to have read, the latest first."""
    return _Explainer(session, query, read_log(log), used).explanation()


def some_of(names: list[str]) -> str:
    """The first few names, and a count of the others."""
    return ", ".join(names[:_MOST_NAMED]) + (f" and {len(names) - _MOST_NAMED} more" if names[_MOST_NAMED:] else "")


class _Explainer:
    """Checks the log's models until damage explains the error. Failing that, it looks for what is absent."""

    def __init__(self, session: Session, query: Query, clues: Clues, used: Sequence[str]) -> None:
        self._session, self._query, self._clues, self._used = session, query, clues, used
        self._has_path, self._cache_dir = bool(query.names), session.settings.cache_dir
        errors = [LoaderError(error.name, f"{error.meaning} {error.usually}".rstrip()) for error in clues.errors]
        self._report = Explanation(errors=errors)
        self._copies: list[ModelCopy] = []
        self._missed: list[ModelFile] = []
        """The absent files that the log names."""
        self._wanted: list[ModelFile] = []
        """The absent files that it does not name, and that a loader could want."""
        self._remarks: list[str] = []

    def explanation(self) -> Explanation:
        names = list(self._query.names) or models_in(self._clues, self._cache_dir, self._used)
        is_damage_found = self._check_models(names[:_MOST_MODELS]) or self._check_what_a_search_finds()
        cause = self._cause_in_files()
        if cause and cause.finding:
            self._add_finding_of_cause(cause.finding)
        elif not is_damage_found:
            self._account_for_absences(names[_MOST_MODELS:], has_cause=cause is not None)
            cause = cause or self._request_for_what_never_was()
        self._mention_foreign_files()
        report = self._report
        is_repairable = any(finding.severity == "damage" and finding.bytes_to_fetch for finding in report.findings)
        if cause:
            self._remarks.append(cause.sentence)
            if cause.hint and not is_repairable:
                report.hint = cause.hint
        report.answer = [self._verdict(cause), *self._remarks, *self._meaning_of_error(cause)]
        return report

    # Checking

    def _check_models(self, names: list[str]) -> bool:
        """True once damage is found that explains the error."""
        stated = self._model_that_repo_describes(names)
        return any(self._check_with_its_set(name, is_stated=name == stated) for name in names)

    def _model_that_repo_describes(self, names: list[str]) -> str | None:
        """--repo and --revision describe one model: of several, the first that does not say where it came from."""
        if names[1:] and self._query.repo:
            for name in names:
                quick = verify_query(self._session, replace(self._query_for(name, is_stated=False), quick=True))
                if not all(target.repo for target in quick.targets):
                    return name
        return names[0] if names else None

    def _query_for(self, name: str, *, is_stated: bool) -> Query:
        query = replace(self._query, names=(name,))
        return query if is_stated else replace(query, repo=None, revision=None)

    def _check_with_its_set(self, name: str, *, is_stated: bool) -> bool:
        """Check a model, or a lone shard and then the other shards of its set."""
        first = len(self._copies)
        if self._check(name, is_stated):
            return True
        for copy in self._copies[first:]:
            if not (copy.only and role_of(copy.only) == "weights"):
                continue
            folder, base_name = os.path.split(copy.path(copy.only))
            present, absent = members_beside(folder, base_name)
            if absent:
                files = [ModelFile(copy, posixpath.join(posixpath.dirname(copy.only), each)) for each in absent]
                detail = "other parts of the same weights are here"
                self._report.findings += [file.finding("missing", "damage", detail) for file in files]
                self._report.hint = self._hint_to_fetch(files)
                return True
            if any(self._check(os.path.join(folder, each), is_stated) for each in present):
                return True
        return False

    def _check(self, name: str, is_stated: bool) -> bool:
        query = self._query_for(name, is_stated=is_stated)
        check = check_cheapest_first(self._session, query, self._clues)
        copies = copies_in(self._session, query, check)
        self._copies += copies
        self._report.targets += check.targets
        self._add(check)
        # A check passes over a sound file that the repo does not have, but the loader may have read it.
        reported = {path_of(finding) for finding in check.findings if finding.severity != "note"}
        named = self._clues.file_names
        for file in files_of(copies):
            is_passed_over = file.copy.is_extra(file.name) and file.path not in reported
            if is_passed_over and file.base_name in named and role_of(file.name) != "other":
                self._add(verify_query(self._session, replace(query, names=(file.path,))))
        return any(stops_a_loader(finding, self._clues) for finding in self._report.findings)

    def _add(self, check: Check) -> None:
        """Take over a check's findings, and its hint if it makes the status worse."""
        report = self._report
        status_before = report.status if report._states else None
        report.findings += map(self._weighed, check.findings)
        report.bytes_to_fetch += check.bytes_to_fetch
        is_accounted_for = check.ok or any(finding.severity != "note" for finding in check.findings)
        report._states.add("proven" if is_accounted_for else "unproven")
        if not report.ok and report.status != status_before:
            report.hint = check.hint if check.status == report.status else None
        if report.status == "broken-upstream" and not report.hint:
            report.hint = "downloading again will not help; try another revision or upload"

    def _weighed(self, finding: Finding) -> Finding:
        """Two findings weigh differently once it is known what the program was reading."""
        error = self._clues.read_error
        if error and error.may_be_about(finding.path) and is_broken_original(finding):
            return replace(finding, severity="upstream")
        if finding.kind == "no-weights":  # the repo may only lend its tokenizer; `_copy_without_weights` decides
            return replace(finding, severity="note")
        return finding

    def _has_checked_its_kind(self) -> bool:
        """Whether the checked files include one of the kind that the error came from."""
        error = self._clues.read_error
        names = [file.name for file in files_of(self._copies) if not file.copy.is_extra(file.name)]
        names += [finding.path for finding in self._report.findings if finding.severity != "note" and finding.size]
        return error is not None and any(map(error.may_be_about, names))

    def _check_what_a_search_finds(self) -> bool:
        """Look for a file that the log leaves unnamed, such as an adapter's. True if it explains the error."""
        clues, error = self._clues, self._clues.read_error
        if self._has_path or error is None:
            return False
        has_checked_kind = self._has_checked_its_kind()
        if has_checked_kind and (self._used or self._report.exit_code in (1, 4) or self._cause_in_files()):
            return False
        # A model that the log names by a path, and that is not here, is not to be mistaken for one that is.
        if any(
            "/" in name or "\\" in name for name in absences.absent_models(clues, self._cache_dir, self._copies, [])
        ):
            return False
        found = search(self._session, clues, error, {file.base_name for file in files_of(self._copies)})
        if found is None:
            if not has_checked_kind:
                self._remarks.append("A quick look through the cache and the current folder found no damage that fits.")
            return False
        why = "What the log names shows no such damage" if has_checked_kind else "The log gives no path"
        self._remarks.append(f"{why}. Of the models whose damage fits its error, {found} was used last.")
        return self._check_with_its_set(found, is_stated=not self._copies)

    # Causes other than damage

    def _cause_in_files(self) -> Cause | None:
        finder = CauseFinder(self._session, self._clues, self._copies, self._query.endpoint)
        return next(finder.causes(self._report.findings), None)

    def _add_finding_of_cause(self, finding: Finding) -> None:
        """A cause says more than the check's `unchecked` finding on the same file, and less than its damage."""
        report = self._report
        same_file = [each for each in report.findings if path_of(each) == path_of(finding)]
        if not any(each.severity == "damage" for each in same_file):
            report.findings = [*(each for each in report.findings if each not in same_file), finding]

    def _account_for_absences(self, skipped: list[str], *, has_cause: bool) -> None:
        """No damage explains the error, so whatever the log is about and no check has covered rules out exit 0."""
        report, clues = self._report, self._clues
        self._missed, unlisted = absences.missed_by_log(clues, self._copies, has_path=self._has_path)
        elsewhere = [] if self._has_path else absences.absent_models(clues, self._cache_dir, self._copies, self._missed)
        details = [f"the log names {name}, which is not here" for name in elsewhere or unlisted]
        if skipped:
            details.append(f"the log names {some_of(skipped)} too: more than are checked at once")
        bare = self._copy_without_weights()
        if not (details or self._missed or bare):
            details = self._gaps_in_coverage()
        if self._missed or details:
            if report.exit_code in (0, 3):
                advice = _ELSEWHERE_HINT if self._has_path or self._used else _PATH_HINT
                advice = _UNLISTED_HINT if unlisted and not elsewhere else advice
                report.hint = self._hint_to_fetch(self._missed) if self._missed else advice
            report.findings += [file.finding("nothing-there", "unchecked", _ABSENT) for file in self._missed]
            report.findings += [Finding(".", "nothing-there", "unchecked", detail) for detail in details]
        elif report.ok and bare and bare.repo:
            self._report_no_weights(bare, bare.repo)
        elif report.ok:
            self._account_for_unnamed_files(has_cause)
        elif report.exit_code == 3 and self._are_only_foreign_files_unchecked():
            report.hint = _UNPROVEN_HINT

    def _report_no_weights(self, copy: ModelCopy, repo: RepoId) -> None:
        report = self._report
        report.findings = [finding for finding in report.findings if finding.kind != "no-weights"]
        detail = f"none of the weights of {repo} is here"
        report.findings.append(Finding(".", "no-weights", "unchecked", detail, folder=copy.folder))
        settings, endpoint = self._session.settings, self._query.endpoint
        report.hint = absences.get_command(copy, repo, ["--weights", "auto"], settings, endpoint)

    def _gaps_in_coverage(self) -> list[str]:
        """Why the checked files cannot include the one that failed."""
        error = self._clues.read_error
        if not self._copies:
            return ["the log names no model that is here"]
        if error and not self._has_checked_its_kind():
            return [f"the error is from reading a {error.reads} file, and none is among those checked"]
        if self._has_path and (others := absences.outside_path(self._clues, self._cache_dir, self._copies)):
            return [f"the log names {some_of(others)}, which --path does not cover"]
        return []

    def _copy_without_weights(self) -> ModelCopy | None:
        """A copy that has none of its repo's weights, unless the program took only its tokenizer or config."""
        bare = [copy for copy in self._copies if not (copy.only or copy.has_weights)]
        is_not_found_error = any(error.name in _NOT_FOUND_ERRORS for error in self._clues.errors)
        if not is_not_found_error and (self._used or len(bare) < len(self._copies)):
            return None
        with_weights = {copy.repo for copy in self._copies if copy not in bare and copy.cache_dir}
        bare = [copy for copy in bare if not (copy.cache_dir and copy.repo in with_weights)]
        return next((copy for copy in bare if "weights" in map(role_of, copy.entries)), None)

    def _account_for_unnamed_files(self, has_cause: bool) -> None:
        """A file that a loader could want and the copy lacks rules out exit 0, unless the error has another cause."""
        wanted = [absences.wanted_by_loaders(copy) for copy in self._copies if not self._is_superseded(copy)]
        self._wanted = [file for files in wanted for file in files]
        errors = self._clues.errors
        # Under `run` the loader has fetched what it wanted, so an unknown error is no sign of an absent file.
        may_be_cause = errors[0].is_about_absence if errors else not self._used
        if self._wanted and may_be_cause and not has_cause:
            self._report.findings += [file.finding("nothing-there", "unchecked", _ABSENT) for file in self._wanted]
            self._report.hint = self._hint_to_fetch(self._wanted)

    def _is_superseded(self, copy: ModelCopy) -> bool:
        """Whether the snapshot of the same repo that a loader takes by default was checked too."""
        others = (other for other in self._copies if other is not copy and other.repo == copy.repo)
        return copy.cache_dir is not None and any(other.is_default for other in others)

    def _request_for_what_never_was(self) -> Cause | None:
        """The loader asks for a file that was never there to download."""
        if self._missed:
            return None
        for file in absences.not_in_repo(self._clues, self._copies, has_path=self._has_path):
            weights = [name for name in sorted(file.copy.entries) if role_of(name) == "weights"]
            has = f"Its weights are {some_of(weights)}." if weights else "It has no weights at all."
            sentence = f"{file.copy.repo} has no {file.name} at this commit, so no download can bring it. {has}"
            hint = None if self._wanted else "ask the loader for a file that the repo has, or name another repo"
            return Cause(sentence, hint)
        seeks_weights = any(role_of(name) == "weights" for sought in self._clues.sought for name in sought.names)
        if seeks_weights and self._copies and not any(copy.only or copy.has_weights for copy in self._copies):
            return Cause(f"{self._report.targets[0].path} holds no weights.")
        return None

    def _foreign_paths(self) -> set[str]:
        """The checked files that their repos are known not to have."""
        return {file.path for file in files_of(self._copies) if file.copy.is_listed_whole and not file.entry}

    def _are_only_foreign_files_unchecked(self) -> bool:
        unchecked = {path_of(finding) for finding in self._report.findings if finding.severity == "unchecked"}
        return bool(unchecked) and unchecked <= self._foreign_paths()

    def _mention_foreign_files(self) -> None:
        damage = [finding for finding in self._report.findings if finding.severity == "damage"]
        foreign_paths = self._foreign_paths() if damage else set()
        # A file that the check would repair is the repo's under another name.
        foreign = [each for each in damage if path_of(each) in foreign_paths and not each.bytes_to_fetch and each.size]
        if foreign:
            names = some_of([finding.path for finding in foreign])
            self._remarks.insert(0, f"Not among the repo's files, so no repair can fetch it: {names}.")
            if foreign == damage:
                self._report.hint = _FOREIGN_HINT

    def _hint_to_fetch(self, files: list[ModelFile]) -> str:
        return absences.hint_to_fetch(files, self._session.settings, self._query.endpoint)

    # The answer in sentences

    def _verdict(self, cause: Cause | None) -> str:
        report = self._report
        if report.status == "damaged":
            return _describe_damage([each for each in report.findings if each.severity == "damage"], self._clues)
        if report.status == "broken-upstream":
            broken = [finding.path for finding in report.findings if finding.severity == "upstream"]
            return f"Your copy is exact, but the original is broken: {some_of(broken)}."
        if not report.targets:
            return "No files were checked, so this says nothing about the download."
        if missed := [file.name for file in self._missed] or ([cause.finding.path] if cause and cause.finding else []):
            return f"The download is incomplete: it lacks {some_of(missed)}, which the repo has."
        if wanted := [file.name for file in self._wanted]:
            lacking = f"the copy lacks {some_of(wanted)}, which the repo has and a loader could want"
            return f"The files that are here match the originals, but {lacking}."
        if not report.ok:
            return "No damage was found, but the files that the loader needs could not be verified."
        return self._verdict_on_intact_files(cause)

    def _verdict_on_intact_files(self, cause: Cause | None) -> str:
        if any(copy.cache_dir and not copy.is_listed_whole for copy in self._copies):
            return "The files that are here match the originals. Without the repo's file list, absent ones do not show."
        errors = self._clues.errors
        is_other_copy = not cause and errors and errors[0].when_intact is OTHER_COPY
        if is_other_copy or any(copy.only or (copy.file_list and not copy.is_listed_whole) for copy in self._copies):
            return "The files are intact: they match the originals."
        return "The files are intact: they match the originals, so downloading again will not help."

    def _meaning_of_error(self, cause: Cause | None) -> list[str]:
        """What the known error says, without the guesses that the check has made needless."""
        report, clues = self._report, self._clues
        if not clues.errors:
            quoted = f" ({clues.last_exception})" if clues.last_exception else ""
            return [f"The error in the log is not one that fetchsafe knows{quoted}."]
        error = clues.errors[0]
        if cause:
            # An error with `damage_kinds` speaks of a kind of damage, and the files show something else.
            return [] if error.damage_kinds else [f"About the error: {error.meaning}"]
        has_checked_kind = self._has_checked_its_kind()
        guess = "" if has_checked_kind or report.exit_code != 3 else error.usually
        # Sound structure rules out such an error even without digests.
        is_ruled_out = (
            has_checked_kind and report.exit_code == 3 and error.damage_kinds and error.when_intact is OTHER_COPY
        )
        about = f"About the error: {error.meaning} {guess}".rstrip()
        return [about, error.when_intact] if report.ok or is_ruled_out else [about]


def _describe_damage(damage: list[Finding], clues: Clues) -> str:
    if all(map(is_edit, damage)):
        edited = some_of([each.path for each in damage])
        return f"These files differ from the originals, as after an edit: {edited}. The others show no damage."
    cut = [each for each in damage if each.kind == "truncated" and each.expected_size and each.size is not None]
    lacking = sum((each.expected_size or 0) - (each.size or 0) for each in cut)
    amount = f", {human_size(lacking)} short" + (f" ({lacking:,} bytes)" if lacking >= 1000 else "")
    sentence = f"The files are damaged: {some_of([each.path for each in damage])}{amount if lacking > 0 else ''}."
    if any(error.may_come_from(finding.path, finding.kind) for error in clues.errors for finding in damage):
        return f"{sentence} The cause is not memory or the GPU."
    return f"{sentence} The error may have another cause as well."

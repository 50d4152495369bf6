"""The verdict on a subject. A file is fine only if its digest was compared; everything else becomes a finding."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace

from fetchsafe.check.diagnosis import aria2_progress, diagnose, unfinished_by_aria2
from fetchsafe.check.hashes import Hashes, Wanted
from fetchsafe.check.structure import UNREADABLE, Inspections, first_damage, inspect_file, is_needed_to_load, unreadable
from fetchsafe.check.subject import Subject
from fetchsafe.core.model import Digest, Entry, is_hash
from fetchsafe.core.report import Finding, Severity
from fetchsafe.core.units import MIB, counted
from fetchsafe.formats.base import Inspection, Problem
from fetchsafe.formats.sets import check_sets
from fetchsafe.names.paths import series_of
from fetchsafe.names.roles import role_of
from fetchsafe.names.shadowing import SHADOWING, SHADOWING_DETAIL
from fetchsafe.runtime.monitor import Monitor
from fetchsafe.stores import disk
from fetchsafe.stores.folder.destination import ARIA2_SUFFIX

MIXED = "mixed-commits"
_LARGEST_TEXT = 64 * MIB


def hashes_wanted(subject: Subject) -> Iterator[Wanted]:
    for name, stat in subject.files.items():
        entry = subject.expected(name)
        if entry and entry.size == stat.size and subject.covers(name) and name not in subject.flawed:
            yield Wanted(subject.path(name), stat, entry)


class Judge:
    """`quick` hashes nothing but the odd file whose structure is broken, to tell damage from a fault upstream.

    `proven` says that a download has just compared every file's digest.
    """

    def __init__(
        self, subject: Subject, hashes: Hashes, monitor: Monitor, *, quick: bool = False, proven: bool = False
    ) -> None:
        self._subject, self._hashes, self._monitor = subject, hashes, monitor
        self._quick, self._all_proven = quick, proven
        self._inspections = Inspections(any(role_of(name) == "index" for name in subject.files))
        self._unproven: list[str] = []
        self._extras: set[str] = set()

    def findings(self) -> list[Finding]:
        subject = self._subject
        if not (self._quick or self._all_proven):
            self._hashes.compute(hashes_wanted(subject))
        found = []
        for name in sorted(subject.files.keys() | subject.flawed.keys()):
            self._monitor.check()
            if subject.covers(name) or subject.covers(name.removesuffix(ARIA2_SUFFIX)):
                found += self._file(name)
        found += self._absent_files()
        at_fault = {finding.path for finding in found if finding.severity != "note"}
        found += [finding for finding in self._sets() if finding.path not in at_fault]
        at_fault.update(finding.path for finding in found if finding.severity == "damage")
        if not self._quick:
            why = f"structure checked, contents not: {subject.why_unproven}"
            for name, detail in (subject.doubts | dict.fromkeys(self._unproven, why)).items():
                if name not in at_fault and subject.covers(name):
                    found.append(subject.finding(name, Problem("unproven", detail), "unchecked"))
        return sorted(found, key=lambda finding: finding.path)

    def _file(self, name: str) -> list[Finding]:
        subject = self._subject
        entry = subject.expected(name)
        if problem := subject.flawed.get(name):
            if subject.is_extra(name) and not self._is_repos_folder(name):
                return [
                    subject.finding(name, Problem("extra", f"not among the repo's files; {problem.detail}"), "note")
                ]
            cost = self._cost_of_link(entry) if entry and problem.damage else None
            return [subject.finding(name, problem, "damage" if problem.damage else "unchecked", cost)]
        if entry is None:
            return self._without_digest(name)
        wanted = Wanted(subject.path(name), subject.files[name], entry)
        if wanted.stat.size != entry.size:
            return self._wrong(wanted)
        inspection = None
        if self._quick:
            inspection = self._inspect(name)
            if not (first_damage(inspection) or self._looks_wrong(wanted)):
                return self._remarks(name, inspection, "damage")
        if not (self._all_proven or self._matches(wanted)):
            return self._wrong(wanted)
        if not is_needed_to_load(name):
            return []
        return self._remarks(name, inspection or self._inspect(name), "upstream")

    def _is_repos_folder(self, name: str) -> bool:
        entries = self._subject.manifest.entries if self._subject.manifest else {}
        return name == "." or any(path.startswith(name + "/") for path in entries)

    def _looks_wrong(self, wanted: Wanted) -> bool:
        """Signs that cost nothing to see, whatever the file's structure says."""
        name, blob = wanted.entry.path, self._subject.links.get(wanted.entry.path)
        is_mislinked = is_hash(blob) and blob != wanted.entry.digest.hex
        return is_mislinked or not wanted.stat.size or name + ARIA2_SUFFIX in self._subject.files

    def _matches(self, wanted: Wanted) -> bool:
        if self._hashes.matches(wanted):
            return True
        # In a SHA-256 repo, 64 digits may also be a plain file's git hash.
        is_ambiguous = wanted.entry.path in self._subject.digests and len(self._subject.commit or "") == 64
        other = wanted.entry._replace(digest=Digest("git-sha256", wanted.entry.digest.hex))
        return is_ambiguous and self._hashes.matches(wanted._replace(entry=other))

    def _without_digest(self, name: str) -> list[Finding]:
        subject = self._subject
        if name.endswith(ARIA2_SUFFIX):
            return self._lone_control_file(name)
        is_extra = subject.is_extra(name)
        if is_extra:
            self._extras.add(name)
            if not is_needed_to_load(name):
                return []
        inspection = self._inspect(name, deep=not (self._quick or is_extra))
        flaw = self._own_flaw(name, inspection)
        if is_extra:
            return [self._extra(name, flaw)]
        if flaw and subject.is_foreign(name):
            return [subject.finding(name, replace(flaw, detail=f"{flaw.detail}; the repo has no such file"), "damage")]
        if flaw:
            return [subject.finding(name, flaw, "damage", self._estimate(name, flaw))]
        self._unproven.append(name)
        return self._remarks(name, inspection, "damage")

    def _extra(self, name: str, flaw: Problem | None) -> Finding:
        """A sound conversion to another format is left in peace: some servers write one into every snapshot."""
        subject, state = self._subject, f"; {flaw.kind}: {flaw.detail}" if flaw else ""
        hidden = subject.hidden_by(name)
        if hidden and (flaw or f"{name}.index.json" in hidden):
            severity: Severity = "note" if self._quick and not flaw else "unchecked"
            return subject.finding(name, Problem(SHADOWING, SHADOWING_DETAIL + state), severity)
        return subject.finding(name, Problem("extra", f"not among the repo's files, so not proven{state}"), "note")

    def _own_flaw(self, name: str, inspection: Inspection) -> Problem | None:
        """What is wrong with a file whose true size is not known."""
        has_control_file = name + ARIA2_SUFFIX in self._subject.files
        if has_control_file and (progress := aria2_progress(self._subject.path(name))):
            total, held = progress
            if held.total < total:
                return unfinished_by_aria2(held.total, total)
        return first_damage(inspection)

    def _lone_control_file(self, name: str) -> list[Finding]:
        subject, data = self._subject, name.removesuffix(ARIA2_SUFFIX)
        is_accounted_for = data in subject.files or data in subject.flawed or data in (subject.selected or ())
        if is_accounted_for or not aria2_progress(subject.path(data)):
            return []
        entry = subject.entry(data)
        if subject.manifest and not entry:
            return []
        problem = Problem("missing", "aria2c began it, and only its control file is here")
        return [subject.finding(data, problem, "damage", entry.size if entry else None)]

    def _wrong(self, wanted: Wanted) -> list[Finding]:
        subject, name = self._subject, wanted.entry.path
        try:
            if wanted.stat.size == wanted.entry.size and (error := self._hashes.of(wanted).error):
                raise error
            if disk.stat_of(wanted.path) != wanted.stat:
                return [subject.finding(name, Problem("changing", "it changed while being checked"), "unchecked")]
            if name in subject.digests:
                flaw = self._own_flaw(name, self._inspect(name)) or _unlike_digest(wanted.stat.size)
                return [subject.finding(name, flaw, "damage", self._estimate(name, flaw))]
            if is_hash(blob := subject.links.get(name)) and blob != wanted.entry.digest.hex:
                problem = Problem("wrong-link", "it links to another file's blob")
                return [subject.finding(name, problem, "damage", self._cost_of_link(wanted.entry))]
            if subject.git_may_convert_text and _differs_in_line_endings(wanted):
                return [subject.finding(name, Problem("line-endings", "git changed its line endings, no more"), "note")]
            if commit := self._other_commit(wanted):
                problem = Problem(MIXED, f"from commit {commit[:8]}, while the rest is from {str(subject.commit)[:8]}")
                return [subject.finding(name, problem, "damage", wanted.entry.size)]
            diagnosis = diagnose(wanted, subject.stamps, None if self._quick else self._hashes, self._monitor)
        except OSError as error:
            return [subject.finding(name, unreadable(error), "unchecked")]
        kept = 0 if diagnosis.is_long_shot else diagnosis.keep.total
        return [subject.finding(name, diagnosis.problem, "damage", wanted.entry.size - kept)]

    def _cost_of_link(self, entry: Entry) -> int:
        """In a cache, the right blob may be there with only the link to it wrong."""
        blob = disk.under(os.path.dirname(os.path.dirname(self._subject.folder)), f"blobs/{entry.digest.hex}")
        is_there = self._subject.links and os.path.isfile(blob) and os.path.getsize(blob) == entry.size
        return 0 if is_there else entry.size

    def _other_commit(self, wanted: Wanted) -> str | None:
        for manifest in self._subject.other_commits:
            entry = manifest.entries.get(wanted.entry.path)
            if entry and not self._quick and self._hashes.matches(wanted._replace(entry=entry)):
                return manifest.commit
        return None

    def _estimate(self, name: str, flaw: Problem) -> int | None:
        if flaw.expected_size is None:
            return None
        return flaw.expected_size - (self._subject.files[name].size if flaw.kind == "truncated" else 0)

    def _inspect(self, name: str, *, deep: bool = False) -> Inspection:
        inspection = inspect_file(name, self._subject.path(name), self._monitor, deep=deep)
        self._inspections.keep(name, inspection)
        return inspection

    def _remarks(self, name: str, inspection: Inspection, if_damaged: Severity) -> list[Finding]:
        if flaw := first_damage(inspection):
            is_fatal = if_damaged == "damage" or is_needed_to_load(name)
            return [self._subject.finding(name, flaw, if_damaged if is_fatal else "note")]
        return [
            self._subject.finding(name, problem, "unchecked" if problem.kind == UNREADABLE else "note")
            for problem in inspection.problems[:1]
        ]

    def _absent_files(self) -> list[Finding]:
        subject = self._subject
        absent = [
            name
            for name in subject.selected or ()
            if name not in subject.files and name not in subject.flawed and subject.covers(name)
        ]
        if absent and subject.is_downloading:
            return [subject.finding(".", self._still_downloading(len(absent)), "unchecked")]
        return [self._missing(name, Problem("missing", "it was asked for, and is not here")) for name in absent]

    @staticmethod
    def _still_downloading(count: int) -> Problem:
        return Problem("in-progress", f"a download is running, with {counted(count, 'file')} to go")

    def _missing(self, name: str, problem: Problem) -> Finding:
        entry = self._subject.entry(name)
        return self._subject.finding(name, problem, "damage", self._cost_of_link(entry) if entry else None)

    def _sets(self) -> Iterator[Finding]:
        subject, manifest = self._subject, self._subject.manifest
        sizes = {name: stat.size for name, stat in subject.files.items() if name not in self._extras}
        inspections = {name: found for name, found in self._inspections.kept.items() if name in sizes}
        listed = manifest.entries if manifest and manifest.whole else None
        problems = check_sets(inspections, sizes, listed, subject.selected)
        if subject.selected is not None:
            # A selection says nothing about shards that another tool added.
            foreign = {series_of(name) for name in sizes if name not in subject.selected} - {None}
            unrecorded = check_sets(inspections, sizes, listed, None) if foreign else []
            problems += [(name, p) for name, p in unrecorded if p.kind == "missing" and series_of(name) in foreign]
        for name, problem in problems:
            if not subject.covers(name):
                continue
            if problem.kind == "missing" and subject.is_downloading:
                yield subject.finding(name, self._still_downloading(1), "unchecked")
            elif problem.kind == "missing":
                yield self._missing(name, problem)
            elif problem.kind == "stale-index" and self._may_be_mislinked(name):
                subject.doubts[name] = f"{problem.detail}; only a listing can tell whether the links are right"
                yield subject.finding(name, problem, "note")
            elif not problem.damage:
                yield subject.finding(name, problem, "note")
            else:
                yield subject.finding(name, problem, "upstream" if self._is_faithful(name) else "damage")

    def _is_faithful(self, name: str) -> bool:
        """A bare digest says nothing about a size, so a quick check has yet to compare it."""
        subject, entry = self._subject, self._subject.expected(name)
        if entry is None or name not in subject.digests:
            return entry is not None
        return self._matches(Wanted(subject.path(name), subject.files[name], entry))

    def _may_be_mislinked(self, index: str) -> bool:
        """Shards whose links were swapped still match their blobs' names."""
        subject, inspection = self._subject, self._inspections.kept.get(index)
        shards = set((inspection.weight_map or {}).values()) if inspection else set()
        folder = index[: index.rfind("/") + 1]
        return not subject.manifest and any(folder + shard in subject.links for shard in shards)


def _unlike_digest(size: int) -> Problem:
    return Problem("mismatch", "the contents do not match the digest") if size else Problem("empty", "an empty file")


def _differs_in_line_endings(wanted: Wanted) -> bool:
    entry = wanted.entry
    with contextlib.suppress(ValueError):
        text = b"" if entry.digest.is_lfs else disk.read_small(wanted.path, _LARGEST_TEXT) or b""
        hasher = entry.digest.hasher(entry.size)
        hasher.update(text.replace(b"\r\n", b"\n"))
        return bool(text) and hasher.hexdigest() == entry.digest.hex
    return False

"""A check's third step: look at each file, and say what condition it is in. Nothing here asks why a file differs."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import replace

from fetchsafe.check.context import Context
from fetchsafe.check.diagnosis import aria2_progress, diagnose, unfinished_by_aria2
from fetchsafe.check.expected import Expected, Model
from fetchsafe.check.hashes import Wanted
from fetchsafe.check.judge import Condition, Observed
from fetchsafe.check.structure import Inspections, first_damage
from fetchsafe.core.model import Digest, Entry, is_hash
from fetchsafe.core.units import KIB, MIB
from fetchsafe.formats.base import Inspection, Problem
from fetchsafe.formats.standins import lfs_pointer
from fetchsafe.names.roles import is_needed_to_load, role_of
from fetchsafe.stores import disk, writers
from fetchsafe.stores.folder import ARIA2_SUFFIX
from fetchsafe.stores.scan import IN_PROGRESS, UNREADABLE, unreadable
from fetchsafe.stores.state.stamps import Stamps

MIXED = "mixed-commits"
BEING_WRITTEN = Problem(IN_PROGRESS, "a program has it open for writing")
_LARGEST_TEXT = 64 * MIB
_CONDITION_OF_FLAW: dict[str, Condition] = {
    "truncated": "cut",
    "unfinished": "cut",
    "surplus": "cut",
    "zeroed": "zeroed",
    "bad-checksum": "zeroed",
}
"""Flaws that leave most of a file's bytes to be compared. Any other makes the file unusable."""
_NO_TENSORS = Problem("oddity", "a weights file that holds no tensor", damage=False)


class Observer:
    """Looks at the files of one model."""

    def __init__(
        self, model: Model, context: Context, at_hand: Callable[[Entry], int], *, is_just_verified: bool = False
    ) -> None:
        """`at_hand` gives the bytes of a file that are here under other names. `is_just_verified` spares hashing."""
        self._model, self._scan, self._context = model, model.scan, context
        self._at_hand, self._is_just_verified = at_hand, is_just_verified
        self.inspections = Inspections(model.scan, model.main.file_list if model.main else None, context.monitor)
        if not (context.quick or is_just_verified):
            context.hashes.compute(model.hashes_wanted())

    def observe(self, name: str) -> Observed:
        """The condition of a name that is on disk."""
        self._context.monitor.check()
        if problem := self._scan.flawed.get(name):
            return self._broken_name(name, problem)
        try:
            expected = self._model.expected.get(name)
            observed = self._compared(name, expected) if expected else self._by_structure(name)
        except OSError as error:
            return Observed("unchecked", unreadable(error))
        return Observed("unchecked", BEING_WRITTEN) if self._is_being_written(name, observed) else observed

    def absent(self, expected: Expected | None, problem: Problem) -> Observed:
        has_size = expected and expected.has_size
        cost = expected.entry.size - self._at_hand(expected.entry) if expected and has_size else None
        return Observed("unusable", problem, cost)

    def matches(self, name: str, expected: Expected) -> bool:
        """Compares the file by its digest, in a quick check too."""
        hashes, wanted = self._context.hashes, Wanted(self._scan.path(name), self._scan.files[name], expected.entry)
        if self._is_just_verified or hashes.matches(wanted):
            return True
        # In a SHA-256 repo, 64 digits may also be a plain file's git hash.
        is_ambiguous = not expected.has_size and len(expected.version.commit or "") == 64
        as_git_hash = expected.entry._replace(digest=Digest("git-sha256", expected.entry.digest.hex))
        return is_ambiguous and hashes.matches(wanted._replace(entry=as_git_hash))

    def _is_being_written(self, name: str, observed: Observed) -> bool:
        """Asked only where it can change the result, since it lists every process's open files."""
        stat = self._scan.files[name]
        is_fresh_weights = role_of(name) == "weights" and not writers.is_at_rest(stat)
        if observed.condition in ("matches", "matches-unloadable", "extra", "unchecked"):
            return False
        if observed.condition == "sound-unhashed" and not is_fresh_weights:
            return False
        return writers.is_open_for_writing(self._scan.path(name), stat)

    def _broken_name(self, name: str, problem: Problem) -> Observed:
        """A link that leads nowhere, or a file or folder that cannot be read."""
        model = self._model
        listed = (path for version in model.versions if version.file_list for path in version.file_list.entries)
        is_extra = model.is_extra(name) and name != "." and role_of(name) == "other"
        if is_extra and not any(path.startswith(name + "/") for path in listed):
            return Observed("extra", Problem("extra", f"not among the repo's files; {problem.detail}"))
        if not problem.damage:
            return Observed("unchecked", problem)
        observed = self.absent(model.expected.get(name), problem)
        return observed._replace(condition="leads-elsewhere") if self._links_to_other_weights(name) else observed

    def _links_to_other_weights(self, name: str) -> bool:
        """Whether a broken link may lead to a fine-tune, as on a disk that is not mounted."""
        path, expected = self._scan.path(name), self._model.expected.get(name)
        if not (expected and role_of(name) == "weights" and os.path.islink(path)) or self._scan.is_content_addressed:
            return False
        return expected.entry.digest.hex not in os.path.realpath(path)

    def _points_to_other_weights(self, name: str, expected: Expected) -> bool:
        """Whether it is a git-lfs pointer to a file of the user's own commit."""
        if not (self._has_git() and role_of(name) == "weights"):
            return False
        with disk.File(self._scan.path(name)) as file:
            pointer = lfs_pointer(file.read_at(0, KIB))
        others = (other.entries.get(expected.entry.path) for other in expected.version.other_commits)
        known = {entry.digest.hex for entry in (expected.entry, *others) if entry}
        return pointer is not None and pointer[0] not in known

    def _by_structure(self, name: str) -> Observed:
        """The condition of a file with no expected digest."""
        is_extra, quick = self._model.is_extra(name), self._context.quick
        if role_of(name) == "other" and (is_extra or not self._scan.files[name].size):
            return Observed("extra")
        inspection = self.inspections.of(name, deep=not (quick or is_extra))
        if flaw := self._own_flaw(name, inspection):
            if is_extra or (self._model.main and self._model.main.is_listed_whole):
                return Observed("unusable", replace(flaw, detail=f"{flaw.detail}; the repo has no such file"))
            return self._priced_by_header(name, flaw)
        observed = _without_damage("sound-unhashed", name, inspection)
        if observed.condition == "unchecked":
            return observed
        if is_extra:
            note = Problem("extra", "not among the repo's files, so not verified")
            return Observed("extra", note if is_needed_to_load(name) else None)
        why = f"the structure is sound, but the contents could not be verified: {self._model.unknown[name]}"
        return observed if quick else observed._replace(condition="unchecked", problem=Problem("unproven", why))

    def _compared(self, name: str, expected: Expected) -> Observed:
        size, inspection = self._scan.files[name].size, None
        if size == expected.entry.size and self._context.quick:
            inspection = self.inspections.of(name)
            if size and not (first_damage(inspection) or self._is_mislinked(name, expected) or self._has_control(name)):
                return _without_damage("sound-unhashed", name, inspection)
        if size != expected.entry.size or not self.matches(name, expected):
            observed = self._differing(name, expected)
            is_stored_by_digest = self._scan.is_content_addressed and not self._is_text(name, expected)
            return observed._replace(is_stored_by_digest=is_stored_by_digest)
        if role_of(name) == "other":
            return Observed("matches")
        inspection = inspection or self.inspections.of(name)
        flaw = first_damage(inspection)
        if is_needed_to_load(name):
            return Observed("matches-unloadable", flaw) if flaw else _without_damage("matches", name, inspection)
        remarks = (replace(flaw, detail=f"{flaw.detail}; the original is the same"),) if flaw and size else ()
        return Observed("matches", remarks=remarks)

    def _differing(self, name: str, expected: Expected) -> Observed:
        context, entry, version = self._context, expected.entry, expected.version
        path, stat = self._scan.path(name), self._scan.files[name]
        wanted = Wanted(path, stat, entry._replace(path=name))
        if stat.size == entry.size and (error := context.hashes.of(wanted).error):
            raise error
        if disk.stat_of(path) != stat:
            return Observed("unchecked", Problem("changing", "it changed while being checked"))
        if not expected.has_size:
            if flaw := self._own_flaw(name, self.inspections.of(name)):
                return self._priced_by_header(name, flaw)
            if not stat.size:
                return Observed("unusable", Problem("empty", "an empty file"))
            return Observed("differs", Problem("mismatch", "the contents do not match the digest"))
        if self._is_mislinked(name, expected):
            return self.absent(expected, Problem("wrong-link", "it links to the contents of another file"))
        if self._has_git() and _differs_only_in_line_endings(wanted):
            return Observed(
                "matches", remarks=(Problem("line-endings", "git changed its line endings, and nothing else"),)
            )
        for other in () if context.quick else version.other_commits:
            if entry.path in other.entries and context.fits(self._scan, name, other.entries[entry.path]):
                detail = f"from commit {other.commit[:8]}, while the rest is from {str(version.commit)[:8]}"
                return Observed("other-commit", Problem(MIXED, detail), entry.size)
        return self._diagnosed(name, expected, wanted)

    def _diagnosed(self, name: str, expected: Expected, wanted: Wanted) -> Observed:
        context = self._context
        diagnosis = diagnose(
            wanted, Stamps(self._scan.state), None if context.quick else context.hashes, context.monitor
        )
        problem, inspection = diagnosis.problem, self.inspections.of(name)
        cost = expected.entry.size - (0 if diagnosis.is_long_shot else diagnosis.keep.total)
        if problem.kind == "lfs-pointer" and self._points_to_other_weights(name, expected):
            return Observed("leads-elsewhere", problem, cost)
        if flaw := self._own_flaw(name, inspection):
            return Observed(_CONDITION_OF_FLAW.get(flaw.kind, "unusable"), problem, cost)
        if problem.kind == "empty":
            return Observed("unusable", problem, cost)
        if self._is_text(name, expected):
            # Plain text shows no cut: only a repair's comparison can tell one from an edit.
            if problem.kind == "truncated" and _ends_a_line(wanted):
                problem = Problem("mismatch", f"edited, or cut short: {problem.detail}")
            elif problem.kind == "surplus":
                problem = Problem("mismatch", f"edited: {problem.detail}")
            return Observed("differs", problem, cost)
        return Observed(_CONDITION_OF_FLAW.get(problem.kind, "differs"), problem, cost)

    def _own_flaw(self, name: str, inspection: Inspection) -> Problem | None:
        """What is wrong with a file, whatever it should have been."""
        if self._has_control(name) and (progress := aria2_progress(self._scan.path(name))):
            total, held = progress
            if held.total < total:
                return unfinished_by_aria2(held.total, total)
        return first_damage(inspection)

    def _priced_by_header(self, name: str, flaw: Problem) -> Observed:
        kept = self._scan.files[name].size if flaw.kind == "truncated" else 0
        cost = None if flaw.expected_size is None else flaw.expected_size - kept
        return Observed(_CONDITION_OF_FLAW.get(flaw.kind, "unusable"), flaw, cost)

    def _is_mislinked(self, name: str, expected: Expected) -> bool:
        return is_hash(blob := self._scan.links.get(name)) and blob != expected.entry.digest.hex

    def _has_control(self, name: str) -> bool:
        return name + ARIA2_SUFFIX in self._scan.files

    def _has_git(self) -> bool:
        return bool(disk.stat_of(self._scan.path(".git/HEAD")) or disk.stat_of(self._scan.path(".git")))

    def _is_text(self, name: str, expected: Expected) -> bool:
        """Whether it is a file that people edit. Ollama's blobs, which come from another source, never are."""
        if role_of(name) == "weights" or expected.version.origin.source:
            return False
        with disk.File(self._scan.path(name)) as file:
            start = file.read_at(0, 8 * KIB)
        return b"\0" not in start or start.startswith((b"\xff\xfe", b"\xfe\xff"))


def _without_damage(condition: Condition, name: str, inspection: Inspection) -> Observed:
    remarks = tuple(inspection.problems[:1])
    if remarks and remarks[0].kind == UNREADABLE:
        return Observed("unchecked", remarks[0])
    # llama.cpp's splitter may leave a first part that has only the metadata.
    if not remarks and inspection.tensors == frozenset() and role_of(name) == "weights" and not inspection.split:
        remarks = (_NO_TENSORS,)
    return Observed(condition, remarks=remarks)


def _ends_a_line(wanted: Wanted) -> bool:
    with disk.File(wanted.path) as file:
        return file.read_at(wanted.stat.size - 1, 1) == b"\n"


def _differs_only_in_line_endings(wanted: Wanted) -> bool:
    entry = wanted.entry
    with contextlib.suppress(ValueError):
        text = b"" if entry.digest.is_lfs else disk.read_small(wanted.path, _LARGEST_TEXT) or b""
        hasher = entry.digest.hasher(entry.size)
        hasher.update(text.replace(b"\r\n", b"\n"))
        return bool(text) and hasher.hexdigest() == entry.digest.hex
    return False

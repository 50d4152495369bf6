"""The outcome for a file that is not what it should be: what is wrong with it, and what mending it costs."""

import contextlib
from collections.abc import Callable, Iterator

from fetchsafe.check.context import Context
from fetchsafe.check.diagnosis import aria2_progress, diagnose, unfinished_by_aria2
from fetchsafe.check.hashes import Wanted
from fetchsafe.check.identify.identity import Identity
from fetchsafe.check.outcomes import Outcome
from fetchsafe.check.structure import Inspections, first_damage
from fetchsafe.core.model import Entry, is_hash
from fetchsafe.core.units import MIB
from fetchsafe.formats.base import Inspection, Problem
from fetchsafe.stores import disk
from fetchsafe.stores.folder.destination import ARIA2_SUFFIX
from fetchsafe.stores.remedies import Fetch
from fetchsafe.stores.scan import unreadable
from fetchsafe.stores.state.stamps import Stamps

MIXED = "mixed-commits"
_LARGEST_TEXT = 64 * MIB


class Mismatches:
    """Names the damage in one identity's files."""

    def __init__(
        self, identity: Identity, context: Context, inspections: Inspections, at_hand: Callable[[Entry], int]
    ) -> None:
        self._identity, self._scan, self._context = identity, identity.scan, context
        self._inspections, self._at_hand = inspections, at_hand

    def outcome(self, wanted: Wanted) -> Outcome:
        try:
            return self._outcome(wanted)
        except OSError as error:
            return Outcome(wanted.entry.path, "unproven", unreadable(error))

    def own_flaw(self, name: str, inspection: Inspection) -> Problem | None:
        """What is wrong with a file whose true size is not known."""
        if name + ARIA2_SUFFIX in self._scan.files and (progress := aria2_progress(self._scan.path(name))):
            total, held = progress
            if held.total < total:
                return unfinished_by_aria2(held.total, total)
        return first_damage(inspection)

    def estimated(self, name: str, flaw: Problem) -> Outcome:
        """Priced by what the file says of its own size."""
        kept = self._scan.files[name].size if flaw.kind == "truncated" else 0
        return Outcome(name, "damaged", flaw, Fetch(None if flaw.expected_size is None else flaw.expected_size - kept))

    def of_control_file(self, name: str) -> Iterator[Outcome]:
        """An `.aria2` file with nothing beside it."""
        identity, scan, data = self._identity, self._scan, name.removesuffix(ARIA2_SUFFIX)
        is_accounted_for = data in scan.files or data in scan.flawed or data in (identity.selected or ())
        entry = identity.entry(data)
        if (
            scan.covers(data)
            and not is_accounted_for
            and (entry or not identity.listing)
            and aria2_progress(scan.path(data))
        ):
            problem = Problem("missing", "aria2c began it, and only its control file is here")
            yield Outcome(data, "damaged", problem, Fetch(entry.size if entry else None))

    def _outcome(self, wanted: Wanted) -> Outcome:
        identity, context, (path, stat, entry) = self._identity, self._context, wanted
        name = entry.path
        if stat.size == entry.size and (error := context.hashes.of(wanted).error):
            raise error
        if disk.stat_of(path) != stat:
            return Outcome(name, "unproven", Problem("changing", "it changed while being checked"))
        if name in identity.digests:
            return self.estimated(name, self.own_flaw(name, self._inspections.of(name)) or _unlike_digest(stat.size))
        if is_hash(blob := self._scan.links.get(name)) and blob != entry.digest.hex:
            problem = Problem("wrong-link", "it links to the contents of another file")
            return Outcome(name, "damaged", problem, Fetch(entry.size - self._at_hand(entry)))
        if identity.git_may_convert_text and _differs_in_line_endings(wanted):
            return Outcome(
                name, "proven", remarks=(Problem("line-endings", "git changed its line endings, and nothing else"),)
            )
        if not context.quick and (commit := context.commit_of(self._scan, name, identity.other_commits)):
            problem = Problem(MIXED, f"from commit {commit[:8]}, while the rest is from {str(identity.commit)[:8]}")
            return Outcome(name, "damaged", problem, Fetch(entry.size))
        hashes = None if context.quick else context.hashes
        diagnosis = diagnose(wanted, Stamps(self._scan.state), hashes, context.monitor)
        kept = 0 if diagnosis.is_long_shot else diagnosis.keep.total
        return Outcome(name, "damaged", diagnosis.problem, Fetch(entry.size - kept))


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

"""The third step of a check: one outcome for each file. Only a digest that was compared makes a file proven."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from fetchsafe.check.context import Context
from fetchsafe.check.hashes import Wanted
from fetchsafe.check.identify.identity import Identity
from fetchsafe.check.mismatches import Mismatches
from fetchsafe.check.outcomes import WITHOUT_FAULT, Comparison, Outcome
from fetchsafe.check.strays import Strays
from fetchsafe.check.structure import Inspections, first_damage
from fetchsafe.core.model import Digest, Entry, is_hash
from fetchsafe.core.report import State
from fetchsafe.core.units import counted
from fetchsafe.formats.base import Inspection, Problem
from fetchsafe.formats.sets import check_sets
from fetchsafe.names.roles import is_needed_to_load, role_of
from fetchsafe.names.shards import series_of
from fetchsafe.stores.disk import require_spelling
from fetchsafe.stores.folder.destination import ARIA2_SUFFIX
from fetchsafe.stores.remedies import Fetch, RemoveLink
from fetchsafe.stores.scan import DANGLING_LINK, IN_PROGRESS, INTERRUPTED_REPAIR, UNREADABLE

_ASKED_FOR = Problem("missing", "it was asked for, and is not here")
_BEGUN = Problem("missing", "its download was begun, and never finished")


def compare(
    identity: Identity, context: Context, at_hand: Callable[[Entry], int] = lambda _: 0, *, just_proven: bool = False
) -> Comparison:
    """`at_hand` gives the bytes of an absent file that need no fetching.

    `just_proven` says that a download has just compared every file's digest.
    """
    scan = identity.scan
    if identity.contradiction:
        unproven = (Outcome(name, "unproven") for name in sorted(scan.files) if scan.covers(name))
        return Comparison(identity, (Outcome(".", "unproven", identity.contradiction), *unproven))
    outcomes = _Comparer(identity, context, at_hand, just_proven).outcomes()
    return Comparison(identity, tuple(outcomes[name] for name in sorted(outcomes)))


class _Comparer:
    """Goes through one identity's files, and then through the rules that span files."""

    def __init__(
        self, identity: Identity, context: Context, at_hand: Callable[[Entry], int], just_proven: bool
    ) -> None:
        self._identity, self._scan, self._context = identity, identity.scan, context
        self._at_hand, self._just_proven = at_hand, just_proven
        self._inspections = Inspections(self._scan, identity.listing, context.monitor)
        self._mismatches = Mismatches(identity, context, self._inspections, at_hand)
        self._strays = Strays(identity, context, self._inspections)

    def outcomes(self) -> dict[str, Outcome]:
        identity, scan, outcomes = self._identity, self._scan, {}
        if not (self._context.quick or self._just_proven):
            self._context.hashes.compute(identity.hashes_wanted())
        for name in sorted(scan.files.keys() | scan.flawed.keys()):
            self._context.monitor.check()
            if name.endswith(ARIA2_SUFFIX) and not identity.expected(name):
                outcomes.update({each.name: each for each in self._mismatches.of_control_file(name)})
            elif scan.covers(name):
                outcomes[name] = self._present(name)
        absent = {name: problem for name, problem in self._absent() if name not in outcomes and scan.covers(name)}
        for name, problem in self._set_problems():
            before = outcomes.get(name, Outcome(name, "noted"))
            if problem.kind == "missing" and name not in outcomes:
                absent.setdefault(name, problem)
            elif before.state in WITHOUT_FAULT or (before.state == "unproven" and name in scan.files):
                outcomes[name] = self._in_its_set(before, problem)
        for name, doubt in {}.items() if self._context.quick else identity.doubts.items():
            if name in outcomes and outcomes[name].state in WITHOUT_FAULT:
                outcomes[name] = outcomes[name]._replace(state="unproven", problem=doubt)
        for name in absent:
            require_spelling(name)  # or it may be here, in another spelling
        if absent and scan.is_downloading:
            selected = absent.keys() & (identity.selected or ())
            counts = dict.fromkeys(absent.keys() - selected, 1) | ({".": len(selected)} if selected else {})
            return outcomes | {name: Outcome(name, "unproven", _running(count)) for name, count in counts.items()}
        outcomes |= {name: self._lacking(name, problem) for name, problem in absent.items()}
        if identity.gap and all(outcome.state in WITHOUT_FAULT for outcome in outcomes.values()):
            outcomes["."] = Outcome(".", "unproven", identity.gap)
        return outcomes

    def _present(self, name: str) -> Outcome:
        identity = self._identity
        if problem := self._scan.flawed.get(name):
            return self._flawed(name, problem)
        if identity.is_extra(name):
            return self._strays.outcome(name)
        wanted = identity.wanted(name)
        if wanted is None:
            return self._without_digest(name)
        if wanted.stat.size != wanted.entry.size:
            return self._mismatches.outcome(wanted)
        inspection = None
        if self._context.quick:
            inspection = self._inspections.of(name)
            if not (first_damage(inspection) or self._looks_wrong(wanted)):
                return _by_structure(name, "sound", inspection)
        if not (self._just_proven or self._matches(wanted)):
            return self._mismatches.outcome(wanted)
        if role_of(name) == "other":
            return Outcome(name, "proven")
        inspection = inspection or self._inspections.of(name)
        flaw = first_damage(inspection)
        if is_needed_to_load(name):
            return Outcome(name, "broken-upstream", flaw) if flaw else _by_structure(name, "proven", inspection)
        if flaw and wanted.stat.size:
            return Outcome(name, "proven", remarks=(replace(flaw, detail=f"{flaw.detail}; the original is the same"),))
        return Outcome(name, "proven")

    def _flawed(self, name: str, problem: Problem) -> Outcome:
        identity = self._identity
        if (
            problem is DANGLING_LINK
            and name in self._scan.links
            and identity.is_listed_whole
            and not identity.entry(name)
        ):
            # Even a link that the repo does not have makes hf drop the repo from its list of the cache.
            return Outcome(name, "damaged", problem, RemoveLink(self._scan.path(name)))
        entries = identity.listing.entries if identity.listing else {}
        if identity.is_extra(name) and name != "." and not any(path.startswith(name + "/") for path in entries):
            return Outcome(name, "noted", Problem("extra", f"not among the repo's files; {problem.detail}"))
        return self._lacking(name, problem) if problem.damage else Outcome(name, "unproven", problem)

    def _without_digest(self, name: str) -> Outcome:
        inspection = self._inspections.of(name, deep=not self._context.quick)
        flaw = self._mismatches.own_flaw(name, inspection)
        if flaw and self._identity.is_foreign(name):
            return Outcome(name, "damaged", replace(flaw, detail=f"{flaw.detail}; the repo has no such file"))
        if flaw:
            return self._mismatches.estimated(name, flaw)
        outcome = _by_structure(name, "sound", inspection)
        if self._context.quick or outcome.problem:
            return outcome
        why = f"the structure is sound, but the contents could not be verified: {self._identity.why_unknown}"
        return outcome._replace(state="unproven", problem=Problem("unproven", why))

    def _looks_wrong(self, wanted: Wanted) -> bool:
        """Signs that cost nothing to see, whatever the file's structure says."""
        name, blob = wanted.entry.path, self._scan.links.get(wanted.entry.path)
        is_mislinked = is_hash(blob) and blob != wanted.entry.digest.hex
        return is_mislinked or not wanted.stat.size or name + ARIA2_SUFFIX in self._scan.files

    def _matches(self, wanted: Wanted) -> bool:
        hashes, identity = self._context.hashes, self._identity
        if hashes.matches(wanted):
            return True
        # In a SHA-256 repo, 64 digits may also be a plain file's git hash.
        is_ambiguous = wanted.entry.path in identity.digests and len(identity.commit or "") == 64
        other = wanted.entry._replace(digest=Digest("git-sha256", wanted.entry.digest.hex))
        return is_ambiguous and hashes.matches(wanted._replace(entry=other))

    def _absent(self) -> Iterator[tuple[str, Problem]]:
        identity, files = self._identity, self._scan.files
        moved = {entry.path for entry in identity.renamed.values()}
        for name in ((identity.selected or frozenset()) - moved) | identity.begun | identity.renamed.keys():
            if name not in files:
                yield name, _BEGUN if name in identity.begun or name in identity.origin.pending else _ASKED_FOR
        for name, digest in self._scan.adopted.items():
            entry = identity.entry(name)
            if name not in files and (entry.digest.hex == digest if entry else not identity.listing):
                yield name, INTERRUPTED_REPAIR

    def _lacking(self, name: str, problem: Problem) -> Outcome:
        entry = self._identity.entry(name)
        held = self._at_hand(entry) if entry else 0
        is_unfinished = problem is _BEGUN or (problem.kind == "missing" and entry is not None and 0 < held < entry.size)
        return Outcome(name, "damaged", problem, Fetch(entry.size - held if entry else None), (), is_unfinished)

    def _set_problems(self) -> list[tuple[str, Problem]]:
        identity, only = self._identity, self._scan.only
        # A repo that lacks the one file in question says nothing of that file's set.
        listing = None if only and only in self._scan.files and identity.is_foreign(only) else identity.listing
        sizes = {
            name: stat.size
            for name, stat in self._scan.files.items()
            if not ((listing and identity.is_extra(name)) or name in identity.renamed)
        }
        inspections = {name: found for name, found in self._inspections.kept.items() if name in sizes}
        listed = listing.entries if listing and listing.whole else None
        problems = check_sets(inspections, sizes, listed, identity.selected)
        if identity.renamed:
            moved = {name: self._scan.files[name].size for name in identity.renamed.keys() & self._scan.files.keys()}
            problems += check_sets({}, moved, None, None)
            # Only some shards of a set may be known as renamed.
            problems = [(name, p) for name, p in problems if p.kind != "missing" or name not in self._scan.files]
        if identity.selected is not None:
            # A selection says nothing about shards that another tool added.
            added = {series_of(name) for name in sizes if name not in identity.selected} - {None}
            unrecorded = check_sets(inspections, sizes, listed, None) if added else []
            problems += [(name, p) for name, p in unrecorded if p.kind == "missing" and series_of(name) in added]
        return [(name, problem) for name, problem in problems if self._scan.covers(name)]

    def _in_its_set(self, before: Outcome, problem: Problem) -> Outcome:
        name = before.name
        if problem.damage:
            wanted = self._identity.wanted(name)
            # A bare digest says nothing about a size, so a quick check has yet to compare it.
            if wanted and (name not in self._identity.digests or self._matches(wanted)):
                return Outcome(name, "broken-upstream", problem)
            return Outcome(name, "damaged", problem, Fetch(None))
        noted = before._replace(remarks=(*before.remarks, problem))
        if problem.kind == "stale-index" and not self._context.quick and self._may_be_mislinked(name):
            why = f"{problem.detail}; the links cannot be checked without the repo's file list"
            return noted._replace(state="unproven", problem=Problem("unproven", why))
        return noted

    def _may_be_mislinked(self, index: str) -> bool:
        """Shards whose links were swapped still match their blobs' names."""
        inspection = self._inspections.kept.get(index)
        shards = set((inspection.weight_map or {}).values()) if inspection else set()
        folder = index[: index.rfind("/") + 1]
        return not self._identity.listing and any(folder + shard in self._scan.links for shard in shards)


def _running(files: int) -> Problem:
    return Problem(IN_PROGRESS, f"a download is running, with {counted(files, 'file')} to go")


def _by_structure(name: str, state: State, inspection: Inspection) -> Outcome:
    """For a file whose structure shows no damage."""
    remarks = tuple(inspection.problems[:1])
    if remarks and remarks[0].kind == UNREADABLE:
        return Outcome(name, "unproven", remarks[0])
    return Outcome(name, state, remarks=remarks)

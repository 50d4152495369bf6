"""Compares a destination with a file list, and makes a task for each content that it lacks. Nothing is written."""

import codecs
import contextlib
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from fetchsafe.check.diagnosis import STAND_INS, Diagnosis, diagnose
from fetchsafe.check.hashes import Wanted
from fetchsafe.check.structure import first_damage, inspect_file
from fetchsafe.core.blocks import BLOCK, most_damage
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import Digest, Entry, FileList, is_hash
from fetchsafe.core.ranges import RangeSet
from fetchsafe.core.report import FileState
from fetchsafe.core.units import MIB
from fetchsafe.download.local_copies import LocalCopies, Offer
from fetchsafe.download.task import (
    EDITED,
    RESIZED,
    REWRITTEN,
    Need,
    OldFile,
    Seed,
    Task,
    can_mend_in_place,
    least_space,
    readable_stat,
)
from fetchsafe.formats.base import Inspection, Problem
from fetchsafe.session import Session
from fetchsafe.stores import aside, disk, gate
from fetchsafe.stores.destination import Destination
from fetchsafe.stores.disk import Stat
from fetchsafe.stores.disk_limits import Spellings
from fetchsafe.stores.hf_cache.destination import is_link_to_a_blob
from fetchsafe.stores.scan import unreadable
from fetchsafe.stores.state.partial import PartName, partials_in, written_parts

_MOST_NOTED_COMMITS = 8
_MOST_REWRITTEN_IN_PLACE = 16 * MIB


@dataclass(slots=True)
class Present:
    """A selected file whose right bytes are here already."""

    entry: Entry
    path: str
    stat: Stat
    state: FileState
    in_place: bool
    """The name that a loader opens leads to it already."""


@dataclass
class Plan:
    """What is here already, and the tasks for the rest."""

    file_list: FileList
    present: list[Present] = field(default_factory=list)
    tasks: list[Task] = field(default_factory=list)
    problems: dict[str, Problem] = field(default_factory=dict)
    """What is wrong with the files that are here and are to be replaced."""
    denied: dict[str, OSError] = field(default_factory=dict)
    """Files of the right size that this user may not read. Nothing shows them to be damaged."""
    long_shots: set[Digest] = field(default_factory=set)
    """Files whose damage could not be located. A cheap guess is tried first."""
    together: list[set[str]] = field(default_factory=list)
    """The names of each model's weights."""
    refused: dict[Entry, Fault] = field(default_factory=dict)
    """Files whose names the disk does not allow. They fail, and the others go ahead."""

    def refuse(self, faults: dict[Entry, Fault]) -> None:
        self.refused |= faults
        self.present = [present for present in self.present if present.entry not in faults]
        for task in self.tasks:
            for need in task.needs:
                need.entries = [entry for entry in need.entries if entry not in faults]
            task.needs = [need for need in task.needs if need.entries]
        self.tasks = [task for task in self.tasks if task.needs]

    @property
    def space(self) -> int:
        """The free bytes of disk that the tasks need. A file that may be left, or mended in place, needs no copy."""
        copied, lacking = [], 0
        for task in self.tasks:
            if can_mend_in_place(task) or all(need.awaits_test or need.left for need in task.needs):
                lacking += max((need.old.lacking for need in task.needs if need.old), default=0)
            else:
                copied.append(task)
        return lacking + least_space(copied)

    @property
    def needs(self) -> list[Need]:
        return [need for task in self.tasks for need in task.needs]

    @property
    def left(self) -> dict[str, str]:
        """The tested files that are known to stay as they are without a comparison, each with the reason."""
        return {
            entry.path: need.left for task in self.tasks for need in task.needs if need.left for entry in need.entries
        }

    @property
    def bytes_to_fetch(self) -> int:
        """The price of the download or repair."""
        return sum(map(self.likely_cost, self.tasks))

    def likely_cost(self, task: Task) -> int:
        """The bytes that a task will probably fetch: what it lacks, or all if its damage could not be located."""
        return task.entry.size if task.to_fetch and task.entry.digest in self.long_shots else task.to_fetch

    def lacking(self) -> Iterator[Entry]:
        """The files that the tasks are for."""
        return (entry for task in self.tasks for need in task.needs for entry in need.entries)


def make_plan(
    session: Session,
    destination: Destination,
    file_list: FileList,
    entries: list[Entry],
    copies: LocalCopies,
    *,
    earlier: Sequence[FileList] = (),
    trust_stamps: bool = True,
    force: bool = False,
    tested: Collection[str] = (),
    together: Iterable[Collection[str]] = (),
) -> Plan:
    """Plan to bring `entries` of the file list to the destination. Files that are there may be hashed.

    `earlier` are the repo's file lists at other commits: a file that matches one is replaced without keeping a copy.
    The file now at a name in `tested` is replaced only if it proves to be a damaged copy of the right one. Each group
    in `together` is the weights of one model: if one is left, none of them is replaced or added. With `force`,
    everything is fetched again, and nothing is tested.
    """
    copies.refuse_writing_to(destination.root)
    destination.stamps.refresh()
    plan = Plan(file_list, together=[set(group) for group in together])
    planner = _Planner(session, destination, plan, copies, earlier, trust_stamps=trust_stamps, force=force)
    planner.add_tasks(entries, set() if force else set(tested))
    if plan.tasks:
        planner.add_seeds()
    return plan


class _Planner:
    """Fills in one plan: first the files that are present and the tasks, then what each task can start from."""

    def __init__(
        self,
        session: Session,
        destination: Destination,
        plan: Plan,
        copies: LocalCopies,
        earlier: Sequence[FileList],
        *,
        trust_stamps: bool,
        force: bool,
    ) -> None:
        self._session, self._destination, self._plan, self._copies = session, destination, plan, copies
        self._earlier, self._trust_stamps, self._force = earlier, trust_stamps, force
        self._spellings = Spellings(destination.folder)
        self._noted_commits: dict[str, bool] = {}
        self._adoptable: set[int] = set()
        """The ids of the seeds whose files may be renamed into partials."""
        self._seen: dict[str, Stat | None] = {}

    def add_tasks(self, entries: list[Entry], tested: set[str]) -> None:
        """A file is looked for under the name that a loader opens, and then at its home, such as a cache's blob."""
        visible = self._destination.visible
        lacking = entries if self._force else self._add_present([(entry, visible(entry)) for entry in entries])
        homes = [(entry, self._home(entry, is_tested=entry.path in tested)) for entry in lacking]
        for folder in {os.path.dirname(visible(entry)) for entry in lacking}:
            self._copies.refuse_writing_to(folder)
        if not self._force:
            elsewhere = [(entry, home) for entry, home in homes if home != visible(entry)]
            found = {entry.path for entry, _ in elsewhere} - {entry.path for entry in self._add_present(elsewhere)}
            homes = [(entry, home) for entry, home in homes if entry.path not in found]
        for folder in {os.path.dirname(home) for _, home in homes}:
            self._copies.refuse_writing_to(folder)

        needs: dict[tuple[Digest, int], dict[str, Need]] = {}
        for entry, home in homes:
            places = needs.setdefault((entry.digest, entry.size), {})
            # A second look could find a file that another process has published since, and take it for damage.
            seen = self._seen[home] if home in self._seen else readable_stat(home)
            places.setdefault(home, Need(home, [], seen)).entries.append(entry)
            places[home].is_tested |= entry.path in tested
        self._plan.tasks = [Task(list(places.values()), from_scratch=self._force) for places in needs.values()]

    def _home(self, entry: Entry, *, is_tested: bool) -> str:
        """Where the bytes go. If a tested name is a link to some other file, that file has to pass the test."""
        visible, home = self._destination.visible(entry), self._destination.home(entry)
        is_other_file = is_tested and readable_stat(visible) and os.path.realpath(visible) != os.path.realpath(home)
        is_wrong_link = home != visible and is_link_to_a_blob(visible)
        return visible if is_other_file and not is_wrong_link else home

    def _add_present(self, places: list[tuple[Entry, str]]) -> list[Entry]:
        """Add the entries whose place holds the right bytes to the plan as present, and return the others."""
        destination, lacking, to_hash = self._destination, [], []
        for entry, path in places:
            stat = self._seen[path] = readable_stat(path)
            if stat is None or stat.size != entry.size:
                lacking.append(entry)
            elif self._trust_stamps and destination.is_unchanged(entry, path, stat):
                self._plan.present.append(Present(entry, path, stat, "unchanged", path == destination.visible(entry)))
            else:
                to_hash.append(Wanted(path, stat, entry))
        self._session.hashes.compute(to_hash)
        for wanted in to_hash:
            path, stat, entry = wanted
            if self._session.hashes.matches(wanted) and readable_stat(path) == stat:
                self._plan.present.append(Present(entry, path, stat, "hashed", path == destination.visible(entry)))
            else:
                lacking.append(entry)
                if isinstance(error := self._session.hashes.of(wanted).error, PermissionError):
                    self._plan.denied[entry.path] = error
        return lacking

    def add_seeds(self) -> None:
        """Find the local bytes that each task can start from, and what it then costs in bytes and in space."""
        plan, destination = self._plan, self._destination
        partials, whole_copies = {}, {}
        if not self._force:
            partials = partials_in(destination.partials)
            whole_copies = {present.entry.digest: present.path for present in plan.present}
            uncopied = [task for task in plan.tasks if task.entry.digest not in whole_copies]
            whole_copies |= self._copies.moved_within(destination, uncopied)
            uncopied = [task for task in uncopied if task.entry.digest not in whole_copies]
            whole_copies |= self._copies.whole_copies(destination.repo, uncopied)
        for task in plan.tasks:
            self._session.monitor.check()
            for need in task.needs:
                if need.seen and not self._force:
                    self._examine_old_file(task, need, need.seen)
            copy = whole_copies.get(task.entry.digest)
            self._choose_seeds(task, Offer(copy) if copy else self._copies.in_mirror_folders(destination, task.entry))
            _set_cost(task, partials.get(task.entry.digest.hex, []))
            if copy and destination.can_hard_link(copy):
                self._choose_hard_link(task, copy)
        self._choose_adoptions()

    def _choose_seeds(self, task: Task, offer: Offer) -> None:
        """Add the offer and hf's partials to the seeds from the old file, and decide whether to use a predecessor."""
        entry = task.entry
        is_update = not (self._force or task.seeds or offer.whole or offer.parts) and self._is_worth_updating(entry)
        if offer.whole:
            task.seeds = [Seed(offer.whole, RangeSet([(0, entry.size)]), is_proven=True)]
        else:
            task.seeds += offer.parts if self._force else self._left_by_hf(entry) + offer.parts
        # A wrong guess costs all the seeds, so it is not worth risking most of a file that hf has left.
        if is_update and all(seed.spans.total < entry.size // 2 for seed in task.seeds):
            repo = self._destination.repo
            task.predecessor = task.predecessor or self._copies.earlier_version(repo, task) or offer.other_version
        else:
            task.predecessor = None

    def _choose_hard_link(self, task: Task, copy: str) -> None:
        """Let new names share the copy's bytes. A file that replaces another takes its owner and mode, so it cannot."""
        stat = None if any(need.seen for need in task.needs) else readable_stat(copy)
        if stat and self._session.hashes.matches(Wanted(copy, stat, task.entry)):
            task.hard_link_to, task.space = (copy, stat), 0

    def _is_worth_updating(self, entry: Entry) -> bool:
        return entry.size >= self._session.settings.tuning.worth_updating

    def _examine_old_file(self, task: Task, need: Need, stat: Stat) -> None:
        """Note what is wrong with the file that is in the need's place, and which of its bytes may be kept."""
        session, wanted = self._session, Wanted(need.home, stat, need.entries[0])
        try:
            if self._is_earlier_version(wanted):
                need.expendable, need.passed, task.predecessor = True, stat, need.home
                return
            diagnosis = diagnose(wanted, self._destination.stamps, session.hashes, session.monitor)
            self._prepare_comparison(need, wanted, diagnosis)
        except OSError as error:
            diagnosis = Diagnosis(unreadable(error))
            need.left = f"it cannot be read: {error.strerror}" if need.is_tested else None
        for entry in need.entries:
            self._plan.problems[entry.path] = diagnosis.problem
        if diagnosis.is_long_shot:
            self._plan.long_shots.add(task.entry.digest)
        if diagnosis.may_be_another_version and self._is_worth_updating(task.entry):
            task.predecessor = need.home
        elif diagnosis.keep:
            task.seeds.append(Seed(need.home, diagnosis.keep, users_own=True))
            if diagnosis.is_unfinished and stat.size <= task.entry.size and not need.is_tested:
                self._offer_for_adoption(task.seeds[-1], stat)

    def _prepare_comparison(self, need: Need, wanted: Wanted, diagnosis: Diagnosis) -> None:
        """Say how the old file is to be compared with the right bytes, or settle it now where none are needed.

        A file that is not tested is compared only to mend it in place, on a disk with no room for a copy.
        """
        path, stat, entry = wanted
        disk.File(path).close()  # raises if it cannot be read
        if diagnosis.problem.kind in STAND_INS:
            need.passed = stat
            return
        limit, why_left = _MOST_REWRITTEN_IN_PLACE, REWRITTEN
        if self._destination.is_unchanged(entry, path, stat):  # nobody has written it, so it has rotted
            need.passed = stat
        elif need.is_tested:
            limit = most_damage(min(stat.size, entry.size))
            inspection = inspect_file(entry.path, path, self._session.monitor)
            if reason := self._why_written_on_purpose(wanted, inspection):
                if stat.size >= entry.size:
                    need.left = reason
                    return
                limit, why_left = 0, reason  # unless it proves to be the right file, cut short
            elif stat.size > entry.size and not inspection.format:
                limit, why_left = 0, RESIZED  # unless it proves to be the right file, with bytes appended
        is_located = diagnosis.is_incomplete and diagnosis.keep and not diagnosis.is_long_shot
        growth = 0 if need.is_tested else max(entry.size - stat.size, 0)
        lacking = entry.size - diagnosis.keep.total if is_located else growth
        can_be_written = stat.size > aside.SMALL and gate.can_be_written_in_place(path)
        need.old = OldFile(limit, diagnosis.keep, lacking, can_be_written, why_left)

    def _why_written_on_purpose(self, wanted: Wanted, inspection: Inspection) -> str | None:
        """Faults seldom leave well-formed text, or a file of another length whose own structure fits that length."""
        if first_damage(inspection):
            return None
        if self._is_text(wanted):
            return EDITED
        has_surplus = any(problem.kind == "surplus" for problem in inspection.problems)
        return RESIZED if inspection.format and wanted.stat.size != wanted.entry.size and not has_surplus else None

    def _is_text(self, wanted: Wanted) -> bool:
        """Whether the file is UTF-8 without zeros."""
        decoder = codecs.getincrementaldecoder("utf-8")()
        with disk.File(wanted.path) as file:
            for offset in range(0, wanted.stat.size, BLOCK):
                self._session.monitor.check()
                block = file.read_at(offset, min(BLOCK, wanted.stat.size - offset))
                try:
                    if "\0" in decoder.decode(block):
                        return False
                except UnicodeDecodeError:
                    return False
        return True

    def _is_earlier_version(self, wanted: Wanted) -> bool:
        """Whether this very repo has these bytes at another commit. Any other whole file may be someone's model."""
        destination, (path, stat, entry) = self._destination, wanted

        def is_here(version: Entry) -> bool:
            if version.digest == entry.digest:
                return False
            return destination.is_unchanged(version, path, stat) or self._session.hashes.matches(
                Wanted(path, stat, version)
            )

        name = self._name_on_disk(entry)
        if name != entry.path and not self._is_dropped(name):
            return False  # it may be another file of this commit
        if any(is_here(file_list.entries[name]) for file_list in self._earlier if name in file_list.entries):
            return True
        commit, etag = destination.noted_version(entry) or ("", "")
        if not (is_hash(etag) and etag != entry.digest.hex and self._is_own_commit(commit)):
            return False
        return is_here(Entry(entry.path, stat.size, Digest.of(etag, lfs=len(etag) == 64)))

    def _name_on_disk(self, entry: Entry) -> str:
        """On a disk that folds case, the entry's name may lead to a file that is spelt otherwise."""
        return (self._spellings.on_disk(entry.path) if self._destination.folds_case() else None) or entry.path

    def _is_dropped(self, name: str) -> bool:
        return self._plan.file_list.whole and name not in self._plan.file_list.entries

    def _is_own_commit(self, commit: str) -> bool:
        if commit not in self._noted_commits and len(self._noted_commits) < _MOST_NOTED_COMMITS:
            self._noted_commits[commit] = bool(self._session.catalog.has_commit(self._destination.repo, commit))
        return self._noted_commits.get(commit, False)

    def _left_by_hf(self, entry: Entry) -> list[Seed]:
        """Other downloaders' partial copies of the file, longest first."""
        seeds = []
        for path in self._destination.incomplete_files(entry):
            if (stat := readable_stat(path)) and stat.size:
                seeds.append(Seed(path, RangeSet([(0, min(stat.size, entry.size))])))
                if stat.size <= entry.size and not self._destination.is_in_use(entry, path):
                    self._offer_for_adoption(seeds[-1], stat)
        return sorted(seeds, key=lambda seed: -seed.spans.total)

    def _offer_for_adoption(self, seed: Seed, stat: Stat) -> None:
        with contextlib.suppress(OSError):
            if disk.is_inside(seed.path, self._destination.root) and gate.can_be_adopted(seed.path):
                seed.adopt = stat.size >= self._session.settings.tuning.worth_adopting
                self._adoptable.add(id(seed))

    def _choose_adoptions(self) -> None:
        """An unfinished file is renamed into the partial, rather than copied, if it is large or the disk is tight."""
        is_tight = sum(task.space for task in self._plan.tasks) > self._destination.free_space()
        for task in self._plan.tasks:
            for index, seed in enumerate(task.seeds):
                is_offered = index == 0 and id(seed) in self._adoptable and (seed.adopt or is_tight)
                seed.adopt = is_offered and self._spare_unlisted_data(seed)
                if seed.adopt:
                    task.space = max(task.space - seed.spans.total, 0)
                    task.frees -= sum(need.seen.size for need in task.needs if need.seen and need.home == seed.path)

    def _spare_unlisted_data(self, seed: Seed) -> bool:
        """Widen a seed until only zeros are left to overwrite. False if the rest is not mostly holes.

        aria2c writes a few blocks that it never lists, but its control file may also outlive the download.
        """
        written = RangeSet()
        try:
            with disk.File(seed.path) as file:
                rest = seed.spans.gaps(file.size()) if seed.users_own else RangeSet()
                for span in written_parts(file, rest, self._session.monitor.check):
                    written.add(*span)
                    if written.total > rest.total // 2:
                        return False
        except OSError:
            return False
        seed.spans = RangeSet([*seed.spans, *written])
        return True


def _set_cost(task: Task, partials: list[PartName]) -> None:
    """Set the bytes that a task has to fetch, the space that it takes, and the space that its old files give back."""
    size = task.entry.size
    resumed = [partial.held(size) for partial in partials]
    task.has_partials = bool(partials)
    held = RangeSet(span for spans in [*resumed, *(seed.spans for seed in task.seeds)] for span in spans)
    task.to_fetch = 0 if all(need.left for need in task.needs) else size - held.total
    task.space = size * len(task.needs) - max((spans.total for spans in resumed), default=0)
    task.frees = sum(need.seen.size for need in task.needs if need.seen and not os.path.islink(need.home))

"""Applies a check's remedies, and then records where the verified files came from.

Files are planned and downloaded as for `get`. Links, refs and notes are changed through the gate.
"""

import contextlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from fetchsafe.catalog import Access, branches_to_try
from fetchsafe.check.expected import Expected, Model, Version
from fetchsafe.check.findings import Location
from fetchsafe.check.hashes import Wanted
from fetchsafe.check.judge import WITHOUT_FAULT
from fetchsafe.check.results import Checked, Judged, labelled
from fetchsafe.commands import hints
from fetchsafe.core.errors import DiskError, FetchsafeError, NotFoundError
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import Digest, Entry, FileList, RepoId, is_file_list_pin, is_hash
from fetchsafe.core.report import Finding
from fetchsafe.download.local_copies import LocalCopies
from fetchsafe.download.plan import Plan, make_plan
from fetchsafe.download.recording import Recording, unselect
from fetchsafe.download.replacing import drop_tasks_that_fetch
from fetchsafe.download.transfer import Transferred, download, replaced_together
from fetchsafe.formats.base import Problem
from fetchsafe.names.quants import is_gguf
from fetchsafe.names.roles import role_of
from fetchsafe.names.selection import Selection
from fetchsafe.session import Session
from fetchsafe.stores import disk, gate
from fetchsafe.stores.destination import Destination
from fetchsafe.stores.folder import Folder
from fetchsafe.stores.scan import (
    Fetch,
    Origin,
    Remedy,
    RemoveLink,
    SaveFileList,
    SetAside,
    Trust,
    WriteHead,
    WriteNote,
    look_at,
)
from fetchsafe.stores.single_file import FileDestination
from fetchsafe.stores.store import Store

Place = tuple[str | None, str]
"""A file as a finding names it: the folder, and the name in it."""

HELD_BACK = "other weights of this model are someone's work"
WOULD_DISPLACE = "other weights here would no longer load"
LEADS_ELSEWHERE = "it names other weights than the repo's, which may be someone's work"
_NO_REPO = Fault("no-source", "the repo or commit that it came from is not known", final=True, error=NotFoundError)


@dataclass(frozen=True)
class Mend:
    """The files of one version that go to one destination, and the plan for them."""

    store: Store
    model: Model
    version: Version
    destination: Destination
    entries: dict[str, Entry]
    """The files, by the names that they have on the disk."""
    tested: frozenset[str]
    """The names whose files are replaced only if they prove to be damaged copies."""
    plan: Plan
    obstacle: Fault | None = None
    """Why the endpoint will not supply the files."""

    def place_of(self, path: str) -> Place:
        """Where the file is that the repo has under this path."""
        name = path if path in self.entries else next(iter(self.entries))
        return disk.plain_path(self.model.scan.folder), name


@dataclass
class Mender:
    """Plans and applies remedies. One store's failure is noted as an obstacle, and does not stop the rest."""

    session: Session
    check_space: bool
    replaces_changed: bool
    bytes_fetched: int = 0
    bytes_kept: int = 0
    moved: list[Finding] = field(default_factory=list)
    obstacles: list[Finding] = field(default_factory=list)
    hint: str | None = None
    left: dict[Place, str] = field(default_factory=dict)
    """The files that were not replaced since they, or others of their model, are someone's work; and the reason."""
    _tried: set[tuple[Place, Digest, RepoId | None]] = field(default_factory=set)
    _displacing: set[Place] = field(default_factory=set)
    """The absent files that are added although a loader will take them in place of someone's work."""
    _mended: set[Digest] = field(default_factory=set)
    _copies: dict[str, LocalCopies] = field(default_factory=dict)

    def plans(self, checked: Checked) -> Iterator[Mend]:
        """Plan to mend the files that have not been tried yet. This writes nothing."""
        for judged in checked.judged:
            model, names = judged.model, self._sparing_work(judged, self._untried(judged))
            self._offer_renamed_files(checked.store, judged)
            by_commit = _by_commit(model, names).items()
            mends = [
                mend for version, own in by_commit for mend in self._plans_for(checked.store, judged, version, own)
            ]
            # Weights that have to be tested come first, since they may hold the others back.
            yield from sorted(mends, key=lambda mend: "weights" not in map(role_of, mend.tested))
            unlisted = (
                name for name, each in judged.outcomes.items() if each.state == "damaged" and name in model.unknown
            )
            if model.main and model.main.obstacle and any(unlisted):
                self.note_obstacle(checked.store, model.repo, model.main.obstacle)

    def replace_changed(self) -> None:
        """From now on, someone's work is replaced too."""
        self._tried = {tried for tried in self._tried if tried[0] not in self.left}
        self.replaces_changed, self.left = True, {}

    def fetch(self, mend: Mend) -> None:
        """Carry out one of the plans. It is made again if files are now held back, or a good copy has arrived."""
        held = self._hold_back(mend.model, mend.entries)
        if held or any(entry.digest in self._mended for entry in mend.entries.values()):
            mend = self._planned(mend, {name: entry for name, entry in mend.entries.items() if name not in held})
        try:
            result = self._download(mend)
            is_finished = not (result.faults or result.left or mend.obstacle)
            if mend.store.cache_dir and mend.version.selected and is_finished:
                finished = sorted(filter(mend.model.scan.covers, mend.version.selected))
                Recording(mend.destination, mend.plan.file_list).finish(finished, Selection(), sound=None)
        except (OSError, Fault, FetchsafeError) as error:
            if self.session.monitor.callback_failed:
                raise
            self.note_obstacle(mend.store, mend.version.repo, error)
        else:
            self._add_result(mend, result)

    def put_right(self, checked: Checked) -> int:
        """Apply the remedies that need no download. Returns how many there were."""
        remedies = [(checked.finding_of(fault), fault.remedy) for fault in checked.faults if fault.remedy]
        for judged in checked.judged:
            for name, outcome in judged.outcomes.items():
                if outcome.problem and outcome.remedy and not isinstance(outcome.remedy, Fetch):
                    remedies.append((judged.location_of(name).finding(name, outcome.problem, "note"), outcome.remedy))
        for finding, remedy in remedies:
            try:
                if moved_to := self._apply(checked.store, remedy):
                    self.session.set_aside.append((finding.path, moved_to))
                    self.moved.append(replace(finding, severity="note", moved_to=moved_to))
            except (OSError, FetchsafeError) as error:
                self.note_obstacle(checked.store, checked.repo, error)
        return len(remedies)

    def note_obstacle(self, store: Store, repo: RepoId | None, error: OSError | Fault | FetchsafeError) -> None:
        cause = disk.disk_error(error, store.path) if isinstance(error, OSError) else error
        problem = Problem(cause.kind, f"cannot repair: {cause.detail if isinstance(cause, Fault) else cause.message}")
        obstacle = labelled(Location(store.path, repo).finding(".", problem, "unchecked"), store)
        if obstacle not in self.obstacles:
            self.obstacles.append(obstacle)
        self.hint = self.hint or cause.hint

    def _untried(self, judged: Judged) -> list[str]:
        """The files to fetch that no earlier round has tried. They now count as tried."""
        folder, expected = disk.plain_path(judged.model.scan.folder), judged.model.expected
        attempts = {
            name: ((folder, name), expected[name].entry.digest, expected[name].version.repo)
            for name, outcome in judged.outcomes.items()
            if isinstance(outcome.remedy, Fetch)
        }
        names = [name for name, attempt in attempts.items() if attempt not in self._tried]
        self._tried.update(attempts.values())
        return names

    def _sparing_work(self, judged: Judged, names: list[str]) -> list[str]:
        """Those of `names` that can be fetched without harm to someone's work."""
        model, folder = judged.model, disk.plain_path(judged.model.scan.folder)
        may_be_work = {name for name, outcome in judged.outcomes.items() if outcome.may_be_work}
        untestable = may_be_work.intersection(names)
        spared = set() if self.replaces_changed else untestable
        self.left |= {(folder, name): LEADS_ELSEWHERE if name in model.names else WOULD_DISPLACE for name in spared}
        self._displacing |= {(folder, name) for name in untestable.difference(spared, model.names)}
        # Sound weights that differ from a guess have no remedy, and count as someone's work all the same.
        guessed = (name for name in may_be_work if not judged.outcomes[name].remedy)
        spared = spared | self._hold_back(model, names) | _weights_of_same_models(model, names, guessed)
        return [name for name in names if name not in spared]

    def _hold_back(self, model: Model, names: Iterable[str]) -> set[str]:
        """Leave those of `names` that are weights of a model in which other weights have been left. Returns them."""
        folder = disk.plain_path(model.scan.folder)
        held = _weights_of_same_models(model, names, (name for place, name in self.left if place == folder))
        self.left = {(folder, name): HELD_BACK for name in held} | self.left
        return held

    def _local_copies(self, store: Store) -> LocalCopies:
        cache_dir = store.cache_dir or self.session.settings.cache_dir
        if cache_dir not in self._copies:
            self._copies[cache_dir] = LocalCopies(self.session, cache_dir)
        return self._copies[cache_dir]

    def _offer_renamed_files(self, store: Store, judged: Judged) -> None:
        """A file that is needed under the repo's name may be here under another."""
        for name, expected in judged.model.expected.items():
            if name != expected.entry.path and name in judged.model.scan.files:
                self._local_copies(store).add(expected.entry.digest, judged.model.scan.path(name))

    def _plans_for(self, store: Store, judged: Judged, version: Version, names: list[str]) -> Iterator[Mend]:
        model = judged.model
        entries = {name: entry for name in names if (entry := self._entry_for(store, model, name))}
        if not (version.repo and version.commit) or len(entries) < len(names):
            self.note_obstacle(store, version.repo, version.obstacle or self._why_unlisted(version))
        if not (version.repo and version.commit and entries):
            return
        file_list = version.file_list or FileList(version.repo, version.commit, {}, whole=False)
        tested = frozenset(name for name in entries if self._is_tested(store, judged, name))
        # Renamed files come first: they are tested one by one, and may hold the others back.
        parts: list[tuple[Destination, dict[str, Entry]]] = [
            (FileDestination(model.scan.path(name), version.repo, version.commit), {name: entry})
            for name, entry in sorted(entries.items(), key=lambda pair: pair[0] not in tested)
            if entry.path != name
        ]
        if in_place := {name: entry for name, entry in entries.items() if entry.path == name}:
            parts.append((store.destination(version.repo, version.commit), in_place))
        for destination, part in parts:
            mend = self._planned(Mend(store, model, version, destination, {}, tested, Plan(file_list)), part)
            self.left |= {mend.place_of(path): why for path, why in mend.plan.left.items()}
            if mend.plan.bytes_to_fetch and (obstacle := self._obstacle(mend)):
                self.note_obstacle(store, version.repo, obstacle)
                mend = replace(mend, obstacle=obstacle)
            yield mend

    def _is_tested(self, store: Store, judged: Judged, name: str) -> bool:
        """Whether the file has to prove a damaged copy of the right one before it is replaced."""
        model, remedy = judged.model, judged.outcomes[name].remedy
        if self.replaces_changed and model.expected[name].trust is not Trust.GUESSED:
            return False
        # A link that is to be made leads to a blob, which may have been edited through another snapshot.
        digest = model.expected[name].entry.digest.hex
        needs_link = name not in model.scan.files or model.scan.links.get(name, digest) != digest
        may_share_an_edit = bool(store.cache_dir) and role_of(name) != "weights" and needs_link
        return may_share_an_edit or (isinstance(remedy, Fetch) and remedy.is_tested)

    def _why_unlisted(self, version: Version) -> Fault:
        is_offline = version.repo and version.commit and self.session.settings.offline
        return (self.session.catalog.unavailable if is_offline else None) or _NO_REPO

    def _entry_for(self, store: Store, model: Model, name: str) -> Entry | None:
        """Where only a digest is known, a good blob of that name elsewhere in the cache tells the size."""
        expected = model.expected[name]
        if expected.has_size:
            return expected.entry
        for path in self._local_copies(store).blobs_named(expected.entry.digest.hex):
            if isinstance(stat := look_at(path), disk.Stat):
                entry = expected.entry._replace(size=stat.size)
                if self.session.hashes.matches(Wanted(path, stat, entry)):
                    return entry
        return None

    def _planned(self, mend: Mend, entries: dict[str, Entry]) -> Mend:
        """The mend for these files, with a new plan."""
        groups: dict[str, list[str]] = {}
        for name, entry in entries.items():
            if role_of(name) == "weights":
                groups.setdefault(mend.model.weights_group(name), []).append(entry.path)
        plan = make_plan(
            self.session,
            mend.destination,
            mend.plan.file_list,
            list(entries.values()),
            self._local_copies(mend.store),
            earlier=mend.version.other_commits,
            trust_stamps=False,
            tested=[entry.path for name, entry in entries.items() if name in mend.tested],
            together=groups.values(),
        )
        return replace(mend, entries=entries, plan=plan)

    def _obstacle(self, mend: Mend) -> Fault | None:
        """Asks the endpoint before any fetch, so that a repo that is gated or gone is left exactly as it is."""
        catalog, origin, file_list = self.session.catalog, mend.version.origin, mend.plan.file_list
        if origin.source:
            return catalog.unavailable if self.session.settings.offline else None
        if origin.is_locked:
            return catalog.unavailable_for(file_list.repo)
        try:
            names = [entry.path for entry in mend.entries.values()]
            catalog.file_list(file_list.repo, file_list.commit, patient=True, branch=origin.branch, names=names)
        except Fault as fault:
            return fault
        return None

    def _download(self, mend: Mend) -> Transferred:
        """Without a source, the files that can be copied from this machine are still mended."""
        session, destination, plan = self.session, mend.destination, mend.plan
        session.catalog.note_origin(plan.file_list)
        obstacle = self._obstacle_to_fetching(mend)
        keeps_model_whole = destination.holds_one_commit and not mend.tested  # a test holds weights back by itself
        if not session.catalog.can_fetch(obstacle):
            together = set(replaced_together(destination, plan) if keeps_model_whole else ())
            if any(task.to_fetch for task in together):
                plan.tasks = [task for task in plan.tasks if task not in together]
            drop_tasks_that_fetch(plan)
        if not (plan.tasks or plan.present):
            return Transferred()
        if isinstance(destination, FileDestination):
            destination.save_file_list(plan.file_list)
        for entry in plan.lacking():
            if mend.place_of(entry.path) in self._displacing:
                path = destination.visible(entry)
                destination.aside.save_addition(destination.aside.note_on(path, path, entry.path, entry))
        run = partial(download, check_space=self.check_space, keeps_model_whole=keeps_model_whole)
        return session.loop.call(run, session, destination, plan, self._access(mend, obstacle))

    def _obstacle_to_fetching(self, mend: Mend) -> Fault | None:
        """An endpoint that does not know the commit may still serve its files by a branch."""
        repo, commit = mend.plan.file_list.repo, mend.plan.file_list.commit
        if mend.obstacle and mend.obstacle.kind == "no-revision":
            heads = [
                self.session.catalog.head(repo, name) for name in branches_to_try(repo, mend.version.origin.branch)
            ]
            if commit in heads or is_file_list_pin(commit):
                return None
        return mend.obstacle

    def _access(self, mend: Mend, obstacle: Fault | None) -> Access:
        session, origin = self.session, mend.version.origin
        repo, commit = mend.plan.file_list.repo, mend.plan.file_list.commit
        unavailable = obstacle or (None if origin.source else session.catalog.unavailable_for(repo))
        may_ask = bool(mend.plan.bytes_to_fetch) and not (unavailable or origin.is_locked or origin.source)
        restricted = may_ask and session.catalog.bars_mirrors(repo, commit, origin.branch)
        return Access(commit, restricted, unavailable, origin.branch, origin.source)

    def _add_result(self, mend: Mend, result: Transferred) -> None:
        self.bytes_fetched += result.bytes_fetched
        self.bytes_kept += result.bytes_kept
        if mend.tested:  # otherwise they only wait for a file that could not be fetched
            self.left |= {mend.place_of(path): HELD_BACK for path in result.held_back}
        self.left |= {mend.place_of(path): why for path, why in result.left.items()}
        for finding in result.findings:
            folder, name = mend.place_of(finding.path)
            finding = replace(finding, folder=folder, path=name)
            self.moved += [finding] if finding.moved_to else []
            self.obstacles += [labelled(finding, mend.store)] if finding.severity != "note" else []
        self.hint = self.hint or next((fault.hint for fault in result.faults), None)
        for entry, home, stat, _ in result.published:
            self._mended.add(entry.digest)
            self._local_copies(mend.store).add(entry.digest, home)
            if stat and disk.stat_of(home) == stat:
                self.session.hashes.vouch(Wanted(home, stat, entry))

    def _apply(self, store: Store, remedy: Remedy) -> str | None:
        """Apply a remedy that needs no download. Returns where a file was set aside, if one was."""
        match remedy:
            case RemoveLink(path):
                gate.give_up(path, gate.is_link)
            case WriteNote(path, None):
                gate.give_up(path, gate.is_bookkeeping)
            case WriteNote(path, bytes(contents)):
                gate.write_whole(path, contents, disk.long_path(store.path), durable=True)
            case WriteHead(path, repo, revision, cached):
                commit = self.session.catalog.head(repo, revision)
                if commit is None or commit not in cached:
                    command = hints.to_get(self.session.settings, store, repo, "--revision", revision)
                    detail = f"nothing says which of the cached commits {revision} pointed to"
                    raise NotFoundError(detail, f"to fetch what {revision} is now: {command}")
                self._apply(store, WriteNote(path, commit.encode("ascii")))
            case SaveFileList(file_list):
                destination = store.destination(file_list.repo, file_list.commit)
                destination.prepare()
                destination.save_file_list(file_list)
            case SetAside(path, name, stat, repo, commit, link) if disk.stat_of(path) == stat:
                destination = store.destination(repo, commit)
                destination.prepare()
                moved_to = destination.set_aside(path, name)
                unselect(destination, name)
                if link and not os.path.exists(link):
                    gate.give_up(link, gate.is_link)
                return moved_to
        return None


def _weights_of_same_models(model: Model, names: Iterable[str], others: Iterable[str]) -> set[str]:
    """The weights among `names` that load together with any weights among `others`."""
    groups = {model.weights_group(name) for name in others if role_of(name) == "weights"}
    return {name for name in names if groups and role_of(name) == "weights" and model.weights_group(name) in groups}


def _by_commit(model: Model, names: list[str]) -> dict[Version, list[str]]:
    """The files of one commit are mended together, whichever notes led to it, so that one can hold the others back."""
    first: dict[tuple[RepoId | None, str | None], Version] = {}
    for version in model.versions:
        first.setdefault((version.repo, version.commit), version)
    groups: dict[Version, list[str]] = {}
    for name in names:
        version = model.expected[name].version
        groups.setdefault(first.get((version.repo, version.commit), version), []).append(name)
    return groups


def is_download(checked: Checked) -> bool:
    """Whether notes or the user say what a folder is. In any other, people add and delete files at will."""
    origins = [judged.model.main.origin for judged in checked.judged if judged.model.main]
    return any(each.trust > Trust.GUESSED and (each.noted_at or each.selected or each.is_by_user) for each in origins)


def record_origins(checked: Checked, *, was_download: bool) -> None:
    """Record the repo and commit of a folder's verified files. A folder that cannot be written does without."""
    for judged in checked.judged if isinstance(checked.store, Folder) else ():
        for version in judged.model.versions:
            origin, notes = version.origin, judged.model.scan.origin
            is_recorded = not isinstance(notes, Origin) and any(
                each.file_list is version.file_list for each in notes.records
            )
            is_saved = is_recorded or (
                version.file_list is origin.file_list and (origin.is_listed_by_hf or origin.renamed)
            )
            if version.repo and version.file_list and not (is_saved or version.origin.is_locked):
                with contextlib.suppress(OSError, DiskError):
                    _record(checked, judged, version, was_download)
            elif is_recorded:
                with contextlib.suppress(OSError, DiskError):
                    _note_renamed_files(judged, version)


def _note_renamed_files(judged: Judged, version: Version) -> None:
    """Note each file that stands in for one of the record's, so that `list` and a quick check know it too."""
    model = judged.model
    for name, each in model.expected.items():
        is_stand_in = each.version is version and each.entry.path not in model.expected
        if is_stand_in and version.file_list and judged.outcomes[name].state == "proven":
            _note_single_file(model.scan.path(name), each.entry, version.file_list)


def _record(checked: Checked, judged: Judged, version: Version, was_download: bool) -> None:
    """The folder gets a record if its files show it to be this repo's. Any other verified file gets its own note."""
    model, file_list, branch = judged.model, version.file_list, version.origin.branch
    assert file_list
    own = {name: each for name, each in model.expected.items() if each.version is version and name in judged.outcomes}
    verified = {name for name in own if judged.outcomes[name].state == "proven"}
    is_part = bool(model.scan.only) or version is not model.main
    singles = {name for name in verified if is_part or own[name].entry.path != name}
    weights = {name for name in verified - singles if role_of(name) == "weights"}
    faulty = {name for name in own if judged.outcomes[name].state not in WITHOUT_FAULT}
    # A fine-tune shares shards with its base model, so some matching shards do not make the folder that repo's.
    is_confirmed = weights and not any(role_of(name) == "weights" and not is_gguf(name) for name in faulty)
    if is_confirmed or (verified - singles and not faulty):
        if was_download:
            selection = _selection_of_download(version, own, faulty)
        else:
            selection = {name for name in weights if not is_gguf(name)} if faulty else set()
        destination = checked.store.destination(file_list.repo, file_list.commit)
        destination.prepare_state()
        Recording(destination, file_list).settle(sorted(selection), None if is_hash(branch) else branch)
    for name in singles:
        if role_of(name) == "weights" or own[name].entry.path != name:
            _note_single_file(model.scan.path(name), own[name].entry, file_list)


def _selection_of_download(version: Version, own: dict[str, Expected], faulty: set[str]) -> set[str]:
    """The files that later checks are to expect in a folder that was a download."""
    if version.origin.file_list and not version.origin.digests:
        return set(version.selected or ())
    doubtful = {name for name in faulty if own[name].trust is Trust.GUESSED}
    return {name for name in own if own[name].entry.path == name} - doubtful


def _note_single_file(path: str, entry: Entry, file_list: FileList) -> None:
    single = FileDestination(path, file_list.repo, file_list.commit)
    single.prepare_state()
    single.save_file_list(file_list)
    single.link(entry, in_place=True)

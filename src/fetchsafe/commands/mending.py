"""Applying a check's remedies: files go through the download path, and the rest through the gate."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from fetchsafe.check.expected import Model, Version
from fetchsafe.check.findings import Location
from fetchsafe.check.hashes import Wanted
from fetchsafe.check.judge import WITHOUT_FAULT
from fetchsafe.check.results import Checked, Judged, labelled
from fetchsafe.commands import hints
from fetchsafe.core.errors import DiskError, FetchsafeError, NotFoundError
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import Digest, Entry, FileList, RepoId, is_hash
from fetchsafe.core.report import Finding
from fetchsafe.download import execute
from fetchsafe.download.local_copies import LocalCopies
from fetchsafe.download.plan import Plan, Planner
from fetchsafe.download.recording import Recording, unselect
from fetchsafe.formats.base import Problem
from fetchsafe.names.quants import is_gguf
from fetchsafe.names.roles import role_of
from fetchsafe.names.selection import Selection
from fetchsafe.session import Session
from fetchsafe.stores import disk, gate
from fetchsafe.stores.destination import Destination
from fetchsafe.stores.folder.store import Folder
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
_NO_REPO = Fault("no-source", "the repo or commit that it came from is not known", final=True, error=NotFoundError)


@dataclass(frozen=True)
class Mend:
    """The files of one version that go to one destination, and the plan for them."""

    store: Store
    model: Model
    version: Version
    file_list: FileList
    destination: Destination
    entries: dict[str, Entry]
    """By the names that they have here."""
    tested: frozenset[str]
    plan: Plan
    obstacle: Fault | None = None
    """Why the endpoint will not supply them."""

    def place_of(self, path: str) -> Place:
        """Of the file that the repo has under this path."""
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
    _mended: set[Digest] = field(default_factory=set)
    _copies: dict[str, LocalCopies] = field(default_factory=dict)

    def plans(self, checked: Checked) -> Iterator[Mend]:
        """For the files that have not been tried yet. This writes nothing."""
        for judged in checked.judged:
            model, names = judged.model, self._untried(judged)
            self._offer_renamed_files(checked.store, judged)
            for version in model.versions:
                if own := [name for name in names if model.expected[name].version is version]:
                    yield from self._plans_for(checked.store, judged, version, own)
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
        session, store, model = self.session, mend.store, mend.model
        held = self._held_back(model, list(mend.entries))
        if held or any(entry.digest in self._mended for entry in mend.entries.values()):  # a good copy has arrived
            entries = {name: entry for name, entry in mend.entries.items() if name not in held}
            mend = replace(mend, entries=entries, plan=self._plan(replace(mend, entries=entries)))
        origin = mend.version.origin
        try:
            outcome = execute.mend(
                session,
                mend.destination,
                mend.file_list,
                mend.plan,
                obstacle=mend.obstacle,
                branch=origin.branch,
                source=origin.source,
                is_locked=origin.is_locked,
                check_space=self.check_space,
                begin=lambda: (
                    mend.destination.save_file_list(mend.file_list)
                    if isinstance(mend.destination, FileDestination)
                    else None
                ),
            )
            is_finished = not (outcome.faults or outcome.left or mend.obstacle)
            if store.cache_dir and mend.version.selected and is_finished:
                finished = sorted(filter(model.scan.covers, mend.version.selected))
                Recording(mend.destination, mend.file_list).finish(finished, Selection(), sound=None)
        except (OSError, Fault, FetchsafeError) as error:
            if session.monitor.callback_failed:
                raise
            self.note_obstacle(store, mend.version.repo, error)
        else:
            self._take_in(mend, outcome)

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
        model, folder, names = judged.model, disk.plain_path(judged.model.scan.folder), []
        for name, outcome in judged.outcomes.items():
            if isinstance(outcome.remedy, Fetch):
                attempt = (folder, name), model.expected[name].entry.digest, model.expected[name].version.repo
                names += [] if attempt in self._tried else [name]
                self._tried.add(attempt)
        may_be_work = {name for name, outcome in judged.outcomes.items() if outcome.may_be_work}
        absent = may_be_work.difference(model.scan.files)
        displacing = set() if self.replaces_changed else absent.intersection(names)
        self.left |= {(folder, name): WOULD_DISPLACE for name in displacing}
        # Sound weights that differ from a guess are left without a test, and count as someone's work all the same.
        guessed = (name for name in may_be_work - absent if role_of(name) == "weights")
        held = self._held_back(model, names, set(map(model.weights_group, guessed)), note=False)
        self._held_back(model, [name for name in names if name not in displacing])
        return [name for name in names if name not in held and name not in displacing]

    def _held_back(self, model: Model, names: list[str], groups: set[str] | None = None, note: bool = True) -> set[str]:
        """Those of `names` that are weights of a model in which other weights are someone's work."""
        folder = disk.plain_path(model.scan.folder)
        left = (name for place, name in self.left if place == folder and role_of(name) == "weights")
        groups = {*(groups or ()), *map(model.weights_group, left)}
        held = {name for name in names if groups and role_of(name) == "weights" and model.weights_group(name) in groups}
        self.left = {(folder, name): HELD_BACK for name in held if note} | self.left
        return held

    def _local_copies(self, store: Store) -> LocalCopies:
        cache_dir = store.cache_dir or self.session.settings.cache_dir
        return self._copies.setdefault(cache_dir, LocalCopies(self.session.settings, cache_dir))

    def _offer_renamed_files(self, store: Store, judged: Judged) -> None:
        """A file that is needed under the repo's name may be here under another."""
        for name, expected in judged.model.expected.items():
            if name != expected.entry.path and name in judged.model.scan.files:
                self._local_copies(store).add(expected.entry.digest, judged.model.scan.path(name))

    def _plans_for(self, store: Store, judged: Judged, version: Version, names: list[str]) -> Iterator[Mend]:
        model = judged.model
        entries = {name: entry for name in names if (entry := self._entry_for(store, model, name))}
        if not (version.repo and version.commit) or len(entries) < len(names):
            self.note_obstacle(store, version.repo, version.obstacle or self._unlisted(version))
        if not (version.repo and version.commit and entries):
            return
        file_list = version.file_list or FileList(version.repo, version.commit, {}, whole=False)

        def is_tested(name: str) -> bool:
            remedy, is_guess = judged.outcomes[name].remedy, model.expected[name].trust is Trust.GUESSED
            # A link that is to be made leads to a blob, which may have been edited through another snapshot.
            may_share_an_edit = bool(store.cache_dir) and role_of(name) != "weights"
            is_wanted = (isinstance(remedy, Fetch) and remedy.is_tested) or (
                may_share_an_edit and name not in model.scan.files
            )
            return is_wanted and (is_guess or not self.replaces_changed)

        # Renamed files come first: they are tested one by one, and may hold the others back.
        parts: list[tuple[Destination, dict[str, Entry]]] = [
            (FileDestination(model.scan.path(name), version.repo, version.commit), {name: entry})
            for name, entry in sorted(entries.items(), key=lambda pair: not is_tested(pair[0]))
            if entry.path != name
        ]
        if in_place := {name: entry for name, entry in entries.items() if entry.path == name}:
            parts.append((store.destination(version.repo, version.commit), in_place))
        for destination, part in parts:
            mend = Mend(store, model, version, file_list, destination, part, frozenset(filter(is_tested, part)), Plan())
            mend = replace(mend, plan=self._plan(mend))
            self.left |= {mend.place_of(path): why for path, why in mend.plan.left.items()}
            if any(task.to_fetch for task in mend.plan.tasks) and (obstacle := self._obstacle(mend)):
                self.note_obstacle(store, version.repo, obstacle)
                mend = replace(mend, obstacle=obstacle)
            yield mend

    def _unlisted(self, version: Version) -> Fault:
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

    def _plan(self, mend: Mend) -> Plan:
        groups: dict[str, list[str]] = {}
        for name, entry in mend.entries.items():
            if role_of(name) == "weights":
                groups.setdefault(mend.model.weights_group(name), []).append(entry.path)
        planner = Planner(self.session, mend.destination, mend.version.other_commits, self._local_copies(mend.store))
        tested = [entry.path for name, entry in mend.entries.items() if name in mend.tested]
        return planner.plan(
            list(mend.entries.values()), trust_stamps=False, force=False, tested=tested, together=groups.values()
        )

    def _obstacle(self, mend: Mend) -> Fault | None:
        """Asks the endpoint before any fetch, so that a repo that is gated or gone is left exactly as it is."""
        catalog, origin, file_list = self.session.catalog, mend.version.origin, mend.file_list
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

    def _take_in(self, mend: Mend, outcome: execute.Transferred) -> None:
        self.bytes_fetched += outcome.bytes_fetched
        self.bytes_kept += outcome.bytes_kept
        self.left |= {mend.place_of(path): HELD_BACK for path in outcome.held_back}
        self.left |= {mend.place_of(path): why for path, why in outcome.left.items()}
        for finding in outcome.findings:
            folder, name = mend.place_of(finding.path)
            finding = replace(finding, folder=folder, path=name)
            self.moved += [finding] if finding.moved_to else []
            self.obstacles += [labelled(finding, mend.store)] if finding.severity != "note" else []
        self.hint = self.hint or next((fault.hint for fault in outcome.faults), None)
        for need in (need for task in mend.plan.tasks for need in task.needs if need.met):
            entry = need.entries[0]
            self._mended.add(entry.digest)
            self._local_copies(mend.store).add(entry.digest, need.home)
            if need.published and disk.stat_of(need.home) == need.published:
                self.session.hashes.vouch(Wanted(need.home, need.published, entry))

    def _apply(self, store: Store, remedy: Remedy) -> str | None:
        """Returns where a file was set aside, if one was."""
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


def is_download(checked: Checked) -> bool:
    """Whether notes or the user say what a folder is. In any other, people add and delete files at will."""
    origins = [judged.model.main.origin for judged in checked.judged if judged.model.main]
    return any(each.trust > Trust.GUESSED and (each.noted_at or each.selected or each.is_by_user) for each in origins)


def record_origins(checked: Checked, *, was_download: bool) -> None:
    """A folder that cannot be written to is as verified without a record."""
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


def _record(checked: Checked, judged: Judged, version: Version, was_download: bool) -> None:
    model, file_list, origin = judged.model, version.file_list, version.origin
    assert file_list
    own = {name: each for name, each in model.expected.items() if each.version is version and name in judged.outcomes}
    verified = {name for name in own if judged.outcomes[name].state == "proven"}
    is_part = bool(model.scan.only) or version is not model.main
    singles = {name for name in verified if is_part or own[name].entry.path != name}
    weights = {name for name in verified - singles if role_of(name) == "weights"}
    faulty = {name for name in own if judged.outcomes[name].state not in WITHOUT_FAULT}
    # A fine-tune shares shards with its base model, and is not that repo's for that.
    is_confirmed = weights and not any(role_of(name) == "weights" and not is_gguf(name) for name in faulty)
    if is_confirmed or (verified - singles and not faulty):
        if not was_download:
            selection = {name for name in weights if not is_gguf(name)} if faulty else set()
        elif origin.file_list and not origin.digests:
            selection = set(version.selected or ())
        else:
            selection = {name for name in own if own[name].entry.path == name}
            selection -= {name for name in faulty if own[name].trust is Trust.GUESSED}
        destination = checked.store.destination(file_list.repo, file_list.commit)
        destination.prepare_state()
        Recording(destination, file_list).settle(sorted(selection), None if is_hash(origin.branch) else origin.branch)
    for name in singles:
        if role_of(name) == "weights" or own[name].entry.path != name:
            single = FileDestination(model.scan.path(name), file_list.repo, file_list.commit)
            single.prepare_state()
            single.save_file_list(file_list)
            single.link(own[name].entry, in_place=True)

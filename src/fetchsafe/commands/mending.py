"""Applying remedies: files go through the download path, and the rest through the gate."""

import os
from dataclasses import dataclass, field, replace

from fetchsafe.check.findings import Location
from fetchsafe.check.hashes import Wanted
from fetchsafe.check.results import Checked, labelled
from fetchsafe.commands import execute, hints
from fetchsafe.commands.origin_records import record_origin
from fetchsafe.commands.recording import Recording, unselect
from fetchsafe.commands.repair_plans import RepairPlan, RepairPlanner
from fetchsafe.commands.session import Session
from fetchsafe.core.errors import FetchsafeError, NotFoundError
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import Digest, RepoId
from fetchsafe.core.report import Finding
from fetchsafe.formats.base import Problem
from fetchsafe.names.selection import Selection
from fetchsafe.stores import disk, gate
from fetchsafe.stores.remedies import Fetch, Remedy, RemoveLink, SaveListing, SetAside, WriteHead, WriteNote
from fetchsafe.stores.store import Store


@dataclass
class Mender:
    """One store's failure is noted as an obstacle, and does not stop the rest."""

    session: Session
    planner: RepairPlanner
    check_space: bool
    bytes_fetched: int = 0
    bytes_kept: int = 0
    moved: list[Finding] = field(default_factory=list)
    obstacles: list[Finding] = field(default_factory=list)
    hint: str | None = None
    _mended: set[Digest] = field(default_factory=set)

    def fetch(self, repair: RepairPlan) -> None:
        if repair.plan and any(task.entry.digest in self._mended for task in repair.plan.tasks):
            repair = self.planner.planned(repair)  # a good copy has arrived since
        session, identity = self.session, repair.identity
        destination, plan, listing = repair.destination, repair.plan, repair.listing
        if not (destination and plan and listing):
            return
        try:
            if repair.listing_was_wrong:
                self._apply(repair.store, SaveListing(listing))
            outcome = execute.mend(
                session,
                destination,
                listing,
                plan,
                obstacle=repair.obstacle,
                branch=identity.origin.branch,
                source=identity.origin.source,
                is_locked=identity.origin.witness == "lock",
                check_space=self.check_space,
                begin=lambda: record_origin(replace(identity, listing=listing), destination, repair.damaged),
            )
            if repair.store.cache_dir and identity.selected and not (outcome.faults or repair.obstacle):
                finished = sorted(filter(identity.scan.covers, identity.selected))
                Recording(destination, listing).finish(finished, Selection(), sound=None)
        except (OSError, Fault, FetchsafeError) as error:
            if session.monitor.callback_failed:
                raise
            self.note_obstacle(repair.store, identity.repo, error)
            return
        self.bytes_fetched += outcome.bytes_fetched
        self.bytes_kept += outcome.bytes_kept
        findings = outcome.findings
        if name := repair.renamed:
            findings = [
                replace(finding, path=name, folder=disk.plain_path(identity.scan.folder)) for finding in findings
            ]
        self.moved += [finding for finding in findings if finding.moved_to]
        self.obstacles += [labelled(finding, repair.store) for finding in findings if finding.severity != "note"]
        self.hint = self.hint or next((fault.hint for fault in outcome.faults), None)
        for need in (need for task in plan.tasks for need in task.needs if need.met):
            entry = need.entries[0]
            self._mended.add(entry.digest)
            self.planner.local_copies(repair.store).add(entry.digest, need.home)
            if need.published and disk.stat_of(need.home) == need.published:
                session.hashes.vouch(Wanted(need.home, need.published, entry))

    def put_right(self, checked: Checked) -> int:
        """Apply the remedies that need no download. Returns how many there were."""
        remedies = [(checked.finding_of(fault), fault.remedy) for fault in checked.faults if fault.remedy]
        for comparison in checked.comparisons:
            for name, _, problem, remedy, *_ in comparison.outcomes:
                if problem and remedy and not isinstance(remedy, Fetch):
                    remedies.append((comparison.identity.location.finding(name, problem, "note"), remedy))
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
        if obstacle not in self.obstacles[-1:]:
            self.obstacles.append(obstacle)
        self.hint = self.hint or cause.hint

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
            case SaveListing(listing):
                destination = store.destination(listing.repo, listing.commit)
                destination.prepare()
                destination.save_listing(listing)
            case SetAside(path, name, stat, repo, commit, link) if disk.stat_of(path) == stat:
                destination = store.destination(repo, commit)
                destination.prepare()
                moved_to = destination.set_aside(path, name)
                unselect(destination, name)
                if link and not os.path.exists(link):
                    gate.give_up(link, gate.is_link)
                return moved_to
        return None

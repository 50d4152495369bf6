"""Replaces a model with a later commit's files, all at once. `update` adds this to `transfer.download`."""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from fetchsafe.catalog import Access
from fetchsafe.check.findings import Location
from fetchsafe.check.hashes import Wanted
from fetchsafe.core.errors import DiskError
from fetchsafe.core.model import Digest, Entry, FileList
from fetchsafe.download.local_copies import LocalCopies
from fetchsafe.download.plan import Plan, make_plan
from fetchsafe.download.publisher import in_order_of_renaming
from fetchsafe.download.recording import Recording
from fetchsafe.download.repo_download import upstream_findings, worth_inspecting
from fetchsafe.download.task import is_same_file
from fetchsafe.download.transfer import WAS_IN_THE_WAY, Transferred, download
from fetchsafe.formats.base import Problem
from fetchsafe.names.paths import folded
from fetchsafe.names.selection import Selection
from fetchsafe.runtime.loop import in_thread
from fetchsafe.session import Session
from fetchsafe.stores import disk, gate, writers
from fetchsafe.stores.destination import Destination
from fetchsafe.stores.disk_limits import Spellings
from fetchsafe.stores.hf_cache.destination import CacheDestination
from fetchsafe.stores.staging import Staging
from fetchsafe.stores.state.records import Asked

_DROPPED = Problem("dropped", "the repo no longer has it")


@dataclass(frozen=True)
class RepoUpdate:
    """One model's way from the `old` files to the `paths` of a later commit."""

    session: Session
    destination: Destination
    file_list: FileList
    paths: list[str]
    old: list[Wanted]
    """The model's files. Each has been shown to be the repo's, and so is no one's work."""
    asked: Asked
    is_selection: bool
    """Whether checks are to miss these files from now on. In an app's folder, people delete files at will."""
    elsewhere: Mapping[Digest, str] = field(default_factory=dict)
    """Where the same command has put other models' files. Several may be copies of one repo."""

    def plan(self) -> Plan:
        """Writes nothing, and may hash files."""
        destination, file_list = self.destination, self.file_list
        copies = LocalCopies(self.session, destination.cache_dir if isinstance(destination, CacheDestination) else None)
        entries = [file_list.entries[path] for path in self.paths]
        for entry in (entry for entry in entries if entry.digest in self.elsewhere):
            copies.add(entry.digest, self.elsewhere[entry.digest])
        for path, _, entry in self.old:  # the commit may have renamed a file
            copies.add(entry.digest, path)
        earlier = replace(file_list, entries={old.entry.path: old.entry for old in self.old}, whole=False)
        plan = make_plan(self.session, destination, file_list, entries, copies, earlier=[earlier])
        for task in plan.tasks:
            task.frees = 0  # no old file goes before all new ones are here
        return plan

    async def run(self, access: Access, *, check_space: bool, allow_broken_upstream: bool) -> Transferred:
        """If the result has no findings but notes, the model has been replaced. Otherwise it is as it was."""
        await in_thread(self.destination.prepare_state)
        plan = await in_thread(self.plan)
        if plan.problems:
            raise _changed_meanwhile(min(plan.problems))
        # A hard link to a file of the old snapshot must not lie among the partials, where a later run may write to it.
        links = Plan(self.file_list, tasks=[task for task in plan.tasks if task.hard_link_to])
        plan.tasks = [task for task in plan.tasks if not task.hard_link_to]
        for need in plan.needs:
            need.waits = True
        result = await download(self.session, Staging(self.destination), plan, access, check_space=check_space)
        if result.faults or not await in_thread(partial(self._can_load, plan, links, result, allow_broken_upstream)):
            return result
        if links.tasks:  # only now, since they begin the new snapshot
            linked = await download(self.session, self.destination, links, access, check_space=check_space)
            result.published += linked.published
            result.findings += linked.findings
            result.faults += linked.faults
        if not result.faults:
            await in_thread(partial(self._conclude, plan, result))
        return result

    def _can_load(self, plan: Plan, links: Plan, result: Transferred, allow_broken_upstream: bool) -> bool:
        """Adds findings on the structure of the new files to the result."""
        places = {present.entry.path: present.path for present in plan.present}
        for task in links.tasks:
            assert task.hard_link_to
            places |= {entry.path: task.hard_link_to[0] for need in task.needs for entry in need.entries}
        places |= {each.entry.path: each.home for each in result.published}
        places |= {entry.path: need.staged[0] for need in plan.needs if need.staged for entry in need.entries}
        flaws = upstream_findings(self.session, self.destination, self.file_list, worth_inspecting(self.paths), places)
        for flaw in flaws:
            is_allowed = allow_broken_upstream and flaw.severity == "upstream"
            result.findings.append(replace(flaw, severity="note") if is_allowed else flaw)
        return all(finding.severity == "note" for finding in result.findings)

    def _conclude(self, plan: Plan, result: Transferred) -> None:
        recording = Recording(self.destination, self.file_list)
        self.destination.prepare()
        self._require_untouched(plan)
        self.session.monitor.check()
        # From here on nothing is read or fetched, and nothing looks for a request to stop.
        self._rename_files(plan, result)
        self._set_aside_dropped_files(result)
        self._link_and_record(plan, recording, result)

    def _require_untouched(self, plan: Plan) -> None:
        """The download may have taken hours, in which someone may have begun to work on the model."""
        seen = {old.path: old.stat for old in self.old} | {present.path: present.stat for present in plan.present}
        for path, stat in (*seen.items(), *(need.staged for need in plan.needs if need.staged)):
            now = disk.stat_of(path)
            if not (now and is_same_file(now, stat)) or writers.is_open_for_writing(path, now):
                raise _changed_meanwhile(disk.plain_path(path))
        for need in plan.needs:
            if need.staged and need.home not in seen and os.path.lexists(need.home) and not need.expendable:
                raise _changed_meanwhile(disk.plain_path(need.home))

    def _rename_files(self, plan: Plan, result: Transferred) -> None:
        destination = self.destination
        for need in in_order_of_renaming(plan.needs):
            assert need.staged
            entry, (staged, _) = need.entries[0], need.staged
            # A link is set aside as a link, since what it leads to is not ours to judge.
            proof = None if os.path.islink(need.home) else gate.Examined(disk.stat_of(need.home), "earlier-version")
            gate.take_owner_and_mode(staged, need.home)
            if moved_to := destination.put(staged, entry, need.home, proof):
                self._note_moved(result, entry.path, WAS_IN_THE_WAY, moved_to)
            if stat := disk.stat_of(need.home):
                destination.stamp(entry, need.home, stat)

    def _set_aside_dropped_files(self, result: Transferred) -> None:
        """They could load in place of the new ones. A cache keeps them in the old snapshot."""
        destination = self.destination
        if isinstance(destination, CacheDestination):
            return
        spelling = folded if destination.folds_case() else str
        staying = set(map(spelling, self.paths))
        for path, _, entry in self.old:
            if spelling(entry.path) not in staying and (moved_to := destination.set_aside(path, self._name_of(path))):
                self._note_moved(result, entry.path, _DROPPED, moved_to)
        if spelling is folded and destination.keeps_records:
            with contextlib.suppress(OSError):  # the old spelling opens the same file
                Spellings(destination.folder).correct(self.paths)

    def _link_and_record(self, plan: Plan, recording: Recording, result: Transferred) -> None:
        """A cache's ref comes last."""
        destination, file_list = self.destination, self.file_list
        # By a saved file list, `snapshot_download` refuses offline a snapshot that lacks any of the repo's files.
        if not isinstance(destination, CacheDestination) or len(self.paths) == len(file_list.entries):
            destination.save_file_list(file_list)
        in_place: set[Entry] = {present.entry for present in plan.present if present.in_place}
        for entry in (file_list.entries[path] for path in self.paths):
            destination.link(entry, in_place=entry in in_place)
        selected = self.paths if self.is_selection else []
        recording.begin(selected, self.asked, file_list.endpoint, set(), None)
        result.findings += recording.finish(selected, Selection(), None, is_whole_model=True)
        destination.finish(filter(None, [self.asked.revision]))

    def _name_of(self, path: str) -> str:
        return os.path.relpath(path, self.destination.folder).replace(os.sep, "/")

    def _note_moved(self, result: Transferred, name: str, problem: Problem, moved_to: str) -> None:
        location = Location(self.destination.folder, self.file_list.repo, self.file_list.commit)
        result.findings.append(location.finding(name, problem, "note", moved_to=moved_to))
        self.session.set_aside.append((name, moved_to))


def _changed_meanwhile(name: str) -> DiskError:
    detail = f"another program has changed {name}, or has it open for writing, so the model stays as it is"
    return DiskError(detail, "run the same command again: what has arrived is kept")

"""One commit of a requested repo, from its file list to its ref. `get` and `fleet` add this to `transfer.download`."""

import contextlib
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from urllib.parse import quote

import xxhash

from fetchsafe.catalog import Found
from fetchsafe.check.findings import Location
from fetchsafe.check.hashes import Hashes, Wanted
from fetchsafe.core.errors import DiskError, ListingError
from fetchsafe.core.model import Entry, FileList
from fetchsafe.core.report import Finding
from fetchsafe.core.text import shell_word
from fetchsafe.core.units import MIB, counted, human_size
from fetchsafe.core.version import __version__
from fetchsafe.download import refs
from fetchsafe.download.local_copies import LocalCopies
from fetchsafe.download.plan import Present, make_plan
from fetchsafe.download.recording import Recording
from fetchsafe.download.request import Request, choose, destination_for
from fetchsafe.download.transfer import Published, Transferred, announce_wait, download, optional_writes, preview
from fetchsafe.formats.base import Problem
from fetchsafe.names.paths import folded, refuse_collisions
from fetchsafe.names.roles import role_of
from fetchsafe.names.selection import Selection
from fetchsafe.names.weights import auto_saving
from fetchsafe.runtime.loop import in_thread
from fetchsafe.session import Session
from fetchsafe.stores import disk
from fetchsafe.stores.destination import Destination
from fetchsafe.stores.disk_limits import Spellings
from fetchsafe.stores.hf_cache.destination import CacheDestination
from fetchsafe.stores.scan import UNREADABLE, unreadable
from fetchsafe.stores.writers import HfLocks

_SAVING_WORTH_MENTIONING = 100 * MIB
_RENAME_THE_OUTPUT = "give --output a file name that the disk allows, or use another disk"
_MOST_LOOKS = 10
_CHANGED = Problem("changing", "another program removed or changed it during the download")


class RepoDownload:
    """Creating one makes the plan, which may hash files, so do that in a thread. `run` then carries it out, once."""

    def __init__(
        self, session: Session, request: Request, found: Found, copies: LocalCopies, *, trust_stamps: bool = True
    ) -> None:
        self._session, self._request, self._found, self._copies = session, request, found, copies
        self._file_list = file_list = found.file_list
        self._paths = choose(session, found.listed, request.selection)
        self.destination = destination = destination_for(session, request, file_list, self._paths)
        self._location = Location(destination.folder, file_list.repo, file_list.commit)
        self._recording = Recording(destination, file_list, found.record, found.listed.folders)
        copies.refuse_writing_to(destination.root)
        self._refuse_collisions()
        self._write_error = None if request.dry_run else self._try_the_destination()
        self.plan = make_plan(
            session,
            destination,
            file_list,
            [file_list.entries[path] for path in self._paths],
            copies,
            earlier=self._recording.earlier_file_lists,
            trust_stamps=trust_stamps,
            force=request.force,
        )
        self._refuse_unreadable_files()
        if request.replaces_nothing:
            self._refuse_replacing()
        self._mention_saving()

    async def run(self) -> Transferred:
        """Download, look at the files once more, and if all is well, record that and write the ref."""
        session, request, destination = self._session, self._request, self.destination
        if request.dry_run:
            await announce_wait(session, destination, self.plan, self._found.access)
            return await in_thread(partial(preview, destination, self.plan))
        self._require_a_source()
        if self.plan.tasks and self._write_error:
            raise self._write_error
        result = await download(
            session,
            destination,
            self.plan,
            self._found.access,
            check_space=request.check_space,
            name_hint=_RENAME_THE_OUTPUT if request.output else None,
            record=self._record_start,
            # A fleet's node has gathered all bytes already, and takes a file that is not in place now for a wrong one.
            keeps_model_whole=destination.holds_one_commit and not request.finishes_what_is_here,
        )
        if result.left:
            raise self._left_in_place(self._file_list.entries[min(result.left)])
        why_ref_stays = None
        if isinstance(destination, CacheDestination) and not result.faults:
            is_whole_model = request.takes_whole_model(self._paths)
            why_ref_stays = await refs.prepare_to_move(
                session, destination, self._found, request.revision, self._copies, is_whole_model=is_whole_model
            )
        await in_thread(partial(self._conclude, result, why_ref_stays))
        return result

    def _refuse_collisions(self) -> None:
        """Refuse names that the disk cannot tell apart from each other, or from the commit's files that are here."""
        if self._request.output:
            return
        folder, folds_case = self.destination.folder, self.destination.folds_case()
        refuse_collisions(self._paths, folds_case=folds_case)
        if not folds_case:
            return
        selected, spellings = {folded(path): path for path in self._paths}, Spellings(folder)
        for other in (*self._file_list.entries, *self._recording.known_names):  # a lock lists only part of a commit
            if (path := selected.get(folded(other), other)) != other and spellings.on_disk(other) == other:
                raise ListingError(
                    f"{path!r} would collide with {other!r}, which is in {disk.plain_path(folder)} already",
                    f"move {other!r} away, or use a disk that tells upper case from lower",
                )

    def _try_the_destination(self) -> DiskError | None:
        """Create its folders before planning, which shows whether it takes symlinks. Returns why that failed."""
        destination, was_there = self.destination, os.path.isdir(self.destination.state)
        try:
            if not self._found.access.unavailable or os.path.isdir(destination.root):
                destination.prepare()
        except OSError as error:
            return disk.disk_error(error, destination.root)
        if not was_there:  # an empty disk does not show whether it folds case
            self._refuse_collisions()
        return None

    def _refuse_unreadable_files(self) -> None:
        if denied := self.plan.denied:
            name = min(denied)
            more = f" (and {counted(len(denied) - 1, 'more file')})" if len(denied) > 1 else ""
            hint = "have its owner make it readable; --force-download sets it aside and fetches everything again"
            raise DiskError(f"{name}{more}: {UNREADABLE}: {denied[name].strerror}", hint)

    def _refuse_replacing(self) -> None:
        for need in (need for task in self.plan.tasks for need in task.needs):
            if os.path.lexists(need.home):
                raise self._left_in_place(need.entries[0])
            need.is_tested = True  # so a file that appears during the download stays too

    def _left_in_place(self, entry: Entry) -> DiskError:
        repo, path = self._file_list.repo, disk.plain_path(self.destination.visible(entry))
        words = [f"{repo}@{quote(self._request.revision, safe='')}", f"./{entry.path}", "--output", path]
        command = " ".join(shell_word(word, disk.WINDOWS) for word in words)
        hint = f"to replace it, and keep a copy: fetchsafe get {command}"
        return DiskError("another file has that name, and was left as it is", hint)

    def _mention_saving(self) -> None:
        selection = self._request.selection
        if self.plan.bytes_to_fetch >= _SAVING_WORTH_MENTIONING and selection == Selection(dialect=selection.dialect):
            sizes = self._file_list.sizes()
            saving, total = auto_saving(sizes), sum(sizes.values())
            if saving >= max(_SAVING_WORTH_MENTIONING, total // 5):
                message = f"--weights auto would save {human_size(saving)} of {human_size(total)}: duplicate weights"
                self._session.monitor.say_once("info", message)

    def _require_a_source(self) -> None:
        """Fail before anything is written if files are lacking and nothing can supply any of them."""
        fault, tasks = self._found.access.unavailable, self.plan.tasks
        if not (fault and self.plan.bytes_to_fetch) or self._session.catalog.can_fetch(fault):
            return
        can_copy_some = self._session.settings.mirror_folders and not all(task.to_fetch for task in tasks)
        if can_copy_some or self._request.finishes_what_is_here:
            return
        lacking = [entry.path for task in tasks if task.to_fetch for need in task.needs for entry in need.entries]
        what = f"{counted(len(lacking), 'file')}{', such as' if lacking[1:] else ':'} {min(lacking)}"
        raise fault.error(f"{fault.detail}, and the copy on disk lacks {what}", fault.hint)

    def _record_start(self, run_key: str | None) -> None:
        unwanted = self._request.turned_down(self._file_list)
        asked = self._request.to_record(self._file_list)
        self._recording.begin(self._paths, asked, self._found.endpoint, unwanted, run_key)
        self.destination.save_file_list(self._file_list)

    def _conclude(self, result: Transferred, why_ref_stays: Problem | None) -> None:
        """Look at the files once more, record the download and move the ref. Adds to the result's findings."""
        request, destination = self._request, self.destination
        if not request.output and destination.folds_case():
            with contextlib.suppress(OSError):  # the old spelling opens the same file
                Spellings(destination.folder).correct(_verified_names(result))
        is_complete = self._confirm_files(result)
        sound = self._inspect_structure(result)
        if is_complete:
            notes = self._record_end(sound)
            result.findings += notes or []
            if notes is None or any(note.moved_to for note in notes):  # the last look comes after the last move
                is_complete = self._confirm_files(result)
        if is_complete and why_ref_stays:
            result.findings.append(self._location.finding(".", why_ref_stays, "note"))
        elif is_complete:
            refs.move(destination, request.revision)
        unavailable = self._found.access.unavailable
        if unavailable and not (self._session.settings.offline or request.locked or result.faults):
            problem = Problem("no-update-check", f"could not look for updates ({unavailable.detail})")
            result.findings.append(self._location.finding(".", problem, "note"))

    def _confirm_files(self, result: Transferred) -> bool:
        """Whether every selected file is in place now. Those that have been lost are marked as failed."""
        lost = _lost_files(self._session, self.destination, self.plan.present, result.published)
        if lost:
            result.findings += [self._location.finding(name, lost[name], "unchecked") for name in sorted(lost)]
            result.files = [replace(file, state="failed") if file.path in lost else file for file in result.files]
        return not (lost or result.faults)

    def _inspect_structure(self, result: Transferred) -> str | None:
        """Add findings on files that are broken at the source. Without any, returns the fingerprint to record."""
        names = worth_inspecting(_verified_names(result))
        fingerprint = _fingerprint(self._file_list, names)
        if fingerprint == self._recording.sound:
            return fingerprint
        flaws = upstream_findings(self._session, self.destination, self._file_list, names)
        for flaw in flaws:
            is_allowed = self._request.allow_broken_upstream and flaw.severity == "upstream"
            result.findings.append(replace(flaw, severity="note") if is_allowed else flaw)
        return None if flaws else fingerprint

    def _record_end(self, sound: str | None) -> list[Finding] | None:
        """Returns notes on the files of earlier commits, or None if the disk refused a write partway."""
        is_whole_lock = bool(self._request.locked) and len(self._paths) == len(self._file_list.entries)
        is_whole_model = self._request.takes_whole_model(self._paths)
        with optional_writes(self.plan):
            return self._recording.finish(
                self._paths, self._request.selection, sound, locked=is_whole_lock, is_whole_model=is_whole_model
            )
        return None


def _verified_names(result: Transferred) -> list[str]:
    return [file.path for file in result.files if file.state != "failed"]


def _lost_files(
    session: Session, destination: Destination, present: list[Present], published: list[Published]
) -> dict[str, Problem]:
    """The names that were verified in this run, and no longer lead to bytes that are right and readable.

    hf replaces a file or a link by deleting it first, under its lock. So a loss counts only once hf is done.
    """
    hf_locks = HfLocks(destination, session.monitor, session.settings.tuning.hf_idle_limit)
    verified: list[Present | Published] = [*present, *published]
    changed = _changed(session.hashes, destination, verified)
    for _ in range(_MOST_LOOKS if changed else 0):
        hf_locks.wait_for(changed)
        # Fresh hashes, because the session's remember a read of a file that was briefly absent as an error.
        before, changed = changed, _changed(Hashes(session.monitor), destination, verified)
        if not changed or changed == before:
            break
    # Someone else hashed these, and this user may not be allowed to read them.
    unread = [file.entry for file in present if file.state == "unchanged"]
    unread += [file.entry for file in published if file.is_shared]
    return {entry.path: _CHANGED for entry in changed} | _unreadable(destination, unread)


def _changed(hashes: Hashes, destination: Destination, verified: Iterable[Present | Published]) -> set[Entry]:
    absent, touched = set(), []
    for file in verified:
        path = destination.visible(file.entry)
        if (now := disk.stat_of(path)) is None:
            absent.add(file.entry)
        elif now != file.stat:
            touched.append(Wanted(path, now, file.entry))
    if touched:
        # Another process may have verified and published the same bytes.
        destination.stamps.refresh()
        touched = [each for each in touched if not destination.is_unchanged(each.entry, each.path, each.stat)]
        hashes.compute(touched)
    return absent | {each.entry for each in touched if not hashes.matches(each)}


def _unreadable(destination: Destination, entries: list[Entry]) -> dict[str, Problem]:
    problems = {}
    for entry in entries:
        try:
            disk.File(destination.visible(entry)).close()
        except PermissionError as error:
            problems[entry.path] = unreadable(error)
        except FileNotFoundError:
            continue  # reported as changed
    return problems


def worth_inspecting(paths: list[str]) -> list[str]:
    """The weights, indexes, configs and data among `paths`."""
    return sorted(path for path in paths if role_of(path) != "other")


def _fingerprint(file_list: FileList, names: list[str]) -> str:
    """A digest of all that `upstream_findings` depends on, so that a rerun need not read sound files again."""
    digest = xxhash.xxh3_128(f"{__version__} {file_list.commit} {file_list.whole}".encode())
    for name in names:
        digest.update(f"\0{name}\0{file_list.entries[name].digest}".encode())
    return digest.hexdigest()


def upstream_findings(
    session: Session,
    destination: Destination,
    file_list: FileList,
    names: list[str],
    staged: Mapping[str, str] | None = None,
) -> list[Finding]:
    """Flaws in the structure of files that match their digests, and so are flawed at the source.

    `staged` says where each file lies, if they have yet to get their names.
    """
    # Late, because a rerun with nothing to do has no use for the checking side.
    from fetchsafe.check.context import Context
    from fetchsafe.check.examine import judge_just_downloaded
    from fetchsafe.check.expected import Expected, Model, Version
    from fetchsafe.stores.scan import Origin, Scan, Trust

    folder, entries = destination.folder, file_list.entries
    origin = Origin(file_list.repo, file_list.commit)
    version = Version(origin, file_list, selected=frozenset(names))
    # By the names that they have here, which `--output` chooses.
    start = len(disk.under(folder, ""))
    here = {destination.visible(entries[name])[start:].replace(os.sep, "/"): entries[name] for name in names}
    paths = {name: staged[entry.path] for name, entry in here.items()} if staged else {}
    files = {name: stat for name in here if (stat := disk.stat_of(paths.get(name) or disk.under(folder, name)))}
    expected = {name: Expected(here[name], version, Trust.SAVED) for name in files}
    context = Context(session.settings, session.catalog, session.hashes, session.monitor)
    scan = Scan(folder, files, origin, folder, staged=paths)
    return judge_just_downloaded(Model(scan, (version,), expected), context).findings()

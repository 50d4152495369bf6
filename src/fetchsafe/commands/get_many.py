"""`get` of several items: look all of them up, refuse two that want one path, and download them in turn."""

import contextlib
import os
import posixpath
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import anyio

from fetchsafe.catalog import Found
from fetchsafe.commands.get import fetch, mention_quants
from fetchsafe.core.errors import AccessError, FetchsafeError, NotFoundError, UsageError
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import Digest, Entry, RepoId
from fetchsafe.core.report import Download, Downloads, Finding
from fetchsafe.core.units import human_size
from fetchsafe.download.local_copies import LocalCopies
from fetchsafe.download.request import Request, choose, destination_for, look_up, output_file
from fetchsafe.names.lists import ListItem, destination_of
from fetchsafe.names.paths import folded
from fetchsafe.names.selection import Selection
from fetchsafe.runtime.loop import in_thread
from fetchsafe.runtime.monitor import Progress
from fetchsafe.runtime.workers import task_group
from fetchsafe.session import Session
from fetchsafe.stores import disk
from fetchsafe.stores.leftovers import PartialBytes

_LOOK_UPS_AT_ONCE = 8
_OWN_PLACES = "in a list for --input-file, give each its own destination, after a space"


@dataclass(eq=False)
class _Job:
    """One item on its way. `repo` and `request` are set once the item is read, and `found` once it is looked up."""

    item: ListItem
    label: str
    repo: RepoId | None = None
    request: Request = field(init=False)
    found: Found = field(init=False)
    entries: list[Entry] = field(default_factory=list)
    is_file: bool = False
    """The item is the URL of one file."""
    path: Path | None = None
    """Where it is, once it is verified."""
    error: FetchsafeError | None = None

    def target(self, entry: Entry) -> str | None:
        """The path that one of its files goes to. None in a cache, where no two files can collide."""
        return self.request.output or (self.request.folder and disk.under(self.request.folder, entry.path))


async def fetch_many(
    session: Session,
    items: Sequence[ListItem],
    request_for: Callable[[str], Request],
    folder: str | None,
    *,
    dry_run: bool,
    must_exist: bool,
) -> Downloads:
    """Returns only if every item is verified, or after a dry run. An error carries the report, once work has begun.

    `request_for` reads an item's source, and leaves the destination open. With `must_exist`, an item that cannot be
    looked up stops all of them.
    """
    jobs = await in_thread(lambda: [_read(item, request_for) for item in items])
    await _Locator(session, folder).locate([job for job in jobs if not job.error])
    for job in jobs if must_exist else ():
        if job.error and not isinstance(job.error, AccessError):  # a gated repo does exist
            raise job.error
    ready = [job for job in jobs if not job.error]
    await in_thread(partial(_refuse_collisions, ready))
    report = Downloads(_success="planned" if dry_run else "verified", _items=len(jobs))
    report.findings += [_failure(job) for job in jobs if job.error]
    groups = _merged(ready)
    if groups[1:] and ready[0].request.check_space:
        await in_thread(partial(_warn_of_full_disks, session, groups))
    await _download_in_turn(session, groups, report)
    report.paths = [job.path for job in jobs if job.path]
    if failed := [job for job in jobs if job.error]:
        error = _error_for(failed, len(jobs))
        report.hint, error.report = error.hint, report
        raise error
    return report


@contextlib.contextmanager
def _failing_alone(*jobs: _Job) -> Iterator[None]:
    """An error becomes that of these jobs, and stops no other."""
    try:
        yield
    except (Fault, FetchsafeError, OSError) as caught:
        if isinstance(caught, OSError):
            caught = disk.disk_error(caught, "the destination")
        for job in jobs:
            job.error = caught.as_error() if isinstance(caught, Fault) else caught


def _read(item: ListItem, request_for: Callable[[str], Request]) -> _Job:
    job = _Job(item, item.label)
    with _failing_alone(job):
        destination_of(item)
        job.request = request_for(item.source)
        job.repo = job.request.repo
        job.label = item.label or "/".join([str(job.repo), *job.request.selection.files])
        if item.is_from_workflow and not job.request.selection.files:
            raise _not_one_file()
    return job


def _not_one_file() -> UsageError:
    return UsageError("its URL is not that of one file", "find the file on the Hub, and get its URL with --output")


class _Locator:
    """Gives each job its file list, its files and its destination. Nothing is written."""

    def __init__(self, session: Session, folder: str | None) -> None:
        self._session, self._folder = session, folder
        self._turns = anyio.Semaphore(_LOOK_UPS_AT_ONCE)

    async def locate(self, jobs: list[_Job]) -> None:
        by_repo = defaultdict(list)
        async with task_group() as group:
            for job in jobs:
                if job.request.selection.files:
                    by_repo[job.request.repo, job.request.revision].append(job)
                else:
                    group.start_soon(self._locate_repo, job)
            for same_repo in by_repo.values():
                group.start_soon(self._locate_paths, same_repo)

    async def _look_up(self, request: Request) -> Found:
        async with self._turns:
            try:
                return await look_up(self._session, request)
            except Fault as fault:
                self._session.catalog.note_if_unreachable(request.repo, fault)
                raise

    async def _locate_paths(self, jobs: list[_Job]) -> None:
        """The URLs within one repo share one look-up, and so one commit."""
        names = tuple(job.request.selection.files[0] for job in jobs)
        with _failing_alone(*jobs):
            found = await self._look_up(replace(jobs[0].request, selection=Selection(files=names)))
            for job in await in_thread(partial(self._place_files, jobs, found)):
                await self._locate_repo(job)

    def _place_files(self, jobs: list[_Job], found: Found) -> list[_Job]:
        """Returns the jobs whose URL is of a folder."""
        of_folders = []
        for job in jobs:
            name = job.request.selection.files[0]
            with _failing_alone(job):
                if entry := found.file_list.entries.get(name):
                    job.found, job.entries, job.is_file = found, [entry], True
                    output = self._output_for(job.item, name)
                    job.request = replace(job.request, selection=Selection(files=(name,)), output=output)
                    self._mention_other_digest(job.item, entry)
                    continue
                choose(self._session, found.listed, Selection(files=(name,)))  # raises if it is absent or gated
                if job.item.is_from_workflow:
                    raise _not_one_file()
                of_folders.append(job)
        return of_folders

    def _output_for(self, item: ListItem, name: str) -> str | None:
        destination = destination_of(item)
        if destination is None and self._folder is None:
            return None
        path = self._below(destination or "")
        # Users link a whole kind, such as checkpoints/, to another disk. A workflow follows no link below that.
        kind = self._below((destination or "").partition("/")[0])
        is_inside = partial(disk.is_inside, os.path.dirname(path))
        if item.is_from_workflow and not (is_inside(kind) or is_inside(self._below(""))):
            hint = "to save it behind that link, give its URL to the get command, with --output"
            raise UsageError(f"{os.path.dirname(path)} leads out of the folder, through a link", hint)
        is_folder = not destination or destination.endswith("/") or (os.path.isdir(path) and not item.is_from_workflow)
        if not is_folder:
            path, name = os.path.split(path)
        return output_file(os.path.join(path, ""), name)

    def _below(self, destination: str) -> str:
        return os.path.normpath(disk.under(self._folder or os.getcwd(), destination))

    def _mention_other_digest(self, item: ListItem, entry: Entry) -> None:
        if item.sha256 and entry.digest.is_lfs and item.sha256 != entry.digest.hex:
            self._session.monitor.say_once("warning", f"{item.label} has another SHA-256 than the workflow notes")

    async def _locate_repo(self, job: _Job) -> None:
        with _failing_alone(job):
            destination = destination_of(job.item)
            if destination or self._folder:
                own_name = job.request.repo.id.rpartition("/")[2]
                job.request = replace(job.request, folder=self._below(destination or own_name))
            job.found = found = await self._look_up(job.request)
            if destination and destination in found.file_list.entries:
                hint = "a destination follows the repo; for one file, write its URL, or hf://org/name/FILE"
                raise UsageError(f"{destination} is a file of the repo, and stands where a folder belongs", hint)
            paths = await in_thread(partial(choose, self._session, found.listed, job.request.selection))
            job.entries = [found.file_list.entries[path] for path in paths]


def _refuse_collisions(jobs: list[_Job]) -> None:
    """Refuse other bytes at one path, a file where another job needs a folder, and two commits in one folder."""
    files: dict[str, tuple[_Job, Digest]] = {}
    folders: dict[str, _Job] = {}
    commits: dict[tuple[str, str], _Job] = {}
    key_of = _PathKeys()
    for job in jobs:
        if folder := job.request.folder:
            rival = commits.setdefault((key_of(folder), str(job.request.repo).lower()), job)
            if rival.found.file_list.commit != job.found.file_list.commit:
                raise _collision(rival, job, f"{folder}, at different commits")
        for entry in job.entries if folder or job.request.output else ():
            key = key_of(path := str(job.target(entry)))
            owner, digest = files.setdefault(key, (job, entry.digest))
            if (rival := owner if digest != entry.digest else folders.get(key, job)) is not job:
                raise _collision(rival, job, path)
            while (key := os.path.dirname(key)) not in folders:
                folders[key] = job
                if key in files and files[key][0] is not job:
                    raise _collision(files[key][0], job, key)


def _collision(first: _Job, second: _Job, path: str) -> UsageError:
    is_workflow = first.item.is_from_workflow or second.item.is_from_workflow
    one, other = (f"{job.label} ({job.request.repo})" if job.item.label else job.label for job in (first, second))
    hint = "give one of them another name in the workflow" if is_workflow else _OWN_PLACES
    return UsageError(f"{one} and {other} both want {path}; nothing was fetched", hint)


class _PathKeys:
    """Gives all spellings of one path the same key: through links, and in any case that its disk takes for the same."""

    def __init__(self) -> None:
        self._folders: dict[str, tuple[str, bool]] = {}

    def __call__(self, path: str) -> str:
        folder, name = os.path.split(path)
        if folder not in self._folders:
            self._folders[folder] = os.path.realpath(folder), disk.folds_case(disk.nearest_folder(folder))
        real, folds_case = self._folders[folder]
        return folded(os.path.join(real, name)) if folds_case else os.path.join(real, name)


def _merged(jobs: list[_Job]) -> list[list[_Job]]:
    """The jobs of each download. Files of one commit that keep their names in one place are fetched side by side."""
    groups: dict[Hashable, list[_Job]] = defaultdict(list)
    sources: dict[str, str] = {}
    for job in jobs:
        request, output = job.request, job.request.output
        key: Hashable = request.selection, request.folder, output, job.item.is_from_workflow
        if job.is_file and not job.item.is_from_workflow:
            name = job.entries[0].path
            if output is None:
                key = None
            elif os.path.basename(output) == posixpath.basename(name) and sources.setdefault(output, name) == name:
                key = os.path.dirname(output)
        groups[request.repo, request.revision, key].append(job)
    return list(groups.values())


def _entries_of(group: list[_Job]) -> list[Entry]:
    return list(dict.fromkeys(entry for job in group for entry in job.entries))


def _request_of(group: list[_Job]) -> Request:
    request = replace(group[0].request, replaces_nothing=group[0].item.is_from_workflow)
    names = tuple(entry.path for entry in _entries_of(group)) if group[0].is_file else ()
    if not names[1:]:
        return request
    output = request.output and os.path.join(os.path.dirname(request.output), "")
    return replace(request, selection=Selection(files=names), output=output, is_flat=bool(output))


def _warn_of_full_disks(session: Session, groups: list[list[_Job]]) -> None:
    """Add up the absent files on each disk. This is an estimate: each download decides by its own plan."""
    absent: dict[int, dict[str, int]] = defaultdict(dict)
    places: dict[int, str] = {}
    for group in groups:
        entries, request = _entries_of(group), _request_of(group)
        with contextlib.suppress(OSError, FetchsafeError):  # its download will report that
            destination = destination_for(session, request, group[0].found.file_list, [each.path for each in entries])
            place, begun = disk.nearest_folder(destination.root), PartialBytes(destination.root, None)
            places.setdefault(device := os.stat(place).st_dev, place)
            for entry in entries:
                if not any(map(os.path.exists, (destination.visible(entry), home := destination.home(entry)))):
                    absent[device][home] = entry.size - begun.of(entry)
    for device, sizes in absent.items():
        if (needed := sum(sizes.values())) > (free := disk.free_space(places[device])):
            amounts = f"about {human_size(needed)} at {disk.plain_path(places[device])}, and {human_size(free)} is free"
            session.monitor.say("warning", f"all items need {amounts}; those that do not fit will not be fetched")


async def _download_in_turn(session: Session, groups: list[list[_Job]], report: Downloads) -> None:
    copies = LocalCopies(session)
    session.monitor.restate = total = _Total([entry for group in groups for entry in _entries_of(group)])
    for group in groups:
        request, found, download = _request_of(group), group[0].found, None
        with _failing_alone(*group):
            await in_thread(partial(mention_quants, session, request, found))
            download = await fetch(session, request, found, copies)
            report.downloads.append(download)
        if (error := group[0].error) and isinstance(error.report, Download):
            download = error.report
        if download:
            report._attempts.append(download)
            report.findings += download.findings
            _note_paths(group, request, download, copies)
        else:
            report.findings.append(_failure(group[0]))
        total.pass_over(_entries_of(group))


def _note_paths(group: list[_Job], request: Request, download: Download, copies: LocalCopies) -> None:
    """Give each verified job its path, even if another file of its download failed, and offer its files for copying."""
    failed = {file.path for file in download.files if file.state == "failed"}
    is_any_unloadable = download.exit_code == 4
    for job in group:
        if job.error and (not job.is_file or is_any_unloadable or job.entries[0].path in failed):
            continue
        job.error, job.path = None, download.path
        if job.is_file and request.selection.files[1:]:
            job.path = Path(job.request.output or download.path / job.entries[0].path)
        for entry in job.entries:
            copies.add(entry.digest, str(job.path) if job.is_file else disk.under(str(job.path), entry.path))


class _Total:
    """Restates one download's progress as that of the whole run."""

    def __init__(self, entries: list[Entry]) -> None:
        self._size, self._files = sum(entry.size for entry in entries), len(entries)
        self._done = self._files_done = self._moved = self._moved_now = 0

    def __call__(self, now: Progress) -> Progress:
        if now.phase != "downloading":
            return now
        self._moved_now = now.moved
        done, files_done = min(self._done + now.done, self._size), min(self._files_done + now.files_done, self._files)
        return Progress(now.phase, done, self._size, files_done, self._files, self._moved + now.moved, now.active)

    def pass_over(self, entries: list[Entry]) -> None:
        """Call when a download has ended, in whatever way."""
        self._done += sum(entry.size for entry in entries)
        self._files_done += len(entries)
        self._moved, self._moved_now = self._moved + self._moved_now, 0


def _failure(job: _Job) -> Finding:
    assert job.error
    names = (job.repo.full_id, job.repo.type) if job.repo else (None, None)
    return Finding(".", job.error.kind, "unchecked", _why_failed(job), *names)


def _why_failed(job: _Job) -> str:
    assert job.error
    is_named = not job.label or job.error.message.startswith(job.label)
    return job.error.message if is_named else f"{job.label}: {job.error.message}"


def _error_for(failed: list[_Job], count: int) -> FetchsafeError:
    """Of the kind of the worst failure. A wrong item in a file is no wrong command line, and so is exit 3."""

    def class_of(job: _Job) -> type[FetchsafeError]:
        assert job.error
        return NotFoundError if job.item.label and isinstance(job.error, UsageError) else type(job.error)

    worst = max(failed, key=lambda job: class_of(job).exit_code)
    assert worst.error
    first = f"{len(failed):,} of {count:,} failed{', such as' if failed[1:] else ':'} {_why_failed(worst)}"
    return class_of(worst)(first, worst.error.hint)

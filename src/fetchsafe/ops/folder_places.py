"""A plain folder, ready to be judged: its files, and the commit that they fit best."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace

from fetchsafe.check.hashes import Wanted
from fetchsafe.check.judge import hashes_wanted
from fetchsafe.check.place import Place
from fetchsafe.check.structure import is_needed_to_load, unreadable
from fetchsafe.check.subject import Subject
from fetchsafe.core.errors import NotFoundError
from fetchsafe.core.faults import PATIENCE, Fault
from fetchsafe.core.model import Manifest, RepoId
from fetchsafe.core.names import STATE_FOLDER, is_litter
from fetchsafe.formats.base import Problem
from fetchsafe.ops.session import BRIEF_PATIENCE, Session
from fetchsafe.stores import disk, origins
from fetchsafe.stores.folder import ARIA2_SUFFIX, HF_HOME
from fetchsafe.stores.leftovers import is_downloading
from fetchsafe.stores.origins import Origin
from fetchsafe.stores.records import Record, read_record, recorded_commits
from fetchsafe.stores.stamps import Stamps

_NOT_CONTENT = (".git", STATE_FOLDER, origins.HFD_FOLDER)


@dataclass(frozen=True)
class Claim:
    """What the user says the folder is."""

    repo: RepoId | None = None
    revision: str | None = None
    locked: Manifest | None = None


class FolderReader:
    def __init__(self, session: Session, folder: str, only: str | None, claim: Claim, *, quick: bool) -> None:
        self._session, self._claim, self._quick = session, claim, quick
        self._blank = Subject(disk.long_path(folder), {}, only=only)
        self._folder = self._blank.folder
        self._state = disk.under(self._folder, STATE_FOLDER)
        self.place = Place(disk.plain_path(self._blank.path(only)) if only else folder)
        self.nested: list[str] = []
        """Subfolders that are downloads of their own."""

    def read(self) -> Place:
        blank = self._blank
        blank.stamps, blank.is_downloading = Stamps(self._state), is_downloading(self._folder)
        self._scan()
        if locked := self._claim.locked:
            origin = Origin("lock", locked.repo, locked.commit, None, selected=set(locked.entries))
            self.place.subjects = [self._subject(origin, locked)]
        else:
            self.place.subjects = self._subjects()
        self.place.repo = self.place.subjects[0].repo
        for name in origins.hfd_files_with_token(self._folder):
            problem = Problem("token-on-disk", origins.TOKEN_WARNING)
            self.place.add(self.place.subjects[0].finding(name, problem, "note"))
        return self.place

    def _scan(self) -> None:
        blank, only = self._blank, self._blank.only
        if only and not os.path.isdir(blank.path(only)):
            self._note_file(only)
            if os.path.lexists(blank.path(only + ARIA2_SUFFIX)):
                self._note_file(only + ARIA2_SUFFIX)
            return
        waiting, seen = [f"{only}/" if only else ""], {os.path.realpath(self._folder)}
        while waiting:
            prefix = waiting.pop()
            for name, item in disk.walk(blank.path(prefix), self._skips, prefix):
                if not (item.is_symlink() and os.path.isdir(item.path)):
                    self._note_file(name)
                elif not any(disk.is_inside(earlier, item.path) for earlier in seen) and not self._skips(name):
                    seen.add(os.path.realpath(item.path))
                    waiting.append(f"{name}/")

    def _skips(self, name: str) -> bool:
        if name.rpartition("/")[2] in _NOT_CONTENT or f"/{name}".endswith(f"/{HF_HOME}"):
            return True
        path = self._blank.path(name)
        is_own_download = origins.has_notes(path, self._session.settings.endpoint) or is_cached_repo(path)
        if is_own_download and self._claim == Claim():
            self.nested.append(disk.plain_path(path))
            return True
        return False

    def _note_file(self, name: str) -> None:
        blank = self._blank
        try:
            if stat := disk.stat_of(blank.path(name)):
                blank.files[name] = stat
            elif os.path.islink(blank.path(name)) and not os.path.exists(blank.path(name)):
                blank.flawed[name] = Problem("dangling-link", "the link leads to nothing")
        except OSError as error:
            blank.flawed[name] = unreadable(error)

    def _subjects(self) -> list[Subject]:
        records = self._records()
        latest = list({record.manifest.repo.url_path.lower(): record for record in reversed(records)}.values())
        latest.sort(key=lambda record: -record.updated)
        if repo := self._claim.repo:
            latest = [record for record in latest if record.manifest.repo.is_same(repo)]
        main = self._best_fit(self._origins(latest[:1], {record.manifest.commit for record in records}))
        # Several repos can share a folder, each with a record of its own.
        subjects = [main, *(self._subject(origins.from_record(r), r.manifest) for r in latest[1:])]
        for subject in subjects[1:]:
            own = subject.selected or set()
            subject.files = {name: stat for name, stat in subject.files.items() if name in own}
            subject.flawed = {name: problem for name, problem in subject.flawed.items() if name in own}
            for name in own - (main.selected or set()):
                main.files.pop(name, None)
                main.flawed.pop(name, None)
        for subject in subjects:
            earlier = (record.manifest for record in records if record.manifest.commit != subject.commit)
            subject.other_commits += [manifest for manifest in earlier if manifest.repo.is_same(subject.repo)]
        return subjects

    def _records(self) -> list[Record]:
        records: list[Record] = []
        for commit in recorded_commits(self._state):
            try:
                records += filter(None, [read_record(self._state, commit)])
            except (ValueError, OSError) as error:
                problem = Problem("unusable-record", f"ignored: {getattr(error, 'strerror', None) or error}")
                self.place.add(self._blank.finding(f"{STATE_FOLDER}/records/{commit}.json", problem, "note"))
        return sorted(records, key=lambda record: -record.updated)

    def _origins(self, latest: list[Record], recorded: set[str]) -> Iterator[Origin]:
        """The surest first. Later ones are read only if the files do not fit an earlier one."""
        claim, folder, settings = self._claim, self._folder, self._session.settings
        known_repo = claim.repo or (latest[0].manifest.repo if latest else None)

        def noted() -> Iterator[Origin | None]:
            yield from map(origins.from_record, latest)
            yield origins.from_git(folder, settings.endpoint)
            by_hfd, by_webui = origins.from_hfd(folder), origins.from_webui(folder)
            if (by_hf := origins.from_hf(folder)) and by_hf.commit:
                named = next((origin.repo for origin in (by_hfd, by_webui) if origin), None)
                by_hf.repo = claim.repo or origins.repo_with_commit(settings.cache_dir, by_hf.commit)
                by_hf.repo = by_hf.repo or known_repo or named
                self._blank.digests = by_hf.digests
                yield None if by_hf.commit in recorded and latest else by_hf
            yield from (by_hfd, by_webui)

        any_found = False
        for origin in filter(None, noted()):
            if claim.repo and origin.repo and not origin.repo.is_same(claim.repo):
                continue
            if claim.revision and origin.repo and claim.revision != origin.commit:
                yield Origin("user", origin.repo, branch=claim.revision)
                return
            any_found = True
            yield origin
        if claim.repo and not any_found:
            yield Origin("user", claim.repo, branch=claim.revision or "main")

    def _best_fit(self, candidates: Iterator[Origin]) -> Subject:
        tried: list[Subject] = []
        unlisted: Subject | None = None
        for origin in candidates:
            try:
                for manifest in self._manifests(origin):
                    tried.append(self._subject(origin, manifest))
                    if self._fits(tried[-1]):
                        return self._with_rivals(tried[-1], tried)
            except Fault as fault:
                if origin.tool == "user" and not self._session.unavailable:
                    raise
                unlisted = unlisted or self._subject(origin, None, fault.detail)
            unlisted = unlisted or self._subject(origin, None)
        if tried:
            return self._with_rivals(max(tried, key=self._matching_bytes), tried)
        return unlisted or self._subject(Origin("nobody", None), None)

    def _manifests(self, origin: Origin) -> Iterator[Manifest]:
        session, repo = self._session, origin.repo
        if origin.entries is not None and origin.commit:
            yield Manifest(repo or RepoId("unknown"), origin.commit, origin.entries, origin.whole)
            return
        if repo is None or (self._quick and self._claim == Claim()):
            return
        patience = PATIENCE if origin.tool == "user" else BRIEF_PATIENCE
        commit_is_gone = False
        if origin.commit:
            try:
                yield session.manifest_from_hub(repo, origin.commit, patience)
            except Fault as fault:
                commit_is_gone = fault.error is NotFoundError and (origin.commit_is_hint or bool(self._claim.repo))
                if not commit_is_gone:
                    raise
        if origin.branch and (not origin.commit or origin.commit_is_hint or commit_is_gone):
            yield session.manifest_from_hub(repo, origin.branch, patience)

    def _subject(self, origin: Origin, manifest: Manifest | None, obstacle: str | None = None) -> Subject:
        blank = self._blank
        entries = manifest.entries if manifest else {}
        noise = {name for name in blank.files if is_litter(name) or name in (origins.WEBUI_NOTES, ".git")}
        files = {name: stat for name, stat in blank.files.items() if name in entries or name not in noise}
        selected = origin.selected & entries.keys() if origin.selected and manifest else origin.selected
        for name in (selected or set()) - files.keys():  # the disk may spell it in another case or Unicode form
            if blank.covers(name) and name not in blank.flawed and (stat := disk.stat_of(blank.path(name))):
                files[name] = stat
        subject = replace(blank, files=files, flawed=dict(blank.flawed), other_commits=[], unprovable=set())
        subject.repo, subject.commit = origin.repo, manifest.commit if manifest else None
        subject.commit = subject.commit or (None if origin.commit_is_hint else origin.commit)
        subject.manifest, subject.selected, subject.branch = manifest, selected, origin.branch
        subject.git_may_convert_text = origin.tool == "git"
        subject.digests = {name: digest for name, digest in origin.digests.items() if name not in entries}
        subject.why_unproven = f"no listing could be had ({obstacle})" if obstacle else "its repo is not known"
        if origin.repo and not obstacle:
            subject.why_unproven = "the repo does not have it"
        if origin.tool == "webui" and manifest:
            self._allow_for_updates(subject, origin)
        return subject

    def _allow_for_updates(self, subject: Subject, origin: Origin) -> None:
        """text-generation-webui notes no commit, and only the LFS files' digests."""
        current = {name: entry.digest for name in origin.digests if (entry := subject.entry(name))}
        older = {name: d for name, d in origin.digests.items() if name in subject.files and current.get(name) != d}
        if older:
            subject.digests |= older
            plain = (name for name in subject.files if name not in origin.digests and subject.entry(name))
            subject.unprovable = {name for name in plain if not self._matches(subject, name)}
            subject.why_unproven = "the repo has moved on, and the commit was not noted"
            self.place.add(subject.finding(".", Problem("outdated", "the repo has newer weights"), "note"))

    def _matches(self, subject: Subject, name: str) -> bool:
        entry, stat = subject.expected(name), subject.files[name]
        if entry is None or entry.size != stat.size:
            return False
        return self._quick or self._session.hashes.matches(Wanted(subject.path(name), stat, entry))

    def _fits(self, subject: Subject) -> bool:
        if not self._quick:
            self._session.hashes.compute(hashes_wanted(subject))
        names = (name for name in subject.files if subject.expected(name) or is_needed_to_load(name))
        return all(self._matches(subject, name) for name in names)

    def _matching_bytes(self, subject: Subject) -> int:
        """Each file counts for a little more than its size, so that empty ones count too."""
        listed = (name for name in subject.files if subject.entry(name))
        return sum(subject.files[name].size + 1 for name in listed if self._matches(subject, name))

    def _with_rivals(self, subject: Subject, tried: list[Subject]) -> Subject:
        subject.other_commits = [other.manifest for other in tried if other.manifest and other.commit != subject.commit]
        # hf may have added files from other repos, each with a digest of its own.
        subject.digests |= {name: digest for name, digest in self._blank.digests.items() if not subject.entry(name)}
        return subject


def is_cached_repo(path: str) -> bool:
    has_layout = any(os.path.isdir(disk.under(path, name)) for name in ("snapshots", "refs", "blobs"))
    return RepoId.from_cache_folder(os.path.basename(path)) is not None and has_layout

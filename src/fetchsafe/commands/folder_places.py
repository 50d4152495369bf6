"""A plain folder, ready to be judged: its files, set against the commit that they fit best."""

import os
from dataclasses import dataclass, replace
from functools import cached_property, partial

from fetchsafe.check.begun import expect_begun_weights
from fetchsafe.check.folder_scan import note_file, scan_folder
from fetchsafe.check.hashes import Wanted
from fetchsafe.check.judge import hashes_wanted
from fetchsafe.check.place import Place
from fetchsafe.check.subject import Subject
from fetchsafe.commands.candidates import Candidates
from fetchsafe.commands.mixtures import doubt_mixed_notes, flag_old_weights, flag_shadowing_neighbours
from fetchsafe.commands.neighbours import neighbours_by_hf
from fetchsafe.commands.session import Session
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import Entry, Manifest, RepoId
from fetchsafe.formats.base import Problem
from fetchsafe.names.paths import STATE_FOLDER, is_litter
from fetchsafe.names.roles import role_of
from fetchsafe.stores import disk
from fetchsafe.stores.folder import origins
from fetchsafe.stores.folder.origins import Origin
from fetchsafe.stores.hf_cache.layout import is_cached_repo
from fetchsafe.stores.leftovers import PARTIAL, is_downloading, leftovers_in
from fetchsafe.stores.state.records import Record, read_record, recorded_commits, usable_records


@dataclass(frozen=True)
class Claim:
    """What the user says the folder is."""

    repo: RepoId | None = None
    revision: str | None = None
    locked: Manifest | None = None


class FolderReader:
    def __init__(self, session: Session, folder: str, only: str | None, claim: Claim, *, quick: bool) -> None:
        self._session, self._claim, self._quick = session, claim, quick
        self.nested: list[str] = []
        """Subfolders that are downloads of their own."""
        self._left_to_nested: set[str] = set()
        self._blank = scan_folder(folder, only, self._stands_alone)
        self._candidates = Candidates(session, self._blank.folder, claim.repo, claim.revision, quick)
        self.place = Place(disk.plain_path(self._blank.path(only)) if only else folder)

    def read(self) -> Place:
        place, folder = self.place, self._blank.folder
        if locked := self._claim.locked:
            place.subjects = [self._subject(Origin("lock", locked.repo, selected=set(locked.entries)), locked)]
            _add_earlier_commits(place.subjects[0], usable_records(self._blank.path(STATE_FOLDER)))
        else:
            place.subjects = self._subjects()
        main = place.subjects[0]
        place.repo = main.repo
        if main.lacks_selected() and not main.is_downloading:
            main.is_downloading = is_downloading(folder)  # one may have begun since the files were listed
        if not self._quick:
            flag_old_weights(place, main, partial(self._left_from, main))
            flag_shadowing_neighbours(place)
        if main.manifest and any(main.entry(name) for name in main.digests):
            place.add(main.finding(".", Problem("outdated", "the repo has newer weights"), "note"))
        for name in origins.hfd_files_with_token(folder):
            place.add(main.finding(name, Problem("token-on-disk", origins.TOKEN_WARNING), "note"))
        if not main.only:
            partials = [each for each in leftovers_in(folder, None) if each.kind == PARTIAL]
            expect_begun_weights(main, partials)
            place.note_leftovers(partials)
        return place

    def closeness(self) -> tuple[int, int]:
        """How well the files that were read fit their commit."""
        return self._closeness(self.place.subjects[0])

    def doubt_what_is_passed_over(self, nested: list[Place]) -> None:
        """A selected file was left to a download in its subfolder, which may take it for an extra."""
        main, subjects = self.place.subjects[0], [subject for place in nested for subject in place.subjects]
        passed_over = {s.path(name) for s in subjects for name in s.files if s.is_extra(name)}
        problem = Problem("unproven", "a download into its subfolder replaced it, and no listing there has it")
        for name in sorted(self._left_to_nested):
            if main.path(name) in passed_over and not self._quick:
                self.place.add(main.finding(name, problem, "unchecked"))

    def _stands_alone(self, path: str) -> bool:
        if self._claim == Claim() and (
            is_cached_repo(path) or origins.has_notes(path, self._session.settings.endpoint)
        ):
            self.nested.append(disk.plain_path(path))
            return True
        return False

    @cached_property
    def _in_nested_downloads(self) -> set[str]:
        """Such as a pipeline's VAE, replaced by a download of another repo into its subfolder."""
        top, names = disk.plain_path(self._blank.folder), set()
        for folder in self.nested:
            prefix = os.path.relpath(folder, top).replace(os.sep, "/")
            fetched = {f"{prefix}/{name}" for name in origins.downloaded_names(folder)}
            # Only with a record of ours would the subfolder miss an absent file itself.
            has_record = bool(recorded_commits(self._blank.path(f"{prefix}/{STATE_FOLDER}")))
            names |= {name for name in fetched if has_record or os.path.lexists(self._blank.path(name))}
        return names

    def _subjects(self) -> list[Subject]:
        records = self._records()
        latest = list({record.manifest.repo.url_path.lower(): record for record in reversed(records)}.values())
        latest.sort(key=lambda record: -record.updated)
        if repo := self._claim.repo:
            latest = [record for record in latest if record.manifest.repo.is_same(repo)]
        recorded = {record.manifest.commit: record.manifest.repo for record in records}
        main = self._best_fit(next(iter(latest), None), recorded)
        # Several repos can share a folder, each with a record of its own.
        subjects = [main]
        for record in latest[1:]:
            subjects.append(self._subject(origins.from_record(record), record.manifest))
            _hand_over(main, subjects[-1], subjects[-1].selected or set())
        for origin, doubtful in (
            [] if self._claim.repo else list(neighbours_by_hf(self._candidates, main, set(recorded)))
        ):
            subjects.append(self._subject(origin, self._candidates.saved_listing(origin)))
            _hand_over(main, subjects[-1], set(origin.commits))
            why = f"it is from a commit that {main.repo} does not have; another repo's, or of a rewritten history"
            subjects[-1].doubts |= dict.fromkeys(doubtful, why)
        for subject in subjects:
            _add_earlier_commits(subject, records)
        return subjects

    def _records(self) -> list[Record]:
        """Newest first."""
        state, records = self._blank.path(STATE_FOLDER), []
        for commit in recorded_commits(state):
            try:
                records.append(read_record(state, commit))
            except (ValueError, OSError) as error:
                problem = Problem("unusable-record", f"ignored: {getattr(error, 'strerror', None) or error}")
                self.place.add(self._blank.finding(f"{STATE_FOLDER}/records/{commit}.json", problem, "note"))
        return sorted(filter(None, records), key=lambda record: -record.updated)

    def _best_fit(self, latest: Record | None, recorded: dict[str, RepoId]) -> Subject:
        tried: list[Subject] = []
        unlisted: Subject | None = None
        for origin in self._candidates.in_order(latest, recorded):
            fault = None
            try:
                for manifest in self._candidates.listings(origin):
                    tried.append(self._subject(origin, manifest))
                    if self._fits(tried[-1], origin):
                        return tried[-1]
            except Fault as caught:
                if origin.tool == "user" and not self._session.catalog.unavailable:
                    raise
                fault = caught
            unlisted = unlisted or self._subject(origin, None, fault)
        if tried:
            newer = [s for s in tried if latest and self._candidates.supersedes(s, latest, partial(self._matches, s))]
            return self._with_rivals(max(newer or tried, key=self._closeness), tried)
        return unlisted or self._subject(Origin("nobody", None), None)

    def _subject(self, origin: Origin, manifest: Manifest | None, obstacle: Fault | None = None) -> Subject:
        blank = self._blank
        entries = manifest.entries if manifest else {}
        noise = {name for name in blank.files if is_litter(name) or name in (origins.WEBUI_NOTES, ".git")}
        # With a listing, hf's notes on other files are of other commits.
        noted = {} if manifest and origin.commits else origin.digests
        subject = replace(
            blank,
            files={name: stat for name, stat in blank.files.items() if name in entries or name not in noise},
            flawed=dict(blank.flawed),
            repo=origin.repo,
            commit=manifest.commit if manifest else None if origin.commit_is_hint else origin.commit,
            branch=origin.branch,
            manifest=manifest,
            digests={name: digest for name, digest in noted.items() if name not in entries},
            selected=origin.selected & entries.keys() if origin.selected and manifest else origin.selected,
            other_commits=[],
            unprovable=set(),
            doubts={},
            obstacle=obstacle,
            why_unproven="the repo does not have it" if origin.repo else "its repo is not known",
            git_may_convert_text=self._candidates.by_git is not None,
        )
        if subject.selected:
            self._left_to_nested |= subject.selected & self._in_nested_downloads
            subject.selected = subject.selected - self._in_nested_downloads
        # The disk may spell a name in another case or Unicode form.
        for name in filter(subject.covers, (subject.selected or set()) - subject.files.keys()):
            note_file(subject, name)
        if obstacle:
            subject.why_unproven = f"no listing could be had ({obstacle.detail})"
        if origin.tool == "webui" and manifest:
            self._allow_for_updates(subject, origin)
        if not manifest:
            doubt_mixed_notes(subject, origin)
        return subject

    def _allow_for_updates(self, subject: Subject, origin: Origin) -> None:
        """text-generation-webui notes no commit, and only the LFS files' digests."""
        self._hash(subject)
        differing = {name for name in subject.files if (e := subject.entry(name)) and not self._matches(subject, e)}
        current = {name: entry.digest for name in differing if (entry := subject.entry(name))}
        older = {name: d for name, d in origin.digests.items() if current.get(name, d) != d}
        subject.digests |= older
        # Where the weights are current, only another size suggests that a small file was revised on the Hub.
        subject.unprovable = {
            name
            for name in differing - origin.digests.keys()
            if older or ((e := subject.entry(name)) and not e.digest.is_lfs and 0 < subject.files[name].size != e.size)
        }
        subject.why_unproven = "it differs from the Hub's present file, and the commit that it came from was not noted"

    def _hash(self, subject: Subject) -> None:
        if not self._quick:
            self._session.hashes.compute(hashes_wanted(subject))

    def _matches(self, subject: Subject, entry: Entry) -> bool:
        wanted = Wanted(subject.path(entry.path), subject.files[entry.path], entry)
        return entry.size == wanted.stat.size and (self._quick or self._session.hashes.matches(wanted))

    def _fits(self, subject: Subject, origin: Origin) -> bool:
        """A file that the commit lacks may be a sign of a later one, the more so where the commit is a guess."""
        self._hash(subject)
        may_be_users_own = origin.whole and not origin.commit_is_hint
        return all(
            self._matches(subject, entry)
            if (entry := subject.expected(name))
            else may_be_users_own and role_of(name) == "other"
            for name in subject.files
        )

    def _closeness(self, subject: Subject) -> tuple[int, int]:
        """Each file counts for a little more than its size, so that empty ones count too."""
        listed = [entry for name in subject.files if (entry := subject.entry(name))]
        return sum(entry.size + 1 for entry in listed if self._matches(subject, entry)), len(listed)

    def _with_rivals(self, subject: Subject, tried: list[Subject]) -> Subject:
        """For a folder that fits no one commit: what the other commits, and hf's notes, say about its files."""
        rivals = [other.manifest for other in tried if other.manifest and other.commit != subject.commit]
        if subject.manifest and (by_hf := self._candidates.by_hf):
            rivals += by_hf.by_commit(subject.manifest.repo, {name: s.size for name, s in subject.files.items()})
        subject.other_commits = [rival for rival in rivals if rival.commit != subject.commit]
        for name in [name for name in subject.files if not subject.expected(name) and subject.covers(name)]:
            noted = [rival.entries[name].digest for rival in rivals if name in rival.entries]
            if noted and not self._left_from(subject, name):
                subject.digests[name] = noted[0]
        return subject

    def _left_from(self, subject: Subject, name: str) -> str | None:
        """The other commit that this file is a faithful part of."""
        others = (other for other in subject.other_commits if name in other.entries)
        return next((other.commit for other in others if self._matches(subject, other.entries[name])), None)


def _hand_over(main: Subject, neighbour: Subject, own: set[str]) -> None:
    neighbour.files = {name: stat for name, stat in neighbour.files.items() if name in own}
    neighbour.flawed = {name: problem for name, problem in neighbour.flawed.items() if name in own}
    for name in own - (main.selected or set()):
        main.files.pop(name, None)
        main.flawed.pop(name, None)
        main.digests.pop(name, None)


def _add_earlier_commits(subject: Subject, records: list[Record]) -> None:
    earlier = (record.manifest for record in records if record.manifest.commit != subject.commit)
    subject.other_commits += [manifest for manifest in earlier if manifest.repo.is_same(subject.repo)]

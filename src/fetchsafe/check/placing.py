"""Gives each file of a folder its expected digest, once a commit has been chosen for each repo that shares the folder.

A file belongs to the download that fetched it last, or else to a repo that lists it. A repo's file is also recognised
under another name, or in another subfolder.
"""

import os
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from fetchsafe.check.context import Context
from fetchsafe.check.expected import Expected, Model, Version, expected_by_digest
from fetchsafe.check.hashes import Wanted
from fetchsafe.check.structure import first_damage, inspect_file
from fetchsafe.core.model import Digest, Entry, FileList
from fetchsafe.formats.base import Problem
from fetchsafe.names.paths import is_litter
from fetchsafe.names.quants import is_gguf
from fetchsafe.names.roles import is_needed_to_load, role_of, suffix_of
from fetchsafe.names.shards import series_of
from fetchsafe.stores import disk
from fetchsafe.stores.folder import is_partial_beside_files, note_files
from fetchsafe.stores.scan import Origin, Scan, Trust, look_at
from fetchsafe.stores.single_file import FileNote, notes_on_moved_files
from fetchsafe.stores.store import Statement

NO_REPO = "the repo is not known"


@dataclass(frozen=True)
class Share:
    """One repo's part in a folder: the commit that was chosen, and all the origins that name the repo, newest first."""

    version: Version
    origins: list[Origin]

    def last_claim(self, name: str) -> Origin | None:
        return next((origin for origin in self.origins if origin.claims(name)), None)

    def trust_in(self, name: str) -> Trust:
        trust, repo = max(origin.trust_in(name) for origin in self.origins), self.version.repo
        # Where the registry lists no history, a small file may be from a commit that cannot be found.
        may_be_older = repo is not None and not repo.registry_info.lists_history and not self.version.origin.commit
        return Trust.GUESSED if trust is Trust.STATED and may_be_older and role_of(name) != "weights" else trust


def is_noise(name: str) -> bool:
    """Whether a file manager or a downloader made this file for itself."""
    return is_litter(name) or name in (*note_files(), ".git")


def place_files(scan: Scan, shares: list[Share], statement: Statement, context: Context) -> Model:
    return _Placing(_tidied(scan, [share.version for share in shares]), shares, statement, context).model()


def _tidied(scan: Scan, versions: list[Version]) -> Scan:
    """The scan without noise, and with the selected files that the disk spells in another case or Unicode form."""
    noise, respelt = _noise_in(scan, versions), _spelt_otherwise(scan, versions)
    if not (noise or respelt):
        return scan
    files = {name: stat for name, stat in (*scan.files.items(), *respelt.items()) if isinstance(stat, disk.Stat)}
    flawed = {name: problem for name, problem in respelt.items() if isinstance(problem, Problem)}
    return replace(scan, files={n: s for n, s in files.items() if n not in noise}, flawed={**scan.flawed, **flawed})


def _noise_in(scan: Scan, versions: list[Version]) -> set[str]:
    """The litter, notes and partials that none of the repos lists as a file of its own."""
    repos = [version.repo for version in versions if version.repo]
    noise = {name for name in scan.files if is_noise(name) or any(is_partial_beside_files(r, name) for r in repos)}
    return {name for name in noise if not any(version.entry(name) for version in versions)}


def _spelt_otherwise(scan: Scan, versions: list[Version]) -> dict[str, disk.Stat | Problem]:
    """The selected files that the scan did not list, and that the disk finds under the repo's spelling all the same."""
    unseen = {name for version in versions for name in version.selected or ()} - scan.files.keys() - scan.left_to_nested
    return {name: found for name in filter(scan.covers, unseen) if (found := look_at(scan.path(name)))}


class _Placing:
    """Places the files of one folder."""

    def __init__(self, scan: Scan, shares: list[Share], statement: Statement, context: Context) -> None:
        self._scan, self._shares, self._statement, self._context = scan, shares, statement, context
        self._other_versions: dict[tuple[str, str | None, bool], Version] = {}
        unnoted = (name for name in scan.files if name not in scan.file_notes) if scan.file_notes else ()
        self._sets_without_file_notes = set(map(series_of, unnoted)) - {None}

    def model(self) -> Model:
        scan, shares = self._scan, self._shares
        for share in shares:  # hashes the files side by side; they are then compared one by one
            listed = {name: entry for name in filter(scan.covers, scan.files) if (entry := share.version.entry(name))}
            self._context.fitting(scan, listed)
        on_disk = {*scan.files, *scan.flawed}
        names = on_disk.union(*(share.version.selected or () for share in shares))
        expected = {name: found for name in names if (found := self._by_file_note(name) or self._by_downloads(name))}
        expected = self._with_renamed_files(expected)
        expected = self._with_renamed_downloads(expected)
        expected |= self._by_notes_on_moved_files([name for name in scan.files if name not in expected])
        unknown = {name: why for name in on_disk - expected.keys() if (why := self._why_no_digest(name))}
        return Model(scan, self._versions_used(expected), expected, unknown)

    def _by_file_note(self, name: str) -> Expected | None:
        """What our record of this one file expects, unless the user, a later download or its set says otherwise."""
        note = self._scan.file_notes.get(name)
        if note is None or self._statement != Statement() or series_of(name) in self._sets_without_file_notes:
            return None
        if any((claim := share.last_claim(name)) and claim.noted_at > note.written for share in self._shares):
            return None
        return self._noted(name, note)

    def _by_notes_on_moved_files(self, strays: list[str]) -> dict[str, Expected]:
        """A single file that was renamed, or moved to a subfolder, is known by the digest in its note."""
        if self._statement != Statement():
            return {}
        scan = self._scan
        strays = [name for name in strays if scan.covers(name) and not series_of(name)]
        folders = {os.path.dirname(scan.path(name)) for name in strays}
        notes = {note.entry: note for folder in folders for note in notes_on_moved_files(folder)}
        found = _by_digest(scan, strays, _grouped_by_size(notes), self._context) if notes else {}
        return {name: self._noted(name, notes[entry]) for name, entry in found.items()}

    def _noted(self, name: str, note: FileNote) -> Expected:
        self._context.catalog.note_origin(note.file_list)
        origin = Origin(note.repo, note.commit, None, renamed={name: note.entry}, noted_at=note.written)
        return Expected(note.entry, Version(origin, note.file_list), Trust.SAVED)

    def _by_downloads(self, name: str) -> Expected | None:
        scan = self._scan
        claims = [(origin, share) for share in self._shares if (origin := share.last_claim(name))]
        claims.sort(key=lambda claim: -claim[0].noted_at)
        if claims and name in claims[0][0].pending:
            claims = claims[:1]
        owners = [share for _, share in claims] or self._shares
        choices = [found for share in owners if (found := self._in_share(name, share))]
        if name in scan.files:
            # Copying a folder resets the dates of most notes, so a download whose bytes are here comes first.
            fitting = [each for each in choices if choices[1:] and self._context.fits(scan, name, each.entry)]
            return next(iter(fitting or choices), None)
        is_wanted = not claims or name in (claims[0][1].version.selected or ())
        wanted = (each for each in choices if name in scan.flawed or (each.required and is_wanted))
        return None if name in scan.left_to_nested else next(wanted, None)

    def _in_share(self, name: str, share: Share) -> Expected | None:
        scan, version = self._scan, share.version
        entry, is_required = version.entry(name), name in (version.selected or ())
        is_here = name in scan.files and scan.covers(name)
        if is_here and not (entry and self._context.fits(scan, name, entry)):
            if (claim := share.last_claim(name)) and self._has_better_digest(name, claim, version):
                is_own = claim is version.origin and not version.file_list
                return expected_by_digest(scan, name, claim.digests[name], version if is_own else self._version(claim))
            # Each GGUF is a model by itself, so it need not be from the same commit as the others.
            if (not entry or (is_gguf(name) and not is_required)) and (other := self._other_commit(name, version)):
                origin = Origin(version.repo, other.commit, version.origin.branch, file_list=other)
                return Expected(other.entries[name], self._version(origin), share.trust_in(name))
        return Expected(entry, version, share.trust_in(name), is_required) if entry else None

    def _has_better_digest(self, name: str, claim: Origin, chosen: Version) -> bool:
        """Whether a download saved a digest for the file, at a commit that could not be weighed against `chosen`."""
        if name not in claim.digests or any(
            each.whole and each.commit == claim.commit for each in chosen.other_commits
        ):
            return False
        if (entry := chosen.entry(name)) is None:
            return True
        is_older = claim.commit and chosen.commit and claim.noted_at <= chosen.origin.noted_at
        return not (is_older or entry.digest == claim.digests[name] or self._statement.revision)

    def _other_commit(self, name: str, chosen: Version) -> FileList | None:
        """Another commit that has this very file, or failing that, one that has a name which `chosen` lacks."""
        having = [file_list for file_list in chosen.other_commits if name in file_list.entries]
        fitting = (each for each in having if self._context.fits(self._scan, name, each.entries[name]))
        # A file that a lock leaves out is none of the lock's business.
        may_differ = not (chosen.entry(name) or chosen.origin.is_locked)
        return next(fitting, having[0] if having and may_differ else None)

    def _version(self, origin: Origin) -> Version:
        """One object for all the files of a commit other than the chosen one."""
        file_list = None if origin.digests else origin.file_list
        key = str(origin.repo), origin.commit, file_list is None
        return self._other_versions.setdefault(key, Version(origin, file_list))

    def _with_renamed_files(self, expected: dict[str, Expected]) -> dict[str, Expected]:
        """Any of the repo's files is sought under other names, but only where no downloader put the files here."""
        main = self._shares[0].version if self._shares else None
        if not (main and (self._statement.repo or main.origin.is_locked or main.origin.trust is Trust.GUESSED)):
            return expected
        trust = min(main.origin.trust, Trust.STATED)
        renamed = renamed_files(self._scan, main, expected, trust, self._statement.path, self._context)
        moved = {each.entry.path for name, each in renamed.items() if name != each.entry.path} - self._scan.files.keys()
        return {name: each for name, each in (expected | renamed).items() if name not in moved}

    def _with_renamed_downloads(self, expected: dict[str, Expected]) -> dict[str, Expected]:
        """Seeks absent downloads by their digests. One that loads under any name is then no longer missed."""
        scan = self._scan
        on_disk = scan.files.keys() | scan.flawed.keys()
        absent = {each.entry: each for name, each in expected.items() if name not in on_disk and scan.covers(name)}
        strays = [name for name in scan.files if scan.covers(name) and name not in expected] if absent else []
        found = _by_digest(scan, strays, _grouped_by_size(absent), self._context)
        expected = expected | {name: absent[entry] for name, entry in found.items() if not series_of(name)}
        here = {(each.version.repo, each.entry.path) for name, each in expected.items() if name in scan.files}
        renamed = (each for each in absent.values() if (each.version.repo, each.entry.path) in here)
        not_missed = {each.entry.path for each in renamed if _loads_under_any_name(each)}
        return {name: each for name, each in expected.items() if name in on_disk or name not in not_missed}

    def _why_no_digest(self, name: str) -> str | None:
        """For a file that no origin has a digest for. None if it is an extra, which the repos are known to lack."""
        versions = [share.version for share in self._shares]
        if why := next(filter(None, (_gap_in_file_list(version, name) for version in versions)), None):
            return why
        if not any(version.file_list for version in versions):
            return "the repo's file list is not here" if any(version.repo for version in versions) else NO_REPO
        # A folder that is only taken for a repo's, by a guess or by its place, has to be that repo's throughout.
        is_download = any(origin.noted_at for share in self._shares for origin in share.origins)
        has_to_be_listed = role_of(name) == "weights" and not is_download and self._statement == Statement()
        return "the repo does not have it" if has_to_be_listed or name == self._scan.only else None

    def _versions_used(self, expected: dict[str, Expected]) -> tuple[Version, ...]:
        used, chosen = {each.version for each in expected.values()}, [share.version for share in self._shares]
        first = [version for version in chosen if version in used] or chosen[:1]
        return (*first, *sorted(used - {*first}, key=lambda each: (-each.origin.noted_at, str(each.commit))))


def _loads_under_any_name(expected: Expected) -> bool:
    """Whether it is a whole model in one file: a GGUF, or a safetensors file that came without any config."""
    path, selected = expected.entry.path, expected.version.selected or ()
    is_checkpoint = suffix_of(path) == "safetensors" and not {"config", "index"} & set(map(role_of, selected))
    return not series_of(path) and (is_gguf(path) or is_checkpoint)


def _gap_in_file_list(version: Version, name: str) -> str | None:
    """Why a version's file list cannot say whether the repo has this file."""
    origin, file_list = version.origin, version.file_list
    if file_list is None:
        return f"the repo's file list could not be fetched ({version.obstacle.detail})" if version.obstacle else None
    if name in file_list.undigested:
        return "the repo gives no digest for it"
    if not (file_list.whole or origin.is_locked) and (is_needed_to_load(name) or origin.trust is Trust.GUESSED):
        return "it was not fetched with the rest, and the repo's full file list is not here"
    return None


def renamed_files(
    scan: Scan, version: Version, placed: Mapping[str, Expected], trust: Trust, named: str | None, context: Context
) -> dict[str, Expected]:
    """Recognises the files that are not `placed` yet: by digest, or else by name or size.

    `named` is the path in the repo of a file that is checked alone.
    """
    file_list = version.file_list
    if file_list is None:
        return {}
    if named and scan.only and named in file_list.entries and scan.only in scan.files:
        return {scan.only: Expected(file_list.entries[named], version, trust)}
    strays = [name for name in scan.files if scan.covers(name) and name not in placed]
    absent = [entry for path, entry in file_list.entries.items() if path not in scan.files] if strays else []
    by_size = _grouped_by_size(absent)
    exact = _by_digest(scan, strays, by_size, context)
    unmatched = [name for name in strays if name not in exact]
    found = {name: Expected(entry, version, trust) for name, entry in exact.items()}
    doubtful = set()
    for name, entry, is_certain in _likely_originals(scan, unmatched, absent, exact.values(), file_list, context):
        found[name] = Expected(entry, version, trust if is_certain else Trust.GUESSED)
        doubtful |= set() if is_certain else {name}
    found = _without_false_shards(found, unmatched)
    return _other_shards(found, absent, doubtful) | found


def _grouped_by_size(entries: Iterable[Entry]) -> dict[int, list[Entry]]:
    by_size = defaultdict(list)
    for entry in entries:
        by_size[entry.size].append(entry)
    return by_size


def _likely_originals(
    scan: Scan, names: list[str], absent: list[Entry], found: Iterable[Entry], file_list: FileList, context: Context
) -> Iterator[tuple[str, Entry, bool]]:
    """For files that match no digest: the absent entry that each may be a damaged copy of, and whether that is sure.

    `found` are the absent entries that other files have matched.
    """
    taken = {entry.digest for entry in found}
    every, lacking = _grouped_by_size(absent), _grouped_by_size(each for each in absent if each.digest not in taken)
    by_name = defaultdict(list)
    for entry in absent:
        by_name[posixpath.basename(entry.path)].append(entry)
    for name in names:
        is_large = role_of(name) in ("weights", "data")
        if not (is_large or name == scan.only):
            continue
        namesakes = by_name[posixpath.basename(name)]
        # Part of a file list cannot show that the repo has no other file of this name.
        if len(namesakes) == 1 and namesakes[0].digest not in taken and file_list.whole:
            yield name, namesakes[0], True
        elif is_large and not context.quick and (sized := _by_size(scan, name, lacking, every, context)):
            yield name, sized[0], name == scan.only and len(sized) == 1


def _without_false_shards(found: dict[str, Expected], unmatched: list[str]) -> dict[str, Expected]:
    """A whole file that bears a shard's name, among another model's shards, would load as a part of that model."""
    foreign_sets = {series_of(name) for name in unmatched} - {None}
    return {n: each for n, each in found.items() if series_of(each.entry.path) or series_of(n) not in foreign_sets}


def _by_digest(scan: Scan, strays: list[str], by_size: Mapping[int, list[Entry]], context: Context) -> dict[str, Entry]:
    # A quick check computes no digests, and all empty files have the same one.
    sized = [name for name in strays if scan.files[name].size and by_size.get(scan.files[name].size)]
    sized = [] if context.quick else sized
    context.fitting(scan, {name: by_size[scan.files[name].size][0] for name in sized})
    entries: dict[tuple[int, Digest], dict[str, Entry]] = defaultdict(dict)
    samples: dict[int, dict[str, Entry]] = defaultdict(dict)  # for each size, an entry for each kind of digest
    for entry in (entry for size in {scan.files[name].size for name in sized} for entry in by_size[size]):
        entries[entry.size, entry.digest].setdefault(posixpath.basename(entry.path), entry)
        samples[entry.size].setdefault(entry.digest.algorithm, entry)
    found = {}
    for name in sized:
        stat = scan.files[name]
        for sample in samples[stat.size].values():
            digest = sample.digest._replace(hex=context.hashes.of(Wanted(scan.path(name), stat, sample)).hex or "")
            if matching := entries.get((stat.size, digest)):
                found[name] = matching.get(posixpath.basename(name)) or next(iter(matching.values()))
    return found


def _by_size(
    scan: Scan, name: str, lacking: Mapping[int, list[Entry]], every: Mapping[int, list[Entry]], context: Context
) -> list[Entry]:
    """The entries that a file may be a damaged copy of: by its size, or if it is cut, by the size in its header."""
    flaw = first_damage(inspect_file(name, scan.path(name), context.monitor))
    if flaw is None:  # a sound file beside the original is someone's variant of it
        return lacking.get(scan.files[name].size, [])
    size = flaw.expected_size if flaw.kind == "truncated" else None
    return (lacking.get(size) or every.get(size, [])) if size else []


def _other_shards(found: dict[str, Expected], absent: list[Entry], doubtful: set[str]) -> dict[str, Expected]:
    """The rest of the sets whose shards were moved or renamed. A `doubtful` file has only the size of a shard."""
    sure = ((name, each) for name, each in found.items() if name not in doubtful)
    moved = {series_of(each.entry.path): (posixpath.dirname(name), each) for name, each in sure}
    moved.pop(None, None)
    here, others = {each.entry for each in found.values()}, {}
    for entry in absent if moved else ():
        if series_of(entry.path) in moved and entry not in here:
            folder, shard = moved[series_of(entry.path)]
            others[posixpath.join(folder, posixpath.basename(entry.path))] = shard._replace(entry=entry, required=True)
    return others

"""Resolving a plain folder, which any tool may have written to: whose file is each, and at which commit?

The folder's notes are grouped by repo, and commits.py chooses one commit for each repo. A file then belongs to the
download that fetched it last, or else to a repo that lists it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from fetchsafe.check.commits import CommitSearch
from fetchsafe.check.context import Context
from fetchsafe.check.expected import Expected, Model, Version, expected_by_digest
from fetchsafe.check.guesses import Guesses
from fetchsafe.check.renamed import renamed_files
from fetchsafe.check.resolve_stores import locked_version
from fetchsafe.check.structure import first_damage, inspect_file
from fetchsafe.core.model import FileList, RepoId
from fetchsafe.core.units import KIB
from fetchsafe.formats.base import Problem
from fetchsafe.formats.standins import lfs_pointer
from fetchsafe.names.paths import is_litter
from fetchsafe.names.quants import is_gguf
from fetchsafe.names.roles import is_needed_to_load, role_of
from fetchsafe.names.shards import series_of
from fetchsafe.stores import disk
from fetchsafe.stores.folder.notes import NOTE_FILES, is_partial_beside_files
from fetchsafe.stores.hf_cache.layout import repos_with_commit
from fetchsafe.stores.scan import Notes, Origin, Scan, Trust, look_at
from fetchsafe.stores.store import Statement

# Each costs a look through the cache, and may cost a request.
_MOST_COMMITS_LOOKED_UP = 8
_NO_REPO = "the repo is not known"


@dataclass(frozen=True)
class _Share:
    """One repo's part in a folder: the commit that was chosen, and all the notes on that repo, the newest first."""

    version: Version
    origins: list[Origin]

    def last_claim(self, name: str) -> Origin | None:
        return next((origin for origin in self.origins if origin.claims(name)), None)

    def trust_in(self, name: str) -> Trust:
        return max(origin.trust_in(name) for origin in self.origins)


class FolderResolver:
    """Resolves one scan of a folder."""

    def __init__(self, scan: Scan, notes: Notes, statement: Statement, guesses: Guesses, context: Context) -> None:
        self._scan, self._notes, self._statement = scan, notes, statement
        self._guesses, self._context = guesses, context
        self._may_ask = not context.quick or bool(statement.repo or statement.revision)
        self._names = [name for name in scan.files if not _is_noise(name)]
        self._why_unknown = _NO_REPO
        self._other_versions: dict[tuple[str, str | None, bool], Version] = {}

    def resolve(self) -> Model:
        statement = self._statement
        if pin := statement.pin_for(None):
            records = [record for record in self._notes.records if pin.file_list.repo.is_same(record.repo)]
            earlier = (each.file_list for each in records if each.file_list and each.commit != pin.file_list.commit)
            version = replace(locked_version(pin), other_commits=tuple(earlier))
            return self._model([_Share(version, [version.origin])])
        origins = self._origins()
        if statement.repo:
            return self._as_stated(statement.repo, origins)
        model = self._by_notes(origins)
        for version in model.versions:
            self._guesses.learn(version)
        return model

    def _by_notes(self, origins: list[Origin]) -> Model:
        may_be_uploaded = origins and all(origin.may_be_uploaded for origin in origins)
        # Such notes stand, unless they are among the files of a Hub repo that the weights lead to.
        if may_be_uploaded and (
            uploaded := self._by_guess(lambda file_list: bool(file_list.entries.keys() & NOTE_FILES))
        ):
            return uploaded
        noted = self._model(self._shares(origins))
        if not origins:
            return noted if noted.expected else self._by_guess(lambda _: True) or self._model([])
        if not any(origin.repo for origin in origins) and (named := self._with_guessed_repo(noted, origins)):
            return self._model(self._shares(named))
        return _unless_other_model(noted, self._context)

    def _origins(self) -> list[Origin]:
        """All that the notes say, the newest first, with the repos of hf's commits filled in where they can be."""
        notes = self._notes
        known = [*notes.records, *map(self._at_named_site, notes.by_others)]
        if not (known or self._statement.repo) and (by_app := self._guesses.by_app_layout(self._scan)):
            known.append(by_app)
        if not self._is_all_as_recorded():  # spares reading hf's metadata for each file
            repos = [self._statement.repo, *(origin.repo for origin in known)]
            for number, origin in enumerate(notes.by_hf):
                named = self._with_repo(origin, list(filter(None, repos)), number < _MOST_COMMITS_LOOKED_UP)
                repos.append(named.repo)
                known.append(named)
        return sorted(known, key=lambda origin: -origin.noted_at)

    def _is_all_as_recorded(self) -> bool:
        last = next(iter(self._notes.records), None)
        if not (last and last.file_list and all(map(last.claims, self._names))):
            return False
        entries = {name: last.file_list.entries[name] for name in self._names if self._scan.covers(name)}
        return self._context.fitting(self._scan, entries) == entries.keys() and not self._statement.revision

    def _at_named_site(self, origin: Origin) -> Origin:
        """Some registries have two sites, and their client does not note which it used. The user or a record may."""
        noted = origin.repo
        named = (self._statement.repo, *(record.repo for record in self._notes.records))
        for repo in filter(None, named if noted and not noted.is_on_hub else ()):
            if noted and not repo.is_on_hub and repo.is_same(replace(noted, registry=repo.registry)):
                return replace(origin, repo=repo)
        return origin

    def _with_repo(self, by_hf: Origin, nearby: list[RepoId], may_look_up: bool) -> Origin:
        """hf notes no repo. A record of the commit, a trace in the cache or the endpoint may tell it."""
        commit, context = str(by_hf.commit), self._context
        if record := next((record for record in self._notes.records if record.commit == commit), None):
            return replace(
                by_hf, repo=record.repo, branch=record.branch, file_list=record.file_list, is_listed_by_hf=False
            )
        traces = repos_with_commit(context.settings.cache_dir, commit) if may_look_up else []
        found = next((trace for repo in nearby for trace in traces if repo.is_same(trace[0])), None)
        # The endpoint is asked even beside a trace under another name, since the repo may have been renamed.
        for repo in dict.fromkeys(nearby if may_look_up and self._may_ask else ()):
            if not found and repo.is_on_hub and context.catalog.has_commit(repo, commit):
                found = repo, "main"
        if not (found := found or next(iter(traces), None)):
            return by_hf
        file_list = by_hf.file_list and replace(by_hf.file_list, repo=found[0])
        return replace(by_hf, repo=found[0], branch=found[1], file_list=file_list)

    def _shares(self, origins: list[Origin]) -> list[_Share]:
        groups: dict[str | None, list[Origin]] = {}
        for origin in origins:
            groups.setdefault(str(origin.repo).lower() if origin.repo else origin.commit, []).append(origin)
        return [self._share(group, [each for each in origins if each not in group]) for group in groups.values()]

    def _share(self, origins: list[Origin], others: list[Origin]) -> _Share:
        def may_be_own(name: str) -> bool:
            return any(origin.claims(name) for origin in origins) or not any(other.claims(name) for other in others)

        repo, revision = origins[0].repo, self._statement.revision
        is_stated = bool(self._statement.repo and repo)
        # The commit is chosen by the files that were asked about, unless it is noted nowhere but in the others.
        names = [name for name in self._names if may_be_own(name)]
        search = CommitSearch(self._scan, names, origins, self._context, self._may_ask, is_stated)
        if revision:
            if repo is None:
                is_noted = revision == origins[0].commit
                return _Share(
                    search.best() if is_noted else Version(Origin(None)), origins if is_noted else [Origin(None)]
                )
            search.is_stated = True
            return _Share(search.at_revision(repo, revision), origins)
        return _Share(search.best(), origins)

    def _as_stated(self, repo: RepoId, origins: list[Origin]) -> Model:
        own = [replace(origin, repo=repo) for origin in origins if repo.is_same(origin.repo)]
        foreign = [origin for origin in origins if not repo.is_same(origin.repo)]
        if own:
            own.append(Origin(repo, own[0].commit, own[0].branch, likely_commits=own[0].likely_commits))
        share = self._share(own or [Origin(repo, branch=repo.default_branch, is_by_user=True)], [])
        if not share.version.file_list and (anonymous := [origin for origin in foreign if not origin.repo]):
            why = f"the files match hf's metadata, but only the Hub can tell whether they are from {repo}"
            return replace(self._model([*self._shares(anonymous), share]), gap=Problem("unproven", why))
        model = self._model([share])
        if detail := self._contradiction(model, share, foreign):
            return Model(model.scan, other_model=detail)
        return model if own and self._statement.revision else _unless_other_model(model, self._context)

    def _contradiction(self, model: Model, share: _Share, foreign: list[Origin]) -> str | None:
        """Says so if notes give a file to another repo, and the file is not the stated repo's."""
        repo, scan = share.version.repo, model.scan
        entries = (
            {n: e.entry for n, e in model.expected.items() if n in scan.files and scan.covers(n)} if foreign else {}
        )
        differing = entries.keys() - self._context.fitting(scan, entries)

        def is_given_to(origin: Origin, name: str) -> bool:
            if (ours := share.last_claim(name)) and ours.noted_at >= origin.noted_at:
                return False
            saved = origin.file_list.entries.get(name) if origin.file_list else None
            digest = origin.digests.get(name) or (saved and saved.digest)
            return (origin.claims(name) or not (origin.selected or origin.digests)) and digest != entries[name].digest

        for origin in foreign:
            is_repos_own_file = origin.may_be_uploaded and any(map(share.version.entry, NOTE_FILES))
            if is_repos_own_file or not any(is_given_to(origin, name) for name in differing):
                continue
            has_commit = self._context.catalog.has_commit(repo, origin.commit) if repo and origin.commit else False
            if origin.repo and not has_commit:
                return f"the folder's metadata says that it came from {origin.repo}, not from {repo}"
            if has_commit is False:
                return (
                    f"the folder's metadata says that it came from commit {str(origin.commit)[:8]}, which {repo} lacks"
                )
        return None

    def _by_guess(self, is_eligible: Callable[[FileList], bool]) -> Model | None:
        """The folder as the first guess that its weights bear out."""
        for origin in () if self._context.quick else self._guesses.for_folder(self._scan):
            if origin.file_list and is_eligible(origin.file_list):
                model = self._model([self._share([origin], [])])
                if _bears_out_guess(model, self._context):
                    return model
                self._why_unknown = f"{_NO_REPO}, and the weights differ from {origin.repo}'s"
        return None

    def _with_guessed_repo(self, noted: Model, by_hf: list[Origin]) -> list[Origin] | None:
        """hf's notes with a repo that has their commit. It is looked for only if their digests leave something open."""
        entries = {name: each.entry for name, each in noted.expected.items() if name in noted.scan.files}
        if self._context.quick or not (noted.unknown or self._context.fitting(noted.scan, entries) != entries.keys()):
            return None
        if not (file_list := self._guesses.by_commit(self._scan, str(by_hf[0].commit))):
            return None
        newest = replace(by_hf[0], repo=file_list.repo, file_list=file_list, is_listed_by_hf=False)
        return [newest, *(self._with_repo(origin, [file_list.repo], may_look_up=True) for origin in by_hf[1:])]

    def _model(self, shares: list[_Share]) -> Model:
        scan = self._scan_for(shares)
        self._hash_ahead(scan, shares)
        expected = {}
        for name in {*scan.files, *scan.flawed, *(n for share in shares for n in share.version.selected or ())}:
            if found := self._by_file_note(scan, name, shares) or self._by_downloads(scan, name, shares):
                expected[name] = found
        main = shares[0].version if shares else None
        if main and (self._statement.repo or main.origin.is_locked or main.origin.trust is Trust.GUESSED):
            trust = min(main.origin.trust, Trust.STATED)
            expected |= renamed_files(scan, main, expected, trust, self._statement.path, self._context)
            moved = {each.entry.path for name, each in expected.items() if name != each.entry.path}
            expected = {name: each for name, each in expected.items() if name in scan.files or name not in moved}
        strays = (name for name in {*scan.files, *scan.flawed} if name not in expected)
        unknown = {name: why for name in strays if (why := self._why_no_digest(name, shares))}
        used = dict.fromkeys(each.version for each in expected.values())
        versions = [share.version for share in shares if share.version in used] or [s.version for s in shares[:1]]
        by_age = sorted((each for each in used if each not in versions), key=lambda each: -each.origin.noted_at)
        return Model(scan, (*versions, *by_age), expected, unknown)

    def _scan_for(self, shares: list[_Share]) -> Scan:
        """The scan without other tools' notes, and with selected files that the disk spells in another way."""
        scan, versions = self._scan, [share.version for share in shares]
        repos = [version.repo for version in versions if version.repo]
        noise = {name for name in scan.files if _is_noise(name) or any(is_partial_beside_files(r, name) for r in repos)}
        noise = {name for name in noise if not any(version.entry(name) for version in versions)}
        selected = {name for version in versions for name in version.selected or ()}
        absent = {name: look_at(scan.path(name)) for name in selected - scan.files.keys() - scan.left_to_nested}
        absent = {name: found for name, found in absent.items() if found and scan.covers(name)}
        if not (noise or absent):
            return scan
        files = {name: stat for name, stat in (*scan.files.items(), *absent.items()) if isinstance(stat, disk.Stat)}
        flawed = {name: problem for name, problem in absent.items() if isinstance(problem, Problem)}
        return replace(scan, files={n: s for n, s in files.items() if n not in noise}, flawed={**scan.flawed, **flawed})

    def _hash_ahead(self, scan: Scan, shares: list[_Share]) -> None:
        """With several repos, the bytes say whose a file is."""
        for share in shares if shares[1:] else ():
            entries = {name: entry for name in scan.files if (entry := share.version.entry(name))}
            self._context.fitting(scan, {name: entry for name, entry in entries.items() if scan.covers(name)})

    def _by_file_note(self, scan: Scan, name: str, shares: list[_Share]) -> Expected | None:
        """By our note on this one file, unless the user or a later download says otherwise. A set is not divided."""
        note = scan.file_notes.get(name) if self._statement == Statement() else None
        if note is None or any((claim := s.last_claim(name)) and claim.noted_at > note.written for s in shares):
            return None
        if (series := series_of(name)) and any(series_of(n) == series and n not in scan.file_notes for n in scan.files):
            return None
        self._context.catalog.note_origin(note.file_list)
        origin = Origin(note.repo, note.commit, None, renamed={name: note.entry}, noted_at=note.written)
        return Expected(note.entry, Version(origin, note.file_list), Trust.SAVED)

    def _by_downloads(self, scan: Scan, name: str, shares: list[_Share]) -> Expected | None:
        """By the download that fetched it last, or else by a repo that lists it. Of several, its bytes choose."""
        claims = [(origin, share) for share in shares if (origin := share.last_claim(name))]
        claims.sort(key=lambda claim: -claim[0].noted_at)
        if claims and name in claims[0][0].pending:
            claims = claims[:1]
        owners = [share for _, share in claims] or shares
        choices = [found for share in owners if (found := self._in_share(scan, name, share))]
        if name not in scan.files:
            is_here = name in scan.flawed
            is_taken = bool(claims) and name not in (claims[0][1].version.selected or ())
            wanted = (each for each in choices if is_here or (each.required and not is_taken))
            return None if name in scan.left_to_nested else next(wanted, None)
        fitting = (each for each in choices if self._context.fits(scan, name, each.entry)) if choices[1:] else iter(())
        return next(fitting, None) or next(iter(choices), None)

    def _in_share(self, scan: Scan, name: str, share: _Share) -> Expected | None:
        version, claim, context = share.version, share.last_claim(name), self._context
        entry, is_required = version.entry(name), name in (version.selected or ())
        fits = bool(entry and name in scan.files and scan.covers(name) and context.fits(scan, name, entry))
        if claim and name in claim.digests and name in scan.files and not fits:
            # A digest from a later download than the chosen commit's, or from no known commit, is the better word.
            is_older = claim.commit and version.commit and claim.noted_at <= version.origin.noted_at
            is_placed = entry and (is_older or entry.digest == claim.digests[name] or self._statement.revision)
            if not (is_placed or self._is_listed_elsewhere(version, claim)):
                own = version if claim is version.origin and not version.file_list else self._version_of(claim)
                return expected_by_digest(scan, name, claim.digests[name], own)
        is_own_model = is_gguf(name) and not is_required
        if name in scan.files and scan.covers(name) and not fits and (is_own_model or not entry):
            for file_list in self._other_commits_with(scan, name, version, must_fit=bool(entry)):
                other = self._version_of(
                    Origin(version.repo, file_list.commit, version.origin.branch, file_list=file_list)
                )
                return Expected(file_list.entries[name], other, share.trust_in(name))
        if entry is None:
            return None
        trust = share.trust_in(name)
        if trust is Trust.STATED and version.repo and not version.repo.is_on_hub and role_of(name) != "weights":
            # Other registries list no history, so a small file that differs may be of a commit that cannot be found.
            trust = trust if version.origin.commit else Trust.GUESSED
        return Expected(entry, version, trust, is_required)

    @staticmethod
    def _is_listed_elsewhere(version: Version, claim: Origin) -> bool:
        """Whether the whole file list of a claim's commit is known, so that the commit was weighed and lost."""
        return any(other.whole and other.commit == claim.commit for other in version.other_commits)

    def _other_commits_with(self, scan: Scan, name: str, version: Version, *, must_fit: bool) -> Iterator[FileList]:
        having = [file_list for file_list in version.other_commits if name in file_list.entries]
        yield from (file_list for file_list in having if self._context.fits(scan, name, file_list.entries[name]))
        # A file that a lock leaves out is none of the lock's business.
        yield from () if must_fit or version.origin.is_locked else having

    def _version_of(self, origin: Origin) -> Version:
        """One object for all the files of one commit."""
        file_list = None if origin.digests else origin.file_list
        key = str(origin.repo), origin.commit, file_list is None
        return self._other_versions.setdefault(key, Version(origin, file_list))

    def _why_no_digest(self, name: str, shares: list[_Share]) -> str | None:
        """For a file that no origin has a digest for. None if it is an extra, which the repos are known to lack."""
        for version in (share.version for share in shares):
            origin, file_list = version.origin, version.file_list
            if file_list and name in file_list.undigested:
                return "the repo gives no digest for it"
            if version.obstacle and not file_list:
                return f"the repo's file list could not be fetched ({version.obstacle.detail})"
            if (
                file_list
                and not (file_list.whole or origin.is_locked)
                and (is_needed_to_load(name) or origin.trust is Trust.GUESSED)
            ):
                return "it was not fetched with the rest, and the repo's full file list is not here"
        listed = [share for share in shares if share.version.file_list]
        if not listed:
            return "the repo's file list is not here" if any(s.version.repo for s in shares) else self._why_unknown
        # A folder that is only taken for a repo's, by a guess or by its place, has to be that repo's throughout.
        is_download = self._statement != Statement() or any(each.noted_at for s in shares for each in s.origins)
        if name == self._scan.only or (role_of(name) == "weights" and not is_download):
            return "the repo does not have it"
        return None


def _is_noise(name: str) -> bool:
    return is_litter(name) or name in (*NOTE_FILES, ".git")


def _weights_in(model: Model) -> list[str]:
    """A dataset's data files stand in for weights."""
    names = [name for name in model.names if name in model.scan.files]
    weights = [name for name in names if role_of(name) == "weights"]
    return weights or [name for name in names if role_of(name) == "data" and name in model.expected]


def _bears_out_guess(model: Model, context: Context) -> bool:
    """Whether a weight file matches, or is cut, so that a repair can compare it. Fine-tunes share their configs."""
    scan = model.scan
    entries = {name: model.expected[name].entry for name in _weights_in(model) if name in model.expected}
    if context.fitting(scan, entries) or any(name in scan.adopted for name in model.expected):
        return True
    flaws = (first_damage(inspect_file(name, scan.path(name), context.monitor)) for name in entries)
    is_cut = any(flaw and flaw.kind == "truncated" for flaw in flaws)
    return is_cut or any(name + ".aria2" in scan.files for name in entries)


def _unless_other_model(model: Model, context: Context) -> Model:
    """A repo that is only named is contradicted if none of the weights could be a copy of its own, however damaged."""
    scan, main, weights = model.scan, model.main, _weights_in(model)
    if not (main and main.file_list and weights and any(map(scan.covers, model.expected))):
        return model
    is_only_named = all(each.trust <= Trust.STATED for each in model.expected.values())
    is_only_named &= main.origin.file_list is None and not main.origin.digests and not main.file_list.undigested

    def is_anothers(name: str) -> bool | None:
        """None for a broken file that shows nothing."""
        expected, path = model.expected.get(name), scan.path(name)
        if expected and expected.entry.size == scan.files[name].size:
            return False
        flaw = first_damage(inspect_file(name, path, context.monitor))
        if flaw and flaw.kind == "lfs-pointer" and expected:
            return lfs_pointer(disk.read_small(path, 4 * KIB) or b"") != (
                expected.entry.digest.hex,
                expected.entry.size,
            )
        if flaw:
            return False if expected else None
        # A file of no known format shows no cut.
        is_shorter = expected is not None and scan.files[name].size < expected.entry.size
        return not (is_shorter and inspect_file(name, path, context.monitor).format is None)

    verdicts = set(map(is_anothers, weights)) if is_only_named else set()
    if True not in verdicts or False in verdicts:
        return model
    detail = f"the weights here are not those of {main.repo} at {main.file_list.commit[:8]}, nor damaged copies of them"
    return Model(scan, other_model=detail)

"""Resolves a plain folder, which any tool may have written to: which repos are its files from?

The folder's origins are grouped by repo. commits.py chooses one commit for each repo, and placing.py then gives each
file its expected digest.
"""

from collections.abc import Callable
from dataclasses import replace

from fetchsafe.check.commits import CommitSearch
from fetchsafe.check.context import Context
from fetchsafe.check.expected import Model, Version
from fetchsafe.check.guesses import Guesses
from fetchsafe.check.other_model import bears_out_guess, contradiction_by_notes, contradiction_by_weights
from fetchsafe.check.placing import NO_REPO, Share, is_noise, place_files
from fetchsafe.check.resolve_stores import locked_version
from fetchsafe.core.model import FileList, RepoId
from fetchsafe.formats.base import Problem
from fetchsafe.stores.folder import note_files
from fetchsafe.stores.hf_cache.layout import repos_with_commit
from fetchsafe.stores.lockfile import LockedRepo
from fetchsafe.stores.scan import Notes, Origin, Scan
from fetchsafe.stores.store import Statement

# Each costs a look through the cache, and may cost a request.
_MOST_COMMITS_LOOKED_UP = 8


class FolderResolver:
    """Resolves one scan of a folder: by a lock, by `--repo`, by the folder's notes or by a guess."""

    def __init__(self, scan: Scan, notes: Notes, statement: Statement, guesses: Guesses, context: Context) -> None:
        self._scan, self._notes, self._statement = scan, notes, statement
        self._guesses, self._context = guesses, context
        self._may_ask = not context.quick or bool(statement.repo or statement.revision)
        self._names = [name for name in scan.files if not is_noise(name)]
        self._rejected_guess: RepoId | None = None

    def resolve(self) -> Model:
        if pin := self._statement.pin_for(None):
            return self._by_lock(pin)
        if self._statement.repo:
            return self._by_stated_repo(self._statement.repo, self._origins())
        model = self._by_notes(origins) if (origins := self._origins()) else self._without_notes()
        for version in model.versions:
            self._guesses.learn(version)
        return model

    def _by_lock(self, pin: LockedRepo) -> Model:
        recorded = (record.file_list for record in self._notes.records if pin.file_list.repo.is_same(record.repo))
        earlier = tuple(each for each in recorded if each and each.commit != pin.file_list.commit)
        version = replace(locked_version(pin), other_commits=earlier)
        return self._model([Share(version, [version.origin])])

    def _by_stated_repo(self, repo: RepoId, origins: list[Origin]) -> Model:
        own = [replace(origin, repo=repo) for origin in origins if repo.is_same(origin.repo)]
        foreign = [origin for origin in origins if not repo.is_same(origin.repo)]
        if own:  # the user's word also covers the files that those downloads did not fetch
            own.append(Origin(repo, own[0].commit, own[0].branch, likely_commits=own[0].likely_commits))
        share = self._share(own or [Origin(repo, branch=repo.default_branch, is_by_user=True)], [])
        if not share.version.file_list and (anonymous := [origin for origin in foreign if not origin.repo]):
            why = f"the files match hf's metadata, but only the Hub can tell whether they are from {repo}"
            return replace(self._model([*self._shares(anonymous), share]), gap=Problem("unproven", why))
        model = self._model([share])
        why_not = contradiction_by_notes(model, share, foreign, self._context)
        if not (why_not or (own and self._statement.revision)):  # another revision may well have other weights
            why_not = contradiction_by_weights(model, self._context)
        return Model(model.scan, other_model=why_not) if why_not else model

    def _by_notes(self, origins: list[Origin]) -> Model:
        # Notes that may have been uploaded stand, unless they are among the files of a repo that the weights lead to.
        if all(origin.may_be_uploaded for origin in origins) and (uploaded := self._by_guess(_has_note_files)):
            return uploaded
        model = self._model(self._shares(origins))
        if not any(origin.repo for origin in origins) and (named := self._with_guessed_repo(model, origins)):
            return self._model(self._shares(named))
        why_not = contradiction_by_weights(model, self._context)
        return Model(model.scan, other_model=why_not) if why_not else model

    def _without_notes(self) -> Model:
        model = self._model([])  # single files may have records of their own
        if not model.expected and (guessed := self._by_guess(lambda _: True)):
            return guessed
        if self._rejected_guess:
            why = f"{NO_REPO}, and the weights differ from {self._rejected_guess}'s"
            return replace(model, unknown=dict.fromkeys(model.unknown, why))
        return model

    def _by_guess(self, is_eligible: Callable[[FileList], bool]) -> Model | None:
        """The folder as the first guess that its weights bear out."""
        for origin in () if self._context.quick else self._guesses.for_folder(self._scan):
            if origin.file_list and is_eligible(origin.file_list):
                model = self._model([self._share([origin], [])])
                if bears_out_guess(model, self._context):
                    return model
                self._rejected_guess = origin.repo
        return None

    def _model(self, shares: list[Share]) -> Model:
        return place_files(self._scan, shares, self._statement, self._context)

    def _origins(self) -> list[Origin]:
        """All that the notes say, the newest first, with the repos of hf's commits filled in where they can be."""
        notes = self._notes
        named_repos = [self._statement.repo, *(record.repo for record in notes.records)]
        known = [*notes.records, *(origin.at_named_site(named_repos) for origin in notes.by_others)]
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

    def _with_guessed_repo(self, noted: Model, by_hf: list[Origin]) -> list[Origin] | None:
        """hf's notes with a repo that has their commit. It is looked for only if their digests leave something open."""
        entries = {name: each.entry for name, each in noted.expected.items() if name in noted.scan.files}
        if self._context.quick or not (noted.unknown or self._context.fitting(noted.scan, entries) != entries.keys()):
            return None
        if not (file_list := self._guesses.by_commit(self._scan, str(by_hf[0].commit))):
            return None
        newest = replace(by_hf[0], repo=file_list.repo, file_list=file_list, is_listed_by_hf=False)
        return [newest, *(self._with_repo(origin, [file_list.repo], may_look_up=True) for origin in by_hf[1:])]

    def _shares(self, origins: list[Origin]) -> list[Share]:
        """A share for each repo. Each of hf's commits whose repo is not known counts as a repo of its own."""
        groups: dict[str | None, list[Origin]] = {}
        for origin in origins:
            groups.setdefault(str(origin.repo).lower() if origin.repo else origin.commit, []).append(origin)
        return [
            self._share(group, [origin for other in groups.values() if other is not group for origin in other])
            for group in groups.values()
        ]

    def _share(self, origins: list[Origin], others: list[Origin]) -> Share:
        """Chooses the commit of the repo that `origins` name, by the files that `others` have no better claim to."""

        def may_be_own(name: str) -> bool:
            return any(origin.claims(name) for origin in origins) or not any(other.claims(name) for other in others)

        repo, revision = origins[0].repo, self._statement.revision
        is_stated = bool(repo and (self._statement.repo or revision))
        names = list(filter(may_be_own, self._names))
        search = CommitSearch(self._scan, names, origins, self._context, self._may_ask, is_stated)
        if revision and repo:
            return Share(search.at_revision(repo, revision), origins)
        if revision and revision != origins[0].commit:  # with no repo, there is nobody to ask about that revision
            return Share(Version(Origin(None)), [Origin(None)])
        return Share(search.best(), origins)


def _has_note_files(file_list: FileList) -> bool:
    return any(name in file_list.entries for name in note_files())

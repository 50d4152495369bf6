"""The commits that a folder may have come from, the likeliest first."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from fetchsafe.check.context import Context
from fetchsafe.check.identify.identity import Identity
from fetchsafe.core.errors import NotFoundError
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import Manifest, RepoId
from fetchsafe.stores.hf_cache.layout import repos_with_commit
from fetchsafe.stores.scan import Notes, Origin
from fetchsafe.stores.store import Statement


class Candidates:
    """Weighs a folder's notes against one another, and against what the user has stated."""

    def __init__(self, notes: Notes, statement: Statement, context: Context) -> None:
        self.notes, self._context = notes, context
        self._repo, self._revision = statement.repo, statement.revision
        self._traces: dict[str, list[tuple[RepoId, str | None]]] = {}
        self.recorded = {str(record.commit): record.repo for record in notes.records}
        newest: dict[str, Origin] = {}
        for record in notes.records:
            if not self._repo or self._repo.is_same(record.repo):
                newest.setdefault(str(record.repo).lower(), record)
        self.latest_records = list(newest.values())
        """For each repo that we have fetched into the folder, the last commit; the last repo first."""
        self.latest = next(iter(self.latest_records), None)

    def in_order(self) -> Iterator[Origin]:
        """Lazy, so that later notes are read only if the files do not fit an earlier one."""
        any_found = False
        for origin in filter(None, self._noted()):
            if self._repo and origin.repo and not origin.repo.is_same(self._repo):
                continue
            if self._revision and self._revision != origin.commit:
                if repo := origin.repo or self._repo:
                    yield Origin(
                        "user", repo, None, self._revision, selected=origin.selected, is_repo_noted=bool(origin.repo)
                    )
                    return
                continue
            any_found = True
            yield replace(origin, commit_is_hint=False) if self._revision else origin
        if self._repo and not any_found:
            yield Origin("user", self._repo, branch=self._revision or self._repo.default_branch)

    def by_others(self) -> list[Origin]:
        """ModelScope's client does not note which of the two sites it used. The user or a record may tell."""
        told = [repo for repo in (self._repo, *self.recorded.values()) if repo and not repo.is_on_hub]

        def at_told_site(origin: Origin) -> Origin:
            noted = origin.repo if origin.witness == "modelscope" else None
            namesakes = (repo for repo in told if noted and repo.is_same(replace(noted, registry=repo.registry)))
            return replace(origin, repo=next(namesakes, origin.repo))

        return list(map(at_told_site, self.notes.by_others))

    def listings(self, origin: Origin) -> Iterator[Manifest]:
        """Raises Fault where the Hub has to be asked and does not answer."""
        catalog, repo, patient = self._context.catalog, origin.repo, origin.witness == "user"
        if origin.listing:
            yield replace(origin.listing, repo=repo) if repo else origin.listing
            return
        if repo is None or (self._context.quick and not (self._repo or self._revision)):
            return
        commit_is_gone = False
        if origin.commit:
            try:
                yield catalog.listing(repo, origin.commit, patient=patient, branch=origin.branch)
            except Fault as fault:
                may_be_another = origin.commit_is_hint or (self._repo is not None and not self._revision)
                commit_is_gone = fault.error is NotFoundError and may_be_another
                if not commit_is_gone:
                    raise
        if not origin.commit or origin.commit_is_hint or commit_is_gone:
            yield catalog.listing(repo, origin.branch or repo.default_branch, patient=patient)

    def traces(self, commit: str) -> list[tuple[RepoId, str | None]]:
        """The cache is the only place where hf leaves the name of the repo that a commit is of."""
        if commit not in self._traces:
            self._traces[commit] = repos_with_commit(self._context.settings.cache_dir, commit)
        return self._traces[commit]

    def kinship(self, commit: str, repo: RepoId) -> Literal["same", "other", "disowned", "unknown"]:
        """Whose commit this is. `disowned`: the Hub does not find it in `repo`, and nothing shows another owner."""
        owners = [*(other for other, _ in self.traces(commit)), *filter(None, [self.recorded.get(commit)])]
        if any(map(repo.is_same, owners)):
            return "same"
        may_ask = not self._context.quick or self._repo is not None
        # Even with a trace under another name, since the repo may have been renamed.
        has_it = self._context.catalog.has_commit(repo, commit) if may_ask else None
        return "same" if has_it else "other" if owners else "disowned" if has_it is False else "unknown"

    def supersedes(self, identity: Identity) -> bool:
        """Whether git or hf has moved the whole folder to this commit, after our record was written."""
        latest, commit, scan = self.latest, identity.commit, identity.scan
        if not (latest and latest.repo and latest.listing and commit):
            return False
        if commit == latest.commit or not latest.repo.is_same(identity.repo):
            return False
        by_git, recorded = self.notes.by_git, latest.listing.entries
        listed = [entry for name in scan.files if (entry := identity.entry(name))]
        if by_git and by_git.commit == commit:
            # A checkout rewrites every file that differs. The date alone would not survive a copy.
            changed = (old for new in listed if (old := recorded.get(new.path)) and old.digest != new.digest)
            still_old = (self._context.fits(scan.path(old.path), scan.files[old.path], old) for old in changed)
            return by_git.noted_at > latest.noted_at and not any(still_old)
        by_hf = self.notes.by_hf
        if not (by_hf and by_hf.commit == commit and self._hf_came_after(latest)):
            return False
        is_whole = all(by_hf.commits.get(entry.path) == commit for entry in listed)
        return is_whole and self.kinship(commit, latest.repo) in ("same", "unknown")

    def overwrote_record(self, unlisted: Identity) -> bool:
        """Whether hf has since replaced recorded files with those of a commit that we have no listing of."""
        latest, by_hf = self.latest, unlisted.origin
        if not (latest and latest.listing and by_hf.witness == "hf" and self._hf_came_after(latest)):
            return False
        recorded, names = latest.listing.entries, by_hf.digests.keys() & unlisted.scan.files.keys()
        newest = (name for name in names if by_hf.commits[name] == by_hf.commit and name in recorded)
        return any(by_hf.digests[name] != recorded[name].digest for name in newest)

    def _hf_came_after(self, latest: Origin) -> bool:
        by_hf = self.notes.by_hf
        return by_hf is not None and by_hf.commit != latest.commit and by_hf.noted_at > latest.noted_at

    def _noted(self) -> Iterator[Origin | None]:
        yield self.latest
        yield self.notes.by_git
        by_hf, others = self.notes.by_hf, self.by_others()
        if by_hf and not self._are_ours(by_hf):
            nearby = (origin.repo for origin in (self.latest, *others) if origin and origin.repo)
            yield self._named(by_hf, next((repo for repo in nearby if repo.is_on_hub), None))
        yield from others

    def _are_ours(self, by_hf: Origin) -> bool:
        """We leave hf's notes too. But hf may have taken the folder back to a commit that we have a record of."""
        repo, latest = self.recorded.get(str(by_hf.commit)), self.latest
        return bool(repo and latest and not (repo.is_same(latest.repo) and self._hf_came_after(latest)))

    def _named(self, by_hf: Origin, nearby: RepoId | None) -> Origin:
        """hf's notes do not say which repo their commit is of."""
        commit, stated = str(by_hf.commit), self._repo
        if trace := next((trace for trace in self.traces(commit) if not stated or stated.is_same(trace[0])), None):
            return replace(by_hf, repo=trace[0], branch=trace[1])
        if not stated:
            return replace(by_hf, repo=nearby if nearby and self.kinship(commit, nearby) != "disowned" else None)
        kinship = self.kinship(commit, stated)
        if kinship == "same":
            return replace(by_hf, repo=stated, listing=None)
        # The saved listing would vouch for the files under any name that the user gives.
        as_stated = Origin("user", stated, branch=self._revision or stated.default_branch)
        return by_hf if self._context.catalog.unavailable_for(stated) else as_stated

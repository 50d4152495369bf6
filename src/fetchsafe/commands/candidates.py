"""The commits that a folder may have come from, the likeliest first."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from fetchsafe.check.subject import Subject
from fetchsafe.commands.session import Session
from fetchsafe.core.errors import NotFoundError
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import Entry, Manifest, RepoId
from fetchsafe.stores.folder import origins
from fetchsafe.stores.folder.origins import Origin
from fetchsafe.stores.state.records import Record

_UNNAMED = RepoId("unknown")


@dataclass
class Candidates:
    """`repo` and `revision` are the user's word, which overrides the notes in the folder."""

    session: Session
    folder: str
    repo: RepoId | None
    revision: str | None
    quick: bool

    @cached_property
    def by_git(self) -> Origin | None:
        return origins.from_git(self.folder, self.session.settings.endpoint)

    @cached_property
    def by_hf(self) -> Origin | None:
        return origins.from_hf(self.folder)

    def in_order(self, latest: Record | None, recorded: dict[str, RepoId]) -> Iterator[Origin]:
        """Lazy, so that later notes are read only if the files do not fit an earlier one."""
        any_found = False
        for origin in filter(None, self._noted(latest, recorded)):
            if self.repo and origin.repo and not origin.repo.is_same(self.repo):
                continue
            if self.revision and self.revision != origin.commit:
                if repo := origin.repo or self.repo:
                    yield Origin("user", repo, branch=self.revision, selected=origin.selected)
                    return
                continue
            any_found = True
            origin.commit_is_hint &= not self.revision
            yield origin
        if self.repo and not any_found:
            yield Origin("user", self.repo, branch=self.revision or "main")

    @staticmethod
    def saved_listing(origin: Origin) -> Manifest | None:
        if origin.entries is None or not origin.commit:
            return None
        return Manifest(origin.repo or _UNNAMED, origin.commit, origin.entries, origin.whole)

    def listings(self, origin: Origin) -> Iterator[Manifest]:
        """Raises Fault where the Hub has to be asked and does not answer."""
        session, repo = self.session, origin.repo
        if saved := self.saved_listing(origin):
            yield saved
            return
        if repo is None or (self.quick and not (self.repo or self.revision)):
            return
        commit_is_gone = False
        if origin.commit:
            try:
                yield session.catalog.listing(repo, origin.commit, patient=origin.tool == "user")
            except Fault as fault:
                may_be_another = origin.commit_is_hint or (self.repo is not None and not self.revision)
                commit_is_gone = fault.error is NotFoundError and may_be_another
                if not commit_is_gone:
                    raise
        if not origin.commit or origin.commit_is_hint or commit_is_gone:
            yield session.catalog.listing(repo, origin.branch or "main", patient=origin.tool == "user")

    def traced(self, commit: str) -> tuple[RepoId, str | None] | None:
        return next(origins.traces_of_commit(self.session.settings.cache_dir, commit), None)

    def kinship(self, commit: str, repo: RepoId) -> Literal["same", "other", "disowned", "unknown"]:
        """Whose commit this is. `disowned`: the Hub does not find it in `repo`, and nothing shows another owner."""
        traced = [other for other, _ in origins.traces_of_commit(self.session.settings.cache_dir, commit)]
        if any(map(repo.is_same, traced)):
            return "same"
        try:
            # Even with a trace under another name, since the repo may have been renamed.
            if not self.quick:
                self.session.catalog.listing(repo, commit)
                return "same"
        except Fault as fault:
            if fault.kind == "no-revision" and not traced:
                return "disowned"
        return "other" if traced else "unknown"

    def supersedes(self, subject: Subject, latest: Record, is_on_disk: Callable[[Entry], bool]) -> bool:
        """Whether git or hf has moved the whole folder to this subject's commit, after our record was written."""
        recorded, commit = latest.manifest, subject.commit
        if not (commit and commit != recorded.commit and subject.repo and recorded.repo.is_same(subject.repo)):
            return False
        listed = [entry for name in subject.files if (entry := subject.entry(name))]
        if self.by_git and self.by_git.commit == commit:
            # A checkout rewrites every file that differs. The date alone would not survive a copy.
            changed = (old for new in listed if (old := recorded.entries.get(new.path)) and old.digest != new.digest)
            return self.by_git.noted_at > latest.updated and not any(map(is_on_disk, changed))
        if not (self.by_hf and self.by_hf.commit == commit and self._hf_came_after(latest)):
            return False
        is_whole = all(self.by_hf.commits.get(entry.path) == commit for entry in listed)
        return is_whole and self.kinship(commit, recorded.repo) in ("same", "unknown")

    def _is_ours(self, by_hf: Origin, latest: Record, recorded: dict[str, RepoId]) -> bool:
        """hf may have taken the folder back to a commit that we have a record of."""
        repo = recorded.get(by_hf.commit or "")
        return repo is not None and not (repo.is_same(latest.manifest.repo) and self._hf_came_after(latest))

    def _hf_came_after(self, latest: Record) -> bool:
        by_hf = self.by_hf
        return by_hf is not None and by_hf.commit != latest.manifest.commit and by_hf.noted_at > latest.updated

    def _noted(self, latest: Record | None, recorded: dict[str, RepoId]) -> Iterator[Origin | None]:
        yield origins.from_record(latest) if latest else None
        yield self.by_git
        others = [origin for origin in (origins.from_hfd(self.folder), origins.from_webui(self.folder)) if origin]
        # We leave hf's notes too, and they add nothing to our own record.
        if self.by_hf and not (latest and self._is_ours(self.by_hf, latest, recorded)):
            nearby = latest.manifest.repo if latest else next((origin.repo for origin in others), None)
            yield self._named(self.by_hf, nearby)
        yield from others

    def _named(self, by_hf: Origin, nearby: RepoId | None) -> Origin:
        """hf's notes do not say which repo their commit is of."""
        assert by_hf.commit
        traces = origins.traces_of_commit(self.session.settings.cache_dir, by_hf.commit)
        if trace := next((trace for trace in traces if not self.repo or self.repo.is_same(trace[0])), None):
            by_hf.repo, by_hf.branch = trace
        elif not self.repo:
            by_hf.repo = nearby
        elif not self._is_out_of_reach(self.repo, by_hf.commit):
            # The saved listing would vouch for the files under any name that the user gives.
            return Origin("user", self.repo, by_hf.commit)
        return by_hf

    def _is_out_of_reach(self, repo: RepoId, commit: str) -> bool:
        try:
            self.session.catalog.listing(repo, commit)
        except Fault:
            return self.session.catalog.unavailable is not None
        return False

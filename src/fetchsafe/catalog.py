"""The one answer to: which commit, which files, and from which sources."""

import contextlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from fetchsafe.core.errors import AccessError, ListingError, NotFoundError
from fetchsafe.core.faults import PATIENCE, Fault
from fetchsafe.core.model import Manifest, RepoId, is_hash
from fetchsafe.names.paths import STATE_FOLDER
from fetchsafe.runtime.monitor import Monitor
from fetchsafe.runtime.settings import Settings
from fetchsafe.stores import disk, hf_files
from fetchsafe.stores.hf_cache.layout import commit_in_ref, has_trace, repo_folder
from fetchsafe.stores.state.records import Record, recorded_commits, usable_record, usable_records

if TYPE_CHECKING:
    from fetchsafe.sources.hub import Hub
    from fetchsafe.sources.site import Client

# For a look at the Hub that the command can do without.
BRIEF_PATIENCE = 6.0
_NEWS_PATIENCE = 2.0
_OUT_OF_REACH = ("connection", "stalled", "certificate", "proxy")


@dataclass(frozen=True)
class Access:
    """How to ask for a commit's files."""

    ref: str
    """The commit, or its branch at an endpoint that refuses commits."""
    restricted: bool = False
    unavailable: Fault | None = None


@dataclass
class Found:
    manifest: Manifest
    access: Access
    endpoint: str | None = None
    masked: dict[str, int] = field(default_factory=dict)
    record: Record | None = None
    """The destination's own record of this commit, if it has been read."""


class Catalog:
    """Asks the endpoint, remembers its answers for one command, and stops asking when it is out of reach."""

    def __init__(self, settings: Settings, monitor: Monitor) -> None:
        self._settings, self._monitor = settings, monitor
        self._manifests: dict[tuple[RepoId, str], Manifest] = {}
        self.unavailable: Fault | None = None
        """Why the endpoint is not to be asked again in this call."""
        if settings.offline:
            hint = "run again without --offline, and with HF_HUB_OFFLINE unset"
            self.unavailable = Fault("offline", "working offline", hint=hint, final=True)

    @cached_property
    def client(self) -> "Client":
        from fetchsafe.sources.site import Client

        return Client()

    @cached_property
    def hub(self) -> "Hub":
        from fetchsafe.sources.hub import Hub
        from fetchsafe.sources.site import Site

        site = Site(self.client, self._settings.endpoint, self._settings.token)
        return Hub(site, self._monitor, self._settings.api_timeout)

    def close(self) -> None:
        if "client" in vars(self):
            self.client.close()

    def listing(self, repo: RepoId, revision: str, *, patient: bool = False) -> Manifest:
        """The endpoint's own, for the checking commands, which must not wait out a dead network for each repo.

        Raises Fault. `patient` is for a listing that the command cannot do without.
        """
        if known := self._manifests.get((repo, revision)):
            return known
        if self.unavailable:
            raise self.unavailable
        patience = PATIENCE if patient else BRIEF_PATIENCE
        try:
            listing = self.hub.listing(repo, self.hub.pin(repo, revision, patience), patience=patience)
            if listing.masked:
                raise self.hub.gated(repo)
        except Fault as fault:
            if fault.kind in _OUT_OF_REACH:
                self.unavailable = fault
            raise
        except ListingError as error:
            raise Fault(error.kind, error.message, hint=error.hint, final=True, error=ListingError) from None
        self._manifests[repo, revision] = self._manifests[repo, listing.manifest.commit] = listing.manifest
        return listing.manifest

    def head(self, repo: RepoId, revision: str) -> str | None:
        """The commit that a revision names now, if the endpoint says so quickly. Any thread may ask."""
        with contextlib.suppress(Fault, ListingError, AccessError):
            quiet = Catalog(self._settings, Monitor(None, self._monitor.stop))
            with contextlib.closing(quiet):
                return None if self.unavailable else quiet.hub.pin(repo, revision, _NEWS_PATIENCE).commit
        return None

    def has_commit(self, repo: RepoId, commit: str) -> bool | None:
        """By the cache or by the endpoint. None if neither can tell."""
        if (repo, commit) in self._manifests or has_trace(repo_folder(self._settings.cache_dir, repo), commit):
            return True
        try:
            return None if self.unavailable else self.hub.pin(repo, commit, BRIEF_PATIENCE).commit == commit
        except Fault as fault:
            if fault.kind in _OUT_OF_REACH:
                self.unavailable = fault
            return False if fault.kind == "no-revision" else None
        except ListingError:
            return None

    def can_fetch(self, obstacle: Fault | None) -> bool:
        """Mirrors may well answer where the endpoint does not, but not for a repo that it denies to us."""
        if obstacle is None:
            return True
        is_outage = (
            obstacle is self.unavailable or not obstacle.final or obstacle.kind in ("no-revision", "rate-limited")
        )
        return bool(self._settings.mirrors) and is_outage and not self._settings.offline

    def mirrors_for(self, repo: RepoId, access: Access) -> list[str]:
        if self._settings.mirrors and access.restricted:
            why = "is gated or private, and mirrors never get the token: its files come from the endpoint"
            self._monitor.say("info", f"{repo} {why}")
            return []
        return [mirror for mirror in self._settings.mirrors if mirror != self._settings.endpoint]

    def look_up(self, repo: RepoId, revision: str, folder: str | None, *, afresh: bool = False) -> Found:
        root = disk.long_path(folder) if folder else repo_folder(self._settings.cache_dir, repo)
        state = disk.under(root, STATE_FOLDER)
        fault = self.unavailable
        if fault is None:
            # With a copy that may be whole, a Hub that is down is not worth a long wait.
            is_brief = not afresh and bool(recorded_commits(state))
            try:
                return self._from_hub(
                    repo, revision, None if afresh else state, BRIEF_PATIENCE if is_brief else PATIENCE
                )
            except Fault as caught:
                if caught.error in (AccessError, NotFoundError) or afresh:
                    raise
                fault = caught
            found = self._from_disk(repo, revision, state if folder else None, fault)
            if is_brief and not fault.final and not (found and _was_finished(state, found.manifest.commit)):
                try:
                    return self._from_hub(repo, revision, state, PATIENCE - BRIEF_PATIENCE)
                except Fault as caught:
                    if caught.error in (AccessError, NotFoundError):
                        raise
                    fault = caught
        if found := self._from_disk(repo, revision, state if folder else None, fault):
            return found
        if self._settings.offline:
            raise NotFoundError(f"working offline, and no listing of {repo} at {revision!r} is on disk", fault.hint)
        raise fault

    def _from_hub(self, repo: RepoId, revision: str, state: str | None, patience: float) -> Found:
        hub = self.hub
        pin = hub.pin(repo, revision, patience)
        access = Access(pin.commit, pin.restricted)
        # A commit never changes, so the listing that this endpoint gave before still holds.
        record = usable_record(state, pin.commit) if state else None
        if record and record.endpoint == hub.site.base and record.manifest.whole:
            return Found(Manifest(repo, pin.commit, record.manifest.entries), access, hub.site.base, record=record)
        try:
            listing = hub.listing(repo, pin, patience=PATIENCE)
        except Fault as fault:
            if fault.error is not NotFoundError or is_hash(revision):
                raise
            # The commit has just been rewritten, or this endpoint knows branches only.
            pin = hub.pin(repo, revision, PATIENCE)
            listing = hub.listing(repo, pin, revision, PATIENCE)
            if hub.pin(repo, revision, PATIENCE).commit != pin.commit:
                raise
            access = Access(pin.commit, pin.restricted)
        return Found(listing.manifest, access, hub.site.base, listing.masked, record)

    def _from_disk(self, repo: RepoId, revision: str, folder_state: str | None, fault: Fault) -> Found | None:
        def fits(record: Record) -> bool:
            manifest = record.manifest
            return repo.is_same(manifest.repo) and manifest.whole and revision in (manifest.commit, *record.revisions)

        def found(manifest: Manifest, record: Record | None) -> Found:
            endpoint = record.endpoint if record else None
            return Found(manifest, Access(manifest.commit, unavailable=fault), endpoint)

        if folder_state and (record := next(filter(fits, usable_records(folder_state)), None)):
            return found(record.manifest, record)
        root = repo_folder(self._settings.cache_dir, repo)
        state = disk.under(root, STATE_FOLDER)
        commit = revision if is_hash(revision) else commit_in_ref(root, revision)
        if commit:
            if (record := usable_record(state, commit)) and record.manifest.whole:
                return found(record.manifest, record)
            if (entries := hf_files.usable_tree(root, commit)) is not None:
                return found(Manifest(repo, commit, entries), None)
        record = next(filter(fits, usable_records(state)), None)
        return found(record.manifest, record) if record else None


def _was_finished(state: str, commit: str) -> bool:
    record = usable_record(state, commit)
    return record is not None and not record.pending

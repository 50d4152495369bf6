"""The one answer to: which commit, which files, and from which sources.

The network stack is imported only once the endpoint is asked.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

from fetchsafe.core.errors import AccessError, ListingError, NotFoundError
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import Entry, Manifest, RepoId, is_hash
from fetchsafe.core.ranges import Span
from fetchsafe.names.paths import STATE_FOLDER
from fetchsafe.runtime.loop import in_thread
from fetchsafe.runtime.monitor import Monitor
from fetchsafe.runtime.settings import Settings
from fetchsafe.sources.protocols import ByteSource, Listing, Patience, Pin, Registry, Subset
from fetchsafe.sources.subsets import is_covered
from fetchsafe.stores import disk
from fetchsafe.stores.hf_cache.layout import repo_folder
from fetchsafe.stores.saved_listings import saved_listing, selected_earlier
from fetchsafe.stores.state.records import Record, recorded_commits, usable_record

if TYPE_CHECKING:
    from fetchsafe.sources.network import Network

_OUT_OF_REACH = ("connection", "stalled", "certificate", "proxy")
_MOST_NAMES = 2000
_SAMPLE_TRIES = 3


@dataclass(frozen=True)
class Access:
    """How to ask for a commit's files."""

    ref: str
    """The commit, or its branch at an endpoint that refuses commits."""
    restricted: bool = False
    unavailable: Fault | None = None
    branch: str | None = None
    """The revision that led to the commit."""
    source: str | None = None
    """The one place to ask, for files that did not come from the endpoint."""


@dataclass
class Found:
    """A listing to download by, and where it came from."""

    listing: Listing
    access: Access
    endpoint: str | None = None
    record: Record | None = None
    """The destination's own record of this commit, if it has been read."""
    was_hasty: bool = field(default=False, kw_only=True)
    """The listing is from the disk, and the endpoint might have answered with more patience."""

    @property
    def manifest(self) -> Manifest:
        return self.listing.manifest


class Catalog:
    """Asks the endpoint, remembers its answers for one command, and stops asking after a limit or an outage."""

    def __init__(self, settings: Settings, monitor: Monitor, network: "Network | None" = None) -> None:
        self._settings, self._monitor = settings, monitor
        self._network, self._owns_network = network, network is None
        self._patient = Patience(settings.tuning.api_patience)
        self._brief = Patience(settings.tuning.brief_patience, waits_out_limits=False)
        self._pins: dict[tuple[RepoId, str], Pin] = {}
        self._heads: dict[tuple[RepoId, str], str | None] = {}
        self._has_news = True
        self._may_wait = False
        self.manifests: dict[tuple[RepoId, str], Manifest] = {}
        self.unavailable: Fault | None = None
        """Why the endpoint is not to be asked again in this call."""
        if settings.offline:
            hint = "run again without --offline, and with HF_HUB_OFFLINE unset"
            self.unavailable = Fault("offline", "working offline", hint=hint, final=True)

    @property
    def network(self) -> "Network":
        if self._network is None:
            from fetchsafe.sources.network import Network

            self._network = Network()
        return self._network

    @cached_property
    def _registry(self) -> Registry:
        return self._registry_that_tells(self._monitor)

    def _registry_that_tells(self, monitor: Monitor) -> Registry:
        from fetchsafe.sources.kinds import kind_of

        endpoint = self._settings.endpoint
        return kind_of(endpoint).registry(self.network, endpoint, self._settings, monitor)

    def close(self) -> None:
        if self._network and self._owns_network:
            self._network.close()

    def refusal(self, *, patient: bool) -> Fault | None:
        """Why not to ask. A rate limit that was not waited out is no reason for one who cannot do without."""
        return None if patient and self._may_wait else self.unavailable

    async def listing(self, repo: RepoId, revision: str, patient: bool, branch: str | None) -> Manifest:
        """The endpoint's own whole listing. Raises Fault."""
        patience = self._patient if patient else self._brief
        try:
            pin = await self._pin(repo, revision, patience, branch)
            listing = (await self._list(repo, revision, pin, patience))[1]
            if listing.why_masked:
                raise listing.why_masked
        except Fault as fault:
            self._stop_asking_after(fault, patience)
            raise
        except ListingError as error:
            raise Fault(error.kind, error.message, hint=error.hint, final=True, error=ListingError) from None
        self.unavailable, self._may_wait = None, False
        self.manifests[repo, revision] = self.manifests[repo, listing.manifest.commit] = listing.manifest
        return listing.manifest

    async def head(self, repo: RepoId, revision: str) -> str | None:
        """The commit that a revision names now, if the endpoint says so quickly."""
        patience = self._brief._replace(seconds=self._settings.tuning.news_patience)
        try:
            if self._has_news and not self.unavailable:
                return (await self._registry_that_tells(Monitor(None)).pin(repo, revision, patience)).commit
        except Fault as fault:
            self._has_news = self._has_news and not _is_outage(fault)
        except (ListingError, AccessError):
            pass
        return None

    async def has_commit(self, repo: RepoId, commit: str) -> bool | None:
        """None if the endpoint cannot tell."""
        try:
            return (await self._pin(repo, commit, self._brief, None)).commit == commit
        except Fault as fault:
            self._stop_asking_after(fault, self._brief)
            return False if fault.kind == "no-revision" else None
        except ListingError:
            return None

    async def history(self, repo: RepoId, branch: str) -> list[str]:
        try:
            return await self._registry.history(repo, branch, self._brief)
        except Fault as fault:
            self._stop_asking_after(fault, self._brief)
            return []

    async def samples(self, listing: Manifest, entry: Entry, spans: list[Span]) -> list[bytes] | None:
        """From the first source that serves them."""
        from fetchsafe.sources.samples import read_samples

        pin = self._pins.get((listing.repo, listing.commit))
        # Without a pin, nothing shows that mirrors may be asked about this repo.
        sources = self.sources(listing.repo, Access(pin.ref if pin else listing.commit, bool(pin and pin.restricted)))
        for handle in filter(None, (source.file(entry) for source in (sources if pin else sources[:1]))):
            for _ in range(_SAMPLE_TRIES):
                try:
                    return await read_samples(handle, spans, self._settings.api_timeout)
                except Fault as fault:
                    if fault.final or fault.slows_everyone or fault.kind == "stalled":
                        break
        return None

    async def is_restricted(self, repo: RepoId, commit: str, branch: str | None) -> bool:
        return (self._pins.get((repo, commit)) or await self._pin(repo, commit, self._patient, branch)).restricted

    def can_fetch(self, obstacle: Fault | None) -> bool:
        """Files have an allowance apart from the API's. Mirrors may answer too, but not for a repo that is denied."""
        if obstacle is None or obstacle.kind == "rate-limited":
            return True
        is_outage = obstacle is self.unavailable or not obstacle.final or obstacle.kind == "no-revision"
        return bool(self._settings.mirrors) and is_outage and not self._settings.offline

    def sources(self, repo: RepoId, access: Access) -> list[ByteSource]:
        """The endpoint first. It alone gets the token."""
        from fetchsafe.sources.kinds import kind_of

        if access.source:
            return [kind_of(access.source).byte_source(self.network, access.source, repo, access.ref, None)]
        settings = self._settings
        mirrors = [mirror for mirror in settings.mirrors if mirror != settings.endpoint]
        if mirrors and access.restricted:
            why = "is gated or private, and mirrors never get the token: its files come from the endpoint"
            self._monitor.say_once("info", f"{repo} {why}")
            mirrors = []
        addresses = [(settings.endpoint, settings), *((mirror, None) for mirror in mirrors)]
        return [kind_of(at).byte_source(self.network, at, repo, access.ref, token_from) for at, token_from in addresses]

    async def look_up(
        self,
        repo: RepoId,
        revision: str,
        folder: str | None,
        subset: Subset | None = None,
        *,
        afresh: bool = False,
        patient: bool = False,
    ) -> Found:
        """For a download: from the endpoint, or failing that from the disk. `afresh` uses nothing from the disk."""
        root = disk.long_path(folder) if folder else repo_folder(self._settings.cache_dir, repo)
        state = disk.under(root, STATE_FOLDER)
        fault, was_hasty = self.unavailable, False
        if fault is None:
            # With a copy that may be whole, a Hub that is down is not worth a long wait.
            was_hasty = not (afresh or patient) and bool(await in_thread(partial(recorded_commits, state)))
            try:
                pin = await self._registry.pin(repo, revision, self._brief if was_hasty else self._patient)
                was_hasty = False
                if not afresh and (found := await self._recorded(repo, revision, pin, state, subset)):
                    return found
                if subset and folder:
                    # What the folder holds must be listed too, or it would look as if the repo had dropped it.
                    names = subset.names | await in_thread(partial(selected_earlier, state, repo))
                    subset = replace(subset, names=names)
                subset = subset if subset and len(subset.names) <= _MOST_NAMES else None
                pin, listing = await self._list(repo, revision, pin, self._patient, subset, afresh=afresh)
                return Found(listing, Access(pin.commit, pin.restricted, branch=revision), self._registry.name)
            except Fault as caught:
                if caught.error in (AccessError, NotFoundError) or afresh:
                    raise
                fault, was_hasty = caught, was_hasty and not caught.final
        cache_dir, is_enough = self._settings.cache_dir, partial(_is_enough, subset)
        if record := await in_thread(partial(saved_listing, cache_dir, folder and state, repo, revision, is_enough)):
            access = Access(record.manifest.commit, unavailable=fault, branch=revision)
            return Found(Listing(record.manifest, record.folders), access, record.endpoint, was_hasty=was_hasty)
        if was_hasty:
            return await self.look_up(repo, revision, folder, subset, patient=True)
        if self._settings.offline:
            raise NotFoundError(f"working offline, and no listing of {repo} at {revision!r} is on disk", fault.hint)
        raise fault

    async def _recorded(self, repo: RepoId, revision: str, pin: Pin, state: str, subset: Subset | None) -> Found | None:
        """A commit never changes, so the listing that this endpoint gave before still holds."""
        record = await in_thread(partial(usable_record, state, pin.commit))
        if not (record and record.endpoint == self._registry.name and _is_enough(subset, record)):
            return None
        listing = Listing(replace(record.manifest, repo=repo), record.folders)
        return Found(listing, Access(pin.commit, pin.restricted, branch=revision), record.endpoint, record)

    async def _pin(self, repo: RepoId, revision: str, patience: Patience, branch: str | None) -> Pin:
        """At an endpoint that serves only branches, a commit is found by the branch that is at it."""
        try:
            pin = await self._registry.pin(repo, revision, patience)
        except Fault as fault:
            if fault.kind != "no-revision" or not is_hash(revision):
                raise
            for name in branches_to_try(branch):
                if (repo, name) not in self._heads:
                    self._heads[repo, name] = await self.head(repo, name)
                if self._heads[repo, name] == revision:
                    pin = replace(await self._registry.pin(repo, name, patience), ref=name)
                    if pin.commit == revision:
                        break
            else:
                raise
        self._pins[repo, pin.commit] = replace(pin, some_files=())
        return pin

    async def _list(
        self,
        repo: RepoId,
        revision: str,
        pin: Pin,
        patience: Patience,
        subset: Subset | None = None,
        *,
        afresh: bool = False,
    ) -> tuple[Pin, Listing]:
        registry, network = self._registry, self.network
        key = registry.name, self._settings.given_token, repo, pin.commit
        async with network.listing_locks[key]:
            if not afresh and (kept := network.kept_listing(key)):
                return pin, kept
            try:
                listing = await registry.listing(repo, pin, patience, subset)
            except Fault as fault:
                if fault.error is not NotFoundError or is_hash(revision):
                    raise
                # The commit has just been rewritten, or this endpoint knows branches only.
                pin = replace(await registry.pin(repo, revision, patience), ref=revision)
                listing = await registry.listing(repo, pin, patience, subset)
            if pin.ref != pin.commit and (await registry.pin(repo, pin.ref, patience)).commit != pin.commit:
                detail, hint = f"{pin.ref!r} of {repo} moved while it was listed", "run the same command again"
                raise Fault("no-revision", detail, hint=hint, final=True, error=NotFoundError)
            if listing.manifest.whole:
                network.keep_listing((*key[:-1], pin.commit), listing)
        return pin, listing

    def _stop_asking_after(self, fault: Fault, patience: Patience) -> None:
        if _is_outage(fault):
            if not self.unavailable:
                self._monitor.say("warning", f"{fault.detail}; going on without the endpoint")
            self.unavailable = fault
            self._may_wait = fault.kind == "rate-limited" and not (fault.final or patience.waits_out_limits)


def branches_to_try(branch: str | None) -> Sequence[str]:
    return ["main"] if branch is None else [] if is_hash(branch) else [branch]


def _is_outage(fault: Fault) -> bool:
    return not fault.final or fault.kind in (*_OUT_OF_REACH, "rate-limited")


def _is_enough(subset: Subset | None, record: Record) -> bool:
    return record.manifest.whole or is_covered(subset, record.manifest.entries, record.folders)

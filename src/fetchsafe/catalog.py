"""The one answer to: which commit, which files, and from which sources.

The network stack is imported only once the endpoint is asked.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

from fetchsafe.core.errors import AccessError, FetchsafeError, ListingError, NotFoundError
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import HUB_REGISTRY, REGISTRIES, Entry, FileList, RepoId, is_file_list_pin, is_hash
from fetchsafe.core.ranges import Span
from fetchsafe.names.paths import STATE_FOLDER
from fetchsafe.names.privacy import may_hear
from fetchsafe.names.reference import parse_reference
from fetchsafe.runtime.loop import in_thread
from fetchsafe.runtime.monitor import Monitor
from fetchsafe.runtime.settings import Settings
from fetchsafe.sources.protocols import (
    ByteSource,
    FileListReply,
    Matched,
    Patience,
    Pin,
    Registry,
    Reply,
    Silences,
    Subset,
    is_covered,
)
from fetchsafe.stores import disk
from fetchsafe.stores.hf_cache.layout import repo_folder
from fetchsafe.stores.modelscope.layout import folder_for
from fetchsafe.stores.saved_file_lists import files_at_ref, saved_file_list, selected_earlier
from fetchsafe.stores.state.records import Record, recorded_commits, usable_record

if TYPE_CHECKING:
    from fetchsafe.sources.site import Network

_OUT_OF_REACH = ("connection", "stalled", "certificate", "proxy")
_GO_ONLINE = "run again without --offline or HF_HUB_OFFLINE"
_FILL_THE_MIRROR = "the mirror has no good copy of that: download it on a machine with a network, and copy it over"
_BRING_A_LOCK = "use the lock command on a machine with a network, copy its lock file over, and name it with --lock"
_MOST_NAMES = 2000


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
    """A file list to download by, and where it came from."""

    listed: FileListReply
    access: Access
    endpoint: str | None = None
    record: Record | None = None
    """The destination's own record of this commit, if it has been read."""
    was_hasty: bool = field(default=False, kw_only=True)
    """The file list is from the disk, and the endpoint might have answered with more patience."""

    @property
    def file_list(self) -> FileList:
        return self.listed.file_list


@dataclass
class _Reach:
    """How one registry has answered in this call."""

    unavailable: Fault | None
    may_wait: bool = False
    has_news: bool = True


@dataclass(frozen=True)
class _Withheld:
    """Stands in for a source that may not hear the repo's name."""

    why: Fault
    name: str = "the endpoint"
    has_answered: bool = True

    def file(self, entry: Entry) -> "_Withheld":
        return self

    async def open(self, span: Span | None, silences: Silences) -> Reply:
        raise self.why


class Catalog:
    """Asks each repo's registry, remembers its answers for one command, and stops asking after a limit or an outage.

    It tells a repo's name only to servers that may hear it. A saved origin can forbid a request, and never directs one.
    """

    def __init__(self, settings: Settings, monitor: Monitor, network: "Network | None" = None) -> None:
        self._settings, self._monitor = settings, monitor
        self._network, self._owns_network = network, network is None
        self._patient = Patience(settings.tuning.api_patience)
        self._brief = Patience(settings.tuning.brief_patience, waits_out_limits=False)
        self._pins: dict[tuple[RepoId, str], Pin] = {}
        self._heads: dict[tuple[RepoId, str], str | None] = {}
        self._registries: dict[str, Registry] = {}
        self._matched: dict[tuple[RepoId, str], ByteSource | None] = {}
        self._origins: dict[str, dict[str, bool]] = {}
        """By a repo's name in lower case: the endpoints that have listed it, and whether it is private there."""
        self._named: set[str] = set()
        self.file_lists: dict[tuple[RepoId, str], FileList] = {}
        hint = _FILL_THE_MIRROR if settings.mirror_folders else _GO_ONLINE
        offline = Fault("offline", "working offline", hint=hint, final=True) if settings.offline else None
        self._reach: dict[str, _Reach] = defaultdict(partial(_Reach, offline))

    @property
    def unavailable(self) -> Fault | None:
        """Why the Hub's endpoint is not to be asked again in this call."""
        return self._reach[HUB_REGISTRY].unavailable

    def unavailable_for(self, repo: RepoId | None) -> Fault | None:
        """One registry's outage says nothing of another."""
        return (self._withheld(repo) or self._reach[repo.registry].unavailable) if repo else self.unavailable

    def note_origin(self, file_list: FileList) -> None:
        """Call this with each file list from a record or a lock, before asking about its repo. Any thread may."""
        if file_list.endpoint:
            name = str(file_list.repo).lower()
            known = self._origins.get(name, {})
            self._origins[name] = known | {
                file_list.endpoint: file_list.private or known.get(file_list.endpoint, False)
            }

    def note_named(self, repo: RepoId) -> None:
        """The user has named this repo as one to ask the endpoint about. That says nothing of mirrors."""
        self._named.add(str(repo).lower())

    async def ask_origin(self, repo: RepoId, revision: str) -> tuple[str, bool]:
        """The endpoint, and whether a repo that the user has named is private there."""
        self.note_named(repo)
        pin = await self._pin(repo, revision, self._patient, None)
        return self._registry(repo).name, pin.private

    def _may_hear(self, address: str, repo: RepoId) -> bool:
        origins = self._origins.get(str(repo).lower(), {}).items()
        return any(may_hear(_url_of(address), endpoint=endpoint, private=private) for endpoint, private in origins)

    def _withheld(self, repo: RepoId) -> Fault | None:
        """Why the endpoint may not be asked about this repo. One of unknown origin is taken to be the endpoint's."""
        name = str(repo).lower()
        if self._settings.offline or name in self._named or name not in self._origins:
            return None
        if self._may_hear(self._address(repo), repo):
            return None
        detail = f"{repo} came from {min(self._origins[name])[:200]} and may be private, so no other endpoint is asked"
        hint = (
            "use the endpoint that it came from, if you trust it; "
            "if the name is no secret, give it to the lock command to renew a lock, or to the get command for a copy"
        )
        return Fault("other-endpoint", detail, hint=hint, final=True, error=AccessError)

    def _heard(self, repo: RepoId, pin: Pin) -> None:
        """What the endpoint says now counts for more than what it said to an earlier command."""
        name = str(repo).lower()
        self._origins[name] = self._origins.get(name, {}) | {self._registry(repo).name: pin.private}

    def _with_origin(self, listed: FileListReply, repo: RepoId, pin: Pin) -> FileListReply:
        file_list = replace(listed.file_list, endpoint=self._registry(repo).name, private=pin.private)
        return replace(listed, file_list=file_list)

    @property
    def network(self) -> "Network":
        if self._network is None:
            from fetchsafe.sources.site import Network

            self._network = Network()
        return self._network

    def _address(self, repo: RepoId) -> str:
        return self._settings.endpoint if repo.is_on_hub else f"{repo.registry}://"

    def _registry(self, repo: RepoId) -> Registry:
        if withheld := self._withheld(repo):
            raise withheld
        if repo.registry not in self._registries:
            self._registries[repo.registry] = self._registry_that_tells(repo, self._monitor)
        return self._registries[repo.registry]

    def _registry_that_tells(self, repo: RepoId, monitor: Monitor) -> Registry:
        from fetchsafe.sources.kinds import kind_of

        endpoint = self._address(repo)
        return kind_of(endpoint).registry(self.network, endpoint, self._settings, monitor)

    def close(self) -> None:
        if self._network and self._owns_network:
            self._network.close()

    def refusal(self, repo: RepoId, *, patient: bool) -> Fault | None:
        """Why not to ask. A rate limit that was not waited out is no reason for one who cannot do without."""
        return self._withheld(repo) if patient and self._reach[repo.registry].may_wait else self.unavailable_for(repo)

    async def file_list(
        self, repo: RepoId, revision: str, patient: bool, branch: str | None, names: Sequence[str] = ()
    ) -> FileList:
        """The endpoint's own file list: the whole, unless `names` are enough and that saves calls. Raises Fault."""
        patience = self._patient if patient else self._brief
        subset = Subset(frozenset(names)) if 0 < len(names) <= _MOST_NAMES else None
        try:
            pin = await self._pin(repo, revision, patience, branch)
            listed = (await self._list(repo, revision, pin, patience, subset))[1]
            if listed.why_masked and not listed.file_list.undigested:
                raise listed.why_masked
        except Fault as fault:
            self._stop_asking_after(repo, fault, patience)
            raise
        except ListingError as error:
            raise Fault(error.kind, error.message, hint=error.hint, final=True, error=ListingError) from None
        self._reach[repo.registry] = _Reach(None, has_news=self._reach[repo.registry].has_news)
        if listed.file_list.whole or not subset:
            self.file_lists[repo, revision] = self.file_lists[repo, listed.file_list.commit] = listed.file_list
        return listed.file_list

    async def head(self, repo: RepoId, revision: str) -> str | None:
        """The commit that a revision names now, if the endpoint says so quickly."""
        patience = self._brief._replace(seconds=self._settings.tuning.news_patience)
        reach = self._reach[repo.registry]
        try:
            if reach.has_news and not self.unavailable_for(repo):
                return (await self._registry_that_tells(repo, Monitor(None)).pin(repo, revision, patience)).commit
        except Fault as fault:
            reach.has_news = reach.has_news and not _is_outage(fault)
        except (ListingError, AccessError):
            pass
        return None

    async def has_commit(self, repo: RepoId, commit: str) -> bool | None:
        """None if the endpoint cannot tell."""
        try:
            return (await self._pin(repo, commit, self._brief, None)).commit == commit
        except Fault as fault:
            self._stop_asking_after(repo, fault, self._brief)
            return False if fault.kind == "no-revision" else None
        except ListingError:
            return None

    async def history(self, repo: RepoId, branch: str) -> list[str]:
        try:
            return await self._registry(repo).history(repo, branch, self._brief)
        except Fault as fault:
            self._stop_asking_after(repo, fault, self._brief)
            return []

    async def bars_mirrors(self, repo: RepoId, commit: str, branch: str | None) -> bool:
        """Whether the repo is gated or private. That costs a request, so it is asked only if there are mirrors."""
        if not (self._settings.mirrors and repo.is_on_hub) or self._withheld(repo):
            return False
        return (self._pins.get((repo, commit)) or await self._pin(repo, commit, self._patient, branch)).restricted

    def can_fetch(self, obstacle: Fault | None) -> bool:
        """Files have an allowance apart from the API's. Mirrors may answer too, but not for a repo that is denied."""
        if obstacle is None or obstacle.kind == "rate-limited":
            return True
        stopped_asking = any(obstacle is reach.unavailable for reach in list(self._reach.values()))
        is_outage = stopped_asking or not obstacle.final or obstacle.kind == "no-revision"
        return bool(self._settings.mirrors) and is_outage and not self._settings.offline

    async def sources(self, repo: RepoId, access: Access) -> list[ByteSource]:
        """The repo's registry first. A token goes to its own registry alone."""
        from fetchsafe.sources.kinds import kind_of

        if access.source:
            return [kind_of(access.source).byte_source(self.network, access.source, repo, access.ref, None)]
        if withheld := self._withheld(repo):
            return [_Withheld(withheld)]
        sources = [await self._own_source(repo, access)]
        for mirror in self._mirrors(repo, access):
            if not _is_registry(mirror):
                sources.append(kind_of(mirror).byte_source(self.network, mirror, repo, access.ref, None))
            elif not self._settings.offline and (matched := await self._other_registry(repo, mirror)):
                sources.append(matched)
        return sources

    def _mirrors(self, repo: RepoId, access: Access) -> list[str]:
        """One that names a repo of its own serves any. The others are asked by this repo's name."""
        mirrors = [mirror for mirror in self._settings.mirrors if mirror != self._settings.endpoint]
        named = [mirror for mirror in mirrors if _is_registry(mirror) and not mirror.endswith("://")]
        if not repo.is_on_hub:
            return named
        usable = [mirror for mirror in mirrors if mirror in named or self._may_hear(mirror, repo)]
        if mirrors and access.restricted and not named:
            why = "is gated or private, and mirrors never get the token: its files come from the endpoint"
            self._monitor.say_once("info", f"{repo} {why}")
        elif usable != mirrors and not self._settings.offline:
            why = (
                "is private, is from an in-house endpoint, or is not known to be public: mirrors are not told its name"
            )
            self._monitor.say_once("info", f"{repo} {why}")
        return named if access.restricted else usable

    def _files_at(self, repo: RepoId, ref: str) -> ByteSource:
        from fetchsafe.sources.kinds import kind_of

        address = self._address(repo)
        return kind_of(address).byte_source(self.network, address, repo, ref, self._settings)

    async def _own_source(self, repo: RepoId, access: Access) -> ByteSource:
        """A pin that is only a file list cannot be asked for. Its branch has the files that are unchanged since."""
        ref = pin.ref if is_file_list_pin(access.ref) and (pin := self._pins.get((repo, access.ref))) else access.ref
        if is_file_list_pin(ref) and not access.unavailable:
            return await self._by_digest(
                repo, access.branch or repo.default_branch, self._registry(repo), self._patient
            )
        return self._files_at(repo, ref)

    async def _by_digest(self, repo: RepoId, revision: str, registry: Registry, patience: Patience) -> ByteSource:
        pin = await registry.pin(repo, revision, patience)
        return Matched(self._files_at(repo, pin.ref), (await registry.file_list(repo, pin, patience)).file_list)

    async def _other_registry(self, repo: RepoId, mirror: str) -> ByteSource | None:
        """None, and a line that says why, if it cannot be listed."""
        if (repo, mirror) not in self._matched:
            source = None
            try:
                text = mirror + repo.url_path if mirror.endswith("://") else mirror
                other = parse_reference(text, "")
                registry = self._registry_that_tells(other.repo, Monitor(None))
                source = await self._by_digest(
                    other.repo, other.revision or other.repo.default_branch, registry, self._brief
                )
            except (Fault, FetchsafeError) as error:
                is_absent = isinstance(error, Fault) and error.kind == "no-repo" and mirror.endswith("://")
                why = error.detail if isinstance(error, Fault) else error.message
                self._monitor.say_once("info" if is_absent else "warning", f"going on without the mirror {text}: {why}")
            self._matched[repo, mirror] = source
        return self._matched[repo, mirror]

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
        self.note_named(repo)
        folder = folder or own_folder(self._settings, repo, revision)
        root = disk.long_path(folder) if folder else repo_folder(self._settings.cache_dir, repo)
        state = disk.under(root, STATE_FOLDER)
        fault, was_hasty, asked = self.unavailable_for(repo), False, subset
        if fault is None:
            # With a copy that may be whole, a Hub that is down is not worth a long wait.
            was_hasty = not (afresh or patient) and bool(await in_thread(partial(recorded_commits, state)))
            try:
                pin = await self._registry(repo).pin(repo, revision, self._brief if was_hasty else self._patient)
                was_hasty = False
                self._heard(repo, pin)
                if is_file_list_pin(pin.commit):
                    self._pins[repo, pin.commit] = pin
                if subset and not folder:
                    # Whether the ref may move depends on what has become of the files that it leads to now.
                    at_ref = await in_thread(partial(files_at_ref, root, revision, pin.commit))
                    subset = replace(subset, names=subset.names.union(at_ref))
                if not afresh and (found := await self._recorded(repo, revision, pin, state, subset)):
                    return found
                if subset and folder:
                    # What the folder holds must be listed too, or it would look as if the repo had dropped it.
                    names = subset.names | await in_thread(partial(selected_earlier, state, repo))
                    subset = replace(subset, names=names)
                subset = subset if subset and len(subset.names) <= _MOST_NAMES else None
                pin, listed = await self._list(repo, revision, pin, self._patient, subset, afresh=afresh)
                return Found(listed, Access(pin.commit, pin.restricted, branch=revision), self._registry(repo).name)
            except Fault as caught:
                if caught.error in (AccessError, NotFoundError) or afresh:
                    raise
                fault, was_hasty = caught, was_hasty and not caught.final
        cache_dir, is_enough = self._settings.cache_dir, partial(_is_enough, asked)
        if record := await in_thread(partial(saved_file_list, cache_dir, folder and state, repo, revision, is_enough)):
            self.note_origin(record.file_list)
            access = Access(record.file_list.commit, unavailable=fault, branch=revision)
            return Found(FileListReply(record.file_list, record.folders), access, record.endpoint, was_hasty=was_hasty)
        if was_hasty:
            return await self.look_up(repo, revision, folder, asked, patient=True)
        if self._settings.offline:
            hint = _BRING_A_LOCK if self._settings.mirror_folders else fault.hint
            raise NotFoundError(f"working offline, and no file list of {repo} at {revision!r} is on disk", hint)
        raise fault

    async def _recorded(self, repo: RepoId, revision: str, pin: Pin, state: str, subset: Subset | None) -> Found | None:
        """A commit never changes, so the file list that this endpoint gave before still holds."""
        record = await in_thread(partial(usable_record, state, pin.commit))
        if not (record and record.endpoint == self._registry(repo).name and _is_enough(subset, record)):
            return None
        listed = self._with_origin(FileListReply(replace(record.file_list, repo=repo), record.folders), repo, pin)
        return Found(listed, Access(pin.commit, pin.restricted, branch=revision), record.endpoint, record)

    async def _pin(self, repo: RepoId, revision: str, patience: Patience, branch: str | None) -> Pin:
        """At an endpoint that serves only branches, a commit is found by the branch that is at it."""
        try:
            pin = await self._registry(repo).pin(repo, revision, patience)
        except Fault as fault:
            if fault.kind != "no-revision" or not is_hash(revision):
                raise
            for name in branches_to_try(repo, branch):
                if (repo, name) not in self._heads:
                    self._heads[repo, name] = await self.head(repo, name)
                if self._heads[repo, name] == revision:
                    pin = replace(await self._registry(repo).pin(repo, name, patience), ref=name)
                    if pin.commit == revision:
                        break
            else:
                raise
        self._pins[repo, pin.commit] = replace(pin, some_files=())
        self._heard(repo, pin)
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
    ) -> tuple[Pin, FileListReply]:
        registry, network = self._registry(repo), self.network
        key = registry.name, self._settings.given_token, repo, pin.commit
        async with network.file_list_locks[key]:
            if not afresh and (kept := network.kept_file_list(key)):
                return pin, self._with_origin(kept, repo, pin)
            try:
                listed = await registry.file_list(repo, pin, patience, subset)
            except Fault as fault:
                if fault.error is not NotFoundError or is_hash(revision):
                    raise
                # The commit has just been rewritten, or this endpoint knows branches only.
                pin = replace(await registry.pin(repo, revision, patience), ref=revision)
                listed = await registry.file_list(repo, pin, patience, subset)
            if pin.ref != pin.commit and (await registry.pin(repo, pin.ref, patience)).commit != pin.commit:
                detail, hint = f"{pin.ref!r} of {repo} moved while it was listed", "run the same command again"
                raise Fault("no-revision", detail, hint=hint, final=True, error=NotFoundError)
            if listed.file_list.whole:
                network.keep_file_list((*key[:-1], pin.commit), listed)
        return pin, self._with_origin(listed, repo, pin)

    def _stop_asking_after(self, repo: RepoId, fault: Fault, patience: Patience) -> None:
        reach = self._reach[repo.registry]
        if _is_outage(fault):
            if not reach.unavailable:
                who = "the endpoint" if repo.is_on_hub else "ModelScope"
                self._monitor.say("warning", f"{fault.detail}; going on without {who}")
            reach.unavailable = fault
            reach.may_wait = fault.kind == "rate-limited" and not (fault.final or patience.waits_out_limits)


def own_folder(settings: Settings, repo: RepoId, revision: str) -> str | None:
    """Where a repo goes if no folder is named. None is hf's cache."""
    return None if repo.is_on_hub else folder_for(settings, repo, revision)


def branches_to_try(repo: RepoId, branch: str | None) -> Sequence[str]:
    return [repo.default_branch] if branch is None else [] if is_hash(branch) else [branch]


def _is_registry(mirror: str) -> bool:
    return mirror.partition("://")[0] in REGISTRIES


def _url_of(address: str) -> str:
    if not _is_registry(address):
        return address
    from fetchsafe.sources.modelscope import endpoint_of

    return endpoint_of(address)


def _is_outage(fault: Fault) -> bool:
    return not fault.final or fault.kind in (*_OUT_OF_REACH, "rate-limited")


def _is_enough(subset: Subset | None, record: Record) -> bool:
    return record.file_list.whole or is_covered(subset, record.file_list.entries, record.folders)

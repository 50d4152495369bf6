"""The one answer to: which commit, which files, and from which sources.

A download calls `Catalog.look_up` for a file list, and then `Catalog.sources` for places that have the bytes. A check
calls `file_list`, `head`, `has_commit` and `history`, which block, and so are for any thread but the loop's.
The loop is started, and the network stack imported, only once a registry is asked.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from fetchsafe.core.errors import AccessError, FetchsafeError, ListingError, NotFoundError
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import Entry, FileList, RepoId, is_file_list_pin, is_hash
from fetchsafe.core.ranges import Span
from fetchsafe.core.registries import HUB_REGISTRY, REGISTRIES
from fetchsafe.names.paths import STATE_FOLDER
from fetchsafe.names.privacy import may_hear
from fetchsafe.names.reference import parse_reference
from fetchsafe.runtime.loop import Loop, in_thread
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
    kind_of,
)
from fetchsafe.stores import disk
from fetchsafe.stores.hf_cache.layout import has_trace, repo_folder
from fetchsafe.stores.kinds import own_folder
from fetchsafe.stores.saved_file_lists import files_at_ref, saved_file_list, selected_earlier
from fetchsafe.stores.scan import Origin
from fetchsafe.stores.state.records import Record, recorded_commits, usable_record

if TYPE_CHECKING:
    from fetchsafe.sources.site import Network

_OUT_OF_REACH = ("connection", "stalled", "certificate", "proxy")
_GO_ONLINE = "run again without --offline or HF_HUB_OFFLINE"
_FILL_THE_MIRROR = "the mirror has no good copy of that: download it on a machine with a network, and copy it over"
_BRING_A_LOCK = "use the lock command on a machine with a network, copy its lock file over, and name it with --lock"
_MOST_NAMES = 2000
_ASKED_AT_ONCE = 8


@dataclass(frozen=True)
class Access:
    """What `Catalog.sources` needs to know to ask for a commit's files."""

    ref: str
    """The commit, or its branch at an endpoint that refuses commits."""
    restricted: bool = False
    """The repo is gated or private, so no mirror is asked for it."""
    unavailable: Fault | None = None
    """Why the registry could not be asked, if the file list had to come from the disk."""
    branch: str | None = None
    """The revision that led to the commit."""
    source: str | None = None
    """The one place to ask, for files that did not come from the endpoint."""


@dataclass
class Found:
    """The result of `Catalog.look_up`: a file list to download by, and where it came from."""

    listed: FileListReply
    access: Access
    endpoint: str | None = None
    record: Record | None = None
    """The destination's own record of this commit, if it has been read."""
    gave_up_early: bool = field(default=False, kw_only=True)
    """The endpoint was given only a few seconds, and the file list is from the disk.

    A caller that turns out to need bytes should look up again with `patient=True`.
    """
    renamed_to: str | None = field(default=None, kw_only=True)
    """The repo's present id, if it was asked for by a former one."""

    @property
    def file_list(self) -> FileList:
        return self.listed.file_list


class Tip(NamedTuple):
    """Where a named revision is now."""

    commit: str
    is_tag: bool = False
    renamed_to: str | None = None


@dataclass
class _RegistryStatus:
    """Whether a registry is still worth asking during this command."""

    unavailable: Fault | None
    """The outage or rate limit after which it is no longer asked."""
    limit_can_be_waited_out: bool = False
    """`unavailable` is a rate limit that the caller who met it chose not to wait for."""
    answers_quickly: bool = True
    """False once `Catalog.ask_head` has failed, so that it does not cost its timeout for every repo."""


class _Origins:
    """Where each repo is known to have come from, which decides the servers that may be told its name.

    A saved origin can forbid a request, and never directs one. Names are compared in lower case.
    """

    def __init__(self) -> None:
        self._is_private_at: dict[str, dict[str, bool]] = {}
        self._named_by_user: set[str] = set()

    def note(self, repo: RepoId, endpoint: str, *, private: bool, is_current: bool) -> None:
        """What an endpoint says now replaces what it said before. Of two saved answers, "private" wins."""
        known = self._is_private_at.get(name := str(repo).lower(), {})
        self._is_private_at[name] = known | {endpoint: private or (not is_current and known.get(endpoint, False))}

    def note_named(self, repo: RepoId) -> None:
        self._named_by_user.add(str(repo).lower())

    def may_tell(self, address: str, repo: RepoId) -> bool:
        origins = self._is_private_at.get(str(repo).lower(), {}).items()
        return any(may_hear(_url_of(address), endpoint=endpoint, private=private) for endpoint, private in origins)

    def objection(self, address: str, repo: RepoId) -> Fault | None:
        """Why the registry at `address` may not be asked. A repo of unknown origin is taken to be that registry's."""
        name = str(repo).lower()
        if name in self._named_by_user or name not in self._is_private_at or self.may_tell(address, repo):
            return None
        origin = min(self._is_private_at[name])[:200]
        detail = f"{repo} came from {origin} and may be private, so no other endpoint is asked"
        hint = (
            "use the endpoint that it came from, if you trust it; "
            "if the name is no secret, give it to the lock command to renew a lock, or to the get command for a copy"
        )
        return Fault("other-endpoint", detail, hint=hint, final=True, error=AccessError)


@dataclass(frozen=True)
class _ForbiddenSource:
    """Stands in for a source that may not be told the repo's name. Every request fails with the reason."""

    why: Fault
    name: str = "the endpoint"
    has_answered: bool = True

    def file(self, entry: Entry) -> "_ForbiddenSource":
        return self

    async def open(self, span: Span | None, silences: Silences) -> Reply:
        raise self.why


class Catalog:
    """Asks each repo's registry, remembers its answers for one command, and stops asking after a limit or an outage."""

    def __init__(self, settings: Settings, monitor: Monitor, loop: Loop, network: "Network | None" = None) -> None:
        self._settings, self._monitor, self._loop = settings, monitor, loop
        self._network, self._owns_network = network, network is None
        self._patient = Patience(settings.tuning.api_patience)
        self._brief = Patience(settings.tuning.brief_patience, waits_out_limits=False)
        self._pins: dict[tuple[RepoId, str], Pin] = {}
        self._heads: dict[tuple[RepoId, str], str | None] = {}
        self._tips: dict[tuple[RepoId, str], Pin] = {}
        self._registries: dict[str, Registry] = {}
        self._other_registries: dict[tuple[RepoId, str], ByteSource | None] = {}
        self._origins = _Origins()
        self._file_lists: dict[tuple[RepoId, str], FileList] = {}
        hint = _FILL_THE_MIRROR if settings.mirror_folders else _GO_ONLINE
        offline = Fault("offline", "working offline", hint=hint, final=True) if settings.offline else None
        self._status: dict[str, _RegistryStatus] = defaultdict(partial(_RegistryStatus, offline))

    @property
    def network(self) -> "Network":
        if self._network is None:
            from fetchsafe.sources.site import Network

            self._network = Network()
        return self._network

    def close(self) -> None:
        if self._network and self._owns_network:
            self._network.close()

    # The file list for a download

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
        """The file list for a download: from the endpoint, or failing that from the disk.

        `afresh` uses nothing from the disk. `patient` waits for the endpoint even if the disk has a file list.
        """
        self.note_named(repo)
        folder = folder or own_folder(self._settings, repo, revision)
        root = disk.long_path(folder) if folder else repo_folder(self._settings.cache_dir, repo)
        state = disk.under(root, STATE_FOLDER)
        fault, is_brief = self.unavailable_for(repo), False
        if fault is None:
            # With a copy that may be whole, a Hub that is down is not worth a long wait.
            is_brief = not (afresh or patient) and bool(await in_thread(partial(recorded_commits, state)))
            try:
                pin = await self._registry(repo).pin(repo, revision, self._brief if is_brief else self._patient)
                is_brief = False
                found = await self._look_up_commit(
                    repo, revision, pin, root, subset, is_cache=not folder, afresh=afresh
                )
                return replace(found, renamed_to=pin.renamed_to)
            except Fault as caught:
                if caught.error in (AccessError, NotFoundError) or afresh:
                    raise
                fault, is_brief = caught, is_brief and not caught.final
        cache_dir, covers = self._settings.cache_dir, partial(_record_covers, subset)
        if record := await in_thread(partial(saved_file_list, cache_dir, folder and state, repo, revision, covers)):
            self.note_origin(record.file_list)
            access = Access(record.file_list.commit, unavailable=fault, branch=revision)
            return Found(
                FileListReply(record.file_list, record.folders), access, record.endpoint, gave_up_early=is_brief
            )
        if is_brief:
            return await self.look_up(repo, revision, folder, subset, patient=True)
        if self._settings.offline:
            hint = _BRING_A_LOCK if self._settings.mirror_folders else fault.hint
            raise NotFoundError(f"working offline, and no file list of {repo} at {revision!r} is on disk", hint)
        raise fault

    async def _look_up_commit(
        self, repo: RepoId, revision: str, pin: Pin, root: str, subset: Subset | None, *, is_cache: bool, afresh: bool
    ) -> Found:
        """Once the endpoint has named the commit: its file list, from the destination's record or the endpoint."""
        state = disk.under(root, STATE_FOLDER)
        self._note_pin(repo, pin)
        if is_file_list_pin(pin.commit):
            self._pins[repo, pin.commit] = pin
        if subset and is_cache:
            # Whether the ref may move depends on what has become of the files that it leads to now.
            at_ref = await in_thread(partial(files_at_ref, root, revision, pin.commit))
            subset = replace(subset, names=subset.names.union(at_ref))
        if not afresh and (found := await self._recorded(repo, revision, pin, state, subset)):
            return found
        if subset and not is_cache:
            # What the folder holds must be listed too, or it would look as if the repo had dropped it.
            subset = replace(subset, names=subset.names | await in_thread(partial(selected_earlier, state, repo)))
        subset = subset if subset and len(subset.names) <= _MOST_NAMES else None
        pin, listed = await self._list(repo, revision, pin, self._patient, subset, afresh=afresh)
        return Found(listed, Access(pin.commit, pin.restricted, branch=revision), self._registry(repo).name)

    async def _recorded(self, repo: RepoId, revision: str, pin: Pin, state: str, subset: Subset | None) -> Found | None:
        """A commit never changes, so the file list that this endpoint gave before still holds."""
        record = await in_thread(partial(usable_record, state, pin.commit))
        if not (record and record.endpoint == self._registry(repo).name and _record_covers(subset, record)):
            return None
        listed = self._with_origin(FileListReply(replace(record.file_list, repo=repo), record.folders), repo, pin)
        return Found(listed, Access(pin.commit, pin.restricted, branch=revision), record.endpoint, record)

    # The sources of its bytes

    async def sources(self, repo: RepoId, access: Access, *, with_mirrors: bool = True) -> list[ByteSource]:
        """The places to fetch bytes from: the repo's registry, which alone gets the token, and then the mirrors."""
        if access.source:
            return [kind_of(access.source).byte_source(self.network, access.source, repo, access.ref, None)]
        if objection := self._privacy_objection(repo):
            return [_ForbiddenSource(objection)]
        sources = [await self._own_source(repo, access)]
        for mirror in self._mirrors(repo, access) if with_mirrors else ():
            if not _is_registry(mirror):
                sources.append(kind_of(mirror).byte_source(self.network, mirror, repo, access.ref, None))
            elif not self._settings.offline and (matched := await self._registry_as_mirror(repo, mirror)):
                sources.append(matched)
        return sources

    async def _own_source(self, repo: RepoId, access: Access) -> ByteSource:
        """A registry that tells no commits cannot be asked for an old pin. Its branch has the unchanged files."""
        ref = pin.ref if is_file_list_pin(access.ref) and (pin := self._pins.get((repo, access.ref))) else access.ref
        if is_file_list_pin(ref) and not access.unavailable:
            return await self._by_digest(
                repo, access.branch or repo.default_branch, self._registry(repo), self._patient
            )
        return self._files_at(repo, ref)

    def _mirrors(self, repo: RepoId, access: Access) -> list[str]:
        """The mirrors that may be asked. One whose address names a repo is never told this repo's name."""
        mirrors = [mirror for mirror in self._settings.mirrors if mirror != self._settings.endpoint]
        named = [mirror for mirror in mirrors if _is_registry(mirror) and not mirror.endswith("://")]
        if not repo.is_on_hub:
            return named
        usable = [mirror for mirror in mirrors if mirror in named or self._origins.may_tell(mirror, repo)]
        if mirrors and access.restricted and not named:
            why = "is gated or private, and mirrors never get the token: its files come from the endpoint"
            self._monitor.say_once("info", f"{repo} {why}")
        elif usable != mirrors and not self._settings.offline:
            why = (
                "is private, is from an in-house endpoint, or is not known to be public: mirrors are not told its name"
            )
            self._monitor.say_once("info", f"{repo} {why}")
        return named if access.restricted else usable

    async def _registry_as_mirror(self, repo: RepoId, mirror: str) -> ByteSource | None:
        """The files of a repo at another registry, matched by digest. None, with a notice, if it cannot be listed."""
        if (repo, mirror) not in self._other_registries:
            source = None
            try:
                text = mirror + repo.url_path if mirror.endswith("://") else mirror
                other = parse_reference(text, "")
                registry = self._new_registry(other.repo, Monitor(None))
                source = await self._by_digest(
                    other.repo, other.revision or other.repo.default_branch, registry, self._brief
                )
            except (Fault, FetchsafeError) as error:
                is_absent = isinstance(error, Fault) and error.kind == "no-repo" and mirror.endswith("://")
                why = error.detail if isinstance(error, Fault) else error.message
                self._monitor.say_once("info" if is_absent else "warning", f"going on without the mirror {text}: {why}")
            self._other_registries[repo, mirror] = source
        return self._other_registries[repo, mirror]

    async def _by_digest(self, repo: RepoId, revision: str, registry: Registry, patience: Patience) -> ByteSource:
        pin = await registry.pin(repo, revision, patience)
        return Matched(self._files_at(repo, pin.ref), (await registry.file_list(repo, pin, patience)).file_list)

    def _files_at(self, repo: RepoId, ref: str) -> ByteSource:
        address = self._address(repo)
        return kind_of(address).byte_source(self.network, address, repo, ref, self._settings)

    def bars_mirrors(self, repo: RepoId, commit: str, branch: str | None) -> bool:
        """Whether the repo is gated or private. That costs a request, so it is asked only if there are mirrors."""
        if not (self._settings.mirrors and repo.is_on_hub) or self._privacy_objection(repo):
            return False
        pin = self._pins.get((repo, commit)) or self._loop.call(self._pin, repo, commit, self._patient, branch)
        return pin.restricted

    def can_fetch(self, obstacle: Fault | None) -> bool:
        """Whether files can be downloaded although listing them has met `obstacle`.

        Downloads have a rate limit apart from the API's. Mirrors can stand in for an outage, but not for a denial.
        """
        if obstacle is None or obstacle.kind == "rate-limited":
            return True
        stopped_asking = any(obstacle is status.unavailable for status in list(self._status.values()))
        is_outage = stopped_asking or not obstacle.final or obstacle.kind == "no-revision"
        return bool(self._settings.mirrors) and is_outage and not self._settings.offline

    # What a check asks

    def file_list(
        self,
        repo: RepoId,
        revision: str,
        *,
        patient: bool = False,
        branch: str | None = None,
        names: Sequence[str] = (),
    ) -> FileList:
        """The endpoint's own file list. Raises Fault.

        `patient` is for a file list that the command cannot do without: a rate limit is then waited out. Where the
        endpoint serves only branches, a commit is looked for at `branch`, or without one at main. With `names`, a huge
        repo may be listed in part.
        """
        if known := self._file_lists.get((repo, revision)):
            return known
        waits_out_limit = patient and self._status[repo.registry].limit_can_be_waited_out
        if refusal := self._privacy_objection(repo) if waits_out_limit else self.unavailable_for(repo):
            raise refusal
        patience = self._patient if patient else self._brief
        return self._loop.call(self._ask_file_list, repo, revision, patience, branch, names)

    def file_lists_at_main(self, repos: Mapping[RepoId, Collection[str] | None]) -> dict[RepoId, FileList | Fault]:
        """`file_list` for several repos side by side.

        A repo may come with the names of a folder's files. A list that has them all may then take one call, and not
        two. Such a list is only for checking, and is not to be stored.
        """
        found: dict[RepoId, FileList | Fault] = {}

        async def ask(repo: RepoId) -> None:
            try:
                found[repo] = await self._ask_file_list(repo, "main", self._brief, None, (), repos[repo])
            except Fault as fault:
                found[repo] = fault

        async def ask_all(unknown: list[RepoId]) -> None:
            from fetchsafe.runtime.workers import task_group

            async with task_group() as group:
                for repo in unknown:
                    group.start_soon(ask, repo)

        for repo in repos:
            if known := self._file_lists.get((repo, "main")) or self.unavailable_for(repo):
                found[repo] = known
        if unknown := [repo for repo in repos if repo not in found]:
            self._loop.call(ask_all, unknown)
        return found

    async def _ask_file_list(
        self,
        repo: RepoId,
        revision: str,
        patience: Patience,
        branch: str | None,
        names: Sequence[str],
        to_check: Collection[str] | None = None,
    ) -> FileList:
        subset = Subset(frozenset(names)) if 0 < len(names) <= _MOST_NAMES else None
        try:
            pin = self._tips.get((repo, revision))
            pin = pin or await self._pin(repo, revision, patience, branch, with_files=to_check is not None)
            if to_check and pin.files and all(name in pin.files for name in to_check):
                return self._with_origin(FileListReply(FileList(repo, pin.commit, pin.files)), repo, pin).file_list
            listed = (await self._list(repo, revision, pin, patience, subset))[1]
            if listed.why_masked and not listed.file_list.undigested:
                raise listed.why_masked
        except Fault as fault:
            self._stop_asking_after(repo, fault, patience)
            raise
        except ListingError as error:
            raise _as_fault(error) from None
        if patience.waits_out_limits:  # a brief call may end after one beside it has met a limit
            status = self._status[repo.registry]
            self._status[repo.registry] = _RegistryStatus(None, answers_quickly=status.answers_quickly)
        if listed.file_list.whole or not subset:
            self._file_lists[repo, revision] = self._file_lists[repo, listed.file_list.commit] = listed.file_list
        return listed.file_list

    def head(self, repo: RepoId, revision: str) -> str | None:
        """The commit that a revision names now, if the endpoint says so quickly."""
        return None if self.unavailable_for(repo) else self._loop.call(self.ask_head, repo, revision)

    async def ask_head(self, repo: RepoId, revision: str) -> str | None:
        """`head`, for a coroutine."""
        patience = self._brief._replace(seconds=self._settings.tuning.news_patience)
        status = self._status[repo.registry]
        try:
            if status.answers_quickly and not self.unavailable_for(repo):
                return (await self._new_registry(repo, Monitor(None)).pin(repo, revision, patience)).commit
        except Fault as fault:
            status.answers_quickly = status.answers_quickly and not _is_outage(fault)
        except (ListingError, AccessError):
            pass
        return None

    def tips(self, revisions: Iterable[tuple[RepoId, str]]) -> dict[tuple[RepoId, str], Tip | Fault]:
        """Where each revision is now, or why that is not known. Each costs one request, and several go at once."""
        waiting, found = list(dict.fromkeys(revisions)), dict[tuple[RepoId, str], Tip | Fault]()

        async def ask_in_turn() -> None:
            while waiting:
                repo, revision = key = waiting.pop()
                try:
                    found[key] = self.unavailable_for(repo) or await self._ask_tip(repo, revision)
                except Fault as fault:
                    self._stop_asking_after(repo, fault, self._patient)
                    found[key] = fault
                except ListingError as error:
                    found[key] = _as_fault(error)

        async def ask_all() -> None:
            from fetchsafe.runtime.workers import task_group

            async with task_group() as group:
                for _ in range(_ASKED_AT_ONCE):
                    group.start_soon(ask_in_turn)

        if waiting:
            self._loop.call(ask_all)
        return found

    async def _ask_tip(self, repo: RepoId, revision: str) -> Tip:
        if revision != repo.default_branch and not revision.startswith("refs/pr/"):  # it may be a tag
            refs, name = await self._registry(repo).refs(repo, self._patient), revision.removeprefix("refs/")
            if commit := refs.get(f"heads/{name}") or refs.get(name if name.startswith("heads/") else ""):
                return Tip(commit)
            if commit := refs.get(f"tags/{name}") or refs.get(name):
                return Tip(commit, is_tag=True)
        pin = self._tips[repo, revision] = await self._pin(repo, revision, self._patient, None)
        return Tip(pin.commit, renamed_to=pin.renamed_to)

    def has_commit(self, repo: RepoId, commit: str) -> bool | None:
        """Whether the repo has this commit, by the cache or by the endpoint. None if neither can tell."""
        if (repo, commit) in self._file_lists or has_trace(repo_folder(self._settings.cache_dir, repo), commit):
            return True
        if self.unavailable_for(repo):
            return None
        try:
            return self._loop.call(self._pin, repo, commit, self._brief, None).commit == commit
        except Fault as fault:
            self._stop_asking_after(repo, fault, self._brief)
            return False if fault.kind == "no-revision" else None
        except ListingError:
            return None

    def history(self, repo: RepoId, branch: str) -> list[str]:
        """The commits of the repo's tags, and the branch's latest ones. Empty where the endpoint does not tell."""
        if self.unavailable_for(repo):
            return []
        try:
            return self._loop.call(lambda: self._registry(repo).history(repo, branch, self._brief))
        except Fault as fault:
            self._stop_asking_after(repo, fault, self._brief)
            return []

    def ask_origin(self, repo: RepoId, revision: str) -> tuple[str, bool]:
        """The endpoint, and whether a repo that the user has named is private there."""
        self.note_named(repo)
        pin = self._loop.call(self._pin, repo, revision, self._patient, None)
        return self._registry(repo).name, pin.private

    # Whether a registry may be asked

    @property
    def unavailable(self) -> Fault | None:
        """Why the Hub's endpoint is not to be asked again during this command."""
        return self._status[HUB_REGISTRY].unavailable

    def unavailable_for(self, repo: RepoId | None) -> Fault | None:
        """Why this repo's registry is not to be asked about it. Without a repo, the Hub is meant."""
        return (self._privacy_objection(repo) or self._status[repo.registry].unavailable) if repo else self.unavailable

    def note_if_unreachable(self, repo: RepoId, fault: Fault) -> None:
        """Call after a failed `look_up`, so that a registry that is out of reach is not waited for with every repo."""
        if fault.kind in _OUT_OF_REACH:
            self._stop_asking_after(repo, fault, self._patient)

    def _stop_asking_after(self, repo: RepoId, fault: Fault, patience: Patience) -> None:
        status = self._status[repo.registry]
        if _is_outage(fault):
            if not status.unavailable:
                who = "the endpoint" if repo.is_on_hub else repo.registry_info.name
                self._monitor.say("warning", f"{fault.detail}; going on without {who}")
            status.unavailable = fault
            status.limit_can_be_waited_out = fault.kind == "rate-limited" and not (
                fault.final or patience.waits_out_limits
            )

    def note_origin(self, saved: FileList | Origin) -> None:
        """Call this with what a record, a lock or a tool's notes say, before asking about the repo. Any thread may."""
        if saved.repo and saved.endpoint:
            private = saved.private if isinstance(saved, FileList) else True  # other tools do not note it
            self._origins.note(saved.repo, saved.endpoint, private=private, is_current=False)
        if isinstance(saved, Origin) and saved.file_list:
            self.note_origin(saved.file_list)

    def note_named(self, repo: RepoId) -> None:
        """The user has named this repo, so the endpoint may be asked about it. Mirrors still may not."""
        self._origins.note_named(repo)

    def _privacy_objection(self, repo: RepoId) -> Fault | None:
        return None if self._settings.offline else self._origins.objection(self._address(repo), repo)

    def _note_pin(self, repo: RepoId, pin: Pin) -> None:
        self._origins.note(repo, self._registry(repo).name, private=pin.private, is_current=True)

    def _with_origin(self, listed: FileListReply, repo: RepoId, pin: Pin) -> FileListReply:
        file_list = replace(listed.file_list, endpoint=self._registry(repo).name, private=pin.private)
        return replace(listed, file_list=file_list)

    # Asking a registry

    async def _pin(
        self, repo: RepoId, revision: str, patience: Patience, branch: str | None, *, with_files: bool = False
    ) -> Pin:
        """At an endpoint that serves only branches, a commit is found by the branch that is at it."""
        try:
            pin = await self._registry(repo).pin(repo, revision, patience, with_files=with_files)
        except Fault as fault:
            if fault.kind != "no-revision" or not is_hash(revision):
                raise
            for name in branches_to_try(repo, branch):
                if (repo, name) not in self._heads:
                    self._heads[repo, name] = await self.ask_head(repo, name)
                if self._heads[repo, name] == revision:
                    pin = replace(await self._registry(repo).pin(repo, name, patience), ref=name)
                    if pin.commit == revision:
                        break
            else:
                raise
        self._pins[repo, pin.commit] = replace(pin, some_files=(), files=None)
        self._note_pin(repo, pin)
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

    def _registry(self, repo: RepoId) -> Registry:
        if objection := self._privacy_objection(repo):
            raise objection
        if repo.registry not in self._registries:
            self._registries[repo.registry] = self._new_registry(repo, self._monitor)
        return self._registries[repo.registry]

    def _new_registry(self, repo: RepoId, monitor: Monitor) -> Registry:
        endpoint = self._address(repo)
        return kind_of(endpoint).registry(self.network, endpoint, self._settings, monitor)

    def _address(self, repo: RepoId) -> str:
        return self._settings.endpoint if repo.is_on_hub else f"{repo.registry}://"


def branches_to_try(repo: RepoId, branch: str | None) -> Sequence[str]:
    """The branches that a commit may be found by, given the revision that led to it, if that is known."""
    return [repo.default_branch] if branch is None else [] if is_hash(branch) else [branch]


def _as_fault(error: ListingError) -> Fault:
    return Fault(error.kind, error.message, hint=error.hint, final=True, error=ListingError)


def _is_registry(mirror: str) -> bool:
    return mirror.partition("://")[0] in REGISTRIES


def _url_of(address: str) -> str:
    return kind_of(address).endpoint_of(address) if _is_registry(address) else address


def _is_outage(fault: Fault) -> bool:
    return not fault.final or fault.kind in (*_OUT_OF_REACH, "rate-limited")


def _record_covers(subset: Subset | None, record: Record) -> bool:
    return record.file_list.whole or is_covered(subset, record.file_list.entries, record.folders)

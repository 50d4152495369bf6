"""ModelScope's file lists and files, at `modelscope://` and, for its international site, `modelscope-ai://`.

Its API names no commit, so that is read from the repo's git refs. It cuts a list at 3,000 entries without saying so.
"""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any
from urllib.parse import quote, urlencode

from fetchsafe.core.errors import AccessError, ListingError, NotFoundError, UsageError
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import Entry, FileList, RepoId, file_list_pin, is_file_list_pin, is_hash
from fetchsafe.core.ranges import Span
from fetchsafe.http.client import skim
from fetchsafe.http.messages import Response
from fetchsafe.http.urls import Url
from fetchsafe.names.paths import refuse_unsafe
from fetchsafe.runtime.monitor import Monitor
from fetchsafe.runtime.settings import Settings, checked_url
from fetchsafe.sources.api_calls import ApiCall, ApiClient, ask_once
from fetchsafe.sources.hub import FileListBuilder
from fetchsafe.sources.protocols import ByteSource, FileListReply, Patience, Pin, Registry, Reply, Silences, Subset
from fetchsafe.sources.replies import WITH_BYTES, cdn_refusal, common_refusal, describe, open_reply, range_headers
from fetchsafe.sources.site import Network, Site

CHECK_ENDPOINT = "check the network, MODELSCOPE_ENDPOINT and any proxy"
_SITES = {"modelscope": "https://modelscope.cn", "modelscope-ai": "https://www.modelscope.ai"}
_TOKEN = "MODELSCOPE_API_TOKEN"
_BAD_TOKEN = 10010103009
_REF = re.compile(rb"([0-9a-f]{40}) refs/(heads|tags)/([^\s\0]+)")
_OF_NO_BYTES = hashlib.sha256().hexdigest()
_AS_GIT = {"User-Agent": "git/2.43.0 (fetchsafe)"}
_CUT_AT = 3000
_PAGE = 200

Item = dict[str, Any]
Ask = Callable[[ApiCall], Awaitable[tuple[Any, Response]]]


def endpoint_of(address: str) -> str:
    """Either variable replaces both sites. The older client reads MODELSCOPE_DOMAIN."""
    for variable in ("MODELSCOPE_ENDPOINT", "MODELSCOPE_DOMAIN"):
        if named := os.environ.get(variable, "").strip().strip("\"'"):
            try:
                return checked_url(named if "://" in named else f"https://{named}")
            except ValueError:
                raise UsageError(f"{variable} is not a URL", f"correct or unset {variable}") from None
    return _SITES[address.partition("://")[0]]


def site_for(network: Network, address: str, token_from: Settings | None) -> Site:
    """A token that was given as an argument is the Hub's, and never comes here."""
    is_anonymous = token_from is None or token_from.given_token is False
    return network.site_with(endpoint_of(address), None if is_anonymous else _read_token, cookie="m_session_id")


def _read_token() -> str | None:
    token = os.environ.get(_TOKEN, "").strip().lstrip("\ufeff")
    if not (token.isascii() and token.isprintable()) or " " in token or ";" in token:
        raise AccessError(f"{_TOKEN} holds characters that no token has", "copy it again")
    return token or None


async def refusal(site: Site, repo: RepoId, revision: str, response: Response) -> Fault:
    status, code, message = response.status_code, None, ""
    with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
        body = json.loads(await skim(response))
        code, message = body["Code"], site.redact(str(body["Message"]))[:200]
    answer = describe(response, message)
    if code == _BAD_TOKEN:
        detail = f"ModelScope rejected the token as invalid or expired ({answer})"
        return Fault("bad-token", detail, hint=f"renew or unset {_TOKEN}", final=True, error=AccessError)
    if fault := common_refusal(response, message):
        return fault
    if status in (401, 403):
        hint = "check what the token's account may read" if site.has_token else f"set {_TOKEN}"
        return Fault("access", f"access to {repo} is denied ({answer})", hint=hint, final=True, error=AccessError)
    if status == 404 and is_hash(revision):
        return no_revision(repo, revision)
    if status == 404:
        detail = f"{repo} at {revision!r} was not found at {site.base}, or it is private"
        hint = f"check the name, --revision and {_TOKEN}; modelscope:// and modelscope-ai:// have different repos"
        return Fault("no-repo", detail, hint=hint, final=True, error=NotFoundError)
    return Fault("server", answer, hint=CHECK_ENDPOINT, final=True)


def no_revision(repo: RepoId, revision: str) -> Fault:
    hint = "check the name and --revision against the repo's page"
    return Fault("no-revision", f"{repo} has no revision {revision!r}", hint=hint, final=True, error=NotFoundError)


def incomplete(repo: RepoId, why: str) -> ListingError:
    hint = "try again later, or get the repo from the Hub"
    return ListingError(f"the file list of {repo} is unusable or incomplete: {why}", hint)


def repo_url(site: Site, repo: RepoId) -> str:
    return f"{site.base}/api/v1/{repo.type}s/{quote(repo.id)}/repo"


class Folders:
    """The folders of one revision. Each item that comes back has a `Path`."""

    def __init__(self, site: Site, repo: RepoId, ref: str, ask: Ask) -> None:
        self._site, self._repo, self._ref, self._ask = site, repo, ref, ask
        self._has_listed = False

    async def everything(self) -> list[Item]:
        if self._repo.type == "dataset":
            return await self._pages("", recursive=True)
        found, waiting = [], [""]
        while waiting:
            folder = waiting.pop()
            items, _ = await self.page(folder, recursive=True)
            if len(items) >= _CUT_AT:
                items = await self.children(folder)
                subfolders = {item["Path"] for item in items if item.get("Type") == "tree"}
                refuse_unsafe(subfolders)
                waiting += sorted(subfolders)
            found += items
        return found

    async def has(self, path: str) -> bool:
        """From the top down, since a folder that is absent cannot be listed."""
        folder = ""
        for part in path.split("/"):
            name = f"{folder}/{part}" if folder else part
            if not any(item["Path"] == name for item in await self.children(folder)):
                return False
            folder = name
        return True

    async def children(self, folder: str) -> list[Item]:
        if self._repo.type == "dataset":
            return await self._pages(folder, recursive=False)
        items, _ = await self.page(folder, recursive=False)
        if len(items) >= _CUT_AT:
            raise incomplete(self._repo, f"ModelScope lists at most {_CUT_AT:,} entries of {folder or '/'!r}")
        return items

    async def page(self, folder: str, *, recursive: bool, number: int = 1) -> tuple[list[Item], int]:
        """The items, and how many there are said to be on all pages."""
        query = {"Revision": self._ref, "Recursive": str(recursive)} | ({"Root": folder} if folder else {})
        route = "files"
        if self._repo.type == "dataset":
            route, query = "tree", query | {"PageNumber": str(number), "PageSize": str(_PAGE)}
        url = Url(f"{repo_url(self._site, self._repo)}/{route}?{urlencode(query, quote_via=quote)}")
        answer, _ = await self._ask(ApiCall(url, dict, self._refusal, hint=CHECK_ENDPOINT))
        data = answer.get("Data")
        items = data.get("Files", False) if isinstance(data, dict) and answer.get("Success") is not False else False
        if items is None:  # the service's word for nothing: an unknown revision, or a page past the last
            if number == 1 and not folder:
                raise no_revision(self._repo, self._ref)
            items = []
        if not isinstance(items, list):
            raise incomplete(self._repo, "the answer holds no list of files")
        if not all(isinstance(item, dict) and isinstance(item.get("Path"), str) for item in items):
            raise incomplete(self._repo, "an entry has no name")
        if folder and not ((items or number > 1) and all(item["Path"].startswith(f"{folder}/") for item in items)):
            raise incomplete(self._repo, f"the answer for {folder!r} is empty, or is of another folder")
        self._has_listed = True
        return items, total if type(total := answer.get("TotalCount")) is int else 0

    async def _pages(self, folder: str, *, recursive: bool) -> list[Item]:
        found: dict[str, Item] = {}
        number = 0
        while True:
            items, total = await self.page(folder, recursive=recursive, number=(number := number + 1))
            before = len(found)
            found |= {item["Path"]: item for item in items}
            if len(found) - before < len(items) or (not items and len(found) < total):
                raise incomplete(self._repo, "its pages repeat, or end early")
            if len(items) < _PAGE and len(found) >= total:
                return list(found.values())

    async def _refusal(self, response: Response) -> Fault:
        fault = await refusal(self._site, self._repo, self._ref, response)
        # The service gives a stray 403 in the middle of a long file list.
        return Fault("server", fault.detail) if response.status_code == 403 and self._has_listed else fault


class ScopeRegistry:
    """Always lists a repo whole."""

    def __init__(self, site: Site, settings: Settings, monitor: Monitor) -> None:
        self.name = site.base
        self._site, self._monitor, self._api = site, monitor, ApiClient(site, settings, monitor)
        self._listed_to_pin: FileListReply | None = None

    async def pin(self, repo: RepoId, revision: str, patience: Patience, *, with_files: bool = False) -> Pin:
        if is_file_list_pin(revision):
            raise no_revision(repo, revision)
        if is_hash(revision):
            await self._folders(repo, revision, patience).page("", recursive=False)
            return Pin(revision, revision)
        if refs := await self.refs(repo, patience):
            name = revision.removeprefix("refs/heads/").removeprefix("refs/tags/")
            if not (commit := refs.get(f"heads/{name}") or refs.get(f"tags/{name}^{{}}") or refs.get(f"tags/{name}")):
                raise no_revision(repo, revision)
            return Pin(commit, commit)
        self._listed_to_pin = await self._list(repo, revision, None, patience)
        return Pin(self._listed_to_pin.file_list.commit, revision)

    async def file_list(
        self, repo: RepoId, pin: Pin, patience: Patience, subset: Subset | None = None
    ) -> FileListReply:
        known = self._listed_to_pin
        if known and (known.file_list.repo, known.file_list.commit) == (repo, pin.commit):
            return known
        return await self._list(repo, pin.ref, None if is_file_list_pin(pin.commit) else pin.commit, patience)

    async def history(self, repo: RepoId, branch: str, patience: Patience) -> list[str]:
        """The commits that last changed a file at the top, the newest first, and then the tags."""
        items, _ = await self._folders(repo, branch, patience).page("", recursive=False)
        items.sort(key=lambda item: -date if type(date := item.get("CommittedDate")) is int else 0)
        tags = (commit for name, commit in (await self.refs(repo, patience)).items() if name.startswith("tags/"))
        return list(dict.fromkeys([*(item["Revision"] for item in items if is_hash(item.get("Revision"))), *tags]))

    def _folders(self, repo: RepoId, ref: str, patience: Patience) -> Folders:
        return Folders(self._site, repo, ref, partial(self._api.ask, patience=patience))

    async def _list(self, repo: RepoId, ref: str, commit: str | None, patience: Patience) -> FileListReply:
        tree = FileListBuilder(repo)
        tree.add(list(map(_as_on_the_hub, await self._folders(repo, ref, patience).everything())))
        is_whole = not (tree.leave_out_reserved(self._monitor) or tree.masked)
        why_masked = None
        if tree.masked:
            detail = f"ModelScope gives no digest for {min(tree.masked)!r} of {repo}, so it cannot be verified"
            why_masked = Fault("listing", detail, hint="leave it out with --exclude", final=True, error=ListingError)
        file_list = FileList(
            repo, commit or file_list_pin(tree.entries), tree.entries, is_whole, frozenset(tree.masked)
        )
        return FileListReply(file_list, frozenset(), tree.masked, why_masked)

    async def refs(self, repo: RepoId, patience: Patience) -> dict[str, str]:
        """Commits by `heads/NAME` and `tags/NAME`. Empty if the route is closed, as it may be to a token."""

        async def closed(response: Response) -> Fault:
            fault = await refusal(self._site, repo, "", response)
            return fault if fault.slows_everyone else Fault("not-found", fault.detail, final=True)

        def parse(data: bytearray) -> dict[str, str]:
            lines = _REF.findall(data) if data.endswith(b"0000") else []
            return {(b"/".join(name)).decode("utf-8", "replace"): commit.decode("ascii") for commit, *name in lines}

        url = Url(f"{self._site.base}/{quote(repo.url_path)}.git/info/refs?service=git-upload-pack")
        call = ApiCall(url, dict, closed, parse=parse, headers=_AS_GIT, hint=CHECK_ENDPOINT)
        try:
            return dict((await self._api.ask(call, patience))[0])
        except Fault as fault:
            if fault.kind != "not-found":
                raise
            return {}


def _as_on_the_hub(item: Item) -> Item:
    """Every file has a plain SHA-256, as the Hub's LFS files do. An absent one is masked."""
    size, kind = item.get("Size"), item.get("Type")
    digest = str(item.get("Sha256") or (_OF_NO_BYTES if size == 0 else "*")).lower()
    kind = "directory" if kind == "tree" else "file" if kind == "blob" else None
    return {"path": item["Path"], "type": kind, "lfs": {"size": size, "oid": digest}}


class ScopeFiles:
    """One revision's files at one site."""

    def __init__(self, site: Site, repo: RepoId, ref: str) -> None:
        self.name, self._site, self._repo, self._ref = site.base, site, repo, ref

    @property
    def has_answered(self) -> bool:
        return self._site.has_answered

    def file(self, entry: Entry) -> "ScopeFile":
        return ScopeFile(self._site, self._repo, self._ref, entry)


class ScopeFile:
    """One file, and the signed URL that it last came from. That is given up at its first failure."""

    def __init__(self, site: Site, repo: RepoId, ref: str, entry: Entry) -> None:
        self._site, self._repo, self._ref, self._entry = site, repo, ref, entry
        self._signed: Url | None = None
        self._is_known_to_exist = False

    async def open(self, span: Span | None, silences: Silences) -> Reply:
        response = await self._request(span, silences.before_answer)
        refuse = partial(self._refusal, silence=silences.before_answer)
        try:
            reply = await open_reply(self._site, response, self._entry, span, silences, refuse)
        except BaseException:
            self._signed = None
            raise
        self._signed, self._is_known_to_exist = None if self._site.is_own(response.url) else response.url, True
        return reply

    async def _request(self, span: Span | None, silence: float) -> Response:
        headers = range_headers(span)
        if signed := self._signed:
            try:
                response = await self._site.request(signed, silence, headers)
            except Fault:
                self._signed = None
                raise
            if response.status_code in WITH_BYTES:
                return response
            self._signed = None
            await skim(response)
        query = urlencode({"Revision": self._ref, "FilePath": self._entry.path}, quote_via=quote)
        url = Url(f"{repo_url(self._site, self._repo)}?{query}")
        return await self._site.request(url, silence, headers)

    async def _refusal(self, response: Response, silence: float) -> Fault:
        status, is_own = response.status_code, self._site.is_own(response.url)
        fault = await refusal(self._site, self._repo, self._ref, response)
        if not is_own and fault.final:
            return cdn_refusal(response)
        if is_own and status == 500 and not self._is_known_to_exist and await self._is_absent(silence):
            detail = f"{self._repo} has no such file at {self._ref!r}"
            return Fault(
                "not-found",
                detail,
                hint="the repo has changed: download it again, with the get command",
                final=True,
                error=NotFoundError,
            )
        return fault

    async def _is_absent(self, silence: float) -> bool:
        """A missing file gives 500, as a passing failure does. The file list tells them apart."""
        folders = Folders(self._site, self._repo, self._ref, partial(ask_once, self._site, silence=silence))
        try:
            self._is_known_to_exist = await folders.has(self._entry.path)
        except (Fault, ListingError):
            return False
        return not self._is_known_to_exist


def registry(network: Network, address: str, settings: Settings, monitor: Monitor) -> Registry:
    return ScopeRegistry(site_for(network, address, settings), settings, monitor)


def byte_source(network: Network, address: str, repo: RepoId, ref: str, token_from: Settings | None) -> ByteSource:
    return ScopeFiles(site_for(network, address, token_from), repo, ref)

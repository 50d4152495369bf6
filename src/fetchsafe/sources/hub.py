"""The Hugging Face Hub, and the mirrors that speak its protocol.

In this order: what its error responses mean (`refusal`), how a commit is listed (`HubRegistry`), and how a file's
bytes are asked for (`HubFile`).
"""

import contextlib
import json
import re
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any, Literal
from urllib.parse import quote

import anyio

from fetchsafe.core.errors import AccessError, ListingError, NotFoundError
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import Digest, Entry, FileList, PackedEntries, RepoId, is_hash
from fetchsafe.core.ranges import Span
from fetchsafe.core.units import GIB, MIB, counted, human_size
from fetchsafe.http.client import Post, skim
from fetchsafe.http.messages import Response
from fetchsafe.http.urls import Url
from fetchsafe.names.paths import is_reserved, refuse_unsafe
from fetchsafe.names.reference import is_repo_id
from fetchsafe.runtime.monitor import Monitor
from fetchsafe.runtime.settings import Settings
from fetchsafe.sources.allowance import Allowance, wait_notice
from fetchsafe.sources.api_calls import ApiCall, ApiClient
from fetchsafe.sources.lfs_batch import BatchedFile, Batches, is_batched
from fetchsafe.sources.protocols import (
    ByteSource,
    FileHandle,
    FileListReply,
    Patience,
    Pin,
    Registry,
    Reply,
    Silences,
    Subset,
)
from fetchsafe.sources.replies import cdn_refusal, common_refusal, describe, open_reply, range_headers
from fetchsafe.sources.site import Network, Site

_LONGEST_MESSAGE = 300
_LOG_IN = "hf auth login (or set HF_TOKEN)"
_NEVER_SENT = "which a mirror is never sent"
_TRUST_IT = "if you trust that server with the token, name it with --endpoint"
_ELSEWHERE = "try another --endpoint or --mirror"

LARGEST_FILE = 2**50
_MOST_NAMED = 3
# hf takes `unknown`, which is what a git submodule gets, for a folder too.
_NOT_FILES = ("directory", "unknown")
# hf took this list for the whole repo up to 50,000 files. Cuts are known well below that, and none below one tree page.
_NEVER_CUT_BELOW = 1000
_FEW_FILES = _NEVER_CUT_BELOW // 5
_FULL_PAGE = 1000
_NAMES_PER_CALL = 500
_MOST_FOLDERS = 50
_USE_A_LOCK = "use the lock command on a machine that reaches the Hub, and name its lock file here with --lock"

_PLAIN = range_headers(None)
_URL_REFUSED = (400, 401, 403, 404, 410)
_FAILURES_OF_ONE_URL = 2
_LARGEST_UNRANGED = MIB
# Servers refuse to send a very large file whole, so from here on not even a first or a last try goes without a Range.
_ALWAYS_RANGED = 10 * GIB
_LARGEST_WITHOUT_XET = 50 * 10**9


async def server_message(site: Site, response: Response) -> str:
    """The reason that an error response gives, fit to be shown."""
    return site.redact(await _raw_message(response))[:_LONGEST_MESSAGE]


async def _raw_message(response: Response) -> str:
    body = await skim(response)
    with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
        return response.headers.get("x-error-message") or str(json.loads(body)["error"])
    return str(response.headers.get("x-error-message", ""))


async def refusal(site: Site, repo: RepoId, revision: str, response: Response) -> Fault:
    """What an error response means, with a hint for the user."""
    status, code = response.status_code, response.headers.get("x-error-code", "")
    message = await server_message(site, response)
    log_in = "" if site.has_token or site.is_mirror else f"try again later; logging in raises the limit: {_LOG_IN}"
    if fault := common_refusal(response, message, rate_limit_hint=log_in):
        return fault
    if code == "GatedRepo":
        return gated(site, repo, response.url, message)
    if code in ("RevisionNotFound", "EntryNotFound"):
        return _lacks_revision_or_file(repo, revision, response, message)
    if fault := _access_refusal(site, repo, response, message):
        return fault
    answer = describe(response, message)
    if status == 404:
        detail = f"{repo} at {revision!r} was not found ({answer})"
        return _absent("not-found", detail, "check the name, --revision and --endpoint")
    return Fault("server", answer, hint="check --endpoint and any proxy", final=True)


def _denied(kind: str, detail: str, hint: str) -> Fault:
    return Fault(kind, detail, hint=hint, final=True, error=AccessError)


def _absent(kind: str, detail: str, hint: str) -> Fault:
    return Fault(kind, detail, hint=hint, final=True, error=NotFoundError)


def _lacks_revision_or_file(repo: RepoId, revision: str, response: Response, message: str) -> Fault:
    host = response.url.netloc
    # `fetchsafe serve` borrows the Hub's codes for what is amiss in its cache, and says what that is.
    reason = message if "this cache" in message else ""
    if response.headers["x-error-code"] == "EntryNotFound":
        detail = f"does not serve it: {reason}" if reason else "does not have it"
        return _absent("not-found", f"{host} lists the file but {detail}", _ELSEWHERE)
    if reason:
        return _absent("no-revision", f"{host} does not serve {repo} at {revision!r}: {reason}", _ELSEWHERE)
    return _absent("no-revision", f"{repo} has no revision {revision!r}", "check --revision against the repo's page")


def _access_refusal(site: Site, repo: RepoId, response: Response, message: str) -> Fault | None:
    """The Hub gives the same answer for a private repo as for one that does not exist."""
    status, code = response.status_code, response.headers.get("x-error-code", "")
    host, answer = response.url.netloc, describe(response, message)
    is_hidden = code == "RepoNotFound" or status == 401
    if site.has_token and not site.is_own(response.url) and (is_hidden or status == 403):
        return _token_dropped(site, repo, response.url)
    if code == "BadKey":  # from `fetchsafe serve`
        detail = f"{host} needs its key, and got none or a wrong one"
        if site.is_mirror:
            return _absent("no-repo", f"{detail}; it goes into the URL, as in http://:KEY@HOST", "correct --mirror")
        return _denied("bad-token", detail, "set HF_TOKEN to the server's key")
    if status == 402:
        return _denied("access", f"the download allowance is spent ({answer})", "see your plan, or use --mirror")
    if "is disabled" in message:
        return _denied("access", f"{repo} has been disabled on the Hub", "look for another upload of it")
    if status == 401 and site.has_token and re.search(r"invalid (credentials|.*token)|expired", message, re.IGNORECASE):
        return _denied("bad-token", f"{host} rejected the token as invalid or expired", _LOG_IN)
    if is_hidden and site.is_mirror:
        return _absent("no-repo", f"{host} does not have {repo}, or wants a token, {_NEVER_SENT}", _TRUST_IT)
    if is_hidden:
        private = "the token has no access to it" if site.has_token else "no token was given"
        hint = "check the name and --repo-type" + ("" if site.has_token else f"; for a private repo: {_LOG_IN}")
        return _absent("no-repo", f"{repo.type} {repo.id} was not found, or it is private and {private}", hint)
    if status == 403:
        return _denied(
            "access", f"access to {repo} is denied ({answer})", "check the name, and the token's permissions"
        )
    return None


def _token_dropped(site: Site, repo: RepoId, answered_by: Url) -> Fault:
    other = f"{answered_by.scheme}://{answered_by.netloc}"
    detail = f"{site.base} redirected to {other}, which is not sent the token, and refuses {repo} without it"
    return _denied("access", detail, _TRUST_IT)


def gated(site: Site, repo: RepoId, answered_by: Url, message: str) -> Fault:
    """`message` is the server's own: only it can tell a pending request from a refused one or a narrow token."""
    if site.has_token and not site.is_own(answered_by):
        return _token_dropped(site, repo, answered_by)
    if site.is_mirror:
        detail = f"{repo} is gated, and needs a token, {_NEVER_SENT}"
        return _denied("gated", detail, _TRUST_IT)
    why = "the token has not been granted access" if site.has_token else "no token was given"
    detail = f"{repo} is gated, and {why}" + (f' ({answered_by.host} says: "{message}")' if message else "")
    then = (
        "; if you have, approval may be pending, or the token may lack the permission to read gated repos"
        if site.has_token
        else f", then: {_LOG_IN}"
    )
    hint = f"accept its terms at https://huggingface.co/{repo}{then}"
    return _denied("gated", detail, hint)


def incomplete(repo: RepoId, why: str) -> ListingError:
    hint = "use another --endpoint; this one can still supply the files, as a --mirror"
    return ListingError(f"the file list of {repo} is unusable or incomplete: {why}", hint)


class FileListBuilder:
    """A file list while it is being read. `masked` has the sizes of files whose digests the registry withholds."""

    def __init__(self, repo: RepoId) -> None:
        self.repo = repo
        self.entries = PackedEntries()
        self.masked: dict[str, int] = {}
        self.folders: set[str] = set()
        self.is_selection = False
        """`fetchsafe serve --lock` has listed only the locked files."""

    def __contains__(self, path: str) -> bool:
        return path in self.entries or path in self.masked or path in self.folders

    def merge(self, other: "FileListBuilder") -> None:
        self.entries.update(other.entries)
        self.masked.update(other.masked)
        self.folders.update(other.folders)
        self.is_selection |= other.is_selection

    def copy(self) -> "FileListBuilder":
        copy = FileListBuilder(self.repo)
        copy.merge(self)
        return copy

    def add(self, items: list[Any], *, may_repeat: bool = False) -> None:
        for item in items:
            if not isinstance(item, dict) or not isinstance(path := item.get("path"), str):
                raise incomplete(self.repo, "an entry has no name")
            if path in self and not may_repeat:
                raise incomplete(self.repo, f"the endpoint repeats a page of it, or lists {path!r} twice")
            if item.get("type") in _NOT_FILES:
                self.folders.add(path)
            else:
                self._add_file(path, item)

    def leave_out_reserved(self, monitor: Monitor) -> bool:
        reserved = sorted(path for paths in (self.entries, self.masked) for path in paths if is_reserved(path))
        for path in reserved:
            self.entries.pop(path, None)
            self.masked.pop(path, None)
        if reserved:
            more = f" and {counted(len(reserved) - _MOST_NAMED, 'more file')}" if reserved[_MOST_NAMED:] else ""
            why = "fetchsafe and hf keep their records and metadata under .fetchsafe/ and .cache/huggingface/"
            named = ", ".join(reserved[:_MOST_NAMED])
            monitor.say_once("warning", f"{self.repo}: leaving out {named}{more}: {why}")
        return bool(reserved)

    def _add_file(self, path: str, item: dict[str, Any]) -> None:
        refuse_unsafe([path])
        self.is_selection |= item.get("selection") is True
        lfs = item.get("lfs")
        facts = lfs if isinstance(lfs, dict) else item
        size, digest = facts.get("size", item.get("size")), facts.get("oid")
        if item.get("type") != "file" or type(size) is not int or not 0 <= size <= LARGEST_FILE:
            raise incomplete(self.repo, f"the entry {path!r} has no valid type or size")
        if isinstance(digest, str) and digest and not digest.strip("*"):
            self.masked[path] = size
            return
        try:
            parsed = Digest.of(digest, lfs=facts is lfs)
        except ValueError:
            raise incomplete(self.repo, f"it has no digest for {path!r}") from None
        pointer_id, xet_hash = (item.get("oid"), item.get("xetHash")) if parsed.is_lfs else (None, None)
        self.entries[path] = Entry(path, size, parsed, _hash_or_none(pointer_id), _hash_or_none(xet_hash))


def _hash_or_none(value: Any) -> str | None:
    return value if is_hash(value) else None


class Siblings:
    """Reads the answer to `revision?blobs=true`. Raises ListingError unless each file has a size and a digest."""

    def __init__(self, repo: RepoId, pin: Pin, info: dict[str, Any]) -> None:
        items = info.get("siblings")
        if info.get("sha") != pin.commit or not isinstance(items, list) or not items:
            raise incomplete(repo, "it has no files, or is of another commit")
        self.tree = FileListBuilder(repo)
        self.tree.add([_as_in_a_tree(item) if isinstance(item, dict) else None for item in items])
        self._lacks_known_file = any(name not in self.tree for name in pin.some_files)

    def is_whole(self, total_size: object) -> bool:
        """`total_size` is what the treesize route gave, if the endpoint has it."""
        sizes = [*(entry.size for entry in self.tree.entries.values()), *self.tree.masked.values()]
        if self._lacks_known_file:
            return False
        return sum(sizes) == total_size if type(total_size) is int else len(sizes) < _NEVER_CUT_BELOW


def _as_in_a_tree(item: dict[str, Any]) -> dict[str, Any]:
    entry = {"type": "file", "path": item.get("rfilename"), "size": item.get("size"), "oid": item.get("blobId")}
    if isinstance(lfs := item.get("lfs"), dict):
        entry["lfs"] = {"size": lfs.get("size", entry["size"]), "oid": lfs.get("sha256")}
    return entry


class HubRegistry:
    """Lists repos, in few calls: an anonymous user has 500 in five minutes."""

    def __init__(self, site: Site, settings: Settings, monitor: Monitor) -> None:
        self.name = site.base
        self._site, self._monitor = site, monitor
        self._api, self._brief = ApiClient(site, settings, monitor), settings.tuning.brief_patience

    async def pin(self, repo: RepoId, revision: str, patience: Patience, *, with_files: bool = False) -> Pin:
        url, refuse = self.url(repo, "revision", revision), partial(refusal, self._site, repo, revision)
        try:
            call = ApiCall(url.with_query("blobs=true") if with_files else url, dict, refuse)
            info, _ = await self._api.ask(call, patience)
        except Fault as fault:
            if with_files and fault.final and fault.kind in ("server", "not-found", "access"):
                return await self.pin(repo, revision, patience)  # a gateway may refuse the query
            raise
        commit = info.get("sha")
        if not is_hash(commit) or (is_hash(revision) and commit != revision):
            raise incomplete(repo, f"the endpoint names no commit, or another one, for {revision!r}")
        siblings = info.get("siblings")
        names = [item.get("rfilename") for item in siblings if isinstance(item, dict)] if type(siblings) is list else []
        restricted = bool(info.get("gated") or info.get("private"))
        some_files = tuple(name for name in names if type(name) is str)
        now = info.get("id")
        renamed_to = now if isinstance(now, str) and is_repo_id(now) and now.lower() != repo.id.lower() else None
        pin = Pin(
            commit, commit, restricted, some_files, private=info.get("private") is not False, renamed_to=renamed_to
        )
        if with_files and not restricted and len(some_files) <= _FEW_FILES:
            with contextlib.suppress(ListingError):
                tree = Siblings(repo, pin, info).tree
                if not (tree.masked or any(map(is_reserved, some_files))):
                    return replace(pin, files=tree.entries)
        return pin

    async def file_list(
        self, repo: RepoId, pin: Pin, patience: Patience, subset: Subset | None = None
    ) -> FileListReply:
        """A repo that fits on one page is always listed whole, since that costs no more."""
        pages = _Pages(self, repo, pin, patience, "")
        tree, folders = FileListBuilder(repo), None
        try:
            tree.add(await pages.next())
        except Fault as fault:
            if not _is_route_refused(fault, pin):
                raise
            return await self._file_list_without_tree(repo, pin, patience, subset, fault)
        if subset and pages.has_more:
            part = tree.copy()
            if (folders := await self._list_subset(part, pin, patience, subset)) is not None:
                tree = part
        while folders is None and pages.has_more:
            tree.add(await pages.next())
        # A proxy that strips the Link header would otherwise pass off page one as the whole.
        expected = pin.some_files if folders is None or not subset else _within(pin.some_files, subset.names, folders)
        if unlisted := next((name for name in expected if name not in tree), None):
            raise incomplete(repo, f"the repo has {unlisted!r}, and the list lacks it")
        return await self._as_file_list(tree, pin, folders, pages.answered_by)

    async def _file_list_without_tree(
        self, repo: RepoId, pin: Pin, patience: Patience, subset: Subset | None, refused: Fault
    ) -> FileListReply:
        """From the revision's `siblings`, for a proxy such as Nexus that does not pass the tree route on."""

        def unusable(why: str) -> Fault:
            detail = f"the endpoint refuses the tree route of {repo} ({refused.detail}), and {why}"
            error = refused.error if refused.kind == "not-found" else ListingError
            return Fault("listing", detail, hint=_USE_A_LOCK, final=True, error=error)

        refuse = partial(refusal, self._site, repo, pin.commit)
        url = self.url(repo, "revision", pin.ref).with_query("blobs=true")
        try:
            info, response = await self._api.ask(ApiCall(url, dict, refuse), patience)
            siblings = Siblings(repo, pin, info)
        except Fault as fault:
            raise unusable("revision?blobs=true as well") if fault.final and fault.kind == "server" else fault from None
        except ListingError:
            raise unusable("its revision?blobs=true lacks sizes or digests, or is of another commit") from None
        total = None
        with contextlib.suppress(Fault):
            call = ApiCall(self.url(repo, "treesize", pin.ref), dict, refuse)
            total = (await self._api.ask(call, Patience(self._brief, waits_out_limits=False)))[0].get("size")
        if siblings.is_whole(total):
            return await self._as_file_list(siblings.tree, pin, None, response.url)
        if subset and not subset.folders and await self._add_named(siblings.tree, pin, patience, subset.names):
            return await self._as_file_list(siblings.tree, pin, frozenset(), response.url)
        raise unusable("the list in its revision?blobs=true may be cut short")

    async def _add_named(self, tree: FileListBuilder, pin: Pin, patience: Patience, names: frozenset[str]) -> bool:
        """Add the named files that a cut list lacks. False if one is a folder, or the endpoint cannot describe it."""
        lacking = frozenset(name for name in names if name not in tree)
        if _within([*tree.entries, *tree.masked], frozenset(), lacking):
            return False
        if await self._list_subset(tree, pin, patience, Subset(lacking)) is not None:
            return True
        if lacking & tree.folders:
            return False
        for name in sorted(lacking):
            try:
                refuse_unsafe([name])
                response = await self._api.retrying(partial(self._head, tree.repo, pin, name), patience)
            except Fault as fault:
                if not _is_route_refused(fault, pin):
                    raise
                return False
            if response.status_code != 404:
                if not (entry := _entry_from_headers(name, pin, response)):
                    return False
                tree.add([entry], may_repeat=True)
        return True

    async def _head(self, repo: RepoId, pin: Pin, path: str, silence: float) -> Response:
        """A 404 is returned only if it says that the commit has no such file."""
        response = await self._site.request(self._resolve_url(repo, pin, path), silence, _PLAIN, method="HEAD")
        is_absent = response.status_code == 404 and response.headers.get("x-error-code") == "EntryNotFound"
        if response.status_code >= 400 and not is_absent:
            raise await refusal(self._site, repo, pin.commit, response)
        await skim(response)
        return response

    def _resolve_url(self, repo: RepoId, pin: Pin, path: str) -> Url:
        return Url(f"{self._site.base}/{quote(repo.url_path)}/resolve/{quote(pin.ref, safe='')}/{quote(path)}")

    async def _as_file_list(
        self, tree: FileListBuilder, pin: Pin, folders: frozenset[str] | None, answered_by: Url
    ) -> FileListReply:
        """`folders` are those that were listed in full. None is all of them."""
        repo, why_masked = tree.repo, None
        is_whole = not (tree.leave_out_reserved(self._monitor) or tree.masked or tree.is_selection) and folders is None
        if tree.masked:
            message = await self._why_refused(repo, pin, min(tree.masked)) if self._site.has_token else ""
            why_masked = gated(self._site, repo, answered_by, message)
        file_list = FileList(repo, pin.commit, tree.entries, is_whole)
        return FileListReply(file_list, folders or frozenset(), tree.masked, why_masked)

    async def _why_refused(self, repo: RepoId, pin: Pin, path: str) -> str:
        """The server's reason for denying a gated repo. Only a request for a file gets one; the file list has none."""
        try:
            response = await self._site.request(self._resolve_url(repo, pin, path), self._brief, {"Range": "bytes=0-0"})
        except Fault:
            return ""
        message = await server_message(self._site, response)
        return message if response.status_code in (401, 403) else ""

    async def history(self, repo: RepoId, branch: str, patience: Patience) -> list[str]:
        """The branch's latest commits in turn with the tags. One page of each is enough."""
        items = await self._ask_optional(self.url(repo, "commits", branch), list, repo, branch, patience)
        commits = [item.get("id") for item in items if isinstance(item, dict)]
        tags = [commit for name, commit in (await self.refs(repo, patience)).items() if name.startswith("tags/")]
        return list(dict.fromkeys(str(each) for pair in zip_longest(commits, tags) for each in pair if is_hash(each)))

    async def refs(self, repo: RepoId, patience: Patience) -> dict[str, str]:
        answer = await self._ask_optional(self.url(repo, "refs", ""), dict, repo, "", patience)
        return {
            f"{kind}/{item.get('name')}": item["targetCommit"]
            for kind, items in (("heads", answer.get("branches")), ("tags", answer.get("tags")))
            for item in (items if isinstance(items, list) else ())
            if isinstance(item, dict) and is_hash(item.get("targetCommit"))
        }

    async def _ask_optional(self, url: Url, shape: type, repo: RepoId, revision: str, patience: Patience) -> Any:
        """The answer, or an empty one from an endpoint without the route."""
        try:
            return (await self._api.ask(ApiCall(url, shape, partial(refusal, self._site, repo, revision)), patience))[0]
        except Fault as fault:
            if fault.kind == "rate-limited" or not fault.final:
                raise
            return shape()

    def url(self, repo: RepoId, route: str, revision: str, folder: str = "") -> Url:
        path = f"api/{repo.type}s/{quote(repo.id)}/{route}/{quote(revision, safe='')}"
        return Url(f"{self._site.base}/{path}/{quote(folder, safe='')}".rstrip("/"))

    async def ask_for_list(
        self, url: Url, repo: RepoId, pin: Pin, patience: Patience, post: Post | None = None
    ) -> tuple[list[Any], Response]:
        return await self._api.ask(ApiCall(url, list, partial(refusal, self._site, repo, pin.commit), post), patience)

    async def _list_subset(
        self, tree: FileListBuilder, pin: Pin, patience: Patience, subset: Subset
    ) -> frozenset[str] | None:
        """Add the subset to `tree`, and return the folders listed in full. None if the endpoint cannot list parts."""
        repo, names = tree.repo, sorted(subset.names | subset.folders)
        url = self.url(repo, "paths-info", pin.ref)
        brief = patience._replace(seconds=patience.seconds / 6, has_fallback=True)
        try:
            for start in range(0, len(names), _NAMES_PER_CALL):
                post = Post.form({"paths": names[start : start + _NAMES_PER_CALL], "expand": "false"})
                tree.add((await self.ask_for_list(url, repo, pin, brief, post))[0], may_repeat=True)
            folders = [name for name in names if name in tree.folders]
            folders = [name for name in folders if not _within([name], frozenset(), frozenset(folders))]
            if len(folders) > _MOST_FOLDERS:
                return None
            for folder in folders:
                pages, inside = _Pages(self, repo, pin, patience, folder), FileListBuilder(repo)
                while pages.has_more:
                    inside.add(await pages.next())
                paths = [*inside.entries, *inside.masked]
                if not paths or len(_within(paths, frozenset(), frozenset([folder]))) < len(paths):
                    return None  # it has answered for another folder
                tree.merge(inside)
        except Fault as fault:
            if fault.kind == "rate-limited" or (fault.error is AccessError and fault.kind != "access"):
                raise
            return None
        except ListingError:
            return None
        return frozenset(folders)


def _is_route_refused(fault: Fault, pin: Pin) -> bool:
    """A 401 or 403 for a repo that is open to all, and has just been pinned, is a gateway's refusal of the route."""
    kinds = ("server", "not-found") if pin.restricted else ("server", "not-found", "access", "no-repo")
    return fault.final and fault.wait is None and fault.kind in kinds


def _entry_from_headers(path: str, pin: Pin, response: Response) -> dict[str, Any] | None:
    """A tree entry from the answer to a HEAD on resolve. A proxy that drops the commit may have made up the ETag."""
    headers = response.headers
    own = {} if response.is_redirect else headers  # a redirect's own ETag and length are not the file's
    etag = (headers.get("x-linked-etag") or own.get("etag", "")).removeprefix("W/").strip('"')
    size = headers.get("x-linked-size") or own.get("content-length", "")
    if headers.get("x-repo-commit") != pin.commit or not re.fullmatch("[0-9]{1,15}", size):
        return None
    entry = {"type": "file", "path": path, "size": int(size), "oid": etag}
    if re.fullmatch("[0-9a-f]{64}", etag):
        return entry | {"lfs": {"oid": etag}, "oid": None}
    return entry if is_hash(etag) else None


def _within(paths: list[str] | tuple[str, ...], names: frozenset[str], folders: frozenset[str]) -> list[str]:
    prefixes = tuple(f"{folder}/" for folder in folders)
    return [path for path in paths if path in names or path.startswith(prefixes)]


class _Pages:
    """The pages of one folder's recursive file list."""

    def __init__(self, hub: HubRegistry, repo: RepoId, pin: Pin, patience: Patience, folder: str) -> None:
        self._repo = repo
        self._ask = partial(hub.ask_for_list, repo=repo, pin=pin, patience=patience)
        self._first = hub.url(repo, "tree", pin.ref, folder).with_query("recursive=true&expand=false")
        self._url = self.answered_by = self._first
        self._queries = {self._first.query}
        self.has_more = True

    async def next(self) -> list[Any]:
        page, response = await self._ask(self._url)
        link = response.link("next")
        self.answered_by, self.has_more = response.url, link is not None
        if link is not None:
            # Mirrors pass on links that name the origin. Only the cursor is taken, so the token stays here.
            query = link.partition("?")[2]
            if query in self._queries or not page:
                raise incomplete(self._repo, "the endpoint's pages lead nowhere or in a circle")
            self._queries.add(query)
            try:
                self._url = self._first.with_query(query)
            except ValueError:
                raise incomplete(self._repo, "the link to its next page is invalid") from None
        elif self._url is self._first and len(page) == _FULL_PAGE and await self._loses_links():
            raise incomplete(self._repo, "its first page is full, and the link to the next one is lost on the way")
        return page

    async def _loses_links(self) -> bool:
        """The Hub cuts `siblings` too, so it cannot vouch for a full page. A shorter page has to link to the rest."""
        try:
            page, response = await self._ask(self._first.with_query(f"{self._first.query}&limit={_FULL_PAGE // 2}"))
        except Fault as fault:
            if fault.final:
                return False  # an endpoint that knows no limit
            raise
        return len(page) < _FULL_PAGE and response.link("next") is None


class HubFiles:
    """One commit's files at one site, and what its answers have shown about that site."""

    def __init__(self, site: Site, repo: RepoId, ref: str) -> None:
        self.name = site.base
        self.site, self.repo, self.ref = site, repo, ref
        self.prefix = f"{site.base}/{quote(repo.url_path)}/resolve/{quote(ref, safe='')}/"
        self.style: Literal["unknown", "direct", "redirects", "signs-ranges"] = "unknown"
        self._batches: Batches | None = None

    @property
    def has_answered(self) -> bool:
        return self.site.has_answered

    async def expect(self, entries: list[Entry], settings: Settings, monitor: Monitor) -> None:
        """For many files: begin to ask for their URLs in batches, and say if an allowance will still be the bound."""
        tuning = settings.tuning
        batched = list(filter(is_batched, entries)) if settings.lfs_batch else []
        batched = batched if len(batched) >= 2 * tuning.batch_size else []
        if not batched and len(entries) < tuning.least_allowance:
            return
        resolves, is_direct = await self._try_resolve((batched or entries)[0], tuning.brief_patience)
        demands = [(resolves, len(entries))]
        # A cache that serves files itself may pass on the Hub's batches, whose URLs would lead around it.
        if batched and not is_direct:
            self._batches = batches = Batches(self.site, self.repo, batched, tuning)
            await batches.begin()
            if not batches.is_dropped:
                demands = [(resolves, len(entries) - len(batched)), (batches.allowance, batches.calls - 1)]
        if notice := wait_notice(self.name, demands, has_token=self.site.has_token):
            monitor.say("info", notice)

    async def _try_resolve(self, entry: Entry, silence: float) -> tuple[Allowance | None, bool]:
        """The allowance for resolves, and whether the site answers with the file itself."""
        url = Url(self.prefix + quote(entry.path))
        try:
            response = await self.site.request(url, silence, _PLAIN, method="HEAD", follows=entry.digest.is_lfs)
        except Fault:
            return None, False
        await skim(response)
        return Allowance.read(response.headers), response.status_code == 200

    def file(self, entry: Entry) -> FileHandle:
        file, batches = HubFile(self, entry), self._batches
        if batches and not batches.is_dropped and self.style != "direct" and is_batched(entry):
            return BatchedFile(batches, entry, file)
        return file


class HubFile:
    """One file, and the URL that resolving it last led to."""

    def __init__(self, source: HubFiles, entry: Entry) -> None:
        self._source, self._site, self._entry = source, source.site, entry
        self._url: Url | None = None
        self._failures = 0
        self._resolving: anyio.Event | None = None

    async def open(self, span: Span | None, silences: Silences) -> Reply:
        whole = 0, self._entry.size
        if span == whole and self._entry.size <= _LARGEST_UNRANGED:
            span = None
        elif span is None and self._entry.size >= _ALWAYS_RANGED:
            span = whole
        ranged = range_headers(span)
        while True:
            known = self._url
            # A URL that keeps failing may name a server that is gone.
            if (
                known
                and self._failures < _FAILURES_OF_ONE_URL
                and (reply := await self._reuse(known, span, ranged, silences))
            ):
                return reply
            # When a URL expires, every connection finds out at once; one of them resolves for all.
            while self._resolving:
                await self._resolving.wait()
            if self._url is known:
                break
        self._url, self._failures = None, 0
        if self._source.style == "signs-ranges" or not span:
            return await self._resolve(span, ranged, silences)
        self._resolving = resolving = anyio.Event()
        try:
            return await self._resolve(span, ranged, silences)
        finally:
            self._resolving = None
            resolving.set()

    async def _reuse(self, url: Url, span: Span | None, ranged: dict[str, str], silences: Silences) -> Reply | None:
        try:
            response = await self._site.request(url, silences.before_answer, ranged)
            if response.status_code not in _URL_REFUSED:
                reply = await self._reply(response, span, silences)
                self._failures = 0
                return reply
        except Fault as fault:
            self._failures += not (fault.slows_everyone or fault.kind == "bad-range")
            raise
        await skim(response)
        return None

    async def _resolve(self, span: Span | None, ranged: dict[str, str], silences: Silences) -> Reply:
        source, entry, silence = self._source, self._entry, silences.before_answer
        url = Url(source.prefix + quote(entry.path))
        with_range = self._shows_range_to_resolve(span)
        headers = ranged if with_range or not span else lambda hop: ranged if self._is_cdn(hop) else _PLAIN
        response = await self._site.request(url, silence, headers)
        is_cdn = response.url is not url and self._is_cdn(response.url)

        if span and not with_range and response.status_code == (403 if is_cdn else 400):
            await skim(response)
            response, with_range = await self._site.request(url, silence, ranged), True
            if response.status_code < 300 and is_cdn:
                source.style = "signs-ranges"
        if is_cdn and response.status_code in _URL_REFUSED and "x-error-code" not in response.headers:
            await skim(response)
            raise _refused_by_cdn(response, entry)
        # Only an answer that holds the file teaches anything: a redirect may have led to a login page.
        reply = await self._reply(response, span if with_range or is_cdn else None, silences)
        if entry.digest.is_lfs and source.style != "signs-ranges":
            source.style = "redirects" if is_cdn else "direct"
        if not (is_cdn and with_range and span):
            self._url = response.url
        return reply

    def _shows_range_to_resolve(self, span: Span | None) -> bool:
        """The Hub signs a Range that it sees into the URL, which then serves no other.

        But a source that answers directly needs the Range, unless the wanted bytes begin the file anyway.
        """
        if span is None or not self._entry.digest.is_lfs:
            return span is not None
        if self._source.style == "unknown":
            return span[0] > 0 or self._entry.size >= _ALWAYS_RANGED
        return self._source.style != "redirects"

    def _is_cdn(self, url: Url) -> bool:
        """An endpoint may hand the request on to another Hub, whose resolve route is still to come."""
        resolves = url.path.endswith(f"/resolve/{self._source.ref}/{self._entry.path}")
        return not (resolves or self._site.is_own(url))

    async def _reply(self, response: Response, asked: Span | None, silences: Silences) -> Reply:
        refuse = partial(refusal, self._site, self._source.repo, self._source.ref)
        return await open_reply(self._site, response, self._entry, asked, silences, refuse)


def _refused_by_cdn(response: Response, entry: Entry) -> Fault:
    refused = cdn_refusal(response)
    if response.status_code == 400 and entry.xet_hash and entry.size >= _LARGEST_WITHOUT_XET:
        detail = f"{refused.detail}; at {human_size(entry.size)} it needs Xet, which fetchsafe does not support"
        hint = "fetch this file with hf download and hf_xet, then run fetchsafe again to verify it"
        return Fault("needs-xet", detail, hint=hint, final=True)
    return refused


def endpoint_of(address: str) -> str:
    return address


def registry(network: Network, address: str, settings: Settings, monitor: Monitor) -> Registry:
    return HubRegistry(network.site(address, settings), settings, monitor)


def byte_source(network: Network, address: str, repo: RepoId, ref: str, token_from: Settings | None) -> ByteSource:
    return HubFiles(network.site(address, token_from), repo, ref)

"""The Hub's API routes: a revision's commit, and that commit's files."""

import contextlib
from functools import partial
from itertools import zip_longest
from typing import Any
from urllib.parse import quote

import httpx

from fetchsafe.core.errors import AccessError, ListingError
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import Manifest, RepoId, is_hash
from fetchsafe.http.client import Form
from fetchsafe.runtime.monitor import Monitor
from fetchsafe.runtime.settings import Settings
from fetchsafe.sources.api_calls import ApiCalls, Question
from fetchsafe.sources.hub.refusals import gated, refusal, server_message
from fetchsafe.sources.hub.siblings import Siblings
from fetchsafe.sources.hub.tree import Tree, incomplete
from fetchsafe.sources.protocols import Listing, Patience, Pin, Subset
from fetchsafe.sources.site import Site

_FULL_PAGE = 1000
_NAMES_PER_CALL = 500
_MOST_FOLDERS = 50
_ROUTE_REFUSED = ("server", "not-found")
_USE_A_LOCK = "use the lock command on a machine that reaches the Hub, and name its lock file here with --lock"


class HubRegistry:
    """Lists repos, in few calls: an anonymous user has 500 in five minutes."""

    def __init__(self, site: Site, settings: Settings, monitor: Monitor) -> None:
        self.name = site.base
        self._site, self._monitor = site, monitor
        self._calls, self._brief = ApiCalls(site, settings, monitor), settings.tuning.brief_patience

    async def pin(self, repo: RepoId, revision: str, patience: Patience) -> Pin:
        question = Question(self.url(repo, "revision", revision), dict, partial(refusal, self._site, repo, revision))
        info, _ = await self._calls.ask(question, patience)
        commit = info.get("sha")
        if not is_hash(commit) or (is_hash(revision) and commit != revision):
            raise incomplete(repo, f"the endpoint names no commit, or another one, for {revision!r}")
        siblings = info.get("siblings")
        names = [item.get("rfilename") for item in siblings if isinstance(item, dict)] if type(siblings) is list else []
        restricted = bool(info.get("gated") or info.get("private"))
        some_files = tuple(name for name in names if type(name) is str)
        return Pin(commit, commit, restricted, some_files, private=info.get("private") is not False)

    async def listing(self, repo: RepoId, pin: Pin, patience: Patience, subset: Subset | None = None) -> Listing:
        """A repo that fits on one page is always listed whole, since that costs no more."""
        pages = _Pages(self, repo, pin, patience, "")
        tree, folders = Tree(repo), None
        try:
            tree.add(await pages.next())
        except Fault as fault:
            if not (fault.final and fault.kind in _ROUTE_REFUSED and fault.wait is None):
                raise
            return await self._listing_without_tree(repo, pin, patience, subset, fault)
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
        return await self._as_listing(tree, pin, folders, pages.answered_by)

    async def _listing_without_tree(
        self, repo: RepoId, pin: Pin, patience: Patience, subset: Subset | None, refused: Fault
    ) -> Listing:
        """From the revision's `siblings`, for a proxy such as Nexus that does not pass the tree route on."""

        def unusable(why: str) -> Fault:
            detail = f"the endpoint refuses the tree route of {repo} ({refused.detail}), and {why}"
            error = refused.error if refused.kind == "not-found" else ListingError
            return Fault("listing", detail, hint=_USE_A_LOCK, final=True, error=error)

        refuse = partial(refusal, self._site, repo, pin.commit)
        url = self.url(repo, "revision", pin.ref).copy_with(query=b"blobs=true")
        try:
            info, response = await self._calls.ask(Question(url, dict, refuse), patience)
            siblings = Siblings(repo, pin, info)
        except Fault as fault:
            raise unusable("revision?blobs=true as well") if fault.final and fault.kind == "server" else fault from None
        except ListingError:
            raise unusable("its revision?blobs=true lacks sizes or digests, or is of another commit") from None
        total = None
        with contextlib.suppress(Fault):
            question = Question(self.url(repo, "treesize", pin.ref), dict, refuse)
            total = (await self._calls.ask(question, Patience(self._brief, waits_out_limits=False)))[0].get("size")
        if siblings.is_whole(total):
            return await self._as_listing(siblings.tree, pin, None, response.url)
        if subset and siblings.covers(subset):
            return await self._as_listing(siblings.tree, pin, frozenset(), response.url)
        raise unusable("the list in its revision?blobs=true may be cut short")

    async def _as_listing(
        self, tree: Tree, pin: Pin, folders: frozenset[str] | None, answered_by: httpx.URL
    ) -> Listing:
        """`folders` are those that were listed in full. None is all of them."""
        repo, why_masked = tree.repo, None
        is_whole = not (tree.leave_out_reserved(self._monitor) or tree.masked) and folders is None
        if tree.masked:
            message = await self._why_refused(repo, pin, min(tree.masked)) if self._site.has_token else ""
            why_masked = gated(self._site, repo, answered_by, message)
        manifest = Manifest(repo, pin.commit, tree.entries, is_whole)
        return Listing(manifest, folders or frozenset(), tree.masked, why_masked)

    async def _why_refused(self, repo: RepoId, pin: Pin, path: str) -> str:
        """A gated repo's listing withholds digests without a word. Only the refusal of a file says why."""
        url = httpx.URL(f"{self._site.base}/{quote(repo.url_path)}/resolve/{quote(pin.ref, safe='')}/{quote(path)}")
        try:
            response = await self._site.request(url, self._brief, {"Range": "bytes=0-0"})
        except Fault:
            return ""
        message = await server_message(self._site, response)
        return message if response.status_code in (401, 403) else ""

    async def history(self, repo: RepoId, branch: str, patience: Patience) -> list[str]:
        """The branch's latest commits in turn with the tags. One page of each is enough."""

        async def ask(url: httpx.URL, shape: type) -> Any:
            try:
                return (
                    await self._calls.ask(Question(url, shape, partial(refusal, self._site, repo, branch)), patience)
                )[0]
            except Fault as fault:
                if fault.kind == "rate-limited" or not fault.final:
                    raise
                return shape()  # an endpoint without the route

        commits = await ask(self.url(repo, "commits", branch), list)
        tags = (await ask(httpx.URL(str(self.url(repo, "refs", "")).rstrip("/")), dict)).get("tags")
        both = zip_longest(commits, tags if isinstance(tags, list) else [])
        ids = (item.get("id") or item.get("targetCommit") for pair in both for item in pair if isinstance(item, dict))
        return list(dict.fromkeys(str(commit) for commit in ids if is_hash(commit)))

    def url(self, repo: RepoId, route: str, revision: str, folder: str = "") -> httpx.URL:
        path = f"api/{repo.type}s/{quote(repo.id)}/{route}/{quote(revision, safe='')}"
        return httpx.URL(f"{self._site.base}/{path}/{quote(folder, safe='')}".rstrip("/"))

    async def ask_for_list(
        self, url: httpx.URL, repo: RepoId, pin: Pin, patience: Patience, form: Form | None = None
    ) -> tuple[list[Any], httpx.Response]:
        return await self._calls.ask(
            Question(url, list, partial(refusal, self._site, repo, pin.commit), form), patience
        )

    async def _list_subset(self, tree: Tree, pin: Pin, patience: Patience, subset: Subset) -> frozenset[str] | None:
        """Add the subset to `tree`, and return the folders listed in full. None if the endpoint cannot list parts."""
        repo, names = tree.repo, sorted(subset.names | subset.folders)
        url = self.url(repo, "paths-info", pin.ref)
        brief = patience._replace(seconds=patience.seconds / 6, has_fallback=True)
        try:
            for start in range(0, len(names), _NAMES_PER_CALL):
                form: Form = {"paths": names[start : start + _NAMES_PER_CALL], "expand": "false"}
                tree.add((await self.ask_for_list(url, repo, pin, brief, form))[0], may_repeat=True)
            folders = [name for name in names if name in tree.folders]
            folders = [name for name in folders if not _within([name], frozenset(), frozenset(folders))]
            if len(folders) > _MOST_FOLDERS:
                return None
            for folder in folders:
                pages, inside = _Pages(self, repo, pin, patience, folder), Tree(repo)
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


def _within(paths: list[str] | tuple[str, ...], names: frozenset[str], folders: frozenset[str]) -> list[str]:
    prefixes = tuple(f"{folder}/" for folder in folders)
    return [path for path in paths if path in names or path.startswith(prefixes)]


class _Pages:
    """The pages of one folder's recursive listing."""

    def __init__(self, hub: HubRegistry, repo: RepoId, pin: Pin, patience: Patience, folder: str) -> None:
        self._repo = repo
        self._ask = partial(hub.ask_for_list, repo=repo, pin=pin, patience=patience)
        self._first = hub.url(repo, "tree", pin.ref, folder).copy_with(query=b"recursive=true&expand=false")
        self._url = self.answered_by = self._first
        self._queries = {self._first.query}
        self.has_more = True

    async def next(self) -> list[Any]:
        page, response = await self._ask(self._url)
        self.answered_by, self.has_more = response.url, "next" in response.links
        if self.has_more:
            # Mirrors pass on links that name the origin. Only the cursor is taken, so the token stays here.
            query = response.links["next"]["url"].partition("?")[2].encode("ascii", "replace")
            if query in self._queries or not page:
                raise incomplete(self._repo, "the endpoint's pages lead nowhere or in a circle")
            self._queries.add(query)
            try:
                self._url = self._first.copy_with(query=query)
            except httpx.InvalidURL:
                raise incomplete(self._repo, "the link to its next page is invalid") from None
        elif self._url is self._first and len(page) == _FULL_PAGE and await self._loses_links():
            raise incomplete(self._repo, "its first page is full, and the link to the next one is lost on the way")
        return page

    async def _loses_links(self) -> bool:
        """The Hub cuts `siblings` too, so it cannot vouch for a full page. A shorter page has to link to the rest."""
        try:
            page, response = await self._ask(self._first.copy_add_param("limit", _FULL_PAGE // 2))
        except Fault as fault:
            if fault.final:
                return False  # an endpoint that knows no limit
            raise
        return len(page) < _FULL_PAGE and "next" not in response.links

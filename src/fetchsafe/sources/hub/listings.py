"""The Hub's API routes: a revision's commit, and that commit's files."""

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
from fetchsafe.sources.hub.refusals import gated, refusal
from fetchsafe.sources.hub.tree import Tree, incomplete
from fetchsafe.sources.protocols import Listing, Patience, Pin, Subset
from fetchsafe.sources.site import Site

_FULL_PAGE = 1000
_NAMES_PER_CALL = 500
_MOST_FOLDERS = 50


class HubRegistry:
    """Lists repos, in few calls: an anonymous user has 500 in five minutes."""

    def __init__(self, site: Site, settings: Settings, monitor: Monitor) -> None:
        self.name = site.base
        self._site, self._monitor = site, monitor
        self._calls = ApiCalls(site, settings, monitor)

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
        tree.add(await pages.next())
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
        is_whole = not (tree.leave_out_reserved(self._monitor) or tree.masked) and folders is None
        why_masked = gated(self._site, repo, pages.answered_by) if tree.masked else None
        return Listing(
            Manifest(repo, pin.commit, tree.entries, is_whole),
            folders or frozenset(),
            tree.masked,
            why_masked,
        )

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

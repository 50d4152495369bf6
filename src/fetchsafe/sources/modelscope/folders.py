"""Listing a ModelScope repo's folders in full. A model's listing is cut without a word, and a dataset's has pages."""

from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import quote

import httpx

from fetchsafe.core.faults import Fault
from fetchsafe.core.model import RepoId
from fetchsafe.names.paths import refuse_unsafe
from fetchsafe.sources.api_calls import Question
from fetchsafe.sources.modelscope.access import CHECK_ENDPOINT, incomplete, no_revision, refusal
from fetchsafe.sources.site import Site

_CUT_AT = 3000
_PAGE = 200

Item = dict[str, Any]
Ask = Callable[[Question], Awaitable[tuple[Any, httpx.Response]]]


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
        url = httpx.URL(f"{repo_url(self._site, self._repo)}/{route}", params=query)
        answer, _ = await self._ask(Question(url, dict, self._refusal, hint=CHECK_ENDPOINT))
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

    async def _refusal(self, response: httpx.Response) -> Fault:
        fault = await refusal(self._site, self._repo, self._ref, response)
        # The service gives a stray 403 in the middle of a long listing.
        return Fault("server", fault.detail) if response.status_code == 403 and self._has_listed else fault

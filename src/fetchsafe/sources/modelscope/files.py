"""Asking ModelScope for bytes of a file."""

from functools import partial

import httpx

from fetchsafe.core.errors import ListingError, NotFoundError
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import Entry, RepoId
from fetchsafe.core.ranges import Span
from fetchsafe.http.body import body_of
from fetchsafe.http.client import skim
from fetchsafe.sources.api_calls import ask_once
from fetchsafe.sources.modelscope.access import refusal
from fetchsafe.sources.modelscope.folders import Folders, repo_url
from fetchsafe.sources.protocols import Reply, Silences
from fetchsafe.sources.replies import read_reply
from fetchsafe.sources.site import Site

_WITH_BYTES = (200, 203, 206)


class Files:
    """One revision's files at one site."""

    def __init__(self, site: Site, repo: RepoId, ref: str) -> None:
        self.name, self._site, self._repo, self._ref = site.base, site, repo, ref

    @property
    def has_answered(self) -> bool:
        return self._site.has_answered

    def file(self, entry: Entry) -> "File":
        return File(self._site, self._repo, self._ref, entry)


class File:
    """One file, and the signed URL that it last came from. That is given up at its first failure."""

    def __init__(self, site: Site, repo: RepoId, ref: str, entry: Entry) -> None:
        self._site, self._repo, self._ref, self._entry = site, repo, ref, entry
        self._signed: httpx.URL | None = None
        self._is_known_to_exist = False

    async def open(self, span: Span | None, silences: Silences) -> Reply:
        response = await self._request(span, silences.before_answer)
        if response.status_code not in _WITH_BYTES:
            raise await self._refusal(response, silences.before_answer)
        try:
            reply = await read_reply(response, self._entry, span, self._site.redact)
        except BaseException:
            body_of(response).close()
            self._signed = None
            raise
        body_of(response).silence = silences.in_body
        self._site.has_delivered = True
        self._signed, self._is_known_to_exist = None if self._site.is_own(response.url) else response.url, True
        return reply

    async def _request(self, span: Span | None, silence: float) -> httpx.Response:
        headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={span[0]}-{span[1] - 1}"} if span else {})
        if signed := self._signed:
            try:
                response = await self._site.request(signed, silence, headers)
            except Fault:
                self._signed = None
                raise
            if response.status_code in _WITH_BYTES:
                return response
            self._signed = None
            await skim(response)
        url = httpx.URL(repo_url(self._site, self._repo), params={"Revision": self._ref, "FilePath": self._entry.path})
        return await self._site.request(url, silence, headers)

    async def _refusal(self, response: httpx.Response, silence: float) -> Fault:
        status, is_own = response.status_code, self._site.is_own(response.url)
        fault = await refusal(self._site, self._repo, self._ref, response)
        if status == 416:
            return Fault("bad-range", f"{response.url.host} refused a valid range (HTTP 416)")
        if not is_own and fault.final:
            detail = f"the CDN at {response.url.host} refused the file (HTTP {status})"
            return Fault("cdn-refused", detail, hint="a firewall or a proxy may block that host")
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
        """A missing file gives 500, as a passing failure does. The listing tells them apart."""
        folders = Folders(self._site, self._repo, self._ref, partial(ask_once, self._site, silence=silence))
        try:
            self._is_known_to_exist = await folders.has(self._entry.path)
        except (Fault, ListingError):
            return False
        return not self._is_known_to_exist

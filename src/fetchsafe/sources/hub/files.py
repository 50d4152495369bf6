"""Asking a Hub or a mirror for bytes of a file: resolving it once, and living with signed URLs."""

from typing import Literal
from urllib.parse import quote

import anyio
import httpx

from fetchsafe.core.faults import Fault
from fetchsafe.core.model import Entry, RepoId
from fetchsafe.core.ranges import Span
from fetchsafe.core.units import GIB, MIB, human_size
from fetchsafe.http.body import body_of
from fetchsafe.http.client import skim
from fetchsafe.sources.hub.refusals import refusal
from fetchsafe.sources.protocols import Reply, Silences
from fetchsafe.sources.replies import read_reply
from fetchsafe.sources.site import Site

_PLAIN = {"Accept-Encoding": "identity"}
_URL_REFUSED = (400, 401, 403, 404, 410)
_FAILURES_OF_ONE_URL = 2
_LARGEST_UNRANGED = MIB
# Servers refuse to send a very large file whole, so from here on not even a first or a last try goes without a Range.
_ALWAYS_RANGED = 10 * GIB
_LARGEST_WITHOUT_XET = 50 * 10**9


class HubFiles:
    """One commit's files at one site, and what its answers have shown about that site."""

    def __init__(self, site: Site, repo: RepoId, ref: str) -> None:
        self.name = site.base
        self.site, self.repo, self.ref = site, repo, ref
        self.prefix = f"{site.base}/{quote(repo.url_path)}/resolve/{quote(ref, safe='')}/"
        self.style: Literal["unknown", "direct", "redirects", "signs-ranges"] = "unknown"

    @property
    def has_answered(self) -> bool:
        return self.site.has_answered

    def file(self, entry: Entry) -> "HubFile":
        return HubFile(self, entry)


class HubFile:
    """One file, and the URL that resolving it last led to."""

    def __init__(self, source: HubFiles, entry: Entry) -> None:
        self._source, self._site, self._entry = source, source.site, entry
        self._url: httpx.URL | None = None
        self._failures = 0
        self._resolving: anyio.Event | None = None

    async def open(self, span: Span | None, silences: Silences) -> Reply:
        whole = 0, self._entry.size
        if span == whole and self._entry.size <= _LARGEST_UNRANGED:
            span = None
        elif span is None and self._entry.size >= _ALWAYS_RANGED:
            span = whole
        ranged = _PLAIN | {"Range": f"bytes={span[0]}-{span[1] - 1}"} if span else _PLAIN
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

    async def _reuse(
        self, url: httpx.URL, span: Span | None, ranged: dict[str, str], silences: Silences
    ) -> Reply | None:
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
        url = httpx.URL(source.prefix + quote(entry.path))
        with_range = self._shows_range_to_resolve(span)
        headers = ranged if with_range or not span else lambda hop: ranged if self._is_cdn(hop) else _PLAIN
        response = await self._site.request(url, silence, headers)
        is_cdn = response.url is not url and self._is_cdn(response.url)

        if span and not with_range and response.status_code == (403 if is_cdn else 400):
            await skim(response)
            response, with_range = await self._site.request(url, silence, ranged), True
            if response.is_success and is_cdn:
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

    def _is_cdn(self, url: httpx.URL) -> bool:
        """An endpoint may hand the request on to another Hub, whose resolve route is still to come."""
        resolves = url.path.endswith(f"/resolve/{self._source.ref}/{self._entry.path}")
        return not (resolves or self._site.is_own(url))

    async def _reply(self, response: httpx.Response, asked: Span | None, silences: Silences) -> Reply:
        if response.status_code == 416:
            await skim(response)
            raise Fault("bad-range", f"{response.url.host} refused a valid range (HTTP 416)")
        if response.status_code not in (200, 203, 206):
            raise await refusal(self._site, self._source.repo, self._source.ref, response)
        try:
            reply = await read_reply(response, self._entry, asked, self._site.redact)
        except BaseException:
            body_of(response).close()
            raise
        body_of(response).silence = silences.in_body
        self._site.has_delivered, reply.warnings = True, self._site.take_warnings()
        return reply


def _refused_by_cdn(response: httpx.Response, entry: Entry) -> Fault:
    refused = f"the CDN at {response.url.host} refused the file (HTTP {response.status_code})"
    if response.status_code == 400 and entry.xet_hash and entry.size >= _LARGEST_WITHOUT_XET:
        detail = f"{refused}; at {human_size(entry.size)} it needs Xet, which fetchsafe does not support"
        hint = "fetch this file with hf download and hf_xet, then run fetchsafe again to verify it"
        return Fault("needs-xet", detail, hint=hint, final=True)
    return Fault("cdn-refused", refused, hint="a firewall or a proxy may block that host: try --mirror")

"""Asking one source for bytes of a file: resolving it once, and living with signed URLs."""

import threading
from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import quote

import httpx

from fetchsafe.core.faults import Fault
from fetchsafe.core.model import Entry, RepoId
from fetchsafe.core.ranges import Span
from fetchsafe.core.units import human_size
from fetchsafe.http.pipes import Watch
from fetchsafe.sources.refusals import refusal
from fetchsafe.sources.replies import Reply, read_reply
from fetchsafe.sources.site import Site, skim

_PLAIN = {"Accept-Encoding": "identity"}
_URL_REFUSED = (400, 401, 403, 404, 410)
_LARGEST_WITHOUT_XET = 50 * 10**9
_FAILURES_OF_ONE_URL = 2


@dataclass
class Address:
    """Where one source last sent us for one file."""

    url: httpx.URL | None = None
    failures: int = 0
    renewal: threading.Lock = field(default_factory=threading.Lock)


class FileSource:
    def __init__(self, site: Site, repo: RepoId, ref: str) -> None:
        self.site = site
        self._repo, self._ref = repo, ref
        self._prefix = f"{site.base}/{quote(repo.url_path)}/resolve/{quote(ref, safe='')}/"
        self._style: Literal["unknown", "direct", "redirects", "signs-ranges"] = "unknown"

    def open(self, entry: Entry, address: Address, span: Span | None, watch: Watch) -> Reply:
        """The bytes of `span`, or of the whole file for None. The reply says what really came."""
        if span == (0, entry.size):
            span = None
        ranged = _PLAIN | {"Range": f"bytes={span[0]}-{span[1] - 1}"} if span else _PLAIN
        while True:
            known = address.url
            # A URL that keeps failing may name a server that is gone.
            if known and address.failures < _FAILURES_OF_ONE_URL:
                try:
                    response = self.site.get(known, watch, ranged)
                    if response.status_code not in _URL_REFUSED:
                        reply = self._reply(response, entry, span)
                        address.failures = 0
                        return reply
                except Fault as fault:
                    address.failures += not (fault.slows_everyone or fault.kind == "bad-range")
                    raise
                skim(response)
            # When a URL expires, every connection finds out at once; one of them resolves for all.
            with address.renewal:
                if address.url is not known:
                    continue
                address.url, address.failures = None, 0
                if self._style != "signs-ranges":
                    return self._resolve(entry, address, span, ranged, watch)
            return self._resolve(entry, address, span, ranged, watch)

    def _resolve(
        self, entry: Entry, address: Address, span: Span | None, ranged: dict[str, str], watch: Watch
    ) -> Reply:
        url = httpx.URL(self._prefix + quote(entry.path))
        # The Hub signs a Range that it sees into the URL, which then serves no other. But a source that answers
        # directly needs the Range, unless the wanted bytes begin the file anyway.
        if self._style == "unknown":
            with_range = span is not None and (span[0] > 0 or not entry.digest.is_lfs)
        else:
            with_range = self._style != "redirects" or not entry.digest.is_lfs
        response = self.site.get(url, watch, ranged if with_range else _PLAIN, ranged)
        elsewhere = not self.site.is_own(response.url)

        if elsewhere and span and not with_range and response.status_code == 403:
            skim(response)
            response, with_range = self.site.get(url, watch, ranged), True
            if response.is_success:
                self._style = "signs-ranges"
        if elsewhere and response.status_code in _URL_REFUSED and "x-error-code" not in response.headers:
            skim(response)
            raise _refused_by_cdn(response, entry)
        # Only an answer that holds the file teaches anything: a redirect may have led to a login page.
        reply = self._reply(response, entry, span if with_range or elsewhere else None)
        if entry.digest.is_lfs and self._style != "signs-ranges":
            self._style = "redirects" if elsewhere else "direct"
        if not (elsewhere and with_range and span):
            address.url = response.url
        return reply

    def _reply(self, response: httpx.Response, entry: Entry, asked: Span | None) -> Reply:
        if response.status_code == 416:
            skim(response)
            raise Fault("bad-range", f"{response.url.host} refused a valid range (HTTP 416)")
        if response.status_code not in (200, 203, 206):
            raise refusal(response, self.site, self._repo, self._ref)
        try:
            return read_reply(response, entry, asked, self.site.redact)
        except BaseException:
            response.close()
            raise


def _refused_by_cdn(response: httpx.Response, entry: Entry) -> Fault:
    refused = f"the CDN at {response.url.host} refused the file (HTTP {response.status_code})"
    if entry.digest.is_lfs and (response.status_code == 400 or entry.size >= _LARGEST_WITHOUT_XET):
        detail = f"{refused}; at {human_size(entry.size)} it needs Xet, which fetchsafe does not speak"
        hint = "fetch this file with hf download and hf_xet, then run fetchsafe again to verify it"
        return Fault("needs-xet", detail, hint=hint, final=response.status_code == 400)
    hint = "a firewall may block that host: try --mirror; if the file needs Xet, fetch it with hf download"
    return Fault("cdn-refused", refused, hint=hint)

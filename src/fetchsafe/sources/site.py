"""Requests to one server, and what commands share between them. This is the only place that sends a token."""

import contextlib
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Mapping
from urllib.parse import urljoin, urlsplit

import anyio

from fetchsafe.core.errors import UsageError
from fetchsafe.core.faults import BadRedirect, Fault
from fetchsafe.http.client import Client, Post, skim
from fetchsafe.http.messages import Response
from fetchsafe.http.urls import Url
from fetchsafe.runtime.settings import Settings
from fetchsafe.runtime.workers import workers
from fetchsafe.sources.protocols import FileListReply

_MOST_REDIRECTS = 10
_MOST_WARNINGS = 10
_LONGEST_WARNING = 500
_MOST_ENTRIES_KEPT = 200_000
_BAD_REDIRECT_HINT = "check the endpoint and any proxy, or try --mirror"

ReadToken = Callable[[], str | None]


class Site:
    """A base URL and the credentials that belong to it. `read_token` may block, and is asked again after a 401."""

    def __init__(
        self, client: Client, address: str, read_token: ReadToken | None = None, cookie: str | None = None
    ) -> None:
        """`cookie` names one in which this server wants the token as well."""
        try:
            url = Url(address if "/" in address.partition("//")[2] else f"{address}/")
        except ValueError:
            raise UsageError("the endpoint or a mirror is not a valid URL", "check --endpoint and --mirror") from None
        self.base = str(url).rstrip("/")
        self.has_answered = False
        self.is_slow = False
        """The site has needed the user's raised timeout for an API call."""
        self.has_delivered = False
        """The site has answered with a file."""
        self.is_mirror = read_token is None
        self._client, self._origin = client, url.server
        self._password = url.basic_credentials
        self._secrets = {url.login[1], str(self._password).removeprefix("Basic ")} - {""} if url.login else set()
        self._read_token = None if url.login else read_token
        self._cookie = cookie
        self._token: str | None = None
        self._token_reads = 0
        self._reading_token = anyio.Lock()
        self._cdns_that_answered: set[str] = set()
        self._warned_topics: set[str] = set()
        self._warnings: list[str] = []

    @property
    def has_token(self) -> bool:
        return self._token is not None

    def is_own(self, url: Url) -> bool:
        return url.server == self._origin

    def cdn_of(self, url: Url) -> str:
        """The URL's host, or the empty string if that is this site."""
        return "" if self.is_own(url) else url.netloc

    def redact(self, text: str) -> str:
        """Servers sometimes quote the request back."""
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text

    def take_warnings(self) -> list[str]:
        """What the server has said in X-HF-Warning since the last call: as in hf, once for each topic."""
        warnings, self._warnings = self._warnings, []
        return warnings

    async def request(
        self,
        url: Url,
        silence: float,
        headers: Mapping[str, str] | Callable[[Url], Mapping[str, str]],
        post: Post | None = None,
        method: str = "GET",
        *,
        follows: bool = True,
    ) -> Response:
        """Follows redirects; a HEAD only within this site. The caller closes the response's body.

        `headers` may depend on where the redirects have led.
        """
        has_renewed = False
        for _ in range(_MOST_REDIRECTS):
            is_own, sent = self.is_own(url), dict(headers(url) if callable(headers) else headers)
            if is_own and self._read_token and not self._token_reads:
                await self._renew_token(0)
            token, reads = self._token, self._token_reads
            if is_own:
                response = await self._client.send(url, sent | self._credentials(), silence, post, method)
                if "x-hf-warning" in response.headers:
                    self._note_warnings(response)
            else:
                response = await self._send_to_cdn(url, sent, silence, post)
            self.has_answered = True
            if response.status_code == 401 and is_own and token and not has_renewed:
                has_renewed = True
                try:
                    await self._renew_token(reads)
                finally:
                    if self._token != token or self._token_reads == reads:
                        response.body.close()
                if self._token != token:
                    continue
            if not (follows and response.is_redirect):
                return response
            await skim(response)
            url = _redirected(response)
            if method == "HEAD" and not self.is_own(url):
                return response
        raise BadRedirect("server", f"{url.host} redirects in a loop", hint=_BAD_REDIRECT_HINT)

    def _credentials(self) -> dict[str, str]:
        headers = {}
        if authorization := self._password or (self._token and f"Bearer {self._token}"):
            headers["Authorization"] = authorization
        if self._token and self._cookie:
            headers["Cookie"] = f"{self._cookie}={self._token}"
        return headers

    async def _send_to_cdn(self, url: Url, headers: dict[str, str], silence: float, post: Post | None) -> Response:
        cdn = url.netloc
        try:
            response = await self._client.send(url, headers, silence, post)
        except Fault as fault:
            fault.cdn = cdn
            if cdn not in self._cdns_that_answered and not fault.hint:
                fault.hint = f"the endpoint redirects to {cdn}, which a firewall may block: allow it, or try --mirror"
            raise
        self._cdns_that_answered.add(cdn)
        return response

    def _note_warnings(self, response: Response) -> None:
        for warning in (value for name, value in response.fields if name == "x-hf-warning"):
            topic, message = (part.strip() for part in (warning.split(";", 1) if ";" in warning else ("", warning)))
            if message and topic not in self._warned_topics and len(self._warned_topics) < _MOST_WARNINGS:
                self._warned_topics.add(topic)
                self._warnings.append(f"{response.url.host} says: {self.redact(message)[:_LONGEST_WARNING]}")

    async def _renew_token(self, reads: int) -> None:
        """When a token expires, every connection finds out at once; one of them asks for all."""
        async with self._reading_token:
            if self._read_token and self._token_reads == reads:
                self._token = await workers().run("other", self._read_token, abandon=True)
                self._token_reads += 1
                if self._token:
                    self._secrets.add(self._token)


def _redirected(response: Response) -> Url:
    location = response.headers["location"]
    with contextlib.suppress(ValueError):
        # A signed URL is used as it is; joining would tidy its path.
        url = Url(location if urlsplit(location).scheme else urljoin(str(response.url), location))
        if url.is_http:
            return url
    detail = f"{response.url.host} redirected to an address that is invalid or not HTTP"
    raise BadRedirect("server", detail, hint=_BAD_REDIRECT_HINT)


class Network:
    """Serves any number of commands at once, on the one event loop that made it."""

    def __init__(self) -> None:
        self._client = Client()
        self._sites: dict[Hashable, Site] = {}
        self._file_lists: OrderedDict[Hashable, FileListReply] = OrderedDict()
        self.file_list_locks: defaultdict[Hashable, anyio.Lock] = defaultdict(anyio.Lock)
        """So that commands which want one file list at the same time ask for it once."""

    def site(self, address: str, token_from: Settings | None = None) -> Site:
        key = address, token_from.given_token if token_from else False
        if key not in self._sites:
            self._sites[key] = Site(self._client, address, token_from.read_token if token_from else None)
        return self._sites[key]

    def site_with(self, address: str, read_token: ReadToken | None, cookie: str) -> Site:
        """For a registry with a token of its own. It is apart from the Hub's, even at the same address."""
        if (key := (address, read_token, cookie)) not in self._sites:
            self._sites[key] = Site(self._client, address, read_token, cookie)
        return self._sites[key]

    def kept_file_list(self, key: Hashable) -> FileListReply | None:
        if key in self._file_lists:
            self._file_lists.move_to_end(key)
        return self._file_lists.get(key)

    def keep_file_list(self, key: Hashable, listed: FileListReply) -> None:
        """The least recently used make room. The newest stays, whatever its size."""
        self._file_lists[key] = listed
        total = sum(len(kept.file_list.entries) for kept in self._file_lists.values())
        while total > _MOST_ENTRIES_KEPT and len(self._file_lists) > 1:
            total -= len(self._file_lists.popitem(last=False)[1].file_list.entries)

    def close(self) -> None:
        self._client.close()

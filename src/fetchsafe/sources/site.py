"""GET requests to the endpoint or to a mirror. This is the only place that sends the token."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field

import httpx

from fetchsafe.core.errors import UsageError
from fetchsafe.core.faults import Fault
from fetchsafe.core.units import KIB
from fetchsafe.core.version import __version__
from fetchsafe.http.dialer import basic_credentials, origin_of
from fetchsafe.http.pipes import Watch
from fetchsafe.http.transport import Body, Transport

_MOST_REDIRECTS = 10
_REDIRECTS = (301, 302, 303, 307, 308)
_SMALL_BODY = 64 * KIB


class Client:
    """What `httpx.Client` adds to a transport, less its cost: it takes longer over a request than a small file does."""

    def __init__(self) -> None:
        agent = f"fetchsafe/{__version__}"
        origin = os.environ.get("HF_HUB_USER_AGENT_ORIGIN", "").strip()
        if origin and origin.isascii() and origin.isprintable():
            agent += f"; origin/{origin}"
        self._headers = {"User-Agent": agent, "Accept": "*/*"}
        self._transport = Transport()
        self._cookies: httpx.Cookies | None = None

    def get(self, url: httpx.URL, headers: dict[str, str], watch: Watch) -> httpx.Response:
        request = httpx.Request("GET", url, headers=self._headers | headers, extensions={"watch": watch})
        if self._cookies is not None:
            self._cookies.set_cookie_header(request)
        response = self._transport.handle_request(request)
        response.request = request
        # Some company gateways sign a client in with a redirect and a cookie.
        if response.status_code in _REDIRECTS and "set-cookie" in response.headers:
            self._cookies = httpx.Cookies() if self._cookies is None else self._cookies
            self._cookies.extract_cookies(response)
        return response

    def close(self) -> None:
        self._transport.close()


def body_of(response: httpx.Response) -> Body:
    body: Body = response.extensions["body"]
    return body


def skim(response: httpx.Response) -> bytes:
    """The start of a body that is not wanted. Reading a short one to its end keeps the connection."""
    buffer, filled = memoryview(bytearray(_SMALL_BODY)), 0
    try:
        for _ in range(8):
            if not (count := body_of(response).read_into(buffer[filled:])):
                break
            filled += count
    except Fault:
        pass
    finally:
        response.close()
    return bytes(buffer[:filled])


@dataclass
class Site:
    client: Client
    base: str = field(repr=False)
    token: str | None = field(default=None, repr=False)
    has_answered: bool = False

    def __post_init__(self) -> None:
        try:
            url = httpx.URL(self.base)
        except (httpx.InvalidURL, ValueError):
            raise UsageError("the endpoint or a mirror is not a valid URL", "check --endpoint and --mirror") from None
        self._origin = origin_of(url)
        self._secrets = [secret for secret in (self.token, url.password) if secret]
        bearer = self.token and f"Bearer {self.token}"
        self._authorization = basic_credentials(url).decode("ascii") if url.userinfo else bearer
        self.base = str(url.copy_with(userinfo=b"")).rstrip("/")

    def is_own(self, url: httpx.URL) -> bool:
        return origin_of(url) == self._origin

    def redact(self, text: str) -> str:
        """Servers sometimes quote the request back."""
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text

    def get(
        self, url: httpx.URL, watch: Watch, headers: Mapping[str, str], redirected: Mapping[str, str] | None = None
    ) -> httpx.Response:
        """Follow redirects, with the headers `redirected` once they have led to another origin."""
        for _ in range(_MOST_REDIRECTS):
            own = self.is_own(url)
            sent = dict(headers if own or redirected is None else redirected)
            if own and self._authorization:
                sent["Authorization"] = self._authorization
            response = self.client.get(url, sent, watch)
            self.has_answered = True
            if response.status_code not in _REDIRECTS or "location" not in response.headers:
                return response
            skim(response)
            try:
                # A signed URL is used as it is; joining would tidy its path.
                target = httpx.URL(response.headers["location"])
                url = target if target.is_absolute_url else url.join(target)
                url = url.copy_with(userinfo=b"") if url.userinfo else url
                is_valid = url.scheme in ("http", "https") and origin_of(url)[1] and origin_of(url)[2] < 2**16
            except (httpx.InvalidURL, ValueError):
                is_valid = False
            if not is_valid:
                raise Fault("server", f"{response.url.host} redirected to an address that is invalid or not HTTP")
        raise Fault("server", f"{url.host} redirects in a loop")

"""Single requests, with our User-Agent and the cookies that a gateway has set."""

import contextlib
import os
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import urlencode

from fetchsafe.core.faults import Fault
from fetchsafe.core.units import KIB
from fetchsafe.core.version import __version__
from fetchsafe.http.messages import Response
from fetchsafe.http.transport import Transport
from fetchsafe.http.urls import Url

_SMALL_BODY = 64 * KIB


class Post(NamedTuple):
    """The body of a POST."""

    content: bytes
    media_type: str

    @classmethod
    def form(cls, fields: Mapping[str, str | list[str]]) -> "Post":
        return cls(urlencode(fields, doseq=True).encode("ascii"), "application/x-www-form-urlencoded")


class _Cookies:
    """httpx's cookie jar. Few servers set a cookie, so httpx is imported only then."""

    def __init__(self) -> None:
        import httpx

        self.jar, self._request = httpx.Cookies(), httpx.Request

    def headers_for(self, url: Url) -> dict[str, str]:
        request = self._request("GET", str(url))
        with contextlib.suppress(UnicodeError):  # a cookie that is not ASCII cannot be sent back
            self.jar.set_cookie_header(request)
        return {"Cookie": request.headers["cookie"]} if "cookie" in request.headers else {}


class Client:
    """Stands in for `httpx.AsyncClient`, which takes longer over a request than a small file does."""

    def __init__(self) -> None:
        agent = f"fetchsafe/{__version__}"
        origin = os.environ.get("HF_HUB_USER_AGENT_ORIGIN", "").strip()
        if origin and origin.isascii() and origin.isprintable():
            agent += f"; origin/{origin}"
        self._headers = {"User-Agent": agent, "Accept": "*/*"}
        self._transport = Transport()
        self._cookies: _Cookies | None = None

    async def send(
        self, url: Url, headers: Mapping[str, str], silence: float, post: Post | None = None, method: str = "GET"
    ) -> Response:
        """The caller closes the response's body."""
        sent = {**self._headers, **headers}
        if post:
            method, sent = "POST", sent | {"Content-Type": post.media_type, "Content-Length": str(len(post.content))}
        if self._cookies and "Cookie" not in sent:
            sent |= self._cookies.headers_for(url)
        response = await self._transport.send(method, url, sent, post.content if post else b"", silence)
        # Some company gateways sign a client in with a redirect and a cookie.
        if response.is_redirect and "set-cookie" in response.headers:
            self._cookies = self._cookies or _Cookies()
            self._cookies.jar.extract_cookies(response.as_httpx())
        return response

    def close(self) -> None:
        self._transport.close()


async def skim(response: Response) -> bytes:
    """The start of a body that is not wanted. Reading a short one to its end keeps the connection."""
    body = response.body
    buffer, filled = memoryview(bytearray(min(body.length or _SMALL_BODY, _SMALL_BODY))), 0
    try:
        for _ in range(8):
            if not (count := await body.read_into(buffer[filled:], linger=0.1)):
                break
            filled += count
    except Fault:
        pass
    finally:
        body.close()
    return bytes(buffer[:filled])

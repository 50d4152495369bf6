"""Single requests, with our User-Agent and the cookies that a gateway has set."""

import os
from collections.abc import Mapping

import httpx

from fetchsafe.core.faults import Fault
from fetchsafe.core.units import KIB
from fetchsafe.core.version import __version__
from fetchsafe.http.transport import Transport, body_of

REDIRECTS = (301, 302, 303, 307, 308)
_SMALL_BODY = 64 * KIB

Form = Mapping[str, str | list[str]]


class Client:
    """Stands in for `httpx.AsyncClient`, which takes longer over a request than a small file does."""

    def __init__(self) -> None:
        agent = f"fetchsafe/{__version__}"
        origin = os.environ.get("HF_HUB_USER_AGENT_ORIGIN", "").strip()
        if origin and origin.isascii() and origin.isprintable():
            agent += f"; origin/{origin}"
        self._headers = {"User-Agent": agent, "Accept": "*/*"}
        self._transport = Transport()
        self._cookies: httpx.Cookies | None = None

    async def send(
        self, url: httpx.URL, headers: dict[str, str], silence: float, form: Form | None = None, method: str = "GET"
    ) -> httpx.Response:
        """A request with a `form` is a POST. The caller closes the response's body."""
        method, extensions = "POST" if form else method, {"timeout": {"read": silence}}
        request = httpx.Request(method, url, headers=self._headers | headers, data=form, extensions=extensions)
        if self._cookies is not None:
            self._cookies.set_cookie_header(request)
        response = await self._transport.handle_async_request(request)
        response.request = request
        # Some company gateways sign a client in with a redirect and a cookie.
        if response.status_code in REDIRECTS and "set-cookie" in response.headers:
            self._cookies = httpx.Cookies() if self._cookies is None else self._cookies
            self._cookies.extract_cookies(response)
        return response

    def close(self) -> None:
        self._transport.close()


async def skim(response: httpx.Response) -> bytes:
    """The start of a body that is not wanted. Reading a short one to its end keeps the connection."""
    body = body_of(response)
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

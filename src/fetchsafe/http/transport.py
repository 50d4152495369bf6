"""An httpx transport over a pool of kept-alive connections. h11 writes the requests and parses the heads."""

import time
from collections import defaultdict

import h11
import httpx

from fetchsafe.core.faults import Fault
from fetchsafe.core.units import KIB
from fetchsafe.http import pipes
from fetchsafe.http.body import WIRE_ERRORS, Body, as_fault
from fetchsafe.http.dialer import Dialer
from fetchsafe.http.origins import Server, basic_credentials, origin_of
from fetchsafe.http.pipes import Pipe
from fetchsafe.http.proxies import PROXY_HINT

_MOST_INTERIMS = 100
_LARGEST_HEAD = 256 * KIB
# Routers forget idle connections without a word.
_LONGEST_IDLE = 60.0
_DEFAULT_SILENCE = 10.0

Answer = tuple[h11.Connection, h11.Response]


class Transport(httpx.AsyncBaseTransport):
    """Sends requests for the tasks of one event loop. A response carries its `Body` as the extension "body"."""

    def __init__(self) -> None:
        self._dialer = Dialer()
        self._idle: defaultdict[Server, list[tuple[Pipe, float]]] = defaultdict(list)
        # Shared by all tasks: nothing is awaited between filling it and copying from it.
        self._scratch = memoryview(bytearray(32 * KIB))

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        silence = request.extensions.get("timeout", {}).get("read") or _DEFAULT_SILENCE
        origin, netloc = origin_of(request.url), request.url.netloc
        host, target, headers = netloc.decode("ascii"), request.url.raw_path, request.headers.raw
        if proxy := self._dialer.forwarding_proxy(origin):
            target = b"http://" + netloc + target
            headers += _proxy_headers(proxy)
        try:
            message = h11.Request(method=request.method, target=target, headers=headers)
            pipe, (parser, head) = await self._send(origin, message, await request.aread(), silence)
        except WIRE_ERRORS as error:
            proxy = self._dialer.proxy_for(origin)
            fault = as_fault(error, f"{host} (through the proxy at {proxy.host})" if proxy else host, silence)
            fault.hint = fault.hint or (PROXY_HINT if proxy else "")
            raise fault from None
        if proxy and proxy.userinfo and _is_the_proxys_own_401(head):
            pipe.close()
            raise Fault("proxy", f"the proxy at {proxy.host} rejected its password", hint=PROXY_HINT, final=True)
        body = Body(pipe, parser, head, host, silence, lambda: self._idle[origin].append((pipe, time.monotonic())))
        return httpx.Response(
            head.status_code, headers=head.headers.raw_items(), stream=body, extensions={"body": body}
        )

    def close(self) -> None:
        for idle in self._idle.values():
            while idle:
                idle.pop()[0].close()

    async def aclose(self) -> None:
        self.close()

    async def _send(self, origin: Server, message: h11.Request, content: bytes, silence: float) -> tuple[Pipe, Answer]:
        reused = self._take_idle(origin)
        while True:
            pipe = reused or await self._dialer.dial(
                origin, silence, lambda to, by: self._tunnel(to, by, origin, silence)
            )
            try:
                return pipe, await self._exchange(pipe, message, content, silence)
            except BaseException as error:
                pipe.close()
                if not reused or not isinstance(error, WIRE_ERRORS):
                    raise
                if isinstance(error, TimeoutError):
                    self.close()  # after a sleep or a change of network, the other idle ones are dead too
                    raise
                reused = None  # the server had closed it just then, which is no fault

    async def _exchange(self, pipe: Pipe, request: h11.Request, content: bytes, silence: float) -> Answer:
        parser = h11.Connection(h11.CLIENT, max_incomplete_event_size=_LARGEST_HEAD)
        await pipe.send((parser.send(request) or b"") + content, silence)
        # A head that trickles in would otherwise never count as silent.
        deadline, interims = time.monotonic() + 2 * silence, 0
        await pipes.wait_for_bytes(pipe, silence)
        while True:
            parser.receive_data(bytes(self._scratch[: await pipes.receive(pipe, self._scratch, silence)]))
            while (event := parser.next_event()) is not h11.NEED_DATA:
                if isinstance(event, h11.Response):
                    return parser, event
                if (interims := interims + 1) <= _MOST_INTERIMS:  # the server says that it is at work
                    deadline = time.monotonic() + 2 * silence
            if time.monotonic() > deadline:
                raise TimeoutError

    async def _tunnel(self, pipe: Pipe, proxy: httpx.URL, origin: Server, silence: float) -> None:
        _, host, port = origin
        target = (f"[{host}]:{port}" if ":" in host else f"{host}:{port}").encode("ascii")
        request = h11.Request(method="CONNECT", target=target, headers=[(b"Host", target), *_proxy_headers(proxy)])
        status = (await self._exchange(pipe, request, b"", silence))[1].status_code
        if status >= 300:
            detail = f"the proxy at {proxy.host} refused to connect to {host} (HTTP {status})"
            raise Fault("proxy", detail, hint=PROXY_HINT, final=status in (401, 403, 407))

    def _take_idle(self, origin: Server) -> Pipe | None:
        while self._idle[origin]:
            pipe, since = self._idle[origin].pop()
            # Anything to read on an idle connection is its end, or surplus from the last body.
            try:
                if time.monotonic() - since < _LONGEST_IDLE and pipe.take(self._scratch) is None:
                    return pipe
            except OSError:
                pass
            pipe.close()
        return None


def _proxy_headers(proxy: httpx.URL) -> list[tuple[bytes, bytes]]:
    return [(b"Proxy-Authorization", basic_credentials(proxy))] if proxy.userinfo else []


def _is_the_proxys_own_401(head: h11.Response) -> bool:
    """Some proxies say 401 where 407 is meant. What they pass on from the Hub has Via, and is no web page."""
    headers = dict(head.headers)
    return head.status_code == 401 and b"via" not in headers and b"html" in headers.get(b"content-type", b"")

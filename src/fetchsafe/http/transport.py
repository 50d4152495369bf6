"""Sends a request over a pool of kept-alive connections, and reads the head of its response."""

import time
from collections import defaultdict
from collections.abc import Mapping

from fetchsafe.core.faults import Fault
from fetchsafe.core.units import KIB
from fetchsafe.http import connection
from fetchsafe.http.connection import Dialer, Pipe
from fetchsafe.http.messages import END_OF_HEAD, WIRE_ERRORS, Body, BrokenHttp, Head, Response, as_fault, request_head
from fetchsafe.http.proxies import PROXY_HINT
from fetchsafe.http.urls import Server, Url

_MOST_INTERIMS = 100
_LARGEST_HEAD = 256 * KIB
# Routers forget idle connections without a word.
_LONGEST_IDLE = 60.0
_WITHOUT_BODY = (204, 304)

Answer = tuple[Head, bytes]
"""A response's head, and the bytes that came after it."""


class Transport:
    """Sends requests for the tasks of one event loop."""

    def __init__(self) -> None:
        self._dialer = Dialer()
        self._idle: defaultdict[Server, list[tuple[Pipe, float]]] = defaultdict(list)
        # Shared by all tasks: nothing is awaited between filling it and copying from it.
        self._scratch = memoryview(bytearray(32 * KIB))

    async def send(self, method: str, url: Url, headers: Mapping[str, str], content: bytes, silence: float) -> Response:
        origin, host, target = url.server, url.netloc, url.target
        sent = {"Host": host, **headers}
        if proxy := self._dialer.forwarding_proxy(origin):
            target, sent = f"http://{host}{target}", sent | _proxy_headers(proxy)
        try:
            pipe, (head, rest) = await self._send(origin, host, request_head(method, target, sent) + content, silence)
        except WIRE_ERRORS as error:
            raise self._as_fault(error, origin, host, silence) from None
        received = head.headers()
        if proxy and proxy.login and head.status == 401 and _is_from_the_proxy(received):
            pipe.close()
            raise Fault("proxy", f"the proxy at {proxy.host} rejected its password", hint=PROXY_HINT, final=True)
        is_reusable = head.version == "1.1" and "close" not in received.get("connection", "").lower()
        keep = (lambda: self._idle[origin].append((pipe, time.monotonic()))) if is_reusable else None
        try:
            body = Body(pipe, received, rest, host, silence, keep)
        except BrokenHttp as error:
            pipe.close()
            raise self._as_fault(error, origin, host, silence) from None
        if method == "HEAD" or head.status in _WITHOUT_BODY:
            body.expect_nothing()
        return Response(url, head.status, received, head.fields, body)

    def close(self) -> None:
        for idle in self._idle.values():
            while idle:
                idle.pop()[0].close()

    def _as_fault(self, error: Exception, origin: Server, host: str, silence: float) -> Fault:
        proxy = self._dialer.proxy_for(origin)
        fault = as_fault(error, f"{host} (through the proxy at {proxy.host})" if proxy else host, silence)
        fault.hint = fault.hint or (PROXY_HINT if proxy else "")
        return fault

    async def _connect(self, origin: Server, host: str, silence: float) -> Pipe:
        try:
            return await self._dialer.dial(origin, silence, lambda to, by: self._tunnel(to, by, origin, silence))
        except WIRE_ERRORS as error:
            fault = self._as_fault(error, origin, host, silence)
            fault.could_not_connect = True
            raise fault from None

    async def _send(self, origin: Server, host: str, request: bytes, silence: float) -> tuple[Pipe, Answer]:
        reused = self._take_idle(origin)
        while True:
            pipe = reused or await self._connect(origin, host, silence)
            try:
                return pipe, await self._exchange(pipe, request, silence)
            except BaseException as error:
                pipe.close()
                if not reused or not isinstance(error, WIRE_ERRORS):
                    raise
                if isinstance(error, TimeoutError):
                    self.close()  # after a sleep or a change of network, the other idle ones are dead too
                    raise
                reused = None  # the server had closed it just then, which is no fault

    async def _exchange(self, pipe: Pipe, request: bytes, silence: float) -> Answer:
        await pipe.send(request, silence)
        # A head that trickles in would otherwise never count as silent.
        deadline, interims, data = time.monotonic() + 2 * silence, 0, b""
        await connection.wait_for_bytes(pipe, silence)
        while count := await connection.receive(pipe, self._scratch, silence):
            data += self._scratch[:count]
            while end := END_OF_HEAD.search(data):
                head, data = Head.parse(data[: end.start()]), data[end.end() :]
                if head.status >= 200:
                    return head, data
                if (interims := interims + 1) <= _MOST_INTERIMS:  # the server says that it is at work
                    deadline = time.monotonic() + 2 * silence
            if len(data) > _LARGEST_HEAD or not b"HTTP/".startswith(data[:5]):
                break
            if time.monotonic() > deadline:
                raise TimeoutError
        raise BrokenHttp

    async def _tunnel(self, pipe: Pipe, proxy: Url, origin: Server, silence: float) -> None:
        _, host, port = origin
        target = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        request = request_head("CONNECT", target, {"Host": target, **_proxy_headers(proxy)})
        status = (await self._exchange(pipe, request, silence))[0].status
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


def _proxy_headers(proxy: Url) -> dict[str, str]:
    return {"Proxy-Authorization": proxy.basic_credentials} if proxy.basic_credentials else {}


def _is_from_the_proxy(headers: Mapping[str, str]) -> bool:
    """Some proxies say 401 where 407 is meant. What they pass on from the Hub has Via, and is no web page."""
    return "via" not in headers and "html" in headers.get("content-type", "")

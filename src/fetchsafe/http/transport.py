"""An httpx transport over a pool of kept-alive connections. h11 writes the requests and parses the heads.

h11 parses a chunked body. One with a length bypasses it, because that would copy every byte while holding the GIL.
"""

import ssl
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable

import anyio
import h11
import httpx

from fetchsafe.core.faults import Fault
from fetchsafe.core.units import KIB
from fetchsafe.http import connection
from fetchsafe.http.connection import Dialer, Pipe
from fetchsafe.http.proxies import PROXY_HINT, Server, basic_credentials, origin_of

WIRE_ERRORS = (OSError, UnicodeError, h11.ProtocolError)
_MOST_INTERIMS = 100
_LARGEST_HEAD = 256 * KIB
# Routers forget idle connections without a word.
_LONGEST_IDLE = 60.0
_DEFAULT_SILENCE = 10.0

Answer = tuple[h11.Connection, h11.Response]


def as_fault(error: Exception, host: str, silence: float) -> Fault:
    if isinstance(error, ssl.SSLCertVerificationError):
        reason = getattr(error, "verify_message", None) or error
        hint = "if your network has its own certificate authority, set SSL_CERT_FILE to its PEM file"
        return Fault("certificate", f"the certificate of {host} is not trusted: {reason}", hint=hint, final=True)
    if isinstance(error, TimeoutError):
        return Fault("stalled", f"{host} was silent for {silence:.0f} s")
    if isinstance(error, h11.ProtocolError):
        return Fault("connection", f"{host} closed the connection early or sent broken HTTP")
    return Fault("connection", f"{host}: {getattr(error, 'strerror', None) or error}")


class Body(httpx.AsyncByteStream):
    """The rest of a response. Closing it at its end gives the connection to `keep`."""

    def __init__(
        self,
        pipe: Pipe,
        parser: h11.Connection,
        head: h11.Response,
        host: str,
        silence: float,
        keep: Callable[[], None],
    ) -> None:
        headers = dict(head.headers)
        framed = b"content-length" in headers and b"transfer-encoding" not in headers
        self.length = int(headers[b"content-length"]) if framed else None
        self.silence = silence
        """How many seconds may pass without a byte."""
        self._pipe, self._parser, self._host, self._keep = pipe, parser, host, keep
        self._left = self.length or 0
        self._pending = memoryview(parser.trailing_data[0] if framed else b"")
        self._ended = self.length == 0
        self._is_closed = False
        self._fault: Fault | None = None
        self._reusable = head.http_version == b"1.1" and b"close" not in headers.get(b"connection", b"").lower()

    def take(self, buffer: memoryview) -> int:
        """What has arrived, without waiting, from any thread. The end or a fault is left for `read_into` to tell."""
        filled, take = 0, self._take_unframed if self.length is None else self._take_framed
        try:
            while self._wants(buffer, filled) and (count := take(buffer[filled:])):
                filled += count
        except WIRE_ERRORS as error:
            self._fault = as_fault(error, self._host, self.silence)
        return filled

    async def read_into(self, buffer: memoryview, linger: float = 0.0) -> int:
        """Wait for a byte, and for `linger` seconds more to fill `buffer`. 0 is the end.

        A fault is raised only once the bytes that came before it have been handed over.
        """
        try:
            while not (filled := self.take(buffer)) and self._wants(buffer, 0):
                await connection.wait_for_bytes(self._pipe, self.silence)
        except OSError as error:
            raise as_fault(error, self._host, self.silence) from None
        if self._fault and not filled:
            raise self._fault
        if linger and self._wants(buffer, filled):
            with anyio.move_on_after(linger):
                while self._wants(buffer, filled):
                    await anyio.wait_readable(self._pipe.socket)
                    filled += self.take(buffer[filled:])
        return filled

    def expect_nothing(self) -> None:
        """For the answer to a HEAD, whose headers describe a body that is not sent."""
        self._ended = True

    def _wants(self, buffer: memoryview, filled: int) -> bool:
        return filled < len(buffer) and not (self._ended or self._fault)

    def _take_pending(self, into: memoryview) -> int:
        count = min(len(into), len(self._pending))
        into[:count], self._pending = self._pending[:count], self._pending[count:]
        return count

    def _take_framed(self, into: memoryview) -> int | None:
        into = into[: self._left]
        count = self._take_pending(into) if self._pending else self._pipe.take(into)
        if count == 0:
            raise ConnectionResetError("the connection closed before the end of the file")
        self._left -= count or 0
        self._ended = self._left == 0
        return count

    def _take_unframed(self, into: memoryview) -> int | None:
        while not self._pending:
            event = self._parser.next_event()
            if isinstance(event, h11.Data):
                self._pending = memoryview(event.data)
            elif event is h11.NEED_DATA:
                count = self._pipe.take(into)
                if count is None:
                    return None
                self._parser.receive_data(bytes(into[:count]))
                self._reusable = self._reusable and count > 0
            else:
                self._ended = True
                return 0
        return self._take_pending(into)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        buffer = memoryview(bytearray(64 * KIB))
        while count := await self.read_into(buffer):
            yield bytes(buffer[:count])

    def close(self) -> None:
        was_closed, self._is_closed = self._is_closed, True
        if was_closed:
            return
        if self._ended and self._reusable and not self._pending:
            self._keep()
        else:
            self._pipe.close()

    async def aclose(self) -> None:
        self.close()


def body_of(response: httpx.Response) -> Body:
    body: Body = response.extensions["body"]
    return body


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
            pipe, (parser, head) = await self._send(origin, host, message, await request.aread(), silence)
        except WIRE_ERRORS as error:
            raise self._as_fault(error, origin, host, silence) from None
        if proxy and proxy.userinfo and _is_the_proxys_own_401(head):
            pipe.close()
            raise Fault("proxy", f"the proxy at {proxy.host} rejected its password", hint=PROXY_HINT, final=True)
        body = Body(pipe, parser, head, host, silence, lambda: self._idle[origin].append((pipe, time.monotonic())))
        if request.method == "HEAD":
            body.expect_nothing()
        return httpx.Response(
            head.status_code, headers=head.headers.raw_items(), stream=body, extensions={"body": body}
        )

    def close(self) -> None:
        for idle in self._idle.values():
            while idle:
                idle.pop()[0].close()

    async def aclose(self) -> None:
        self.close()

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

    async def _send(
        self, origin: Server, host: str, message: h11.Request, content: bytes, silence: float
    ) -> tuple[Pipe, Answer]:
        reused = self._take_idle(origin)
        while True:
            pipe = reused or await self._connect(origin, host, silence)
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
        await connection.wait_for_bytes(pipe, silence)
        while True:
            parser.receive_data(bytes(self._scratch[: await connection.receive(pipe, self._scratch, silence)]))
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

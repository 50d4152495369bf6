"""An httpx transport whose bodies are read straight into the caller's buffer, over a pool of kept-alive connections.

h11 writes the requests and parses heads and chunked bodies. A body with a length bypasses it, because httpx's own
transport copies every byte several times while holding the GIL.
"""

import ssl
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator

import h11
import httpx

from fetchsafe.core.faults import Fault
from fetchsafe.core.units import KIB
from fetchsafe.http.dialer import PROXY_HINT, Dialer, Origin, basic_credentials, origin_of
from fetchsafe.http.pipes import Pipe, Watch, receive
from fetchsafe.runtime.monitor import TICK

_HEAD_READ = 16 * KIB
_LARGEST_HEAD = 256 * KIB
_WIRE_ERRORS = (OSError, UnicodeError, h11.ProtocolError)


def _as_fault(error: Exception, host: str, watch: Watch) -> Fault:
    if isinstance(error, ssl.SSLCertVerificationError):
        reason = getattr(error, "verify_message", None) or error
        hint = "if your network has its own certificate authority, set SSL_CERT_FILE to its PEM file"
        return Fault("certificate", f"the certificate of {host} is not trusted: {reason}", hint=hint, final=True)
    if isinstance(error, TimeoutError):
        return Fault("stalled", f"{host} was silent for {watch.silence:.0f} s")
    if isinstance(error, h11.ProtocolError):
        return Fault("connection", f"{host} closed the connection early or sent broken HTTP")
    return Fault("connection", f"{host}: {getattr(error, 'strerror', None) or error}")


def _exchange(pipe: Pipe, request: h11.Request, watch: Watch) -> tuple[h11.Connection, h11.Response]:
    parser = h11.Connection(h11.CLIENT, max_incomplete_event_size=_LARGEST_HEAD)
    watch.heard()
    pipe.send((parser.send(request) or b"") + (parser.send(h11.EndOfMessage()) or b""), watch)
    buffer = memoryview(bytearray(_HEAD_READ))
    # A head that trickles in would otherwise never count as silent.
    deadline = time.monotonic() + 2 * watch.silence
    while not isinstance(event := parser.next_event(), h11.Response):
        if time.monotonic() > deadline:
            raise TimeoutError
        if event is h11.NEED_DATA:
            parser.receive_data(bytes(buffer[: receive(pipe, buffer, watch)]))
    return parser, event


class Body(httpx.SyncByteStream):
    def __init__(
        self, pipe: Pipe, parser: h11.Connection, head: h11.Response, host: str, watch: Watch, keep: Callable[[], None]
    ) -> None:
        headers = dict(head.headers)
        framed = b"content-length" in headers and b"transfer-encoding" not in headers
        self.length = int(headers[b"content-length"]) if framed else None
        self._pipe: Pipe | None = pipe
        self._parser, self._host, self._watch, self._keep = parser, host, watch, keep
        self._left = self.length or 0
        self._pending = memoryview(parser.trailing_data[0] if framed else b"")
        self._ended = self.length == 0
        self._fault: Fault | None = None
        self._reusable = head.http_version == b"1.1" and b"close" not in headers.get(b"connection", b"").lower()

    def read_into(self, buffer: memoryview) -> int:
        """Fill `buffer` with what arrives within about a tick of the first byte. 0 is the end.

        A fault is raised only once the bytes that came before it have been handed over.
        """
        if self._fault:
            raise self._fault
        assert self._pipe is not None
        filled, deadline = 0, 0.0
        self._watch.check()
        self._watch.heard()  # the time that the caller spent elsewhere is not the server's silence
        try:
            while filled < len(buffer) and not self._ended:
                take = self._take_unframed if self.length is None else self._take_framed
                count = take(self._pipe, buffer[filled:])
                if count:
                    deadline = deadline or time.monotonic() + TICK
                    filled += count
                elif not filled and count is None:
                    self._watch.wait(self._pipe)
                elif count is None and ((left := deadline - time.monotonic()) <= 0 or not self._pipe.wait(left, False)):
                    break
        except _WIRE_ERRORS as error:
            self._fault = _as_fault(error, self._host, self._watch)
            if not filled:
                raise self._fault from None
        return filled

    def _take_pending(self, into: memoryview) -> int:
        count = min(len(into), len(self._pending))
        into[:count], self._pending = self._pending[:count], self._pending[count:]
        return count

    def _take_framed(self, pipe: Pipe, into: memoryview) -> int | None:
        into = into[: self._left]
        count = self._take_pending(into) or pipe.take(into)
        if count == 0:
            raise ConnectionResetError("the connection closed before the end of the file")
        self._left -= count or 0
        self._ended = self._left == 0
        return count

    def _take_unframed(self, pipe: Pipe, into: memoryview) -> int | None:
        while not self._pending:
            event = self._parser.next_event()
            if isinstance(event, h11.Data):
                self._pending = memoryview(event.data)
            elif event is h11.NEED_DATA:
                count = pipe.take(into)
                if count is None:
                    return None
                self._parser.receive_data(bytes(into[:count]))
                self._reusable = self._reusable and count > 0
            else:
                self._ended = True
                return 0
        return self._take_pending(into)

    def __iter__(self) -> Iterator[bytes]:
        buffer = memoryview(bytearray(64 * KIB))
        while count := self.read_into(buffer):
            yield bytes(buffer[:count])

    def close(self) -> None:
        pipe, self._pipe = self._pipe, None
        if pipe and self._ended and self._reusable and not self._pending:
            self._keep()
        elif pipe:
            pipe.close()


class Transport(httpx.BaseTransport):
    """Requests carry a `Watch` as the extension "watch"; responses carry their `Body` as "body"."""

    def __init__(self) -> None:
        self._dialer = Dialer()
        self._idle: defaultdict[Origin, list[Pipe]] = defaultdict(list)
        self._lock = threading.Lock()

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        watch: Watch = request.extensions["watch"]
        origin = origin_of(request.url)
        host = request.url.netloc.decode("ascii")
        target, headers = request.url.raw_path, list(request.headers.raw)
        if proxy := self._dialer.forwarding_proxy(origin):
            target = b"http://" + request.url.netloc + target
            headers += _proxy_headers(proxy)
        try:
            message = h11.Request(method=request.method, target=target, headers=headers)
            pipe, parser, head = self._send(origin, message, watch)
        except _WIRE_ERRORS as error:
            proxy = self._dialer.proxy_for(origin)
            fault = _as_fault(error, f"{host} (through the proxy at {proxy.host})" if proxy else host, watch)
            fault.hint = fault.hint or (PROXY_HINT if proxy else "")
            raise fault from None
        if proxy and proxy.userinfo and _is_the_proxys_own_401(head):
            pipe.close()
            raise Fault("proxy", f"the proxy at {proxy.host} rejected its password", hint=PROXY_HINT, final=True)
        body = Body(pipe, parser, head, host, watch, lambda: self._idle[origin].append(pipe))
        return httpx.Response(head.status_code, headers=head.headers, stream=body, extensions={"body": body})

    def _send(self, origin: Origin, message: h11.Request, watch: Watch) -> tuple[Pipe, h11.Connection, h11.Response]:
        reused = self._take_idle(origin)
        while True:
            pipe = reused or self._dialer.dial(origin, watch, lambda to, proxy: _tunnel(to, proxy, origin, watch))
            try:
                return pipe, *_exchange(pipe, message, watch)
            except BaseException as error:
                pipe.close()
                if not reused or not isinstance(error, _WIRE_ERRORS):
                    raise
                if isinstance(error, TimeoutError):
                    self.close()  # after a sleep or a change of network, the other idle ones are dead too
                    raise
                reused = None  # the server had closed it just then, which is no fault

    def _take_idle(self, origin: Origin) -> Pipe | None:
        with self._lock:
            while self._idle[origin]:
                pipe = self._idle[origin].pop()
                # Anything to read on an idle connection is its end, or surplus from the last body.
                try:
                    if pipe.take(memoryview(bytearray(1))) is None:
                        return pipe
                except OSError:
                    pass
                pipe.close()
        return None

    def close(self) -> None:
        with self._lock:
            for pipes in list(self._idle.values()):
                while pipes:
                    pipes.pop().close()


def _proxy_headers(proxy: httpx.URL) -> list[tuple[bytes, bytes]]:
    return [(b"Proxy-Authorization", basic_credentials(proxy))] if proxy.userinfo else []


def _is_the_proxys_own_401(head: h11.Response) -> bool:
    """Some proxies say 401 where 407 is meant. What they pass on from the Hub has Via, and is no web page."""
    headers = dict(head.headers)
    return head.status_code == 401 and b"via" not in headers and b"html" in headers.get(b"content-type", b"")


def _tunnel(pipe: Pipe, proxy: httpx.URL, origin: Origin, watch: Watch) -> None:
    _, host, port = origin
    target = (f"[{host}]:{port}" if ":" in host else f"{host}:{port}").encode("ascii")
    request = h11.Request(method="CONNECT", target=target, headers=[(b"Host", target), *_proxy_headers(proxy)])
    status = _exchange(pipe, request, watch)[1].status_code
    if status >= 300:
        detail = f"the proxy at {proxy.host} refused to connect to {host} (HTTP {status})"
        raise Fault("proxy", detail, hint=PROXY_HINT, final=status in (401, 403, 407))

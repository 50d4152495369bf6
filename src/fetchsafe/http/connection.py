"""Opens a connection to a server: name lookup, the race among its addresses, proxies and TLS.

The event loop waits on a pipe. Reading needs no loop, so a worker thread can borrow a pipe for a large body.
"""

import contextlib
import itertools
import os
import socket
import ssl
import sys
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Protocol

import anyio

from fetchsafe.core.faults import Fault
from fetchsafe.core.units import KIB
from fetchsafe.http import proxies
from fetchsafe.http.urls import Server, Url
from fetchsafe.runtime import portable
from fetchsafe.runtime.workers import task_group, workers

_CIPHERTEXT_READ = 256 * KIB
_LEAST_ROOM = 32 * KIB
_CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_NEXT_ADDRESS_AFTER = 0.25
_ADDRESSES_KEPT_FOR = 10.0

Address = tuple[socket.AddressFamily, Any]


class Pipe(Protocol):
    """One connection. Only one task or thread uses it at a time."""

    socket: socket.socket

    def take(self, into: memoryview) -> int | None:
        """What has arrived, up to the size of `into`: None if nothing yet, 0 at the end."""

    async def send(self, data: bytes, silence: float) -> None: ...

    def close(self) -> None: ...


async def wait_for_bytes(pipe: Pipe, silence: float) -> None:
    """Raises TimeoutError if nothing comes. Even part of a TLS record is a sign of life."""
    with anyio.move_on_after(silence):
        await anyio.wait_readable(pipe.socket)
        return
    try:
        pipe.socket.recv(1, socket.MSG_PEEK)  # it may be the loop that was held up, and not the server
    except BlockingIOError:
        raise TimeoutError from None


async def receive(pipe: Pipe, into: memoryview, silence: float) -> int:
    while (count := pipe.take(into)) is None:
        await wait_for_bytes(pipe, silence)
    return count


class SocketPipe:
    """A plain TCP connection."""

    def __init__(self, connected: socket.socket) -> None:
        connected.setblocking(False)
        with contextlib.suppress(OSError):
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connected

    def take(self, into: memoryview) -> int | None:
        try:
            return self.socket.recv_into(into)
        except BlockingIOError:
            return None

    async def send(self, data: bytes, silence: float) -> None:
        while data:
            try:
                data = data[self.socket.send(data) :]
            except BlockingIOError:
                with anyio.fail_after(silence):
                    await anyio.wait_writable(self.socket)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.close()


class TlsPipe:
    """Reads ciphertext in large pieces, where a TLS socket would make two system calls for each 16 KiB record."""

    def __init__(self, inner: Pipe, context: ssl.SSLContext, host: str) -> None:
        self.socket = inner.socket
        self._inner = inner
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=host)
        self._spare = memoryview(bytearray(_LEAST_ROOM))
        self._is_drained = False
        self._error: OSError | None = None

    async def shake_hands(self, silence: float) -> "TlsPipe":
        """Each step runs in a thread: it takes CPU time, and may wait for the system to check the certificate."""

        def step() -> bool:
            try:
                self._tls.do_handshake()
            except ssl.SSLWantReadError:
                return False
            return True

        while not await workers().run("other", step):
            await self._inner.send(self._outgoing.read(), silence)
            if not (count := await receive(self._inner, self._spare, silence)):
                raise ConnectionResetError("closed during the TLS handshake")
            self._incoming.write(self._spare[:count])
        return self  # our last message goes out with the first request

    def take(self, into: memoryview) -> int | None:
        if self._error:
            raise self._error
        filled, wanted, read = 0, len(into), self._tls.read
        try:
            while filled < wanted:
                if self._is_drained:
                    # The unfilled part of the caller's buffer doubles as room for ciphertext.
                    room = into[filled : filled + _CIPHERTEXT_READ] if wanted - filled >= _LEAST_ROOM else self._spare
                    if not (arrived := self._inner.take(room)):
                        return filled or arrived
                    self._incoming.write(room[:arrived])
                try:
                    count: int = read(wanted - filled, into[filled:])  # type: ignore[assignment]
                except ssl.SSLWantReadError:
                    self._is_drained = True
                    continue
                if not count:
                    break
                filled += count
                self._is_drained = not (self._incoming.pending or (filled == wanted and self._tls.pending()))
        except ssl.SSLZeroReturnError:
            pass
        except OSError as error:
            if not filled:
                raise
            self._error = error  # the bytes before it are good
        return filled

    async def send(self, data: bytes, silence: float) -> None:
        self._tls.write(data)
        await self._inner.send(self._outgoing.read(), silence)

    def close(self) -> None:
        """Frees the buffers now: a pipe may lie in cyclic garbage for long, and the collector cannot see their size."""
        self._inner.close()
        self._error = ConnectionAbortedError("the connection is closed")
        for name in ("_tls", "_incoming", "_outgoing", "_spare"):
            vars(self).pop(name, None)


def tls_context() -> ssl.SSLContext:
    named = [*[name for name in _CA_VARIABLES if os.environ.get(name)][:1], *filter(os.environ.get, ["SSL_CERT_DIR"])]
    if not named and sys.platform in ("darwin", "win32"):
        import truststore

        return truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    for variable in named:
        path = os.environ[variable]
        try:
            if variable == "SSL_CERT_DIR" or os.path.isdir(path):
                context.load_verify_locations(capath=path)
            else:
                context.load_verify_locations(path)
        except OSError as error:
            detail = f"{variable} names no usable certificates: {error.strerror}"
            raise Fault("certificate", detail, hint="point it at a PEM file, or unset it", final=True) from None
    if not named:
        context.set_default_verify_paths()
        if not context.cert_store_stats()["x509"]:
            import certifi  # a bare container has no store of its own

            context.load_verify_locations(certifi.where())
    return context


def _look_up(host: str, port: int, flags: int = 0) -> list[Address]:
    """The two families alternate, so that a dead IPv6 route costs one delay only."""
    found = [(info[0], info[4]) for info in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=flags)]
    first = [address for address in found if address[0] == found[0][0]]
    others = [address for address in found if address[0] != found[0][0]]
    return [address for pair in itertools.zip_longest(first, others) for address in pair if address]


async def _connect(address: Address) -> socket.socket:
    connecting = socket.socket(address[0], socket.SOCK_STREAM)
    try:
        connecting.setblocking(False)
        with contextlib.suppress(BlockingIOError):
            connecting.connect(address[1])
        await anyio.wait_writable(connecting)
        if code := connecting.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            raise portable.socket_error(code)
    except BaseException:
        connecting.close()
        raise
    return connecting


async def connect_to_any(addresses: list[Address]) -> socket.socket:
    """Start the next address when one has failed or is slow, and keep the first that connects (RFC 8305).

    anyio's own `connect_tcp` does the same, but gives a stream that only the loop may read.
    """
    connected: list[socket.socket] = []
    errors: list[OSError] = []

    async def attempt(address: Address, failed: anyio.Event) -> None:
        try:
            connected.append(await _connect(address))
            group.cancel_scope.cancel()
        except OSError as error:
            errors.append(error)
            failed.set()

    try:
        async with task_group() as group:
            for address in addresses:
                group.start_soon(attempt, address, failed := anyio.Event())
                with anyio.move_on_after(_NEXT_ADDRESS_AFTER):
                    await failed.wait()
        if not connected:
            raise errors[-1]
        return connected.pop(0)
    finally:
        for spare in connected:
            spare.close()


def _connect_by_socks(proxy: Url, origin: Server, timeout: float) -> socket.socket:
    import python_socks
    from python_socks.sync import Proxy

    kind = python_socks.ProxyType.SOCKS4 if proxy.scheme.startswith("socks4") else python_socks.ProxyType.SOCKS5
    _, proxy_host, proxy_port = proxy.server
    user, password = proxy.login or ("", "")
    # As in httpx, the proxy looks the name up: where people need one, local DNS often lies.
    remote_lookup = proxy.scheme != "socks4"
    tunnel = Proxy(kind, proxy_host, proxy_port, user or None, password or None, remote_lookup)
    try:
        connected: socket.socket = tunnel.connect(origin.host, origin.port, timeout)
    except python_socks.ProxyError as error:
        raise ConnectionError(f"the SOCKS proxy refused: {error}") from None
    return connected


class Dialer:
    """Opens connections, and remembers the proxies, addresses and TLS context that they need."""

    def __init__(self) -> None:
        self._context: ssl.SSLContext | None = None
        self._loading_context = anyio.Lock()
        self._proxies: dict[Server, Url | None] = {}
        self._addresses: dict[Server, tuple[float, list[Address]]] = {}
        self._looking_up: defaultdict[Server, anyio.Lock] = defaultdict(anyio.Lock)

    def proxy_for(self, origin: Server) -> Url | None:
        if origin not in self._proxies:
            self._proxies[origin] = proxies.proxy_for(origin)
        return self._proxies[origin]

    def forwarding_proxy(self, origin: Server) -> Url | None:
        """The proxy that takes this origin's requests whole, rather than through a tunnel."""
        proxy = self.proxy_for(origin)
        return proxy if proxy and origin.scheme == "http" and proxy.scheme not in proxies.SOCKS_SCHEMES else None

    async def dial(self, origin: Server, silence: float, tunnel: Callable[[Pipe, Url], Awaitable[None]]) -> Pipe:
        proxy = self.proxy_for(origin)
        first = proxy.server if proxy else origin
        context = await self._tls_context() if "https" in (origin.scheme, first.scheme) else None
        if proxy and proxy.scheme in proxies.SOCKS_SCHEMES:
            connect = partial(_connect_by_socks, proxy, origin, silence)
            pipe: Pipe = SocketPipe(await workers().run("other", connect, abandon=True))
            proxy = None
        else:
            with anyio.fail_after(silence):
                pipe = SocketPipe(await connect_to_any(await self._addresses_of(first)))
        try:
            if proxy and context and first.scheme == "https":
                pipe = await TlsPipe(pipe, context, first.host).shake_hands(silence)
            if context and origin.scheme == "https":
                if proxy:
                    await tunnel(pipe, proxy)
                pipe = await TlsPipe(pipe, context, origin.host).shake_hands(silence)
        except BaseException:
            pipe.close()
            raise
        return pipe

    async def _addresses_of(self, origin: Server) -> list[Address]:
        with contextlib.suppress(socket.gaierror):
            return _look_up(origin.host, origin.port, socket.AI_NUMERICHOST)
        async with self._looking_up[origin]:
            until, addresses = self._addresses.get(origin, (0.0, []))
            if not addresses or time.monotonic() > until:
                # A lookup cannot be interrupted, so its thread may be left behind.
                addresses = await workers().run("other", partial(_look_up, origin.host, origin.port), abandon=True)
                self._addresses[origin] = time.monotonic() + _ADDRESSES_KEPT_FOR, addresses
            return addresses

    async def _tls_context(self) -> ssl.SSLContext:
        if self._context is None:
            async with self._loading_context:
                self._context = self._context or await workers().run("other", tls_context)
        return self._context

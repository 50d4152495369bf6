"""Opening a connection to an origin: name lookup, the race among its addresses, proxies and TLS."""

import contextlib
import itertools
import os
import socket
import ssl
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import anyio
import httpx

from fetchsafe.http import proxies, trust
from fetchsafe.http.origins import Server, origin_of
from fetchsafe.http.pipes import Pipe, SocketPipe, TlsPipe
from fetchsafe.runtime.workers import task_group, workers

Address = tuple[socket.AddressFamily, Any]

_NEXT_ADDRESS_AFTER = 0.25
_ADDRESSES_KEPT_FOR = 10.0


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
            raise OSError(code, os.strerror(code))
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


def _connect_by_socks(proxy: httpx.URL, origin: Server, timeout: float) -> socket.socket:
    import python_socks
    from python_socks.sync import Proxy

    kind = python_socks.ProxyType.SOCKS4 if proxy.scheme.startswith("socks4") else python_socks.ProxyType.SOCKS5
    _, proxy_host, proxy_port = origin_of(proxy)
    # As in httpx, the proxy looks the name up: where people need one, local DNS often lies.
    remote_lookup = proxy.scheme != "socks4"
    tunnel = Proxy(kind, proxy_host, proxy_port, proxy.username or None, proxy.password or None, remote_lookup)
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
        self._proxies: dict[Server, httpx.URL | None] = {}
        self._addresses: dict[Server, tuple[float, list[Address]]] = {}
        self._looking_up: defaultdict[Server, anyio.Lock] = defaultdict(anyio.Lock)

    def proxy_for(self, origin: Server) -> httpx.URL | None:
        if origin not in self._proxies:
            self._proxies[origin] = proxies.proxy_for(origin)
        return self._proxies[origin]

    def forwarding_proxy(self, origin: Server) -> httpx.URL | None:
        """The proxy that takes this origin's requests whole, rather than through a tunnel."""
        proxy = self.proxy_for(origin)
        return proxy if proxy and origin.scheme == "http" and proxy.scheme not in proxies.SOCKS_SCHEMES else None

    async def dial(self, origin: Server, silence: float, tunnel: Callable[[Pipe, httpx.URL], Awaitable[None]]) -> Pipe:
        proxy = self.proxy_for(origin)
        first = origin_of(proxy) if proxy else origin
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
                self._context = self._context or await workers().run("other", trust.tls_context)
        return self._context

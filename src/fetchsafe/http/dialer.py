"""Opening a connection to an origin: proxies, name lookup and whom to trust."""

import base64
import itertools
import os
import socket
import ssl
import sys
import threading
import urllib.request
from collections.abc import Callable

import httpx

from fetchsafe.core.faults import Fault
from fetchsafe.http.pipes import Pipe, SocketPipe, TlsPipe, Watch
from fetchsafe.runtime.threads import Background
from fetchsafe.runtime.turns import TURNS

Origin = tuple[str, str, int]

_DEFAULT_PORTS = {"http": 80, "https": 443}
_SOCKS_SCHEMES = ("socks4", "socks4a", "socks5", "socks5h", "socks")
_NEXT_ADDRESS_AFTER = 2.0
PROXY_HINT = "check HTTPS_PROXY, HTTP_PROXY, ALL_PROXY and NO_PROXY"


def origin_of(url: httpx.URL) -> Origin:
    return url.scheme, url.raw_host.decode("ascii"), url.port or _DEFAULT_PORTS.get(url.scheme, 1080)


def basic_credentials(url: httpx.URL) -> bytes:
    return b"Basic " + base64.b64encode(f"{url.username}:{url.password}".encode())


def _trust() -> ssl.SSLContext:
    names = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
    variable = next((name for name in names if os.environ.get(name)), None)
    folder = os.environ.get("SSL_CERT_DIR") or None
    if not (variable or folder) and sys.platform in ("darwin", "win32"):
        import truststore

        return truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if variable or folder:
        try:
            context.load_verify_locations(os.environ[variable] if variable else None, folder)
        except OSError as error:
            detail = f"{variable or 'SSL_CERT_DIR'} names no usable certificates: {error.strerror}"
            raise Fault("certificate", detail, hint="point it at a PEM file, or unset it", final=True) from None
        return context
    context.set_default_verify_paths()
    if not context.cert_store_stats()["x509"]:
        import certifi  # a bare container has no store of its own

        context.load_verify_locations(certifi.where())
    return context


def _connect(host: str, port: int, timeout: float) -> socket.socket:
    # Alternating the families keeps a dead IPv6 route from using up the time.
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    first_family = [address for address in found if address[0] == found[0][0]]
    others = [address for address in found if address[0] != found[0][0]]
    addresses = [address for pair in itertools.zip_longest(first_family, others) for address in pair if address]
    for address in addresses[:-1]:
        try:
            return socket.create_connection((str(address[4][0]), port), max(_NEXT_ADDRESS_AFTER, timeout / 3))
        except OSError:
            continue
    return socket.create_connection((str(addresses[-1][4][0]), port), timeout)


def _connect_by_socks(proxy: httpx.URL, host: str, port: int, timeout: float) -> socket.socket:
    import python_socks
    from python_socks.sync import Proxy

    kind = python_socks.ProxyType.SOCKS4 if proxy.scheme.startswith("socks4") else python_socks.ProxyType.SOCKS5
    _, proxy_host, proxy_port = origin_of(proxy)
    # As in httpx, the proxy looks the name up: where people need one, local DNS often lies.
    remote_lookup = proxy.scheme != "socks4"
    tunnel = Proxy(kind, proxy_host, proxy_port, proxy.username or None, proxy.password or None, remote_lookup)
    try:
        connected: socket.socket = tunnel.connect(host, port, timeout)
    except python_socks.ProxyError as error:
        raise ConnectionError(f"the SOCKS proxy refused: {error}") from None
    return connected


class Dialer:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._context: ssl.SSLContext | None = None
        self._proxies: dict[Origin, httpx.URL | None] = {}

    def proxy_for(self, origin: Origin) -> httpx.URL | None:
        if origin not in self._proxies:
            scheme, host, port = origin
            configured = urllib.request.getproxies()
            text = (configured.get(scheme) or configured.get("all") or "").strip()
            bypassed = not text or urllib.request.proxy_bypass(f"{host}:{port}") or urllib.request.proxy_bypass(host)
            self._proxies[origin] = None if bypassed else _proxy_url(text)
        return self._proxies[origin]

    def forwarding_proxy(self, origin: Origin) -> httpx.URL | None:
        """The proxy that takes this origin's requests whole, rather than through a tunnel."""
        proxy = self.proxy_for(origin)
        return proxy if proxy and origin[0] == "http" and proxy.scheme not in _SOCKS_SCHEMES else None

    def dial(self, origin: Origin, watch: Watch, tunnel: Callable[[Pipe, httpx.URL], None]) -> Pipe:
        scheme, host, port = origin
        proxy = self.proxy_for(origin)
        socks = proxy if proxy and proxy.scheme in _SOCKS_SCHEMES else None
        first_scheme, first_host, first_port = origin_of(proxy) if proxy else origin

        def connect() -> socket.socket:
            if socks:
                return _connect_by_socks(socks, host, port, watch.silence)
            return _connect(first_host, first_port, watch.silence)

        # A name lookup cannot be interrupted, so it gets a thread that can be left behind.
        with TURNS.lent():
            connecting = Background(connect)
            context = self._tls_context() if "https" in (scheme, first_scheme) else None
            watch.heard()
            pipe: Pipe = SocketPipe(connecting.result(watch.check_silence))
        try:
            if proxy and not socks:
                if context and first_scheme == "https":
                    pipe = TlsPipe(pipe, context, first_host, watch)
                if scheme == "https":
                    tunnel(pipe, proxy)
            return TlsPipe(pipe, context, host, watch) if context and scheme == "https" else pipe
        except BaseException:
            pipe.close()
            raise

    def _tls_context(self) -> ssl.SSLContext:
        with self._lock:
            if self._context is None:
                self._context = _trust()
            return self._context


def _proxy_url(text: str) -> httpx.URL:
    try:
        url = httpx.URL(text if "://" in text else f"http://{text}")
        if url.host and url.scheme in (*_DEFAULT_PORTS, *_SOCKS_SCHEMES):
            return url
    except (httpx.InvalidURL, ValueError):
        pass
    raise Fault("proxy", "the proxy setting is not an http, https or socks URL", hint=PROXY_HINT, final=True)

"""Which server a URL names, and which proxy the environment sets for it."""

import base64
import urllib.request
from typing import NamedTuple

import httpx

from fetchsafe.core.faults import Fault

DEFAULT_PORTS = {"http": 80, "https": 443}
_SOCKS_PORT = 1080


class Server(NamedTuple):
    """One server, as far as connections and credentials are concerned."""

    scheme: str
    host: str
    port: int


def origin_of(url: httpx.URL) -> Server:
    return Server(url.scheme, url.raw_host.decode("ascii"), url.port or DEFAULT_PORTS.get(url.scheme, _SOCKS_PORT))


def basic_credentials(url: httpx.URL) -> bytes:
    return b"Basic " + base64.b64encode(f"{url.username}:{url.password}".encode())


SOCKS_SCHEMES = ("socks4", "socks4a", "socks5", "socks5h", "socks")
PROXY_HINT = "check HTTPS_PROXY, HTTP_PROXY, ALL_PROXY and NO_PROXY"


def proxy_for(origin: Server) -> httpx.URL | None:
    configured = urllib.request.getproxies()
    text = (configured.get(origin.scheme) or configured.get("all") or "").strip()
    if not text:
        return None
    is_exempt = _is_in_no_proxy(origin) if configured.get("no") else urllib.request.proxy_bypass(origin.host)
    return None if is_exempt else _proxy_url(text)


def _is_in_no_proxy(origin: Server) -> bool:
    """By the rules of hf's own HTTP library, which has no public name for them."""
    from httpx2 import URL
    from httpx2._utils import URLPattern, get_environment_proxies

    url = URL(scheme=origin.scheme, host=origin.host, port=origin.port)
    rules = {URLPattern(pattern): proxy for pattern, proxy in get_environment_proxies().items()}
    return next((rules[pattern] for pattern in sorted(rules) if pattern.matches(url)), None) is None


def _proxy_url(text: str) -> httpx.URL:
    try:
        url = httpx.URL(text if "://" in text else f"http://{text}")
        if url.host and url.scheme in (*DEFAULT_PORTS, *SOCKS_SCHEMES):
            return url
    except (httpx.InvalidURL, ValueError):
        pass
    raise Fault("proxy", "the proxy setting is not an http, https or socks URL", hint=PROXY_HINT, final=True)

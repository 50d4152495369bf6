"""Which proxy, if any, the environment names for an origin."""

import contextlib
import ipaddress
import urllib.parse
import urllib.request

import httpx

from fetchsafe.core.faults import Fault
from fetchsafe.http.origins import DEFAULT_PORTS, Origin

SOCKS_SCHEMES = ("socks4", "socks4a", "socks5", "socks5h", "socks")
PROXY_HINT = "check HTTPS_PROXY, HTTP_PROXY, ALL_PROXY and NO_PROXY"


def proxy_for(origin: Origin) -> httpx.URL | None:
    configured = urllib.request.getproxies()
    text = (configured.get(origin.scheme) or configured.get("all") or "").strip()
    if not text:
        return None
    if entries := configured.get("no"):
        is_exempt = any(_exempts(entry.strip().lower(), origin) for entry in entries.split(",") if entry.strip())
    else:
        is_exempt = urllib.request.proxy_bypass(origin.host)  # the system's own list, on macOS and Windows
    return None if is_exempt else _proxy_url(text)


def _exempts(entry: str, origin: Origin) -> bool:
    """One entry of NO_PROXY, as hf reads it. Its HTTP library keeps these rules private; a test compares the two."""
    scheme, _, place = entry.rpartition("://")
    if scheme not in ("", "all", origin.scheme):
        return False
    with contextlib.suppress(ValueError):
        network = ipaddress.ip_network(place.replace("]/", "/").strip("[]"), strict=False)
        return ipaddress.ip_address(origin.host) in network
    try:
        parts = urllib.parse.urlsplit(f"//{place}")
        if parts.port not in (None, origin.port) or (parts.path and not scheme):
            return False
    except ValueError:
        return False
    host = parts.hostname or ""
    if not (name := host.removeprefix("*")):
        return not host or bool(scheme) or entry == "*"
    if name.startswith("."):
        return origin.host.endswith(name)
    has_subdomains = name != host or not (scheme or place == "localhost")
    return origin.host == name or (has_subdomains and origin.host.endswith(f".{name}"))


def _proxy_url(text: str) -> httpx.URL:
    try:
        url = httpx.URL(text if "://" in text else f"http://{text}")
        if url.host and url.scheme in (*DEFAULT_PORTS, *SOCKS_SCHEMES):
            return url
    except (httpx.InvalidURL, ValueError):
        pass
    raise Fault("proxy", "the proxy setting is not an http, https or socks URL", hint=PROXY_HINT, final=True)

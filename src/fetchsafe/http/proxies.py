"""Which proxy the environment sets for a server."""

import contextlib
import ipaddress
import os
import re
import sys

from fetchsafe.core.faults import Fault
from fetchsafe.http.urls import Server, Url

SOCKS_SCHEMES = ("socks4", "socks4a", "socks5", "socks5h", "socks")
PROXY_HINT = "check HTTPS_PROXY, HTTP_PROXY, ALL_PROXY and NO_PROXY"


def proxy_for(origin: Server) -> Url | None:
    if sys.platform == "linux" and not any(name.lower().endswith("_proxy") for name in os.environ):
        return None  # other systems have settings of their own
    import urllib.request  # slow to import

    configured = urllib.request.getproxies()
    text = (configured.get(origin.scheme) or configured.get("all") or "").strip()
    if not text:
        return None
    if no_proxy := configured.get("no"):
        is_exempt = any(_exempts(entry.strip(), origin) for entry in no_proxy.split(","))
    else:
        is_exempt = bool(urllib.request.proxy_bypass(origin.host))
    return None if is_exempt else _proxy_url(text)


def _exempts(entry: str, origin: Server) -> bool:
    """Whether one entry of NO_PROXY covers a server, by the rules of hf's HTTP library."""
    if entry == "*":
        return True
    scheme, _, address = entry.rpartition("://")
    if scheme.lower() not in ("", "all", origin.scheme):
        return False
    try:
        network = ipaddress.ip_network(re.sub(r"^\[(.*)\](?!:)", r"\1", address), strict=False)
    except ValueError:
        return _matches_name(address, origin, with_subdomains=not scheme and address.lower() != "localhost")
    try:
        return ipaddress.ip_address(origin.host) in network
    except ValueError:
        return False


def _matches_name(address: str, origin: Server, *, with_subdomains: bool) -> bool:
    """A name covers that host, and with a leading dot only the hosts under it."""
    import httpx

    try:
        url = httpx.URL(f"all://{address.lstrip('*.')}")
    except (httpx.InvalidURL, ValueError):
        return False
    name = url.raw_host.decode("ascii").lower()
    if url.port not in (None, origin.port) or (with_subdomains and "/" in address):
        return False
    if not name:
        return bool(url.port) or not with_subdomains  # only a port or a scheme is named
    is_under = origin.host.endswith(f".{name}")
    if address.startswith((".", "*.")):
        return is_under
    return origin.host == name or (is_under and (with_subdomains or address.startswith("*")))


def _proxy_url(text: str) -> Url:
    with contextlib.suppress(ValueError):
        url = Url(text if "://" in text else f"http://{text}")
        if url.is_http or url.scheme in SOCKS_SCHEMES:
            return url
    raise Fault("proxy", "the proxy setting is not an http, https or socks URL", hint=PROXY_HINT, final=True)

"""Decides which servers may hear a repo's name, from where its file list came from."""

from urllib.parse import urlsplit

from fetchsafe.core.registries import HUB_REGISTRY, REGISTRIES

_HUB_HOSTS = REGISTRIES[HUB_REGISTRY].hosts
_PUBLIC_HOSTS = (*_HUB_HOSTS, "hf-mirror.com", "alpha.hf-mirror.com")
"""The Hub, and the open mirrors that have only its repos. Any other endpoint may have repos of its own."""


def may_hear(address: str, *, endpoint: str, private: bool) -> bool:
    """Whether the server at `address` may be asked about a repo that `endpoint` listed.

    An in-house endpoint calls a repo public if the whole company may read it, so its word holds only on its own host.
    """
    (host, port), (origin, origin_port) = _server(address), _server(endpoint)
    if origin in _PUBLIC_HOSTS:
        return not private or host == origin or host in _HUB_HOSTS
    return bool(host) and host == origin and (port == origin_port or not private)


def in_house_server(url: str) -> str | None:
    """A URL's `scheme://host[:port]`, without credentials. None for the Hub, its open mirrors and what is no URL."""
    host, _ = _server(url)
    if not host or host in _PUBLIC_HOSTS or (parts := urlsplit(url)).scheme not in ("http", "https"):
        return None
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"


def _server(address: str) -> tuple[str, int | None]:
    """The host and any port. The host is empty if the address is no URL."""
    try:
        url = urlsplit(address)
        host, port = (url.hostname or "").removeprefix("www.").rstrip("."), url.port
    except ValueError:
        return "", None
    return "localhost" if host in ("127.0.0.1", "::1") else host, None if port in (80, 443) else port

"""The parts of a URL that say which server is meant, and who is asking."""

import base64
from typing import NamedTuple

import httpx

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

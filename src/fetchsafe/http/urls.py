"""URLs, in the parts that a request needs."""

import base64
import re
from typing import NamedTuple
from urllib.parse import unquote

DEFAULT_PORTS = {"http": 80, "https": 443}
_SOCKS_PORT = 1080
_IN_NORMAL_FORM = re.compile(
    r"(https?)://(([a-z0-9.-]+)(?::(?!80/|443/)([1-9][0-9]{0,4}))?)(/[\w.~!$&'()*+,;=:@/?%-]*)", re.ASCII
)


class Server(NamedTuple):
    """One server, as far as connections and credentials are concerned."""

    scheme: str
    host: str
    port: int


class Url:
    """An absolute URL. Creating one from anything else raises ValueError.

    httpx brings it into normal form, unless it is in that form already: importing httpx takes a sixth of a rerun, and
    its parser a tenth of a small file's time.
    """

    __slots__ = ("host", "login", "netloc", "scheme", "server", "target")

    def __init__(self, text: str) -> None:
        self.login: tuple[str, str] | None = None
        """The user's name and password. No other part, and not the URL as text, has them."""
        if normal := _IN_NORMAL_FORM.fullmatch(text):
            self.scheme, self.netloc, self.host, port, self.target = normal.groups()
        else:
            port = self._parse(text)
        self.server = Server(self.scheme, self.host, int(port or DEFAULT_PORTS.get(self.scheme, _SOCKS_PORT)))
        if not (self.scheme and self.host and self.server.port < 2**16):
            raise ValueError("not an absolute URL")

    def _parse(self, text: str) -> int | None:
        """Set the parts, and return the port."""
        import httpx

        try:
            url = httpx.URL(text)
        except httpx.InvalidURL as error:
            raise ValueError(str(error)) from None
        self.scheme, self.host = url.scheme, url.raw_host.decode("ascii")
        self.netloc, self.target = url.netloc.decode("ascii"), url.raw_path.decode("ascii")
        self.login = (url.username, url.password) if url.userinfo else None
        return url.port

    def __str__(self) -> str:
        return f"{self.scheme}://{self.netloc}{self.target}"

    @property
    def is_http(self) -> bool:
        return self.scheme in DEFAULT_PORTS

    @property
    def path(self) -> str:
        return unquote(self.target.partition("?")[0])

    @property
    def query(self) -> str:
        return self.target.partition("?")[2]

    @property
    def basic_credentials(self) -> str | None:
        """The login, as the value of a header."""
        return self.login and "Basic " + base64.b64encode(":".join(self.login).encode()).decode("ascii")

    def with_query(self, query: str) -> "Url":
        return Url(f"{str(self).partition('?')[0]}?{query}")

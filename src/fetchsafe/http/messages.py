"""HTTP/1.1 on the wire: the head of a request, the head of a response, and a response's body.

Heads are joined and split here, because httpx's and h11's objects take longer over a request than a small file does.
h11 reads a chunked body. One with a length bypasses it, since it would copy every byte while holding the GIL.
"""

import re
import ssl
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import anyio

from fetchsafe.core.faults import Fault
from fetchsafe.http import connection
from fetchsafe.http.connection import Pipe
from fetchsafe.http.urls import Url

if TYPE_CHECKING:
    import httpx

REDIRECTS = (301, 302, 303, 307, 308)
WIRE_ERRORS = (OSError, UnicodeError)
END_OF_HEAD = re.compile(rb"\n\r?\n")

_STATUS_LINE = re.compile(r"HTTP/([0-9]\.[0-9]) ([0-9]{3})(?: |\r?$)")
_LENGTH = re.compile(r"([0-9]{1,20})(?:\s*,\s*\1)*")


class BrokenHttp(OSError):
    """What came is not HTTP, or ended in the middle of a message."""


def as_fault(error: Exception, host: str, silence: float) -> Fault:
    if isinstance(error, ssl.SSLCertVerificationError):
        reason = getattr(error, "verify_message", None) or error
        hint = "if your network has its own certificate authority, set SSL_CERT_FILE to its PEM file"
        return Fault("certificate", f"the certificate of {host} is not trusted: {reason}", hint=hint, final=True)
    if isinstance(error, TimeoutError):
        return Fault("stalled", f"{host} was silent for {silence:.0f} s")
    if isinstance(error, BrokenHttp):
        return Fault("connection", f"{host} closed the connection early or sent broken HTTP")
    return Fault("connection", f"{host}: {getattr(error, 'strerror', None) or error}")


def request_head(method: str, target: str, headers: Mapping[str, str]) -> bytes:
    """Raises UnicodeError unless all of it is printable ASCII, so that no value can begin a header of its own."""
    lines = [f"{method} {target} HTTP/1.1", *map(": ".join, headers.items())]
    if not all(map(str.isprintable, lines)):
        raise UnicodeError("a header holds a control character")
    return "\r\n".join([*lines, "\r\n"]).encode("ascii")


class Head(NamedTuple):
    """The start of a response."""

    version: str
    status: int
    fields: list[tuple[str, str]]
    """Names are in lower case."""

    @classmethod
    def parse(cls, data: bytes) -> "Head":
        try:
            text = data.decode("utf-8")
        except UnicodeDecodeError:
            text = data.decode("latin-1")  # as httpx does; Python's own servers write a Location so
        status_line, *lines = text.split("\n")
        if not (start := _STATUS_LINE.match(status_line)):
            raise BrokenHttp
        fields: list[tuple[str, str]] = []
        for line in lines:
            name, colon, value = line.partition(":")
            if fields and line.startswith((" ", "\t")):  # an old way to continue a value
                fields[-1] = fields[-1][0], f"{fields[-1][1]} {line.strip()}"
            elif colon:
                fields.append((name.lower(), value.strip()))
            else:
                raise BrokenHttp
        return cls(start[1], int(start[2]), fields)

    def headers(self) -> dict[str, str]:
        """The values of a repeated field are joined by commas."""
        headers = dict(self.fields)
        if len(headers) < len(self.fields):
            values: dict[str, list[str]] = {}
            for name, value in self.fields:
                values.setdefault(name, []).append(value)
            headers = {name: ", ".join(each) for name, each in values.items()}
        return headers


class _Chunks:
    """Takes the framing off a chunked body."""

    def __init__(self, received: bytes) -> None:
        import h11

        self._h11, self._parser = h11, h11.Connection(h11.CLIENT)
        self._parser.receive_data(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n" + received)
        self._parser.next_event()

    def next(self, pipe: Pipe, room: memoryview) -> bytes | None:
        """The next data: None if it has not arrived, and empty at the end."""
        try:
            while (event := self._parser.next_event()) is self._h11.NEED_DATA:
                if (count := pipe.take(room)) is None:
                    return None
                self._parser.receive_data(bytes(room[:count]))
        except self._h11.ProtocolError:
            raise BrokenHttp from None
        return bytes(event.data) if isinstance(event, self._h11.Data) else b""


class Body:
    """The rest of a response. Closing it at its end gives the connection to `keep`, if there is one."""

    def __init__(
        self,
        pipe: Pipe,
        headers: Mapping[str, str],
        received: bytes,
        host: str,
        silence: float,
        keep: Callable[[], None] | None,
    ) -> None:
        """`received` are the bytes that came with the head."""
        self._chunks = _Chunks(received) if "chunked" in headers.get("transfer-encoding", "").lower() else None
        stated = None if self._chunks else headers.get("content-length")
        if (length := stated and _LENGTH.fullmatch(stated)) is None and stated is not None:
            raise BrokenHttp
        self.length = int(length[1]) if length else None
        self.silence = silence
        """How many seconds may pass without a byte."""
        self._pipe, self._host = pipe, host
        self._keep = keep if self._chunks or length else None
        self._left = self.length or 0
        self._pending = memoryview(b"" if self._chunks else received)
        self._ended = self.length == 0
        self._is_closed = False
        self._fault: Fault | None = None

    def take(self, buffer: memoryview) -> int:
        """What has arrived, without waiting, from any thread. The end or a fault is left for `read_into` to tell."""
        filled, take = 0, self._take_unframed if self.length is None else self._take_framed
        try:
            while self._wants(buffer, filled) and (count := take(buffer[filled:])):
                filled += count
        except WIRE_ERRORS as error:
            self._fault = as_fault(error, self._host, self.silence)
        return filled

    async def read_into(self, buffer: memoryview, linger: float = 0.0) -> int:
        """Wait for a byte, and for `linger` seconds more to fill `buffer`. 0 is the end.

        A fault is raised only once the bytes that came before it have been handed over.
        """
        try:
            while not (filled := self.take(buffer)) and self._wants(buffer, 0):
                await connection.wait_for_bytes(self._pipe, self.silence)
        except OSError as error:
            raise as_fault(error, self._host, self.silence) from None
        if self._fault and not filled:
            raise self._fault
        if linger and self._wants(buffer, filled):
            with anyio.move_on_after(linger):
                while self._wants(buffer, filled):
                    await anyio.wait_readable(self._pipe.socket)
                    filled += self.take(buffer[filled:])
        return filled

    def expect_nothing(self) -> None:
        """For an answer whose headers describe a body that is not sent, as the answer to a HEAD."""
        self._ended = True

    def _wants(self, buffer: memoryview, filled: int) -> bool:
        return filled < len(buffer) and not (self._ended or self._fault)

    def _take_pending(self, into: memoryview) -> int:
        count = min(len(into), len(self._pending))
        into[:count], self._pending = self._pending[:count], self._pending[count:]
        return count

    def _take_framed(self, into: memoryview) -> int | None:
        into = into[: self._left]
        count = self._take_pending(into) if self._pending else self._pipe.take(into)
        if count == 0:
            raise ConnectionResetError("the connection closed before the end of the file")
        self._left -= count or 0
        self._ended = self._left == 0
        return count

    def _take_unframed(self, into: memoryview) -> int | None:
        """For a body that comes in chunks, or that ends when the connection does."""
        if self._chunks and not self._pending:
            if (data := self._chunks.next(self._pipe, into)) is None:
                return None
            self._pending = memoryview(data)
        count = self._take_pending(into) if self._pending or self._chunks else self._pipe.take(into)
        self._ended = count == 0
        return count

    def close(self) -> None:
        was_closed, self._is_closed = self._is_closed, True
        if was_closed:
            return
        if self._ended and self._keep and not self._pending:
            self._keep()
        else:
            self._pipe.close()


@dataclass(slots=True)
class Response:
    """A response whose body has not been read. The caller closes that."""

    url: Url
    status_code: int
    headers: dict[str, str]
    """By names in lower case."""
    fields: list[tuple[str, str]]
    """The same, with each value of a repeated header apart."""
    body: Body

    @property
    def is_redirect(self) -> bool:
        return self.status_code in REDIRECTS and "location" in self.headers

    def link(self, relation: str) -> str | None:
        """The URL that the Link header gives for this relation."""
        return self.as_httpx().links.get(relation, {}).get("url") if "link" in self.headers else None

    def as_httpx(self) -> "httpx.Response":
        """For what httpx reads from headers: links and cookies."""
        import httpx

        fields = [(name.encode(), value.encode()) for name, value in self.fields]
        return httpx.Response(self.status_code, headers=fields, request=httpx.Request("GET", str(self.url)))

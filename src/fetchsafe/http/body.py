"""A response's body, read straight into the caller's buffer.

h11 parses a chunked body. One with a length bypasses it, because that would copy every byte while holding the GIL.
"""

import ssl
from collections.abc import AsyncIterator, Callable

import anyio
import h11
import httpx

from fetchsafe.core.faults import Fault
from fetchsafe.core.units import KIB
from fetchsafe.http import pipes
from fetchsafe.http.pipes import Pipe

WIRE_ERRORS = (OSError, UnicodeError, h11.ProtocolError)


def as_fault(error: Exception, host: str, silence: float) -> Fault:
    if isinstance(error, ssl.SSLCertVerificationError):
        reason = getattr(error, "verify_message", None) or error
        hint = "if your network has its own certificate authority, set SSL_CERT_FILE to its PEM file"
        return Fault("certificate", f"the certificate of {host} is not trusted: {reason}", hint=hint, final=True)
    if isinstance(error, TimeoutError):
        return Fault("stalled", f"{host} was silent for {silence:.0f} s")
    if isinstance(error, h11.ProtocolError):
        return Fault("connection", f"{host} closed the connection early or sent broken HTTP")
    return Fault("connection", f"{host}: {getattr(error, 'strerror', None) or error}")


class Body(httpx.AsyncByteStream):
    """The rest of a response. Closing it at its end gives the connection to `keep`."""

    def __init__(
        self,
        pipe: Pipe,
        parser: h11.Connection,
        head: h11.Response,
        host: str,
        silence: float,
        keep: Callable[[], None],
    ) -> None:
        headers = dict(head.headers)
        framed = b"content-length" in headers and b"transfer-encoding" not in headers
        self.length = int(headers[b"content-length"]) if framed else None
        self.silence = silence
        """How many seconds may pass without a byte."""
        self._pipe, self._parser, self._host, self._keep = pipe, parser, host, keep
        self._left = self.length or 0
        self._pending = memoryview(parser.trailing_data[0] if framed else b"")
        self._ended = self.length == 0
        self._is_closed = False
        self._fault: Fault | None = None
        self._reusable = head.http_version == b"1.1" and b"close" not in headers.get(b"connection", b"").lower()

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
                await pipes.wait_for_bytes(self._pipe, self.silence)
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
        while not self._pending:
            event = self._parser.next_event()
            if isinstance(event, h11.Data):
                self._pending = memoryview(event.data)
            elif event is h11.NEED_DATA:
                count = self._pipe.take(into)
                if count is None:
                    return None
                self._parser.receive_data(bytes(into[:count]))
                self._reusable = self._reusable and count > 0
            else:
                self._ended = True
                return 0
        return self._take_pending(into)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        buffer = memoryview(bytearray(64 * KIB))
        while count := await self.read_into(buffer):
            yield bytes(buffer[:count])

    def close(self) -> None:
        was_closed, self._is_closed = self._is_closed, True
        if was_closed:
            return
        if self._ended and self._reusable and not self._pending:
            self._keep()
        else:
            self._pipe.close()

    async def aclose(self) -> None:
        self.close()


def body_of(response: httpx.Response) -> Body:
    body: Body = response.extensions["body"]
    return body

"""Byte pipes that never block: a socket, and TLS over any pipe.

The event loop waits on a pipe. Reading needs no loop, so a worker thread can borrow a pipe for a large body.
"""

import contextlib
import socket
import ssl
from typing import Protocol

import anyio

from fetchsafe.core.units import KIB
from fetchsafe.runtime.workers import workers

_CIPHERTEXT_READ = 256 * KIB
_LEAST_ROOM = 32 * KIB


class Pipe(Protocol):
    """One connection. Only one task or thread uses it at a time."""

    socket: socket.socket

    def take(self, into: memoryview) -> int | None:
        """What has arrived, up to the size of `into`: None if nothing yet, 0 at the end."""

    async def send(self, data: bytes, silence: float) -> None: ...

    def close(self) -> None: ...


async def wait_for_bytes(pipe: Pipe, silence: float) -> None:
    """Raises TimeoutError if nothing comes. Even part of a TLS record is a sign of life."""
    with anyio.move_on_after(silence):
        await anyio.wait_readable(pipe.socket)
        return
    try:
        pipe.socket.recv(1, socket.MSG_PEEK)  # it may be the loop that was held up, and not the server
    except BlockingIOError:
        raise TimeoutError from None


async def receive(pipe: Pipe, into: memoryview, silence: float) -> int:
    while (count := pipe.take(into)) is None:
        await wait_for_bytes(pipe, silence)
    return count


class SocketPipe:
    """A plain TCP connection."""

    def __init__(self, connected: socket.socket) -> None:
        connected.setblocking(False)
        with contextlib.suppress(OSError):
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connected

    def take(self, into: memoryview) -> int | None:
        try:
            return self.socket.recv_into(into)
        except BlockingIOError:
            return None

    async def send(self, data: bytes, silence: float) -> None:
        while data:
            try:
                data = data[self.socket.send(data) :]
            except BlockingIOError:
                with anyio.fail_after(silence):
                    await anyio.wait_writable(self.socket)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.close()


class TlsPipe:
    """Reads ciphertext in large pieces, where a TLS socket would make two system calls for each 16 KiB record."""

    def __init__(self, inner: Pipe, context: ssl.SSLContext, host: str) -> None:
        self.socket = inner.socket
        self._inner = inner
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=host)
        self._spare = memoryview(bytearray(_LEAST_ROOM))
        self._is_drained = False
        self._error: OSError | None = None

    async def shake_hands(self, silence: float) -> "TlsPipe":
        """Its steps take milliseconds of CPU time, and on macOS and Windows may wait for the system's verdict."""

        def step() -> bool:
            try:
                self._tls.do_handshake()
            except ssl.SSLWantReadError:
                return False
            return True

        while not await workers().run("other", step):
            await self._inner.send(self._outgoing.read(), silence)
            if not (count := await receive(self._inner, self._spare, silence)):
                raise ConnectionResetError("closed during the TLS handshake")
            self._incoming.write(self._spare[:count])
        return self  # our last message goes out with the first request

    def take(self, into: memoryview) -> int | None:
        if self._error:
            raise self._error
        filled, wanted, read = 0, len(into), self._tls.read
        try:
            while filled < wanted:
                if self._is_drained:
                    # The unfilled part of the caller's buffer doubles as room for ciphertext.
                    room = into[filled : filled + _CIPHERTEXT_READ] if wanted - filled >= _LEAST_ROOM else self._spare
                    if not (arrived := self._inner.take(room)):
                        return filled or arrived
                    self._incoming.write(room[:arrived])
                    self._is_drained = False
                try:
                    while filled < wanted:
                        count: int = read(wanted - filled, into[filled:])  # type: ignore[assignment]
                        if not count:
                            return filled
                        filled += count
                        if not (self._incoming.pending or (filled == wanted and self._tls.pending())):
                            self._is_drained = True
                            break
                except ssl.SSLWantReadError:
                    self._is_drained = True
        except ssl.SSLZeroReturnError:
            pass
        except OSError as error:
            if not filled:
                raise
            self._error = error  # the bytes before it are good
        return filled

    async def send(self, data: bytes, silence: float) -> None:
        self._tls.write(data)
        await self._inner.send(self._outgoing.read(), silence)

    def close(self) -> None:
        """Frees the buffers now: a pipe may lie in cyclic garbage for long, and the collector cannot see their size."""
        self._inner.close()
        self._error = ConnectionAbortedError("the connection is closed")
        for name in ("_tls", "_incoming", "_outgoing", "_spare"):
            vars(self).pop(name, None)

"""Non-blocking byte pipes: a socket, and TLS over any pipe.

Nothing here blocks for longer than a tick, so that any request can be called off and any silence is noticed.
"""

import contextlib
import select
import socket
import ssl
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from fetchsafe.core.units import KIB
from fetchsafe.runtime.monitor import TICK
from fetchsafe.runtime.turns import TURNS

_CIPHERTEXT_READ = 256 * KIB
_BULK = 64 * KIB
# Each 16 KiB record releases the GIL, and threads that decrypt side by side spend more on handing it over than they
# gain. Nothing waits while it holds this lock.
_decrypting = threading.Lock()


@dataclass
class Watch:
    """`check` raises to call the request off. `silence` is how many seconds may pass without a byte."""

    check: Callable[[], None]
    silence: float
    heard_at: float = 0.0

    def heard(self) -> None:
        self.heard_at = time.monotonic()

    def check_silence(self) -> None:
        self.check()
        if time.monotonic() - self.heard_at > self.silence:
            raise TimeoutError

    def wait(self, pipe: "Pipe", *, writing: bool = False) -> None:
        if pipe.wait(TICK, writing):
            self.heard()  # even part of a TLS record is a sign of life
        self.check_silence()


class Pipe(Protocol):
    def take(self, into: memoryview) -> int | None:
        """What has arrived, up to the size of `into`: None if nothing yet, 0 at the end."""

    def send(self, data: bytes, watch: Watch) -> None: ...
    def wait(self, seconds: float, writing: bool) -> bool: ...
    def close(self) -> None: ...


def receive(pipe: Pipe, into: memoryview, watch: Watch) -> int:
    while (count := pipe.take(into)) is None:
        watch.wait(pipe)
    watch.heard()
    return count


class SocketPipe:
    def __init__(self, connected: socket.socket) -> None:
        connected.setblocking(False)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = connected

    def take(self, into: memoryview) -> int | None:
        try:
            return self._socket.recv_into(into)
        except BlockingIOError:
            return None

    def send(self, data: bytes, watch: Watch) -> None:
        while data:
            try:
                data = data[self._socket.send(data) :]
            except BlockingIOError:
                watch.wait(self, writing=True)

    def wait(self, seconds: float, writing: bool) -> bool:
        with TURNS.lent():
            if hasattr(select, "poll"):  # select() fails on descriptors from 1024 up
                poller = select.poll()
                poller.register(self._socket, select.POLLOUT if writing else select.POLLIN)
                return bool(poller.poll(seconds * 1000))
            mine = [self._socket]
            return any(select.select([] if writing else mine, mine if writing else [], mine, seconds))

    def close(self) -> None:
        self._socket.close()


class TlsPipe:
    """Reads ciphertext in large pieces, where a TLS socket would make two system calls for each 16 KiB record."""

    def __init__(self, inner: Pipe, context: ssl.SSLContext, host: str, watch: Watch) -> None:
        self._inner = inner
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=host)
        self._error: OSError | None = None
        handshake = memoryview(bytearray(16 * KIB))
        while True:
            try:
                self._tls.do_handshake()
                return  # our last flight goes out with the first request
            except ssl.SSLWantReadError:
                inner.send(self._outgoing.read(), watch)
                count = receive(inner, handshake, watch)
                if not count:
                    raise ConnectionResetError("closed during the TLS handshake") from None
                self._incoming.write(handshake[:count])

    def take(self, into: memoryview) -> int | None:
        if self._error:
            raise self._error
        if len(into) < _BULK:
            return self._decrypt(into)
        with _decrypting:
            return self._decrypt(into)

    def _decrypt(self, into: memoryview) -> int | None:
        filled, wanted, read = 0, len(into), self._tls.read
        try:
            while filled < wanted:
                try:
                    count: int | None = read(wanted - filled, into[filled:])  # type: ignore[assignment]
                except ssl.SSLWantReadError:
                    # The unfilled part of the caller's buffer doubles as room for ciphertext.
                    roomy = wanted - filled >= 32 * KIB
                    room = into[filled : filled + _CIPHERTEXT_READ] if roomy else memoryview(bytearray(32 * KIB))
                    if count := self._inner.take(room):
                        self._incoming.write(room[:count])
                        continue
                if not count:
                    return filled or count
                filled += count
        except ssl.SSLZeroReturnError:
            pass
        except OSError as error:
            if not filled:
                raise
            self._error = error  # the bytes before it are good
        return filled

    def send(self, data: bytes, watch: Watch) -> None:
        self._tls.write(data)
        self._inner.send(self._outgoing.read(), watch)

    def wait(self, seconds: float, writing: bool) -> bool:
        return self._inner.wait(seconds, writing)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._inner.close()

"""HTTP/1.1 on one socket. Written by hand, because faults must be free to break the protocol."""

import itertools
import selectors
import socket
import ssl
import struct
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from http.client import responses

from mock_hub.messages import Hangup, Headers, Request, Response

_MAX_LINE = 65536
_WATCH_INTERVAL = 0.1
_LINGER_NONE = struct.pack("HH" if sys.platform == "win32" else "ii", 1, 0)
_numbers = itertools.count(1)


class Connection:
    def __init__(self, sock: socket.socket, origin: str) -> None:
        self._socket = sock
        self._reader = sock.makefile("rb")
        self._origin = origin
        self._number = next(_numbers)
        self._aborted = threading.Event()
        self._next_watch = 0.0

    def read_request(self) -> Request:
        words = self._read_line().split(" ")
        if len(words) != 3:
            raise Hangup
        headers = Headers()
        while line := self._read_line():
            name, _, value = line.partition(":")
            headers[name] = value.strip()
        length = headers.get("Content-Length", "")
        body = self._reader.read(int(length)) if length.isdecimal() else b""
        if words[2] == "HTTP/1.0":
            headers["Connection"] = "close"
        return Request(self._origin, words[0], words[1], headers, self._number, self._pause, body)

    def send(self, request: Request, response: Response, count_bytes: Callable[[int], None]) -> None:
        """Raises Hangup if the connection cannot carry another request afterwards."""
        headers = response.headers
        chunked = "Transfer-Encoding" in headers
        ends_by_close = request.method != "HEAD" and not chunked and "Content-Length" not in headers
        if ends_by_close or request.headers.get("Connection", "").lower() == "close":
            headers["Connection"] = "close"
        lines = [f"HTTP/1.1 {response.status} {responses.get(response.status, 'Unknown')}"]
        lines += [f"{name}: {value}" for name, value in headers.items()]
        self._socket.sendall("\r\n".join([*lines, "", ""]).encode("utf-8"))

        if request.method != "HEAD":
            sent = 0
            for chunk in filter(None, response.body):
                self._send_chunk(chunk, count_bytes, framed=chunked)
                sent += len(chunk)
            if chunked:
                self._socket.sendall(b"0\r\n\r\n")
            elif headers.get("Content-Length") != str(sent):
                raise Hangup
        if headers.get("Connection") == "close":
            raise Hangup

    def abort(self) -> None:
        """Wake the connection's thread from wherever it blocks."""
        self._aborted.set()
        with suppress(OSError):
            # SSLSocket.shutdown would drop the TLS state under the thread that is using it.
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def close(self, *, reset: bool) -> None:
        with suppress(OSError, ValueError):
            if reset:
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _LINGER_NONE)
            elif isinstance(self._socket, ssl.SSLSocket):
                # Send close_notify without waiting for the client's.
                self._socket.setblocking(False)
                self._socket.unwrap()
        self._reader.close()
        self._socket.close()

    def _read_line(self) -> str:
        line = self._reader.readline(_MAX_LINE)
        if not line.endswith(b"\n"):
            raise Hangup
        return line.rstrip(b"\r\n").decode("utf-8", "replace")

    def _send_chunk(self, chunk: bytes, count_bytes: Callable[[int], None], *, framed: bool) -> None:
        # Counted first, so that a client never holds bytes that the log does not show yet.
        count_bytes(len(chunk))
        try:
            self._socket.sendall(b"%x\r\n%b\r\n" % (len(chunk), chunk) if framed else chunk)
        except OSError:
            count_bytes(-len(chunk))
            raise

    def _pause(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            if self._aborted.wait(min(left, _WATCH_INTERVAL)) or self._client_left():
                raise Hangup

    def _client_left(self) -> bool:
        # Throttles pause very often, and looking every time would slow the server down.
        if time.monotonic() < self._next_watch:
            return False
        self._next_watch = time.monotonic() + _WATCH_INTERVAL
        # Clients do not pipeline, so anything to read during an answer is their goodbye.
        with selectors.DefaultSelector() as selector:
            selector.register(self._socket, selectors.EVENT_READ)
            return bool(selector.select(0))

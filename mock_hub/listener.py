"""One port on loopback, with a thread for each connection."""

import selectors
import socket
import ssl
import threading
from collections.abc import Callable
from contextlib import suppress

from mock_hub.connection import Connection
from mock_hub.messages import Hangup

HOST = "127.0.0.1"


class Listener:
    """Listens from the moment it is made. `serve` talks to one client, and ends by raising Hangup or OSError."""

    def __init__(
        self,
        origin: str,
        port: int,
        serve: Callable[[Connection], None],
        tls: ssl.SSLContext | None,
        send_buffer: int | None,
    ) -> None:
        self._origin = origin
        self._serve = serve
        self._tls = tls
        self._send_buffer = send_buffer
        self._socket = socket.create_server((HOST, port), backlog=1024)
        self._socket.setblocking(False)
        self.port: int = self._socket.getsockname()[1]
        self._stop_signal, self._stop_trigger = socket.socketpair()
        self._live: dict[Connection, threading.Thread] = {}
        self._acceptor = threading.Thread(target=self._accept_until_stopped, name=f"mock {origin}", daemon=True)
        self._acceptor.start()

    def stop(self) -> None:
        self._stop_trigger.close()
        self._acceptor.join()
        self._stop_signal.close()
        self._socket.close()
        live = self._live.copy()
        for connection in live:
            connection.abort()
        for thread in live.values():
            # Bounded, because on Windows a shutdown does not wake a blocked read.
            thread.join(0.2)

    def _accept_until_stopped(self) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(self._socket, selectors.EVENT_READ)
            selector.register(self._stop_signal, selectors.EVENT_READ)
            while all(key.fileobj is self._socket for key, _ in selector.select()):
                # A client may be gone before it is accepted.
                with suppress(OSError):
                    self._accept()

    def _accept(self) -> None:
        sock, _ = self._socket.accept()
        sock.setblocking(True)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self._send_buffer:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, self._send_buffer)
        if self._tls:
            # The first read shakes hands, on the connection's own thread.
            sock = self._tls.wrap_socket(sock, server_side=True, do_handshake_on_connect=False)
        connection = Connection(sock, self._origin)
        thread = self._live[connection] = threading.Thread(target=self._run, args=(connection,), daemon=True)
        thread.start()

    def _run(self, connection: Connection) -> None:
        reset = False
        try:
            self._serve(connection)
        except Hangup as hangup:
            reset = hangup.reset
        except OSError:
            reset = True
        finally:
            connection.close(reset=reset)
            del self._live[connection]

"""Responses as odd servers word them, over a real socket. h11, which hf uses, takes the same ones."""

import socket
import threading

import anyio
import pytest

from fetchsafe.core.faults import Fault
from fetchsafe.http.client import Client
from fetchsafe.http.urls import Url


def exchange(answer, headers=None):
    """The status, headers and body that the client reads from these bytes."""
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def serve():
            with listener.accept()[0] as connection:
                connection.recv(4096)
                connection.sendall(answer)

        async def ask():
            client, url = Client(), Url(f"http://127.0.0.1:{listener.getsockname()[1]}/x")
            response, body, buffer = await client.send(url, headers or {}, 5), b"", memoryview(bytearray(3))
            try:
                while count := await response.body.read_into(buffer):
                    body += buffer[:count]
            finally:
                response.body.close()
                client.close()
            return response.status_code, response.headers, body

        if answer:
            threading.Thread(target=serve, daemon=True).start()
        return anyio.run(ask)


@pytest.mark.parametrize(
    "answer",
    [
        b"HTTP/1.1 200 OK\nContent-Length: 5\n\nhello",
        b"HTTP/1.1 200\r\nContent-Length: 5\r\ncontent-length: 5\r\n\r\nhello and more",
        b"HTTP/1.0 200 OK\r\n\r\nhello",
        b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Hints\r\nLink: </a>\r\n\r\nHTTP/1.1 200 OK\r\n\r\nhello",
        b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\nTransfer-Encoding: Chunked\r\n\r\n5;x=y\r\nhello\r\n0\r\n\r\n",
    ],
    ids=["bare-line-feeds", "length-twice", "ended-by-closing", "interim-answers", "chunks-beat-the-length"],
)
def test_an_oddly_framed_body_is_read(answer):
    assert exchange(answer)[::2] == (200, b"hello")


def test_repeated_and_continued_headers_are_joined():
    answer = b"HTTP/1.1 204 None\r\nA: 1\r\na:2 \r\nB: x\r\n\ty\r\nC: caf\xe9\r\n\r\n"
    assert exchange(answer) == (204, {"a": "1, 2", "b": "x y", "c": "café"}, b"")


@pytest.mark.parametrize(
    "answer",
    [
        b"SSH-2.0-OpenSSH\r\n",
        b"HTTP/1.1 200 OK\r\nContent-Le",
        b"HTTP/1.1 200 OK\r\nno colon\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\nContent-Length: 6\r\n\r\nhello!",
        b"HTTP/1.1 200 OK\r\nContent-Length: -5\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n5\r\nhel",
    ],
    ids=["another-protocol", "cut-head", "no-colon", "two-lengths", "negative-length", "cut-chunk"],
)
def test_what_is_not_http_is_a_fault(answer):
    with pytest.raises(Fault, match="broken HTTP"):
        exchange(answer)


def test_a_headers_value_cannot_begin_another_header():
    with pytest.raises(Fault, match="control character"):
        exchange(None, {"X-Name": "a\r\nAuthorization: b"})

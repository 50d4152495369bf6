"""Requests and responses, as the routes build them and the faults change them."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from urllib.parse import parse_qsl

from mock_hub.blob import Blob
from mock_hub.content import Content


class Hangup(Exception):
    """Raised by a fault, or by a body while it is sent, to drop the connection."""

    def __init__(self, *, reset: bool = False) -> None:
        super().__init__()
        self.reset = reset


class Headers(MutableMapping[str, str]):
    """Ignores case in look-ups and keeps it on the wire."""

    def __init__(self, initial: Mapping[str, str] | None = None) -> None:
        self._fields = {name.lower(): (name, value) for name, value in (initial or {}).items()}

    def __getitem__(self, name: str) -> str:
        return self._fields[name.lower()][1]

    def __setitem__(self, name: str, value: str) -> None:
        self._fields[name.lower()] = (name, value)

    def __delitem__(self, name: str) -> None:
        del self._fields[name.lower()]

    def __iter__(self) -> Iterator[str]:
        return (name for name, _ in self._fields.values())

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        return repr(dict(self))


@dataclass
class Request:
    origin: str
    """Either "hub" or "cdn"."""
    method: str
    target: str
    headers: Headers
    connection: int
    pause: Callable[[float], None] = field(repr=False)
    """Sleeps, and raises Hangup once the client has left or the hub stops."""
    body: bytes = b""

    # What the request turned out to be about; filled in by the routes.
    routes: tuple[str, ...] = ("other",)
    hub_target: str = ""
    """The target without the endpoint's path prefix."""
    revision: str | None = None
    file: str | None = None
    blob: Blob | None = field(default=None, repr=False)

    @property
    def path(self) -> str:
        return self.target.partition("?")[0]

    @cached_property
    def query(self) -> dict[str, str]:
        return dict(parse_qsl(self.target.partition("?")[2]))

    def span(self, size: int) -> tuple[int, int] | None:
        """The half-open span that the Range header asks of a file, or None for all of it."""
        match = re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))
        if not match or not any(match.groups()):
            return None
        first, last = match.groups()
        if not first:
            return max(0, size - int(last)), size
        return int(first), min(size, int(last) + 1) if last else size


@dataclass
class Response:
    status: int
    headers: Headers
    body: Iterable[bytes] = ()
    length: int = 0
    """How long the body really is, whatever the headers say."""
    content: Content | None = None
    """The file that the body is a part of."""
    offset: int = 0
    """Where in that file the body starts."""
    document: Any = None
    """The value that a JSON body encodes."""

    def set_body(self, data: bytes) -> None:
        self.body = (data,)
        self.length = len(data)
        self.headers["Content-Length"] = str(len(data))

    def set_json(self, document: Any) -> None:
        self.document = document
        self.headers["Content-Type"] = "application/json; charset=utf-8"
        self.set_body(json.dumps(document).encode())

    def set_file(self, content: Content, span: tuple[int, int] | None) -> None:
        """Send a span of a file as a 206, all of it as a 200, or a 416 if the span is empty."""
        start, stop = span or (0, content.size)
        if span and start >= stop:
            self.status, self.content = 416, None
            self.headers["Content-Range"] = f"bytes */{content.size}"
            self.set_body(b"")
            return
        self.status = 206 if span else 200
        self.content, self.offset, self.length = content, start, stop - start
        self.body = content.chunks(start, stop)
        self.headers["Content-Length"] = str(self.length)
        self.headers.pop("Content-Range", None)
        if span:
            self.headers["Content-Range"] = f"bytes {start}-{stop - 1}/{content.size}"


def data_response(status: int, data: bytes, headers: Mapping[str, str] | None = None) -> Response:
    response = Response(status, Headers(headers))
    response.set_body(data)
    return response


def json_response(document: Any, status: int = 200) -> Response:
    response = Response(status, Headers())
    response.set_json(document)
    return response


def redirect(status: int, location: str, headers: Mapping[str, str] | None = None) -> Response:
    return data_response(status, b"Redirecting", {**(headers or {}), "Location": location})


def hub_error(status: int, message: str, code: str | None = None) -> Response:
    response = json_response({"error": message}, status)
    response.headers["X-Error-Message"] = message
    if code:
        response.headers["X-Error-Code"] = code
    return response


def cdn_error(status: int, message: str) -> Response:
    return data_response(status, message.encode(), {"Content-Type": "text/plain"})

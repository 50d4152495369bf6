"""Bodies that end in the wrong place, and headers that a proxy meddled with."""

import itertools
import zlib
from collections.abc import Iterable, Iterator

from mock_hub.content import CHUNK
from mock_hub.faults.streams import Point, drop_length, first_bytes, has_body, interrupted
from mock_hub.messages import Hangup, Request, Response
from mock_hub.rules import ROUTES, Fault, Stage

_FILLER = b"\xee"


def cut(after: int | float = 0.5, *, at: int | float | None = None) -> Fault:
    """Close the connection in the middle of the body."""
    return _break_off("cut", Point(after, at), abrupt=False)


def reset(after: int | float = 0.5, *, at: int | float | None = None) -> Fault:
    """Reset the connection in the middle of the body. Bytes still in flight may be lost."""
    return _break_off("reset", Point(after, at), abrupt=True)


def _break_off(name: str, point: Point, *, abrupt: bool) -> Fault:
    def hang_up() -> None:
        raise Hangup(reset=abrupt)

    def strike(request: Request, response: Response) -> None:
        response.body = interrupted(response.body, point.within(response), hang_up)

    return Fault(name, Stage.DELIVER, strike, applies=point.is_reached)


def hang_up(*, reset: bool = False) -> Fault:
    """Drop the connection instead of answering."""

    def strike(request: Request, response: Response) -> None:
        raise Hangup(reset=reset)

    return Fault("hang_up", Stage.REPLACE, strike, ROUTES)


def end_early(after: int | float = 0.5, *, at: int | float | None = None, chunked: bool = False) -> Fault:
    """State no length, and end the body early in a way that HTTP takes for complete."""
    point = Point(after, at)

    def strike(request: Request, response: Response) -> None:
        response.body = first_bytes(response.body, point.within(response))
        drop_length(response, chunked=chunked)

    return Fault("end_early", Stage.DELIVER, strike, applies=point.is_reached)


def short_body(after: int | float = 0.5, *, at: int | float | None = None) -> Fault:
    """End the body early, with a Content-Length to match. Content-Range still promises it all."""
    point = Point(after, at)

    def strike(request: Request, response: Response) -> None:
        response.length = point.within(response)
        response.body = first_bytes(response.body, response.length)
        response.headers["Content-Length"] = str(response.length)

    return Fault("short_body", Stage.DAMAGE, strike, applies=point.is_reached)


def overlong(extra: int = 1000, *, declared: bool = True) -> Fault:
    """Append junk, which Content-Length counts if `declared`."""

    def strike(request: Request, response: Response) -> None:
        response.body = itertools.chain(response.body, [_FILLER * extra])
        response.length += extra
        if declared:
            response.headers["Content-Length"] = str(response.length)

    return Fault("overlong", Stage.DAMAGE, strike, applies=has_body)


def endless(*, chunked: bool = True) -> Fault:
    """Follow the body with junk for as long as the client reads."""

    def strike(request: Request, response: Response) -> None:
        response.body = itertools.chain(response.body, itertools.repeat(_FILLER * CHUNK))
        drop_length(response, chunked=chunked)

    return Fault("endless", Stage.DELIVER, strike, applies=has_body)


def gzip(*, ignore_range: bool = True) -> Fault:
    """Compress whatever Accept-Encoding says: the whole file, or else the span that was asked for."""

    def compressed(body: Iterable[bytes]) -> Iterator[bytes]:
        compressor = zlib.compressobj(1, wbits=31)
        yield from map(compressor.compress, body)
        yield compressor.flush()

    def strike(request: Request, response: Response) -> None:
        if ignore_range and response.content and response.status == 206:
            response.set_file(response.content, None)
        response.body = compressed(response.body)
        response.headers["Content-Encoding"] = "gzip"
        drop_length(response, chunked=True)

    return Fault("gzip", Stage.ENCODE, strike, applies=has_body)


def strip_headers(*names: str) -> Fault:
    """Remove these headers; by default all that tell a file's size, digest and commit."""
    names = names or ("Content-Length", "ETag", "X-Linked-Etag", "X-Linked-Size", "X-Repo-Commit", "Accept-Ranges")

    def strike(request: Request, response: Response) -> None:
        for name in names:
            response.headers.pop(name, None)

    return Fault("strip_headers", Stage.HEADERS, strike, ("resolve", "content"))


def set_headers(headers: dict[str, str]) -> Fault:
    """Add or overwrite headers. `Connection: close` takes effect."""

    def strike(request: Request, response: Response) -> None:
        response.headers.update(headers)

    return Fault("set_headers", Stage.HEADERS, strike, ("resolve", "content"))

"""Answers that arrive whole and hold the wrong bytes."""

import hashlib
import random
from collections.abc import Callable

from mock_hub.content import Content, Source, Truncated, as_content
from mock_hub.faults.streams import Point, amount, flipped, has_body, has_file
from mock_hub.messages import Request, Response, data_response
from mock_hub.rules import Fault, Stage

_INVERTED = bytes(range(255, -1, -1))
_LOGIN_PAGE = (
    b"<!DOCTYPE html>\n<html><head><title>Sign in</title></head>\n"
    b'<body><form method="post">Sign in to use this network: <input name="user"></form></body></html>\n'
)


def corrupt(at: int | float = 0.5) -> Fault:
    """Flip the same byte of the file every time, as a bad copy at the source would."""
    point = Point(0, at)

    def strike(request: Request, response: Response) -> None:
        response.body = flipped(response.body, point.within(response), 0xFF)

    return Fault("corrupt", Stage.DAMAGE, strike, applies=point.is_reached)


def corrupt_randomly(seed: int = 0) -> Fault:
    """Change another byte in each response, as a bad path would."""
    generator = random.Random(seed)

    def strike(request: Request, response: Response) -> None:
        response.body = flipped(response.body, generator.randrange(response.length), generator.randrange(1, 256))

    return Fault("corrupt_randomly", Stage.DAMAGE, strike, applies=has_body)


def garble() -> Fault:
    """Invert every byte, so that whichever span a client takes from here is wrong."""

    def strike(request: Request, response: Response) -> None:
        response.body = (chunk.translate(_INVERTED) for chunk in response.body)

    return Fault("garble", Stage.DAMAGE, strike, applies=has_body)


def short_copy(size: int | float = 0.5) -> Fault:
    """Hold only the start of the file, and serve that with consistent headers and ranges."""
    return _swap_file("short_copy", lambda whole: Truncated(whole, amount(size, whole.size)))


def other_file(source: Source) -> Fault:
    """Hold another file, and serve that with consistent headers and ranges."""
    content = as_content(source)
    return _swap_file("other_file", lambda _: content)


def _swap_file(name: str, swap: Callable[[Content], Content]) -> Fault:
    def strike(request: Request, response: Response) -> None:
        assert response.content
        content = swap(response.content)
        response.set_file(content, request.span(content.size))

    return Fault(name, Stage.RESHAPE, strike, applies=has_file)


def login_page() -> Fault:
    """Answer 200 with a web page."""
    return _impostor("login_page", "text/html; charset=utf-8", lambda _: _LOGIN_PAGE)


def error_body(text: str = '{"error":"Internal Error"}', content_type: str = "application/json") -> Fault:
    """Answer 200 with an error message."""
    return _impostor("error_body", content_type, lambda _: text.encode())


def lfs_pointer() -> Fault:
    """Answer 200 with the file's LFS pointer."""
    return _impostor("lfs_pointer", "text/plain", lambda request: request.blob.pointer if request.blob else b"")


def _impostor(name: str, content_type: str, make_body: Callable[[Request], bytes]) -> Fault:
    def strike(request: Request, response: Response) -> Response:
        return data_response(200, make_body(request), {"Content-Type": content_type})

    return Fault(name, Stage.REPLACE, strike, applies=lambda request, _: request.method == "GET")


def invented_etags() -> Fault:
    """State ETags that are no digest of the file, as the olah mirror does."""

    def strike(request: Request, response: Response) -> None:
        invented = hashlib.sha256(ascii(request.file).encode()).hexdigest()[:32]
        for name in ("ETag", "X-Linked-Etag"):
            if name in response.headers:
                response.headers[name] = f'"{invented}-10"'

    return Fault("invented_etags", Stage.HEADERS, strike, ("resolve", "content"))

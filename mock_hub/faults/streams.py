"""What the faults share: tests for whether one applies, and operations on a body."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from mock_hub.messages import Request, Response


def has_body(request: Request, response: Response) -> bool:
    return request.method != "HEAD" and response.status in (200, 206) and response.length > 0


def has_file(request: Request, response: Response) -> bool:
    return request.method == "GET" and response.content is not None


def amount(value: int | float, whole: int) -> int:
    """An int is a number of bytes, and a float a share of the whole."""
    return int(whole * value) if isinstance(value, float) else value


@dataclass(frozen=True)
class Point:
    """A place in a body: `after` so much of it, or `at` an offset in the file."""

    after: int | float
    at: int | float | None

    def within(self, response: Response) -> int:
        if self.at is None:
            return amount(self.after, response.length)
        return amount(self.at, response.content.size if response.content else response.length) - response.offset

    def is_reached(self, request: Request, response: Response) -> bool:
        return has_body(request, response) and 0 <= self.within(response) < response.length


def first_bytes(body: Iterable[bytes], count: int) -> Iterator[bytes]:
    for chunk in body:
        yield chunk[:count]
        count -= len(chunk)
        if count <= 0:
            return


def interrupted(body: Iterable[bytes], position: int, action: Callable[[], None]) -> Iterator[bytes]:
    """Call `action` once `position` bytes are out, then carry on."""
    for chunk in body:
        if 0 <= position < len(chunk):
            yield chunk[:position]
            action()
            yield chunk[position:]
        else:
            yield chunk
        position -= len(chunk)


def flipped(body: Iterable[bytes], position: int, mask: int) -> Iterator[bytes]:
    for chunk in body:
        if 0 <= position < len(chunk):
            yield chunk[:position] + bytes([chunk[position] ^ mask]) + chunk[position + 1 :]
        else:
            yield chunk
        position -= len(chunk)


def drop_length(response: Response, *, chunked: bool) -> None:
    response.headers.pop("Content-Length", None)
    if chunked:
        response.headers["Transfer-Encoding"] = "chunked"

"""The ways to get a Range request wrong. Requests without one are left alone."""

from collections.abc import Callable

from mock_hub.faults.streams import has_file
from mock_hub.messages import Request, Response
from mock_hub.rules import Fault, Stage

Span = tuple[int, int]


def _is_partial(request: Request, response: Response) -> bool:
    return has_file(request, response) and response.status == 206


def _other_span(name: str, choose: Callable[[int, int, int], Span | None], *, admit: bool = True) -> Fault:
    """`choose` maps the start, stop and file size to the span that is sent."""

    def strike(request: Request, response: Response) -> None:
        assert response.content
        asked = response.headers["Content-Range"]
        span = choose(response.offset, response.offset + response.length, response.content.size)
        response.set_file(response.content, span)
        if not admit:
            response.headers["Content-Range"] = asked

    return Fault(name, Stage.RESHAPE, strike, applies=_is_partial)


def ignore_range() -> Fault:
    """Answer 200 with the whole file."""
    return _other_span("ignore_range", lambda start, stop, size: None)


def range_from_zero(*, admit: bool = True) -> Fault:
    """Answer 206 from the start of the file. Unless it `admit`s that, it has the length and headers asked for."""
    return _other_span("range_from_zero", lambda start, stop, size: (0, stop if admit else stop - start), admit=admit)


def shift_range(by: int = -1000, *, admit: bool = True) -> Fault:
    """Answer 206 from another offset. Unless it `admit`s that, Content-Range names the span asked for."""

    def choose(start: int, stop: int, size: int) -> Span:
        if admit:
            moved = min(max(start + by, 0), size - 1)
            return moved, max(stop, moved + 1)
        moved = min(max(start + by, 0), size - (stop - start))
        return moved, moved + stop - start

    return _other_span("shift_range", choose, admit=admit)


def range_to_end() -> Fault:
    """Answer 206 from the right offset to the end of the file."""
    return _other_span("range_to_end", lambda start, stop, size: (start, size))


def cap_range(length: int) -> Fault:
    """Answer 206 with at most so many bytes, and say so, as HTTP allows."""
    return _other_span("cap_range", lambda start, stop, size: (start, min(stop, start + length)))


def refuse_range() -> Fault:
    """Answer 416 to a valid range."""
    return _other_span("refuse_range", lambda start, stop, size: (size, size))


def slice_as_200(*, content_range: bool = True) -> Fault:
    """Send the right span with status 200, with or without the header that says which it is."""

    def strike(request: Request, response: Response) -> None:
        response.status = 200
        if not content_range:
            response.headers.pop("Content-Range", None)

    return Fault("slice_as_200", Stage.HEADERS, strike, applies=_is_partial)

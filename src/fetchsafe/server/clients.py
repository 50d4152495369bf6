"""What each kind of client can take, by its User-Agent, and how it is kept waiting."""

import asyncio
import re
import time
from typing import TypeVar

from aiohttp import HttpVersion11, web

T = TypeVar("T")

INTERIM_GAP = 3.0
"""Clients give up after 5 or 10 s of silence."""
REDIRECT_AFTER = 240.0
"""Node's fetch bears 300 s of silence, and fetchsafe 100 interim answers. A redirect starts either count anew."""
LARGEST_FOR_HF = 50 * 10**9

_HF_VERSION = re.compile(r"\bhf_hub/(\d{1,4})\.")
# These pass over any number of `100 Continue` that they did not ask for. Node's fetch fails at the first.
_TAKES_INTERIMS = re.compile(r"\bhf_hub/|^(?:curl|wget|aria2|llama[.-]cpp|python-(?:requests|httpx2?|urllib))/", re.I)


def hf_major_version(request: web.Request) -> int | None:
    """None for a client that is not huggingface_hub."""
    return int(found[1]) if (found := _HF_VERSION.search(_agent(request))) else None


def is_transformers(request: web.Request) -> bool:
    return "transformers/" in _agent(request)


def busy_status(request: web.Request) -> int:
    """In a download, huggingface_hub 0.x retries only 5xx, and later releases only 408 and 429."""
    return 429 if hf_major_version(request) else 503


def refuses_size(request: web.Request, size: int) -> bool:
    """Whether the client would not fetch a file that a HEAD gives this size for, and would if it gave none."""
    return size > LARGEST_FOR_HF and bool(hf_major_version(request))


async def kept_waiting(request: web.Request, work: "asyncio.Future[T]") -> T:
    """The result of work that may take hours, and that goes on if the client leaves. Call it before any response.

    Each `100 Continue` restarts the client's timeout. A client that takes few or none is redirected to the same URL.
    """
    needs_no_redirect = bool(_TAKES_INTERIMS.search(_agent(request)))
    takes_interims = request.version >= HttpVersion11 and (needs_no_redirect or "fetchsafe/" in _agent(request))
    began = time.monotonic()
    while not (work.done() or (await asyncio.wait([work], timeout=INTERIM_GAP))[0]):
        if request.transport is None:
            raise ConnectionResetError
        if not needs_no_redirect and time.monotonic() - began > REDIRECT_AFTER:
            raise web.HTTPTemporaryRedirect(request.rel_url)
        if takes_interims:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")  # http.client skips no other status
    return work.result()


def _agent(request: web.Request) -> str:
    return request.headers.get("User-Agent", "")

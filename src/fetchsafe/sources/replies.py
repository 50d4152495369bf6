"""Working out which bytes of the file a response holds, whatever its status and headers claim.

A wrong guess here costs bandwidth and never correctness: the digest has the last word.
"""

import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import httpx

from fetchsafe.core.errors import IntegrityError
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import Entry
from fetchsafe.core.ranges import Span
from fetchsafe.core.units import KIB, part_of
from fetchsafe.formats.standins import identify
from fetchsafe.names.roles import role_of
from fetchsafe.sources.site import body_of

ReadInto = Callable[[memoryview], int]

_CONTENT_RANGE = re.compile(r"bytes[ =]*(\d{1,20})-(\d{1,20})(?:/(\d{1,20}|\*))?", re.IGNORECASE)
_SNIFF = 4 * KIB
_STAND_IN_HINT = "a proxy, captive portal or mirror answers in the file's place: sign in to it, or try --mirror"
_MARKUP_NAMES = (".html", ".htm", ".xhtml", ".xml", ".svg", ".md")


@dataclass
class Reply:
    start: int
    """The file offset of the body's first byte."""
    runs_on: bool
    """The body goes past the end of what was wanted."""
    ignores_range: bool
    read_into: ReadInto
    close: Callable[[], None]


def read_reply(response: httpx.Response, entry: Entry, asked: Span | None, redact: Callable[[str], str]) -> Reply:
    body, host = body_of(response), response.url.host
    read_into: ReadInto = body.read_into
    length = body.length
    # An object store may label a .gz file itself as gzip-encoded.
    stored_gzip = entry.path.endswith(("gz", ".svgz")) and (length == entry.size or response.status_code == 206)
    is_packed = "gzip" in response.headers.get("content-encoding", "").lower() and not stored_gzip
    if is_packed:
        read_into, length = _gunzipped(read_into, host), None
    first, last = asked or (0, entry.size)
    stated = _CONTENT_RANGE.match(response.headers.get("content-range", ""))

    if stated:
        start, end = int(stated[1]), int(stated[2]) + 1
        size = int(stated[3]) if stated[3] and stated[3] != "*" else entry.size
    elif length == last - first or (response.status_code == 206 and length != entry.size):
        start, end, size = first, last, entry.size
    else:
        start, end, size = 0, entry.size, entry.size if length is None else length

    if size != entry.size and stated and is_packed:
        raise Fault("bad-range", f"{host} sent a range of the compressed file")
    if size != entry.size or (length is None and not stated and start == 0):
        head, read_into = _peek(read_into)
        stand_in = identify(head, length)
        if stand_in and (size != entry.size or _cannot_begin(entry, head, stand_in.kind)):
            detail = f"{host} sent {redact(stand_in.detail)} (HTTP {response.status_code})"
            raise Fault(stand_in.kind, detail, hint=_STAND_IN_HINT, error=IntegrityError)
    if size < entry.size:
        detail = f"{host} sent a short copy: {part_of(size, entry.size)}"
        raise Fault("wrong-size", detail, error=IntegrityError)
    # Too long a body may still begin with the file, so it is read as far as the file goes.
    if not start <= first < end:
        raise Fault("bad-range", f"{host} sent bytes from offset {start:,} when asked for {first:,}")
    whole = start == 0 and end >= entry.size
    return Reply(start, end > last or asked is None, asked is not None and whole, read_into, response.close)


def _cannot_begin(entry: Entry, head: bytes, kind: str) -> bool:
    """Repos hold real pages too, and the odd one has a pointer or a page committed as its weights."""
    hasher = entry.digest.hasher(entry.size)
    hasher.update(head)
    if hasher.hexdigest() == entry.digest.hex:
        return False
    if kind == "lfs-pointer" or role_of(entry.path) != "other":
        return True
    return kind == "web-page" and not entry.path.lower().endswith(_MARKUP_NAMES) and entry.digest.is_lfs


def _peek(read_into: ReadInto) -> tuple[bytes, ReadInto]:
    """The first bytes to arrive, and a reader that still begins with them."""
    buffer = memoryview(bytearray(_SNIFF))
    pending = buffer[: read_into(buffer)]

    def read_again(into: memoryview) -> int:
        nonlocal pending
        if not pending:
            return read_into(into)
        count = min(len(into), len(pending))
        into[:count], pending = pending[:count], pending[count:]
        return count

    return bytes(pending), read_again


def _gunzipped(read_into: ReadInto, host: str) -> ReadInto:
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 16)
    packed = memoryview(bytearray(64 * KIB))

    def read_plain(into: memoryview) -> int:
        while not inflater.eof:
            data = inflater.unconsumed_tail or packed[: read_into(packed)]
            try:
                plain = inflater.decompress(data, len(into))
            except zlib.error:
                raise Fault("bad-range", f"{host} sent gzip that cannot be unpacked") from None
            if plain or not data:
                into[: len(plain)] = plain
                return len(plain)
        return 0

    return read_plain

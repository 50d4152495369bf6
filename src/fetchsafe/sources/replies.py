"""Reads a response, for every kind of source: as a refusal, which may be retried, or as a range of a file.

Which bytes a response holds is worked out whatever its status and headers claim. A wrong guess
here costs bandwidth and never correctness: the digest has the last word.
"""

import contextlib
import re
import time
import zlib
from collections.abc import Awaitable, Callable, Mapping

import anyio

from fetchsafe.core.errors import IntegrityError
from fetchsafe.core.faults import LONGEST_WAIT, Fault
from fetchsafe.core.model import Entry
from fetchsafe.core.ranges import Span
from fetchsafe.core.units import KIB, MIB, human_duration, part_of
from fetchsafe.formats.standins import identify
from fetchsafe.http.client import skim
from fetchsafe.http.messages import Response
from fetchsafe.http.proxies import PROXY_HINT
from fetchsafe.names.roles import role_of
from fetchsafe.sources.protocols import FileHandle, Reader, Reply, Silences
from fetchsafe.sources.site import Site

WITH_BYTES = (200, 203, 206)
_CONTENT_RANGE = re.compile(r"bytes[ =]*(\d{1,20})-(\d{1,20})(?:/(\d{1,20}|\*))?", re.IGNORECASE)
_SNIFF = 4 * KIB
_STAND_IN_HINT = "a proxy, captive portal or mirror answers in the file's place: sign in to it, or try --mirror"
_MARKUP_NAMES = (".html", ".htm", ".xhtml", ".xml", ".svg", ".md")
_MOST_SKIPPED = 10 * MIB
_SLOWEST = KIB
"""Bytes a second. A source that drips is never silent, and would hold a sample for as long as it likes."""


def describe(response: Response, message: str = "") -> str:
    """`message` is the server's own reason, if it gave one."""
    answer = f"{response.url.netloc} answered HTTP {response.status_code}"
    return f"{answer}: {message}" if message else answer


def common_refusal(response: Response, message: str = "", *, rate_limit_hint: str = "") -> Fault | None:
    """None for a status whose meaning depends on the kind of source."""
    status, answer = response.status_code, describe(response, message)
    if status == 407:
        return Fault("proxy", "the proxy wants a user name and password", hint=PROXY_HINT, final=True)
    if status not in (408, 425, 429) and (status < 500 or status in (501, 507)):
        return None
    wait = asked_wait(response.headers)
    if wait is not None and wait > LONGEST_WAIT:
        answer += f", and asks for a wait of {human_duration(wait)}"
    if status == 429:
        return Fault("rate-limited", f"rate limit: {answer}", hint=rate_limit_hint or "try again later", wait=wait)
    fault = Fault("server", answer, wait=wait)
    fault.is_upstream_out = status in (502, 503, 504)
    return fault


def cdn_refusal(response: Response) -> Fault:
    """A CDN's refusal is retried, since a new signed URL may work."""
    detail = f"the CDN at {response.url.host} refused the file (HTTP {response.status_code})"
    return Fault("cdn-refused", detail, hint="a firewall or a proxy may block that host: try --mirror")


def asked_wait(headers: Mapping[str, str]) -> float | None:
    """The seconds of pause that `Retry-After` or `RateLimit` asks for."""
    from email.utils import mktime_tz, parsedate_tz  # slow to import

    waits = []
    for left, reset in re.findall(r"\br=(\d{1,12})\s*;\s*t=(\d{1,12})", headers.get("ratelimit", "")):
        if int(left) == 0:
            waits.append(int(reset) + 1.0)  # `t` is rounded down
    retry_after = headers.get("retry-after", "").strip()
    if re.fullmatch(r"[0-9]{1,30}(\.[0-9]+)?", retry_after):
        waits.append(float(retry_after))
    elif until := parsedate_tz(retry_after):
        sent = parsedate_tz(headers.get("date", ""))
        with contextlib.suppress(OverflowError, ValueError):
            waits.append(max(mktime_tz(until) - (mktime_tz(sent) if sent else time.time()), 0))
    return max(waits, default=None)


def is_gzipped(response: Response) -> bool:
    return "gzip" in response.headers.get("content-encoding", "").lower()


def range_headers(span: Span | None) -> dict[str, str]:
    return {"Accept-Encoding": "identity"} | ({"Range": f"bytes={span[0]}-{span[1] - 1}"} if span else {})


async def open_reply(
    site: Site,
    response: Response,
    entry: Entry,
    asked: Span | None,
    silences: Silences,
    refusal: Callable[[Response], Awaitable[Fault]],
) -> Reply:
    """Turn the response to a request for `asked` into a Reply, or raise its Fault. `refusal` reads an error status."""
    cdn = site.cdn_of(response.url)
    try:
        if response.status_code == 416:
            await skim(response)
            raise Fault("bad-range", f"{response.url.host} refused a valid range (HTTP 416)")
        if response.status_code not in WITH_BYTES:
            raise await refusal(response)
        reply = await _locate_body(response, entry, asked, site.redact)
    except BaseException as error:
        response.body.close()
        if isinstance(error, Fault):
            error.cdn = cdn
        raise
    response.body.silence = silences.in_body
    site.has_delivered, reply.warnings, reply.cdn = True, site.take_warnings(), cdn
    return reply


async def _locate_body(response: Response, entry: Entry, asked: Span | None, redact: Callable[[str], str]) -> Reply:
    body: Reader = response.body
    host, length = response.url.host, response.body.length
    # An object store may label a .gz file itself as gzip-encoded.
    stored_gzip = entry.path.endswith(("gz", ".svgz")) and (length == entry.size or response.status_code == 206)
    is_packed = is_gzipped(response) and not stored_gzip
    if is_packed:
        body, length = Gunzipped(body, host, "bad-range"), None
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
        buffer = memoryview(bytearray(_SNIFF))
        head = bytes(buffer[: await body.read_into(buffer, linger=0.1)])
        body = _Prefixed(head, body)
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
    return Reply(body, start, end > last or asked is None, whole and (first, last) != (0, entry.size))


def _cannot_begin(entry: Entry, head: bytes, kind: str) -> bool:
    """Repos hold real pages too, and the odd one has a pointer or a page committed as its weights."""
    hasher = entry.digest.hasher(entry.size)
    hasher.update(head)
    if hasher.hexdigest() == entry.digest.hex:
        return False
    if kind == "lfs-pointer" or role_of(entry.path) != "other":
        return True
    return kind == "web-page" and not entry.path.lower().endswith(_MARKUP_NAMES) and entry.digest.is_lfs


class _Prefixed:
    """A body whose first bytes have been looked at, and are handed over again."""

    def __init__(self, head: bytes, rest: Reader) -> None:
        self._head, self._rest = head, rest

    async def read_into(self, buffer: memoryview, linger: float = 0.0) -> int:
        return self.take(buffer) if self._head else await self._rest.read_into(buffer, linger)

    def take(self, buffer: memoryview) -> int:
        if not self._head:
            return self._rest.take(buffer)
        count = min(len(buffer), len(self._head))
        buffer[:count], self._head = self._head[:count], self._head[count:]
        return count

    def close(self) -> None:
        self._rest.close()


class Gunzipped:
    """Unpacks a body. Broken gzip is a fault of the given kind."""

    def __init__(self, packed: Reader, host: str, kind: str) -> None:
        self._packed, self._host, self._kind = packed, host, kind
        self._inflater = zlib.decompressobj(zlib.MAX_WBITS | 16)
        self._buffer = memoryview(bytearray(64 * KIB))

    async def read_into(self, buffer: memoryview, linger: float = 0.0) -> int:
        while not self._inflater.eof:
            data = self._inflater.unconsumed_tail or self._buffer[: await self._packed.read_into(self._buffer, linger)]
            try:
                plain = self._inflater.decompress(data, len(buffer))
            except zlib.error:
                raise Fault(self._kind, f"{self._host} sent gzip that cannot be unpacked") from None
            if plain or not data:
                buffer[: len(plain)] = plain
                return len(plain)
        self._packed.take(self._buffer)  # reading the end of a chunked body keeps the connection
        return 0

    def take(self, buffer: memoryview) -> int:
        return 0

    def close(self) -> None:
        self._packed.close()


async def read_samples(handle: FileHandle, spans: list[Span], silence: float) -> list[bytes]:
    """The bytes of each span. The first is read alone, so that all share one resolved URL. Raises Fault."""
    samples = {spans[0]: await _read(handle, spans[0], silence)}
    faults: list[Fault] = []

    async def read(span: Span) -> None:
        try:
            samples[span] = await _read(handle, span, silence)
        except Fault as fault:
            faults.append(fault)

    async with anyio.create_task_group() as group:
        for span in spans[1:]:
            group.start_soon(read, span)
    if faults:
        raise faults[0]
    return [samples[span] for span in spans]


async def _read(handle: FileHandle, span: Span, silence: float) -> bytes:
    buffer = memoryview(bytearray(span[1] - span[0]))
    await RangeReader(handle, span[0], buffer).read(silence)
    return bytes(buffer)


class RangeReader:
    """Fills a buffer with a file's bytes from `offset` on. After a Fault, another `read` continues where it stopped."""

    def __init__(self, handle: FileHandle, offset: int, buffer: memoryview) -> None:
        self._handle, self._unfilled = handle, buffer
        self.offset = offset

    async def read(self, silence: float, linger: float = 0.0) -> None:
        reply = await self._handle.open((self.offset, self.offset + len(self._unfilled)), Silences(silence, silence))
        try:
            position = reply.start
            if not 0 <= self.offset - position <= _MOST_SKIPPED:
                raise Fault("bad-range", "the source cannot send parts of a file", final=True)
            skipped = memoryview(bytearray(self.offset - position))
            overdue = anyio.current_time() + silence
            while self._unfilled:
                if anyio.current_time() > overdue + (position - reply.start) / _SLOWEST:
                    raise Fault("stalled", "the source sends too slowly")
                if not (count := await reply.body.read_into(skipped or self._unfilled, linger)):
                    raise Fault("cut", "the body ended early")
                position += count
                if skipped:
                    skipped = skipped[count:]
                else:
                    self.offset, self._unfilled = position, self._unfilled[count:]
        finally:
            reply.body.close()

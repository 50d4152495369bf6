"""Answers a request for a file. No byte is sent before the whole file is verified."""

import asyncio
import contextlib
import os
import posixpath
from collections.abc import AsyncIterator
from typing import BinaryIO
from urllib.parse import quote

from aiohttp import web

from fetchsafe.core.model import Entry
from fetchsafe.core.units import KIB, MIB
from fetchsafe.names.paths import is_safe
from fetchsafe.names.roles import role_of
from fetchsafe.runtime import portable
from fetchsafe.runtime.system import soft_limit
from fetchsafe.server import clients, refusals
from fetchsafe.server.activity import Activity
from fetchsafe.server.clients import kept_waiting
from fetchsafe.server.proofs import Proofs
from fetchsafe.server.pulls import Pulls
from fetchsafe.server.refusals import Refusal
from fetchsafe.server.snapshots import Snapshot
from fetchsafe.stores import disk
from fetchsafe.stores.disk import Stat

MOST_REQUESTS = 10_000
MOST_SENDING = 400
"""Of large bodies, each of which may take buffers. The others wait their turn."""
_SPARE_DESCRIPTORS = 224
_SENT_AT_ONCE = 8 * MIB
_COPIED_AT_ONCE = 256 * KIB
_LONGEST_STALL = 300.0
_MOST_LOOKS = 5


class Files:
    """Sends the cache's files. With `pulls`, one that is absent or damaged is fetched first."""

    def __init__(self, proofs: Proofs, pulls: Pulls | None, activity: Activity) -> None:
        self._proofs, self._pulls, self._activity = proofs, pulls, activity
        self._requests, self._turns = 0, asyncio.Semaphore(MOST_SENDING)
        self._descriptors = max(soft_limit("NOFILE") - _SPARE_DESCRIPTORS, 32)
        activity.open_downloads.set_function(lambda: self._requests)

    async def answer(self, request: web.Request, snapshot: Snapshot, name: str) -> web.StreamResponse:
        entry = snapshot.entry(name) if snapshot.is_listed else await asyncio.to_thread(snapshot.entry, name)
        if self._pulls and request.method == "HEAD":
            return _head_from_file_list(request, snapshot, entry)
        if self._requests >= (most := min(MOST_REQUESTS, self._descriptors // 2)):  # each takes a socket and a file
            raise refusals.Busy(f"over {most:,} downloads at once")
        self._requests += 1
        try:
            return await self._send(request, snapshot, entry)
        finally:
            self._requests -= 1

    async def _send(self, request: web.Request, snapshot: Snapshot, entry: Entry) -> web.StreamResponse:
        span = _span(request, entry)
        if role_of(entry.path) in ("weights", "index") and clients.is_transformers(request):
            await self._require_generation_config(request, snapshot, entry.path)
        async with self._verified(request, snapshot, entry) as (file, stat):
            response = _head(request, snapshot.commit, entry, span)
            if request.method == "HEAD":
                return response
            start, end = span or (0, entry.size)
            async with self._turn(request) if end - start > _COPIED_AT_ONCE else contextlib.nullcontext():
                sent = await _send_body(request, response, file, stat, start, end)
            self._activity.download(request, snapshot.file_list, entry, sent, is_whole=sent == end - start)
            return response

    async def _require_generation_config(self, request: web.Request, snapshot: Snapshot, weights: str) -> None:
        """Refuse weights whose generation_config.json would be withheld.

        transformers catches every error for that one file, and loads the model with the wrong stop tokens.
        """
        name = posixpath.join(posixpath.dirname(weights), "generation_config.json")
        if is_safe(name) and await asyncio.to_thread(snapshot.has_file, name):
            async with self._verified(request, snapshot, await asyncio.to_thread(snapshot.entry, name)):
                pass

    @contextlib.asynccontextmanager
    async def _verified(
        self, request: web.Request, snapshot: Snapshot, entry: Entry
    ) -> AsyncIterator[tuple[BinaryIO, Stat]]:
        """The open file, and the stat with which it matched its digest."""
        async with self._pulls.using(snapshot, entry) if self._pulls else contextlib.nullcontext():
            is_damaged = False
            for _ in range(_MOST_LOOKS):
                pulled = await self._pull_if_needed(request, snapshot, entry, is_damaged=is_damaged)
                path, file = await asyncio.to_thread(_open, snapshot, entry)
                with contextlib.closing(file):
                    if (stat := _stat(file)) == pulled:
                        self._proofs.note(path, stat, entry)
                    is_right = await kept_waiting(request, self._proofs.of(path, stat, entry))
                    if await asyncio.to_thread(disk.stat_of, path) != stat:
                        continue  # what was hashed may not be what is open
                    if is_right:
                        yield file, stat
                        return
                if not self._pulls:
                    break
                is_damaged = True
        raise snapshot.damaged(entry)

    async def _pull_if_needed(
        self, request: web.Request, snapshot: Snapshot, entry: Entry, *, is_damaged: bool
    ) -> Stat | None:
        if not self._pulls:
            return None
        is_here = await asyncio.to_thread(disk.stat_of, snapshot.places_of(entry)[0])
        if is_here and not (is_damaged or self._pulls.is_pulling(snapshot, entry)):
            return None
        return await kept_waiting(request, self._pulls.pull(snapshot, entry, is_damaged=is_damaged))

    @contextlib.asynccontextmanager
    async def _turn(self, request: web.Request) -> AsyncIterator[None]:
        turn = asyncio.ensure_future(self._turns.acquire())
        try:
            await kept_waiting(request, turn)
            yield
        finally:
            if not turn.cancel():
                self._turns.release()


def _open(snapshot: Snapshot, entry: Entry) -> tuple[str, BinaryIO]:
    path = snapshot.locate(entry)
    return path, open(portable.open_file(path), "rb", buffering=0)


def _stat(file: BinaryIO) -> Stat:
    stat = disk.stat_of(file.fileno())
    assert stat
    return stat


def _etag(entry: Entry) -> str:
    return f'"{entry.digest.hex}"'


def _span(request: web.Request, entry: Entry) -> tuple[int, int] | None:
    """None is the whole file, as for a client that would resume another version of it."""
    if "Range" not in request.headers or request.headers.get("If-Range", _etag(entry)) != _etag(entry):
        return None
    try:
        start, end, _ = request.http_range.indices(entry.size)
    except ValueError:
        raise refusals.bad_request("ask for one range, such as bytes=0-99") from None
    if start >= end:
        headers = {"Content-Range": f"bytes */{entry.size}"}
        raise Refusal(416, "BadRange", "the range lies outside the file", headers=headers)
    return start, end


def _head_from_file_list(request: web.Request, snapshot: Snapshot, entry: Entry) -> web.StreamResponse:
    """huggingface_hub names a file by its HEAD, so it is led to the commit: the branch may move before its GET."""
    if clients.hf_major_version(request) is not None and request.match_info["revision"] != snapshot.commit:
        raise web.HTTPTemporaryRedirect(f"/{snapshot.repo.url_path}/resolve/{snapshot.commit}/{quote(entry.path)}")
    return _head(request, snapshot.commit, entry, _span(request, entry))


def _head(request: web.Request, commit: str, entry: Entry, span: tuple[int, int] | None) -> web.StreamResponse:
    start, end = span or (0, entry.size)
    headers = {
        "Content-Type": "application/octet-stream",
        "X-Content-Type-Options": "nosniff",
        "Accept-Ranges": "bytes",
        "ETag": _etag(entry),
        "X-Repo-Commit": commit,
    }
    if not (request.method == "HEAD" and clients.refuses_size(request, entry.size)):
        headers["Content-Length"] = str(end - start)
    if span:
        headers["Content-Range"] = f"bytes {start}-{end - 1}/{entry.size}"
    return web.StreamResponse(status=206 if span else 200, headers=headers)


async def _send_body(
    request: web.Request, response: web.StreamResponse, file: BinaryIO, stat: Stat, start: int, end: int
) -> int:
    """Returns the bytes sent. The last go only if the file is unchanged, so a changed file never arrives whole."""
    loop, can_sendfile = asyncio.get_running_loop(), not request.secure and hasattr(os, "sendfile")
    at = start
    await response.prepare(request)
    try:
        while at < end:
            if (transport := request.transport) is None or transport.is_closing():
                raise ConnectionResetError
            if can_sendfile and end - at > _COPIED_AT_ONCE:
                length = min(end - at - KIB, _SENT_AT_ONCE)
                await asyncio.wait_for(loop.sendfile(transport, file, at, length), _LONGEST_STALL)
                _require_unchanged(file, stat)
            else:
                length = min(end - at, _COPIED_AT_ONCE)
                data = await asyncio.to_thread(_read, file, stat, at, length)
                await asyncio.wait_for(response.write(data), _LONGEST_STALL)
            at += length
    except (OSError, asyncio.TimeoutError):
        if request.transport:  # it is too late for a status, and a body that is cut short is an error too
            request.transport.abort()
    return at - start


def _read(file: BinaryIO, stat: Stat, start: int, length: int) -> bytes:
    file.seek(start)
    data = file.read(length)
    _require_unchanged(file, stat)
    if len(data) != length:
        raise OSError("the disk gave fewer bytes than the file has")
    return data


def _require_unchanged(file: BinaryIO, stat: Stat) -> None:
    if _stat(file) != stat:
        raise OSError("the file has changed since it was hashed")

"""Answers a request for a file's bytes. A file is hashed first, and again whenever its stat changes."""

import asyncio
import contextlib
import os
import posixpath
import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO

from aiohttp import HttpVersion11, web

from fetchsafe.core.model import Digest, Entry
from fetchsafe.core.units import KIB, MIB
from fetchsafe.names.paths import is_safe
from fetchsafe.names.roles import role_of
from fetchsafe.runtime import portable
from fetchsafe.runtime.monitor import Stopped
from fetchsafe.server import refusals
from fetchsafe.server.refusals import Refusal
from fetchsafe.server.snapshots import Snapshot
from fetchsafe.stores import disk
from fetchsafe.stores.disk import Stat
from fetchsafe.stores.hashing import hash_file

# Clients give up after 5 or 10 s of silence, and some after 100 interim answers.
INTERIM_GAP = 3.0
MOST_INTERIMS = 90
_SENT_AT_ONCE = 8 * MIB
_COPIED_AT_ONCE = 256 * KIB
_LONGEST_STALL = 300.0
_SMALL = 32 * MIB
_THREADS = 4
_MOST_KEPT = 50_000


class Proofs:
    """Hashes each file once for as long as its stat stays the same.

    Small files have threads of their own, so that a config never waits behind weights.
    """

    def __init__(self) -> None:
        self._small, self._large = ThreadPoolExecutor(_THREADS), ThreadPoolExecutor(_THREADS)
        self._known: OrderedDict[tuple[str, Stat, Digest], asyncio.Future[bool]] = OrderedDict()
        self._stopped = threading.Event()

    def of(self, path: str, stat: Stat, entry: Entry) -> "asyncio.Future[bool]":
        """Whether the file matches. All who ask share the future, so none may cancel it.

        The result holds only if the file still has this stat afterwards.
        """
        key = path, stat, entry.digest
        proof = self._known.pop(key, None)
        if proof is None or (proof.done() and proof.exception()):
            threads = self._small if entry.size <= _SMALL else self._large
            proof = asyncio.get_running_loop().run_in_executor(threads, self._matches, path, stat, entry)
        self._known[key] = proof
        if len(self._known) > _MOST_KEPT:
            self._known.popitem(last=False)
        return proof

    def close(self) -> None:
        self._stopped.set()
        for proof in self._known.values():
            proof.cancel()
        for threads in (self._small, self._large):
            threads.shutdown(wait=False, cancel_futures=True)

    def _matches(self, path: str, stat: Stat, entry: Entry) -> bool:
        if stat.size != entry.size:
            return False
        return hash_file(path, entry.digest, entry.size, self._check).result() == entry.digest.hex

    def _check(self, _: int) -> None:
        if self._stopped.is_set():
            raise Stopped


async def send_file(request: web.Request, snapshot: Snapshot, name: str, proofs: Proofs) -> web.StreamResponse:
    if role_of(name) in ("weights", "index") and "transformers/" in request.headers.get("User-Agent", ""):
        await _require_generation_config(request, snapshot, name, proofs)
    entry, path = await asyncio.to_thread(snapshot.locate, name)
    with contextlib.closing(await asyncio.to_thread(_open, path)) as file:
        stat = _stat(file)
        start, end = _span(request, entry)
        proof = proofs.of(path, stat, entry)
        await _keep_waiting(request, proof)
        if await asyncio.to_thread(disk.stat_of, path) != stat:
            raise web.HTTPTemporaryRedirect(request.rel_url)  # what was hashed may not be what is open
        if not proof.result():
            raise snapshot.damaged(entry)
        response = _head(snapshot.commit, entry, start, end, is_partial="Range" in request.headers)
        await response.prepare(request)
        try:
            if request.method != "HEAD":
                await _send_body(request, response, file, stat, start, end)
        except (OSError, asyncio.TimeoutError):
            if request.transport:  # it is too late for a status, and a body that is cut short is an error too
                request.transport.abort()
        return response


async def _require_generation_config(request: web.Request, snapshot: Snapshot, weights: str, proofs: Proofs) -> None:
    """Refuse weights whose generation_config.json would be withheld.

    transformers catches every error for that one file, and loads the model with the wrong stop tokens.
    """
    name = posixpath.join(posixpath.dirname(weights), "generation_config.json")
    if not (is_safe(name) and await asyncio.to_thread(snapshot.has_file, name)):
        return
    entry, path = await asyncio.to_thread(snapshot.locate, name)
    if stat := await asyncio.to_thread(disk.stat_of, path):
        proof = proofs.of(path, stat, entry)
        await _keep_waiting(request, proof)
        if not proof.result():
            raise snapshot.damaged(entry)


def _open(path: str) -> BinaryIO:
    return open(portable.open_file(path), "rb", buffering=0)


def _stat(file: BinaryIO) -> Stat:
    stat = disk.stat_of(file.fileno())
    assert stat
    return stat


def _span(request: web.Request, entry: Entry) -> tuple[int, int]:
    try:
        start, end, _ = request.http_range.indices(entry.size)
    except ValueError:
        raise refusals.bad_request("ask for one range, such as bytes=0-99") from None
    if "Range" in request.headers and start >= end:
        headers = {"Content-Range": f"bytes */{entry.size}"}
        raise Refusal(416, "BadRange", "the range lies outside the file", headers=headers)
    return start, end


async def _keep_waiting(request: web.Request, proof: "asyncio.Future[bool]") -> None:
    """Wait for a hash, which may take minutes.

    Each `100 Continue` restarts the client's timeout, and a redirect restarts its count of those.
    """
    for _ in range(MOST_INTERIMS):
        if proof.done() or (await asyncio.wait([proof], timeout=INTERIM_GAP))[0]:
            return
        if request.transport is None:
            raise ConnectionResetError
        if request.version >= HttpVersion11:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")  # http.client skips no other status
    raise web.HTTPTemporaryRedirect(request.rel_url)


def _head(commit: str, entry: Entry, start: int, end: int, *, is_partial: bool) -> web.StreamResponse:
    headers = {
        "Content-Type": "application/octet-stream",
        "X-Content-Type-Options": "nosniff",
        "Content-Length": str(end - start),
        "Accept-Ranges": "bytes",
        "ETag": f'"{entry.digest.hex}"',
        "X-Repo-Commit": commit,
    }
    if is_partial:
        headers["Content-Range"] = f"bytes {start}-{end - 1}/{entry.size}"
    return web.StreamResponse(status=206 if is_partial else 200, headers=headers)


async def _send_body(
    request: web.Request, response: web.StreamResponse, file: BinaryIO, stat: Stat, start: int, end: int
) -> None:
    """Send a range. Its last bytes go only if the file is unchanged, so a changed file never arrives whole."""
    loop, can_sendfile = asyncio.get_running_loop(), not request.secure and hasattr(os, "sendfile")
    while start < end:
        if (transport := request.transport) is None or transport.is_closing():
            raise ConnectionResetError
        if can_sendfile and end - start > _COPIED_AT_ONCE:
            length = min(end - start - KIB, _SENT_AT_ONCE)
            await asyncio.wait_for(loop.sendfile(transport, file, start, length), _LONGEST_STALL)
            _require_unchanged(file, stat)
        else:
            length = min(end - start, _COPIED_AT_ONCE)
            data = await asyncio.to_thread(_read, file, stat, start, length)
            await asyncio.wait_for(response.write(data), _LONGEST_STALL)
        start += length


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

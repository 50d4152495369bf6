"""The tasks that read a parcel on a node. Each returns the bytes, and what went wrong if there are none."""

import time
from functools import partial
from random import Random

import anyio

from fetchsafe.catalog import Access
from fetchsafe.cluster.parcels import LARGEST_TEXT, Part
from fetchsafe.core.errors import FetchsafeError
from fetchsafe.core.faults import Backoff, Fault
from fetchsafe.core.model import RepoId
from fetchsafe.core.units import MIB
from fetchsafe.runtime.settings import Settings
from fetchsafe.runtime.workers import task_group
from fetchsafe.session import Session, open_session
from fetchsafe.sources.protocols import FileHandle, Reply, Silences
from fetchsafe.stores import disk

Read = tuple[bytes, FetchsafeError | None]

_CONNECTIONS = 8
_LARGEST_RANGE = 8 * MIB


def read_from_disk(parts: list[Part], paths: list[str]) -> Read:
    pieces = []
    for part, path in zip(parts, paths, strict=True):
        try:
            with disk.File(path) as file:
                # The receivers' hashes will show a file that has shrunk.
                pieces.append(file.read_at(part.start, part.end - part.start).ljust(part.end - part.start, b"\0"))
        except OSError as error:
            return b"", disk.disk_error(error, path)
    return b"".join(pieces), None


def read_from_origin(parts: list[Part], settings: Settings, repo: RepoId, commit: str) -> Read:
    """The token is in `settings`, and reaches a node in no other way."""
    try:
        with open_session(settings, None) as session:
            return session.loop.call(_fetch, session, parts, repo, commit), None
    except FetchsafeError as error:
        return b"", error


async def _fetch(session: Session, parts: list[Part], repo: RepoId, commit: str) -> bytes:
    origin = (await session.async_catalog.sources(repo, Access(commit)))[0]
    data = bytearray(sum(part.end - part.start for part in parts))
    rest, turns = memoryview(data), anyio.Semaphore(_CONNECTIONS)
    async with task_group() as group:
        for entry, start, end in parts:
            if (handle := origin.file(entry)) is None:
                raise Fault("not-found", f"{origin.name} does not have {entry.path}", final=True)
            step = _LARGEST_RANGE if entry.digest.is_lfs else LARGEST_TEXT
            for offset in range(start, end, step):
                length = min(step, end - offset)
                group.start_soon(partial(_Range(handle, offset, rest[:length], session.settings).fetch, turns))
                rest = rest[length:]
    return bytes(data)


class _Range:
    """Bytes of one file that are still to come, and the buffer that is left for them."""

    def __init__(self, handle: FileHandle, offset: int, buffer: memoryview, settings: Settings) -> None:
        self._handle, self._offset, self._buffer, self._tuning = handle, offset, buffer, settings.tuning
        self._silences = Silences(settings.read_timeout, settings.read_timeout)

    async def fetch(self, turns: anyio.Semaphore) -> None:
        """Pauses are made here, since Ray would run a task again at once and without the bytes that have arrived."""
        backoff = Backoff()
        async with turns:
            while self._buffer:
                began, before = time.monotonic(), self._offset
                try:
                    await self._request()
                except Fault as fault:
                    if self._offset > before:
                        backoff.forgive()
                    now = time.monotonic()
                    backoff.fail(now, now - began, fault.wait, Random(), self._tuning)
                    if fault.final or backoff.exhausted(self._tuning.patience):
                        raise
                    await anyio.sleep(backoff.not_before - now)

    async def _request(self) -> None:
        reply = await self._handle.open((self._offset, self._offset + len(self._buffer)), self._silences)
        try:
            if not 0 <= (surplus := self._offset - reply.start) <= LARGEST_TEXT:
                hint = "get the repo on one node first; fleet then copies it from there"
                raise Fault("bad-range", "the source cannot send parts of a file", hint=hint, final=True)
            while surplus:
                surplus -= await self._read(reply, self._buffer[:surplus])
            while self._buffer:
                count = await self._read(reply, self._buffer)
                self._offset, self._buffer = self._offset + count, self._buffer[count:]
        finally:
            reply.body.close()

    async def _read(self, reply: Reply, buffer: memoryview) -> int:
        if count := await reply.body.read_into(buffer, self._tuning.tick):
            return count
        raise Fault("connection", "the source stopped sending early")

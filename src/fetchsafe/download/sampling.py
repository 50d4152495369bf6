"""Fetching short stretches of an open file before it is scheduled, within the limits that bind a download."""

import time
from collections.abc import Awaitable, Callable
from random import Random

import anyio

from fetchsafe.core.faults import Fault
from fetchsafe.core.ranges import Span
from fetchsafe.core.units import human_duration
from fetchsafe.download.open_task import OpenTask
from fetchsafe.download.scheduling.leases import SourceState
from fetchsafe.runtime.monitor import Monitor
from fetchsafe.runtime.settings import Settings
from fetchsafe.sources.samples import read_samples

_TRIES = 3


class Sampler:
    """Asks the first source that works. It uses the file's own handles, so that nothing is resolved twice."""

    def __init__(
        self,
        file: OpenTask,
        states: list[SourceState],
        connections: int,
        settings: Settings,
        monitor: Monitor,
        on_bytes: Callable[[int], Awaitable[None]],
    ) -> None:
        self._file, self._states, self._connections = file, states, connections
        self._monitor, self._on_bytes, self._tuning = monitor, on_bytes, settings.tuning
        self._silence = min(settings.tuning.silence, settings.read_timeout)
        self._failures = {index: 0 for index, handle in enumerate(file.handles) if handle and not states[index].dead}
        self._has_begun: set[int] = set()

    async def fetch(self, spans: list[Span]) -> list[tuple[bytes, int]]:
        """Each span's bytes, and the source that sent them. Raises Fault once no source is left to ask."""
        found: list[tuple[bytes, int]] = []
        while batch := spans[len(found) : len(found) + self._connections]:
            source = await self._next_source()
            try:
                found += [(data, source) for data in await self._read(source, batch)]
                self._failures[source] = 0
            except Fault as fault:
                await self._note(source, fault)
        return found

    async def _read(self, source: int, spans: list[Span]) -> list[bytes]:
        handle = self._file.handles[source]
        assert handle is not None
        # Only a request for the file's start leads to a signed URL that serves every range.
        if spans[0][0] and source not in self._has_begun:
            await self._read(source, [(0, 1)])
        samples = await read_samples(handle, spans, self._silence)
        self._has_begun.add(source)
        self._file.task.fetched += (count := sum(map(len, samples)))
        await self._on_bytes(count)
        return samples

    async def _next_source(self) -> int:
        now = time.monotonic()
        pauses = {index: max(self._states[index].backoff.not_before - now, 0) for index in self._failures}
        if not pauses:
            raise Fault("bad-range", "no source can send parts of a file")
        source = min(pauses, key=lambda index: (pauses[index], self._failures[index]))
        await anyio.sleep(pauses[source])
        return source

    async def _note(self, source: int, fault: Fault) -> None:
        self._failures[source] += 1
        if fault.final or fault.kind in ("stalled", "bad-range") or self._failures[source] == _TRIES:
            del self._failures[source]
        if fault.slows_everyone and not fault.final:
            backoff, now = self._states[source].backoff, time.monotonic()
            backoff.fail(now, 0, fault.wait, Random(), self._tuning)
            self._monitor.say("wait", f"{fault.detail}; waiting {human_duration(backoff.not_before - now)}")
        elif self._failures and all(self._failures.values()):
            await anyio.sleep(self._tuning.first_pause)

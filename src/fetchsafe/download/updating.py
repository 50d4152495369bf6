"""Seeds a partial from the file's earlier version: fetches the new header, compares samples, and copies what agrees."""

import time
from collections.abc import Awaitable, Callable
from functools import partial
from random import Random

import anyio

from fetchsafe.core.faults import Fault
from fetchsafe.core.ranges import RangeSet, Span
from fetchsafe.core.units import KIB, MIB, human_duration
from fetchsafe.download.scheduling.leases import SourceState
from fetchsafe.download.task import OpenTask
from fetchsafe.formats import matching
from fetchsafe.formats.base import Layout
from fetchsafe.formats.matching import Match
from fetchsafe.runtime.monitor import Monitor
from fetchsafe.runtime.settings import Settings
from fetchsafe.runtime.workers import workers
from fetchsafe.sources.replies import read_samples
from fetchsafe.stores import disk

_TRIES = 3
_FIRST_SAMPLES = 16
_MOST_SAMPLES = 1024
_SAMPLED_SHARE = 100
"""The second round of samples takes at most one part in this many of the file, and the first half as much."""
_HEADER_SLACK = 32 * KIB
_LONGEST_HEADER = 64 * MIB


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


class Update:
    """One file's attempt to reuse the file at `path`."""

    def __init__(self, file: OpenTask, path: str, sampler: Sampler, check: Callable[[], None]) -> None:
        self._file, self._path, self._sampler, self._check = file, path, sampler, check
        self._head = bytearray()
        self._in_thread = partial(workers().run, "copy")

    async def find_runs(self) -> list[Match]:
        """Empty where the old file or the samples cannot be had."""
        try:
            with await self._in_thread(partial(disk.File, self._path)) as old:
                return await self._compare_with(old)
        except (Fault, OSError):
            return []  # trouble with a source or with our own disk recurs in the download, which reports it

    def copy(self, runs: list[Match]) -> None:
        for start, end, shift in runs:
            self._file.partial.seed(self._path, [(start, end)], self._check, shift)

    async def _compare_with(self, old: disk.File) -> list[Match]:
        size, old_size = self._file.size, old.size()
        old_layout = await self._in_thread(partial(matching.layout_of, old.read_at, old_size))
        if old_layout and (layout := await self._new_layout(old_layout.header_end)):
            matches = matching.same_tensors(old_layout, layout, old_size, size)
            old_header = await self._in_thread(partial(old.read_at, 0, old_layout.header_end))
            has_new_header = not self._head.startswith(old_header)
        else:
            matches, has_new_header = matching.as_prefix(old_size, size), False
        samples: dict[Span, bytes] = {}

        async def compare(spans: list[Span]) -> dict[int, bool]:
            fresh = [span for span in spans if span not in samples]
            samples.update(zip(fresh, (data for data, _ in await self._sampler.fetch(fresh)), strict=True))
            return await self._in_thread(partial(matching.compare, matches, samples, old.read_at))

        agrees = await compare(matching.samples_for(matches, _FIRST_SAMPLES, size // _SAMPLED_SHARE // 2))
        # A new header explains the new digest. Without one, some tensor has changed, and must be found.
        if any(agrees.values()) and not (has_new_header and all(agrees.values())):
            edges = matching.samples_for(matches, _MOST_SAMPLES, size // _SAMPLED_SHARE)
            agrees = await compare(edges + matching.middles_of_largest(matches, size))
        return matching.agreeing_runs(matches, agrees)

    async def _new_layout(self, likely_length: int) -> Layout | None:
        head, size, length = self._head, self._file.size, likely_length + _HEADER_SLACK
        furthest = 0

        def read_at(offset: int, count: int) -> bytes:
            """A read past what has been fetched comes back short, which stops the parser if it needs those bytes."""
            nonlocal furthest
            self._check()
            furthest = max(furthest, offset + count)
            return bytes(head[offset : offset + count])

        while len(head) < (length := min(length, size, _LONGEST_HEADER)):
            spans = [(start, min(start + MIB, length)) for start in range(len(head), length, MIB)]
            for data, source in await self._sampler.fetch(spans):
                await self._in_thread(partial(self._keep, len(head), data, source))
                head += data
            if layout := await self._in_thread(partial(matching.layout_of, read_at, size)):
                return layout
            length = min(furthest, 2 * length)
        return None

    def _keep(self, offset: int, data: bytes, source: int) -> None:
        write = self._file.partial.writer(source)
        for start, end in RangeSet([(offset, offset + len(data))]).without(self._file.partial.held()):
            write(start, memoryview(data)[start - offset : end - offset])

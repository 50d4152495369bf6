"""Seeding a partial from the file's predecessor: fetch the new header, compare samples, and copy what agrees."""

from collections.abc import Callable
from functools import partial

from fetchsafe.core.faults import Fault
from fetchsafe.core.ranges import RangeSet, Span
from fetchsafe.core.units import KIB, MIB
from fetchsafe.download.open_task import OpenTask
from fetchsafe.download.sampling import Sampler
from fetchsafe.formats import matching
from fetchsafe.formats.layout import Layout
from fetchsafe.formats.matching import Match
from fetchsafe.runtime.workers import workers
from fetchsafe.stores import disk

_FIRST_SAMPLES = 16
_MOST_SAMPLES = 1024
_SAMPLED_SHARE = 100
"""The second round of samples takes at most one part in this many of the file, and the first half as much."""
_HEADER_SLACK = 32 * KIB
_LONGEST_HEADER = 64 * MIB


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

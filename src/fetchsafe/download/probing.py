"""Tells a source's outage from one file's own trouble, by asking again for a byte that the source has delivered."""

import time
from collections import defaultdict

import anyio

from fetchsafe.core.faults import Fault
from fetchsafe.core.model import Entry
from fetchsafe.sources.protocols import ByteSource, Silences


class Prober:
    """Probes one source. Hosts are named as in `Fault.cdn`: the empty string is the source's own."""

    def __init__(self, source: ByteSource, answer_lasts: float) -> None:
        self._source, self._answer_lasts = source, answer_lasts
        self._delivered: defaultdict[str, list[Entry]] = defaultdict(list)
        """For each host, the two files that last came by way of it."""
        self._answers: dict[str, tuple[float, bool]] = {}
        self._probing = anyio.Lock()

    def note_delivery(self, entry: Entry, cdn: str) -> None:
        for host in {"", cdn}:
            if entry not in (latest := self._delivered[host]):
                latest[:] = entry, *latest[:1]

    async def is_up(self, failing: Entry, cdn: str, silence: float) -> bool | None:
        """Whether the source still delivers, from `cdn` if that host ever has. None if there is nothing to ask for."""
        host = cdn if self._delivered[cdn] else ""
        if not self._delivered[host]:
            return None
        async with self._probing:  # connections that fail together share one probe
            until, is_up = self._answers.get(host, (0.0, False))
            if time.monotonic() >= until:
                is_up = await self._delivers(min(self._delivered[host], key=lambda entry: entry == failing), silence)
                self._answers[host] = time.monotonic() + self._answer_lasts, is_up
            return is_up

    async def _delivers(self, entry: Entry, silence: float) -> bool:
        handle = self._source.file(entry)  # a new handle has no signed URL, so it tests every host on the way
        assert handle is not None
        try:
            reply = await handle.open((0, 1), Silences(silence, silence))
            try:
                return await reply.body.read_into(memoryview(bytearray(1))) == 1
            finally:
                reply.body.close()
        except Fault:
            return False

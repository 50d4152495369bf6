"""Carrying out one lease: ask, then read, write and report until it is done or something fails.

The loop waits for the socket and gathers a buffer. A worker thread writes that, and goes on reading and writing for as
long as bytes are waiting. So a fast body stays in a thread, and a slow one holds none while it waits.
"""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import anyio

from fetchsafe.core.faults import Fault
from fetchsafe.core.model import Entry
from fetchsafe.core.units import KIB, MIB
from fetchsafe.download.scheduling.leases import Lease
from fetchsafe.download.scheduling.scheduler import Scheduler
from fetchsafe.download.task import OpenTask, Task
from fetchsafe.runtime.monitor import Monitor, Pacer
from fetchsafe.runtime.settings import Settings
from fetchsafe.runtime.system import page_aligned
from fetchsafe.runtime.workers import workers
from fetchsafe.sources.protocols import ByteSource, Reader, Reply, Silences

_ALL_BUFFERS = 32 * MIB
_ONE_TURN = 8 * MIB
_WORTH_STAYING = 64 * KIB

Write = Callable[[int, memoryview], None]


class Prober:
    """Tells a source's outage from one file's own trouble, by asking again for a byte that the source has delivered.

    Hosts are named as in `Fault.cdn`: the empty string is the source's own.
    """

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
        except Fault as fault:
            return not fault.may_pass_within(math.inf)  # a refusal, as of the range, comes from a server that is up


class Receiver:
    """Carries out leases. It calls `on_answer` when a file has work for others, and `on_stored` as it grows."""

    def __init__(
        self,
        scheduler: Scheduler,
        sources: list[ByteSource],
        settings: Settings,
        monitor: Monitor,
        on_answer: Callable[[], None],
        on_stored: Callable[[OpenTask], None],
    ) -> None:
        self._scheduler, self._sources, self._on_answer, self._on_stored = scheduler, sources, on_answer, on_stored
        self._tuning, self._read_timeout = settings.tuning, settings.read_timeout
        self._longest_wait = max(settings.read_timeout, settings.api_timeout if settings.has_slow_api else 0)
        self._brief_silence = min(settings.tuning.silence, settings.read_timeout)
        self._monitor = monitor
        self._pacer = settings.pacer or (Pacer(settings.limit_rate) if settings.limit_rate else None)
        size = min(MIB, _ALL_BUFFERS // settings.connections)
        self._buffer_size = min(size, max(settings.limit_rate // 50, KIB)) if self._pacer else size
        self._spare_buffers: list[memoryview] = []
        self._scopes: dict[Lease, anyio.CancelScope] = {}
        self._probers: dict[int, Prober] = {}
        self._workers = workers()
        self.received = 0

    @property
    def is_held_back(self) -> bool:
        return self._pacer is not None and self._pacer.is_holding_back

    @property
    def is_behind(self) -> bool:
        """Most connections wait for this machine, and not for the network."""
        return sum(lease.waits_for_us for lease in self._scopes) > len(self._scopes) / 2

    async def count(self, received: int) -> None:
        """For bytes that came without a lease."""
        self.received += received
        if self._pacer:
            await anyio.sleep(self._pacer.pause_after(received))

    def stop_revoked(self) -> None:
        for lease, scope in self._scopes.items():
            if lease.revoked:
                scope.cancel()

    async def carry(self, lease: Lease, file: OpenTask) -> Fault | None:
        # Pages that are never touched take no memory, so small files pay nothing for a buffer's size.
        buffer = self._spare_buffers.pop() if self._spare_buffers else page_aligned(self._buffer_size)
        try:
            with anyio.CancelScope() as self._scopes[lease]:
                await self._transfer(lease, file, buffer)
                return None
            fault = Fault("slow", "one connection was far slower than the rest, and is replaced")
        except Fault as caught:
            fault = caught
        finally:
            del self._scopes[lease]
            self._spare_buffers.append(buffer)
        return fault if lease.remaining else None  # the rest may have been shared out

    async def read_whole(self, task: Task, source: int) -> tuple[bytes, Fault | None]:
        """Ask for a small file without a lease. Returns as much as came promptly, and any fault that ended it."""
        entry = task.entry
        silence, data = self._usual_silence(source), memoryview(bytearray(entry.size))
        filled, overdue = 0, time.monotonic() + 2 * silence
        if (handle := self._sources[source].file(entry)) is None:
            return b"", None
        try:
            reply = await handle.open((0, entry.size), Silences(silence, silence))
        except Fault as fault:
            return b"", fault
        try:
            self._note_reply(reply, task, source)
            while filled < entry.size and time.monotonic() < overdue:
                if not (count := await reply.body.read_into(data[filled:])):
                    raise Fault("cut", f"the body ended early, at byte {filled:,} of {entry.size:,}")
                filled += count
                self.received += count
                task.fetched += count
            self._prober(source).note_delivery(entry, reply.cdn)
            return bytes(data[:filled]), None
        except Fault as fault:
            fault.cdn = reply.cdn
            return bytes(data[:filled]), fault
        finally:
            reply.body.close()

    def _note_reply(self, reply: Reply, task: Task, source: int) -> None:
        for warning in reply.warnings:
            self._monitor.say("warning", warning)
        if reply.is_from_batch:
            task.batch_source = source

    async def probe(self, lease: Lease, file: OpenTask, fault: Fault) -> bool | None:
        """Whether the source still delivers, although this lease has failed. None if that cannot be told."""
        return await self._prober(lease.source).is_up(file.task.entry, fault.cdn, self._usual_silence(lease.source))

    def _prober(self, source: int) -> Prober:
        if source not in self._probers:
            self._probers[source] = Prober(self._sources[source], 4 * self._tuning.first_pause)
        return self._probers[source]

    async def _transfer(self, lease: Lease, file: OpenTask, buffer: memoryview) -> None:
        handle, span = file.handles[lease.source], None if lease.is_stream or file.in_one_piece else lease.span
        assert handle is not None
        reply = await handle.open(span, self._silences(lease))
        try:
            self._note_reply(reply, file.task, lease.source)
            if span and span[0] - reply.start > self._tuning.smallest_lease:
                raise Fault("bad-range", f"asked for bytes from offset {span[0]:,}, and got them from {reply.start:,}")
            self._scheduler.answered(lease, time.monotonic(), ignores_range=reply.ignores_range)
            if reply.runs_on:
                self._scheduler.widen(lease)
            if file.free:
                self._on_answer()
            await self._read(lease, file, reply, buffer)
        except Fault as fault:
            fault.cdn = reply.cdn
            raise
        finally:
            reply.body.close()
            if lease.stored:
                self._prober(lease.source).note_delivery(file.task.entry, reply.cdn)

    def _usual_silence(self, source: int) -> float:
        """A source that has been late and then delivered is given that long again."""
        late = 1.5 * self._scheduler.sources[source].first_byte_wait
        return max(self._brief_silence, min(late, max(4 * self._brief_silence, self._longest_wait)))

    def _silences(self, lease: Lease) -> Silences:
        silence = self._usual_silence(lease.source)
        if lease.timeout != "brief" and self._sources[lease.source].has_answered:
            silence = max(silence, self._brief_silence * 2 ** min(lease.route.silences, 2))
        if lease.timeout == "full":
            return Silences(max(silence, self._longest_wait), max(silence, self._read_timeout))
        # A source that is down may only have begun to send bodies late. A stream that is cut starts again from 0.
        is_cut_dear = self._scheduler.sources[lease.source].down or lease.is_stream
        if lease.timeout == "growing" and is_cut_dear:
            return Silences(silence, max(silence, self._read_timeout))
        return Silences(silence, silence)

    async def _read(self, lease: Lease, file: OpenTask, reply: Reply, buffer: memoryview) -> None:
        scheduler, write, offset = self._scheduler, file.partial.writer(lease.source), reply.start
        decrypting = self._workers.decrypting
        while lease.remaining or (reply.runs_on and scheduler.leap(lease)):
            wanted = min(lease.end - offset, len(buffer))
            count = await reply.body.read_into(buffer[:wanted], self._tuning.tick) if wanted > 0 else 0
            if not count:
                # A body that ends before the wanted bytes begin was a slice in disguise.
                kind = "bad-range" if lease.received > 0 and offset <= lease.position and not lease.stored else "cut"
                raise Fault(kind, f"the body ended early, at byte {offset:,} of {file.size:,}")
            goes_on = count == len(buffer) and not self._pacer
            lease.kept_until = end = min(lease.end, offset + (_ONE_TURN if goes_on else count))
            store = partial(_store, reply.body, buffer, count, offset, (lease.position, end), write, decrypting)
            if end - offset <= self._tuning.small_body:
                count = await self._workers.run_brief(store)
            else:
                lease.waits_for_us = True
                count = await self._workers.run("receive", store)
                lease.waits_for_us = False
            start, end = scheduler.accept(lease, offset, count)
            self.received += count
            file.task.fetched += count
            offset += count
            if end > start:
                scheduler.stored(lease, (start, end))
                self._on_stored(file)
            if self._pacer:
                await anyio.sleep(self._pacer.pause_after(count))


def _store(
    body: Reader,
    buffer: memoryview,
    count: int,
    offset: int,
    span: tuple[int, int],
    write: Write,
    decrypting: "threading.Lock",
) -> int:
    """Write the part in `span` of the `count` bytes in `buffer`, and of those waiting. Returns how many came."""
    first, (start, end) = offset, span
    while count:
        if (low := max(start, offset)) < (high := min(end, offset + count)):
            write(low, buffer[low - offset : high - offset])
        offset += count
        if offset >= end or count < _WORTH_STAYING:
            break
        with decrypting:
            count = body.take(buffer[: end - offset])
    return offset - first

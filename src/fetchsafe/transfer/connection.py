"""Carrying out one lease: ask, then read, write and report until it is done or something fails."""

import time

from fetchsafe.core.faults import Fault
from fetchsafe.core.units import KIB, MIB, human_duration
from fetchsafe.http.pipes import Watch
from fetchsafe.runtime.buffers import page_aligned
from fetchsafe.runtime.settings import Settings
from fetchsafe.sources.files import FileSource
from fetchsafe.sources.replies import Reply
from fetchsafe.transfer.board import Board
from fetchsafe.transfer.flight import Flight
from fetchsafe.transfer.pacer import Pacer
from fetchsafe.transfer.scheduling.leases import Lease
from fetchsafe.transfer.scheduling.scheduler import SMALLEST_LEASE

SILENCE = 5.0
_ALL_BUFFERS = 32 * MIB
# Faults that suggest too many connections, unlike one file's own trouble.
_OVERLOAD = ("rate-limited", "server", "connection", "stalled")


class Connection:
    def __init__(self, board: Board, sources: list[FileSource], settings: Settings, pacer: Pacer | None) -> None:
        self._board, self._sources, self._pacer = board, sources, pacer
        self._read_timeout = settings.read_timeout
        size = min(MIB, _ALL_BUFFERS // settings.connections)
        # Pages that are never touched take no memory, so small files pay nothing for its size.
        self._buffer = page_aligned(min(size, max(settings.limit_rate // 50, KIB)) if pacer else size)

    def carry(self, lease: Lease) -> None:
        board, flight = self._board, lease.job
        assert isinstance(flight, Flight)
        fault = None
        try:
            self._transfer(lease, flight)
        except Fault as caught:
            fault = caught
        now = time.monotonic()
        with board.lock:
            if fault and not lease.remaining:
                fault = None  # the rest had been shared out
            board.scheduler.release(lease, now, fault)
            board.requests += fault is None
            if fault and not lease.received and fault.kind in _OVERLOAD and len(self._sources) == 1:
                board.concurrency.refused(now, rate_limited=fault.kind == "rate-limited")
            board.collect()
            pause = board.scheduler.sources[lease.source].backoff.not_before - now
        if fault and not fault.final:
            if fault.slows_everyone and pause > 0:
                board.monitor.say("wait", f"{fault.detail}; waiting {human_duration(pause)}")
            else:
                board.monitor.say("retry", f"{flight.task.entry.path}: {fault.detail}")

    def _transfer(self, lease: Lease, flight: Flight) -> None:
        board, source = self._board, self._sources[lease.source]

        def check() -> None:
            board.check()
            if lease.revoked:
                raise Fault("slow", "one connection was far slower than the rest, and is replaced")

        first_byte, silence = self._silences(lease)
        watch = Watch(check, first_byte)
        span = None if lease.is_stream else (lease.position, lease.end)
        reply = source.open(flight.task.entry, flight.addresses[lease.source], span, watch)
        watch.silence = silence
        try:
            if span and span[0] - reply.start > SMALLEST_LEASE:
                raise Fault("bad-range", f"asked for bytes from offset {span[0]:,}, and got them from {reply.start:,}")
            with board.lock:
                board.scheduler.answered(lease, time.monotonic(), ignores_range=reply.ignores_range)
                if reply.runs_on:
                    board.scheduler.widen(lease)
                if flight.free:
                    board.lock.notify_all()
            self._read(lease, flight, reply, watch)
        finally:
            reply.close()

    def _silences(self, lease: Lease) -> tuple[float, float]:
        """How many seconds of silence to bear before the answer, and within its body."""
        scheduler, route = self._board.scheduler, lease.route
        brief = min(SILENCE, self._read_timeout)
        with self._board.lock:
            has_rival = scheduler.has_rival(lease, time.monotonic())
        if has_rival or not self._sources[lease.source].site.has_answered:
            return brief, brief
        silence = brief * 2 ** min(route.silences, 2)
        # A cold proxy may fetch the whole file before it answers, so one try waits as long as the user allows.
        may_be_cold = route.silences == 3 and route.mode == "untried" and not scheduler.sources[lease.source].files_lost
        return max(silence, self._read_timeout) if may_be_cold else silence, silence

    def _read(self, lease: Lease, flight: Flight, reply: Reply, watch: Watch) -> None:
        board, scheduler = self._board, self._board.scheduler
        write, offset = flight.partial.writer(lease.source), reply.start
        while True:
            if not lease.remaining:
                with board.lock:
                    if not (reply.runs_on and scheduler.leap(lease)):
                        return
            wanted = min(lease.end - offset, len(self._buffer))
            count = reply.read_into(self._buffer[:wanted]) if wanted > 0 else 0
            if not count:
                # A body that ends before the wanted bytes begin was a slice in disguise.
                kind = "bad-range" if lease.received > 0 and offset <= lease.position and not lease.stored else "cut"
                raise Fault(kind, f"the body ended early, at byte {offset:,} of {flight.size:,}")
            with board.lock:
                start, end = scheduler.accept(lease, offset, count)
                board.received += count
                flight.task.fetched += count
            if end > start:
                write(start, self._buffer[start - offset : end - offset])
                with board.lock:
                    scheduler.stored(lease, (start, end))
                    board.follow(flight)
            offset += count
            if self._pacer:
                self._pacer.pay(count, board.check)

"""The end of a flight, in the order that makes exit 0 a proof: data, sync, digest of what is on disk, rename."""

import errno
import os
import queue
import time

from fetchsafe.core.errors import DiskError
from fetchsafe.core.faults import Fault
from fetchsafe.core.ranges import RangeSet
from fetchsafe.core.units import MIB, human_size
from fetchsafe.runtime.turns import TURNS
from fetchsafe.stores import disk
from fetchsafe.stores.destination import Destination
from fetchsafe.stores.hashing import RunningHash
from fetchsafe.transfer import recovery
from fetchsafe.transfer.board import Board
from fetchsafe.transfer.flight import Flight
from fetchsafe.transfer.publisher import Publisher, keep_adopted

_SMALL = MIB
_BATCH = 32
_SYNC_EVERY = 32 * MIB
_STOPS_EVERYTHING = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO)


class Sealer:
    def __init__(self, board: Board, destination: Destination, source_names: list[str]) -> None:
        self._board, self._destination, self._source_names = board, destination, source_names
        self._publisher = Publisher(destination, board.check)
        self.liars: dict[int, str] = {}
        """Sources that were shown to send wrong bytes, each with a file that it happened in."""

    def hash_fronts(self) -> None:
        """Follow the downloads while their bytes are still in the page cache."""
        while flight := self._board.to_hash.get():
            with flight.hashing:
                while True:
                    with self._board.lock:
                        front = flight.held.front() if flight in self._board.scheduler.jobs else 0
                    before = flight.hash.position
                    if front:
                        flight.hash.advance(flight.partial.file, front, self._on_block)
                    if flight.hash.position == before:
                        flight.awaits_hasher = False
                        break

    def sync_ahead(self) -> None:
        """Write back during the transfer, so that the sync before the rename finds little to do."""
        while not self._board.over.wait(0.05):
            with self._board.lock:
                dirty = [flight for flight in self._board.flights if flight.partial.unsynced >= _SYNC_EVERY]
            for flight in dirty:
                flight.partial.sync()

    def seal_finished(self) -> None:
        while flight := self._board.to_seal.get():
            batch = [flight]
            while batch[-1].size < _SMALL and len(batch) < _BATCH and (another := self._next_waiting()):
                batch.append(another)
            for flight in batch if len(batch) > 1 else []:
                if flight.size < _SMALL:
                    flight.partial.file.begin_sync()
            for flight in batch:
                self._board.check()
                with flight.hashing, TURNS.taken_for(flight.size):
                    self._seal(flight)

    def _next_waiting(self) -> Flight | None:
        try:
            flight = self._board.to_seal.get_nowait()
        except queue.Empty:
            return None
        if flight is None:
            self._board.to_seal.put(None)  # another thread's signal to stop
        return flight

    def _on_block(self, _: int) -> None:
        self._board.check()

    def _seal(self, flight: Flight) -> None:
        failure, partial, again = flight.failure, flight.partial, False
        try:
            if not failure:
                partial.trim()
                with TURNS.lent():
                    partial.sync()
                flight.hash.advance(partial.file, flight.size, self._on_block)
                if flight.hash.result() != flight.task.entry.digest.hex:
                    self._try_again(flight)
                    return
                self._name_liars(flight)
                self._publisher.publish(flight)
        except Fault as fault:
            failure = fault
        except (OSError, DiskError) as error:
            if isinstance(error, OSError) and error.errno in _STOPS_EVERYTHING:
                raise
            # A process that thought us dead has taken the partial: look again at what it has done.
            again = isinstance(error, FileNotFoundError) and not os.path.lexists(partial.name.data)
            cause = disk.disk_error(error, self._destination.root) if isinstance(error, OSError) else error
            failure = Fault("disk", cause.message, hint=cause.hint, error=DiskError)
        if failure:
            partial.shelve()
        flight.release()
        with self._board.lock:
            del self._board.flights[flight]
            if again:
                self._board.requeue(flight.task)
            else:
                self._board.conclude(flight.task, failure)
            self._board.lock.notify()

    def _try_again(self, flight: Flight) -> None:
        board, partial = self._board, flight.partial
        flight.mismatches += 1
        with board.lock:
            scheduler, now = board.scheduler, time.monotonic()
            # Where nothing else decides, the source that has failed least is asked first.
            alive = sorted(scheduler.viable(flight), key=lambda index: scheduler.sources[index].strikes)
            viable = {index: scheduler.standing(flight, index, now) for index in alive}
            liars = set(self.liars)
        trusted = {index: standing for index, standing in viable.items() if index not in liars}
        wrong = recovery.partly_wrong(flight, trusted, board.check)
        if wrong is None:
            try:
                wrong = recovery.next_source(flight, viable, liars, self._source_names)
            except Fault:
                partial.forget(RangeSet([(0, flight.size)]))
                raise
        seeded = partial.journal.seeded()
        if seeded and not seeded.without(wrong):
            keep_adopted(self._destination, flight.task, partial, board.check)
        partial.forget(wrong)
        flight.hash = RunningHash(flight.task.entry.digest, flight.size)
        message = f"{flight.task.entry.path}: the digest does not match; fetching {human_size(wrong.total)} again"
        board.monitor.say("retry", message)
        with board.lock:
            flight.drop(wrong)
            board.schedule(flight)
            board.lock.notify_all()

    def _name_liars(self, flight: Flight) -> None:
        if len(flight.routes) > 1:
            for piece in flight.partial.differing(flight.suspects, self._board.check):
                with self._board.lock:
                    self.liars.setdefault(piece.origin, flight.task.entry.path)
                    self._board.scheduler.distrust(piece.origin)

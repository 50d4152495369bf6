"""What the hub was asked, and what it sent."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from mock_hub.messages import Headers, Request


def file_matches(path: str | None, pattern: str | None) -> bool:
    """A name also matches itself, so that one with brackets needs no escaping."""
    return pattern is None or (path is not None and (path == pattern or fnmatchcase(path, pattern)))


@dataclass
class Record:
    origin: str
    routes: tuple[str, ...]
    method: str
    target: str
    file: str | None
    revision: str | None
    headers: Headers
    connection: int
    started: float = field(default_factory=time.monotonic)
    status: int | None = None
    """None until the headers go out."""
    offset: int = 0
    bytes_sent: int = 0
    faults: list[str] = field(default_factory=list)

    @property
    def route(self) -> str:
        return self.routes[-1]


class Log:
    def __init__(self) -> None:
        # Reentrant, so a waiter's condition can call the queries.
        self._changed = threading.Condition(threading.RLock())
        self._records: list[Record] = []
        self.open_connections = 0
        self.peak_connections = 0
        self._transfers = 0
        self.peak_transfers = 0

    def requests(
        self, route: str | None = None, file: str | None = None, *, method: str | None = None, origin: str | None = None
    ) -> list[Record]:
        with self._changed:
            records = list(self._records)
        return [
            record
            for record in records
            if (route is None or route in record.routes)
            and method in (None, record.method)
            and origin in (None, record.origin)
            and file_matches(record.file, file)
        ]

    def bytes_served(self, file: str | None = None) -> int:
        """Body bytes of the 200 and 206 answers for matching files."""
        return sum(record.bytes_sent for record in self.requests("content", file) if record.status in (200, 206))

    def files_served(self) -> set[str]:
        records = self.requests("content", method="GET")
        return {record.file for record in records if record.file and record.status in (200, 206)}

    def resolves(self, file: str | None = None) -> int:
        return len(self.requests("resolve", file))

    def authorized(self, origin: str | None = None) -> list[Record]:
        """The requests that carried an Authorization header."""
        return [record for record in self.requests(origin=origin) if "Authorization" in record.headers]

    def wait_until(self, condition: Callable[[], object], timeout: float = 60) -> None:
        with self._changed:
            if not self._changed.wait_for(condition, timeout):
                raise TimeoutError(f"gave up after {len(self._records)} requests and {self.bytes_served()} bytes")

    def wait_for_bytes(self, count: int, file: str | None = None, timeout: float = 60) -> None:
        self.wait_until(lambda: self.bytes_served(file) >= count, timeout)

    def clear(self) -> None:
        with self._changed:
            self._records.clear()
            self.peak_connections = self.open_connections
            self.peak_transfers = self._transfers

    # The rest is the server's side.

    def begin(self, request: Request) -> Record:
        record = Record(
            request.origin,
            request.routes,
            request.method,
            request.target,
            request.file,
            request.revision,
            request.headers,
            request.connection,
        )
        with self._changed:
            self._records.append(record)
            self._transfers += "content" in record.routes
            self.peak_transfers = max(self.peak_transfers, self._transfers)
            self._changed.notify_all()
        return record

    def count_bytes(self, record: Record, count: int) -> None:
        with self._changed:
            record.bytes_sent += count
            self._changed.notify_all()

    def end(self, record: Record) -> None:
        with self._changed:
            self._transfers -= "content" in record.routes
            self._changed.notify_all()

    def count_connection(self, change: int) -> None:
        with self._changed:
            self.open_connections += change
            self.peak_connections = max(self.peak_connections, self.open_connections)
            self._changed.notify_all()

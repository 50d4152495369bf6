"""The server's log and its metrics. Each event is one line, and one step of a counter."""

import json
import re
import time
from collections.abc import Callable

from aiohttp import web
from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector

from fetchsafe.core.model import Entry, FileList
from fetchsafe.server.access import CALLER, Warn
from fetchsafe.server.refusals import Refusal

_REPEAT_GAP = 60.0
_LONGEST_VALUE = 500
_PLAIN_VALUE = re.compile(r"[\w./:@+-]+", re.ASCII)


class Activity:
    """`log` takes the line of an event, and `warn` what the operator has to mend."""

    def __init__(self, log: Callable[[str], None], warn: Warn) -> None:
        self._log, self._warn = log, warn
        self._warned: set[str] = set()
        self._warned_since = time.monotonic()
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, namespace="fetchsafe", registry=registry)

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(name, meaning, namespace="fetchsafe", registry=registry)

        self._downloads = counter("downloads", "Files and ranges sent to clients", "key", "result")
        self._sent_bytes = counter("sent_bytes", "Bytes of files sent to clients", "key")
        self._refusals = counter("refusals", "Requests refused", "code")
        self._pulls = counter("pulls", "Files pulled", "result")
        self._pulled_bytes = counter("pulled_bytes", "Bytes fetched from the Hub and the mirrors")
        self._evicted_bytes = counter("evicted_bytes", "Bytes of files removed to make room")
        self.look_ups = counter("look_ups", "Times that the Hub was asked for a revision", "result")
        self.open_downloads = gauge("open_downloads", "Requests for files that are waiting or being answered")
        self.open_pulls = gauge("open_pulls", "Pulls that are queued or running")
        self.cache_bytes = gauge("cache_bytes", "With --max-size, the size of the cache after the latest pull")
        # Prometheus sees no increase in a series that begins at 1, and these are the ones to alert on.
        self._pulls.labels("failed")
        self._refusals.labels("NoRoom")

    def download(self, request: web.Request, files: FileList, entry: Entry, sent: int, *, is_whole: bool) -> None:
        name, result = CALLER.get().name, "ok" if is_whole else "cut"
        self._downloads.labels(name, result).inc()
        self._sent_bytes.labels(name).inc(sent)
        self._write("download", key=name, client=request.remote, **_file(files, entry), bytes=sent, result=result)

    def refusal(self, request: web.Request, refusal: Refusal) -> None:
        self._refusals.labels(refusal.code).inc()
        self._write(
            "refusal",
            key=CALLER.get().name,
            client=request.remote,
            path=request.path,
            status=refusal.status,
            code=refusal.code,
            reason=refusal.message,
        )
        if refusal.hint:
            self.warn(refusal.message, refusal.hint)

    def pull(self, files: FileList, entry: Entry, fetched: int, failure: str | None) -> None:
        result = "failed" if failure else "ok"
        self._pulls.labels(result).inc()
        self._pulled_bytes.inc(fetched)
        self._write("pull", key=CALLER.get().name, **_file(files, entry), bytes=fetched, result=result, reason=failure)

    def eviction(self, repo: object, name: str, size: int) -> None:
        self._evicted_bytes.inc(size)
        self._write("eviction", repo=repo, file=name, bytes=size)

    def warn(self, message: str, hint: str = "") -> None:
        """The same warning is given once a minute at most."""
        if time.monotonic() - self._warned_since > _REPEAT_GAP:
            self._warned, self._warned_since = set(), time.monotonic()
        if message not in self._warned:
            self._warned.add(message)
            self._warn(message, hint)

    def _write(self, event: str, **fields: object) -> None:
        pairs = (f"{name}={_quoted(str(value))}" for name, value in fields.items() if value is not None)
        self._log(" ".join([time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()), event, *pairs]))


def _file(files: FileList, entry: Entry) -> dict[str, object]:
    return {"repo": files.repo, "commit": files.commit[:12], "file": entry.path}


def _quoted(value: str) -> str:
    value = value[:_LONGEST_VALUE]
    return value if _PLAIN_VALUE.fullmatch(value) else json.dumps(value, ensure_ascii=False)

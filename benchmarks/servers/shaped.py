"""mock_hub in a process of its own, for the workloads with latency and throttles."""

import multiprocessing
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

from benchmarks.servers.base import Server
from benchmarks.source import REPO_ID, Source
from mock_hub import MockHub, faults


@dataclass(frozen=True)
class Link:
    latency: float = 0.04
    connection_rate: float = 0
    shared_rate: float = 0
    straggler_rate: float = 0
    """The rate of every fourth response."""
    direct: bool = False
    """A file costs one request, with no redirect."""
    wait: int = 0
    """The first file that is resolved gets a 429, with this many seconds to wait."""


@contextmanager
def shaped_server(source: Source, link: Link) -> Iterator[Server]:
    """Starts an endpoint and a mirror, each behind such a link."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(source.files, link, theirs), daemon=True)
    process.start()
    theirs.close()

    def ask(word: str) -> float:
        ours.send(word)
        return ours.recv() / sum(path.stat().st_size for path in source.files.values())

    try:
        url, ca_file, pid, mirror_url = ours.recv()
        yield Server(url, ca_file, pid, mirror_url, partial(ask, "reset"), partial(ask, "served"))
    finally:
        ours.close()
        process.join()


def _serve(files: dict[str, Path], link: Link, harness: Connection) -> None:
    hub = MockHub(tls=True, direct=link.direct, send_buffer=None)
    mirror = MockHub(tls=True, direct=link.direct, send_buffer=None, mirror_of=hub)
    hub.add_repo(REPO_ID, files)
    with hub, mirror, suppress(EOFError, KeyboardInterrupt):
        harness.send((hub.url, str(hub.ca_file), multiprocessing.current_process().pid, mirror.url))
        while word := harness.recv():
            if word == "reset":
                _shape(hub, link)
                _shape(mirror, link)
            harness.send(hub.log.bytes_served() + mirror.log.bytes_served())


def _shape(hub: MockHub, link: Link) -> None:
    hub.heal()
    hub.log.clear()
    if link.wait:
        hub.inject(faults.status(429, retry_after=link.wait), route="resolve", times=1)
    if link.latency:
        hub.inject(faults.latency(link.latency))
    if link.connection_rate:
        hub.inject(faults.throttle(link.connection_rate))
    if link.shared_rate:
        hub.inject(faults.throttle(link.shared_rate, shared=True))
    if link.straggler_rate:
        hub.inject(faults.throttle(link.straggler_rate), every=4)

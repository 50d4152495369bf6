"""mock_hub in a process of its own, for the workloads with latency and throttles."""

import multiprocessing
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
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


@contextmanager
def shaped_server(source: Source, link: Link) -> Iterator[Server]:
    """Starts an endpoint and a mirror, each behind such a link."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(source.files, link, theirs), daemon=True)
    process.start()
    theirs.close()

    def reset() -> None:
        ours.send("reset")
        ours.recv()

    try:
        url, ca_file, pid, mirror_url = ours.recv()
        yield Server(url, ca_file, pid, mirror_url, reset)
    finally:
        ours.close()
        process.join()


def _serve(files: dict[str, Path], link: Link, harness: Connection) -> None:
    hub = MockHub(tls=True, direct=link.direct, send_buffer=None)
    mirror = MockHub(tls=True, direct=link.direct, send_buffer=None, mirror_of=hub)
    hub.add_repo(REPO_ID, files)
    with hub, mirror, suppress(EOFError, KeyboardInterrupt):
        harness.send((hub.url, str(hub.ca_file), multiprocessing.current_process().pid, mirror.url))
        while harness.recv():
            _shape(hub, link)
            _shape(mirror, link)
            harness.send("ready")


def _shape(hub: MockHub, link: Link) -> None:
    hub.heal()
    hub.log.clear()
    if link.latency:
        hub.inject(faults.latency(link.latency))
    if link.connection_rate:
        hub.inject(faults.throttle(link.connection_rate))
    if link.shared_rate:
        hub.inject(faults.throttle(link.shared_rate, shared=True))
    if link.straggler_rate:
        hub.inject(faults.throttle(link.straggler_rate), every=4)

"""python -m tests.cluster.namespaces python -m benchmarks.fleet: three Ray nodes on loopback, and one large file.

`fleet` times the command against a `get` for each node. `transport` times the two ways in which nodes could pass bytes
to each other: Ray's object store, and HTTP from `fetchsafe serve`.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

from benchmarks import machine
from benchmarks.hf_cache import add_cached_repo
from benchmarks.measure import RunFailed
from benchmarks.source import MIB, Source
from mock_hub import MockHub, faults
from tests.cluster.namespaces import why_not_isolated
from tests.cluster.nodes import Nodes, ray_nodes

_NODES = 3
_PARCEL = 16 * MIB
_ORIGIN_RATE = 50_000_000
_FETCHSAFE = [sys.executable, "-m", "fetchsafe"]


def _run_together(commands: list[list[Any]], hub: MockHub) -> list[str]:
    env = os.environ | hub.env | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
    children = [
        subprocess.Popen([*_FETCHSAFE, *words], env=env, stdout=subprocess.PIPE, text=True) for words in commands
    ]
    outputs = [child.communicate()[0] for child in children]
    if any(child.returncode for child in children):
        raise RunFailed(f"{commands[0][0]} failed: {outputs}")
    return outputs


def _time_fleet(nodes: Nodes, scratch: Path, size: int) -> None:
    source = Source(scratch)
    source.add_weights(1, size)
    folders = [node.home / "model" for node in nodes.live]
    fleet = ["fleet", "org/model", "--ray-address", nodes.address, "--local-dir", "~/model", "--json", "-q"]
    cases = [
        ("A `get` on each node", [["get", "org/model", "--local-dir", each, "--json", "-q"] for each in folders], 0),
        ("`fleet`", [fleet], 0),
        ("`fleet`, when one node has it", [fleet], 1),
        ("`fleet`, when all have it", [fleet], _NODES),
    ]
    print(f"The origin sends {_ORIGIN_RATE // 10**6} MB/s in all.\n\n| | Seconds | From the origin |\n|---|---|---|")
    with MockHub() as hub:
        hub.add_repo("org/model", source.files)
        hub.inject(faults.throttle(_ORIGIN_RATE, shared=True))
        for label, commands, kept in cases:
            for folder in folders[kept:]:
                shutil.rmtree(folder, ignore_errors=True)
            hub.log.clear()
            began = time.perf_counter()
            statuses = {json.loads(output)["status"] for output in _run_together(commands, hub)}
            seconds = time.perf_counter() - began
            if statuses != {"verified"}:
                raise RunFailed(f"{label}: {statuses}")
            for folder in folders:
                source.check_copy(folder)
            print(f"| {label} | {seconds:.1f} | {hub.log.bytes_served() / size:.3f} × |", flush=True)


@contextmanager
def _serving(cache: Path) -> Iterator[str]:
    with subprocess.Popen(
        [*_FETCHSAFE, "serve", "-q", "--port=0", "--cache-dir", cache], stdout=subprocess.PIPE
    ) as server:
        try:
            assert server.stdout
            yield server.stdout.readline().decode().strip()
        finally:
            server.terminate()


def _time_transport(nodes: Nodes, scratch: Path, size: int) -> None:
    import ray

    from fetchsafe.cluster.members import on_node

    @ray.remote
    class Peer:
        def read(self, path: Path, start: int) -> bytes:
            with path.open("rb") as file:
                file.seek(start)
                return file.read(_PARCEL)

        def take(self, data: bytes) -> int:
            return len(data)

        def fetch(self, url: str, start: int) -> int:
            request = Request(url, headers={"Range": f"bytes={start}-{start + _PARCEL - 1}"})
            with build_opener(ProxyHandler({})).open(request) as response:
                return len(response.read())

    [blob] = add_cached_repo(scratch, "repo", weights=1, weight_size=size)
    ray.init(address=nodes.address, logging_level="ERROR")
    holder, *others = (Peer.options(**on_node(node.id)).remote() for node in nodes.live)

    def by_store(start: int) -> list[Any]:
        data = holder.read.remote(blob, start)
        return [peer.take.remote(data) for peer in others]

    def by_http(start: int) -> list[Any]:
        return [peer.fetch.remote(f"{url}/bench/repo/resolve/main/part-0.safetensors", start) for peer in others]

    print("| From one node to two others | MB/s to each, best of 3 |\n|---|---|")
    with _serving(scratch) as url:
        for label, send in (("Ray's object store", by_store), ("HTTP", by_http)):
            seconds = []
            for _ in range(3):
                began, calls, received = time.perf_counter(), [], 0
                for start in range(0, size, _PARCEL):
                    calls.append(send(start))
                    received += sum(ray.get(calls.pop(0))) if len(calls) == 2 * _NODES else 0
                if received + sum(sum(ray.get(each)) for each in calls) != size * len(others):
                    raise RunFailed(f"{label} lost bytes")
                seconds.append(time.perf_counter() - began)
            print(f"| {label} | {size / min(seconds) / 1e6:,.0f} |", flush=True)
    ray.shutdown()


def main() -> None:
    workloads = {"fleet": _time_fleet, "transport": _time_transport}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fleet", description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=workloads)
    parser.add_argument("--scale", type=float, default=1, help="shrink the file, to try the harness")
    arguments = parser.parse_args()
    if reason := why_not_isolated():
        sys.exit(reason)
    size = int(512 * MIB * arguments.scale)
    print(f"{machine.describe()}. {_NODES} nodes, one file of {size // MIB} MiB.")
    with ray_nodes(object_store=400 * MIB) as nodes:
        for _ in range(_NODES):
            nodes.add()
        for name in arguments.workloads:
            with tempfile.TemporaryDirectory(prefix="fetchsafe-bench-", dir=machine.memory_folder()) as scratch:
                print()
                workloads[name](nodes, Path(scratch), size)


if __name__ == "__main__":
    main()

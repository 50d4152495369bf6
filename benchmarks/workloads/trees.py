"""`verify` of a tree of models that have no metadata, so that each repo is guessed from its path."""

import os

from benchmarks.model import Bench, Contender, Workload, time_against
from benchmarks.servers.base import Server
from benchmarks.source import MIB, write_safetensors
from benchmarks.tools import SHA256, bare_sha256, script
from mock_hub import MockHub


def _tree(bench: Bench) -> list[Contender]:
    tree, hub, digests = bench.output_folder(), bench.cleanup.enter_context(MockHub(tls=True)), {}
    for number in range(bench.count(300)):
        folder = tree / "bench" / f"model-{number}"
        folder.mkdir(parents=True)
        write_safetensors(weights := folder / "model.safetensors", bench.size(16 * MIB), folder.name)
        (folder / "config.json").write_bytes(b"{}")
        repo = hub.add_repo(f"bench/{folder.name}", {path.name: path for path in folder.iterdir()})
        digests[weights] = repo.blob(weights.name).sha256
    server = Server(hub.url, str(hub.ca_file), os.getpid())
    return [Contender("fetchsafe", [[script("fetchsafe"), "verify", tree, "--guess"]], server), bare_sha256(digests)]


WORKLOADS = [
    Workload("tree", "verify of 300 models of 16 MiB, with no metadata", _tree, [time_against(SHA256, must=1.25)])
]

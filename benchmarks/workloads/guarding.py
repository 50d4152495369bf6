"""The workload for `run`: what it adds to a program whose files are all cached. It needs the `judges` extra."""

import subprocess
import sys

from benchmarks.measure import RunFailed
from benchmarks.model import Bench, Contender, Target, Workload
from benchmarks.servers.shaped import Link, shaped_server
from benchmarks.source import REPO_ID, Source
from benchmarks.tools import script

_SAVE = """
import sys, transformers
config = transformers.GPT2Config(n_layer=int(sys.argv[2]))
transformers.GPT2Model(config).save_pretrained(sys.argv[1], max_shard_size="100MB")"""
# Importing transformers takes seconds and varies by more than the target, so a light program is timed as well.
_PROGRAMS = {
    "from_pretrained": "from transformers import GPT2Model; GPT2Model.from_pretrained({!r}, cache_dir={!r})",
    "snapshot_download": "from huggingface_hub import snapshot_download; snapshot_download({!r}, cache_dir={!r})",
}


def _cached_load(bench: Bench) -> list[Contender]:
    source = Source(bench.source_folder())
    if subprocess.run(
        [sys.executable, "-c", _SAVE, source.folder, str(bench.count(12))], capture_output=True
    ).returncode:
        raise RunFailed("transformers could not save a model; is the judges extra installed?")
    server = bench.cleanup.enter_context(shaped_server(source, Link()))
    contenders = []
    for name, program in _PROGRAMS.items():
        alone = [sys.executable, "-c", program.format(REPO_ID, str(bench.output_folder()))]
        guarded = [script("fetchsafe"), "run", "--", *alone]
        contenders.append(Contender(f"fetchsafe run, {name}", [guarded], server, prepare=[guarded]))
        contenders.append(Contender(f"hf alone, {name}", [alone], server, prepare=[alone]))
    return contenders


def _added_to(name: str) -> Target:
    guarded, alone = f"fetchsafe run, {name}", f"hf alone, {name}"
    return Target(f"time added to {name}", lambda medians: medians[guarded].wall - medians[alone].wall, 0.3, unit=" s")


WORKLOADS = [Workload("run", "run, with a model of 500 MB cached", _cached_load, [*map(_added_to, _PROGRAMS)])]

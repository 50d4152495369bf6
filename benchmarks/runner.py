"""Runs a workload's contenders in turn."""

import os
import shutil
import sys
import tempfile
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from benchmarks.measure import Argv, RunFailed, Sample, clean_environment, hiding_sha, measure
from benchmarks.model import Bench, Contender, Workload
from benchmarks.results import Outcome

_SLOW_PEER_SECONDS = 20


def run_workload(
    workload: Workload,
    *,
    sources: Path,
    outputs: Path,
    runs: int,
    scale: float,
    tools: Collection[str],
    labels: Collection[str] | None = None,
) -> dict[str, Outcome]:
    with ExitStack() as cleanup:
        source_root, output_root = (
            Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="fetchsafe-bench-", dir=parent)))
            for parent in (sources, outputs)
        )
        bench = Bench(source_root, output_root, scale, cleanup)
        contenders = [contender for contender in workload.set_up(bench) if contender.tool in tools]
        if labels is not None:
            contenders = [contender for contender in contenders if contender.label in labels]
        outcomes = {contender.label: Outcome() for contender in contenders}
        # Interleaved, so that a change in the machine's mood hits every tool alike. Round 0 warms up.
        for round_number in range(1 if workload.too_big_for_memory else runs + 1):
            for contender in list(contenders):
                outcome = outcomes[contender.label]
                try:
                    if round_number == 0 and contender.prepare:
                        _run(contender, contender.prepare, output_root, workload.without_sha)
                    sample = _run(contender, contender.commands, output_root, workload.without_sha)
                except RunFailed as failure:
                    print(f"{workload.name}: {contender.label} failed: {failure}", file=sys.stderr)
                    outcome.samples, outcome.failed = [], True
                    contenders.remove(contender)
                    continue
                is_slow_peer = contender.tool != "fetchsafe" and sample.wall > _SLOW_PEER_SECONDS
                counts = round_number > 0 or is_slow_peer or workload.too_big_for_memory
                if counts:
                    outcome.samples.append(sample)
                if is_slow_peer:
                    contenders.remove(contender)
                note = "" if counts else " (warm-up)"
                print(f"{workload.name}: {contender.label}: {sample.wall:.2f} s{note}", file=sys.stderr)
        return outcomes


def _run(contender: Contender, commands: Sequence[Argv], output_root: Path, without_sha: bool) -> Sample:
    server = contender.server
    with tempfile.TemporaryDirectory(dir=output_root) as home:
        env = clean_environment(Path(home))
        if without_sha:
            env = hiding_sha(env)
        if server:
            env |= server.env
            server.reset()
        # No tool should pay for writing back what the one before it left unsynced.
        os.sync()
        server_before = server.cpu_seconds() if server else 0
        try:
            sample, stdout = measure(commands, env, Path(home))
            server_cpu = server.cpu_seconds() - server_before if server else 0
            contender.check(stdout)
        finally:
            if contender.output:
                shutil.rmtree(contender.output, ignore_errors=True)
    return replace(sample, server_cpu=server_cpu, served=server.served() if server else 0)

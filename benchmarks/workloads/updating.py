"""The workloads for updates: the bytes that it takes to go from one commit of a large file to the next."""

import json
import os
import random
import shutil
import subprocess
import sys
from collections.abc import Callable, Container
from functools import partial
from pathlib import Path

from benchmarks.measure import RunFailed
from benchmarks.model import Bench, Contender, Target, Workload
from benchmarks.servers.base import Server
from benchmarks.source import GIB, REPO_ID, Source
from benchmarks.tools import fetchsafe_get, hf_download
from mock_hub import MockHub

_TENSORS = 300
_WRITE_GGUF = """
import sys, gguf, numpy
writer, random = gguf.GGUFWriter(sys.argv[1], "llama"), numpy.random.default_rng(0)
writer.add_chat_template("{{ messages }}")
writer.add_token_list([f"token{number}" for number in range(int(sys.argv[3]) // 50)])
data = numpy.frombuffer(random.bytes(int(sys.argv[3]) + 4096), "f4")
for number in range(int(sys.argv[2])):
    writer.add_tensor(f"blk.{number}.weight", data[number : number + int(sys.argv[3]) // 4])
writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()"""

# Writes the old and the new file into two folders, with tensors of a given size.
Versions = Callable[[Path, Path, int], None]


def _new_template(old: Path, new: Path, length: int) -> None:
    old, new = old / "model.gguf", new / "model.gguf"
    write = [sys.executable, "-c", _WRITE_GGUF, str(old), str(_TENSORS), str(length)]
    mend = [sys.executable, "-m", "gguf.scripts.gguf_new_metadata", str(old), str(new)]
    mend += ["--chat-template", "{{ mended }}" * 20]
    if any(subprocess.run(command, capture_output=True).returncode for command in (write, mend)):
        raise RunFailed("gguf could not write a model; is the judges extra installed?")


def _write_checkpoint(folder: Path, length: int, changed: Container[int]) -> None:
    tensors = {
        f"layer.{number}": {"dtype": "U8", "shape": [length], "data_offsets": [number * length, (number + 1) * length]}
        for number in range(_TENSORS)
    }
    header, data = json.dumps(tensors).encode(), memoryview(random.Random(0).randbytes(length + 2 * _TENSORS))
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for number in range(_TENSORS):
            file.write(data[2 * number + (number in changed) :][:length])


def _new_tensors(count: int, old: Path, new: Path, length: int) -> None:
    _write_checkpoint(old, length, ())
    _write_checkpoint(new, length, random.Random(0).sample(range(_TENSORS), count))


def _hidden_change(old: Path, new: Path, length: int) -> None:
    _write_checkpoint(old, length, ())
    with Path(shutil.copy(old / "model.safetensors", new)).open("r+b") as file:
        file.seek(-length // 2, os.SEEK_END)
        file.write(b"changed")


def _update(versions: Versions, bench: Bench) -> list[Contender]:
    old, new = Source(bench.source_folder()), Source(bench.source_folder())
    versions(old.folder, new.folder, bench.size(2 * GIB // _TENSORS) // 32 * 32 + 32)
    hub = bench.cleanup.enter_context(MockHub(send_buffer=None))
    repo = hub.add_repo(REPO_ID, old.files)
    repo.tag("old", repo.head)
    repo.commit(new.files)
    size = sum(path.stat().st_size for path in new.files.values())
    server = Server(hub.url, "", os.getpid(), reset=hub.log.clear, served=lambda: hub.log.bytes_served() / size)
    contenders = []
    for tool, command in (("fetchsafe", fetchsafe_get), ("hf", hf_download)):
        folder = bench.output_folder()
        earlier = [*command(folder), "--revision", "old"]
        contenders.append(Contender(tool, [command(folder)], server, [earlier], partial(_check, [old, new], folder)))
    return contenders


def _check(versions: list[Source], folder: Path, stdout: str) -> None:
    """Called once for each version, in order."""
    versions.pop(0).check_copy(folder)


def _workload(name: str, title: str, versions: Versions, percent: float) -> Workload:
    targets = [
        Target("bytes fetched", lambda medians: 100 * medians["fetchsafe"].served, must=percent, unit="%"),
        Target("bytes against hf", lambda medians: 100 * medians["fetchsafe"].served / medians["hf"].served, unit="%"),
    ]
    set_up = partial(_update, versions)
    return Workload(f"update-{name}", f"Updating 2 GiB: {title}", set_up, targets, too_big_for_memory=True)


WORKLOADS = [
    _workload("gguf", "a GGUF with a new chat template", _new_template, 2),
    _workload("tenth", "a tenth of the tensors changed", partial(_new_tensors, _TENSORS // 10), 15),
    _workload("all", "every tensor changed", partial(_new_tensors, _TENSORS), 102),
    _workload("miss", "a change that the samples miss", _hidden_change, 102),
]

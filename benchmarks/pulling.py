"""python -m benchmarks.pulling: `serve --pull` beside olah, with 30 clients on a cold cache and then on a warm one."""

import argparse
import json
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import xxhash

from benchmarks import machine
from benchmarks.measure import RunFailed, clean_environment
from benchmarks.serving import drain, peak_megabytes
from benchmarks.source import MIB, REPO_ID, Source
from mock_hub import MockHub

_FILES, _FILE_SIZE, _CLIENTS = 4, 64 * MIB, 30
_MOST_FROM_ORIGIN, _MOST_MEGABYTES = 1.05, 250

Argv = list[str | Path]


@contextmanager
def _listening(argv: Argv, folder: Path) -> Iterator[tuple[str, int]]:
    """Yields the server's URL and process id."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with (folder / "log").open("wb") as log:
        options = {"cwd": folder, "env": clean_environment(folder), "stdout": log, "stderr": log}
        process = subprocess.Popen([*argv, "--host", "127.0.0.1", "--port", str(port)], **options)
    try:
        while process.poll() is None:
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.1)
        else:
            raise RunFailed((folder / "log").read_text(encoding="utf-8", errors="replace")[-1500:])
        yield f"http://127.0.0.1:{port}", process.pid
    finally:
        process.terminate()
        process.wait()


def _load(url: str, sums: dict[str, str], first: int) -> None:
    """Makes the requests of a snapshot download, beginning with file number `first`, and checks what arrives."""
    opener, buffer, names = build_opener(ProxyHandler({})), memoryview(bytearray(MIB)), list(sums)
    with opener.open(f"{url}/api/models/{REPO_ID}/revision/main", timeout=600) as response:
        commit = json.load(response)["sha"]
    for name in names[first:] + names[:first]:
        file_url, checksum = f"{url}/{REPO_ID}/resolve/{commit}/{name}", xxhash.xxh3_128()
        opener.open(Request(file_url, method="HEAD"), timeout=600).close()
        with opener.open(file_url, timeout=600) as response:
            while count := response.readinto(buffer):
                checksum.update(buffer[:count])
        if checksum.hexdigest() != sums[name]:
            raise RunFailed(f"{file_url} differs from the source")


def _measure(label: str, argv: Argv, folder: Path, hub: MockHub, source: Source, runs: int) -> tuple[float, float]:
    """Prints a row. Returns the bytes from the origin, as a multiple of the model, and the peak memory."""
    sums = {name: xxhash.xxh3_128_hexdigest(path.read_bytes()) for name, path in source.files.items()}
    size = next(iter(source.files.values())).stat().st_size
    hub.log.clear()
    with _listening(argv, folder) as (url, pid), ThreadPoolExecutor(_CLIENTS) as pool:
        began = time.perf_counter()
        list(pool.map(lambda number: _load(url, sums, number % _FILES), range(_CLIENTS)))
        seconds, share = time.perf_counter() - began, hub.log.bytes_served() / (_FILES * size)
        calls = len(hub.log.requests(origin="hub"))
        rate = statistics.median(
            drain([f"{url}/{REPO_ID}/resolve/main/{name}" for name in sums], size) for _ in range(runs)
        )
        peak = peak_megabytes(pid)
    print(f"| {label} | {share:.2f} | {calls} | {seconds:.1f} | {rate / 1e6:,.0f} | {peak:.0f} |", flush=True)
    return share, peak


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pulling", description=__doc__)
    parser.add_argument("--olah", metavar="PROGRAM", help="olah-cli, from an environment of its own")
    parser.add_argument("--runs", type=int, default=5, help="of the warm measurement")
    parser.add_argument("--scale", type=float, default=1, help="shrink or grow the files")
    arguments = parser.parse_args()
    size = int(_FILE_SIZE * arguments.scale)
    print(f"{machine.describe()}. {_FILES} files of {size // MIB} MiB. Any client's error ends the run.\n")
    print("| | From the origin | Requests to the Hub | First load, s | Warm, MB/s | Peak MB |\n" + "|---" * 6 + "|")

    with tempfile.TemporaryDirectory(prefix="fetchsafe-bench-", dir=machine.memory_folder()) as name:
        folder = Path(name)
        (source := Source(folder / "source")).folder.mkdir()
        source.add_weights(_FILES, size)
        with MockHub(send_buffer=None) as hub:
            hub.add_repo(REPO_ID, source.files)
            rest = folder, hub, source, arguments.runs
            serve: Argv = [sys.executable, "-m", "fetchsafe", "serve", "--cache-dir", folder / "cache"]
            share, peak = _measure("serve --pull", [*serve, "--pull", "--endpoint", hub.url], *rest)
            _measure("serve, on the cache that it left", serve, *rest)
            shutil.rmtree(folder / "cache")
            if arguments.olah:  # these flags keep it from calling huggingface.co
                origin, cdn = (url.removeprefix("http://") for url in (hub.url, hub.cdn_url))
                flags = ["--hf-scheme", "http", "--hf-netloc", origin, "--hf-lfs-netloc", cdn]
                _measure("olah", [Path(arguments.olah).absolute(), *flags], *rest)
    is_met = share <= _MOST_FROM_ORIGIN and peak < _MOST_MEGABYTES
    print(
        f"\nAt most {_MOST_FROM_ORIGIN} times the model and under {_MOST_MEGABYTES} MB: {'met' if is_met else 'MISSED'}"
    )


if __name__ == "__main__":
    main()

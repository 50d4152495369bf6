"""python -m benchmarks.serving: `fetchsafe serve` against nginx on large files, and under 64 clients at once."""

import argparse
import getpass
import os
import shutil
import socket
import ssl
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from urllib.request import HTTPSHandler, ProxyHandler, build_opener

from benchmarks import machine
from benchmarks.hf_cache import add_cached_repo
from benchmarks.measure import RunFailed, clean_environment
from benchmarks.source import GIB, MIB
from mock_hub import tls

_FILES, _CLIENTS = 4, 64
_LEAST_SHARE, _MOST_MEGABYTES = 0.5, 200
_NGINX = """
{user}
daemon off;
worker_processes auto;
pid nginx.pid;
error_log stderr error;
events {{}}
http {{
    access_log off;
    {temporary}
    sendfile on;
    output_buffers 2 256k;
    ssl_certificate server.pem;
    ssl_certificate_key server.pem;
    ssl_protocols TLSv1.2 TLSv1.3;
    server {{ listen 127.0.0.1:{port} {ssl}; root "{root}"; }}
}}
"""


@contextmanager
def _running(argv: list[str | Path], home: Path) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True, env=clean_environment(home)) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def _nginx(folder: Path, root: Path, scheme: str) -> Iterator[str]:
    if not (program := shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")):
        raise RunFailed("nginx is not installed")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    config = _NGINX.format(
        user=f"user {getpass.getuser()};" if os.geteuid() == 0 else "",
        temporary=" ".join(f"{kind}_temp_path temp;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")),
        port=port,
        ssl="ssl" if scheme == "https" else "",
        root=root,
    )
    (folder / "nginx.conf").write_text(config, encoding="utf-8")
    with _running([program, "-p", folder, "-c", folder / "nginx.conf"], folder) as process:
        while not (folder / "nginx.pid").exists():
            if process.poll() is not None:
                raise RunFailed("nginx did not start")
            time.sleep(0.02)
        yield f"{scheme}://127.0.0.1:{port}"


def drain(urls: list[str], length: int) -> float:
    """Reads the first `length` bytes of all the URLs at once, and returns the bytes a second."""
    opener = build_opener(ProxyHandler({}), HTTPSHandler(context=ssl.create_default_context(cafile=tls.ca_file())))
    opener.addheaders = [("Range", f"bytes=0-{length - 1}")]

    def read(url: str) -> None:
        buffer, total = bytearray(MIB), 0
        with opener.open(url, timeout=60) as response:
            while count := response.readinto(buffer):
                total += count
        if total != length:
            raise RunFailed(f"{url} gave {total} of {length} bytes")

    began = time.perf_counter()
    with ThreadPoolExecutor(len(urls)) as pool:
        list(pool.map(read, urls))
    return len(urls) * length / (time.perf_counter() - began)


def peak_megabytes(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text(encoding="ascii")
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def _compare(folder: Path, scheme: str, size: int, runs: int) -> bool:
    [snapshot] = folder.glob("cache/*/snapshots/*")
    names = sorted(path.name for path in snapshot.iterdir())
    argv: list[str | Path] = [
        sys.executable,
        "-m",
        "fetchsafe",
        "serve",
        "-q",
        "--port=0",
        "--cache-dir",
        folder / "cache",
    ]
    argv += ["--tls-cert", folder / "server.pem"] if scheme == "https" else []
    with _running(argv, folder) as server, _nginx(folder, snapshot, scheme) as nginx:
        assert server.stdout
        bases = f"{server.stdout.readline().strip()}/bench/repo/resolve/main", nginx
        ours, theirs = ([f"{base}/{name}" for name in names] for base in bases)
        first = drain(ours, size)
        rates = [(drain(ours, size), drain(theirs, size)) for _ in range(runs)]
        crowd = drain(ours * (_CLIENTS // _FILES), size // 4)
        peak = peak_megabytes(server.pid)
    our_rate, their_rate = map(statistics.median, zip(*rates, strict=True))
    rate_cells = " | ".join(f"{rate / 1e6:,.0f}" for rate in (first, our_rate, their_rate))
    print(f"| {scheme} | {rate_cells} | {our_rate / their_rate:.2f} | {crowd / 1e6:,.0f} | {peak:.0f} |", flush=True)
    return our_rate / their_rate >= _LEAST_SHARE and peak < _MOST_MEGABYTES


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--scale", type=float, default=1, help="shrink the files, to try the harness")
    arguments = parser.parse_args()
    size = int(GIB // _FILES * arguments.scale)
    print(
        f"{machine.describe()}. {_FILES} files of {size // MIB} MiB; rates in MB/s. Any client's error ends the run.\n"
    )
    print(f"| | First time, with hashing | serve | nginx | Share | {_CLIENTS} clients | Peak MB |\n" + "|---" * 7 + "|")
    with tempfile.TemporaryDirectory(prefix="fetchsafe-bench-", dir=machine.memory_folder()) as name:
        folder = Path(name)
        add_cached_repo(folder / "cache", "repo", weights=_FILES, weight_size=size)
        tls.certificate().private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
        met = [_compare(folder, scheme, size, arguments.runs) for scheme in ("http", "https")]
    print(f"\nA share of {_LEAST_SHARE} and under {_MOST_MEGABYTES} MB: {'met' if all(met) else 'MISSED'}")


if __name__ == "__main__":
    main()

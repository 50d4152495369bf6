"""python -m benchmarks.allowance: how many of the Hub's rationed requests a repo of many LFS files costs.

It exits 1 if that is more than one for each 50 files.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from benchmarks import machine
from benchmarks.measure import RunFailed, clean_environment
from mock_hub import MockHub, faults

_FILES_PER_REQUEST = 50


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.allowance", description=__doc__)
    parser.add_argument("--files", type=int, default=20_000)
    parser.add_argument("--speed", type=float, default=1, help="how many times as fast the allowances renew")
    parser.add_argument("--without-route", action="store_true", help="the endpoint refuses the batch route")
    options = parser.parse_args()
    files = {f"data/{number // 1000}/{number}.dat": b"%1024d" % number for number in range(options.files)}

    with MockHub() as hub, tempfile.TemporaryDirectory(dir=machine.memory_folder()) as home:
        hub.add_repo("org/data", files, lfs=["*.dat"])
        counted = hub.inject(faults.allowances(speed=options.speed))
        if options.without_route:
            hub.inject(faults.status(404), route="batch")
        folder, began = Path(home, "out"), time.perf_counter()
        command = [sys.executable, "-m", "fetchsafe", "get", "org/data", "--local-dir", str(folder)]
        subprocess.run(command, env=clean_environment(Path(home)) | hub.env, check=True)
        seconds = time.perf_counter() - began
        if any((folder / path).read_bytes() != data for path, data in files.items()):
            raise RunFailed("a file has wrong bytes")
        routes = Counter(request.route for request in hub.log.requests(origin="hub"))

    by_route = ", ".join(f"{route} {count:,}" for route, count in routes.items())
    print(f"{options.files:,} files in {seconds:.1f} s, for {counted.hits:,} counted requests ({by_route})")
    return 0 if counted.hits * _FILES_PER_REQUEST <= options.files else 1


if __name__ == "__main__":
    sys.exit(main())

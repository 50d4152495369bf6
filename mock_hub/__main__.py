"""Serve a folder as a repo: `python -m mock_hub DIR`."""

import argparse
import time
from contextlib import suppress
from pathlib import Path

from mock_hub import MockHub, faults


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m mock_hub", description="Serve a folder as a Hub repo on loopback.")
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--repo", help="the repo's id (default: mock/ and the folder's name)")
    parser.add_argument("--type", choices=["model", "dataset", "space"], default="model")
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--tls", action="store_true", help="serve HTTPS under a throwaway CA")
    parser.add_argument("--direct", action="store_true", help="answer resolves with the file, as caches do")
    parser.add_argument("--prefix", default="", help="a path prefix for the endpoint")
    parser.add_argument("--page-size", type=int, default=1000, help="entries in a page of the tree")
    parser.add_argument("--latency", type=float, metavar="SECONDS", help="delay every answer")
    parser.add_argument("--rate", type=float, metavar="BYTES", help="cap each connection at so many bytes a second")
    arguments = parser.parse_args()
    if not arguments.folder.is_dir():
        parser.error(f"{arguments.folder} is not a folder")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    folder = arguments.folder.resolve()
    files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    hub = MockHub(
        tls=arguments.tls,
        direct=arguments.direct,
        prefix=arguments.prefix,
        page_size=arguments.page_size,
        port=arguments.port,
    )
    repo = hub.add_repo(arguments.repo or f"mock/{folder.name}", files, type=arguments.type)
    if arguments.latency:
        hub.inject(faults.latency(arguments.latency))
    if arguments.rate:
        hub.inject(faults.throttle(arguments.rate))
    with hub, suppress(KeyboardInterrupt):
        for name, value in (hub.env | {"HF_HUB_DISABLE_XET": "1"}).items():
            print(f"export {name}={value}")
        print(f"# Serving {len(files)} files as {repo.id}. Ctrl-C stops.", flush=True)
        while True:
            time.sleep(3600)


if __name__ == "__main__":
    main()

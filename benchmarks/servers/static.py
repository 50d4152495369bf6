"""nginx serving a pre-built Hub layout, for the workloads where a Python server would be the limit."""

import getpass
import json
import os
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from string import Template

from benchmarks.measure import RunFailed
from benchmarks.servers.base import Server
from benchmarks.source import REPO_ID, Source
from mock_hub import tls
from mock_hub.listing import revision_document

_PAGE_SIZE = 1000


class _Config(Template):
    # nginx has its own use for the dollar sign.
    delimiter = "@"


@contextmanager
def static_server(source: Source, folder: Path) -> Iterator[Server]:
    nginx = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
    if nginx is None:
        raise RunFailed("nginx is not installed")
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        hub_port, cdn_port = first.getsockname()[1], second.getsockname()[1]
    _write_layout(source, folder, hub_port, cdn_port)

    process = subprocess.Popen([nginx, "-p", folder, "-c", folder / "nginx.conf"], stdin=subprocess.DEVNULL)
    try:
        # nginx writes this file once it listens.
        while not (folder / "nginx.pid").exists():
            if process.poll() is not None:
                raise RunFailed("nginx did not start")
            time.sleep(0.02)
        yield Server(f"https://127.0.0.1:{hub_port}", str(tls.ca_file()), process.pid)
    finally:
        process.terminate()
        process.wait()


def _write_layout(source: Source, folder: Path, hub_port: int, cdn_port: int) -> None:
    commit = source.repo["main"]
    documents = {"revision.json": json.dumps(revision_document(source.repo, commit, _PAGE_SIZE, blobs=False))}
    links = []
    for start in range(0, len(commit.tree), _PAGE_SIZE):
        stop = start + _PAGE_SIZE
        documents[f"tree{start or ''}.json"] = json.dumps(commit.tree[start:stop])
        if stop < len(commit.tree):
            url = f"https://127.0.0.1:{hub_port}/api/models/{REPO_ID}/tree/{commit.sha}?recursive=true&cursor={stop}"
            links.append(f"""'{start or ""}' '<{url}>; rel="next"';""")

    template = _Config((Path(__file__).parent / "nginx.conf").read_text(encoding="utf-8"))
    documents["nginx.conf"] = template.substitute(
        # Workers of a root nginx would otherwise be nobody, who cannot read the files.
        user=f"user {getpass.getuser()};" if os.geteuid() == 0 else "",
        folder=folder,
        files=source.folder,
        repo=REPO_ID,
        commit=commit.sha,
        hub_port=hub_port,
        cdn_port=cdn_port,
        links="\n".join(links),
        etags="\n".join(f"""{name} '"{blob.etag}"';""" for name, blob in commit.files.items()),
        lfs_sizes="\n".join(f"{name} {blob.size};" for name, blob in commit.files.items() if blob.lfs),
    )
    for name, text in documents.items():
        (folder / name).write_text(text, encoding="utf-8")
    (folder / "server.pem").write_bytes(tls.certificate().private_key_and_cert_chain_pem.bytes())

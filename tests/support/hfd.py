"""Folders as hfd.sh leaves them: its notes, and downloads that the real aria2c and wget did not finish."""

import json
import shutil

import pytest

from mock_hub import faults
from tests.support.folders import write_files
from tests.support.process import Command, wait_until

NOT_CONTENT = (".hfd/", ".fetchsafe/", ".cache/huggingface/")


def write_notes(folder, hub, repo, names, *, token="", revision="main"):
    """hfd really does write the endpoint under the key HF_TOKEN, after the token."""
    command = (
        f"REPO_ID={repo.id} TOOL=aria2c INCLUDE_PATTERNS= EXCLUDE_PATTERNS= DATASET=0 HF_USERNAME= "
        f"HF_TOKEN={token} HF_TOKEN={hub.url} REVISION={revision}\n"
    )
    metadata = {"id": repo.id, "sha": repo[revision].sha, "siblings": [{"rfilename": name} for name in names]}
    header = f" header=Authorization: Bearer {token}\n" if token else ""
    notes = {
        ".hfd/last_download_command": command,
        ".hfd/repo_metadata.json": json.dumps(metadata),
        ".hfd/aria2c_urls.txt": "".join(f"{hub.file_url(repo, name)}\n out={name}\n{header}\n" for name in names),
    }
    return write_files(folder, notes)


def finished_folder(folder, hub, repo, files):
    return write_notes(write_files(folder, files), hub, repo, files)


def _program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def interrupt_aria2c(hub, repo, name, folder, *, connections, each, scratch):
    """No response gets further than `each` bytes, so that the file has holes. Ctrl-C follows."""
    stall = hub.inject(faults.stall(after=each), file=name)
    options = ["--no-conf", "--quiet", "--file-allocation=none", "--disk-cache=0", "-k1M", "-c"]
    options += [f"-x{connections}", f"-s{connections}", "-d", str(folder), "-o", name]

    def landed():
        data = (folder / name).read_bytes() if (folder / name).exists() else b""
        return len(data) - data.count(0) >= 0.98 * connections * each

    with Command([_program("aria2c")], scratch) as aria2c:
        child = aria2c.spawn(*options, hub.file_url(repo, name))
        wait_until(landed)
        child.interrupt()
        child.wait()
    stall.remove()


def interrupt_wget(hub, repo, name, folder, *, at, scratch):
    stall = hub.inject(faults.stall(at=at), file=name)
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with Command([_program("wget")], scratch) as wget:
        child = wget.spawn("--no-config", "-q", "-c", "-O", str(path), hub.file_url(repo, name))
        wait_until(lambda: path.exists() and path.stat().st_size == at)
        child.kill()
    stall.remove()

"""Folders as other downloaders leave them, ways to spoil their files, and the command run in this process."""

import hashlib
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from fetchsafe.cli.main import main
from tests.support import witness
from tests.support.folders import write_files
from tests.support.process import Result

SECRET = "hf_" + "s3cret" * 6


def run(capsys, *words):
    capsys.readouterr()
    code = main([str(word) for word in words])
    return Result(code, *capsys.readouterr())


def timeless(document):
    """Two reports may be made in different seconds."""
    return document | {"time": None}


def faults_in(report):
    """{path: kind} of all but the notes."""
    return {finding.path: finding.kind for finding in report.findings if finding.severity != "note"}


def notes_in(report):
    return {finding.kind for finding in report.findings if finding.severity == "note"}


def state_of(folder):
    """Whatever a write, a rename or a removal would change."""
    stats = {path: path.lstat() for path in [Path(folder), *Path(folder).rglob("*")]}
    return {path: (stat.st_size, stat.st_mtime_ns, stat.st_ino, stat.st_mode) for path, stat in stats.items()}


def overwrite(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


def flip(path, offset=-10):
    data = Path(path).read_bytes()
    overwrite(path, offset % len(data), bytes([data[offset] ^ 0xFF]))


def link(path, target):
    Path(path).unlink(missing_ok=True)
    try:
        os.symlink(target, path)
    except OSError:
        pytest.skip("symlinks cannot be made here")


def refuse(monkeypatch, folder):
    """Makes a folder unreadable, even to root."""

    def guarded(original):
        def call(path=".", *args, **kwargs):
            if os.path.join(folder, "") in os.path.join(str(path), ""):
                raise PermissionError(13, "Permission denied", str(path))
            return original(path, *args, **kwargs)

        return call

    for name in ("scandir", "listdir"):
        monkeypatch.setattr(os, name, guarded(getattr(os, name)))


def by_hf(folder, hub, repo, **options):
    witness.download(hub, repo, folder, **options)
    return folder


def by_hfd(folder, repo, files, *, hint, token="", include=""):
    """`hint` is the commit that hfd saw when it first ran."""
    command = (
        f"REPO_ID={repo.id} TOOL=aria2c INCLUDE_PATTERNS={include} EXCLUDE_PATTERNS= "
        f"DATASET={int(repo.type == 'dataset')} HF_USERNAME= HF_TOKEN={token} REVISION=main\n"
    )
    metadata = {"id": repo.id, "sha": hint, "siblings": [{"rfilename": name} for name in files]}
    notes = {
        ".hfd/last_download_command": command,
        ".hfd/repo_metadata.json": json.dumps(metadata),
        ".hfd/aria2c_urls.txt": f" header=Authorization: Bearer {token}\n" if token else "",
    }
    return write_files(folder, files | notes)


def by_webui(folder, repo, files):
    weights = {name: data for name, data in files.items() if name.endswith(".safetensors")}
    notes = f"url: https://huggingface.co/{repo.id}\nbranch: main\ndownload date: 2025-01-01 10:00:00\nsha256sum:\n"
    notes += "".join(f"    {hashlib.sha256(data).hexdigest()} {name}\n" for name, data in weights.items())
    return write_files(folder, files | {"huggingface-metadata.txt": notes})


def by_git(folder, remote, files, commit, *, packed=False):
    """The real git writes .git. The mock Hub's commits are no git objects, so the branch is then moved by hand."""
    program = shutil.which("git") or pytest.skip("git is not installed")
    write_files(folder, files)
    commands = [["init", "-b", "main"], ["remote", "add", "origin", remote], ["commit", "--allow-empty", "-m", "x"]]
    for words in commands + ([["pack-refs", "--all"]] if packed else []):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
        subprocess.run([program, *identity, *words], cwd=folder, check=True, capture_output=True)
    ref = folder / ".git" / ("packed-refs" if packed else "refs/heads/main")
    ref.write_bytes(f"{commit} refs/heads/main\n".encode() if packed else f"{commit}\n".encode())
    return folder

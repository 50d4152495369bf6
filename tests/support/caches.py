"""Caches that the real hf has built, in its current release and in a 0.x release."""

import json
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.builders import KIB, random_bytes, sharded_model
from tests.support.folders import repo_folder, snapshot_folder
from tests.support.origins import link
from tests.support.process import WITNESS_PYTHON

# Read now: each test's environment is cleared of our variables.
_INTERPRETERS = {"current": WITNESS_PYTHON, "0.x": os.environ.get("FETCHSAFE_TEST_OLD_PYTHON")}
RELEASES = list(_INTERPRETERS)

MODEL = sharded_model(shard_size=96 * KIB) | {"README.md": b"# A model\n", "notes/empty.txt": b""}
FIRST_README = b"# A first draft\n"
DATASET = {"data/train.bin": random_bytes(20 * KIB, 1), "README.md": b"# Data\n"}
SPACE = {"app.py": b"print('hello')\n"}

# One process for many commands, since starting hf takes longer than any of them.
_RUN_HF = """
import json, sys
from huggingface_hub.cli.hf import main
for words in json.loads(sys.argv[1]):
    sys.argv = ["hf", *words]
    try:
        main()
    except SystemExit as end:
        if end.code:
            raise
"""


def run_python(release, code, *words, cache, **variables):
    python = _INTERPRETERS[release] or pytest.skip("FETCHSAFE_TEST_OLD_PYTHON names no huggingface_hub 0.x")
    inherited = {k: v for k, v in os.environ.items() if not (k.startswith("HF_") or k.upper().endswith("_PROXY"))}
    switches = dict.fromkeys(["HF_HUB_DISABLE_XET", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_UPDATE_CHECK"], "1")
    places = {"HF_HOME": str(cache.parent), "HF_HUB_CACHE": str(cache)}
    env = inherited | switches | places | variables
    result = subprocess.run([python, "-c", code, *words], env=env, capture_output=True, timeout=120)
    assert result.returncode == 0, (result.stdout + result.stderr).decode(errors="replace")


def run_hf(release, hub, cache, *commands):
    run_python(release, _RUN_HF, json.dumps(commands), cache=cache, HF_ENDPOINT=hub.url)


def publish(hub):
    """A model with two revisions, a dataset, a space, and a repo that is only ever fetched to a folder."""
    model = hub.add_repo("org/model", MODEL | {"README.md": FIRST_README})
    model.tag("v1", model.head)
    model.commit({"README.md": MODEL["README.md"]})
    hub.add_repo("org/data", DATASET, type="dataset")
    hub.add_repo("org/app", SPACE, type="space")
    hub.add_repo("org/elsewhere", {"config.json": b"{}"})
    return model


def build(release, hub, cache):
    run_hf(
        release,
        hub,
        cache,
        ["download", "org/model", "--revision", "v1"],
        ["download", "org/model"],
        ["download", "org/data", "--repo-type", "dataset"],
        ["download", "org/app", "--repo-type", "space"],
        ["download", "org/elsewhere", "--local-dir", str(cache.parent / "elsewhere")],
    )
    if not any(path.is_symlink() for path in cache.rglob("*")):
        pytest.skip("symlinks cannot be made here")
    return cache


@dataclass
class Cached:
    """One test's copy of a cache, seen from its model."""

    release: str
    cache: Path
    repo: object

    @property
    def root(self):
        return repo_folder(self.cache, self.repo)

    @property
    def snapshot(self):
        return snapshot_folder(self.cache, self.repo)

    @property
    def tree(self):
        return self.root / "trees" / f"{self.snapshot.name}.json"

    def blob(self, name):
        return self.root / "blobs" / self.repo.blob(name).etag

    def relink(self, name, other):
        link(self.snapshot / name, os.path.relpath(self.blob(other), self.snapshot))

    def copy_as(self, name):
        """The same files under another repo id, as a fork has them."""
        fork = self.cache / f"models--org--{name}"
        shutil.copytree(self.root, fork, symlinks=True)
        return fork

    def share(self, name, *other_roots):
        """Moves a blob to the cross-repo store. hf does that only for Xet downloads, which the mock Hub lacks."""
        key = self.repo.blob(name).xet_hash
        payload = self.cache / "blobs" / key[:2] / key
        payload.parent.mkdir(parents=True, exist_ok=True)
        (self.cache / "blobs" / ".huggingface-shared-blobs").write_bytes(b"1\n")
        self.blob(name).rename(payload)
        blobs = [root / "blobs" / self.blob(name).name for root in (self.root, *other_roots)]
        for blob in blobs:
            link(blob, os.path.relpath(payload, blob.parent))
        referrers = "".join(f"{blob.relative_to(self.cache).as_posix()}\n" for blob in blobs)
        payload.with_name(f"{key}.refs").write_bytes(referrers.encode())
        return payload

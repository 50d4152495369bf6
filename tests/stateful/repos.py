"""Three repos that use the same file names, and what can be said of any bytes by comparing them with those files."""

import hashlib
import json
from dataclasses import dataclass
from functools import cache, lru_cache

from mock_hub import Repo
from tests.support.builders import INDEX, KIB, safetensors_bytes, shard_name

CONFIG = "config.json"
SINGLE = "model.safetensors"
FIRST_HEAD = 1
TAG = "v1"
SECTOR = 512

PAGE = b"<!DOCTYPE html>\n<html><head><title>Sign in</title></head><body>Sign in to continue.</body></html>\n"
ERROR = b"Entry not found"


@dataclass(frozen=True, eq=False)
class Commit:
    """A repo's files at one commit. `number` counts from the first."""

    repo: str
    number: int
    sha: str
    files: dict

    @property
    def weights(self):
        return [name for name in self.files if is_weights(name)]


def is_weights(name):
    return name.endswith(".safetensors")


def _json(document):
    return json.dumps(document, indent=2).encode() + b"\n"


def _weights(seed, layer=0):
    return safetensors_bytes(12 * KIB, names=[f"layers.{layer}.weight"], seed=[seed, layer])


def _sharded(seed):
    index = {"metadata": {}, "weight_map": {f"layers.{n}.weight": shard_name(n, 2) for n in (1, 2)}}
    return {shard_name(n, 2): _weights(seed, n) for n in (1, 2)} | {INDEX: _json(index)}


def _history():
    def config(size):
        return {CONFIG: _json({"model_type": "mock", "hidden_size": size})}

    def start(name, size):
        return config(size) | {"README.md": f"# {name}\n".encode(), "vocab.json": _json({"a": 0, "b": 1})}

    unindexed = {f"model_0000{n}_of_00003.safetensors": _weights(6, n) for n in (1, 2, 3)}
    return {
        "acme/alpha": [
            start("Alpha", 10) | {SINGLE: _weights(1)},
            config(11),
            {SINGLE: _weights(2)},
            {SINGLE: None} | _sharded(3),
        ],
        "acme/beta": [
            start("Beta", 20) | {SINGLE: _weights(4)},
            config(21) | {SINGLE: _weights(5)},
            {SINGLE: None} | unindexed,
        ],
        "other/gamma": [start("Gamma", 30) | _sharded(7), {shard_name(2, 2): _weights(8, 2)}, config(31)],
    }


def _commits(id, history):
    repo, files = Repo(id), {}
    for number, changes in enumerate(history):
        files = {name: data for name, data in (files | changes).items() if data is not None}
        yield Commit(id, number, repo.commit(changes), files)


COMMITS = {id: list(_commits(id, history)) for id, history in _history().items()}
REPOS = list(COMMITS)


def publish(hub):
    """{id: the hub's repo}. Every commit can be had by its hash, wherever main is put later."""
    published = {}
    for id, (first, *later) in _history().items():
        repo = published[id] = hub.add_repo(id, first)
        repo.tag(TAG)
        for changes in later:
            repo.commit(changes)
    return published


def commit_of(repo, sha):
    return next((commit for commit in COMMITS.get(repo, ()) if commit.sha == sha), None)


def etag(name, data):
    return hashlib.sha256(data).hexdigest() if is_weights(name) else git_hash(data)


def git_hash(data):
    return hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()


def pointer_to(data):
    digest = hashlib.sha256(data).hexdigest()
    return f"version https://git-lfs.github.com/spec/v1\noid sha256:{digest}\nsize {len(data)}\n".encode()


@cache
def _owners():
    found = {}
    for commits in COMMITS.values():
        for commit in commits:
            for data in commit.files.values():
                found.setdefault(data, set()).add(commit.repo)
    return found


def owners(data):
    """The repos that have exactly these bytes, at any commit."""
    return _owners().get(data, set())


@lru_cache(maxsize=1000)
def is_no_ones_work(data):
    """An error page, a pointer, or a cut or holed copy of a repo's file."""
    if owners(data):
        return False
    return data in (PAGE, ERROR) or any(data == pointer_to(whole) or _is_part(data, whole) for whole in _owners())


def _is_part(data, whole):
    sectors = ((at, data[at : at + SECTOR]) for at in range(0, len(data), SECTOR))
    return len(data) <= len(whole) and all(whole.startswith(part, at) or not any(part) for at, part in sectors)


def has_its_stated_length(data):
    """Whether a safetensors file ends where its header says."""
    start = 8 + int.from_bytes(data[:8], "little")
    try:
        header = json.loads(data[8:start])
        ends = [tensor["data_offsets"][1] for name, tensor in header.items() if name != "__metadata__"]
    except ValueError:
        return False
    return start + max(ends) == len(data)

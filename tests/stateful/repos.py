"""Three repos that use the same file names, and one of GGUF files for other apps."""

import hashlib
import json
import random
import struct
from dataclasses import dataclass
from functools import cache

from mock_hub import Repo
from tests.support.builders import INDEX, KIB, safetensors_bytes, shard_name

CONFIG = "config.json"
SINGLE = "model.safetensors"
FIRST_HEAD = 1
TAG = "v1"
GGUF_REPO = "quant/delta"
# Of a large file only the stretches that differ are kept, and a small one is set aside whole.
_SMALL, _LARGE = 12 * KIB, 272 * KIB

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
    return name.endswith((".safetensors", ".gguf"))


def _json(document):
    return json.dumps(document, indent=2).encode() + b"\n"


def _weights(seed, layer=0, size=_SMALL):
    return safetensors_bytes(size, names=[f"layers.{layer}.weight"], seed=[seed, layer])


def _sharded(seed):
    index = {"metadata": {}, "weight_map": {f"layers.{n}.weight": shard_name(n, 2) for n in (1, 2)}}
    return {shard_name(1, 2): _weights(seed, 1), shard_name(2, 2): _weights(seed, 2, _LARGE), INDEX: _json(index)}


def _gguf_header(size):
    """Version 3, with no keys and one tensor of 32-bit floats."""
    return struct.pack("<4sIQQQ1sIQIQ", b"GGUF", 3, 1, 0, 1, b"a", 1, size // 4, 0, 0).ljust(64, b"\0")


QUANTS = {
    f"delta-{quant}.gguf": _gguf_header(size) + random.Random(size).randbytes(size)
    for quant, size in (("Q4_0", _SMALL), ("Q8_0", _LARGE))
}


def layers_of(quant):
    """Ollama's blobs for a model. All models share the template."""
    config = _json({"model_format": "gguf", "file_type": quant})
    return {"config": config, "model": QUANTS[quant], "template": b"{{ .Prompt }}\n"}


def _history():
    def config(size):
        return {CONFIG: _json({"_name_or_path": "customer/secret", "model_type": "mock", "hidden_size": size})}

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
            start("Beta", 20) | {SINGLE: _weights(4, size=_LARGE)},
            config(21) | {SINGLE: _weights(5, size=_LARGE)},
            {SINGLE: None} | unindexed,
        ],
        "other/gamma": [start("Gamma", 30) | _sharded(7), {shard_name(2, 2): _weights(8, 2, _LARGE)}, config(31)],
        GGUF_REPO: [{"README.md": b"# Delta\n", **QUANTS}],
    }


def _commits(id, history):
    repo, files = Repo(id), {}
    for number, changes in enumerate(history):
        files = {name: data for name, data in (files | changes).items() if data is not None}
        yield Commit(id, number, repo.commit(changes), files)


COMMITS = {id: list(_commits(id, history)) for id, history in _history().items()}
REPOS = [id for id in COMMITS if id != GGUF_REPO]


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
def all_files():
    """{bytes: the repos that have them}."""
    found = {data: {GGUF_REPO} for quant in QUANTS for data in layers_of(quant).values()}
    for commits in COMMITS.values():
        for commit in commits:
            for data in commit.files.values():
                found.setdefault(data, set()).add(commit.repo)
    return found


def owners(data):
    """The repos that have exactly these bytes, at any commit."""
    return all_files().get(data, set())


@cache
def file_with(digest):
    """The bytes of the repo's file that has this SHA-256 or git hash, if any has."""
    return next((data for data in all_files() if digest in (hashlib.sha256(data).hexdigest(), git_hash(data))), None)


def tensor_span(data):
    """Where the header of a weight file says that its tensors begin and end. None if it has no header."""
    for size in (_SMALL, _LARGE):
        if data.startswith(header := _gguf_header(size)):
            return len(header), len(header) + size
    start = 8 + int.from_bytes(data[:8], "little")
    if start > len(data):
        return None
    try:
        header = json.loads(data[8:start])
        return start, start + max(each["data_offsets"][1] for name, each in header.items() if name != "__metadata__")
    except ValueError:
        return None


def has_its_stated_length(data):
    span = tensor_span(data)
    return bool(span) and span[1] == len(data)

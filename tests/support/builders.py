"""Repeatable file contents, and repos as {path: bytes}."""

import json
import random

KIB = 1024
MIB = 1024 * KIB

INDEX = "model.safetensors.index.json"


def random_bytes(size, seed=0):
    return random.Random(seed).randbytes(size)


def safetensors_bytes(size=4 * KIB, *, names=("weight",), seed=0):
    """A file from the real writer, with about `size` bytes of float32 data shared among the named tensors."""
    # Late, because most tests never need them and they are slow to import.
    import numpy as np
    from safetensors.numpy import save

    generator = np.random.default_rng(seed)
    count = max(1, size // 4 // len(names))
    return save({name: generator.random(count, dtype=np.float32) for name in names}, metadata={"format": "pt"})


def layered(*, tuned=False):
    """Weights with one small tensor between two large ones. `tuned` changes only that one, as a merged LoRA does."""
    import numpy as np
    from safetensors.numpy import save

    sizes = {"a.mlp": 8 * KIB, "b.value": 512, "c.mlp": 8 * KIB}
    generator = np.random.default_rng(0)
    tensors = {name: generator.random(count, dtype=np.float32) for name, count in sizes.items()}
    tensors["b.value"] += 0.001 * tuned
    return save(tensors)


def shard_name(number, shards=3):
    return f"model-{number:05d}-of-{shards:05d}.safetensors"


def sharded_model(shards=3, shard_size=64 * KIB, *, seed=0):
    """config.json, an index, and shards of four tensors each. Another seed changes every file but the index."""
    files = {"config.json": _json_bytes({"model_type": "mock", "num_hidden_layers": shards, "seed": seed})}
    weight_map = {}
    for number in range(1, shards + 1):
        names = [f"layers.{number - 1}.{part}.weight" for part in ("query", "key", "value", "output")]
        files[shard_name(number, shards)] = safetensors_bytes(shard_size, names=names, seed=[seed, number])
        weight_map |= dict.fromkeys(names, shard_name(number, shards))
    total_size = shards * max(1, shard_size // 16) * 16
    files[INDEX] = _json_bytes({"metadata": {"total_size": total_size}, "weight_map": weight_map})
    return files


def _json_bytes(document):
    return json.dumps(document, indent=2).encode() + b"\n"

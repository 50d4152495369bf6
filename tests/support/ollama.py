"""Models as Ollama keeps them."""

import hashlib
import json
import os

from tests.formats.specimens import gguf_file
from tests.support.builders import KIB, random_bytes
from tests.support.folders import write_files


def gguf(size=96 * KIB, seed=0):
    """A sound file with one tensor of `size` random bytes."""
    header = gguf_file(tensors=[("a", (size // 4,), 0, 0)])
    return header + random_bytes(size, seed)


def layers_of(weights):
    config = {"model_format": "gguf", "rootfs": {"diff_ids": [hashlib.sha256(weights).hexdigest()]}}
    return {"config": json.dumps(config).encode(), "model": weights, "template": b"{{ .Prompt }}"}


def manifest_of(layers):
    def described(kind):
        digest = hashlib.sha256(layers[kind]).hexdigest()
        return {
            "mediaType": f"application/vnd.ollama.image.{kind}",
            "digest": f"sha256:{digest}",
            "size": len(layers[kind]),
        }

    rest = [described(kind) for kind in layers if kind != "config"]
    return json.dumps({"schemaVersion": 2, "config": described("config"), "layers": rest}).encode()


def blob_path(root, data):
    return root / "blobs" / f"sha256-{hashlib.sha256(data).hexdigest()}"


def install(root, path, layers):
    """As a pull of long ago leaves it. `path` is `host/namespace/model/tag`. Returns the manifest's path."""
    write_files(root, {f"manifests/{path}": manifest_of(layers)})
    for data in layers.values():
        add_blob(root, data)
    return root / "manifests" / path


def add_blob(root, data, suffix=""):
    name = f"blobs/{blob_path(root, data).name}{suffix}"
    write_files(root, {name: data})
    os.utime(root / name, (0, 0))
    return root / name

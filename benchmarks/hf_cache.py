"""Builds caches in hf's layout directly, since downloading 200,000 files would take far longer than auditing them."""

import hashlib
import json
from pathlib import Path
from typing import Any

from benchmarks.source import write_safetensors
from mock_hub.blob import Blob
from mock_hub.content import OnDisk


def add_cached_repo(cache: Path, name: str, *, weights: int, weight_size: int, configs: int = 0) -> list[Path]:
    """Returns the blobs, no two of which are alike, even across repos."""
    commit = hashlib.sha1(name.encode()).hexdigest()
    root = cache / f"models--bench--{name}"
    for folder in ("blobs", "refs", "trees", f"snapshots/{commit}"):
        (root / folder).mkdir(parents=True)

    listing: dict[str, dict[str, Any]] = {}
    blobs = []
    draft = root / "draft"
    for number in range(weights + configs):
        lfs = number < weights
        path = f"part-{number}.safetensors" if lfs else f"settings-{number}.json"
        if lfs:
            write_safetensors(draft, weight_size, f"{name}/{path}")
        else:
            draft.write_text(json.dumps({"repo": name, "number": number}), encoding="utf-8")
        blob = Blob(OnDisk(draft), lfs=lfs)
        listing[path] = {"size": blob.size, "blob_id": blob.oid}
        if lfs:
            listing[path] |= {"lfs_sha256": blob.sha256, "lfs_size": blob.size, "xet_hash": blob.xet_hash}
        blobs.append(draft.rename(root / "blobs" / blob.etag))
        (root / "snapshots" / commit / path).symlink_to(f"../../blobs/{blob.etag}")

    tree = json.dumps({"format_version": 1, "files": listing})
    (root / "trees" / f"{commit}.json").write_text(tree, encoding="utf-8")
    (root / "refs" / "main").write_text(commit, encoding="utf-8")
    return blobs

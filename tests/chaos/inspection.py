"""What must hold of a destination at every moment. It shares no code with fetchsafe."""

import hashlib
from pathlib import Path

_BOOKKEEPING = (".fetchsafe/", ".cache/huggingface/")


def contents(folder):
    """A dangling link reads as None."""
    paths = {path.relative_to(folder).as_posix(): path for path in Path(folder).rglob("*") if not path.is_dir()}
    return {
        name: path.read_bytes() if path.exists() else None
        for name, path in paths.items()
        if not name.startswith(_BOOKKEEPING)
    }


def bad_in_folder(folder, versions):
    """`versions` maps commits to their files."""
    found = contents(folder).items()
    return [name for name, data in found if not any(files.get(name, 0) == data for files in versions.values())]


def bad_in_cache(root, versions):
    bad = [f"blobs/{name}" for name, data in contents(root / "blobs").items() if name not in _names_for(data)]
    for commit, files in versions.items():
        bad += bad_in_folder(root / "snapshots" / commit, {commit: files})
    for name, data in contents(root / "refs").items():
        commit = data.decode()
        if commit not in versions or contents(root / "snapshots" / commit) != versions[commit]:
            bad.append(f"refs/{name}")
    return bad


def _names_for(data):
    return hashlib.sha256(data).hexdigest(), hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()

"""Models as llama.cpp's flat cache keeps them."""

import hashlib
import json

from tests.support.folders import write_files


def install(root, repo, tag, files):
    """The manifest names the first file, and one called `mmproj…`."""

    def described(path):
        lfs = {"sha256": hashlib.sha256(files[path]).hexdigest(), "size": len(files[path]), "pointerSize": 134}
        return {"rfilename": path, "size": lfs["size"], "lfs": lfs}

    manifest = {"schemaVersion": 2, "ggufFile": described(next(iter(files)))}
    for path in (path for path in files if path.startswith("mmproj")):
        manifest["mmprojFile"] = described(path)
    flat = {f"{repo}/{path}".replace("/", "_"): data for path, data in files.items()}
    name = f"manifest={repo.replace('/', '=')}={tag}.json"
    return write_files(root, flat | {f"{each}.etag": '"x"' for each in flat} | {name: json.dumps(manifest)}) / name

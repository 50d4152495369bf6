"""Other apps' stores: where each lies, and what it holds of the one GGUF repo."""

import hashlib
import json

from tests.stateful.repos import GGUF_REPO, QUANTS, layers_of

OLLAMA = "ollama"
LM_STUDIO_HOME = "lmstudio"
LM_STUDIO = f"{LM_STUDIO_HOME}/models/{GGUF_REPO}"
LLAMA_CPP = "llama.cpp"
APPS = (OLLAMA, LM_STUDIO, LLAMA_CPP)


def blob_name(data):
    return f"blobs/sha256-{hashlib.sha256(data).hexdigest()}"


def files_of(app, quant):
    """{name in the store: bytes} of one model."""
    if app == OLLAMA:
        return {blob_name(data): data for data in layers_of(quant).values()}
    prefix = f"{GGUF_REPO}/".replace("/", "_") if app == LLAMA_CPP else ""
    return {prefix + quant: QUANTS[quant]}


RIGHT_FILES = {app: {name: data for quant in QUANTS for name, data in files_of(app, quant).items()} for app in APPS}


def tag_of(quant):
    return quant.removesuffix(".gguf").rpartition("-")[2]


def ollama_manifest(quant):
    config, *layers = (
        {
            "mediaType": f"application/vnd.ollama.image.{kind}",
            "digest": f"sha256:{hashlib.sha256(data).hexdigest()}",
            "size": len(data),
        }
        for kind, data in layers_of(quant).items()
    )
    return json.dumps({"schemaVersion": 2, "config": config, "layers": layers}).encode()


def notes_of(app, quant, registry):
    """{name in the store: bytes} of what the app writes beside a model. `registry` is the mock's host and port."""
    if app == OLLAMA:
        return {f"manifests/{registry}/{GGUF_REPO}/{tag_of(quant)}": ollama_manifest(quant)}
    if app == LM_STUDIO:
        return {}
    [(name, data)] = files_of(app, quant).items()
    lfs = {"sha256": hashlib.sha256(data).hexdigest(), "size": len(data)}
    manifest = {"schemaVersion": 2, "ggufFile": {"rfilename": quant, "size": len(data), "lfs": lfs}}
    manifest_name = f"manifest={GGUF_REPO.replace('/', '=')}={tag_of(quant)}.json"
    return {manifest_name: json.dumps(manifest).encode(), f"{name}.etag": b'"x"'}


def called_for(disk, app):
    """{name: right bytes} of the files that a check of the store is about. Only Ollama misses an absent one."""
    if app != OLLAMA:
        return {name: data for name, data in RIGHT_FILES[app].items() if f"{app}/{name}" in disk.files}
    manifests = disk.below(f"{app}/manifests").values()
    listed = [quant for quant in QUANTS if ollama_manifest(quant) in manifests]
    return {name: data for quant in listed for name, data in files_of(app, quant).items()}

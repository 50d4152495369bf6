"""Tells from file names which weight files make one set, and which sets are copies of one another.

Only names that a loader defines are taken to mean the same weights. Anything unknown stands alone, and so is kept.
"""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from fetchsafe.names.quants import is_gguf, is_quant_name
from fetchsafe.names.shards import parse_shard

NATIVE_FORMATS = ("safetensors", "pytorch")
"""The formats that others are exported from, the preferred one first."""

_FORMAT_BY_EXTENSION = {
    "safetensors": "safetensors",
    "bin": "pytorch",
    "pt": "pytorch",
    "pth": "pytorch",
    "ckpt": "pytorch",
    "h5": "tensorflow",
    "msgpack": "flax",
    "ot": "rust",
    "tflite": "tflite",
    "mlmodel": "coreml",
}
# The names that loaders look for, and the role in which each holds the same weights as the others.
_ROLE_BY_NAME = {
    "model.safetensors": "model",
    "pytorch_model.bin": "model",
    "tf_model.h5": "model",
    "flax_model.msgpack": "model",
    "rust_model.ot": "model",
    "diffusion_pytorch_model.safetensors": "diffusion",
    "diffusion_pytorch_model.bin": "diffusion",
    "diffusion_flax_model.msgpack": "diffusion",
    "adapter_model.safetensors": "adapter",
    "adapter_model.bin": "adapter",
    "open_clip_model.safetensors": "open_clip",
    "open_clip_pytorch_model.bin": "open_clip",
}
_EXPORTED_GRAPHS = frozenset(
    {"model", "encoder_model", "decoder_model", "decoder_model_merged", "decoder_with_past_model"}
)
_EXPORT_FOLDERS = frozenset({"onnx", "openvino", "coreml", "gguf", "tflite"})
_ORIGINAL_FOLDERS = frozenset({"original", "metal"})
_PRECISIONS = frozenset({"fp32", "fp16", "bf16", "fp8"})

_INDEX = re.compile(r"(.+?)\.(safetensors|bin|h5|msgpack)(\.\w+)?\.index(\.\w+)?\.json")
_ONNX = re.compile(r"(.+)\.onnx([._]data(?:_[0-9]+)?)?")
_ONNX_VARIANT = re.compile(
    r"[._-]((?:fp16|fp32|bf16|quantized|quint8|qint8|u?int[48]|bnb4|q[1248](?:f16)?|u?int8f16|O[1-4])"
    r"(?:_(?:arm64|avx2|avx512|vnni))*)$"
)
_TRAINING_STATE = re.compile(r"training_args|optimizer|scheduler|scaler|rng_state")


@dataclass(slots=True, eq=False)
class WeightSet:
    """One copy of some weights: a file, or shards with their index, or a graph with its external data."""

    folder: str
    stem: str
    format: str
    variant: str
    """Empty for the default weights."""
    role: str
    """A role that loaders define; `export` or `original` for a copy of its component's model; else empty."""
    component: str
    """The folder whose weights these are."""
    files: dict[str, int] = field(default_factory=dict)
    shard_totals: list[int] = field(default_factory=list)
    """The N of "-of-N" for each weight file, or 0 for a file that is whole."""
    has_index: bool = False

    @property
    def size(self) -> int:
        return sum(self.files.values())

    @property
    def is_complete(self) -> bool:
        return any(count >= total for total, count in Counter(self.shard_totals).items())

    @property
    def is_loadable(self) -> bool:
        return self.is_complete and (self.has_index or 0 in self.shard_totals)


def find_weight_sets(sizes: Mapping[str, int]) -> list[WeightSet]:
    sets: dict[tuple[str, str, str, str], WeightSet] = {}
    for path, size in sizes.items():
        folder, _, name = path.rpartition("/")
        parts = _split_name(name)
        if parts is None:
            continue
        stem, variant, extension, shard_total = parts
        key = (folder, stem, variant, extension)
        found = sets.get(key) or sets.setdefault(key, _classify(*key))
        found.files[path] = size
        if shard_total is not None:
            found.shard_totals.append(shard_total)
        elif name.endswith(".json"):
            found.has_index = True
    # An index alone points at shards whose names we do not know.
    return [found for found in sets.values() if found.shard_totals]


def sets_with(names: set[str], sizes: Mapping[str, int]) -> set[str]:
    """All files of the sets that hold any of `names`."""
    return {path for found in find_weight_sets(sizes) if not names.isdisjoint(found.files) for path in found.files}


def _split_name(name: str) -> tuple[str, str, str, int | None] | None:
    """Stem, variant, extension and shard total. The total is None for an index and for external data."""
    stem, _, extension = name.rpartition(".")
    shard_total: int | None = 0
    if extension == "json" and ".index." in name and (index := _INDEX.fullmatch(name)):
        stem, extension, shard_total = index[1] + (index[3] or index[4] or ""), index[2], None
    elif ".onnx" in name and (graph := _ONNX.fullmatch(name)):
        suffix = _ONNX_VARIANT.search(graph[1])
        stem = graph[1][: suffix.start()] if suffix else graph[1]
        return stem, suffix[1].lower() if suffix else "", "onnx", None if graph[2] else 0
    elif is_gguf(name):
        return name, "", "gguf", 0
    elif extension == "xml" and name.startswith("openvino_"):
        return stem, "", extension, 0
    elif extension not in _FORMAT_BY_EXTENSION or name.startswith(".") or _TRAINING_STATE.match(name):
        return None
    elif shard := parse_shard(stem):
        # Some write the extension twice: `model.safetensors-00001-of-00002.safetensors`.
        stem, shard_total = shard.unnumbered.removesuffix(".safetensors"), shard.total
    base, _, variant = stem.rpartition(".")
    if base and (variant in _PRECISIONS or (f"{base}.{extension}" in _ROLE_BY_NAME and variant[:1].isalpha())):
        return base, variant.lower(), extension, shard_total
    return stem, "", extension, shard_total


def _classify(folder: str, stem: str, variant: str, extension: str) -> WeightSet:
    weight_format = _FORMAT_BY_EXTENSION.get(extension, extension)
    parent, _, last = folder.rpartition("/")
    role, component = _ROLE_BY_NAME.get(f"{stem}.{extension}", ""), folder
    if extension in ("bin", "xml") and stem.startswith("openvino_"):
        weight_format = "openvino"
    elif ".mlpackage" in folder or ".mlmodelc" in folder:
        weight_format = "coreml"

    if weight_format in NATIVE_FORMATS:
        if last in _ORIGINAL_FOLDERS:
            role, component = "original", parent
        elif stem.partition(".")[0] == "consolidated":
            role = "original"
    elif not role and (exported := _exported_from(folder, stem, weight_format)) is not None:
        role, component = "export", exported
    return WeightSet(folder, stem, weight_format, variant, role, component)


def _exported_from(folder: str, stem: str, weight_format: str) -> str | None:
    """The folder whose model this is an export of, or None if it may be a helper model in its own right."""
    parts = folder.split("/")
    if weight_format == "coreml":
        return "/".join(parts[: parts.index("coreml")]) if "coreml" in parts else None
    home = [part for part in parts if part.lower() not in _EXPORT_FOLDERS]
    is_export = (
        len(home) < len(parts)
        or weight_format in ("gguf", "tflite")
        or (weight_format == "onnx" and stem in _EXPORTED_GRAPHS)
        or (weight_format == "openvino" and "tokenizer" not in stem)
    )
    if home and weight_format == "gguf" and is_quant_name(home[-1]):
        home.pop()
    elif home and home[-1] in ("vae_decoder", "vae_encoder"):  # diffusers exports its VAE in two halves
        home[-1] = "vae"
    return "/".join(home) if is_export else None

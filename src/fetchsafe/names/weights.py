"""Finds the sets of weight files by their names, and keeps one copy of each.

Only names that a loader defines are taken to mean the same weights. Anything unknown stands alone, and so is kept.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from fetchsafe.core.errors import UsageError
from fetchsafe.core.text import printable
from fetchsafe.core.units import human_size
from fetchsafe.names.quants import is_gguf, is_model_gguf, is_quant_name, quant_sizes, sizes_by_name
from fetchsafe.names.shards import parse_shard

NATIVE_FORMATS = ("safetensors", "pytorch")
"""The formats that others are exported from, the preferred one first."""
WEIGHT_CHOICES = ("auto", "safetensors", "pytorch", "onnx", "gguf")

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
MAIN_ROLES = ("model", "diffusion")
# Two copies differ in size by their precision at most. Beyond that, a shared name is a coincidence.
_TWIN_SIZE_RATIO = 2.2
_EXPORT_SIZE_RATIO = 8
_GRAPH_ONLY_RATIO = 20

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
    """Group a repo's weight files into sets, by their names."""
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


def normal_weights(text: str) -> str:
    choice = text.strip().lower()
    if choice not in WEIGHT_CHOICES:
        raise UsageError(f"'{printable(text)}' is not a choice of --weights", f"use one of {', '.join(WEIGHT_CHOICES)}")
    return choice


def auto_saving(sizes: Mapping[str, int]) -> int:
    """The bytes that `--weights auto` would leave out."""
    # Nothing is dropped without a safetensors file or a loader's own name, which spares most datasets the work.
    if not any(path.endswith(".safetensors") or "_model" in path or ".fp" in path or ".bf" in path for path in sizes):
        return 0
    return sum(sizes[path] for path in redundant_weights(sizes, "auto", None)[0])


def redundant_weights(sizes: Mapping[str, int], weights: str, variant: str | None) -> tuple[set[str], list[str]]:
    """The paths to drop, and warnings. Raises UsageError if the format or the variant is not there."""
    variant = (variant or "").strip().lower()
    sets = find_weight_sets(sizes)
    groups = _group_copies(sets)
    if weights != "auto":
        _require_format(groups, weights)
    kept = [found for group in groups for found in _choose(group, weights, variant)]
    if variant and not any(found.variant == variant for found in kept):
        raise _no_such_variant(sets, variant)
    keep = {path for found in kept for path in found.files} | _borrowed_onnx_data(sets, kept)
    dropped = {path for found in sets for path in found.files} - keep
    return dropped, _warnings(kept, sizes, weights, variant)


def _group_copies(sets: list[WeightSet]) -> list[list[WeightSet]]:
    """Group the sets that hold the same weights in several formats or variants."""
    groups: defaultdict[tuple[str, str, str], list[WeightSet]] = defaultdict(list)
    copies = []
    for found in sets:
        if found.role in ("export", "original"):
            copies.append(found)
        else:
            family = "" if found.format in NATIVE_FORMATS else found.format
            groups[(found.folder, found.role, "") if found.role else (found.folder, family, found.stem)].append(found)
    for found in copies:
        model = groups.get((found.component, "model", "")) or groups.get((found.component, "diffusion", "")) or []
        model_size = max((other.size for other in model if other.role in MAIN_ROLES), default=0)
        if model and (found.format == "onnx" or found.size <= _EXPORT_SIZE_RATIO * model_size):
            model.append(found)
        else:
            family = "" if found.format in NATIVE_FORMATS else found.format
            groups[found.folder, family, found.stem].append(found)
    return list(groups.values())


def _choose(group: list[WeightSet], weights: str, variant: str) -> list[WeightSet]:
    """The sets to keep of one group of copies."""
    if len(group) == 1:
        return group
    if weights == "gguf" and any(found.format == "gguf" and is_model_gguf(found.stem) for found in group):
        return [found for found in group if found.format == "gguf"]
    graphs = [found for found in group if found.format == "onnx" and found.is_complete]
    if graphs and (weights == "onnx" or (variant and len(graphs) == len(group))):
        return _one_variant_of_each_graph(graphs, variant)
    return _choose_for_usual_loader(group, weights, variant)


def _choose_for_usual_loader(group: list[WeightSet], weights: str, variant: str) -> list[WeightSet]:
    """The best safetensors or PyTorch copy, and each set that it may not replace. Without such a copy, every set."""
    is_named_by_loader = any(found.role not in ("", "export", "original") for found in group)
    sound = _sound_native([found for found in group if not (is_named_by_loader and found.role == "original")])
    if not sound:
        return group
    kept = _best_native(sound, weights, variant)
    if weights in NATIVE_FORMATS and not any(found.format == weights for found in kept):
        # The format asked for exists only as a copy that cannot stand in for what the usual loader needs.
        asked = [found for found in group if found.format == weights]
        kept += _best_native(asked, weights, variant)
    if not is_named_by_loader:
        kept += [found for found in group if not any(_similar_size(found, twin) for twin in kept)]
    return kept


def _sound_native(sets: list[WeightSet]) -> list[WeightSet]:
    """The safetensors and PyTorch sets that load, or failing that, those that have all their shards."""
    native = [found for found in sets if found.format in NATIVE_FORMATS]
    return [found for found in native if found.is_loadable] or [found for found in native if found.is_complete]


def _best_native(sets: list[WeightSet], weights: str, variant: str) -> list[WeightSet]:
    """The safetensors or PyTorch sets to keep. The variant decides first, since loaders fall back between formats."""
    kept = []
    for name in _variants_to_keep(sets, variant):
        same = [found for found in sets if found.variant == name]
        best = min((found.format for found in same), key=(weights, *NATIVE_FORMATS).index)
        kept += [found for found in same if found.format == best]
    return kept


def _variants_to_keep(sets: list[WeightSet], variant: str) -> list[str]:
    present = sorted({found.variant for found in sets})
    return [variant] if variant in present else [""] if "" in present else present


def _one_variant_of_each_graph(graphs: list[WeightSet], variant: str) -> list[WeightSet]:
    by_name = defaultdict(list)
    for found in graphs:
        by_name[found.folder, found.stem].append(found)
    return [found for same in by_name.values() for found in same if found.variant in _variants_to_keep(same, variant)]


def _similar_size(one: WeightSet, other: WeightSet) -> bool:
    return max(one.size, other.size) <= _TWIN_SIZE_RATIO * min(one.size, other.size)


def _borrowed_onnx_data(sets: list[WeightSet], kept: list[WeightSet]) -> set[str]:
    """The data files that a kept ONNX graph reads from another variant, being far too small to hold weights."""
    lone = {(one.folder, one.stem): one.size for one in kept if one.format == "onnx" and len(one.files) == 1}
    return {
        path
        for found in sets
        if found.format == "onnx" and (found.folder, found.stem) in lone
        for path, size in found.files.items()
        if not path.endswith(".onnx") and size > _GRAPH_ONLY_RATIO * lone[found.folder, found.stem]
    }


def _total_by(sets: Iterable[tuple[str, WeightSet]]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for name, found in sets:
        totals[name] += found.size
    return totals


def _require_format(groups: list[list[WeightSet]], weights: str) -> None:
    # A lone .bin under an unknown name is as likely a voice or a vocabulary as PyTorch weights.
    formats = _total_by(
        (found.format, found)
        for group in groups
        for found in group
        if found.role or len(group) > 1 or not next(iter(found.files)).endswith(".bin")
    )
    if weights in formats:
        return
    if not formats:
        raise UsageError(f"there are no {weights} weights, nor any others that are recognised", "leave out --weights")
    choice = next((name for name in WEIGHT_CHOICES if name in formats), "auto")
    raise UsageError(f"there are no {weights} weights, only {sizes_by_name(formats)}", f"use --weights {choice}")


def _no_such_variant(sets: list[WeightSet], variant: str) -> UsageError:
    problem = f"the chosen weights have no variant '{printable(variant)}'"
    variants = _total_by((f"{found.variant} in {found.format}", found) for found in sets if found.variant)
    if formats := [found.format for found in sets if found.variant == variant and found.format in WEIGHT_CHOICES]:
        hint = f"use --weights {formats[0]} with it"
    elif any(found.format == "gguf" for found in sets):
        hint = "leave out --variant; a GGUF quant is chosen as REPO:QUANT"
    else:
        hint = "pass one of those to --variant, or leave it out" if variants else "leave out --variant"
    return UsageError(f"{problem}; there is {sizes_by_name(variants) if variants else 'only the default'}", hint)


def _warnings(kept: list[WeightSet], sizes: Mapping[str, int], weights: str, variant: str) -> list[str]:
    warnings = []
    models = [found for found in kept if found.role in MAIN_ROLES]
    if weights != "auto" and (others := [found for found in models if found.format != weights]):
        warnings.append(f"the weights in {_folders(others)} do not come as {weights}, so they are kept")
    if variant and (others := [found for found in models if found.variant != variant]):
        warnings.append(f"there is no {variant} variant in {_folders(others)}, so the weights there are kept")
    quants = quant_sizes({path: size for found in kept if found.format == "gguf" for path, size in found.files.items()})
    if len(quants) > 1:
        warnings.append(f"all {len(quants)} GGUF quants are kept; choose one as REPO:QUANT: {sizes_by_name(quants)}")
    if "model_index.json" in sizes and (warning := _checkpoints_beside_pipeline(kept, models)):
        warnings.append(warning)
    return warnings


def _checkpoints_beside_pipeline(kept: list[WeightSet], models: list[WeightSet]) -> str | None:
    """A warning if single-file checkpoints at the top of a diffusers repo outweigh its largest component."""
    loose = [found for found in kept if not found.folder and not found.role and found.format in NATIVE_FORMATS]
    total = sum(found.size for found in loose)
    if not (loose and any(found.folder for found in models)) or total < max(found.size for found in models):
        return None
    largest = printable(next(iter(max(loose, key=lambda found: found.size).files)))
    return (
        f"{human_size(total)} of single-file checkpoints such as {largest} are kept; "
        "--exclude them if you load the pipeline with from_pretrained"
    )


def _folders(sets: list[WeightSet]) -> str:
    names = sorted({f"{printable(found.folder)}/" if found.folder else "the top folder" for found in sets})
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")

"""Tells what a file is for, and which weights a loader prefers, by names alone."""

import functools
import re
from collections.abc import Callable
from typing import Literal

Role = Literal["weights", "index", "config", "data", "other"]

_WEIGHT_SUFFIXES = frozenset(
    {"bin", "ckpt", "ggml", "gguf", "h5", "keras", "mlmodel", "msgpack", "nemo", "onnx", "onnx_data", "ort", "ot"}
    | {"pb", "pdiparams", "pdparams", "pt", "pt2", "pte", "pth", "ptl", "safetensors", "sft", "tflite"}
)
_DATA_SUFFIXES = frozenset(
    {"arrow", "arrows", "csv", "feather", "gz", "hdf5", "jsonl", "npy", "npz", "parquet", "tar", "tgz", "tsv", "zip"}
)
_DOCUMENT_SUFFIXES = frozenset({"gif", "jpeg", "jpg", "md", "mp4", "pdf", "png", "svg", "webp"})
_CONFIG_NAMES = frozenset(
    {"added_tokens.json", "chat_template.jinja", "chat_template.json", "merges.txt", "model_index.json", "modules.json"}
    | {"normalizer.json", "params.json", "special_tokens_map.json", "tekken.json", "vocab.txt"}
)
_CONFIG = re.compile(
    r"(?:^|[-_.])(?:config|tokenizer|vocab)\.json$|^config_sentence_transformers\.json$|\.onnx\.json$"
    r"|(?:tokenizer|spiece|sentencepiece|spm|bpe)\.model(?:\.v\w{1,4})?$|\.(?:spm|tiktoken)$"
)
_INDEX = re.compile(r"\.index(?:\.[^.]+)?\.json$")
_COMPOUND_WEIGHTS = re.compile(r"\.(?:(?:pth?|ckpt)\.tar|onnx[._]data(?:_\d+)?|gguf\.part\d+of\d+)$")
_TORCH = re.compile(
    r"\.(?:pt[2hl]?|ckpt)(?:\.tar)?$"
    r"|(?:pytorch_model|pytorch_lora|adapter_model|training_args|^optimizer|^scheduler|learned_embeds).{0,80}\.bin$"
)
SHADOWING = "shadowing"
SHADOWING_DETAIL = "not among the repo's files, yet transformers loads it in place of the repo's weights"
_BY_PREFERENCE = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def base_name(name: str) -> str:
    return name.rpartition("/")[2].lower()


def suffix_of(name: str) -> str:
    _, dot, suffix = base_name(name).rpartition(".")
    return suffix if dot else ""


def is_companion(name: str) -> bool:
    """Whether this is a `._NAME`, in which macOS keeps extended attributes on file systems that have none."""
    return base_name(name).startswith("._")


def is_torch_name(name: str) -> bool:
    """Whether this is a name that `torch.save` output goes by. Other `.bin` files are often raw arrays."""
    return _TORCH.search(base_name(name)) is not None


def is_documentation(name: str, repo_type: str) -> bool:
    """Whether a file only describes its repo. In a dataset or a Space, pages and pictures may be the content."""
    is_usual = base_name(name).startswith(("readme", "license", "licence", "notice", ".git"))
    return is_usual or (repo_type == "model" and suffix_of(name) in _DOCUMENT_SUFFIXES)


def is_needed_to_load(name: str) -> bool:
    return role_of(name) in ("weights", "index", "config")


def may_be_loaded(name: str) -> bool:
    """Whether a loader may read it: a model's weights, index, config or script, or a dataset's data."""
    return role_of(name) != "other" or name.endswith(".py")


@functools.lru_cache(maxsize=1024)  # a check asks about each name some twenty times
def role_of(name: str) -> Role:
    base, suffix = base_name(name), suffix_of(name)
    if base.startswith("._") or base == "training_args.bin":
        return "other"
    if suffix in _WEIGHT_SUFFIXES or _COMPOUND_WEIGHTS.search(base):
        return "weights"
    if suffix in _DATA_SUFFIXES:
        return "data"
    if suffix == "json" and _INDEX.search(base):
        return "index"
    return "config" if base in _CONFIG_NAMES or _CONFIG.search(base) else "other"


def loaded_in_place_of(name: str, is_here: Callable[[str], bool]) -> str | None:
    """The file that transformers loads rather than `name`, if one is here."""
    return next(filter(is_here, _rivals(name)[0]), None)


def hidden_by(name: str, is_here: Callable[[str], bool]) -> list[str]:
    """If `name` is the file that gets loaded, those that are passed over for it."""
    return [] if loaded_in_place_of(name, is_here) else list(filter(is_here, _rivals(name)[1]))


def _rivals(name: str) -> tuple[list[str], list[str]]:
    """The names that are tried before this one, and those that are tried after it."""
    folder, slash, base = name.rpartition("/")
    if base not in _BY_PREFERENCE:
        return [], []
    names, rank = [folder + slash + other for other in _BY_PREFERENCE], _BY_PREFERENCE.index(base)
    return names[:rank], names[rank + 1 :]


def is_payload(name: str) -> bool:
    """Whether a file holds weights or data. The others are small, and are what people edit and loaders may skip."""
    return role_of(name) in ("weights", "data")

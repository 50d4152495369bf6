"""Decides whether a stand-in or a run of zeros is damage under a given name."""

from dataclasses import replace

from fetchsafe.core.units import MIB
from fetchsafe.formats import standins
from fetchsafe.formats.base import Problem
from fetchsafe.formats.problems import zeroed
from fetchsafe.formats.reading import HEAD_SIZE, FileBytes, all_zero
from fetchsafe.names.roles import base_name, is_torch_name, role_of, suffix_of

MAX_SCANNED = 4 * MIB
SAMPLES = 64

# Files that open with a header, so can be neither empty nor zero at the start.
_HEADED_SUFFIXES = frozenset(
    {"arrow", "arrows", "feather", "gguf", "gz", "h5", "hdf5", "json", "keras", "msgpack", "nemo", "npz", "onnx", "ot"}
    | {"parquet", "safetensors", "sft", "tar", "tflite", "tgz", "zip"}
)
_TEXT_SUFFIXES = frozenset({"csv", "jinja", "jsonl", "tsv", "txt"})


def blank_problem(file: FileBytes) -> Problem | None:
    """What stands in for the content of a file in which no format was recognised."""
    name, suffix, role = file.name, suffix_of(file.name), role_of(file.name)
    headed = suffix in _HEADED_SUFFIXES or role == "config" or is_torch_name(name)
    if not headed and (role == "other" or suffix in _TEXT_SUFFIXES):
        return None
    standin = standins.identify(file.head, file.size)
    if standin and standin.kind != "empty":
        is_unneeded_json = suffix == "json" and role == "other" and file.head.lstrip().startswith(b"{")
        return None if is_unneeded_json or _may_be_markup(file, standin) else standin
    if standin and suffix in _TEXT_SUFFIXES:
        return None  # a tokenizer without merges
    if standin and suffix == "json" and role == "other":
        return replace(standin, damage=False)
    if not all_zero(file.head):
        return None
    if headed:
        return standin or _all_zeros(file) or zeroed("the start of the file", 0)
    problem = standin or _all_zeros(file)
    return problem and replace(problem, damage=not _may_be_blank(file))


def _may_be_blank(file: FileBytes) -> bool:
    """A raw array can be empty or all zeros. A whole model cannot."""
    base = base_name(file.name)
    if file.size == 0 and base.endswith((".npy", "data")):
        # Exporters leave empty external data beside small ONNX models, which say themselves what they need.
        return base.endswith("data")
    if "openvino" in base and 0 < file.size <= MAX_SCANNED:
        return True
    return not any(word in base for word in ("model", "weights", "ggml"))


def _may_be_markup(file: FileBytes, standin: Problem) -> bool:
    """A vocabulary or a template may open with a tag, but is no whole document."""
    if standin.kind != "web-page" or suffix_of(file.name) not in _TEXT_SUFFIXES:
        return False
    return b"<!doctype" not in file.head.lower() and b"</title>" not in file.head.lower()


def _all_zeros(file: FileBytes) -> Problem | None:
    if file.size <= MAX_SCANNED:
        blocks, detail = file.chunks(0, file.size), "nothing but zeros"
    else:
        last = file.size - HEAD_SIZE
        blocks = (file.read(last * step // SAMPLES, HEAD_SIZE) for step in range(SAMPLES, 0, -1))
        detail = "nothing but zeros wherever it was sampled"
    return Problem("zeroed", detail, offset=0) if all(map(all_zero, blocks)) else None

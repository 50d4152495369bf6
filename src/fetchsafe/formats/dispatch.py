"""Chooses and runs the check for one file."""

from collections.abc import Callable

from fetchsafe.formats import (
    arrow,
    gguf,
    gzip,
    hdf5,
    json_file,
    msgpack,
    npy,
    onnx,
    parquet,
    safetensors,
    sentencepiece,
    shard_index,
    sniff,
    standins,
    tar,
    torch_distcp,
    torch_legacy,
    torch_zip,
)
from fetchsafe.formats.base import Inspection, ReadAt
from fetchsafe.formats.blanks import blank_problem
from fetchsafe.formats.problems import Stop, malformed
from fetchsafe.formats.reading import FileBytes
from fetchsafe.names.pieces import is_named_as_piece, names_its_format
from fetchsafe.names.roles import is_companion, role_of, suffix_of

_CHECKS: dict[str, Callable[[FileBytes, Inspection], None]] = {
    "arrow": arrow.check_file,
    "arrow-stream": arrow.check_stream,
    "gguf": gguf.check,
    "gzip": gzip.check,
    "hdf5": hdf5.check,
    "index": shard_index.check,
    "json": json_file.check,
    "msgpack": msgpack.check,
    "npy": npy.check,
    "onnx": onnx.check,
    "parquet": parquet.check,
    "safetensors": safetensors.check,
    "sentencepiece": sentencepiece.check,
    "tar": tar.check,
    "torch-distcp": torch_distcp.check,
    "torch-legacy": torch_legacy.check,
    "zip": torch_zip.check,
}
# Suffixes whose loaders take one format and no other.
_PROMISED = {"safetensors": "safetensors", "gguf": "gguf", "onnx": "onnx", "parquet": "parquet", "json": "json"}
# Suffixes that people also put on other formats, but not on formless bytes.
_EXPECTED = {"h5": "hdf5", "hdf5": "hdf5", "npz": "zip"}


def inspect(name: str, read_at: ReadAt, size: int, *, deep: bool = False, is_piece: bool = False) -> Inspection:
    """Checks the structure of the file at the repo path `name`. With `deep`, also checks the CRCs that it carries.

    `is_piece` says that its siblings show it to be a piece of a split file, which need not have a whole structure.
    No content makes this raise. Damage comes first among the problems.
    """
    if is_companion(name):
        return Inspection()
    file = FileBytes(name, read_at, size, deep)
    if standins.lfs_pointer(file.head) and (pointer := standins.identify(file.head, size)):
        return Inspection(problems=[pointer])
    suffix = suffix_of(name)
    promised = _PROMISED.get(suffix)
    actual = sniff.by_signature(file.head)
    if actual is None and promised is None and file.head:
        actual = sniff.by_name_and_content(file)
    is_piece = promised is None and (is_piece or is_named_as_piece(name))
    if actual is None and (blank := blank_problem(file)):
        return Inspection(problems=[blank])
    if actual is None and is_piece and names_its_format(name) and (standin := standins.identify(file.head, size)):
        return Inspection(problems=[standin])
    if actual == "zip" and suffix == "distcp":
        actual = "torch-distcp"
    if promised == "json" and role_of(name) == "index":
        promised = "index"
    format_ = promised or actual or _EXPECTED.get(suffix)
    if format_ is None:
        return Inspection()
    found = _run(format_, file)
    if found.problems and found.problems[0].damage:
        if actual not in (None, format_):
            return Inspection(problems=[malformed(f"{actual} data under a .{suffix} name", 0)])
        if is_piece and found.problems[0].kind != "bad-checksum":
            return Inspection()
    return found


def _run(format_: str, file: FileBytes) -> Inspection:
    found = Inspection(format_)
    try:
        _CHECKS[format_](file, found)
    except Stop as stop:
        found.problems.append(stop.problem)
    found.problems.sort(key=lambda problem: (not problem.damage, problem.kind != "too-large"))
    return found

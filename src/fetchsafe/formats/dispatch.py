"""The entry to the format checks: tells a file's format from its name and first bytes, and runs the check for it.

A file of no known format is checked only for being a placeholder: empty, all zeros, a web page or an error message.
"""

from collections.abc import Callable
from dataclasses import replace

from fetchsafe.core.units import MIB
from fetchsafe.formats import (
    arrow,
    gguf,
    gzip,
    hdf5,
    json_file,
    msgpack,
    npy,
    protobuf,
    safetensors,
    standins,
    tar,
    torch,
    zip_archive,
)
from fetchsafe.formats.base import Inspection, Problem, ReadAt
from fetchsafe.formats.reading import HEAD_SIZE, FileBytes, Stop, all_zero, malformed, zeroed
from fetchsafe.names.roles import base_name, is_companion, is_torch_name, role_of, suffix_of
from fetchsafe.names.shards import is_named_as_piece, names_its_format

_MAGICS = {
    zip_archive.LOCAL_MAGIC: "zip",
    zip_archive.END_MAGIC: "zip",
    npy.MAGIC: "npy",
    hdf5.MAGIC: "hdf5",
    arrow.MAGIC + b"\0\0": "arrow",
    gzip.MAGIC: "gzip",
}
_ANY_MAGIC = tuple(_MAGICS)
_LEGACY_BINARY = b"\x8a\x0a" + torch.MAGIC_NUMBER.to_bytes(10, "little")
_LEGACY_TEXT = b"L%dL\n" % torch.MAGIC_NUMBER
_ZIP_SUFFIXES = ("zip", "npz", "keras")
_ARROW_SUFFIXES = ("arrow", "arrows", "feather")
_MSGPACK_MAPS = bytes([*range(0x81, 0x90), 0xDE, 0xDF])
MAX_SCANNED = 4 * MIB
SAMPLES = 64
# These formats open with a header, so a file can neither be empty nor start with zeros.
_HEADED_SUFFIXES = frozenset(
    {"arrow", "arrows", "feather", "gguf", "gz", "h5", "hdf5", "json", "keras", "msgpack", "nemo", "npz", "onnx", "ot"}
    | {"parquet", "safetensors", "sft", "tar", "tflite", "tgz", "zip"}
)
_TEXT_SUFFIXES = frozenset({"csv", "jinja", "jsonl", "tsv", "txt"})
_CHECKS: dict[str, Callable[[FileBytes, Inspection], None]] = {
    "arrow": arrow.check_file,
    "arrow-stream": arrow.check_stream,
    "gguf": gguf.check,
    "gzip": gzip.check,
    "hdf5": hdf5.check,
    "index": json_file.check_shard_index,
    "json": json_file.check,
    "msgpack": msgpack.check,
    "npy": npy.check,
    "onnx": protobuf.check_onnx,
    "parquet": arrow.check_parquet,
    "safetensors": safetensors.check,
    "sentencepiece": protobuf.check_sentencepiece,
    "tar": tar.check,
    "torch-distcp": torch.check_distcp,
    "torch-legacy": torch.check_legacy,
    "zip": torch.check_zip,
}
# Suffixes whose loaders take one format and no other.
_REQUIRED_BY_SUFFIX = {
    "safetensors": "safetensors",
    "gguf": "gguf",
    "onnx": "onnx",
    "parquet": "parquet",
    "json": "json",
}
# Suffixes that people also put on other formats. If no other is detected, the file must be of this one.
_USUAL_BY_SUFFIX = {"h5": "hdf5", "hdf5": "hdf5", "npz": "zip"}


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
    required, detected = _REQUIRED_BY_SUFFIX.get(suffix), _format_by_signature(file.head)
    if detected is None and required is None and file.head:
        detected = _format_without_signature(file)
    is_piece = required is None and (is_piece or is_named_as_piece(name))
    if detected is None and (problem := _placeholder_problem(file) or _piece_problem(file, is_piece)):
        return Inspection(problems=[problem])
    if detected == "zip" and suffix == "distcp":
        detected = "torch-distcp"
    if required == "json" and role_of(name) == "index":
        required = "index"
    format_ = required or detected or _USUAL_BY_SUFFIX.get(suffix)
    return _check_as(format_, file, detected, is_piece) if format_ else Inspection()


def _check_as(format_: str, file: FileBytes, detected: str | None, is_piece: bool) -> Inspection:
    """Run one format's check. `detected` is the format that the content suggests, which may differ."""
    found = Inspection(format_)
    try:
        _CHECKS[format_](file, found)
    except Stop as stop:
        found.problems.append(stop.problem)
    found.problems.sort(key=lambda problem: (not problem.damage, problem.kind != "too-large"))
    if found.problems and found.problems[0].damage:
        if detected not in (None, format_):
            return Inspection(problems=[malformed(f"{detected} data under a .{suffix_of(file.name)} name", 0)])
        if is_piece and found.problems[0].kind != "bad-checksum":
            return Inspection()
    return found


def _format_by_signature(head: bytes) -> str | None:
    # safetensors comes first, since its leading length can spell any short magic.
    if _is_safetensors(head):
        return "safetensors"
    if head.startswith(_ANY_MAGIC):
        return next(format_ for magic, format_ in _MAGICS.items() if head.startswith(magic))
    # A text can start with GGUF or PAR1 too, so the bytes after those must be binary.
    if head.startswith(b"GGUF") and 0 in head[4:8]:
        return "gguf"
    if head.startswith((arrow.PARQUET, arrow.ENCRYPTED_PARQUET)) and (head[4:5] == b"\x15" or 0 in head[4:8]):
        return "parquet"
    if (head.startswith(b"\x80") and _LEGACY_BINARY in head[:24]) or head.startswith(_LEGACY_TEXT):
        return "torch-legacy"
    if head[257:263] in (b"ustar\0", b"ustar ") and 0 in head[:257]:
        return "tar"
    return None


def _is_safetensors(head: bytes) -> bool:
    return (
        head[4:8] == bytes(4)
        and int.from_bytes(head[:4], "little") <= safetensors.MAX_HEADER
        and head[8:].lstrip().startswith(b"{")
        and (b'"data_offsets"' in head or b'"__metadata__"' in head)
    )


def _format_without_signature(file: FileBytes) -> str | None:
    """The format of a file with no signature at its start: it needs none, has it elsewhere, or is cut inside it."""
    head, suffix = file.head, suffix_of(file.name)
    if suffix in ("h5", "hdf5", "mat", "nc") and hdf5.find_superblock(file) is not None:
        return "hdf5"
    if format_ := _arrow_format(file, suffix):
        return format_
    if suffix == "npy" and npy.MAGIC.startswith(head):
        return "npy"
    if suffix == "msgpack" and head[0] in _MSGPACK_MAPS:
        return "msgpack"
    if suffix == "tar" and len(head) >= 512 and tar.has_valid_checksum(head[:512]):
        return "tar"
    if (suffix == "spm" or ".model" in base_name(file.name)) and _is_sentencepiece(head):
        return "sentencepiece"
    if is_torch_name(file.name) and _is_cut_legacy_magic(head):
        return "torch-legacy"
    if (suffix in _ZIP_SUFFIXES or is_torch_name(file.name)) and _is_displaced_zip(file):
        return "zip"
    return None


def _arrow_format(file: FileBytes, suffix: str) -> str | None:
    if suffix in (*_ARROW_SUFFIXES, "stream", "ipc") and arrow.opens_with_schema(file):
        return "arrow-stream"
    if suffix not in _ARROW_SUFFIXES:
        return None
    if arrow.CONTINUATION.startswith(file.head[:4]):
        return "arrow-stream"
    return "arrow" if (arrow.MAGIC + b"\0\0").startswith(file.head) else None


def _is_sentencepiece(head: bytes) -> bool:
    """Whether the file opens with a vocabulary piece: a tag and a length, the same for its text, then a score's tag."""
    return len(head) > 4 and head[0] == head[2] == 0x0A and head[4 + head[3] :][:1] in (b"\x15", b"\x18")


def _is_cut_legacy_magic(head: bytes) -> bool:
    return (b"\x80\x02" + _LEGACY_BINARY).startswith(head)


def _is_displaced_zip(file: FileBytes) -> bool:
    """Whether the file is a zip that has other bytes in front, or is cut inside its magic."""
    if zip_archive.LOCAL_MAGIC.startswith(file.head):
        return True
    # Pickles hold arbitrary bytes, and a zip can be among them.
    return not file.head.startswith(b"\x80") and zip_archive.ends_like_a_zip(file)


def _placeholder_problem(file: FileBytes) -> Problem | None:
    """For a file of no recognised format: the problem, if it is empty, zeros, a web page or an error message."""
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


def _piece_problem(file: FileBytes, is_piece: bool) -> Problem | None:
    """A piece of a split file may hold any bytes, but not a web page or an error message in their place."""
    return standins.identify(file.head, file.size) if is_piece and names_its_format(file.name) else None


def _may_be_blank(file: FileBytes) -> bool:
    """Whether a healthy file of this name could be empty or all zeros. A raw array can, and a whole model cannot."""
    base = base_name(file.name)
    if file.size == 0 and base.endswith((".npy", "data")):
        # Exporters leave an empty data file beside a small ONNX model. The model's check says what size is needed.
        return base.endswith("data")
    if "openvino" in base and 0 < file.size <= MAX_SCANNED:
        return True
    return not any(word in base for word in ("model", "weights", "ggml"))


def _may_be_markup(file: FileBytes, standin: Problem) -> bool:
    """Whether what looks like a web page may be a vocabulary or a template that merely opens with a tag."""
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

"""The errors that loaders are known to give, and how to find them in a log.

A known error explains a verdict and never decides one: only the files do.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

from fetchsafe.names.roles import base_name, is_needed_to_load, role_of, suffix_of

OTHER_COPY = (
    "These bytes cannot have given that error: the program read another copy, such as another node's, "
    "or this one has changed since."
)


def is_blob_name(name: str) -> bool:
    """Whether a file is named like one of Ollama's blobs, which include its GGUF weights."""
    return re.fullmatch(r"sha256-[0-9a-f]{64}", base_name(name)) is not None


def _is_checkpoint(name: str) -> bool:
    return suffix_of(name) in ("bin", "ckpt", "pt", "pth", "pt2", "ptl", "tar", "npz", "zip", "keras", "nemo")


FILE_KINDS: dict[str, Callable[[str], bool]] = {
    "safetensors": lambda name: suffix_of(name) in ("safetensors", "sft"),
    "torch": _is_checkpoint,
    "gguf": lambda name: suffix_of(name) in ("gguf", "ggml") or is_blob_name(name),
    "weights": lambda name: role_of(name) == "weights" or is_blob_name(name),
    "json": lambda name: suffix_of(name) == "json" and is_needed_to_load(name),
    "parquet": lambda name: suffix_of(name) == "parquet",
    "sentencepiece": lambda name: (
        role_of(name) == "config" and (".model" in base_name(name) or suffix_of(name) == "spm")
    ),
    "ctranslate2": lambda name: base_name(name) == "model.bin",
}
"""For each kind of reader, the names of the files that it is given."""


@dataclass(frozen=True)
class KnownError:
    """An error that loaders give: how to recognise it, and what it means."""

    name: str
    meaning: str
    when_intact: str
    """The advice if the files are intact and show no other cause."""
    phrases: tuple[str, ...]
    """Any of these identifies the error. Case and white space are ignored, since consoles wrap lines anywhere."""
    near: tuple[str, ...] = ()
    """If given, one of these must stand close to the phrase."""
    unless: tuple[str, ...] = ()
    """A phrase does not count where one of these follows it directly."""
    is_vague: bool = False
    """The error often only wraps a more specific one, so it is listed after the others."""
    usually: str = ""
    """A guess at the cause, for when no file could be looked at."""
    reads: str | None = None
    """The key in `FILE_KINDS` of the file that was being read."""
    damage_kinds: tuple[str, ...] = ()
    """The kinds of damage that give this error. Without any, all kinds may."""
    blames_files: bool = False
    """For an error that points at a download although it does not come from reading one kind of file."""
    is_about_absence: bool = False
    """For an error that a file's absence gives."""

    @property
    def is_about_files(self) -> bool:
        return self.blames_files or self.reads is not None

    def may_be_about(self, name: str) -> bool:
        return FILE_KINDS[self.reads](name) if self.reads else is_needed_to_load(name)

    def may_come_from(self, name: str, damage: str) -> bool:
        return (
            self.is_about_files and self.may_be_about(name) and (not self.damage_kinds or damage in self.damage_kinds)
        )


_TORCH_LOAD = ("unpickl", "torch.load", "serialization.py")
_CUT = ("truncated", "unfinished")
_STAND_INS = ("lfs-pointer", "web-page", "error-body")

# The errors that a loader gives when it cannot make sense of a file's bytes.
READ_ERRORS = (
    KnownError(
        "safetensors-length",
        "A safetensors file is not as long as its header says.",
        OTHER_COPY,
        ("MetadataIncompleteBuffer", "incomplete metadata, file not fully covered"),
        usually="Usually the download was cut short.",
        reads="safetensors",
        damage_kinds=(*_CUT, "surplus", "malformed"),
    ),
    KnownError(
        "safetensors-not-safetensors",
        "The file does not begin like safetensors.",
        "The loader read another file, such as a PyTorch checkpoint or a macOS ._ companion.",
        ("HeaderTooLarge", "header: header too large"),
        usually="Usually it is a Git LFS pointer, a web page or an error message.",
        reads="safetensors",
        damage_kinds=(*_STAND_INS, "malformed"),
    ),
    KnownError(
        "safetensors-empty",
        "A safetensors file is empty or shorter than 8 bytes.",
        OTHER_COPY,
        ("HeaderTooSmall", "header: header too small"),
        reads="safetensors",
        damage_kinds=("empty", "truncated"),
    ),
    KnownError(
        "safetensors-cut-header",
        "A safetensors file ends inside its header, or is still compressed.",
        OTHER_COPY,
        ("InvalidHeaderLength",),  # the newer wording differs only in case and spaces
        reads="safetensors",
        damage_kinds=(*_CUT, "malformed"),
    ),
    KnownError(
        "safetensors-zero-header",
        "A safetensors file begins with zeros, so its header is empty.",
        OTHER_COPY,
        ("invalid JSON in header: EOF while parsing a value at line 1 column 0",),
        usually="Usually the file was allocated, and a download or a copy never filled it.",
        reads="safetensors",
        damage_kinds=("zeroed", "malformed", "unfinished"),
    ),
    KnownError(
        "safetensors-header-json",
        "A safetensors header cannot be parsed.",
        OTHER_COPY,
        ("InvalidHeaderDeserialization", "invalid JSON in header", "InvalidHeaderStart"),
        unless=("EOF while parsing a value at line 1 column 0",),
        usually="Usually part of the file is zeros that a download never filled.",
        reads="safetensors",
        damage_kinds=("zeroed", "malformed"),
    ),
    KnownError(
        "safetensors-header-bytes",
        "A safetensors header holds bytes that are not text.",
        OTHER_COPY,
        ("header: InvalidHeader", "invalid UTF-8 in header"),
        unless=("Length", "Deserialization", "Start"),
        reads="safetensors",
        damage_kinds=("zeroed", "malformed"),
    ),
    KnownError(
        "safetensors-offsets",
        "The offsets or shapes in a safetensors header do not add up.",
        OTHER_COPY,
        ("InvalidOffset(", "invalid offset for tensor", "TensorInvalidInfo", "invalid shape, data type, or offset"),
        reads="safetensors",
        damage_kinds=("malformed",),
    ),
    KnownError(
        "zip-cut",
        "A PyTorch checkpoint has lost the zip directory at its end.",
        OTHER_COPY,
        ("failed finding central directory", "File is not a zip file"),
        usually="Usually the download was cut short.",
        reads="torch",
        damage_kinds=(*_CUT, *_STAND_INS, "empty", "zeroed", "malformed"),
    ),
    KnownError(
        "torch-invalid-argument",
        "torch.load says this of a checkpoint that is cut near its start.",
        "The message is a general one from the operating system: look at the path and the file system.",
        ("[Errno 22] Invalid argument",),
        near=_TORCH_LOAD,
        reads="torch",
        damage_kinds=_CUT,
    ),
    KnownError(
        "zip-corrupt",
        "The entries of a PyTorch checkpoint are zeroed or shifted, as after a badly resumed download.",
        OTHER_COPY,
        ("invalid header or archive is corrupted", "Bad CRC-32 for file", "Bad magic number for file header"),
        reads="torch",
    ),
    KnownError(
        "zip-record-missing",
        "The loader asked a PyTorch checkpoint for a record that it could not find under that name.",
        "The loader probably assumes another root folder in the zip, such as archive/. Update it, or use safetensors.",
        ("There is no item named", "failed locating file"),
        reads="torch",
    ),
    KnownError(
        "lfs-pointer",
        "The file is a Git LFS pointer, not the weights. Turning off weights_only does not help.",
        OTHER_COPY,
        ("invalid load key, 'v'", "Unsupported operand 118", "invalid magic characters 'vers'"),
        reads="weights",
        damage_kinds=("lfs-pointer",),
    ),
    KnownError(
        "web-page",
        "A web page or a server's error message was saved in place of the weights.",
        OTHER_COPY,
        (
            "invalid load key, '<'",
            "Unsupported operand 60",
            "invalid magic characters '<",
            "invalid magic characters 'Inte'",
        ),
        reads="weights",
        damage_kinds=("web-page", "error-body"),
    ),
    KnownError(
        "not-a-pickle",
        "The file is not a PyTorch checkpoint.",
        "torch.load was given another file than these.",
        ("invalid load key,", "Unsupported operand"),
        unless=("'v'", "'<'", "118", "60", "type"),
        is_vague=True,
        usually="Usually it is an error message, a web page or still compressed.",
        reads="torch",
    ),
    KnownError(
        "torch-empty",
        "A PyTorch checkpoint is empty.",
        OTHER_COPY,
        ("Ran out of input", "EOFError"),
        near=(*_TORCH_LOAD, "Ran out of input"),
        unless=(": EOF when reading",),
        reads="torch",
        damage_kinds=("empty", "truncated"),
    ),
    KnownError(
        "torch-legacy-cut",
        "A checkpoint in PyTorch's old format ends early.",
        OTHER_COPY,
        ("unexpected EOF, expected", "pickle data was truncated"),
        reads="torch",
        damage_kinds=_CUT,
    ),
    KnownError(
        "torch-zeros",
        "PyTorch took the file for a tar archive, which is how a file of nothing but zeros looks.",
        "It may really be a checkpoint in PyTorch's oldest, tar format.",
        ("filename 'storages' not found", "legacy .tar format"),
        reads="torch",
        damage_kinds=("zeroed", "unfinished"),
    ),
    KnownError(
        "gguf-magic",
        "The file does not begin like GGUF.",
        "The loader was given something else than these files, such as their folder.",
        ("invalid magic characters", "invalid magic number", "GGUF magic invalid", "invalid file magic"),
        unless=("'<", "'Inte'", "'vers'"),
        usually="Usually it is empty, zeros or an error page.",
        reads="gguf",
    ),
    KnownError(
        "gguf-cut",
        "A GGUF file ends before its tensors do.",
        "Look at the file system, NFS above all, and check that the loader is a 64-bit build.",
        ("data is not within the file bounds",),
        usually="Usually the download was cut short.",
        reads="gguf",
        damage_kinds=_CUT,
    ),
    KnownError(
        "gguf-reader-cut",
        "Python's GGUF reader ran out of bytes: the file is empty or cut short.",
        "Upgrade the gguf package, and check that the program reads this copy of the model.",
        ("cannot reshape array", "index 0 is out of bounds", "cannot mmap an empty file", "When changing to a larger"),
        near=("gguf", "cannot mmap an empty file"),
        reads="gguf",
        damage_kinds=(*_CUT, "empty"),
    ),
    KnownError(
        "index-json",
        "Loading stopped while reading the index that maps tensors to shards.",
        "Check that the program reads this copy of the index, and that it reads it as UTF-8.",
        ("json.load", "json/decoder.py", "json\\decoder.py", "JSONDecodeError"),
        near=("weight_map", "get_checkpoint_shard_files", ".index.json", "index_file", "index_path"),
        usually="Usually that small file is cut short.",
        reads="json",
    ),
    KnownError(
        "json",
        "Something that should be JSON is not.",
        "The JSON may come from elsewhere, such as a server's reply or the program's own settings.",
        ("JSONDecodeError", "is not a valid JSON file", "json/decoder.py", "json\\decoder.py"),
        usually="In a model, that is usually a cut or empty config, index or tokenizer.",
        reads="json",
    ),
    KnownError(
        "tokenizer-json",
        "The tokenizers library could not parse a tokenizer's JSON.",
        OTHER_COPY,
        ("EOF while parsing a", "expected value at line 1 column 1"),
        near=("tokeniz",),
        usually="Usually tokenizer.json is cut short, or is a Git LFS pointer.",
        reads="json",
    ),
    KnownError(
        "parquet-footer",
        "A Parquet file does not end with its footer.",
        OTHER_COPY,
        ("Parquet magic bytes not found", "Parquet file size is", "must end with PAR1", "Corrupt footer"),
        usually="Usually it is cut short, or is a Git LFS pointer.",
        reads="parquet",
    ),
    KnownError(
        "gguf-split-unreadable",
        "llama.cpp could not read one of a model's splits.",
        "Check that the program reads this copy, and that it may read every split.",
        ("failed to load GGUF split from",),
        usually="Usually only the first split was downloaded.",
        reads="gguf",
    ),
    KnownError(
        "gguf-split-name",
        "The file is one split of a model, and its name does not lead llama.cpp to the others.",
        "Load the split whose name ends in -00001-of-….gguf, with the others beside it.",
        ("invalid split file", "illegal split file"),
        usually="Usually the splits were renamed, or joined with cat.",
        reads="gguf",
        damage_kinds=("broken-set",),
    ),
    KnownError(
        "sentencepiece-model",
        "SentencePiece could not parse a tokenizer's model file.",
        "Check that the program reads this copy, and that the tokenizer is one for SentencePiece.",
        ("could not parse ModelProto", "model_proto->ParseFromArray", "message with type 'sentencepiece.ModelProto'"),
        usually="Usually it is cut short, or is a Git LFS pointer.",
        reads="sentencepiece",
    ),
    KnownError(
        "ctranslate2-cut",
        "A CTranslate2 model.bin ends before its weights do.",
        OTHER_COPY,
        ("is incomplete: failed to read a",),
        usually="Usually the download was cut short.",
        reads="ctranslate2",
    ),
)


# The errors that are not about one file's bytes: absent files, versions, memory and the GPU.
OTHER_ERRORS = (
    KnownError(
        "download-size",
        "A download ended with another size than the server had announced.",
        "A mirror or a proxy announced a wrong size, or a later attempt succeeded.",
        ("Consistency check failed: file should be of size",),
        blames_files=True,
    ),
    KnownError(
        "empty-digest",
        "The digest beginning e3b0c442 is that of no bytes at all: the file was empty when it was hashed.",
        OTHER_COPY,
        ("e3b0c442",),
        near=("mismatch", "expected", "actual", "integrity"),
        blames_files=True,
    ),
    KnownError(
        "newer-quant",
        "The loader is older than this file's quant type or architecture.",
        "Upgrade llama.cpp or the program that embeds it, or take another quant.",
        ("invalid ggml type", "unknown model architecture"),
        unless=("'clip'",),
    ),
    KnownError(
        "projector-as-model",
        "llama.cpp was given a multimodal projector in place of a model.",
        "Give the language model after --model, and the projector after --mmproj.",
        ("unknown model architecture: 'clip'", "CLIP cannot be used as main model"),
    ),
    KnownError(
        "onnx-external-data",
        "ONNX refuses external data that is a link, or that lies outside the model's folder.",
        "Check that the program reads this copy, and that the data files lie beside the model.",
        ("escapes model directory", "External data path validation failed", "but it is a symbolic link"),
    ),
    KnownError(
        "no-chat-template",
        "The tokenizer has no chat template. That is kept in chat_template.jinja or in tokenizer_config.json.",
        "Upgrade transformers if the model has a chat_template.jinja. A base model has no template: pass your own.",
        ("tokenizer.chat_template is not set", "does not have a chat template", "must provide a chat template"),
        is_about_absence=True,
    ),
    KnownError(
        "tensor-count",
        "The loader expects other tensors than the file has. Usually the loader is too old.",
        "Upgrade the loader. If that does not help, the model was converted wrongly.",
        ("wrong number of tensors",),
    ),
    KnownError(
        "mmap-unsupported",
        "The file system cannot map files into memory.",
        "Copy the model to a local disk, or load it without mmap.",
        ("No such device (os error 19)",),
    ),
    KnownError(
        "memory",
        "The machine ran out of memory or of paging file.",
        "Free some memory, enlarge the swap or paging file, or load a smaller quant.",
        (
            "unable to mmap",
            "Cannot allocate memory",
            "can't allocate memory",
            "os error 1455",
            "WinError 1455",
            "paging file is too small",
            "页面文件太小",
            "std::bad_alloc",
            "DefaultCPUAllocator: not enough memory",
        ),
    ),
    KnownError(
        "python-memory",
        "Python could not get memory. After another error, this is often only a side effect of that one.",
        "Look at any earlier error first, then at the free memory.",
        ("MemoryError",),
        unless=(": CUDA", ": HIP"),
        is_vague=True,
    ),
    KnownError(
        "gpu-memory",
        "The GPU ran out of memory.",
        "See what else uses the GPU, and try a smaller batch, context or quant.",
        ("CUDA out of memory", "CUDA error: out of memory", "HIP out of memory", "MPS backend out of memory"),
    ),
    KnownError(
        "cublas",
        "cuBLAS could not start. Usually GPU memory is full, or the driver does not suit the CUDA libraries.",
        "Look at free GPU memory and the driver's version with nvidia-smi.",
        ("CUBLAS_STATUS_NOT_INITIALIZED", "CUBLAS_STATUS_ALLOC_FAILED"),
    ),
    KnownError(
        "non-contiguous",
        "The error is in the code that saves: safetensors writes only contiguous tensors.",
        "Call .contiguous() on each tensor in the code that saves.",
        ("trying to save a non contiguous tensor",),
    ),
    KnownError(
        "weights-only",
        "The checkpoint holds Python objects, which torch.load refuses by default because they can run code.",
        "Use a safetensors copy, or allow those classes if you trust the source.",
        ("Unsupported global", "Unsupported class"),
    ),
    KnownError(
        "tokenizer-version",
        "tokenizer.json was usually written by a newer tokenizers library than the one installed.",
        "Upgrade tokenizers and transformers.",
        ("did not match any variant of untagged enum",),
    ),
    KnownError(
        "not-in-cache",
        "The Hub could not be used, and the file was not found in the cache.",
        "Check the cache folder and the revision that the program uses, and any proxy or mirror in between.",
        ("LocalEntryNotFoundError", "couldn't find them in the cached files", "couldn't find it in the cached files"),
        is_about_absence=True,
    ),
    KnownError(
        "file-not-found",
        "The loader did not find the file that it looks for. It may be absent, or a link that points nowhere.",
        "Check the format, variant and subfolder that the loader asks for, and for a download still running.",
        ("does not appear to have a file named", "does not appear to have files named", "no file named"),
        is_vague=True,
        is_about_absence=True,
    ),
    KnownError(
        "no-model-type",
        "transformers found no config.json in the folder, or one that names no model type.",
        "Check that the path is the model's own folder, and that the model is one for transformers.",
        ("Unrecognized model in",),
        near=("model_type",),
        is_vague=True,
        is_about_absence=True,
    ),
    KnownError(
        "shard-not-found",
        "A shard that the index lists is not there.",
        OTHER_COPY,
        ("No such file or directory", "[Errno 2] No such file", "FileNotFoundError: [Errno 2]"),
        near=("-of-0",),
        is_vague=True,
        blames_files=True,
        usually="Usually the download did not finish.",
    ),
    KnownError(
        "no-such-file",
        "The program tried to open a file that is not there, or a link that points nowhere.",
        "Check the path in the error, and the folder that the program was started in.",
        ("[Errno 2] No such file", "FileNotFoundError: [Errno 2]", "[WinError 2]", "[WinError 3]"),
        is_vague=True,
    ),
    KnownError(
        "no-such-model-file",
        "The loader tried to open a file of the model that is not there, or a link that points nowhere.",
        "Check the path in the error.",
        ("FileNotFoundError: No such file or directory",),
        near=("model.safetensors", "config.json"),
        is_vague=True,
        is_about_absence=True,
    ),
    KnownError(
        "foreign-symlink",
        "Windows refuses to follow a link, usually one that Linux made on a network drive.",
        "Fetch the model into a plain folder with --local-dir.",
        ("WinError 1463",),
    ),
    KnownError(
        "vllm-no-config",
        "vLLM found no config.json or params.json under the name that it was given.",
        "Check the id or the path as the server sees it. A GGUF model is named by its file, not its folder.",
        ("Invalid repository ID or local directory specified",),
        is_vague=True,
        is_about_absence=True,
    ),
)


KNOWN_ERRORS = (*READ_ERRORS, *OTHER_ERRORS)

_MOST_OCCURRENCES = 500
_NEARBY_BYTES = 1500
# Quotes and backslashes vary with how often a message went through repr() or JSON, and colons between versions.
_IGNORED = b" \t\r\n\\\"':"


def squeezed(text: str) -> bytes:
    """The text in lower case, without the characters that vary between two printings of one message."""
    return text.encode("utf-8", "replace").translate(None, _IGNORED).lower()


def find_known_errors(log: bytes) -> list[KnownError]:
    """The errors in a `squeezed` log. Python prints the root cause of a chain first, so the log's order is kept."""
    positions = {error: _first_position(error, log) for error in KNOWN_ERRORS}
    found = [error for error in KNOWN_ERRORS if positions[error] >= 0]
    return sorted(found, key=lambda error: (error.is_vague, positions[error]))


def _first_position(error: KnownError, log: bytes) -> int:
    near, unless = [squeezed(text) for text in error.near], tuple(map(squeezed, error.unless))
    positions = []
    for phrase in map(squeezed, error.phrases):
        end = 0
        for _ in range(_MOST_OCCURRENCES):
            start = log.find(phrase, end)
            if start < 0:
                break
            end = start + len(phrase)
            nearby = log[max(0, start - _NEARBY_BYTES) : end + _NEARBY_BYTES]
            if not log.startswith(unless, end) and (not near or any(text in nearby for text in near)):
                positions.append(start)
                break
    return min(positions, default=-1)

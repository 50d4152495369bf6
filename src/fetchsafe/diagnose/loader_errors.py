"""What loaders' errors usually mean. An entry explains a verdict and never decides one: only the files do."""

from dataclasses import dataclass


@dataclass(frozen=True)
class KnownError:
    name: str
    meaning: str
    when_intact: str
    blames_files: bool
    phrases: tuple[str, ...] = ()
    """Any of these identifies the error. Case and white space are ignored, since consoles wrap lines anywhere."""
    near: tuple[str, ...] = ()
    """If given, one of these must stand close to the phrase."""
    unless: tuple[str, ...] = ()
    """A phrase does not count where one of these follows it directly."""
    is_vague: bool = False
    """Often only the wrapping of a more telling error."""


_OTHER_COPY = "Check that the program reads this copy of the model and not another."
_BAD_WRITER = "The file was probably written this way; report it to the repo's authors."
_TORCH_LOAD = ("unpickl", "torch.load", "serialization.py")

KNOWN_ERRORS = (
    KnownError(
        "safetensors-length",
        "A safetensors file is not as long as its header says. Usually the download was cut short.",
        "The published file may have bytes after its last tensor, which the loader refuses. " + _OTHER_COPY,
        True,
        ("MetadataIncompleteBuffer", "incomplete metadata, file not fully covered"),
    ),
    KnownError(
        "safetensors-not-safetensors",
        "The file does not begin like safetensors. Usually it is a Git LFS pointer, a web page or an error message.",
        "The loader may have been given a PyTorch file or a macOS ._ companion, or the header is really over 100 MB.",
        True,
        ("HeaderTooLarge", "header: header too large"),
    ),
    KnownError(
        "safetensors-empty",
        "A safetensors file is empty or shorter than 8 bytes.",
        _OTHER_COPY,
        True,
        ("HeaderTooSmall", "header: header too small"),
    ),
    KnownError(
        "safetensors-cut-header",
        "A safetensors file ends inside its header, or is still compressed.",
        _OTHER_COPY,
        True,
        ("InvalidHeaderLength",),  # the newer wording differs only in case and spaces
    ),
    KnownError(
        "safetensors-header-json",
        "A safetensors header cannot be parsed. Usually part of the file is zeros that a download never filled.",
        "Upgrade safetensors: an old version says this of a newer data type. Otherwise the header was written wrongly.",
        True,
        ("InvalidHeaderDeserialization", "invalid JSON in header", "InvalidHeaderStart"),
    ),
    KnownError(
        "safetensors-header-bytes",
        "A safetensors header holds bytes that are not text.",
        _OTHER_COPY,
        True,
        ("header: InvalidHeader", "invalid UTF-8 in header"),
        unless=("Length", "Deserialization", "Start"),
    ),
    KnownError(
        "safetensors-offsets",
        "The offsets or shapes in a safetensors header do not add up.",
        _BAD_WRITER,
        True,
        ("InvalidOffset(", "invalid offset for tensor", "TensorInvalidInfo", "invalid shape, data type, or offset"),
    ),
    KnownError(
        "zip-cut",
        "A PyTorch checkpoint has lost the zip directory at its end. Usually the download was cut short.",
        "The published file may be broken itself. " + _OTHER_COPY,
        True,
        ("failed finding central directory", "File is not a zip file"),
    ),
    KnownError(
        "torch-invalid-argument",
        "torch.load says this of a checkpoint that is cut near its start.",
        "The message is a general one from the operating system: look at the path and the file system.",
        True,
        ("[Errno 22] Invalid argument",),
        near=_TORCH_LOAD,
    ),
    KnownError(
        "zip-corrupt",
        "The entries of a PyTorch checkpoint are zeroed or shifted, as after a badly resumed download.",
        _OTHER_COPY,
        True,
        ("invalid header or archive is corrupted", "Bad CRC-32 for file", "Bad magic number for file header"),
    ),
    KnownError(
        "zip-record-missing",
        "The loader asked a PyTorch checkpoint for a record that it could not find under that name.",
        "The loader probably assumes another root folder in the zip, such as archive/. Update it, or use safetensors.",
        True,
        ("There is no item named", "failed locating file"),
    ),
    KnownError(
        "lfs-pointer",
        "The file is a Git LFS pointer, not the weights. Turning off weights_only does not help.",
        _OTHER_COPY,
        True,
        ("invalid load key, 'v'", "Unsupported operand 118", "invalid magic characters 'vers'"),
    ),
    KnownError(
        "web-page",
        "A web page or a server's error message was saved in place of the weights.",
        _OTHER_COPY,
        True,
        (
            "invalid load key, '<'",
            "Unsupported operand 60",
            "invalid magic characters '<",
            "invalid magic characters 'Inte'",
        ),
    ),
    KnownError(
        "not-a-pickle",
        "The file is not a PyTorch checkpoint. Usually it is an error message, a web page or still compressed.",
        "torch.load may have been given a file of another format, such as safetensors.",
        True,
        ("invalid load key,", "Unsupported operand"),
        unless=("'v'", "'<'", "118", "60", "type"),
        is_vague=True,
    ),
    KnownError(
        "torch-empty",
        "A PyTorch checkpoint is empty.",
        _OTHER_COPY,
        True,
        ("Ran out of input", "EOFError"),
        near=(*_TORCH_LOAD, "Ran out of input"),
        unless=(": EOF when reading",),
    ),
    KnownError(
        "torch-legacy-cut",
        "A checkpoint in PyTorch's old format ends early.",
        _OTHER_COPY,
        True,
        ("unexpected EOF, expected", "pickle data was truncated"),
    ),
    KnownError(
        "torch-zeros",
        "PyTorch took the file for a tar archive, which is how a file of nothing but zeros looks.",
        "It may really be a checkpoint in PyTorch's oldest, tar format.",
        True,
        ("filename 'storages' not found", "legacy .tar format"),
    ),
    KnownError(
        "gguf-magic",
        "The file does not begin like GGUF. Usually it is empty, zeros or an error page.",
        "The loader may have been given a folder, a wrong path or a file of another format.",
        True,
        ("invalid magic characters", "invalid magic number", "GGUF magic invalid", "invalid file magic"),
        unless=("'<", "'Inte'", "'vers'"),
    ),
    KnownError(
        "gguf-cut",
        "A GGUF file ends before its tensors do. Usually the download was cut short.",
        "Look at the file system, NFS above all, and check that the loader is a 64-bit build.",
        True,
        ("data is not within the file bounds",),
    ),
    KnownError(
        "gguf-reader-cut",
        "Python's GGUF reader ran out of bytes: the file is empty or cut short.",
        "Upgrade the gguf package. " + _OTHER_COPY,
        True,
        ("cannot reshape array", "index 0 is out of bounds", "cannot mmap an empty file", "When changing to a larger"),
        near=("gguf", "cannot mmap an empty file"),
    ),
    KnownError(
        "download-size",
        "A download ended with another size than the server had announced.",
        "A mirror or a proxy announced a wrong size, or a later attempt succeeded.",
        True,
        ("Consistency check failed: file should be of size",),
    ),
    KnownError(
        "empty-digest",
        "The digest beginning e3b0c442 is that of no bytes at all: the file was empty when it was hashed.",
        _OTHER_COPY,
        True,
        ("e3b0c442",),
        near=("mismatch", "expected", "actual", "integrity"),
    ),
    KnownError(
        "index-json",
        "Loading stopped while reading the index that maps tensors to shards. Usually that small file is cut short.",
        "Check that the program reads this copy of the index, and that it reads it as UTF-8.",
        True,
        ("json.load", "json/decoder.py", "json\\decoder.py", "JSONDecodeError"),
        near=("weight_map", "get_checkpoint_shard_files", ".index.json", "index_file", "index_path"),
    ),
    KnownError(
        "json",
        "Something that should be JSON is not. In a model, that is usually a cut or empty config, index or tokenizer.",
        "The JSON may come from elsewhere, such as a server's reply or the program's own settings.",
        True,
        ("JSONDecodeError", "is not a valid JSON file", "json/decoder.py", "json\\decoder.py"),
    ),
    KnownError(
        "newer-quant",
        "The loader is older than this file's quant type or architecture.",
        "Upgrade llama.cpp or the program that embeds it, or take another quant.",
        False,
        ("invalid ggml type", "unknown model architecture"),
    ),
    KnownError(
        "tensor-count",
        "The loader expects other tensors than the file has. Usually the loader is too old.",
        "Upgrade the loader. If that does not help, the model was converted wrongly.",
        False,
        ("wrong number of tensors",),
    ),
    KnownError(
        "mmap-unsupported",
        "The file system cannot map files into memory.",
        "Copy the model to a local disk, or load it without mmap.",
        False,
        ("No such device (os error 19)",),
    ),
    KnownError(
        "memory",
        "The machine ran out of memory or of paging file.",
        "Free some memory, enlarge the swap or paging file, or load a smaller quant.",
        False,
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
        False,
        ("MemoryError",),
        unless=(": CUDA", ": HIP"),
        is_vague=True,
    ),
    KnownError(
        "gpu-memory",
        "The GPU ran out of memory.",
        "See what else uses the GPU, and try a smaller batch, context or quant.",
        False,
        ("CUDA out of memory", "CUDA error: out of memory", "HIP out of memory", "MPS backend out of memory"),
    ),
    KnownError(
        "cublas",
        "cuBLAS could not start. Usually GPU memory is full, or the driver does not suit the CUDA libraries.",
        "Look at free GPU memory and the driver's version with nvidia-smi.",
        False,
        ("CUBLAS_STATUS_NOT_INITIALIZED", "CUBLAS_STATUS_ALLOC_FAILED"),
    ),
    KnownError(
        "non-contiguous",
        "The error is in the code that saves: safetensors writes only contiguous tensors.",
        "Call .contiguous() on each tensor in the code that saves.",
        False,
        ("trying to save a non contiguous tensor",),
    ),
    KnownError(
        "weights-only",
        "The checkpoint holds Python objects, which torch.load refuses by default because they can run code.",
        "Use a safetensors copy, or allow those classes if you trust the source.",
        False,
        ("Unsupported global", "Unsupported class"),
    ),
    KnownError(
        "tokenizer-version",
        "tokenizer.json was usually written by a newer tokenizers library than the one installed.",
        "Upgrade tokenizers and transformers.",
        False,
        ("did not match any variant of untagged enum",),
    ),
    KnownError(
        "not-in-cache",
        "The Hub could not be used, and the file was not found in the cache.",
        "Check the cache folder and the revision that the program uses, and any proxy or mirror in between.",
        False,
        ("LocalEntryNotFoundError", "couldn't find them in the cached files", "couldn't find it in the cached files"),
    ),
    KnownError(
        "file-not-found",
        "The loader did not find the file that it looks for. It may be absent, or a link that points nowhere.",
        "Check the format, variant and subfolder that the loader asks for, and for a download still running.",
        False,
        ("does not appear to have a file named", "does not appear to have files named", "no file named"),
        is_vague=True,
    ),
    KnownError(
        "no-model-type",
        "transformers found no config.json in the folder, or one that names no model type.",
        "Check that the path is the model's own folder, and that the model is one for transformers.",
        False,
        ("Unrecognized model in",),
        near=("model_type",),
        is_vague=True,
    ),
    KnownError(
        "shard-not-found",
        "A shard that the index lists is not there. Usually the download did not finish.",
        _OTHER_COPY,
        True,
        ("No such file or directory", "[Errno 2] No such file", "FileNotFoundError: [Errno 2]"),
        near=("-of-0",),
        is_vague=True,
    ),
    KnownError(
        "no-such-file",
        "The program tried to open a file that is not there, or a link that points nowhere.",
        "Check the path in the error, and the folder that the program was started in.",
        False,
        ("[Errno 2] No such file", "FileNotFoundError: [Errno 2]", "[WinError 2]", "[WinError 3]"),
        is_vague=True,
    ),
    KnownError(
        "no-such-model-file",
        "The loader tried to open a file of the model that is not there, or a link that points nowhere.",
        _OTHER_COPY,
        False,
        ("FileNotFoundError: No such file or directory",),
        near=("model.safetensors", "config.json"),
        is_vague=True,
    ),
    KnownError(
        "foreign-symlink",
        "Windows refuses to follow a link, usually one that Linux made on a network drive.",
        "Fetch the model into a plain folder with --local-dir.",
        False,
        ("WinError 1463",),
    ),
)

_MOST_OCCURRENCES = 500
_NEARBY_BYTES = 1500
# Quotes and backslashes vary with how often a message went through repr() or JSON, and colons between versions.
_IGNORED = b" \t\r\n\\\"':"


def squeezed(text: str) -> bytes:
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

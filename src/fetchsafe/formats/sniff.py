"""Tells a file's format from its content. The name only admits formats whose signature is weak or absent."""

from fetchsafe.formats import arrow, gzip, hdf5, npy, parquet, safetensors, tar, torch_legacy, zip_archive
from fetchsafe.formats.reading import FileBytes
from fetchsafe.names.roles import base_name, is_torch_name, suffix_of

_MAGICS = {
    zip_archive.LOCAL_MAGIC: "zip",
    zip_archive.END_MAGIC: "zip",
    npy.MAGIC: "npy",
    hdf5.MAGIC: "hdf5",
    arrow.MAGIC + b"\0\0": "arrow",
    gzip.MAGIC: "gzip",
}
_ANY_MAGIC = tuple(_MAGICS)
_LEGACY_BINARY = b"\x8a\x0a" + torch_legacy.MAGIC_NUMBER.to_bytes(10, "little")
_LEGACY_TEXT = b"L%dL\n" % torch_legacy.MAGIC_NUMBER
_ZIP_SUFFIXES = ("zip", "npz", "keras")
_ARROW_SUFFIXES = ("arrow", "arrows", "feather")
_MSGPACK_MAPS = bytes([*range(0x81, 0x90), 0xDE, 0xDF])


def by_signature(head: bytes) -> str | None:
    # First, since its leading length can spell any short magic.
    if _is_safetensors(head):
        return "safetensors"
    if head.startswith(_ANY_MAGIC):
        return next(format_ for magic, format_ in _MAGICS.items() if head.startswith(magic))
    # These two are words that a text can start with, so what follows must be binary.
    if head.startswith(b"GGUF") and 0 in head[4:8]:
        return "gguf"
    if head.startswith((parquet.PLAIN, parquet.ENCRYPTED)) and (head[4:5] == b"\x15" or 0 in head[4:8]):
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


def by_name_and_content(file: FileBytes) -> str | None:
    """For a file without a signature at its start: one that needs none, has it elsewhere, or is cut inside it."""
    head, suffix = file.head, suffix_of(file.name)
    if suffix in ("h5", "hdf5", "mat", "nc") and hdf5.find_superblock(file) is not None:
        return "hdf5"
    if suffix in (*_ARROW_SUFFIXES, "stream", "ipc") and arrow.opens_with_schema(file):
        return "arrow-stream"
    if suffix in _ARROW_SUFFIXES and arrow.CONTINUATION.startswith(head[:4]):
        return "arrow-stream"
    if suffix in _ARROW_SUFFIXES and (arrow.MAGIC + b"\0\0").startswith(head):
        return "arrow"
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


def _is_sentencepiece(head: bytes) -> bool:
    """The first piece: a tag and a length, the same for its text, and the tag of its score."""
    return len(head) > 4 and head[0] == head[2] == 0x0A and head[4 + head[3] :][:1] in (b"\x15", b"\x18")


def _is_cut_legacy_magic(head: bytes) -> bool:
    return (b"\x80\x02" + _LEGACY_BINARY).startswith(head)


def _is_displaced_zip(file: FileBytes) -> bool:
    if zip_archive.LOCAL_MAGIC.startswith(file.head):
        return True
    # Pickles hold arbitrary bytes, and a zip can be among them.
    return not file.head.startswith(b"\x80") and zip_archive.ends_like_a_zip(file)

"""What is known about one error of a loader. It explains a verdict and never decides one: only the files do."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from fetchsafe.names.roles import base_name, is_needed_to_load, role_of, suffix_of

OTHER_COPY = (
    "These bytes cannot have given that error: the program read another copy, such as another node's, "
    "or this one has changed since."
)


def is_blob_name(name: str) -> bool:
    """As Ollama names its files, the GGUF weights among them."""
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
    """One entry of the tables."""

    name: str
    meaning: str
    when_intact: str
    phrases: tuple[str, ...]
    """Any of these identifies the error. Case and white space are ignored, since consoles wrap lines anywhere."""
    near: tuple[str, ...] = ()
    """If given, one of these must stand close to the phrase."""
    unless: tuple[str, ...] = ()
    """A phrase does not count where one of these follows it directly."""
    is_vague: bool = False
    """Often only the wrapping of a more telling error."""
    usually: str = ""
    """A guess at the cause, for when no file could be looked at."""
    reads: str | None = None
    """The key in `FILE_KINDS` of the file that was being read."""
    signs: tuple[str, ...] = ()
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
        return self.is_about_files and self.may_be_about(name) and (not self.signs or damage in self.signs)

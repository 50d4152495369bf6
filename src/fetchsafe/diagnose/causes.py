"""Finds causes of an error that the files show although they match their digests, such as a wrong extension."""

import contextlib
import json
import os
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass

from fetchsafe.check.hashes import Wanted
from fetchsafe.check.structure import first_damage, inspect_file
from fetchsafe.commands import hints
from fetchsafe.commands.query import Query
from fetchsafe.core.faults import Fault
from fetchsafe.core.report import Finding
from fetchsafe.core.text import shell_word
from fetchsafe.core.units import MIB
from fetchsafe.diagnose.absences import as_patterns, get_command
from fetchsafe.diagnose.checking import ModelCopy, ModelFile, files_of, path_of
from fetchsafe.diagnose.logs import Clues
from fetchsafe.formats.base import Inspection
from fetchsafe.names.roles import is_needed_to_load, is_torch_name, role_of, suffix_of
from fetchsafe.session import Session
from fetchsafe.stores import disk

_SUFFIXES = {"safetensors": "safetensors", "gguf": "gguf", "zip": "pt", "torch-legacy": "pt"}
_FORMATS_READ = {"safetensors": ("safetensors",), "gguf": ("gguf",), "torch": ("zip", "torch-legacy")}
_ARCHITECTURE_ERRORS = {"projector-as-model", "newer-quant", "tensor-count"}
_OLDEST_DTYPES = {"BOOL", "U8", "I8", "I16", "U16", "F16", "BF16", "I32", "U32", "F32", "F64", "I64", "U64"}
_LARGEST_HEADER = 100 * MIB
_MOST_INSPECTED = 200


@dataclass(frozen=True)
class Cause:
    """A cause that the files show. It takes the place of the known error's stock advice."""

    sentence: str
    hint: str | None = None
    finding: Finding | None = None
    """For a cause that keeps the model from loading anywhere."""


class CauseFinder:
    """Reads the headers of the checked files that the log's error may be about."""

    def __init__(self, session: Session, clues: Clues, copies: list[ModelCopy], endpoint: str | None) -> None:
        self._session, self._clues, self._copies, self._endpoint = session, clues, copies, endpoint
        self._files = files_of(copies)
        self._error_names = {error.name for error in clues.errors}

    def causes(self, findings: list[Finding]) -> Iterator[Cause]:
        """The most telling cause first. `findings` are the check's."""
        broken_upstream = {path_of(finding) for finding in findings if finding.severity == "upstream"}
        for file in self._files:
            if file.path in broken_upstream:
                yield from self._newer_commit(file)
        for copy in self._copies:
            yield from self._misnamed_files(copy)
        if error := self._clues.read_error:
            for file in self._likeliest([file for file in self._files if error.may_be_about(file.name)]):
                if error.reads == "gguf":
                    yield from self._joined_splits(file)
                yield from self._wrong_extension(file, error.reads)
                if error.name == "safetensors-header-json":
                    yield from _newer_dtype(file)
        yield from self._other_zip_root()
        yield from self._projector_as_model()
        yield from self._linked_external_data()

    def _likeliest(self, files: list[ModelFile]) -> list[ModelFile]:
        """Those of the files that the log names, or all of them if it names none."""
        named = self._clues.file_names
        return ([file for file in files if file.base_name in named] or files)[:_MOST_INSPECTED]

    def _inspect(self, file: ModelFile) -> Inspection:
        return inspect_file(file.name, file.path, self._session.monitor)

    def _newer_commit(self, file: ModelFile) -> Iterator[Cause]:
        """For a file that is broken upstream: the branch may have replaced it since."""
        copy = file.copy
        if not (copy.repo and copy.branch and file.entry):
            return
        try:
            newest = self._session.catalog.file_list(copy.repo, copy.branch)
        except Fault:
            return
        successor = newest.entries.get(file.name)
        if successor and successor.digest == file.entry.digest:
            return
        # Other shards may have changed too, so fetch the whole commit, unless this copy is a subset of the repo.
        kept = [name for name in copy.files if name in newest.entries]
        is_subset = successor and any(role_of(name) in ("weights", "data") for name in copy.entries.keys() - kept)
        words = as_patterns(kept) if is_subset else []
        words += [] if copy.branch == copy.repo.default_branch else ["--revision", copy.branch]
        yield Cause(
            f"A newer commit, {newest.commit[:8]}, {'replaces' if successor else 'drops'} {file.name}.",
            get_command(copy, copy.repo, words, self._session.settings, self._endpoint),
        )

    def _misnamed_files(self, copy: ModelCopy) -> Iterator[Cause]:
        """Files that a loader needs and that are here only under another name, as a browser may have saved them."""
        absent = [entry for name, entry in copy.entries.items() if name not in copy.files and is_needed_to_load(name)]
        renames = {}
        for name in sorted(copy.files - copy.entries.keys())[: _MOST_INSPECTED if absent else 0]:
            with contextlib.suppress(OSError):
                if stat := disk.stat_of(copy.path(name)):
                    # Only within one folder: a pipeline's parts often have identical configs.
                    nearby = (entry for entry in absent if posixpath.dirname(entry.path) == posixpath.dirname(name))
                    for entry in nearby:
                        if copy.covers(entry.path) and self._session.hashes.matches(
                            Wanted(copy.path(name), stat, entry)
                        ):
                            renames[name] = entry.path
        # A file that the log names was loaded under its new name, and a loader may take a GGUF file by any name.
        named = self._clues.file_names
        renames = {
            old: new
            for old, new in renames.items()
            if posixpath.basename(old) not in named and suffix_of(new) != "gguf"
        }
        if renames:
            old, new = next(iter(renames.items()))
            sentences = [f"{old} is the repo's {new} under another name." for old, new in renames.items()]
            hint = f"rename {_quoted(copy.path(old))} to {_quoted(posixpath.basename(new))}"
            finding = ModelFile(copy, new).finding("nothing-there", "unchecked", f"it is here only as {old}")
            yield Cause(" ".join(sentences), hint + (", and the others likewise" if sentences[1:] else ""), finding)

    def _joined_splits(self, file: ModelFile) -> Iterator[Cause]:
        inspection = self._inspect(file)
        end = next((problem.offset for problem in inspection.problems if problem.kind == "surplus"), None)
        if inspection.split and end and _read(file.path, end, 4) == b"GGUF":
            detail = f"the splits of a set of {inspection.split.count}, joined end to end"
            yield Cause(
                f"The splits were joined, as by cat, into {file.name}. Each has its own header, so that cannot load.",
                "load the first split, with the others beside it; llama-gguf-split --merge makes one file of them",
                file.finding("broken-set", "damage", detail),
            )

    def _wrong_extension(self, file: ModelFile, reader: str | None) -> Iterator[Cause]:
        inspection = inspect_file("unnamed", file.path, self._session.monitor)
        suffix = _SUFFIXES.get(inspection.format or "")
        if not suffix or first_damage(inspection) or (inspection.format == "zip" and not inspection.zip_root):
            return
        stem, extension = os.path.splitext(file.base_name)
        if (
            not extension
            or _is_named_for(file.name, suffix)
            or inspection.format in _FORMATS_READ.get(reader or "", ())
        ):
            return
        what = "PyTorch checkpoint" if suffix == "pt" else f"{inspection.format} file"
        hint = f"rename it to {_quoted(f'{stem}.{suffix}')}"
        yield Cause(
            f"{file.name} is a whole {what} under the wrong extension, so the wrong reader was given it.",
            f"copy it out of the cache, and {hint}" if file.copy.cache_dir else hint,
        )

    def _other_zip_root(self) -> Iterator[Cause]:
        assumed, _, record = (self._clues.missing_record or "").partition("/")
        if assumed == "data" or not record:
            return
        checkpoints = [file for file in self._files if is_torch_name(file.name) and role_of(file.name) == "weights"]
        for file in self._likeliest(checkpoints):
            found = self._inspect(file)
            if found.zip_root and (root := found.zip_root.rstrip("/")) != assumed and not first_damage(found):
                yield Cause(
                    f"The root folder inside {file.name} is {root}/, and the loader assumes another: {assumed}/.",
                    "update the loader, or use safetensors",
                )

    def _projector_as_model(self) -> Iterator[Cause]:
        if self._error_names.isdisjoint(_ARCHITECTURE_ERRORS):
            return
        files = [file for file in self._files if suffix_of(file.name) == "gguf"][:_MOST_INSPECTED]
        projectors = [file for file in files if self._inspect(file).architecture == "clip"]
        if projectors and (projectors == files or "projector-as-model" in self._error_names):
            projector = self._likeliest(projectors)[0]
            yield Cause(
                f"{projector.name} is a multimodal projector, not a model: it belongs after --mmproj.",
                f"give the language model after --model, and add --mmproj {_quoted(projector.path)}",
            )

    def _linked_external_data(self) -> Iterator[Cause]:
        if "onnx-external-data" not in self._error_names:
            return
        for file in [file for file in self._files if suffix_of(file.name) == "onnx"][:_MOST_INSPECTED]:
            copy, folder = file.copy, posixpath.dirname(file.name)
            data = [posixpath.normpath(posixpath.join(folder, name)) for name in self._inspect(file).external_data]
            links = [name for name in data if name in copy.files and os.path.islink(copy.path(name))]
            if not links:
                continue
            if not (copy.cache_dir and copy.repo and copy.commit):
                yield Cause(f"The loader refuses {links[0]}, which is a link.", "put a copy of the file in its place")
                return
            words = [str(copy.repo), *as_patterns(copy.files & copy.entries.keys()), "--revision", copy.commit]
            words += ["--local-dir", _unused_folder(copy.repo.id.rpartition("/")[2])]
            cache_dir = copy.cache_dir if self._session.settings.given_cache_dir else None
            yield Cause(
                f"The loader refuses the cache's links, and {links[0]} is one. Load the model from a plain folder.",
                hints.command("get", [*words, *hints.as_words(Query(cache_dir=cache_dir, endpoint=self._endpoint))]),
            )


def _newer_dtype(file: ModelFile) -> Iterator[Cause]:
    """An old safetensors library calls a header invalid if it has a data type that was added later."""
    length = int.from_bytes(_read(file.path, 0, 8), "little")
    try:
        header = json.loads(_read(file.path, 8, min(length, _LARGEST_HEADER)))
        dtypes = {str(tensor["dtype"]) for name, tensor in header.items() if name != "__metadata__"}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return  # the check has reported this header
    if newer := sorted(dtypes - _OLDEST_DTYPES):
        sentence = f"{file.name} has tensors of type {newer[0]}, which old versions of safetensors do not know."
        yield Cause(sentence, "upgrade safetensors")


def _read(path: str, offset: int, length: int) -> bytes:
    with contextlib.suppress(OSError), disk.File(path) as file:
        return file.read_at(offset, length)
    return b""


def _is_named_for(name: str, suffix: str) -> bool:
    if suffix == "pt":
        return not name.lower().endswith((".safetensors", ".sft", ".gguf"))
    return name.lower().endswith((".safetensors", ".sft") if suffix == "safetensors" else (".gguf", ".ggml"))


def _unused_folder(name: str) -> str:
    """A folder name for a hint, which must not download over anything that is in the current folder."""
    while os.path.lexists(name):
        name += "-copy"
    return hints.as_argument(name)


def _quoted(text: str) -> str:
    return shell_word(text, disk.WINDOWS)

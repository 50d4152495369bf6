"""What the checked files show about an error, beyond whether they match their digests."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace

from fetchsafe.check.context import Context
from fetchsafe.check.identify.identity import Identity
from fetchsafe.check.outcomes import Outcome
from fetchsafe.check.results import Checked
from fetchsafe.check.structure import first_damage, inspect_file
from fetchsafe.commands import hints
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import is_hash
from fetchsafe.core.text import shell_word
from fetchsafe.diagnose.locating import Needed, as_patterns, files_named
from fetchsafe.diagnose.logs import Clues
from fetchsafe.formats.base import Problem
from fetchsafe.names.roles import is_torch_name, role_of
from fetchsafe.stores import disk

_SUFFIXES = {"safetensors": "safetensors", "gguf": "gguf", "zip": "pt", "torch-legacy": "pt"}
_FORMATS_READ = {"safetensors": ("safetensors",), "gguf": ("gguf",), "torch": ("zip", "torch-legacy")}
_MOST_INSPECTED = 200


@dataclass(frozen=True)
class Cause:
    """A cause that the files show. It takes the place of the error's stock advice."""

    sentence: str
    hint: str | None = None


def files_of(places: list[Checked]) -> Iterator[tuple[Needed, Outcome]]:
    """The files that are here and were checked."""
    for place in places:
        for comparison in place.comparisons:
            for outcome in comparison.outcomes:
                if outcome.name in comparison.identity.scan.files:
                    yield Needed(place, comparison.identity, outcome.name), outcome


def as_a_loader_sees(checked: Checked, clues: Clues, context: Context) -> Checked:
    """What is only a remark to `verify` is a fault once it has stopped a loader."""
    error = clues.read_error

    def judged(identity: Identity, outcome: Outcome) -> Outcome:
        name = outcome.name
        if not (error and error.may_be_about(name) and name in identity.scan.files):
            return outcome
        flaw = next((remark for remark in outcome.remarks if remark.damage), None)
        if error.reads == "gguf" and outcome.state in ("proven", "sound", "unproven"):
            flaw = flaw or _joined(name, identity.scan.path(name), context)
        if flaw is None:
            return outcome
        return Outcome(name, "broken-upstream" if outcome.state == "proven" else "damaged", flaw)

    comparisons = (
        replace(each, outcomes=tuple(judged(each.identity, outcome) for outcome in each.outcomes))
        for each in checked.comparisons
    )
    return replace(checked, comparisons=tuple(comparisons))


def _joined(name: str, path: str, context: Context) -> Problem | None:
    inspection = inspect_file(name, path, context.monitor)
    end = next((problem.offset for problem in inspection.problems if problem.kind == "surplus"), None)
    with contextlib.suppress(OSError), disk.File(path) as file:
        if inspection.split and end and file.read_at(end, 4) == b"GGUF":
            return Problem(
                "broken-set", f"the splits of a set of {inspection.split.count}, joined end to end", offset=end
            )
    return None


def causes(places: list[Checked], clues: Clues, context: Context, endpoint: str | None) -> Iterator[Cause]:
    error, named = clues.read_error, files_named(clues)
    files = list(files_of(places))
    for file, outcome in files:
        if outcome.state == "broken-upstream" and (cause := _replacement(file, context, endpoint)):
            yield cause
    read = [file for file, _ in files if error and error.may_be_about(file.name)]
    for file in ([file for file in read if file.name.rpartition("/")[2] in named] or read)[:_MOST_INSPECTED]:
        path = file.identity.scan.path(file.name)
        if error and error.reads == "gguf" and _joined(file.name, path, context):
            yield Cause(
                f"The splits were joined, as by cat, into {file.name}. Each has its own header, so that cannot load.",
                "load the first split, with the others beside it; llama-gguf-split --merge makes one file of them",
            )
        elif error and (cause := _other_format(file, error.reads, context)):
            yield cause
    yield from _zip_roots([file for file, _ in files], clues, context)


def _replacement(file: Needed, context: Context, endpoint: str | None) -> Cause | None:
    identity, branch = file.identity, file.identity.origin.branch or "main"
    entry = identity.expected(file.name)
    if not (identity.repo and entry) or is_hash(branch):
        return None
    try:
        newest = context.catalog.listing(identity.repo, branch)
    except Fault:
        return None
    now = newest.entries.get(file.name)
    if now and now.digest == entry.digest:
        return None
    # The whole commit's, since the other shards may have changed with it; but of a subset, only the same files.
    here = [name for name in sorted(identity.scan.files) if name in newest.entries and identity.scan.covers(name)]
    is_subset = (
        now
        and identity.listing
        and any(name not in here for name in identity.listing.entries if role_of(name) in ("weights", "data"))
    )
    words = [*(as_patterns(here) if is_subset else []), *([] if branch == "main" else ["--revision", branch])]
    folder = disk.plain_path(identity.scan.folder)
    return Cause(
        f"A newer commit, {newest.commit[:8]}, {'replaces' if now else 'drops'} {file.name}.",
        hints.to_get(context.settings, file.place.store, identity.repo, *words, folder=folder, endpoint=endpoint),
    )


def _other_format(file: Needed, reads: str | None, context: Context) -> Cause | None:
    path = file.identity.scan.path(file.name)
    inspection = inspect_file("unnamed", path, context.monitor)
    suffix = _SUFFIXES.get(inspection.format or "")
    if not suffix or first_damage(inspection) or (inspection.format == "zip" and not inspection.zip_root):
        return None
    stem, present = os.path.splitext(disk.plain_path(path))
    is_right_name = _is_named_for(file.name, suffix) or not present
    if is_right_name or (reads in _FORMATS_READ and inspection.format in _FORMATS_READ[reads]):
        return None
    what = "PyTorch checkpoint" if suffix == "pt" else f"{inspection.format} file"
    hint = f"rename it to {shell_word(f'{os.path.basename(stem)}.{suffix}', disk.WINDOWS)}"
    if file.place.store.cache_dir:
        hint = f"copy it out of the cache, and {hint}"
    return Cause(f"{file.name} is a whole {what} under the wrong extension, so the wrong reader was given it.", hint)


def _is_named_for(name: str, suffix: str) -> bool:
    if suffix == "pt":
        return not name.lower().endswith((".safetensors", ".sft", ".gguf"))
    return name.lower().endswith((".safetensors", ".sft") if suffix == "safetensors" else (".gguf", ".ggml"))


def _zip_roots(files: list[Needed], clues: Clues, context: Context) -> Iterator[Cause]:
    assumed, _, record = (clues.missing_record or "").partition("/")
    if assumed == "data" or not record:
        return
    named = files_named(clues)
    checkpoints = [file for file in files if is_torch_name(file.name) and role_of(file.name) == "weights"]
    for file in [file for file in checkpoints if file.name.rpartition("/")[2] in named] or checkpoints:
        found = inspect_file(file.name, file.identity.scan.path(file.name), context.monitor)
        if found.zip_root and (root := found.zip_root.rstrip("/")) != assumed and not first_damage(found):
            sentence = f"The root folder inside {file.name} is {root}/, and the loader assumes another: {assumed}/."
            yield Cause(sentence, "update the loader, or use safetensors")
            return

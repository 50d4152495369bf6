"""Checks a zip, and that a PyTorch zip has its pickle and a record for each storage that the pickle names."""

import re

from fetchsafe.core.units import MIB, human_size
from fetchsafe.formats import pickles, zip_archive
from fetchsafe.formats.base import Inspection
from fetchsafe.formats.problems import Stop, first_of, malformed, oddity, shown, too_large
from fetchsafe.formats.reading import Cursor, FileBytes
from fetchsafe.formats.zip_archive import ZipMember
from fetchsafe.names.roles import is_torch_name

MAX_INFLATED_PICKLE = 32 * MIB

# Each pickle, and the folder that its keys point into. TorchScript has the second.
_PICKLES = {"data.pkl": "data", "constants.pkl": "constants"}


def check(file: FileBytes, found: Inspection) -> None:
    torch_name = is_torch_name(file.name)
    root, slash, first = zip_archive.first_name(file.head).partition("/")
    if slash and (torch_name or first == "data.pkl"):
        found.format, found.zip_root = "torch-zip", root
    entries = zip_archive.read_entries(file, found)
    root = entries[0].name.partition("/")[0] if entries else ""
    records = {entry.name[len(root) + 1 :]: entry for entry in entries if entry.name.startswith(root + "/")}
    has_version, has_pickle = "version" in records or ".data/version" in records, "data.pkl" in records
    # Under another name, it takes both to tell a checkpoint from somebody's zipped folder.
    is_torch = (has_version or has_pickle) if torch_name else (has_version and has_pickle)
    found.format, found.zip_root = ("torch-zip", root) if is_torch else ("zip", None)
    if file.deep:
        zip_archive.check_crcs(file, entries, found)
    if not is_torch:
        return
    if not file.head.startswith(zip_archive.LOCAL_MAGIC):
        found.problems = [problem for problem in found.problems if problem.kind != "surplus"]
        raise Stop(malformed("other bytes before the PyTorch archive", 0))
    if not has_version:
        found.problems.append(malformed(f"record {shown(root)}/version is missing"))
    # Exported programs and packages have no data.pkl, and no numbered storages either.
    if not has_pickle and any(re.fullmatch(r"data/[0-9]+", name) for name in records):
        found.problems.append(malformed(f"record {shown(root)}/data.pkl is missing"))
    for name, folder in _PICKLES.items():
        if name in records:
            storages = _storages(file, records[name])
            _check_records({f"{folder}/{key}": storage for key, storage in storages.items()}, records, root, found)


def _storages(file: FileBytes, entry: ZipMember) -> dict[str, pickles.Storage]:
    if not entry.is_readable:
        raise Stop(oddity(f"{shown(entry.name)} is encrypted or compressed in a way that is not checked"))
    if entry.method == zip_archive.STORED:
        return pickles.walk(Cursor(file, shown(entry.name), entry.start, entry.start + entry.size)).storages
    if entry.size > MAX_INFLATED_PICKLE:
        raise Stop(too_large(f"a compressed pickle of {human_size(entry.size)}"))
    data = b"".join(zip_archive.contents(file, entry))
    inflated = FileBytes(entry.name, lambda offset, length: data[offset : offset + length], len(data))
    try:
        return pickles.walk(Cursor(inflated, shown(entry.name))).storages
    except Stop as stop:
        # Sizes and offsets in the inflated pickle say nothing of the file.
        invalid = malformed(f"{shown(entry.name)} is not a valid pickle", entry.start)
        raise Stop(invalid if stop.problem.damage else stop.problem) from None


def _check_records(
    storages: dict[str, pickles.Storage], records: dict[str, ZipMember], root: str, found: Inspection
) -> None:
    if absent := [name for name in storages if name not in records]:
        verb = "is" if len(absent) == 1 else "are"
        found.problems.append(malformed(f"storage record {shown(root)}/{first_of(absent)} {verb} missing"))
    for name, storage in storages.items():
        if name in records and storage.size not in (None, records[name].size):
            detail = (
                f"storage record {shown(records[name].name)} has {records[name].size:,} bytes, not {storage.size:,}"
            )
            found.problems.append(malformed(detail))
            break
    if unknown := sorted({storage.class_name for storage in storages.values() if storage.size is None}):
        found.problems.append(oddity(f"unknown storage class {first_of(unknown)}, whose sizes are not checked"))

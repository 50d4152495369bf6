"""Checks PyTorch's three formats: the zip, the legacy one from before 1.6, and distributed checkpoints."""

import re
from dataclasses import replace

from fetchsafe.core.units import MIB, counted, human_size
from fetchsafe.formats import pickles, zip_archive
from fetchsafe.formats.base import Inspection
from fetchsafe.formats.reading import (
    Cursor,
    FileBytes,
    Stop,
    first_of,
    malformed,
    oddity,
    short_of,
    shown,
    surplus,
    too_large,
)
from fetchsafe.formats.zip_archive import ZipMember
from fetchsafe.names.roles import is_torch_name

MAX_INFLATED_PICKLE = 32 * MIB

# Each pickle in a zip, and the folder that its storage keys point into. Only TorchScript has constants.pkl.
_PICKLES = {"data.pkl": "data", "constants.pkl": "constants"}
MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_COUNT_WIDTH = 8
MAX_DISTCP_ITEMS = 20_000


def check_zip(file: FileBytes, found: Inspection) -> None:
    """Check any zip, and if it is a PyTorch checkpoint, its records too."""
    torch_name = is_torch_name(file.name)
    root, slash, first = zip_archive.first_name(file.head).partition("/")
    if slash and (torch_name or first == "data.pkl"):
        found.format, found.zip_root = "torch-zip", root
    entries = zip_archive.read_entries(file, found)
    root = entries[0].name.partition("/")[0] if entries else ""
    records = {entry.name[len(root) + 1 :]: entry for entry in entries if entry.name.startswith(root + "/")}
    has_version, has_pickle = "version" in records or ".data/version" in records, "data.pkl" in records
    # Without a PyTorch file name, it takes both records to tell a checkpoint from a zipped folder.
    is_torch = (has_version or has_pickle) if torch_name else (has_version and has_pickle)
    found.format, found.zip_root = ("torch-zip", root) if is_torch else ("zip", None)
    if file.deep:
        zip_archive.check_crcs(file, entries, found)
    if is_torch:
        _check_checkpoint(file, records, root, found, has_version=has_version)


def _check_checkpoint(
    file: FileBytes, records: dict[str, ZipMember], root: str, found: Inspection, *, has_version: bool
) -> None:
    """Check that a PyTorch zip has its version, its pickle, and each storage that a pickle names."""
    if not file.head.startswith(zip_archive.LOCAL_MAGIC):
        found.problems = [problem for problem in found.problems if problem.kind != "surplus"]
        raise Stop(malformed("other bytes before the PyTorch archive", 0))
    if not has_version:
        found.problems.append(malformed(f"record {shown(root)}/version is missing"))
    # Exported programs and packages have no data.pkl, and no numbered storages either.
    if "data.pkl" not in records and any(re.fullmatch(r"data/[0-9]+", name) for name in records):
        found.problems.append(malformed(f"record {shown(root)}/data.pkl is missing"))
    for name, folder in _PICKLES.items():
        if name in records:
            storages = _storages(file, records[name])
            _check_storages({f"{folder}/{key}": storage for key, storage in storages.items()}, records, root, found)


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


def _check_storages(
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


def check_legacy(file: FileBytes, found: Inspection) -> None:
    """Check a legacy checkpoint: five pickles, then each storage after its element count."""
    cursor = Cursor(file, "the checkpoint's pickle")
    if pickles.walk(cursor).value != MAGIC_NUMBER:
        found.format = None
        return
    _protocol, _system, checkpoint, keys = (pickles.walk(cursor) for _ in range(4))
    if not isinstance(keys.value, list):
        raise Stop(malformed("the list of storages is missing"))
    if unlisted := checkpoint.storages.keys() - set(keys.value):
        raise Stop(malformed(f"storage {shown(min(unlisted))} is missing"))
    end, lost = cursor.position, 0
    for key in keys.value:
        storage = checkpoint.storages.get(key)
        if storage is None or storage.size is None:
            raise Stop(oddity(f"storage {shown(key)} is of an unknown class, so sizes are not checked"))
        count = file.read(end, _COUNT_WIDTH)
        if len(count) == _COUNT_WIDTH and int.from_bytes(count, "little") != storage.elements:
            raise Stop(file.unreadable(end, f"the length of storage {shown(key)}"))
        end += _COUNT_WIDTH + storage.size
        lost += end > file.size
    if lost:
        raise Stop(short_of(file.size, end, f"cuts {counted(lost, 'storage')}"))
    if file.size > end:
        found.problems.append(surplus(file.size, end, damage=False))


def check_distcp(file: FileBytes, found: Inspection) -> None:
    """Check a `.distcp` file, a run of zips. It goes backwards, since only a zip's end says where it starts."""
    end = file.size
    for _ in range(MAX_DISTCP_ITEMS):
        start = zip_archive.start_of_last_archive(file.window(0, end))
        if start is None:
            if end == file.size:
                raise Stop(file.without_ending("the last item"))
            raise Stop(file.unreadable(max(0, end - 16), "the end of an item"))
        item = Inspection()
        try:
            check_zip(file.window(start, end), item)
        except Stop as stop:
            item.problems.append(stop.problem)
        if item.problems:
            # Offsets and sizes inside an item say nothing of the file.
            worst = max(item.problems, key=lambda problem: problem.damage)
            detail = f"in the item at offset {start:,}: {worst.detail}"
            problem = replace(worst, detail=detail, offset=start, expected_size=None)
            if problem.damage or problem.kind == "too-large":
                raise Stop(problem)
            found.problems = [problem]
        if not (end := start):
            return
    raise Stop(too_large(f"over {MAX_DISTCP_ITEMS:,} items"))

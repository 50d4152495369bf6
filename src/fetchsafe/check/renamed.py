"""Finding a repo's files under other names and in other subfolders."""

import posixpath
from collections import defaultdict
from collections.abc import Mapping

from fetchsafe.check.context import Context
from fetchsafe.check.expected import Expected, Version
from fetchsafe.check.hashes import Wanted
from fetchsafe.check.structure import first_damage, inspect_file
from fetchsafe.core.model import Digest, Entry
from fetchsafe.names.roles import role_of
from fetchsafe.names.shards import series_of
from fetchsafe.stores.scan import Scan, Trust


def renamed_files(
    scan: Scan, version: Version, placed: Mapping[str, Expected], trust: Trust, named: str | None, context: Context
) -> dict[str, Expected]:
    """For the files that are not `placed` yet: by digest, or else by name or size. `named` is a lone file's path."""
    file_list = version.file_list
    if file_list is None:
        return {}
    if named and scan.only and named in file_list.entries and scan.only in scan.files:
        return {scan.only: Expected(file_list.entries[named], version, trust)}
    strays = [name for name in scan.files if scan.covers(name) and name not in placed]
    absent = [entry for path, entry in file_list.entries.items() if path not in scan.files] if strays else []
    by_size, by_name = defaultdict(list), defaultdict(list)
    for entry in absent:
        by_size[entry.size].append(entry)
        by_name[posixpath.basename(entry.path)].append(entry)

    matches = _by_digest(scan, strays, by_size, context)
    found = {name: Expected(entry, version, trust) for name, entry in matches.items()}
    taken = {entry.digest for entry in matches.values()}
    lacking_by_size = {size: [e for e in entries if e.digest not in taken] for size, entries in by_size.items()}
    for name in strays:
        is_large = role_of(name) in ("weights", "data")
        if name in found or not (is_large or name == scan.only):
            continue
        namesakes = by_name[posixpath.basename(name)]
        # Part of a file list cannot show that the repo has no other file of this name.
        if len(namesakes) == 1 and namesakes[0].digest not in taken and file_list.whole:
            found[name] = Expected(namesakes[0], version, trust)
        elif is_large and not context.quick and (sized := _by_size(scan, name, lacking_by_size, by_size, context)):
            is_certain = name == scan.only and len(sized) == 1
            found[name] = Expected(sized[0], version, trust if is_certain else Trust.GUESSED)

    # A whole file that bears a shard's name, among another model's shards, would load as a part of that model.
    foreign_sets = {series_of(name) for name in strays if name not in matches} - {None}
    found = {n: each for n, each in found.items() if series_of(each.entry.path) or series_of(n) not in foreign_sets}
    return _other_shards(found, absent) | found


def _by_digest(scan: Scan, strays: list[str], by_size: Mapping[int, list[Entry]], context: Context) -> dict[str, Entry]:
    # A quick check has no digest to go by, and an empty file's says nothing.
    sized = [name for name in strays if scan.files[name].size and by_size.get(scan.files[name].size)]
    sized = [] if context.quick else sized
    context.fitting(scan, {name: by_size[scan.files[name].size][0] for name in sized})
    entries: dict[tuple[int, Digest], dict[str, Entry]] = defaultdict(dict)
    samples: dict[int, dict[str, Entry]] = defaultdict(dict)  # for each size, an entry for each kind of digest
    for entry in (entry for size in {scan.files[name].size for name in sized} for entry in by_size[size]):
        entries[entry.size, entry.digest].setdefault(posixpath.basename(entry.path), entry)
        samples[entry.size].setdefault(entry.digest.algorithm, entry)
    found = {}
    for name in sized:
        stat = scan.files[name]
        for sample in samples[stat.size].values():
            digest = sample.digest._replace(hex=context.hashes.of(Wanted(scan.path(name), stat, sample)).hex or "")
            if matching := entries.get((stat.size, digest)):
                found[name] = matching.get(posixpath.basename(name)) or next(iter(matching.values()))
    return found


def _by_size(
    scan: Scan, name: str, lacking: Mapping[int, list[Entry]], every: Mapping[int, list[Entry]], context: Context
) -> list[Entry]:
    """The entries that a file may be a damaged copy of: by its size, or if it is cut, by the size in its header."""
    flaw = first_damage(inspect_file(name, scan.path(name), context.monitor))
    if flaw is None:  # a sound file beside the original is someone's variant of it
        return lacking.get(scan.files[name].size, [])
    size = flaw.expected_size if flaw.kind == "truncated" else None
    return (lacking.get(size) or every.get(size, [])) if size else []


def _other_shards(found: dict[str, Expected], absent: list[Entry]) -> dict[str, Expected]:
    """The rest of the sets whose shards were moved or renamed. They belong beside those."""
    moved = {series_of(each.entry.path): (posixpath.dirname(name), each) for name, each in found.items()}
    moved.pop(None, None)
    here, others = {each.entry for each in found.values()}, {}
    for entry in absent if moved else ():
        if series_of(entry.path) in moved and entry not in here:
            folder, shard = moved[series_of(entry.path)]
            others[posixpath.join(folder, posixpath.basename(entry.path))] = shard._replace(entry=entry, required=True)
    return others

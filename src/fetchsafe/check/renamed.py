"""Finding a repo's files under other names and in other subfolders."""

import posixpath
from collections import defaultdict
from collections.abc import Mapping

from fetchsafe.check.context import Context
from fetchsafe.check.expected import Expected, Version
from fetchsafe.check.structure import first_damage, inspect_file
from fetchsafe.core.model import Entry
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
    for name in strays:
        if name in found or not (role_of(name) in ("weights", "data") or name == scan.only):
            continue
        namesakes = [entry for entry in by_name[posixpath.basename(name)] if entry.digest not in taken]
        # Part of a file list cannot show that the repo has no other file of this name.
        if len(namesakes) == 1 and file_list.whole:
            found[name] = Expected(namesakes[0], version, trust)
        elif role_of(name) in ("weights", "data") and not context.quick:
            flaw = first_damage(inspect_file(name, scan.path(name), context.monitor))
            sized = by_size.get((flaw and flaw.expected_size) or scan.files[name].size, [])
            # A sound file beside the original is someone's variant of it, and a broken one is a second copy.
            candidates = [entry for entry in sized if entry.digest not in taken] or (sized if flaw else [])
            if candidates and (not flaw or flaw.kind == "truncated"):
                is_certain = name == scan.only and len(candidates) == 1
                found[name] = Expected(candidates[0], version, trust if is_certain else Trust.GUESSED)

    # A whole file that bears a shard's name, among another model's shards, would load as a part of that model.
    foreign_sets = {series_of(name) for name in strays if name not in matches} - {None}
    found = {n: each for n, each in found.items() if series_of(each.entry.path) or series_of(n) not in foreign_sets}
    return _other_shards(found, absent) | found


def _by_digest(scan: Scan, strays: list[str], by_size: Mapping[int, list[Entry]], context: Context) -> dict[str, Entry]:
    # A quick check has no digest to go by, and an empty file's says nothing.
    sized = [name for name in strays if scan.files[name].size and by_size.get(scan.files[name].size)]
    sized = [] if context.quick else sized
    context.fitting(scan, {name: by_size[scan.files[name].size][0] for name in sized})
    found = {}
    for name in sized:
        matching = [entry for entry in by_size[scan.files[name].size] if context.fits(scan, name, entry)]
        namesakes = [entry for entry in matching if posixpath.basename(entry.path) == posixpath.basename(name)]
        if matching:
            found[name] = (namesakes or matching)[0]
    return found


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

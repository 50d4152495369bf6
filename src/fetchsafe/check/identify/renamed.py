"""Finding a repo's files under other names and in other subfolders."""

import posixpath
from collections import defaultdict
from dataclasses import replace

from fetchsafe.check.context import Context
from fetchsafe.check.hashes import Wanted
from fetchsafe.check.identify.identity import Identity
from fetchsafe.check.identify.likeness import likeness
from fetchsafe.check.structure import first_damage, inspect_file
from fetchsafe.core.model import Entry
from fetchsafe.names.roles import role_of
from fetchsafe.names.shards import series_of

_MOST_SAMPLED = 4


def with_renamed_files(identity: Identity, context: Context, named: str | None = None) -> Identity:
    """By digest, and a damaged file by its size and samples. `named` is the repo's path for a lone file."""
    listing, scan = identity.listing, identity.scan
    if listing is None:
        return identity
    if named in listing.entries and scan.only in scan.files and named != scan.only:
        return replace(identity, renamed={str(scan.only): listing.entries[str(named)]})
    strays = [name for name in scan.files if scan.covers(name) and not identity.expected(name)]
    absent = [entry for path, entry in listing.entries.items() if path not in scan.files] if strays else []
    by_size, by_name = defaultdict(list), defaultdict(list)
    for entry in absent:
        by_size[entry.size].append(entry)
        by_name[posixpath.basename(entry.path)].append(entry)
    # A quick check has no digest to go by, and an empty file's says nothing.
    sized = (
        [] if context.quick else [name for name in strays if scan.files[name].size and scan.files[name].size in by_size]
    )
    context.hashes.compute(Wanted(scan.path(n), scan.files[n], by_size[scan.files[n].size][0]) for n in sized)
    renamed: dict[str, Entry] = {}
    for name in sized:
        alike = sorted(by_size[scan.files[name].size], key=lambda e: e not in by_name[posixpath.basename(name)])
        if match := next((entry for entry in alike if context.fits(scan.path(name), scan.files[name], entry)), None):
            renamed[name] = match
    taken = {entry.digest for entry in renamed.values()}
    for name in [name for name in strays if name not in renamed]:
        namesakes = [entry for entry in by_name[posixpath.basename(name)] if entry.digest not in taken]
        if match := _damaged_copy_of(identity, name, namesakes, [e for e in absent if e.digest not in taken], context):
            renamed[name] = match
    return replace(identity, renamed=_with_their_sets(renamed, absent) | renamed) if renamed else identity


def _damaged_copy_of(
    identity: Identity, name: str, namesakes: list[Entry], absent: list[Entry], context: Context
) -> Entry | None:
    scan, listing = identity.scan, identity.listing
    assert listing
    # Part of a listing cannot show that the repo has no other file of this name.
    namesake = namesakes[0] if len(namesakes) == 1 and listing.whole else None
    if role_of(name) not in ("weights", "data"):
        return namesake if name == scan.only else None
    path, stat = scan.path(name), scan.files[name]
    flaw = first_damage(inspect_file(name, path, context.monitor))
    sizes = {stat.size, flaw.expected_size if flaw else None}
    alike = (entry for entry in absent if entry.size in sizes and entry not in namesakes)
    for entry in [*namesakes, *alike][:_MOST_SAMPLED]:
        found = likeness(path, stat, entry, listing, context, must_prove=True)
        if found in ("same", "incomplete-copy", "changed-copy") and not (context.quick and entry is not namesake):
            return entry
        if entry is namesake and (found == "spoilt" or name == scan.only):
            return entry
    return None


def _with_their_sets(renamed: dict[str, Entry], absent: list[Entry]) -> dict[str, Entry]:
    """The other shards of those that were moved or renamed, which belong beside them."""
    moved = {series_of(entry.path): posixpath.dirname(name) for name, entry in renamed.items() if series_of(entry.path)}
    found = set(renamed.values())
    members = (entry for entry in absent if series_of(entry.path) in moved and entry not in found) if moved else ()
    return {posixpath.join(moved[series_of(e.path)], posixpath.basename(e.path)): e for e in members}

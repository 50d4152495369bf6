"""Finding a repo's files under other names and in other subfolders."""

import posixpath
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from fetchsafe.check.context import Context
from fetchsafe.check.hashes import Wanted
from fetchsafe.check.identify.identity import Identity
from fetchsafe.check.identify.likeness import Likeness, likeness
from fetchsafe.check.structure import first_damage, inspect_file
from fetchsafe.core.model import Digest, Entry
from fetchsafe.formats.base import Problem
from fetchsafe.names.roles import role_of
from fetchsafe.names.shards import series_of

_MOST_SAMPLED = 32
_DOUBTS: dict[Likeness, str] = {
    "relative": "it differs from {} in some tensors or in its header: your own work, or damage",
    "unsampled": "it has the size of {}; telling damage from another model takes access to the repo",
    "spoilt": "it is broken and has the size of {}; telling whether it is that file takes access to the repo",
}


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
    doubts = dict(identity.doubts)
    for name in [name for name in strays if name not in renamed]:
        match _damaged_copy_of(identity, name, by_name[posixpath.basename(name)], by_size, taken, context):
            case Entry() as entry:
                renamed[name] = entry
            case Problem() as doubt:
                doubts[name] = doubt
    # A whole file that bears a shard's name, among another model's shards, would load as a part of that model.
    foreign_sets = {series_of(name) for name in strays if name not in renamed} - {None}
    renamed = {n: entry for n, entry in renamed.items() if series_of(entry.path) or series_of(n) not in foreign_sets}
    return replace(identity, renamed=_with_their_sets(renamed, absent) | renamed, doubts=doubts)


def _damaged_copy_of(
    identity: Identity,
    name: str,
    namesakes: list[Entry],
    by_size: Mapping[int, list[Entry]],
    taken: set[Digest],
    context: Context,
) -> Entry | Problem | None:
    """A problem says why it may be one. The files with the digests `taken` have a sound copy here."""
    scan, listing = identity.scan, identity.listing
    assert listing
    namesakes = [entry for entry in namesakes if entry.digest not in taken]
    # Part of a listing cannot show that the repo has no other file of this name.
    namesake = namesakes[0] if len(namesakes) == 1 and listing.whole else None
    if role_of(name) not in ("weights", "data"):
        return namesake if name == scan.only else None
    path, stat = scan.path(name), scan.files[name]
    flaw = first_damage(inspect_file(name, path, context.monitor))
    sizes = dict.fromkeys(filter(None, [stat.size, flaw.expected_size if flaw else None]))
    alike = (entry for size in sizes for entry in by_size.get(size, ()) if entry not in namesakes)
    # A sound file beside the original is someone's variant of it.
    candidates = [*namesakes, *(entry for entry in alike if flaw or entry.digest not in taken)]
    doubt = None
    for entry in candidates[:_MOST_SAMPLED]:
        found = likeness(path, stat, entry, listing, context, must_prove=True)
        if found in ("same", "incomplete-copy", "changed-copy") and not (context.quick and entry is not namesake):
            return entry
        if entry is namesake and (found == "spoilt" or name == scan.only):
            return entry
        if found in _DOUBTS and entry.size in sizes:
            doubt = doubt or _DOUBTS[found].format(entry.path)
    if candidates[_MOST_SAMPLED:] and not doubt:
        doubt = _DOUBTS["unsampled"].format(candidates[_MOST_SAMPLED].path)
    return Problem("unproven", doubt) if doubt else None


def _with_their_sets(renamed: dict[str, Entry], absent: list[Entry]) -> dict[str, Entry]:
    """The other shards of those that were moved or renamed, which belong beside them."""
    moved = {series_of(entry.path): posixpath.dirname(name) for name, entry in renamed.items() if series_of(entry.path)}
    found = set(renamed.values())
    members = (entry for entry in absent if series_of(entry.path) in moved and entry not in found) if moved else ()
    return {posixpath.join(moved[series_of(e.path)], posixpath.basename(e.path)): e for e in members}

"""Dividing a folder's files among the repos that share it."""

import posixpath
from collections.abc import Iterable, Sequence
from dataclasses import replace

from fetchsafe.check.identify.identity import Identity
from fetchsafe.check.mismatches import MIXED
from fetchsafe.core.model import Entry, Manifest, RepoId
from fetchsafe.formats.base import Problem
from fetchsafe.names.quants import is_gguf
from fetchsafe.names.roles import role_of
from fetchsafe.names.shadowing import SHADOWING, SHADOWING_DETAIL, hidden_by
from fetchsafe.names.shards import series_of
from fetchsafe.stores.scan import Notes, Origin, Scan
from fetchsafe.stores.store import Statement


def without_noted_files(scan: Scan, notes: Notes, statement: Statement) -> tuple[Scan, list[Identity]]:
    """A file with a note of its own is compared with that, unless the user or a later record says otherwise.

    A set of shards is not divided.
    """
    groups: dict[tuple[RepoId, str], dict[str, Entry]] = {}
    noted = scan.file_notes if statement == Statement() else {}
    unnoted_sets = {series_of(name) for name in scan.files if name not in noted} - {None} if noted else set()
    for name, note in noted.items():
        is_superseded = any(name in (each.selected or ()) and each.noted_at > note.written for each in notes.records)
        if not is_superseded and series_of(name) not in unnoted_sets:
            groups.setdefault((note.repo, note.commit), {})[name] = note.entry
    singles = []
    for (repo, commit), renamed in groups.items():
        origin, own = Origin("fetchsafe", repo, commit, None), {name: scan.files[name] for name in renamed}
        listing = Manifest(repo, commit, {}, whole=False)
        singles.append(Identity(Scan(scan.folder, own, notes, scan.state, scan.only), origin, listing, renamed=renamed))
    taken = {name for renamed in groups.values() for name in renamed}
    return replace(
        scan, files={n: stat for n, stat in scan.files.items() if n not in taken}
    ) if taken else scan, singles


def divided(main: Identity, neighbour: Identity, own: frozenset[str]) -> tuple[Identity, Identity]:
    """Hand the files `own` to the neighbour. Those that the main repo has asked for remain its files too."""
    given = own - (main.selected or frozenset())
    kept = _narrowed(main, {*main.scan.files, *main.scan.flawed, *main.digests} - given)
    neighbour = _narrowed(neighbour, own)
    return kept, replace(neighbour, scan=replace(neighbour.scan, partials=()))


def _narrowed(identity: Identity, names: frozenset[str] | set[str]) -> Identity:
    scan = identity.scan
    files = {name: stat for name, stat in scan.files.items() if name in names}
    flawed = {name: problem for name, problem in scan.flawed.items() if name in names}
    digests = {name: digest for name, digest in identity.digests.items() if name in names}
    return replace(identity, scan=replace(scan, files=files, flawed=flawed), digests=digests)


def doubting(identity: Identity, names: Iterable[str], doubt: Problem) -> Identity:
    return replace(
        identity, doubts={**identity.doubts, **{name: doubt for name in names if name in identity.scan.files}}
    )


def doubting_shadows(neighbour: Identity, main: Identity, whole: Scan) -> Identity:
    """Weights of an earlier repo in the same folder may load in place of the main one's, however faithful they are."""

    def hides_main(name: str) -> bool:
        return any(
            other in main.scan.files and main.entry(other) for other in hidden_by(name, whole.files.__contains__)
        )

    return doubting(neighbour, filter(hides_main, neighbour.scan.files), Problem(SHADOWING, SHADOWING_DETAIL))


def doubting_mixtures(identity: Identity, everyone: Sequence[Identity]) -> Identity:
    """Weights whose config another repo has replaced with its own make a model that never existed."""

    def weights_in(folder: str, of: Identity) -> list[str]:
        names = (name for name in of.scan.files if posixpath.dirname(name) == folder and of.expected(name))
        return [name for name in names if role_of(name) == "weights" and not is_gguf(name)]

    for other in (each for each in everyone if each is not identity):
        for config in (name for name in other.scan.files if posixpath.basename(name) == "config.json"):
            ours, theirs, folder = identity.entry(config), other.expected(config), posixpath.dirname(config)
            is_taken = ours and theirs and ours.digest != theirs.digest and config not in identity.scan.files
            if is_taken and not weights_in(folder, other):
                why = f"the {config} beside it is from {other.repo or 'another repo'}"
                identity = doubting(identity, weights_in(folder, identity), Problem(MIXED, why))
    return identity

"""Tells when a folder holds another model than the repo that was named or guessed, by notes and sizes alone."""

from fetchsafe.check.context import Context
from fetchsafe.check.expected import Model
from fetchsafe.check.placing import Share
from fetchsafe.check.structure import first_damage, inspect_file
from fetchsafe.core.model import Entry, RepoId
from fetchsafe.core.units import KIB
from fetchsafe.formats.standins import lfs_pointer
from fetchsafe.names.roles import role_of
from fetchsafe.stores import disk
from fetchsafe.stores.folder import ARIA2_SUFFIX, note_files
from fetchsafe.stores.scan import Origin, Trust


def contradiction_by_notes(model: Model, share: Share, foreign: list[Origin], context: Context) -> str | None:
    """Says so if notes give a file to another repo than the stated one, and the file is not the stated repo's."""
    repo, scan = share.version.repo, model.scan
    if not (repo and foreign):
        return None
    entries = {
        name: model.expected[name].entry for name in model.names if name in model.expected and name in scan.files
    }
    differing = entries.keys() - context.fitting(scan, entries)
    for origin in foreign:
        is_among_repos_files = origin.may_be_uploaded and any(map(share.version.entry, note_files()))
        gives_any = any(_is_given_to(origin, name, entries[name], share) for name in differing)
        if gives_any and not is_among_repos_files and (source := _other_source(origin, repo, context)):
            return f"the folder's metadata says that it came from {source}"
    return None


def _is_given_to(origin: Origin, name: str, stated: Entry, share: Share) -> bool:
    if (own := share.last_claim(name)) and own.noted_at >= origin.noted_at:
        return False
    listed = origin.file_list.entries.get(name) if origin.file_list else None
    digest = origin.digests.get(name) or (listed and listed.digest)
    names_no_files = not (origin.selected or origin.digests)
    return (origin.claims(name) or names_no_files) and digest != stated.digest


def _other_source(origin: Origin, repo: RepoId, context: Context) -> str | None:
    """None if the stated repo has the noted commit, as after a rename, or if nobody can tell."""
    has_commit = context.catalog.has_commit(repo, origin.commit) if origin.commit else False
    if origin.repo:
        return None if has_commit else f"{origin.repo}, not from {repo}"
    return f"commit {str(origin.commit)[:8]}, which {repo} lacks" if has_commit is False else None


def contradiction_by_weights(model: Model, context: Context) -> str | None:
    """Says so if the repo is only named, and none of the weights could be a copy of its own, however damaged."""
    main = model.main
    if not (main and main.file_list and any(map(model.scan.covers, model.expected))):
        return None
    has_saved_digests = main.origin.file_list or any(each.trust is Trust.SAVED for each in model.expected.values())
    if has_saved_digests or main.origin.digests or main.file_list.undigested:
        return None
    if {_could_be_a_copy(model, name, context) for name in _weights_in(model)} - {None} != {False}:
        return None
    return f"the weights here are not those of {main.repo} at {main.file_list.commit[:8]}, nor damaged copies of them"


def _could_be_a_copy(model: Model, name: str, context: Context) -> bool | None:
    """None for a broken file that the repo does not have, which shows nothing."""
    expected, path, size = model.expected.get(name), model.scan.path(name), model.scan.files[name].size
    if expected and expected.entry.size == size:
        return True
    inspection = inspect_file(name, path, context.monitor)
    flaw = first_damage(inspection)
    if expected is None:
        return None if flaw else False
    if flaw and flaw.kind == "lfs-pointer":
        return lfs_pointer(disk.read_small(path, 4 * KIB) or b"") == (expected.entry.digest.hex, expected.entry.size)
    if flaw or any(problem.kind == "surplus" for problem in inspection.problems):
        return True
    # A file of no known format shows no cut.
    return size < expected.entry.size and inspection.format is None


def bears_out_guess(model: Model, context: Context) -> bool:
    """Whether a weight file matches, or is cut, so that a repair can compare it. Fine-tunes share their configs."""
    scan = model.scan
    entries = {name: model.expected[name].entry for name in _weights_in(model) if name in model.expected}
    if context.fitting(scan, entries) or any(name + ARIA2_SUFFIX in scan.files for name in entries):
        return True
    flaws = (first_damage(inspect_file(name, scan.path(name), context.monitor)) for name in entries)
    return any(flaw and flaw.kind == "truncated" for flaw in flaws)


def _weights_in(model: Model) -> list[str]:
    """A dataset's data files stand in for weights."""
    names = [name for name in model.names if name in model.scan.files]
    weights = [name for name in names if role_of(name) == "weights"]
    return weights or [name for name in names if role_of(name) == "data" and name in model.expected]

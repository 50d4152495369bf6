"""Resolving the files of a store that tells their origin itself: a snapshot in the cache, or an app's manifest.

The digests on disk are usually enough. The endpoint is asked only about what they leave open.
"""

from dataclasses import replace

from fetchsafe.check.completeness import may_be_unfinished
from fetchsafe.check.context import Context
from fetchsafe.check.expected import Expected, Model, Version, expected_by_digest, file_list_gap
from fetchsafe.check.hashes import Wanted
from fetchsafe.core.errors import NotFoundError
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import Digest, Entry, FileList, is_hash
from fetchsafe.core.units import MIB
from fetchsafe.formats.base import Problem
from fetchsafe.names.paths import is_litter
from fetchsafe.names.roles import is_needed_to_load
from fetchsafe.names.shards import parse_shard, series_of
from fetchsafe.stores import hf_files
from fetchsafe.stores.lockfile import LockedRepo
from fetchsafe.stores.scan import Origin, Scan, Trust

WRONG_FILE_LIST = "this saved file list differs from the Hub's"
_MAY_BE_MISLINKED = Problem(
    "unproven",
    "two names link to one blob while another is unused; only the repo's file list can show if that is right",
)


def locked_version(pin: LockedRepo) -> Version:
    file_list = pin.file_list
    origin = Origin(file_list.repo, file_list.commit, pin.revision, Trust.SAVED, is_locked=True)
    return Version(origin, file_list, selected=frozenset(file_list.entries))


def resolve_snapshot(scan: Scan, origin: Origin, pin: LockedRepo | None, context: Context) -> Model:
    if pin:
        return _snapshot(scan, locked_version(pin))
    model = _snapshot(scan, Version(origin, origin.file_list, selected=origin.selected))
    if _needs_file_list(model) and not (context.quick or context.settings.offline):
        model = _with_hubs_file_list(model, context)
    version = model.versions[0]
    if _rests_on_hf(version) and (flaw := _flaw_of_file_list(scan, version, context)):
        model = replace(_snapshot(scan, replace(version, file_list=None, saved_file_list_flaw=flaw)), gap=model.gap)
    return model


def resolve_app_model(scan: Scan, origin: Origin, context: Context) -> Model:
    """The model of files whose digests another app has written down."""
    version = Version(origin, origin.file_list, selected=origin.selected)
    entries = {**(origin.file_list.entries if origin.file_list else {}), **origin.renamed}
    expected = {
        name: Expected(_with_true_size(scan, name, entry, context), version, Trust.SAVED, required=True)
        for name, entry in entries.items()
    }
    expected |= {name: expected_by_digest(scan, name, digest, version) for name, digest in origin.digests.items()}
    unknown = dict.fromkeys(scan.files.keys() - expected.keys(), "the app saved no digest for it")
    return Model(scan, (version,), expected, unknown)


def asking_endpoint(model: Model, faulty: list[str], context: Context) -> Model:
    """The model by the endpoint's file list, for when the digests on disk have left faults in those files.

    A mirror may invent blobs' names, hf's saved list may be wrong, and an app may note no commit to repair from.
    """
    version = model.versions[0]
    if version.obstacle or version.origin.is_locked or not version.repo or context.quick:
        return model
    if not version.commit:
        return _with_apps_repo(model, context)
    # The rest of a huge repo's list costs hundreds of calls, and says no more about the files that our part has.
    is_settled = not _rests_on_hf(version) and (version.is_listed_whole or all(map(version.entry, faulty)))
    return model if is_settled or context.settings.offline else _with_hubs_file_list(model, context)


def _snapshot(scan: Scan, version: Version) -> Model:
    if litter := {name for name in scan.files if is_litter(name) and not (name in scan.links or version.entry(name))}:
        scan = replace(scan, files={name: stat for name, stat in scan.files.items() if name not in litter})
    required = version.selected or _lost_links(scan, version)
    expected, unknown = {}, {}
    for name in {*scan.files, *scan.flawed, *required}:
        if entry := version.entry(name):
            expected[name] = Expected(entry, version, Trust.SAVED, name in required)
        elif version.is_listed_whole and name != scan.only:
            continue
        elif is_hash(blob := scan.links.get(name)) and not version.is_listed_whole:
            expected[name] = expected_by_digest(scan, name, Digest.of(blob, lfs=len(str(blob)) == 64), version)
        elif not version.file_list or name == scan.only:
            cause = f", and none could be fetched ({version.obstacle.detail})" if version.obstacle else ""
            unknown[name] = f"the cache has no digest for it{cause}"
    may_be_mislinked = scan.unused_blobs and any(not version.entry(name) for name in _sharing_blobs(scan))
    return Model(scan, (version,), expected, unknown, _MAY_BE_MISLINKED if may_be_mislinked else None)


def _lost_links(scan: Scan, version: Version) -> frozenset[str]:
    """The files whose blobs are here without their links, as after a copy that skipped symlinks."""
    entries = version.file_list.entries if version.file_list else {}
    if not (scan.files or scan.flawed):
        return frozenset(name for name, entry in entries.items() if entry.digest.hex in scan.blobs)
    names = filter(is_needed_to_load, entries) if scan.unused_blobs else ()
    return frozenset(name for name in names if entries[name].digest.hex in scan.unused_blobs)


def _rests_on_hf(version: Version) -> bool:
    return version.origin.is_listed_by_hf and version.file_list is version.origin.file_list


def _needs_file_list(model: Model) -> bool:
    """Whether the scan alone shows something that the blobs' names cannot settle."""
    scan, version = model.scan, model.versions[0]
    is_all_listed = all(map(version.entry, scan.files))
    if version.is_listed_whole:
        return _rests_on_hf(version) and not is_all_listed
    # A blob's name proves its bytes, but not that the link to it is the right one.
    return scan.wants_file_list or may_be_unfinished(model) or (not is_all_listed and bool(_sharing_blobs(scan)))


def _with_hubs_file_list(model: Model, context: Context) -> Model:
    version = model.versions[0]
    origin, saved = version.origin, version.file_list
    assert origin.repo and origin.commit
    try:
        file_list = context.catalog.file_list(origin.repo, origin.commit, branch=origin.branch)
    except Fault as fault:
        unlisted = _snapshot(model.scan, replace(version, obstacle=fault))
        return unlisted if version.is_listed_whole else replace(unlisted, gap=file_list_gap(fault))
    is_wrong = saved and _rests_on_hf(version) and not hf_files.same_files(saved.entries, file_list.entries)
    flaw = WRONG_FILE_LIST if is_wrong else version.saved_file_list_flaw
    return _snapshot(model.scan, replace(version, file_list=file_list, saved_file_list_flaw=flaw))


def _flaw_of_file_list(scan: Scan, version: Version, context: Context) -> str | None:
    """What the blobs that hf linked show to be wrong in the file list that it saved."""
    assert version.file_list
    listed = {entry.digest.hex for entry in version.file_list.entries.values()}
    for name, blob in scan.links.items():
        entry = version.entry(name)
        if name in scan.files and not entry and is_hash(blob) and blob not in listed:
            return f"this saved file list lacks {name}, which is here"
        if entry and _with_true_size(scan, name, entry, context) != entry:
            return f"this saved file list has the wrong size for {name}"
    return None


def _sharing_blobs(scan: Scan) -> list[str]:
    """Links to one blob under different file names. That happens in healthy repos too."""
    first_names: dict[str, str] = {}
    shared = set()
    for name, blob in scan.links.items():
        file_name = name.rpartition("/")[2]
        if name in scan.files and scan.files[name].size and first_names.setdefault(blob, file_name) != file_name:
            shared.add(blob)
    return [name for name, blob in scan.links.items() if blob in shared]


def _with_true_size(scan: Scan, name: str, entry: Entry, context: Context) -> Entry:
    """The entry with the file's own size, if the file has its digest. A saved size may be wrong."""
    stat = scan.files.get(name)
    if stat is None or stat.size == entry.size or (context.quick and stat.size > MIB):
        return entry
    resized = entry._replace(size=stat.size)
    return resized if context.hashes.matches(Wanted(scan.path(name), stat, resized)) else entry


def _with_apps_repo(model: Model, context: Context) -> Model:
    """The repo's head, if it still has the app's files. It has the digests of the shards that the app did not note."""
    version = model.versions[0]
    origin = version.origin
    assert origin.repo
    try:
        file_list = context.catalog.file_list(origin.repo, origin.branch or origin.repo.default_branch)
        digests = {path: file_list.entries[path].digest for path in file_list.entries}
        if any(digests.get(entry.path) != entry.digest for entry in origin.renamed.values()):
            detail = f"{origin.repo} has another version of this model now"
            raise Fault("not-found", detail, final=True, error=NotFoundError)
    except Fault as fault:
        version = replace(version, obstacle=fault)
        unknown = {name: f"{why}, and none could be fetched ({fault.detail})" for name, why in model.unknown.items()}
    else:
        version, unknown = replace(version, file_list=file_list), dict(model.unknown)
    expected = {name: each._replace(version=version) for name, each in model.expected.items()}
    for name, entry in _other_shards(origin, version.file_list).items():
        expected.setdefault(name, Expected(entry, version, Trust.STATED, required=True))
        unknown.pop(name, None)
    return Model(model.scan, (version,), expected, unknown)


def _other_shards(origin: Origin, file_list: FileList | None) -> dict[str, Entry]:
    """The sets that the app's files belong to, by the names that the app would give their shards."""
    local = {series_of(entry.path): shard for name, entry in origin.renamed.items() if (shard := parse_shard(name))}
    return {
        local[series].series.member(shard.number, shard.width): entry
        for path, entry in (file_list.entries.items() if file_list else ())
        if (series := series_of(path)) in local and (shard := parse_shard(path))
    }

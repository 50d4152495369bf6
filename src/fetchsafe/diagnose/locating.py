"""Which of the things that a log names are models on this machine, and which of its models and files are not here."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from fetchsafe.check.identify.identity import Identity
from fetchsafe.check.results import Checked
from fetchsafe.core.model import RepoId
from fetchsafe.diagnose.known_error import is_blob_name
from fetchsafe.diagnose.logs import CachedPath, Clues, Sought
from fetchsafe.names.paths import STATE_FOLDER, is_safe
from fetchsafe.names.roles import is_needed_to_load, role_of
from fetchsafe.names.shards import parse_shard
from fetchsafe.stores import disk
from fetchsafe.stores.folder.destination import HF_HOME
from fetchsafe.stores.folder.notes import HFD_FOLDER, from_hf
from fetchsafe.stores.hf_cache.layout import (
    cached_repos,
    commit_in_ref,
    repo_folder,
    snapshot_folder,
    snapshot_name,
    snapshots_folder,
)
from fetchsafe.stores.hf_cache.paths import cache_at

_PIPELINE = "model_index.json"
_LARGEST_SET = 10_000


@dataclass(frozen=True)
class Needed:
    """A file that a loader looks for in a checked model."""

    place: Checked
    identity: Identity
    name: str


def models_in(clues: Clues, cache_dir: str, used: Sequence[str] = ()) -> list[str]:
    """Paths to check, the likeliest first."""
    found: list[str] = []
    for path in [*used, *_candidates(clues, cache_dir)]:
        if not any(_is_within(path, known) for known in found):
            # A folder takes the place of the files that were named in it.
            inside = [known for known in found if _is_within(known, path)]
            found.insert(found.index(inside[0]) if inside else len(found), path)
            found = [known for known in found if known not in inside]
    return found


def model_of(path: str) -> str:
    """The folder of the model that a file belongs to, or the file, if it stands alone."""
    return next(_model_at(path, is_surely_one=True), path)


def models_among(paths: Iterable[str]) -> list[str]:
    """The models that these paths are, or are files of."""
    return list(dict.fromkeys(model for path in paths for model in _model_at(path, is_surely_one=False)))


def as_patterns(names: Iterable[str]) -> list[str]:
    """For a `get` command, which also reads a name as a glob. One pattern stands for all the shards of a set."""
    return sorted(set(map(_as_pattern, names)))


def _as_pattern(name: str) -> str:
    shard = parse_shard(name)
    parts = [shard.series.prefix, "".join(shard.series[1:])] if shard else [name]
    return "*".join(map(glob.escape, parts))


def files_named(clues: Clues) -> set[str]:
    """The last parts of the names, which is all that a loader's path has in common with a repo's."""
    texts = [*(text for spellings in clues.mentions for text in spellings), *(c.file or "" for c in clues.cached)]
    return {text.replace("\\", "/").rpartition("/")[2] for text in texts}


def absent_files(clues: Clues, places: list[Checked], *, is_told: bool) -> tuple[list[Needed], list[str]]:
    """What the log misses in `places`: the files that their repos have, and those that no listing accounts for.

    `is_told` says that the user has named the model, which the log may know by another path.
    """
    named = [Sought(spellings) for spellings in clues.mentions if is_needed_to_load(spellings[0])]
    for cached in clues.cached:
        if cached.file and _holds_weights(cached.file):
            named.append(Sought((cached.file,), (snapshot_name(str(cached.commit)),)))
    listed: dict[tuple[str, str], Needed] = {}
    unlisted = []
    for sought in [*clues.sought, *named]:
        meant = [each for path in sought.paths for each in _meant_by(path, places, is_told)]
        if not meant or any(
            each.name in each.identity.scan.files or each.name in each.identity.scan.flawed for each in meant
        ):
            continue
        if known := [each for each in meant if each.identity.entry(each.name)]:
            best = min(known, key=lambda each: _preference(each.name))
            listed[best.identity.scan.folder, best.name] = best
        elif names := [each.name for each in meant if _is_unaccounted_for(each, is_told)]:
            unlisted += [names[0]] if sought in clues.sought or is_told else []
    return list(listed.values()), list(dict.fromkeys(unlisted))


def not_in_repo(clues: Clues, places: list[Checked], *, is_told: bool) -> Iterator[Needed]:
    """The files that the log misses, and that a whole listing lacks too."""
    for sought in clues.sought:
        meant = [each for path in sought.paths for each in _meant_by(path, places, is_told)]
        is_known = any(each.identity.entry(each.name) or each.name in each.identity.scan.files for each in meant)
        if meant and not is_known and meant[0].identity.is_listed_whole and is_needed_to_load(meant[0].name):
            yield meant[0]


def lost_weights(places: list[Checked]) -> Iterator[Needed]:
    """The top folder's weights, if they were downloaded and all are gone. A subset never had them."""
    for place in places:
        for identity in place.identities:
            entries = identity.listing.entries if identity.listing and identity.selected is None else {}
            if any(map(_is_top_weights, [*identity.scan.files, *identity.scan.flawed])):
                continue
            gone = sorted(filter(identity.scan.covers, filter(_is_top_weights, entries)), key=_preference)
            notes = from_hf(identity.scan.folder) if gone and not place.store.cache_dir else None
            linked = {blob for other in place.identities for blob in other.scan.links.values()}
            for name in gone:
                blob = entries[name].digest.hex
                is_orphan = blob not in linked and place.store.bytes_at_hand(entries[name]) == entries[name].size
                if is_orphan if place.store.cache_dir else notes and name in notes.commits:
                    yield Needed(place, identity, name)
                    break


def _is_top_weights(name: str) -> bool:
    return "/" not in name and role_of(name) == "weights"


def _preference(name: str) -> bool:
    """Loaders take safetensors first."""
    return ".safetensors" not in name


def _is_not_the_repos(file: Needed) -> bool:
    """A config that the listing lacks is not missing from the download."""
    listing = file.identity.listing
    return bool(listing and listing.whole and role_of(file.name) == "config" and file.name not in listing.entries)


def _is_unaccounted_for(file: Needed, is_told: bool) -> bool:
    if file.identity.listing and file.identity.listing.whole:
        return _holds_weights(file.name) and not is_told
    return is_needed_to_load(file.name)


def _meant_by(path: str, places: list[Checked], is_told: bool) -> Iterator[Needed]:
    """Each file that a path in the log may stand for, whether it is here or not."""
    parts = path.split("/")
    splits = [("/".join(parts[:at]), "/".join(parts[at:])) for at in range(len(parts)) if is_safe("/".join(parts[at:]))]
    for place in places:
        for identity in place.identities:
            names = [name for folder, name in splits if folder and _is_called(place, identity, folder)][-1:]
            if not names and is_told:
                names = [name for _, name in splits if identity.entry(name)][:1] or [name for _, name in splits[-1:]]
            elif not names and (len(parts) == 1 or identity.entry(path)):
                names = [path]
            for name in filter(identity.scan.covers, names):
                yield Needed(place, identity, name)
                if role_of(name) == "weights":  # loaders name the single file, and take an index of shards as well
                    yield Needed(place, identity, f"{name}.index.json")


def _is_called(place: Checked, identity: Identity, folder: str) -> bool:
    if place.store.cache_dir and f"/{folder}".endswith("/" + snapshot_name(str(identity.commit))):
        return True
    if local := _local(folder):
        return os.path.realpath(local) == os.path.realpath(disk.plain_path(identity.scan.folder))
    if not (place.store.cache_dir and place.repo and place.repo.id.lower() == folder.lower()):
        return False
    main = commit_in_ref(repo_folder(place.store.cache_dir, place.repo), "main")
    return main == identity.commit or all(other.commit != main for other in place.identities)


def absent_models(clues: Clues, cache_dir: str, checked: list[Checked], known: list[Needed]) -> list[str]:
    """What the log calls a model, and no check has covered. Its health says nothing about that of another."""
    absent = []
    reported = {(file.identity.commit, file.name) for file in known}
    in_cache = cached_repos(cache_dir) if clues.cached else []
    for cached in clues.cached:
        folder = _snapshot(cached, cache_dir, in_cache)
        name = f"{cached.repo} at {cached.commit[:8]}" if cached.commit else str(cached.repo)
        if folder is None and (cached.commit or not any(cached.repo.is_same(other.repo) for other in checked)):
            absent.append(name)
        elif folder and cached.file and _holds_weights(cached.file) and not _local(os.path.join(folder, cached.file)):
            absent += [] if (cached.commit, cached.file) in reported else [f"{cached.file} of {name}"]
    names = {f"/{name}" for place in checked for identity in place.identities for name in identity.scan.files}
    names |= {f"/{file.name}" for file in known}
    repos = {place.repo.id.lower() for place in checked if place.repo}
    for spellings in clues.mentions:
        endings = tuple("/" + text.replace("\\", "/") for text in spellings)
        paths = filter(None, map(_local, spellings))
        is_here = any(text.lower() in repos for text in spellings) or not all(map(_is_bare_folder, paths))
        files = [file for path in Sought(spellings).paths for file in _meant_by(path, checked, False)]
        is_reported = any(file in known or _is_not_the_repos(file) for file in files)
        if not (is_here or is_reported or any(name.endswith(endings) for name in names)):
            # Only its root shows where a path with spaces begins.
            is_whole = role_of(spellings[0]) != "other" and re.match(r"[^ ]*[\\/]", spellings[0])
            absent.append(spellings[0] if is_whole else spellings[-1])
    return list(dict.fromkeys(absent))


def passed_over(clues: Clues, cache_dir: str, checked: list[Checked]) -> list[str]:
    """The files in the log that its error may have come from, and that no check has covered.

    A path that is not on this machine is known by its last part.
    """
    if (error := clues.read_error) is None:
        return []
    scans = [identity.scan for place in checked for identity in place.identities]
    paths = [scan.path(name) for scan in scans for name in filter(scan.covers, scan.files) if error.may_be_about(name)]
    real = {os.path.realpath(disk.plain_path(path)) for path in paths}
    names = set(map(os.path.basename, [*paths, *real]))
    in_cache = cached_repos(cache_dir) if clues.cached else []
    named = [*clues.mentions, *((path,) for path in clues.paths if _local(path))]
    named += [(os.path.join(_snapshot(c, cache_dir, in_cache) or str(c.repo), c.file),) for c in clues.cached if c.file]

    def is_covered(spellings: tuple[str, ...]) -> bool:
        if here := [path for path in map(_local, spellings) if path]:
            return any(os.path.realpath(path) in real or os.path.isdir(path) for path in here)
        return any(text.replace("\\", "/").rpartition("/")[2] in names for text in spellings)

    return list(dict.fromkeys(each[0] for each in named if error.may_be_about(each[0]) and not is_covered(each)))


def _candidates(clues: Clues, cache_dir: str) -> Iterator[str]:
    in_cache = cached_repos(cache_dir) if clues.cached else []
    yield from filter(None, (_snapshot(cached, cache_dir, in_cache) for cached in clues.cached))
    mentioned = [text for spellings in clues.mentions for text in spellings]
    for text in dict.fromkeys([*clues.paths, *mentioned]):
        if not any(cached.repo.cache_folder in text for cached in clues.cached):
            yield from _model_at(text, is_surely_one=text in mentioned)
    for path in (path for sought in clues.sought for path in sought.paths):
        if not any(cached.repo.cache_folder in path for cached in clues.cached):
            yield from _model_that_lacks(path)
    # A log that gives the commit has said which of the repo's revisions it means.
    pinned = [cached.repo for cached in clues.cached if cached.commit]
    caches = {cache: cached_repos(cache) for cache in caches_in(clues, cache_dir)} if clues.repo_ids else {}
    types = ("model", "dataset") if clues.read_error and clues.read_error.reads == "parquet" else ("model",)
    for named in (RepoId(name, type_) for name in clues.repo_ids for type_ in types):
        copies = [repo_folder(cache, repo) for cache, repos in caches.items() for repo in repos if named.is_same(repo)]
        if copies and not any(map(named.is_same, pinned)):
            yield disk.plain_path(copies[0])


def _is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(os.path.join(folder, ""))


def _local(text: str) -> str | None:
    # On Windows, merely looking at \\host\share would contact that host.
    if "\0" in text or text.replace("\\", "/").startswith("//"):
        return None
    paths = (os.path.abspath(os.path.expanduser(spelling)) for spelling in (text, text.replace("\\", "/")))
    return next(filter(os.path.lexists, paths), None)


def _snapshot(cached: CachedPath, cache_dir: str, in_cache: list[RepoId]) -> str | None:
    named_cache = _local(cached.root or ".")
    roots = [repo_folder(named_cache, cached.repo)] if named_cache else []
    # A cache that is here, and lacks the model, is not to be mistaken for this one.
    if not (named_cache and os.path.isabs(cached.root)):
        roots += [repo_folder(cache_dir, repo) for repo in in_cache if cached.repo.is_same(repo)]

    def below(root: str) -> str:
        return (
            snapshot_folder(root, cached.commit) if cached.commit and is_safe(cached.commit) else snapshots_folder(root)
        )

    # Another commit of the repo is not the copy that failed, so it proves nothing.
    root = next((root for root in roots if os.path.isdir(below(root))), None)
    return root and disk.plain_path(below(root) if cached.commit else root)


def _model_at(text: str, *, is_surely_one: bool) -> Iterator[str]:
    path = _local(text)
    if path and os.path.isdir(path):
        if _is_model_folder(path) or (is_surely_one and _has_part_of_one(path)):
            yield path
        return
    parent, name = os.path.split(text.replace("\\", "/"))
    if role_of(name.removeprefix("._")) == "other":
        yield from [path] if path and is_surely_one and is_blob_name(name) else []
        return
    # The file that a loader names is often only the first of a set, or the one that is missing from it.
    folder = os.path.dirname(path) if path else _local(parent) if parent else None
    if folder and os.path.isfile(os.path.join(os.path.dirname(folder), _PIPELINE)):
        yield os.path.dirname(folder)
    elif folder and (_is_model_folder(folder) or ("-of-" in name and _has_part_of_one(folder))):
        yield folder
    elif path and (os.path.isfile(path) or not os.path.exists(path)) and (_holds_weights(name) or is_surely_one):
        yield path
    elif not parent and role_of(name) == "weights":  # an absent split, in a folder that holds much else
        yield from [os.path.abspath(other) for other in members_beside(os.curdir, name)[0][:1]]


def members_beside(folder: str, name: str) -> tuple[list[str], list[str]]:
    """The other shards of a file's set, going by the names: those that are in the folder, and those that are not."""
    shard = parse_shard(name)
    if not (shard and shard.implies_others and shard.total <= _LARGEST_SET):
        return [], []
    names = set(disk.readable_names_in(folder))
    first = 0 if shard.number == 0 or shard.series.member(0, shard.width) in names else 1
    members = [shard.series.member(number, shard.width) for number in range(first, shard.total + 1)]
    # Counted from zero, a set may end at its total or just before.
    absent = [member for member in members[: shard.total] if member not in names and member != name]
    return [member for member in members if member in names and member != name], absent


def caches_in(clues: Clues, cache_dir: str) -> list[str]:
    """The caches that the log names, then ours."""
    named = (cache_at(path) for path in map(_local, clues.paths) if path)
    return list(dict.fromkeys([*filter(None, named), cache_dir]))


def _model_that_lacks(path: str) -> Iterator[str]:
    """Without that file, a folder may no longer look like a model's, except by hf's notes."""
    parent = path.rpartition("/")[0]
    above, _, name = parent.rpartition("/")
    if parent and (folder := _local(parent)) and (_is_model_folder(folder) or _has_hf_notes(folder)):
        yield folder
    elif above and (top := _local(above)) and _has_hf_notes(top, name):
        yield top


def _has_hf_notes(folder: str, subfolder: str = "") -> bool:
    return os.path.isdir(os.path.join(folder, HF_HOME, "download", subfolder))


def _is_bare_folder(path: str) -> bool:
    """Such as a volume that is not mounted, or a download that got no further than the README."""
    names = disk.readable_names_in(path)
    return os.path.isdir(path) and all(name.startswith((".", "README", "LICENSE")) for name in names)


def _holds_weights(name: str) -> bool:
    return role_of(name) in ("weights", "index")


def _is_model_folder(path: str) -> bool:
    """A stray checkpoint does not make a model of a home or project folder."""
    names = disk.readable_names_in(path)
    roles = set(map(role_of, names))
    return "index" in roles or {"weights", "config"} <= roles or bool({STATE_FOLDER, HFD_FOLDER, _PIPELINE} & {*names})


def _has_part_of_one(path: str) -> bool:
    roles = set(map(role_of, disk.readable_names_in(path)))
    return "weights" in roles or ("config" in roles and path != os.getcwd())

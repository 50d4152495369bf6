"""Where ModelScope's clients keep a repo. Either way it is a plain folder, with no digest and no commit.

Up to 1.37: `[hub/]models/org/name___with___dots/`. Later: `models/org--name/snapshots/REVISION/`.
"""

import os
from collections.abc import Iterator
from typing import NamedTuple

from fetchsafe.core.model import MODELSCOPE, MODELSCOPE_AI, RepoId
from fetchsafe.names.paths import STATE_FOLDER, is_litter
from fetchsafe.names.reference import is_repo_id
from fetchsafe.runtime.settings import Settings, absolute, env_flag
from fetchsafe.stores import disk

OLD_NOTES = (".mdl", ".msc", ".mv")
OLD_PARTIALS = "._____temp"
PLURALS = ("models", "datasets")
_MOST_PARTS = 4
"""Of a revision, such as `release/v1`."""


class Copy(NamedTuple):
    """One folder that holds a repo. In the old layout its path tells no revision."""

    folder: str
    repo: RepoId
    revision: str | None


def usual_root() -> str:
    return absolute(os.environ.get("MODELSCOPE_CACHE", "").strip().strip("\"'") or "~/.cache/modelscope")


def root_for(settings: Settings) -> str:
    return settings.given_cache_dir or usual_root()


def folder_for(settings: Settings, repo: RepoId, revision: str) -> str:
    """Where today's client looks. It goes on using an old folder that is not empty."""
    root, (owner, _, name) = root_for(settings), repo.id.partition("/")
    for base in (root, os.path.join(root, "hub")):
        if disk.readable_names_in(old := os.path.join(base, f"{repo.type}s", owner, name.replace(".", "___"))):
            return old
    return os.path.join(root, f"{repo.type}s", f"{owner}--{name}", "snapshots", *revision.split("/"))


def copy_at(folder: str) -> Copy | None:
    """Any tree can have `models/org/name`, so an old folder counts only with its notes, or in the usual cache."""
    if snapshot := _as_snapshot(folder):
        return snapshot if os.path.isdir(folder) and _ends_revision(snapshot) else None
    plural, owner, name = ["", "", *folder.split(os.sep)][-3:]
    if plural in PLURALS and (repo := repo_named(f"{owner}/{name}", plural)) and os.path.isdir(folder):
        root, usual = os.path.realpath(os.path.join(folder, *[os.pardir] * 3)), os.path.realpath(usual_root())
        has_notes = any(os.path.isfile(os.path.join(folder, note)) for note in OLD_NOTES)
        if has_notes or root in (usual, os.path.join(usual, "hub")):
            return Copy(folder, repo, None)
    return None


def copies_below(folder: str, depth: int = 4 + _MOST_PARTS) -> Iterator[Copy | str]:
    """The copies, and the paths of whatever lies beside them. An old folder's second name, a link, is left out."""
    names = disk.names_in(folder)
    for name in names:
        path = os.path.join(folder, name)
        if name.startswith("."):
            continue
        if copy := copy_at(path):
            if not ("." in name and os.path.islink(path) and name.replace(".", "___") in names):
                yield copy
        elif depth > 1 and _may_lead_to_copies(path) and os.path.isdir(path):
            yield from copies_below(path, depth - 1)
        else:
            yield path


def repo_named(name: str, plural: str = "models") -> RepoId | None:
    """Nothing that the client leaves tells the site, so it is the one that the client would try first."""
    name, site = name.replace("___", "."), MODELSCOPE_AI if env_flag("MODELSCOPE_PREFER_AI_SITE") else MODELSCOPE
    return RepoId(name, plural[:-1], site) if "/" in name and is_repo_id(name) else None


def _as_snapshot(folder: str) -> Copy | None:
    """By the path alone."""
    parts = folder.split(os.sep)
    for at in range(max(len(parts) - 1 - _MOST_PARTS, 2), len(parts) - 1):
        if parts[at] == "snapshots" and parts[at - 2] in PLURALS:
            repo = repo_named(parts[at - 1].replace("--", "/"), parts[at - 2])
            return Copy(folder, repo, "/".join(parts[at + 1 :])) if repo else None
    return None


def _ends_revision(snapshot: Copy) -> bool:
    """Only a record of ours tells a revision `release/v1` from a subfolder of the revision `release`."""
    names = disk.readable_names_in(snapshot.folder)
    if "/" in str(snapshot.revision):
        top = os.path.normpath(os.path.join(snapshot.folder, *[os.pardir] * str(snapshot.revision).count("/")))
        return STATE_FOLDER in names and not copy_at(top)
    has_own = any(
        name == STATE_FOLDER or os.path.isfile(disk.under(snapshot.folder, name))
        for name in names
        if not is_litter(name)
    )
    return has_own or not _leads_to_record(snapshot.folder, _MOST_PARTS - 1)


def _leads_to_record(folder: str, depth: int) -> bool:
    names = disk.readable_names_in(folder)
    below = (os.path.join(folder, name) for name in names)
    return STATE_FOLDER in names or (depth > 0 and any(_leads_to_record(path, depth - 1) for path in below))


def _may_lead_to_copies(folder: str) -> bool:
    above, parent, name = ["", "", *folder.split(os.sep)][-3:]
    is_above_snapshots = name in ("hub", *PLURALS) or parent in PLURALS or (above in PLURALS and name == "snapshots")
    return is_above_snapshots or _as_snapshot(folder) is not None

"""`clean`: list what downloads left behind, and remove it."""

import os
from collections.abc import Callable

from fetchsafe.check.cache_scan import cached_repos
from fetchsafe.core.errors import NotFoundError
from fetchsafe.core.model import RepoId
from fetchsafe.core.report import Cleaning, Finding
from fetchsafe.core.units import human_size
from fetchsafe.ops.folder_places import is_cached_repo
from fetchsafe.stores import disk
from fetchsafe.stores.cache import repo_folder
from fetchsafe.stores.leftovers import PARTIAL, Leftover, leftovers_in


def clean(folder: str, *, set_aside: bool, go_ahead: Callable[[Cleaning, list[Finding]], bool]) -> Cleaning:
    if not os.path.isdir(folder):
        raise NotFoundError(f"there is no folder at {folder}", "name a download folder or a cache")
    listed = _leftovers(folder)
    report = Cleaning(findings=list(listed.values()), _success="listed")
    doomed = [leftover for leftover in listed if set_aside or leftover.kind == PARTIAL]
    if not doomed or not go_ahead(report, [listed[leftover] for leftover in doomed]):
        return report
    # A download may have taken one up while the question was on the screen.
    still_abandoned = _leftovers(folder)
    for leftover in doomed:
        if leftover in still_abandoned:
            leftover.remove()
            report.removed.append(listed.pop(leftover))
            report.bytes_freed += leftover.size
    report.findings, report._success = list(listed.values()), "cleaned"
    return report


def _leftovers(folder: str) -> dict[Leftover, Finding]:
    if is_cached_repo(folder):
        cache_dir, repos = os.path.dirname(folder), [RepoId.from_cache_folder(os.path.basename(folder))]
    else:
        cache_dir, repos = folder, [None, *cached_repos(folder)]
    found = {}
    for repo in repos:
        root = repo_folder(cache_dir, repo) if repo else disk.long_path(folder)
        leftovers = leftovers_in(root, cache_dir if repo else None)
        snapshots = disk.walk(disk.under(root, "snapshots")) if repo and leftovers else ()
        in_use = {os.path.realpath(item.path) for _, item in snapshots}
        for leftover in leftovers:
            if os.path.realpath(disk.under(root, leftover.name)) not in in_use:
                found[leftover] = Finding(
                    leftover.name,
                    leftover.kind,
                    "note",
                    human_size(leftover.size),
                    repo=repo.id if repo else None,
                    repo_type=repo.type if repo else None,
                    folder=disk.plain_path(root),
                    size=leftover.size,
                )
    return found

"""The next step to suggest after a check. A command in a hint runs as printed, and never names a repo by guess."""

import os
from collections.abc import Sequence
from dataclasses import replace

from fetchsafe.check.results import STORED_TWICE
from fetchsafe.commands.query import Query
from fetchsafe.core.model import RepoId
from fetchsafe.core.report import Check, Finding
from fetchsafe.core.text import shell_word
from fetchsafe.runtime.settings import Settings, absolute
from fetchsafe.stores import disk
from fetchsafe.stores.hf_cache.layout import is_cached_repo
from fetchsafe.stores.leftovers import PARTIAL
from fetchsafe.stores.store import Store

_BY_KIND = {
    "other-model": "nothing was changed. If it is an older version, use the verify command with --revision; "
    "to replace it with the repo's files, use the get command with --local-dir",
    "shadowing": "unless you mean to load that file, move it out of the folder",
    "unproven": "if you know where these files came from, name that to the verify command, with --repo and --revision",
    "elsewhere": "run it again with --lock and no folder, which takes in both caches",
    "partly-pulled": "to have the model whole, and keep it so, download it with the get command",
    "no-weights": "if you want the weights, download the repo again with the get command",
    "no-snapshot": "download that revision again with the get command, or name the commit that is here when loading",
    "only-partials": "download that repo again to finish it, or give it up with: fetchsafe clean",
    "too-large": "raise ulimit -v and ulimit -d; a record over 1 GiB cannot be read at all",
    "nothing-there": "check the path",
    "unreadable": "check the files' permissions and the disk",
    "in-progress": "run it again when the download has ended",
    "changing": "run it again when the download has ended",
    "newer-record": "upgrade fetchsafe",
    "mixed-commits": "download the version that you want into the folder, using the get command with --local-dir",
}


def command(verb: str, words: Sequence[str]) -> str:
    return " ".join(["fetchsafe", verb, *(shell_word(word, disk.WINDOWS) for word in words)])


def as_argument(path: str) -> str:
    return os.path.join(os.curdir, path) if path.startswith("-") else path


def as_words(query: Query) -> list[str]:
    """The command line that names the same files again. A URL with a password is left out."""
    words = [as_argument(name) for name in query.names] + ["--all"] * query.all + ["--guess"] * query.guess
    for flag in ("repo", "revision", "repo_type", "lock", "cache_dir", "endpoint"):
        value = getattr(query, flag)
        if value is not None and not ("://" in os.fspath(value) and "@" in os.fspath(value)):
            words += ["--" + flag.replace("_", "-"), as_argument(os.fspath(value))]
    return words


def to_get(
    settings: Settings, store: Store, repo: RepoId, *words: str, folder: str | None = None, endpoint: str | None = None
) -> str:
    """The command that fetches into this store. `folder` is the root, where the store is only a part of one."""
    if store.cache_dir is None:
        words += ("--local-dir", folder or store.path)
    elif settings.given_cache_dir or store.cache_dir != settings.cache_dir:
        words += ("--cache-dir", store.cache_dir)
    return command("get", [str(repo), *words, *as_words(Query(endpoint=endpoint))])


def after_check(report: Check, query: Query, *, is_repair_tried: bool = False, could_guess: bool = False) -> str | None:
    """`could_guess` says that a folder's name was kept from the endpoint."""
    serious = [finding for finding in report.findings if finding.severity != "note"]
    if not serious:
        return _to_clean(report) or _to_share(report, query)
    if hint := _to_replace(serious, query) or (None if is_repair_tried else _to_repair(serious, query)):
        return hint
    if report.status == "broken-upstream":
        return "downloading again will not help; try another revision or upload of this model"
    return _to_name_the_repo(serious, report, query, could_guess) or _for_the_rest(serious, report, query)


def _to_replace(serious: list[Finding], query: Query) -> str | None:
    if left := next((finding for finding in serious if finding.left_in_place), None):
        words = [*as_words(_narrowed(query, left)), "--replace-changed"]
        return f"to replace what was left, and keep a copy of it: {command('repair', words)}"
    return None


def _to_repair(serious: list[Finding], query: Query) -> str | None:
    # A file that is not checked has a price only if a repair can tell what it is.
    mendable = [f for f in serious if f.repo and (f.severity == "damage" or f.bytes_to_fetch is not None)]
    if not mendable:
        return None
    repair = command("repair", as_words(_narrowed(query, mendable[0])))
    if any(finding.severity == "damage" for finding in serious):
        return repair
    return f"a repair compares the bytes, and leaves a file that is someone's work: {repair}"


def _to_name_the_repo(serious: list[Finding], report: Check, query: Query, could_guess: bool) -> str | None:
    """For damaged or unproven files that are not known to be any repo's."""
    damage = [finding for finding in serious if finding.severity == "damage"]
    candidates = damage or [finding for finding in serious if finding.kind == "unproven"]
    anonymous = next((finding for finding in candidates if not finding.repo), None)
    if anonymous is None:
        return None
    if damage and anonymous.size is not None and (query.repo or _is_in_known_folder(anonymous, report)):
        path = disk.under(str(anonymous.folder), anonymous.path)
        return f"nothing says where {path} came from: remove it, or use the repair command on it, with --repo URL"
    if query.repo:
        return None
    by_guess = "add --guess to send folders' names to the Hub, or " if could_guess else ""
    verb = "repair" if damage else "verify"
    return f"nothing says where {anonymous.folder} came from: {by_guess}use the {verb} command on it, with --repo"


def _for_the_rest(serious: list[Finding], report: Check, query: Query) -> str:
    kinds = {finding.kind for finding in serious}
    if any(finding.severity == "damage" for finding in serious):
        is_outage = report._unchecked_hint is not None or kinds & {"connection", "server"}
        return "run it again when the server answers" if is_outage else "no good copy of the remaining files was found"
    if hint := next((hint for kind, hint in _by_kind(report, query).items() if kind in kinds), None):
        return hint
    if any(finding.path == "." and finding.commit for finding in serious):
        return "run it again when the server answers, or add --offline to use only the digests that are saved here"
    return "see the lines above"


def _is_in_known_folder(finding: Finding, report: Check) -> bool:
    """Whether the finding's own folder, or its cached repo, is known to be some repo's."""
    folder, known = str(finding.folder), [target.path for target in report.targets if target.repo]
    return any(
        disk.is_inside(path, folder) or (is_cached_repo(path) and disk.is_inside(folder, path)) for path in known
    )


def _by_kind(report: Check, query: Query) -> dict[str, str]:
    by_kind = dict(_BY_KIND)
    by_kind["unproven"] = report._unchecked_hint or by_kind["unproven"]
    if query.all:
        by_kind["nothing-there"] = "list your models' folders in the config file, and see that their disks are mounted"
    elif not query.names:
        by_kind["nothing-there"] = "if your models are elsewhere, name their folder, or their cache with --cache-dir"
    return by_kind


def _narrowed(query: Query, damage: Finding) -> Query:
    """What the user has stated is passed on for one model at a time."""
    if not (query.names[1:] and (query.repo or query.revision)):
        return query
    where = disk.under(str(damage.folder), damage.path)
    names = (name for name in query.names if os.path.join(where, "").startswith(os.path.join(absolute(name), "")))
    return replace(query, names=(next(names, str(damage.folder)),))


def _to_share(report: Check, query: Query) -> str | None:
    """`clean` takes one folder, and compares it with the usual places."""
    if not any(finding.kind == STORED_TWICE for finding in report.findings):
        return None
    named = [as_argument(os.fspath(name)) for name in (*query.names, query.cache_dir) if name and os.path.isdir(name)]
    words = [*named[:1], "--duplicates", *as_words(Query(endpoint=query.endpoint))]
    return f"to see which copies can share their space: {command('clean', words)}"


def _to_clean(report: Check) -> str | None:
    """One command serves a folder, a cached repo, or all the repos of a cache."""
    folders = {f.folder for f in report.findings if f.kind == PARTIAL and f.folder}
    if len(folders) > 1 and all(map(is_cached_repo, folders)):
        folders = {os.path.dirname(folder) for folder in folders}
    return (
        f"to free the space of unfinished downloads: {command('clean', list(folders))}" if len(folders) == 1 else None
    )

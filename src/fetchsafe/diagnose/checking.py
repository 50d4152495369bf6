"""Runs the ordinary check on a model that a log names, and describes the copies that the check has covered."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from fetchsafe.commands import hints
from fetchsafe.commands.query import Query
from fetchsafe.commands.verify import verify_query
from fetchsafe.core.errors import FetchsafeError
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import Entry, FileList, RepoId, is_hash
from fetchsafe.core.registries import HUB_REGISTRY
from fetchsafe.core.report import Check, Finding, Severity, Target
from fetchsafe.diagnose.logs import Clues
from fetchsafe.names.paths import STATE_FOLDER
from fetchsafe.names.roles import is_needed_to_load, role_of, suffix_of
from fetchsafe.names.shards import series_of
from fetchsafe.runtime.settings import absolute
from fetchsafe.session import Session
from fetchsafe.stores import disk
from fetchsafe.stores.hf_cache.layout import is_cached_repo, refs_to, snapshot_folder
from fetchsafe.stores.saved_file_lists import saved_file_list
from fetchsafe.stores.store import ancestors

_TEXT_SUFFIXES = ("json", "jinja", "txt", "py", "md", "yaml", "yml")
_BROKEN_KINDS = ("lfs-pointer", "web-page", "error-body", "truncated", "zeroed", "malformed")


@dataclass(frozen=True, eq=False)
class ModelCopy:
    """A folder or snapshot that was checked: the files that it holds, and those that its repo has."""

    folder: str
    """The folder that corresponds to the repo's root. File names are relative to it."""
    files: frozenset[str]
    only: str | None = None
    """The one file or subfolder that was checked, if the check did not cover the whole folder."""
    repo: RepoId | None = None
    commit: str | None = None
    branch: str | None = None
    """The branch on which the endpoint may be asked for a newer commit."""
    file_list: FileList | None = None
    cache_dir: str | None = None
    is_default: bool = False
    """Whether this is the cache's snapshot of main, which a loader takes unless it names a revision."""

    @property
    def entries(self) -> Mapping[str, Entry]:
        return self.file_list.entries if self.file_list else {}

    @property
    def is_listed_whole(self) -> bool:
        return self.file_list is not None and self.file_list.whole

    @property
    def has_weights(self) -> bool:
        return "weights" in map(role_of, self.files)

    def path(self, name: str) -> str:
        return disk.under(self.folder, name)

    def covers(self, name: str) -> bool:
        return self.only is None or name == self.only or name.startswith(self.only + "/")

    def is_extra(self, name: str) -> bool:
        """Whether the check passed over this file because the repo does not have it."""
        return self.file_list is not None and name not in self.entries and name != self.only


@dataclass(frozen=True)
class ModelFile:
    """A file of a checked copy, present or absent."""

    copy: ModelCopy
    name: str

    @property
    def path(self) -> str:
        return self.copy.path(self.name)

    @property
    def base_name(self) -> str:
        return self.name.rpartition("/")[2]

    @property
    def entry(self) -> Entry | None:
        return self.copy.entries.get(self.name)

    @property
    def is_present(self) -> bool:
        return self.name in self.copy.files

    def finding(self, kind: str, severity: Severity, detail: str) -> Finding:
        copy = self.copy
        return Finding(
            self.name,
            kind,
            severity,
            detail,
            repo=copy.repo.full_id if copy.repo else None,
            repo_type=copy.repo.type if copy.repo else None,
            commit=copy.commit,
            folder=copy.folder,
            expected_size=self.entry.size if self.entry else None,
        )


def files_of(copies: Iterable[ModelCopy]) -> list[ModelFile]:
    return [ModelFile(copy, name) for copy in copies for name in sorted(copy.files)]


def path_of(finding: Finding) -> str:
    return disk.under(finding.folder or os.curdir, finding.path)


def stops_a_loader(finding: Finding, clues: Clues) -> bool:
    """Whether this damage can explain the log's error. If that names a kind of file, only that kind can."""
    error = clues.read_error
    is_read = error.may_be_about(finding.path) if error else is_needed_to_load(finding.path)
    return finding.severity == "damage" and is_read and not is_edit(finding)


def is_edit(finding: Finding) -> bool:
    """Whether the check has found a text file changed, and still well-formed."""
    return finding.kind == "mismatch" and suffix_of(finding.path) in _TEXT_SUFFIXES


def is_broken_original(finding: Finding) -> bool:
    """Whether the check has noted a data file that matches the repo's and is broken all the same."""
    return finding.severity == "note" and finding.kind in _BROKEN_KINDS and role_of(finding.path) == "data"


def check_cheapest_first(session: Session, query: Query, clues: Clues) -> Check:
    """Check sizes and headers, then the shard that was being loaded, then every byte. Stop at the first damage."""
    quick = verify_query(session, replace(query, quick=True))
    damage = [finding for finding in quick.findings if stops_a_loader(finding, clues)]
    if damage and all(target.listed for target in quick.targets):
        return quick
    # A quick check that had no file list cannot tell damage from a fault upstream, so it only yields suspects.
    suspects = [path_of(finding) for finding in damage] or _shards_being_loaded(session, query, quick, clues)
    if suspects and all(map(os.path.isfile, suspects)):
        found = verify_query(session, replace(query, names=tuple(suspects)))
        if any(stops_a_loader(finding, clues) for finding in found.findings):
            return _as_check_of_whole(found, quick, query)
    return verify_query(session, query)


def _shards_being_loaded(session: Session, query: Query, quick: Check, clues: Clues) -> list[str]:
    """The paths of the shards at which progress such as `16/30` has stopped."""
    if clues.shards_loaded is None:
        return []
    loaded, total = clues.shards_loaded
    series = defaultdict(list)
    for file in files_of(copies_in(session, query, quick)):
        if key := series_of(file.name):
            series[file.copy, key].append(file.path)
    return [paths[loaded] for paths in series.values() if loaded < len(paths) == total]


def _as_check_of_whole(found: Check, quick: Check, query: Query) -> Check:
    """Report damage in single files under their model's name, so that the hint repairs the whole model."""
    if len(quick.targets) == 1:
        one = found.targets[0]
        whole = quick.targets[0]
        found.targets = [replace(one, path=whole.path, files=whole.files, size=whole.size, status="damaged")]
    found.hint = hints.after_check(found, query)
    return found


def copies_in(session: Session, query: Query, report: Check) -> list[ModelCopy]:
    """The copies that a check of one name has covered. A cached repo has one for each snapshot."""
    named = absolute(query.names[0])
    return [copy for target in report.targets for copy in _copies_of(session, target, named)]


def _copies_of(session: Session, target: Target, named: str) -> Iterator[ModelCopy]:
    repo = _repo_of(target)
    if is_cached_repo(target.path):
        for commit in target.commits:
            folder = snapshot_folder(target.path, commit)
            only = next(("/".join(below) for root, below in ancestors(named) if root == folder and below), None)
            cache_dir = os.path.dirname(target.path)
            file_list, branch = _file_list_and_branch(session, target, commit, cache_dir, None)
            refs = refs_to(target.path, commit)
            if branch and refs and branch not in refs:
                branch = refs[0]
            names = _names_in(folder, only)
            yield ModelCopy(folder, names, only, repo, commit, branch, file_list, cache_dir, is_default="main" in refs)
        return
    # An app's model may be reported under the path of its file list, which lies apart from its files.
    is_manifest = target.app and os.path.isfile(target.path) and role_of(target.path) == "other"
    checked = named if is_manifest else target.path
    pinned = next(iter(target.commits), None)
    states = (disk.under(root, STATE_FOLDER) for root, _ in ancestors(checked))
    state = next(filter(os.path.isdir, states), None)
    file_list, branch = _file_list_and_branch(session, target, pinned, session.settings.cache_dir, state)
    folder, only = _repo_root(checked, file_list)
    yield ModelCopy(folder, _names_in(folder, only), only, repo, pinned, branch, file_list)


def _repo_of(target: Target) -> RepoId | None:
    if not (target.repo and target.repo_type):
        return None
    registry, _, name = target.repo.rpartition("://")
    return RepoId(name, target.repo_type, registry or HUB_REGISTRY)


def _file_list_and_branch(
    session: Session, target: Target, commit: str | None, cache_dir: str, state: str | None
) -> tuple[FileList | None, str | None]:
    """The file list that the check used, and the branch that led to it.

    The endpoint is asked only about a repo that the check has listed, and that did not come from another endpoint.
    """
    repo = _repo_of(target)
    if not (repo and commit and target.listed):
        return None, None
    record = saved_file_list(cache_dir, state, repo, commit, lambda _: True)
    if record and repo.is_on_hub and record.endpoint not in (None, session.settings.endpoint):
        return record.file_list, None
    branches = [name for name in record.revisions if not is_hash(name)] if record else []
    branch = branches[0] if branches else repo.default_branch
    if not (record and record.file_list.whole):
        with contextlib.suppress(Fault, FetchsafeError):
            return session.catalog.file_list(repo, commit, branch=branch), branch
    return record.file_list if record else None, branch


def _repo_root(checked: str, file_list: FileList | None) -> tuple[str, str | None]:
    """Split a checked path into the repo's root and the part below it, so that the most names match the file list."""
    folder, only = (checked, None) if os.path.isdir(checked) else os.path.split(checked)
    if file_list is None:
        return folder, only
    names = _names_in(folder, only)
    best, most_matches = (folder, only), 1
    for root, below in ancestors(folder):
        matches = sum("/".join([*below, name]) in file_list.entries for name in names)
        if matches >= most_matches:
            best, most_matches = (root, "/".join([*below, *filter(None, [only])]) or None), matches
    return best


def _names_in(folder: str, only: str | None) -> frozenset[str]:
    """The files and links at or under `only`, outside the hidden folders in which tools keep their notes."""
    start = disk.under(folder, only) if only else folder
    if only and not os.path.isdir(start):
        return frozenset([only] if os.path.lexists(start) else [])
    names = set()
    with contextlib.suppress(OSError):  # the check has reported a folder that cannot be read
        for name, _ in disk.walk(start, lambda name: "/." in f"/{name}", f"{only}/" if only else ""):
            names.add(name)
    return frozenset(names)

"""Divides what a check has resolved into the models that `list` shows and `update` works on. Nothing is hashed."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from fetchsafe.check.examine import Resolved
from fetchsafe.check.expected import Model, Version
from fetchsafe.core.model import Entry, RepoId, is_hash
from fetchsafe.names.roles import is_needed_to_load, role_of
from fetchsafe.names.shards import series_of
from fetchsafe.stores import disk
from fetchsafe.stores.destination import Destination
from fetchsafe.stores.hf_cache.layout import commit_in_ref, ref_names
from fetchsafe.stores.llama_cpp import LlamaModel
from fetchsafe.stores.scan import Origin, Trust
from fetchsafe.stores.single_file import RenamedDestination
from fetchsafe.stores.state.records import Asked
from fetchsafe.stores.store import Store


@dataclass(frozen=True, eq=False)
class Holding:
    """One model on the disk: a snapshot, one repo's part of a folder, an app's model, or a loose file."""

    store: Store
    model: Model
    names: tuple[str, ...]
    """Its files that are here, by their names in the model's scan."""
    version: Version | None = None
    asked: Asked = field(default_factory=Asked)
    """Its `revision` is the one to follow. None if nothing tells."""
    is_single: bool = False
    """Its files have notes of their own, and names that the user chose."""

    @property
    def repo(self) -> RepoId | None:
        return self.version.repo if self.version else None

    @property
    def commit(self) -> str | None:
        return self.version.commit if self.version else None

    @property
    def is_in_cache(self) -> bool:
        return self.store.cache_dir is not None

    @property
    def is_folder(self) -> bool:
        """Whether it is a download into a plain folder, where anyone may keep other files too."""
        return self.version is not None and not (self.is_single or isinstance(self.model.scan.origin, Origin))

    @property
    def is_downloading(self) -> bool:
        """A download into a folder of loose files is a holding of its own, with no files yet."""
        return self.model.scan.is_downloading and not (self.names and (self.is_single or not self.version))

    @property
    def is_extra(self) -> bool:
        """Whether it is weights of unknown origin that lie among a download's files."""
        return self.version is None and any(each.repo and not each.origin.renamed for each in self.model.versions)

    @property
    def path(self) -> str:
        """What to call it on a command line."""
        scan = self.model.scan
        if self.is_in_cache or self.is_folder:
            return disk.plain_path(scan.folder)
        if isinstance(scan.origin, Origin) or not self.names:
            return self.store.path
        group = self.model.weights_group(self.names[0])
        has_config = group.endswith("/") and not self.is_single and "config" in map(role_of, self.names)
        return disk.plain_path(os.path.normpath(scan.path(group if has_config else self.names[0])))

    @cached_property
    def repo_paths(self) -> dict[str, str]:
        """The repo's name for each of `names`."""
        if isinstance(self.store, LlamaModel):
            return {name: self.store.path_in_repo(name) for name in self.names}
        return {name: each.entry.path if (each := self.model.expected.get(name)) else name for name in self.names}

    def noted(self, name: str) -> Entry | None:
        expected = self.model.expected.get(name)
        return expected.entry if expected else None

    @cached_property
    def absent(self) -> list[str]:
        """The files that were asked for and are not here, and links that lead nowhere."""
        scan, expected = self.model.scan, self.model.expected
        if not self.version or self.is_single:
            return []
        required = {name for name, each in expected.items() if each.required and each.version.repo == self.repo}
        return sorted(filter(scan.covers, required.union(scan.flawed).difference(scan.files)))

    @property
    def is_unfinished(self) -> bool:
        return self.version is not None and not self.version.origin.pending.isdisjoint(self.absent)

    @property
    def pinned_by(self) -> str | None:
        """What holds it at its commit, as far as the disk tells. Only the registry knows a tag from a branch."""
        revision = self.asked.revision or ""
        if self.asked.by_lock:
            return "a lock file"
        if self.model.scan.is_pulled and not (self.version and self.version.selected):
            return "serve --pull"  # an update would select its files, and so keep them from eviction
        return "its commit" if is_hash(revision) else None

    def destination(self, commit: str) -> Destination:
        """The place for this model's files at a commit."""
        assert self.repo
        if isinstance(self.store, LlamaModel):
            return self.store.destination_for_update(commit)
        if self.is_single:
            paths = {path: self.model.scan.path(name) for name, path in self.repo_paths.items()}
            return RenamedDestination(paths, self.repo, commit, self.asked.revision)
        return self.store.destination(self.repo, commit)


def holdings_in(resolved: Resolved) -> Iterator[Holding]:
    store = resolved.store
    if store.cache_dir:
        yield from _in_cache(store, resolved.models)
        return
    for model in resolved.models:
        if isinstance(model.scan.origin, Origin):
            asked = Asked(model.scan.origin.branch)
            yield Holding(store, model, tuple(sorted(model.scan.files)), model.main, asked)
        else:
            yield from _in_folder(store, model)


def _in_cache(store: Store, models: tuple[Model, ...]) -> Iterator[Holding]:
    """The snapshots that a ref names or that were fetched by their commit; failing those, the newest one."""
    if not (store.repo and models):
        return
    root, default = disk.long_path(store.path), store.repo.default_branch
    names = sorted(ref_names(root), key=lambda name: (name != default, name))
    refs = {name: commit_in_ref(root, name) for name in names}

    def holding(model: Model, revision: str | None) -> Holding:
        version = model.versions[0]
        asked = version.origin.asked._replace(revision=revision)
        return Holding(store, model, tuple(sorted(model.scan.files)), version, asked)

    found = []
    for model in models:
        commit, fetched_by = model.versions[0].commit, model.versions[0].origin.revisions
        ref = next((name for name in refs if refs[name] == commit), None)
        if ref or commit in fetched_by:
            found.append(holding(model, ref or commit))
    if not found:
        newest = max(models, key=lambda model: max((stat.mtime_ns for stat in model.scan.files.values()), default=0))
        # `hf download --local-dir` moves a ref to a commit that has no snapshot.
        stranded = [name for name, commit in refs.items() if not os.path.isdir(disk.under(root, f"snapshots/{commit}"))]
        origin = newest.versions[0].origin
        unwritten = [origin.branch] if origin.branch and origin.branch not in refs else []
        found.append(holding(newest, [*stranded, *unwritten, origin.commit][0]))
    yield from (each for each in found if each.names or each.absent or each.model.scan.is_downloading)


def _in_folder(store: Store, model: Model) -> Iterator[Holding]:
    """Files with notes of their own, then each repo's download, then the weights that nothing explains."""
    scan = model.scan
    left = sorted(filter(scan.covers, scan.files))
    found = list(_single_files(store, model, left))
    firsts = {str(version.repo).lower(): version for version in reversed(model.versions) if not version.origin.renamed}
    for version in (each for each in model.versions if each in firsts.values()):
        taken = {name for each in found for name in each.names}
        names = tuple(name for name in left if name not in taken and _belongs_to(version, model, name))
        found.append(Holding(store, model, names, version, _asked_of(version, model)))
    found = [each for each in found if each.names or each.is_unfinished]
    taken = {name for each in found for name in each.names}
    found += _loose_weights(store, model, [name for name in left if name not in taken])
    yield from found
    if scan.is_downloading and not any(each.is_downloading for each in found):
        yield Holding(store, model, ())


def _loose_weights(store: Store, model: Model, names: list[str]) -> Iterator[Holding]:
    """One for each set of weights. One that has a config takes in the other files below that."""
    groups: dict[str, list[str]] = defaultdict(list)
    for name in (name for name in names if role_of(name) == "weights"):
        groups[model.weights_group(name)].append(name)
    for group, weights in groups.items():
        below = [name for name in names if name.startswith(group.lstrip("/"))] if group.endswith("/") else []
        yield Holding(store, model, (*weights, *(name for name in below if role_of(name) != "weights")))


def _single_files(store: Store, model: Model, names: list[str]) -> Iterator[Holding]:
    """One for each file that has a note of its own, or for the shards of one set."""
    groups: dict[tuple[object, ...], list[str]] = defaultdict(list)
    for name in names:
        if (expected := model.expected.get(name)) and name in expected.version.origin.renamed:
            series = series_of(expected.entry.path)
            groups[(expected.version.repo, posixpath.dirname(name), series) if series else (name,)].append(name)
    for group in groups.values():
        version, asked = model.expected[group[0]].version, Asked(model.scan.file_notes[group[0]].revision)
        yield Holding(store, model, tuple(group), version, asked, is_single=True)


def _belongs_to(version: Version, model: Model, name: str) -> bool:
    """Where a download noted its files, a README that it never fetched is the user's, though the repo has one too."""
    origin, expected = version.origin, model.expected.get(name)
    has_noted_its_files = bool(origin.digests or (origin.selected and origin.file_list))
    if expected is None:
        may_be_unnoted = version is model.main and (name in model.unknown or role_of(name) == "weights")
        return origin.claims(name) or (may_be_unnoted and not has_noted_its_files)
    if str(expected.version.repo).lower() != str(version.repo).lower():
        return False
    is_implied = expected.trust is Trust.STATED and is_needed_to_load(name)
    return expected.trust is Trust.SAVED or is_implied or not has_noted_its_files


def _asked_of(version: Version, model: Model) -> Asked:
    """What our newest record of the repo says. Another tool may have moved the folder to another commit since."""
    notes, origin = model.scan.origin, version.origin
    assert not isinstance(notes, Origin)
    record = next((each for each in notes.records if version.repo and version.repo.is_same(each.repo)), None)
    if record and record.commit == version.commit:
        by_commit = record.commit if record.commit in record.revisions else None
        return record.asked._replace(revision=record.asked.revision or by_commit or record.branch or origin.branch)
    return Asked(origin.branch, selections=record.asked.selections if record else ())

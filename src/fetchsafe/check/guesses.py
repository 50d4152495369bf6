"""Origins for a folder whose notes name no repo. A name that is made up here leaves the machine only with consent."""

import contextlib
import json
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import islice, product

from fetchsafe.check.context import Context
from fetchsafe.check.expected import Version
from fetchsafe.check.placing import is_noise
from fetchsafe.check.structure import inspect_file
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import Algorithm, Digest, Entry, FileList, RepoId, is_hash
from fetchsafe.core.units import MIB
from fetchsafe.names.quants import is_gguf
from fetchsafe.names.reference import is_repo_id, repo_in_url
from fetchsafe.names.roles import role_of
from fetchsafe.stores import disk, kinds
from fetchsafe.stores.hf_cache.kind import whole_cache
from fetchsafe.stores.scan import Origin, Scan, Trust
from fetchsafe.stores.store import Statement, StoreKind, ancestors

MOST_GUESSES = 4
"""The most names that are guessed for one folder."""
MOST_MISSES = 200
"""The most names unknown to the endpoint that one command may send."""


class _WeightIndex:
    """The weight files of known commits: the kinds of digest for each size, and the origins of each content."""

    def __init__(self) -> None:
        self.algorithms: dict[int, set[Algorithm]] = defaultdict(set)
        self.origins: dict[tuple[int, Digest], dict[tuple[RepoId | None, str | None], Origin]] = defaultdict(dict)

    def add(self, origin: Origin) -> None:
        for entry in origin.file_list.entries.values() if origin.file_list else ():
            if entry.size and role_of(entry.path) == "weights":
                self.algorithms[entry.size].add(entry.digest.algorithm)
                self.origins[entry.size, entry.digest].setdefault((origin.repo, origin.commit), origin)


class Guesses:
    """Proposes origins, and remembers for one command what is known here and what the endpoint lacks."""

    def __init__(
        self, context: Context, ask: Callable[[str], bool] | None = None, *, is_only_checking: bool = False
    ) -> None:
        """`ask` is given the first name that could be sent, unless the settings allow guessing already.

        With `is_only_checking`, no file list will be stored, so a briefer kind will do.
        """
        self._context, self._ask, self._is_only_checking = context, ask, is_only_checking
        self._may_send = context.settings.guess
        self._misses: set[RepoId] = set()
        self._hits: dict[RepoId, FileList] = {}
        self._learnt = _WeightIndex()
        self._commits: dict[str, FileList] = {}
        self.has_withheld = False
        """Whether a name was kept from the endpoint that might have identified a folder."""

    def learn(self, version: Version) -> None:
        """Another folder's origin, which may explain a bare copy."""
        if version.repo and version.file_list:
            self._commits[version.file_list.commit] = version.file_list
            self._learnt.add(replace(version.origin, commit=version.commit, file_list=version.file_list))

    def by_app_layout(self, scan: Scan) -> Origin | None:
        """The repo that an app's own folders spell. The app fetched it under that name, so the name is no guess."""
        for place, below in ancestors(os.path.realpath(disk.plain_path(scan.folder))):
            kind = self._app_places.get(place)
            if kind and kind.repo_at and (repo := kind.repo_at(below)):
                return Origin(repo)
        return None

    def for_folder(self, scan: Scan) -> Iterator[Origin]:
        """Origins to try for a folder, each with a file list. Those that need no network come first."""
        weights = [name for name in scan.files if scan.covers(name) and role_of(name) == "weights"]
        if weights:
            yield from self._by_digest(scan, weights)
            for repo in self._names(scan):
                if file_list := self._file_list(repo, scan):
                    yield Origin(repo, trust=Trust.GUESSED, file_list=file_list)

    def by_commit(self, scan: Scan, commit: str) -> FileList | None:
        """hf notes a commit and no repo. Another folder here, or a guess, that has this commit tells it."""
        if commit in self._commits:
            return self._commits[commit]
        for repo in self._names(scan):
            if len(self._misses) < MOST_MISSES and repo not in self._misses:
                try:
                    return self._context.catalog.file_list(repo, commit)
                except Fault as fault:
                    self._note_miss(repo, fault)
        return None

    def may_know(self, scans: list[Scan]) -> list[Scan]:
        """Without hashing: the folders that may be identified. Their likeliest names are asked about side by side."""
        unknown = [scan for scan in scans if not self._may_know_here(scan)]
        to_ask = [scan for scan in unknown if self._may_send and _weight_sizes(scan)]
        self._ask_endpoint({repo: scan for scan in to_ask for repo in islice(self._names(scan), 1)})
        unknown = [scan for scan in unknown if not self._may_know_by_name(scan)]
        return [scan for scan in scans if not any(scan is other for other in unknown)]

    def _may_know_here(self, scan: Scan) -> bool:
        sizes = _weight_sizes(scan)
        is_size_known = any(size in self._cached.algorithms or size in self._learnt.algorithms for size in sizes)
        return is_size_known or self.by_app_layout(scan) is not None

    def _may_know_by_name(self, scan: Scan) -> bool:
        sizes = _weight_sizes(scan)
        file_lists = (self._file_list(repo, scan) for repo in self._names(scan)) if sizes and self._may_send else ()
        return any(entry.size in sizes for each in file_lists if each for entry in each.entries.values())

    @cached_property
    def _app_places(self) -> dict[str, StoreKind]:
        having = (kind for kind in kinds.all_kinds() if kind.repo_at)
        return {os.path.realpath(place): kind for kind in having for place in kind.usual_places(self._context.settings)}

    def _file_list(self, repo: RepoId, scan: Scan) -> FileList | None:
        """The file list of the repo's main branch. An earlier answer still serves once no more may be asked."""
        self._ask_endpoint({repo: scan})
        return self._hits.get(repo)

    def _ask_endpoint(self, repos: dict[RepoId, Scan]) -> None:
        """A list from one call is good for the folders whose files it names. Any other folder gets the full list."""
        asked: dict[RepoId, Collection[str] | None] = {}
        for repo, scan in repos.items():
            names = [name for name in (*scan.files, *scan.flawed) if not is_noise(name)]
            if known := self._hits.get(repo):
                asked |= {} if all(name in known.entries for name in names) else {repo: None}
            elif repo not in self._misses and len(self._misses) + len(asked) < MOST_MISSES:
                asked[repo] = names if self._is_only_checking else None
        for repo, answer in self._context.catalog.file_lists_at_main(asked).items():
            if isinstance(answer, Fault):
                self._hits.pop(repo, None)
                self._note_miss(repo, answer)
            else:
                self._hits[repo] = answer

    def _note_miss(self, repo: RepoId, fault: Fault) -> None:
        if not self._context.catalog.unavailable and fault.kind != "no-revision":
            self._misses.add(repo)

    def _is_flat(self, parent: str) -> bool:
        """Whether this folder seems to hold `org_name` folders, and to be no owner itself."""

        def owns_any(repos: Collection[RepoId]) -> bool:
            return any(repo.id.partition("/")[0] == parent for repo in repos)

        # text-generation-webui keeps them under a folder that is always called `models`.
        return parent == "models" or (owns_any(self._misses) and not owns_any(self._hits))

    def _by_digest(self, scan: Scan, weights: list[str]) -> Iterator[Origin]:
        found: dict[tuple[RepoId | None, str | None], Origin] = {}
        for name, index in product(weights, (self._learnt, self._cached)):
            stat = scan.files[name]
            for algorithm in index.algorithms.get(stat.size, ()) if len(found) < MOST_GUESSES else ():
                digest = self._context.hashes.digest_to_look_up(scan.path(name), stat, algorithm)
                for version, origin in islice(index.origins.get((stat.size, digest), {}).items(), MOST_GUESSES):
                    found.setdefault(version, origin)
        return (
            Origin(each.repo, each.commit, each.branch, Trust.GUESSED, file_list=each.file_list)
            for each in islice(found.values(), MOST_GUESSES)
        )

    @cached_property
    def _cached(self) -> _WeightIndex:
        """The weights of the cache's models."""
        known = _WeightIndex()
        with contextlib.suppress(OSError):
            for store in whole_cache(self._context.settings.cache_dir, Statement()):
                with contextlib.suppress(OSError):
                    for scan in store.scan() if store.repo and store.repo.type == "model" else ():
                        origin = _with_file_list(scan)
                        known.add(origin)
                        if origin.file_list:
                            self._context.catalog.note_origin(origin.file_list)
        return known

    def _names(self, scan: Scan) -> Iterator[RepoId]:
        """The repos that the folder's path and files suggest. None, unless the user lets them be sent."""
        seen: set[str] = set()
        weights = [name for name in scan.files if role_of(name) == "weights"]
        for name in _spellings(scan, weights, self._is_flat, self._context):
            if "/" in name and is_repo_id(name) and name.lower() not in seen:
                if len(seen) == MOST_GUESSES or not self._is_allowed(name):
                    return
                seen.add(name.lower())
                yield RepoId(name)

    def _is_allowed(self, name: str) -> bool:
        if self._context.settings.offline:
            return False
        ask, self._ask = self._ask, None
        self._may_send = self._may_send or bool(ask and ask(name))
        self.has_withheld |= not self._may_send
        return self._may_send


def _spellings(scan: Scan, weights: list[str], is_flat: Callable[[str], bool], context: Context) -> Iterator[str]:
    """`org--name`, `org/name` and `org_name` as folders; what the files say; and a repo's subfolder."""
    parts = disk.plain_path(scan.folder).split(os.sep)[::-1] + [""] * 2
    name, parent, grandparent = parts[:3]
    if "--" in name:
        yield name.removeprefix("models--").replace("--", "/", 1)
    layouts = [f"{parent}/{name}", name.replace("_", "/", 1)]
    yield from reversed(layouts) if is_flat(parent) else layouts
    for gguf in [name for name in weights if is_gguf(name)][:1]:
        for source in inspect_file(gguf, scan.path(gguf), context.monitor).sources:
            yield repo.id if (repo := repo_in_url(source)) else source
    with contextlib.suppress(OSError, ValueError, RecursionError, AttributeError):
        yield str(json.loads(disk.read_small(scan.path("config.json"), MIB) or b"{}").get("_name_or_path"))
    if "config.json" not in scan.files:
        yield f"{grandparent}/{parent}"


def _with_file_list(scan: Scan) -> Origin:
    """Where no file list was saved, the blobs' names stand in for it."""
    origin = scan.origin
    assert isinstance(origin, Origin) and origin.repo and origin.commit
    if origin.file_list:
        return origin
    blobs = {name: blob for name, blob in scan.links.items() if is_hash(blob) and name in scan.files}
    entries = {n: Entry(n, scan.files[n].size, Digest.of(blob, lfs=len(blob) == 64)) for n, blob in blobs.items()}
    return replace(origin, file_list=FileList(origin.repo, origin.commit, entries, whole=False))


def _weight_sizes(scan: Scan) -> set[int]:
    return {stat.size for name, stat in scan.files.items() if role_of(name) == "weights"}

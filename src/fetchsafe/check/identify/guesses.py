"""Origins for a folder that has no notes. Each is a guess until the folder's weights confirm it."""

import contextlib
import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property

from fetchsafe.check.context import Context
from fetchsafe.check.identify.identity import Identity
from fetchsafe.check.identify.likeness import likeness
from fetchsafe.check.structure import inspect_file
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import Digest, Entry, Manifest, RepoId, is_hash
from fetchsafe.core.units import MIB
from fetchsafe.names.quants import is_gguf
from fetchsafe.names.reference import is_repo_id, repo_in_url
from fetchsafe.names.roles import role_of
from fetchsafe.stores import disk
from fetchsafe.stores.hf_cache.paths import whole_cache
from fetchsafe.stores.scan import Origin, Scan
from fetchsafe.stores.store import Statement

MOST_GUESSES = 4
"""For one folder."""
MOST_MISSES = 200
"""Names that the endpoint does not know, for one command."""
_COPIES = ("incomplete-copy", "changed-copy")


class Guesses:
    """Proposes listings, and remembers for one command what is known here and what the endpoint lacks."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._misses: set[RepoId] = set()
        self._hits: set[RepoId] = set()
        self._learnt: dict[int, list[tuple[Entry, Origin]]] = defaultdict(list)

    def learn(self, origin: Origin, listing: Manifest) -> None:
        """Another folder's origin, which may explain a bare copy."""
        if origin.repo and origin.witness != "guess":
            _index(self._learnt, replace(origin, listing=listing))

    def for_folder(self, scan: Scan) -> Iterator[Origin]:
        """Those that need no network come first. Each has a listing."""
        weights = [name for name in scan.files if scan.covers(name) and role_of(name) == "weights"]
        if not weights or self._context.quick:
            return
        yield from self._by_digest(scan, weights)
        for repo in self._names(scan, weights):
            if listing := self.listing(repo):
                yield Origin("guess", repo, listing=listing)

    def listing_of(self, scan: Scan, commit: str) -> Manifest | None:
        """hf notes a commit and no repo. A guess that has this commit is right."""
        for repo in self._names(scan, [name for name in scan.files if role_of(name) == "weights"]):
            if len(self._misses) < MOST_MISSES and repo not in self._misses:
                try:
                    return self._context.catalog.listing(repo, commit)
                except Fault as fault:
                    self._note_miss(repo, fault)
        return None

    def may_know(self, scan: Scan) -> bool:
        """Without hashing: whether any guess has weights of the right size."""
        weights = [name for name in scan.files if role_of(name) == "weights"]
        sizes = {scan.files[name].size for name in weights}
        if any(size in self._cached or size in self._learnt for size in sizes):
            return True
        listings = filter(None, map(self.listing, self._names(scan, weights))) if weights else ()
        return any(entry.size in sizes for listing in listings for entry in listing.entries.values())

    def listing(self, repo: RepoId) -> Manifest | None:
        """Of the main branch. What has been answered once is still at hand when no more may be asked."""
        if repo in self._misses or (len(self._misses) >= MOST_MISSES and repo not in self._hits):
            return None
        try:
            found = self._context.catalog.listing(repo, "main")
        except Fault as fault:
            self._note_miss(repo, fault)
            return None
        self._hits.add(repo)
        return found

    def _note_miss(self, repo: RepoId, fault: Fault) -> None:
        if not self._context.catalog.unavailable and fault.kind != "no-revision":
            self._misses.add(repo)

    def _is_flat(self, parent: str) -> bool:
        """Whether this folder seems to hold `org_name` folders, and to be no owner itself."""

        def owns_any(repos: set[RepoId]) -> bool:
            return any(repo.id.partition("/")[0] == parent for repo in repos)

        # text-generation-webui keeps them under a folder that is always called `models`.
        return parent == "models" or (owns_any(self._misses) and not owns_any(self._hits))

    def _by_digest(self, scan: Scan, weights: list[str]) -> Iterator[Origin]:
        found: dict[tuple[RepoId | None, str | None], Origin] = {}
        for name in weights:
            stat = scan.files[name]
            for entry, origin in (*self._learnt.get(stat.size, ()), *self._cached.get(stat.size, ())):
                if len(found) < MOST_GUESSES and self._context.fits(scan.path(name), stat, entry):
                    found.setdefault((origin.repo, origin.commit), origin)
        return (Origin("guess", each.repo, each.commit, each.branch, listing=each.listing) for each in found.values())

    @cached_property
    def _cached(self) -> dict[int, list[tuple[Entry, Origin]]]:
        """The weights of the cache's models, by size."""
        known: dict[int, list[tuple[Entry, Origin]]] = defaultdict(list)
        with contextlib.suppress(OSError):
            for store in whole_cache(self._context.settings.cache_dir, Statement()):
                with contextlib.suppress(OSError):
                    for scan in store.scan() if store.repo and store.repo.type == "model" else ():
                        _index(known, _with_listing(scan))
        return known

    def _names(self, scan: Scan, weights: list[str]) -> Iterator[RepoId]:
        seen: set[str] = set()
        for name in _spellings(scan, weights, self._is_flat, self._context):
            if "/" in name and is_repo_id(name) and name.lower() not in seen:
                seen.add(name.lower())
                yield RepoId(name)
                if len(seen) == MOST_GUESSES:
                    return


def confirmed(identity: Identity, context: Context) -> Identity | None:
    """The guess as far as the weights bear it out, or None. A config confirms nothing, since fine-tunes share it."""
    scan, listing = identity.scan, identity.listing
    assert listing
    context.hashes.compute(identity.hashes_wanted())
    wanted = {name: each for name in scan.files if scan.covers(name) and (each := identity.wanted(name))}
    differing = {name for name, each in wanted.items() if not context.fits(*each)}
    weights = {name: each for name, each in wanted.items() if role_of(name) == "weights"}
    has_match = bool(weights.keys() - differing)
    likenesses = {
        name: likeness(path, stat, identity.renamed.get(name, entry), listing, context, must_prove=True)
        for name, (path, stat, entry) in weights.items()
        if name in differing
    }
    # Each GGUF file is a model by itself. Other weights load together.
    if any(found in ("other", "relative", "unsampled") and not is_gguf(name) for name, found in likenesses.items()):
        return None
    if not (has_match or "incomplete-copy" in likenesses.values()):
        return None
    damaged = {name for name, found in likenesses.items() if found in (_COPIES if has_match else _COPIES[:1])}
    unlisted = {name for name in scan.files if name not in wanted and role_of(name) == "weights"}
    unknown = frozenset((differing - damaged) | unlisted)
    return replace(identity, unknown=unknown, why_unknown=may_be_own_work(listing.repo))


def may_be_own_work(repo: RepoId) -> str:
    return f"it differs from the file in {repo}, and may be your own work or another version"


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


def _with_listing(scan: Scan) -> Origin:
    """Where none was saved, the blobs' names stand in."""
    origin = scan.origin
    assert isinstance(origin, Origin) and origin.repo and origin.commit
    if origin.listing:
        return origin
    blobs = {name: blob for name, blob in scan.links.items() if is_hash(blob) and name in scan.files}
    entries = {n: Entry(n, scan.files[n].size, Digest.of(blob, lfs=len(blob) == 64)) for n, blob in blobs.items()}
    return replace(origin, listing=Manifest(origin.repo, origin.commit, entries, whole=False))


def _index(known: dict[int, list[tuple[Entry, Origin]]], origin: Origin) -> None:
    for entry in origin.listing.entries.values() if origin.listing else ():
        if entry.size and role_of(entry.path) == "weights":
            known[entry.size].append((entry, origin))

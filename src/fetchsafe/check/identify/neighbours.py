"""Files that `hf download` has put into a folder from another repo than the folder's main one."""

import posixpath
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from fetchsafe.check.identify.candidates import Candidates
from fetchsafe.check.identify.identity import Identity
from fetchsafe.names.roles import is_needed_to_load, role_of
from fetchsafe.names.shards import series_of
from fetchsafe.stores.scan import Origin

_MODEL_CONFIGS = ("config.json", "model_index.json")
# Each costs a look through the cache, and may cost a listing.
_MOST_COMMITS = 8


class Neighbour(NamedTuple):
    """Another repo in the folder."""

    origin: Origin
    """Its `commits` names the files that are its own."""
    doubtful: set[str]
    """Files that may just as well be the main repo's, from a history that was rewritten since."""


def neighbours_by_hf(candidates: Candidates, main: Identity) -> Iterator[Neighbour]:
    if main.scan.files.keys() <= (main.selected or set()):
        return  # spares reading a note for each file
    by_hf, recorded = candidates.notes.by_hf, candidates.recorded
    if not (by_hf and main.repo and main.listing):
        return
    main_model = _MainModel(main, by_hf)
    free, strangers_at = set(), defaultdict(set)
    for name, commit in by_hf.commits.items():
        if (
            commit != main.commit
            and commit not in recorded
            and name in main.scan.files
            and not main_model.includes(name)
        ):
            free.add(name)
            if not ((entry := main.entry(name)) and entry.digest == by_hf.digests.get(name)):
                strangers_at[commit].add(name)
    for commit in sorted(strangers_at, key=lambda commit: (-len(strangers_at[commit]), commit))[:_MOST_COMMITS]:
        if not (strangers := strangers_at[commit] & free):
            continue
        kinship = candidates.kinship(commit, main.repo)
        if kinship in ("same", "unknown"):
            continue
        # A shard set is judged as one, at whatever commits its parts were fetched.
        series = set(map(series_of, strangers)) - {None}
        indexes = {name for name in free if by_hf.commits[name] == commit and role_of(name) == "index"}
        names = strangers | indexes | {name for name in free if series_of(name) in series}
        free -= names
        repo, branch = next(iter(candidates.traces(commit)), (None, None))
        listing = candidates.notes.listing_by_hf(commit)
        origin = Origin(
            "hf",
            repo,
            commit,
            branch,
            listing=replace(listing, repo=repo) if listing and repo else listing,
            digests={name: digest for name, digest in by_hf.digests.items() if name in names},
            commits={name: by_hf.commits[name] for name in names},
        )
        yield Neighbour(origin, set(filter(main.entry, strangers)) if kinship == "disowned" else set())


class _MainModel:
    """Files that load together with the main repo's are a mixture if they are not its own, and never a neighbour."""

    def __init__(self, main: Identity, by_hf: Origin) -> None:
        own = [
            name for name in main.scan.files if main.entry(name) and by_hf.commits.get(name, main.commit) == main.commit
        ]
        self._main = main
        self._series = set(map(series_of, own)) - {None}
        parts = (name.rpartition("/") for name in own)
        self._with_config = tuple(folder + slash for folder, slash, base in parts if base in _MODEL_CONFIGS)
        self._with_weights = {posixpath.dirname(name) for name in own if role_of(name) == "weights"}

    def includes(self, name: str) -> bool:
        if name in (self._main.selected or ()) or name.startswith(self._with_config) or series_of(name) in self._series:
            return True
        return (
            posixpath.dirname(name) in self._with_weights and is_needed_to_load(name) and bool(self._main.entry(name))
        )

"""Which files of a new commit take the place of those that it has dropped.

A cache's ref stays, and a folder keeps the dropped files, until these are here.
"""

import posixpath
from collections.abc import Collection, Mapping

from fetchsafe.names.roles import role_of, suffix_of
from fetchsafe.names.weights import sets_with

# The roles of files that can take each other's place: an index and its shards may replace a single file of weights.
_KINDS = (("weights", "index"), ("config",), ("data",))


def awaited_successors(
    dropped: Collection[str],
    listed: Mapping[str, int],
    listed_before: Collection[str],
    here: Collection[str],
    *,
    is_whole_model: bool,
) -> set[str]:
    """The files that may have replaced the `dropped` ones, and are not `here` yet.

    `listed` has the new commit's sizes. `is_whole_model` says that the download took all that a loader wants.
    """
    awaited: set[str] = set()
    for roles in _KINDS:
        gone, has_any = _with_role(roles, dropped), bool(_with_role(roles[:1], here))
        if gone and not (is_whole_model and has_any):
            candidates = _with_role(roles, listed)
            likeliest = _likeliest(gone, candidates, listed_before)
            awaited |= likeliest or (set() if has_any else candidates)
    return (awaited | sets_with(awaited, listed)).difference(here) if awaited else awaited


def is_replaceable(name: str) -> bool:
    """Whether a loader may need another file once this one is dropped."""
    return any(role_of(name) in roles for roles in _KINDS)


def _likeliest(dropped: set[str], candidates: set[str], listed_before: Collection[str]) -> set[str]:
    """The files that the commit added, or else the neighbours of the dropped ones. Of weights, one format will do."""
    folders = set(map(posixpath.dirname, dropped))
    found = candidates.difference(listed_before) or {name for name in candidates if posixpath.dirname(name) in folders}
    suffixes = set(map(suffix_of, _with_role(["weights"], dropped)))
    alike = {name for name in found if suffix_of(name) in suffixes}
    return alike if alike and suffixes == set(map(suffix_of, alike)) else found


def _with_role(roles: Collection[str], names: Collection[str]) -> set[str]:
    return {name for name in names if role_of(name) in roles}

"""Finding the past commit that a folder is a copy of."""

import contextlib
from collections.abc import Callable
from dataclasses import replace

from fetchsafe.check.context import Context
from fetchsafe.check.identify.identity import Identity
from fetchsafe.check.structure import first_damage, inspect_file
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import Manifest
from fetchsafe.names.roles import role_of
from fetchsafe.stores.scan import Origin

MOST_EARLIER = 12


def closeness(identity: Identity, context: Context) -> tuple[int, int]:
    """How well the files fit. Each counts for a little more than its size, so that empty ones count too."""
    scan = identity.scan
    listed = [entry for name in scan.files if (entry := identity.entry(name))]
    return sum(e.size + 1 for e in listed if context.fits(scan.path(e.path), scan.files[e.path], e)), len(listed)


def at_earlier_commit(
    identity: Identity, identify: Callable[[Origin, Manifest], Identity], context: Context
) -> Identity | None:
    """Where nobody noted the commit and whole files differ, one of the repo's past ones may fit."""
    origin = identity.origin
    is_open = origin.commit is None or origin.commit_is_hint
    if context.quick or not (is_open and origin.repo and origin.branch):
        return None
    if origin.witness == "webui" or not _has_sound_misfit(identity, context):
        return None
    commits = dict.fromkeys([*origin.likely_commits, *context.catalog.history(origin.repo, origin.branch)])
    for commit in [commit for commit in commits if commit != identity.commit][:MOST_EARLIER]:
        with contextlib.suppress(Fault):
            earlier = identify(replace(origin, commit=commit), context.catalog.listing(origin.repo, commit))
            if not _has_sound_misfit(earlier, context) and closeness(earlier, context) > closeness(identity, context):
                return replace(earlier, is_outdated=True)
    return None


def _has_sound_misfit(identity: Identity, context: Context) -> bool:
    """Whether a sound file differs from the commit's, or the commit has none of the weights."""
    context.hashes.compute(identity.hashes_wanted())
    scan = identity.scan
    names = [name for name in scan.files if scan.covers(name)]
    misfits = [name for name in names if (wanted := identity.wanted(name)) and not context.fits(*wanted)]
    weights = [name for name in names if role_of(name) == "weights"]
    misfits += [] if any(map(identity.expected, weights)) else weights
    return any(not first_damage(inspect_file(name, scan.path(name), context.monitor)) for name in misfits)

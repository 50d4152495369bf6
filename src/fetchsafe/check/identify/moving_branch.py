"""Allowing for ModelScope's client, which updates a folder in place and notes no commit.

A file that differs may then be a sound one of another commit. Its own structure can still show damage.
"""

from collections.abc import Sequence
from dataclasses import replace

from fetchsafe.check.context import Context
from fetchsafe.check.identify.identity import Identity
from fetchsafe.check.identify.likeness import likeness
from fetchsafe.names.roles import role_of
from fetchsafe.stores.scan import Origin

_WHY = "it may be an older version (ModelScope's client saves no commit); fetchsafe get would update it"


def is_on_moving_branch(identity: Identity) -> bool:
    return identity.origin.witness == "modelscope" and identity.origin.commit is None


def branch_of(record: Origin | None) -> Origin | None:
    """Where that client would take a folder that we fetched from ModelScope."""
    if not (record and record.repo and record.branch) or record.repo.is_on_hub:
        return None
    return Origin("modelscope", record.repo, branch=record.branch, selected=record.selected)


def allowing_for_other_commits(best: Identity, candidates: Sequence[Identity], context: Context) -> Identity:
    """`best` is of the branch as it is now, or of our record."""
    branch = next(filter(is_on_moving_branch, candidates), None)
    if not (branch and best.listing and best.listing.repo.is_same(branch.origin.repo)):
        return best
    listing, is_recorded = best.listing, best.origin.commit is not None

    def may_be_sound(name: str) -> bool:
        if not (wanted := best.wanted(name)) or context.fits(*wanted):
            return False
        if is_recorded:
            now = branch.entry(name)
            return now != wanted.entry if branch.listing else wanted.stat.size != wanted.entry.size
        if role_of(name) not in ("weights", "data"):
            return True
        return likeness(*wanted, listing, context, must_prove=False) in ("other", "unsampled")

    unknown = frozenset(filter(may_be_sound, filter(best.scan.covers, best.scan.files)))
    if not unknown:
        return best
    # If the notes are of an uploader's folder, so is their list of files.
    selected = None if best.origin.may_be_uploaded else best.selected
    return replace(best, selected=selected, unknown=best.unknown | unknown, why_unknown=_WHY)

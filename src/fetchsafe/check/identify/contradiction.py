"""A repo's name, from the user or from a note, is a statement that the files can contradict.

Calling another model's files damaged would have `repair` replace them. So a differing file counts as damage only while
nothing shows the folder to hold another model.
"""

from dataclasses import replace

from fetchsafe.check.context import Context
from fetchsafe.check.identify.candidates import Candidates
from fetchsafe.check.identify.identity import Identity
from fetchsafe.check.identify.likeness import Likeness, likeness
from fetchsafe.check.structure import first_damage, inspect_file
from fetchsafe.core.model import Manifest
from fetchsafe.formats.base import Problem
from fetchsafe.names.roles import role_of
from fetchsafe.stores.scan import Origin
from fetchsafe.stores.store import Statement

OTHER_MODEL = "other-model"
_MOST_COMMITS = 8
_MOST_SAMPLED = 3


def with_contradiction(identity: Identity, candidates: Candidates, statement: Statement, context: Context) -> Identity:
    origin = identity.origin
    if statement.repo and not origin.repo:
        why = f"the files match hf's metadata, but only the Hub can tell whether they are from {statement.repo}"
        return replace(identity, gap=Problem("unproven", why))
    if not identity.listing:
        return identity
    detail = _by_notes(identity, candidates, context) if statement.repo else None
    is_only_named = origin.witness in ("user", "git", "hfd", "modelscope") and not origin.is_repo_noted
    unlike = _unlike_weights(identity, identity.listing, context) if is_only_named and not detail else None
    whose = f"{origin.repo} at {identity.listing.commit[:8]}"
    if unlike == "other":
        detail = f"the weights here are not those of {whose}, nor damaged copies of them"
    elif unlike:
        detail = f"the weights differ from {whose}; telling damage from another model takes access to the repo"
    return replace(identity, contradiction=Problem(OTHER_MODEL, detail)) if detail else identity


def _by_notes(identity: Identity, candidates: Candidates, context: Context) -> str | None:
    """Where notes give a file to another repo, and it differs from the stated repo's."""
    repo, scan, notes, ours = identity.origin.repo, identity.scan, candidates.notes, candidates.latest
    assert repo
    wanted = (identity.wanted(name) for name in scan.files if scan.covers(name))
    differing = {each.entry.path: each.entry for each in wanted if each and not context.fits(*each)}

    def is_claimed(name: str, by: Origin) -> bool:
        if ours and name in (ours.selected or ()) and ours.noted_at >= by.noted_at:
            return False
        entry = by.listing.entries.get(name) if by.listing and by.witness != "hf" else None
        digest = entry.digest if entry else by.digests.get(name)
        return (by.selected is None or name in by.selected) and digest != differing[name].digest

    def seems(other: object) -> str:
        return f"the folder's metadata says that it came from {other}, not from {repo}"

    for origin in filter(None, (*notes.records, notes.by_git, *candidates.by_others()) if differing else ()):
        if origin.witness == "modelscope" and identity.entry(".mdl"):
            continue  # its note is one of the stated repo's files
        is_others = not repo.is_same(origin.repo) and any(is_claimed(name, origin) for name in differing)
        if is_others and not (origin.commit and candidates.kinship(origin.commit, repo) == "same"):
            return seems(origin.repo)
    by_hf = notes.by_hf if differing else None
    claimed = {by_hf.commits[n] for n in differing if n in by_hf.commits and is_claimed(n, by_hf)} if by_hf else set()
    for commit in sorted(claimed)[:_MOST_COMMITS]:
        if candidates.kinship(commit, repo) in ("other", "disowned"):
            owner = next((other for other, _ in candidates.traces(commit)), candidates.recorded.get(commit))
            return (
                seems(owner)
                if owner
                else f"the folder's metadata says that it came from commit {commit[:8]}, which {repo} lacks"
            )
    return None


def _unlike_weights(identity: Identity, listing: Manifest, context: Context) -> Likeness | None:
    """None unless some weights may be another model's, and none is shown to be this one's. A config shows nothing."""
    scan = identity.scan
    names = [name for name in scan.files if scan.covers(name) and name not in listing.undigested]
    if not any(map(identity.expected, names)):
        return None
    weights = [n for n in names if role_of(n) == "weights"] or [
        n for n in names if role_of(n) == "data" and identity.entry(n)
    ]
    listed = [wanted for name in weights if (wanted := identity.wanted(name))]
    if any(context.fits(*wanted) for wanted in listed):
        return None
    if not listed:
        is_any_sound = any(not first_damage(inspect_file(name, scan.path(name), context.monitor)) for name in weights)
        return "other" if is_any_sound else None
    likenesses = set()
    for path, stat, entry in sorted(listed, key=lambda wanted: wanted.stat.size != wanted.entry.size)[:_MOST_SAMPLED]:
        likenesses.add(
            likeness(path, stat, identity.renamed.get(entry.path, entry), listing, context, must_prove=False)
        )
        if likenesses & {"incomplete-copy", "changed-copy"}:
            return None
    return "other" if "other" in likenesses else "unsampled" if "unsampled" in likenesses else None

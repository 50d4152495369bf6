"""Second thoughts on a folder whose notes are behind its files, or do not name the repo."""

from dataclasses import replace

from fetchsafe.check.context import Context
from fetchsafe.check.identify.guesses import Guesses, confirmed, may_be_own_work
from fetchsafe.check.identify.identity import Identity
from fetchsafe.check.identify.likeness import likeness
from fetchsafe.check.identify.sharing import divided
from fetchsafe.core.model import Entry, Manifest
from fetchsafe.names.quants import is_gguf
from fetchsafe.names.roles import role_of
from fetchsafe.names.shards import series_of
from fetchsafe.stores.scan import Origin


def reconsidered(identity: Identity, guesses: Guesses, context: Context) -> list[Identity]:
    """The folder's identity, and one for files of a later commit. The Hub is asked only if a file does not fit."""
    if context.quick or identity.gap or identity.contradiction:
        return [identity]
    if identity.origin.witness == "hf" and not identity.repo:
        return [_with_repo(identity, guesses, context)]
    fetched = identity.selected or frozenset()
    is_only_proven = any(identity.entry(name) and name not in fetched for name in _weights(identity))
    if identity.origin.witness == "fetchsafe" and identity.listing and identity.listing.whole and is_only_proven:
        return _with_later_changes(identity, identity.listing, guesses, context)
    return [identity]


def _with_repo(noted: Identity, guesses: Guesses, context: Context) -> Identity:
    """hf notes a commit for each file. A repo that has it is theirs, and only a guess for the other files."""
    files = set(filter(noted.scan.covers, noted.scan.files))
    in_question = {name for name in files - _fitting(noted, context) if not noted.is_extra(name)}
    if not (in_question and noted.commit and (listing := guesses.listing_of(noted.scan, noted.commit))):
        return noted
    named = replace(noted, origin=replace(noted.origin, repo=listing.repo, listing=None), listing=listing, digests={})
    if any(_is_other_weights(named, name, listing, context) for name in _misfits(named, context)):
        return noted  # with a repo, a repair would replace the fine-tune
    others = {n for n in in_question & _misfits(named, context) if noted.origin.commits.get(n) != listing.commit}
    digests = {name: digest for name, digest in noted.digests.items() if name in others}
    return replace(named, unknown=frozenset(others), digests=digests, why_unknown=may_be_own_work(listing.repo))


def _with_later_changes(recorded: Identity, listing: Manifest, guesses: Guesses, context: Context) -> list[Identity]:
    """A folder that we did not fetch is still its app's or its user's. An update or a fine-tune is no damage."""
    # What another download has put here is a mixture, and has been named as one.
    misfits = {
        n for n in _misfits(recorded, context) if not context.commit_of(recorded.scan, n, recorded.other_commits)
    }
    if not misfits:
        return [recorded]
    digests = dict(recorded.digests)
    if (head := guesses.listing(listing.repo)) and head.commit != listing.commit:
        updated = Identity(recorded.scan, Origin("guess", head.repo, listing=head), head, doubts=recorded.doubts)
        at_head = _misfits(updated, context)
        if (found := confirmed(updated, context)) and not found.unknown:
            return [replace(found, selected=(recorded.selected or frozenset()).intersection(head.entries))]
        whole_models = (name for name in misfits - at_head if is_gguf(name) and not series_of(name))
        digests |= {name: head.entries[name].digest for name in whole_models}

    def may_be_anothers(name: str) -> bool:
        is_listed_weights = role_of(name) == "weights" and recorded.wanted(name)
        return not is_listed_weights or _is_other_weights(recorded, name, listing, context)

    unknown = filter(may_be_anothers, misfits - digests.keys() - (recorded.selected or frozenset()))
    why = may_be_own_work(listing.repo)
    main = replace(recorded, digests=digests, unknown=recorded.unknown.union(unknown), why_unknown=why)
    if not (head and head.commit != listing.commit and (newer := _newer_quants(main, head, context))):
        return [main]
    later = Identity(main.scan, Origin("guess", head.repo, listing=head), head, renamed=newer)
    return list(divided(main, later, frozenset(newer)))


def _newer_quants(recorded: Identity, head: Manifest, context: Context) -> dict[str, Entry]:
    """The GGUF models, splits and all, that the record cannot account for, and that are `head`'s, whole or damaged."""
    scan = recorded.scan
    found: dict[str, Entry] = {}

    def is_heads(name: str) -> bool:
        entry = head.entries.get(name)
        like = entry and likeness(scan.path(name), scan.files[name], entry, head, context, must_prove=True)
        return like in ("same", "incomplete-copy", "changed-copy") and name not in (recorded.selected or ())

    for model in {series_of(name) or name for name in recorded.unknown if is_gguf(name)}:
        if all(is_heads(name) for name in _weights(recorded) if (series_of(name) or name) == model):
            found |= {name: entry for name, entry in head.entries.items() if (series_of(name) or name) == model}
    return found


def _is_other_weights(identity: Identity, name: str, listing: Manifest, context: Context) -> bool:
    wanted = identity.wanted(name) if role_of(name) == "weights" else None
    return wanted is not None and likeness(*wanted, listing, context, must_prove=True) in ("other", "relative")


def _weights(identity: Identity) -> list[str]:
    return [name for name in identity.scan.files if identity.scan.covers(name) and role_of(name) == "weights"]


def _misfits(identity: Identity, context: Context) -> set[str]:
    """The files that differ, and the weights that have no digest."""
    listed = {name for name in identity.scan.files if identity.scan.covers(name) and identity.expected(name)}
    return listed.union(_weights(identity)) - _fitting(identity, context)


def _fitting(identity: Identity, context: Context) -> set[str]:
    context.hashes.compute(wanted := list(identity.hashes_wanted()))
    return {each.entry.path for each in wanted if context.fits(*each)}

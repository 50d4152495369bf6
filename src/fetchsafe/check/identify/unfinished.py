"""Downloads that other clients began. They record no selection, so a partial is the only sign of what was asked for."""

import posixpath
from dataclasses import replace

from fetchsafe.check.identify.identity import Identity
from fetchsafe.formats.base import Problem
from fetchsafe.names.roles import role_of
from fetchsafe.names.shards import series_of
from fetchsafe.names.weight_sets import sets_with
from fetchsafe.stores.scan import IN_PROGRESS

_PIPELINE = "model_index.json"
_GAP = Problem(
    "unproven", "a download was begun here and never finished; only the repo's file list can show what is missing"
)
_RUNNING = Problem(IN_PROGRESS, "a download is running, and may have more files to fetch")


def with_begun_files(identity: Identity) -> Identity:
    """Only where nothing else could load: a partial beside other weights was given up on purpose."""
    if identity.scan.is_downloading:
        is_open = not identity.scan.only and identity.origin.witness != "lock" and _lacks_weights(identity)
        return replace(identity, gap=identity.gap or _RUNNING) if is_open else identity
    digests, files, listing = _begun_digests(identity), identity.scan.files, identity.listing
    if not digests:
        return identity
    entries = listing.entries if listing else {}
    partly_here = {name: entry.digest.hex for name, entry in entries.items() if entry.digest.hex in digests}
    if not identity.is_listed_whole and digests - set(partly_here.values()) and may_be_unfinished(identity):
        identity = replace(identity, gap=identity.gap or _GAP)
    supplied = {(posixpath.dirname(name), role_of(name)) for name in files}
    roles, series = {role for _, role in supplied}, set(map(series_of, files)) - {None}

    def is_needed(name: str) -> bool:
        folder, role = posixpath.dirname(name), role_of(name)
        if role == "weights" and _is_component(identity, folder):
            return (folder, role) not in supplied
        if role == "data" and series_of(name) in series:
            return True
        return not files or (role in ("weights", "data") and role not in roles)

    begun = {name for name in partly_here if name not in files and is_needed(name)}
    if begun and listing:
        begun_series = set(map(series_of, begun)) - {None}
        begun |= sets_with(begun, listing.sizes()) | {name for name in entries if series_of(name) in begun_series}
    return replace(identity, begun=frozenset(begun - files.keys()))


def may_be_unfinished(identity: Identity) -> bool:
    return bool(_begun_digests(identity)) and _lacks_weights(identity)


def _lacks_weights(identity: Identity) -> bool:
    """Whether the model, or one of its components, has none."""
    files = identity.scan.files
    supplied = {posixpath.dirname(name) for name in files if role_of(name) == "weights"}
    components = {folder for name in files if _is_component(identity, folder := posixpath.dirname(name))}
    return not supplied or bool(components - supplied)


def _begun_digests(identity: Identity) -> set[str]:
    """A selection that was noted after the partial's last write is the later word on what is wanted."""
    if identity.origin.witness == "lock":
        return set()
    since = identity.origin.noted_at if identity.selected is not None else 0.0
    partials = (each for each in identity.scan.partials if each.is_foreign or identity.selected is None)
    here = {digest.hex for name, digest in identity.digests.items() if name in identity.scan.files}
    return {each.key for each in partials if each.key and each.stat and each.stat.mtime_ns / 1e9 >= since} - here


def _is_component(identity: Identity, folder: str) -> bool:
    return _PIPELINE in identity.scan.files and f"{folder}/config.json" in identity.scan.files

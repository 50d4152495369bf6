"""Invariant 5: what `clean --old-revisions` and `clean --duplicates` may change, and what they must."""

from tests.stateful.disk import CACHED, is_blob, is_content, place_of
from tests.stateful.repos import commit_of, is_weights, owners
from tests.stateful.work import is_no_ones_work


def is_of_old_revision(command, path):
    """Whether this is in a blob or a snapshot that nothing names, and is the repo's own or still in use elsewhere."""
    place, data = place_of(path), command.before.read(path)
    if not (command.asked.old_revisions and place in CACHED and place in command.places and is_content(path)):
        return False
    is_dispensable = data is None or CACHED[place] in owners(data) or _is_linked_again(command, path)
    is_link_to_damage = bool(data and command.before.files[path].link) and is_no_ones_work(data)
    if path in command.after.files or not (is_dispensable or is_link_to_damage):
        return False
    return is_blob(path) or path.split("/")[4] not in _named_commits(command, place)


def _is_linked_again(command, path):
    """Whether it is a link whose blob a remaining snapshot shows under the same name."""
    old, name = command.before.files[path], path.split("/", 5)[-1]
    place, disk = place_of(path), command.after
    namesakes = (disk.files.get(f"{place}/snapshots/{sha}/{name}") for sha in disk.snapshots(place))
    return bool(old.link) and any(new and (new.link, new.data) == (old.link, old.data) for new in namesakes)


def _named_commits(command, place):
    refs = {(data or b"").decode().strip() for data in command.before.below(f"{place}/refs").values()}
    return refs | {pin["commit"] for pin in command.before.pins().values() if command.asked.lock}


def is_shared_twin(command, path):
    """Whether a repo's file reads as before: as a link to a blob now, as a hard link, or through its old link."""
    old, new = command.before.files[path], command.after.files.get(path)
    if not (command.asked.duplicates and new and new.data == old.data and owners(old.data)):
        return False
    if new.mode & 0o444 != old.mode & 0o444:
        return False
    if old.link or place_of(path) not in command.places:
        return bool(old.link) and old.link == new.link
    return place_of(path) in CACHED and new.link.startswith("../../blobs/") if new.link else command.asked.hard_links


def bad_cleaning(command, history):
    if command.verb != "clean" or not command.asked.yes:
        return
    for place in set(command.places) & CACHED.keys():
        before, after = command.before.snapshots(place), command.after.snapshots(place)
        for sha in before:
            if sha in after and after[sha].keys() != before[sha].keys():
                yield "a part of a snapshot was left", f"{place}: {sha}"
            if sha not in after and (place, sha) in history.pinned:
                yield "a snapshot that was fetched by its commit is gone", f"{place}: {sha}"
        if _has_weights(before) and not _has_weights(after):
            yield "a model's last weights are gone", place
        if command.result.code == 0 and history.is_healthy_in_cache(command.before, place):
            yield from _space_left(command, history, place, after)


def _has_weights(snapshots):
    return any(is_weights(name) and data for files in snapshots.values() for name, data in files.items())


def _space_left(command, history, place, snapshots):
    """A healthy repo stays healthy, with no unused blob, and its copies become links."""
    wanted = {data for sha in snapshots for data in commit_of(CACHED[place], sha).files.values()}
    locked = command.before.pins().get(CACHED[place]) if command.asked.lock else None
    for name, data in command.after.content(place).items() if not locked else ():
        if name.startswith("blobs/") and data not in wanted:
            yield "a blob of a removed snapshot was left", f"{place}/{name}"
    for sha, files in snapshots.items() if command.asked.duplicates else ():
        for path in (f"{place}/snapshots/{sha}/{name}" for name in files):
            if not command.after.files[path].link and _is_plain(command.after, place):
                yield "a copy of a blob was not relinked", path


def _is_plain(disk, place):
    """Whether all of its files have one name, and may be read by the same users."""
    files = {path: entry for path, entry in disk.files.items() if not entry.link and is_content(path)}
    ours = [entry for path, entry in files.items() if place_of(path) == place]
    inodes = [entry.stamp[1] for entry in files.values()]
    return len({entry.mode for entry in ours}) == 1 and all(inodes.count(entry.stamp[1]) == 1 for entry in ours)

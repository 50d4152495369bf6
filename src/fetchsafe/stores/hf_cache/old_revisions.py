"""Which of a cached repo's snapshots are old: no ref names them, and the snapshot of a ref has replaced them."""

import os
from collections.abc import Callable, Sequence

from fetchsafe.core.model import FileList, RepoId, is_hash
from fetchsafe.names.paths import STATE_FOLDER
from fetchsafe.names.roles import is_documentation, role_of
from fetchsafe.names.successors import awaited_successors
from fetchsafe.stores import aside, disk, writers
from fetchsafe.stores.hf_cache import layout
from fetchsafe.stores.hf_cache.snapshots import Removal, Snapshot, plan_removals
from fetchsafe.stores.lockfile import Lock
from fetchsafe.stores.state.records import recorded_commits


def old_revisions(
    cache_dir: str,
    repo: RepoId,
    locks: Sequence[Lock] = (),
    file_list_of: Callable[[Snapshot], FileList | None] = lambda snapshot: snapshot.file_list,
) -> list[Removal]:
    """A plan for each snapshot that no ref names, with any reason to keep it. It hashes nothing. Raises OSError."""
    root = layout.repo_folder(cache_dir, repo)
    snapshots = {name: Snapshot(cache_dir, repo, name) for name in layout.snapshot_names(root)}
    refs = {name: layout.commit_in_ref(root, name) for name in sorted(layout.ref_names(root))}
    unnamed = [each for name, each in snapshots.items() if is_hash(name) and name not in refs.values()]
    if not unnamed:
        return []
    if broken := [name for name, commit in refs.items() if not commit]:
        return [Removal(each, f"refs/{broken[0]} is damaged, and may have named it") for each in unnamed]
    if writers.is_downloading(root, cache_dir):
        return [Removal(each, "a download is running") for each in unnamed]
    current = {name: snapshots[commit] for name, commit in refs.items() if commit in snapshots}
    pins = [(lock, pin.file_list) for lock in locks for pin in lock.repos if repo.is_same(pin.file_list.repo)]
    reasons = {each: _why_pinned(each, pins) or _why_not_replaced(each, current, file_list_of) for each in unnamed}
    going = [each for each in unnamed if not reasons[each]]
    needed = {entry.digest.hex for _, file_list in pins for entry in file_list.entries.values()}
    for each in set(snapshots.values()).difference(going) if going else ():
        needed |= each.blobs_wanted(file_list_of(each) if each.has_copies and is_hash(each.commit) else None)
    removals = plan_removals(going, needed, file_list_of)
    _keep_for_undo(root, removals)
    return [*removals, *(Removal(each, why) for each, why in reasons.items() if why)]


def _keep_for_undo(root: str, removals: list[Removal]) -> None:
    """What a repair replaced can only be put back into its snapshot, and stretches only into the very file."""
    notes = [saved.note for saved in aside.notes_in(root)] if removals else []
    for removal in removals:
        digests = {str(each.entry.digest) for each in removal.contents}
        if any(note.commit == removal.snapshot.commit or note.new_digest in digests for note in notes):
            removal.kept_because = "repair --undo needs it, until clean --set-aside removes what was replaced"


def _why_pinned(snapshot: Snapshot, pins: list[tuple[Lock, FileList]]) -> str | None:
    record = snapshot.record
    if lock := next((lock for lock, file_list in pins if file_list.commit == snapshot.commit), None):
        return f"{lock.path} pins it"
    if os.path.islink(snapshot.folder):
        return "it is a link to a folder elsewhere"
    if record is None:
        has_record = snapshot.commit in recorded_commits(disk.under(snapshot.root, STATE_FOLDER))
        return "its record cannot be read" if has_record else None
    if snapshot.commit in record.revisions:
        return "it was fetched by its commit"
    return "it was fetched by a lock file that was not given" if record.asked.by_lock and not pins else None


def _why_not_replaced(
    snapshot: Snapshot, current: dict[str, Snapshot], file_list_of: Callable[[Snapshot], FileList | None]
) -> str | None:
    """hf leaves no note of a download by commit. A snapshot newer than every ref's is one, or an unfinished update."""
    later = {name: each for name, each in current.items() if each.fetched_at >= snapshot.fetched_at}
    lacks = {name: _lacking(snapshot, each, each.file_list) for name, each in later.items()}
    if all(lacks.values()):  # only a file list shows that a commit has dropped a file, and hf 0.x saves none
        lacks = {name: _lacking(snapshot, each, file_list_of(each)) for name, each in later.items()}
    if not lacks:
        return "no ref has a later snapshot, so it may have been fetched by its commit"
    name = min(lacks, key=lambda name: len(lacks[name]))
    return f"the snapshot of {name} lacks {min(lacks[name])}" if lacks[name] else None


def _lacking(old: Snapshot, new: Snapshot, new_list: FileList | None) -> set[str]:
    """The files without which `new` may not load as `old` does. A program may have fetched just a config into it."""
    held = {name for name in old.names if not is_documentation(name, old.repo.type)}
    listed = new_list.sizes() if new_list else {}
    stats = {name: disk.stat_of(item.path) for name, item in new.items.items()}
    here = {name for name, stat in stats.items() if stat and stat.size == listed.get(name, stat.size)}
    has_bulk = any(role_of(name) in ("weights", "data") for name in here)
    if not (new_list and new_list.whole and has_bulk):
        return held - here
    before = old.file_list.entries if old.file_list and old.file_list.whole else old.items
    successors = awaited_successors(held - listed.keys(), listed, before, here, is_whole_model=False)
    return (held & listed.keys()) - here | successors

"""What pulls and removals leave in Ollama's folder: partials, and blobs that no manifest names."""

import os
import re
import time
from collections import defaultdict

from fetchsafe.stores import disk, writers
from fetchsafe.stores.leftovers import ORPHAN, PARTIAL, Leftover, is_downloading, space_taken
from fetchsafe.stores.ollama import layout

_PARTIAL = re.compile(r"(sha256-([0-9a-f]{64})-partial)(?:-\d+)?")
# A pull or a `create` writes its manifest last. Ollama itself leaves a blob alone for this many seconds.
_YOUNG_FOR = 3600


def partials_in(root: str) -> list[Leftover]:
    """Whatever is still being written is left out."""
    pulls = defaultdict(list)
    for name in disk.names_in(layout.blob_folder(root)):
        if match := _PARTIAL.fullmatch(name):
            pulls[match[1], match[2]].append(disk.under(root, f"blobs/{name}"))
    found = []
    for (name, key), paths in pulls.items():
        if not any(map(_is_in_use, paths)):
            data, *notes = paths  # a partial's own name sorts before those of its parts' notes
            is_wanted = not os.path.exists(disk.under(root, f"blobs/sha256-{key}"))
            is_resumable = is_wanted and bool(notes) and os.path.basename(data) == name
            relative, stat = f"blobs/{os.path.basename(data)}", disk.stat_of(data)
            found.append(Leftover(root, relative, PARTIAL, space_taken(data), key, (*notes,), stat, is_resumable))
    return found


def _is_in_use(path: str) -> bool:
    """The service runs as another user, whose open files are hidden from us."""
    stat = disk.stat_of(path)
    return stat is None or not writers.is_at_rest(stat) or writers.is_open_for_writing(path, stat)


def orphans_in(root: str) -> list[Leftover]:
    """Raises OSError if some models cannot be listed."""
    folder, manifests = layout.blob_folder(root), layout.readable_manifests(root)
    names = disk.names_in(folder)
    used = {os.path.realpath(disk.under(folder, name)) for manifest in manifests.values() for name in manifest.entries}
    paths = {name: disk.under(folder, name) for name in names if layout.BLOB.fullmatch(name)}
    unused = {
        n: stat for n, path in paths.items() if os.path.realpath(path) not in used and (stat := disk.stat_of(path))
    }
    why = None
    if not layout.are_all_manifests(root, manifests):
        why = "a manifest that cannot be read may name it"
    elif any(time.time() - stat.mtime_ns / 1e9 < _YOUNG_FOR for stat in unused.values()) or is_downloading(root):
        why = "a download may be running"
    elif any(map(_PARTIAL.fullmatch, names)):
        why = "it may be a part of the unfinished pull"
    return [
        Leftover(root, f"blobs/{name}", ORPHAN, space_taken(paths[name]), stat=stat, kept_because=why)
        for name, stat in unused.items()
    ]

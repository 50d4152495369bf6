"""What pulls and removals leave in Ollama's folder: partials, and blobs that no manifest names."""

import os
import re
import time
from collections import defaultdict

from fetchsafe.stores import disk, writers
from fetchsafe.stores.leftovers import ORPHAN, PARTIAL, Leftover, space_taken
from fetchsafe.stores.ollama import layout

_PARTIAL = re.compile(r"(sha256-([0-9a-f]{64})-partial)(?:-\d+)?")
# A pull or a `create` writes its manifest last. Ollama itself leaves a blob alone for this many seconds.
_YOUNG_FOR = 3600


def leftovers_in(root: str) -> list[Leftover]:
    """Whatever is still being written is left out."""
    pulls = defaultdict(list)
    for name in disk.names_in(layout.blob_folder(root)):
        if match := _PARTIAL.fullmatch(name):
            pulls[match[1], match[2]].append(disk.under(root, f"blobs/{name}"))
    # Nothing records which of the finished blobs belong to an unfinished pull.
    if not pulls:
        return _orphans(root)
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


def _orphans(root: str) -> list[Leftover]:
    manifests = layout.readable_manifests(root)
    is_all_read = len(manifests) == len(layout.model_names(root)) and not layout.has_other_manifests(root)
    if not (is_all_read and os.path.isdir(disk.under(root, "manifests"))):
        return []
    folder = layout.blob_folder(root)
    used = {os.path.realpath(disk.under(folder, name)) for manifest in manifests.values() for name in manifest.entries}
    paths = {name: disk.under(folder, name) for name in disk.names_in(folder) if layout.BLOB.fullmatch(name)}
    unused = {name: disk.stat_of(path) for name, path in paths.items() if os.path.realpath(path) not in used}
    if any(stat and time.time() - stat.mtime_ns / 1e9 < _YOUNG_FOR for stat in unused.values()):
        return []
    return [
        Leftover(root, f"blobs/{name}", ORPHAN, space_taken(paths[name]), stat=stat)
        for name, stat in unused.items()
        if stat
    ]

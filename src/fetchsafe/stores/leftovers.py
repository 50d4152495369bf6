"""What downloads leave behind: partials, ours and hf's, and files that were set aside."""

import contextlib
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass

from fetchsafe.core.names import STATE_FOLDER
from fetchsafe.stores import disk, hf_files, hf_lock
from fetchsafe.stores.claims import LONG_SILENT, Claims
from fetchsafe.stores.folder import HF_HOME
from fetchsafe.stores.partial import partials_in

PARTIAL = "abandoned-partial"
SET_ASIDE = "set-aside"


@dataclass(frozen=True)
class Leftover:
    root: str
    name: str
    kind: str
    size: int
    key: str | None = None
    """The digest that a partial was to have."""
    companions: tuple[str, ...] = ()

    def remove(self) -> None:
        path = disk.under(self.root, self.name)
        for each in (path, *self.companions):
            disk.remove(each)
        with contextlib.suppress(OSError):
            while self.kind == SET_ASIDE and os.path.basename(path := os.path.dirname(path)) != STATE_FOLDER:
                os.rmdir(path)


def is_downloading(root: str) -> bool:
    return bool(Claims(disk.under(root, f"{STATE_FOLDER}/partial")).live_keys())


def leftovers_in(root: str, cache_dir: str | None) -> list[Leftover]:
    """`root` is a plain folder, or a repo's folder in `cache_dir`. Whatever is still being written is left out."""
    found = list(_left_by_hf(root, cache_dir))
    state = disk.under(root, STATE_FOLDER)
    folder, aside = disk.under(state, "partial"), disk.under(state, "aside")
    if os.path.isdir(folder) and disk.is_inside(folder, root):
        found += _our_partials(root, folder)
    if os.path.isdir(aside) and disk.is_inside(aside, root):
        for name, item in disk.walk(aside):
            found.append(Leftover(root, f"{STATE_FOLDER}/aside/{name}", SET_ASIDE, _space(item.path)))
    return found


def _space(path: str) -> int:
    """A partial may be sparse, and then takes less than its length."""
    with contextlib.suppress(OSError):
        found = os.lstat(path)
        return min(found.st_size, getattr(found, "st_blocks", found.st_size) * 512)
    return 0


def _our_partials(root: str, folder: str) -> Iterator[Leftover]:
    live = Claims(folder).live_keys()
    for key, names in partials_in(folder).items():
        for name in names:
            stat = disk.stat_of(name.data)
            if stat and key not in live and (name.is_free() or time.time() - stat.mtime_ns / 1e9 > LONG_SILENT):
                relative = f"{STATE_FOLDER}/partial/{os.path.basename(name.data)}"
                companions = name.journal, disk.under(folder, f"{key}.claim")
                yield Leftover(root, relative, PARTIAL, _space(name.data), key, companions)


def _left_by_hf(root: str, cache_dir: str | None) -> Iterator[Leftover]:
    home = "blobs" if cache_dir else f"{HF_HOME}/download"
    for name, item in disk.walk(disk.under(root, home)):
        if not name.endswith(".incomplete") or not (cache_dir or disk.is_inside(item.path, root)):
            continue
        if cache_dir:
            locks = [disk.under(cache_dir, f".locks/{os.path.basename(root)}/{name.partition('.')[0]}.lock")]
        else:  # the name does not tell which file it is for, so any held lock beside it counts
            beside = os.path.dirname(item.path)
            locks = [disk.under(beside, lock) for lock in disk.names_in(beside) if lock.endswith(".lock")]
        if not any(map(hf_lock.is_held, locks)):
            key = hf_files.digest_in_incomplete_name(item.name)
            yield Leftover(root, f"{home}/{name}", PARTIAL, _space(item.path), key)

"""What downloads leave behind (partials, files that were set aside, unused blobs), and the links that keep a blob."""

import contextlib
import errno
import os
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from fetchsafe.core.model import Entry
from fetchsafe.core.ranges import RangeSet
from fetchsafe.names.paths import STATE_FOLDER, is_safe
from fetchsafe.stores import aside, disk, gate, writers
from fetchsafe.stores.state.claims import LONG_SILENT, Claims
from fetchsafe.stores.state.partial import STAGED, PartName, partials_in

PARTIAL = "abandoned-partial"
SET_ASIDE = "set-aside"
ORPHAN = "orphan-blob"

_MOST_LINKS = 40


@dataclass(frozen=True)
class Leftover:
    """A file that no model needs, which a check mentions and `clean` may remove."""

    root: str
    name: str
    kind: str
    size: int
    key: str | None = None
    """The digest that a partial was to have."""
    companions: tuple[str, ...] = ()
    """Bookkeeping files that are removed with it."""
    stat: disk.Stat | None = None
    """The file as it was found. It is not removed if it has changed since."""
    is_resumable: bool = False
    """Whether it is a partial that a download can go on from."""
    kept_because: str | None = None
    """Why an unused blob must stay."""
    unlisted_commits: tuple[str, ...] = ()
    """For a blob that stays only because these cached commits may list it: their file lists are not on disk."""
    stretches_of: str | None = None
    """For a note that keeps only the stretches in which a replaced file differed: that file's name."""

    @property
    def is_foreign(self) -> bool:
        return not self.name.startswith(f"{STATE_FOLDER}/")

    def remove(self) -> int:
        """Returns the bytes freed."""
        path = disk.under(self.root, self.name)
        if self.kept_because:
            raise gate.Refused(errno.EBUSY, self.kept_because, path)
        proof = gate.Examined(self.stat, "abandoned-partial" if self.kind == PARTIAL else "given-up-by-user")
        gate.give_up(path, gate.is_link if os.path.islink(path) else proof)
        for each in self.companions:
            is_note = self.name.startswith(f"{aside.ASIDE}/")
            gate.give_up(
                each, gate.Examined(disk.stat_of(each), "given-up-by-user") if is_note else gate.is_bookkeeping
            )
        if self.name.startswith(f"{aside.ASIDE}/"):
            aside.remove_empty_folders(self.root, [*self.companions, path])
        return self.size


class PartialBytes:
    """How much of each file the partials in a plain folder, or in a repo's folder in `cache_dir`, hold."""

    def __init__(self, root: str, cache_dir: str | None) -> None:
        self._root, self._cache_dir = root, cache_dir

    def of(self, entry: Entry) -> int:
        with contextlib.suppress(OSError):
            spans = [span for name in self._ours.get(entry.digest.hex, []) for span in name.held(entry.size)]
            return RangeSet([*spans, (0, min(self._foreign.get(entry.digest.hex, 0), entry.size))]).total
        return 0

    @cached_property
    def _ours(self) -> dict[str, list[PartName]]:
        return partials_in(disk.under(self._root, f"{STATE_FOLDER}/partial"))

    @cached_property
    def _foreign(self) -> dict[str | None, int]:
        sized = sorted(
            (space_taken(path), path) for _, path, _ in writers.foreign_partials(self._root, self._cache_dir)
        )
        return {writers.digest_of(os.path.basename(path)): size for size, path in sized}


def adopted_files(root: str) -> dict[str, str]:
    """The files that have left their places to become partials, each with the digest that it is to have."""
    found = {}
    for key, names in partials_in(disk.under(root, f"{STATE_FOLDER}/partial")).items():
        for name in names:
            adoption = name.adoption()
            if adoption and is_safe(adoption.path):
                found[adoption.path] = key
    return found


def leftovers_in(root: str, cache_dir: str | None) -> list[Leftover]:
    """The abandoned partials and set-aside files of a plain folder, or of a repo's folder in `cache_dir`."""
    found = [
        Leftover(
            root,
            name,
            PARTIAL,
            space_taken(path),
            writers.digest_of(os.path.basename(path)),
            stat=disk.stat_of(path),
        )
        for name, path, is_in_use in writers.foreign_partials(root, cache_dir)
        if not is_in_use
    ]
    folder = disk.under(root, f"{STATE_FOLDER}/partial")
    if os.path.isdir(folder) and disk.is_inside(folder, root):
        found += _our_partials(root, folder)
    return [*found, *_set_aside(root)]


def _set_aside(root: str) -> Iterator[Leftover]:
    """Whole files, each with its note, and the notes that keep stretches. Earlier releases wrote no notes."""
    folder = disk.under(root, aside.ASIDE)
    if not (os.path.isdir(folder) and disk.is_inside(folder, root)):
        return
    files = {f"{aside.ASIDE}/{name}": item.path for name, item in disk.walk(folder)}
    notes = {saved.file: saved.note for saved in aside.notes_in(root)}
    notes_on = {note.whole: file for file, note in notes.items() if note.whole in files}
    companions = set(notes_on.values())
    for name, path in files.items():
        if path not in companions:
            of = (notes[path].name if path in notes else "a file") if aside.is_note(name) else None
            note = (notes_on[name],) if name in notes_on else ()
            yield Leftover(root, name, SET_ASIDE, space_taken(path), None, note, disk.stat_of(path), stretches_of=of)


def space_taken(path: str) -> int:
    """The bytes that removing a file would free, which for a sparse one is less than its length."""
    with contextlib.suppress(OSError):
        found = os.lstat(path)
        return min(found.st_size, getattr(found, "st_blocks", found.st_size) * 512)
    return 0


def _our_partials(root: str, folder: str) -> Iterator[Leftover]:
    live = Claims(folder).live_keys()
    for key, names in partials_in(folder).items():
        for name in (name for name in names if not (live and name.id.startswith(STAGED))):
            stat = disk.stat_of(name.data)
            if stat and key not in live and (name.is_free() or time.time() - stat.mtime_ns / 1e9 > LONG_SILENT):
                relative = f"{STATE_FOLDER}/partial/{os.path.basename(name.data)}"
                companions = name.journal, disk.under(folder, f"{key}.claim")
                kind = SET_ASIDE if name.may_be_users() else PARTIAL  # it may be the only copy of the user's file
                yield Leftover(root, relative, kind, space_taken(name.data), key, companions, stat)


def links_in(folders: Iterable[str]) -> Iterator[str]:
    """Every link, also below links to folders. What cannot be read is passed over."""
    waiting, seen = [disk.long_path(folder) for folder in folders], set[str]()
    while waiting:
        if (folder := os.path.realpath(waiting.pop())) in seen:
            continue
        seen.add(folder)
        with contextlib.suppress(OSError), os.scandir(folder) as items:
            for item in items:
                if os.path.isdir(item.path) if item.is_symlink() else item.is_dir():
                    waiting.append(item.path)
                if item.is_symlink():
                    yield item.path


def place_of(path: str) -> str:
    """A canonical path for a name, with links resolved in its folder but not in the name itself."""
    folder, name = os.path.split(path)
    return os.path.normcase(disk.plain_path(os.path.join(os.path.realpath(folder), name)))


def way_from(path: str) -> Iterator[str]:
    """The path, and each further path in its chain of links, as `place_of` spells them."""
    for _ in range(_MOST_LINKS):
        yield place_of(path)
        if not os.path.islink(path):
            return
        path = os.path.join(os.path.dirname(place_of(path)), os.readlink(path).rstrip("/"))

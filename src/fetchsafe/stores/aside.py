"""Keeps what a command replaces, so that it can be put back.

A small or wholly different file is set aside whole. Of any other, only the stretches that differ from the new file are
kept. Either way there is a note: one line of JSON, followed by the bytes of those stretches.
"""

import contextlib
import json
import os
import time
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field
from datetime import datetime, timezone

import xxhash

from fetchsafe.core.blocks import BLOCK, differing_sectors
from fetchsafe.core.model import Digest, Entry, RepoId
from fetchsafe.core.ranges import RangeSet, Span
from fetchsafe.core.units import KIB, MIB
from fetchsafe.formats.base import ReadAt
from fetchsafe.names.paths import STATE_FOLDER
from fetchsafe.stores import disk, gate

_current: ContextVar[str | None] = ContextVar("batch", default=None)


@contextlib.contextmanager
def one_batch() -> Iterator[None]:
    """Wrap a command in this, so that one `repair --undo` puts back all that it replaces."""
    token = _current.set(_new_name())
    try:
        yield
    finally:
        _current.reset(token)


def batch_name() -> str:
    """The running command's, or else a new one. Names sort by time."""
    return _current.get() or _new_name()


def _new_name() -> str:
    return f"{datetime.now(timezone.utc):%Y%m%d-%H%M%S-%f}-{os.urandom(2).hex()}"


ASIDE = f"{STATE_FOLDER}/aside"
BATCHES = f"{ASIDE}/.cache/huggingface"
"""`hf upload` skips every path that holds `.cache/huggingface`."""
SMALL = 256 * KIB
_NOTES = ".undo"
_UNFINISHED = ".unfinished"
_VERSION = 1
_LONGEST_HEADER = 64 * MIB


@dataclass
class Stretches:
    """How to make the old file from the new one: cut it to `length`, and write `zeros` and `data` over it."""

    length: int
    zeros: list[Span]
    data: list[Span]
    checksum: str
    """XXH3-128 of the old file."""


@dataclass
class Note:
    """What was at one path: with neither `whole` nor `stretches`, nothing.

    Paths are relative to the folder that holds `.fetchsafe/`, with forward slashes.
    """

    path: str
    visible: str
    """The name that a loader opens, which in a cache is a link to `path`."""
    name: str
    """The file's name in the repo."""
    repo: str
    repo_type: str
    commit: str
    new_digest: str | None = None
    new_size: int | None = None
    """Of the file that took its place, if one did."""
    whole: str | None = None
    """Where the old file lies, if it was set aside whole."""
    link: str | None = None
    """The old link's target, as it was spelt."""
    mtime_ns: int | None = None
    stretches: Stretches | None = field(default=None, repr=False)


def stretches_of(old: ReadAt, length: int, new: ReadAt, most: int, check: Callable[[], None]) -> Stretches | None:
    """None if more than `most` bytes would have to be kept."""
    zeros, data, checksum = RangeSet(), RangeSet(), xxhash.xxh3_128()
    for offset in range(0, length, BLOCK):
        check()
        block = old(offset, min(BLOCK, length - offset))
        checksum.update(block)
        if block == (right := new(offset, len(block))):
            continue
        is_hole = block == bytes(len(block))
        for start, end in [(0, len(block))] if is_hole else differing_sectors(block, right):
            (data if block[start:end].strip(b"\0") else zeros).add(offset + start, offset + end)
        if data.total > most:
            return None
    return Stretches(length, list(zeros), list(data), checksum.hexdigest())


class Aside:
    """Where one destination keeps what one command replaces. Creating one writes nothing."""

    def __init__(self, root: str, repo: RepoId, commit: str, require_inside: Callable[[str], None]) -> None:
        self._root, self._repo, self._commit, self._require_inside = root, repo, commit, require_inside
        self._batch = disk.under(root, f"{BATCHES}/{batch_name()}")

    def unused_path(self, name: str) -> str:
        path = disk.under(self._batch, name)
        self._make(os.path.dirname(path))
        while os.path.lexists(path):
            path += ".1"
        return path

    def note_on(self, path: str, visible: str, name: str, new: Entry | None) -> Note:
        note = Note(
            self._relative(path), self._relative(visible), name, self._repo.full_id, self._repo.type, self._commit
        )
        if new:
            note.new_digest, note.new_size = str(new.digest), new.size
        return note

    def save_whole(self, note: Note, whole: str) -> None:
        """Call before the file goes to `whole`. Until it is there, the note counts for nothing."""
        path = disk.under(self._root, note.path)
        note.whole, note.link = self._relative(whole), os.readlink(path) if os.path.islink(path) else None
        gate.write_whole(self._note_path(), _header(note), self._batch + _NOTES, proof=None)

    def save_addition(self, note: Note) -> None:
        """Call before adding a file that an undo is to remove again."""
        gate.write_whole(self._note_path(), _header(note), self._batch + _NOTES, proof=None)

    def save_stretches(self, note: Note, old: ReadAt, check: Callable[[], None], *, in_place: bool = False) -> str:
        """Durable on return. Gives the note's path. For a write in place, call `mark` once that is finished."""
        assert note.stretches
        path, header = self._note_path() + _UNFINISHED * in_place, _header(note)
        temporary = disk.temporary_name(os.path.dirname(path))
        try:
            with disk.File(temporary, new=True) as file:
                file.write_at(0, header)
                position = len(header)
                for start, end in in_blocks(note.stretches.data):
                    check()
                    file.write_at(position, old(start, end - start))
                    position += end - start
                file.sync()
            gate.give_up(path, None, replacement=temporary)
        finally:
            gate.give_up(temporary, gate.is_bookkeeping)
        folder = path
        while len(folder := os.path.dirname(folder)) >= len(disk.under(self._root, STATE_FOLDER)):
            disk.sync_folder(folder)
        return path

    def _note_path(self) -> str:
        self._make(self._batch + _NOTES)
        return disk.under(self._batch + _NOTES, f"{time.time_ns()}-{os.urandom(2).hex()}")

    def _make(self, folder: str) -> None:
        self._require_inside(folder)
        os.makedirs(folder, exist_ok=True)

    def _relative(self, path: str) -> str:
        return os.path.relpath(disk.plain_path(path), disk.plain_path(self._root)).replace(os.sep, "/")


def mark(note_path: str, *, is_finished: bool) -> str:
    """Say in a note's name whether its file is being written in place. Gives the new path."""
    marked = note_path.removesuffix(_UNFINISHED) + _UNFINISHED * (not is_finished)
    if marked != note_path:
        gate.give_up(note_path, gate.Examined(disk.stat_of(note_path), "carried-over"), becomes=marked)
        disk.sync_folder(os.path.dirname(marked))
    return marked


def remove_empty_folders(root: str, removed: list[str]) -> None:
    """Those that held the `removed` files, up to `.fetchsafe/`."""
    for path in removed:
        with contextlib.suppress(OSError):
            while len(path := os.path.dirname(path)) > len(disk.under(root, STATE_FOLDER)):
                os.rmdir(path)


def in_blocks(spans: list[Span]) -> Iterator[Span]:
    return ((at, min(at + BLOCK, end)) for start, end in spans for at in range(start, end, BLOCK))


def _header(note: Note) -> bytes:
    return json.dumps({"version": _VERSION, **asdict(note)}).encode("ascii") + b"\n"


@dataclass(frozen=True)
class SavedNote:
    """A note on disk. It may have come with someone else's folder, so its `path` is not to be trusted."""

    root: str
    batch: str
    file: str
    note: Note
    data_start: int

    @property
    def is_unfinished(self) -> bool:
        """A write in place was interrupted, so the stretches of the file may hold old bytes or new."""
        return self.file.endswith(_UNFINISHED)

    @contextlib.contextmanager
    def old_file(self, new: ReadAt) -> Iterator[ReadAt]:
        """Reads the old file, given the one that took its place."""
        kept = self.note.stretches
        assert kept
        zeros, data, places, position = RangeSet(kept.zeros), RangeSet(kept.data), {}, self.data_start
        for start, end in data:
            places[start], position = position, position + end - start
        starts = list(places)

        def read_at(offset: int, length: int) -> bytes:
            stop = min(offset + length, kept.length)
            block = bytearray(new(offset, stop - offset).ljust(stop - offset, b"\0"))
            for start, end in zeros.within(offset, stop):
                block[start - offset : end - offset] = bytes(end - start)
            for start, end in data.within(offset, stop):
                first = starts[bisect_right(starts, start) - 1]
                block[start - offset : end - offset] = file.read_at(places[first] + start - first, end - start)
            return bytes(block)

        with disk.File(self.file) as file:
            yield read_at


def is_note(name: str) -> bool:
    """For a name relative to the folder that holds `.fetchsafe/`."""
    return name.startswith(f"{BATCHES}/") and name[len(BATCHES) + 1 :].partition("/")[0].endswith(_NOTES)


def notes_in(root: str) -> list[SavedNote]:
    """Oldest first. Those that are damaged, or of a later version, are left out."""
    batches, found = disk.under(root, BATCHES), []
    for folder in disk.names_in(batches):
        if folder.endswith(_NOTES) and disk.is_inside(path := disk.under(batches, folder), root):
            for name in disk.names_in(path):
                with contextlib.suppress(OSError, ValueError, TypeError, LookupError, AttributeError, RecursionError):
                    found.append(_read(root, folder.removesuffix(_NOTES), disk.under(path, name)))
    return found


def _read(root: str, batch: str, path: str) -> SavedNote:
    if os.path.islink(path) or not (stat := disk.stat_of(path)) or path.endswith(".tmp"):
        raise ValueError("no note")
    with open(path, "rb") as file:
        line = file.readline(_LONGEST_HEADER)
    fields = json.loads(line)
    if fields.pop("version") != _VERSION:
        raise ValueError("another version")
    note = Note(**fields | {"stretches": None})
    texts = (note.path, note.visible, note.name, note.repo, note.repo_type, note.commit, note.link or "")
    if not all(isinstance(text, str) and "\0" not in text for text in texts):
        raise ValueError("no note")
    if note.new_digest is not None:
        note.new_digest, note.new_size = str(Digest.parse(note.new_digest)), int(fields["new_size"])
    if kept := fields["stretches"]:
        length = int(kept["length"])
        zeros, data = (RangeSet((int(a), int(b)) for a, b in kept[key]) for key in ("zeros", "data"))
        if stat.size != len(line) + data.total or any(spans.without([(0, length)]) for spans in (zeros, data)):
            raise ValueError("the stretches do not fit")
        note.stretches, note.whole = Stretches(length, list(zeros), list(data), str(kept["checksum"])), None
        note.mtime_ns = None if note.mtime_ns is None else int(note.mtime_ns)
    elif note.whole is not None:
        folder = os.path.dirname(disk.under(root, note.whole))
        if not (note.whole.startswith(f"{BATCHES}/{batch}/") and disk.is_inside(folder, disk.under(root, BATCHES))):
            raise ValueError("it names a file elsewhere")
    return SavedNote(root, batch, path, note, len(line))

"""Gives verified bytes their final names, and keeps what was there. No other module writes under a final name."""

import contextlib
import errno
import os
from collections.abc import Callable, Iterable, Iterator

from fetchsafe.core.errors import DiskError
from fetchsafe.core.units import KIB, MIB
from fetchsafe.download.overlay import Overlay
from fetchsafe.download.task import CHANGED_MEANWHILE, Need, OpenTask, Task, is_same_file
from fetchsafe.formats.base import ReadAt
from fetchsafe.formats.standins import identify
from fetchsafe.names.roles import role_of
from fetchsafe.stores import aside, disk, gate, writers
from fetchsafe.stores.destination import Destination
from fetchsafe.stores.hashing import hash_file
from fetchsafe.stores.staging import stage
from fetchsafe.stores.state.partial import Partial

_LARGEST_PAGE = MIB


def keep_adopted(destination: Destination, task: Task, partial: Partial, check: Callable[[], None]) -> None:
    """If the partial was the user's file, set that aside. Call before its bytes are given up."""
    if adoption := partial.journal.adoption:
        need = _adopted_from(task, adoption.path)
        whole = destination.aside_path(task.entry.path)
        destination.aside.save_whole(_note_on(destination, need), whole)
        partial.restore_adopted(whole, min(adoption.length, partial.size), check)
        need.moved_to = disk.plain_path(whole)


def in_order_of_renaming(needs: Iterable[Need]) -> list[Need]:
    """The needs with staged files. New names come first, so that an index is replaced only once its shards are there.

    Files of an earlier commit come last and in quick succession, since nothing of them has to be kept.
    """
    return sorted((need for need in needs if need.staged), key=lambda need: (need.seen is not None, need.expendable))


class Publisher:
    """Renames and links verified files."""

    def __init__(self, destination: Destination, check: Callable[[], None]) -> None:
        self._destination, self._check = destination, check

    def publish(self, file: OpenTask) -> None:
        """Call with the partial synced and its digest confirmed."""
        entry, partial = file.task.entry, file.partial
        self._destination.stamps.add_block_sums(entry.digest, file.hash.block_sums)
        if isinstance(partial, Overlay):
            self._write_in_place(partial, file.task.needs[0])
            return
        if partial.journal.adoption:
            self._keep_stretches_of_adopted(file.task, partial)
        had_journal = partial.journal.is_on_disk
        partial.close()  # Windows cannot rename an open file
        *others, last = [need for need in file.task.needs if not need.met]
        for need in others:
            self._place_copy(partial, need)
        self.place(partial.name.data, last)
        if last.left:
            partial.name.remove(is_carried_over=True)
        elif had_journal:
            gate.give_up(partial.name.journal, gate.is_bookkeeping)

    def place_staged(self, needs: Iterable[Need]) -> None:
        """Give staged files their names. Where another process has taken one over, its need is unmet again."""
        for need in in_order_of_renaming(needs):
            assert need.staged
            staged, stat = need.staged
            need.waits, need.staged, need.met = False, None, False
            if is_same_file(disk.stat_of(staged), stat):
                with contextlib.suppress(OSError, DiskError):  # the next try meets a fault that lasts, and reports it
                    self.place(staged, need)

    def hard_link(self, task: Task, copy: str, verified: disk.Stat) -> None:
        """Meet the task's needs with further names for a verified file. Where that fails, a need stays unmet."""
        if disk.stat_of(copy) != verified or writers.is_open_for_writing(copy, verified):
            return
        for need in (need for need in task.needs if not (need.met or need.seen)):
            temporary = disk.temporary_name(self._destination.state)
            with contextlib.suppress(OSError):  # a copy is made instead, which reports a fault that lasts
                try:
                    os.link(copy, temporary)
                    if is_same_file(disk.stat_of(temporary), verified):
                        self.place(temporary, need)
                finally:
                    gate.give_up(temporary, gate.is_bookkeeping)

    def _place_copy(self, verified: Partial, need: Need) -> None:
        entry = need.entries[0]
        copy = verified.name._replace(id=os.urandom(4).hex())
        try:
            with disk.File(verified.name.data) as source, disk.File(copy.data, new=True) as file:
                file.copy_from(source, 0, entry.size, self._check)
                file.sync()
            self._require_right(copy.data, need, "a fresh copy of")
            self.place(copy.data, need)
        finally:
            copy.remove()

    def _require_right(self, path: str, need: Need, what: str) -> None:
        entry = need.entries[0]
        if hash_file(path, entry.digest, entry.size, lambda _: self._check()).result() != entry.digest.hex:
            raise DiskError(f"{what} {entry.path} reads back wrong", "test the disk and the memory")

    def place(self, verified: str, need: Need) -> None:
        """Rename a file that is synced and verified into the need's place, or stage it if the need waits."""
        destination, entry, proof = self._destination, need.entries[0], None
        if need.waits:
            staged = stage(destination, verified, entry)
            need.staged, need.met = (staged, disk.stat_of(staged)), True
            return
        if not _may_replace(need):
            return
        destination.require_inside(os.path.dirname(need.home))
        if os.path.lexists(need.home):
            proof = self._keep_stretches(verified, need)
            if not _may_replace(need):  # keeping the stretches may have taken minutes
                return
            gate.take_owner_and_mode(verified, need.home)
        written = os.stat(verified)
        need.moved_to = destination.put(verified, entry, need.home, proof) or need.moved_to
        stat = disk.stat_of(need.home)
        # Another program may have replaced or changed it already, and that one must not get our stamp.
        is_ours = stat and (stat.size, stat.mtime_ns, stat.inode) == (entry.size, written.st_mtime_ns, written.st_ino)
        self._stamp_and_link(need, stat if is_ours else None)

    def _stamp_and_link(self, need: Need, verified: disk.Stat | None) -> None:
        if verified:
            self._destination.stamp(need.entries[0], need.home, verified)
            need.published = verified
        for named in need.entries:
            self._destination.link(named, in_place=False)
        need.met = True

    def _keep_stretches(self, verified: str, need: Need) -> gate.Proof | None:
        """Save the parts of the old file that differ. Returns the gate's proof, or None to set the file aside whole."""
        with contextlib.suppress(OSError):
            if (stat := disk.stat_of(need.home)) is None:
                return None
            if need.expendable and stat == need.seen and not os.path.islink(need.home):
                return gate.Examined(stat, "earlier-version")
            if os.path.islink(need.home) or writers.is_open_for_writing(need.home, stat):
                return None
            with disk.File(need.home) as old, disk.File(verified) as new:
                name = need.entries[0].path
                is_stand_in = _is_stand_in(old, name, new)
                is_kept_whole = not is_stand_in and (stat.size <= aside.SMALL or role_of(name) in ("config", "index"))
                most = stat.size if is_stand_in else 0 if is_kept_whole else stat.size // 2
                kept = aside.stretches_of(old.read_at, stat.size, new.read_at, most, self._check)
                if kept and not (kept.data or kept.zeros) and stat.size == new.size():
                    return gate.Examined(stat, "repos-file")
                if kept and not is_kept_whole:
                    self._save(need, kept, old.read_at, stat.mtime_ns)
                    return gate.Examined(stat, "kept")
        return None

    def _keep_stretches_of_adopted(self, task: Task, partial: Partial) -> None:
        """Save how an adopted file differed: it had the bytes that the partial took from it, and zeros elsewhere."""
        adoption, users = partial.journal.adoption, partial.journal.seeded()
        assert adoption

        def old(offset: int, length: int) -> bytes:
            block = bytearray(length)
            for start, end in users.within(offset, offset + length):
                partial.file.read_into(start, memoryview(block)[start - offset : end - offset])
            return bytes(block)

        length = min(adoption.length, partial.size)
        kept = aside.stretches_of(old, length, partial.file.read_at, length, self._check)
        self._save(_adopted_from(task, adoption.path), kept, old, None)

    def _save(
        self, need: Need, kept: aside.Stretches | None, old: ReadAt, mtime_ns: int | None, *, in_place: bool = False
    ) -> str:
        """Save the old file's stretches, with a note on how to put them back. Returns the note's path."""
        note = _note_on(self._destination, need)
        note.mtime_ns, note.stretches = mtime_ns, kept
        return self._destination.aside.save_stretches(note, old, self._check, in_place=in_place)

    def _write_in_place(self, overlay: Overlay, need: Need) -> None:
        """Mend a file on a disk with no room for a copy. After a kill, each byte is the old one or the right one."""
        stat = disk.stat_of(need.home)
        if not _may_replace(need):
            overlay.discard()
            return
        if not (stat and is_same_file(stat, need.seen) and gate.can_be_written_in_place(need.home)):
            raise gate.Refused(errno.EBUSY, "it has changed or is in use, and there is no room for a copy", need.home)
        self._destination.require_inside(os.path.dirname(need.home))
        kept = aside.stretches_of(overlay.old.read_at, stat.size, overlay.file.read_at, stat.size, self._check)
        note = self._save(need, kept, overlay.old.read_at, stat.mtime_ns, in_place=True)
        gate.write_in_place(need.home, gate.Examined(stat, "kept"), _drained(overlay), overlay.size)
        written = disk.stat_of(need.home)
        self._require_right(need.home, need, "the mended")
        aside.mark(note, is_finished=True)
        overlay.discard()
        self._stamp_and_link(need, written if written == disk.stat_of(need.home) else None)


def _drained(overlay: Overlay) -> Iterator[tuple[int, bytes]]:
    """The stretches from last to first. Each leaves the store as it is handed out, so the disk never holds it twice."""
    for start, end in reversed(list(aside.in_blocks(list(overlay.stretches())))):
        data = overlay.file.read_at(start, end - start)
        overlay.store.cut_at(start)
        yield start, data


def _may_replace(need: Need) -> bool:
    """A file that a repair found to be damaged is replaced only while it is unchanged since, and has no writer."""
    stat = disk.stat_of(need.home) if need.is_tested else None
    if stat and (not is_same_file(stat, need.passed) or writers.is_open_for_writing(need.home, stat)):
        need.left = CHANGED_MEANWHILE
    return not need.left


def _note_on(destination: Destination, need: Need) -> aside.Note:
    entry = need.entries[0]
    return destination.aside.note_on(need.home, destination.visible(entry), entry.path, entry)


def _adopted_from(task: Task, name: str) -> Need:
    return next((need for need in task.needs if any(entry.path == name for entry in need.entries)), task.needs[0])


def _is_stand_in(old: disk.File, name: str, verified: disk.File) -> bool:
    """Whether `old` is empty, a pointer or an error page. A README or a template may well begin like a page."""
    stand_in = identify(old.read_at(0, 4 * KIB), old.size())
    if stand_in is None or stand_in.kind in ("lfs-pointer", "empty"):
        return stand_in is not None
    may_begin_so = role_of(name) == "other" or identify(verified.read_at(0, 4 * KIB), verified.size())
    return not may_begin_so and old.size() <= _LARGEST_PAGE

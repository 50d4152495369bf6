"""`repair --undo`: put back what the last command replaced or set aside."""

import contextlib
import os
from collections.abc import Iterator, Sequence

import xxhash

from fetchsafe.check.hashes import Wanted
from fetchsafe.commands import hints
from fetchsafe.core.errors import DiskError, NotFoundError
from fetchsafe.core.model import Digest, Entry, RepoId
from fetchsafe.core.ranges import RangeSet
from fetchsafe.core.report import Finding, Repair, Severity
from fetchsafe.core.units import MIB, human_size
from fetchsafe.formats.base import ReadAt
from fetchsafe.names.paths import STATE_FOLDER
from fetchsafe.session import Session
from fetchsafe.stores import aside, disk, gate, hf_files
from fetchsafe.stores.aside import SavedNote, Stretches
from fetchsafe.stores.hf_cache.destination import CacheDestination
from fetchsafe.stores.hf_cache.layout import is_cached_repo
from fetchsafe.stores.store import ancestors

_MARGIN = MIB


class _Changed(DiskError):
    """Putting the old file back would lose what is there now."""


def undo(session: Session, paths: Sequence[str], *, dry_run: bool) -> Repair:
    """`paths` are absolute files or folders. Each call goes one command further back."""
    notes = {saved.file: saved for path in paths for saved in _notes_under(disk.long_path(path))}
    for batch in sorted({saved.batch for saved in notes.values()}, reverse=True):
        report = Repair(_success="planned" if dry_run else "restored", _states={"proven"})
        # Last first, since one command may have replaced a file twice.
        for saved in sorted(notes.values(), key=lambda each: os.path.basename(each.file), reverse=True):
            if saved.batch == batch:
                _undo_one(_Restorer(session, saved, dry_run), saved, report)
        if report.repaired or report.findings:
            report.repaired.sort(key=lambda finding: (finding.folder, finding.path))
            return report
    where = paths[0] if len(paths) == 1 else "the places named"
    raise NotFoundError(f"there is nothing to undo in {where}", _to_list(paths[0]))


def _to_list(path: str) -> str:
    folder = disk.plain_path(path if os.path.isdir(path) else disk.nearest_folder(os.path.dirname(path)))
    return f"to list all that is set aside: {hints.command('clean', [hints.as_argument(folder)])}"


def _undo_one(restorer: "_Restorer", saved: SavedNote, report: Repair) -> None:
    try:
        if restorer.restore():
            report.repaired.append(_finding(saved, "restored", "note", "put back as it was"))
    except (OSError, DiskError) as error:
        cause = disk.disk_error(error, saved.root) if isinstance(error, OSError) else error
        kind = "changed-since" if isinstance(cause, _Changed) else cause.kind
        report.findings.append(_finding(saved, kind, "unchecked", f"not put back: {cause.message}"))
        report.hint = report.hint or cause.hint


def _finding(saved: SavedNote, kind: str, severity: Severity, detail: str) -> Finding:
    note = saved.note
    visible = _path_of(saved, note.visible)
    has_own_name = visible.endswith(disk.under("", note.name))
    name = note.name if has_own_name else os.path.basename(visible)
    folder = disk.plain_path(visible[: -len(name) - 1])
    return Finding(name, kind, severity, detail, note.repo, note.repo_type, note.commit, folder)


def _path_of(saved: SavedNote, relative: str) -> str:
    return disk.long_path(os.path.normpath(disk.under(disk.plain_path(saved.root), relative)))


def _notes_under(path: str) -> Iterator[SavedNote]:
    """Those of every store below the path, and those about the path in the stores above it."""
    real = os.path.realpath(path)
    for root in _folders_below(real):
        yield from aside.notes_in(root)
    # The path may be a link that was replaced, or one that another app was given to a blob.
    names = {real, disk.under(os.path.realpath(os.path.dirname(path)), os.path.basename(path))}
    for root in {root for name in names for root, below in ancestors(name) if below}:
        with contextlib.suppress(PermissionError):
            for saved in aside.notes_in(root):
                places = (_path_of(saved, saved.note.path), _path_of(saved, saved.note.visible))
                if any((place + os.sep).startswith(name + os.sep) for place in places for name in names):
                    yield saved


def _folders_below(top: str) -> Iterator[str]:
    """Those that hold a `.fetchsafe/`. Only a cached repo is reached by a link."""
    for folder, names in disk.walk_folders(top):
        if STATE_FOLDER in names:
            yield folder
        repos = [name for name in names if RepoId.from_cache_folder(name) and is_cached_repo(disk.under(folder, name))]
        yield from (disk.under(folder, name) for name in repos)
        names[:] = [name for name in names if name not in (*repos, STATE_FOLDER, ".git")]


class _Restorer:
    """Puts one file back. What is there now goes only if it is still the repo's file, which can be fetched again."""

    def __init__(self, session: Session, saved: SavedNote, dry_run: bool) -> None:
        self._session, self._saved, self._note, self._dry_run = session, saved, saved.note, dry_run
        self._path, self._note_file = _path_of(saved, saved.note.path), saved.file

    def restore(self) -> bool:
        """False if the file never left its place, as when the command was killed just before."""
        self._require_inside()
        whole = self._note.whole and _path_of(self._saved, self._note.whole)
        if whole:
            was_replaced = self._restore_whole(whole)
        elif self._note.stretches:
            was_replaced = self._restore_stretches(self._note.stretches)
        else:
            was_replaced = self._remove_addition()
        if not self._dry_run:
            disk.sync_folder(os.path.dirname(self._path))
            gate.give_up(self._note_file, gate.Examined(disk.stat_of(self._note_file), "carried-over"))
            aside.remove_empty_folders(self._saved.root, [self._note_file, whole or self._note_file])
        return was_replaced

    def _require_inside(self) -> None:
        """A note may have come with someone else's folder."""
        root, folder = self._saved.root, os.path.dirname(self._path)
        if repo := RepoId.from_cache_folder(os.path.basename(root)):
            CacheDestination(os.path.dirname(root), repo, "").require_inside(folder)
        elif not disk.is_inside(folder, root):
            detail = f"{disk.plain_path(self._path)} lies outside {disk.plain_path(root)}"
            raise DiskError(detail, _to_list(root))

    def _restore_whole(self, whole: str) -> bool:
        path, link = self._path, self._note.link
        if not os.path.lexists(whole) or (os.path.lexists(path) and os.path.samestat(os.lstat(path), os.lstat(whole))):
            return False
        proof = self._proof() if os.path.lexists(path) else None
        if proof is None and os.path.lexists(path):
            hint = f"move it away and run the same command again; the old one is {disk.plain_path(whole)}"
            raise _Changed("it has changed since", hint)
        if self._dry_run:
            return True
        self._remove_hf_metadata()
        if link is not None and os.path.islink(whole):
            with self._temporary() as temporary:
                os.symlink(link, temporary)
                gate.give_up(path, proof, replacement=temporary)
            gate.give_up(whole, gate.is_link)
        else:
            if os.path.isdir(whole):  # a folder cannot be renamed onto a file
                gate.give_up(path, proof)
            gate.give_up(path, proof, replacement=whole)
        return True

    def _remove_addition(self) -> bool:
        if not os.path.lexists(self._path):
            return False
        if not (proof := self._proof()):
            raise _Changed("it has changed since", "move it away and run the same command again")
        if not self._dry_run:
            self._remove_hf_metadata()
            gate.give_up(self._path, proof)
        return True

    def _restore_stretches(self, kept: Stretches) -> bool:
        path, note = self._path, self._note
        hint = f"the old one is made from {note.repo}'s {note.name} at commit {note.commit}: "
        changed = _Changed("it has changed since", hint + "move yours away, get that, and run the same command again")
        if os.path.islink(path) or not (stat := disk.stat_of(path)):
            raise changed
        proof = gate.Examined(stat, "repos-file")
        with contextlib.ExitStack() as reading:
            current = reading.enter_context(disk.File(path))
            if not (self._saved.is_unfinished or self._proof()):
                if stat.size == kept.length and self._checksum(current.read_at, kept.length) == kept.checksum:
                    return False
                raise changed
            old = reading.enter_context(self._saved.old_file(current.read_at))
            if self._checksum(old, kept.length) != kept.checksum:
                if self._saved.is_unfinished:
                    raise changed
                raise DiskError("what was kept of it is damaged", _to_list(self._saved.root))
            if self._dry_run:
                return True
            self._remove_hf_metadata()
            if (free := disk.free_space(self._saved.root)) >= kept.length + _MARGIN:
                with self._temporary() as temporary:
                    self._write_copy(temporary, old, kept)
                    reading.close()  # Windows cannot replace an open file
                    gate.give_up(path, proof, replacement=temporary)
            elif gate.can_be_written_in_place(path):
                self._note_file = aside.mark(self._note_file, is_finished=False)
                spans = aside.in_blocks(list(RangeSet([*kept.zeros, *kept.data])))
                gate.write_in_place(
                    path, proof, ((start, old(start, end - start)) for start, end in spans), kept.length
                )
            else:
                detail = f"not enough disk space: {human_size(kept.length)} needed, {human_size(free)} free"
                raise DiskError(detail, disk.free_some_space(path))
        if note.mtime_ns is not None:
            with contextlib.suppress(OSError, OverflowError):
                os.utime(path, ns=(note.mtime_ns, note.mtime_ns))
        return True

    def _proof(self) -> gate.Proof | None:
        """That the file is still the one that took the old one's place."""
        note, stat = self._note, disk.stat_of(self._path)
        if not (stat and note.new_digest and note.new_size is not None):
            return None
        entry = Entry(note.name, note.new_size, Digest.parse(note.new_digest))
        if not self._session.hashes.matches(Wanted(self._path, stat, entry)):
            return None
        return gate.Examined(stat, "repos-file")

    def _checksum(self, read_at: ReadAt, length: int) -> str:
        checksum = xxhash.xxh3_128()
        for start, end in aside.in_blocks([(0, length)]):
            self._session.monitor.check()
            checksum.update(read_at(start, end - start))
        return checksum.hexdigest()

    def _write_copy(self, path: str, old: ReadAt, kept: Stretches) -> None:
        with disk.File(path, new=True) as copy:
            for start, end in aside.in_blocks([(0, kept.length)]):
                self._session.monitor.check()
                copy.write_at(start, old(start, end - start))
            copy.sync()
            if self._checksum(copy.read_at, kept.length) != kept.checksum:
                raise DiskError("a fresh copy reads back wrong", "test the disk and the memory")
        gate.take_owner_and_mode(path, self._path)

    @contextlib.contextmanager
    def _temporary(self) -> Iterator[str]:
        """Beside the notes, where `clean` finds it after a kill."""
        path = disk.temporary_name(os.path.dirname(self._note_file))
        try:
            yield path
        finally:
            gate.give_up(path, gate.is_bookkeeping)

    def _remove_hf_metadata(self) -> None:
        """hf trusts a file that is older than its metadata. Our stamp needs no such care: it is of another file."""
        downloads = disk.under(self._saved.root, hf_files.DOWNLOAD_NOTES)
        metadata = disk.under(downloads, f"{self._note.visible}.metadata")
        if os.path.isfile(metadata) and all(disk.is_inside(metadata, top) for top in (downloads, self._saved.root)):
            gate.give_up(metadata, gate.is_bookkeeping)

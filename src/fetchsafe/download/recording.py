"""Keeps a destination's records in step with a download, and sets aside the files that a new commit has dropped."""

import contextlib
import os
import posixpath
import time
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cached_property

from fetchsafe.check.findings import Location
from fetchsafe.core.errors import DiskError
from fetchsafe.core.model import FileList
from fetchsafe.core.report import Finding
from fetchsafe.formats.base import Problem
from fetchsafe.names.paths import folded
from fetchsafe.names.quants import is_gguf
from fetchsafe.names.roles import SHADOWING, SHADOWING_DETAIL, is_needed_to_load, loaded_in_place_of, role_of
from fetchsafe.names.selection import Selection, excluded_by
from fetchsafe.names.shards import series_of
from fetchsafe.names.successors import awaited_successors
from fetchsafe.names.weights import find_weight_sets
from fetchsafe.stores import disk, gate
from fetchsafe.stores.destination import Destination
from fetchsafe.stores.state.claims import Claims
from fetchsafe.stores.state.records import (
    Asked,
    NewerRecordError,
    Record,
    read_record,
    record_path,
    recorded_commits,
    usable_record,
    usable_records,
    write_record,
)

_EARLIER_COMMITS_KEPT = 3


class Recording:
    """Updates a destination's records.

    A cache has a record for each snapshot. A folder holds one commit of a repo at a time: its newest record's.
    """

    def __init__(
        self,
        destination: Destination,
        file_list: FileList,
        known: Record | None = None,
        folders: frozenset[str] = frozenset(),
    ) -> None:
        """`known` is this commit's record, if it has been read. `folders` are those that a partial list has in full."""
        self._destination, self._file_list, self._folders = destination, file_list, folders
        self._path = record_path(destination.state, destination.commit)
        self._read(known)
        # A record that was read earlier serves to plan by, and may have changed since.
        self._is_stale = known is not None and known.stat != self._stats.get(destination.commit)

    def _read(self, known: Record | None = None) -> None:
        destination = self._destination
        self._stats = self._record_stats()
        try:
            self._saved = known or read_record(destination.state, destination.commit)
        except NewerRecordError as error:
            raise DiskError(f"cannot use {disk.plain_path(self._path)}: {error}", "upgrade fetchsafe") from None
        except ValueError:
            self._saved = None
        others = [
            record for c in self._stats if c != destination.commit and (record := usable_record(destination.state, c))
        ]
        others.sort(key=lambda record: -record.updated)
        self._earlier = [record for record in others if destination.repo.is_same(record.file_list.repo)]
        self._neighbours = [record for record in others if not destination.repo.is_same(record.file_list.repo)]

    def _record_stats(self) -> dict[str, disk.Stat | None]:
        destination = self._destination
        commits = recorded_commits(destination.state) if destination.holds_one_commit else [destination.commit]
        return {commit: disk.stat_of(record_path(destination.state, commit)) for commit in commits}

    @contextlib.contextmanager
    def _updating(self) -> Iterator[None]:
        """Other processes add to the records too, so each change starts from what is on disk, one at a time."""
        with Claims(self._destination.state).exclusive("records"):
            if self._is_stale or self._record_stats() != self._stats:
                self._read()
            yield
            self._stats, self._is_stale = self._record_stats(), False

    @property
    def earlier_file_lists(self) -> list[FileList]:
        return [record.file_list for record in self._earlier]

    @property
    def known_names(self) -> Collection[str]:
        """The names that earlier downloads found this commit to have."""
        return self._saved.file_list.entries if self._saved else ()

    @property
    def sound(self) -> str | None:
        """The fingerprint of the last selection whose structure had no flaw."""
        return self._saved.sound if self._saved else None

    def begin(
        self, paths: list[str], request: Asked, endpoint: str | None, unwanted: set[str], run: str | None
    ) -> None:
        """Record the selection before the transfer, so that a download that never ends is known to be unfinished.

        `run` is the key of this run's claim, if it has one.
        """
        if not self._destination.keeps_records:
            return
        with self._updating():
            has_pending = any(record.pending for record in (self._saved, *self._earlier[:1]) if record)
            is_shared = has_pending and bool(Claims(self._destination.partials).live_keys() - {run})
            self._begin(paths, request.revision, endpoint, unwanted, is_shared=is_shared, request=request)

    def _begin(
        self,
        paths: list[str],
        revision: str | None,
        endpoint: str | None,
        unwanted: set[str],
        *,
        is_shared: bool,
        request: Asked | None = None,
    ) -> None:
        """`is_shared` says that another download is running here, and still wants what it has recorded."""
        saved, file_list, asked = self._saved, self._file_list, set(paths)
        latest = max([r for r in (saved, *self._earlier[:1]) if r], key=lambda record: record.updated, default=None)
        if saved and not file_list.whole:
            known = saved.file_list
            file_list = known if known.whole else replace(file_list, entries={**known.entries, **file_list.entries})
            asked, endpoint = {path for path in asked if path in file_list.entries}, saved.endpoint
        origin = self._file_list if self._file_list.endpoint or not latest else (saved or latest).file_list
        file_list = replace(file_list, endpoint=origin.endpoint, private=origin.private)
        carried = self._still_wanted(latest, file_list, asked, unwanted, is_shared) if latest else set()
        finished = latest.selected - latest.pending if latest else set()
        revisions = sorted({*(saved.revisions if saved else []), *([revision] if revision else [])})
        selected = asked | carried
        record = Record(file_list, endpoint, revisions, selected, selected - finished, self.sound)
        request = request or (saved.asked if saved else Asked())
        selections = (*(latest.asked.selections if latest else ()), *request.selections)
        record.asked = request._replace(selections=tuple(dict.fromkeys(selections)))
        if not file_list.whole:
            record.folders = self._folders.union(saved.folders if saved else ())
            record.locked = bool(saved and saved.locked)
        self._take_from_neighbours(asked | self._abandoned(asked))
        if record != saved or latest is not saved:
            self._write(record, latest)

    def settle(self, paths: list[str], revision: str | None) -> None:
        """Record, as a finished download, files that a check has shown to belong in the folder."""
        with self._updating():
            self._begin(paths, revision, self._saved.endpoint if self._saved else None, set(), is_shared=True)
            if self._saved and self._saved.pending:
                self._write(replace(self._saved, pending=set()), self._saved)

    def finish(
        self,
        paths: list[str],
        selection: Selection,
        sound: str | None,
        *,
        locked: bool = False,
        is_whole_model: bool = False,
    ) -> list[Finding]:
        """Record that all `paths` are verified, and return notes on what became of the files of earlier commits.

        `locked` says that `paths` are all the files of a lock, and
        `is_whole_model` that they are all that a loader wants.
        """
        if not self._destination.keeps_records:
            return []
        with self._updating():
            if self._saved is None:
                return []
            old_files = _OldFiles(self._destination, self._saved.file_list, paths, selection, is_whole_model)
            self._finish(self._saved, paths, old_files, sound, locked)
            return old_files.findings

    def _finish(
        self, record: Record, paths: list[str], old_files: "_OldFiles", sound: str | None, locked: bool
    ) -> None:
        self._clear_older_commits(record, set(paths), old_files)
        self._take_from_neighbours(old_files.clear_shadows())
        here = {path for path in paths if path in record.file_list.entries}
        finished = replace(record, selected=record.selected | here, pending=record.pending - here, sound=sound)
        finished.locked = (locked or record.locked) and not record.file_list.whole
        if finished != record:
            self._write(finished, record)

    def _write(self, record: Record, latest: Record | None) -> None:
        record.updated = max(time.time(), latest.updated + 0.001 if latest else 0)
        write_record(self._destination.state, record)
        self._saved = record

    def _still_wanted(
        self, latest: Record, file_list: FileList, asked: set[str], unwanted: set[str], is_shared: bool
    ) -> set[str]:
        """Earlier selections add up, except for absent files that were never fetched or are now left out."""
        candidates = {path for path in latest.selected - asked if path in file_list.entries}
        here = {path for path in candidates if os.path.lexists(disk.under(self._destination.folder, path))}
        begun = {series_of(path) for path in here} - {None}
        absent = candidates - here - unwanted
        if is_shared:
            return here | absent
        return here | {path for path in absent if path not in latest.pending or series_of(path) in begun}

    def _abandoned(self, asked: set[str]) -> set[str]:
        """The files that other repos never finished, in folders to which `asked` brings a config and weights."""
        pending = {path for neighbour in self._neighbours for path in neighbour.pending}
        with_weights = {posixpath.dirname(path) for path in asked if role_of(path) == "weights"} if pending else set()
        replaced = {folder for folder in with_weights if posixpath.join(folder, "config.json") in asked}
        return {
            path
            for path in pending
            if posixpath.dirname(path) in replaced
            and not is_gguf(path)
            and not os.path.lexists(disk.under(self._destination.folder, path))
        }

    def _take_from_neighbours(self, paths: set[str]) -> None:
        """Of several repos in one folder, a name belongs to the one that asked for it last."""
        for index, neighbour in enumerate(self._neighbours):
            if taken := neighbour.selected & paths:
                self._neighbours[index] = _without(neighbour, taken)
                write_record(self._destination.state, self._neighbours[index])

    def _clear_older_commits(self, record: Record, verified: set[str], old_files: "_OldFiles") -> None:
        destination, file_list = self._destination, record.file_list
        why = (
            "the repo no longer has it"
            if file_list.whole
            else "it is from another commit, and is not in the new file list"
        )
        protected = {path for neighbour in self._neighbours for path in neighbour.selected}
        for age, old in enumerate(self._earlier):
            dropped = {path for path in old.selected if path not in file_list.entries} - protected
            # A lock file cannot say what the repo has dropped, but it must say what loads.
            dropped = dropped if file_list.whole else set(filter(is_needed_to_load, dropped))
            if age == 0:
                unfetched = sorted((old.selected & record.selected) - verified)
                old_files.note_stale([name for name in unfetched if self._is_still_old(name, old, file_list)], old)
            gone = old_files.clear(dropped, why, old.file_list.entries)
            protected |= dropped - gone  # one note is enough
            if age >= _EARLIER_COMMITS_KEPT and self._file_list.whole and gone == dropped:
                gate.give_up(record_path(destination.state, old.file_list.commit), gate.is_bookkeeping)
            elif gone:
                write_record(destination.state, _without(old, gone))

    def _is_still_old(self, path: str, old: Record, file_list: FileList) -> bool:
        entry = old.file_list.entries[path]
        stat = disk.stat_of(visible := self._destination.visible(entry))
        is_unchanged = stat is not None and self._destination.is_unchanged(entry, visible, stat)
        return is_unchanged and entry.digest != file_list.entries[path].digest


def unselect(destination: Destination, path: str) -> None:
    """Take a file that was set aside out of the folder's records, so that no check misses it."""
    if destination.holds_one_commit and recorded_commits(destination.state):
        with Claims(destination.state).exclusive("records"):
            for record in usable_records(destination.state):
                if path in record.selected:
                    write_record(destination.state, _without(record, {path}))


def _without(record: Record, paths: set[str]) -> Record:
    return replace(record, selected=record.selected - paths, pending=record.pending - paths)


class _OldFiles:
    """Sets aside the files of earlier commits, with a note on each. The `verified` files must be in place."""

    def __init__(
        self,
        destination: Destination,
        file_list: FileList,
        verified: list[str],
        selection: Selection,
        is_whole_model: bool,
    ) -> None:
        self._destination, self._file_list = destination, file_list
        self._verified, self._selection, self._is_whole_model = verified, selection, is_whole_model
        self._stale: set[str] = set()
        self._location = Location(destination.folder, file_list.repo, file_list.commit)
        self.findings: list[Finding] = []

    def note(self, name: str, kind: str, detail: str, moved_to: str | None = None) -> None:
        self.findings.append(self._location.finding(name, Problem(kind, detail), "note", moved_to=moved_to))

    def note_stale(self, names: list[str], old: Record) -> None:
        """Call before `clear`, with the files that the new commit has changed and this download did not fetch."""
        self._stale.update(names)
        for name in names:
            self.note(name, "mixed-commits", f"not selected, so still from commit {old.file_list.commit[:8]}")

    def clear(self, names: set[str], why: str, listed_before: Collection[str] = ()) -> set[str]:
        """Set aside those of `names` that may go, and return them. `listed_before` has the names of their commit."""
        destination, going = self._destination, names - excluded_by(self._selection, names)
        here = sorted(name for name in going if self._is_here(name) and not self._is_respelt(name))
        kept = self._kept_until(here, listed_before) if here else {}
        for name in here:
            path = disk.under(destination.folder, name)
            if name in kept:
                self.note(name, "mixed-commits", f"from an earlier commit, and kept until {kept[name]} is fetched")
            elif disk.is_inside(os.path.dirname(path), destination.root):
                with contextlib.suppress(FileNotFoundError):  # another process has moved it already
                    self.note(name, "dropped", why, destination.set_aside(path, name))
        return going.difference(kept)

    def _kept_until(self, dropped: list[str], listed_before: Collection[str]) -> dict[str, str]:
        """The dropped files that have to stay, each with what it waits for."""
        if not (self._file_list.whole or self._is_whole_model):  # a part of a file list cannot show the successors
            return dict.fromkeys(set(dropped) - self._hiding_new_weights(dropped), "the whole model")
        # An old config, index or script may name any of the dropped files.
        naming = {name for name in self._stale if role_of(name) in ("config", "index") or name.endswith(".py")}
        awaited = self._awaited(dropped, listed_before) | naming
        kept = dict.fromkeys(dropped, min(awaited)) if awaited else {}
        # Old weights could load in place of those just fetched, so they wait for no config or script.
        weights = [name for name in dropped if role_of(name) in ("weights", "index")]
        has_new_weights = any(role_of(name) == "weights" for name in self._verified)
        has_old_index = any(role_of(name) == "index" for name in self._stale)
        if kept and has_new_weights and not has_old_index and not self._awaited(weights, listed_before):
            return {name: kept[name] for name in kept.keys() - weights}
        return kept

    def _hiding_new_weights(self, dropped: list[str]) -> set[str]:
        """Those of `dropped` that would load in place of a complete set of verified weights."""
        sizes, verified = self._file_list.sizes(), set(self._verified)
        sets = find_weight_sets({name: size for name, size in sizes.items() if name in verified})
        new = [name for each in sets if each.is_complete for name in each.files]
        return {shadow for name in new if (shadow := loaded_in_place_of(name, dropped.__contains__))}

    def _awaited(self, dropped: list[str], listed_before: Collection[str]) -> set[str]:
        """The successors of the dropped files that have yet to be fetched."""
        sizes = self._file_list.sizes()
        here = {name for name in sizes if name not in self._stale and self._is_here(name)}
        awaited = awaited_successors(dropped, sizes, listed_before, here, is_whole_model=self._is_whole_model)
        if not here.isdisjoint(name for name in sizes if role_of(name) == "weights"):
            awaited -= excluded_by(self._selection, awaited)
        return awaited

    def clear_shadows(self) -> set[str]:
        """Deal with files that would load in place of the new weights. Returns those that were set aside.

        One that some downloader put here is set aside. Any other may be meant to load, and only gets a note.
        """
        spoken_of = {finding.path for finding in self.findings}
        pairs = ((loaded_in_place_of(name, self._is_here), name) for name in self._verified)
        shadows = [(shadow, name) for shadow, name in pairs if shadow and shadow not in self._file_list.entries]
        if not shadows:
            return set()
        downloaded = {shadow for shadow, _ in shadows} & self._from_other_commits() - spoken_of
        why = "it is from an earlier download, and would load in place of the new weights"
        gone = self.clear(downloaded, why, self._file_list.entries.keys() - {name for _, name in shadows})
        spoken_of = {finding.path for finding in self.findings}
        for shadow, name in shadows:
            if name == f"{shadow}.index.json" and shadow not in spoken_of:
                self.note(shadow, SHADOWING, SHADOWING_DETAIL)
        return gone

    def _from_other_commits(self) -> set[str]:
        from fetchsafe.stores.folder import downloaded_names

        is_folder = self._destination.holds_one_commit
        return downloaded_names(self._destination.folder, but_not_at=self._file_list.commit) if is_folder else set()

    def _is_here(self, name: str) -> bool:
        return os.path.isfile(disk.under(self._destination.folder, name))

    def _is_respelt(self, name: str) -> bool:
        """Whether this disk takes the name for that of a file that the repo still has."""
        return folded(name) in self._folded_names

    @cached_property
    def _folded_names(self) -> set[str]:
        return set(map(folded, self._file_list.entries)) if self._destination.folds_case() else set()

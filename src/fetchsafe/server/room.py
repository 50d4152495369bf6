"""Knows which files the server has pulled, and under `--max-size` removes some to make room for another.

Every decision is made on the server's loop, and only the disk work in threads.
"""

import asyncio
import contextlib
import os
import time
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator, Iterator
from functools import lru_cache

from fetchsafe.core.model import Digest, Entry
from fetchsafe.core.units import human_size
from fetchsafe.server.activity import Activity
from fetchsafe.server.locks import Locks
from fetchsafe.server.refusals import Refusal
from fetchsafe.server.snapshots import Snapshot
from fetchsafe.stores import disk
from fetchsafe.stores.hf_cache.destination import CacheDestination
from fetchsafe.stores.hf_cache.pulled import PulledFile, pulled_files
from fetchsafe.stores.state.records import record_path, recorded_commits, usable_record
from fetchsafe.stores.state.stamps import Stamps

_LOOK_AGAIN_AFTER = 0.1
_QUICK_WALK, _PAUSE_PER_SLOW_WALK = 0.02, 10
"""After a walk of the cache that took over 0.02 s, its result is used for ten times as long."""


class Room:
    """A pulled file takes its full size from the moment that its pull begins."""

    def __init__(self, cache_dir: str, max_size: int | None, locks: Locks, activity: Activity) -> None:
        self._cache_dir, self._max_size, self._locks, self._activity = cache_dir, max_size, locks, activity
        self._files = OrderedDict((file.path, file) for file in pulled_files(cache_dir))
        """By path, the least recently used first."""
        self._users: Counter[str] = Counter()
        self._pulls: Counter[PulledFile] = Counter()
        """Several names may be pulled at once, and be one file."""
        self._leaving: str | None = None
        self._deciding = asyncio.Lock()
        self._size_of_the_rest, self._measure_holds_until = 0, 0.0
        self._stamps = lru_cache(16)(Stamps)

    def destination(self, snapshot: Snapshot) -> CacheDestination:
        """A repo's destinations share their stamps, so that each pull reads only the newest."""
        cache = CacheDestination(self._cache_dir, snapshot.repo, snapshot.commit)
        cache.stamps = self._stamps(cache.state)
        return cache

    def may_evict_for(self, snapshot: Snapshot, entry: Entry) -> bool:
        """Whether pulling this file could remove others. It may block."""
        return entry.size <= (self._max_size or -1) and not any(map(os.path.exists, snapshot.places_of(entry)))

    def keeps_snapshot(self, cache: CacheDestination, commit: str | None) -> bool:
        """Whether `get` has selected files of this commit, while pulled ones may be evicted. It may block."""
        if self._max_size is None or commit is None:
            return False
        return bool(_selected_at(cache.state, commit, disk.stat_of(record_path(cache.state, commit))))

    def pulled_with(self, digest: Digest) -> list[PulledFile]:
        return [file for file in self._files.values() if file.digest == digest]

    @contextlib.asynccontextmanager
    async def using(self, snapshot: Snapshot, entry: Entry) -> AsyncIterator[None]:
        """Keep a file from being removed, and note its use."""
        paths = snapshot.places_of(entry)
        self._users.update(paths)
        try:
            while self._leaving in paths:
                await asyncio.sleep(_LOOK_AGAIN_AFTER)
            if file := self._pulled_at(paths):
                self._files.move_to_end(file.path)
                await asyncio.to_thread(file.touch)
            yield
        finally:
            self._users.subtract(paths)
            for path in paths:
                if not self._users[path]:
                    del self._users[path]

    @contextlib.asynccontextmanager
    async def taken(self, snapshot: Snapshot, entry: Entry) -> AsyncIterator[bool]:
        """Hold room for a pull, waiting while files in use take it up. Yields whether the file counts as pulled."""
        async with self.using(snapshot, entry):
            file = await self._admit(snapshot, entry)
            if file:
                self._pulls[file] += 1
            try:
                yield file is not None
            finally:
                if file:
                    self._pulls -= Counter([file])
            if file and not await asyncio.to_thread(file.has_bytes) and not self._pulls[file]:
                await self._forget(file)

    async def _admit(self, snapshot: Snapshot, entry: Entry) -> PulledFile | None:
        """Note the file as pulled, before any of it is here. One that someone else has put here stays theirs."""
        paths = snapshot.places_of(entry)
        while not (file := self._pulled_at(paths)):
            if await asyncio.to_thread(lambda: any(map(os.path.exists, paths))) and not self._pulled_at(paths):
                return None
            async with self._deciding:
                if self._pulled_at(paths):
                    continue
                if await self._make_room(entry):
                    file = await asyncio.to_thread(self._new_file, snapshot, entry)
                    self._files[file.path] = file
                    break
            await asyncio.sleep(_LOOK_AGAIN_AFTER)
        if entry.path not in file.names:
            file.names.append(entry.path)
        await asyncio.to_thread(file.save)  # also a known file's: someone may have removed the repo, notes and all
        return file

    def _pulled_at(self, paths: tuple[str, str]) -> PulledFile | None:
        return next(filter(None, map(self._files.get, paths)), None)

    def _new_file(self, snapshot: Snapshot, entry: Entry) -> PulledFile:
        cache = self.destination(snapshot)
        cache.prepare()  # which shows whether the disk takes links, and so where the bytes go
        path = cache.visible(entry) if cache.home(entry) == cache.visible(entry) else cache.blob(entry)
        home = os.path.relpath(path, cache.root).replace(os.sep, "/")
        return PulledFile(snapshot.repo, cache.root, home, entry.size, entry.digest, [])

    async def _make_room(self, entry: Entry) -> bool:
        """False if files in use take up the room for now. Raises Refusal if it can never be made."""
        if self._max_size is None:
            return True
        await self._measure()
        while (excess := (size := self._size() + entry.size) - self._max_size) > 0:
            removable = list(self._unlocked())
            if excess > (freeable := sum(file.size for file in removable)):
                most = human_size(max(entry.size - excess + freeable, 0))
                message = f"{entry.path} is {human_size(entry.size)}, and this cache can make room for only {most}"
                raise Refusal(507, "NoRoom", message, "raise --max-size, or remove what is locked or was not pulled")
            idle = [file for file in removable if not self._users[file.path]]
            if excess > sum(file.size for file in idle):
                return False
            for file in idle:
                if excess <= 0:
                    break
                if not self._users[file.path] and file.path in self._files:  # a client may have come meanwhile
                    excess -= await self._evict(file)
        self._activity.cache_bytes.set(size)
        return True

    def _size(self) -> int:
        return self._size_of_the_rest + sum(file.size for file in self._files.values())

    def _unlocked(self) -> Iterator[PulledFile]:
        locked = {str(each.repo).lower(): each.digests for each in self._locks.all()}
        return (file for file in self._files.values() if file.digest not in locked.get(str(file.repo).lower(), ()))

    async def _evict(self, file: PulledFile) -> int:
        """Returns the bytes freed. A file that has to stay no longer counts as pulled."""

        def remove() -> bool:
            with contextlib.suppress(OSError):
                is_ours = file.is_noted() and file.digest not in _selected_in(file.state)
                return is_ours and file.remove(self._stamps(file.state))
            return False

        self._leaving = file.path
        try:
            is_removed = await asyncio.to_thread(remove)
            await self._forget(file)
        finally:
            self._leaving = None
        if is_removed:
            self._activity.eviction(file.repo, file.names[0], file.size)
            return file.size
        self._size_of_the_rest += file.size
        return 0

    async def _forget(self, file: PulledFile) -> None:
        self._files.pop(file.path, None)
        await asyncio.to_thread(file.forget)

    async def _measure(self) -> None:
        """See what others have added to the cache, removed from it, or asked to keep. A large one is walked seldom."""
        if (began := time.monotonic()) < self._measure_holds_until:
            return
        self._size_of_the_rest, not_ours = await asyncio.to_thread(_survey, self._cache_dir, dict(self._files))
        for file, size in not_ours.items():
            if not self._users[file.path]:
                self._size_of_the_rest += size
                await self._forget(file)
        if (cost := time.monotonic() - began) > _QUICK_WALK:
            self._measure_holds_until = time.monotonic() + cost * _PAUSE_PER_SLOW_WALK


def _survey(cache_dir: str, pulled: dict[str, PulledFile]) -> tuple[int, dict[PulledFile, int]]:
    """The size of all but the pulled files; and the sizes of those that have gone, or that `get` has taken over."""
    by_partial = {disk.under(file.state, f"partial/{file.digest.hex}"): file for file in pulled.values()}
    top, rest, here = disk.long_path(cache_dir), 0, set()
    # A disk of its own has a lost+found, which only root may read.
    for name, item in disk.walk(top, skip=lambda name: not os.access(disk.under(top, name), os.R_OK)):
        path = disk.under(top, name)
        partial_of = by_partial.get(os.path.join(os.path.dirname(path), item.name.partition(".")[0]))
        if file := pulled.get(path) or partial_of:
            here.add(file)
        else:
            with contextlib.suppress(OSError):
                rest += 0 if item.is_symlink() else item.stat().st_size
    selected = {state: _selected_in(state) for state in {file.state for file in pulled.values()}}
    gone = {file: 0 for file in pulled.values() if file not in here and not os.path.lexists(file.path)}
    return rest, {file: file.size for file in here if file.digest in selected[file.state]} | gone


def _selected_in(state: str) -> set[Digest]:
    """The files of a repo that someone has fetched with `get`. The server may have pulled them first."""
    stats = ((commit, disk.stat_of(record_path(state, commit))) for commit in recorded_commits(state))
    return {digest for commit, stat in stats for digest in _selected_at(state, commit, stat)}


@lru_cache(4096)
def _selected_at(state: str, commit: str, _stat: object) -> frozenset[Digest]:
    record = usable_record(state, commit)
    return frozenset(record.file_list.entries[name].digest for name in record.selected) if record else frozenset()

"""The repos that `serve --lock` holds at their locked commits."""

from functools import partial

from fetchsafe.core.errors import UsageError
from fetchsafe.core.model import RepoId
from fetchsafe.names.selection import Selection
from fetchsafe.server.access import Warn
from fetchsafe.server.refusals import Refusal
from fetchsafe.server.snapshots import Snapshot, spelling_in
from fetchsafe.server.watching import Watched
from fetchsafe.stores.lockfile import LockedRepo, read_lock


class LockedSnapshot(Snapshot):
    """A lock's files, served as if they were the whole repo."""

    def __init__(self, cache_dir: str, locked: LockedRepo) -> None:
        super().__init__(cache_dir, locked.file_list, repo=spelling_in(cache_dir, locked.file_list.repo))
        self.is_listed, self.is_selection = True, locked.selection != Selection()
        self.refs = dict.fromkeys(sorted({"main", locked.revision} - {self.commit}), self.commit)

    def require(self, revision: str) -> "LockedSnapshot":
        """A client that names some other revision wants other files, and is not given these in their place."""
        if revision != self.commit and revision not in self.refs:
            raise Refusal(404, "RevisionNotFound", f"this cache serves only the locked {self}, and not {revision}")
        return self


_ByName = dict[str, LockedSnapshot]


class Locks:
    """Follows a lock file as it changes. Without a path, nothing is locked."""

    def __init__(self, cache_dir: str, path: str | None, warn: Warn) -> None:
        self._file = Watched(path, partial(_read, cache_dir, path, warn)) if path else None

    def all(self) -> list[LockedSnapshot]:
        return list(self._file.current().values()) if self._file else []

    def of(self, repo: RepoId) -> LockedSnapshot | None:
        return self._file.current().get(str(repo).lower()) if self._file else None


def _read(cache_dir: str, path: str, warn: Warn, earlier: _ByName | None) -> _ByName:
    try:
        on_hub = (locked for locked in read_lock(path).repos if locked.file_list.repo.is_on_hub)
        return {str(locked.file_list.repo).lower(): LockedSnapshot(cache_dir, locked) for locked in on_hub}
    except UsageError as error:
        if earlier is None:
            raise
        warn(f"{error.message}; serving by the lock as it was before", error.hint)
        return earlier

"""Turns what the user asked for into repos, each pinned to one commit before any node hears of it."""

import os
from dataclasses import dataclass
from functools import partial

from fetchsafe.commands.arguments import locked_at, read_repo
from fetchsafe.core.errors import UsageError
from fetchsafe.core.model import Entry, FileList, RepoId
from fetchsafe.core.version import __version__
from fetchsafe.download.request import Request, choose
from fetchsafe.names.selection import Selection
from fetchsafe.runtime.settings import StrPath, absolute
from fetchsafe.session import Session
from fetchsafe.sources.protocols import FileListReply
from fetchsafe.stores.lockfile import Lock, read_lock


@dataclass(frozen=True)
class Order:
    """The arguments of `fleet` that say what goes where."""

    repos: tuple[str, ...]
    repo_type: str | None
    revision: str | None
    selection: Selection
    lock: StrPath | None
    cache_dir: StrPath | None
    local_dir: StrPath | None
    allow_broken_upstream: bool
    check_space: bool


@dataclass(frozen=True)
class PinnedRepo:
    """One repo at one commit. `~` in its folders is each node's own home."""

    request: Request
    file_list: FileList
    paths: list[str]
    cache_dir: str | None
    version: str = __version__

    @property
    def entries(self) -> list[Entry]:
        return [self.file_list.entries[path] for path in self.paths]


def pin_repos(session: Session, order: Order) -> list[PinnedRepo]:
    cache_dir, folder = _on_nodes(order.cache_dir, "--cache-dir"), _on_nodes(order.local_dir, "--local-dir")
    lock = None if order.lock is None else read_lock(absolute(order.lock))
    wishes = [read_repo(session, text, order.repo_type, order.revision, order.selection) for text in order.repos]
    if lock and not wishes:
        wishes = [(pin.file_list.repo, order.revision, order.selection) for pin in lock.matching(None)]
    if not wishes:
        raise UsageError("name a repo, or a lock file", "fetchsafe fleet org/model --ray-address auto")
    if folder and wishes[1:]:
        raise UsageError("--local-dir takes one repo, and there are several", "name one, or use the cache")
    for repo, _, _ in wishes:
        if not repo.is_on_hub:  # another registry's address and token would be each node's own
            raise UsageError(f"fleet takes only the Hub's repos, not {repo}", "run fetchsafe get on each node")
    repos = []
    for repo, asked, selection in wishes:
        revision, listed = _pin(session, repo, asked, lock)
        request = Request(
            *(listed.file_list.repo, revision, selection, folder),
            allow_broken_upstream=order.allow_broken_upstream,
            check_space=order.check_space,
        )
        repos.append(PinnedRepo(request, listed.file_list, choose(session, listed, selection), cache_dir))
    return repos


def _pin(session: Session, repo: RepoId, revision: str | None, lock: Lock | None) -> tuple[str, FileListReply]:
    if lock:
        pin = locked_at(lock, repo, revision)
        session.catalog.note_origin(pin.file_list)
        return pin.revision, FileListReply(pin.file_list)
    revision = revision or "main"
    found = session.loop.call(partial(session.catalog.look_up, repo, revision, None, patient=True))
    if found.access.unavailable and not session.settings.offline:
        session.monitor.say("warning", f"could not look for updates ({found.access.unavailable.detail})")
    return revision, found.listed


def _on_nodes(path: StrPath | None, flag: str) -> str | None:
    """A node's working folder is Ray's choice."""
    if path is not None and not os.path.isabs(os.path.expanduser(path)):
        raise UsageError(f"{flag} is a folder on each node, so it cannot be relative", "begin it with / or with '~/'")
    return None if path is None else os.fspath(path)

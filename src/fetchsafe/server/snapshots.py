"""Finds the snapshot that a request names, and lists its files as the Hub's API does. All of it may block."""

import contextlib
import copy
import os
import threading
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

from fetchsafe.commands import hints
from fetchsafe.core.errors import DiskError, UsageError
from fetchsafe.core.model import Digest, Entry, FileList, RepoId, is_hash
from fetchsafe.names.paths import STATE_FOLDER, is_safe
from fetchsafe.names.reference import check_revision
from fetchsafe.server import refusals
from fetchsafe.server.refusals import Refusal
from fetchsafe.stores import disk, hf_files
from fetchsafe.stores.hf_cache import layout
from fetchsafe.stores.hf_cache.destination import CacheDestination
from fetchsafe.stores.saved_file_lists import saved_file_list
from fetchsafe.stores.state.records import record_path

_FILE_LISTS_KEPT = 32


class FileIndex:
    """A commit's files and folders, sorted so that any page of any folder takes the same time in any repo."""

    def __init__(self, entries: Mapping[str, Entry], commit: str) -> None:
        self._entries, self._commit = entries, commit
        folders = {path[:at] for path in entries for at, sign in enumerate(path) if sign == "/"}
        self._paths = sorted(folders.union(entries))
        self._children: dict[str, list[str]] = defaultdict(list, {"": []})
        for path in self._paths:
            self._children[path.rpartition("/")[0]].append(path)

    def __contains__(self, path: str) -> bool:
        return path in self._entries or (bool(path) and self.has_folder(path))

    def has_folder(self, path: str) -> bool:
        return path in self._children

    def page(self, folder: str, skip: int, limit: int, *, recursive: bool) -> tuple[list[dict[str, Any]], bool]:
        """One page of a folder's items, and whether more follow."""
        paths = self._paths if recursive else self._children[folder]
        start, end = 0, len(paths)
        if folder:
            start, end = bisect_left(paths, folder + "/"), bisect_left(paths, folder + chr(ord("/") + 1))
        start += skip
        return [self.item(path) for path in paths[start : min(start + limit, end)]], start + limit < end

    def item(self, path: str) -> dict[str, Any]:
        """A file or folder as the API describes it, without `xetHash`, which would send a client to Xet's servers."""
        entry = self._entries.get(path)
        if entry is None:  # no cache keeps a folder's git id
            return {"type": "directory", "oid": "0" * len(self._commit), "size": 0, "path": path}
        item: dict[str, Any] = {"type": "file", "oid": entry.digest.hex, "size": entry.size, "path": path}
        if entry.digest.is_lfs:
            pointer = f"version https://git-lfs.github.com/spec/v1\noid {entry.digest}\nsize {entry.size}\n".encode()
            item["oid"] = entry.pointer_id or self._git_id(pointer)
            item["lfs"] = {"oid": entry.digest.hex, "size": entry.size, "pointerSize": len(pointer)}
        return item

    def sibling(self, path: str, *, with_sizes: bool) -> dict[str, Any]:
        if not with_sizes:
            return {"rfilename": path}
        item = self.item(path)
        sibling = {"rfilename": path, "blobId": item["oid"], "size": item["size"]}
        if lfs := item.get("lfs"):
            sibling["lfs"] = {"sha256": lfs["oid"], "size": lfs["size"], "pointerSize": lfs["pointerSize"]}
        return sibling

    def _git_id(self, content: bytes) -> str:
        hasher = Digest.of(self._commit, lfs=False).hasher(len(content))  # a repo has one kind of git hash
        hasher.update(content)
        return hasher.hexdigest()


class Snapshot:
    """One commit of one cached repo, with as much of its file list as was saved."""

    def __init__(self, cache_dir: str, file_list: FileList, *, repo: RepoId) -> None:
        """`repo` is spelt as its folder in the cache is."""
        self.file_list, self._cache_dir = replace(file_list, repo=repo), cache_dir
        self.repo, self.commit, self.entries = repo, file_list.commit, file_list.entries
        self.is_listed = file_list.whole
        self.is_selection = False
        """The files that are listed as the whole repo are only a part of it, which no client may save as the whole."""
        self.renamed_to: RepoId | None = None
        """For a gated or private repo that was asked for by a former name: the name that decides who may read it."""
        self.outage: Refusal | None = None
        """Why the Hub could not be asked for a file list that the cache lacks."""
        self.folder = layout.snapshot_folder(layout.repo_folder(cache_dir, repo), self.commit)

    def during(self, outage: Refusal | None) -> "Snapshot":
        same = copy.copy(self)
        same.outage = outage
        return same

    @cached_property
    def digests(self) -> set[Digest]:
        return {entry.digest for entry in self.entries.values()}

    @cached_property
    def date(self) -> str:
        """Stands in for the commit's date, which no cache keeps: when its file list was saved, or else now."""
        saved = disk.stat_of(hf_files.tree_path(self._root, self.commit))
        return time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(saved.mtime_ns / 1e9 if saved else None))

    @cached_property
    def _tree(self) -> FileIndex:
        return FileIndex(self.entries, self.commit)

    def tree(self, *, is_whole_repo: bool) -> FileIndex:
        """The repo's files, here or not. Listing only those that are here would make a part look like the whole."""
        if not self.is_listed:
            self._require_no_outage()
            message = f"this cache has no full file list of {self}, so it serves only single files and locked downloads"
            raise refusals.not_listed(message, self._command("get"), is_whole_repo=is_whole_repo)
        return self._tree

    def entry(self, name: str) -> Entry:
        if not is_safe(name):
            raise refusals.bad_request("no repo has a file of that name")
        if entry := self.entries.get(name):
            return entry
        if self.is_listed:
            raise self.lacks(name)
        return self._entry_by_link(name)

    def lacks(self, name: str) -> Refusal:
        if self.is_selection:
            return refusals.maybe_not_in_repo(f"{name} is not among the files of {self} that this cache serves")
        return refusals.not_in_repo(name, self.commit)

    def places_of(self, entry: Entry) -> tuple[str, str]:
        """The file's name in the snapshot, and its blob."""
        root = layout.repo_folder(self._cache_dir, self.repo)
        return disk.under(self.folder, entry.path), layout.blob_path(root, entry.digest.hex)

    def locate(self, entry: Entry) -> str:
        """The real path of the bytes that should match the entry."""
        name, places = entry.path, CacheDestination(self._cache_dir, self.repo, self.commit)
        path = next(filter(disk.stat_of, self.places_of(entry)), None)
        if path is None:
            raise refusals.withheld(404, name, f"{name} of {self} is not in this cache", self._command("get", name))
        path = os.path.realpath(path)
        try:
            places.require_inside(os.path.dirname(path))
        except DiskError:
            message = f"{name} of {self} is a link that leads out of the cache"
            raise refusals.withheld(409, name, message, self._command("get", name, "--force-download")) from None
        return path

    def has_file(self, name: str) -> bool:
        """Whether the repo is known to have this file, by its file list or by a link in the snapshot."""
        link = disk.under(layout.snapshot_folder(self._root, self.commit), name)
        return name in self.entries or (not self.is_listed and os.path.lexists(link))

    def damaged(self, entry: Entry, *flags: str) -> Refusal:
        repair = hints.command("repair", [layout.snapshot_folder(self._root, self.commit), *flags])
        return refusals.withheld(409, entry.path, f"{entry.path} of {self} is damaged in this cache", repair)

    def _entry_by_link(self, name: str) -> Entry:
        """A file's entry where no file list was saved: the digest is the name of the blob."""
        link = disk.under(self.folder, name)
        if not (stat := disk.stat_of(link)):
            self._require_no_outage()
            raise refusals.maybe_not_in_repo(f"{name} is not in this cache, which cannot tell whether {self} has it")
        if not (os.path.islink(link) and is_hash(blob := layout.blob_linked_by(link))):
            message = f"this cache has no digest for {name} of {self}"
            raise refusals.withheld(409, name, message, self._command("get", name))
        return Entry(name, stat.size, Digest.of(blob, lfs=len(blob) == 64))

    def _require_no_outage(self) -> None:
        if outage := self.outage:
            raise Refusal(outage.status, outage.code, outage.message, outage.hint)

    @property
    def _root(self) -> str:
        return disk.plain_path(layout.repo_folder(self._cache_dir, self.repo))

    def _command(self, verb: str, *words: str) -> str:
        where = ["--revision", self.commit, "--cache-dir", self._cache_dir]
        return hints.command(verb, [str(self.repo), *map(hints.as_argument, words[:1]), *words[1:], *where])

    def __str__(self) -> str:
        return f"{self.repo} at {self.commit[:8]}"


class Snapshots:
    """Finds snapshots in the cache as it is at each request. A file list is read again when it changes."""

    def __init__(self, cache_dir: str) -> None:
        self._cache_dir = cache_dir
        self._kept = lru_cache(_FILE_LISTS_KEPT)(self._read)
        self._reading = threading.Lock()

    def find(self, asked: RepoId, revision: str) -> Snapshot:
        repo, root = self._repo(asked)
        commit = revision if is_hash(revision) else None
        with contextlib.suppress(UsageError):
            commit = commit or layout.commit_in_ref(root, check_revision(revision))
        if not (commit and _has_snapshot(root, commit)):
            raise Refusal(404, "RevisionNotFound", f"this cache has no revision {revision} of {repo}")
        saved_in = record_path(disk.under(root, STATE_FOLDER), commit), hf_files.tree_path(root, commit)
        stats = tuple(map(disk.stat_of, saved_in))
        with self._reading:  # so that many clients do not each parse a large file list
            return self._kept(repo, commit, stats)

    def refs(self, asked: RepoId) -> dict[str, str]:
        _, root = self._repo(asked)
        commits = {name: layout.commit_in_ref(root, name) for name in sorted(layout.ref_names(root))}
        return {name: commit for name, commit in commits.items() if commit and _has_snapshot(root, commit)}

    def repos(self) -> list[RepoId]:
        return layout.cached_repos(self._cache_dir)

    def _repo(self, asked: RepoId) -> tuple[RepoId, str]:
        repo = spelling_in(self._cache_dir, asked)
        if os.path.isdir(root := layout.repo_folder(self._cache_dir, repo)):
            return repo, root
        raise Refusal(404, "RepoNotFound", f"this cache has no {asked.type} {asked.id}")

    def _read(self, repo: RepoId, commit: str, _stats: object) -> Snapshot:
        record = saved_file_list(self._cache_dir, None, repo, commit, lambda record: record.file_list.whole)
        record = record or saved_file_list(self._cache_dir, None, repo, commit, lambda _: True)
        file_list = record.file_list if record else FileList(repo, commit, {}, whole=False)
        return Snapshot(self._cache_dir, file_list, repo=repo)


def spelling_in(cache_dir: str, asked: RepoId) -> RepoId:
    """The repo's id as its folder in the cache has it, if there is one. The Hub ignores case."""
    if os.path.isdir(layout.repo_folder(cache_dir, asked)):
        return asked
    return next(filter(asked.is_same, layout.cached_repos(cache_dir)), asked)


def _has_snapshot(root: str, commit: str) -> bool:
    return os.path.isdir(layout.snapshot_folder(root, commit))

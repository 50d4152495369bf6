"""A repo's history, and who may read it."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

from mock_hub.blob import Blob
from mock_hub.content import Source, as_content

TOKEN = "hf_mockTokenThatOpensEveryRepo"
TOKEN_WITHOUT_ACCESS = "hf_mockTokenOfSomeoneElse"

_LFS_SUFFIXES = "arrow bin ckpt gguf gz h5 model msgpack npy npz onnx parquet pkl pt pth safetensors tar zip"
LFS_PATTERNS = tuple(f"*.{suffix}" for suffix in _LFS_SUFFIXES.split())
_ALWAYS_LFS_SIZE = 10_000_000


@dataclass
class Commit:
    sha: str
    files: dict[str, Blob]
    parent: str | None = None

    @cached_property
    def tree(self) -> list[dict[str, Any]]:
        """The recursive listing: directories, then files."""
        folders = {path[:at] for path in self.files for at, char in enumerate(path) if char == "/" and at}
        return [
            {"type": "directory", "oid": hashlib.sha1(ascii(folder).encode()).hexdigest(), "size": 0, "path": folder}
            for folder in sorted(folders)
        ] + [self.files[path].tree_entry(path) for path in sorted(self.files)]


class Repo:
    def __init__(
        self,
        id: str,
        *,
        type: str = "model",
        private: bool = False,
        gated: bool = False,
        lfs: Iterable[str] = LFS_PATTERNS,
        git_hash: str = "sha1",
    ) -> None:
        self.id = id
        self.type = type
        self.private = private
        self.gated = gated
        self.disabled = False
        self.refs: dict[str, str] = {}
        self.branches = {"main"}
        """The other refs count as tags."""
        self.commits: dict[str, Commit] = {}
        self.lfs_objects: dict[str, tuple[str, Blob]] = {}
        """By SHA-256, each with the last path that it was committed under."""
        self._lfs_patterns = tuple(lfs)
        self._git_hash = git_hash

    @property
    def head(self) -> str:
        return self.refs["main"]

    def commit(self, changes: Mapping[str, Source | None], *, branch: str = "main") -> str:
        """Add, replace or (with None) delete files. A new branch, such as `refs/pr/1`, starts from main."""
        parent = self.find(branch) or self.find("main")
        files = dict(parent.files) if parent else {}
        for path, source in changes.items():
            if source is None:
                del files[path]
            else:
                files[path] = self._store(path, source)
        # No clock goes into the hash, so two hubs that are given the same history agree on it.
        state = (parent and parent.sha, sorted((path, blob.oid) for path, blob in files.items()))
        sha = hashlib.new(self._git_hash, ascii(state).encode()).hexdigest()
        self.commits[sha] = Commit(sha, files, parent and parent.sha)
        self.refs[branch] = sha
        return sha

    def tag(self, name: str, revision: str = "main") -> None:
        """Point a tag or a branch at a revision."""
        self.refs[name] = self[revision].sha

    def log(self, commit: Commit | None) -> list[str]:
        """That commit and its ancestors."""
        found = []
        while commit:
            found.append(commit.sha)
            commit = self.commits.get(commit.parent or "")
        return found

    def forget(self, sha: str) -> None:
        """Drop a commit, as squashing the history does."""
        del self.commits[sha]

    def find(self, revision: str) -> Commit | None:
        name = revision.removeprefix("refs/heads/").removeprefix("refs/tags/")
        return self.commits.get(self.refs.get(name, name))

    def blob(self, path: str, revision: str = "main") -> Blob:
        return self[revision].files[path]

    def __getitem__(self, revision: str) -> Commit:
        commit = self.find(revision)
        if commit is None:
            raise KeyError(revision)
        return commit

    def _store(self, path: str, source: Source) -> Blob:
        content = as_content(source)
        tracked = content.size > 0 and any(fnmatchcase(path, pattern) for pattern in self._lfs_patterns)
        blob = Blob(content, lfs=tracked or content.size >= _ALWAYS_LFS_SIZE, git_hash=self._git_hash)
        if blob.lfs:
            self.lfs_objects[blob.sha256] = path, blob
        return blob

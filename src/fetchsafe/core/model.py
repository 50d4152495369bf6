"""What a repo is at one commit: files, their sizes and their digests."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

REPO_TYPES = ("model", "dataset", "space", "kernel")

Algorithm = Literal["sha256", "git-sha1", "git-sha256"]

_HEX_LENGTH: dict[Algorithm, int] = {"sha256": 64, "git-sha1": 40, "git-sha256": 64}
_HASH = re.compile(r"[0-9a-f]{40}(?:[0-9a-f]{24})?")


def is_hash(text: object) -> bool:
    """Whether this could be a commit or a digest: 40 or 64 hex digits."""
    return isinstance(text, str) and _HASH.fullmatch(text) is not None


class Hasher(Protocol):
    def update(self, data: bytes | memoryview, /) -> None: ...
    def hexdigest(self) -> str: ...


class Digest(NamedTuple):
    """`sha256` covers an LFS file's bytes; the git kinds cover a header and the bytes of a plain file."""

    algorithm: Algorithm
    hex: str

    @classmethod
    def of(cls, value: object, *, lfs: bool) -> "Digest":
        """Raises ValueError unless `value` is a digest of that kind."""
        return cls.parse(f"{'sha256' if lfs else 'git-sha1' if len(str(value)) == 40 else 'git-sha256'}:{value}")

    @classmethod
    def parse(cls, text: object) -> "Digest":
        name, _, value = str(text).partition(":")
        for algorithm, length in _HEX_LENGTH.items():
            if name == algorithm and len(value) == length and is_hash(value):
                return cls(algorithm, value)
        raise ValueError(f"{str(text)[:90]!r} is not a digest")

    @property
    def is_lfs(self) -> bool:
        return self.algorithm == "sha256"

    def hasher(self, size: int) -> Hasher:
        if self.is_lfs:
            return hashlib.sha256()
        return hashlib.new(self.algorithm.removeprefix("git-"), b"blob %d\0" % size, usedforsecurity=False)

    def __str__(self) -> str:
        return f"{self.algorithm}:{self.hex}"


class Entry(NamedTuple):
    path: str
    size: int
    digest: Digest
    pointer_id: str | None = None
    """An LFS file's git id. Like the Xet hash, it proves nothing here; hf's own files need both."""
    xet_hash: str | None = None


@dataclass(frozen=True)
class RepoId:
    id: str
    type: str = "model"

    @property
    def url_path(self) -> str:
        return self.id if self.type == "model" else f"{self.type}s/{self.id}"

    @property
    def cache_folder(self) -> str:
        return "--".join([f"{self.type}s", *self.id.split("/")])

    @classmethod
    def from_cache_folder(cls, name: str) -> "RepoId | None":
        plural, *parts = name.split("--")
        if plural[:-1] in REPO_TYPES and plural.endswith("s") and len(parts) in (1, 2) and all(parts):
            return cls("/".join(parts), plural[:-1])
        return None

    def is_same(self, other: "RepoId | None") -> bool:
        """The Hub ignores case."""
        return other is not None and self.url_path.lower() == other.url_path.lower()

    def __str__(self) -> str:
        return self.url_path


@dataclass(frozen=True)
class Manifest:
    repo: RepoId
    commit: str
    entries: Mapping[str, Entry]
    whole: bool = True
    """False for a lock file's part of a repo, which says nothing about the files that it leaves out."""

    def sizes(self) -> dict[str, int]:
        return {path: entry.size for path, entry in self.entries.items()}

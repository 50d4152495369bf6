"""One version of a file, with the digests that the Hub states for it."""

import hashlib
from typing import Any

from mock_hub.content import Content, InMemory


class Blob:
    def __init__(self, content: Content, *, lfs: bool, git_hash: str = "sha1") -> None:
        self.content = content
        self.size = content.size
        self.lfs = lfs
        in_git = InMemory(self.pointer) if lfs else content
        self.oid = in_git.hexdigest(git_hash, b"blob %d\0" % in_git.size)

    @property
    def sha256(self) -> str:
        return self.content.sha256

    @property
    def etag(self) -> str:
        """The digest that a client checks, and the blob's name in a cache."""
        return self.sha256 if self.lfs else self.oid

    @property
    def xet_hash(self) -> str:
        """Looks like a SHA-256 and is not the file's, which is all that a plain HTTP client can tell."""
        return hashlib.sha256(f"xet {self.sha256}".encode()).hexdigest()

    @property
    def pointer(self) -> bytes:
        return f"version https://git-lfs.github.com/spec/v1\noid sha256:{self.sha256}\nsize {self.size}\n".encode()

    def tree_entry(self, path: str) -> dict[str, Any]:
        entry: dict[str, Any] = {"type": "file", "oid": self.oid, "size": self.size, "path": path}
        if self.lfs:
            entry["lfs"] = {"oid": self.sha256, "size": self.size, "pointerSize": len(self.pointer)}
            entry["xetHash"] = self.xet_hash
        return entry

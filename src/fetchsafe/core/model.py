"""What a repo is at one commit: files, their sizes and their digests."""

import hashlib
import re
import struct
from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, get_args

from fetchsafe.core.registries import HUB_REGISTRY, REGISTRIES, RegistryInfo

REPO_TYPES = REGISTRIES[HUB_REGISTRY].repo_types

Algorithm = Literal["sha256", "git-sha1", "git-sha256"]

_HEX_LENGTH: dict[Algorithm, int] = {"sha256": 64, "git-sha1": 40, "git-sha256": 64}
_HASH = re.compile(r"[0-9a-f]{40}(?:[0-9a-f]{24})?")
_FILE_LIST_MARK = "0" * 16
_ALGORITHMS: tuple[Algorithm, ...] = get_args(Algorithm)
# The start of a packed entry: the size, the algorithm, and
# the lengths of the digest and of the pointer's id. The Xet hash takes the rest.
_HEAD = struct.Struct("<QBBB")


def is_hash(text: object) -> bool:
    """Whether this could be a commit or a digest: 40 or 64 hex digits."""
    return isinstance(text, str) and _HASH.fullmatch(text) is not None


class Hasher(Protocol):
    """The part of a hashlib object that we use."""

    def update(self, data: bytes | memoryview, /) -> None: ...
    def hexdigest(self) -> str: ...


class Digest(NamedTuple):
    """A file's expected hash.

    `sha256` covers an LFS file's bytes; the git algorithms cover a header and the bytes of a plain file.
    """

    algorithm: Algorithm
    hex: str

    @classmethod
    def of(cls, value: object, *, lfs: bool) -> "Digest":
        """The digest of an LFS file or of a plain git file, from its hex digits. Raises ValueError if it is none."""
        return cls.parse(f"{'sha256' if lfs else 'git-sha1' if len(str(value)) == 40 else 'git-sha256'}:{value}")

    @classmethod
    def from_blob_name(cls, name: object) -> "Digest":
        """The digest that a blob's name, or hf's etag, stands for. Raises ValueError if it is not a hash.

        The name does not tell the algorithm. 64 digits are taken for an LFS file's SHA-256, and 40 for a git id.
        """
        return cls.of(name, lfs=len(str(name)) == 64)

    @classmethod
    def parse(cls, text: object) -> "Digest":
        """Read `algorithm:hex`, as `str` writes it. Raises ValueError for anything else."""
        name, _, value = str(text).partition(":")
        for algorithm, length in _HEX_LENGTH.items():
            if name == algorithm and len(value) == length and is_hash(value):
                return cls(algorithm, value)
        raise ValueError(f"{str(text)[:90]!r} is not a digest")

    @property
    def is_lfs(self) -> bool:
        return self.algorithm == "sha256"

    def hasher(self, size: int) -> Hasher:
        """A new hasher that gives this digest's hex once it is fed the right `size` bytes."""
        if self.is_lfs:
            return hashlib.sha256()
        return hashlib.new(self.algorithm.removeprefix("git-"), b"blob %d\0" % size, usedforsecurity=False)

    def __str__(self) -> str:
        return f"{self.algorithm}:{self.hex}"


class Entry(NamedTuple):
    """One file of a commit."""

    path: str
    size: int
    digest: Digest
    pointer_id: str | None = None
    """An LFS file's git id. Neither it nor the Xet hash verifies anything; hf's saved file lists need both."""
    xet_hash: str | None = None


@dataclass(frozen=True)
class RepoId:
    """A repo's name, its type and the registry that it is on."""

    id: str
    type: str = "model"
    registry: str = HUB_REGISTRY

    @property
    def is_on_hub(self) -> bool:
        return self.registry == HUB_REGISTRY

    @property
    def registry_info(self) -> RegistryInfo:
        return REGISTRIES[self.registry]

    @property
    def default_branch(self) -> str:
        return self.registry_info.default_branch

    @property
    def full_id(self) -> str:
        """The id with its registry's scheme, as reports show it. With the type, it names the repo to any command."""
        return self._scheme + self.id

    @property
    def _scheme(self) -> str:
        return "" if self.is_on_hub else f"{self.registry}://"

    @property
    def url_path(self) -> str:
        return self.id if self.type == "model" else f"{self.type}s/{self.id}"

    @property
    def cache_folder(self) -> str:
        """The name of the repo's folder in hf's cache, such as `models--org--name`."""
        return "--".join([f"{self.type}s", *self.id.split("/")])

    @classmethod
    def from_cache_folder(cls, name: str) -> "RepoId | None":
        plural, *parts = name.split("--")
        if plural[:-1] in REPO_TYPES and plural.endswith("s") and len(parts) in (1, 2) and all(parts):
            return cls("/".join(parts), plural[:-1])
        return None

    def is_same(self, other: "RepoId | None") -> bool:
        """Whether both name one repo. Registries ignore case."""
        return other is not None and str(self).lower() == str(other).lower()

    def __str__(self) -> str:
        return self._scheme + self.url_path


@dataclass(frozen=True)
class FileList:
    """The files of a repo at one commit, by path."""

    repo: RepoId
    commit: str
    entries: Mapping[str, Entry]
    whole: bool = True
    """False if only some of the commit's files are listed, as in a lock file."""
    undigested: frozenset[str] = frozenset()
    """Further files of the repo, for which its registry has no digest."""
    endpoint: str | None = None
    """The server that listed it, without credentials. None if that is not known."""
    private: bool = True
    """True unless `endpoint` has said that the repo is public."""

    def sizes(self) -> dict[str, int]:
        return {path: entry.size for path, entry in self.entries.items()}


def file_list_pin(entries: Mapping[str, Entry]) -> str:
    """A made-up commit id, for a registry that does not tell the real one. It changes whenever a file does."""
    lines = "".join(f"{path}\0{entries[path].size}\0{entries[path].digest}\0" for path in sorted(entries))
    return hashlib.sha256(lines.encode()).hexdigest()[: 40 - len(_FILE_LIST_MARK)] + _FILE_LIST_MARK


def is_file_list_pin(commit: str) -> bool:
    """Whether a commit id was made up by `file_list_pin`."""
    return is_hash(commit) and commit.endswith(_FILE_LIST_MARK)


class PackedEntries(MutableMapping[str, Entry]):
    """Entries by path, each kept as one bytes object to save memory. An entry's ids must be hex or None."""

    def __init__(self) -> None:
        self._packed: dict[str, bytes] = {}

    def holds(self, entry: Entry) -> bool:
        return self._packed.get(entry.path) == _pack(entry)

    def __setitem__(self, path: str, entry: Entry) -> None:
        self._packed[path] = _pack(entry)

    def __getitem__(self, path: str) -> Entry:
        packed = self._packed[path]
        size, algorithm, digest_length, pointer_length = _HEAD.unpack_from(packed)
        ids, first, second = packed[_HEAD.size :].hex(), digest_length, digest_length + pointer_length
        return Entry(
            path, size, Digest(_ALGORITHMS[algorithm], ids[:first]), ids[first:second] or None, ids[second:] or None
        )

    def __delitem__(self, path: str) -> None:
        del self._packed[path]

    def __contains__(self, path: object) -> bool:
        return path in self._packed

    def __iter__(self) -> Iterator[str]:
        return iter(self._packed)

    def __len__(self) -> int:
        return len(self._packed)

    def __eq__(self, other: object) -> bool:
        return self._packed == other._packed if isinstance(other, PackedEntries) else super().__eq__(other)


def _pack(entry: Entry) -> bytes:
    _, size, (algorithm, digest), pointer_id, xet_hash = entry
    head = _HEAD.pack(size, _ALGORITHMS.index(algorithm), len(digest), len(pointer_id or ""))
    return head + bytes.fromhex(digest + (pointer_id or "") + (xet_hash or ""))

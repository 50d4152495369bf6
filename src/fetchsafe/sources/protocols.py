"""What every source provides. A registry is trusted for names and digests; a byte source is never trusted.

Every failure is a Fault, or for a file list that cannot be relied on, a ListingError.
"""

import importlib
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol, cast, runtime_checkable

from fetchsafe.core.faults import Fault
from fetchsafe.core.model import Entry, FileList, RepoId
from fetchsafe.core.ranges import Span
from fetchsafe.names.selection import Selection
from fetchsafe.runtime.monitor import Monitor
from fetchsafe.runtime.settings import Settings

if TYPE_CHECKING:
    from fetchsafe.sources.site import Network

_WILDCARD = re.compile(r"[*?\[]")
# The kinds of source, by the scheme of their address. A new kind is one module and one line here.
MODULES = {
    "http": "fetchsafe.sources.hub",
    "https": "fetchsafe.sources.hub",
    "ollama": "fetchsafe.sources.ollama",
    "modelscope": "fetchsafe.sources.modelscope",
    "modelscope-ai": "fetchsafe.sources.modelscope",
}


@dataclass(frozen=True)
class Pin:
    """The commit that a revision named when it was asked about."""

    commit: str
    ref: str
    """What to call it in requests: the commit, or its branch at a registry that serves only branches."""
    restricted: bool = False
    """Gated or private: no mirror can have it."""
    some_files: tuple[str, ...] = ()
    """Paths that came with the answer. A file list that lacks one of them has been cut short."""
    private: bool = True
    """True unless the registry has said that the repo is public."""
    files: Mapping[str, Entry] | None = None
    """A small repo's files, if `with_files` brought them. They lack Xet hashes, so they are not to be stored."""
    renamed_to: str | None = None
    """The repo's present id, if it was asked about by a former one."""


@dataclass(frozen=True)
class Subset:
    """The part of a repo that a command needs listed."""

    names: frozenset[str] = frozenset()
    """Each may be a file, a folder or absent."""
    folders: frozenset[str] = frozenset()


@dataclass(frozen=True)
class FileListReply:
    """A file list as a registry gave it. Unless it is whole, it can show a file to be absent only within `folders`."""

    file_list: FileList
    folders: frozenset[str] = frozenset()
    """The folders that are listed in full."""
    masked: dict[str, int] = field(default_factory=dict)
    """Sizes of the files whose digests the registry withholds."""
    why_masked: Fault | None = None


class Patience(NamedTuple):
    """How long to go on trying an API call."""

    seconds: float
    waits_out_limits: bool = True
    """Whether a longer pause that the server asks for is sat out."""
    has_fallback: bool = False
    """Another call can stand in for this one, so an outage is not waited out."""


class Registry(Protocol):
    """Says which commit a revision names, and which files that commit has."""

    @property
    def name(self) -> str:
        """Its address, without credentials."""

    async def pin(self, repo: RepoId, revision: str, patience: Patience, *, with_files: bool = False) -> Pin: ...

    async def file_list(
        self, repo: RepoId, pin: Pin, patience: Patience, subset: Subset | None = None
    ) -> FileListReply:
        """At least `subset`, and without one, everything."""

    async def refs(self, repo: RepoId, patience: Patience) -> dict[str, str]:
        """Commits by `heads/NAME` and `tags/NAME`. Empty where it does not tell."""

    async def history(self, repo: RepoId, branch: str, patience: Patience) -> list[str]:
        """Commits that old copies may be of, the likeliest first. Empty where it does not tell."""


class Reader(Protocol):
    """A body, which is read by one task or thread at a time."""

    async def read_into(self, buffer: memoryview, linger: float = 0.0) -> int:
        """Wait for a byte, and for up to `linger` seconds more to fill `buffer`. 0 is the end."""

    def take(self, buffer: memoryview) -> int:
        """For a worker thread: what can be had without waiting on the network, which may always be nothing."""

    def close(self) -> None: ...


@dataclass
class Reply:
    """The bytes that a source sends, which need not be just those that were asked for."""

    body: Reader
    start: int
    """The file offset of the body's first byte."""
    runs_on: bool = False
    """The body goes past the end of what was wanted."""
    ignores_range: bool = False
    warnings: Sequence[str] = ()
    """What the server wants the user to be told."""
    cdn: str = ""
    """The host that sends the body, if the source has redirected the request to it."""
    is_from_batch: bool = False
    """The URL came from a batch. If the bytes are wrong, the source may still have the right ones."""


class Silences(NamedTuple):
    """How many seconds may pass without a byte."""

    before_answer: float
    in_body: float


class FileHandle(Protocol):
    """One file at one source. It keeps what requests share, such as a signed URL, and serves several at once."""

    async def open(self, span: Span | None, silences: Silences) -> Reply:
        """The bytes of `span`. None asks for the whole file in the plainest way, after ranges have gone wrong."""


class ByteSource(Protocol):
    """A place that may have the bytes of one commit's files."""

    @property
    def name(self) -> str:
        """Its address, without credentials."""

    @property
    def has_answered(self) -> bool:
        """Whether the server has ever responded. Until it has, timeouts do not grow from try to try."""

    def file(self, entry: Entry) -> FileHandle | None:
        """None if it is known to lack the file. This must not block."""


@runtime_checkable
class PlansAhead(Protocol):
    """A byte source that can save requests if it knows which files are coming."""

    async def expect(self, entries: list[Entry], settings: Settings, monitor: Monitor) -> None:
        """Call this before the first `file`, with the entries in about the order of their use. It raises no Fault."""


def subset_for(selection: Selection) -> Subset | None:
    """None where the choice depends on the whole repo: weights, quants, and patterns that may match anywhere."""
    if selection.dialect != "hf" or selection.weights or selection.variant or selection.quant:
        return None
    typed = (name.strip().replace("\\", "/").split("/") for name in selection.files)
    patterns = ["/".join(part for part in parts if part not in ("", ".")) for parts in typed]
    patterns += [re.sub("/$", "/*", pattern.replace("\\", "/")) for pattern in selection.include]
    names = {pattern for pattern in patterns if not _WILDCARD.search(pattern)}
    folders = {_WILDCARD.split(pattern)[0].rpartition("/")[0] for pattern in patterns if pattern not in names}
    # A name is first tried as it was typed, and that may be a file with a space or a backslash in its name.
    names |= {name for name in selection.files if name != name.strip() or "\\" in name}
    return Subset(frozenset(names), frozenset(folders)) if patterns and "" not in names | folders else None


def is_covered(subset: Subset | None, files: Collection[str], folders: Collection[str]) -> bool:
    """Whether a file list that has these files, and these folders in full, has all of `subset`."""
    if subset is None:
        return False
    prefixes = tuple(f"{folder}/" for folder in folders)
    unknown = [*subset.folders, *(name for name in subset.names if name not in files)]
    return all(f"{name}/".startswith(prefixes) for name in unknown)


class Matched:
    """A source whose files are found by digest in its own file list, whatever their paths are there."""

    def __init__(self, source: ByteSource, listed: FileList) -> None:
        self.name, self._source, self._entries = source.name, source, listed.entries
        self._paths = {entry.digest: path for path, entry in listed.entries.items()}

    @property
    def has_answered(self) -> bool:
        return self._source.has_answered

    def file(self, entry: Entry) -> FileHandle | None:
        theirs = self._entries[self._paths[entry.digest]] if entry.digest in self._paths else None
        return self._source.file(theirs) if theirs and theirs.size == entry.size else None


class SourceKind(Protocol):
    """What a module in `MODULES` provides. One that is no registry needs only `byte_source`."""

    def endpoint_of(self, address: str) -> str:
        """The URL of the server that an address stands for."""

    def registry(self, network: "Network", address: str, settings: Settings, monitor: Monitor) -> Registry: ...

    def byte_source(
        self, network: "Network", address: str, repo: RepoId, ref: str, token_from: Settings | None
    ) -> ByteSource:
        """`token_from` is given only where `address` is a registry, which then gets its own kind of token."""


def kind_of(address: str) -> SourceKind:
    return cast(SourceKind, importlib.import_module(MODULES[address.partition("://")[0].lower()]))

"""What the steps of one check share."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol

from fetchsafe.check.hashes import Hashes, Wanted
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import Digest, Entry, Manifest, RepoId
from fetchsafe.core.ranges import Span
from fetchsafe.runtime.monitor import Monitor
from fetchsafe.runtime.settings import Settings
from fetchsafe.stores.disk import File, Stat, stat_of
from fetchsafe.stores.hf_cache.layout import blob_path, repo_folder
from fetchsafe.stores.scan import Scan


class Questions(Protocol):
    """The part of the catalog that a check uses. Each call blocks."""

    @property
    def unavailable(self) -> Fault | None: ...

    def unavailable_for(self, repo: RepoId | None) -> Fault | None: ...

    def listing(self, repo: RepoId, revision: str, *, patient: bool = False, branch: str | None = None) -> Manifest: ...

    def head(self, repo: RepoId, revision: str) -> str | None: ...

    def has_commit(self, repo: RepoId, commit: str) -> bool | None: ...

    def history(self, repo: RepoId, branch: str) -> list[str]:
        """The commits of the repo's tags, and the branch's latest ones. Empty where the endpoint does not tell."""

    def samples(self, listing: Manifest, entry: Entry, spans: list[Span]) -> list[bytes] | None:
        """Those bytes of the file, or None if they cannot be had."""


@dataclass(frozen=True)
class Context:
    """`quick` goes by sizes and structure, and hashes only the odd file whose structure is broken."""

    settings: Settings
    catalog: Questions
    hashes: Hashes
    monitor: Monitor
    quick: bool = False
    _samples: dict[tuple[Digest, tuple[Span, ...]], list[bytes] | None] = field(default_factory=dict)

    def kept_samples(self, listing: Manifest, entry: Entry, spans: list[Span]) -> list[bytes] | None:
        """Fetched once, since a folder may have many files of one size to compare with them."""
        if not self._samples.get(key := (entry.digest, tuple(spans))):
            self._samples[key] = self.samples(listing, entry, spans)
        return self._samples[key]

    def samples(self, listing: Manifest, entry: Entry, spans: list[Span]) -> list[bytes] | None:
        """From the endpoint, or else from a sound copy in the cache, which a repair could use offline too."""
        if (fetched := self.catalog.samples(listing, entry, spans)) is not None or not listing.repo.is_on_hub:
            return fetched
        blob = blob_path(repo_folder(self.settings.cache_dir, listing.repo), entry.digest.hex)
        with contextlib.suppress(OSError):
            if (stat := stat_of(blob)) and self.fits(blob, stat, entry):
                with File(blob) as file:
                    return [file.read_at(start, end - start) for start, end in spans]
        return None

    def fits(self, path: str, stat: Stat, entry: Entry) -> bool:
        """Whether a file is the entry, as far as this check looks."""
        return stat.size == entry.size and (self.quick or self.hashes.matches(Wanted(path, stat, entry)))

    def commit_of(self, scan: Scan, name: str, listings: Iterable[Manifest]) -> str | None:
        """The first of these commits that the file is a faithful part of."""
        having = (listing for listing in listings if name in listing.entries)
        return next(
            (one.commit for one in having if self.fits(scan.path(name), scan.files[name], one.entries[name])), None
        )

    def is_corrupt(self, path: str, stat: Stat, entry: Entry) -> bool:
        """Unlike one that merely does not fit, such a file could be read."""
        if self.fits(path, stat, entry):
            return False
        return stat.size != entry.size or not self.hashes.of(Wanted(path, stat, entry)).error

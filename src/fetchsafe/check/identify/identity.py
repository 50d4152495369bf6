"""What one folder or snapshot should hold, and how that is known."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from fetchsafe.check.findings import Location
from fetchsafe.check.hashes import Wanted
from fetchsafe.core.faults import Fault
from fetchsafe.core.model import Digest, Entry, Manifest, RepoId
from fetchsafe.formats.base import Problem
from fetchsafe.stores.scan import Origin, Scan


def listing_gap(fault: Fault) -> Problem:
    return Problem(fault.kind, f"the repo's file list could not be fetched: {fault.detail}")


@dataclass(frozen=True)
class Identity:
    """One repo at one commit, set against the files of a scan that are its to answer for."""

    scan: Scan
    origin: Origin
    """The witness that was believed."""
    listing: Manifest | None = None
    selected: frozenset[str] | None = None
    """The files that were asked for, if anyone noted that."""
    digests: Mapping[str, Digest] = field(default_factory=dict)
    """Digests without sizes, from blobs' names and other tools' notes. They come before the listing."""
    renamed: Mapping[str, Entry] = field(default_factory=dict)
    """The repo's files that go by other names here."""
    unknown: frozenset[str] = frozenset()
    """Files that matter, although no digest is known for the version that they are."""
    why_unknown: str = "no digests are known"
    doubts: Mapping[str, Problem] = field(default_factory=dict)
    """Files that are not proven by a matching digest, each with the reason."""
    begun: frozenset[str] = frozenset()
    """Files that nobody recorded, and that a download had set out to fetch."""
    other_commits: tuple[Manifest, ...] = ()
    """A file that matches one of these is from another commit, not corrupt. They may be another repo's."""
    own_commits: tuple[Manifest, ...] = ()
    """Those that our records show to be this repo's."""
    gap: Problem | None = None
    """Why the whole is not proven, even if each file is."""
    contradiction: Problem | None = None
    """Why the files are not what they were said to be. None of them is then compared."""
    obstacle: Fault | None = None
    """Why the endpoint gave no listing."""
    is_outdated: bool = False
    """The files are of an earlier commit than the one that was named or guessed."""
    saved_listing_flaw: str | None = None
    git_may_convert_text: bool = False

    @property
    def repo(self) -> RepoId | None:
        return None if self.contradiction else self.origin.repo

    @property
    def commit(self) -> str | None:
        if self.contradiction or (self.origin.commit_is_hint and not self.listing):
            return None
        return self.listing.commit if self.listing else self.origin.commit

    @property
    def location(self) -> Location:
        return Location(self.scan.folder, self.repo, self.commit)

    @property
    def is_listed_whole(self) -> bool:
        return self.listing is not None and self.listing.whole

    def entry(self, name: str) -> Entry | None:
        if name in self.renamed:
            return self.renamed[name]._replace(path=name)
        return self.listing.entries.get(name) if self.listing else None

    def expected(self, name: str) -> Entry | None:
        """With a bare digest, the size on disk stands in for the true one."""
        if name in self.digests and name in self.scan.files:
            return Entry(name, self.scan.files[name].size, self.digests[name])
        return None if name in self.unknown else self.entry(name)

    def wanted(self, name: str) -> Wanted | None:
        """What to hash, for a file that is here and has a digest."""
        entry, stat = self.expected(name), self.scan.files.get(name)
        return Wanted(self.scan.path(name), stat, entry) if entry and stat else None

    def hashes_wanted(self) -> Iterator[Wanted]:
        for name in () if self.contradiction else filter(self.scan.covers, self.scan.files):
            if (wanted := self.wanted(name)) and wanted.entry.size == wanted.stat.size:
                yield wanted

    def is_extra(self, name: str) -> bool:
        """Whether the repo is known not to have this file, which then has no say in the verdict."""
        is_in_question = name == self.scan.only or name in self.unknown or name in self.digests or name in self.renamed
        return self.listing is not None and not (
            name in self.listing.entries or name in self.listing.undigested or is_in_question
        )

    def is_foreign(self, name: str) -> bool:
        """Whether a whole listing lacks this file and no note has its digest, so that no repair can fetch it."""
        return self.is_listed_whole and not self.entry(name) and name not in self.digests

"""What the folders that were given as mirrors have of a file: all of it, good parts, or another version."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field

from fetchsafe.check.diagnosis import diagnose
from fetchsafe.check.hashes import Wanted
from fetchsafe.core.errors import UsageError
from fetchsafe.core.model import Digest, Entry
from fetchsafe.download.task import Seed
from fetchsafe.names.paths import STATE_FOLDER
from fetchsafe.session import Session
from fetchsafe.stores import disk
from fetchsafe.stores.destination import Destination
from fetchsafe.stores.mirror_folder import is_named_as
from fetchsafe.stores.scan import look_at
from fetchsafe.stores.state.stamps import Stamps


@dataclass
class Offer:
    """A whole copy, or else what may help."""

    whole: str | None = None
    parts: list[Seed] = field(default_factory=list)
    other_version: str | None = None


class MirrorFolders:
    """Finds one destination's files by content."""

    def __init__(self, session: Session, destination: Destination) -> None:
        self._session, self._destination, self._folders = session, destination, session.mirror_folders
        self._searches: dict[tuple[int, str], tuple[dict[str | None, str], Iterator[str]]] = {}
        self.refuse_writing_to(destination.root)

    def offer(self, entry: Entry) -> Offer:
        if not (self._folders and entry.size):
            return Offer()
        offer, differing = Offer(), []
        for wanted in self._namesakes(entry):
            if self._session.hashes.matches(wanted):
                offer.whole = wanted.path
                break
            differing.append(wanted)
        offer.whole = offer.whole or self._under_any_name(entry)
        for wanted in differing:
            self._salvage(wanted, offer)
        if not (offer.whole or offer.other_version) and self._can_update(entry):
            offer.other_version = self._at_another_commit(entry, differing)
        return offer

    def refuse_writing_to(self, path: str) -> None:
        if refusal := refusal_to_write(self._session, path):
            raise refusal

    def _can_update(self, entry: Entry) -> bool:
        settings = self._session.settings
        return entry.size >= settings.tuning.worth_updating and not settings.offline

    def _at_another_commit(self, entry: Entry, differing: list[Wanted]) -> str | None:
        """The newest in a cache's snapshots, apart from damaged copies of the wanted one."""
        paths = (path for folder in self._folders for path in folder.in_snapshots(self._destination.repo, entry))
        others = set(map(os.path.realpath, paths)) - {os.path.realpath(wanted.path) for wanted in differing}
        dated = [(stat.mtime_ns, path) for path in others if isinstance(stat := look_at(path), disk.Stat)]
        return max(dated)[1] if dated else None

    def _namesakes(self, entry: Entry) -> Iterator[Wanted]:
        what, seen = (self._destination.repo, self._destination.commit, entry), set()

        def places() -> Iterator[str]:
            for folder in self._folders:
                yield from folder.obvious_places(*what)
            for folder in self._folders:
                yield from folder.namesakes(*what)

        for path in places():
            if isinstance(stat := look_at(path), disk.Stat) and (real := os.path.realpath(path)) not in seen:
                seen.add(real)
                yield Wanted(path, stat, entry)

    def _under_any_name(self, entry: Entry) -> str | None:
        """The search among the files of one size goes on where it last stopped."""
        sized = (path for folder in self._folders for path in folder.of_size(entry.size))
        found, rest = self._searches.setdefault((entry.size, entry.digest.algorithm), ({}, sized))
        while entry.digest.hex not in found and (path := next(rest, None)):
            if isinstance(stat := look_at(path), disk.Stat):
                found[self._session.hashes.of(Wanted(path, stat, entry)).hex] = path
        return found.get(entry.digest.hex)

    def _salvage(self, wanted: Wanted, offer: Offer) -> None:
        """Name a file that differs, and add what it may have to the offer."""
        session, (path, _, entry) = self._session, wanted
        shown, stamps = disk.plain_path(path), _stamps_beside(path)
        try:
            diagnosis = diagnose(wanted, stamps or self._destination.stamps, session.hashes, session.monitor)
        except OSError as error:
            session.monitor.say_once("warning", f"{shown} in the mirror cannot be read: {error.strerror}")
            return
        is_named = is_named_as(path, self._destination.commit, entry)
        # Block sums outlive an update of the folder, so having them does not show that this is the file they are of.
        has_sums = bool(stamps and diagnosis.keep and stamps.block_sums(entry.digest, entry.size))
        was_this_file = has_sums and not (diagnosis.may_be_another_version or self._was_verified(wanted, stamps))
        is_damaged = is_named or diagnosis.is_broken or was_this_file
        if is_damaged:
            session.monitor.say_once("warning", f"{shown} in the mirror is damaged: {diagnosis.problem.detail}")
        elif not offer.whole:
            what = f"{shown} in the mirror is damaged, or is another file: {diagnosis.problem.detail}"
            session.monitor.say_once("warning", what)
        # A version of the same size shows only as other contents, perhaps with zeros that are its own.
        is_unexplained = not is_damaged and (diagnosis.is_long_shot or diagnosis.problem.kind == "zeroed")
        if (diagnosis.may_be_another_version and not is_named) or (is_unexplained and self._can_update(entry)):
            offer.other_version = offer.other_version or path
        elif diagnosis.keep:
            offer.parts.append(Seed(path, diagnosis.keep))

    def _was_verified(self, wanted: Wanted, stamps: Stamps | None) -> bool:
        """Whether its present contents have block sums of their own."""
        found = self._session.hashes.of(wanted).hex
        digest = found and Digest.of(found, lfs=wanted.entry.digest.is_lfs)
        return bool(stamps and digest and stamps.block_sums(digest, wanted.stat.size))


def refusal_to_write(session: Session, path: str) -> UsageError | None:
    for folder in session.mirror_folders:
        if disk.is_inside(path, folder.path):
            place, mirror = disk.plain_path(path), disk.plain_path(folder.path)
            return UsageError(
                f"{place} is inside the mirror {mirror}, and a mirror is never written to",
                "choose another destination, or another --mirror",
            )
    return None


def _stamps_beside(path: str) -> Stamps | None:
    """The block sums that came with a copy can locate its damage."""
    while (parent := os.path.dirname(path)) != path:
        if os.path.isdir(state := disk.under(parent, STATE_FOLDER)):
            return Stamps(state)
        path = parent
    return None

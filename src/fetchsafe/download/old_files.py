"""What a finished download does about the files of earlier ones, so that old weights never shadow new ones."""

import contextlib
import os
import posixpath
from functools import cached_property

from fetchsafe.check.findings import Location
from fetchsafe.core.model import Manifest
from fetchsafe.core.report import Finding
from fetchsafe.formats.base import Problem
from fetchsafe.names.paths import folded
from fetchsafe.names.roles import role_of
from fetchsafe.names.selection import Selection, excluded_by
from fetchsafe.names.shadowing import SHADOWING, SHADOWING_DETAIL, loaded_in_place_of
from fetchsafe.stores import disk
from fetchsafe.stores.destination import Destination


class OldFiles:
    """Every one of `verified` is in place."""

    def __init__(self, destination: Destination, manifest: Manifest, verified: list[str], selection: Selection) -> None:
        self._destination, self._manifest, self._verified, self._selection = destination, manifest, verified, selection
        self._location = Location(destination.folder, manifest.repo, manifest.commit)
        self.findings: list[Finding] = []

    def note(self, name: str, kind: str, detail: str, moved_to: str | None = None) -> None:
        self.findings.append(self._location.finding(name, Problem(kind, detail), "note", moved_to=moved_to))

    def clear(self, names: set[str], why: str) -> set[str]:
        """Sets aside all that may go, and returns those."""
        destination, going = self._destination, names - excluded_by(self._selection, names)
        for name in sorted(filter(self._is_here, going)):
            if self._is_respelt(name):
                continue
            path = disk.under(self._destination.folder, name)
            if role_of(name) in ("weights", "index") and not self._has_successor(name):
                going.remove(name)
                self.note(name, "mixed-commits", "from an earlier commit, and kept until newer weights are fetched")
            elif disk.is_inside(os.path.dirname(path), destination.root):
                with contextlib.suppress(FileNotFoundError):  # another process was quicker
                    self.note(name, "dropped", why, destination.set_aside(path, name))
        return going

    def clear_shadows(self) -> set[str]:
        """A file that some downloader put here is set aside. Any other may be meant to load, and gets a note."""
        spoken_of = {finding.path for finding in self.findings}
        pairs = ((loaded_in_place_of(name, self._is_here), name) for name in self._verified)
        shadows = [(shadow, name) for shadow, name in pairs if shadow and shadow not in self._manifest.entries]
        if not shadows:
            return set()
        downloaded = {shadow for shadow, _ in shadows} & self._from_other_commits() - spoken_of
        gone = self.clear(downloaded, "it is from an earlier download, and would load in place of the new weights")
        spoken_of = {finding.path for finding in self.findings}
        for shadow, name in shadows:
            if name == f"{shadow}.index.json" and shadow not in spoken_of:
                self.note(shadow, SHADOWING, SHADOWING_DETAIL)
        return gone

    def _from_other_commits(self) -> set[str]:
        from fetchsafe.stores.folder.notes import downloaded_names

        is_folder = self._destination.holds_one_commit
        return downloaded_names(self._destination.folder, but_not_at=self._manifest.commit) if is_folder else set()

    def _is_here(self, name: str) -> bool:
        return os.path.isfile(disk.under(self._destination.folder, name))

    def _is_respelt(self, name: str) -> bool:
        """Whether this disk takes the name for that of a file that the repo still has."""
        return folded(name) in self._folded_names

    @cached_property
    def _folded_names(self) -> set[str]:
        return set(map(folded, self._manifest.entries)) if self._destination.folds_case() else set()

    def _has_successor(self, name: str) -> bool:
        """Or needs none, since the repo has no weights now."""
        listed, here = self._folders_with_weights
        folder = posixpath.dirname(name)
        return folder in here if folder in listed else bool(here) or not listed

    @cached_property
    def _folders_with_weights(self) -> tuple[set[str], set[str]]:
        """In the repo, and on the disk."""
        weights = [name for name in self._manifest.entries if role_of(name) == "weights"]
        return set(map(posixpath.dirname, weights)), set(map(posixpath.dirname, filter(self._is_here, weights)))

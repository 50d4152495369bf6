"""Reading Ollama's folder: a store for each model, and one for what no model names."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace

from fetchsafe.core.model import Digest, Entry, RepoId
from fetchsafe.formats.base import Problem
from fetchsafe.names.paths import STATE_FOLDER
from fetchsafe.names.roles import role_of
from fetchsafe.stores import disk, leftovers
from fetchsafe.stores.ollama import layout
from fetchsafe.stores.ollama.destination import OllamaDestination
from fetchsafe.stores.ollama.leftovers import orphans_in, partials_in
from fetchsafe.stores.remedies import StoreFault
from fetchsafe.stores.scan import Origin, Scan, Trust
from fetchsafe.stores.store import IsCorrupt, Label, Listed


class _Part:
    """What both kinds of `Store` here have in common."""

    cache_dir: str | None = None

    def __init__(self, root: str, only: str | None) -> None:
        self._root, self._only = disk.long_path(root), only

    def bytes_at_hand(self, entry: Entry) -> int:
        return leftovers.PartialBytes(self._root, None).of(entry)

    def destination(self, repo: RepoId, commit: str) -> OllamaDestination:
        return OllamaDestination(self._root, repo, commit)

    def _scan_of(self, names: Iterable[str], origin: Origin) -> Scan:
        state = disk.under(self._root, STATE_FOLDER)
        scan = Scan.of_names(layout.blob_folder(self._root), names, origin, state, self._only)
        return replace(scan, is_content_addressed=True)


class OllamaModel(_Part):
    """The blobs that one manifest names, or `only` one of them."""

    def __init__(self, root: str, name: layout.ModelName, only: str | None = None, *, is_named: bool) -> None:
        super().__init__(root, only)
        self._name, self._flaws = name, list[StoreFault]()
        self.path, self.is_named = disk.plain_path(layout.manifest_path(self._root, name)), is_named
        self.repo: RepoId | None = name.repo
        self.label: Label | None = Label(layout.APP, str(name))

    def scan(self) -> list[Scan]:
        name, self._flaws = self._name, []
        try:
            manifest = layout.read_manifest(self._root, name)
        except layout.UnknownManifestError as error:
            self._flaws.append(StoreFault(".", Problem("unproven", f"its manifest: {error}"), "unchecked"))
            return []
        except ValueError as error:
            detail = f"its manifest cannot be read ({error}); only `ollama pull {name}` can write it again"
            self._flaws.append(StoreFault(".", Problem("corrupt-listing", detail), "damage"))
            return []
        selected, registry = frozenset(manifest.entries), f"ollama://{name.host}"
        origin = Origin(
            name.repo, manifest.commit, None, Trust.SAVED, listing=manifest, selected=selected, source=registry
        )
        return [self._scan_of(manifest.entries, origin)]

    def faults(self, listed: Sequence[Listed], is_corrupt: IsCorrupt) -> list[StoreFault]:
        return self._flaws


class Remainder(_Part):
    """What lies unused. With `only`, that blob is compared with its own name."""

    repo: RepoId | None = None
    label: Label | None = None

    def __init__(self, root: str, only: str | None = None) -> None:
        super().__init__(root, only)
        self.path, self.is_named = os.path.join(root, "blobs", only) if only else root, only is not None

    def scan(self) -> list[Scan]:
        if not (match := layout.BLOB.fullmatch(self._only or "")):
            return []
        return [self._scan_of([match[0]], Origin(None, digests={match[0]: Digest("sha256", match[1])}))]

    def faults(self, listed: Sequence[Listed], is_corrupt: IsCorrupt) -> list[StoreFault]:
        if self._only:
            return []
        root = self._root
        found = leftovers.as_faults([*orphans_in(root), *partials_in(root), *leftovers.leftovers_in(root, None)], ())
        if layout.has_other_manifests(root):
            unknown = Problem("unproven", "it has manifests in a folder that fetchsafe does not know")
            found.append(StoreFault(".", unknown, "unchecked"))
        extra = Problem("extra", "not among Ollama's files, so not checked; verify it by its own path")
        others = disk.walk(root, skip=lambda name: name in ("blobs", "manifests", STATE_FOLDER))
        return found + [StoreFault(name, extra, "note") for name, _ in others if role_of(name) == "weights"]

"""Reading one model in llama.cpp's flat cache."""

from collections.abc import Sequence

from fetchsafe.core.model import Entry, RepoId
from fetchsafe.names.paths import STATE_FOLDER
from fetchsafe.stores import disk, leftovers
from fetchsafe.stores.bare_destination import BareDestination
from fetchsafe.stores.llama_cpp.manifests import LlamaManifest
from fetchsafe.stores.remedies import StoreFault
from fetchsafe.stores.scan import Origin, Scan
from fetchsafe.stores.store import IsCorrupt, Label, Listed


class FlatModel:
    """A `Store` of the files called `names`, which belong to one download."""

    cache_dir: str | None = None

    def __init__(self, root: str, download: LlamaManifest, names: list[str], only: str | None) -> None:
        self._root, self._download, self._names, self._only = root, download, names, only
        self.path, self.is_named = disk.plain_path(disk.under(root, only or names[0])), only is not None
        self.repo: RepoId | None = download.repo
        self.label: Label | None = Label("llama.cpp", f"{download.repo}:{download.tag}")

    def scan(self) -> list[Scan]:
        download = self._download
        renamed = {name: e for e in download.entries if (name := download.local_name(e.path)) in self._names}
        origin = Origin(download.repo, renamed=renamed)
        names = {*self._names, *download.shards_among(disk.names_in(self._root))}  # a repair may have added one
        return [Scan.of_names(self._root, sorted(names), origin, disk.under(self._root, STATE_FOLDER), self._only)]

    def faults(self, listed: Sequence[Listed], is_corrupt: IsCorrupt) -> list[StoreFault]:
        return []

    def bytes_at_hand(self, entry: Entry) -> int:
        return leftovers.PartialBytes(self._root, None).of(entry)

    def destination(self, repo: RepoId, commit: str) -> BareDestination:
        return BareDestination(self._root, self._root, repo, commit)

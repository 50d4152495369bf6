"""One folder of ModelScope's cache."""

from dataclasses import replace

from fetchsafe.runtime.settings import HUB
from fetchsafe.stores import writers
from fetchsafe.stores.folder.notes import FolderNotes
from fetchsafe.stores.folder.store import Folder
from fetchsafe.stores.modelscope.layout import Copy
from fetchsafe.stores.modelscope.partials import read_partial_name
from fetchsafe.stores.scan import Scan
from fetchsafe.stores.store import Label


class CachedCopy(Folder):
    """A plain folder that goes by its repo's name, and that the client may be writing to."""

    def __init__(self, copy: Copy, only: str | None = None, *, is_named: bool = True) -> None:
        super().__init__(copy.folder, only, HUB, is_one_model=True)
        revision = "" if copy.revision in (None, copy.repo.default_branch) else f"@{copy.revision}"
        self.label, self.is_named = Label("ModelScope", copy.repo.url_path + revision), is_named
        self._copy = copy

    def site(self) -> str:
        """The one that it is checked against, unless the user states a repo."""
        recorded = (record.repo for record in FolderNotes(self._root, HUB).records)
        return next(filter(None, recorded), self._copy.repo).registry

    def scan(self) -> list[Scan]:
        (scan,) = super().scan()
        partials = ((scan.path(name), stat) for name, stat in scan.files.items() if read_partial_name(name))
        is_client_running = any(writers.is_open_for_writing(*partial) for partial in partials)
        return [replace(scan, is_downloading=scan.is_downloading or is_client_running)]

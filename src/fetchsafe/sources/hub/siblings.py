"""The file list in a revision's `siblings`. The Hub cuts a long one without saying so."""

from typing import Any

from fetchsafe.core.model import RepoId
from fetchsafe.sources.hub.tree import Tree, incomplete
from fetchsafe.sources.protocols import Pin, Subset

# hf took this list for the whole repo up to 50,000 files. Cuts are known well below that, and none below one tree page.
_NEVER_CUT_BELOW = 1000


class Siblings:
    """Reads the answer to `revision?blobs=true`. Raises ListingError unless each file has a size and a digest."""

    def __init__(self, repo: RepoId, pin: Pin, info: dict[str, Any]) -> None:
        items = info.get("siblings")
        if info.get("sha") != pin.commit or not isinstance(items, list) or not items:
            raise incomplete(repo, "it has no files, or is of another commit")
        self.tree = Tree(repo)
        self.tree.add([_as_in_a_tree(item) if isinstance(item, dict) else None for item in items])
        self._lacks_known_file = any(name not in self.tree for name in pin.some_files)

    def is_whole(self, total_size: object) -> bool:
        """`total_size` is what the treesize route gave, if the endpoint has it."""
        sizes = [*(entry.size for entry in self.tree.entries.values()), *self.tree.masked.values()]
        if self._lacks_known_file:
            return False
        return sum(sizes) == total_size if type(total_size) is int else len(sizes) < _NEVER_CUT_BELOW

    def covers(self, subset: Subset) -> bool:
        """Even a cut list is right about the files in it. It cannot show that a name is absent, or a folder whole."""
        return not subset.folders and all(name in self.tree for name in subset.names)


def _as_in_a_tree(item: dict[str, Any]) -> dict[str, Any]:
    entry = {"type": "file", "path": item.get("rfilename"), "size": item.get("size"), "oid": item.get("blobId")}
    if isinstance(lfs := item.get("lfs"), dict):
        entry["lfs"] = {"size": lfs.get("size", entry["size"]), "oid": lfs.get("sha256")}
    return entry

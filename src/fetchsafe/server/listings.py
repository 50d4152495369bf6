"""A commit's files and folders, as the Hub's API spells them."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from fetchsafe.core.model import Digest, Entry


class Tree:
    """Hands out any page of any folder in time that does not grow with the repo."""

    def __init__(self, entries: Mapping[str, Entry], commit: str) -> None:
        self._entries, self._commit = entries, commit
        folders = {path[:at] for path in entries for at, sign in enumerate(path) if sign == "/"}
        self._paths = sorted(folders.union(entries))
        self._children: dict[str, list[str]] = defaultdict(list, {"": []})
        for path in self._paths:
            self._children[path.rpartition("/")[0]].append(path)

    def __contains__(self, path: str) -> bool:
        return path in self._entries or (bool(path) and self.has_folder(path))

    def has_folder(self, path: str) -> bool:
        return path in self._children

    def page(self, folder: str, skip: int, limit: int, *, recursive: bool) -> tuple[list[dict[str, Any]], bool]:
        """The items, and whether more follow."""
        paths = self._paths if recursive else self._children[folder]
        start, end = 0, len(paths)
        if folder:
            start, end = bisect_left(paths, folder + "/"), bisect_left(paths, folder + chr(ord("/") + 1))
        start += skip
        return [self.item(path) for path in paths[start : min(start + limit, end)]], start + limit < end

    def item(self, path: str) -> dict[str, Any]:
        """It never has `xetHash`, which would send a client to Xet's servers."""
        entry = self._entries.get(path)
        if entry is None:  # no cache keeps a folder's git id
            return {"type": "directory", "oid": "0" * len(self._commit), "size": 0, "path": path}
        item: dict[str, Any] = {"type": "file", "oid": entry.digest.hex, "size": entry.size, "path": path}
        if entry.digest.is_lfs:
            pointer = f"version https://git-lfs.github.com/spec/v1\noid {entry.digest}\nsize {entry.size}\n".encode()
            item["oid"] = entry.pointer_id or self._git_id(pointer)
            item["lfs"] = {"oid": entry.digest.hex, "size": entry.size, "pointerSize": len(pointer)}
        return item

    def sibling(self, path: str, *, with_sizes: bool) -> dict[str, Any]:
        if not with_sizes:
            return {"rfilename": path}
        item = self.item(path)
        sibling = {"rfilename": path, "blobId": item["oid"], "size": item["size"]}
        if lfs := item.get("lfs"):
            sibling["lfs"] = {"sha256": lfs["oid"], "size": lfs["size"], "pointerSize": lfs["pointerSize"]}
        return sibling

    def _git_id(self, content: bytes) -> str:
        hasher = Digest.of(self._commit, lfs=False).hasher(len(content))  # a repo has one kind of git hash
        hasher.update(content)
        return hasher.hexdigest()

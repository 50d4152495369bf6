"""Our notes on the files that `serve --pull` has put into the cache, and removing such a file again."""

import contextlib
import fnmatch
import json
import os
import time
from dataclasses import dataclass

import xxhash

from fetchsafe.core.model import Digest, RepoId
from fetchsafe.core.units import MIB
from fetchsafe.names.paths import STATE_FOLDER, is_safe
from fetchsafe.stores import disk, gate
from fetchsafe.stores.hashing import hash_file
from fetchsafe.stores.hf_cache import layout
from fetchsafe.stores.state.partial import partials_in
from fetchsafe.stores.state.stamps import Stamps

_VERSION = 1
_NOTES = f"{STATE_FOLDER}/pulled"


@dataclass(eq=False)
class PulledFile:
    """A file that the server has fetched, or begun to. Its note's date is that of its last use."""

    repo: RepoId
    root: str
    home: str
    """Where its bytes are, below the repo's folder."""
    size: int
    digest: Digest
    names: list[str]
    """Its names in the repo, under which snapshots may link to it."""

    @property
    def path(self) -> str:
        return disk.under(self.root, self.home)

    @property
    def state(self) -> str:
        return disk.under(self.root, STATE_FOLDER)

    @property
    def _note(self) -> str:
        return disk.under(self.root, f"{_NOTES}/{xxhash.xxh3_128_hexdigest(self.home.encode())}.json")

    def save(self) -> None:
        note = {"version": _VERSION, "home": self.home, "size": self.size, "digest": str(self.digest)}
        os.makedirs(self.state, exist_ok=True)
        gate.write_whole(self._note, json.dumps(note | {"names": self.names}).encode("ascii"), self.state)

    def is_noted(self) -> bool:
        return os.path.exists(self._note)

    def touch(self) -> None:
        with contextlib.suppress(OSError):
            os.utime(self._note, ns=(time.time_ns(),) * 2)

    def forget(self) -> None:
        """The file stays, and no longer counts as pulled."""
        with contextlib.suppress(OSError):
            gate.give_up(self._note, gate.is_bookkeeping)

    def has_bytes(self) -> bool:
        return os.path.lexists(self.path) or self.digest.hex in partials_in(disk.under(self.state, "partial"))

    def remove(self, stamps: Stamps) -> bool:
        """Remove the file with its links and partials. False if it stays, since it is no longer the repo's own."""
        if stat := disk.stat_of(self.path):
            stamps.refresh()
            is_unchanged = stamps.digest_of(self.home, stat) == str(self.digest)
            if os.path.islink(self.path) or not (is_unchanged or self._matches_digest(stat)):
                return False
            self._remove_links()  # first, since hf takes a repo with a dangling link for corrupt
            gate.give_up(self.path, gate.Examined(stat, "repos-file"))
            gate.give_up(disk.under(self.state, f"blocks/{self.digest.hex}"), gate.is_bookkeeping)
        for partial in partials_in(disk.under(self.state, "partial")).get(self.digest.hex, []):
            if partial.is_free():
                partial.remove()
        return True

    def _matches_digest(self, stat: disk.Stat) -> bool:
        if stat.size != self.size:
            return False
        return hash_file(self.path, self.digest, self.size, lambda _: None).result() == self.digest.hex

    def _remove_links(self) -> None:
        for commit in layout.snapshot_names(self.root):
            for name in self.names:
                link = disk.under(layout.snapshot_folder(self.root, commit), name)
                if os.path.islink(link) and os.path.realpath(link) == os.path.realpath(self.path):
                    gate.give_up(link, gate.is_link)


def mark_as_pulled(root: str, commit: str) -> None:
    """Note that the server fills this snapshot file by file, so that a check does not take its gaps for damage."""
    if not is_pulled(root, commit):
        note = json.dumps({"version": _VERSION}).encode("ascii")
        gate.write_whole(mark_path(root, commit), note, disk.under(root, STATE_FOLDER))


def is_pulled(root: str, commit: str) -> bool:
    return os.path.exists(mark_path(root, commit))


def mark_path(root: str, commit: str) -> str:
    return disk.under(root, f"{_NOTES}/{commit}.snapshot")


def pulled_files(cache_dir: str) -> list[PulledFile]:
    """The least recently used first. A file whose note cannot be read does not count as pulled."""
    dated = []
    for repo in layout.cached_repos(cache_dir):
        root = layout.repo_folder(cache_dir, repo)
        for name in fnmatch.filter(disk.readable_names_in(disk.under(root, _NOTES)), "*.json"):
            with contextlib.suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
                path = disk.under(root, f"{_NOTES}/{name}")
                dated.append((os.stat(path).st_mtime_ns, _parse(repo, root, disk.read_small(path, MIB) or b"")))
    return [file for _, file in sorted(dated, key=lambda pair: pair[0])]


def _parse(repo: RepoId, root: str, data: bytes) -> PulledFile:
    note = json.loads(data)
    if note["version"] != _VERSION or not (note["names"] and all(map(is_safe, [note["home"], *note["names"]]))):
        raise ValueError("it is not a valid note")
    return PulledFile(repo, root, note["home"], int(note["size"]), Digest.parse(note["digest"]), list(note["names"]))

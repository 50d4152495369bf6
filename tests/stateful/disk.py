"""What a run's folder holds at one moment.

A place is a plain folder or a repo's folder in the cache. All paths are relative to the run's folder.
"""

import json
import os
from typing import NamedTuple

from tests.stateful.repos import REPOS

# Two are named after a repo, whatever they hold, so that it is guessed at.
FOLDERS = ("a", "acme_alpha", "tree/acme/beta", "tree/b")
TREE = "tree"
RENAMED = "renamed.safetensors"
CACHE = "hf/hub"
LOCK = "fetchsafe.lock"
ASIDE = "/.fetchsafe/aside/"


def cached(repo):
    return f"{CACHE}/models--{repo.replace('/', '--')}"


CACHED = {cached(repo): repo for repo in REPOS}
PLACES = (*FOLDERS, *CACHED)


def is_within(path, folder):
    return folder == "." or f"{path}/".startswith(f"{folder}/")


def place_of(path):
    return next((place for place in PLACES if is_within(path, place)), None)


def is_content(path):
    """Whether this is a model's or a user's file, and not a tool's note, lock or partial."""
    place = place_of(path)
    inner = path[len(place) + 1 :] if place else path
    if place in CACHED:
        return inner.startswith("snapshots/") or (inner.startswith("blobs/") and "." not in inner)
    return not (inner.startswith((".", "hf/", LOCK)) or inner.endswith(".aria2"))


class Entry(NamedTuple):
    """`data` is what reading gives, also through a link: None for a folder or a dangling link."""

    data: bytes | None
    link: str | None
    mode: int
    stamp: tuple


class Disk:
    """Every file, link and folder, read once."""

    def __init__(self, root):
        self.entries = {}
        self.files = {}
        self._scan(root, "")

    def _scan(self, folder, prefix):
        for item in list(os.scandir(folder)):
            path = prefix + item.name
            if item.is_dir(follow_symlinks=False):
                self.entries[path] = Entry(None, None, 0, ())
                self._scan(item.path, f"{path}/")
                continue
            data, stat = None, item.stat(follow_symlinks=False)
            if item.is_file():
                stat = item.stat()
                with open(item.path, "rb", buffering=0) as file:
                    data = file.read()
            link = os.readlink(item.path) if item.is_symlink() else None
            self.entries[path] = self.files[path] = Entry(data, link, stat.st_mode, (stat.st_mtime_ns, item.inode()))

    def read(self, path):
        return self.files[path].data if path in self.files else None

    def below(self, folder):
        """{the rest of the path: bytes} of all files."""
        start = len(folder) + 1
        return {path[start:]: entry.data for path, entry in self.files.items() if path.startswith(f"{folder}/")}

    def content(self, folder):
        return {name: data for name, data in self.below(folder).items() if is_content(f"{folder}/{name}")}

    def snapshots(self, place):
        """{commit hash: {name: bytes}} of a cached repo."""
        found = {}
        for path, data in self.below(f"{place}/snapshots").items():
            sha, _, name = path.partition("/")
            found.setdefault(sha, {})[name] = data
        return found

    def pins(self):
        """{repo: its block in the lock file}."""
        return {pin["repo"]: pin for pin in json.loads(self.read(LOCK) or '{"repos": []}')["repos"]}

    def changes_to(self, later):
        paths = self.entries.keys() | later.entries.keys()
        return sorted(path for path in paths if self.entries.get(path) != later.entries.get(path))

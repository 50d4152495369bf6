"""What a run's folder holds at one moment.

A place is a plain folder, a repo's folder in the cache or another app's store.
Paths are relative to the run's folder.
"""

import json
import os
from typing import NamedTuple

from tests.stateful.apps import APPS, OLLAMA
from tests.stateful.repos import REPOS, file_with

# Two are named after a repo, whatever they hold, so that it is guessed at.
FOLDERS = ("a", "acme_alpha", "tree/acme/beta", "tree/b")
TREE = "tree"
RENAMED = "renamed.safetensors"
CACHE = "hf/hub"
MINE = "mine"
LOCK = "fetchsafe.lock"
ASIDE = "/.fetchsafe/aside/"


def cached(repo):
    return f"{CACHE}/models--{repo.replace('/', '--')}"


CACHED = {cached(repo): repo for repo in REPOS}
PLACES = (*FOLDERS, *CACHED, *APPS)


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
    if place == OLLAMA:
        return inner.startswith("blobs/")
    return not (inner.startswith((".", "hf/", LOCK, "manifest=")) or inner.endswith((".aria2", ".etag")))


def is_blob(path):
    return is_content(path) and "/blobs/" in path


def _from_note(data):
    """The old file that a note of stretches stands for: the repo's file, with those stretches laid over it."""
    line, _, rest = data.partition(b"\n")
    try:
        note = json.loads(line)
    except ValueError:
        return None
    if not (kept := note["stretches"]) or (new := file_with(note["new_digest"].partition(":")[2])) is None:
        return None
    old = bytearray(new[: kept["length"]].ljust(kept["length"], b"\0"))
    for start, end in kept["zeros"]:
        old[start:end] = bytes(end - start)
    for start, end in kept["data"]:
        old[start:end], rest = rest[: end - start], rest[end - start :]
    return bytes(old)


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

    def kept(self, path):
        """The bytes that are safe as long as this file is there. A link keeps none, nor does a temporary file."""
        entry = self.files.get(path)
        if entry is None or entry.link or (ASIDE in path and path.endswith(".tmp")):
            return None
        return _from_note(entry.data) if ASIDE in path and path.rpartition("/")[0].endswith(".undo") else entry.data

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

"""Reading the `manifest=org=repo=tag.json` files."""

import contextlib
import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from fetchsafe.core.model import Digest, Entry, RepoId
from fetchsafe.core.units import MIB
from fetchsafe.names.paths import is_safe
from fetchsafe.names.reference import is_repo_id
from fetchsafe.names.shards import series_of
from fetchsafe.stores import disk
from fetchsafe.stores.json_files import load_json

# The first releases wrote `org_repo`. Few owners have an underscore in their name.
_NAME = re.compile(r"manifest=(?:([^=]+)=|([^=_]+)_)([^=]+)=([^=]+)\.json")


class LlamaManifest(NamedTuple):
    """What `-hf org/repo:tag` asked for. Of a split model, the manifest has only the first shard."""

    repo: RepoId
    tag: str
    entries: tuple[Entry, ...]

    def local_name(self, path: str) -> str:
        return f"{self.repo.id}/{path}".replace("/", "_")

    def shards_among(self, names: Iterable[str]) -> list[str]:
        series = series_of(self.local_name(self.entries[0].path))
        return sorted(name for name in names if series and series_of(name) == series)


def has_manifests(folder: str) -> bool:
    return any(map(_NAME.fullmatch, disk.readable_names_in(folder)))


def downloads_in(folder: str) -> list[LlamaManifest]:
    """The newest first. The files of a manifest that cannot be read are left to be checked as any others are."""
    found = []
    for match in filter(None, map(_NAME.fullmatch, disk.readable_names_in(folder))):
        path, repo = disk.under(folder, match[0]), RepoId(f"{match[1] or match[2]}/{match[3]}")
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            document = load_json(path, MIB)
            files = [document["ggufFile"], *filter(None, [document.get("mmprojFile")])]
            entries = tuple(
                Entry(f["rfilename"], f["lfs"]["size"], Digest.of(f["lfs"]["sha256"], lfs=True)) for f in files
            )
            if is_repo_id(repo.id) and all(is_safe(e.path) and type(e.size) is int and e.size >= 0 for e in entries):
                found.append((os.path.getmtime(path), LlamaManifest(repo, match[4], entries)))
    return [download for _, download in sorted(found, key=lambda pair: -pair[0])]

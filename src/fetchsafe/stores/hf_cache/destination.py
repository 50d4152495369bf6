"""Writes a repo into the standard Hugging Face cache."""

import contextlib
import os
from collections.abc import Callable, Iterable
from functools import cached_property

from fetchsafe.core.model import Entry, RepoId, is_hash
from fetchsafe.core.units import MIB
from fetchsafe.runtime import portable
from fetchsafe.runtime.settings import env_flag
from fetchsafe.stores import disk, gate, hf_files
from fetchsafe.stores.destination import Destination
from fetchsafe.stores.hf_cache.layout import (
    blob_path,
    blobs_folder,
    repo_folder,
    shared_blob_path,
    write_ref,
)

_NO_SYMLINKS = "HF_HUB_DISABLE_SYMLINKS"


def is_link_to_a_blob(path: str) -> bool:
    """Whether this is one of the cache's own links, which may be replaced. Any other may lead to someone's work."""
    if not os.path.islink(path):
        return False
    folder, name = os.path.split(os.path.normpath(os.path.join(os.path.dirname(path), os.readlink(path))))
    return os.path.basename(folder) == "blobs" and is_hash(name)


class CacheDestination(Destination):
    """Writes blobs named by their digests, a snapshot of links to them, and last the refs."""

    holds_one_commit = False
    _uses_hard_links = False

    def __init__(self, cache_dir: str, repo: RepoId, commit: str) -> None:
        self.cache_dir = disk.long_path(cache_dir)
        root = repo_folder(cache_dir, repo)
        super().__init__(root, disk.under(root, f"snapshots/{commit}"), root, repo, commit)

    def blob(self, entry: Entry) -> str:
        return blob_path(self.root, entry.digest.hex)

    def home(self, entry: Entry) -> str:
        visible, blob = self.visible(entry), self.blob(entry)
        if os.path.islink(visible):
            if not self._can_link and portable.is_blocked_link(visible):
                return visible
        elif os.path.isfile(visible) or not self._can_link:
            return visible
        return self._shared_payload(entry, blob) or blob

    def stamp_key(self, entry: Entry, path: str) -> str:
        is_copy = path == self.visible(entry) and not os.path.islink(path)
        return f"snapshots/{self.commit}/{entry.path}" if is_copy else f"blobs/{entry.digest.hex}"

    def hf_lock_path(self, entry: Entry) -> str:
        return disk.under(self.cache_dir, f".locks/{self.repo.cache_folder}/{entry.digest.hex}.lock")

    def incomplete_folder(self, entry: Entry) -> str:
        return blobs_folder(self.root)

    def locks_on(self, entry: Entry, partial: str) -> list[str]:
        return hf_files.blob_locks(self.root, entry.digest.hex)

    def prepare(self) -> None:
        # The snapshots folder comes first: without it, `hf cache ls` calls the repo corrupt.
        os.makedirs(self.folder, exist_ok=True)
        os.makedirs(blobs_folder(self.root), exist_ok=True)
        super().prepare()
        hf_files.tag_as_cache(self.cache_dir)

    def prepare_state(self) -> None:
        super().prepare_state()
        self.__dict__["_can_link"] = self._try_link(os.symlink, ".gitignore") and not env_flag(_NO_SYMLINKS)
        self._uses_hard_links = not self._can_link and self._try_link(os.link, disk.under(self.state, ".gitignore"))

    def can_hard_link(self, copy: str) -> bool:
        """Without symlinks, this is how a repo's snapshots share a file."""
        return self._uses_hard_links and not os.path.islink(copy) and disk.is_inside(copy, self.root)

    def link(self, entry: Entry, *, in_place: bool) -> None:
        if not in_place and self.home(entry) != self.visible(entry):
            temporary = disk.temporary_name(self.state)
            target = os.path.join(*[os.pardir] * (entry.path.count("/") + 2), "blobs", entry.digest.hex)
            os.symlink(target, temporary)
            try:
                super().put(temporary, entry, self.visible(entry), is_link_to_a_blob)
            except BaseException:
                gate.give_up(temporary, gate.is_bookkeeping)
                raise
        if os.path.isfile(marker := disk.under(self.root, f".no_exist/{self.commit}/{entry.path}")):
            gate.give_up(marker, gate.is_bookkeeping)

    def put(self, verified: str, entry: Entry, home: str, proof: gate.Proof | None) -> str | None:
        if home.startswith(disk.under(self.cache_dir, "blobs/")):
            os.chmod(verified, os.stat(verified).st_mode & 0o444)  # shared payloads are read-only
        return super().put(verified, entry, home, proof)

    def finish(self, revisions: Iterable[str]) -> None:
        super().finish(revisions)
        for revision in revisions:
            write_ref(self.root, revision, self.commit, self.state)

    def _contains(self, folder: str) -> bool:
        # People move a repo's blobs to another disk and link the folder back.
        homes = (self.root, blobs_folder(self.root), disk.under(self.cache_dir, "blobs"))
        return any(disk.is_inside(folder, home) for home in homes)

    @cached_property
    def _can_link(self) -> bool:
        """Whether symlinks work here. It is a guess until `prepare` has tried one."""
        return not disk.WINDOWS and not env_flag(_NO_SYMLINKS)

    def _try_link(self, make: Callable[[str, str], None], target: str) -> bool:
        """Whether such a link can be made in our state folder, and then followed."""
        probe = disk.temporary_name(self.state)
        try:
            make(target, probe)
            is_blocked = portable.is_blocked_link(probe)
            gate.give_up(probe, gate.is_bookkeeping)
        except (OSError, NotImplementedError):
            return False
        return not is_blocked

    def _shared_payload(self, entry: Entry, blob: str) -> str | None:
        """The file in the cross-repo store that `blob` links to, if it is meant to hold this entry's bytes."""
        if not os.path.islink(blob):
            return None
        name = os.path.basename(os.readlink(blob))
        payload = shared_blob_path(self.cache_dir, name)
        if os.path.realpath(blob) != os.path.realpath(payload) or os.path.islink(payload):
            return None
        if entry.xet_hash:
            return payload if name == entry.xet_hash else None
        with contextlib.suppress(OSError, ValueError):
            referrers = (disk.read_small(payload + ".refs", MIB) or b"").split()
            if referrers and all(line.endswith(entry.digest.hex.encode("ascii")) for line in referrers):
                return payload
        return None

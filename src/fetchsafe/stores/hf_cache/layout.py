"""The paths in hf's cache, and reading and writing its refs. `root` is one repo's folder in the cache."""

import contextlib
import os

from fetchsafe.core.model import RepoId, is_hash
from fetchsafe.core.text import decode_text
from fetchsafe.core.units import KIB
from fetchsafe.names.paths import is_litter, is_safe
from fetchsafe.stores import disk, gate
from fetchsafe.stores.hf_files import BLOBS


def repo_folder(cache_dir: str, repo: RepoId) -> str:
    return disk.under(disk.long_path(cache_dir), repo.cache_folder)


def is_cached_repo(path: str) -> bool:
    is_named_so = RepoId.from_cache_folder(os.path.basename(path)) is not None
    return is_named_so and any(os.path.isdir(disk.under(path, name)) for name in ("snapshots", "refs", "blobs"))


def read_ref(root: str, name: str) -> bytes | None:
    """A ref's bytes. None if it is absent, and empty if it is too large to be a ref."""
    with contextlib.suppress(ValueError):
        return disk.read_small(disk.under(root, f"refs/{name}"), 4 * KIB)
    return b""


def write_ref(root: str, name: str, commit: str, scratch: str) -> None:
    if is_safe(name) and not is_hash(name) and read_ref(root, name) != commit.encode("ascii"):
        gate.write_whole(disk.under(root, f"refs/{name}"), commit.encode("ascii"), scratch, durable=True)


def commit_in_ref(root: str, name: str) -> str | None:
    """The commit that a ref names, ignoring whitespace or a byte order mark that an editor has added."""
    commit = decode_text(read_ref(root, name) or b"").strip()
    return commit if is_hash(commit) else None


def ref_names(root: str) -> list[str]:
    names = (name for name, _ in disk.walk(disk.under(root, "refs")))
    return [name for name in names if not (is_litter(name) or name.endswith(".tmp"))]


def refs_to(root: str, commit: str) -> list[str]:
    with contextlib.suppress(OSError):
        return [name for name in ref_names(root) if commit_in_ref(root, name) == commit]
    return []


def has_trace(root: str, commit: str) -> bool:
    """Whether the cache shows a commit to be this repo's. Even `hf download --local-dir` leaves a ref there."""
    return os.path.isdir(snapshot_folder(root, commit)) or bool(refs_to(root, commit))


def snapshot_name(commit: str) -> str:
    return f"snapshots/{commit}"


def snapshots_folder(root: str) -> str:
    return disk.under(root, "snapshots")


def snapshot_folder(root: str, commit: str) -> str:
    return disk.under(root, snapshot_name(commit))


def blobs_folder(root: str) -> str:
    return disk.under(root, BLOBS)


def shared_blob_path(cache_dir: str, name: str) -> str:
    """The path of a blob in the store that all repos share."""
    return disk.under(cache_dir, f"blobs/{name[:2]}/{name}")


def blob_path(root: str, name: str) -> str:
    return disk.under(root, f"blobs/{name}")


def cached_repos(cache_dir: str) -> list[RepoId]:
    repos = (RepoId.from_cache_folder(name) for name in disk.names_in(disk.long_path(cache_dir)))
    return [repo for repo in repos if repo and os.path.isdir(repo_folder(cache_dir, repo))]


def snapshot_names(root: str) -> list[str]:
    snapshots = snapshots_folder(root)
    return [name for name in disk.names_in(snapshots) if os.path.isdir(disk.under(snapshots, name))]


def blob_linked_by(link: str) -> str:
    return os.readlink(link).replace("\\", "/").rpartition("/")[2]


def markers_in(root: str, commit: str) -> list[str]:
    """The files that hf has noted as absent from the repo."""
    return [name for name, _ in disk.walk(disk.under(root, f".no_exist/{commit}")) if not is_litter(name)]


def repos_with_commit(cache_dir: str, commit: str) -> list[tuple[RepoId, str | None]]:
    """The cached repos that have a snapshot of the commit or a ref to it, each with that ref."""
    found = []
    for repo in filter(None, map(RepoId.from_cache_folder, disk.readable_names_in(cache_dir))):
        if has_trace(root := repo_folder(cache_dir, repo), commit):
            refs = refs_to(root, commit)
            found.append((repo, "main" if "main" in refs else min(filter(is_safe, refs), default=None)))
    return found

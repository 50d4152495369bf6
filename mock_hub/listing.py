"""The documents of the revision and tree routes."""

from typing import Any

from mock_hub.repo import Commit, Repo

Entry = dict[str, Any]

_MASK = "*" * 64


def revision_document(repo: Repo, commit: Commit, sibling_limit: int, *, blobs: bool) -> dict[str, Any]:
    files = sorted((entry for entry in commit.tree if entry["type"] == "file"), key=lambda entry: entry["path"])
    return {
        "id": repo.id,
        "sha": commit.sha,
        "private": repo.private,
        "gated": "manual" if repo.gated else False,
        "disabled": repo.disabled,
        "tags": [],
        # The Hub cuts this list without saying so.
        "siblings": [_sibling(entry) if blobs else {"rfilename": entry["path"]} for entry in files[:sibling_limit]],
    }


def _sibling(entry: Entry) -> Entry:
    sibling = {"rfilename": entry["path"], "blobId": entry["oid"], "size": entry["size"]}
    if lfs := entry.get("lfs"):
        sibling["lfs"] = {"sha256": lfs["oid"], "size": lfs["size"], "pointerSize": lfs["pointerSize"]}
    return sibling


def entries_under(commit: Commit, folder: str, *, recursive: bool) -> list[Entry]:
    if recursive and not folder:
        return commit.tree
    prefix = f"{folder}/" if folder else ""
    inside = (entry for entry in commit.tree if entry["path"].startswith(prefix))
    return [entry for entry in inside if recursive or "/" not in entry["path"][len(prefix) :]]


def masked(entry: Entry) -> Entry:
    if "lfs" not in entry:
        return entry
    return {**entry, "lfs": {**entry["lfs"], "oid": _MASK}, "xetHash": _MASK}

"""Gathers what a `get` of several items was given: repos, lists, workflows, or else a lock's repos."""

import os
from collections.abc import Sequence
from typing import IO

from fetchsafe.commands.arguments import InputFiles
from fetchsafe.core.errors import UsageError
from fetchsafe.names.lists import LARGEST_LIST, Listed, ListItem, read_list
from fetchsafe.runtime.settings import StrPath, absolute
from fetchsafe.session import Session
from fetchsafe.stores.lockfile import Lock

_MOST_NAMED = 10


def items_to_get(
    session: Session, repos: Sequence[str], files: InputFiles, lock: Lock | None, folder: str | None, *, force: bool
) -> list[ListItem]:
    items = [ListItem(text) for text in repos]
    for listed in map(_read, _each(files)):
        items += listed.items
        if names := listed.without_url:
            more = f" and {len(names) - _MOST_NAMED:,} more" if names[_MOST_NAMED:] else ""
            session.monitor.say("warning", f"the workflow gives no URL for {', '.join(names[:_MOST_NAMED])}{more}")
    if lock and not items:
        items = [ListItem(str(pin.file_list.repo)) for pin in lock.matching(None)]
    if not items:
        raise UsageError("name a repo to download", "fetchsafe get org/model")
    if any(item.is_from_workflow for item in items):
        if folder is None:
            raise UsageError("a workflow's models need a folder", "name ComfyUI's models folder with --local-dir")
        if force:
            raise UsageError("a workflow replaces no file", "drop --force-download")
    return items


def _each(files: InputFiles) -> Sequence[StrPath | IO[bytes]]:
    if isinstance(files, str | os.PathLike):
        return [files]
    return () if files is None else files if isinstance(files, Sequence) else [files]


def _read(file: StrPath | IO[bytes]) -> Listed:
    name = os.path.basename(file) or os.fspath(file) if isinstance(file, str | os.PathLike) else "the input"
    try:
        if not isinstance(file, str | os.PathLike):
            return read_list(file.read(LARGEST_LIST + 1), name)
        with open(absolute(file), "rb") as opened:
            return read_list(opened.read(LARGEST_LIST + 1), name)
    except OSError as error:
        hint = "after --input-file, name a text file or a workflow's JSON, or - for standard input"
        raise UsageError(f"cannot read {name}: {error.strerror}", hint) from None

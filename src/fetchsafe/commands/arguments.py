"""Turning the API's arguments into requests."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import IO

from fetchsafe.core.errors import UsageError
from fetchsafe.core.model import RepoId
from fetchsafe.names.reference import check_revision, normal_repo_type, parse_reference
from fetchsafe.names.selection import Selection
from fetchsafe.names.weights import normal_weights
from fetchsafe.runtime.settings import StrPath, absolute, checked_rate
from fetchsafe.session import Session
from fetchsafe.stores import disk
from fetchsafe.stores.lockfile import Lock, LockedRepo

Texts = str | Iterable[str] | None
Paths = StrPath | Iterable[StrPath] | None
InputFiles = StrPath | IO[bytes] | Sequence[StrPath | IO[bytes]] | None


def as_tuple(value: Paths) -> tuple[str, ...]:
    values = [] if value is None else [value] if isinstance(value, str | os.PathLike) else value
    return tuple(os.fspath(item) for item in values)


def read_rate_of(limit_rate: int | str | None) -> int:
    try:
        return 0 if limit_rate is None else checked_rate(limit_rate)
    except ValueError as error:
        raise UsageError(f"--limit-rate: {error}", "correct --limit-rate") from None


def selection_of(files: Texts, include: Texts, exclude: Texts, weights: str | None, variant: str | None) -> Selection:
    return Selection(
        as_tuple(files), as_tuple(include), as_tuple(exclude), weights and normal_weights(weights), variant
    )


def output_path(output: StrPath | None, local_dir: StrPath | None) -> str | None:
    """Ends in a separator if `output` is a folder, in which the file keeps its own name."""
    if output is None:
        return None
    if local_dir is not None:
        raise UsageError("--output is for one file, and --local-dir for a repo's folder", "give one of the two")
    path, text = absolute(output), os.fspath(output)
    if text == "-" or disk.is_special(path):
        raise UsageError(
            f"--output saves a regular file, and {'standard output' if text == '-' else text} is not one",
            "leave out --output, and read the verified file from the path that is printed",
        )
    is_folder = os.path.basename(text) in ("", os.curdir, os.pardir) or os.path.isdir(path)
    return os.path.join(path, "") if is_folder else path


def locked_at(lock: Lock, repo: RepoId, revision: str | None) -> LockedRepo:
    pin = lock.only(repo)
    if revision not in (None, pin.revision, pin.file_list.commit):
        raise UsageError(f"{repo} is locked at {pin.revision!r}, not {revision!r}", "drop --revision")
    return pin


def read_repo(
    session: Session, text: str, repo_type: str | None, revision: str | None, selection: Selection
) -> tuple[RepoId, str | None, Selection]:
    """A pasted URL can carry a revision and a path, and an id a quant."""
    reference = parse_reference(text, session.settings.endpoint, repo_type and normal_repo_type(repo_type))
    revision = None if revision is None else check_revision(revision)
    if revision and reference.revision and revision != reference.revision:
        detail = f"the URL names revision {reference.revision!r}, and --revision names {revision!r}"
        raise UsageError(detail, "drop one of the two")
    files = (reference.path, *selection.files) if reference.path else selection.files
    return reference.repo, revision or reference.revision, replace(selection, files=files, quant=reference.quant)

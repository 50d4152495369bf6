"""Turning the API's arguments into requests."""

import os
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from fetchsafe.commands import hints
from fetchsafe.commands.session import Session
from fetchsafe.core.errors import UsageError
from fetchsafe.core.model import RepoId
from fetchsafe.names.reference import check_revision, normal_repo_type, parse_reference
from fetchsafe.names.selection import Selection
from fetchsafe.names.weights import normal_weights
from fetchsafe.runtime.settings import StrPath, absolute

if TYPE_CHECKING:
    from fetchsafe.commands.targets import Targets

Texts = str | Iterable[str] | None
Paths = StrPath | Iterable[StrPath] | None


def as_tuple(value: Paths) -> tuple[str, ...]:
    values = [] if value is None else [value] if isinstance(value, str | os.PathLike) else value
    return tuple(os.fspath(item) for item in values)


def selection_of(files: Texts, include: Texts, exclude: Texts, weights: str | None, variant: str | None) -> Selection:
    return Selection(
        as_tuple(files), as_tuple(include), as_tuple(exclude), weights and normal_weights(weights), variant
    )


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


def targets_of(
    session: Session, repo: str | None, revision: str | None, repo_type: str | None, lock: StrPath | None, quick: bool
) -> "Targets":
    # `get` has no use for the checking side, and its start-up time counts.
    from fetchsafe.commands.folder_places import Claim
    from fetchsafe.commands.targets import Targets
    from fetchsafe.stores.lockfile import read_lock

    repo_type = repo_type and normal_repo_type(repo_type)
    claim = Claim(revision=None if revision is None else check_revision(revision))
    if repo is not None:
        claim = Claim(*read_repo(session, repo, repo_type, revision, Selection())[:2])
    if lock and claim.revision:
        raise UsageError("a lock file names its own commit", "drop --revision, or --lock")
    return Targets(session, claim, quick, repo_type, read_lock(absolute(lock)) if lock else None)


def as_words(names: Iterable[str], **flags: StrPath | None) -> list[str]:
    """The command line that names the same files again, for a hint. A URL with a password is left out."""
    words = [hints.as_argument(name) for name in names]
    for flag, value in flags.items():
        if value is not None and not ("://" in os.fspath(value) and "@" in os.fspath(value)):
            words += ["--" + flag.replace("_", "-"), hints.as_argument(os.fspath(value))]
    return words

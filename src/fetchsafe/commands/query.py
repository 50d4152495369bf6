"""What the user has asked a checking command about."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fetchsafe.commands.arguments import read_repo
from fetchsafe.core.errors import UsageError
from fetchsafe.core.report import Finding
from fetchsafe.names.reference import check_revision, normal_repo_type
from fetchsafe.names.selection import Selection
from fetchsafe.runtime.settings import StrPath, absolute
from fetchsafe.session import Session
from fetchsafe.stores.lockfile import read_lock

if TYPE_CHECKING:
    from fetchsafe.check.targets import Reading, Targets


@dataclass(frozen=True)
class Query:
    """The arguments as they were given, so that a hint can repeat them."""

    names: tuple[str, ...] = ()
    repo: str | None = None
    revision: str | None = None
    repo_type: str | None = None
    lock: StrPath | None = None
    cache_dir: StrPath | None = None
    endpoint: str | None = None
    quick: bool = False
    all: bool = False
    read_rate: int = 0
    guess: bool = False
    ask_to_guess: Callable[[str], bool] | None = None
    """Unless the settings allow it, this is given the first guessed name, and says whether to send such names."""


def targets_of(session: Session, query: Query, *, is_only_checking: bool = False) -> "Targets":
    # `get` has no use for the checking side, and its start-up time counts.
    from fetchsafe.check.context import Context
    from fetchsafe.check.guesses import Guesses
    from fetchsafe.check.targets import Targets
    from fetchsafe.stores.store import Statement

    repo_type = query.repo_type and normal_repo_type(query.repo_type)
    repo, path, revision = None, None, None if query.revision is None else check_revision(query.revision)
    if query.repo is not None:
        repo, revision, selection = read_repo(session, query.repo, repo_type, revision, Selection())
        path = next(iter(selection.files), None)
        session.catalog.note_named(repo)
    if query.lock and revision:
        raise UsageError("a lock file names its own commit", "drop --revision, or --lock")
    statement = Statement(repo, revision, read_lock(absolute(query.lock)) if query.lock else None, path)
    context = Context(session.settings, session.catalog, session.hashes, session.monitor, query.quick)
    for pin in statement.lock.repos if statement.lock else ():
        context.catalog.note_origin(pin.file_list)
    guesses = Guesses(context, query.ask_to_guess, is_only_checking=is_only_checking)
    return Targets(context, statement, guesses, repo_type, are_named=not query.all)


def readings_of(targets: "Targets", query: Query) -> tuple[list["Reading"], list[Finding]]:
    """The readings of the query's targets, and for `--all`, findings on the places that could not be checked.

    A query that names no target stands for the whole cache, or for what its lock file pins there.
    """
    from fetchsafe.commands.everywhere import everywhere

    if query.all:
        return everywhere(targets)
    names = {absolute(name): name for name in query.names}.values()
    return [reading for name in names for reading in targets.named(name)] if names else targets.whole_cache(), []

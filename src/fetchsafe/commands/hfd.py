"""hfd.sh's arguments as a `get`."""

from dataclasses import replace

from fetchsafe.commands.arguments import read_repo
from fetchsafe.commands.get import Request, fetch
from fetchsafe.core.report import Download, Finding
from fetchsafe.names.selection import Selection
from fetchsafe.runtime.settings import absolute
from fetchsafe.session import Session
from fetchsafe.stores import disk
from fetchsafe.stores.folder import notes


async def get_as_hfd(
    session: Session,
    text: str,
    selection: Selection,
    *,
    dataset: bool,
    revision: str | None,
    local_dir: str | None,
    allow_broken_upstream: bool = False,
    space_check: bool = True,
) -> Download:
    # Scripts pass unset variables, which hfd takes for no value at all.
    include, exclude = (tuple(filter(None, patterns)) for patterns in (selection.include, selection.exclude))
    selection = replace(selection, include=include, exclude=exclude, dialect="hfd")
    repo, revision, selection = read_repo(session, text, "dataset" if dataset else None, revision or None, selection)
    folder = absolute(local_dir or repo.id.rpartition("/")[2])
    exposed = notes.hfd_files_with_token(disk.long_path(folder))
    for name in exposed:
        session.monitor.say("warning", f"{name}: {notes.TOKEN_WARNING}")
    request = Request(repo, revision or repo.default_branch, selection, folder)
    download = await fetch(
        session, replace(request, allow_broken_upstream=allow_broken_upstream, check_space=space_check)
    )
    download.findings += [Finding(name, "token-on-disk", "note", notes.TOKEN_WARNING) for name in exposed]
    return download

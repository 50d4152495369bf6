"""hfd.sh's arguments as a `get`."""

from dataclasses import replace

from fetchsafe.core.report import Download, Finding
from fetchsafe.core.selection import Selection
from fetchsafe.ops.arguments import read_repo
from fetchsafe.ops.fetch import Request, fetch
from fetchsafe.ops.session import Session
from fetchsafe.runtime.settings import absolute
from fetchsafe.stores import disk, origins


def get_as_hfd(
    session: Session, text: str, selection: Selection, *, dataset: bool, revision: str | None, local_dir: str | None
) -> Download:
    repo, revision, selection = read_repo(session, text, "dataset" if dataset else None, revision, selection)
    folder = absolute(local_dir or repo.id.rpartition("/")[2])
    exposed = origins.hfd_files_with_token(disk.long_path(folder))
    for name in exposed:
        session.monitor.say("warning", f"{name}: {origins.TOKEN_WARNING}")
    download = fetch(session, Request(repo, revision or "main", replace(selection, dialect="hfd"), folder))
    download.findings += [Finding(name, "token-on-disk", "note", origins.TOKEN_WARNING) for name in exposed]
    return download

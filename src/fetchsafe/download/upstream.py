"""After a download: can the files that match the Hub's digests be loaded at all?"""

import os

import xxhash

from fetchsafe.core.model import FileList
from fetchsafe.core.report import Finding
from fetchsafe.core.version import __version__
from fetchsafe.names.roles import role_of
from fetchsafe.session import Session
from fetchsafe.stores import disk
from fetchsafe.stores.destination import Destination


def fingerprint(file_list: FileList, names: list[str]) -> str:
    """The answer depends on these and on nothing else, so files that were sound once need not be read again."""
    digest = xxhash.xxh3_128(f"{__version__} {file_list.commit} {file_list.whole}".encode())
    for name in names:
        digest.update(f"\0{name}\0{file_list.entries[name].digest}".encode())
    return digest.hexdigest()


def worth_inspecting(paths: list[str]) -> list[str]:
    """A model's files, and a dataset's."""
    return sorted(path for path in paths if role_of(path) != "other")


def upstream_findings(
    session: Session, destination: Destination, file_list: FileList, names: list[str]
) -> list[Finding]:
    # Late, because a rerun with nothing to do has no use for the checking side.
    from fetchsafe.check.context import Context
    from fetchsafe.check.examine import judge_just_downloaded
    from fetchsafe.check.expected import Expected, Model, Version
    from fetchsafe.stores.scan import Origin, Scan, Trust

    folder, entries = destination.folder, file_list.entries
    origin = Origin(file_list.repo, file_list.commit)
    version = Version(origin, file_list, selected=frozenset(names))
    # By the names that they have here, which `--output` chooses.
    start = len(disk.under(folder, ""))
    here = {destination.visible(entries[name])[start:].replace(os.sep, "/"): entries[name] for name in names}
    files = {name: stat for name in here if (stat := disk.stat_of(disk.under(folder, name)))}
    expected = {name: Expected(here[name], version, Trust.SAVED) for name in files}
    context = Context(session.settings, session.catalog, session.hashes, session.monitor)
    return judge_just_downloaded(Model(Scan(folder, files, origin, folder), (version,), expected), context).findings()

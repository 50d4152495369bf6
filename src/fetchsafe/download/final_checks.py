"""The last questions of a download: are the verified files still in place, and can the originals load at all?"""

import os
from collections.abc import Iterable

import xxhash

from fetchsafe.check.hashes import Hashes, Wanted
from fetchsafe.core.model import Entry, FileList
from fetchsafe.core.report import Finding
from fetchsafe.core.version import __version__
from fetchsafe.download.hf_locks import HfLocks
from fetchsafe.download.plan import Present
from fetchsafe.download.transfer import Published
from fetchsafe.formats.base import Problem
from fetchsafe.names.roles import role_of
from fetchsafe.session import Session
from fetchsafe.stores import disk
from fetchsafe.stores.destination import Destination
from fetchsafe.stores.scan import unreadable

_MOST_LOOKS = 10
_CHANGED = Problem("changing", "another program removed or changed it during the download")


def lost_files(
    session: Session, destination: Destination, present: list[Present], published: list[Published]
) -> dict[str, Problem]:
    """The names that were verified in this run, and no longer lead to bytes that are right and readable.

    hf replaces a file or a link by deleting it first, under its lock. So a loss counts only once hf is done.
    """
    hf_locks = HfLocks(destination, session.monitor, session.settings.tuning.hf_idle_limit)
    verified: list[Present | Published] = [*present, *published]
    changed = _changed(session.hashes, destination, verified)
    for _ in range(_MOST_LOOKS if changed else 0):
        hf_locks.wait_for(changed)
        # Fresh hashes, because the session's remember a read of a file that was briefly absent as an error.
        before, changed = changed, _changed(Hashes(session.monitor), destination, verified)
        if not changed or changed == before:
            break
    # Someone else hashed these, and this user may not be allowed to read them.
    unread = [file.entry for file in present if file.state == "unchanged"]
    unread += [file.entry for file in published if file.is_shared]
    return {entry.path: _CHANGED for entry in changed} | _unreadable(destination, unread)


def _changed(hashes: Hashes, destination: Destination, verified: Iterable[Present | Published]) -> set[Entry]:
    absent, touched = set(), []
    for file in verified:
        path = destination.visible(file.entry)
        if (now := disk.stat_of(path)) is None:
            absent.add(file.entry)
        elif now != file.stat:
            touched.append(Wanted(path, now, file.entry))
    if touched:
        # Another process may have verified and published the same bytes.
        destination.stamps.refresh()
        touched = [each for each in touched if not destination.is_unchanged(each.entry, each.path, each.stat)]
        hashes.compute(touched)
    return absent | {each.entry for each in touched if not hashes.matches(each)}


def _unreadable(destination: Destination, entries: list[Entry]) -> dict[str, Problem]:
    problems = {}
    for entry in entries:
        try:
            disk.File(destination.visible(entry)).close()
        except PermissionError as error:
            problems[entry.path] = unreadable(error)
        except FileNotFoundError:
            continue  # reported as changed
    return problems


def worth_inspecting(paths: list[str]) -> list[str]:
    """The weights, indexes, configs and data among `paths`."""
    return sorted(path for path in paths if role_of(path) != "other")


def fingerprint(file_list: FileList, names: list[str]) -> str:
    """A digest of all that `upstream_findings` depends on, so that a rerun need not read sound files again."""
    digest = xxhash.xxh3_128(f"{__version__} {file_list.commit} {file_list.whole}".encode())
    for name in names:
        digest.update(f"\0{name}\0{file_list.entries[name].digest}".encode())
    return digest.hexdigest()


def upstream_findings(
    session: Session, destination: Destination, file_list: FileList, names: list[str]
) -> list[Finding]:
    """Flaws in the structure of files that match their digests, and so are flawed at the source."""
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

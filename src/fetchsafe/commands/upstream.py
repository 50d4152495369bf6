"""After a download: can the files that match the Hub's digests be loaded at all?"""

import os

import xxhash

from fetchsafe.commands.session import Session
from fetchsafe.core.model import Manifest
from fetchsafe.core.report import Finding
from fetchsafe.core.version import __version__
from fetchsafe.names.roles import role_of
from fetchsafe.stores import disk
from fetchsafe.stores.destination import Destination


def fingerprint(manifest: Manifest, names: list[str]) -> str:
    """The answer depends on these and on nothing else, so files that were sound once need not be read again."""
    digest = xxhash.xxh3_128(f"{__version__} {manifest.commit} {manifest.whole}".encode())
    for name in names:
        digest.update(f"\0{name}\0{manifest.entries[name].digest}".encode())
    return digest.hexdigest()


def worth_inspecting(paths: list[str]) -> list[str]:
    """A model's files, and a dataset's."""
    return sorted(path for path in paths if role_of(path) != "other")


def upstream_findings(
    session: Session, destination: Destination, manifest: Manifest, names: list[str]
) -> list[Finding]:
    # Late, because a rerun with nothing to do has no use for the checking side.
    from fetchsafe.check.compare import compare
    from fetchsafe.check.context import Context
    from fetchsafe.check.identify.identity import Identity
    from fetchsafe.stores.scan import Origin, Scan

    folder, entries = destination.folder, manifest.entries
    # By the names that they have here, which `--output` chooses.
    start = len(disk.under(folder, ""))
    here = {destination.visible(entries[name])[start:].replace(os.sep, "/"): name for name in names}
    renamed = {name: entries[path] for name, path in here.items() if name != path}
    files = {name: stat for name in here if (stat := disk.stat_of(disk.under(folder, name)))}
    origin = Origin("fetchsafe", manifest.repo, manifest.commit)
    # Files that failed are findings already, and a deliberate subset is none.
    identity = Identity(Scan(folder, files, origin, folder), origin, manifest, frozenset(names), renamed=renamed)
    context = Context(session.settings, session.catalog, session.hashes, session.monitor)
    return [
        each
        for each in compare(identity, context, just_proven=True).findings()
        if not (renamed and each.kind == "missing")
    ]

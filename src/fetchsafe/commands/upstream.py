"""After a download: can the files that match the Hub's digests be loaded at all?"""

import xxhash

from fetchsafe.commands.session import Session
from fetchsafe.core.model import Manifest
from fetchsafe.core.report import Finding
from fetchsafe.core.version import __version__
from fetchsafe.names.roles import role_of
from fetchsafe.stores import disk


def fingerprint(manifest: Manifest, names: list[str]) -> str:
    """The answer depends on these and on nothing else, so files that were sound once need not be read again."""
    digest = xxhash.xxh3_128(f"{__version__} {manifest.commit} {manifest.whole}".encode())
    for name in names:
        digest.update(f"\0{name}\0{manifest.entries[name].digest}".encode())
    return digest.hexdigest()


def needed_to_load(paths: list[str]) -> list[str]:
    return sorted(path for path in paths if role_of(path) in ("weights", "index", "config"))


def upstream_findings(session: Session, folder: str, manifest: Manifest, names: list[str]) -> list[Finding]:
    from fetchsafe.check.judge import Judge
    from fetchsafe.check.subject import Subject

    files = {name: stat for name in names if (stat := disk.stat_of(disk.under(folder, name)))}
    # Files that failed are findings already, and a deliberate subset is none.
    subject = Subject(folder, files, manifest.repo, manifest.commit, manifest, selected=set(names))
    return Judge(subject, session.hashes, session.monitor, proven=True).findings()

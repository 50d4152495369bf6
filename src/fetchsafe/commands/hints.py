"""The next command to suggest after a check."""

import os
import re
from collections.abc import Sequence

from fetchsafe.core.report import Check
from fetchsafe.core.text import shell_word
from fetchsafe.names.reference import is_repo_id
from fetchsafe.names.shadowing import SHADOWING
from fetchsafe.stores import disk
from fetchsafe.stores.hf_cache.layout import is_cached_repo
from fetchsafe.stores.leftovers import PARTIAL


def command(verb: str, words: Sequence[str]) -> str:
    return " ".join(["fetchsafe", verb, *(shell_word(word, disk.WINDOWS) for word in words)])


def as_argument(path: str) -> str:
    return os.path.join(os.curdir, path) if path.startswith("-") else path


def after_check(report: Check, words: Sequence[str]) -> str | None:
    """`words` are the arguments that would name the same files again."""
    serious = [finding for finding in report.findings if finding.severity != "note"]
    anonymous = next((finding for finding in serious if not finding.repo and finding.kind != "nothing-there"), None)
    repo_flag = f" --repo {_guess(anonymous.folder or '')}" if anonymous else ""
    if report.status == "damaged":
        lacks_repo = any(finding.severity == "damage" and not finding.repo for finding in serious)
        return command("repair", words) + (repo_flag if lacks_repo else "")
    if report.status == "broken-upstream":
        return "downloading again will not help; try another revision or upload of this model"
    kinds = {finding.kind for finding in serious}
    if anonymous and "unproven" in kinds:
        return f"name the repo that it came from: {command('verify', words)}{repo_flag}"
    if SHADOWING in kinds:
        return "unless you mean to load that file, move it out of the folder"
    if "unproven" in kinds:
        return "run it again online, with access to the repo; --repo and --revision name another source"
    if "nothing-there" in kinds:
        return "check the path, and --repo"
    if "unreadable" in kinds:
        return "check the files' permissions and the disk"
    if kinds & {"in-progress", "changing"}:
        return "run it again when the download has ended"
    if "newer-record" in kinds:
        return "upgrade fetchsafe"
    return "see the lines above" if serious else _cleaning(report)


def _cleaning(report: Check) -> str | None:
    """One command serves a folder, a cached repo, or all the repos of a cache."""
    folders = {f.folder for f in report.findings if f.kind == PARTIAL and f.folder}
    if len(folders) > 1 and all(map(is_cached_repo, folders)):
        folders = {os.path.dirname(folder) for folder in folders}
    return f"to free the partials' space: {command('clean', list(folders))}" if len(folders) == 1 else None


def _guess(folder: str) -> str:
    """A folder's name is only ever a hint."""
    name = os.path.basename(folder)
    for guess in (re.sub("--|_", "/", name, count=1), f"ORG/{name}"):
        if "/" in guess and is_repo_id(guess):
            return guess
    return "ORG/NAME"
